//! More unexpected messages than anybody wanted.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        many_large_messages_can_be_received_in_reverse: each_path,
        the_wanted_tag_matches_behind_fifty_thousand_others,
        an_endless_sender_is_held_at_the_budget: local,
        the_default_budget_is_256_mebibytes: local heavy,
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

/// Sends until that stays refused, and gives the count. A pause of the receiver's is not taken for a refusal.
fn flood(node: &Node, peer: &Peer, len: usize, budget: usize) -> u64 {
    let (home, mut sent) = (peer.home, 0);
    loop {
        let more = peer.run(move |peer| {
            let send = |n| peer.try_post(with(home).tag(sent + n), Transfer::Send(&[Buffer::payload(len, sent + n)]));
            let more = peer.fill(20, send).len() as u64;
            peer.take_all().into_iter().for_each(|done| drop(done.ok()));
            more
        });
        sent += more;
        assert!(sent as usize * len < budget + 128 * MIB, "the sender is not held");
        if more == 0 {
            return sent;
        }
        node.poll();
    }
}

fn hold_at(budget: usize, len: usize) {
    let (node, flooder) = connected_pair(Config::default());
    let (other, before) = (Peer::of(&node, Config::default()), host::Usage::now());
    let (sent, warnings) = host::warnings(|| flood(&node, &flooder, len, budget));
    let grown = host::Usage::now().heap - before.heap;
    assert!((budget / 2..budget + budget / 2 + 2 * MIB).contains(&grown), "{grown} bytes for {sent} messages");
    assert!(matches!(&warnings[..], [only] if only.contains("unexpected_budget")), "{warnings:?}");

    exercise(&node, &other);
    other.run(move |node| drop(node.finish(node.send(with(other.home), 1000, 1))));
    node.expect(with(other.at), 1000, 1);
    (0..sent).for_each(|number| assert_eq!(node.expect(with(flooder.at).any_tag(), len, number).tag, number));
    flooder.run(|peer| peer.finish_all());
    converse(&node, &flooder, len);
}

fn an_endless_sender_is_held_at_the_budget() {
    set_parameter("unexpected_budget", "8M");
    [0, 700, 4096, 40_000].into_iter().for_each(|len| hold_at(8 * MIB, len));
}

fn the_default_budget_is_256_mebibytes() {
    hold_at(256 * MIB, 4096);
}

fn a_held_sender_still_answers() {
    set_parameter("unexpected_budget", "1M");
    let (node, flooder) = connected_pair(Config::default());
    flood(&node, &flooder, 700, MIB);
    for len in SAMPLE_SIZES {
        let receive = flooder.run(move |peer| peer.receive(with(ANYONE), len));
        node.finish(node.send(with(flooder.at).flags(FI_MATCH_COMPLETE), len, 1));
        flooder.run(move |peer| drop(peer.wait(receive).holds(len, 1)));
        write_and_read(&node, &flooder, len);
    }
}
