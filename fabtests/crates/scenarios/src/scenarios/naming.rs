//! Socket addresses as names, unknown senders, user ids and named address vectors.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_range_of_ports_names_endpoints_of_either_family: shm,
        endpoints_with_one_prefix_get_names_of_their_own: shm,
        a_restarted_datagram_endpoint_is_found_again: verbs,
        an_unknown_sender_is_named_in_an_error: each_path,
        source_errors_come_only_when_asked_for,
        completions_carry_user_ids,
        a_named_vector_is_shared_without_its_creators_help: local,
        a_named_vector_ends_with_its_last_user: local,
    ]
}

fn a_range_of_ports_names_endpoints_of_either_family() {
    for (format, host) in [(sys::FI_SOCKADDR_IN, c"127.0.0.1"), (sys::FI_SOCKADDR_IN6, c"::1")] {
        let (config, first) = (Config::default(), Config::named().port.unwrap());
        let open = |port: u16| {
            let (mut hints, service) = (config.hints(), port.to_string());
            hints.addr_format = format;
            let query =
                Query { node: host.to_str().ok(), service: Some(&service), flags: FI_SOURCE, ..Query::new(&hints) };
            Node::open_in(&Domain::open(query.first().unwrap()).unwrap(), config)
        };
        let nodes = [first, first + 1, first + 2].map(open);
        let (service, mut addresses) = (CString::new(first.to_string()).unwrap(), [ANYONE; 3]);
        let (av, out) = (nodes[0].addresses.object.raw(), addresses.as_mut_ptr());
        // SAFETY: two C strings, and room for the addresses.
        let count = unsafe { sys::fi_av_insertsym(av, host.as_ptr(), 1, service.as_ptr(), 3, out, 0, null_mut()) };
        assert_eq!((count, addresses), (3, [0, 1, 2]));
        for (address, node) in (0..).zip(&nodes) {
            assert_eq!(nodes[0].addresses.lookup(address, 128), Ok(node.name()));
            nodes[0].send(with(address), 8, address);
            node.expect(with(ANYONE), 8, address);
        }
    }
}

fn domain_at(mut hints: Info, source: &str) -> Arc<Domain> {
    hints.addr_format = sys::FI_ADDR_STR;
    Domain::open(Query { node: Some(source), flags: FI_SOURCE, ..Query::new(&hints) }.first().unwrap()).unwrap()
}

fn endpoints_with_one_prefix_get_names_of_their_own() {
    let (config, job) = (Config::default(), format!("job{}", std::process::id()));
    let domain = domain_at(config.hints(), &format!("fi_shm://{job}"));
    let nodes = [(); 3].map(|()| Node::open_in(&domain, config));
    for (index, node) in (0..).zip(&nodes) {
        let spelled = format!("fi_shm://{job}:{}:{index}", nix::unistd::getuid());
        let (mut name, len) = (Name { bytes: [0; 128], len: spelled.len() + 1 }, spelled.len());
        name.bytes[..len].copy_from_slice(spelled.as_bytes());
        let at = nodes[0].insert(name);
        assert_eq!(nodes[0].addresses.lookup(at, 128), Ok(node.name()));
        nodes[0].send(with(at), 8, index);
        node.expect(with(ANYONE), 8, index);
    }
    // Another process starts at the same index.
    let (peer, id) = (Peer::spawn(), std::process::id());
    peer.open_with(move || Node::open_in(&domain_at(config.hints(), &format!("fi_shm://job{id}")), config));
    assert!(nodes.iter().all(|node| node.name() != peer.name()));

    let domain = domain_at(CONNECTED.hints(), &format!("fi_shm://{job}"));
    let listeners = [(); 2].map(|()| Passive::open(&domain).unwrap());
    let callers = [(); 2].map(|()| Endpoint::open(&domain, &domain.info).unwrap());
    assert!(listeners[0].name() != listeners[1].name() && callers[0].name() != callers[1].name());

    let domain = domain_at(config.hints(), &format!("fi_ns://{job}"));
    let _owner = Node::open_in(&domain, config);
    assert_eq!(Endpoint::open(&domain, &domain.info).err(), Some(FI_EADDRINUSE));
}

fn a_restarted_datagram_endpoint_is_found_again() {
    let (kind, service) =
        (EndpointKind { format: sys::FI_SOCKADDR, ..DATAGRAM }, Config::named().port.unwrap().to_string());
    let (client, hints) = (Party::open(kind.info()), kind.hints());
    let query = Query { node: Some(SETTINGS.host()), service: Some(&service), ..Query::new(&hints) };
    let at = client.addresses.as_ref().unwrap().insert(Name::destination(&query.first().unwrap())).unwrap();
    let ping = [client.payload(8, 1)];
    for _ in 0..2 {
        let server = Party::open(Query { flags: FI_SOURCE, ..query }.first().unwrap());
        let (_, window) = server.receive(8);
        until("a datagram", || {
            // SAFETY: an inject is done with its buffer when it returns.
            let sent = unsafe { client.endpoint.post(with(at).call(Call::Inject), Transfer::Send(&ping), 0) };
            assert!(matches!(sent, Ok(()) | Err(FI_EAGAIN)), "{sent:?}");
            [&client, &server].into_iter().for_each(Party::linger);
            server.exposed(window).mismatch(1).is_none().then_some(())
        });
    }
}

fn an_unknown_sender_is_named_in_an_error() {
    let node = Node::open(Config { counted: FI_RECV, ..Config::default().and_caps(FI_SOURCE_ERR) });
    let (peer, name) = (Peer::spawn(), node.name());
    peer.open(Config::default());
    let home = peer.run(move |peer| peer.insert(name));
    node.hold();
    for (count, len) in (1..).zip(SAMPLE_SIZES) {
        let buffer = [Buffer::blank(len)];
        // SAFETY: the operation ends below.
        unsafe { node.endpoint.post(with(ANYONE), Transfer::Receive(&buffer), 5) }.unwrap();
        peer.run(move |peer| peer.send(with(home), len, count));
        until("the error", || (node.queue.read().unwrap_err() == FI_EAVAIL).then_some(()));
        let mut entry = sys::fi_cq_err_entry::default();
        let (_, mut sender) = Name::fetch(128, |to, room| {
            // Every other time the provider has to supply the buffer.
            (entry.err_data, entry.err_data_size) = (to, 128 * (count as usize % 2));
            // SAFETY: the queue is open, and the error's data has the length that it says.
            unsafe {
                assert_eq!(sys::fi_cq_readerr(node.queue.object.raw(), &mut entry, 0), 1);
                to.copy_from(entry.err_data, entry.err_data_size);
                *room = entry.err_data_size;
            }
            0
        });
        sender.len = entry.err_data_size;
        assert_eq!((Errno(entry.err), entry.op_context as u64, entry.len), (FI_EADDRNOTAVAIL, 5, len));
        buffer[0].assert_holds(count);
        let address = node.insert(sender);
        peer.run(move |peer| peer.send(with(home), 8, 0));
        assert_eq!(node.expect(with(address), 8, 0).source, address);
        assert_eq!(node.counter(FI_RECV).value(), 2 * count);
        node.remove(address);
    }
    // A dead stranger is still named. On a device its send needs our progress, for a new link.
    node.release();
    peer.run(move |peer| peer.finish(peer.send(with(home), 8, 0)).len);
    peer.kill();
    assert_eq!(node.wait(node.receive(with(ANYONE), 8)).error, Some(FI_EADDRNOTAVAIL));
}

fn source_errors_come_only_when_asked_for() {
    let caps =
        |caps| Config { caps, ..Config::default() }.info().map(|info| (info.caps | info.rx().caps) & FI_SOURCE_ERR);
    let asked = [0, FI_MSG | FI_SOURCE, FI_MSG | FI_SOURCE_ERR, FI_MSG | FI_SOURCE | FI_SOURCE_ERR];
    assert_eq!(asked.map(caps), [Ok(0), Ok(0), Err(FI_ENODATA), Ok(FI_SOURCE_ERR)]);
}

fn open_with(mut attributes: sys::fi_av_attr) -> Result<Arc<Node>> {
    let config = Config::default().and_caps(FI_AV_USER_ID | FI_SHARED_AV);
    let domain = config.domain()?;
    Node::prepare_with(&domain, config, AddressVector::open_with(&domain, &mut attributes)?)?.enable()
}

fn completions_carry_user_ids() {
    let source = |node: &Node, address| {
        node.send(with(address), 8, 0);
        node.expect(with(address), 8, 0).source
    };
    // SAFETY: the address vector is open, and there is one name and one result.
    let insert = |node: &Node, mut id| unsafe {
        let (av, name) = (node.addresses.object.raw(), node.name());
        check(sys::fi_av_insert(av, name.bytes.as_ptr().cast(), 1, &mut id, FI_AV_USER_ID, null_mut())).map(|_| id)
    };
    // SAFETY: the address vector is open.
    let set = |node: &Node, address, id| {
        status(unsafe { sys::fi_av_set_user_id(node.addresses.object.raw(), address, id, 0) })
    };

    let node = open_with(Default::default()).unwrap();
    assert_eq!((insert(&node, 1 << 40), source(&node, 0), set(&node, 0, 1)), (Ok(0), 1 << 40, Err(FI_EINVAL)));
    node.remove(0);
    assert_eq!(source(&node, node.insert(node.name())), 0);

    let node = open_with(sys::fi_av_attr { flags: FI_AV_USER_ID, ..Default::default() }).unwrap();
    assert_eq!((insert(&node, 1), source(&node, node.insert(node.name()))), (Err(FI_EINVAL), ANYONE));
    assert_eq!((set(&node, 0, 99), source(&node, 0), set(&node, 1, 1)), (Ok(()), 99, Err(FI_EINVAL)));
}

/// `scenario` keeps the name apart from that of another run.
fn open_named(scenario: u32, flags: u64) -> Result<Arc<Node>> {
    let name = CString::new(format!("team/{scenario}")).unwrap();
    open_with(sys::fi_av_attr { name: name.as_ptr(), flags, ..Default::default() })
}

fn creator(scenario: u32) -> (Peer, Address) {
    let peer = Peer::spawn();
    peer.open_with(move || open_named(scenario, 0).unwrap());
    let address = peer.run(|peer| peer.insert(peer.name()));
    (peer, address)
}

fn a_named_vector_is_shared_without_its_creators_help() {
    let scenario = std::process::id();
    let (peer, at) = creator(scenario);
    peer.pause();
    let (node, reader) = (open_named(scenario, 0).unwrap(), open_named(scenario, FI_READ).unwrap());
    let home = node.insert(node.name());
    assert_eq!((at, home, reader.addresses.lookup(home, 128)), (0, 1, Ok(node.name())));
    assert_eq!((reader.addresses.insert(reader.name()), reader.addresses.remove(at)), (Err(FI_EACCES), Err(FI_EACCES)));
    node.send(with(at), 8, 1);
    peer.resume();
    peer.run(move |peer| {
        assert_eq!(peer.expect(with(ANYONE), 8, 1).source, home);
        peer.remove(home);
    });
    // The index is not given out again, since a process may still have its old route.
    assert_eq!((node.addresses.lookup(home, 128), node.insert(node.name())), (Err(FI_EINVAL), 2));
}

fn a_named_vector_ends_with_its_last_user() {
    let (scenario, files) = (std::process::id(), host::entries("/dev/shm"));
    let [(first, at), (second, _)] = [(); 2].map(|()| creator(scenario));
    let name = first.name();
    first.kill();
    assert_eq!(open_named(scenario, FI_READ).unwrap().addresses.lookup(at, 128), Ok(name));
    second.kill();
    assert_eq!(open_named(scenario, FI_READ).err(), Some(FI_ENOENT));
    assert_eq!((creator(scenario).1, host::entries("/dev/shm")), (0, files));
}
