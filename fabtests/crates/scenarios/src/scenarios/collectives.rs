//! Address vector sets, joins and collective operations.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{host_process, teardown};
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        every_operation_gives_its_result: each_path,
        operations_of_two_groups_overlap_and_leave_messages_alone,
        sets_keep_their_order,
        bad_calls_are_refused,
        different_calls_end_in_an_error,
        a_dead_member_fails_the_operation_at_all_the_others: each_path,
        a_dead_member_fails_the_join,
        a_restarted_member_fails_the_operation: local,
        a_close_does_not_leave_its_work_to_the_reader_of_a_join: shm,
        collectives_fit_a_small_stack,
        a_blocking_read_sleeps_through_a_slow_join: local,
    ]
}

const ELEMENT: sys::fi_datatype = sys::fi_datatype_FI_UINT64;
const SUM: sys::fi_op = sys::fi_op_FI_SUM;
const NO: *mut c_void = null_mut();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Barrier,
    Broadcast,
    AllToAll,
    AllReduce,
    AllGather,
    ReduceScatter,
    Reduce,
    Scatter,
    Gather,
}

use Kind::*;

const KINDS: [Kind; 9] = [Barrier, Broadcast, AllToAll, AllReduce, AllGather, ReduceScatter, Reduce, Scatter, Gather];

struct Groups {
    joined: Mutex<Vec<Fid<sys::fid_mc>>>,
    events: EventQueue,
}

fn open() -> Arc<Node> {
    open_as(Config::default())
}

fn open_as(config: Config) -> Arc<Node> {
    let config = Config { wait: sys::fi_wait_obj_FI_WAIT_UNSPEC, ..config.and_caps(FI_COLLECTIVE) };
    let node = Node::prepare(&config.domain().unwrap(), config).unwrap();
    let events = EventQueue::open(&node.domain).unwrap();
    node.endpoint.bind(&events.object, 0).unwrap();
    node.attach(Groups { joined: Mutex::default(), events });
    node.enable().unwrap()
}

/// Processes whose address vectors have them all, by rank.
fn team(size: usize) -> Vec<Peer> {
    let peers: Vec<Peer> = (0..size).map(|_| Peer::spawn()).inspect(|peer| peer.open_with(open)).collect();
    for name in peers.iter().map(Peer::name) {
        peers.iter().for_each(|peer| _ = peer.run(move |node| node.insert(name)));
    }
    peers
}

/// Runs a job at several members at once, with each one's place among them.
fn each<R: Copy + Send + 'static>(
    peers: &[Peer],
    job: impl Fn(&Arc<Node>, u64) -> R + Copy + Send + 'static,
) -> Vec<R> {
    let running: Vec<_> = (0..).zip(peers).map(|(rank, peer)| peer.start(move |node| job(node, rank))).collect();
    running.into_iter().map(|running| running.join()).collect()
}

fn try_set(node: &Node, [start_addr, end_addr, stride]: [u64; 3], flags: u64) -> Result<Fid<sys::fid_av_set>> {
    let mut attributes = sys::fi_av_set_attr { start_addr, end_addr, stride, flags, ..Default::default() };
    // SAFETY: the address vector is open.
    Fid::open(|out| unsafe { sys::fi_av_set(node.addresses.object.raw(), &mut attributes, out, NO) })
}

fn everyone(node: &Node) -> Fid<sys::fid_av_set> {
    try_set(node, [ANYONE, ANYONE, 0], sys::FI_UNIVERSE).unwrap()
}

fn start_join(node: &Node, set: &Fid<sys::fid_av_set>) -> Result<Fid<sys::fid_mc>> {
    let mut address = ANYONE;
    // SAFETY: the set and the endpoint are open, and the context is only handed back.
    unsafe {
        status(sys::fi_av_set_addr(set.raw(), &mut address))?;
        Fid::open(|out| sys::fi_join_collective(node.endpoint.object.raw(), address, set.raw(), 0, out, 77 as _))
    }
}

/// Waits on the event queue alone, and gives the group's address.
fn finish_join(node: &Node, group: Fid<sys::fid_mc>) -> Result<Address> {
    let groups = node.attached::<Groups>();
    let (queue, mut event, mut entry) = (groups.events.object.raw(), 0, sys::fi_eq_entry::default());
    // SAFETY: the queue and the group are open, and the entries have their lengths.
    unsafe {
        let read = check(sys::fi_eq_sread(queue, &mut event, (&raw mut entry).cast(), size_of_val(&entry), 60_000, 0));
        if read == Err(FI_EAVAIL) {
            let mut failure = sys::fi_eq_err_entry::default();
            check(sys::fi_eq_readerr(queue, &mut failure, 0)).unwrap();
            assert_eq!((failure.fid, failure.context as usize), (group.fid(), 77));
            return Err(Errno(failure.err));
        }
        assert_eq!((read, event), (Ok(size_of_val(&entry)), sys::FI_JOIN_COMPLETE));
        assert_eq!((entry.fid, entry.context as usize), (group.fid(), 77));
        let address = sys::fi_mc_addr(group.raw());
        groups.joined.lock().push(group);
        Ok(address)
    }
}

fn join(node: &Node, set: &Fid<sys::fid_av_set>) -> Address {
    finish_join(node, start_join(node, set).unwrap()).unwrap()
}

/// One member's call.
#[derive(Clone, Copy, Debug)]
struct Part {
    kind: Kind,
    group: Address,
    size: u64,
    rank: u64,
    /// The root's rank and its address.
    root: [u64; 2],
    count: u64,
}

fn value(rank: u64, index: u64) -> u64 {
    (rank + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ index
}

fn words(values: impl Iterator<Item = u64>) -> Vec<u8> {
    values.flat_map(u64::to_ne_bytes).collect()
}

impl Part {
    fn new(kind: Kind, group: Address, [size, rank]: [u64; 2], count: u64) -> Self {
        Self { kind, group, size, rank, root: [0, 0], count }
    }

    fn expected(self) -> Vec<u8> {
        let Self { size, rank, root: [root, _], count, .. } = self;
        let block = move |from, nth: u64| (nth * count..(nth + 1) * count).map(move |index| value(from, index));
        let sum = |index| (0..size).map(|from| value(from, index)).fold(0, u64::wrapping_add);
        match self.kind {
            Barrier => Vec::new(),
            Reduce | Gather if rank != root => Vec::new(),
            Broadcast => words(block(root, 0)),
            AllToAll => words((0..size).flat_map(|from| block(from, rank))),
            AllReduce | Reduce => words((0..count).map(sum)),
            AllGather | Gather => words((0..size).flat_map(|from| block(from, 0))),
            ReduceScatter => words((rank * count..(rank + 1) * count).map(sum)),
            Scatter => words(block(root, rank)),
        }
    }

    fn post(self, node: &Node) -> Result<Op> {
        let input = Buffer::of(&words((0..self.size * self.count).map(|index| value(self.rank, index))));
        let output = Buffer::blank(self.expected().len());
        if self.kind == Broadcast && self.rank == self.root[0] {
            output.store(0, &self.expected());
        }
        let (ep, from, to) = (node.endpoint.object.raw(), input.pointer(), output.pointer());
        let Self { group, root: [_, root], .. } = self;
        let (n, op) = (self.count as usize, Op::fresh());
        let context = op.0 as *mut c_void;
        // SAFETY: the node keeps the buffers, which are long enough for the kind.
        node.post_with(op, vec![output, input], false, || unsafe {
            status(match self.kind {
                Barrier => sys::fi_barrier(ep, group, context),
                Broadcast => sys::fi_broadcast(ep, to, n, NO, group, root, ELEMENT, 0, context),
                AllToAll => sys::fi_alltoall(ep, from, n, NO, to, NO, group, ELEMENT, 0, context),
                AllReduce => sys::fi_allreduce(ep, from, n, NO, to, NO, group, ELEMENT, SUM, 0, context),
                AllGather => sys::fi_allgather(ep, from, n, NO, to, NO, group, ELEMENT, 0, context),
                ReduceScatter => sys::fi_reduce_scatter(ep, from, n, NO, to, NO, group, ELEMENT, SUM, 0, context),
                Reduce => sys::fi_reduce(ep, from, n, NO, to, NO, group, root, ELEMENT, SUM, 0, context),
                Scatter => sys::fi_scatter(ep, from, n, NO, to, NO, group, root, ELEMENT, 0, context),
                Gather => sys::fi_gather(ep, from, n, NO, to, NO, group, root, ELEMENT, 0, context),
            })
        })
    }

    fn check(self, node: &Node, op: Op) {
        let done = node.finish(op);
        assert!(done.flags & FI_COLLECTIVE != 0 && done.buffers[0].to_vec() == self.expected(), "{self:?}");
    }

    fn run(self, node: &Node) {
        self.check(node, self.post(node).unwrap());
    }
}

fn every_operation_gives_its_result() {
    for size in [1, 2, 4, 5] {
        each(&team(size as usize), move |node, rank| {
            let group = join(node, &everyone(node));
            for (turn, count) in (0..).zip([0, 1, 33, 10_000]) {
                let part = |kind| Part { root: [(turn + 2) % size; 2], ..Part::new(kind, group, [size, rank], count) };
                KINDS.into_iter().for_each(|kind| part(kind).run(node));
            }
        });
    }
}

fn operations_of_two_groups_overlap_and_leave_messages_alone() {
    each(&team(3), |node, rank| {
        // Receives that would take any message, and the same members twice.
        let greedy = [with(ANYONE), with(ANYONE).any_tag()].map(|request| node.receive(request, 64));
        let groups = [(); 2].map(|()| join(node, &everyone(node)));
        let order = if rank == 1 { [1, 0] } else { [0, 1] };
        let parts = order.map(|nth| KINDS.map(|kind| Part::new(kind, groups[nth], [3, rank], 5 + nth as u64)));
        let posted: Vec<_> = parts.as_flattened().iter().map(|part| (part, part.post(node).unwrap())).collect();
        posted.into_iter().for_each(|(part, op)| part.check(node, op));
        assert!(!greedy.into_iter().any(|op| node.has_ended(op)));
        Part::new(Barrier, groups[0], [3, rank], 0).run(node);
    });
}

fn sets_keep_their_order() {
    each(&team(5), |node, address| {
        let [even, low, odd] = [[0, 4, 2], [0, 1, 1], [1, 3, 2]].map(|range| try_set(node, range, 0).unwrap());
        // SAFETY: the sets are open.
        let changes = unsafe {
            [
                sys::fi_av_set_union(even.raw(), odd.raw()),
                sys::fi_av_set_diff(even.raw(), low.raw()),
                sys::fi_av_set_remove(even.raw(), 2),
                sys::fi_av_set_insert(even.raw(), 0),
                sys::fi_av_set_intersect(even.raw(), everyone(node).raw()),
                sys::fi_av_set_insert(even.raw(), 0),
                sys::fi_av_set_insert(even.raw(), 9),
                sys::fi_av_set_remove(even.raw(), 2),
            ]
        };
        assert_eq!(changes.map(status), [[Ok(()); 5].as_slice(), &[Err(FI_EINVAL); 3]].concat()[..]);
        let group = join(node, &even);
        match [4, 3, 0].into_iter().position(|member| member == address) {
            Some(rank) => Part { root: [1, 3], ..Part::new(Gather, group, [3, rank as u64], 2) }.run(node),
            None => assert_eq!(Part::new(Barrier, group, [3, 0], 0).post(node), Err(FI_EINVAL)),
        }
    });
}

fn bad_calls_are_refused() {
    let node = open();
    node.insert(node.name());
    assert_eq!([[1, 0, 1], [0, 1, 0]].map(|range| try_set(&node, range, 0).err()), [Some(FI_EINVAL); 2]);
    let group = join(&node, &everyone(&node));
    assert_eq!(Part::new(Barrier, group + 1, [1, 0], 0).post(&node), Err(FI_EINVAL));
    assert_eq!(Part { root: [0, 5], ..Part::new(Gather, group, [1, 0], 1) }.post(&node), Err(FI_EINVAL));
    let query = |datatype, op| {
        let (mut attributes, kind) = (sys::fi_collective_attr { op, datatype, ..Default::default() }, AllReduce as u32);
        // SAFETY: the domain is open.
        status(unsafe { sys::fi_query_collective(node.domain.object.raw(), kind, &mut attributes, 0) })
            .map(|()| attributes.datatype_attr.size)
    };
    let float = sys::fi_datatype_FI_FLOAT;
    assert_eq!([query(float, SUM), query(float, sys::fi_op_FI_BOR)], [Ok(4), Err(FI_EOPNOTSUPP)]);

    let plain = Node::open(Config::default().and_caps(FI_COLLECTIVE));
    assert_eq!(start_join(&plain, &everyone(&plain)).err(), Some(FI_ENOEQ));
    assert_eq!(start_join(&node, &everyone(&plain)).err(), Some(FI_EINVAL));
}

fn different_calls_end_in_an_error() {
    let errors = each(&team(2), |node, rank| {
        let group = join(node, &everyone(node));
        let parts = [(AllReduce, 1 + rank), ([AllReduce, AllGather][rank as usize], 1)];
        parts.map(|(kind, count)| node.wait(Part::new(kind, group, [2, rank], count).post(node).unwrap()).error)
    });
    assert_eq!(errors, [[Some(FI_EINVAL); 2]; 2]);
}

fn a_dead_member_fails_the_operation_at_all_the_others() {
    // Of six, some never talk to the last one, and have to hear of its death from others.
    let peers = team(6);
    let group = each(&peers, |node, _| join(node, &everyone(node)))[0];
    let (living, kinds) = (&peers[..5], [AllToAll, AllReduce, Barrier, AllGather, ReduceScatter]);
    each(living, move |node, rank| kinds.map(|kind| Part::new(kind, group, [6, rank], 20_000).post(node).unwrap()));
    linger(20);
    peers[5].kill();
    each(living, move |node, rank| {
        within(Duration::from_secs(8), "the operations to end", || node.is_settled());
        assert_eq!(node.settle().iter().filter(|done| done.error.is_some()).count(), kinds.len());
        assert!(node.wait(Part::new(Barrier, group, [6, rank], 0).post(node).unwrap()).error.is_some());
        let survivors = join(node, &try_set(node, [0, 4, 1], 0).unwrap());
        Part::new(AllReduce, survivors, [5, rank], 100).run(node);
    });
}

fn a_dead_member_fails_the_join() {
    let peers = team(3);
    each(&peers, |node, _| join(node, &everyone(node)));
    let joins = [0, 1].map(|rank| peers[rank].start(|node| finish_join(node, start_join(node, &everyone(node))?)));
    linger(50);
    assert!(!joins.iter().any(|join| join.is_done()));
    peers[2].kill();
    assert!(joins.into_iter().all(|join| join.join().is_err()));
}

fn a_blocking_read_sleeps_through_a_slow_join() {
    let peers = team(2);
    let early = peers[0].start(|node| {
        let before = host::processor_time();
        let op = Part::new(Barrier, join(node, &everyone(node)), [2, 0], 0).post(node).unwrap();
        assert!(node.record(node.queue.read_blocking(60_000)) && node.has_ended(op));
        host::processor_time() - before
    });
    peers[1].run(|node| {
        linger(400);
        let group = join(node, &everyone(node));
        linger(400);
        Part::new(Barrier, group, [2, 1], 0).run(node);
    });
    let spent = early.join();
    assert!(spent < Duration::from_millis(100) * SETTINGS.slowness, "waiting took {spent:?} of a core");
}

/// This process and a peer, as ranks 0 and 1 of a group.
fn joined_pair(config: Config) -> (Arc<Node>, Peer, Address) {
    let (node, peer) = (open(), Peer::spawn());
    peer.open_with(move || open_as(config));
    for name in [node.name(), peer.name()] {
        node.insert(name);
        peer.run(move |peer| peer.insert(name));
    }
    let (other, set) = (peer.start(|peer| join(peer, &everyone(peer))), everyone(&node));
    let group = finish_join(&node, host_process::on_small_stack("a join", || start_join(&node, &set)).unwrap());
    assert_eq!(group, Ok(other.join()));
    drop(set);
    (node, peer, group.unwrap())
}

fn a_restarted_member_fails_the_operation() {
    let config = Config::named();
    let (node, peer, group) = joined_pair(config);
    let op = Part::new(Barrier, group, [2, 0], 0).post(&node).unwrap();
    linger(20);
    // The death is seen only when the name has its new owner.
    node.hold();
    peer.kill();
    let successor = Peer::spawn();
    successor.open(config);
    node.release();
    within(Duration::from_secs(5), "the operation to end", || node.has_ended(op));
    assert!(node.wait(op).error.is_some());
}

fn a_close_does_not_leave_its_work_to_the_reader_of_a_join() {
    // The other thread holds the endpoint for only a part of the time.
    (0..8).for_each(|_| close_beside_another_thread());
}

fn close_beside_another_thread() {
    let domain = Config::thread_safe().and_caps(FI_COLLECTIVE).domain().unwrap();
    let (node, events) = (Node::prepare(&domain, Config::thread_safe()).unwrap(), EventQueue::open(&domain).unwrap());
    node.endpoint.bind(&events.object, 0).and(node.endpoint.enable()).unwrap();
    node.insert(node.name());
    let (peer, region) = (Peer::spawn().join(&node, Config::default()), teardown::large_region(&domain));
    // The peer never joins, so each read of the event queue drives the endpoint.
    let set = everyone(&node);
    let _group = start_join(&node, &set).unwrap();
    let (read, home, window) = (|| assert_eq!(events.read(0, 0), Err(FI_EAGAIN)), peer.home, region.window);
    super::threads::beside(read, || {
        teardown::while_stopped_in_a_write(&peer, home, window, || {
            teardown::assert_only_the_close_waits(&peer, node.endpoint, read);
        });
    });
}

fn collectives_fit_a_small_stack() {
    let (node, peer, group) = joined_pair(Config::default());
    node.hold();
    for (kind, count) in KINDS.into_iter().flat_map(|kind| [(kind, 1), (kind, 100_000)]) {
        let other = peer.start(move |peer| Part::new(kind, group, [2, 1], count).run(peer));
        let op = host_process::on_small_stack("a collective", || Part::new(kind, group, [2, 0], count).post(&node));
        host_process::finish_on_small_stack("a collective's progress", &node, op.unwrap());
        node.release();
        other.join();
        node.hold();
    }
}
