//! The endpoints of a device with software that is not Weft: libfabric's own `verbs`, and a program
//! that knows only librdmacm.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use weft_process::Guard;

use super::busy_connections::transfer_everything;
use super::cut_connections::stay_idle;
use super::datagrams::insert;
use crate::fabric::*;
use crate::harness::*;

/// Names the program built from `fabtests/guest/rdma_peer.c`.
const PROGRAM: &str = "WEFT_TEST_RDMA_PEER";

pub fn all() -> Vec<Scenario> {
    let mut all = crate::scenarios![
        upstream_calls_us: verbs,
        we_call_upstream: verbs,
        upstream_exchanges_datagrams_with_us: verbs local,
    ];
    for style in ["synchronous", "event-driven", "external"].into_iter().filter(|_| std::env::var_os(PROGRAM).is_some())
    {
        let scenario =
            |role, run: fn(&str)| Scenario::new(module_path!(), &format!("plain_{style}_{role}"), move || run(style));
        all.extend([scenario("client", serve_a_plain_client), scenario("server", call_a_plain_server)]);
    }
    if std::env::var_os(PROGRAM).is_some() {
        all.extend(crate::scenarios![a_caller_that_talks_nonsense_is_cut_off: verbs local]);
    }
    all
}

const OURS: EndpointKind = EndpointKind { format: sys::FI_SOCKADDR_IN, ..CONNECTED };
const THEIRS: EndpointKind = EndpointKind { provider: Some("verbs"), ..OURS };
const CONNECTED_EVENT: Result<u32> = Ok(sys::FI_CONNECTED);
/// Longer than the default `keepalive`, so that the stranger gets a probe.
const PAUSE: Duration = Duration::from_millis(2500);

fn talk_to_upstream(party: &Party, peer: &Peer) {
    let protocol = party.domain.info.endpoint().protocol;
    assert_eq!(peer.act(|peer| peer.domain.info.endpoint().protocol), protocol);
    stay_idle(party, PAUSE);
    transfer_everything(party, peer);
    let (receive, window) = (party.receive(5000), party.window(&party.memory(5000)));
    peer.act(move |peer| {
        peer.finish(peer.post(Transfer::Write(&[peer.payload(5000, 1)], &[window])));
        peer.send(ANYONE, 5000, 2);
    });
    party.expect(receive, 2);
    party.exposed(window).assert_holds(1);
    peer.act(|peer| peer.endpoint.shutdown(0).unwrap());
    party.expect_end();
}

fn upstream_calls_us() {
    let listener = Listener::open(OURS);
    let (name, peer) = (listener.passive.name(), Peer::with_party(THEIRS, || Party::open(THEIRS.info())));
    let calling = peer.start_bare(move || {
        own_party().endpoint.connect(name, b"theirs").unwrap();
        own_party().expect_event(CONNECTED_EVENT, b"ours");
    });
    let party = Party::accepting(listener.request(b"theirs"), b"ours");
    party.expect_event(CONNECTED_EVENT, &[]);
    calling.join();
    talk_to_upstream(&party, &peer);
}

fn we_call_upstream() {
    thread_local!(static LISTENER: Listener = Listener::open(THEIRS));
    let peer = Peer::with_party(THEIRS, || Party::open(THEIRS.info()));
    let name = peer.run_bare(|| LISTENER.with(|listener| listener.passive.name()));
    let serving = peer.start_bare(|| {
        LISTENER.with(|listener| {
            listener.passive.reject(&listener.request(b"first"), b"no").unwrap();
            keep_party(Party::accepting(listener.request(b"second"), b"yes"));
        });
        own_party().expect_event(CONNECTED_EVENT, &[]);
    });
    Party::calling(OURS, name, b"first").expect_event(Err(FI_ECONNREFUSED), b"no");
    let party = Party::calling(OURS, name, b"second");
    party.expect_event(CONNECTED_EVENT, b"yes");
    serving.join();
    talk_to_upstream(&party, &peer);
}

fn upstream_exchanges_datagrams_with_us() {
    const OURS: EndpointKind = EndpointKind { format: sys::FI_ADDR_IB_UD, ..DATAGRAM };
    const THEIRS: EndpointKind = EndpointKind { provider: Some("verbs"), ..OURS };
    let party = Party::open(OURS.info());
    // Upstream takes the port's first GID unless it is told, and on RoCE both sides need one IP version.
    // SAFETY: the name is a C string.
    let table = format!("/sys/class/infiniband/{}/ports/1/gids", unsafe { text(party.domain.info.domain().name) });
    let own = std::net::Ipv6Addr::from(*party.endpoint.name().bytes.first_chunk::<16>().unwrap());
    let has_own = |index: &u8| std::fs::read_to_string(format!("{table}/{index}")).unwrap().trim().parse() == Ok(own);
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var("FI_VERBS_GID_IDX", (0..16).find(has_own).unwrap().to_string()) };
    let peer = Peer::with_party(THEIRS, || Party::open(THEIRS.info()));
    let (name, receive) = (party.endpoint.name(), party.receive(500));
    let (theirs, prefix) = peer.act(|peer| (peer.endpoint.name(), peer.domain.info.endpoint().msg_prefix_size));
    let (context, window) = peer.act(move |peer| peer.receive(prefix + 500));
    party.send(insert(&party, theirs), 500, 1);
    peer.act(move |peer| {
        peer.finish(context);
        peer.exposed(window).rest(prefix).assert_holds(1);
        peer.send(insert(peer, name), 500, 2);
    });
    party.expect(receive, 2);
}

/// The sizes and patterns of `rdma_peer.c`.
const SIZE: usize = 20_000;

fn pattern(seed: usize) -> Vec<u8> {
    (0..SIZE).map(|index| (seed + index % 251) as u8).collect()
}

fn plain_peer(style: &str, role: &str, port: u16) -> Command {
    let mut command = Command::new(std::env::var_os(PROGRAM).unwrap());
    command.args([style, role, SETTINGS.host(), &port.to_string()]);
    command
}

fn talk_to_a_plain_peer(party: &Party, mut peer: Guard, is_client: bool) {
    let ((offered, offer), done) = (party.receive(16 + SIZE), party.receive(1));
    let (target, ours, source) = (party.memory(SIZE), party.memory(16 + SIZE), party.memory(SIZE));
    let window = party.window(&target);
    ours.store(0, &[&window.address.to_ne_bytes()[..], &window.key.to_ne_bytes(), &pattern(2)].concat());
    source.store(0, &pattern(4));
    // The client speaks first in each step.
    let exchange = |send: Buffer, receive: u64| {
        let sent = is_client.then(|| party.post(Transfer::Send(std::slice::from_ref(&send))));
        party.finish(receive);
        party.finish(sent.unwrap_or_else(|| party.post(Transfer::Send(&[send]))));
    };
    exchange(ours, offered);
    // The peer may have gone on, so only the event queue is sure to be quiet.
    assert_eq!(party.events.read(PAUSE.as_millis() as i32, 0).err(), Some(FI_EAGAIN));
    let offer = party.exposed(offer);
    assert_eq!(offer.rest(16).to_vec(), pattern(1));
    let theirs = Window { address: offer.word(), key: offer.rest(8).word(), len: SIZE };
    party.finish(party.post(Transfer::Write(std::slice::from_ref(&source), &[theirs])));
    exchange(source.part(0, 1), done.0);
    assert_eq!(target.to_vec(), pattern(3));
    if is_client {
        party.endpoint.shutdown(0).unwrap();
    }
    party.expect_end();
    assert!(until("the peer's exit", || peer.status()).success());
}

fn serve_a_plain_client(style: &str) {
    let listener = Listener::open(OURS);
    let [_, _, high, low, ..] = listener.passive.name().bytes;
    let peer = Guard::spawn(&mut plain_peer(style, "client", u16::from_be_bytes([high, low]))).unwrap();
    let party = Party::accepting(listener.request(b"plain"), b"weft");
    party.expect_event(CONNECTED_EVENT, &[]);
    talk_to_a_plain_peer(&party, peer, false);
}

fn call_a_plain_server(style: &str) {
    let (reader, writer) = std::io::pipe().unwrap();
    let peer = Guard::spawn(plain_peer(style, "server", 0).stdout(Stdio::from(writer))).unwrap();
    let port = BufReader::new(reader).lines().next().expect("a port").unwrap().parse().unwrap();
    let party = Party::calling(OURS, OURS.resolve(SETTINGS.host(), port), b"weft");
    party.expect_event(CONNECTED_EVENT, b"plain");
    talk_to_a_plain_peer(&party, peer, true);
}

/// Calls an RDM endpoint, and says whether the call was accepted. If so, the frame is sent.
fn call_with(node: &Node, data: &[u8], frame: &[u8]) -> bool {
    let [_, _, _, _, _, low, high, ..] = node.name().bytes;
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let mut command = plain_peer("event-driven", "liar", u16::from_le_bytes([low, high]));
    let mut liar = Guard::spawn(command.args([hex(data), hex(frame)])).unwrap();
    let status = until("the caller's exit", || liar.status()).code();
    assert!(matches!(status, Some(0 | 2)), "{status:?}");
    status == Some(0)
}

/// The request of an endpoint on the listener's host that has no secret of its own, with its proof.
fn proved_request(version: u8, listener: Name) -> Vec<u8> {
    let (attempt, mut own) = ([version, 1, 0, 0, 7, 7, 7, 7], Node::open(Config::default()).name().bytes);
    let key = siphasher::sip128::SipHasher24::new().hash(&listener.bytes[24..32]).as_bytes();
    let hash = |parts: &[&[u8]]| siphasher::sip::SipHasher24::new_with_key(&key).hash(&parts.concat()).to_le_bytes();
    own[24..32].fill(0);
    let proof = hash(&[&[1], &attempt, &own[..48], &listener.bytes[32..48], &listener.bytes[5..7]]);
    [&attempt[..], &own[3..24], &hash(&[&[3], &proof]), &own[32..40], &proof].concat()
}

fn a_caller_that_talks_nonsense_is_cut_off() {
    const VERSION: u8 = 5;
    let (node, other) = connected_pair(Config::default());
    let hello = |version| proved_request(version, node.name());
    for data in [b"%s%n".to_vec(), hello(VERSION + 1), vec![0xFF; 56]] {
        let (accepted, warnings) = host::warnings(|| call_with(&node, &data, &[]));
        assert!(!accepted && matches!(&warnings[..], [only] if only.contains("version")), "{warnings:?}");
    }
    assert!(!call_with(&node, b"Weft1234", &[]), "a queue pair for RDMA was given to a stranger");
    // Too short for a header, of no known kind, and granting more credits than there are.
    let mut overpaid = [0; 24];
    overpaid[..6].copy_from_slice(&[1, 0, 0, 0, 0xFF, 0xFF]);
    for frame in [&[1; 5][..], &[0xFF; 200], &overpaid] {
        let (accepted, warnings) = host::warnings(|| call_with(&node, &hello(VERSION), frame));
        assert!(accepted && warnings.iter().filter(|text| text.contains("cutting off")).count() == 1, "{warnings:?}");
    }
    assert!(node.peek(with(ANYONE).any_tag()).is_none());
    exercise(&node, &other);
}
