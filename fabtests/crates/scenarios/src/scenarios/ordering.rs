//! Completion levels, the fence, and each ordering that can be asked for.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        at_every_level_a_completed_buffer_can_be_reused: each_path,
        a_delivered_message_is_in_its_receive_buffer: each_path,
        a_match_complete_send_waits_for_its_receive: each_path,
        the_default_level_can_be_set_for_the_endpoint,
        a_fenced_message_comes_after_earlier_writes: each_path,
        a_fenced_write_comes_after_earlier_reads: each_path,
        reads_and_writes_keep_the_order_asked_for: each_path,
        atomics_keep_the_order_asked_for,
        a_message_follows_a_write_if_asked: each_path,
        a_batch_marked_more_goes_out,
    ]
}

fn at_every_level_a_completed_buffer_can_be_reused() {
    let (node, peer) = pair(Config::default());
    let levels = [FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE];
    for (level, len) in levels.into_iter().flat_map(|level| SAMPLE_SIZES.map(|len| (level, len))) {
        let (receive, window) =
            peer.run(move |peer| (peer.receive(with(ANYONE), len), peer.expose(Buffer::blank(len))));
        peer.run(|peer| peer.hold());
        let request = with(peer.at).flags(level);
        let mut open = vec![node.send(request, len, 1), node.write(request, window, 2)];
        linger(2);
        open.retain(|&op| node.take(op).map(|done| done.ok().memory().clear()).is_none());
        peer.run(|peer| peer.release());
        open.into_iter().for_each(|op| node.finish(op).memory().clear());
        node.finish(node.flush(peer.at, Flush::Remote));
        peer.run(move |peer| {
            peer.wait(receive).holds(len, 1);
            peer.withdraw(window).assert_holds(2);
        });
    }
}

fn assert_delivery(node: &Node, peer: &Peer, request: Request, len: usize) {
    let receive = peer.run(move |peer| (peer.receive(with(ANYONE), len), peer.hold()).0);
    let send = node.send(request, len, 1);
    linger(10);
    if !node.has_ended(send) {
        peer.run(|peer| peer.release());
    }
    node.finish(send);
    peer.run(move |peer| {
        peer.memory_of(receive).unwrap_or_else(|| peer.finish(receive).memory()).assert_holds(1);
        peer.release();
    });
}

fn a_delivered_message_is_in_its_receive_buffer() {
    let (node, peer) = connected_pair(Config::default());
    for len in SAMPLE_SIZES {
        assert_delivery(&node, &peer, with(peer.at).flags(FI_DELIVERY_COMPLETE), len);
    }
}

fn the_default_level_can_be_set_for_the_endpoint() {
    let (node, peer) = connected_pair(Config { tx_flags: FI_DELIVERY_COMPLETE, ..Config::default() });
    for call in [Call::Plain, Call::Vector, Call::Data] {
        assert_delivery(&node, &peer, with(peer.at).call(call), 8);
    }
}

fn a_match_complete_send_waits_for_its_receive() {
    let (node, peer) = pair(Config::default());
    for len in SAMPLE_SIZES {
        let send = node.send(with(peer.at).tag(1).flags(FI_MATCH_COMPLETE), len, 1);
        peer.run(|peer| peer.await_arrival(with(ANYONE).tag(1)));
        converse(&node, &peer, 8);
        assert!(!node.has_ended(send), "{len} bytes");
        peer.run(move |peer| peer.expect(with(ANYONE).tag(1), len, 1));
        node.finish(send);
    }
}

/// The target looks at its memory the moment that the message behind some writes arrives.
fn message_after_writes(config: Config, flags: u64) {
    let (node, peer) = pair(config);
    for len in SAMPLE_SIZES.repeat(3) {
        let (windows, home) = ([len, 8, len].map(|len| node.expose(Buffer::blank(len))), peer.home);
        let receive = node.receive(with(ANYONE), 0);
        let writer = peer.start(move |peer| {
            windows.iter().for_each(|&window| _ = peer.write(with(home), window, 1));
            peer.send(with(home).flags(flags), 0, 0);
            peer.finish_all()
        });
        node.finish(receive);
        windows.iter().for_each(|&window| node.withdraw(window).assert_holds(1));
        writer.join();
    }
}

fn a_fenced_message_comes_after_earlier_writes() {
    message_after_writes(Config::default().and_caps(FI_FENCE), FI_FENCE | FI_DELIVERY_COMPLETE);
}

fn a_message_follows_a_write_if_asked() {
    message_after_writes(Config { order: FI_ORDER_SAW, ..Config::default() }, 0);
}

fn a_fenced_write_comes_after_earlier_reads() {
    let (node, peer) = pair(Config::default().and_caps(FI_FENCE));
    for len in SAMPLE_SIZES.into_iter().skip(1) {
        let window = peer.run(move |peer| peer.expose(Buffer::payload(len, 1)));
        let (tail, fenced) = (window.part(len - 8, 8), with(peer.at).flags(FI_FENCE));
        let ops = [node.read(with(peer.at), window), node.write(fenced, tail, 2), node.read(fenced, tail)];
        let [before, _, after] = ops.map(|op| node.finish(op).memory());
        before.assert_holds(1);
        after.assert_holds(2);
    }
}

/// Random overlapping reads and writes, none waited for, against a copy that executes them in turn.
fn reads_and_writes_keep_the_order_asked_for() {
    for order in [FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW, FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW] {
        let (node, peer) = pair(Config { order, ..Config::default() });
        let limits = node.info().endpoint();
        let largest = limits.max_order_raw_size.min(limits.max_order_war_size).min(limits.max_order_waw_size);
        assert!(largest >= 8, "ordering is granted, and for no size");
        let (model, whole) = (Buffer::blank(2 * MIB), peer.run(|peer| peer.expose(Buffer::blank(2 * MIB))));
        let mut reads = Vec::new();
        for number in 0..500 {
            let (offset, len) = (fastrand::usize(..64), mixed_size(number, 20).min(largest));
            if fastrand::bool() {
                node.write(with(peer.at), whole.part(offset, len), number);
                model.part(offset, len).fill(number);
            } else {
                reads.push((node.read(with(peer.at), whole.part(offset, len)), model.part(offset, len).to_vec()));
            }
        }
        for (read, expected) in reads {
            assert!(
                node.finish(read).memory().to_vec() == expected,
                "a read of {} bytes is out of order",
                expected.len()
            );
        }
        node.finish_all();
    }
}

fn atomics_keep_the_order_asked_for() {
    let (node, peer) = pair(Config { order: FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAW, ..Config::default() });
    let window = peer.run(|peer| peer.expose(Buffer::of(&[0; 8])));
    let ops: Vec<Op> =
        (0..3000).map(|number| node.offer_add(with(peer.at), window, 1, number % 3 == 0).unwrap()).collect();
    for (number, op) in (0..).zip(ops).step_by(3) {
        assert_eq!(node.finish(op).buffers[0].word(), number);
    }
}

fn a_batch_marked_more_goes_out() {
    let (node, peer) = connected_pair(Config::default());
    for number in 0..10 {
        node.send(with(peer.at).tag(number).flags(if number < 9 { FI_MORE } else { 0 }), mixed_size(number, 8), number);
    }
    peer.run(|peer| peer.expect_stream(ANYONE, 0..10, 8));
    assert_eq!(node.finish_all(), 10);
}
