//! Memory that a domain allocates and peers map.

use std::ptr::null_mut;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        it_is_ordinary_memory: each_path,
        bad_input_is_refused_with_a_warning,
        registered_memory_cannot_be_freed,
        a_stopped_target_is_written_read_and_added_to: shm local,
        an_endpoint_maps_its_own_memory: shm,
        keys_bounds_and_rights_hold,
        the_target_hears_of_remote_data_and_counted_accesses,
        a_closed_region_is_never_touched,
        the_memory_of_a_dead_peer_gives_errors,
        atomics_of_both_paths_add_up,
        each_width_of_atomic_changes_only_its_element,
        nothing_passes_an_unread_write: shm,
        messages_take_one_plain_copy_without_cma: shm,
        a_late_sender_still_reaches_mapped_memory: shm,
        freed_memory_is_not_mistaken_for_its_successor: shm,
        memory_is_not_mapped_with_disable_direct: shm,
        mappings_are_limited_and_go_with_the_memory: shm local,
    ]
}

/// A region that is the whole of a blank allocation.
fn share(node: &Node, len: usize, access: u64) -> Window {
    let memory = node.domain.allocate(len, 0).unwrap();
    memory.clear();
    node.expose_for(memory, access)
}

fn unshare(node: &Node, window: Window) {
    node.domain.free(&node.withdraw(window)).unwrap();
}

const BOTH: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

fn mapped(node: &Node) -> u64 {
    node.endpoint.path_stats("mapped").unwrap().messages
}

fn it_is_ordinary_memory() {
    let (node, peer) = pair(Config { mr_mode: sys::FI_MR_VIRT_ADDR, ..Config::default() });
    for len in all_sizes() {
        let window = peer.run(move |peer| {
            let memory = peer.domain.allocate(len + 5000, 0).unwrap();
            assert!(memory.to_vec().iter().all(|&byte| byte == 0));
            memory.clear();
            let window = peer.expose(memory.part(4099, len));
            (window, memory.pointer() as usize)
        });
        let (window, start) = window;
        node.finish(node.write(with(peer.at).flags(FI_DELIVERY_COMPLETE), window, 1));
        let own = node.domain.allocate(len + 1, 0).unwrap();
        let pieces = [own.part(0, len / 3), own.part(len / 3, len - len / 3)];
        node.finish(node.post(with(peer.at).flags(0), Transfer::Read(&pieces, &[window]))).memory().assert_holds(1);
        own.part(0, len).fill(2);
        let send = node.post(with(peer.at), Transfer::Send(&[own.part(0, len)]));
        peer.run(move |peer| {
            let (memory, whole) = (peer.withdraw(window), Buffer::foreign(start as _, len + 5000));
            memory.assert_holds(1);
            peer.finish(peer.post(with(ANYONE), Transfer::Receive(&[memory]))).memory().assert_holds(2);
            assert!(whole.part(0, 4099).is_blank() && whole.rest(4099 + len).is_blank(), "a write went too far");
            peer.domain.free(&whole).unwrap();
        });
        node.finish(send);
        node.domain.free(&own).unwrap();
    }
}

fn bad_input_is_refused_with_a_warning() {
    let (domain, other) = (Config::default().domain().unwrap(), Config::default().domain().unwrap());
    let (memory, table) = (domain.allocate(100, 0).unwrap(), domain.memory_ops());
    let refused = |error, call: &dyn Fn() -> Result<()>| {
        let (result, lines) = host::warnings(call);
        assert_eq!((result, lines.len()), (Err(error), 1), "{lines:?}");
    };
    refused(FI_EINVAL, &|| domain.allocate(0, 0).map(drop));
    refused(FI_EBADFLAGS, &|| domain.allocate(1, 1).map(drop));
    refused(FI_ENOMEM, &|| domain.allocate(usize::MAX, 0).map(drop));
    refused(FI_ENOMEM, &|| domain.allocate(1 << 60, 0).map(drop));
    // SAFETY: each pointer is null or valid.
    refused(FI_EINVAL, &|| status(unsafe { (table.alloc)(domain.object.raw(), 1, 0, null_mut()) }));
    // SAFETY: as above.
    refused(FI_EINVAL, &|| status(unsafe { (table.alloc)(null_mut(), 1, 0, &mut null_mut()) }));
    // SAFETY: as above.
    refused(FI_EINVAL, &|| status(unsafe { (table.free)(domain.fabric.raw().cast(), memory.pointer()) }));
    refused(FI_EINVAL, &|| domain.free(&memory.rest(1)));
    refused(FI_EINVAL, &|| other.free(&memory));
    // SAFETY: the domain is open, and stays so.
    refused(FI_EBUSY, &|| status(unsafe { sys::fi_close(domain.object.fid()) }));
    domain.free(&memory).unwrap();
    refused(FI_EINVAL, &|| domain.free(&memory));
}

fn registered_memory_cannot_be_freed() {
    let node = Node::open(Config::default());
    let [memory, neighbour] = [0, 1].map(|_| node.domain.allocate(10_000, 0).unwrap());
    let (remote, local) = (node.expose(memory.clone()), node.expose_for(memory.part(9000, 8), FI_SEND));
    node.domain.free(&neighbour).unwrap();
    for window in [remote, local] {
        assert_eq!(node.domain.free(&memory), Err(FI_EBUSY));
        node.withdraw(window);
    }
    node.domain.free(&memory).unwrap();
}

fn a_stopped_target_is_written_read_and_added_to() {
    set_parameter("disable_cma", "1");
    for config in [Config::default(), Config::thread_safe()] {
        let (node, peer) = connected_pair(config);
        let whole = peer.run(|peer| share(peer, 8 * MIB, BOTH));
        // A fence would wait for the messages so far.
        node.finish(node.flush(peer.at, Flush::Remote));
        peer.pause();
        let mut count = 0;
        for (seed, len) in (0..).zip(all_sizes()) {
            let window = whole.part(0, len);
            let level = [0, FI_DELIVERY_COMPLETE, FI_FENCE][seed as usize % 3];
            node.finish(node.write(with(peer.at).flags(level), window, seed));
            node.finish(node.read(with(peer.at), window)).memory().assert_holds(seed);
            count += 2;
        }
        node.write(with(peer.at).call(Call::Inject), whole.part(0, 8), 77);
        let first = Buffer::payload(8, 77).word();
        (0..100).for_each(|turn| assert_eq!(node.fetch_add(with(peer.at), whole, 1), first.wrapping_add(turn)));
        assert_eq!(mapped(&node), count + 101);
        peer.resume();
        assert_eq!(peer.run(move |peer| peer.exposed(whole).word()), first.wrapping_add(100));
        peer.run(move |peer| unshare(peer, whole));
    }
}

fn an_endpoint_maps_its_own_memory() {
    let node = Node::open(Config::default());
    let (peer, window) = (Peer::at(Place::Itself, &node, Config::default()), share(&node, 5000, BOTH));
    converse(&node, &peer, 8);
    node.finish(node.write(with(peer.at), window, 1));
    node.exposed(window).assert_holds(1);
    assert_eq!(mapped(&node), 1);
    unshare(&node, window);
}

fn keys_bounds_and_rights_hold() {
    let (node, peer) = connected_pair(Config::default());
    for len in [8, 3000, 100_000] {
        let windows = peer.run(move |peer| [BOTH, FI_REMOTE_READ, FI_REMOTE_WRITE].map(|it| share(peer, len, it)));
        let [open, read_only, write_only] = windows;
        assert!(node.finish(node.read(with(peer.at), open)).memory().is_blank());
        for (window, access) in [
            (Window { key: open.key ^ 1 << 30, ..open }, FI_READ | FI_WRITE),
            (open.part(8, len), FI_READ | FI_WRITE),
            (open.part(usize::MAX, len), FI_READ | FI_WRITE),
            (read_only, FI_WRITE),
            (write_only, FI_READ),
        ] {
            super::rma::assert_denied(&node, peer.at, window, access);
        }
        peer.run(move |peer| {
            assert!(windows.iter().all(|&window| peer.exposed(window).is_blank()));
            windows.into_iter().for_each(|window| unshare(peer, window));
        });
        super::rma::assert_denied(&node, peer.at, open, FI_READ | FI_WRITE);
    }
}

fn the_target_hears_of_remote_data_and_counted_accesses() {
    let caps = Config::default().caps | FI_RMA_EVENT;
    let (node, peer) = connected_pair(Config { caps, ..Config::default() });
    let window = peer.run(|peer| share(peer, 64, BOTH));
    node.finish(node.write(with(peer.at).data(5), window, 1));
    assert_eq!(peer.run(|peer| peer.finish(Op::REMOTE).data), 5);
    peer.run(move |peer| (peer.exposed(window).assert_holds(1), unshare(peer, window)).1);

    let (memory, counter) = (node.domain.allocate(64, 0).unwrap(), Counter::open(&node.domain, 0).unwrap());
    let region = Region::register(&node.domain, memory.clone(), BOTH, 9, FI_RMA_EVENT).unwrap();
    region.count_with(&counter, FI_REMOTE_WRITE).unwrap();
    let (window, home) = (region.window, peer.home);
    peer.run(move |peer| (0..3).for_each(|_| drop(peer.finish(peer.write(with(home), window, 1)))));
    until("the region's count", || (counter.value() == 3).then_some(()));
    drop(region);
    node.domain.free(&memory).unwrap();

    let counting = Peer::of(&node, Config { caps, counted: FI_REMOTE_WRITE, ..Config::default() });
    converse(&node, &counting, 8);
    let window = counting.run(|peer| share(peer, 64, BOTH));
    (0..3).for_each(|_| drop(node.finish(node.write(with(counting.at), window, 1))));
    counting.run(|peer| until("the endpoint's count", || (peer.counter(FI_REMOTE_WRITE).value() == 3).then_some(())));
    counting.run(move |peer| unshare(peer, window));
}

fn a_closed_region_is_never_touched() {
    let (node, peer) = connected_pair(Config::default());
    for len in [8, 4000, 100_000, 4 * MIB].repeat(10) {
        let (window, home) = (share(&node, len, BOTH), peer.home);
        let writer = peer.start(move |peer| {
            let payload = [Buffer::payload(len, 1)];
            until("a write to be denied", || {
                (0..16).for_each(|_| _ = peer.post(with(home), Transfer::Write(&payload, &[window])));
                peer.settle().iter().find_map(|done| done.error)
            })
        });
        until("a write", || (!node.exposed(window).part(0, 8).is_blank()).then_some(()));
        let memory = node.withdraw(window);
        // The end first, which a copy that is still under way has yet to reach.
        memory.rest(len - 8).clear();
        memory.clear();
        assert_eq!(writer.join(), FI_EACCES);
        assert!(memory.is_blank(), "{len} bytes were written after fi_close");
        node.domain.free(&memory).unwrap();
    }
}

fn the_memory_of_a_dead_peer_gives_errors() {
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| share(peer, MIB, BOTH));
    node.finish(node.write(with(peer.at).flags(FI_DELIVERY_COMPLETE), window, 1));
    peer.kill();
    until("a read to fail", || {
        let read = node.offer(with(peer.at), Transfer::Read(&[Buffer::blank(MIB)], &[window]));
        let done = read.ok().map(|op| node.wait(op)).filter(|done| done.error.is_none());
        done.inspect(|done| done.memory().assert_holds(1)).is_none().then_some(())
    });
}

/// An atomic with remote data is run by the target's engine.
fn atomics_of_both_paths_add_up() {
    const COUNT: u64 = 20_000;
    let (node, peer) = connected_pair(Config::default());
    let itself = Peer::at(Place::Itself, &node, Config::default());
    let (window, home) = (share(&node, 8, BOTH), peer.home);
    node.exposed(window).store(0, &[0; 8]);
    let adder = peer.start(move |peer| {
        let seen: Vec<u64> = (0..COUNT).map(|_| peer.fetch_add(with(home), window, 1)).collect();
        assert!(seen.is_sorted_by(|earlier, later| earlier < later));
    });
    let mut own = 0;
    while own == 0 || !adder.is_done() {
        node.finish(node.offer_add(with(itself.at).flags(FI_REMOTE_CQ_DATA), window, 1, false).unwrap());
        node.finish(Op::REMOTE);
        own += 1;
    }
    adder.join();
    assert_eq!((node.exposed(window).word(), mapped(&node)), (COUNT + own, 0));
    assert!(!SETTINGS.uses_shared_memory() || peer.run(|peer| mapped(peer)) == COUNT);
    unshare(&node, window);
}

fn each_width_of_atomic_changes_only_its_element() {
    let (node, peer) = connected_pair(Config::default());
    let whole = peer.run(|peer| share(peer, 128, BOTH));
    let types = [sys::fi_datatype_FI_UINT8, sys::fi_datatype_FI_UINT16, sys::fi_datatype_FI_UINT32];
    let types = types.into_iter().chain([sys::fi_datatype_FI_UINT64, sys::fi_datatype_FI_UINT128]);
    // At the odd offset, and for the widest type, only the target can do it.
    for ((datatype, size), offset) in types.zip([1, 2, 4, 8, 16]).flat_map(|it| [(it, 16), (it, 17)]) {
        node.finish(node.write(with(peer.at), whole, 1));
        let (mut model, target) = (Buffer::payload(128, 1).to_vec(), [whole.part(offset, 2 * size)]);
        let (old, new) = (model[offset..][..2 * size].to_vec(), Buffer::payload(2 * size, 2));
        let mut compare = old.clone();
        compare[0] ^= 1;
        model[offset + size..][..size].copy_from_slice(&new.to_vec()[size..]);
        let (operand, compare, result) = (&[new], &[Buffer::of(&compare)], &[Buffer::blank(2 * size)]);
        let swap = Atomic { datatype, size, op: sys::fi_op_FI_CSWAP, operand, compare, result, target: &target };
        node.finish(node.post(with(peer.at), Transfer::Atomic(swap)));
        assert_eq!(result[0].to_vec(), old);
        assert_eq!(node.finish(node.read(with(peer.at), whole)).memory().to_vec(), model);
    }
    peer.run(move |peer| unshare(peer, whole));
}

fn nothing_passes_an_unread_write() {
    let (node, peer) = connected_pair(Config { order: FI_ORDER_WAW | FI_ORDER_RAW, ..Config::default() });
    let window = peer.run(|peer| (share(peer, 8, BOTH), peer.hold()).0);
    node.finish(node.write(with(peer.at).data(1), window, 1));
    let (write, read) = (node.write(with(peer.at), window, 2), node.read(with(peer.at), window));
    linger(20);
    assert!(peer.run(move |peer| (peer.exposed(window).is_blank(), peer.release()).0));
    node.finish(write);
    node.finish(read).memory().assert_holds(2);
    assert_eq!(mapped(&node), 0);

    node.finish(node.write(with(peer.at), window, 3));
    assert_eq!(mapped(&node), 1, "the path stays shut although the target has caught up");
    peer.run(move |peer| (peer.finish(Op::REMOTE), peer.exposed(window).assert_holds(3), unshare(peer, window)).2);
}

fn mappings_are_limited_and_go_with_the_memory() {
    let count = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:weft-memory").count();
    let (node, peer) = connected_pair(Config::default());
    let windows: Vec<Window> = (0..80).map(|_| peer.run(|peer| share(peer, 100, BOTH))).collect();
    for (seed, &window) in (0..).zip(&windows) {
        node.finish(node.write(with(peer.at), window, seed));
        node.finish(node.read(with(peer.at), window)).memory().assert_holds(seed);
    }
    assert_eq!((count(), mapped(&node)), (64, 128));
    windows.into_iter().for_each(|window| peer.run(move |peer| unshare(peer, window)));
    until("the mappings to go", || (count() == 0).then_some(()));
}

/// Sends a message from the node to the peer, from or into memory that is allocated for it alone.
fn pass(node: &Node, peer: &Peer, len: usize, [from_mapped, into_mapped]: [bool; 2], seed: u64) {
    let memory = move |node: &Node, is_mapped| match is_mapped {
        true => node.domain.allocate(len, 0).unwrap(),
        false => Buffer::blank(len),
    };
    let receive = peer.start(move |peer| {
        let sink = [memory(peer, into_mapped)];
        peer.finish(peer.post(with(ANYONE), Transfer::Receive(&sink))).memory().assert_holds(seed);
        into_mapped.then(|| peer.domain.free(&sink[0]).unwrap());
    });
    let source = [memory(node, from_mapped)];
    source[0].fill(seed);
    node.finish(node.post(with(peer.at), Transfer::Send(&source)));
    receive.join();
    from_mapped.then(|| node.domain.free(&source[0]).unwrap());
}

fn messages_take_one_plain_copy_without_cma() {
    set_parameter("disable_cma", "1");
    let (from, into, both) = ([true, false], [false, true], [true, true]);
    for (len, sides) in [(40_001, from), (70_000, from), (70_000, into), (20 * MIB + 1, into), (3 * MIB, both)] {
        let ((node, peer), mut seeds) = (connected_pair(Config::default()), 0..);
        // A link tries two copies first for a short message, and falls back to them if its peer is slow.
        until("a message that is copied once", || {
            pass(&node, &peer, len, sides, seeds.next()?);
            (mapped(&node) > 0).then_some(())
        });
        assert_eq!(node.endpoint.path_stats("cma").unwrap().messages, 0);
    }
}

fn a_late_sender_still_reaches_mapped_memory() {
    set_parameter("disable_cma", "1");
    let (node, peer) = connected_pair(Config::default());
    let (sink, home) = ([node.domain.allocate(MIB, 0).unwrap()], peer.home);
    let send = peer.run(move |peer| (peer.hold(), peer.send(with(home), MIB, 1)).1);
    let receive = node.post(with(peer.at), Transfer::Receive(&sink));
    (0..5).for_each(|_| (node.poll(), linger(10)).0);
    peer.run(move |peer| _ = peer.finish(send));
    node.finish(receive).memory().assert_holds(1);
    assert_eq!(peer.run(|peer| mapped(peer)), 0);
    node.domain.free(&sink[0]).unwrap();
}

/// The system gives the addresses of freed memory to the next allocation of that size, of either kind.
fn freed_memory_is_not_mistaken_for_its_successor() {
    let (node, peer) = connected_pair(Config::default());
    (0..32).for_each(|seed| pass(&node, &peer, MIB, [seed & 1 == 0, seed & 2 == 0], seed));
    assert_eq!(mapped(&node), 16);
}

fn memory_is_not_mapped_with_disable_direct() {
    set_parameter("disable_direct", "1");
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| share(peer, 100, BOTH));
    node.finish(node.write(with(peer.at), window, 1));
    node.finish(node.read(with(peer.at), window)).memory().assert_holds(1);
    pass(&node, &peer, MIB, [true, true], 2);
    assert_eq!(mapped(&node), 0);
    peer.run(move |peer| unshare(peer, window));
}
