//! Blocking waits and automatic progress: a sleeper costs nothing, and misses nothing.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    let mut all = crate::scenarios![
        a_blocking_read_times_out,
        a_signal_wakes_every_reader,
        a_signal_makes_the_descriptor_readable,
        a_refused_trywait_leaves_another_threads_sleep_safe,
        a_blocking_read_leaves_another_threads_sleep_safe,
        a_post_wakes_another_threads_read,
        a_thread_that_has_had_the_endpoint_to_itself_wakes_a_sleeper,
        several_threads_wait_on_one_counter,
        there_is_no_thread_unless_progress_is_automatic,
        automatic_progress_needs_no_call: each_path,
        the_progress_thread_sleeps,
    ];
    let bodies: [(&str, Body, bool); 6] = [
        ("an_idle_waiter_uses_under_a_hundredth_of_a_core", an_idle_waiter_uses_under_a_hundredth_of_a_core, false),
        ("a_waiter_whose_peer_computes_sleeps_too", a_waiter_whose_peer_computes_sleeps_too, false),
        ("a_new_peer_wakes_a_waiter", a_new_peer_wakes_a_waiter, false),
        ("a_death_wakes_a_waiter", a_death_wakes_a_waiter, true),
        ("no_wake_up_is_missed", no_wake_up_is_missed, false),
        ("a_blocked_sender_is_woken", a_blocked_sender_is_woken, false),
    ];
    for (name, body, local) in bodies {
        for way in [Way::Read, Way::Descriptor, Way::Counter, Way::Automatic] {
            let scenario = Scenario::new(module_path!(), &format!("{name}::{way:?}").to_lowercase(), move || body(way));
            all.push(if local { scenario.local() } else { scenario });
        }
    }
    all.push(Scenario::new(module_path!(), "no_wake_up_is_missed::yield", || no_wake_up_is_missed(Way::Yield)));
    all
}

/// How a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    /// `fi_cq_sread`.
    Read,
    /// `fi_trywait` and `poll`.
    Descriptor,
    /// `fi_cntr_wait`.
    Counter,
    /// On the descriptor, while the provider's thread does the work.
    Automatic,
    Yield,
}

type Body = fn(Way);

pub fn is_readable(node: &Node, milliseconds: u16) -> bool {
    // SAFETY: the queue owns the descriptor, and outlives the call.
    let descriptor = unsafe { BorrowedFd::borrow_raw(node.queue.object.wait_descriptor().unwrap()) };
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], milliseconds) == Ok(1)
}

impl Way {
    fn config(self) -> Config {
        let wait = match self {
            Self::Read | Self::Counter => sys::fi_wait_obj_FI_WAIT_UNSPEC,
            Self::Descriptor | Self::Automatic => sys::fi_wait_obj_FI_WAIT_FD,
            Self::Yield => sys::fi_wait_obj_FI_WAIT_YIELD,
        };
        let counted = if self == Self::Counter { FI_SEND | FI_RECV } else { 0 };
        Config { wait, counted, ..if self == Self::Automatic { Config::automatic() } else { Config::default() } }
    }

    /// Blocks once, unless an operation of this kind has ended already.
    fn block(self, node: &Node, (op, kind): (Op, u64), milliseconds: u16) {
        match self {
            Self::Read | Self::Yield => _ = node.record(node.queue.read_blocking(milliseconds.into())),
            Self::Descriptor | Self::Automatic => {
                if node.domain.try_wait(&node.queue.object).is_ok() {
                    is_readable(node, milliseconds);
                }
                node.poll();
            }
            Self::Counter => {
                let (counter, errors) = (node.counter(kind), node.counter(kind).errors());
                let before = counter.value();
                node.poll();
                if !node.has_ended(op) && errors == 0 {
                    let _ = counter.wait(before + 1, milliseconds.into());
                }
            }
        }
    }

    /// Waits for an operation with no polling, and fails if only a timeout ended the sleep.
    fn wait(self, node: &Node, op: Op, kind: u64) -> Done {
        const LIMIT: u16 = 30_000;
        let started = Instant::now();
        loop {
            if let Some(done) = node.take(op) {
                return done;
            }
            self.block(node, (op, kind), LIMIT);
            assert!(started.elapsed().as_millis() < LIMIT.into(), "a wake-up was missed");
        }
    }
}

fn assert_idle(pass_time: impl FnMut()) {
    assert_uses_under(SETTINGS.slowness, pass_time);
}

fn assert_uses_under(percent: u32, mut pass_time: impl FnMut()) {
    let (started, used) = (Instant::now(), host::processor_time());
    while started.elapsed() < Duration::from_millis(500) * SETTINGS.slowness {
        pass_time();
    }
    let (used, elapsed) = (host::processor_time() - used, started.elapsed());
    assert!(used * 100 < elapsed * percent, "{used:?} of a core in {elapsed:?}");
}

fn an_idle_waiter_uses_under_a_hundredth_of_a_core(way: Way) {
    let (node, peer) = connected_pair(way.config());
    // Neither a posted receive nor a send that waits for its own is a reason to stay awake.
    let (receive, _) = (node.receive(with(ANYONE), 8), node.send(with(peer.at), MIB, 1));
    assert_idle(|| way.block(&node, (receive, FI_RECV), 500));
    assert!(!node.has_ended(receive));
}

/// The sends fill whatever lies between the two, and the last cannot complete.
fn a_waiter_whose_peer_computes_sleeps_too(way: Way) {
    const COUNT: u64 = 300;
    let node = Node::open(way.config());
    let peer = Peer::of(&node, Config::default());
    converse(&node, &peer, 8);
    peer.run(|peer| peer.hold());
    let receive = node.receive(with(ANYONE), 8);
    let sends = Vec::from_iter((0..COUNT).map(|seed| node.send(with(peer.at), 16 * KIB, seed)));
    // Early on it looks more often whether the kernel has sent them.
    let settled = Instant::now() + Duration::from_millis(500) * SETTINGS.slowness;
    while Instant::now() < settled {
        way.block(&node, (receive, FI_RECV), 100);
    }
    // `weft-send` tries a full socket 60 times a second, and under emulation each wake-up takes a millisecond.
    let percent = if SETTINGS.uses_tcp && SETTINGS.slowness > 1 { 12 } else { SETTINGS.slowness };
    assert_uses_under(percent, || way.block(&node, (receive, FI_RECV), 500));
    assert!(!node.has_ended(sends[COUNT as usize - 1]));
    let receiving = peer.start(|peer| (0..COUNT).for_each(|seed| _ = peer.expect(with(ANYONE), 16 * KIB, seed)));
    sends.into_iter().for_each(|send| assert_eq!(way.wait(&node, send, FI_SEND).error, None));
    receiving.join();
}

/// Gives the other side time to fall asleep.
fn nap() {
    thread::sleep(Duration::from_millis(30));
}

fn a_new_peer_wakes_a_waiter(way: Way) {
    let node = Node::open(way.config());
    for len in [8, MIB] {
        let (peer, receive) = (Peer::of(&node, Config::default()), node.receive(with(ANYONE), len));
        let sender = peer.start(move |node| (nap(), node.send(with(peer.home), len, 1)));
        way.wait(&node, receive, FI_RECV).holds(len, 1);
        sender.join();
    }
}

fn a_death_wakes_a_waiter(way: Way) {
    let (node, peer) = connected_pair(way.config());
    let send = node.send(with(peer.at), LARGE, 1);
    peer.start_bare(|| (nap(), host::die()));
    assert!(way.wait(&node, send, FI_SEND).error.is_some());
    peer.kill();
}

fn no_wake_up_is_missed(way: Way) {
    fn play(node: &Node, other: Address, way: Way, serves: bool) {
        for number in 0..1500 {
            let len = mixed_size(number, if number & 15 == 0 { 19 } else { 8 });
            // The pauses straddle the moment at which the other side goes to sleep.
            let (started, pause) = (Instant::now(), Duration::from_micros(fastrand::u64(..60)));
            while started.elapsed() < pause {}
            if (number & 1 == 0) == serves {
                way.wait(node, node.send(with(other), len, number), FI_SEND).ok();
            } else {
                way.wait(node, node.receive(with(ANYONE), len), FI_RECV).holds(len, number);
            }
        }
    }
    let (node, peer) = pair(way.config());
    let other = peer.start(move |node| play(node, peer.home, way, false));
    play(&node, peer.at, way, true);
    other.join();
}

fn a_blocked_sender_is_woken(way: Way) {
    // It waits first for room, and then for the end of a hold.
    set_parameter("unexpected_budget", "64K");
    let node = Node::open(way.config());
    let peer = Peer::of(&node, Config::default());
    let receiver = peer.start(|peer| {
        nap();
        linger(30);
        peer.expect_stream(ANYONE, 0..900, 15);
    });
    let sends: Vec<Op> = (0..900).map(|n| node.send(with(peer.at).tag(n), mixed_size(n, 15), n)).collect();
    sends.into_iter().for_each(|send| drop(way.wait(&node, send, FI_SEND).ok()));
    receiver.join();
}

fn a_blocking_read_times_out() {
    for way in [Way::Read, Way::Descriptor, Way::Yield] {
        let (node, started) = (Node::open(way.config()), Instant::now());
        assert_eq!([0, 30].map(|timeout| node.queue.read_blocking(timeout).err()), [Some(FI_EAGAIN); 2]);
        assert!(started.elapsed() >= Duration::from_millis(30));
    }
}

fn shared(wait: sys::fi_wait_obj) -> Arc<Node> {
    let node = Node::open(Config { wait, counted: FI_RECV, ..Config::thread_safe() });
    node.hold();
    node
}

/// Starts threads that block in `sleep`. Each has to stay there until `wake`, and to return then.
fn wake_sleepers(count: usize, sleep: impl Fn(u64) + Sync, wake: impl FnOnce()) {
    thread::scope(|scope| {
        let (sleep, ids) = (&sleep, std::sync::mpsc::channel());
        let start = |number| {
            let ids = ids.0.clone();
            scope.spawn(move || (ids.send(nix::unistd::gettid()).unwrap(), sleep(number)))
        };
        let sleepers: Vec<_> = (0..count as u64).map(start).collect();
        let ids: Vec<_> = ids.1.iter().take(count).collect();
        for _ in 0..3 {
            until("the threads to sleep", || ids.iter().all(|&id| host::is_asleep(id)).then_some(()));
            linger(5);
        }
        wake();
        until("the threads to wake", || sleepers.iter().all(|sleeper| sleeper.is_finished()).then_some(()));
    });
}

fn a_signal_wakes_every_reader() {
    let node = shared(sys::fi_wait_obj_FI_WAIT_UNSPEC);
    for count in [1, 3] {
        let read = |_| assert_eq!(node.queue.read_blocking(-1).err(), Some(FI_EAGAIN));
        wake_sleepers(count, read, || node.queue.signal().unwrap());
    }
}

fn a_signal_makes_the_descriptor_readable() {
    let node = shared(sys::fi_wait_obj_FI_WAIT_FD);
    // A descriptor may be readable for no reason, but not for ever.
    let is_quiet = || node.domain.try_wait(&node.queue.object).is_ok() && !is_readable(&node, 20);
    until("quiet", || is_quiet().then_some(()));
    wake_sleepers(1, |_| assert!(is_readable(&node, u16::MAX)), || node.queue.signal().unwrap());
    until("quiet again", || is_quiet().then_some(()));
}

/// One thread has had its `fi_trywait`, and is about to sleep. Another takes a message by `take`, and one more comes.
fn assert_the_second_message_wakes<T>(node: &Arc<Node>, object: &Fid<T>, take: impl Fn(Op)) {
    let peer = Peer::of(node, Config::default());
    let home = peer.home;
    node.release();
    converse(node, &peer, 8);
    node.hold();
    let mut watched = libc::pollfd { fd: object.wait_descriptor().unwrap(), events: libc::POLLIN, revents: 0 };
    // SAFETY: one entry.
    let mut is_ready = |timeout| unsafe { libc::poll(&mut watched, 1, timeout) } == 1;
    let [first, second] = [(); 2].map(|()| node.receive(with(ANYONE), 8));
    until("quiet", || (node.domain.try_wait(object).is_ok() && !is_ready(20)).then_some(()));
    peer.run(move |peer| peer.send(with(home), 8, 1));
    nap();
    take(first);
    peer.run(move |peer| peer.send(with(home), 8, 2));
    assert!(is_ready(2000), "the sleeper has missed a message");
    node.wait(second).holds(8, 2);
}

fn a_refused_trywait_leaves_another_threads_sleep_safe() {
    fn check<T>(node: &Arc<Node>, object: &Fid<T>) {
        assert_the_second_message_wakes(node, object, |op| {
            until("a refusal", || node.domain.try_wait(object).err());
            node.wait(op).holds(8, 1);
        });
    }
    let node = shared(sys::fi_wait_obj_FI_WAIT_FD);
    check(&node, &node.queue.object);
    check(&node, &node.counter(FI_RECV).object);

    let mut attributes = sys::fi_wait_attr { wait_obj: sys::fi_wait_obj_FI_WAIT_FD, flags: 0 };
    // SAFETY: the fabric is open.
    let set = Fid::open(|out| unsafe { sys::fi_wait_open(node.domain.fabric.raw(), &mut attributes, out) }).unwrap();
    let config = Config { wait: sys::fi_wait_obj_FI_WAIT_SET, wait_set: set.raw() as usize, ..Config::thread_safe() };
    check(&Node::open_in(&node.domain, config), &set);

    // An event that the refused thread leaves unread still has to end the other's sleep.
    let events = EventQueue::open(&node.domain).unwrap();
    let mut watched = libc::pollfd { fd: events.object.wait_descriptor().unwrap(), events: libc::POLLIN, revents: 0 };
    node.domain.try_wait(&events.object).and(events.notify(1)).unwrap();
    assert_eq!(node.domain.try_wait(&events.object), Err(FI_EAGAIN));
    // SAFETY: one entry.
    assert_eq!(unsafe { libc::poll(&mut watched, 1, 0) }, 1);
}

fn a_blocking_read_leaves_another_threads_sleep_safe() {
    let node = shared(sys::fi_wait_obj_FI_WAIT_FD);
    assert_the_second_message_wakes(&node, &node.queue.object, |op| {
        Way::Read.wait(&node, op, FI_RECV).holds(8, 1);
        assert_eq!(node.queue.read_blocking(5).err(), Some(FI_EAGAIN));
    });
}

fn a_post_wakes_another_threads_read() {
    let node = shared(sys::fi_wait_obj_FI_WAIT_UNSPEC);
    let peer = Peer::of(&node, Config::default());
    // The first send makes the link, the second completes in its call, and the third needs the reader's work.
    for len in [8, 8, MIB] {
        peer.run(move |peer| peer.receive(with(ANYONE), len));
        let read = |_| assert!(node.record(node.queue.read_blocking(-1)));
        wake_sleepers(1, read, || _ = node.send(with(peer.at), len, 1));
        assert_eq!(node.finish_all(), 1);
    }
}

/// Long runs of calls bias the locks to this thread, both before the other one sleeps and while it does.
fn a_thread_that_has_had_the_endpoint_to_itself_wakes_a_sleeper() {
    let node = Node::open(Config { wait: sys::fi_wait_obj_FI_WAIT_UNSPEC, counted: FI_SEND, ..Config::thread_safe() });
    node.hold();
    let peer = Peer::of(&node, Config::default());
    let run = || (0..20_000).for_each(|_| node.poll());
    for sent in 1..=4 {
        peer.run(move |peer| peer.receive(with(ANYONE), 8));
        run();
        let sleep = |_| match sent % 2 {
            0 => node.counter(FI_SEND).wait(sent, -1).unwrap(),
            _ => assert!(node.record(node.queue.read_blocking(-1))),
        };
        wake_sleepers(1, sleep, || _ = (run(), node.send(with(peer.at), 8, 1)));
        assert_eq!(node.finish_all(), 1);
    }
}

fn several_threads_wait_on_one_counter() {
    let node = shared(sys::fi_wait_obj_FI_WAIT_UNSPEC);
    let peer = Peer::of(&node, Config::default());
    (0..4).for_each(|_| _ = node.receive(with(ANYONE), 8));
    let send = || peer.run(move |node| (0..4).for_each(|_| _ = (nap(), node.send(with(peer.home), 8, 1))));
    wake_sleepers(4, |number| node.counter(FI_RECV).wait(number + 1, -1).unwrap(), send);
}

fn there_is_no_thread_unless_progress_is_automatic() {
    // The registration cache has threads of its own.
    set_parameter("cache_size", 0);
    let before = host::Usage::now().threads;
    let (node, peer) = pair(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..Config::thread_safe() });
    exercise(&node, &peer);
    assert_eq!(host::Usage::now().threads, before);
    drop(Node::open(Config::automatic()));
    until("the thread to end", || (host::Usage::now().threads == before).then_some(()));
}

fn automatic_progress_needs_no_call() {
    let (node, peer) = pair(Config::automatic());
    node.hold();
    peer.run(|peer| peer.hold());
    let lands = |memory: Buffer, seed| until("the data", || memory.mismatch(seed).is_none().then_some(()));
    for len in SAMPLE_SIZES {
        let (receive, window) =
            peer.run(move |peer| (peer.receive(with(ANYONE), len), peer.expose(Buffer::blank(len))));
        node.send(with(peer.at), len, 1);
        node.write(with(peer.at), window, 2);
        peer.run(move |peer| (lands(peer.memory_of(receive).unwrap(), 1), lands(peer.exposed(window), 2)));
        lands(node.memory_of(node.read(with(peer.at), window)).unwrap(), 2);
    }
    let counter = peer.run(|peer| peer.expose(Buffer::of(&[0; 8])));
    assert_eq!([5, 1].map(|amount| node.fetch_add(with(peer.at), counter, amount)), [0, 5]);
    node.finish_all();
}

fn the_progress_thread_sleeps() {
    let (node, peer) = pair(Config::automatic());
    exercise(&node, &peer);
    assert_idle(|| thread::sleep(Duration::from_millis(500)));
}
