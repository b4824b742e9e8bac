//! Peers that die, stop or come back, and endpoints that close with transfers in flight.

use std::time::{Duration, Instant};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        every_operation_to_a_killed_peer_ends_within_a_second: each_path local,
        a_peer_that_never_polled_can_be_killed: local,
        two_hundred_random_deaths_cost_a_third_process_nothing: each_path local,
        a_large_message_from_a_dead_peer_ends_its_receive: each_path local,
        posted_receives_outlive_a_peer: local,
        a_remote_flush_reports_writes_that_died_with_the_target: shm,
        a_paused_peer_is_not_dead_and_holds_nobody_up: each_path local,
        a_restarted_peer_is_reached_after_remove_and_insert: each_path local,
        a_restarted_peer_can_call_back: local,
        a_closed_endpoint_never_touches_its_buffers: each_path,
    ]
}

const SECOND: Duration = Duration::from_secs(1);

fn every_operation_to_a_killed_peer_ends_within_a_second() {
    let (node, peer) = connected_pair(Config { counted: FI_SEND, ..Config::default() });
    let window = peer.run(|peer| (peer.expose(Buffer::blank(4 * MIB)), peer.hold()).0);
    let mut doomed = Vec::new();
    for len in SAMPLE_SIZES.repeat(4) {
        doomed.push(node.send(with(peer.at).flags(FI_MATCH_COMPLETE), len, 1));
        doomed.push(node.offer_add(with(peer.at), window, 1, true).unwrap());
        node.send(with(peer.at), len, 1);
        node.write(with(peer.at), window.part(0, len), 1);
        node.read(with(peer.at), window.part(0, len));
    }
    doomed.extend([node.flush(peer.at, Flush::Local), node.flush(ANYONE, Flush::Remote)]);
    peer.kill();
    within(SECOND, "every operation to end", || node.is_settled());
    doomed.into_iter().for_each(|op| assert!(node.wait(op).error.is_some()));
    let sends = node.counter(FI_SEND);
    assert_eq!(sends.value() + sends.errors(), 1 + 8 * SAMPLE_SIZES.len() as u64);

    let (local, remote) = ([Buffer::blank(8)], [window.part(0, 8)]);
    for transfer in [Transfer::Send(&local), Transfer::Write(&local, &remote), Transfer::Read(&local, &remote)] {
        // On a device, only an attempt to connect shows that the peer is still gone.
        let refused = node.try_post(with(peer.at), transfer);
        assert!(refused.is_err() || !SETTINGS.uses_shared_memory());
        assert_eq!(refused.map_or_else(Some, |op| node.wait(op).error), Some(FI_ECONNRESET));
    }
    assert_eq!(node.offer(with(peer.at).call(Call::Inject), Transfer::Send(&local)), Err(FI_ECONNRESET));
    let flush = node.try_flush(peer.at, Flush::Remote);
    assert_eq!(flush.map_or_else(Some, |op| node.wait(op).error), Some(FI_ECONNRESET));
}

fn a_peer_that_never_polled_can_be_killed() {
    let (node, peer) = pair(Config::default());
    peer.run(|peer| peer.hold());
    let send = node.send(with(peer.at), MIB, 1);
    peer.kill();
    assert!(node.wait(send).error.is_some());
    // On a device it has never been seen, so the next send dials again and fails by an entry.
    let again = node.offer(with(peer.at), Transfer::Send(&[Buffer::blank(MIB)]));
    assert!(again.map_or(true, |send| node.wait(send).error.is_some()));
}

fn two_hundred_random_deaths_cost_a_third_process_nothing() {
    const LEN: usize = 600_000;
    // The cache would keep freed buffers pinned, and so hide what dead peers leave.
    set_parameter("cache_size", 0);
    let (node, third) = connected_pair(Config::default());
    let longest_life = if SETTINGS.uses_shared_memory() { 1500 } else { 200_000 };
    let mut usage = None;
    for round in 0..200 {
        let victim = Peer::of(&node, Config::default());
        // On a device, a peer that dies before its link is up is waited for, and no transfer would have begun.
        if !SETTINGS.uses_shared_memory() {
            converse(&node, &victim, 8);
        }
        let (from, home, numbers) = (with(victim.at).any_tag(), third.home, 10 * round);
        let window = victim.run(|peer| peer.expose(Buffer::payload(LEN, 1)));
        let talker = third.start(move |peer| peer.send_stream(home, numbers..numbers + 10, 18));
        let receives = [0; 4].map(|_| node.receive(from, LEN));
        let read = node.read(with(victim.at), window);
        node.write(with(victim.at), window, 1);
        let home = victim.home;
        victim.start(move |peer| [LEN, 50_000, LEN, 50_000].map(|len| peer.send(with(home).tag(len as u64), len, 2)));
        let (started, life) = (Instant::now(), Duration::from_micros(fastrand::u64(..longest_life)));
        until("the moment", || (started.elapsed() > life).then_some(()));
        victim.kill();

        let read = node.wait(read);
        assert!(read.error.is_some() || read.memory().mismatch(1).is_none());
        node.expect_stream(third.at, numbers..numbers + 10, 18);
        talker.join();
        // A receive that has met a message ends by itself. The others stay posted.
        node.peek(from);
        for receive in receives {
            node.cancel(receive);
            let done = node.wait(receive);
            let len = done.tag as usize;
            assert!(done.error.is_some() || done.holds(len, 2).len == len);
        }
        node.settle();
        node.remove(victim.at);
        usage = usage.or_else(|| (round == 100).then(|| (host::Usage::now(), host::memory("VmPin"))));
    }
    // Each endpoint keeps up to 2 MiB of spare buffers. A peer on a device pins 25 KiB.
    let (usage, pinned) = usage.unwrap();
    usage.assert_level(4 * MIB);
    assert!(host::memory("VmPin") < pinned + 512 * KIB, "dead peers have left pinned memory");
}

fn a_large_message_from_a_dead_peer_ends_its_receive() {
    for posted_first in [true, false] {
        let (node, peer) = connected_pair(Config::default());
        node.hold();
        let early = posted_first.then(|| node.receive(with(ANYONE).tag(1), 32 * MIB));
        peer.run(move |node| (node.send(with(peer.home).tag(1), 32 * MIB, 1), node.hold()));
        if posted_first {
            node.poll()
        } else {
            _ = node.await_arrival(with(ANYONE).tag(1))
        }
        peer.kill();
        let done = node.wait(early.unwrap_or_else(|| node.receive(with(ANYONE).tag(1), 32 * MIB)));
        assert_eq!((done.error, done.tag), (Some(FI_ECONNRESET), 1));
    }
}

fn posted_receives_outlive_a_peer() {
    let (node, first) = connected_pair(Config::default());
    let (second, receive) = (Peer::of(&node, Config::default()), node.receive(with(ANYONE), 8));
    first.kill();
    node.await_refusal(first.at);
    second.run(move |node| node.send(with(second.home), 8, 1));
    node.wait(receive).holds(8, 1);
}

fn a_remote_flush_reports_writes_that_died_with_the_target() {
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| (peer.expose(Buffer::blank(8)), peer.hold()).0);
    node.finish(node.write(with(peer.at), window, 1));
    peer.kill();
    node.await_refusal(peer.at);
    assert_eq!(node.wait(node.flush(ANYONE, Flush::Remote)).error, Some(FI_ECONNRESET));
    node.finish(node.flush(ANYONE, Flush::Remote));
}

fn a_paused_peer_is_not_dead_and_holds_nobody_up() {
    set_parameter("connect_timeout", if SETTINGS.uses_shared_memory() { 50 } else { 2000 });
    let (node, paused) = connected_pair(Config::default());
    paused.pause();
    let send = |n| node.try_post(with(paused.at).tag(n), Transfer::Send(&[Buffer::payload(mixed_size(n, 17), n)]));
    let count = node.fill(100, send).len() as u64;
    exercise(&node, &Peer::of(&node, Config::default()));
    paused.resume();
    paused.run(move |peer| peer.expect_stream(ANYONE, 0..count, 17));
    assert_eq!(node.finish_all() as u64, count);
}

/// A peer with a fixed name dies with messages of ours unread, and another takes the name.
fn restart(noticed: bool) -> (std::sync::Arc<Node>, Address, Peer) {
    let (node, config) = (Node::open(Config::default()), Config::named());
    let old = Peer::of(&node, config);
    converse(&node, &old, 8);
    old.run(|peer| peer.hold());
    SAMPLE_SIZES.into_iter().for_each(|len| _ = node.send(with(old.at), len, 1));
    node.hold();
    old.kill();
    if noticed {
        node.await_refusal(old.at);
    }
    let new = Peer::spawn();
    new.open(config);
    (node, old.at, new)
}

fn a_restarted_peer_is_reached_after_remove_and_insert() {
    for noticed in [true, false] {
        let (node, old, new) = restart(noticed);
        node.remove(old);
        let new = new.meet(&node);
        let stray = new.run(|peer| peer.receive(with(ANYONE), 4 * MIB));
        node.finish(node.send(with(new.at).tag(1), 8, 2));
        node.release();
        new.run(|peer| peer.expect(with(ANYONE).tag(1), 8, 2));
        exercise(&node, &new);
        node.settle();
        assert!(!new.run(move |peer| peer.has_ended(stray)), "a message for the old peer reached the new");
    }
}

fn a_restarted_peer_can_call_back() {
    for noticed in [true, false] {
        let (node, old, mut new) = restart(noticed);
        let name = node.name();
        (new.at, new.home) = (old, new.run(move |peer| peer.insert(name)));
        node.release();
        deliver_back(&node, &new, 8);
        exercise(&node, &new);
    }
}

fn a_closed_endpoint_never_touches_its_buffers() {
    const LEN: usize = 8 * MIB;
    for polls in 0..12 {
        let (node, peer) = connected_pair(Config::default());
        let (window, home) = (peer.run(|peer| peer.expose(Buffer::payload(LEN, 1))), peer.home);
        node.hold();
        let (incoming, outgoing) =
            peer.run(move |peer| (peer.receive(with(ANYONE), LEN), peer.send(with(home), LEN, 2)));
        let buffers = [Buffer::blank(LEN), Buffer::blank(LEN), Buffer::payload(LEN, 3)].map(|buffer| [buffer]);
        node.post(with(ANYONE), Transfer::Receive(&buffers[0]));
        node.post(with(peer.at), Transfer::Read(&buffers[1], &[window]));
        node.post(with(peer.at), Transfer::Send(&buffers[2]));
        (0..polls).for_each(|_| node.poll());
        drop(node);
        buffers.iter().for_each(|[buffer]| buffer.clear());
        peer.run(move |peer| {
            peer.wait(outgoing);
            peer.cancel(incoming);
            let done = peer.wait(incoming);
            // The cleared bytes would show if the buffer had been read after the close.
            assert!(done.error.is_some() || done.holds(LEN, 3).len == LEN);
        });
        assert!(buffers.iter().all(|[buffer]| buffer.is_blank()), "a buffer was written after fi_close");
    }
}
