//! More unexpected messages than anybody wanted.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        many_large_messages_can_be_received_in_reverse: each_path,
        the_wanted_tag_matches_behind_fifty_thousand_others,
        a_flood_is_kept_within_the_budget: local,
        the_default_budget_is_256_mebibytes: local heavy,
        an_endless_sender_is_stopped_at_a_million: local heavy,
        a_held_sender_still_answers: local,
    ]
}

fn many_large_messages_can_be_received_in_reverse() {
    let (node, peer) = pair(Config::default());
    let len = |tag| 100_000 + tag as usize;
    (0..600).for_each(|tag| _ = node.send(with(peer.at).tag(tag), len(tag), tag));
    peer.run(move |peer| (0..600).rev().for_each(|tag| _ = peer.expect(with(ANYONE).tag(tag), len(tag), tag)));
    assert_eq!(node.finish_all(), 600);
}

fn the_wanted_tag_matches_behind_fifty_thousand_others() {
    const COUNT: u64 = 50_000;
    let (node, peer) = pair(Config::default());
    let sender = peer.start(move |node| node.send_stream(peer.home, 0..COUNT + 1, 8));
    node.expect(with(ANYONE).tag(COUNT), mixed_size(COUNT, 8), COUNT);
    node.expect_stream(ANYONE, 0..COUNT, 8);
    sender.join();
}

/// What a message may cost each side once only its envelope is sent.
const ENVELOPE: usize = 512;

/// Sends messages that the node takes in and does not receive.
fn flood(node: &Node, peer: &Peer, len: usize, count: u64) {
    let home = peer.home;
    peer.run(move |peer| {
        (0..count).for_each(|number| _ = peer.send(with(home).tag(number), len, number));
        peer.send(with(home), 0, 0)
    });
    node.expect(with(peer.at), 0, 0);
}

fn hold_at(budget: usize, len: usize, sent: u64) {
    // What the sockets hold comes whole, since it was sent before the sender was told to hold.
    let (in_flight, sent) =
        if SETTINGS.uses_tcp { (12 * MIB, sent.max((64 * MIB / len) as u64)) } else { (2 * MIB, sent) };
    let (node, flooder) = connected_pair(Config::default());
    let (other, before) = (Peer::of(&node, Config::default()), host::Usage::now());
    let ((), warnings) = host::warnings(|| flood(&node, &flooder, len, sent));
    let grown = host::Usage::now().heap - before.heap;
    assert!(
        (budget / 2..budget + in_flight + sent as usize * ENVELOPE).contains(&grown),
        "{grown} bytes for {sent} messages"
    );
    assert_eq!(warnings.iter().filter(|warning| warning.contains("unexpected_budget")).count(), 1, "{warnings:?}");

    exercise(&node, &other);
    other.run(move |node| drop(node.finish(node.send(with(other.home), 1000, 1))));
    node.expect(with(other.at), 1000, 1);
    (0..sent).for_each(|number| assert_eq!(node.expect(with(flooder.at).any_tag(), len, number).tag, number));
    flooder.run(|peer| peer.finish_all());
    converse(&node, &flooder, len);
}

fn a_flood_is_kept_within_the_budget() {
    set_parameter("unexpected_budget", "2M");
    [(700, 12_000), (4096, 4000), (40_000, 500)].into_iter().for_each(|(len, sent)| hold_at(2 * MIB, len, sent));
}

fn the_default_budget_is_256_mebibytes() {
    hold_at(256 * MIB, 4096, 100_000);
}

fn an_endless_sender_is_stopped_at_a_million() {
    const CEILING: usize = 1 << 20;
    set_parameter("unexpected_budget", "8M");
    let node = Node::open(Config::default());
    let flooder = Peer::of(&node, Config { selective: true, ..Config::default() });
    let (home, before) = (flooder.home, host::Usage::now());
    let ((sent, used), warnings) = host::warnings(|| {
        flooder.run(move |peer| {
            let (before, message) = (host::Usage::now(), [Buffer::payload(4000, 1)]);
            // SAFETY: the message is never freed. With no flag, no send has a completion.
            let send = |_| {
                unsafe { peer.endpoint.post(with(home).flags(0), Transfer::Send(&message), 0) }.map(|()| Op::REMOTE)
            };
            let sent = peer.fill(300, send).len();
            std::mem::forget(message);
            (sent, host::Usage::now().heap - before.heap)
        })
    });
    let grown = host::Usage::now().heap - before.heap;
    assert!((CEILING..CEILING + 10_000).contains(&sent), "{sent} sends");
    assert!(
        grown < CEILING * ENVELOPE && used < 2 * CEILING * ENVELOPE,
        "{grown} bytes here, and {used} at the sender"
    );
    println!("{}{grown} bytes here, and {used} at the sender", host::REPORT);
    assert_eq!(warnings.iter().filter(|warning| warning.contains("unmatched sends")).count(), 1, "{warnings:?}");
    exercise(&node, &Peer::of(&node, Config::default()));
}

fn a_held_sender_still_answers() {
    set_parameter("unexpected_budget", "1M");
    let (node, flooder) = connected_pair(Config::default());
    flood(&node, &flooder, 700, 3000);
    for len in SAMPLE_SIZES {
        let receive = flooder.run(move |peer| peer.receive(with(ANYONE), len));
        node.finish(node.send(with(flooder.at).flags(FI_MATCH_COMPLETE), len, 1));
        flooder.run(move |peer| drop(peer.wait(receive).holds(len, 1)));
        write_and_read(&node, &flooder, len);
    }
}
