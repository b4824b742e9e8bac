//! Threads, at each threading level.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        eight_threads_open_send_insert_and_close_on_one_domain,
        eight_threads_share_one_endpoint: each_path,
        control_calls_are_safe_beside_a_serial_data_path,
        a_control_call_loses_no_count_of_a_serial_data_path: shm,
        a_wait_set_is_safe_beside_a_serial_data_path,
        a_region_closes_while_another_thread_serves_it: each_path,
    ]
}

fn in_threads(count: u64, work: impl Fn(u64) + Sync) {
    let work = &work;
    thread::scope(|scope| (0..count).for_each(|number| _ = scope.spawn(move || work(number))));
}

fn eight_threads_open_send_insert_and_close_on_one_domain() {
    for threading in [sys::fi_threading_FI_THREAD_SAFE, sys::fi_threading_FI_THREAD_COMPLETION] {
        let config = Config { threading, ..Config::default() };
        let domain = config.domain().unwrap();
        in_threads(8, |lane| {
            for round in 0..20 {
                let node = Node::open_in(&domain, config);
                let peer = Peer::local(Node::open_in(&domain, config)).meet(&node);
                converse(&node, &peer, mixed_size(lane << 8 | round, 19));
                write_and_read(&node, &peer, mixed_size(round << 8 | lane, 19));
                // It closes with operations in flight.
                node.send(with(peer.at), MIB, 0);
            }
        });
    }
}

fn eight_threads_share_one_endpoint() {
    let (node, peer) = pair(Config::thread_safe());
    let (name, home) = (peer.name(), peer.home);
    let (counter, whole) = peer.run(|peer| (peer.expose(Buffer::of(&[0; 8])), peer.expose(Buffer::blank(8 << 18))));
    const EACH: u64 = 100;
    let echo = peer.start(move |peer| {
        for _ in 0..8 * EACH {
            let done = peer.finish(peer.receive(with(ANYONE).any_tag(), 1 << 18));
            peer.post(with(home).tag(done.tag), Transfer::Send(&[done.memory().part(0, done.len)]));
        }
        peer.finish_all()
    });
    in_threads(8, |lane| {
        // All the threads are in the provider's read at once.
        let finish = |op| until("a completion", || (node.poll_unordered(), node.take(op)).1).ok();
        for number in lane * EACH..(lane + 1) * EACH {
            let (at, len) = (node.insert(name), mixed_size(number, 18));
            let (receive, window) = (node.receive(with(at).tag(number), len), whole.part((lane as usize) << 18, len));
            let add = node.offer_add(with(at), counter, 1, true).unwrap();
            finish(node.send(with(at).tag(number), len, number));
            finish(node.write(with(at).flags(FI_DELIVERY_COMPLETE), window, number));
            finish(node.read(with(at), window)).memory().assert_holds(number);
            finish(receive).holds(len, number);
            finish(add);
            node.remove(at);
        }
    });
    echo.join();
    assert_eq!(peer.run(move |peer| peer.exposed(counter).word()), 8 * EACH);
}

/// Runs `work` while another thread repeats `chore`.
pub fn beside(chore: impl Fn() + Sync, work: impl FnOnce()) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                chore();
            }
        });
        work();
        done.store(true, SeqCst);
    });
}

/// `fi_domain(3)`: control calls are thread safe at every level.
fn control_calls_are_safe_beside_a_serial_data_path() {
    let (node, peer) = pair(Config::default());
    let (name, home) = (peer.name(), peer.home);
    let control = || {
        node.remove(node.insert(name));
        node.withdraw(node.expose(Buffer::blank(8)));
        assert!(node.endpoint.option(sys::FI_OPT_MIN_MULTI_RECV).is_ok());
        drop(Node::open_in(&node.domain, Config::default()));
    };
    let other = peer.start(move |peer| (peer.expect_stream(home, 0..3000, 17), peer.send_stream(home, 0..3000, 17)));
    beside(control, || {
        node.send_stream(peer.at, 0..3000, 17);
        node.expect_stream(peer.at, 0..3000, 17);
    });
    other.join();
}

fn a_region_closes_while_another_thread_serves_it() {
    let (node, peer) = connected_pair(Config::automatic());
    node.hold();
    for len in [8, 4000, 100_000, 4 * MIB].repeat(3) {
        let (window, home) = (node.expose(Buffer::payload(len, 1)), peer.home);
        let reader = peer.start(move |peer| {
            until("a read to be denied", || {
                (0..4).for_each(|_| _ = peer.read(with(home), window));
                let mut refusal = None;
                for done in peer.settle() {
                    // The cleared bytes would show if the region were read after its close.
                    refusal = done.error.or_else(|| (done.memory().assert_holds(1), refusal).1);
                }
                refusal
            })
        });
        linger(fastrand::u64(1..10));
        node.withdraw(window).clear();
        assert_eq!(reader.join(), FI_EACCES);
    }
}

/// A region's close makes progress on an endpoint, and so counts while the data thread does too.
fn a_control_call_loses_no_count_of_a_serial_data_path() {
    const MESSAGES: u64 = 60_000;
    let (node, peer) = connected_pair(Config { counted: FI_REMOTE_WRITE, ..Config::default().and_caps(FI_RMA_EVENT) });
    let (window, home, counter) = (node.expose(Buffer::blank(8)), peer.home, node.counter(FI_REMOTE_WRITE));
    node.hold();
    let writer =
        peer.start(move |peer| (0..MESSAGES).for_each(|_| _ = peer.write(with(home).call(Call::Inject), window, 1)));
    let mut added = 0;
    let close = || drop(Region::register(&node.domain, Buffer::blank(8), FI_REMOTE_WRITE, 1 << 33, 0).unwrap());
    beside(close, || {
        while !writer.is_done() {
            (0..1000).for_each(|_| counter.add(1));
            added += 1000;
        }
    });
    writer.join();
    within(std::time::Duration::from_secs(2), "every count", || counter.value() == MESSAGES + added);
}

/// A wait set belongs to the fabric, so the domain's threading level does not cover it.
fn a_wait_set_is_safe_beside_a_serial_data_path() {
    let domain = Config::default().domain().unwrap();
    let mut attributes = sys::fi_wait_attr { wait_obj: sys::fi_wait_obj_FI_WAIT_FD, flags: 0 };
    // SAFETY: the fabric is open.
    let set = Fid::open(|out| unsafe { sys::fi_wait_open(domain.fabric.raw(), &mut attributes, out) }).unwrap();
    let config = Config { wait: sys::fi_wait_obj_FI_WAIT_SET, wait_set: set.raw() as usize, ..Config::default() };
    let node = Node::open_in(&domain, config);
    let peer = Peer::of(&node, Config::default());
    let home = peer.home;
    let other = peer.start(move |peer| (peer.expect_stream(home, 0..8000, 15), peer.send_stream(home, 0..8000, 15)));
    // SAFETY: the set is open.
    let wait = || assert_ne!(status(unsafe { sys::fi_wait(set.raw(), 1) }), Err(Errno(sys::FI_EOTHER as i32)));
    beside(wait, || {
        node.send_stream(peer.at, 0..8000, 15);
        node.expect_stream(peer.at, 0..8000, 15);
    });
    other.join();
}
