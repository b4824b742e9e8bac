//! The provider as a guest in its process: signals, forks, and the system calls and allocations that it makes.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::wait::WaitStatus;
use nix::time::ClockId;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        signal_dispositions_are_unchanged: each_path,
        a_fast_timer_signal_harms_nothing: each_path,
        every_descriptor_is_closed_on_exec: each_path,
        a_forked_child_leaves_its_parent_unharmed: each_path local,
        a_death_is_noticed_while_a_child_lives_on: local,
        a_close_is_noticed_while_a_child_lives_on: local,
        small_messages_need_no_allocation: shm,
        small_messages_need_no_system_call: shm,
    ]
}

fn signal_dispositions_are_unchanged() {
    let signals = || ["SigBlk:", "SigIgn:", "SigCgt:"].map(host::status);
    // libfabric and glibc's first thread have their own effects.
    Config::default().info().unwrap();
    std::thread::spawn(|| ()).join().unwrap();
    let before = signals();
    let (node, peer) = pair(Config::automatic());
    exercise(&node, &peer);
    assert_eq!(signals(), before);
    // A write to the socket of a peer that has gone must not raise SIGPIPE.
    // SAFETY: the default action needs no handler.
    unsafe { nix::sys::signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
    peer.close();
    node.await_refusal(peer.at);
}

static TICKS: AtomicU64 = AtomicU64::new(0);

fn start_timer() {
    extern "C" fn tick(_: libc::c_int) {
        TICKS.fetch_add(1, Relaxed);
    }
    let every = libc::timeval { tv_sec: 0, tv_usec: 200 * i64::from(SETTINGS.slowness) };
    // SAFETY: the handler only counts. Without `SA_RESTART`, it interrupts every call that can be interrupted.
    unsafe {
        sigaction(Signal::SIGALRM, &SigAction::new(SigHandler::Handler(tick), SaFlags::empty(), SigSet::empty()))
            .unwrap();
        let timer = libc::itimerval { it_interval: every, it_value: every };
        assert_eq!(libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &timer, 0), 0);
    }
}

fn a_fast_timer_signal_harms_nothing() {
    let (config, peer) = (Config { wait: sys::fi_wait_obj_FI_WAIT_UNSPEC, ..Config::default() }, Peer::spawn());
    peer.run_bare(start_timer);
    start_timer();
    let node = Node::open(config);
    let peer = peer.join(&node, config);
    exercise(&node, &peer);
    assert_eq!(node.queue.read_blocking(30).err(), Some(FI_EAGAIN));
    assert!(TICKS.load(Relaxed) > 0);
}

fn every_descriptor_is_closed_on_exec() {
    let inherited = || {
        let all = host::entries("/proc/self/fd").into_iter().map(|name| name.parse().unwrap());
        // SAFETY: the call only reads a descriptor's flags.
        all.filter(|&descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == 0).collect::<Vec<i32>>()
    };
    let before = inherited();
    let (node, peer) = pair(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..Config::default() });
    exercise(&node, &peer);
    assert_eq!(inherited(), before);
}

fn a_forked_child_leaves_its_parent_unharmed() {
    let (node, peer) = connected_pair(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..Config::default() });
    let (name, home, window) = (peer.name(), peer.home, node.expose(Buffer::payload(MIB, 9)));
    let mut node = Some(node);
    for deed in ["exits", "closes what it inherited", "execs", "opens its own endpoint"] {
        println!("the child {deed}");
        let parent = node.as_ref().unwrap();
        let other = peer.start(move |peer| (peer.send_stream(home, 0..60, 19), peer.expect_stream(home, 0..60, 19)));
        (0..60).for_each(|number| _ = parent.send(with(peer.at).tag(number), mixed_size(number, 19), number));
        parent.expect_stream(peer.at, 0..30, 19);
        let child = host::fork(|| match deed {
            "closes what it inherited" => drop(node.take()),
            "execs" => _ = nix::unistd::execv(c"/bin/true", &[c"true"]),
            // The devices are the parent's.
            "opens its own endpoint" if SETTINGS.uses_verbs() => {
                assert_eq!(Config::default().info().err(), Some(FI_ENODATA));
            }
            "opens its own endpoint" => {
                let own = Node::open(Config::default());
                own.finish(own.send(with(own.insert(name)), LARGE, 7));
            }
            _ => {}
        });
        let parent = node.as_ref().unwrap();
        parent.expect_stream(peer.at, 30..60, 19);
        other.join();
        if deed == "opens its own endpoint" && !SETTINGS.uses_verbs() {
            peer.run(|peer| peer.expect(with(ANYONE), LARGE, 7));
        }
        assert_eq!((host::reap(child), parent.finish_all()), (WaitStatus::Exited(child, 0), 60));
        peer.run(move |peer| peer.finish(peer.read(with(home), window)).memory().assert_holds(9));
        converse(parent, &Peer::of(parent, Config::default()), 8);
    }
}

/// The child holds copies of all the peer's descriptors. It ends with the peer's process group.
fn with_idle_child(end: fn(&Peer)) {
    let (node, peer) = connected_pair(Config::default());
    peer.run(|_| host::fork(|| std::thread::sleep(Duration::from_secs(60))));
    let send = node.send(with(peer.at), LARGE, 1);
    end(&peer);
    within(Duration::from_secs(1), "the send to fail", || node.has_ended(send));
    assert_eq!(node.wait(send).error, Some(FI_ECONNRESET));

    // Nor does the child keep the peer's name alive.
    assert_eq!(node.await_refusal(peer.at), FI_ECONNRESET);
    set_parameter("connect_timeout", 50);
    let late = Node::open(Config::default());
    let at = late.insert(node.addresses.lookup(peer.at, 128).unwrap());
    let absent = if SETTINGS.uses_verbs() { Errno(libc::ECONNREFUSED) } else { FI_EHOSTUNREACH };
    assert_eq!(late.wait(late.send(with(at), 1, 1)).error, Some(absent));
}

fn a_death_is_noticed_while_a_child_lives_on() {
    with_idle_child(Peer::kill);
}

fn a_close_is_noticed_while_a_child_lives_on() {
    with_idle_child(Peer::close);
}

const ROUNDS: usize = 20_000;

/// Two endpoints of this thread, and calls on them that bypass the harness, which allocates.
struct Bare([(std::sync::Arc<Node>, Address, Window); 2]);

impl Bare {
    /// Warmed up: the link is made, and the queues have grown.
    fn new(threading: sys::fi_threading) -> Self {
        let nodes = [0, 1].map(|_| Node::open(Config { threading, ..Config::default() }));
        let side = |own: usize| {
            let other = &nodes[1 - own];
            (nodes[own].clone(), nodes[own].insert(other.name()), other.expose(Buffer::blank(4096)))
        };
        let bare = Self([side(0), side(1)]);
        for (node, at, window) in &bare.0 {
            node.finish(node.write(with(*at).flags(FI_DELIVERY_COMPLETE), *window, 0));
        }
        bare.play();
        bare
    }

    /// Each round has a tagged send, an inject that comes before its receive, and a write.
    fn play(&self) {
        let (mut sent, mut received) = ([0u8; 4096], [0u8; 4096]);
        for round in 0..ROUNDS {
            let ((from, at, window), (to, ..)) = (&self.0[round % 2], &self.0[1 - round % 2]);
            let (source, target, len) =
                (from.endpoint.object.raw(), to.endpoint.object.raw(), [8, 200, 4096][round % 3]);
            sent[..8].copy_from_slice(&round.to_ne_bytes());
            let (data, room, none) = (sent.as_ptr().cast(), received.as_mut_ptr().cast(), null_mut());
            // SAFETY: the buffers have that length, and each operation ends before the round does.
            unsafe {
                assert_eq!(sys::fi_trecv(target, room, len, none, ANYONE, 1, 0, none), 0);
                assert_eq!(sys::fi_inject(source, data, len, *at), 0);
                assert_eq!(sys::fi_write(source, data, len, none, *at, window.address, window.key, none), 0);
                assert_eq!(sys::fi_tsend(source, data, len, none, *at, 1, none), 0);
                Self::collect(to, 1);
                assert_eq!(sys::fi_recv(target, room, len, none, ANYONE, none), 0);
            }
            Self::collect(to, 1);
            Self::collect(from, 2);
            assert_eq!(received[..8], sent[..8]);
        }
    }

    fn collect(node: &Node, count: usize) {
        let mut entry = sys::fi_cq_tagged_entry::default();
        // SAFETY: there is room for one entry.
        let mut read = || check(unsafe { sys::fi_cq_read(node.queue.object.raw(), (&raw mut entry).cast(), 1) });
        (0..count).for_each(|_| assert_eq!((0..100).map(|_| read()).find(|read| *read != Err(FI_EAGAIN)), Some(Ok(1))));
    }
}

const LEVELS: [sys::fi_threading; 2] = [sys::fi_threading_FI_THREAD_DOMAIN, sys::fi_threading_FI_THREAD_SAFE];

fn small_messages_need_no_allocation() {
    for threading in LEVELS {
        let bare = Bare::new(threading);
        assert_eq!(allocations::count(|| bare.play()), 0);
        let (node, at, _) = &bare.0[0];
        let ep = node.endpoint.object.raw();
        // SAFETY: they are empty messages. The receiver has to keep them, which shows that the count can see that.
        let flood =
            || (0..1000).for_each(|_| _ = (unsafe { sys::fi_inject(ep, null(), 0, *at) }, bare.0[1].0.queue.read()));
        assert!(allocations::count(flood) > 0);
    }
}

/// The one call that remains is not a message's: an endpoint looks for new and dead peers once in each tick of the
/// coarse clock.
fn small_messages_need_no_system_call() {
    const MARK: i64 = libc::SYS_getppid;
    #[cfg(target_arch = "x86_64")]
    const LOOK: i64 = libc::SYS_epoll_wait;
    #[cfg(not(target_arch = "x86_64"))]
    const LOOK: i64 = libc::SYS_epoll_pwait;
    let (peer, tick) = (Peer::spawn(), Duration::from(ClockId::CLOCK_MONOTONIC_COARSE.res().unwrap()));
    for threading in LEVELS {
        let job = move || {
            let bare = Bare::new(threading);
            let started = (nix::unistd::getppid(), Instant::now()).1;
            bare.play();
            (started.elapsed(), nix::unistd::getppid()).0
        };
        let mut calls = Vec::new();
        let elapsed = peer.trace(job, |call| (calls.push(call), true).1).unwrap();
        let [before, during, _] = calls.split(|&call| call == MARK).collect::<Vec<_>>()[..] else {
            panic!("{calls:?}")
        };
        assert!(before.contains(&libc::SYS_memfd_create), "the trace does not see the provider");
        let looks = 2 * (elapsed.div_duration_f64(tick) as usize + 2);
        let is_look = |&call: &i64| call == LOOK;
        assert!(during.iter().all(is_look) && during.len() <= looks, "in {elapsed:?}: {during:?}");
        println!("{}{} looks in {elapsed:.0?} for {} operations", host::REPORT, during.len(), 5 * ROUNDS);
    }
}
