//! More operations wait than a queue's size says. No limit that only the peer can lift may stop them.

use std::sync::Arc;

use nix::sys::resource::Resource;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        receives_are_taken_beyond_the_queue_size,
        a_connection_takes_receives_beyond_the_queue_size: shm,
        a_connection_takes_small_sends_behind_an_unmatched_one: shm,
        receives_end_at_a_million_with_one_warning: local heavy,
        unmatched_sends_hold_no_later_one_up: each_path,
        the_awaited_message_passes_the_budget: each_path local,
        injects_past_the_budget_outlive_their_sender: each_path local,
        a_computing_peer_takes_a_queue_of_injects,
        a_receiver_that_closes_with_a_full_ring_still_answers: each_path,
        an_eager_message_may_be_larger_than_the_budget: shm heavy,
        a_receiver_that_is_short_of_memory_holds_its_sender: shm,
        an_unmatched_send_can_be_cancelled: each_path,
        a_send_is_either_cancelled_or_received: each_path,
    ]
}

const AWAITED: u64 = 1 << 40;

fn receives_are_taken_beyond_the_queue_size() {
    let (node, peer) = connected_pair(Config::default());
    let count = 3 * node.info().rx().size as u64;
    for tag in [None, Some(1)] {
        let post = |_| node.try_post(with(ANYONE).tag(tag), Transfer::Receive(&[Buffer::blank(8)])).unwrap();
        let receives: Vec<Op> = (0..count).map(post).collect();
        peer.run(move |node| {
            (0..count).for_each(|number| _ = node.send(with(peer.home).tag(tag), 8, number));
            node.finish_all()
        });
        (0..).zip(receives).for_each(|(number, receive)| _ = node.wait(receive).holds(8, number));
    }
}

fn a_connection_takes_receives_beyond_the_queue_size() {
    let (party, peer) = connection(CONNECTED);
    let count = party.domain.info.rx().size as u64 + 100;
    let receives: Vec<_> = (0..count).map(|_| party.receive(8)).collect();
    let sending = peer.start_bare(move || (0..count).for_each(|number| own_party().send(ANYONE, 8, number)));
    (0..).zip(receives).for_each(|(number, receive)| _ = party.expect(receive, number));
    sending.join();
}

fn a_connection_takes_small_sends_behind_an_unmatched_one() {
    let (party, peer) = connection(CONNECTED);
    let count = party.domain.info.tx().size as u64 + 100;
    let sending = peer.start_bare(move || {
        let party = own_party();
        let send = |len, seed| party.post(Transfer::Send(&[party.payload(len, seed)]));
        [send(200_000, 0), (1..count).fold(None, |_, seed| Some(send(8, seed))).unwrap()]
    });
    until("the sends", || (party.poll(), sending.is_done().then_some(())).1);
    let first_and_last = sending.join();
    // Sends that found the ring full go only while their sender makes progress.
    let finishing = peer.start_bare(move || first_and_last.into_iter().for_each(|send| _ = own_party().finish(send)));
    (0..count).for_each(|seed| _ = party.expect(party.receive(if seed == 0 { 200_000 } else { 8 }), seed));
    finishing.join();
}

fn receives_end_at_a_million_with_one_warning() {
    let node = Node::open(Config::default());
    // SAFETY: the receives have no memory.
    let post = |tag| unsafe { node.endpoint.post(with(ANYONE).tag(tag), Transfer::Receive(&[Buffer::blank(0)]), tag) };
    let (count, warnings) =
        host::warnings(|| (0..5_000_000).filter(|&tag| tag < 1_100_000 && post(tag).is_ok()).count());
    assert_eq!(count, 1 << 20);
    assert!(matches!(&warnings[..], [only] if only.contains("posted receives")), "{warnings:?}");
}

/// Message `number` is one pattern from that offset, so the sender needs little memory.
fn pattern(count: u64, len: usize) -> Buffer {
    Buffer::payload(count as usize + len, 1)
}

fn expect_pattern(node: &Node, count: u64, len: usize) {
    let whole = pattern(count, len);
    for number in 0..count {
        let done = node.finish(node.receive(with(ANYONE).any_tag(), len));
        assert!(done.tag == number && done.memory().to_vec() == whole.part(number as usize, len).to_vec(), "{number}");
    }
}

fn send_pattern(node: &Node, to: Address, call: Call, count: u64, len: usize) {
    let whole = pattern(count, len);
    for number in 0..count {
        node.post(with(to).tag(number).call(call), Transfer::Send(&[whole.part(number as usize, len)]));
    }
}

/// The receiver waits for a message behind many others, and takes those only then.
fn await_behind(call: Call, count: u64, len: usize) {
    let (node, peer) = connected_pair(Config::default());
    let (awaited, home) = (node.receive(with(ANYONE).tag(AWAITED), 8), peer.home);
    let sending = peer.start(move |peer| {
        send_pattern(peer, home, call, count, len);
        peer.finish(peer.send(with(home).tag(AWAITED), 8, 2));
    });
    node.wait(awaited).holds(8, 2);
    sending.join();
    expect_pattern(&node, count, len);
    peer.run(|peer| peer.finish_all());
}

fn unmatched_sends_hold_no_later_one_up() {
    await_behind(Call::Plain, 1100, 70_000);
}

fn the_awaited_message_passes_the_budget() {
    set_parameter("unexpected_budget", "1M");
    for (call, count, len) in
        [(Call::Plain, 3000, 4000), (Call::Inject, 3000, 4000), (Call::Inject, 9000, 0), (Call::Plain, 1200, 20_000)]
    {
        await_behind(call, count, len);
    }
}

fn injects_past_the_budget_outlive_their_sender() {
    const COUNT: u64 = 3000;
    set_parameter("unexpected_budget", "1M");
    let (node, peer) = connected_pair(Config::default());
    let home = peer.home;
    peer.run(move |peer| send_pattern(peer, home, Call::Inject, COUNT, 4000));
    peer.close();
    expect_pattern(&node, COUNT, 4000);
}

fn a_computing_peer_takes_a_queue_of_injects() {
    let (node, peer) = connected_pair(Config::default());
    let count = node.info().tx().size as u64;
    for len in [0, 900, 4096] {
        peer.run(|peer| peer.hold());
        for number in 0..count {
            let inject = with(peer.at).tag(number).call(Call::Inject);
            node.try_post(inject, Transfer::Send(&[Buffer::payload(len, number)])).expect("an inject");
        }
        peer.run(move |peer| {
            peer.release();
            (0..count).for_each(|number| assert_eq!(peer.expect(with(ANYONE).any_tag(), len, number).tag, number));
        });
    }
}

fn a_receiver_that_closes_with_a_full_ring_still_answers() {
    let (node, peer) = connected_pair(Config::default());
    let (send, home) = (node.send(with(peer.at).tag(1), MIB, 1), peer.home);
    peer.run(|peer| peer.await_arrival(with(ANYONE).tag(1)));
    // Only CMA moves the data with no help from the sender.
    let needs_sender =
        !SETTINGS.uses_shared_memory() || std::env::vars().any(|(name, _)| name.ends_with("DISABLE_CMA"));
    if !needs_sender {
        node.hold();
    }
    let injects = peer.run(move |peer| {
        let inject = |_| peer.try_post(with(home).call(Call::Inject), Transfer::Send(&[Buffer::blank(8)]));
        let injects = (0..2000).map_while(|number| inject(number).ok()).count();
        peer.expect(with(ANYONE).tag(1), MIB, 1);
        injects
    });
    peer.close();
    node.finish(send);
    (0..injects).for_each(|_| assert_eq!(node.finish(node.receive(with(ANYONE), 8)).len, 8));
}

fn an_eager_message_may_be_larger_than_the_budget() {
    set_parameter("cma_threshold", "1G");
    let (node, peer) = connected_pair(Config::default());
    node.finish(node.send(with(peer.at), 400 * MIB, 1));
    peer.run(|peer| peer.expect(with(ANYONE), 400 * MIB, 1));
}

fn flood_with_little_memory(node: &Arc<Node>, spare: usize, count: u64, len: usize) {
    let peer = Peer::of(node, Config::default());
    converse(node, &peer, 4000);
    let awaited = peer.run(move |peer| {
        let awaited = peer.receive(with(ANYONE).tag(AWAITED), 8);
        host::limit(Resource::RLIMIT_AS, (host::memory("VmSize") + spare) as u64);
        awaited
    });
    let ((), warnings) = host::warnings(|| {
        send_pattern(node, peer.at, Call::Plain, count, len);
        node.finish(node.send(with(peer.at).tag(AWAITED), 8, 2));
    });
    assert_eq!(warnings.iter().filter(|warning| warning.contains("rlimit_as")).count(), 1, "{warnings:?}");
    peer.run(move |peer| {
        peer.wait(awaited).holds(8, 2);
        expect_pattern(peer, count, len);
    });
    node.finish_all();
}

fn a_receiver_that_is_short_of_memory_holds_its_sender() {
    let node = Node::open(Config::default());
    flood_with_little_memory(&node, 64 * MIB, 40_000, 4000);
    flood_with_little_memory(&node, 24 * MIB, 3000, 60_000);
}

fn an_unmatched_send_can_be_cancelled() {
    let (node, peer) = connected_pair(Config::default());
    for (len, flags) in [(LARGE, 0), (if SETTINGS.uses_tcp { 2 * MIB } else { 70_000 }, 0), (8, FI_MATCH_COMPLETE)] {
        let sends = [1, 2, 3].map(|seed| node.send(with(peer.at).tag(1).flags(flags), len, seed));
        peer.run(|peer| peer.await_arrival(with(ANYONE).tag(1)));
        node.cancel(sends[1]);
        assert_eq!(node.wait(sends[1]).error, Some(FI_ECANCELED));
        peer.run(move |peer| {
            [1, 3].into_iter().for_each(|seed| _ = peer.expect(with(ANYONE).tag(1), len, seed));
            assert!(peer.peek(with(ANYONE).tag(1)).is_none());
        });
        assert_eq!(node.finish_all(), 2);
    }
}

fn a_send_is_either_cancelled_or_received() {
    let (node, peer) = connected_pair(Config::default());
    for tag in 0..40 {
        let send = node.send(with(peer.at).tag(tag), 300_000, tag);
        let posting = peer.start(move |peer| peer.receive(with(ANYONE).tag(tag), 300_000));
        (0..tag % 8 * 20).for_each(|_| node.poll());
        node.cancel(send);
        let (receive, error) = (posting.join(), node.wait(send).error);
        peer.run(move |peer| {
            if error.is_none() {
                peer.wait(receive).holds(300_000, tag);
            } else {
                peer.cancel(receive);
                let done = peer.wait(receive);
                assert!(error == Some(FI_ECANCELED) && done.error == error && done.memory().is_blank());
            }
        });
    }
}
