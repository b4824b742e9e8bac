//! What libfabric's manual says of flags, attributes and options: each is honoured or refused.

use std::ptr::null_mut;
use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_message_follows_a_write_whatever_the_hints_name: each_path,
        a_transmit_context_keeps_the_order_that_it_asks_for: each_path,
        a_shared_transmit_context_gives_its_order_to_its_endpoints: each_path,
        an_order_that_only_the_receive_attributes_name_is_kept: each_path,
        a_context_gets_the_queue_size_that_it_asks_for,
        attributes_that_cannot_be_had_are_refused,
        remote_vectors_may_be_longer_than_the_data: each_path,
        an_atomic_may_have_room_for_more_elements,
        an_access_to_a_tagged_buffer_is_refused,
        registration_refuses_what_it_cannot_honour,
        the_interface_of_a_region_is_ignored,
        a_sub_region_lies_within_its_base_and_keeps_it_open,
        size_options_keep_what_they_are_set_to,
        a_scalable_endpoint_has_options,
        switches_that_cannot_be_honoured_are_refused,
        only_tagged_receives_can_be_directed,
        tagged_receives_can_take_many_messages,
        newer_capabilities_come_unasked_only_with_the_newer_interface,
        a_peer_may_be_inserted_as_behind_a_firewall,
        the_format_for_either_ip_version_is_served,
        the_newer_domain_attributes_are_filled_and_checked,
    ]
}

const TAGGED_DIRECTED_RECV: u64 = sys::FI_TAGGED_DIRECTED_RECV;
const TAGGED_MULTI_RECV: u64 = sys::FI_TAGGED_MULTI_RECV;
/// These two are newer than the headers.
const FI_FIREWALL_ADDR: u64 = 1 << 42;
const FI_SOCKADDR_IP: u32 = 17;

fn unordered() -> Config {
    Config { order: 0, ..Config::default() }
}

fn a_message_follows_a_write_whatever_the_hints_name() {
    let (node, peer) = connected_pair(unordered());
    assert_eq!(node.info().tx().msg_order & (FI_ORDER_SAW | FI_ORDER_SAS), FI_ORDER_SAW | FI_ORDER_SAS);
    for len in [8, 64 * KIB, 64 * KIB + 1, 3 * MIB] {
        let (window, receive, home) = (node.expose(Buffer::blank(len)), node.receive(with(ANYONE), 0), peer.home);
        let writer = peer.start(move |peer| {
            peer.write(with(home), window, 1);
            peer.send(with(home), 0, 0);
            peer.finish_all()
        });
        node.finish(receive);
        node.exposed(window).assert_holds(1);
        writer.join();
    }
}

/// Posts a large write and a small one over its end while the target computes. `completed` reads the endpoint's queue.
fn assert_writes_keep_their_order(endpoint: &Endpoint, peer: &Peer, at: Address, completed: impl Fn() -> usize) {
    // The first round makes the link.
    for len in [16, 300_000, 3 * MIB] {
        let whole = peer.run(move |peer| (peer.expose(Buffer::blank(len)), peer.hold()).0);
        let writes = [(Buffer::payload(len, 1), whole), (Buffer::payload(8, 2), whole.part(len - 8, 8))];
        for (source, window) in &writes {
            let (request, windows) = (with(at).flags(FI_DELIVERY_COMPLETE), [*window]);
            // SAFETY: the writes end below.
            unsafe { endpoint.post(request, Transfer::Write(std::slice::from_ref(source), &windows), 1) }.unwrap();
        }
        peer.run(|peer| peer.release());
        let mut left = writes.len();
        until("both writes", || {
            left -= completed();
            (left == 0).then_some(())
        });
        peer.run(move |peer| peer.exposed(whole).rest(len - 8).assert_holds(2));
    }
}

fn successes(queue: &Queue) -> usize {
    queue.read().map_or_else(|error| (assert_eq!(error, FI_EAGAIN), 0).1, |entries| entries.len())
}

/// A scalable endpoint with one context a side. Fields close in this order.
struct Scalable {
    endpoint: Endpoint,
    queue: Queue,
    addresses: AddressVector,
    domain: Arc<Domain>,
}

impl Scalable {
    fn open(config: Config) -> Self {
        let domain = config.domain().unwrap();
        // SAFETY: the domain is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_scalable_ep(domain.object.raw(), domain.info.raw(), out, null_mut()) });
        let (endpoint, addresses) =
            (Endpoint::adopt(&domain, object.unwrap()), AddressVector::open(&domain, config.av_type).unwrap());
        endpoint.bind(&addresses.object, 0).unwrap();
        Self { endpoint, queue: Queue::open(&domain, config.format, config.wait, 0).unwrap(), addresses, domain }
    }

    fn transmit_context(&self, attr: &mut sys::fi_tx_attr) -> Result<Endpoint> {
        // SAFETY: the scalable endpoint is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_tx_context(self.endpoint.object.raw(), 0, attr, out, null_mut()) });
        let context = Endpoint::adopt(&self.domain, object?);
        context.bind(&self.queue.object, FI_SEND).and(context.enable()).map(|()| context)
    }

    fn receive_context(&self, attr: &mut sys::fi_rx_attr) -> Result<Endpoint> {
        // SAFETY: the scalable endpoint is open.
        let object =
            Fid::open(|out| unsafe { sys::fi_rx_context(self.endpoint.object.raw(), 0, attr, out, null_mut()) });
        Ok(Endpoint::adopt(&self.domain, object?))
    }
}

fn lone_peer() -> Peer {
    let peer = Peer::spawn();
    peer.open(unordered());
    peer
}

fn a_transmit_context_keeps_the_order_that_it_asks_for() {
    let (scalable, peer) = (Scalable::open(unordered()), lone_peer());
    let mut attr = sys::fi_tx_attr { msg_order: FI_ORDER_WAW, ..Default::default() };
    let context = scalable.transmit_context(&mut attr).unwrap();
    let at = scalable.addresses.insert(peer.name()).unwrap();
    assert_writes_keep_their_order(&context, &peer, at, || successes(&scalable.queue));
    let orders = FI_ORDER_WAW | FI_ORDER_SAW;
    assert_eq!((attr.msg_order & orders, attr.inject_size), (orders, scalable.domain.info.tx().inject_size));
}

pub fn shared_transmits(domain: &Domain, mut attr: sys::fi_tx_attr) -> Result<Fid<sys::fid_stx>> {
    // SAFETY: the domain is open.
    Fid::open(|out| unsafe { sys::fi_stx_context(domain.object.raw(), &mut attr, out, null_mut()) })
}

fn assert_node_keeps_order(node: Node) {
    let (node, peer) = (node.enable().unwrap(), lone_peer());
    node.hold();
    assert_writes_keep_their_order(&node.endpoint, &peer, node.insert(peer.name()), || successes(&node.queue));
}

fn a_shared_transmit_context_gives_its_order_to_its_endpoints() {
    let node = Node::prepare(&unordered().domain().unwrap(), unordered()).unwrap();
    let shared =
        shared_transmits(&node.domain, sys::fi_tx_attr { msg_order: FI_ORDER_WAW, ..*node.info().tx() }).unwrap();
    node.endpoint.bind(&shared, 0).unwrap();
    node.attach(shared);
    assert_node_keeps_order(node);
}

fn an_order_that_only_the_receive_attributes_name_is_kept() {
    let mut info = unordered().info().unwrap();
    info.rx_mut().msg_order |= FI_ORDER_RMA_WAW;
    assert_node_keeps_order(Node::prepare(&Domain::open(info).unwrap(), unordered()).unwrap());
}

fn a_context_gets_the_queue_size_that_it_asks_for() {
    let scalable = Scalable::open(Config::default());
    let size = 3 * scalable.domain.info.tx().size;
    let context = scalable.transmit_context(&mut sys::fi_tx_attr { size, ..Default::default() }).unwrap();
    // SAFETY: the context is open.
    assert!(
        check(unsafe { (*(*context.object.raw()).ops).tx_size_left.unwrap()(context.object.raw()) }).unwrap() >= size
    );
    scalable.receive_context(&mut sys::fi_rx_attr { size, ..Default::default() }).unwrap();
}

fn attributes_that_cannot_be_had_are_refused() {
    let scalable = Scalable::open(Config { caps: FI_MSG, ..Config::default() });
    let plain = sys::fi_tx_attr::default();
    for mut attr in [
        sys::fi_tx_attr { msg_order: 1 << 20, ..plain },
        sys::fi_tx_attr { comp_order: 0x1ff, ..plain },
        sys::fi_tx_attr { size: 1 << 40, ..plain },
        sys::fi_tx_attr { caps: FI_MSG | FI_HMEM, ..plain },
    ] {
        assert_eq!(shared_transmits(&scalable.domain, attr).err(), Some(FI_EINVAL));
        assert_eq!(scalable.transmit_context(&mut attr).err(), Some(FI_EINVAL));
    }
    let mut directed = sys::fi_rx_attr { caps: FI_MSG | FI_DIRECTED_RECV, ..Default::default() };
    assert_eq!(scalable.receive_context(&mut directed).err(), Some(FI_EINVAL));

    let changes: [fn(&mut Info); 4] = [
        |info| info.endpoint_mut().auth_key_size = 8,
        |info| info.caps |= FI_HMEM,
        |info| info.tx_mut().comp_order = 0x1ff,
        |info| info.rx_mut().msg_order |= 1 << 20,
    ];
    for change in changes {
        let mut info = Config::default().info().unwrap();
        change(&mut info);
        assert_eq!(Endpoint::open(&scalable.domain, &info).err(), Some(FI_EINVAL));
    }
    let mut info = Config::default().info().unwrap();
    info.domain_mut().auth_key_size = 8;
    assert_eq!(Domain::open(info).err(), Some(FI_EINVAL));
}

fn remote_vectors_may_be_longer_than_the_data() {
    let (node, peer) = connected_pair(Config::default());
    let request = with(peer.at).flags(FI_DELIVERY_COMPLETE);
    for len in SAMPLE_SIZES {
        let whole = peer.run(move |peer| peer.expose(Buffer::blank(len + 100)));
        let thirds = [whole.part(0, len / 2), whole.part(len / 2, len - len / 2 + 50), whole.part(len + 50, 50)];
        for (seed, remote) in [(1, &[whole][..]), (2, &thirds)] {
            node.finish(node.post(request, Transfer::Write(&[Buffer::payload(len, seed)], remote)));
            peer.run(move |peer| {
                peer.exposed(whole.part(0, len)).assert_holds(seed);
                assert!(peer.exposed(whole).rest(len).is_blank());
            });
            node.finish(node.post(request, Transfer::Read(&[Buffer::blank(len)], remote))).memory().assert_holds(seed);
        }
        assert_eq!(node.try_post(request, Transfer::Write(&[Buffer::blank(len + 101)], &[whole])), Err(FI_EINVAL));
    }
}

fn sum<'a>(operand: &'a [Buffer], result: &'a [Buffer], target: &'a [Window]) -> Transfer<'a> {
    let (datatype, op) = (sys::fi_datatype_FI_UINT64, sys::fi_op_FI_SUM);
    Transfer::Atomic(Atomic { datatype, size: 8, op, operand, compare: &[], result, target })
}

fn words(words: &[u64]) -> Buffer {
    Buffer::of(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
}

fn an_atomic_may_have_room_for_more_elements() {
    let (node, peer) = pair(Config::default());
    let (request, window) = (with(peer.at).flags(0), peer.run(|peer| peer.expose(words(&[10, 20, 30]))));
    let done = node.finish(node.post(request, sum(&[words(&[1, 2])], &[words(&[7; 4])], &[window])));
    assert_eq!(done.buffers[0].to_vec(), words(&[10, 20, 7, 7]).to_vec());
    peer.run(move |peer| assert_eq!(peer.exposed(window).to_vec(), words(&[11, 22, 30]).to_vec()));
    assert_eq!(node.try_post(request, sum(&[words(&[1; 4])], &[], &[window])), Err(FI_EINVAL));
    assert_eq!(node.try_post(request, sum(&[words(&[1; 2])], &[words(&[0])], &[window])), Err(FI_EINVAL));
}

fn an_access_to_a_tagged_buffer_is_refused() {
    let (node, peer) = connected_pair(Config::default());
    let (one, remote) = ([words(&[1])], [peer.run(|peer| peer.expose(Buffer::blank(8)))]);
    for transfer in [
        sum(&one, &[], &remote),
        sum(&one, &one, &remote),
        Transfer::Write(&one, &remote),
        Transfer::Read(&one, &remote),
    ] {
        assert_eq!(node.try_post(with(peer.at).flags(FI_TAGGED), transfer), Err(FI_EOPNOTSUPP));
    }
    converse(&node, &peer, 8);
    assert!(peer.run(move |peer| peer.exposed(remote[0]).is_blank()));
}

/// The memory has to outlive the region.
fn register(
    node: &Node,
    memory: &Buffer,
    key: u64,
    change: impl FnOnce(&mut sys::fi_mr_attr),
) -> Result<Fid<sys::fid_mr>> {
    let iov = libc::iovec { iov_base: memory.pointer(), iov_len: memory.len() };
    let mut attr = sys::fi_mr_attr { iov_count: 1, access: FI_REMOTE_READ, requested_key: key, ..Default::default() };
    attr.__bindgen_anon_1.mr_iov = &iov;
    change(&mut attr);
    // SAFETY: the domain is open, and the attributes are valid for the call.
    Fid::open(|out| unsafe { sys::fi_mr_regattr(node.domain.object.raw(), &attr, 0, out) })
}

fn registration_refuses_what_it_cannot_honour() {
    let (node, memory, mut key) = (Node::open(Config::default()), Buffer::blank(8), [1; 8]);
    let keyed = register(&node, &memory, 1, |attr| (attr.auth_key, attr.auth_key_size) = (key.as_mut_ptr(), 8));
    assert_eq!(keyed.err(), Some(FI_EINVAL));
    let single_use = Region::register(&node.domain, memory, FI_REMOTE_WRITE, 2, sys::FI_MR_SINGLE_USE);
    assert_eq!(single_use.err(), Some(FI_EBADFLAGS));
}

fn assert_readable(node: &Node, key: u64, len: usize, seed: u64) {
    let read = node.read(with(node.insert(node.name())), Window { address: 0, len, key });
    node.finish(read).memory().assert_holds(seed);
}

fn the_interface_of_a_region_is_ignored() {
    let (node, memory) = (Node::open(Config::default()), Buffer::payload(100, 1));
    let _region = register(&node, &memory, 7, |attr| attr.iface = sys::fi_hmem_iface_FI_HMEM_CUDA).unwrap();
    assert_readable(&node, 7, 100, 1);
}

fn a_sub_region_lies_within_its_base_and_keeps_it_open() {
    let (node, memory) = (Node::open(Config::default()), Buffer::blank(300));
    let base = register(&node, &memory.part(0, 200), 1, |_| {}).unwrap();
    let within = |memory: &Buffer| register(&node, memory, 2, |attr| attr.base_mr = base.raw());
    assert_eq!(within(&memory.part(101, 100)).err(), Some(FI_EINVAL));
    let part = memory.part(100, 100);
    part.fill(1);
    let _sub_region = within(&part).unwrap();
    assert_readable(&node, 2, 100, 1);
    // SAFETY: the close is refused, so the region stays open.
    assert_eq!(status(unsafe { sys::fi_close(base.fid()) }), Err(FI_EBUSY));
}

fn assert_sizes_can_be_lowered(endpoint: &Endpoint, info: &Info) {
    let (largest, inject) = (info.endpoint().max_msg_size, info.tx().inject_size);
    for option in sys::FI_OPT_MAX_MSG_SIZE..=sys::FI_OPT_INJECT_ATOMIC_SIZE {
        let limit = endpoint.option(option).unwrap();
        assert!(limit >= 8 && limit <= if option < sys::FI_OPT_INJECT_MSG_SIZE { largest } else { inject });
        assert_eq!((endpoint.set_option(option, limit + 1), endpoint.option(option)), (Err(FI_EINVAL), Ok(limit)));
        assert_eq!((endpoint.set_option(option, 4), endpoint.option(option)), (Ok(()), Ok(4)));
    }
}

fn size_options_keep_what_they_are_set_to() {
    let node = Node::prepare(&Config::default().domain().unwrap(), Config::default()).unwrap();
    assert_sizes_can_be_lowered(&node.endpoint, node.info());
    if !SETTINGS.uses_tcp {
        let party = Party::prepare(CONNECTED.info());
        assert_sizes_can_be_lowered(&party.endpoint, &party.domain.info);
    }
}

fn a_scalable_endpoint_has_options() {
    let scalable = Scalable::open(Config::default());
    assert_sizes_can_be_lowered(&scalable.endpoint, &scalable.domain.info);
    scalable.endpoint.set_option(sys::FI_OPT_MIN_MULTI_RECV, 777).unwrap();
    let context = scalable.receive_context(&mut Default::default()).unwrap();
    for endpoint in [&scalable.endpoint, &context] {
        let options = [sys::FI_OPT_MIN_MULTI_RECV, sys::FI_OPT_INJECT_MSG_SIZE, sys::FI_OPT_CM_DATA_SIZE, 9999];
        assert_eq!(
            options.map(|option| endpoint.option(option)),
            [Ok(777), Ok(4), Err(FI_ENOPROTOOPT), Err(FI_ENOPROTOOPT)]
        );
    }
}

fn switches_that_cannot_be_honoured_are_refused() {
    let node = Node::prepare(&Config::default().domain().unwrap(), Config::default()).unwrap();
    let (cuda, shared_memory) = (sys::FI_OPT_CUDA_API_PERMITTED, sys::FI_OPT_SHARED_MEMORY_PERMITTED);
    let without = if SETTINGS.provider.ends_with("verbs") || SETTINGS.uses_tcp { Ok(()) } else { Err(FI_ENOPROTOOPT) };
    assert_eq!([true, false].map(|value| node.endpoint.set_option_as(shared_memory, value)), [Ok(()), without]);
    assert_eq!([true, false].map(|value| node.endpoint.set_option_as(cuda, value)), [Err(FI_EINVAL); 2]);
    assert_eq!(node.endpoint.set_option(shared_memory, 0), Err(FI_EINVAL));
    assert_eq!([cuda, shared_memory].map(|option| node.endpoint.option(option)), [Err(FI_ENOPROTOOPT); 2]);
}

fn only_tagged_receives_can_be_directed() {
    for caps in [TAGGED_DIRECTED_RECV, TAGGED_DIRECTED_RECV | sys::FI_EXACT_DIRECTED_RECV] {
        let (node, peer) = pair(Config { caps: FI_MSG | FI_TAGGED | caps, ..Config::default() });
        assert_eq!(node.info().caps & (caps | FI_DIRECTED_RECV), caps);
        let (own, home) = (node.insert(node.name()), peer.home);
        let [untagged, from_self, from_peer] =
            [with(own), with(own).tag(1), with(peer.at).tag(1)].map(|request| node.receive(request, 8));
        peer.run(move |peer| [(None, 1), (Some(1), 2)].map(|(tag, seed)| peer.send(with(home).tag(tag), 8, seed)));
        node.wait(untagged).holds(8, 1);
        node.wait(from_peer).holds(8, 2);
        node.send(with(own).tag(1), 8, 3);
        node.wait(from_self).holds(8, 3);
    }
}

fn tagged_receives_can_take_many_messages() {
    let config = Config { rx_flags: FI_MULTI_RECV, ..Config::default().and_caps(TAGGED_MULTI_RECV) };
    let (node, peer) = pair(config);
    let home = peer.home;
    for request in [with(ANYONE).tag(1), with(ANYONE).tag(1).flags(FI_MULTI_RECV)] {
        let receive = node.receive(request, 3000);
        peer.run(move |peer| [1, 2, 3].map(|seed| peer.send(with(home).tag(1), 1000, seed)));
        for seed in 1..=3 {
            let done = node.finish(receive);
            done.buffers[0].part(1000 * (seed as usize - 1), done.len).assert_holds(seed);
            assert_eq!((done.len, done.tag, done.flags & FI_MULTI_RECV != 0), (1000, 1, seed == 3));
        }
    }
}

fn newer_capabilities_come_unasked_only_with_the_newer_interface() {
    let caps = |caps, version| {
        let hints = Config { caps, ..Config::default() }.hints();
        Query { version, ..Query::new(&hints) }
            .first()
            .map(|info| info.caps & (TAGGED_DIRECTED_RECV | TAGGED_MULTI_RECV))
    };
    // With FI_TAGGED_MULTI_RECV the default flags change what a tagged receive does, so it has to be named.
    assert_eq!([caps(0, version(2, 0)), caps(0, version(1, 18))], [Ok(TAGGED_DIRECTED_RECV), Ok(0)]);
    // MPICH passes an answer back as hints for an older API.
    assert_eq!(caps(FI_TAGGED | TAGGED_DIRECTED_RECV, version(1, 18)), Ok(TAGGED_DIRECTED_RECV));
}

fn a_peer_may_be_inserted_as_behind_a_firewall() {
    let [node, other] = [(); 2].map(|()| Node::open(Config::default()));
    let (av, name, mut at) = (node.addresses.object.raw(), other.name(), ANYONE);
    // SAFETY: there is one name and one result.
    assert_eq!(
        unsafe { sys::fi_av_insert(av, name.bytes.as_ptr().cast(), 1, &mut at, FI_FIREWALL_ADDR, null_mut()) },
        1
    );
    node.send(with(at), 8, 1);
    other.expect(with(ANYONE), 8, 1);
}

fn the_format_for_either_ip_version_is_served() {
    let [node, other] = [(); 2].map(|()| {
        let mut hints = Config::default().hints();
        hints.addr_format = FI_SOCKADDR_IP;
        let mut info = Query { node: Some(SETTINGS.host()), flags: FI_SOURCE, ..Query::new(&hints) }.first().unwrap();
        assert!([sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6].contains(&info.addr_format));
        info.addr_format = FI_SOCKADDR_IP;
        Node::open_in(&Domain::open(info).unwrap(), Config::default())
    });
    node.send(with(node.insert(other.name())), 8, 1);
    other.expect(with(ANYONE), 8, 1);
}

fn the_newer_domain_attributes_are_filled_and_checked() {
    let changes: [fn(&mut sys::fi_domain_attr); 2] = [|attr| attr.max_group_id = 1, |attr| attr.max_ep_auth_key = 1];
    for change in changes {
        let mut hints = Config::default().hints();
        change(hints.domain_mut());
        assert_eq!(Query::new(&hints).first().err(), Some(FI_ENODATA));
    }
    let info = Config::default().info().unwrap();
    // SAFETY: from 2.5 on, max_cntr_value and max_err_cntr_value follow the fields that the headers have.
    unsafe {
        if sys::fi_version() >= version(2, 5) {
            assert_eq!(info.domain_attr.add(1).cast::<[u64; 2]>().read(), [u64::MAX; 2]);
        }
    }
}
