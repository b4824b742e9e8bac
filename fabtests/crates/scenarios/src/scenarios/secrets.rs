//! Who gets a link to an RDM endpoint on a network: the secret in its address, and the key of a job.

use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_stranger_is_refused_and_harms_no_link: network,
        an_entry_without_the_secret_does_not_spoil_one_with_it: network,
        warnings_about_strangers_are_bounded: network,
        an_unknown_sender_can_be_dialled_back: network,
        a_string_name_has_the_secret_and_its_printed_form_does_not: network,
        a_name_that_is_taken_over_keeps_its_secret: network,
        only_the_jobs_key_opens_a_known_port: network,
        the_parameter_gives_the_key: network,
        a_key_is_offered_only_where_it_is_checked,
        no_log_or_statistic_shows_a_secret: network,
        no_socket_name_shows_a_secret: hybrid,
        the_status_page_shows_no_secret_and_no_payload: network,
    ]
}

/// Where a native address has its secret.
const SECRET: std::ops::Range<usize> = 24..32;

fn secret(name: Name) -> u64 {
    u64::from_le_bytes(name.bytes[SECRET].try_into().unwrap())
}

pub fn with_secret(mut name: Name, secret: u64) -> Name {
    name.bytes[SECRET].copy_from_slice(&secret.to_le_bytes());
    name
}

/// How a send to a name ends.
fn call(node: &Node, name: Name) -> Option<Errno> {
    let at = node.insert(name);
    let error = node.wait(node.send(with(at).tag(1), 8, 1)).error;
    node.remove(at);
    error
}

fn assert_refused(node: &Node, name: Name, cause: &str) {
    let (error, warnings) = host::warnings(|| call(node, name));
    assert_eq!(error, Some(FI_EACCES));
    assert!(warnings.iter().any(|text| text.contains("refuses us") && text.contains(cause)), "{warnings:?}");
}

fn assert_admitted(node: &Node, listener: &Node) {
    assert_eq!(call(node, listener.name()), None);
    listener.expect(with(ANYONE).tag(1), 8, 1);
}

fn a_stranger_is_refused_and_harms_no_link() {
    let (node, peer) = connected_pair(Config::default());
    let (name, stranger) = (node.name(), Node::open(Config::default()));
    assert!(name.len == 48 && secret(name) != 0 && secret(name) != secret(stranger.name()));
    // The end of the link would fail this send, which waits for its receive.
    let (send, home) = (node.send(with(peer.at).tag(5), MIB, 2), peer.home);
    assert_refused(&stranger, with_secret(name, 0), "wants a secret");
    assert_refused(&stranger, with_secret(name, secret(name) ^ 1 << 63), "is wrong");
    assert!(node.peek(with(ANYONE).any_tag()).is_none());
    peer.run(move |peer| peer.expect(with(home).tag(5), MIB, 2));
    node.finish(send);
    assert_admitted(&stranger, &node);
}

fn an_entry_without_the_secret_does_not_spoil_one_with_it() {
    let [node, caller] = [(); 2].map(|()| Node::open(Config::default()));
    let [bare, whole] = [with_secret(node.name(), 0), node.name()].map(|name| caller.insert(name));
    [whole, bare].into_iter().for_each(|at| assert!(caller.peek(with(at).any_tag()).is_none()));
    caller.finish(caller.send(with(whole).tag(1), 8, 1));
    node.expect(with(ANYONE).tag(1), 8, 1);
}

fn warnings_about_strangers_are_bounded() {
    let [node, stranger] = [(); 2].map(|()| Node::open(Config::default()));
    let guess = |secret| assert_eq!(call(&stranger, with_secret(node.name(), secret)), Some(FI_EACCES));
    let ((), warnings) = host::warnings(|| (0..12).for_each(guess));
    assert_eq!(warnings.iter().filter(|text| text.contains("refusing a connection")).count(), 8, "{warnings:?}");
}

fn an_unknown_sender_can_be_dialled_back() {
    let (node, sender) = (Node::open(Config::default().and_caps(FI_SOURCE_ERR)), Node::open(Config::default()));
    node.hold();
    let buffer = [Buffer::blank(8)];
    // SAFETY: the operation ends below.
    unsafe { node.endpoint.post(with(ANYONE), Transfer::Receive(&buffer), 5) }.unwrap();
    sender.send(with(sender.insert(node.name())), 8, 1);
    until("the error", || (node.queue.read().unwrap_err() == FI_EAVAIL).then_some(()));
    let (_, learnt) = Name::fetch(128, |to, room| {
        let mut entry = sys::fi_cq_err_entry { err_data: to, err_data_size: 128, ..Default::default() };
        // SAFETY: the queue is open, and the name has that room.
        unsafe {
            assert_eq!(sys::fi_cq_readerr(node.queue.object.raw(), &mut entry, 0), 1);
            *room = entry.err_data_size;
        }
        0
    });
    assert_eq!(learnt, sender.name());
    assert_eq!(call(&Node::open(Config::default()), learnt), None);
}

fn open_as_text() -> Arc<Node> {
    let (config, mut hints) = (Config::default(), Config::default().hints());
    hints.addr_format = sys::FI_ADDR_STR;
    let info = Query { node: Some(SETTINGS.host()), flags: FI_SOURCE, ..Query::new(&hints) }.first().unwrap();
    Node::open_in(&Domain::open(info).unwrap(), config)
}

fn a_string_name_has_the_secret_and_its_printed_form_does_not() {
    let [node, caller] = [(); 2].map(|()| open_as_text());
    let (text, len) = node.addresses.describe(node.name(), 128);
    let mut printed = Name { bytes: [0; 128], len };
    printed.bytes[..len].copy_from_slice(&text[..len]);
    assert_refused(&caller, printed, "wants a secret");
    assert_admitted(&caller, &node);
}

fn a_name_that_is_taken_over_keeps_its_secret() {
    let (config, name) = (Config::default(), Node::open(Config::default()).name());
    // This one is at the port that the endpoint has already.
    let known = with_secret(Node::open(Config::named()).name(), 77);
    for (first, name) in [(config, name), (Config::named(), known)] {
        let heir = Node::prepare(&first.domain().unwrap(), first).unwrap();
        heir.endpoint.set_name(name).unwrap();
        let (heir, caller) = (heir.enable().unwrap(), Node::open(config));
        assert_eq!(heir.name(), name);
        assert_refused(&caller, with_secret(name, 0), "wants a secret");
        assert_admitted(&caller, &heir);
    }
}

/// The answer to hints that have these keys of the domain and of the endpoint. An empty one is none.
fn keyed_info(config: Config, keys: [&str; 2]) -> Result<Info> {
    let (mut hints, service) = (config.hints(), config.port.map(|port| port.to_string()));
    let [domain, endpoint] = keys.map(|key| (owned_string(key).cast(), key.len()));
    (hints.domain_mut().auth_key, hints.domain_mut().auth_key_size) = domain;
    (hints.endpoint_mut().auth_key, hints.endpoint_mut().auth_key_size) = endpoint;
    Query { node: Some(SETTINGS.host()), service: service.as_deref(), flags: FI_SOURCE, ..Query::new(&hints) }.first()
}

fn open_keyed(config: Config, keys: [&str; 2]) -> Arc<Node> {
    Node::open_in(&Domain::open(keyed_info(config, keys).unwrap()).unwrap(), config)
}

fn only_the_jobs_key_opens_a_known_port() {
    let server = open_keyed(Config::named(), ["right", ""]);
    assert_eq!(secret(server.name()), 0);
    for keys in [["", ""], ["wrong", ""], ["right", "wrong"]] {
        assert_refused(&open_keyed(Config::default(), keys), Config::named().resolve(), "auth_key");
    }
    for keys in [["right", ""], ["wrong", "right"]] {
        let client = open_keyed(Config::default(), keys);
        assert_eq!(call(&client, Config::named().resolve()), None);
        server.expect(with(ANYONE).tag(1), 8, 1);
    }
}

fn the_parameter_gives_the_key() {
    set_parameter("auth_key", "none");
    let keyless = Node::open(Config::default());
    set_parameter("auth_key", "right");
    let server = Node::open(Config::named());
    // TCP does not even try, which tcp.rs checks.
    if !SETTINGS.uses_tcp {
        assert_refused(&keyless, server.name(), "auth_key");
    }
    assert_refused(&server, keyless.name(), "auth_key");
    assert_refused(&open_keyed(Config::default(), ["", "wrong"]), server.name(), "auth_key");
    assert_admitted(&open_keyed(Config::default(), ["", "right"]), &server);
}

fn a_key_is_offered_only_where_it_is_checked() {
    let sizes = |info: Info| (info.domain().auth_key_size, info.endpoint().auth_key_size);
    let offered = |keys| keyed_info(Config::default(), keys).map(sizes);
    let expected = if SETTINGS.provider.contains("verbs") || SETTINGS.uses_tcp { Ok((3, 4)) } else { Err(FI_ENODATA) };
    assert_eq!((offered(["", ""]), offered(["one", "four"])), (Ok((0, 0)), expected));
    assert_eq!(keyed_info(Config::default(), [&"k".repeat(257), ""]).err(), Some(FI_ENODATA));
    let mut hints = CONNECTED.hints();
    hints.endpoint_mut().auth_key_size = 8;
    assert_eq!(Query::new(&hints).first().err(), Some(FI_ENODATA));
}

fn assert_hidden(text: &[u8], secret: u64) {
    let spelled = [format!("{secret:x}"), format!("{:x}", secret.swap_bytes()), secret.to_string()];
    let lower = String::from_utf8_lossy(text).to_lowercase();
    assert!(secret != 0 && !spelled.iter().any(|form| lower.contains(form)));
    assert!(!text.windows(8).any(|bytes| bytes == secret.to_le_bytes()));
}

fn no_log_or_statistic_shows_a_secret() {
    // SAFETY: the scenario has started no thread.
    unsafe { std::env::set_var("FI_LOG_LEVEL", "debug") };
    set_parameter("stats", 1);
    set_parameter("auth_key", "open-sesame");
    let node = Node::open(Config::default());
    let peer = Peer::spawn_here().join(&node, Config::default());
    let names = [node.name(), peer.name()];
    converse(&node, &peer, 100);
    assert_refused(&Node::open(Config::default()), with_secret(names[1], 1), "is wrong");
    peer.close();
    node.await_refusal(peer.at);
    drop(node);
    let log = std::fs::read("/proc/self/fd/2").unwrap();
    let text = String::from_utf8_lossy(&log);
    assert!(text.contains("<info>") && text.contains("verbs_send") && !text.contains("open-sesame"));
    names.into_iter().for_each(|name| assert_hidden(&log, secret(name)));
}

fn no_socket_name_shows_a_secret() {
    let node = Node::open(Config::default());
    let peer = Peer::spawn_here().join(&node, Config::default());
    converse(&node, &peer, 100);
    let sockets = std::fs::read("/proc/net/unix").unwrap();
    assert!(String::from_utf8_lossy(&sockets).contains("weft-"));
    [node.name(), peer.name()].into_iter().for_each(|name| assert_hidden(&sockets, secret(name)));
}

fn the_status_page_shows_no_secret_and_no_payload() {
    let (node, peer) = connected_pair(Config::default());
    peer.run(move |node| drop(node.finish(node.send(with(peer.home).tag(0x5151_5151), 64, 1))));
    node.await_arrival(with(ANYONE).tag(0x5151_5151));
    linger(50);
    let paths = host::entries("/proc/self/fd").into_iter().map(|number| format!("/proc/self/fd/{number}"));
    let is_page =
        |path: &String| std::fs::read_link(path).is_ok_and(|file| file.to_string_lossy().contains("weft-status"));
    let page = std::fs::read(paths.into_iter().find(is_page).expect("a status page")).unwrap();
    let has = |bytes: &[u8]| page.windows(bytes.len()).any(|window| window == bytes);
    assert!(has(&0x5151_5151_u64.to_ne_bytes()) && !has(&Buffer::payload(64, 1).to_vec()[..8]));
    [node.name(), peer.name()].into_iter().for_each(|name| assert_hidden(&page[..8192], secret(name)));
}
