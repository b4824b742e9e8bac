//! What a call costs must not grow with what else the endpoint holds.

use std::time::Duration;

use crate::fabric::*;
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

/// The processor time of some calls, at the best of several rounds.
fn cost(mut round: impl FnMut()) -> Duration {
    let time = |_| {
        let started = host::processor_time();
        round();
        host::processor_time() - started
    };
    (0..15).map(time).min().unwrap()
}

/// `measure` gives the cost at a size. Thirty times the size may cost four times as much, for the sake of
/// caches that other tests share. A search would cost thirty times.
fn assert_level(size: u64, measure: impl Fn(u64) -> Duration) {
    let [small, large] = [size, 30 * size].map(measure);
    assert!(large < 4 * small, "{small:?} at {size}, and {large:?} at thirty times that");
}

fn cancelling_a_receive() {
    for oldest in [true, false] {
        assert_level(1000, |size| {
            let node = Node::open(Config::default());
            let post = |tag| node.receive(with(ANYONE).tag(tag), 0);
            let mut receives: std::collections::VecDeque<Op> = (0..size).map(post).collect();
            cost(|| {
                for tag in 0..200 {
                    receives.push_back(post(tag));
                    let receive = if oldest { receives.pop_front() } else { receives.pop_back() }.unwrap();
                    node.cancel(receive);
                    assert_eq!(node.wait(receive).error, Some(FI_ECANCELED));
                }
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
        cost(|| {
            for send in [(); 100].map(|()| node.send(request, 0, 0)) {
                node.cancel(send);
                assert_eq!(node.wait(send).error, Some(FI_ECANCELED));
            }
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
        cost(|| (0..200).for_each(|_| node.remove(node.insert(name))))
    });
}

fn flushing_all_peers() {
    assert_level(1000, |size| {
        let node = with_known_peers(size);
        cost(|| {
            [Flush::Local, Flush::Remote]
                .repeat(100)
                .into_iter()
                .for_each(|kind| _ = node.finish(node.flush(ANYONE, kind)))
        })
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
            let started = host::processor_time();
            assert_eq!(node.wait(send).error, Some(FI_ECONNRESET));
            let spent = host::processor_time() - started;
            node.wait(node.receive(with(ANYONE).tag(2), 0));
            spent
        };
        (0..15).map(end).min().unwrap()
    });
}
