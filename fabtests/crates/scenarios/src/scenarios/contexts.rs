//! Shared receive contexts and scalable endpoints.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use super::{host_process::on_small_stack, teardown};
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_shared_receive_takes_a_message_of_any_endpoint: each_path,
        a_shared_context_matches_by_tag_and_source,
        a_shared_multi_recv_buffer_is_released_once: each_path,
        shared_receives_outlive_a_dead_sender_and_a_closed_endpoint,
        a_close_ends_the_shared_receive_that_it_interrupts: shm,
        a_close_does_not_leave_its_work_to_a_user_of_the_shared_context: shm,
        contexts_fit_a_small_stack,
        threads_post_to_a_shared_context_while_messages_arrive,
        each_context_has_a_thread_and_its_own_messages: each_path,
        threads_may_own_contexts_under_thread_domain,
        a_context_closes_alone_and_opens_again,
        a_closing_context_holds_up_no_other_call: shm,
        a_dead_peer_fails_the_sends_of_every_context,
    ]
}

/// Two endpoints with one queue and one shared receive context.
struct Sharing {
    node: Arc<Node>,
    context: Arc<Endpoint>,
}

/// What closes after the node's own endpoint, in this order.
struct Others(parking_lot::Mutex<Option<Endpoint>>, Arc<Endpoint>);

impl Sharing {
    fn open(config: Config) -> Self {
        let node = Node::prepare(&config.domain().unwrap(), config).unwrap();
        let (domain, info) = (&node.domain, node.info());
        // SAFETY: the domain is open.
        let context =
            Fid::open(|out| unsafe { sys::fi_srx_context(domain.object.raw(), info.rx_attr, out, null_mut()) });
        let (context, second) =
            (Arc::new(Endpoint::adopt(domain, context.unwrap())), Endpoint::open(domain, info).unwrap());
        second.bind(&node.addresses.object, 0).and(second.bind(&node.queue.object, FI_SEND | FI_RECV)).unwrap();
        [&node.endpoint, &second].into_iter().for_each(|endpoint| endpoint.bind(&context.object, 0).unwrap());
        second.enable().unwrap();
        node.attach(Others(Some(second).into(), context.clone()));
        Self { node: node.enable().unwrap(), context }
    }

    /// A peer, with its addresses for both endpoints.
    fn peer(&self) -> (Peer, [Address; 2]) {
        let peer = Peer::of(&self.node, Config::default());
        let name = self.node.attached::<Others>().0.lock().as_ref().unwrap().name();
        let homes = [peer.home, peer.run(move |peer| peer.insert(name))];
        (peer, homes)
    }

    fn receive_as(&self, op: Op, request: Request, len: usize) -> Op {
        let (buffers, is_multi) = ([Buffer::blank(len)], request.flags & FI_MULTI_RECV != 0);
        // SAFETY: the node keeps the buffer.
        let post = || unsafe { self.context.post(request, Transfer::Receive(&buffers), op.0) };
        self.node.post_with(op, buffers.to_vec(), is_multi, post).unwrap()
    }

    fn receive(&self, request: Request, len: usize) -> Op {
        self.receive_as(Op::fresh(), request, len)
    }

    fn expect(&self, request: Request, len: usize, seed: u64) -> Entry {
        self.node.wait(self.receive(request, len)).holds(len, seed).entry
    }

    fn await_arrival(&self, request: Request) {
        until("a message", || self.node.wait(self.receive(request.flags(FI_PEEK), 0)).error.is_none().then_some(()));
    }
}

fn a_shared_receive_takes_a_message_of_any_endpoint() {
    let sharing = Sharing::open(Config::default());
    let (peer, homes) = sharing.peer();
    for (len, home) in SAMPLE_SIZES.into_iter().flat_map(|len| homes.map(|home| (len, home))) {
        let expected = sharing.receive(with(ANYONE), len);
        peer.run(move |peer| [(None, 1), (Some(5), 2)].map(|(tag, seed)| peer.send(with(home).tag(tag), len, seed)));
        assert_eq!(sharing.node.wait(expected).holds(len, 1).source, peer.at);
        sharing.await_arrival(with(ANYONE).tag(5));
        sharing.expect(with(ANYONE).tag(5), len, 2);
    }
    // SAFETY: the close is refused, so the context stays open.
    assert_eq!(status(unsafe { sys::fi_close(sharing.node.attached::<Others>().1.object.fid()) }), Err(FI_EBUSY));
}

fn a_shared_context_matches_by_tag_and_source() {
    let sharing = Sharing::open(Config::default());
    let [(one, [_, to_second]), (other, [to_first, _])] = [(); 2].map(|()| sharing.peer());
    let [from_other, never] = [1, 9].map(|tag| sharing.receive(with(other.at).tag(tag), 8));
    one.run(move |peer| [1, 2, 3].map(|tag| peer.send(with(to_second).tag(tag), 8, tag)));
    sharing.await_arrival(with(one.at).tag(3));
    other.run(move |peer| peer.send(with(to_first).tag(1), 8, 11));
    sharing.node.wait(from_other).holds(8, 11);

    let claim = Op::with_storage();
    sharing.node.finish(sharing.receive_as(claim, with(ANYONE).tag(2).flags(FI_PEEK | FI_CLAIM), 0));
    [1, 3].into_iter().for_each(|seed| _ = sharing.expect(with(one.at).any_tag(), 8, seed));
    sharing.node.wait(sharing.receive_as(claim, with(ANYONE).tag(2).flags(FI_CLAIM), 8)).holds(8, 2);
    sharing.context.cancel(never.0).unwrap();
    assert_eq!(sharing.node.wait(never).error, Some(FI_ECANCELED));
}

fn a_shared_multi_recv_buffer_is_released_once() {
    let sharing = Sharing::open(Config::default());
    let (peer, homes) = sharing.peer();
    let lens = [MIB, 100, 200, MIB + 1];
    let send = |nth: usize| peer.run(move |peer| peer.send(with(homes[nth % 2]), lens[nth], lens[nth] as u64));
    (0..2).for_each(|nth| _ = send(nth));
    linger(20);
    let op = sharing.receive(with(ANYONE).flags(FI_MULTI_RECV), lens.iter().sum());
    (2..4).for_each(|nth| _ = send(nth));
    for left in (0..4).rev() {
        let done = sharing.node.finish(op);
        let whole = &done.buffers[0];
        whole.part(done.buffer - whole.pointer() as usize, done.len).assert_holds(done.len as u64);
        assert_eq!(done.flags & FI_MULTI_RECV != 0, left == 0);
    }
}

fn shared_receives_outlive_a_dead_sender_and_a_closed_endpoint() {
    let sharing = Sharing::open(Config::default());
    let [(doomed, [_, to_second]), (peer, [to_first, _])] = [(); 2].map(|()| sharing.peer());
    let waiting = sharing.receive(with(ANYONE).tag(2), 8);
    doomed.run(move |peer| peer.send(with(to_second).tag(1), 4 * MIB, 1));
    sharing.await_arrival(with(ANYONE).tag(1));
    doomed.kill();
    assert!(sharing.node.wait(sharing.receive(with(ANYONE).tag(1), 4 * MIB)).error.is_some());
    sharing.node.attached::<Others>().0.lock().take();
    peer.run(move |peer| peer.send(with(to_first).tag(2), 8, 2));
    sharing.node.wait(waiting).holds(8, 2);
}

fn a_close_ends_the_shared_receive_that_it_interrupts() {
    let sharing = Sharing::open(Config::default());
    let (peer, [_, to_second]) = sharing.peer();
    peer.run(move |peer| peer.send(with(to_second).tag(1), 4 * MIB, 1));
    sharing.await_arrival(with(ANYONE).tag(1));
    // The data moves only during progress, and there is none before the close.
    let landing = sharing.receive(with(ANYONE).tag(1).flags(FI_MULTI_RECV), 4 * MIB);
    sharing.node.attached::<Others>().0.lock().take();
    assert_eq!(sharing.node.wait(landing).error, Some(FI_ECANCELED));
    assert_ne!(sharing.node.finish(landing).flags & FI_MULTI_RECV, 0);
}

fn a_close_does_not_leave_its_work_to_a_user_of_the_shared_context() {
    // The other thread holds the endpoint for only a part of the time.
    (0..8).for_each(|_| close_beside_another_thread());
}

fn close_beside_another_thread() {
    let sharing = Sharing::open(Config::thread_safe());
    let ((peer, [_, to_second]), region) = (sharing.peer(), teardown::large_region(&sharing.node.domain));
    teardown::while_stopped_in_a_write(&peer, to_second, region.window, || {
        let second = sharing.node.attached::<Others>().0.lock().take();
        // A peek visits every endpoint of the context.
        let peek = || drop(sharing.node.wait(sharing.receive(with(ANYONE).tag(1).flags(FI_PEEK), 0)));
        teardown::assert_only_the_close_waits(&peer, second, peek);
    });
}

fn threads_post_to_a_shared_context_while_messages_arrive() {
    const MESSAGES: u64 = 2000;
    let sharing = Sharing::open(Config { progress: sys::fi_progress_FI_PROGRESS_AUTO, ..Config::thread_safe() });
    let (peer, homes) = sharing.peer();
    let sender = peer.start(move |peer| {
        (0..2 * MESSAGES).for_each(|nth| _ = peer.send(with(homes[nth as usize % 2]).tag(nth % 2), 16, nth / 2));
        peer.finish_all()
    });
    std::thread::scope(|scope| {
        for tag in 0..2 {
            let sharing = &sharing;
            scope.spawn(move || (0..MESSAGES).for_each(|seed| _ = sharing.expect(with(ANYONE).tag(tag), 16, seed)));
        }
    });
    sender.join();
}

const CONTEXTS: usize = 3;
const BITS: i32 = 2;

/// A scalable endpoint, and a transmit and a receive context with their queues for each index.
struct Scalable {
    lanes: Vec<[Option<(Endpoint, Queue)>; 2]>,
    endpoint: Endpoint,
    addresses: AddressVector,
    domain: Arc<Domain>,
}

fn with_contexts(domain: &Arc<Domain>) -> AddressVector {
    AddressVector::open_with(domain, &mut sys::fi_av_attr { rx_ctx_bits: BITS, ..Default::default() }).unwrap()
}

fn context_of(address: Address, index: usize) -> Address {
    // SAFETY: it only computes.
    unsafe { sys::fi_rx_addr(address, index as i32, BITS) }
}

impl Scalable {
    fn open() -> Self {
        Self::open_as(Config::thread_safe())
    }

    fn open_as(config: Config) -> Self {
        let mut info = config.and_caps(FI_NAMED_RX_CTX).info().unwrap();
        (info.endpoint_mut().tx_ctx_cnt, info.endpoint_mut().rx_ctx_cnt) = (CONTEXTS, CONTEXTS);
        let domain = Domain::open(info).unwrap();
        // SAFETY: the domain is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_scalable_ep(domain.object.raw(), domain.info.raw(), out, null_mut()) });
        let (endpoint, addresses) = (Endpoint::adopt(&domain, object.unwrap()), with_contexts(&domain));
        endpoint.bind(&addresses.object, 0).and(endpoint.enable()).unwrap();
        let mut scalable = Self { lanes: Vec::new(), endpoint, addresses, domain };
        scalable.lanes = (0..CONTEXTS)
            .map(|index| [FI_SEND, FI_RECV].map(|side| Some(scalable.context(side, index).unwrap())))
            .collect();
        scalable
    }

    fn context(&self, side: u64, index: usize) -> Result<(Endpoint, Queue)> {
        let (parent, index) = (self.endpoint.object.raw(), index as i32);
        // SAFETY: the scalable endpoint is open.
        let object = Fid::open(|out| unsafe {
            match side {
                FI_SEND => sys::fi_tx_context(parent, index, null_mut(), out, null_mut()),
                _ => sys::fi_rx_context(parent, index, null_mut(), out, null_mut()),
            }
        })?;
        let queue =
            Queue::open(&self.domain, sys::fi_cq_format_FI_CQ_FORMAT_TAGGED, sys::fi_wait_obj_FI_WAIT_UNSPEC, 0)?;
        let context = Endpoint::adopt(&self.domain, object);
        context.bind(&queue.object, side).and(context.enable()).map(|()| (context, queue))
    }

    /// An ordinary endpoint in another process, and this one's address for it.
    fn peer(&self) -> (Peer, Address) {
        let (peer, name) = (Peer::spawn(), self.endpoint.name());
        peer.open_with(move || {
            let config = Config::default().and_caps(FI_NAMED_RX_CTX);
            let domain = config.domain().unwrap();
            let node = Node::prepare_with(&domain, config, with_contexts(&domain)).and_then(Node::enable).unwrap();
            assert_eq!(node.insert(name), 0);
            node
        });
        let address = self.addresses.insert(peer.name()).unwrap();
        (peer, address)
    }

    fn side(&self, index: usize, transfer: Transfer) -> &(Endpoint, Queue) {
        self.lanes[index][usize::from(matches!(transfer, Transfer::Receive(_)))].as_ref().unwrap()
    }

    /// # Safety
    /// The buffer is kept until the operation ends or its context closes.
    unsafe fn post(&self, index: usize, request: Request, transfer: Transfer) {
        // SAFETY: as the caller promises.
        unsafe { self.side(index, transfer).0.post(request, transfer, 1) }.unwrap();
    }

    fn run(&self, index: usize, request: Request, transfer: Transfer) -> Entry {
        // SAFETY: the operation ends before this returns.
        unsafe { self.post(index, request, transfer) };
        self.side(index, transfer).1.read_blocking(60_000).unwrap()[0]
    }
}

fn each_context_has_a_thread_and_its_own_messages() {
    let scalable = Scalable::open();
    let (peer, at) = scalable.peer();
    let partner = peer.start(|peer| {
        for len in SAMPLE_SIZES {
            (0..CONTEXTS).for_each(|index| _ = peer.send(with(context_of(0, index)), len, index as u64));
            // Whichever context a message comes from, its source is the scalable endpoint.
            (0..CONTEXTS as u64).for_each(|index| assert_eq!(peer.expect(with(0).tag(index), len, index).source, 0));
        }
        peer.finish_all()
    });
    let echo = |index: usize, len| {
        let buffer = [Buffer::blank(len)];
        assert_eq!(scalable.run(index, with(at), Transfer::Receive(&buffer)).source, at);
        scalable.run(index, with(at).tag(index as u64), Transfer::Send(&buffer));
    };
    std::thread::scope(|scope| {
        (0..CONTEXTS).for_each(|index| _ = scope.spawn(move || SAMPLE_SIZES.map(|len| echo(index, len))));
    });
    partner.join();
}

fn a_closing_context_holds_up_no_other_call() {
    let (data, mut scalable) = ([Buffer::folded(MIB, teardown::LONG / MIB)], Scalable::open());
    let (peer, at) = scalable.peer();
    scalable.run(0, with(at).tag(1), Transfer::Send(&[Buffer::blank(8)]));
    // SAFETY: the buffer outlives the context.
    teardown::catch_receiving(&peer, || unsafe { scalable.post(0, with(at), Transfer::Send(&data)) });
    let (context, (_, twin)) = (scalable.lanes[0][0].take(), scalable.lanes[0][1].as_ref().unwrap());
    teardown::assert_only_the_close_waits(&peer, context, || (twin.read(), teardown::cycle_region(&scalable.domain)).1);
}

/// As Chapel does. The threads also share the address vector, the regions and a counter, and talk to each other.
fn threads_may_own_contexts_under_thread_domain() {
    const ROUNDS: u64 = 500;
    let (sends, scalable);
    scalable = Scalable::open_as(Config::default());
    sends = Counter::open(&scalable.domain, sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap();
    let own = scalable.addresses.insert(scalable.endpoint.name()).unwrap();
    for (context, _) in scalable.lanes.iter().map(|lane| lane[0].as_ref().unwrap()) {
        context.bind(&sends.object, FI_SEND).unwrap();
    }
    let work = |index: usize| {
        let (next, previous) = (context_of(own, (index + 1) % CONTEXTS), (index + CONTEXTS - 1) % CONTEXTS);
        let [transmits, receives] = scalable.lanes[index].each_ref().map(|lane| &lane.as_ref().unwrap().1);
        for round in 0..ROUNDS {
            let (len, seed) = (mixed_size(round, 15), |index: usize| round << 8 | index as u64);
            let (data, room) = ([Buffer::payload(len, seed(index))], [Buffer::blank(len)]);
            let region = Region::register(&scalable.domain, Buffer::blank(8), FI_REMOTE_WRITE, seed(index), 0).unwrap();
            // SAFETY: both operations end within the round.
            unsafe {
                scalable.post(index, with(ANYONE).tag(round), Transfer::Receive(&room));
                scalable.post(index, with(next).tag(round), Transfer::Send(&data));
            }
            for queue in [receives, transmits] {
                assert_eq!(queue.read_blocking(60_000).unwrap().len(), 1);
            }
            room[0].assert_holds(seed(previous));
            assert!(sends.value() > round);
            drop(region);
        }
    };
    std::thread::scope(|scope| (0..CONTEXTS).for_each(|index| _ = scope.spawn(move || work(index))));
    assert_eq!(sends.value(), ROUNDS * CONTEXTS as u64);
}

fn a_context_closes_alone_and_opens_again() {
    let mut scalable = Scalable::open();
    let (peer, at) = scalable.peer();
    assert_eq!([1, CONTEXTS].map(|index| scalable.context(FI_RECV, index).err()), [Some(FI_EBUSY), Some(FI_EINVAL)]);
    // SAFETY: the close is refused, so the endpoint stays open.
    assert_eq!(status(unsafe { sys::fi_close(scalable.endpoint.object.fid()) }), Err(FI_EBUSY));
    let [dropped, kept] = [(); 2].map(|()| [Buffer::blank(8)]);
    // SAFETY: the buffer outlives the context.
    unsafe { scalable.post(1, with(at), Transfer::Receive(&dropped)) };
    scalable.lanes[1][1] = None;
    peer.run(|peer| peer.send(with(context_of(0, 1)), 8, 1));
    scalable.run(1, with(at), Transfer::Send(&[Buffer::payload(8, 2)]));
    peer.run(|peer| peer.expect(with(0), 8, 2));
    scalable.lanes[1] = [None, Some(scalable.context(FI_RECV, 1).unwrap())];
    scalable.run(1, with(at), Transfer::Receive(&kept));
    kept[0].assert_holds(1);
    assert!(dropped[0].is_blank());
}

fn a_dead_peer_fails_the_sends_of_every_context() {
    let (scalable, data) = (Scalable::open(), [Buffer::blank(4 * MIB)]);
    let ((peer, at), transfer) = (scalable.peer(), Transfer::Send(&data));
    for index in 0..CONTEXTS {
        scalable.run(index, with(at).flags(FI_DELIVERY_COMPLETE), Transfer::Send(&[Buffer::blank(1)]));
        // SAFETY: the operation ends below.
        unsafe { scalable.post(index, with(at), transfer) };
    }
    peer.kill();
    for (_, queue) in (0..CONTEXTS).map(|index| scalable.side(index, transfer)) {
        within(Duration::from_secs(2), "the failure", || queue.read().err() == Some(FI_EAVAIL));
        assert_eq!(queue.read_error().unwrap().context, 1);
    }
}

fn contexts_fit_a_small_stack() {
    // The first call loads the providers.
    Config::default().info().unwrap();
    let scalable = on_small_stack("opening a scalable endpoint", Scalable::open);
    on_small_stack("closing it", || drop(scalable));
}
