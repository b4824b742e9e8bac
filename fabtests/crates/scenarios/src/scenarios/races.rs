//! First contact in every order, and the last words of a process.

use std::time::{Duration, Instant};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_send_can_come_before_its_peer_is_enabled: each_path,
        a_peer_that_never_appears_gives_an_error: local,
        crossed_first_sends_arrive_once: each_path,
        a_peek_finds_a_peers_first_message: shm,
        a_directed_receive_matches_after_a_late_insert,
        a_completed_send_outlives_its_process: each_path local,
    ]
}

fn a_send_can_come_before_its_peer_is_enabled() {
    let (node, config) = (Node::open(Config::default()), Config::named());
    let at = node.insert(config.resolve());
    (0..20).for_each(|number| _ = node.send(with(at).tag(number), mixed_size(number, 20), number));
    linger(10);
    let late = Node::prepare(&config.domain().unwrap(), config).unwrap();
    linger(10);
    let late = late.enable().unwrap();
    late.expect_stream(ANYONE, 0..20, 20);
    assert_eq!(node.finish_all(), 20);
    assert!(late.peek(with(ANYONE).any_tag()).is_none());
}

fn a_peer_that_never_appears_gives_an_error() {
    let absent = if SETTINGS.uses_verbs() { Errno(libc::ECONNREFUSED) } else { FI_EHOSTUNREACH };
    set_parameter("connect_timeout", 200);
    let (node, config, started) = (Node::open(Config::default()), Config::named(), Instant::now());
    let at = node.insert(config.resolve());
    let (errors, warnings) = host::warnings(|| [8, MIB].map(|len| node.send(with(at), len, 1)).map(|op| node.wait(op)));
    assert_eq!(errors.map(|done| done.error), [Some(absent); 2]);
    assert!(started.elapsed() > Duration::from_millis(180));
    assert!(warnings.iter().any(|warning| warning.contains("connect_timeout")), "{warnings:?}");
    // The next operation dials again, and waits as the first did.
    assert_eq!(node.wait(node.send(with(at), 8, 1)).error, Some(absent));

    node.remove(at);
    converse(&node, &Peer::local(Node::open(config)).meet(&node), 8);
}

fn crossed_first_sends_arrive_once() {
    fn greet(node: &Node, other: Address, first: u64) {
        (first..first + 6).for_each(|number| _ = node.send(with(other).tag(number), mixed_size(number, 19), number));
    }
    fn hear(node: &Node, other: Address, first: u64) {
        node.expect_stream(other, first..first + 6, 19);
        assert_eq!(node.finish_all(), 6);
        assert!(node.peek(with(ANYONE).any_tag()).is_none());
    }
    let mut peer = Peer::spawn();
    for round in 0..40 {
        let node = Node::open(Config::default());
        peer = peer.join(&node, Config::default());
        let (home, first) = (peer.home, 6 * round);
        // In even rounds both have sent before either polls; in odd ones they race.
        if round & 1 == 0 {
            node.hold();
            peer.run(|peer| peer.hold());
        }
        let other = peer.start(move |peer| greet(peer, home, first));
        greet(&node, peer.at, first);
        other.join();
        let other = peer.start(move |peer| (peer.release(), hear(peer, home, first)));
        node.release();
        hear(&node, peer.at, first);
        other.join();
    }
}

fn a_peek_finds_a_peers_first_message() {
    let (node, peer) = pair(Config::default());
    node.hold();
    peer.run(move |node| drop(node.finish(node.send(with(peer.home).tag(1), 8, 1))));
    assert_eq!(node.peek(with(peer.at).tag(1)).map(|entry| entry.len), Some(8));
}

fn a_directed_receive_matches_after_a_late_insert() {
    let (node, other) = pair(Config::default());
    let (stranger, name) = (Peer::spawn(), node.name());
    stranger.open(Config::default());
    stranger.run(move |peer| {
        let home = peer.insert(name);
        [8, MIB].map(|len| peer.send(with(home).tag(len as u64), len, 1))
    });
    assert_eq!(node.await_arrival(with(ANYONE).tag(MIB as u64)).source, ANYONE);
    let (wrong, at) = (node.receive(with(other.at).any_tag(), MIB), node.insert(stranger.name()));
    [8, MIB].into_iter().for_each(|len| assert_eq!(node.expect(with(at).any_tag(), len, 1).source, at));
    assert!(!node.has_ended(wrong));
}

fn a_completed_send_outlives_its_process() {
    set_parameter("tcp_threshold", MIB);
    for (met, closes) in [(false, true), (false, false), (true, true), (true, false)] {
        let (node, peer) = if met { connected_pair(Config::default()) } else { pair(Config::default()) };
        // The receiver makes no call while sends can complete without it.
        node.hold();
        let (home, sizes) = (peer.home, [0, 8, 700, 4000, 20_000]);
        let sender = peer.start(move |peer| sizes.map(|len| drop(peer.finish(peer.send(with(home), len, 1)))));
        if !SETTINGS.uses_shared_memory() {
            node.release();
        }
        sender.join();
        if closes {
            peer.close();
        }
        peer.kill();
        sizes.into_iter().for_each(|len| _ = node.expect(with(ANYONE), len, 1));
    }
}
