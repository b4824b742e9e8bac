//! Message endpoints: what travels on a connection.

use std::os::fd::AsRawFd;
use std::slice::from_ref;

use super::connections::{CONNECTED_EVENT, is_iwarp};
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_remote_vector_may_be_longer_than_the_data,
        a_fenced_write_sends_what_an_earlier_read_has_fetched: verbs,
        a_failed_post_gives_its_own_error: verbs,
        every_transfer_works,
        unreported_sends_never_fill_the_queue,
        atomics_on_a_word_work,
        a_wrong_key_gives_an_error,
        a_short_receive_gives_an_error,
        a_device_refuses_what_it_cannot_do: verbs,
    ]
}

/// Runs our part while the peer makes progress, until it has had a message from us.
pub fn while_served(party: &Party, peer: &Peer, ours: impl FnOnce()) {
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
