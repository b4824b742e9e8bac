//! Remote writes and reads: every call, shape and addressing mode, and every violation.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        every_size_is_written_and_read: each_path,
        every_call_works,
        vectors_of_unequal_shapes_meet: each_path,
        every_addressing_mode_works,
        a_key_is_used_once,
        remote_data_is_reported_after_the_write_has_landed: each_path,
        many_reads_can_be_in_flight: each_path,
        a_large_transfer_needs_no_progress_at_the_target: shm,
        a_violation_is_an_error_and_changes_nothing: each_path,
        a_violation_in_the_first_operation_is_caught,
        one_bad_piece_spoils_the_whole_write: each_path,
        a_closed_region_is_never_touched: each_path,
    ]
}

fn every_size_is_written_and_read() {
    let (node, peer) = pair(Config::default());
    for len in all_sizes() {
        println!("{len} bytes");
        write_and_read(&node, &peer, len);
    }
}

fn await_payload(peer: &Peer, window: Window, seed: u64) {
    peer.run(move |peer| until("a write to land", || peer.exposed(window).mismatch(seed).is_none().then_some(())));
}

fn every_call_works() {
    let (node, peer) = pair(Config::default());
    let inject_size = node.info().tx().inject_size;
    for (call, len) in Call::ALL.into_iter().flat_map(|call| [8, 700, inject_size, 300_000].map(|len| (call, len))) {
        if call.is_inject() && len > inject_size {
            continue;
        }
        println!("{call:?}, {len} bytes");
        let (seed, window) = (fastrand::u64(..), peer.run(move |peer| peer.expose(Buffer::blank(len))));
        let write = node.write(Request { call, data: seed, ..with(peer.at) }, window, seed);
        assert!(call.is_inject() || node.finish(write).flags == FI_RMA | FI_WRITE);
        await_payload(&peer, window, seed);
        if matches!(call, Call::Data | Call::InjectData) {
            assert_eq!(peer.run(|peer| peer.finish(Op::REMOTE).data), seed);
        }
        if Call::BASIC.contains(&call) {
            let read = node.finish(node.read(with(peer.at).call(call), window));
            assert_eq!(read.flags, FI_RMA | FI_READ);
            read.memory().assert_holds(seed);
        }
    }
    assert_eq!((node.finish_all(), peer.run(|peer| peer.finish_all())), (0, 0), "entries that nobody asked for");
}

fn vectors_of_unequal_shapes_meet() {
    let (node, peer) = pair(Config::default());
    let (near, far) = (node.info().tx().iov_limit, node.info().tx().rma_iov_limit);
    let shapes = (1..=near).flat_map(|near| (1..=far).map(move |far| (near, far)));
    for ((near, far), len) in shapes.flat_map(|shape| SAMPLE_SIZES.map(|len| (shape, len))) {
        println!("{len} bytes between {near} pieces and {far}");
        let expose = |len| peer.run(move |peer| peer.expose(Buffer::blank(len)));
        let remote: Vec<Window> = cut(len, far).into_iter().map(expose).collect();
        let (request, payload) = (with(peer.at).flags(FI_DELIVERY_COMPLETE), Buffer::payload(len, 4));
        node.finish(node.post(request, Transfer::Write(&payload.scatter(&cut(len, near)), &remote)));

        let local = Buffer::blank(len).scatter(&cut(len, near));
        node.finish(node.post(with(peer.at).flags(0), Transfer::Read(&local, &remote))).memory().assert_holds(4);
        // Piece by piece too, or a write and a read that are wrong in the same way would pass.
        let pieces: Vec<Buffer> = remote.iter().map(|&w| node.finish(node.read(with(peer.at), w)).memory()).collect();
        Buffer::gather(&pieces).assert_holds(4);
        remote.into_iter().for_each(|window| peer.run(move |peer| drop(peer.withdraw(window))));
    }
}

fn every_addressing_mode_works() {
    for mr_mode in [0, sys::FI_MR_VIRT_ADDR, sys::FI_MR_PROV_KEY, sys::FI_MR_VIRT_ADDR | sys::FI_MR_PROV_KEY] {
        let (node, peer) = pair(Config { mr_mode, ..Config::default() });
        SAMPLE_SIZES.into_iter().for_each(|len| write_and_read(&node, &peer, len));
        if mr_mode & sys::FI_MR_PROV_KEY != 0 {
            let [first, second] =
                [0, 1].map(|_| Region::register(&node.domain, Buffer::blank(8), FI_REMOTE_READ, 5, 0));
            assert_ne!(first.unwrap().window.key, second.unwrap().window.key);
        }
    }
}

fn a_key_is_used_once() {
    let (node, peer) = pair(Config::default());
    for key in [0, 1, u64::MAX - 1] {
        let register = |seed| Region::register(&node.domain, Buffer::payload(100, seed), FI_REMOTE_READ, key, 0);
        for seed in [1, 2] {
            let region = register(seed).unwrap();
            let window = region.window;
            assert_eq!((window.key, register(3).err()), (key, Some(FI_ENOKEY)));
            peer.run(move |node| node.finish(node.read(with(peer.home), window)).memory().assert_holds(seed));
        }
    }
}

fn remote_data_is_reported_after_the_write_has_landed() {
    let (node, peer) = pair(Config::default());
    for len in SAMPLE_SIZES {
        let window = node.expose(Buffer::blank(len));
        let writer =
            peer.start(move |node| drop(node.finish(node.write(with(peer.home).data(u64::MAX - 3), window, 1))));
        let entry = node.finish(Op::REMOTE);
        node.exposed(window).assert_holds(1);
        assert_eq!((entry.flags, entry.data), (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, u64::MAX - 3));
        assert_eq!((entry.len, entry.source), (len, peer.at));
        writer.join();
    }
}

fn many_reads_can_be_in_flight() {
    let (node, peer) = pair(Config::default());
    let whole = peer.run(|peer| peer.expose(Buffer::payload(MIB, 1)));
    let expected = Buffer::payload(MIB, 1);
    let places: Vec<(usize, usize)> = (0..4000).map(|n| (fastrand::usize(..MIB / 2), mixed_size(n, 17))).collect();
    places.iter().for_each(|&(offset, len)| _ = node.read(with(peer.at), whole.part(offset, len)));
    for (done, &(offset, len)) in node.settle().into_iter().zip(&places) {
        assert!(done.ok().memory().to_vec() == expected.part(offset, len).to_vec(), "{len} bytes at {offset}");
    }
}

fn a_large_transfer_needs_no_progress_at_the_target() {
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| (peer.expose(Buffer::blank(4 * MIB)), peer.hold()).0);
    node.finish(node.write(with(peer.at).flags(FI_DELIVERY_COMPLETE), window, 1));
    peer.run(move |peer| peer.exposed(window).assert_holds(1));
    node.finish(node.read(with(peer.at), window)).memory().assert_holds(1);
}

/// Tries a write and a read, and an atomic if the window is of that size.
pub fn assert_denied(node: &Node, at: Address, window: Window, access: u64) {
    let mut attempts = Vec::new();
    if access & FI_WRITE != 0 {
        attempts.extend([node.write(with(at), window, 1), node.write(with(at).data(1), window, 1)]);
        attempts.extend((window.len == 8).then(|| node.offer_add(with(at), window, 1, false).unwrap()));
    }
    if access & FI_READ != 0 {
        attempts.push(node.read(with(at), window));
    }
    attempts.extend((window.len == 8).then(|| node.offer_add(with(at), window, 1, true).unwrap()));
    for (index, op) in attempts.into_iter().enumerate() {
        let done = node.wait(op);
        assert_eq!(done.error, Some(FI_EACCES), "attempt {index} on {window:x?}");
        assert!(done.flags & FI_READ == 0 || done.buffers[0].is_blank(), "a denied read brought data");
    }
}

fn a_violation_is_an_error_and_changes_nothing() {
    for mr_mode in [0, sys::FI_MR_VIRT_ADDR] {
        let (node, peer) = connected_pair(Config { mr_mode, ..Config::default() });
        for len in SAMPLE_SIZES.into_iter().skip(1) {
            let accesses = [FI_REMOTE_READ | FI_REMOTE_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND | FI_RECV];
            let windows = peer.run(move |peer| accesses.map(|access| peer.expose_for(Buffer::payload(len, 7), access)));
            let [open, read_only, write_only, private] = windows;
            let closed = peer.run(move |peer| peer.expose(Buffer::blank(len)));
            node.finish(node.read(with(peer.at), closed));
            peer.run(move |peer| drop(peer.withdraw(closed)));

            let both = FI_READ | FI_WRITE;
            for (window, access) in [
                (Window { key: open.key ^ 1 << 30, ..open }, both),
                (closed, both),
                (open.part(1, len), both),
                (open.part(0, len + 1), both),
                (open.part(usize::MAX, len), both),
                (Window { address: u64::MAX - 7, ..open }, both),
                (read_only, FI_WRITE),
                (write_only, FI_READ),
                (private, both),
            ] {
                assert_denied(&node, peer.at, window, access);
            }
            converse(&node, &peer, 8);
            peer.run(move |peer| windows.into_iter().for_each(|window| peer.withdraw(window).assert_holds(7)));
            assert_eq!(peer.run(|peer| peer.finish_all()), 0, "a denied write was reported at the target");
            write_and_read(&node, &peer, len);
        }
    }
}

/// Before the two have talked, the initiator cannot know the target's regions.
fn a_violation_in_the_first_operation_is_caught() {
    for len in [8, 4000, MIB] {
        let (node, peer) = pair(Config::default());
        let window = peer.run(move |peer| peer.expose(Buffer::blank(len)));
        assert_denied(&node, peer.at, window.part(8, len), FI_WRITE);
        assert!(peer.run(move |peer| peer.exposed(window).is_blank()));
    }
}

fn one_bad_piece_spoils_the_whole_write() {
    let (node, peer) = connected_pair(Config::default());
    for len in SAMPLE_SIZES.into_iter().skip(1) {
        let window = peer.run(move |peer| peer.expose(Buffer::blank(len)));
        let (local, remote) = ([Buffer::payload(len + 2, 1)], [window, window.part(len - 1, 2)]);
        assert_eq!(
            node.wait(node.post(with(peer.at).flags(0), Transfer::Write(&local, &remote))).error,
            Some(FI_EACCES)
        );
        converse(&node, &peer, 8);
        assert!(peer.run(move |peer| peer.withdraw(window).is_blank()));
    }
}

fn a_closed_region_is_never_touched() {
    let (node, peer) = connected_pair(Config::default());
    for len in [8, 4000, 100_000, 4 * MIB].repeat(5) {
        let (window, home) = (node.expose(Buffer::blank(len)), peer.home);
        let writer = peer.start(move |peer| {
            let payload = [Buffer::payload(len, 1)];
            until("a write to be denied", || {
                (0..4).for_each(|_| _ = peer.post(with(home), Transfer::Write(&payload, &[window])));
                peer.settle().iter().find_map(|done| done.error)
            })
        });
        until("a write", || (!node.exposed(window).part(0, 8).is_blank()).then_some(()));
        let memory = node.withdraw(window);
        memory.clear();
        assert_eq!(writer.join(), FI_EACCES);
        converse(&node, &peer, 8);
        assert!(memory.is_blank(), "{len} bytes were written after fi_close");
    }
}
