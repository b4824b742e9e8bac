//! A close tears down, waits only for a copy that is in the object's memory, and holds up nobody else meanwhile.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_stopped_peer_delays_only_the_close_of_the_region_that_it_is_in: shm,
        a_region_stays_open_until_a_closing_endpoints_peer_has_left_it: shm,
        a_close_executes_the_writes_that_have_arrived: local,
        a_close_delivers_injects_to_a_peer_that_computes: local,
        a_closing_connection_holds_up_no_reader_of_its_event_queue: shm,
        a_cancelling_flush_holds_up_no_other_call: shm,
        a_shutdown_holds_up_no_other_call: shm,
        a_close_delivers_an_inject_behind_a_fence_and_an_unmatched_send: local,
    ]
}

fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds) * SETTINGS.slowness);
}

/// Waits without calling libfabric.
fn await_soon(what: &str, is_done: impl Fn() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(2) * SETTINGS.slowness, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

fn close_in_thread(object: impl Send + 'static) -> JoinHandle<()> {
    thread::spawn(move || drop(object))
}

pub fn large_region(domain: &std::sync::Arc<Domain>) -> Region {
    Region::register(domain, Buffer::blank(8 * MIB), FI_REMOTE_WRITE, 77, 0).unwrap()
}

/// Stops a peer that writes again and again, at a moment when it is copying into this process.
fn catch_copying(peer: &Peer, process: i32, progress: impl FnMut()) {
    catch_in_call(peer, process, libc::SYS_process_vm_writev, progress);
}

/// Stops a peer at a moment when it is in this system call.
pub fn catch_in_call(peer: &Peer, process: i32, call: libc::c_long, mut progress: impl FnMut()) {
    let copying = format!("{call} ");
    for _ in 0..2000 {
        progress();
        thread::sleep(Duration::from_millis(2));
        peer.pause();
        if std::fs::read_to_string(format!("/proc/{process}/syscall")).unwrap().starts_with(&copying) {
            return;
        }
        peer.resume();
    }
    panic!("the peer never copies");
}

/// Runs `stopped` while the peer is stopped in the middle of a write to the window. That has to resume the peer, and
/// to close the window or the endpoint.
pub fn while_stopped_in_a_write(peer: &Peer, to: Address, window: Window, stopped: impl FnOnce()) {
    peer.run(move |peer| drop(peer.finish(peer.write(with(to).flags(FI_DELIVERY_COMPLETE), window, 1))));
    let process = peer.run_bare(|| nix::unistd::getpid().as_raw());
    let writer = peer.start(move |peer| {
        let data = [Buffer::payload(window.len, 1)];
        while peer.offer(with(to), Transfer::Write(&data, &[window])).is_ok_and(|op| peer.wait(op).error.is_none()) {}
    });
    catch_copying(peer, process, || ());
    stopped();
    writer.join();
}

/// Closes an endpoint that the stopped peer is copying through, while another thread repeats `call`. The close has to
/// wait for the peer, and the other thread must not.
pub fn assert_only_the_close_waits(peer: &Peer, endpoint: impl Send + 'static, call: impl Fn() + Sync) {
    assert_only_the_ending_waits(peer, move || drop(endpoint), call);
}

/// The same for any call that ends operations.
fn assert_only_the_ending_waits(peer: &Peer, end: impl FnOnce() + Send, call: impl Fn() + Sync) {
    let (calls, done) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                call();
                calls.fetch_add(1, SeqCst);
            }
        });
        await_soon("the other thread", || calls.load(SeqCst) > 0);
        let closer = scope.spawn(end);
        pause(100);
        assert!(!closer.is_finished(), "the close has returned while a peer is copying");
        let before = calls.load(SeqCst);
        await_soon("the other thread's calls", || calls.load(SeqCst) > before + 1);
        peer.resume();
        await_soon("the close", || closer.is_finished());
        done.store(true, SeqCst);
    });
}

fn a_stopped_peer_delays_only_the_close_of_the_region_that_it_is_in() {
    let (node, peer) = pair(Config::thread_safe());
    let (other, region) = (Peer::of(&node, Config::default()), large_region(&node.domain));
    let (window, memory) = (region.window, region.memory.clone());
    let unused = || Region::register(&node.domain, Buffer::blank(8), FI_REMOTE_WRITE, 1, 0).unwrap();
    while_stopped_in_a_write(&peer, peer.home, window, || {
        let closer = close_in_thread(unused());
        await_soon("the close of a region that no peer has used", || closer.is_finished());
        let closer = close_in_thread(region);
        pause(50);
        let unrelated = close_in_thread((unused(), Node::open_in(&node.domain, Config::thread_safe())));
        await_soon("other closes", || unrelated.is_finished());
        converse(&node, &other, MIB);
        assert!(!closer.is_finished(), "the close has returned while a peer is copying");
        peer.resume();
        closer.join().unwrap();
        memory.clear();
    });
    assert!(memory.is_blank());
}

fn a_region_stays_open_until_a_closing_endpoints_peer_has_left_it() {
    let (node, peer) = pair(Config::thread_safe());
    let (domain, region) = (node.domain.clone(), large_region(&node.domain));
    let (window, memory) = (region.window, region.memory.clone());
    while_stopped_in_a_write(&peer, peer.home, window, || {
        let endpoint = close_in_thread(node);
        pause(50);
        let unused = close_in_thread(Region::register(&domain, Buffer::blank(8), FI_REMOTE_WRITE, 1, 0).unwrap());
        let region = close_in_thread(region);
        pause(50);
        assert!(!endpoint.is_finished() && !region.is_finished(), "a close has returned while a peer is copying");
        await_soon("the close of a region that no peer has used", || unused.is_finished());
        peer.resume();
        region.join().unwrap();
        memory.clear();
        endpoint.join().unwrap();
    });
    assert!(memory.is_blank());
}

fn a_close_executes_the_writes_that_have_arrived() {
    for config in [Config::default(), Config::thread_safe()] {
        let (node, peer) = connected_pair(config);
        let (window, home) = (node.expose(Buffer::blank(8)), peer.home);
        node.hold();
        let write = peer.run(move |peer| peer.write(with(home), window, 1));
        pause(50);
        node.withdraw(window).assert_holds(1);
        node.release();
        peer.run(move |peer| drop(peer.finish(write)));
    }
}

fn a_close_delivers_injects_to_a_peer_that_computes() {
    const COUNT: u64 = 500;
    let (node, peer) = connected_pair(Config::default());
    let receiver = peer.start(|peer| {
        pause(500);
        (0..COUNT).for_each(|seed| _ = peer.expect(with(ANYONE), 900, seed));
    });
    for seed in 0..COUNT {
        node.try_post(with(peer.at).call(Call::Inject), Transfer::Send(&[Buffer::payload(900, seed)])).unwrap();
    }
    let before = host::processor_time();
    drop(node);
    assert!(host::processor_time() - before < Duration::from_millis(250) * SETTINGS.slowness, "the close spins");
    receiver.join();
}

fn a_closing_connection_holds_up_no_reader_of_its_event_queue() {
    let (party, peer) = connection(CONNECTED);
    let (window, process) = (party.window(&party.memory(MIB)), peer.run_bare(|| nix::unistd::getpid().as_raw()));
    let writer = peer.start_bare(move || {
        let party = own_party();
        let data = [party.payload(window.len, 1)];
        let write = || party.offer(party.to(ANYONE), Transfer::Write(&data, &[window]));
        while write().is_ok_and(|context| party.wait(context).error.is_none()) {}
    });
    catch_copying(&peer, process, || party.poll());
    assert_only_the_close_waits(&peer, party.endpoint, || _ = party.events.read(0, DATA_ROOM));
    writer.join();
}

/// Opens and closes a region, which takes the lock of each endpoint in the domain.
pub fn cycle_region(domain: &std::sync::Arc<Domain>) {
    drop(Region::register(domain, Buffer::blank(8), FI_REMOTE_WRITE, 4321, 0).unwrap());
}

/// The length of the messages that a peer is stopped in, which takes many chunks, and how many it may get.
pub const LONG: usize = 64 * MIB;
const ATTEMPTS: usize = 200;

/// Has the peer receive long messages, one for each call of `send`, and stops it while it reads one of them.
pub fn catch_receiving(peer: &Peer, mut send: impl FnMut()) {
    let process = peer.run_bare(|| nix::unistd::getpid().as_raw());
    peer.run(|peer| {
        let memory = [Buffer::folded(MIB, LONG / MIB)];
        (0..ATTEMPTS).for_each(|_| _ = peer.post(with(ANYONE), Transfer::Receive(&memory)));
    });
    let mut sent = 0..ATTEMPTS;
    catch_in_call(peer, process, libc::SYS_process_vm_readv, || sent.next().into_iter().for_each(|_| send()));
}

fn a_cancelling_flush_holds_up_no_other_call() {
    let (node, peer) = connected_pair(Config::thread_safe());
    let (data, at, mut sends) = ([Buffer::folded(MIB, LONG / MIB)], peer.at, Vec::new());
    node.hold();
    catch_receiving(&peer, || sends.push(node.post(with(at), Transfer::Send(&data))));
    let cancel = || _ = node.try_flush(at, Flush::Cancel).unwrap();
    assert_only_the_ending_waits(&peer, cancel, || (node.poll(), cycle_region(&node.domain)).1);
    node.release();
    for send in sends {
        assert!(matches!(node.wait(send).error, None | Some(FI_ECANCELED)));
    }
}

fn a_shutdown_holds_up_no_other_call() {
    let (party, peer) = connection(CONNECTED);
    let process = peer.run_bare(|| nix::unistd::getpid().as_raw());
    let receiver = peer.start_bare(|| {
        let party = own_party();
        let memory = [party.memory(MIB)];
        while party.wait(party.post(Transfer::Receive(&memory))).error.is_none() {}
    });
    let data = [party.payload(MIB, 1)];
    let send = || (0..100).for_each(|_| _ = party.offer(party.to(ANYONE), Transfer::Send(&data)));
    catch_in_call(&peer, process, libc::SYS_process_vm_readv, send);
    let Party { endpoint, events, domain, .. } = &party;
    let others = || {
        assert!(endpoint.peer().is_ok());
        _ = events.read(0, DATA_ROOM);
        cycle_region(domain);
    };
    assert_only_the_ending_waits(&peer, || endpoint.shutdown(0).unwrap(), others);
    while !receiver.is_done() {
        party.poll();
    }
    receiver.join();
}

fn a_close_delivers_an_inject_behind_a_fence_and_an_unmatched_send() {
    let (node, peer) = connected_pair(Config::default().and_caps(FI_FENCE));
    node.send(with(peer.at).tag(1), MIB, 1);
    node.send(with(peer.at).tag(2).flags(FI_FENCE), 8, 2);
    node.send(with(peer.at).tag(3).call(Call::Inject), 8, 3);
    let started = Instant::now();
    drop(node);
    assert!(started.elapsed() < Duration::from_secs(2) * SETTINGS.slowness, "the close waits for the match");
    peer.run(|peer| _ = peer.expect(with(ANYONE).tag(3), 8, 3));
}
