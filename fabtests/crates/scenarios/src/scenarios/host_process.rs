//! The provider under its process's signals, thread cancellations, small stacks and forks.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::wait::WaitStatus;
use nix::unistd::Pid;

use super::waits::is_readable;
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_handled_signal_ends_every_blocking_call,
        a_signal_ends_a_wait_that_traffic_keeps_awake: local,
        a_thread_can_be_cancelled_in_every_blocking_call,
        a_pending_cancellation_waits_until_a_call_has_returned: shm,
        every_call_fits_a_small_stack,
        a_child_closes_what_it_inherited_from_a_progress_thread: local,
        a_child_closes_what_it_inherited_from_busy_threads: local,
        a_child_that_has_closed_an_endpoint_takes_no_message: local,
        a_daemon_goes_on_with_its_domain: shm,
        a_child_goes_on_beside_its_parent: shm,
    ]
}

const UNSPEC: sys::fi_wait_obj = sys::fi_wait_obj_FI_WAIT_UNSPEC;
const YIELD: sys::fi_wait_obj = sys::fi_wait_obj_FI_WAIT_YIELD;
const FI_EINTR: Errno = Errno(libc::EINTR);

/// A call that blocks for ever. It holds only plain values, so that a cancelled thread has nothing to drop.
#[derive(Clone, Copy, Debug)]
enum Blocker {
    Read(usize),
    ReadFrom(usize),
    Counter(usize),
    Events(usize),
    Set(usize),
}

impl Blocker {
    fn block(self) -> isize {
        let (mut entry, mut source, mut kind) = ([0_u64; 8], 0, 0);
        let to = (&raw mut entry).cast();
        // SAFETY: the object is open, and there is room for one entry.
        unsafe {
            match self {
                Self::Read(queue) => sys::fi_cq_sread(queue as _, to, 1, null(), -1),
                Self::ReadFrom(queue) => sys::fi_cq_sreadfrom(queue as _, to, 1, &mut source, null(), -1),
                Self::Counter(counter) => sys::fi_cntr_wait(counter as _, u64::MAX, -1) as isize,
                Self::Events(queue) => sys::fi_eq_sread(queue as _, &mut kind, to, 64, -1, 0),
                Self::Set(set) => sys::fi_wait(set as _, -1) as isize,
            }
        }
    }

    /// What a signal makes it return.
    fn interrupted(self) -> Errno {
        if matches!(self, Self::Counter(_) | Self::Set(_)) { FI_EINTR } else { FI_EAGAIN }
    }

    fn spawn(self) -> Blocked {
        extern "C-unwind" fn run(blocker: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` passes a blocker that is never freed.
            unsafe { *blocker.cast::<Blocker>() }.block() as _
        }
        type Start = extern "C" fn(*mut c_void) -> *mut c_void;
        let (mut thread, argument) = (0, Box::into_raw(Box::new(self)).cast());
        // SAFETY: the two kinds of function are called in the same way.
        let start = unsafe { std::mem::transmute::<extern "C-unwind" fn(_) -> _, Start>(run) };
        // SAFETY: there is room for the thread's handle.
        assert_eq!(unsafe { libc::pthread_create(&mut thread, null(), start, argument) }, 0);
        Blocked(thread)
    }
}

struct Blocked(libc::pthread_t);

impl Blocked {
    fn try_join(&self) -> Option<isize> {
        let mut result = null_mut();
        // SAFETY: the thread has not been joined.
        (unsafe { libc::pthread_tryjoin_np(self.0, &mut result) } == 0).then_some(result as isize)
    }

    fn join(self) -> isize {
        let mut result = None;
        within(Duration::from_secs(2), "the thread to end", || {
            result = self.try_join();
            result.is_some()
        });
        result.unwrap()
    }

    fn interrupt(self) -> Result<usize> {
        // SAFETY: the thread has not been joined.
        assert_eq!(unsafe { libc::pthread_kill(self.0, libc::SIGUSR1) }, 0);
        check(self.join())
    }
}

/// Gives `visit` each blocking call, with each kind of wait object. Traffic has to go on after each.
fn with_each_blocker(visit: impl Fn(Blocker)) {
    for config in [Config::thread_safe(), Config::automatic()] {
        for wait_obj in [UNSPEC, YIELD] {
            let (node, peer) = connected_pair(Config { wait: wait_obj, counted: FI_RECV, ..config });
            let (fabric, mut events) = (node.domain.fabric.raw(), sys::fi_eq_attr { wait_obj, ..Default::default() });
            // SAFETY: the fabric is open.
            let events = Fid::open(|out| unsafe { sys::fi_eq_open(fabric, &mut events, out, null_mut()) }).unwrap();
            // SAFETY: as above.
            let set = Fid::open(|out| unsafe {
                sys::fi_wait_open(fabric, &mut sys::fi_wait_attr { wait_obj, flags: 0 }, out)
            });
            let (set, queue, counter) = (set.unwrap(), node.queue.object.raw() as usize, node.counter(FI_RECV));
            let others = [Blocker::Events(events.raw() as usize), Blocker::Set(set.raw() as usize)];
            let own = [Blocker::Read(queue), Blocker::ReadFrom(queue), Blocker::Counter(counter.object.raw() as usize)];
            for blocker in own.into_iter().chain(others) {
                println!("{blocker:?} with wait object {wait_obj}");
                node.hold();
                visit(blocker);
                node.release();
                converse(&node, &peer, 8);
            }
        }
    }
}

fn settle_down() {
    thread::sleep(Duration::from_millis(40) * SETTINGS.slowness);
}

fn handle_user_signal() {
    extern "C" fn ignore(_: c_int) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.unwrap();
}

fn a_handled_signal_ends_every_blocking_call() {
    handle_user_signal();
    with_each_blocker(|blocker| {
        let [first, second] = [(); 2].map(|()| (blocker.spawn(), settle_down()).0);
        assert_eq!(second.interrupt(), Err(blocker.interrupted()));
        assert_eq!(first.try_join(), None);
        assert_eq!(first.interrupt(), Err(blocker.interrupted()));
    });
}

fn a_signal_ends_a_wait_that_traffic_keeps_awake() {
    handle_user_signal();
    let (node, peer) = connected_pair(Config { wait: UNSPEC, ..Config::thread_safe() });
    let (window, home) = (node.expose(Buffer::blank(8)), peer.home);
    let reader = peer.start(move |peer| while peer.wait(peer.read(with(home), window)).error.is_none() {});
    node.hold();
    for _ in 0..20 {
        let blocked = Blocker::Read(node.queue.object.raw() as usize).spawn();
        settle_down();
        assert_eq!(blocked.interrupt(), Err(FI_EAGAIN));
    }
    node.release();
    node.withdraw(window);
    reader.join();
}

unsafe extern "C" {
    fn pthread_cancel(thread: libc::pthread_t) -> c_int;
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

fn a_thread_can_be_cancelled_in_every_blocking_call() {
    const PTHREAD_CANCELED: isize = -1;
    Config::default().info().unwrap();
    let before = host::Usage::now();
    with_each_blocker(|blocker| {
        // One is asleep, and the other has only just started.
        for blocked in [(blocker.spawn(), settle_down()).0, blocker.spawn()].into_iter().rev() {
            // SAFETY: the thread has not been joined.
            assert_eq!(unsafe { pthread_cancel(blocked.0) }, 0);
            assert_eq!(blocked.join(), PTHREAD_CANCELED);
        }
    });
    before.assert_level(4 * MIB);
}

/// Runs a call that is no cancellation point with a cancellation pending. If it acts on that, the process aborts.
fn cancellable<T>(call: impl FnOnce() -> T) -> T {
    let mut state = 0;
    // SAFETY: 0 enables cancellation and 1 disables it.
    unsafe {
        pthread_setcancelstate(0, &mut state);
        let result = call();
        pthread_setcancelstate(1, &mut state);
        assert_eq!(state, 0, "the call has left cancellation disabled");
        result
    }
}

fn a_pending_cancellation_waits_until_a_call_has_returned() {
    // libfabric's first call and the harness's first hash map have cancellation points of their own.
    black_box((Config::default().info().unwrap(), std::hash::RandomState::new()));
    // SAFETY: the request stays pending, since cancellation is disabled first.
    unsafe { (pthread_setcancelstate(1, &mut 0), pthread_cancel(libc::pthread_self())) };
    for config in [Config::default(), Config::automatic()] {
        let config = Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..config };
        let node = cancellable(|| Node::open(config));
        node.hold();
        let finish = |op| until("a completion", || (cancellable(|| node.poll()), node.take(op)).1);
        let send = |to, len| cancellable(|| node.try_post(with(to), Transfer::Send(&[Buffer::payload(len, 1)])));
        let [called, caller] = [(); 2].map(|()| Peer::of(&node, config));
        for len in [8, MIB] {
            called.run(move |peer| peer.receive(with(ANYONE), len));
            finish(send(called.at, len).unwrap()).ok();
            let (receive, home) = (node.receive(with(ANYONE), len), caller.home);
            _ = cancellable(|| node.domain.try_wait(&node.queue.object));
            caller.run(move |peer| peer.send(with(home), len, 2));
            finish(receive).holds(len, 2);
        }
        // A warning, a wake-up, and the end of a link.
        assert_eq!(send(12345, 8).err(), Some(FI_EINVAL));
        cancellable(|| (node.domain.try_wait(&node.queue.object), node.queue.signal())).1.unwrap();
        let doomed = send(called.at, MIB).unwrap();
        called.kill();
        assert!(finish(doomed).error.is_some());
        cancellable(|| node.withdraw(node.expose(Buffer::blank(8))));
        cancellable(|| drop(node));
    }
}

/// Runs calls of libfabric, which have to take less than 12 KiB of stack.
pub fn on_small_stack<T>(what: &str, call: impl FnOnce() -> T) -> T {
    const PAINT: u64 = 0x5741_4C4C_5041_5045;
    const WORDS: usize = 64 * KIB / 8;
    #[inline(never)]
    fn paint() -> usize {
        black_box(&mut [PAINT; WORDS]).as_ptr() as usize
    }
    #[inline(never)]
    fn run<T>(call: impl FnOnce() -> T) -> T {
        call()
    }
    let bottom = paint() as *const u64;
    let result = run(call);
    // SAFETY: the words are in this thread's stack, below the frames that are in use.
    let untouched = (0..WORDS).take_while(|&index| unsafe { bottom.add(index).read_volatile() } == PAINT).count();
    let used = 8 * (WORDS - untouched);
    if used > 6 * KIB {
        println!("{what} takes {used} bytes of stack");
    }
    assert!(used < 12 * KIB, "{what} takes {used} bytes of stack");
    result
}

/// Makes progress on a node that is held, until an operation ends.
pub fn finish_on_small_stack(what: &str, node: &Node, op: Op) -> Done {
    until(what, || (node.record(on_small_stack(what, || node.queue.read_blocking(1))), node.take(op)).1).ok()
}

fn every_call_fits_a_small_stack() {
    // The first call loads the providers.
    Config::default().info().unwrap();
    for config in [Config::default(), Config::thread_safe()] {
        let config = Config { wait: UNSPEC, ..config };
        let info = on_small_stack("fi_getinfo", || config.info()).unwrap();
        let domain = on_small_stack("fi_domain", || Domain::open(info)).unwrap();
        let unused = on_small_stack("fi_endpoint", || Endpoint::open(&domain, &domain.info)).unwrap();
        let name = Config::named().resolve();
        on_small_stack("fi_setname", || unused.set_name(name)).unwrap();
        let node = Node::prepare(&domain, config).unwrap();
        on_small_stack("fi_enable", || node.endpoint.enable()).unwrap();
        node.hold();
        let [called, caller] = [(); 2].map(|()| Peer::spawn().join(&node, config));
        let (window, home) = (called.run(|peer| peer.expose(Buffer::blank(MIB))), caller.home);
        let run = |what, transfer| {
            let post = || on_small_stack(what, || node.try_post(with(called.at), transfer));
            finish_on_small_stack(what, &node, until(what, || post().inspect_err(|_| node.poll()).ok()));
        };
        let buffers = [8, 20_000, MIB].map(|len| [Buffer::blank(len)]);
        let windows = buffers.each_ref().map(|buffer| [window.part(0, buffer[0].len())]);
        let own = on_small_stack("fi_mr_reg", || node.expose(Buffer::blank(MIB)));
        for (buffer, window) in buffers.iter().zip(&windows) {
            let len = buffer[0].len();
            called.run(move |peer| peer.receive(with(ANYONE), len));
            run("a send", Transfer::Send(buffer));
            run("a write", Transfer::Write(buffer, window));
            run("a read", Transfer::Read(buffer, window));
            let receive = on_small_stack("a receive", || node.try_post(with(ANYONE), Transfer::Receive(buffer)));
            let other = caller.start(move |peer| {
                peer.fetch_add(with(home), own, 1);
                peer.finish(peer.read(with(home), own.part(0, len)));
                peer.send(with(home), len, 1);
            });
            finish_on_small_stack("progress as a target", &node, receive.unwrap());
            other.join();
        }
        let (datatype, op, [operand, compare, result]) =
            (sys::fi_datatype_FI_UINT64, sys::fi_op_FI_CSWAP, [(); 3].map(|()| [Buffer::blank(8)]));
        let (operand, compare, result) = (&operand[..], &compare[..], &result[..]);
        run(
            "an atomic",
            Transfer::Atomic(Atomic { datatype, size: 8, op, operand, compare, result, target: &windows[0] }),
        );
        on_small_stack("a region's close", || node.withdraw(own));
        let node = Box::new(node);
        on_small_stack("an endpoint's close", || drop(node));
    }
    if !SETTINGS.uses_tcp {
        connect_on_a_small_stack();
    }
}

fn connect_on_a_small_stack() {
    let (listener, info) = (Listener::open(CONNECTED), CONNECTED.info());
    let domain = Domain::open(CONNECTED.info()).unwrap();
    on_small_stack("fi_endpoint for FI_EP_MSG", || Endpoint::open(&domain, &info)).unwrap();
    let (name, caller) = (listener.passive.name(), Box::new(Party::open(info)));
    on_small_stack("fi_connect", || caller.endpoint.connect(name, &[])).unwrap();
    let read = |events: &Events| on_small_stack("fi_eq_sread", || events.read(1, DATA_ROOM)).ok();
    let request = until("the request", || read(&caller.events).or_else(|| read(&listener.events)));
    let callee = Box::new(Party::open(request.info.unwrap()));
    on_small_stack("fi_accept", || callee.endpoint.accept(&[])).unwrap();
    for party in [&caller, &callee] {
        assert_eq!(until("the connection", || read(&party.events)).kind, Ok(sys::FI_CONNECTED));
    }
    on_small_stack("a connection's close", || drop(callee));
}

fn assert_succeeds(child: Pid) {
    let mut status = WaitStatus::StillAlive;
    within(Duration::from_secs(10), "the child", || {
        status = nix::sys::wait::waitpid(child, Some(nix::sys::wait::WaitPidFlag::WNOHANG)).unwrap();
        status != WaitStatus::StillAlive
    });
    assert_eq!(status, WaitStatus::Exited(child, 0));
}

/// Forks again and again while a peer keeps the node busy. Each child closes everything, and then runs `check`.
fn fork_and_close(node: &Arc<Node>, check: impl Fn()) {
    let (peer, window) = (Peer::of(node, Config::default()), node.expose(Buffer::blank(8)));
    let (listener, home) = ((!SETTINGS.uses_tcp).then(|| Listener::open(CONNECTED)), peer.home);
    let adder = peer.start(move |peer| {
        let add =
            || [(); 512].map(|()| peer.offer_add(with(home), window, 1, true).unwrap()).map(|op| peer.wait(op).error);
        while add().iter().all(Option::is_none) {}
    });
    let mut others = Some((listener, super::teardown::large_region(&node.domain)));
    for _ in 0..150 {
        thread::sleep(Duration::from_micros(fastrand::u64(..2000)));
        assert_succeeds(host::fork(|| {
            drop(others.take());
            // SAFETY: the child uses none of them again, and never drops the node.
            let close = |fid| status(unsafe { sys::fi_close(fid) }).unwrap();
            close(node.endpoint.object.fid());
            [node.counter(FI_RECV).object.fid(), node.queue.object.fid(), node.addresses.object.fid()]
                .into_iter()
                .for_each(close);
            check();
        }));
    }
    node.withdraw(window);
    adder.join();
    converse(node, &peer, MIB);
}

fn a_child_closes_what_it_inherited_from_a_progress_thread() {
    let node = Node::open(Config { wait: UNSPEC, counted: FI_RECV, ..Config::automatic() });
    node.hold();
    // Only the domain's table of regions is left.
    fork_and_close(&node, || assert!(host::shared_mappings().len() <= 1 || !SETTINGS.uses_shared_memory()));
}

fn a_child_closes_what_it_inherited_from_busy_threads() {
    let (node, done) =
        (Node::open(Config { wait: UNSPEC, counted: FI_RECV, ..Config::thread_safe() }), AtomicBool::new(false));
    let name = node.name();
    let chores: [&(dyn Fn() + Sync); 3] =
        [&|| _ = node.counter(FI_RECV).wait(u64::MAX, 1), &|| node.remove(node.insert(name)), &|| {
            drop(Region::register(&node.domain, Buffer::blank(8), FI_REMOTE_WRITE, 1, 0))
        }];
    thread::scope(|scope| {
        for chore in chores {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    chore();
                }
            });
        }
        fork_and_close(&node, || ());
        done.store(true, SeqCst);
    });
}

fn a_child_that_has_closed_an_endpoint_takes_no_message() {
    let (node, peer) = connected_pair(Config::default());
    let (receive, home, (done, ended)) = (node.receive(with(ANYONE), 8), peer.home, std::sync::mpsc::channel::<()>());
    // With a second thread at the fork, the child cannot trust its locks.
    let other = thread::spawn(move || ended.recv());
    node.hold();
    peer.run(move |peer| peer.send(with(home), 8, 1));
    let child = host::fork(|| {
        // SAFETY: the child never uses the endpoint again.
        status(unsafe { sys::fi_close(node.endpoint.object.fid()) }).unwrap();
        (0..1000).for_each(|_| assert_eq!(node.queue.read().err(), Some(FI_EAGAIN)));
    });
    assert_eq!(host::reap(child), WaitStatus::Exited(child, 0));
    node.release();
    node.wait(receive).holds(8, 1);
    drop((done, other));
}

/// What a process has opened before it forks.
struct Inheritance {
    regions: [Region; 2],
    queue: Queue,
    addresses: AddressVector,
    domain: Arc<Domain>,
    descriptor: c_int,
}

impl Inheritance {
    fn open(domain: &Arc<Domain>) -> Self {
        let access = FI_REMOTE_READ | FI_REMOTE_WRITE;
        let regions = [1, 2].map(|key| Region::register(domain, Buffer::blank(MIB), access, key, 0).unwrap());
        let queue = Queue::open(domain, sys::fi_cq_format_FI_CQ_FORMAT_TAGGED, sys::fi_wait_obj_FI_WAIT_FD, 0).unwrap();
        let addresses = AddressVector::open(domain, sys::fi_av_type_FI_AV_TABLE).unwrap();
        Self { descriptor: queue.object.wait_descriptor().unwrap(), regions, queue, addresses, domain: domain.clone() }
    }

    /// In the child: opens an endpoint on all that, and has a new peer use it.
    fn go_on(self) {
        let (domain, [kept, closed]) = (&self.domain, self.regions);
        let endpoint = Endpoint::open(domain, &domain.info).unwrap();
        endpoint.bind(&self.addresses.object, 0).and(endpoint.bind(&self.queue.object, FI_SEND | FI_RECV)).unwrap();
        endpoint.enable().unwrap();
        let fresh = Region::register(domain, Buffer::blank(MIB), FI_REMOTE_WRITE, 3, 0).unwrap();
        let (peer, name) = (Peer::spawn(), endpoint.name());
        peer.open(Config::default());
        let home = peer.run(move |peer| peer.insert(name));
        let is_automatic = domain.info.data_progress() == sys::fi_progress_FI_PROGRESS_AUTO;
        let write = |window: Window, seed| {
            let writer = peer
                .start(move |peer| peer.wait(peer.write(with(home).flags(FI_DELIVERY_COMPLETE), window, seed)).error);
            until("the write", || {
                (is_automatic || self.queue.read().is_err()).then(|| writer.is_done())?.then_some(())
            });
            writer.join()
        };
        for len in [8, MIB] {
            for region in [&kept, &closed, &fresh] {
                assert_eq!(write(region.window.part(0, len), len as u64), None);
                region.memory.part(0, len).assert_holds(len as u64);
            }
        }
        let (window, memory) = (closed.window, closed.memory.clone());
        drop(closed);
        assert_eq!([8, MIB].map(|len| write(window.part(0, len), 9)), [Some(FI_EACCES); 2]);
        memory.assert_holds(MIB as u64);

        let buffer = [Buffer::blank(8)];
        // SAFETY: the buffer outlives the receive.
        unsafe { endpoint.post(with(ANYONE), Transfer::Receive(&buffer), 1) }.unwrap();
        let mut watched = libc::pollfd { fd: self.descriptor, events: libc::POLLIN, revents: 0 };
        // SAFETY: one entry.
        let mut is_ready = |timeout| unsafe { libc::poll(&mut watched, 1, timeout) } == 1;
        until("quiet", || (domain.try_wait(&self.queue.object).is_ok() && !is_ready(20)).then_some(()));
        peer.run(move |peer| peer.send(with(home), 8, 5));
        assert!(is_ready(5000) && self.queue.read_blocking(5000).is_ok());
        buffer[0].assert_holds(5);
    }
}

fn a_daemon_goes_on_with_its_domain() {
    nix::sys::prctl::set_child_subreaper(true).unwrap();
    for config in [Config::default(), Config::automatic()] {
        assert_succeeds(host::fork(|| {
            let (mut inheritance, parent) = (Some(Inheritance::open(&config.domain().unwrap())), Pid::this());
            host::fork(|| {
                until("the parent to exit", || (Pid::parent() != parent).then_some(()));
                inheritance.take().unwrap().go_on();
            });
            host::exit(0);
        }));
        let daemon = nix::sys::wait::wait().unwrap();
        assert!(matches!(daemon, WaitStatus::Exited(_, 0)), "{daemon:?}");
    }
}

fn a_child_goes_on_beside_its_parent() {
    for config in [Config::default(), Config::automatic()] {
        let (node, peer) = connected_pair(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..config });
        let (mut inheritance, home) = (Some(Inheritance::open(&node.domain)), peer.home);
        // The child's endpoints must not draw this one's message.
        let receive = node.receive(with(ANYONE), 8);
        node.hold();
        until("quiet", || (node.domain.try_wait(&node.queue.object).is_ok() && !is_readable(&node, 20)).then_some(()));
        let child = host::fork(|| inheritance.take().unwrap().go_on());
        peer.run(move |peer| peer.send(with(home), 8, 1));
        assert_succeeds(child);
        assert!(is_readable(&node, 5000));
        node.release();
        node.wait(receive).holds(8, 1);
        for region in &inheritance.as_ref().unwrap().regions {
            let window = region.window;
            assert!(region.memory.is_blank());
            peer.run(move |peer| drop(peer.finish(peer.write(with(home).flags(FI_DELIVERY_COMPLETE), window, 4))));
            region.memory.assert_holds(4);
        }
    }
}
