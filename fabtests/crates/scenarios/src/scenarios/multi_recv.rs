//! `FI_MULTI_RECV`: slices never overlap, and a buffer is released once, after its last message.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        mixed_sizes_get_slices_of_their_own: each_path,
        messages_that_came_first_get_slices_too: each_path,
        several_senders_share_a_buffer: each_path,
        the_minimum_decides_the_release,
        a_message_too_long_for_the_rest_is_never_lost_silently,
        the_release_is_reported_under_selective_completion,
        a_cancelled_buffer_is_given_back,
    ]
}

const MINIMUM: u32 = sys::FI_OPT_MIN_MULTI_RECV;
const BITS: u32 = 19;

/// The messages that land in a buffer until it is released, by offset. The ledger sees to it that no entry follows.
fn slices(node: &Node, op: Op) -> Vec<(Entry, Buffer)> {
    let mut slices = Vec::new();
    loop {
        let done = node.finish(op);
        if done.flags & FI_RECV != 0 {
            let whole = done.memory();
            let slice =
                whole.part(done.buffer.checked_sub(whole.pointer() as usize).expect("an address inside"), done.len);
            // The data has to be there when the entry is.
            slice.assert_holds(done.data);
            slices.push((done.entry, slice));
        }
        if done.flags & FI_MULTI_RECV != 0 {
            break;
        }
    }
    slices.sort_by_key(|(entry, _)| (entry.buffer, entry.len > 0, entry.data));
    for pair in slices.windows(2) {
        assert!(pair[0].0.buffer + pair[0].0.len <= pair[1].0.buffer, "{:?} overlaps {:?}", pair[0].0, pair[1].0);
    }
    slices.iter().for_each(|(entry, slice)| slice.assert_holds(entry.data));
    slices
}

fn send_numbered(node: &Node, to: Address, number: u64, len: usize) -> Op {
    node.send(with(to).data(number), len, number)
}

/// Each sender sends more than three buffers' worth. Its messages have to fill them in order.
fn fill_buffers(senders: usize, messages_first: bool) {
    for (by_default, before_enable) in [(true, true), (false, false)] {
        let config = Config { rx_flags: if by_default { FI_MULTI_RECV } else { 0 }, ..Config::default() };
        let node = Node::prepare(&config.domain().unwrap(), config).unwrap();
        if before_enable {
            node.endpoint.set_option(MINIMUM, 1 << BITS).unwrap();
        }
        let node = node.enable().unwrap();
        if !before_enable {
            node.endpoint.set_option(MINIMUM, 1 << BITS).unwrap();
        }
        assert_eq!(node.endpoint.option(MINIMUM), Ok(1 << BITS));

        let peers: Vec<Peer> = (0..senders).map(|_| Peer::of(&node, Config::default())).collect();
        let request = if by_default { with(ANYONE) } else { with(ANYONE).flags(FI_MULTI_RECV) };
        let post = || [0; 3].map(|_| node.receive(request, 2 * MIB));
        let early = (!messages_first).then(post);
        for peer in &peers {
            let home = peer.home;
            peer.run(move |peer| (0..400).for_each(|n| _ = send_numbered(peer, home, n, 1 + mixed_size(n, BITS - 1))));
        }
        linger(if messages_first { 50 } else { 0 });
        let mut next = vec![0; senders];
        for op in early.unwrap_or_else(post) {
            let slices = slices(&node, op);
            let used: usize = slices.iter().map(|(entry, _)| entry.len).sum();
            assert!(2 * MIB - used < (1 << BITS) + 64 * slices.len(), "released with only {used} bytes used");
            for (entry, _) in slices {
                let number = &mut next[entry.source as usize];
                assert_eq!((entry.data, entry.len), (*number, 1 + mixed_size(*number, BITS - 1)));
                *number += 1;
            }
        }
    }
}

fn mixed_sizes_get_slices_of_their_own() {
    fill_buffers(1, false);
}

fn messages_that_came_first_get_slices_too() {
    fill_buffers(1, true);
}

fn several_senders_share_a_buffer() {
    fill_buffers(3, false);
}

fn the_minimum_decides_the_release() {
    // A buffer is released when its free space falls below the minimum, not when it reaches it.
    for (minimum, fitting) in [(1, 8), (128, 8), (129, 7), (512, 5), (4096, 1)] {
        let (node, peer) = pair(Config::default());
        node.endpoint.set_option(MINIMUM, minimum).unwrap();
        let (buffer, next) = (node.receive(with(ANYONE).flags(FI_MULTI_RECV), 1024), node.receive(with(ANYONE), 128));
        peer.run(move |node| (0..=fitting).for_each(|number| _ = send_numbered(node, peer.home, number, 128)));
        assert_eq!(slices(&node, buffer).len() as u64, fitting, "with a minimum of {minimum}");
        node.wait(next).holds(128, fitting);
    }
}

/// The manual allows the message to be truncated or to go to the next buffer.
fn a_message_too_long_for_the_rest_is_never_lost_silently() {
    let (node, peer) = pair(Config::default());
    node.endpoint.set_option(MINIMUM, 16).unwrap();
    let (buffer, next) = (node.receive(with(ANYONE).flags(FI_MULTI_RECV), 1000), node.receive(with(ANYONE), 600));
    peer.run(move |node| [1, 2].map(|number| send_numbered(node, peer.home, number, 600)));
    let mut entries = vec![node.finish(buffer)];
    while entries.last().unwrap().flags & FI_MULTI_RECV == 0 {
        entries.push(node.wait(buffer));
    }
    entries[0].memory().part(0, 600).assert_holds(1);
    match entries.iter().find(|done| done.error.is_some()) {
        Some(cut) => assert_eq!((cut.error, cut.len + cut.excess), (Some(FI_ETRUNC), 600)),
        None => drop(node.wait(next).holds(600, 2)),
    }
}

fn the_release_is_reported_under_selective_completion() {
    let node = Node::open(Config { selective: true, ..Config::default() });
    let peer = Peer::of(&node, Config::default());
    node.endpoint.set_option(MINIMUM, 64).unwrap();
    let buffer = node.receive(with(ANYONE).flags(FI_MULTI_RECV), 256);
    peer.run(move |node| (0..4).for_each(|number| _ = send_numbered(node, peer.home, number, 64)));
    let release = node.finish(buffer);
    assert_ne!(release.flags & FI_MULTI_RECV, 0);
    (0..4).for_each(|number| release.memory().part(64 * number, 64).assert_holds(number as u64));
}

fn a_cancelled_buffer_is_given_back() {
    let (node, peer) = pair(Config::default());
    let buffer = node.receive(with(ANYONE).flags(FI_MULTI_RECV), MIB);
    peer.run(move |node| send_numbered(node, peer.home, 1, 100));
    assert_eq!(node.finish(buffer).flags & FI_MULTI_RECV, 0);
    node.cancel(buffer);
    let done = node.wait(buffer);
    assert_eq!(done.error, Some(FI_ECANCELED));
    peer.run(move |node| send_numbered(node, peer.home, 2, 100));
    node.expect(with(ANYONE), 100, 2);
    assert!(done.memory().rest(100).is_blank());
}
