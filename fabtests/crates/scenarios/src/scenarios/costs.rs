//! What a call costs must not grow with what else the endpoint holds.

use std::time::Duration;

use crate::fabric::*;
use crate::harness::instructions::{assert_level, steady};
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        cancelling_a_receive: shm,
        cancelling_a_send: shm,
        removing_an_address: shm,
        flushing_all_peers: shm,
        the_end_of_a_peer: shm,
    ]
}

fn cancelling_a_receive() {
    for oldest in [true, false] {
        assert_level(1000, |size| {
            let node = Node::open(Config::default());
            let post = |tag| node.receive(with(ANYONE).tag(tag), 0);
            let mut receives: std::collections::VecDeque<Op> = (0..size).map(post).collect();
            steady(|| {
                receives.push_back(post(0));
                let receive = if oldest { receives.pop_front() } else { receives.pop_back() }.unwrap();
                node.cancel(receive);
                assert_eq!(node.wait(receive).error, Some(FI_ECANCELED));
            })
        });
    }
}

/// A node with unmatched sends to itself, and so with as many unexpected messages.
fn with_unmatched_sends(count: u64) -> (std::sync::Arc<Node>, Request) {
    let node = Node::open(Config::default());
    let request = with(node.insert(node.name())).tag(1).flags(FI_MATCH_COMPLETE);
    (0..count).for_each(|_| _ = node.send(request, 0, 0));
    node.finish(node.send(with(request.peer), 0, 0));
    (node, request)
}

fn cancelling_a_send() {
    assert_level(1000, |size| {
        let (node, request) = with_unmatched_sends(size);
        steady(|| {
            let send = node.send(request, 0, 0);
            node.cancel(send);
            assert_eq!(node.wait(send).error, Some(FI_ECANCELED));
        })
    });
}

/// A node that has a posted receive from each of many addresses, so that it knows them all as peers.
fn with_known_peers(count: u64) -> std::sync::Arc<Node> {
    let node = Node::open(Config::default());
    for port in 1..=count {
        node.receive(with(node.addresses.insert_service(SETTINGS.host(), &port.to_string()).unwrap()), 0);
    }
    node
}

fn removing_an_address() {
    assert_level(1000, |size| {
        let node = with_known_peers(size);
        let name = node.name();
        steady(|| node.remove(node.insert(name)))
    });
}

fn flushing_all_peers() {
    assert_level(1000, |size| {
        let node = with_known_peers(size);
        steady(|| [Flush::Local, Flush::Remote].into_iter().for_each(|kind| _ = node.finish(node.flush(ANYONE, kind))))
    });
}

fn the_end_of_a_peer() {
    assert_level(3000, |size| {
        let (node, _) = with_unmatched_sends(size);
        let home = node.name();
        let end = |_| {
            let peer = Node::open(Config::default());
            let (at, name) = (peer.insert(home), peer.name());
            peer.send(with(at).tag(2), 100_000, 0);
            node.await_arrival(with(ANYONE).tag(2));
            let send = node.send(with(node.insert(name)).flags(FI_MATCH_COMPLETE), 0, 0);
            drop(peer);
            std::thread::sleep(Duration::from_millis(10));
            let spent = instructions::count(|| assert_eq!(node.wait(send).error, Some(FI_ECONNRESET)));
            node.wait(node.receive(with(ANYONE).tag(2), 0));
            spent
        };
        (0..3).map(end).min().unwrap()
    });
}
