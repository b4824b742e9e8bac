//! Bad input gets the manual's error code and a warning, and the endpoint goes on working.

use crate::fabric::*;
use crate::harness::*;
use std::ptr::{null, null_mut};

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        an_unknown_address_is_refused,
        too_many_vectors_are_refused,
        an_oversized_inject_is_refused,
        an_oversized_message_is_refused,
        unknown_flags_are_refused,
        null_pointers_are_refused,
        transfers_before_enable_are_refused,
        enable_needs_its_bindings,
        every_step_of_set_up_can_be_the_last,
        unknown_options_and_attributes_are_refused,
        a_malformed_parameter_gives_a_warning_and_the_default: shm,
    ]
}

fn refused<T>(codes: &[Errno], call: impl FnOnce() -> Result<T>) {
    let (error, warnings) = host::warnings(|| call().err());
    assert!(error.is_some_and(|error| codes.contains(&error)), "got {error:?} in place of one of {codes:?}");
    assert!(!warnings.is_empty(), "no warning gives the cause of {error:?}");
}

/// A send, a receive, a write and a read.
fn transfers<'a>(local: &'a [Buffer], remote: &'a [Window]) -> [Transfer<'a>; 4] {
    [Transfer::Send(local), Transfer::Receive(local), Transfer::Write(local, remote), Transfer::Read(local, remote)]
}

/// Gives `misuse` a node, its peer's address and a large window there. Afterwards nothing may have happened.
fn survives(misuse: impl FnOnce(&Node, Address, Window)) {
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| peer.expose(Buffer::blank(MIB)));
    misuse(&node, peer.at, window);
    converse(&node, &peer, 100);
    assert_eq!(node.finish_all(), 0);
    assert!(peer.run(move |peer| peer.exposed(window).is_blank()));
}

fn an_unknown_address_is_refused() {
    survives(|node, at, window| {
        let (local, remote) = ([Buffer::blank(8)], [window.part(0, 8)]);
        for address in [at + 1, 1 << 40, ANYONE - 1] {
            for transfer in transfers(&local, &remote) {
                refused(&[FI_EINVAL], || node.try_post(with(address), transfer));
            }
            refused(&[FI_EINVAL], || node.offer_add(with(address), window, 1, false));
            refused(&[FI_EINVAL], || node.try_flush(address, Flush::Local));
        }
        refused(&[FI_EINVAL], || node.try_post(with(ANYONE).tag(1), Transfer::Send(&local)));
    });
}

fn too_many_vectors_are_refused() {
    survives(|node, at, window| {
        let count = 1 + node.info().tx().iov_limit.max(node.info().rx().iov_limit);
        let (local, remote) = (vec![Buffer::blank(1); count], [window.part(0, count)]);
        for call in [Call::Vector, Call::Message] {
            for transfer in transfers(&local, &remote) {
                refused(&[FI_EINVAL], || node.try_post(with(at).call(call), transfer));
            }
        }
        let remote = vec![window.part(0, 1); node.info().tx().rma_iov_limit + 1];
        refused(&[FI_EINVAL], || {
            node.try_post(with(at).flags(0), Transfer::Write(&[Buffer::blank(remote.len())], &remote))
        });
    });
}

fn an_oversized_inject_is_refused() {
    survives(|node, at, window| {
        let len = node.info().tx().inject_size + 1;
        let (local, remote) = ([Buffer::payload(len, 1)], [window.part(0, len)]);
        for request in [with(at).call(Call::Inject), with(at).call(Call::InjectData), with(at).flags(FI_INJECT)] {
            refused(&[FI_EMSGSIZE, FI_EINVAL], || node.try_post(request, Transfer::Send(&local)));
            refused(&[FI_EMSGSIZE, FI_EINVAL], || node.try_post(request.tag(1), Transfer::Send(&local)));
            refused(&[FI_EMSGSIZE, FI_EINVAL], || node.try_post(request, Transfer::Write(&local, &remote)));
        }
    });
}

fn an_oversized_message_is_refused() {
    survives(|node, at, Window { address, key, .. }| {
        let (ep, buffer) = (node.endpoint.object.raw(), Buffer::blank(8));
        let (from, len) = (buffer.pointer(), node.info().endpoint().max_msg_size + 1);
        let wrapping = [libc::iovec { iov_base: from, iov_len: 1 << 63 }; 2];
        // SAFETY: the lengths are false, and have to be refused before anything is read.
        unsafe {
            refused(&[FI_EMSGSIZE], || status(sys::fi_send(ep, from, len, null_mut(), at, null_mut())));
            refused(&[FI_EMSGSIZE], || status(sys::fi_write(ep, from, len, null_mut(), at, address, key, null_mut())));
            refused(&[FI_EMSGSIZE, FI_EINVAL], || {
                status(sys::fi_sendv(ep, wrapping.as_ptr(), null_mut(), 2, at, null_mut()))
            });
        }
    });
}

fn unknown_flags_are_refused() {
    survives(|node, at, window| {
        let (local, remote) = ([Buffer::blank(8)], [window.part(0, 8)]);
        for transfer in transfers(&local, &remote) {
            refused(&[FI_EBADFLAGS, FI_EINVAL], || node.try_post(with(at).flags(1 << 39), transfer));
        }
        refused(&[FI_EINVAL], || node.endpoint.flush(at, 0, 1));
        let unclaimed = with(ANYONE).tag(1).flags(FI_CLAIM);
        refused(&[FI_EINVAL, FI_ENOMSG], || node.try_post_as(Op::with_storage(), unclaimed, Transfer::Receive(&local)));
    });
}

fn null_pointers_are_refused() {
    survives(|node, at, _| {
        let (ep, domain, none) = (node.endpoint.object.raw(), node.domain.object.raw(), null_mut());
        // SAFETY: each call has a null pointer that it has to notice.
        let calls: [&dyn Fn() -> isize; 12] = unsafe {
            [
                &|| sys::fi_send(ep, null(), 8, none, at, none),
                &|| sys::fi_recv(ep, none, 8, none, ANYONE, none),
                &|| sys::fi_sendv(ep, null(), null_mut(), 1, at, none),
                &|| sys::fi_sendmsg(ep, null(), 0),
                &|| sys::fi_trecvmsg(ep, null(), 0),
                &|| sys::fi_writemsg(ep, null(), 0),
                &|| sys::fi_atomicmsg(ep, null(), 0),
                &|| sys::fi_getname(ep.cast(), none, null_mut()) as isize,
                &|| sys::fi_cq_readerr(node.queue.object.raw(), null_mut(), 0),
                &|| sys::fi_av_insert(node.addresses.object.raw(), null(), 1, null_mut(), 0, none) as isize,
                &|| sys::fi_endpoint(domain, null_mut(), &mut null_mut(), none) as isize,
                &|| sys::fi_cq_open(domain, &mut Default::default(), null_mut(), none) as isize,
            ]
        };
        for (index, call) in calls.into_iter().enumerate() {
            println!("call {index}");
            refused(&[FI_EINVAL], || status(call()));
        }
    });
}

fn transfers_before_enable_are_refused() {
    let (config, other) = (Config::default(), Node::open(Config::default()));
    let node = Node::prepare(&config.domain().unwrap(), config).unwrap();
    let (at, local, remote) = (node.insert(other.name()), [Buffer::blank(8)], [other.expose(Buffer::blank(8))]);
    for transfer in transfers(&local, &remote) {
        refused(&[FI_EOPBADSTATE], || node.try_post(with(at), transfer));
    }
    refused(&[FI_EOPBADSTATE], || node.try_flush(at, Flush::Local));
    let node = node.enable().unwrap();
    refused(&[FI_EOPBADSTATE], || node.endpoint.bind(&node.queue.object, FI_SEND));
    node.send(with(at), 8, 1);
    other.expect(with(ANYONE), 8, 1);
}

fn parts(domain: &std::sync::Arc<Domain>) -> (AddressVector, Queue) {
    let Config { av_type, format, wait, .. } = Config::default();
    (AddressVector::open(domain, av_type).unwrap(), Queue::open(domain, format, wait, 0).unwrap())
}

fn enable_needs_its_bindings() {
    let domain = Config::default().domain().unwrap();
    let (addresses, queue) = parts(&domain);
    let [first, second] = [0, 1].map(|_| Endpoint::open(&domain, &domain.info).unwrap());
    first.bind(&addresses.object, 0).unwrap();
    refused(&[FI_ENOCQ], || first.enable());
    refused(&[FI_EINVAL], || first.bind(&domain.fabric, 0));
    second.bind(&queue.object, FI_SEND | FI_RECV).unwrap();
    refused(&[FI_ENOAV], || second.enable());
    refused(&[FI_EINVAL], || second.bind(&queue.object, FI_SEND));
    second.bind(&addresses.object, 0).unwrap();
    second.enable().unwrap();

    first.bind(&queue.object, FI_SEND).and(first.enable()).unwrap();
    // SAFETY: the receive is empty.
    refused(&[FI_ENOCQ], || {
        status(unsafe { sys::fi_recv(first.object.raw(), null_mut(), 0, null_mut(), ANYONE, null_mut()) })
    });
}

fn every_step_of_set_up_can_be_the_last() {
    drop(Node::open(Config::default()));
    let usage = host::Usage::now();
    for steps in 0..=4 {
        let domain = Config::default().domain().unwrap();
        let (addresses, queue) = parts(&domain);
        let endpoint = Endpoint::open(&domain, &domain.info).unwrap();
        let all: [&dyn Fn() -> Result<()>; 4] = [
            &|| endpoint.set_option(sys::FI_OPT_MIN_MULTI_RECV, 100),
            &|| endpoint.bind(&queue.object, FI_SEND),
            &|| endpoint.bind(&addresses.object, 0),
            &|| endpoint.bind(&queue.object, FI_RECV),
        ];
        all[..steps].iter().for_each(|step| step().unwrap());
        // An endpoint that only sends needs no queue for receives.
        assert_eq!(endpoint.enable().is_ok(), steps >= 3);
    }
    usage.assert_level(16 * KIB);
}

fn unknown_options_and_attributes_are_refused() {
    let node = Node::open(Config::default());
    assert_eq!(node.endpoint.option(9999), Err(FI_ENOPROTOOPT));
    assert_eq!(node.endpoint.set_option(9999, 0), Err(FI_ENOPROTOOPT));
    let (codes, domain, Config { format, wait, .. }) = ([FI_EINVAL, FI_ENOSYS], &node.domain, Config::default());
    refused(&codes, || Queue::open(domain, 99, wait, 0));
    refused(&codes, || Queue::open(domain, format, 99, 0));
    refused(&codes, || Counter::open(domain, 99));
    refused(&codes, || AddressVector::open(domain, 99));
}

fn a_malformed_parameter_gives_a_warning_and_the_default() {
    for (name, value) in [("cma_threshold", "%s%n"), ("cma_threshold", "-1"), ("disable_cma", "perhaps")] {
        set_parameter(name, value);
        let ((node, peer), warnings) = host::warnings(|| connected_pair(Config::default()));
        assert!(warnings.iter().any(|warning| warning.contains(name) && warning.contains(value)), "{warnings:?}");
        deliver(&node, &peer, MIB);
        assert_eq!(node.endpoint.path_stats("cma").unwrap().messages, 1);
    }
}
