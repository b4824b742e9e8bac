//! Flush and delivery completion: to the endpoint itself, to a neighbour and to another process, from one thread,
//! from threads with an endpoint each, and from threads that share one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    let mut all = crate::scenarios![
        a_flush_of_all_peers_waits_for_the_slowest,
        a_flush_with_nothing_before_it_completes,
        cancelled_buffers_are_never_touched: each_path,
        a_cancel_spares_other_peers_and_later_operations: each_path,
        a_queued_send_can_be_cancelled_alone,
    ];
    let bodies: [(&str, Body); 5] = [
        ("a_finished_write_is_visible_with_no_further_call", a_finished_write_is_visible_with_no_further_call),
        ("after_a_local_flush_the_sender_can_close", after_a_local_flush_the_sender_can_close),
        ("sends_behind_a_full_queue_arrive_in_order", sends_behind_a_full_queue_arrive_in_order),
        ("cancelled_sends_end_exactly_once", cancelled_sends_end_exactly_once),
        ("a_hundred_rounds_of_cancelling_leak_nothing", a_hundred_rounds_of_cancelling_leak_nothing),
    ];
    for (name, body) in bodies {
        for place in [Place::Itself, Place::Neighbour, Place::Process] {
            for threads in [Threads::One, Threads::Apart, Threads::Sharing] {
                let name = format!("{name}::{place:?}::{threads:?}").to_lowercase();
                all.push(Scenario::new(module_path!(), &name, move || arrange(place, threads, body)));
            }
        }
    }
    all
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Threads {
    One,
    Apart,
    Sharing,
}

/// One thread's part. Its tags are its own, in case it shares its endpoint.
struct Lane<'a> {
    number: u64,
    place: Place,
    threads: usize,
    arrivals: &'a AtomicUsize,
}

type Body = fn(Arc<Node>, Peer, &Lane);

impl Lane<'_> {
    fn first_tag(&self) -> u64 {
        self.number << 32
    }

    /// Waits for the other threads, and makes progress meanwhile.
    fn meet(&self) {
        let everyone = (self.arrivals.fetch_add(1, SeqCst) + 1).next_multiple_of(self.threads);
        until("the other threads", || (self.arrivals.load(SeqCst) >= everyone).then_some(()));
    }
}

/// Matches every message of the lane that has this first tag.
fn any_of(first: u64) -> Request {
    Request { ignore: u32::MAX.into(), ..with(ANYONE).tag(first) }
}

fn bits() -> u32 {
    if SETTINGS.uses_tcp { 21 } else { 17 }
}
/// More operations than it takes to fill a queue.
const MOST: u64 = 200;

fn arrange(place: Place, threads: Threads, body: Body) {
    // With these the provider pushes back soon, whether or not the receiver makes progress.
    set_parameter("unexpected_budget", "128K");
    let base = if threads == Threads::Sharing { Config::thread_safe() } else { Config::default() };
    let config = Config { depth: 32, ..base };
    let (count, arrivals) = (if threads == Threads::One { 1 } else { 2 }, &AtomicUsize::new(0));
    let shared = vec![(threads == Threads::Sharing).then(|| Node::open(config)); count];
    std::thread::scope(|scope| {
        for (number, shared) in (0..).zip(shared) {
            scope.spawn(move || {
                let node = shared.inspect(Node::adopt).unwrap_or_else(|| Node::open(config));
                let peer = Peer::at(place, &node, config);
                body(node, peer, &Lane { number, place, threads: count, arrivals });
            });
        }
    });
}

fn a_finished_write_is_visible_with_no_further_call(node: Arc<Node>, peer: Peer, _: &Lane) {
    peer.run(|peer| peer.hold());
    for (len, flushed) in [(8, true), (8, false), (10 * MIB, true), (10 * MIB, false)].repeat(2) {
        let window = peer.run(move |peer| peer.expose(Buffer::blank(len)));
        let write = node.write(with(peer.at).flags(if flushed { 0 } else { FI_DELIVERY_COMPLETE }), window, 1);
        let last = if flushed { node.flush(peer.at, Flush::Remote) } else { write };
        // The target makes one call at a time, and none once the initiator has its completion.
        until("the completion", || {
            node.poll();
            let ended = node.take(last).map(Done::ok);
            ended.is_none().then(|| peer.run(|peer| peer.poll()));
            ended
        });
        peer.run(move |peer| {
            peer.exposed(window).assert_holds(1);
            peer.withdraw(window);
        });
        assert!(!flushed || node.take(write).map(Done::ok).is_some());
    }
}

/// Flushes, and gives the entries of `earlier`, which all have to come before the flush's own.
fn flush_behind(node: &Node, at: Address, kind: Flush, earlier: &[Op]) -> Vec<Done> {
    let flush = node.finish(node.flush(at, kind));
    let entry = |&op| node.take(op).filter(|done| done.position < flush.position).expect("an entry before the flush's");
    earlier.iter().map(entry).collect()
}

fn post_receives(peer: &Peer, first: u64, count: u64) -> Batch {
    peer.run(move |peer| {
        let receives = Batch::new(count);
        for (op, number) in receives.ops().zip(first..) {
            let room = [Buffer::blank(mixed_size(number, bits()))];
            peer.try_post_as(op, any_of(first), Transfer::Receive(&room)).unwrap();
        }
        receives
    })
}

fn check_receives(peer: &Peer, first: u64, receives: Batch) {
    peer.run(move |peer| {
        for (op, number) in receives.ops().zip(first..) {
            assert_eq!(peer.wait(op).holds(mixed_size(number, bits()), number).tag, number);
        }
    });
}

fn after_a_local_flush_the_sender_can_close(node: Arc<Node>, peer: Peer, lane: &Lane) {
    let first = lane.first_tag();
    let receives = post_receives(&peer, first, 200);
    let sends: Vec<Op> = (first..first + 200).map(|number| send_numbered(&node, peer.at, number)).collect();
    flush_behind(&node, peer.at, Flush::Local, &sends).into_iter().for_each(|done| done.ok().memory().clear());

    // These are still on their way when the sender closes.
    lane.meet();
    peer.run(|peer| peer.hold());
    let sends: Vec<Op> = (0..3).map(|seed| node.send(with(peer.at).tag(first + 200), 100, seed)).collect();
    flush_behind(&node, peer.at, Flush::Local, &sends).into_iter().for_each(|done| done.ok().memory().clear());
    drop(node);
    lane.meet();
    check_receives(&peer, first, receives);
    peer.run(move |peer| (0..3).for_each(|seed| _ = peer.expect(any_of(first), 100, seed)));
}

fn send_numbered(node: &Node, at: Address, number: u64) -> Op {
    node.send(with(at).tag(number), mixed_size(number, bits()), number)
}

fn sends_behind_a_full_queue_arrive_in_order(node: Arc<Node>, peer: Peer, lane: &Lane) {
    let first = lane.first_tag();
    let mut sends: Vec<Op> = fill_with_sends(&node, peer.at, first).ops().collect();
    let accepted = sends.len() as u64;
    let receives = post_receives(&peer, first, accepted + 50);
    sends.extend((accepted..accepted + 50).map(|number| send_numbered(&node, peer.at, first + number)));
    flush_behind(&node, peer.at, Flush::Remote, &sends).into_iter().for_each(|done| drop(done.ok()));
    check_receives(&peer, first, receives);
}

/// What a cancel found: the operations that had succeeded, as a set of their numbers, and how many had not.
#[derive(Clone, Copy)]
struct Cancelled {
    succeeded: [u64; 64],
    count: usize,
}

fn cancel(node: &Node, at: Address, ops: Batch) -> Cancelled {
    let mut found = Cancelled { succeeded: [0; 64], count: 0 };
    for (number, done) in flush_behind(node, at, Flush::Cancel, &ops.ops().collect::<Vec<_>>()).into_iter().enumerate()
    {
        match done.error {
            None => found.succeeded[number / 64] |= 1 << (number % 64),
            error => {
                assert_eq!(error, Some(FI_ECANCELED));
                found.count += 1;
            }
        }
    }
    found
}

/// Takes what has arrived of cancelled sends: all that succeeded, perhaps others, in order and whole.
fn collect(node: &Node, first: u64, cancelled: Cancelled) {
    let (mut missing, mut next) = (cancelled.succeeded, first);
    while let Some(tag) = node.peek(any_of(first)).map(|entry| entry.tag) {
        assert!(tag >= next, "message {tag:#x} came twice or late");
        node.expect(any_of(first), mixed_size(tag, bits()), tag);
        missing[(tag - first) as usize / 64] &= !(1 << (tag % 64));
        next = tag + 1;
    }
    assert_eq!(missing, [0; 64], "sends that succeeded have not arrived");
}

/// Posts until the queue is full. Sends that wait for their match do not fill it, so the count is bounded too.
fn fill(node: &Node, post: impl Fn(Op, u64) -> Result<Op>) -> Batch {
    let batch = Batch::new(MOST);
    let count =
        node.fill(1, |number| if number < MOST { post(batch.op(number), number) } else { Err(FI_EAGAIN) }).len() as u64;
    Batch { count, ..batch }
}

fn fill_with_sends(node: &Node, at: Address, first: u64) -> Batch {
    fill(node, |op, number| {
        let payload = [Buffer::payload(mixed_size(first + number, bits()), first + number)];
        node.try_post_as(op, with(at).tag(first + number), Transfer::Send(&payload))
    })
}

fn cancelled_sends_end_exactly_once(node: Arc<Node>, peer: Peer, lane: &Lane) {
    let first = lane.first_tag();
    converse(&node, &peer, 8);
    lane.meet();
    let sends = fill_with_sends(&node, peer.at, first);
    lane.meet();
    let cancelled = cancel(&node, peer.at, sends);
    // Where threads share a queue, another's sends may have filled it.
    assert!(cancelled.count > 0 || lane.place == Place::Itself && lane.threads > 1);
    lane.meet();
    node.finish(node.flush(peer.at, Flush::Remote));
    peer.run(move |peer| collect(peer, first, cancelled));
    lane.meet();
    exercise(&node, &peer);
}

fn fill_with_reads(node: &Node, at: Address, window: Window) -> Batch {
    // A target that keeps up never lets the queue fill, so the count is bounded too.
    fill(node, |op, number| {
        let part = window.part(0, mixed_size(number + op.0, bits()));
        if number == 64 {
            return Err(FI_EAGAIN);
        }
        node.try_post_as(op, with(at), Transfer::Read(&[Buffer::blank(part.len)], &[part]))
    })
}

fn a_hundred_rounds_of_cancelling_leak_nothing(node: Arc<Node>, mut peer: Peer, lane: &Lane) {
    let near = node.expose(Buffer::payload(1 << bits(), 1));
    let far = peer.run(|peer| peer.expose(Buffer::payload(1 << bits(), 1)));
    let mut usage = None;
    for round in 0..100 {
        let (at, home, reads) = (peer.at, peer.home, round % 2 == 1);
        let [out, back] = [0, 1].map(|way| (2 * round + way) << 40 | lane.first_tag());
        let load = move |node: &Node, at, first, window| match reads {
            true => fill_with_reads(node, at, window),
            false => fill_with_sends(node, at, first),
        };
        let (ours, theirs) = (load(&node, at, out, far), peer.run(move |peer| load(peer, home, back, near)));
        lane.meet();
        let (ours, theirs) = (cancel(&node, at, ours), peer.run(move |peer| cancel(peer, home, theirs)));
        lane.meet();
        node.finish(node.flush(at, Flush::Remote));
        peer.run(move |peer| drop(peer.finish(peer.flush(home, Flush::Remote))));
        if !reads {
            collect(&node, back, theirs);
            peer.run(move |peer| collect(peer, out, ours));
        }
        lane.meet();
        peer = peer.part(&node).meet(&node);
        converse(&node, &peer, mixed_size(round, bits()));
        lane.meet();
        let now = || (host::Usage::now(), peer.run(|_| host::Usage::now()));
        usage = usage.or_else(|| (round == 20).then(now));
        lane.meet();
    }
    // Each endpoint keeps up to 2 MiB of spare buffers. A round's messages are over 128 KiB.
    let (ours, theirs) = usage.unwrap();
    for turn in 0..lane.threads as u64 {
        if turn == lane.number {
            ours.assert_level(4 * MIB);
            peer.run(move |_| theirs.assert_level(4 * MIB));
        }
        lane.meet();
    }
}

fn a_flush_of_all_peers_waits_for_the_slowest() {
    let (node, quick) = connected_pair(Config::default());
    let slow = Peer::of(&node, Config::default());
    let windows = [&quick, &slow].map(|peer| peer.run(|peer| peer.expose(Buffer::blank(8))));
    slow.run(|peer| peer.hold());
    node.write(with(quick.at), windows[0], 1);
    node.write(with(slow.at), windows[1], 2);
    let everyone = node.flush(ANYONE, Flush::Remote);
    node.finish(node.flush(quick.at, Flush::Remote));
    linger(20);
    assert!(!node.has_ended(everyone));
    slow.run(|peer| peer.release());
    assert_eq!(node.finish(everyone).flags, 0);
    slow.run(move |peer| peer.exposed(windows[1]).assert_holds(2));
}

fn a_flush_with_nothing_before_it_completes() {
    let (node, peer) = pair(Config { selective: true, counted: FI_SEND | FI_WRITE, ..Config::default() });
    for kind in [Flush::Local, Flush::Remote, Flush::Cancel] {
        [peer.at, ANYONE].into_iter().for_each(|to| drop(node.finish(node.flush(to, kind))));
    }
    assert_eq!([FI_SEND, FI_WRITE].map(|kind| node.counter(kind).value()), [0, 0]);
}

fn cancelled_buffers_are_never_touched() {
    const LEN: usize = 8 * MIB;
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| peer.expose(Buffer::payload(LEN, 1)));
    for round in 0..20 {
        let receive = peer.run(move |peer| peer.receive(with(ANYONE).tag(round), LEN));
        let ops = [node.send(with(peer.at).tag(round), LEN, 2), node.read(with(peer.at), window)];
        (0..round).for_each(|_| node.poll());
        let buffers: Vec<Buffer> = flush_behind(&node, peer.at, Flush::Cancel, &ops).iter().map(Done::memory).collect();
        buffers.iter().for_each(Buffer::clear);
        node.finish(node.flush(peer.at, Flush::Remote));
        peer.run(move |peer| {
            peer.cancel(receive);
            let done = peer.wait(receive);
            // The cleared bytes would show if the buffer had been read after the cancel.
            assert!(done.error == Some(FI_ECANCELED) || done.holds(LEN, 2).len == LEN);
        });
        assert!(buffers[1].is_blank(), "a cancelled read went on");
    }
}

fn a_cancel_spares_other_peers_and_later_operations() {
    let (node, first) = connected_pair(Config::default());
    let second = Peer::of(&node, Config::default());
    let (receive, doomed) = (node.receive(with(first.at), 8), node.send(with(first.at).tag(1), LARGE, 1));
    let spared = node.send(with(second.at).tag(1), LARGE, 2);
    let flush = node.flush(first.at, Flush::Cancel);
    let later = node.send(with(first.at).tag(1), LARGE, 3);
    assert_eq!((node.wait(doomed).error, node.wait(flush).error), (Some(FI_ECANCELED), None));
    first.run(|peer| {
        let done = peer.wait(peer.receive(with(ANYONE).tag(1), LARGE));
        // A receive that meets the cancelled message before word of the cancel ends with it.
        if done.error == Some(FI_ECANCELED) {
            peer.expect(with(ANYONE).tag(1), LARGE, 3)
        } else {
            done.holds(LARGE, 3).entry
        }
    });
    node.finish(later);
    second.run(|peer| peer.expect(with(ANYONE).tag(1), LARGE, 2));
    node.finish(spared);
    assert!(!node.has_ended(receive));
}

fn a_queued_send_can_be_cancelled_alone() {
    // Nothing can begin before the peer is there.
    let (node, config) = (Node::open(Config::default()), Config::named());
    let at = node.insert(config.resolve());
    let sends = [1, 2, 3].map(|seed| node.send(with(at), 100, seed));
    node.cancel(sends[1]);
    assert_eq!(node.wait(sends[1]).error, Some(FI_ECANCELED));
    let late = Node::open(config);
    [1, 3].into_iter().for_each(|seed| _ = late.expect(with(ANYONE), 100, seed));
    assert_eq!(node.finish_all(), 2);
}
