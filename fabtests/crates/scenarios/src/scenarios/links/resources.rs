//! What links need of the system, and what happens without it.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::resource::Resource;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::{become_ordinary, crowd, inject, open_crowd, ordinary_peers};
use crate::fabric::*;
use crate::harness::*;

/// The kernel refuses this if the user has more descriptors in flight than this process may open.
fn pass_a_descriptor() {
    let (socket, _other) = UnixStream::pair().unwrap();
    let rights = [ControlMessage::ScmRights(&[0])];
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(b"x")], &rights, MsgFlags::empty(), None).unwrap();
}

pub fn unread_greetings_take_no_descriptors_in_flight() {
    let peers = ordinary_peers(3);
    become_ordinary();
    let [computing, senders, other] = peers.try_into().ok().unwrap();
    let names = computing.run_bare(open_crowd::<35>);
    senders.run_bare(move || {
        host::limit(Resource::RLIMIT_NOFILE, 4096);
        open_crowd::<35>();
        for node in crowd() {
            names.iter().for_each(|&name| _ = inject(&node, node.insert(name), 2000, 1).unwrap());
        }
    });
    host::limit(Resource::RLIMIT_NOFILE, 1024);
    pass_a_descriptor();
    let node = Node::open(Config::default());
    converse(&node, &other.join(&node, Config::default()), 8);
    senders.kill();
    pass_a_descriptor();
    computing.run_bare(|| crowd().iter().for_each(|node| (0..35).for_each(|_| _ = node.expect(with(ANYONE), 2000, 1))));
}

/// They cannot open each other's files, so their greetings carry descriptors.
pub fn unread_greetings_of_hidden_processes_leave_room_for_others() {
    let peers = ordinary_peers(7);
    become_ordinary();
    let hide = || nix::sys::prctl::set_dumpable(false).unwrap();
    peers.iter().for_each(|peer| peer.run_bare(hide));
    hide();
    let [other, computing, senders @ ..] = <[Peer; 7]>::try_from(peers).ok().unwrap();
    computing.run_bare(|| host::limit(Resource::RLIMIT_NOFILE, 4096));
    let names = computing.run_bare(open_crowd::<25>);
    senders.iter().for_each(|sender| sender.run_bare(move || (open_crowd::<10>(), send_to_all(&names)).1));
    host::limit(Resource::RLIMIT_NOFILE, 1024);
    pass_a_descriptor();
    let node = Node::open(Config::default());
    exercise(&node, &other.join(&node, Config::default()));
    fn finish() {
        crowd().iter().for_each(|node| node.release());
        crowd().iter().for_each(|node| assert_eq!(node.finish_all(), 25));
    }
    let finishing = senders.each_ref().map(|sender| sender.start_bare(finish));
    computing.run_bare(|| {
        crowd().iter().for_each(|node| node.release());
        crowd().iter().for_each(|node| (0..50).for_each(|_| _ = node.expect(with(ANYONE), 8, 1)));
    });
    finishing.into_iter().for_each(|run| run.join());
}

fn send_to_all(names: &[Name]) {
    for node in crowd() {
        names.iter().for_each(|&name| _ = node.send(with(node.insert(name)), 8, 1));
    }
}

fn hear_all(count: usize) {
    crowd().iter().for_each(|node| node.release());
    for node in crowd() {
        (0..count).for_each(|_| _ = node.expect(with(ANYONE), 8, 1));
        assert_eq!(node.finish_all(), count);
    }
}

pub fn two_processes_with_22_endpoints_each_all_talk() {
    let peers = ordinary_peers(2);
    let names: Vec<_> = peers.iter().map(|peer| peer.run_bare(open_crowd::<22>)).collect();
    // All the connections cross, which takes the most descriptors.
    for (peer, names) in peers.iter().zip(names.into_iter().rev()) {
        peer.run_bare(move || (host::limit(Resource::RLIMIT_NOFILE, 1024), send_to_all(&names)));
    }
    let hearing: Vec<_> = peers.iter().map(|peer| peer.start_bare(|| hear_all(22))).collect();
    hearing.into_iter().for_each(|run| run.join());
}

pub fn all_of_256_ranks_talk_while_half_compute() {
    const RANKS: usize = 256;
    let ranks = ordinary_peers(RANKS);
    let names: [Name; RANKS] = std::array::from_fn(|rank| ranks[rank].run_bare(open_crowd::<1>)[0]);
    for half in ranks.chunks(RANKS / 2) {
        for rank in half {
            rank.run_bare(move || {
                (host::limit(Resource::RLIMIT_NOFILE, 1024), send_to_all(&names), pass_a_descriptor())
            });
        }
    }
    ranks.iter().for_each(|rank| rank.run_bare(|| hear_all(RANKS)));
    for rank in &ranks {
        let shared = rank.run_bare(|| (crowd()[0].poll(), host::memory("RssShmem:")).1);
        assert!(shared < 8 * MIB, "a rank has {shared} bytes of shared memory");
    }
}

pub fn a_target_with_no_descriptors_gives_its_callers_an_error() {
    set_parameter("connect_timeout", 1000 * SETTINGS.slowness);
    let (node, peer) = pair(Config::default());
    let limit = peer.run(|_| host::limit(Resource::RLIMIT_NOFILE, host::descriptor_limit_leaving(0)));
    let started = Instant::now();
    node.finish(node.send(with(peer.at), 8, 1));
    assert!(node.wait(node.send(with(peer.at), MIB, 2)).error.is_some());
    assert!(started.elapsed() < Duration::from_secs(1) * SETTINGS.slowness);
    peer.run(move |peer| (host::limit(Resource::RLIMIT_NOFILE, limit), peer.expect(with(ANYONE), 8, 1)).0);
    converse(&node, &peer, 8);
}

pub fn a_receiver_with_no_room_for_staging_gets_its_data() {
    const LEN: usize = 400 * KIB;
    set_parameter("disable_cma", 1);
    let node = Node::open(Config::default());
    let senders = [(); 4].map(|()| Peer::of(&node, Config::default()));
    senders.iter().for_each(|sender| converse(&node, sender, 8));
    host::reserve_heap();
    for _ in 0..2 {
        let receives = senders.each_ref().map(|sender| node.receive(with(sender.at), LEN));
        let before = host::limit(Resource::RLIMIT_AS, (host::memory("VmSize:") + 2 * MIB) as u64);
        for sender in &senders {
            let home = sender.home;
            sender.run(move |peer| drop(peer.finish(peer.send(with(home), LEN, 1))));
        }
        let ended = receives.map(|receive| node.wait(receive));
        host::limit(Resource::RLIMIT_AS, before);
        ended.into_iter().for_each(|done| drop(done.holds(LEN, 1)));
    }
    senders.iter().for_each(|sender| assert!(sender.run(|peer| peer.endpoint.path_stats("sar").unwrap().messages) > 0));
}

pub fn a_process_that_hides_its_descriptors_is_reached() {
    let peers = ordinary_peers(2);
    become_ordinary();
    let node = Node::open(Config::default());
    for (peer, calls_first) in peers.into_iter().zip([false, true]) {
        peer.run_bare(|| nix::sys::prctl::set_dumpable(false).unwrap());
        let peer = peer.join(&node, Config::default());
        if calls_first {
            deliver_back(&node, &peer, 8);
        }
        exercise(&node, &peer);
        // Only with the peer's table of regions does a write complete without it. That may have to wait its turn, while
        // the user's other processes have descriptors in flight.
        let window = peer.run(|peer| peer.expose(Buffer::blank(8)));
        until("a write that needs no target", || {
            peer.run(|peer| peer.hold());
            let write = node.write(with(peer.at), window, 1);
            linger(10);
            let has_ended = node.has_ended(write);
            peer.run(|peer| peer.release());
            linger(10);
            has_ended.then_some(())
        });
    }
}

pub fn a_limit_on_file_sizes_does_not_matter() {
    host::limit(Resource::RLIMIT_FSIZE, 64 * MIB as u64);
    let (node, peer) = pair(Config::default());
    exercise(&node, &peer);
}

/// Makes a system call fail in this process, if it has these arguments.
fn refuse(call: i64, arguments: &[(u8, i32)], errno: i32) {
    let is = |&(index, value): &(u8, i32)| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64).unwrap()
    };
    let rules = SeccompRule::new(arguments.iter().map(is).collect()).into_iter().collect();
    let (calls, machine) = (BTreeMap::from([(call, rules)]), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, SeccompAction::Errno(errno as u32), machine);
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

pub fn an_old_kernel_is_enough() {
    const SO_PEERPIDFD: i32 = 77;
    refuse(libc::SYS_fcntl, &[(1, libc::F_ADD_SEALS), (2, libc::F_SEAL_FUTURE_WRITE)], libc::EINVAL);
    refuse(libc::SYS_getsockopt, &[(2, SO_PEERPIDFD)], libc::ENOPROTOOPT);
    refuse(libc::SYS_madvise, &[(2, libc::MADV_POPULATE_WRITE)], libc::EINVAL);
    refuse(libc::SYS_pidfd_open, &[], libc::ENOSYS);
    refuse(libc::SYS_membarrier, &[], libc::ENOSYS);
    let (node, peer) = pair(Config::default());
    exercise(&node, &peer);
    super::a_computing_peer_takes_a_queue_of_injects();
    peer.kill();
    node.await_refusal(peer.at);
}

pub fn a_refused_system_call_is_named() {
    Config::default().info().unwrap();
    refuse(libc::SYS_memfd_create, &[], libc::ENOSYS);
    let (opened, warnings) = host::warnings(|| Node::try_open(Config::default()).is_ok());
    assert!(!opened && warnings.iter().any(|warning| warning.contains("memfd_create")), "{warnings:?}");
}
