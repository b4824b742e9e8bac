//! Each of the five data paths of shared memory runs when it should, as the extension's counts show.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_small_message_goes_inline: shm,
        a_few_kilobytes_go_by_inject: shm,
        a_middling_message_goes_by_sar: shm,
        a_large_transfer_goes_by_cma: shm,
        without_cma_the_threshold_chooses_sar_or_mmap: shm,
        the_cma_threshold_can_be_moved: shm,
        one_side_without_cma_is_enough_to_do_without: shm,
        large_transfers_work_without_direct_access: shm,
        unknown_names_are_refused,
    ]
}

const PATHS: [&str; 5] = ["inline", "inject", "cma", "sar", "mmap"];
type Operation = fn(&Node, &Peer, usize);

/// The only path whose counts `operation` changes. It has to move `len` bytes `times` times.
fn path_of(operation: Operation, times: u64, (node, peer): &(std::sync::Arc<Node>, Peer), len: usize) -> &'static str {
    let counts = || PATHS.map(|path| node.endpoint.path_stats(path).unwrap());
    let before = counts();
    operation(node, peer, len);
    let changes =
        before.into_iter().zip(counts()).map(|(old, new)| (new.messages - old.messages, new.bytes - old.bytes));
    let used: Vec<_> = PATHS.into_iter().zip(changes).filter(|(_, change)| *change != (0, 0)).collect();
    assert!(used.len() == 1 && used[0].1 == (times, times * len as u64), "{len} bytes were counted as {used:?}");
    used[0].0
}

fn assert_message_path(len: usize, path: &str) {
    assert_eq!(path_of(deliver, 1, &connected_pair(Config::default()), len), path);
}

fn assert_bulk_path(len: usize, path: &str) {
    assert_message_path(len, path);
    assert_eq!(path_of(write_and_read, 2, &connected_pair(Config::default()), len), path);
}

fn a_small_message_goes_inline() {
    [0, 4, 200].into_iter().for_each(|len| assert_message_path(len, "inline"));
}

fn a_few_kilobytes_go_by_inject() {
    assert_message_path(3000, "inject");
}

fn a_middling_message_goes_by_sar() {
    assert_message_path(20_000, "sar");
}

fn a_large_transfer_goes_by_cma() {
    assert_bulk_path(MIB, "cma");
}

fn without_cma_the_threshold_chooses_sar_or_mmap() {
    set_parameter("disable_cma", 1);
    set_parameter("sar_threshold", "2M");
    assert_bulk_path(2 * MIB, "sar");
    assert_bulk_path(2 * MIB + 1, "mmap");
    set_parameter("sar_threshold", 1);
    assert_message_path(32 * KIB, "mmap");
}

fn the_cma_threshold_can_be_moved() {
    set_parameter("cma_threshold", "16K");
    assert_message_path(16 * KIB, "inject");
    assert_message_path(16 * KIB + 1, "cma");
}

fn one_side_without_cma_is_enough_to_do_without() {
    let node = Node::open(Config::default());
    set_parameter("disable_cma", 1);
    let peer = Peer::spawn();
    // If the peer tried all the same, it would get an error that no fallback expects.
    peer.run_bare(|| host::refuse_cma(libc::EIO));
    let peer = peer.join(&node, Config::default());
    exercise(&node, &peer);
}

fn large_transfers_work_without_direct_access() {
    set_parameter("disable_direct", 1);
    let (node, peer) = pair(Config::default());
    exercise(&node, &peer);
    let window = peer.run(|peer| (peer.expose(Buffer::blank(MIB)), peer.hold()).0);
    let write = node.write(with(peer.at), window, 1);
    linger(50);
    assert!(peer.run(move |peer| (peer.exposed(window).is_blank(), peer.release()).0), "written without the target");
    node.finish(write);
}

fn unknown_names_are_refused() {
    let node = Node::open(Config::default());
    assert_eq!(node.endpoint.path_stats("pigeon"), Err(FI_EINVAL));
    assert_eq!(node.endpoint.extension(c"weft_ops_v0").err(), Some(FI_ENOSYS));
}
