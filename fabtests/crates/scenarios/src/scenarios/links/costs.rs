//! What idle peers cost.

use std::sync::Arc;
use std::time::Duration;

use super::{crowd, inject, open_crowd};
use crate::fabric::*;
use crate::harness::*;

pub fn a_burst_on_first_contact_leaves_only_its_ring_in_memory() {
    const PEERS: usize = 50;
    let sizes = || [512; 32].into_iter().chain([4 * KIB; 9]);
    let (node, host) = (Node::open(Config::default()), Peer::spawn());
    let (names, before) = (host.run_bare(open_crowd::<PEERS>), host::memory("RssShmem:"));
    for at in names.map(|name| node.insert(name)) {
        sizes().for_each(|len| _ = inject(&node, at, len, 1).unwrap());
    }
    host.run_bare(move || {
        crowd().iter().for_each(|peer| sizes().for_each(|len| _ = peer.expect(with(ANYONE), len, 1)))
    });
    // Five pages of our ring, and the first of the peer's.
    let is_small = || host::memory("RssShmem:") - before <= PEERS * 25 * KIB;
    within(Duration::from_secs(1), "the overflow's pages to go back", is_small);
}

/// A node that has talked with `20 * crowds` peers, which have gone quiet.
fn with_idle_peers(crowds: usize) -> (Arc<Node>, Vec<Peer>) {
    let node = Node::open(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..Config::default() });
    let hosts: Vec<_> = (0..crowds.div_ceil(5)).map(|_| Peer::spawn()).collect();
    for host in hosts.iter().cycle().take(crowds) {
        for name in host.run_bare(open_crowd::<20>) {
            node.send(with(node.insert(name)).flags(FI_DELIVERY_COMPLETE), 2000, 1);
        }
    }
    hosts
        .iter()
        .for_each(|host| host.run_bare(|| crowd().iter().for_each(|peer| _ = peer.expect(with(ANYONE), 2000, 1))));
    assert_eq!(node.finish_all(), 20 * crowds);
    linger(50);
    (node, hosts)
}

/// Compares the processor time that `call` takes with 20 and with 200 peers, in the best of some rounds.
fn assert_level_cost(call: fn(&Node)) {
    let nodes = [1, 10].map(with_idle_peers);
    let mut best = [Duration::MAX; 2];
    for _ in 0..20 {
        for (best, (node, _)) in best.iter_mut().zip(&nodes) {
            let before = host::processor_time();
            (0..200).for_each(|_| call(node));
            *best = (host::processor_time() - before).min(*best);
        }
    }
    println!("{}200 calls take {best:?} with 20 and with 200 peers", host::REPORT);
    assert!(best[1] < best[0] * 3 / 2);
}

pub fn idle_peers_do_not_slow_trywait() {
    assert_level_cost(|node| _ = node.domain.try_wait(&node.queue.object));
}

pub fn idle_peers_do_not_slow_the_close_of_a_region() {
    assert_level_cost(|node| drop(Region::register(&node.domain, Buffer::blank(8), FI_REMOTE_WRITE, 1, 0).unwrap()));
}
