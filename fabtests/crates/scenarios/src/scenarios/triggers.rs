//! Triggered operations, deferred work queues and aliases.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        operations_start_in_the_order_of_their_thresholds,
        a_receive_triggers_a_reply_with_no_call_in_between: each_path,
        a_waiting_operation_can_be_cancelled_or_closed,
        an_alias_has_its_own_flags,
        every_kind_of_work_runs_as_a_chain: each_path,
        work_can_be_cancelled_and_flushed,
        work_for_a_dead_peer_fails_and_releases_what_follows,
        bad_work_is_refused,
        work_can_be_queued_beside_a_serial_data_path,
        thousands_of_counters_can_be_triggers,
        a_cancel_costs_the_same_however_much_work_waits,
    ]
}

fn config() -> Config {
    let wait = sys::fi_wait_obj_FI_WAIT_UNSPEC;
    Config { counted: FI_SEND | FI_RECV, wait, ..Config::default().and_caps(FI_TRIGGER) }
}

fn counter(node: &Node) -> Counter {
    Counter::open(&node.domain, sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap()
}

/// A context that says when its operation starts.
fn when(counter: &Counter, threshold: usize) -> Op {
    let mut context = sys::fi_triggered_context::default();
    context.trigger.threshold = sys::fi_trigger_threshold { cntr: counter.object.raw(), threshold };
    Op(Box::into_raw(Box::new(context)) as u64)
}

fn send_when(node: &Node, to: Address, seed: u64, op: Op) -> Op {
    node.try_post_as(op, with(to).flags(FI_TRIGGER), Transfer::Send(&[Buffer::payload(8, seed)])).unwrap()
}

fn operations_start_in_the_order_of_their_thresholds() {
    let (node, peer) = connected_pair(config());
    let gate = counter(&node);
    let sends = [(3, 3), (1, 1), (3, 4), (2, 2)].map(|(at, seed)| send_when(&node, peer.at, seed, when(&gate, at)));
    gate.add_errors(5);
    linger(20);
    assert!(!sends.into_iter().any(|op| node.has_ended(op)));
    gate.add(3);
    send_when(&node, peer.at, 5, when(&gate, 3));
    assert_eq!(node.finish_all(), 5);
    peer.run(|peer| (1..=5).for_each(|seed| _ = peer.expect(with(ANYONE), 8, seed)));
}

fn a_receive_triggers_a_reply_with_no_call_in_between() {
    let progress = sys::fi_progress_FI_PROGRESS_AUTO;
    let (node, peer) = pair(Config { progress, ..config() });
    let (other, home) = (Node::open_in(&node.domain, config()), peer.home);
    let to = other.insert(peer.name());
    [&node, &other].into_iter().for_each(|node| node.hold());
    for (count, len) in (1..).zip(SAMPLE_SIZES) {
        // The buffer is read only when the send starts, and the send is another endpoint's.
        let relay = [Buffer::blank(len)];
        node.post(with(ANYONE), Transfer::Receive(&relay));
        other
            .try_post_as(when(node.counter(FI_RECV), count), with(to).flags(FI_TRIGGER), Transfer::Send(&relay))
            .unwrap();
        peer.run(move |peer| (peer.send(with(home), len, 9), peer.expect(with(ANYONE), len, 9)));
    }
    assert_eq!([node.finish_all(), other.finish_all()], [SAMPLE_SIZES.len(); 2]);
}

fn a_waiting_operation_can_be_cancelled_or_closed() {
    let node = Node::open(config());
    let (gate, own) = (counter(&node), node.insert(node.name()));
    let cancelled = send_when(&node, own, 1, when(&gate, 1));
    let receive = [Buffer::blank(8)];
    let receive =
        node.try_post_as(when(&gate, 1), with(ANYONE).flags(FI_TRIGGER), Transfer::Receive(&receive)).unwrap();
    // SAFETY: the close is refused, so the counter stays open.
    assert_eq!(status(unsafe { sys::fi_close(gate.object.fid()) }), Err(FI_EBUSY));
    node.cancel(cancelled);
    assert_eq!(node.wait(cancelled).error, Some(FI_ECANCELED));
    node.finish(node.send(with(own), 8, 2));
    linger(10);
    assert!(!node.has_ended(receive));
    gate.add(1);
    node.wait(receive).holds(8, 2);
    send_when(&node, own, 3, when(&gate, 2));
    drop(node);
    gate.add(1);
}

fn an_alias_has_its_own_flags() {
    let (node, peer) = connected_pair(config());
    let (gate, data) = (counter(&node), [Buffer::payload(8, 2)]);
    // SAFETY: the endpoint is open.
    let alias = Fid::open(|out| unsafe { sys::fi_ep_alias(node.endpoint.object.raw(), out, FI_SEND | FI_TRIGGER) });
    let (alias, op) = (Endpoint::adopt(&node.domain, alias.unwrap()), when(&gate, 1));
    // SAFETY: the node keeps the buffer.
    node.post_with(op, data.to_vec(), false, || unsafe { alias.post(with(peer.at), Transfer::Send(&data), op.0) })
        .unwrap();
    drop(alias);
    node.finish(node.send(with(peer.at), 8, 1));
    gate.add(1);
    node.finish(op);
    peer.run(|peer| [1, 2].map(|seed| peer.expect(with(ANYONE), 8, seed)));
}

fn leak<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Makes work for one endpoint and one peer. The caller keeps the buffers, and the descriptions are never freed.
struct Work<'a> {
    node: &'a Arc<Node>,
    addr: Address,
    flags: u64,
    context: Op,
}

type Described = (sys::fi_op_type, sys::fi_deferred_work__bindgen_ty_1);

fn vector(buffer: &Buffer) -> *const libc::iovec {
    leak(libc::iovec { iov_base: buffer.pointer(), iov_len: buffer.len() })
}

fn element(buffer: &Buffer) -> *mut sys::fi_ioc {
    leak(sys::fi_ioc { addr: buffer.pointer(), count: 1 })
}

macro_rules! described {
    ($kind:expr, $member:ident: $operation:expr) => {
        ($kind, sys::fi_deferred_work__bindgen_ty_1 { $member: leak($operation) })
    };
}

fn count(kind: sys::fi_op_type, counter: &Counter, value: u64) -> Described {
    described!(kind, cntr: sys::fi_op_cntr { cntr: counter.object.raw(), value })
}

impl<'a> Work<'a> {
    fn new(node: &'a Arc<Node>, addr: Address) -> Self {
        Self { node, addr, flags: 0, context: Op::fresh() }
    }

    fn message(&self, kind: sys::fi_op_type, buffer: &Buffer) -> Described {
        let (addr, flags, ep) = (self.addr, self.flags, self.node.endpoint.object.raw());
        let (msg_iov, iov_count, context) = (vector(buffer), 1, self.context.0 as _);
        if kind < sys::fi_op_type_FI_OP_TRECV {
            let msg = sys::fi_msg { msg_iov, iov_count, addr, context, ..Default::default() };
            return described!(kind, msg: sys::fi_op_msg { ep, msg, flags });
        }
        let msg = sys::fi_msg_tagged { msg_iov, iov_count, addr, context, tag: 7, ..Default::default() };
        described!(kind, tagged: sys::fi_op_tagged { ep, msg, flags })
    }

    fn rma(&self, kind: sys::fi_op_type, buffer: &Buffer, Window { address, len, key }: Window) -> Described {
        let (msg_iov, rma_iov) = (vector(buffer), leak(sys::fi_rma_iov { addr: address, len, key }));
        let msg =
            sys::fi_msg_rma { msg_iov, iov_count: 1, addr: self.addr, rma_iov, rma_iov_count: 1, ..Default::default() };
        described!(kind, rma: sys::fi_op_rma { ep: self.node.endpoint.object.raw(), msg, flags: self.flags })
    }

    /// The buffers are the operand, and as the kind has them, the result and the value to compare with.
    fn atomic(&self, buffers: &[Buffer], window: Window) -> Described {
        let (ep, flags) = (self.node.endpoint.object.raw(), self.flags);
        let msg = sys::fi_msg_atomic {
            msg_iov: element(&buffers[0]),
            iov_count: 1,
            addr: self.addr,
            rma_iov: leak(sys::fi_rma_ioc { addr: window.address, count: 1, key: window.key }),
            rma_iov_count: 1,
            datatype: sys::fi_datatype_FI_UINT64,
            op: if buffers.len() == 3 { sys::fi_op_FI_CSWAP } else { sys::fi_op_FI_SUM },
            ..Default::default()
        };
        let fetch = |result| sys::fi_msg_fetch { msg_iov: element(result), iov_count: 1, ..Default::default() };
        match buffers {
            [_, result] => described!(sys::fi_op_type_FI_OP_FETCH_ATOMIC,
                fetch_atomic: sys::fi_op_fetch_atomic { ep, msg, fetch: fetch(result), flags }),
            [_, result, old] => {
                let compare = sys::fi_msg_compare { msg_iov: element(old), iov_count: 1, ..Default::default() };
                described!(sys::fi_op_type_FI_OP_COMPARE_ATOMIC,
                    compare_atomic: sys::fi_op_compare_atomic { ep, msg, fetch: fetch(result), compare, flags })
            }
            _ => described!(sys::fi_op_type_FI_OP_ATOMIC, atomic: sys::fi_op_atomic { ep, msg, flags }),
        }
    }

    fn control(&self, command: u32, work: *mut sys::fi_deferred_work) -> Result<()> {
        // SAFETY: the domain is open, and the work is null or never freed.
        status(unsafe { sys::fi_control(self.node.domain.object.fid(), command as c_int, work.cast()) })
    }

    fn queue(
        &self,
        (op_type, op): Described,
        (trigger, threshold): (&Counter, u64),
        completion: Option<&Counter>,
    ) -> Result<*mut sys::fi_deferred_work> {
        let (triggering_cntr, context) = (trigger.object.raw(), Default::default());
        let completion_cntr = completion.map_or(std::ptr::null_mut(), |counter| counter.object.raw());
        let work = leak(sys::fi_deferred_work { context, threshold, triggering_cntr, completion_cntr, op_type, op });
        self.control(sys::FI_QUEUE_WORK, work).map(|()| work)
    }
}

fn every_kind_of_work_runs_as_a_chain() {
    let (node, peer) = pair(config());
    let (work, chain, end, home) = (Work::new(&node, peer.at), counter(&node), counter(&node), peer.home);
    let [bytes, word] = peer.run(|peer| [Buffer::blank(MIB), Buffer::of(&[0; 8])].map(|memory| peer.expose(memory)));
    let [first, second, third] = [(); 3].map(|()| Buffer::blank(MIB));
    let [five, fetched, swapped, ten] = [5u64, 0, 0, 10].map(|value| Buffer::of(&value.to_ne_bytes()));
    let steps = [
        work.message(sys::fi_op_type_FI_OP_RECV, &first),
        work.rma(sys::fi_op_type_FI_OP_WRITE, &first, bytes),
        work.rma(sys::fi_op_type_FI_OP_READ, &second, bytes),
        work.message(sys::fi_op_type_FI_OP_TSEND, &second),
        work.message(sys::fi_op_type_FI_OP_TRECV, &third),
        work.atomic(std::slice::from_ref(&five), word),
        work.atomic(&[five.clone(), fetched.clone()], word),
        work.atomic(&[five.clone(), swapped.clone(), ten.clone()], word),
        work.message(sys::fi_op_type_FI_OP_SEND, &third),
    ];
    for (place, step) in steps.into_iter().enumerate().rev() {
        work.queue(step, (&chain, place as u64 + 1), Some(&chain)).unwrap();
    }
    work.queue(count(sys::fi_op_type_FI_OP_CNTR_SET, &end, 40), (&chain, 10), None).unwrap();
    work.queue(count(sys::fi_op_type_FI_OP_CNTR_ADD, &end, 2), (&end, 40), None).unwrap();
    let partner = peer.start(move |peer| {
        peer.send(with(home), MIB, 1);
        peer.expect(with(home).tag(7), MIB, 1);
        peer.send(with(home).tag(7), MIB, 2);
        peer.expect(with(home), MIB, 2);
        peer.exposed(word).word()
    });
    chain.add(1);
    end.wait(42, 60_000).unwrap();
    assert_eq!([partner.join(), fetched.word(), swapped.word(), chain.value(), end.value()], [5, 5, 10, 10, 42]);
    assert_eq!([FI_SEND, FI_RECV].map(|kind| node.counter(kind).value()), [0, 0]);

    // Only on request does the endpoint hear of it.
    let loud = Work { flags: FI_COMPLETION, ..Work::new(&node, peer.at) };
    let queue = || loud.queue(loud.message(sys::fi_op_type_FI_OP_SEND, &five), (&chain, 0), None).map(drop);
    node.finish(node.post_with(loud.context, Vec::new(), false, queue).unwrap());
    assert_eq!(node.counter(FI_SEND).value(), 1);
}

fn work_can_be_cancelled_and_flushed() {
    let node = Node::open(config());
    let (work, [one, other, total]) = (Work::new(&node, ANYONE), [(); 3].map(|()| counter(&node)));
    let add =
        |gate, at, value| work.queue(count(sys::fi_op_type_FI_OP_CNTR_ADD, &total, value), (gate, at), None).unwrap();
    let [cancelled, kept, flushed] = [add(&one, 1, 1), add(&one, 1, 2), add(&other, 1, 4)];
    add(&one, 2, 8);
    work.control(sys::FI_CANCEL_WORK, cancelled).unwrap();
    work.control(sys::FI_FLUSH_WORK, flushed).unwrap();
    [&one, &other].into_iter().for_each(|gate| gate.add(1));
    assert_eq!(work.control(sys::FI_CANCEL_WORK, kept), Err(FI_ENOENT));
    work.control(sys::FI_FLUSH_WORK, std::ptr::null_mut()).unwrap();
    one.add(1);
    assert_eq!(total.value(), 2);
}

fn work_for_a_dead_peer_fails_and_releases_what_follows() {
    let (node, peer) = connected_pair(config());
    let (work, [chain, end], data) =
        (Work::new(&node, peer.at), [(); 2].map(|()| counter(&node)), Buffer::blank(4 * MIB));
    let queue = || work.queue(work.message(sys::fi_op_type_FI_OP_SEND, &data), (&chain, 0), Some(&chain)).map(drop);
    let in_flight = node.post_with(work.context, Vec::new(), false, queue).unwrap();
    work.queue(count(sys::fi_op_type_FI_OP_CNTR_ADD, &end, 1), (&chain, 1), None).unwrap();
    let waiting = send_when(&node, peer.at, 1, when(&end, 1));
    linger(20);
    peer.kill();
    within(Duration::from_secs(2), "the failures", || node.is_settled());
    assert!([in_flight, waiting].into_iter().all(|op| node.wait(op).error.is_some()));
    assert_eq!([chain.value(), chain.errors(), end.value()], [0, 1, 1]);
}

fn bad_work_is_refused() {
    let (node, stranger) = (Node::open(config()), Node::open(config()));
    let (work, gate, foreign) = (Work::new(&node, node.insert(node.name())), counter(&node), counter(&stranger));
    let data = [Buffer::blank(8)];
    let post = |op, flags| node.try_post_as(op, with(work.addr).flags(FI_TRIGGER | flags), Transfer::Send(&data));
    assert_eq!(post(Op::REMOTE, 0), Err(FI_EINVAL));
    assert_eq!(post(when(&gate, 1), FI_INJECT), Err(FI_EBADFLAGS));
    assert_eq!(post(when(&foreign, 1), 0), Err(FI_EDOMAIN));
    assert_eq!(work.queue(count(sys::fi_op_type_FI_OP_CNTR_ADD, &gate, 1), (&gate, 1), Some(&gate)), Err(FI_EINVAL));
    assert_eq!(work.queue(count(99, &gate, 1), (&gate, 1), None), Err(FI_ENOSYS));
    assert_eq!(work.control(sys::FI_QUEUE_WORK, std::ptr::null_mut()), Err(FI_EINVAL));
}

/// `fi_control` is thread safe at every level.
fn work_can_be_queued_beside_a_serial_data_path() {
    const WORKS: u64 = 30_000;
    let (node, peer) = connected_pair(config());
    let ([gate, done], data, home) = ([(); 2].map(|()| counter(&node)), Buffer::payload(8, 1), peer.home);
    let (work, window) = (Work::new(&node, peer.at), peer.run(|peer| peer.expose(Buffer::blank(8))));
    let other = peer.start(move |peer| peer.expect_stream(home, 0..WORKS, 10));
    std::thread::scope(|scope| {
        let write = || work.queue(work.rma(sys::fi_op_type_FI_OP_WRITE, &data, window), (&gate, 0), Some(&done));
        scope.spawn(move || (0..WORKS).for_each(|_| _ = write().unwrap()));
        node.send_stream(peer.at, 0..WORKS, 10);
    });
    assert_eq!(done.wait(WORKS, 10_000), Ok(()));
    other.join();
}

fn thousands_of_counters_can_be_triggers() {
    let (node, peer) = connected_pair(config());
    let gates: Vec<Counter> = (0..2000).map(|_| counter(&node)).collect();
    (0..).zip(&gates).for_each(|(seed, gate)| _ = send_when(&node, peer.at, seed, when(gate, 1)));
    let receiver = peer.start(|peer| (0..2000).for_each(|seed| _ = peer.expect(with(ANYONE), 8, seed)));
    gates.iter().for_each(|gate| gate.add(1));
    assert_eq!(node.finish_all(), gates.len());
    receiver.join();
}

fn a_cancel_costs_the_same_however_much_work_waits() {
    let node = Node::open(config());
    let (work, [gate, total]) = (Work::new(&node, ANYONE), [(); 2].map(|()| counter(&node)));
    let add = || work.queue(count(sys::fi_op_type_FI_OP_CNTR_ADD, &total, 1), (&gate, 1), None).unwrap();
    instructions::assert_level(1000, |waiting| {
        (0..waiting).for_each(|_| _ = add());
        instructions::steady(|| work.control(sys::FI_CANCEL_WORK, add()).unwrap())
    });
    work.control(sys::FI_FLUSH_WORK, std::ptr::null_mut()).unwrap();
}
