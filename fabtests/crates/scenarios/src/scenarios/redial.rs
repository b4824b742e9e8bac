//! A failure belongs to a link, and not to an address: the next operation dials again.

use std::time::{Duration, Instant};

use super::datagrams::insert;
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_server_that_starts_late_is_reached: local,
        an_inject_learns_that_nobody_has_appeared: local,
        a_restarted_server_is_reached_at_its_old_entry: each_path local,
        an_answer_to_a_dead_client_fails_at_once: local,
        a_fence_reports_the_writes_that_died_with_a_server: shm,
        datagrams_to_nobody_are_dropped: shm,
        a_link_goes_with_its_address_after_a_late_answer: shm,
        a_removed_peer_loses_nothing_and_can_be_used_again: local,
    ]
}

/// The error of a send, whether the call gives it or the completion.
fn ping(node: &Node, to: Address) -> Option<Errno> {
    node.offer(with(to).flags(FI_DELIVERY_COMPLETE), Transfer::Send(&[Buffer::blank(1)]))
        .map_or_else(Some, |op| node.wait(op).error)
}

fn a_server_that_starts_late_is_reached() {
    set_parameter("connect_timeout", 300 * SETTINGS.slowness);
    let (node, config) = (Node::open(Config::default()), Config::named());
    let server = node.insert(config.resolve());
    (0..2).for_each(|_| assert!(ping(&node, server).is_some()));
    let peer = Peer::spawn();
    peer.open(config);
    node.finish(node.send(with(server), 8, 1));
    peer.run(|peer| peer.expect(with(ANYONE), 8, 1));
}

fn an_inject_learns_that_nobody_has_appeared() {
    set_parameter("connect_timeout", 100);
    let node = Node::open(Config::default());
    let inject = with(node.insert(Config::named().resolve())).call(Call::Inject);
    (0..2).for_each(|_| assert!(node.offer(inject, Transfer::Send(&[Buffer::blank(1)])).is_err()));
}

fn a_restarted_server_is_reached_at_its_old_entry() {
    let (node, config) = (Node::open(Config::default()), Config::named());
    let mut server = Peer::of(&node, config);
    for _ in 0..3 {
        exercise(&node, &server);
        server.run(|peer| peer.hold());
        SAMPLE_SIZES.into_iter().for_each(|len| _ = node.send(with(server.at).tag(1), len, 1));
        server.kill();
        node.settle();
        node.await_refusal(server.at);

        let (at, name) = (server.at, node.name());
        server = Peer::spawn();
        server.open(config);
        linger(30);
        assert_eq!(ping(&node, at), None);
        (server.at, server.home) = (at, server.run(move |peer| peer.insert(name)));
        assert!(
            server.run(|peer| peer.peek(with(ANYONE).tag(1)).is_none()),
            "an old message has reached the new server"
        );
    }
}

fn an_answer_to_a_dead_client_fails_at_once() {
    let node = Node::open(Config::default());
    let (home, count) = (node.name(), if SETTINGS.uses_shared_memory() { 150 } else { 3 });
    // So many that the endpoint has let go of the first.
    let names: Vec<Name> = (0..count)
        .map(|_| {
            let client = Peer::spawn();
            client.open(Config::default());
            let name = client
                .run(move |client| (client.finish(client.send(with(client.insert(home)), 8, 1)), client.name()).1);
            node.expect(with(ANYONE), 8, 1);
            client.kill();
            name
        })
        .collect();
    linger(100);
    for name in [names[0], names[count - 1]] {
        let (client, started) = (node.insert(name), Instant::now());
        (0..3).for_each(|_| assert_eq!(ping(&node, client), Some(FI_ECONNRESET)));
        assert!(started.elapsed() < Duration::from_secs(1) * SETTINGS.slowness.min(5));
    }
}

fn a_fence_reports_the_writes_that_died_with_a_server() {
    let (node, config) = (Node::open(Config::default().and_caps(FI_FENCE)), Config::named());
    let old = Peer::of(&node, config);
    converse(&node, &old, 8);
    let window = old.run(|peer| (peer.expose(Buffer::blank(8)), peer.hold()).0);
    node.finish(node.write(with(old.at), window, 1));
    old.kill();
    node.await_refusal(old.at);
    let new = Peer::spawn();
    new.open(config);
    let fenced = with(old.at).flags(FI_FENCE | FI_DELIVERY_COMPLETE);
    assert_eq!(node.wait(node.send(fenced, 8, 1)).error, Some(FI_ECONNRESET));
    node.finish(node.send(fenced, 8, 1));
}

fn datagrams_to_nobody_are_dropped() {
    let (party, port) = (Party::open(DATAGRAM.info()), SETTINGS.port);
    let (to, started) = (insert(&party, DATAGRAM.resolve(SETTINGS.host(), port)), Instant::now());
    for _ in 0..2 {
        (0..3).for_each(|_| party.send(to, 8, 1));
        let server = Peer::with_party(DATAGRAM, move || {
            let (hints, service) = (DATAGRAM.hints(), port.to_string());
            let query =
                Query { node: Some(SETTINGS.host()), service: Some(&service), flags: FI_SOURCE, ..Query::new(&hints) };
            Party::open(query.first().unwrap())
        });
        let receive = server.act(|server| server.receive(8));
        party.send(to, 8, 2);
        server.act(move |server| _ = server.expect(receive, 2));
        server.kill();
        party.linger();
    }
    assert!(started.elapsed() < Duration::from_secs(5));
}

fn a_link_goes_with_its_address_after_a_late_answer() {
    let node = Node::open(Config::default());
    let (usage, peer) = (host::Usage::now(), Peer::of(&node, Config::default()));
    converse(&node, &peer, 8);
    node.hold();
    peer.run(move |node| _ = node.finish(node.send(with(peer.home), 8, 1)));
    node.remove(peer.at);
    node.release();
    node.expect(with(ANYONE), 8, 1);
    // The one more is the harness's channel to the peer.
    host::Usage { descriptors: usage.descriptors + 1, ..usage }.assert_level(MIB);
}

/// Each removal starts to retire the link, at any moment of the peer's traffic.
fn a_removed_peer_loses_nothing_and_can_be_used_again() {
    const BURST: u64 = 3;
    let (node, mut peer) = connected_pair(Config::default());
    let (name, home) = (peer.name(), peer.home);
    for round in 0..if SETTINGS.uses_shared_memory() { 300 } else { 20 } {
        node.remove(peer.at);
        let (numbers, pause) = (BURST * round, Duration::from_micros(fastrand::u64(..12_000)));
        let sending = peer.start(move |peer| {
            let started = Instant::now();
            while started.elapsed() < pause {
                if round % 2 == 0 {
                    peer.poll();
                }
            }
            peer.send_stream(home, numbers..numbers + BURST, 17);
        });
        node.expect_stream(ANYONE, numbers..numbers + BURST, 17);
        sending.join();
        peer.at = node.insert(name);
        deliver(&node, &peer, mixed_size(round, 17));
    }
}
