//! What RDM endpoints on a device do, with default settings, when a peer or the way to it is gone.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        an_unreachable_address_gives_an_error: verbs,
        a_refused_connect_gives_an_error: verbs,
        a_killed_peer_ends_every_operation: verbs,
        both_sides_can_close_in_mid_transfer: verbs,
        a_stopped_peer_is_not_taken_for_dead: verbs local,
        a_cut_link_ends_what_is_on_its_way: verbs apart,
        a_cut_link_ends_what_waits_for_an_answer: verbs apart,
        a_host_that_vanishes_during_a_connect_gives_an_error: verbs apart,
    ]
}

/// The promise holds in real time, however slow the machine.
const NOTICE: Duration = Duration::from_secs(10);

/// Waits for each operation's error, which the ledger finds by its context and takes only once.
fn assert_all_fail(node: &Node, since: Instant, ops: &[Op]) -> Errno {
    let errors: Vec<_> = ops.iter().map(|&op| node.wait(op).error.expect("an error")).collect();
    println!("{:?} after {:?}", errors[0], since.elapsed());
    assert!(since.elapsed() < NOTICE);
    linger(50);
    errors[0]
}

fn small_and_large(node: &Node, to: Address) -> [Op; 2] {
    [100, MIB].map(|len| node.send(with(to), len, 0))
}

fn assert_cannot_connect(host: &str, errors: &[i32]) {
    let node = Node::open(Config::default());
    let nobody = node.addresses.insert_service(host, "9").unwrap();
    let sends = small_and_large(&node, nobody);
    let error = assert_all_fail(&node, Instant::now(), &sends);
    assert!(errors.contains(&error.0));
    // A peer that has never been there may still come, so the next operation dials again.
    let again = small_and_large(&node, nobody);
    assert!(errors.contains(&assert_all_fail(&node, Instant::now(), &again).0));
}

fn an_unreachable_address_gives_an_error() {
    let vacant = std::env::var("VM_VACANT").expect("an address on the guests' network that nobody has");
    // A lone guest's interface has no address resolution that could fail.
    assert_cannot_connect(&vacant, &[libc::EHOSTUNREACH, libc::ETIMEDOUT]);
}

fn a_refused_connect_gives_an_error() {
    let agent = SETTINGS.agent.as_ref().and_then(|agent| agent.rsplit_once(':'));
    assert_cannot_connect(agent.map_or(SETTINGS.host(), |(host, _)| host), &[libc::ECONNREFUSED]);
}

fn a_killed_peer_ends_every_operation() {
    let (node, peer) = connected_pair(Config::default());
    let third = Peer::of(&node, Config::default());
    let window = peer.run(|peer| (peer.expose(Buffer::blank(MIB)), peer.hold()).0);
    let to = with(peer.at);
    let ops = [node.send(to, MIB, 0), node.send(to.flags(FI_DELIVERY_COMPLETE), 1, 0), node.read(to, window)];
    peer.kill();
    let error = assert_all_fail(&node, Instant::now(), &ops);
    assert_eq!(node.await_refusal(peer.at), error);
    converse(&node, &third, MIB);
}

fn both_sides_can_close_in_mid_transfer() {
    let mut peer = Peer::spawn();
    let begin = |node: &Node, other: Address| {
        (0..4).for_each(|_| _ = (node.receive(with(other), MIB), node.send(with(other), MIB, 1)));
    };
    for round in 0..5 {
        let node = Node::open(Config::default());
        peer = peer.join(&node, Config::default());
        converse(&node, &peer, 1);
        let home = peer.home;
        peer.run(move |peer| begin(peer, home));
        begin(&node, peer.at);
        linger(round);
        let closing = peer.start_closing();
        drop(node);
        closing.join();
    }
}

fn a_stopped_peer_is_not_taken_for_dead() {
    set_parameter("peer_timeout", 2000);
    set_parameter("connect_timeout", 2000);
    let (node, linked) = connected_pair(Config::default());
    let peers = [Peer::of(&node, Config::default()), linked];
    peers.iter().for_each(Peer::pause);
    let sends = peers.each_ref().map(|peer| node.send(with(peer.at), MIB, 1));
    linger(5000 / u64::from(SETTINGS.slowness));
    for (peer, send) in peers.iter().zip(sends) {
        peer.resume();
        peer.run(|peer| peer.expect(with(ANYONE), MIB, 1));
        node.finish(send);
    }
}

/// Drops all that this guest sends while `action` runs. The channel to the peer's process is silent too.
pub fn with_the_link_cut(action: impl FnOnce()) {
    // The shell mends the link when its input ends, so also if the scenario fails.
    const SCRIPT: &str = "tc qdisc add dev eth0 root netem loss 100% && echo && { cat; tc qdisc del dev eth0 root; }";
    assert!(std::env::var("VM_RANK").is_ok(), "only a guest's link may be cut");
    let mut shell = Command::new("sh");
    shell.args(["-c", SCRIPT]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut shell = shell.spawn().unwrap();
    std::io::Read::read_exact(shell.stdout.as_mut().unwrap(), &mut [0]).expect("cutting the link");
    action();
    assert!(shell.wait().unwrap().success());
}

/// Once the link is mended, a peer that is inserted again can be reached.
fn assert_recovers(node: &Node, peer: Peer) {
    node.remove(peer.at);
    converse(node, &peer.meet(node), MIB);
}

fn a_cut_link_ends_what_is_on_its_way() {
    let (node, peer) = connected_pair(Config::default());
    with_the_link_cut(|| {
        assert_eq!(assert_all_fail(&node, Instant::now(), &small_and_large(&node, peer.at)), FI_ETIMEDOUT);
    });
    assert_recovers(&node, peer);
}

fn a_cut_link_ends_what_waits_for_an_answer() {
    let (node, peer) = connected_pair(Config::default());
    let send = node.send(with(peer.at).tag(1), MIB, 0);
    // Otherwise the peer might notice first, and tell us.
    peer.run(|peer| (peer.await_arrival(with(ANYONE).tag(1)), peer.hold()));
    with_the_link_cut(|| assert_eq!(assert_all_fail(&node, Instant::now(), &[send]), FI_ETIMEDOUT));
    peer.run(|peer| peer.release());
    assert_recovers(&node, peer);
}

fn a_host_that_vanishes_during_a_connect_gives_an_error() {
    let (node, peer) = pair(Config::default());
    with_the_link_cut(|| {
        let sends = small_and_large(&node, peer.at);
        assert_all_fail(&node, Instant::now(), &sends);
    });
    assert_recovers(&node, peer);
}
