//! Message endpoints: making and ending connections, and what travels on them.

use std::os::fd::AsRawFd;
use std::slice::from_ref;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::rdma_faults::with_the_link_cut;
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
        a_remote_vector_may_be_longer_than_the_data,
        a_fenced_write_sends_what_an_earlier_read_has_fetched: verbs,
        a_failed_post_gives_its_own_error: verbs,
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
        every_transfer_works,
        unreported_sends_never_fill_the_queue,
        atomics_on_a_word_work,
        a_wrong_key_gives_an_error,
        a_short_receive_gives_an_error,
        calls_out_of_turn_are_refused,
        connections_leave_nothing_behind: local,
        a_device_refuses_what_it_cannot_do: verbs,
        an_unreachable_address_gives_an_error: verbs,
        a_listener_that_never_answers_gives_an_error: verbs,
        probes_of_a_stopped_peer_show_nowhere: verbs local,
        a_cut_link_ends_the_connection: apart,
        a_cut_link_ends_an_idle_connection: apart,
        a_send_behind_a_probe_learns_of_the_cut: apart,
        without_keepalive_an_idle_connection_outlasts_a_cut: apart,
    ]
}

const CONNECTED_EVENT: Result<u32> = Ok(sys::FI_CONNECTED);
/// The promise holds in real time, however slow the machine.
const NOTICE: Duration = Duration::from_secs(10);

fn data_size(party: &Party) -> usize {
    party.endpoint.option(sys::FI_OPT_CM_DATA_SIZE).unwrap()
}

fn is_iwarp(party: &Party) -> bool {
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

/// Runs our part while the peer makes progress, until it has had a message from us.
fn while_served(party: &Party, peer: &Peer, ours: impl FnOnce()) {
    // On iWARP a message that comes before its receive ends the connection.
    let receive = peer.act(|peer| peer.receive(1));
    let serving = peer.start_bare(move || _ = own_party().expect(receive, 0));
    ours();
    party.send(ANYONE, 1, 0);
    serving.join();
}

/// Each form of send, write and read, inline and not.
pub fn transfer_everything(party: &Party, peer: &Peer) {
    let has_data = party.domain.info.domain().cq_data_size > 0;
    for (seed, call) in
        (1..).zip(Call::ALL).filter(|(_, call)| has_data || !matches!(call, Call::Data | Call::InjectData))
    {
        for len in [0, 64, 20_000].into_iter().filter(|&len| len <= 64 || !call.is_inject()) {
            let (source, request) =
                (party.payload(len, seed), Request { data: 0x0102_0304, ..party.to(ANYONE).call(call) });
            let parts = match call {
                // An empty vector has a descriptor too.
                Call::Vector | Call::Message if party.domain.info.tx().iov_limit > 2 => {
                    vec![source.part(0, len / 4), source.part(0, 0), source.rest(len / 4)]
                }
                _ => vec![source],
            };
            let receive = peer.act(move |peer| peer.receive(len));
            let receiving = peer.start_bare(move || own_party().expect(receive, seed));
            let sent = party.offer(request, Transfer::Send(&parts)).unwrap();
            if !call.is_inject() {
                assert_eq!(party.finish(sent).flags & (FI_MSG | FI_SEND), FI_MSG | FI_SEND);
            }
            let entry = receiving.join();
            let data = (entry.flags & FI_REMOTE_CQ_DATA != 0).then_some(entry.data);
            assert_eq!(data, matches!(call, Call::Data | Call::InjectData).then_some(request.data));
            if len > 0 && Call::BASIC.contains(&call) {
                let window = peer.act(move |peer| peer.window(&peer.memory(len)));
                while_served(party, peer, || {
                    party.finish(
                        party.offer(request.flags(FI_DELIVERY_COMPLETE), Transfer::Write(&parts, &[window])).unwrap(),
                    );
                    parts.iter().for_each(Buffer::clear);
                    party.finish(party.offer(request, Transfer::Read(&parts, &[window])).unwrap());
                });
                Buffer::gather(&parts).assert_holds(seed);
                peer.act(move |peer| peer.exposed(window).assert_holds(seed));
            }
        }
    }
}

fn every_transfer_works() {
    let (party, peer) = connection(CONNECTED);
    transfer_everything(&party, &peer);
}

fn a_remote_vector_may_be_longer_than_the_data() {
    let (party, peer) = connection(CONNECTED);
    let (window, back) = (peer.act(|peer| peer.window(&peer.memory(2000))), [party.memory(1000)]);
    while_served(&party, &peer, || {
        let request = party.to(ANYONE).flags(FI_DELIVERY_COMPLETE);
        party.finish(party.offer(request, Transfer::Write(&[party.payload(1000, 1)], &[window])).unwrap());
        party.finish(party.offer(request, Transfer::Read(&back, &[window])).unwrap());
    });
    back[0].assert_holds(1);
    assert!(peer.act(move |peer| peer.exposed(window).rest(1000).is_blank()));
}

/// The write is short enough to be inline.
fn a_fenced_write_sends_what_an_earlier_read_has_fetched() {
    let (party, peer) = connection(CONNECTED);
    let [from, to] = peer.act(|peer| [peer.payload(16, 1), peer.memory(16)].map(|buffer| peer.window(&buffer)));
    let between = [party.memory(16)];
    while_served(&party, &peer, || {
        let read = party.post(Transfer::Read(&between, &[from]));
        let write = party.offer(party.to(ANYONE).flags(FI_FENCE), Transfer::Write(&between, &[to])).unwrap();
        [read, write].into_iter().for_each(|context| _ = party.finish(context));
    });
    peer.act(move |peer| peer.exposed(to).assert_holds(1));
}

/// Soft-RoCE posts by writing to the device's descriptor, so a post fails while that is a file that cannot be written.
fn a_failed_post_gives_its_own_error() {
    let (listener, mut info) = (Listener::open(CONNECTED), CONNECTED.info());
    info.domain_mut().threading = sys::fi_threading_FI_THREAD_DOMAIN;
    let caller = Party::open(info);
    caller.endpoint.connect(listener.passive.name(), &[]).unwrap();
    let party = Party::accepting(listener.request(&[]), &[]);
    [&caller, &party].iter().for_each(|side| side.expect_event(CONNECTED_EVENT, &[]));
    let is_device = |number: &i32| {
        std::fs::read_link(format!("/proc/self/fd/{number}"))
            .is_ok_and(|path| path.to_string_lossy().contains("/uverbs"))
    };
    let (unwritable, payload) = (std::fs::File::open("/dev/null").unwrap(), [caller.payload(1000, 1)]);
    // SAFETY: each of this process's descriptors is put back before anything else uses it.
    let posted = unsafe {
        let saved: Vec<_> =
            (0..1024).filter(is_device).collect::<Vec<_>>().into_iter().map(|it| (it, libc::dup(it))).collect();
        saved.iter().for_each(|&(number, _)| assert_eq!(libc::dup2(unwritable.as_raw_fd(), number), number));
        let posted = caller.offer(caller.to(ANYONE), Transfer::Send(&payload));
        saved.iter().for_each(|&(number, copy)| assert_eq!((libc::dup2(copy, number), libc::close(copy)), (number, 0)));
        posted
    };
    assert!(posted == Err(Errno(libc::EBADF)) || is_iwarp(&caller) && posted != Err(FI_EIO), "{posted:?}");
}

fn unreported_sends_never_fill_the_queue() {
    let (party, peer) = connection(CONNECTED);
    let count = party.domain.info.tx().size as u64 + 100;
    let receiving = peer.start_bare(move || {
        let peer = own_party();
        for first in (0..count).step_by(100) {
            let receives: Vec<_> = (first..count.min(first + 100)).map(|seed| (peer.receive(8), seed)).collect();
            receives.into_iter().for_each(|(receive, seed)| _ = peer.expect(receive, seed));
        }
    });
    for seed in 0..count {
        party.offer(with(ANYONE).call(Call::Inject), Transfer::Send(&[Buffer::payload(8, seed)])).unwrap();
    }
    receiving.join();
    party.linger();
}

fn atomic<'a>(op: sys::fi_op, [operand, compare, result]: [&'a [Buffer]; 3], target: &'a Window) -> Transfer<'a> {
    let (datatype, target) = (sys::fi_datatype_FI_UINT64, from_ref(target));
    Transfer::Atomic(Atomic { datatype, size: 8, op, operand, compare, result, target })
}

fn atomics_on_a_word_work() {
    let (party, peer) = connection(EndpointKind { caps: FI_MSG | FI_ATOMIC, ..CONNECTED });
    let window = peer.act(|peer| {
        let word = peer.memory(8);
        word.store(0, &40_u64.to_ne_bytes());
        peer.window(&word)
    });
    let (word, result) = (|value: u64| [Buffer::of(&value.to_ne_bytes())], [party.memory(8)]);
    while_served(&party, &peer, || {
        let (two, none) = (word(2), &[][..]);
        party.finish(
            party
                .offer(
                    party.to(ANYONE).flags(FI_DELIVERY_COMPLETE),
                    atomic(sys::fi_op_FI_SUM, [&two, none, none], &window),
                )
                .unwrap(),
        );
        for (call, op, compare, before) in [
            (Call::Plain, sys::fi_op_FI_SUM, none, 42),
            (Call::Vector, sys::fi_op_FI_CSWAP, &word(43)[..], 44),
            (Call::Message, sys::fi_op_FI_CSWAP, &word(44)[..], 44),
            (Call::Message, sys::fi_op_FI_ATOMIC_READ, none, 2),
        ] {
            party.finish(
                party.offer(party.to(ANYONE).call(call), atomic(op, [&two, compare, &result], &window)).unwrap(),
            );
            assert_eq!(result[0].word(), before);
        }
    });
    assert_eq!(peer.act(move |peer| peer.exposed(window).word()), 2);
}

fn a_wrong_key_gives_an_error() {
    let (party, peer) = connection(CONNECTED);
    let window = peer.act(|peer| peer.window(&peer.memory(100)));
    let read = party.post(Transfer::Read(&[party.memory(100)], &[Window { key: window.key ^ 0x5500, ..window }]));
    peer.act(Party::linger);
    let error = party.wait(read).error;
    // iWARP ends the connection without saying why.
    assert!(error == Some(FI_EACCES) || is_iwarp(&party) && error.is_some(), "{error:?}");
    if party.is_on_device() {
        party.expect_end();
        peer.act(Party::expect_end);
    }
}

fn a_short_receive_gives_an_error() {
    let (party, peer) = connection(CONNECTED);
    let (context, window) = party.receive(100);
    let beyond = party.memory(1000);
    peer.act(|peer| peer.wait(peer.post(Transfer::Send(&[peer.payload(1000, 1)]))));
    // The soft devices do not say what was wrong.
    let error = party.wait(context).error;
    assert!(error == Some(FI_ETRUNC) || party.is_on_device() && error.is_some(), "{error:?}");
    assert!(beyond.is_blank());
    if party.is_on_device() { party.expect_end() } else { party.exposed(window).assert_holds(1) }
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

fn a_device_refuses_what_it_cannot_do() {
    let (party, peer) = connection(CONNECTED);
    let (to, small, large) = (party.to(ANYONE), [party.memory(8)], [party.memory(1000)]);
    let window = party.window(&small[0]);
    let halves = [window.part(0, 4), window.part(4, 4)];
    for (request, transfer, error) in [
        (with(ANYONE), Transfer::Send(&large), FI_EINVAL),
        (with(ANYONE), Transfer::Receive(&large), FI_EINVAL),
        (to.call(Call::Inject), Transfer::Send(&large), FI_EMSGSIZE),
        (to.tag(1), Transfer::Send(&small), FI_EOPNOTSUPP),
        (to.flags(FI_MULTI_RECV), Transfer::Receive(&large), FI_EBADFLAGS),
        (to.call(Call::Message), Transfer::Write(&small, &halves), FI_EINVAL),
        (to, Transfer::Write(&small, &[Window { key: 1 << 40, ..window }]), FI_EINVAL),
        (to, atomic(sys::fi_op_FI_PROD, [&small, &[], &[]], &window), FI_EOPNOTSUPP),
    ] {
        assert_eq!(party.offer(request, transfer), Err(error), "{request:?}");
    }
    assert_eq!(party.endpoint.atomic_limit(sys::fi_datatype_FI_UINT32, sys::fi_op_FI_SUM, 0), Err(FI_EOPNOTSUPP));
    assert_eq!(party.endpoint.cancel(8), Err(FI_ENOSYS));
    let counter = Counter::open(&party.domain, sys::fi_wait_obj_FI_WAIT_NONE).unwrap();
    assert_eq!(party.arena.count_with(&counter, FI_REMOTE_WRITE), Err(FI_ENOSYS));
    let mut reordered = CONNECTED.info();
    reordered.tx_mut().msg_order |= FI_ORDER_WAR;
    assert_eq!(Endpoint::open(&party.domain, &reordered).err(), Some(FI_EINVAL));
    while_served(&party, &peer, || {});

    let mut hints = CONNECTED.hints();
    hints.mode = 0;
    let answer = Query::new(&hints).first().unwrap();
    assert_eq!((answer.mode, answer.domain().cq_data_size), (0, 0));
    hints.domain_mut().mr_mode &= !(sys::FI_MR_LOCAL as i32);
    assert_eq!(Query::new(&hints).first().err(), Some(FI_ENODATA));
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

fn a_cut_link_ends_the_connection() {
    let (party, _peer) = connection(CONNECTED);
    with_the_link_cut(|| {
        let (since, send) = (Instant::now(), party.post(Transfer::Send(&[party.payload(1000, 0)])));
        assert_eq!(party.wait(send).error, Some(FI_ETIMEDOUT));
        party.expect_end();
        assert!(since.elapsed() < NOTICE);
    });
}

/// Reads the event queue, which lets probes go out, and finds nothing in it or in the completion queue.
pub fn stay_idle(party: &Party, time: Duration) {
    assert_eq!(party.events.read(time.as_millis() as i32, 0).err(), Some(FI_EAGAIN));
    assert_eq!(party.queue.read().err(), Some(FI_EAGAIN));
}

fn probes_of_a_stopped_peer_show_nowhere() {
    set_parameter("keepalive", 1);
    let (party, peer) = connection(CONNECTED);
    let receive = peer.act(|peer| peer.receive(8));
    peer.pause();
    stay_idle(&party, Duration::from_secs(2));
    peer.resume();
    party.send(ANYONE, 8, 1);
    peer.act(move |peer| _ = peer.expect(receive, 1));
    party.endpoint.shutdown(0).unwrap();
    party.expect_end();
}

fn a_cut_link_ends_an_idle_connection() {
    let (party, _peer) = connection(CONNECTED);
    let (receive, _) = party.receive(8);
    with_the_link_cut(|| {
        let since = Instant::now();
        party.expect_event(Ok(sys::FI_SHUTDOWN), &[]);
        assert!(since.elapsed() < NOTICE);
        assert_eq!(party.wait(receive).error, Some(FI_ECANCELED));
    });
}

fn a_send_behind_a_probe_learns_of_the_cut() {
    set_parameter("keepalive", 50);
    let (party, _peer) = connection(CONNECTED);
    with_the_link_cut(|| {
        stay_idle(&party, Duration::from_millis(500));
        assert_eq!(party.wait(party.post(Transfer::Send(&[party.payload(8, 0)]))).error, Some(FI_ETIMEDOUT));
        party.expect_end();
    });
}

fn without_keepalive_an_idle_connection_outlasts_a_cut() {
    set_parameter("keepalive", 0);
    let (party, peer) = connection(CONNECTED);
    with_the_link_cut(|| stay_idle(&party, NOTICE));
    while_served(&party, &peer, || {});
}
