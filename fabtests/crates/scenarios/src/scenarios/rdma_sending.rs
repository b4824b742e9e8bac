//! How RDM links on a device send: unsignalled frames, chains, shared send buffers, and links that nobody waits on.

use super::{links::inject, rdma_faults::with_the_link_cut};
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_local_flush_covers_injects_without_the_peer: verbs,
        a_local_flush_succeeds_if_the_peer_took_all_and_closed: verbs,
        sends_that_promise_more_go_at_the_next_poll: verbs,
        an_idle_link_outlasts_an_outage: verbs apart,
        dead_peers_leave_send_buffers_for_the_living: verbs apart,
    ]
}

fn a_local_flush_covers_injects_without_the_peer() {
    let (node, peer) = connected_pair(Config::default());
    for count in [1, 16, 21] {
        peer.run(|peer| peer.hold());
        (0..count).for_each(|number| _ = inject(&node, peer.at, 8, number).unwrap());
        node.finish(node.flush(peer.at, Flush::Local));
        peer.run(move |peer| (peer.release(), (0..count).for_each(|number| _ = peer.expect(with(ANYONE), 8, number))));
    }
}

fn a_local_flush_succeeds_if_the_peer_took_all_and_closed() {
    let (node, peer) = connected_pair(Config::default());
    node.hold();
    inject(&node, peer.at, 8, 0).unwrap();
    peer.run(|peer| _ = peer.expect(with(ANYONE), 8, 0));
    peer.close();
    let flush = node.flush(peer.at, Flush::Local);
    node.release();
    node.finish(flush);
}

fn sends_that_promise_more_go_at_the_next_poll() {
    let (node, peer) = connected_pair(Config::default());
    let len = |number: u64| if number.is_multiple_of(3) { 5000 } else { 8 };
    for count in [1, 2, 17, 200] {
        let theirs =
            peer.start(move |peer| (0..count).for_each(|number| _ = peer.expect(with(ANYONE), len(number), number)));
        (0..count).for_each(|number| _ = node.send(with(peer.at).flags(FI_MORE | FI_COMPLETION), len(number), number));
        assert_eq!(node.finish_all() as u64, count);
        theirs.join();
    }
}

fn an_idle_link_outlasts_an_outage() {
    let (node, peer) = connected_pair(Config::default());
    inject(&node, peer.at, 8, 0).unwrap();
    peer.run(|peer| _ = peer.expect(with(ANYONE), 8, 0));
    let ((), warnings) = host::warnings(|| with_the_link_cut(|| linger(8000 / u64::from(SETTINGS.slowness))));
    assert!(warnings.is_empty(), "{warnings:?}");
    // This would report the inject as perhaps lost, had the link failed.
    node.finish(node.flush(peer.at, Flush::Remote));
    converse(&node, &peer, 100);
}

fn dead_peers_leave_send_buffers_for_the_living() {
    let node = Node::open(Config::default());
    let dead = [(); 3].map(|()| Peer::of(&node, Config::default()));
    let living = Peer::spawn_here().join(&node, Config::default());
    dead.iter().chain([&living]).for_each(|peer| converse(&node, peer, 1));
    with_the_link_cut(|| {
        let lost: Vec<_> =
            dead.iter().flat_map(|peer| [(); 6].map(|()| node.send(with(peer.at), 64 * KIB, 0))).collect();
        deliver(&node, &living, 64 * KIB);
        assert!(!lost.iter().any(|&send| node.has_ended(send)), "the living peer had to wait for the others");
        lost.iter().for_each(|&send| assert_eq!(node.wait(send).error, Some(FI_ETIMEDOUT)));
    });
}
