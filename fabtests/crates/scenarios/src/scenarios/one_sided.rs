//! RMA of RDM endpoints on a device, which needs no call at the target.

use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_providers_key_needs_no_call_at_the_target: verbs,
        an_applications_key_needs_one_answer: verbs,
        ordered_accesses_need_no_call_at_the_target: verbs,
        a_refused_access_fails_alone: verbs,
        a_long_write_past_the_end_changes_nothing: verbs,
        a_write_that_has_landed_is_not_made_again: verbs,
        injected_writes_need_no_further_call: verbs,
        a_key_follows_its_new_region: verbs,
        a_closed_region_is_never_touched: verbs,
        a_region_that_gets_a_counter_is_counted: verbs,
        a_region_without_the_promise_follows_its_new_pages: verbs,
        injected_writes_outlive_a_close: verbs,
        a_stream_of_large_messages_is_whole: verbs,
        a_stream_of_large_writes_is_whole: verbs,
        a_stream_of_large_reads_is_whole: verbs,
    ]
}

const DEVICE_KEYS: u32 = sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;
/// The registration modes that take a path of their own.
const MODES: [u32; 3] = [DEVICE_KEYS, sys::FI_MR_ALLOCATED, 0];

fn by_rdma(node: &Node) -> u64 {
    node.endpoint.path_stats("verbs_rdma").unwrap().messages
}

fn pair_with(mr_mode: u32) -> (Arc<Node>, Peer) {
    connected_pair(Config { mr_mode, ..Config::default() })
}

/// Reads a window until the device serves that.
fn learn(node: &Node, peer: &Peer, window: Window) {
    let before = by_rdma(node);
    until("a read by RDMA", || {
        (node.finish(node.read(with(peer.at), window.part(0, 1))), by_rdma(node) > before).1.then_some(())
    });
}

fn assert_needs_no_call(node: &Node, peer: &Peer, whole: Window) {
    peer.run(|peer| peer.hold());
    let (before, lens) = (by_rdma(node), [1, 8, 65, 4096, 4097, 64 * KIB, 2 * MIB + 1]);
    for (seed, len) in (0..).zip(lens) {
        let (window, level) = (whole.part(3, len), [0, FI_DELIVERY_COMPLETE][seed as usize % 2]);
        node.finish(node.write(with(peer.at).flags(level), window, seed));
        let pieces = [len / 3, len - len / 3].map(Buffer::blank);
        node.finish(node.post(with(peer.at).flags(0), Transfer::Read(&pieces, &[window]))).memory().assert_holds(seed);
        assert_eq!(peer.run(move |peer| peer.exposed(whole).part(3, len).mismatch(seed)), None);
    }
    assert_eq!(by_rdma(node) - before, 2 * lens.len() as u64);
    peer.run(|peer| peer.release());
}

fn a_providers_key_needs_no_call_at_the_target() {
    let (node, peer) = pair_with(DEVICE_KEYS);
    assert_needs_no_call(&node, &peer, peer.run(|peer| peer.expose(Buffer::blank(3 * MIB))));
}

fn an_applications_key_needs_one_answer() {
    for mr_mode in [sys::FI_MR_ALLOCATED, 0] {
        let (node, peer) = pair_with(mr_mode);
        let window = peer.run(|peer| peer.expose(Buffer::blank(3 * MIB)));
        node.finish(node.read(with(peer.at), window.part(0, 8)));
        converse(&node, &peer, 8);
        assert_needs_no_call(&node, &peer, window);
    }
}

fn ordered_accesses_need_no_call_at_the_target() {
    let order = FI_ORDER_WAW | FI_ORDER_RAW | FI_ORDER_WAR;
    let (node, peer) = connected_pair(Config { order, mr_mode: DEVICE_KEYS, ..Config::default() });
    let window = peer.run(|peer| (peer.expose(Buffer::blank(300 * KIB)), peer.hold()).0);
    let round = |seed| {
        [100 + seed, seed].into_iter().for_each(|seed| _ = node.write(with(peer.at), window, seed));
        (node.read(with(peer.at), window), seed)
    };
    Vec::from_iter((0..6).map(round))
        .into_iter()
        .for_each(|(read, seed)| node.finish(read).memory().assert_holds(seed));
    node.finish_all();
    assert_eq!(by_rdma(&node), 18);
}

fn a_refused_access_fails_alone() {
    for mr_mode in MODES {
        let (node, peer) = pair_with(mr_mode);
        let [open, read_only] = peer.run(|peer| {
            [FI_REMOTE_READ | FI_REMOTE_WRITE, FI_REMOTE_READ]
                .map(|access| peer.expose_for(Buffer::blank(2 * KIB), access))
        });
        for (round, wrong) in
            (0..).zip([open.part(2 * KIB - 4, 8), read_only, Window { key: open.key ^ 1 << 40, ..open }])
        {
            learn(&node, &peer, open);
            let (to, halves) = (with(peer.at), [open.part(0, KIB), open.part(KIB, KIB)]);
            let before = [node.write(to, halves[0], round), node.send(to, 100, round)];
            let refused = node.write(to, wrong, 99);
            let after = [node.write(to, halves[1], round), node.send(to, 100 * KIB, round)];
            assert_eq!(node.wait(refused).error, Some(FI_EACCES));
            peer.run(move |peer| {
                [100, 100 * KIB].into_iter().for_each(|len| _ = peer.expect(with(ANYONE), len, round))
            });
            before.into_iter().chain(after).for_each(|op| _ = node.finish(op));
            halves.into_iter().for_each(|half| node.finish(node.read(to, half)).memory().assert_holds(round));
        }
        assert!(peer.run(move |peer| peer.exposed(read_only).is_blank()));
        learn(&node, &peer, open);
    }
}

fn a_long_write_past_the_end_changes_nothing() {
    for lens in [[2 * MIB].as_slice(), &[MIB, MIB]] {
        let (node, peer) = pair_with(DEVICE_KEYS);
        let window = peer.run(|peer| peer.expose(Buffer::blank(3 * MIB / 2)));
        let pieces = Vec::from_iter(lens.iter().map(|&len| Buffer::payload(len, 1)));
        let write = node.post(with(peer.at).flags(0), Transfer::Write(&pieces, &[window.part(0, 2 * MIB)]));
        assert_eq!(node.wait(write).error, Some(FI_EACCES));
        assert!(peer.run(move |peer| peer.exposed(window).is_blank()));
    }
}

/// The queue pair is replaced while the writer has yet to read the completion.
fn a_write_that_has_landed_is_not_made_again() {
    let (node, peer) = pair_with(DEVICE_KEYS);
    let (ours, theirs, home) =
        (node.expose(Buffer::blank(8)), peer.run(|peer| peer.expose(Buffer::blank(8))), peer.home);
    learn(&node, &peer, theirs);
    peer.run(move |peer| (_ = peer.write(with(home), ours, 1), peer.hold()).1);
    until("the write", || node.exposed(ours).mismatch(1).is_none().then_some(()));
    node.exposed(ours).clear();
    let refused = node.write(with(peer.at), theirs.part(4, 8), 2);
    linger(200);
    peer.run(|peer| (peer.release(), peer.finish_all()).0);
    assert_eq!(node.wait(refused).error, Some(FI_EACCES));
    assert!(node.exposed(ours).is_blank());
}

fn injected_writes_need_no_further_call() {
    const COUNT: usize = 60;
    let (node, peer) = pair_with(DEVICE_KEYS);
    let (window, home) = (node.expose(Buffer::blank(100 * COUNT)), peer.home);
    peer.run(move |peer| {
        (0..COUNT).for_each(|at| _ = peer.write(with(home).call(Call::Inject), window.part(100 * at, 100), at as u64));
        peer.hold();
    });
    let has_landed = |at| node.exposed(window).part(100 * at, 100).mismatch(at as u64).is_none();
    until("the writes", || (0..COUNT).all(has_landed).then_some(()));
}

/// Half of the time the initiator has not heard of the close when it uses the key again.
fn a_key_follows_its_new_region() {
    let (node, peer) = pair_with(sys::FI_MR_ALLOCATED);
    let (memories, home) = ([0; 2].map(|_| Buffer::blank(KIB)), peer.home);
    for round in 0..8 {
        let (memory, other) = (&memories[round % 2], &memories[1 - round % 2]);
        other.clear();
        let region = Region::register(&node.domain, memory.clone(), FI_REMOTE_READ | FI_REMOTE_WRITE, 7, 0).unwrap();
        let window = region.window;
        if round % 4 < 2 {
            converse(&node, &peer, 8);
        }
        peer.run(move |peer| {
            let before = by_rdma(peer);
            until("a write by RDMA", || {
                peer.finish(peer.write(with(home).flags(FI_DELIVERY_COMPLETE), window, round as u64));
                (by_rdma(peer) > before).then_some(())
            });
            peer.hold();
        });
        memory.assert_holds(round as u64);
        assert!(other.is_blank());
    }
}

fn a_closed_region_is_never_touched() {
    for (mr_mode, len) in MODES.into_iter().flat_map(|mode| [(mode, 8), (mode, 300 * KIB)]) {
        let (node, peer) = pair_with(mr_mode);
        let (window, home) = (node.expose(Buffer::blank(len)), peer.home);
        let write = move |peer: &Node| {
            let payload = [Buffer::payload(len, 1)];
            (0..4).for_each(|_| _ = peer.post(with(home), Transfer::Write(&payload, &[window])));
            peer.settle().iter().find_map(|done| done.error)
        };
        peer.run(move |peer| {
            until("a write by RDMA", || (assert_eq!(write(peer), None), by_rdma(peer) > 0).1.then_some(()))
        });
        let writer = peer.start(move |peer| until("a write to be denied", || write(peer)));
        linger(20);
        let memory = node.withdraw(window);
        memory.clear();
        assert_eq!(writer.join(), FI_EACCES);
        assert!(memory.is_blank(), "{len} bytes were written after fi_close");
    }
}

fn a_region_that_gets_a_counter_is_counted() {
    for mr_mode in MODES {
        let (node, peer) = connected_pair(Config { mr_mode, ..Config::default().and_caps(FI_RMA_EVENT) });
        let region = Region::register(&node.domain, Buffer::blank(64), FI_REMOTE_WRITE, 9, 0).unwrap();
        let (window, home, counter) = (region.window, peer.home, Counter::open(&node.domain, 0).unwrap());
        let write = move |peer: &Node| peer.finish(peer.write(with(home).flags(FI_DELIVERY_COMPLETE), window, 1));
        peer.run(move |peer| until("a write by RDMA", || (write(peer), by_rdma(peer) > 0).1.then_some(())));
        region.count_with(&counter, FI_REMOTE_WRITE).unwrap();
        peer.run(move |peer| (0..3).for_each(|_| drop(write(peer))));
        assert_eq!(counter.value(), 3);
        drop(region);
    }
}

fn a_region_without_the_promise_follows_its_new_pages() {
    let (node, peer) = pair_with(0);
    let whole = Buffer::blank(256 * KIB);
    let memory = whole.part(whole.pointer().align_offset(64 * KIB), 64 * KIB);
    let (window, home) = (node.expose(memory.clone()), peer.home);
    for seed in 0..4 {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the pages lie within the buffer.
        let mapped = unsafe { libc::mmap(memory.pointer(), memory.len(), rights, flags | libc::MAP_FIXED, -1, 0) };
        assert_eq!(mapped, memory.pointer());
        memory.fill(seed);
        peer.run(move |peer| {
            let before = by_rdma(peer);
            until("a read by RDMA", || {
                peer.finish(peer.read(with(home), window)).memory().assert_holds(seed);
                (by_rdma(peer) > before).then_some(())
            })
        });
    }
}

/// They are more than the queue pair takes at once.
fn injected_writes_outlive_a_close() {
    const COUNT: usize = 200;
    let (node, peer) = pair_with(DEVICE_KEYS);
    let (window, home) = (node.expose(Buffer::blank(100 * COUNT)), peer.home);
    peer.run(move |peer| {
        peer.hold();
        (0..COUNT).for_each(|at| _ = peer.write(with(home).call(Call::Inject), window.part(100 * at, 100), at as u64));
    });
    peer.close();
    (0..COUNT).for_each(|at| node.exposed(window).part(100 * at, 100).assert_holds(at as u64));
}

/// Long enough to be striped where there are two rails, and with no even halves.
const LARGE: usize = MIB + 12_345;
const STREAM: u64 = 12;

fn a_stream_of_large_messages_is_whole() {
    let (node, peer) = pair_with(0);
    (0..STREAM).for_each(|_| deliver(&node, &peer, LARGE));
    assert_eq!(by_rdma(&node), STREAM);
}

fn a_stream_of_large_writes_is_whole() {
    let (node, peer) = pair_with(DEVICE_KEYS);
    let window = peer.run(|peer| peer.expose(Buffer::blank(LARGE)));
    for seed in 0..STREAM {
        node.finish(node.write(with(peer.at), window, seed));
        assert_eq!(peer.run(move |peer| peer.exposed(window).mismatch(seed)), None);
    }
    assert_eq!(by_rdma(&node), STREAM);
}

fn a_stream_of_large_reads_is_whole() {
    let (node, peer) = pair_with(sys::FI_MR_ALLOCATED);
    let window = peer.run(|peer| peer.expose(Buffer::payload(LARGE, 1)));
    (0..STREAM).for_each(|_| node.finish(node.read(with(peer.at), window)).memory().assert_holds(1));
    assert_eq!(by_rdma(&node), STREAM);
}
