//! `fi_getinfo`: what is offered, and how hints narrow it.

use crate::fabric::*;
use crate::harness::*;
use std::ptr::null_mut;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        an_answer_without_hints_is_complete_and_opens,
        an_answer_is_accepted_as_hints,
        hints_may_lack_every_attribute,
        what_is_not_offered_gets_no_data,
        primary_capabilities_are_only_those_asked_for,
        the_levels_asked_for_are_the_levels_given,
        no_registration_mode_is_required,
        every_interface_version_is_served,
        node_and_service_name_an_endpoint,
        remote_communication_is_claimed_only_on_request: shm,
        parameters_are_listed: shm,
    ]
}

fn reliable_answers(query: Query) -> Vec<Info> {
    let mut answers = query.all().unwrap();
    answers.retain(|info| info.endpoint().type_ == sys::fi_ep_type_FI_EP_RDM);
    assert!(!answers.is_empty());
    answers
}

fn answer(change: impl FnOnce(&mut Info)) -> Result<Info> {
    let mut hints = Config::default().hints();
    change(&mut hints);
    Query::new(&hints).first()
}

fn an_answer_without_hints_is_complete_and_opens() {
    for info in reliable_answers(Query { hints: None, ..Query::new(&Info::empty()) }) {
        // SAFETY: they are the info's strings.
        let names = [info.fabric().prov_name, info.fabric().name, info.domain().name].map(|name| unsafe { text(name) });
        assert_eq!(names[0], SETTINGS.provider, "no utility provider is layered on top");
        assert!(!names[1].is_empty() && !names[2].is_empty());
        let wanted = Config::default().caps | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
        assert_eq!((info.caps & wanted, info.mode), (wanted, 0));
        assert_eq!((info.tx().caps | info.rx().caps) & !info.caps, 0, "a context has no more than its endpoint");
        assert!(!info.src_addr.is_null() && info.src_addrlen > 0);
        assert!(info.tx().size > 0 && info.rx().size > 0 && info.tx().inject_size > 0);
        assert_eq!(info.domain().cq_data_size, 8);
        let node = Node::open_in(&Domain::open(info).unwrap(), Config::default());
        assert!(node.name().len <= 64, "MPICH has room for 64 bytes");
    }
}

fn an_answer_is_accepted_as_hints() {
    for info in reliable_answers(Query { hints: None, ..Query::new(&Info::empty()) }) {
        let again = Query::new(&info).first().unwrap();
        assert_eq!((again.caps, again.tx().msg_order), (info.caps, info.tx().msg_order));
    }
}

fn hints_may_lack_every_attribute() {
    let mut hints = Info::empty();
    hints.caps = FI_TAGGED;
    let whole = *hints;
    *hints = sys::fi_info { caps: FI_TAGGED, ..Default::default() };
    assert!(reliable_answers(Query::new(&hints)).iter().all(|info| info.caps & FI_TAGGED != 0));
    *hints = whole;
}

fn what_is_not_offered_gets_no_data() {
    type Change = fn(&mut Info);
    let changes: [(&str, Change); 14] = [
        ("device memory", |hints| hints.caps |= FI_HMEM),
        ("an unknown capability", |hints| hints.caps |= 1 << 39),
        ("an address format", |hints| hints.addr_format = sys::FI_ADDR_PSMX2),
        ("a protocol", |hints| hints.endpoint_mut().protocol = sys::FI_PROTO_PSMX2),
        ("a message size", |hints| hints.endpoint_mut().max_msg_size = usize::MAX),
        ("an inject size", |hints| hints.tx_mut().inject_size = 1 << 30),
        ("a transmit queue", |hints| hints.tx_mut().size = 1 << 40),
        ("a receive queue", |hints| hints.rx_mut().size = 1 << 40),
        ("transmit vectors", |hints| hints.tx_mut().iov_limit = 10_000),
        ("remote vectors", |hints| hints.tx_mut().rma_iov_limit = 10_000),
        ("receive vectors", |hints| hints.rx_mut().iov_limit = 10_000),
        ("CQ data", |hints| hints.domain_mut().cq_data_size = 9),
        ("a domain", |hints| hints.domain_mut().name = owned_string("no such %s domain")),
        ("a fabric", |hints| hints.fabric_mut().name = owned_string("no such %n fabric")),
    ];
    for (what, change) in changes {
        assert_eq!(answer(change).err(), Some(FI_ENODATA), "{what}");
    }
}

fn primary_capabilities_are_only_those_asked_for() {
    let primary = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
    for caps in [FI_MSG, FI_TAGGED, FI_RMA, FI_ATOMIC, FI_TAGGED | FI_DIRECTED_RECV] {
        assert_eq!(answer(|hints| hints.caps = caps).unwrap().caps & primary, caps);
    }
    let directions = |caps| answer(|hints| hints.caps = caps).unwrap().caps & (FI_SEND | FI_RECV);
    assert_eq!(directions(FI_MSG), FI_SEND | FI_RECV);
    assert_eq!(directions(FI_MSG | FI_SEND), FI_SEND);
}

fn the_levels_asked_for_are_the_levels_given() {
    let info = |config: Config| config.info().unwrap();
    let base = Config::default();
    for threading in
        [sys::fi_threading_FI_THREAD_SAFE, sys::fi_threading_FI_THREAD_COMPLETION, sys::fi_threading_FI_THREAD_DOMAIN]
    {
        assert_eq!(info(Config { threading, ..base }).domain().threading, threading);
    }
    for progress in [sys::fi_progress_FI_PROGRESS_AUTO, sys::fi_progress_FI_PROGRESS_MANUAL] {
        assert_eq!(info(Config { progress, ..base }).data_progress(), progress);
    }
    for av_type in [sys::fi_av_type_FI_AV_MAP, sys::fi_av_type_FI_AV_TABLE] {
        assert_eq!(info(Config { av_type, ..base }).domain().av_type, av_type);
    }
    for order in [0, FI_ORDER_RAW | FI_ORDER_WAW, FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAW] {
        assert_eq!(info(Config { order, ..base }).tx().msg_order & (order | FI_ORDER_SAS), order | FI_ORDER_SAS);
    }
    let flagged = info(Config { tx_flags: FI_DELIVERY_COMPLETE, rx_flags: FI_MULTI_RECV, ..base });
    assert_ne!(flagged.tx().op_flags & FI_DELIVERY_COMPLETE, 0);
    assert_ne!(flagged.rx().op_flags & FI_MULTI_RECV, 0);
    assert!(answer(|hints| hints.tx_mut().size = 5000).unwrap().tx().size >= 5000);
}

fn no_registration_mode_is_required() {
    let generous = sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY | sys::FI_MR_ENDPOINT;
    for offered in [0, sys::FI_MR_ALLOCATED, generous] {
        let given = answer(|hints| hints.domain_mut().mr_mode = offered as i32).unwrap().domain().mr_mode;
        assert_eq!(given as u32 & !offered, 0);
    }
}

fn every_interface_version_is_served() {
    for (major, minor) in [(1, 5), (1, 9), (1, 18), (1, 20), (2, 0), (2, 1)] {
        let (config, hints) = (Config::default(), Config::default().hints());
        let query = Query {
            version: version(major, minor),
            node: Some(SETTINGS.host()),
            flags: FI_SOURCE,
            ..Query::new(&hints)
        };
        let node = Node::open_in(&Domain::open(query.first().unwrap()).unwrap(), config);
        converse(&node, &Peer::at(Place::Neighbour, &node, config), 100);
        // An entry of a version before 1.20 ends before the source address, so that has to stay as it was.
        let receive = node.receive(with(ANYONE), 1);
        node.cancel(receive);
        let (queue, mut entry) = (node.queue.object.raw(), sys::fi_cq_err_entry::default());
        // SAFETY: the queue is open. The header's wrapper would write the field itself, so the table is called.
        assert_eq!(unsafe { (*(*queue).ops).readerr.unwrap()(queue, &mut entry, 0) }, 1);
        assert_eq!(entry.src_addr, if (major, minor) >= (1, 20) { ANYONE } else { 0 });
    }
}

fn node_and_service_name_an_endpoint() {
    let config = Config::named();
    let (server, client) = (Node::open(config), Node::open(Config::default()));
    let by_service = client.addresses.insert_service(SETTINGS.host(), &config.port.unwrap().to_string()).unwrap();
    client.finish(client.send(with(by_service), 10, 1));
    server.expect(with(ANYONE), 10, 1);

    let client = Node::open(Config::default());
    client.finish(client.send(with(client.insert(config.resolve())), 10, 2));
    server.expect(with(ANYONE), 10, 2);
}

fn remote_communication_is_claimed_only_on_request() {
    let remote = || answer(|hints| hints.caps |= FI_LOCAL_COMM | FI_REMOTE_COMM).map(|info| info.caps & FI_REMOTE_COMM);
    // With an RDMA device the hybrid provider can reach other hosts.
    if SETTINGS.provider.ends_with("shm") {
        assert_eq!(remote(), Err(FI_ENODATA));
    }
    set_parameter("claim_remote_comm", "yes");
    assert_eq!(remote(), Ok(FI_REMOTE_COMM));
}

fn parameters_are_listed() {
    let (mut list, mut count) = (null_mut(), 0);
    // SAFETY: the call returns an array of that length, whose strings live until it is freed.
    let listed: Vec<(String, String)> = unsafe {
        status(sys::fi_getparams(&mut list, &mut count)).unwrap();
        let parameters = std::slice::from_raw_parts(list, count as usize);
        parameters.iter().map(|parameter| (text(parameter.name), text(parameter.help_string))).collect()
    };
    for name in ["disable_cma", "sar_threshold", "cma_threshold", "socket_dir", "unexpected_budget", "connect_timeout"]
    {
        let variable = weft_process::parameter(&SETTINGS.provider, name);
        assert!(listed.iter().any(|(name, help)| *name == variable && !help.is_empty()), "{variable}");
    }
}
