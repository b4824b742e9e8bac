//! Counters on endpoints and on regions.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        each_kind_of_operation_is_counted_once: each_path,
        an_error_is_counted_apart_and_ends_a_wait,
        a_trywait_hides_no_error_from_a_wait,
        a_counter_can_be_set_and_added_to,
        the_applications_own_errors_end_no_later_wait,
        as_many_counters_as_advertised_can_be_waited_on,
        hundreds_of_counters_wake_their_descriptors,
        a_region_counts_its_own_writes_once_they_have_landed: each_path,
    ]
}

const KINDS: [u64; 6] = [FI_SEND, FI_RECV, FI_WRITE, FI_READ, FI_REMOTE_WRITE, FI_REMOTE_READ];

fn counting() -> Config {
    let (counted, wait) = (KINDS.iter().sum(), sys::fi_wait_obj_FI_WAIT_UNSPEC);
    Config { counted, wait, ..Config::default().and_caps(FI_RMA_EVENT) }
}

fn assert_counts(node: &Node, expected: [u64; 6]) {
    let counts = || KINDS.map(|kind| node.counter(kind).value());
    println!("expecting {expected:?}, at {:?}", counts());
    until("the counts", || counts().iter().zip(expected).all(|(&count, expected)| count >= expected).then_some(()));
    linger(5);
    assert_eq!((counts(), KINDS.map(|kind| node.counter(kind).errors())), (expected, [0; 6]));
}

fn each_kind_of_operation_is_counted_once() {
    // Operations are counted whether or not they make an entry.
    let (node, peer) = pair(Config { selective: true, ..counting() });
    let (at, window) = (peer.at, peer.run(|peer| peer.expose(Buffer::blank(4 * MIB))));
    for len in SAMPLE_SIZES {
        peer.run(move |peer| [None, Some(1)].map(|tag| peer.receive(with(ANYONE).tag(tag), len)));
        [None, Some(1)].into_iter().for_each(|tag| _ = node.send(with(at).tag(tag), len, 1));
        node.write(with(at), window.part(0, len), 1);
        node.read(with(at), window.part(0, len));
    }
    peer.run(|peer| peer.receive(with(ANYONE), 8));
    node.send(with(at).call(Call::Inject), 8, 1);
    node.write(with(at).call(Call::Inject), window.part(0, 8), 1);
    for (call, fetch) in [(Call::Plain, false), (Call::Inject, false), (Call::Plain, true)] {
        node.offer_add(with(at).call(call), window, 1, fetch).unwrap();
    }
    node.finish(node.flush(at, Flush::Remote));
    let sizes = SAMPLE_SIZES.len() as u64;
    assert_counts(&node, [2 * sizes + 1, 0, sizes + 3, sizes + 1, 0, 0]);
    peer.run(move |peer| assert_counts(peer, [0, 2 * sizes + 1, 0, 0, sizes + 3, sizes + 1]));
}

fn an_error_is_counted_apart_and_ends_a_wait() {
    let (node, peer) = connected_pair(counting());
    let (receives, writes) = (node.counter(FI_RECV), node.counter(FI_WRITE));
    let short = node.receive(with(ANYONE), 1);
    node.hold();
    let sender = peer.start(move |node| (linger(100), node.send(with(peer.home), 2, 0)));
    assert_eq!(receives.wait(2, -1), Err(FI_EAVAIL));
    sender.join();
    assert_eq!((node.wait(short).error, receives.value(), receives.errors()), (Some(FI_ETRUNC), 1, 1));

    let nowhere = Window { address: 0, len: 8, key: 12345 };
    assert_eq!(node.wait(node.write(with(peer.at), nowhere, 1)).error, Some(FI_EACCES));
    assert_eq!((writes.value(), writes.errors()), (0, 1));
}

fn a_trywait_hides_no_error_from_a_wait() {
    let (node, peer) = connected_pair(counting());
    let (writes, nowhere) = (node.counter(FI_WRITE), Window { address: 0, len: 8, key: 12345 });
    assert_eq!(node.wait(node.write(with(peer.at), nowhere, 1)).error, Some(FI_EACCES));
    until("quiet", || node.domain.try_wait(&writes.object).ok());
    assert_eq!(writes.wait(1, 1000), Err(FI_EAVAIL));
}

fn a_counter_can_be_set_and_added_to() {
    let counter = Counter::open(&Config::thread_safe().domain().unwrap(), sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap();
    counter.set(1 << 40);
    counter.add(2);
    counter.set_errors(7);
    counter.add_errors(1);
    assert_eq!((counter.value(), counter.errors()), ((1 << 40) + 2, 8));
    counter.set(3);
    assert_eq!(
        [counter.wait(3, 0), counter.wait(4, 0), counter.wait(4, 20)],
        [Ok(()), Err(FI_ETIMEDOUT), Err(FI_ETIMEDOUT)]
    );
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| counter.wait(5, -1));
        for _ in 0..2 {
            linger(20);
            assert!(!waiter.is_finished());
            counter.add(1);
        }
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
}

fn a_region_counts_its_own_writes_once_they_have_landed() {
    let (node, peer) = pair(Config::default().and_caps(FI_RMA_EVENT));
    let (counter, home) = (Counter::open(&node.domain, sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap(), peer.home);
    let region = Region::register(&node.domain, Buffer::blank(4 * MIB), FI_REMOTE_WRITE, 1, FI_RMA_EVENT).unwrap();
    region.count_with(&counter, FI_REMOTE_WRITE).unwrap();
    let other = node.expose(Buffer::blank(8));
    for (count, len) in (1..).zip(SAMPLE_SIZES) {
        let window = region.window.part(0, len);
        let writer = peer.start(move |peer| {
            peer.write(with(home), other, 0);
            peer.write(with(home), window, count);
            peer.finish_all()
        });
        counter.wait(count, -1).unwrap();
        region.memory.part(0, len).assert_holds(count);
        writer.join();
        assert_eq!(counter.value(), count);
    }
}

fn the_applications_own_errors_end_no_later_wait() {
    let counter = Counter::open(&Config::thread_safe().domain().unwrap(), sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap();
    counter.add_errors(2);
    assert_eq!((counter.wait(1, 10), counter.errors()), (Err(FI_ETIMEDOUT), 2));
    counter.set_errors(0);
    assert_eq!(counter.wait(1, 10), Err(FI_ETIMEDOUT));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| counter.wait(1, -1));
        until("a change to end the wait", || (linger(10), counter.add_errors(1), waiter.is_finished()).2.then_some(()));
        assert_eq!(waiter.join().unwrap(), Err(FI_EAVAIL));
    });
}

/// Regions, each with a counter of its own that can be waited on.
fn counted_regions(node: &Node, count: usize) -> Vec<(Region, Counter)> {
    let memory = Buffer::blank(8);
    let open = |key| {
        let counter = Counter::open(&node.domain, sys::fi_wait_obj_FI_WAIT_FD).unwrap();
        let region = Region::register(&node.domain, memory.clone(), FI_REMOTE_WRITE, key, FI_RMA_EVENT).unwrap();
        region.count_with(&counter, FI_REMOTE_WRITE).unwrap();
        (region, counter)
    };
    (0..count as u64).map(open).collect()
}

fn as_many_counters_as_advertised_can_be_waited_on() {
    let (node, peer) = connected_pair(Config::default().and_caps(FI_RMA_EVENT));
    let (all, home) = (counted_regions(&node, node.info().domain().cntr_cnt), peer.home);
    for (region, counter) in all.iter().rev().step_by(all.len() / 20) {
        let window = region.window;
        let writer = peer.start(move |peer| (linger(2), peer.finish(peer.write(with(home), window, 1)).len));
        assert_eq!(counter.wait(1, 10_000), Ok(()));
        writer.join();
    }
}

fn hundreds_of_counters_wake_their_descriptors() {
    host::limit(nix::sys::resource::Resource::RLIMIT_NOFILE, 4096);
    let (node, peer) = connected_pair(Config::default().and_caps(FI_RMA_EVENT));
    let (all, home) = (counted_regions(&node, 600), peer.home);
    node.hold();
    let arm = |counter: &Counter| until("quiet", || node.domain.try_wait(&counter.object).ok());
    all.iter().for_each(|(_, counter)| arm(counter));
    for (region, counter) in [&all[0], &all[599]] {
        let window = region.window;
        arm(counter);
        let write = peer.run(move |peer| peer.write(with(home), window, 1));
        let mut watched =
            libc::pollfd { fd: counter.object.wait_descriptor().unwrap(), events: libc::POLLIN, revents: 0 };
        // SAFETY: one entry.
        assert_eq!((unsafe { libc::poll(&mut watched, 1, 10_000) }, counter.wait(1, 10_000)), (1, Ok(())));
        node.release();
        peer.run(move |peer| drop(peer.finish(write)));
        node.hold();
    }
}
