//! What is particular to TCP: which endpoints open a port, who gets past it, and one socket for each pair.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::socket::{SockaddrIn, getpeername, getsockname, getsockopt, sockopt};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_pair_has_one_socket_even_if_both_call_at_once: tcp local,
        a_well_known_port_stays_closed_without_a_key: tcp local,
        an_endpoint_for_this_host_alone_opens_no_port: tcp local,
        an_unreachable_peer_is_named_with_each_transports_reason: tcp local,
        nonsense_gets_no_answer_and_another_version_is_told: tcp local,
        a_recorded_handshake_cannot_be_repeated: tcp local,
        strangers_are_bounded_and_keep_no_peer_out: tcp local,
        a_reset_ends_the_open_operations_and_the_next_dials_again: tcp local,
        first_sends_outlast_a_sender_that_computes: tcp local,
        a_side_that_computes_while_its_call_is_crossed_loses_no_send: tcp local,
        a_read_has_its_data_though_its_target_has_gone: tcp local,
        a_name_without_the_secret_does_not_open_the_port: tcp local,
        a_burst_arrives_with_no_further_call: tcp local,
        only_bbr_is_replaced_and_it_can_be_kept: tcp local,
        injects_to_a_peer_that_computes_before_the_first_contact_need_no_further_call: tcp local,
        completed_sends_outlast_a_close_with_unread_data: tcp local,
        completed_sends_outlast_a_kill_with_unread_data: tcp local,
        a_link_that_both_sides_leave_waits_for_a_peer_that_computes: tcp local,
    ]
}

fn port_of(name: Name) -> u16 {
    u16::from_le_bytes([name.bytes[5], name.bytes[6]])
}

fn call(name: Name) -> TcpStream {
    let stream = TcpStream::connect((SETTINGS.host(), port_of(name))).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

/// The next `len` bytes, or fewer if the stream ends.
fn hear(mut stream: &TcpStream, len: usize) -> Vec<u8> {
    let (mut bytes, mut room) = (Vec::new(), vec![0; len]);
    until("bytes or the end", || match stream.read(&mut room[bytes.len()..]) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        Ok(0) | Err(_) => Some(()),
        Ok(count) => {
            bytes.extend(&room[bytes.len()..][..count]);
            (bytes.len() == len).then_some(())
        }
    });
    bytes
}

/// The descriptors of this process's IPv4 sockets that are connected, or of the others.
fn sockets(are_connected: bool) -> Vec<i32> {
    let all = host::entries("/proc/self/fd").into_iter().map(|name| name.parse().unwrap());
    all.filter(|&fd| getsockname::<SockaddrIn>(fd).is_ok() && getpeername::<SockaddrIn>(fd).is_ok() == are_connected)
        .collect()
}

fn a_pair_has_one_socket_even_if_both_call_at_once() {
    let node = Node::open(Config::default());
    for round in 0..40 {
        let peer = Peer::of(&node, Config::default());
        assert_eq!(peer.run(|_| sockets(true).len()), 0, "a socket before the first use");
        let home = peer.home;
        let theirs = peer.start(move |peer| (peer.send_stream(home, 0..20, 15), peer.expect_stream(home, 0..20, 15)));
        std::thread::sleep(Duration::from_micros(5 * round));
        node.send_stream(peer.at, 0..20, 15);
        node.expect_stream(peer.at, 0..20, 15);
        theirs.join();
        until("the losing attempt to go", || (peer.run(|_| sockets(true).len()) == 1).then_some(()));
    }
}

/// Opens an endpoint that has shared memory too, which has to have no port and to say why.
fn assert_no_port(open: impl FnOnce() -> Arc<Node>, cause: &str) {
    let far = Peer::spawn();
    far.open(Config::default());
    set_parameter("transports", "shm,tcp");
    let node = open();
    assert_eq!(sockets(false), []);
    let (inserted, warnings) = host::warnings(|| node.addresses.insert(far.name()));
    assert!(inserted.is_err());
    assert!(warnings.iter().any(|text| text.contains(cause)), "{warnings:?}");
    converse(&node, &Peer::of(&node, Config::default()), 8);
}

fn a_well_known_port_stays_closed_without_a_key() {
    set_parameter("auth_key", "none");
    assert_no_port(|| Node::open(Config::named()), "fi_weft_auth_key is not set");
}

fn an_endpoint_for_this_host_alone_opens_no_port() {
    assert_no_port(|| Node::open(Config::default().and_caps(FI_LOCAL_COMM)), "only for fi_local_comm");
    let both = Node::open(Config::default().and_caps(FI_LOCAL_COMM | FI_REMOTE_COMM));
    assert_eq!((sockets(false).len(), both.info().caps & FI_REMOTE_COMM), (1, FI_REMOTE_COMM));
}

fn an_unreachable_peer_is_named_with_each_transports_reason() {
    set_parameter("connect_timeout", 100);
    let (gone, node) = (Node::open(Config::default()).name(), Node::open(Config::default()));
    let (done, warnings) = host::warnings(|| node.wait(node.send(with(node.insert(gone)), 8, 1)));
    assert_eq!(done.error, Some(FI_EHOSTUNREACH));
    let socket = format!("peer at {}:{}", SETTINGS.host(), port_of(gone));
    let parts = [&socket, "by shm: fi_weft_transports", "by verbs: fi_weft_transports", "by tcp: cannot connect"];
    assert!(warnings.iter().any(|text| parts.iter().all(|part| text.contains(part))), "{warnings:?}");
}

fn nonsense_gets_no_answer_and_another_version_is_told() {
    let (node, peer) = connected_pair(Config::default());
    let answer = |bytes: &[u8]| {
        let mut stream = call(node.name());
        stream.write_all(bytes).unwrap();
        hear(&stream, 100)
    };
    let (answers, warnings) = host::warnings(|| [answer(b"GET / HTTP/1.0\r\n\r\n"), answer(b"Weft\xff")]);
    assert_eq!((answers[0].len(), &answers[1][..6]), (0, &b"Weft\x01\x05"[..]));
    assert!(warnings[0].contains("not an endpoint") && warnings[1].contains("version"), "{warnings:?}");
    converse(&node, &peer, 8);
}

/// What a dialler says to a port of ours is worth nothing at the endpoint whose secret it has.
fn a_recorded_handshake_cannot_be_repeated() {
    let ([node, caller], trap) =
        ([(); 2].map(|()| Node::open(Config::default())), TcpListener::bind((SETTINGS.host(), 0)));
    let (trap, mut name) = (trap.unwrap(), node.name());
    trap.set_nonblocking(true).unwrap();
    name.bytes[5..7].copy_from_slice(&trap.local_addr().as_ref().map(SocketAddr::port).unwrap().to_le_bytes());
    caller.send(with(caller.insert(name)), 8, 1);
    let (caught, _) = until("the call", || trap.accept().ok());
    caught.set_nonblocking(true).unwrap();
    let (request, mut repeated) = (hear(&caught, 88), call(node.name()));
    repeated.write_all(&request).unwrap();
    assert_eq!(&hear(&repeated, 100)[..6], b"Weft\x01\x04", "the answer is not a refusal");
}

fn strangers_are_bounded_and_keep_no_peer_out() {
    let (node, stranger) = (Node::open(Config::default()), Peer::spawn());
    let (name, before) = (node.name(), host::Usage::now());
    let knock = move || {
        let streams = (0..300).map(|_| call(name)).inspect(|mut stream| stream.write_all(b"Wef").unwrap());
        std::mem::forget(streams.collect::<Vec<_>>());
    };
    stranger.run_bare(knock);
    linger(100);
    assert!((1..=32).contains(&sockets(true).len()));
    let peer = Peer::of(&node, Config::default());
    let knocking = stranger.start_bare(knock);
    deliver_back(&node, &peer, 8);
    knocking.join();
    drop(peer);
    within(Duration::from_secs(7), "the strangers to be dropped", || sockets(true).is_empty());
    before.assert_level(256 * KIB);
}

fn a_reset_ends_the_open_operations_and_the_next_dials_again() {
    let (node, peer) = connected_pair(Config::default());
    let send = node.send(with(peer.at).tag(1), 8 * MIB, 1);
    peer.run(|peer| peer.await_arrival(with(ANYONE).tag(1)));
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the call reads one address. With this family it resets the connection.
    peer.run(move |_| assert_eq!(unsafe { libc::connect(sockets(true)[0], &nowhere, 16) }, 0));
    assert_eq!(node.wait(send).error, Some(FI_ECONNRESET));
    converse(&node, &peer, 8);
}

/// Which half is put to the test depends on the host's default.
fn only_bbr_is_replaced_and_it_can_be_kept() {
    let in_use = || {
        // SAFETY: the endpoint has the descriptor open throughout.
        let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(sockets(true)[0]) };
        let name = getsockopt(&socket, sockopt::TcpCongestion).unwrap();
        ["bbr", "cubic", "reno"].map(|known| name.as_encoded_bytes().starts_with(known.as_bytes()))
    };
    let default = std::fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control").unwrap();
    let default = ["bbr", "cubic", "reno"].map(|known| default.starts_with(known));
    for is_kept in [false, true] {
        set_parameter("keep_bbr", u8::from(is_kept));
        let sides = [(); 2].map(|()| Peer::spawn());
        sides.iter().for_each(|side| side.open(Config::default()));
        let name = sides[1].name();
        let sending = sides[0].start(move |node| _ = node.finish(node.send(with(node.insert(name)), 8, 1)));
        sides[1].run(|node| _ = node.expect(with(ANYONE), 8, 1));
        sending.join();
        for used in sides.iter().map(|side| side.run_bare(in_use)) {
            assert!(if default[0] && !is_kept { used[1] || used[2] } else { used == default }, "{used:?}");
        }
    }
}

/// The kernel holds the end of a burst back until the receiver acknowledges, which it would by itself after 40 ms.
fn a_burst_arrives_with_no_further_call() {
    let (node, peer) = connected_pair(Config::default());
    let home = peer.home;
    peer.run(|peer| peer.hold());
    let mut delays = Vec::from_iter((0..41).map(|round| {
        let count = 1 + round % 8 * 3;
        // A reply makes the kernel delay its next acknowledgements.
        deliver(&node, &peer, 8);
        let receives: Vec<_> = (0..count).map(|_| node.receive(with(ANYONE), 8)).collect();
        peer.run(move |peer| (0..count).for_each(|seed| _ = peer.send(with(home).call(Call::Inject), 8, seed)));
        let sent = Instant::now();
        receives.into_iter().zip(0..).for_each(|(op, seed)| _ = node.wait(op).holds(8, seed));
        sent.elapsed()
    }));
    delays.sort();
    println!("{}median {:?}, longest {:?}", host::REPORT, delays[20], delays[40]);
    assert!(delays[20] < Duration::from_millis(20), "{delays:?}");
}

fn injects_to_a_peer_that_computes_before_the_first_contact_need_no_further_call() {
    let (node, peer) = pair(Config::default());
    let threads = host::Usage::now().threads;
    peer.run(|peer| peer.hold());
    (0..1000).for_each(|seed| _ = node.send(with(peer.at).call(Call::Inject), 4096, seed));
    node.hold();
    peer.run(|peer| (0..1000).for_each(|seed| _ = peer.expect(with(ANYONE), 4096, seed)));
    until("the thread to end", || (host::Usage::now().threads == threads).then_some(()));
}

fn completed_sends_outlast_a_close_with_unread_data() {
    let (node, peer) = connected_pair(Config::default());
    let home = peer.home;
    node.hold();
    let count = peer.run(move |peer| {
        let sends = Vec::from_iter((0..100).map(|seed| peer.send(with(home), 20_000, seed)));
        linger(100);
        peer.hold();
        sends.into_iter().take_while(|&op| peer.has_ended(op)).count() as u64
    });
    assert!((1..100).contains(&count), "{count} sends have completed");
    node.send(with(peer.at).call(Call::Inject), 8, 1);
    let closing = peer.start_closing();
    linger(100);
    (0..count).for_each(|seed| _ = node.expect(with(ANYONE), 20_000, seed));
    closing.join();
}

/// The kernel of a process that dies with unread input drops what it has not sent.
fn completed_sends_outlast_a_kill_with_unread_data() {
    for size in [100, 5000, 20_000] {
        let (node, peer) = connected_pair(Config::default());
        let (home, posted) = (peer.home, 1000.min(4 * MIB / size) as u64);
        node.hold();
        let count = peer.run(move |peer| {
            let sends = Vec::from_iter((0..posted).map(|seed| peer.send(with(home), size, seed)));
            linger(100);
            peer.hold();
            sends.into_iter().take_while(|&op| peer.has_ended(op)).count() as u64
        });
        assert_ne!(count, 0);
        node.send(with(peer.at).call(Call::Inject), 8, 1);
        linger(20);
        peer.kill();
        node.release();
        (0..count).for_each(|seed| _ = node.expect(with(ANYONE), size, seed));
    }
}

fn a_link_that_both_sides_leave_waits_for_a_peer_that_computes() {
    set_parameter("connect_timeout", 500);
    let (node, peer) = connected_pair(Config::default());
    let home = peer.home;
    node.hold();
    peer.run(move |peer| (peer.remove(home), linger(20), peer.hold()).2);
    (0..100).for_each(|seed| {
        _ = node.try_post(with(peer.at).call(Call::Inject), Transfer::Send(&[Buffer::payload(4096, seed)])).unwrap()
    });
    node.remove(peer.at);
    node.release();
    let ((), warnings) = host::warnings(|| linger(1000));
    assert!(warnings.is_empty(), "{warnings:?}");
    peer.run(|peer| (peer.release(), (0..100).for_each(|seed| _ = peer.expect(with(ANYONE), 4096, seed))).1);
    until("the link to go", || sockets(true).is_empty().then_some(()));
}

/// More dials than one poll looks at, left alone for longer than the listeners and the timeout wait.
fn first_sends_outlast_a_sender_that_computes() {
    set_parameter("connect_timeout", 3000);
    let (node, domain) = (Node::open(Config::default()), Config::default().domain().unwrap());
    let others = Vec::from_iter((0..80).map(|_| Node::open_in(&domain, Config::default())));
    node.hold();
    let send = |other: &std::sync::Arc<Node>| {
        node.try_post(with(node.insert(other.name())), Transfer::Send(&[Buffer::payload(8, 1)])).unwrap()
    };
    let sends = Vec::from_iter(others.iter().map(send));
    linger(10_000 / u64::from(SETTINGS.slowness));
    node.release();
    sends.into_iter().for_each(|send| drop(node.finish(send)));
    others.iter().for_each(|other| _ = other.expect(with(ANYONE), 8, 1));
}

/// Which side of a pair gives way is drawn at random, so there are many pairs.
fn a_side_that_computes_while_its_call_is_crossed_loses_no_send() {
    set_parameter("connect_timeout", 300 * SETTINGS.slowness);
    let domain = Config::default().domain().unwrap();
    let pairs = Vec::from_iter((0..12).map(|_| [(); 2].map(|()| Node::open_in(&domain, Config::default()))));
    pairs.iter().flatten().for_each(|node| node.hold());
    let call = |from: &Node, to: &Node| {
        from.try_post(with(from.insert(to.name())), Transfer::Send(&[Buffer::payload(8, 1)])).unwrap()
    };
    let sends = Vec::from_iter(pairs.iter().map(|[slow, quick]| {
        let sends = [call(slow, quick), call(quick, slow)];
        // The slow side gets as far as its response and its challenge.
        quick.poll();
        slow.poll();
        quick.release();
        sends
    }));
    linger(400);
    for (pair, sends) in pairs.iter().zip(sends) {
        pair[0].release();
        pair.iter().zip(sends).for_each(|(node, send)| drop(node.finish(send)));
        pair.iter().for_each(|node| _ = node.expect(with(ANYONE), 8, 1));
    }
}

fn a_read_has_its_data_though_its_target_has_gone() {
    let (node, peer) = connected_pair(Config::default());
    let window = peer.run(|peer| peer.expose(Buffer::payload(20_000, 1)));
    node.hold();
    let read = node.read(with(peer.at), window);
    linger(200);
    peer.close();
    // The first draws a reset, and the second fails.
    for _ in 0..3 {
        _ = node.try_post(with(peer.at), Transfer::Send(&[Buffer::payload(8, 1)]));
        linger(20);
    }
    node.release();
    node.finish(read).memory().assert_holds(1);
    node.settle();
}

fn a_name_without_the_secret_does_not_open_the_port() {
    set_parameter("auth_key", "none");
    let node = Node::prepare(&Config::default().domain().unwrap(), Config::default()).unwrap();
    let name = node.name();
    node.endpoint.set_name(super::secrets::with_secret(name, 0)).unwrap();
    assert_eq!(node.name(), name);
}
