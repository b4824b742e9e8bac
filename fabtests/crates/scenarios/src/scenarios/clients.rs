//! What programs rely on that cannot be installed here: Sandia OpenSHMEM and Mercury. Chapel's is in `contexts.rs`.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::manual::shared_transmits;
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        counters_and_a_shared_transmit_context_can_follow_enable,
        a_late_counter_of_remote_writes_misses_none,
        a_third_process_finds_what_a_write_counter_has_counted: each_path,
        an_rdm_descriptor_leaves_three_levels_of_epoll,
        a_connections_descriptors_leave_three_levels_of_epoll: beyond_rdm,
        a_datagram_descriptor_leaves_three_levels_of_epoll: beyond_rdm,
        a_descriptor_under_ofi_rxm_leaves_three_levels_of_epoll: beyond_rdm local,
        the_header_has_the_protocol_and_the_address_format,
    ]
}

/// As Sandia OpenSHMEM sets its endpoint up. The counters are the node's attachment, for writes and for reads.
fn open_as_openshmem() -> std::sync::Arc<Node> {
    let node = Node::open(Config::default());
    let context = shared_transmits(&node.domain, Default::default()).unwrap();
    let counters = [(); 2].map(|()| Counter::open(&node.domain, sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap());
    node.endpoint.bind(&context, 0).unwrap();
    node.endpoint.bind(&counters[0].object, FI_WRITE).unwrap();
    node.endpoint.bind(&counters[1].object, FI_READ).unwrap();
    node.attach(Late { counters, _context: context });
    node
}

struct Late {
    counters: [Counter; 2],
    _context: Fid<sys::fid_stx>,
}

fn counters_and_a_shared_transmit_context_can_follow_enable() {
    let node = open_as_openshmem();
    let (peer, [writes, reads]) = (Peer::of(&node, Config::default()), &node.attached::<Late>().counters);
    for (count, len) in (1..).zip([8, 4000, LARGE]) {
        let window = peer.run(move |peer| peer.expose(Buffer::blank(len)));
        // Only the waits on the counters make progress here.
        node.write(with(peer.at), window, count);
        writes.wait(count, 60_000).unwrap();
        let read = node.read(with(peer.at), window);
        reads.wait(count, 60_000).unwrap();
        node.finish(read).memory().assert_holds(count);
    }
    assert_eq!([writes.value(), reads.value()], [3, 3]);
    assert_eq!(node.endpoint.bind(&reads.object, FI_WRITE), Err(FI_EINVAL));
}

fn a_late_counter_of_remote_writes_misses_none() {
    let node = Node::open(Config::default().and_caps(FI_RMA_EVENT));
    node.attach(Counter::open(&node.domain, sys::fi_wait_obj_FI_WAIT_UNSPEC).unwrap());
    let counter = node.attached::<Counter>();
    node.endpoint.bind(&counter.object, FI_REMOTE_WRITE).unwrap();
    let peer = Peer::of(&node, Config::default());
    for (count, len) in (1..).zip([8, 20_000, LARGE, LARGE]) {
        let window = node.expose(Buffer::blank(len));
        let writer = peer.start(move |node| drop(node.finish(node.write(with(peer.home), window, count))));
        counter.wait(count, 60_000).unwrap();
        node.exposed(window).assert_holds(count);
        writer.join();
    }
    assert_eq!(counter.value(), 4);
}

/// `shmem_quiet` is a wait on the write counter. The target makes progress only now and then, so a count that comes too
/// early lets the reader's request overtake the data, or go straight to the memory.
fn a_third_process_finds_what_a_write_counter_has_counted() {
    let node = open_as_openshmem();
    let [target, reader] = [(); 2].map(|()| Peer::of(&node, Config::default()));
    let (writes, name) = (&node.attached::<Late>().counters[0], target.name());
    let (at, window) =
        (reader.run(move |peer| peer.insert(name)), target.run(|peer| peer.expose(Buffer::blank(LARGE))));
    converse(&node, &target, 8);
    reader.run(move |peer| drop(peer.finish(peer.read(with(at), window))));
    let lengths = [8, 8, 40, 700, 4000, 20_000, 300_000, LARGE].into_iter().cycle().take(48);
    for (count, len) in (1..).zip(lengths) {
        let part = window.part(0, len);
        let computing = target.start_bare(|| std::thread::sleep(std::time::Duration::from_millis(10)));
        let call = if len <= 40 && count % 2 == 0 { Call::Inject } else { Call::Plain };
        node.write(Request { call, ..with(target.at) }, part, count);
        writes.wait(count, 60_000).unwrap();
        // The target's own loads are the earliest that anybody could look.
        computing.join();
        target.run(move |peer| peer.exposed(part).assert_holds(count));
        reader
            .run(move |peer| peer.finish(peer.read(with(at), window.part(0, len.max(8)))).memory().assert_holds(count));
    }
    // With the target held, the count must not move unless the data is there.
    target.run(|peer| peer.hold());
    let (part, counted) = (window.part(0, 8), writes.value());
    node.write(with(target.at), part, 99);
    if writes.wait(counted + 1, 200).is_ok() {
        target.run(move |peer| peer.exposed(part).assert_holds(99));
    }
    target.run(|peer| peer.release());
    node.finish_all();
}

/// A descriptor inside three sets, each in the next. Mercury makes them before its first transfer.
struct Nest([Epoll; 3]);

impl Nest {
    fn around<T>(object: &Fid<T>) -> Self {
        let sets = [(); 3].map(|()| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap());
        // SAFETY: the object is open.
        let descriptor = unsafe { BorrowedFd::borrow_raw(object.wait_descriptor().unwrap()) };
        for (set, member) in sets.iter().zip([descriptor, sets[0].0.as_fd(), sets[1].0.as_fd()]) {
            set.add(member, EpollEvent::new(EpollFlags::EPOLLIN, 0)).unwrap();
        }
        Self(sets)
    }

    /// Makes progress only when `fi_trywait` or the outermost set says so.
    fn wait_for<T, R>(&self, (domain, object): (&Domain, &Fid<T>), mut look: impl FnMut() -> Option<R>) -> R {
        loop {
            if let Some(found) = look() {
                return found;
            } else if domain.try_wait(object).is_ok() {
                assert_eq!(self.0[2].wait(&mut [EpollEvent::empty()], 60_000_u16), Ok(1), "nothing woke the set");
            }
        }
    }

    /// Sleeps until the party's receive has ended.
    fn expect(&self, party: &Party, receive: (u64, Window), seed: u64) {
        self.wait_for((&party.domain, &party.queue.object), || party.has_ended(receive.0).then_some(()));
        party.expect(receive, seed);
    }
}

fn later() {
    std::thread::sleep(std::time::Duration::from_millis(100));
}

fn an_rdm_descriptor_leaves_three_levels_of_epoll() {
    let node = Node::open(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..Config::default() });
    let (nest, peer) = (Nest::around(&node.queue.object), Peer::of(&node, Config::default()));
    for len in [8, LARGE, 8] {
        let receive = node.receive(with(ANYONE), len);
        let sender = peer.start(move |node| (later(), drop(node.finish(node.send(with(peer.home), len, 1)))));
        nest.wait_for((&node.domain, &node.queue.object), || (node.poll(), node.take(receive)).1).holds(len, 1);
        sender.join();
    }
    exercise(&node, &peer);
}

fn a_connections_descriptors_leave_three_levels_of_epoll() {
    let event = |nest: &Nest, domain: &Domain, events: &Events| {
        nest.wait_for((domain, &events.object), || events.read(0, DATA_ROOM).ok())
    };
    let listener = Listener::open(CONNECTED);
    let (nest, name) = (Nest::around(&listener.events.object), listener.passive.name());
    let peer = Peer::with_party(CONNECTED, || Party::open(CONNECTED.info()));
    let caller = peer.start_bare(move || {
        later();
        own_party().endpoint.connect(name, &[]).unwrap();
        own_party().expect_event(Ok(sys::FI_CONNECTED), &[]);
        later();
        own_party().send(ANYONE, 100, 1);
    });
    let party = Party::open(event(&nest, &listener.domain, &listener.events).info.unwrap());
    let (events, queue, receive) =
        (Nest::around(&party.events.object), Nest::around(&party.queue.object), party.receive(100));
    party.endpoint.accept(&[]).unwrap();
    assert_eq!(event(&events, &party.domain, &party.events).kind, Ok(sys::FI_CONNECTED));
    queue.expect(&party, receive, 1);
    caller.join();
    peer.close_party();
    assert_eq!(event(&events, &party.domain, &party.events).kind, Ok(sys::FI_SHUTDOWN));
}

fn exchange_in_a_nest(kind: EndpointKind) {
    let party = Party::open(kind.info());
    let (nest, name) = (Nest::around(&party.queue.object), party.endpoint.name());
    let peer = Peer::with_party(kind, move || Party::open(kind.info()));
    let at = party.addresses.as_ref().unwrap().insert(peer.act(|peer| peer.endpoint.name())).unwrap();
    let receive = party.receive(100);
    let echo = peer.start_bare(move || {
        let (peer, receive) = (own_party(), own_party().receive(100));
        later();
        peer.send(peer.addresses.as_ref().unwrap().insert(name).unwrap(), 100, 1);
        peer.expect(receive, 2);
    });
    nest.expect(&party, receive, 1);
    party.send(at, 100, 2);
    until("the peer's receive", || (party.poll(), echo.is_done().then_some(())).1);
    echo.join();
}

fn a_datagram_descriptor_leaves_three_levels_of_epoll() {
    exchange_in_a_nest(DATAGRAM);
}

fn a_descriptor_under_ofi_rxm_leaves_three_levels_of_epoll() {
    let layered = ["weft;ofi_rxm", "weft_shm;ofi_rxm", "weft_verbs;ofi_rxm", "verbs;ofi_rxm", "shm;ofi_rxm"];
    let provider = layered.into_iter().find(|name| name.strip_suffix(";ofi_rxm") == Some(&SETTINGS.provider));
    set_parameter("allow_layering", 1);
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var("FI_PROVIDER", provider.unwrap()) };
    exchange_in_a_nest(EndpointKind { endpoint: sys::fi_ep_type_FI_EP_RDM, provider, ..DATAGRAM });
}

/// Mercury's table of providers has a column for each.
fn the_header_has_the_protocol_and_the_address_format() {
    let header = include_str!("../../../../../include/rdma/fi_ext_weft.h");
    let defined = |name: &str| {
        let text = header.lines().find_map(|line| line.strip_prefix(&format!("#define {name} "))).unwrap();
        text.strip_prefix("0x")
            .map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex.trim_end_matches('U'), 16))
            .unwrap()
    };
    let mut hints = Config::default().hints();
    (hints.addr_format, hints.endpoint_mut().protocol) = (defined("FI_WEFT_ADDR_FORMAT"), defined("FI_WEFT_PROTOCOL"));
    let info = Query::new(&hints).first().unwrap();
    assert_eq!((info.addr_format, info.endpoint().protocol), (hints.addr_format, hints.endpoint().protocol));
    let node = Node::open_in(&Domain::open(info).unwrap(), Config::default());
    assert_eq!(node.name().len, defined("FI_WEFT_ADDR_SIZE") as usize);
}
