//! Message endpoints: making and ending connections.

use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        private_data_goes_both_ways,
        a_rejection_carries_its_data,
        a_connection_is_reported_before_its_clients_next_request,
        private_data_that_is_too_long_is_cut,
        a_request_can_be_rejected_after_its_endpoint_is_opened,
        an_old_handle_names_no_other_request,
        a_name_with_no_listener_refuses,
        closing_a_listener_refuses_its_unread_requests,
        an_endpoint_that_never_accepts_refuses,
        a_caller_that_has_gone_gives_one_ending,
        a_killed_peer_gives_one_shutdown,
        both_sides_can_shut_down_at_once,
        a_message_sent_before_a_close_arrives,
        a_close_drops_its_unread_events,
        descriptors_wake_for_requests_messages_and_endings,
        a_descriptor_shows_a_request_before_any_trywait,
        a_request_that_is_peeked_at_and_rejected_ends_once: shm,
        calls_out_of_turn_are_refused,
        connections_leave_nothing_behind: local,
        an_unreachable_address_gives_an_error: verbs,
        a_listener_that_never_answers_gives_an_error: verbs,
    ]
}

pub const CONNECTED_EVENT: Result<u32> = Ok(sys::FI_CONNECTED);
/// The promise holds in real time, however slow the machine.
pub const NOTICE: Duration = Duration::from_secs(10);

fn data_size(party: &Party) -> usize {
    party.endpoint.option(sys::FI_OPT_CM_DATA_SIZE).unwrap()
}

pub fn is_iwarp(party: &Party) -> bool {
    party.domain.info.endpoint().protocol == sys::FI_PROTO_IWARP
}

fn private_data_goes_both_ways() {
    let listener = Listener::open(CONNECTED);
    let caller = Party::open(CONNECTED.info());
    let [asked, answered] = [1, 2].map(|seed| Buffer::payload(data_size(&caller), seed).to_vec());
    caller.endpoint.connect(listener.passive.name(), &asked).unwrap();
    let party = Party::accepting(listener.request(&asked), &answered);
    // Data that has no room is cut off.
    let event = caller.events.read(30_000, 7).unwrap();
    assert_eq!((event.kind, &event.data[..]), (CONNECTED_EVENT, &answered[..7]));
    party.expect_event(CONNECTED_EVENT, &[]);
    assert_eq!(party.endpoint.peer(), Ok(caller.endpoint.name()));
    assert_eq!(caller.endpoint.peer(), Ok(party.endpoint.name()));
}

fn a_connection_is_reported_before_its_clients_next_request() {
    let listener = Listener::open(CONNECTED);
    let (name, peer) = (listener.passive.name(), Peer::spawn());
    let call = move || keep_party(Party::calling(CONNECTED, name, &[]));
    peer.run_bare(call);
    let request = listener.request(&[]);
    let endpoint = Endpoint::open(&listener.domain, &request).unwrap();
    let queue =
        Queue::open(&listener.domain, sys::fi_cq_format_FI_CQ_FORMAT_DATA, sys::fi_wait_obj_FI_WAIT_NONE, 0).unwrap();
    endpoint.bind(&listener.events.object, 0).and_then(|()| endpoint.bind(&queue.object, FI_SEND | FI_RECV)).unwrap();
    endpoint.accept(&[]).unwrap();
    peer.run_bare(move || {
        own_party().expect_event(Ok(sys::FI_CONNECTED), &[]);
        std::mem::forget(own_party());
        call();
        own_party().expect_no_event();
    });
    let kinds = [(); 2].map(|()| listener.events.read(30_000, DATA_ROOM).unwrap().kind);
    assert_eq!(kinds, [Ok(sys::FI_CONNECTED), Ok(sys::FI_CONNREQ)]);
    drop(endpoint);
}

fn a_rejection_carries_its_data() {
    let listener = Listener::open(CONNECTED);
    let caller = Party::calling(CONNECTED, listener.passive.name(), b"please");
    let (receive, request) = (caller.receive(8), listener.request(b"please"));
    let reason = Buffer::payload(data_size(&caller), 1).to_vec();
    listener.passive.reject(&request, &reason).unwrap();
    assert_eq!(listener.passive.reject(&request, &[]), Err(FI_EINVAL));
    assert_eq!(Endpoint::open(&listener.domain, &request).err(), Some(FI_EINVAL));
    caller.expect_event(Err(FI_ECONNREFUSED), &reason);
    assert_eq!(caller.wait(receive.0).error, Some(FI_ECANCELED));
    caller.expect_no_event();
}

fn private_data_that_is_too_long_is_cut() {
    let (listener, long) = (Listener::open(CONNECTED), Buffer::payload(DATA_ROOM, 1).to_vec());
    let caller = Party::calling(CONNECTED, listener.passive.name(), &long);
    let cut = &long[..data_size(&caller)];
    let _party = Party::accepting(listener.request(cut), &long);
    caller.expect_event(CONNECTED_EVENT, cut);
    let caller = Party::calling(CONNECTED, listener.passive.name(), &[]);
    listener.passive.reject(&listener.request(&[]), &long).unwrap();
    caller.expect_event(Err(FI_ECONNREFUSED), cut);
}

fn a_request_can_be_rejected_after_its_endpoint_is_opened() {
    let listener = Listener::open(CONNECTED);
    for is_enabled in [false, true] {
        let caller = Party::calling(CONNECTED, listener.passive.name(), &[]);
        let party = if is_enabled { Party::open } else { Party::prepare }(listener.request(&[]));
        let receive = is_enabled.then(|| party.receive(8).0);
        listener.passive.reject(&party.domain.info, b"no").unwrap();
        caller.expect_event(Err(FI_ECONNREFUSED), b"no");
        assert!(receive.is_none_or(|receive| party.wait(receive).error == Some(FI_ECANCELED)));
        assert_eq!(party.endpoint.accept(&[]), Err(FI_EOPBADSTATE));
        party.expect_no_event();
    }
}

fn an_old_handle_names_no_other_request() {
    let listener = Listener::open(CONNECTED);
    let call = || (Party::calling(CONNECTED, listener.passive.name(), &[]), listener.request(&[]));
    let [(_first, closed), (_second, rejected), (third, accepted)] = [(); 3].map(|()| call());
    drop(Endpoint::open(&listener.domain, &closed).unwrap());
    listener.passive.reject(&rejected, &[]).unwrap();
    let party = Party::accepting(accepted, &[]);
    [&third, &party].iter().for_each(|side| side.expect_event(CONNECTED_EVENT, &[]));

    let later = [(); 3].map(|()| call());
    for (old, answer) in [(&closed, Ok(())), (&rejected, Err(FI_EINVAL)), (&party.domain.info, Err(FI_EINVAL))] {
        assert!(later.iter().all(|(_, request)| request.handle != old.handle));
        // SAFETY: the handle stays readable, and the core follows it to print the info.
        unsafe {
            assert_eq!((*old.handle).fclass, sys::FI_CLASS_CONNREQ as usize);
            assert!(text(sys::fi_tostr(old.raw().cast(), sys::fi_type_FI_TYPE_INFO)).contains("FI_EP_MSG"));
        }
        assert_eq!(listener.passive.reject(old, &[]), answer);
    }
    later.iter().map(|(caller, _)| caller).chain([&third]).for_each(Party::expect_no_event);
}

fn a_name_with_no_listener_refuses() {
    let name = Listener::open(CONNECTED).passive.name();
    Party::calling(CONNECTED, name, &[]).expect_event(Err(FI_ECONNREFUSED), &[]);
}

fn closing_a_listener_refuses_its_unread_requests() {
    let Listener { passive, events, domain: _domain } = Listener::open(CONNECTED);
    let caller = Party::calling(CONNECTED, passive.name(), &[]);
    caller.expect_no_event();
    drop(passive);
    caller.expect_event(Err(FI_ECONNREFUSED), &[]);
    assert_eq!(events.read(0, 0).err(), Some(FI_EAGAIN));
}

fn an_endpoint_that_never_accepts_refuses() {
    let listener = Listener::open(CONNECTED);
    let caller = Party::calling(CONNECTED, listener.passive.name(), &[]);
    drop(Party::open(listener.request(&[])));
    caller.expect_event(Err(FI_ECONNREFUSED), &[]);
}

fn a_caller_that_has_gone_gives_one_ending() {
    let listener = Listener::open(CONNECTED);
    let caller = Party::calling(CONNECTED, listener.passive.name(), &[]);
    let request = listener.request(&[]);
    drop(caller);
    let party = Party::prepare(request);
    // A device makes no queue pair for a request that it knows to be dead.
    match party.endpoint.enable().and_then(|()| party.endpoint.accept(&[])) {
        Ok(()) => assert!(party.event().kind.is_err()),
        Err(error) => assert!(party.is_on_device() && error == Errno(libc::ECONNRESET), "{error:?}"),
    }
    party.expect_no_event();
}

fn a_killed_peer_gives_one_shutdown() {
    let (party, peer) = connection(CONNECTED);
    // The peer has no receive for it.
    let send = party.post(Transfer::Send(&[party.payload(500_000, 0)]));
    let receives = [party.receive(8), party.receive(8)];
    peer.kill();
    let since = Instant::now();
    party.expect_end();
    assert!(since.elapsed() < NOTICE);
    // On iWARP a send is complete once TCP has taken it.
    assert!(party.wait(send).error.is_some() || is_iwarp(&party));
    for (context, _) in receives.into_iter().chain([party.receive(8)]) {
        assert_eq!(party.wait(context).error, Some(FI_ECANCELED));
    }
    assert_eq!(party.offer(party.to(ANYONE), Transfer::Send(&[party.memory(8)])), Err(FI_ENOTCONN));
    party.endpoint.shutdown(0).unwrap();
    party.expect_no_event();
}

fn both_sides_can_shut_down_at_once() {
    let shut_down = |party: &Party| {
        party.receive(8);
        // The peer may have been first.
        _ = party.offer(party.to(ANYONE), Transfer::Send(&[party.payload(100_000, 0)]));
        party.endpoint.shutdown(0).unwrap();
        party.expect_end();
    };
    for _ in 0..3 {
        let (party, peer) = connection(CONNECTED);
        let theirs = peer.start_bare(move || shut_down(&own_party()));
        shut_down(&party);
        theirs.join();
        peer.close_party();
    }
}

fn a_message_sent_before_a_close_arrives() {
    let (party, peer) = connection(CONNECTED);
    let (first, second) = (party.receive(1000), party.receive(1000));
    peer.act(|peer| peer.send(ANYONE, 1000, 1));
    peer.close_party();
    party.expect_end();
    party.expect(first, 1);
    assert_eq!(party.wait(second.0).error, Some(FI_ECANCELED));
}

fn a_close_drops_its_unread_events() {
    let (party, peer) = connection(CONNECTED);
    party.endpoint.shutdown(0).unwrap();
    peer.act(Party::expect_end);
    drop(party.endpoint);
    assert_eq!(party.events.read(50, 0).err(), Some(FI_EAGAIN));
}

/// The descriptor is quiet before the action, and readable after it.
pub fn assert_wakes<T>(domain: &Domain, object: &Fid<T>, action: impl FnOnce()) {
    // SAFETY: it is open for as long as the object.
    let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(object.wait_descriptor().unwrap()) };
    let is_readable = |millis: u16| poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], millis) == Ok(1);
    until("a quiet descriptor", || (domain.try_wait(object).is_ok() && !is_readable(20)).then_some(()));
    action();
    assert!(is_readable(30_000));
}

fn a_descriptor_shows_a_request_before_any_trywait() {
    let listener = Listener::open(CONNECTED);
    // SAFETY: it is open for as long as the queue.
    let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(listener.events.object.wait_descriptor().unwrap()) };
    let caller = Party::calling(CONNECTED, listener.passive.name(), &[]);
    caller.expect_no_event();
    assert_eq!(poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], 10_000_u16), Ok(1));
    listener.request(&[]);
}

fn a_request_that_is_peeked_at_and_rejected_ends_once() {
    let Listener { passive, events, domain: _domain } = Listener::open(CONNECTED);
    let _caller = Party::calling(CONNECTED, passive.name(), &[]);
    let (mut kind, mut entry) = (0, sys::fi_eq_cm_entry::default());
    // SAFETY: there is room for the entry, whose info lives as long as the event.
    unsafe {
        let (to, room) = ((&raw mut entry).cast(), size_of_val(&entry));
        check(sys::fi_eq_sread(events.object.raw(), &mut kind, to, room, 30_000, FI_PEEK)).unwrap();
        status(sys::fi_reject(passive.object.raw(), (*entry.info).handle, std::ptr::null(), 0)).unwrap();
    }
    drop(passive);
    // Enough requests for handles to be used again, of which the last few are always unanswered.
    let (listener, mut open) = (Listener::open(CONNECTED), Vec::<(Party, Info)>::new());
    for _ in 0..300 {
        let (caller, request) = (Party::calling(CONNECTED, listener.passive.name(), &[]), listener.request(&[]));
        assert!(open.iter().all(|(_, other)| other.handle != request.handle), "two requests share a handle");
        open.push((caller, request));
        if open.len() > 3 {
            listener.passive.reject(&open.remove(0).1, &[]).unwrap();
        }
    }
}

fn descriptors_wake_for_requests_messages_and_endings() {
    let (listener, caller) = (Listener::open(CONNECTED), Party::open(CONNECTED.info()));
    assert_wakes(&listener.domain, &listener.events.object, || {
        caller.endpoint.connect(listener.passive.name(), &[]).unwrap();
        caller.expect_no_event();
    });
    let (party, peer) = connection(CONNECTED);
    let receive = party.receive(100);
    assert_wakes(&party.domain, &party.queue.object, || peer.act(|peer| peer.send(ANYONE, 100, 1)));
    party.expect(receive, 1);
    assert_wakes(&party.domain, &party.events.object, || peer.kill());
    party.expect_end();
}

fn calls_out_of_turn_are_refused() {
    let (listener, party) = (Listener::open(CONNECTED), Party::open(CONNECTED.info()));
    let (endpoint, name) = (&party.endpoint, listener.passive.name());
    assert_eq!(party.offer(party.to(ANYONE), Transfer::Send(&[party.memory(8)])), Err(FI_ENOTCONN));
    assert_eq!((endpoint.shutdown(0), endpoint.peer().err()), (Err(FI_ENOTCONN), Some(FI_ENOTCONN)));
    assert_eq!((endpoint.accept(&[]), endpoint.set_name(name)), (Err(FI_EOPBADSTATE), Err(FI_EOPBADSTATE)));
    assert_eq!(endpoint.connect(Name { bytes: [0; 128], ..name }, &[]), Err(FI_EINVAL));
    endpoint.connect(name, &[]).unwrap();
    assert_eq!((endpoint.connect(name, &[]), endpoint.shutdown(1)), (Err(FI_EOPBADSTATE), Err(FI_EBADFLAGS)));

    let no_events = Err(Errno(sys::FI_ENOEQ as i32));
    assert_eq!(Endpoint::open(&party.domain, &party.domain.info).unwrap().connect(name, &[]), no_events);
    let second = Passive::open(&listener.domain).unwrap();
    assert_eq!((second.listen(), second.set_name(name)), (no_events, Err(FI_EADDRINUSE)));
    assert_eq!(listener.passive.set_name(name), Err(FI_EOPBADSTATE));
    assert_eq!(listener.passive.reject(&listener.domain.info, &[]), Err(FI_EINVAL));

    let unconnected = Node::open(Config::default());
    assert_eq!(unconnected.endpoint.connect(name, &[]), Err(FI_ENOSYS));
    assert_eq!(Passive::open(&unconnected.domain).err(), Some(FI_EINVAL));
}

fn connections_leave_nothing_behind() {
    let listener = Listener::open(CONNECTED);
    let round = || {
        let caller = Party::calling(CONNECTED, listener.passive.name(), &[]);
        let party = Party::accepting(listener.request(&[]), &[]);
        [&caller, &party].iter().for_each(|side| side.expect_event(CONNECTED_EVENT, &[]));
    };
    round();
    let before = host::entries("/proc/self/fd").len();
    (0..10).for_each(|_| round());
    assert_eq!(host::entries("/proc/self/fd").len(), before);
}

fn an_unreachable_address_gives_an_error() {
    let vacant = std::env::var("VM_VACANT").expect("an address on the guests' network that nobody has");
    let (party, name, since) = (Party::open(CONNECTED.info()), CONNECTED.resolve(&vacant, 9), Instant::now());
    party.endpoint.connect(name, &[]).unwrap();
    assert!(matches!(party.event().kind, Err(Errno(libc::EHOSTUNREACH | libc::ETIMEDOUT))));
    assert!(since.elapsed() < NOTICE);
}

fn a_listener_that_never_answers_gives_an_error() {
    set_parameter("connect_timeout", 300);
    let listener = Listener::open(CONNECTED);
    Party::calling(CONNECTED, listener.passive.name(), &[]).expect_event(Err(FI_ETIMEDOUT), &[]);
}
