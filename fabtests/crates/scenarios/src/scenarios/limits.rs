//! Many peers, huge transfers, and running out of descriptors or memory.

use std::cell::RefCell;
use std::sync::Arc;

use nix::sys::resource::Resource;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        one_endpoint_serves_1024_peers: heavy,
        the_usual_descriptor_limit_allows_400_peers: heavy,
        past_the_descriptor_limit_a_send_is_refused: shm,
        a_peer_waits_while_its_target_has_no_descriptors: shm,
        a_peer_waits_while_its_target_has_no_memory: shm,
        five_thousand_clients_leave_nothing_behind: shm heavy,
        more_than_four_gibibytes_arrive_exactly: each_path heavy,
        set_up_can_run_out_of_descriptors_at_every_step: local,
        set_up_can_run_out_of_memory_at_every_step: local,
        a_thousand_rounds_of_open_and_close_leak_nothing,
    ]
}

thread_local! {
    /// The endpoints of a process that stands for many peers.
    static CROWD: RefCell<Vec<Arc<Node>>> = RefCell::default();
}

/// The node speaks first to all the peers, and each replies.
fn serve_crowd<const EACH: usize>(processes: u64, descriptors: u64) {
    let (node, peers) = (Node::open(Config::default()), (0..processes).map(|_| Peer::spawn()).collect::<Vec<_>>());
    host::limit(Resource::RLIMIT_NOFILE, descriptors);
    let home = node.name();
    for peer in &peers {
        let names = peer.run_bare(|| {
            let domain = Config::default().domain().unwrap();
            CROWD.set((0..EACH).map(|_| Node::open_in(&domain, Config::default())).collect());
            CROWD.with_borrow(|crowd| std::array::from_fn::<_, EACH, _>(|index| crowd[index].name()))
        });
        node.addresses.insert_all(&names).unwrap();
    }
    let count = processes * EACH as u64;
    for len in [8, 5000] {
        let reply = move |peer: &Node| {
            let done = peer.finish(peer.receive(with(ANYONE).any_tag(), len));
            let at = if done.source == ANYONE { peer.insert(home) } else { done.source };
            peer.finish(peer.post(with(at).tag(done.tag), Transfer::Send(&[done.memory()])));
        };
        let job = move || CROWD.with_borrow(|crowd| crowd.iter().for_each(|peer| reply(peer)));
        let replies: Vec<_> = peers.iter().map(|peer| peer.start_bare(job)).collect();
        (0..count).for_each(|at| _ = node.send(with(at).tag(at), len, at));
        (0..count).for_each(|at| assert_eq!(node.expect(with(at).any_tag(), len, at).tag, at));
        assert_eq!(node.finish_all() as u64, count);
        replies.into_iter().for_each(|reply| reply.join());
    }
}

fn one_endpoint_serves_1024_peers() {
    serve_crowd::<64>(16, 4096);
}

fn the_usual_descriptor_limit_allows_400_peers() {
    serve_crowd::<50>(8, 1024);
}

fn assert_named(limit: &str, warnings: &[String]) {
    assert!(warnings.iter().any(|warning| warning.contains(limit)), "no warning names {limit}: {warnings:?}");
}

fn past_the_descriptor_limit_a_send_is_refused() {
    let (node, peer) = (Node::open(Config::default()), Peer::spawn());
    let names = peer.run_bare(|| {
        CROWD.set((0..40).map(|_| Node::open(Config::default())).collect());
        CROWD.with_borrow(|crowd| std::array::from_fn::<_, 40, _>(|index| crowd[index].name()))
    });
    node.addresses.insert_all(&names).unwrap();
    let limit = host::limit(Resource::RLIMIT_NOFILE, host::Usage::now().descriptors as u64 + 40);
    let send = |at| node.try_post(with(at).flags(FI_DELIVERY_COMPLETE), Transfer::Send(&[Buffer::payload(8, at)]));
    let ((reached, error), warnings) = host::warnings(|| (0..40).find_map(|at| Some((at, send(at).err()?))).unwrap());
    // One descriptor each, and one for their process.
    assert!(reached >= 32 && error == FI_EMFILE, "{error:?} after {reached} peers");
    assert_named("rlimit_nofile", &warnings);

    // What was accepted has the descriptors that it needs to end.
    let hear = |range: std::ops::Range<u64>| {
        let (start, end) = (range.start, range.end);
        let hear = move |crowd: &Vec<Arc<Node>>| {
            (start..end).for_each(|at| _ = crowd[at as usize].expect(with(ANYONE), 8, at))
        };
        peer.run_bare(move || CROWD.with_borrow(hear));
        assert_eq!(node.finish_all() as u64, end - start);
    };
    hear(0..reached);
    host::limit(Resource::RLIMIT_NOFILE, limit);
    (reached..40).for_each(|at| _ = send(at).unwrap());
    hear(reached..40);
}

/// A limit, its name in a warning, its error, and what it takes to have `spare` units left.
#[derive(Clone, Copy)]
struct Scarcity {
    resource: Resource,
    name: &'static str,
    error: Errno,
    leaving: fn(u64) -> u64,
}

const DESCRIPTORS: Scarcity = Scarcity {
    resource: Resource::RLIMIT_NOFILE,
    name: "rlimit_nofile",
    error: FI_EMFILE,
    leaving: host::descriptor_limit_leaving,
};
const MEMORY: Scarcity = Scarcity {
    resource: Resource::RLIMIT_AS,
    name: "rlimit_as",
    error: FI_ENOMEM,
    leaving: |spare| (host::memory("VmSize:") + 4 * KIB * spare as usize) as u64,
};

impl Scarcity {
    fn during<T>(self, spare: u64, action: impl FnOnce() -> T) -> (T, Vec<String>) {
        host::reserve_heap();
        let before = host::limit(self.resource, (self.leaving)(spare));
        let outcome = host::warnings(action);
        host::limit(self.resource, before);
        outcome
    }
}

fn a_peer_waits(scarcity: Scarcity, spares: impl IntoIterator<Item = u64>) {
    let node = Node::open(Config { wait: sys::fi_wait_obj_FI_WAIT_UNSPEC, ..Config::default() });
    let (receive, mut starved) = (|| node.receive(with(ANYONE), 8), Vec::new());
    for spare in spares {
        let (peer, receive) = (Peer::of(&node, Config::default()), receive());
        node.hold();
        peer.run(move |node| drop(node.finish(node.send(with(peer.home), 8, spare))));
        let (used, warnings) = scarcity.during(spare, || {
            let before = host::processor_time();
            node.record(node.queue.read_blocking(100));
            host::processor_time() - before
        });
        assert!(used.as_millis() < 30, "a starved waiter with {spare} to spare used {used:?}");
        starved.extend(warnings);
        // The sender was told that its message had gone, so it has to arrive.
        node.release();
        node.wait(receive).holds(8, spare);
        converse(&node, &peer, 8);
        peer.close();
        node.await_refusal(peer.at);
    }
    assert_named(scarcity.name, &starved);
}

fn a_peer_waits_while_its_target_has_no_descriptors() {
    a_peer_waits(DESCRIPTORS, 0..8);
}

fn a_peer_waits_while_its_target_has_no_memory() {
    a_peer_waits(MEMORY, [0, 5, 6, 7, 8, 300, 520, 580].into_iter().chain(582..594));
}

/// Opens everything and reaches a peer, with ever more to spare, until that works.
fn run_out(scarcity: Scarcity) {
    let config = Config { wait: sys::fi_wait_obj_FI_WAIT_FD, counted: FI_SEND, ..Config::default() };
    let peer = Peer::spawn();
    peer.open(Config::default());
    let name = peer.name();
    let set_up = || {
        let node = Node::try_open(config)?;
        for at in [node.insert(name), node.insert(node.name())] {
            node.try_post(with(at), Transfer::Send(&[Buffer::blank(8)]))?;
        }
        Result::Ok(())
    };
    set_up().unwrap();
    let (usage, mut spare) = (host::Usage::now(), 0);
    while let (Err(error), warnings) = scarcity.during(spare, set_up) {
        // Looking for devices takes descriptors too, and libfabric has one code for every failure of fi_getinfo.
        let found_no_device = error == FI_ENODATA && !SETTINGS.uses_shared_memory();
        assert!(error == scarcity.error || found_no_device, "{error:?} with {spare} to spare: {warnings:?}");
        assert_named(scarcity.name, &warnings);
        usage.assert_level(16 * KIB);
        spare += 1;
    }
    assert!(spare > if SETTINGS.uses_shared_memory() { 8 } else { 4 }, "set-up needed only {spare}");
}

fn set_up_can_run_out_of_descriptors_at_every_step() {
    run_out(DESCRIPTORS);
}

fn set_up_can_run_out_of_memory_at_every_step() {
    run_out(MEMORY);
}

fn five_thousand_clients_leave_nothing_behind() {
    const LANES: u64 = 4;
    let node = Node::open(Config::default());
    let server = node.name();
    let client = move |number: u64| {
        let client = Node::open(Config::default());
        let (at, name) = (client.insert(server), client.name());
        client.send(with(at), 0, 0);
        client.post(with(at).tag(number), Transfer::Send(&[Buffer::of(&name.bytes[..name.len])]));
        client.expect(with(at).tag(number), 5000, number);
        if number % 2 == 1 {
            host::die();
        }
    };
    let lanes: Vec<Peer> = (0..LANES).map(|_| Peer::spawn()).collect();
    let serve = |first: u64, each: u64| {
        let job = move |lane| {
            Config::default().info().unwrap();
            (0..each).map(|n| first + lane * each + n).for_each(|number| {
                let status = nix::sys::wait::waitpid(host::fork(|| client(number)), None).unwrap();
                assert_eq!(matches!(status, nix::sys::wait::WaitStatus::Exited(_, 0)), number & 1 == 0);
            })
        };
        let runs: Vec<_> = (0..).zip(&lanes).map(|(lane, peer)| peer.start_bare(move || job(lane))).collect();
        for _ in 0..LANES * each {
            let done = node.finish(node.receive(with(ANYONE).any_tag(), 128));
            let at = node.insert(Name { bytes: done.memory().to_vec().try_into().unwrap(), len: done.len });
            node.expect(with(at), 0, 0);
            node.finish(node.send(with(at).tag(done.tag), 5000, done.tag));
            node.remove(at);
        }
        runs.into_iter().for_each(|run| run.join());
        node.peek(with(ANYONE).any_tag());
    };
    serve(0, 125);
    let usage = host::Usage::now();
    serve(500, 1125);
    usage.assert_level(128 * KIB);
}

/// Not a factor of 2^32, so that an offset which is cut to 32 bits finds other bytes.
const PERIOD: usize = 3 * MIB + 64 * KIB;

fn more_than_four_gibibytes_arrive_exactly() {
    // The first and last periods are memory of their own. All others are one piece of memory, mapped many times.
    const PERIODS: usize = (4 << 30) / PERIOD + 3;
    const LEN: usize = PERIODS * PERIOD;
    fn parts(memory: &Buffer) -> [Buffer; 3] {
        [0, 1, PERIODS - 1].map(|index| memory.part(index * PERIOD, PERIOD))
    }
    fn check_and_clear(memory: &Buffer) {
        (1..).zip(parts(memory)).for_each(|(seed, part)| (part.assert_holds(seed), part.clear()).1);
    }
    let (node, peer) = pair(Config::default());
    let ours = [Buffer::folded(PERIOD, PERIODS)];
    (1..).zip(parts(&ours[0])).for_each(|(seed, part)| part.fill(seed));
    let (window, receive) = peer.run(|peer| {
        let theirs = Buffer::folded(PERIOD, PERIODS);
        (peer.expose(theirs.clone()), peer.post(with(ANYONE), Transfer::Receive(&[theirs])))
    });
    let finish = |request, transfer| {
        let op = node.post(request, transfer);
        within(std::time::Duration::from_secs(200), "four gibibytes", || node.has_ended(op));
        node.finish(op)
    };
    let pieces = [ours[0].part(0, 100), ours[0].part(100, LEN - 105), ours[0].rest(LEN - 5)];
    finish(with(peer.at).flags(FI_DELIVERY_COMPLETE), Transfer::Send(&pieces));
    peer.run(move |peer| (assert_eq!(peer.finish(receive).len, LEN), check_and_clear(&peer.exposed(window))));

    let remote = [window.part(0, LEN - 4097), window.part(LEN - 4097, 4097)];
    finish(with(peer.at).flags(FI_DELIVERY_COMPLETE), Transfer::Write(&pieces, &remote));
    check_and_clear(&ours[0]);
    finish(with(peer.at), Transfer::Read(&ours, &[window]));
    check_and_clear(&ours[0]);
    peer.run(move |peer| check_and_clear(&peer.exposed(window)));
}

fn a_thousand_rounds_of_open_and_close_leak_nothing() {
    let round = |number: u64| {
        let base = if number & 3 == 0 { Config::automatic() } else { Config::default() };
        let node = Node::open(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, counted: FI_RECV, ..base });
        let peer = Peer::at(if number & 1 == 0 { Place::Neighbour } else { Place::Itself }, &node, Config::default());
        let window = peer.run(|peer| peer.expose(Buffer::blank(8)));
        deliver(&node, &peer, mixed_size(number, 17));
        // It closes with a receive posted, a message unexpected, and operations in flight.
        node.receive(with(ANYONE).flags(FI_MULTI_RECV), 100);
        [8, 100_000].into_iter().for_each(|len| _ = node.send(with(peer.at).tag(1), len, 0));
        node.read(with(peer.at), window);
    };
    (0..20).for_each(round);
    let usage = host::Usage::now();
    (20..1000).for_each(round);
    usage.assert_level(32 * KIB);
}
