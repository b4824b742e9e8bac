//! What a link holds for a peer that does not read.

use nix::sched::CloneFlags;

use super::inject;
use crate::fabric::*;
use crate::harness::*;

const SIZES: [usize; 4] = [900, 8, 4096, 0];

fn inject_a_queue(node: &Node, to: Address, size: impl Fn(u64) -> usize) -> u64 {
    let count = node.info().tx().size as u64;
    for number in 0..count {
        inject(node, to, size(number), number).unwrap_or_else(|error| panic!("inject {number}: {error:?}"));
    }
    count
}

pub fn a_computing_peer_takes_a_queue_of_injects() {
    let (node, peer) = connected_pair(Config::default());
    for len in SIZES {
        peer.run(|peer| peer.hold());
        let count = inject_a_queue(&node, peer.at, |_| len);
        if SETTINGS.uses_shared_memory() {
            node.hold();
        }
        peer.run(move |peer| (0..count).for_each(|number| _ = peer.expect(with(ANYONE), len, number)));
        node.release();
    }
}

/// The receiver has not even accepted the connection when the sender dies.
fn outlive(prepare: impl Fn(&Peer)) {
    let (node, peer) = (Node::open(Config::default()), Peer::spawn());
    prepare(&peer);
    let peer = peer.join(&node, Config::default());
    let (home, size) = (peer.home, |number| SIZES[number as usize % SIZES.len()]);
    node.hold();
    let count = peer.run(move |peer| {
        peer.finish(peer.send(with(home), 60_000, 1));
        inject_a_queue(peer, home, size)
    });
    peer.kill();
    node.expect(with(ANYONE), 60_000, 1);
    (0..count).for_each(|number| _ = node.expect(with(ANYONE), size(number), number));
}

pub fn injects_outlive_a_sender_that_is_killed() {
    outlive(|_| ());
}

pub fn injects_reach_another_pid_namespace_from_a_sender_that_is_killed() {
    outlive(|peer| {
        peer.run_bare(|| {
            weft_process::enter_namespaces(CloneFlags::CLONE_NEWPID).unwrap();
            host::continue_in_child();
        });
    });
}

pub fn an_answer_is_not_lost_behind_a_full_ring_at_close() {
    let (node, peer) = connected_pair(Config::default());
    let home = peer.home;
    node.hold();
    let send = node.send(with(peer.at), MIB, 1);
    peer.run(move |peer| {
        peer.fill(20, |number| inject(peer, home, 8, number));
        peer.expect(with(ANYONE), MIB, 1);
    });
    peer.close();
    node.finish(send);
}
