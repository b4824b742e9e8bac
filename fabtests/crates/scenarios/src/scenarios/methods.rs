//! Transfers of middling size, whose link tries two copies and CMA in turn. Each way has to keep every promise.

use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        messages_are_whole_by_every_method: shm,
        writes_keep_their_order_by_every_method: shm,
        a_short_read_is_tried_by_cma: shm,
        a_lent_message_completes_without_its_receiver: shm,
        a_lent_message_needs_no_receive_and_no_sender: shm,
        a_lent_message_can_be_truncated: shm,
        a_lent_message_outlives_a_close: shm,
        a_lent_message_of_a_dead_sender_fails_alone: shm,
        a_lent_message_survives_a_refusal_of_cma: shm,
    ]
}

const LEN: usize = 40_001;

fn count(node: &Node, path: &str) -> u64 {
    node.endpoint.path_stats(path).unwrap().messages
}

fn messages_are_whole_by_every_method() {
    for len in [4 * KIB + 1, 8 * KIB + 1, LEN, 64 * KIB] {
        let (node, peer) = connected_pair(Config::default());
        let home = peer.home;
        until("a message that is taken as lent", || {
            let echo = peer.start(move |peer| {
                for seed in 0..150 {
                    peer.expect(with(home), len, seed);
                    peer.finish(peer.send(with(home), len, seed + 1));
                }
            });
            for seed in 0..150 {
                node.finish(node.send(with(peer.at), len, seed));
                node.expect(with(peer.at), len, seed + 1);
            }
            echo.join();
            (count(&node, "cma") > 0).then_some(())
        });
        assert!(count(&node, "sar") + count(&node, "inject") > 0);
    }
}

fn writes_keep_their_order_by_every_method() {
    for len in [3000, LEN] {
        let (node, peer) = connected_pair(Config::default());
        let window = peer.run(move |peer| peer.expose(Buffer::blank(len)));
        for round in 0..200 {
            let writes = [1, 2, 3].map(|seed| node.write(with(peer.at), window, 3 * round + seed));
            writes.into_iter().for_each(|write| _ = node.finish(write));
            node.finish(node.flush(peer.at, Flush::Remote));
            assert_eq!(peer.run(move |peer| peer.exposed(window).mismatch(3 * round + 3)), None);
        }
        assert!(count(&node, "cma") > 0 && count(&node, "sar") + count(&node, "inject") > 0);
    }
}

fn a_short_read_is_tried_by_cma() {
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| peer.expose(Buffer::payload(3000, 1)));
    (0..200).for_each(|_| node.finish(node.read(with(peer.at), window)).memory().assert_holds(1));
    assert!(count(&node, "cma") > 0 && count(&node, "inject") > 0);
}

/// A node that makes no progress, and a peer that makes none after it has lent the node a message with the seed 1.
fn with_lent_message() -> (Arc<Node>, Peer, Op) {
    let (node, peer) = connected_pair(Config::default());
    let home = peer.home;
    node.hold();
    for _ in 0..1000 {
        // A message that is not lent is counted within its call.
        let (send, is_lent) = peer.run(move |peer| {
            peer.hold();
            let before = count(peer, "sar");
            (peer.send(with(home), LEN, 1), count(peer, "sar") == before)
        });
        if is_lent {
            return (node, peer, send);
        }
        node.expect(with(peer.at), LEN, 1);
        peer.run(move |peer| _ = peer.finish(send));
    }
    panic!("no message was lent");
}

fn a_lent_message_completes_without_its_receiver() {
    let (node, peer, send) = with_lent_message();
    let home = peer.home;
    peer.run(move |peer| {
        peer.finish(send).memory().fill(9);
        peer.finish(peer.send(with(home), 8, 2));
        assert_eq!(count(peer, "cma"), 0);
    });
    node.expect(with(peer.at), LEN, 1);
    node.expect(with(peer.at), 8, 2);
}

fn a_lent_message_needs_no_receive_and_no_sender() {
    let (node, peer, send) = with_lent_message();
    (0..10).for_each(|_| node.poll());
    peer.run(move |peer| (peer.finish(send).memory().fill(9), assert_eq!(count(peer, "cma"), 1)).0);
    node.expect(with(peer.at), LEN, 1);
}

fn a_lent_message_can_be_truncated() {
    let (node, peer, send) = with_lent_message();
    let done = node.wait(node.receive(with(peer.at), 1000));
    assert_eq!(done.error, Some(FI_ETRUNC));
    done.memory().assert_holds(1);
    peer.run(move |peer| _ = peer.finish(send));
}

fn a_lent_message_outlives_a_close() {
    let (node, peer, _) = with_lent_message();
    peer.close();
    node.expect(with(ANYONE), LEN, 1);
}

fn a_lent_message_of_a_dead_sender_fails_alone() {
    for is_posted in [true, false] {
        let (node, peer, _) = with_lent_message();
        let home = peer.home;
        peer.run(move |peer| _ = peer.send(with(home).tag(2), 8, 2));
        peer.kill();
        let early = is_posted.then(|| node.receive(with(ANYONE), LEN));
        node.expect(with(ANYONE).tag(2), 8, 2);
        assert_eq!(node.wait(early.unwrap_or_else(|| node.receive(with(ANYONE), LEN))).error, Some(FI_ECONNRESET));
    }
}

fn a_lent_message_survives_a_refusal_of_cma() {
    let (node, peer, send) = with_lent_message();
    host::refuse_cma(libc::EPERM);
    let receive = node.receive(with(peer.at), LEN);
    (0..10).for_each(|_| node.poll());
    assert!(!node.has_ended(receive));
    peer.run(move |peer| (peer.finish(send).memory().fill(9), peer.release()).0);
    node.wait(receive).holds(LEN, 1);
    (0..100).for_each(|_| deliver_back(&node, &peer, LEN));
}
