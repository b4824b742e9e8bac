//! The registration cache: a buffer stays pinned between transfers, and no way of replacing its pages gives stale bytes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::slice::from_ref;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use nix::sys::wait::WaitStatus;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_source_with_new_pages_sends_its_new_bytes: verbs,
        a_target_with_new_pages_gets_the_message: verbs,
        a_heap_that_shrinks_and_grows_has_new_pages: verbs,
        a_file_that_is_changed_from_outside_is_not_cached: verbs,
        a_fork_leaves_the_parents_entries_good: verbs,
        unmapped_pages_are_unpinned_with_no_call: verbs,
        the_cache_can_be_turned_off: verbs,
        a_sandbox_without_userfaultfd_caches_nothing: verbs,
        the_cache_keeps_within_the_locked_memory: verbs root,
    ]
}

const LEN: usize = 256 * KIB;
const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// A raw system call on a buffer's pages, which no hook in a library can see.
fn call(number: libc::c_long, buffer: &Buffer, rest: [usize; 3]) {
    // SAFETY: the buffers of this file are mappings of their own, at addresses that nothing else takes.
    let result = unsafe { libc::syscall(number, buffer.pointer(), buffer.len(), rest[0], rest[1], rest[2], 0_usize) };
    assert_ne!(result, -1, "{}", std::io::Error::last_os_error());
}

fn map(buffer: &Buffer, flags: i32, file: i32) {
    call(libc::SYS_mmap, buffer, [WRITABLE, flags | libc::MAP_FIXED, file].map(|word| word as usize));
}

fn mapped() -> Buffer {
    thread_local!(static NEXT: std::cell::Cell<usize> = const { std::cell::Cell::new(0x20_0000_0000) });
    let buffer = Buffer::foreign(NEXT.replace(NEXT.get() + 16 * MIB) as *mut _, LEN);
    map(&buffer, PRIVATE, -1);
    buffer
}

fn advise(buffer: &Buffer, advice: i32) {
    call(libc::SYS_madvise, buffer, [advice as usize, 0, 0]);
}

fn remap(from: &Buffer, to: &Buffer, flags: i32) {
    let flags = flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    call(libc::SYS_mremap, from, [to.len(), flags as usize, to.pointer() as usize]);
}

/// The kernel reports this to no userfaultfd.
fn attach_segment(buffer: &Buffer) {
    // SAFETY: as in `call`. The segment goes with its last mapping.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, buffer.len(), 0o600);
        assert_eq!(libc::shmat(segment, buffer.pointer().cast(), libc::SHM_REMAP), buffer.pointer().cast());
        libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
    }
}

type Change = (&'static str, fn(&Buffer));

const CHANGES: [Change; 10] = [
    ("munmap", |buffer| (call(libc::SYS_munmap, buffer, [0; 3]), map(buffer, PRIVATE, -1)).1),
    ("mmap", |buffer| map(buffer, PRIVATE, -1)),
    ("mmap of a part", |buffer| map(&buffer.part(LEN / 2, LEN / 4), PRIVATE, -1)),
    ("shmat", attach_segment),
    ("mremap away", |buffer| (remap(buffer, &mapped(), 0), map(buffer, PRIVATE, -1)).1),
    ("mremap onto it", |buffer| remap(&mapped(), buffer, 0)),
    ("MREMAP_DONTUNMAP", |buffer| remap(buffer, &mapped(), libc::MREMAP_DONTUNMAP)),
    ("MADV_DONTNEED", |buffer| advise(buffer, libc::MADV_DONTNEED)),
    ("MADV_FREE", |buffer| [libc::MADV_FREE, libc::MADV_PAGEOUT].into_iter().for_each(|it| advise(buffer, it))),
    ("mprotect", |buffer| {
        [libc::PROT_READ, WRITABLE].into_iter().for_each(|it| call(libc::SYS_mprotect, buffer, [it as usize, 0, 0]))
    }),
];

fn send(node: &Node, peer: &Peer, buffer: &Buffer, seed: u64) {
    buffer.fill(seed);
    let send = node.post(with(peer.at), Transfer::Send(from_ref(buffer)));
    peer.run(move |peer| peer.expect(with(ANYONE), LEN, seed));
    node.finish(send);
}

fn receive(node: &Node, peer: &Peer, buffer: &Buffer, seed: u64) {
    let (receive, home) = (node.post(with(ANYONE), Transfer::Receive(from_ref(buffer))), peer.home);
    peer.run(move |peer| _ = peer.finish(peer.send(with(home), LEN, seed)));
    node.finish(receive);
    buffer.assert_holds(seed);
}

fn pinned() -> usize {
    host::memory("VmPin")
}

/// Has the node pin all that it needs for itself. The buffer is shared, so it leaves no entry.
fn warm(node: &Node, peer: &Peer) {
    let buffer = mapped();
    map(&buffer, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
    send(node, peer, &buffer, 0);
    receive(node, peer, &buffer, 0);
}

fn warm_pair() -> (std::sync::Arc<Node>, Peer) {
    let (node, peer) = connected_pair(Config::default());
    warm(&node, &peer);
    (node, peer)
}

fn survives_each_change(transfer: fn(&Node, &Peer, &Buffer, u64)) {
    let (node, peer) = warm_pair();
    let idle = pinned();
    for (name, change) in CHANGES {
        println!("{name}");
        let buffer = mapped();
        (1..3).for_each(|seed| transfer(&node, &peer, &buffer, seed));
        assert_eq!(pinned(), idle + LEN, "the buffer is not cached once");
        change(&buffer);
        transfer(&node, &peer, &buffer, 3);
        call(libc::SYS_munmap, &buffer, [0; 3]);
        until("the pages to be unpinned", || (pinned() == idle).then_some(()));
    }
}

fn a_source_with_new_pages_sends_its_new_bytes() {
    survives_each_change(send);
}

fn a_target_with_new_pages_gets_the_message() {
    survives_each_change(receive);
}

fn a_heap_that_shrinks_and_grows_has_new_pages() {
    let (node, peer) = warm_pair();
    let idle = pinned();
    // SAFETY: malloc has no need to move the break meanwhile, and the pages are beyond those that it knows.
    let set_break = |end: usize| unsafe { libc::syscall(libc::SYS_brk, end) } as usize;
    host::reserve_heap();
    let start = set_break(0).next_multiple_of(64 * KIB);
    let buffer = Buffer::foreign(start as *mut _, LEN);
    for (seed, transfer) in (1..).zip([send, send, receive, receive]) {
        assert_eq!(set_break(start + LEN), start + LEN);
        transfer(&node, &peer, &buffer, seed);
        assert_eq!(pinned(), idle + LEN, "the buffer is not cached once");
        assert_eq!(set_break(start), start);
    }
}

fn a_file_that_is_changed_from_outside_is_not_cached() {
    let (node, peer) = warm_pair();
    let idle = pinned();
    for flags in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
        let (file, buffer) = (File::from(memfd_create("cache", MFdFlags::MFD_CLOEXEC).unwrap()), mapped());
        map(&buffer, flags, file.as_raw_fd());
        for (seed, transfer) in (1..).zip([send, send, receive, receive]) {
            // This takes the pages away with no call on the mapping.
            [0, LEN as u64].into_iter().for_each(|len| file.set_len(len).unwrap());
            transfer(&node, &peer, &buffer, seed);
            assert_eq!(pinned(), idle);
        }
    }
}

fn a_fork_leaves_the_parents_entries_good() {
    let (node, peer) = warm_pair();
    let (idle, source, target) = (pinned(), mapped(), mapped());
    // It is sent untouched, so the first write would replace a pinned zero page.
    let first = node.post(with(peer.at), Transfer::Send(from_ref(&source)));
    peer.run(|peer| _ = peer.finish(peer.receive(with(ANYONE), LEN)));
    node.finish(first);
    for seed in 1..4 {
        send(&node, &peer, &source, seed);
        receive(&node, &peer, &target, seed);
        assert_eq!(pinned(), idle + 2 * LEN);
        let child = host::fork(|| [&source, &target].into_iter().for_each(|it| map(it, PRIVATE, -1)));
        [&source, &target].into_iter().for_each(Buffer::clear);
        assert_eq!(host::reap(child), WaitStatus::Exited(child, 0));
    }
}

fn unmapped_pages_are_unpinned_with_no_call() {
    let (node, peer) = warm_pair();
    let (idle, buffer) = (pinned(), mapped());
    send(&node, &peer, &buffer, 1);
    assert_eq!(pinned(), idle + LEN);
    node.hold();
    call(libc::SYS_munmap, &buffer, [0; 3]);
    until("the pages to be unpinned", || (pinned() == idle).then_some(()));
}

fn the_cache_can_be_turned_off() {
    set_parameter("cache_size", 0);
    caches_nothing();
}

fn a_sandbox_without_userfaultfd_caches_nothing() {
    let (calls, machine) = ([(libc::SYS_userfaultfd, vec![])].into(), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, SeccompAction::Errno(libc::EPERM as u32), machine);
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    caches_nothing();
}

fn caches_nothing() {
    let threads = host::Usage::now().threads;
    let (node, peer) = warm_pair();
    let idle = pinned();
    send(&node, &peer, &mapped(), 1);
    assert_eq!((pinned(), host::Usage::now().threads), (idle, threads));
}

fn the_cache_keeps_within_the_locked_memory() {
    const LIMIT: usize = 6 * MIB;
    let peer = Peer::spawn();
    host::limit(Resource::RLIMIT_MEMLOCK, LIMIT as u64);
    host::act_as_nobody();
    let node = Node::open(Config::default());
    let peer = peer.join(&node, Config::default());
    warm(&node, &peer);
    let idle = pinned();
    let ((), warnings) = host::warnings(|| (0..28).for_each(|seed| send(&node, &peer, &mapped(), seed)));
    assert!(warnings.is_empty(), "{warnings:?}");
    assert_eq!(pinned(), idle + LIMIT / 2);
}
