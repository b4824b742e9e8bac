//! RDM endpoints on a device: their two data paths, making links, flow control, and the limits on pinned memory.

use std::sync::Arc;

use nix::sys::resource::Resource;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        every_operation_works: verbs,
        small_transfers_are_sent_and_large_ones_move_by_rdma: verbs,
        the_rdma_threshold_can_be_moved: verbs,
        an_external_queue_pair_talks_to_a_managed_one: verbs,
        crossed_connects_deliver_each_message_once: verbs,
        a_remapped_buffer_sends_its_new_bytes: verbs,
        a_shallow_receiver_that_pauses_gets_everything: verbs,
        queues_larger_than_the_devices_work: verbs,
        peers_that_have_gone_leave_room_for_as_many: verbs,
        an_idle_peer_pins_three_buffers: verbs,
        an_idle_peer_pins_three_small_buffers: verbs,
        small_buffers_talk_to_large_ones: verbs,
        the_defaults_fit_8_mib_of_locked_memory: verbs root,
        a_transfer_that_cannot_be_pinned_is_copied: verbs root,
        too_little_locked_memory_is_named_and_can_be_mended: verbs root,
    ]
}

/// The messages that an endpoint has sent through buffers, and by RDMA.
fn counts(node: &Node) -> [u64; 2] {
    ["verbs_send", "verbs_rdma"].map(|path| node.endpoint.path_stats(path).unwrap().messages)
}

fn every_operation_works() {
    let (node, peer) = pair(Config::default());
    exercise(&node, &peer);
    let window = peer.run(|peer| peer.expose(Buffer::of(&5u64.to_ne_bytes())));
    assert_eq!([2, 0].map(|amount| node.fetch_add(with(peer.at), window, amount)), [5, 7]);
}

fn assert_threshold(threshold: usize) {
    let (node, peer) = pair(Config::default());
    deliver(&node, &peer, threshold);
    assert_eq!(counts(&node), [1, 0]);
    deliver(&node, &peer, threshold + 1);
    assert_eq!(counts(&node), [1, 1]);
    write_and_read(&node, &peer, MIB);
    assert_eq!(counts(&node), [1, 3]);
}

fn small_transfers_are_sent_and_large_ones_move_by_rdma() {
    assert_threshold(64 * KIB);
}

fn the_rdma_threshold_can_be_moved() {
    set_parameter("rdma_threshold", "16K");
    assert_threshold(16 * KIB);
}

fn an_external_queue_pair_talks_to_a_managed_one() {
    let peers = [(); 2].map(|()| Peer::spawn());
    set_parameter("external_qp", 1);
    let node = Node::open(Config::default());
    let [called, calling] = peers.map(|peer| peer.join(&node, Config::default()));
    converse(&node, &called, MIB);
    deliver_back(&node, &calling, MIB);
    deliver(&node, &calling, MIB);
}

fn crossed_connects_deliver_each_message_once() {
    let peer = Peer::spawn();
    let exchange = |node: &Node, other: Address| {
        (0..4).for_each(|tag| _ = node.send(with(other).tag(tag), 100, tag));
        (0..4).for_each(|tag| _ = node.expect(with(other).any_tag(), 100, tag));
        node.finish_all();
    };
    for _ in 0..10 {
        let node = Node::open(Config::default());
        peer.open(Config::default());
        let (name, at) = (node.name(), node.insert(peer.name()));
        let home = peer.run(move |peer| peer.insert(name));
        let theirs = peer.start(move |peer| exchange(peer, home));
        exchange(&node, at);
        theirs.join();
        let peek = node.wait(node.post(with(at).any_tag().flags(FI_PEEK), Transfer::Receive(&[])));
        assert_eq!(peek.error, Some(FI_ENOMSG));
    }
}

fn a_remapped_buffer_sends_its_new_bytes() {
    let (node, peer) = pair(Config::default());
    let whole = Buffer::blank(2 * MIB);
    let buffer = whole.part(whole.pointer().align_offset(64 * KIB), MIB);
    for seed in 0..3 {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the pages lie within the buffer, and are mapped again before anything else can allocate. These
        // are raw calls, which no hook in a library can see.
        let mapped = unsafe {
            libc::syscall(libc::SYS_munmap, buffer.pointer(), MIB);
            libc::syscall(libc::SYS_mmap, buffer.pointer(), MIB, rights, flags | libc::MAP_FIXED, -1, 0)
        };
        assert_eq!(mapped as usize, buffer.pointer() as usize);
        buffer.fill(seed);
        let send = node.post(with(peer.at), Transfer::Send(std::slice::from_ref(&buffer)));
        peer.run(move |peer| peer.expect(with(ANYONE), MIB, seed));
        node.finish(send);
    }
    assert_eq!(counts(&node), [0, 3]);
}

fn a_shallow_receiver_that_pauses_gets_everything() {
    const MESSAGES: u64 = 100;
    let (node, peer) = (Node::open(Config::default()), Peer::spawn());
    peer.run_bare(|| set_parameter("receive_buffers", 0));
    let peer = peer.join(&node, Config::default());
    converse(&node, &peer, 1);
    peer.run(|peer| peer.hold());
    let sends: Vec<_> = (0..MESSAGES).map(|tag| node.send(with(peer.at).tag(tag), mixed_size(tag, 14), tag)).collect();
    linger(300);
    assert!(!node.has_ended(*sends.last().unwrap()), "the receiver was not shallow");
    peer.run(|peer| (peer.release(), peer.expect_stream(ANYONE, 0..MESSAGES, 14)));
    assert_eq!(node.finish_all(), sends.len());
}

fn queues_larger_than_the_devices_work() {
    set_parameter("max_peers", 10_000_000);
    let (node, peer) = pair(Config { queue_size: 1 << 22, ..Config::default() });
    converse(&node, &peer, 100);
}

fn small_buffers_talk_to_large_ones() {
    let peers = [(); 2].map(|()| Peer::spawn());
    set_parameter("small_buffers", 1);
    let node = Node::open(Config::default());
    let [called, calling] = peers.map(|peer| peer.join(&node, Config::default()));
    deliver_back(&node, &calling, 64 * KIB);
    for size in [64 * KIB, 8 * KIB + 1, 20 * KIB] {
        [&called, &calling].into_iter().for_each(|peer| converse(&node, peer, size));
    }
}

fn an_idle_peer_pins_three_buffers() {
    assert_idle_peer_pins([66, 182]);
}

fn an_idle_peer_pins_three_small_buffers() {
    set_parameter("small_buffers", 1);
    assert_idle_peer_pins([25, 66]);
}

/// The KiB with a shared receive queue, and without.
fn assert_idle_peer_pins([usual, without]: [usize; 2]) {
    const PEERS: usize = 16;
    let (node, peer) = connected_pair(Config::default());
    let (name, before) = (node.name(), (host::memory("VmPin"), host::Usage::now()));
    peer.run(move |peer| {
        for _ in 0..PEERS {
            let other = Node::open_in(&peer.domain, Config::default());
            other.finish(other.send(with(other.insert(name)), 1, 0));
            CROWD.with_borrow_mut(|crowd| crowd.push(other));
        }
    });
    (0..PEERS).for_each(|_| _ = node.expect(with(ANYONE), 1, 0));
    let (pinned, after) = ((host::memory("VmPin") - before.0) / PEERS, host::Usage::now());
    let heap = after.heap.saturating_sub(before.1.heap) / PEERS;
    println!("each idle peer: {pinned} bytes pinned, {heap} of heap");
    // The heap has the library's part of two queue pairs, and the link's record of its frames.
    let has_shared_queue = !std::env::var("WEFT_SHIM_PROFILE").is_ok_and(|profile| profile == "irdma");
    assert!((1..=if has_shared_queue { usual } else { without } * KIB).contains(&pinned) && heap <= 8 * KIB);
    assert_eq!(after.descriptors, before.1.descriptors);
    peer.run_bare(|| drop(CROWD.take()));
}

fn peers_that_have_gone_leave_room_for_as_many() {
    const PEERS: usize = 20;
    let (node, peer) = connected_pair(Config::default());
    let name = node.name();
    for _ in 0..2 {
        peer.run(move |peer| {
            let crowd = [(); PEERS].map(|()| Node::open_in(&peer.domain, Config::default()));
            crowd.iter().for_each(|other| _ = other.finish(other.send(with(other.insert(name)), 1, 0)));
        });
        (0..PEERS).for_each(|_| _ = node.expect(with(ANYONE), 1, 0));
        linger(200);
    }
}

thread_local! {
    static CROWD: std::cell::RefCell<Vec<Arc<Node>>> = std::cell::RefCell::default();
}

fn limited_pair(bytes: usize) -> (Arc<Node>, Peer) {
    let peer = Peer::spawn();
    host::limit(Resource::RLIMIT_MEMLOCK, bytes as u64);
    // Root may pin any amount.
    host::act_as_nobody();
    let node = Node::open(Config::default());
    let peer = peer.join(&node, Config::default());
    (node, peer)
}

fn names_the_limit(warnings: &[String]) -> bool {
    warnings.iter().any(|warning| warning.contains("rlimit_memlock"))
}

fn the_defaults_fit_8_mib_of_locked_memory() {
    let (node, peer) = limited_pair(8 * MIB);
    let ((), warnings) = host::warnings(|| exercise(&node, &peer));
    assert!(warnings.is_empty(), "{warnings:?}");
    // The six large transfers. Short writes and reads add to them, once the peer has given its key.
    assert!(counts(&node)[1] >= 6);
}

fn a_transfer_that_cannot_be_pinned_is_copied() {
    let (node, peer) = limited_pair(MIB);
    let ((), warnings) = host::warnings(|| {
        converse(&node, &peer, MIB);
        write_and_read(&node, &peer, MIB);
    });
    assert!(warnings.len() == 1 && names_the_limit(&warnings), "{warnings:?}");
    assert_eq!(counts(&node), [3, 0]);
}

fn too_little_locked_memory_is_named_and_can_be_mended() {
    let (node, peer) = limited_pair(64 * KIB);
    let (refusal, warnings) = host::warnings(|| node.offer(with(peer.at), Transfer::Send(&[Buffer::blank(1)])));
    assert!(refusal == Err(Errno(libc::ENOMEM)) && names_the_limit(&warnings), "{refusal:?}, {warnings:?}");
    host::limit(Resource::RLIMIT_MEMLOCK, 8 * MIB as u64);
    converse(&node, &peer, 100);
}
