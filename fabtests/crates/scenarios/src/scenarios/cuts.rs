//! TCP links that are cut, and silent peers whose links are not. `fabtests/hosts/set-link` does the cutting.

use std::process::Command;
use std::time::Duration;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        open_operations_end_within_ten_seconds_and_an_idle_link_survives: tcp apart,
        a_lost_carrier_ends_them_too: tcp apart,
        a_peer_that_has_not_read_for_long_is_alive_until_the_cut: tcp apart,
        a_stopped_peer_is_alive_whatever_waits_on_it: tcp local,
    ]
}

const PROMISE: Duration = Duration::from_secs(10);

fn set_link(state: &str) {
    assert!(Command::new("set-link").arg(state).status().unwrap().success());
}

/// Each in its own way, these wait on a peer that is held: for a match, for an answer, and in the handshake.
fn start_waiting(node: &Node, [matching, answering, unmet]: &[Peer; 3]) -> [Op; 3] {
    [matching, answering].into_iter().for_each(|peer| converse(node, peer, 8));
    [matching, answering, unmet].into_iter().for_each(|peer| peer.run(|peer| peer.hold()));
    let delivery = with(answering.at).flags(FI_DELIVERY_COMPLETE);
    [node.send(with(matching.at), 8 * MIB, 1), node.send(delivery, 8, 1), node.send(with(unmet.at), 8, 1)]
}

fn cut_under_load(state: &str) {
    let (node, idle) = connected_pair(Config::default());
    let (peers, late) = ([(); 3].map(|()| Peer::of(&node, Config::default())), Peer::of(&node, Config::default()));
    let [matching, answering, unmet] = start_waiting(&node, &peers);
    converse(&node, &late, 8);
    linger(100);
    set_link(state);
    let unacknowledged = node.send(with(late.at).flags(FI_TRANSMIT_COMPLETE), 8, 1);
    within(PROMISE, "every operation to end", || node.is_settled());
    let errors = [matching, answering, unacknowledged, unmet].map(|op| node.wait(op).error.unwrap());
    set_link("sound");
    assert_eq!(errors, [FI_ETIMEDOUT, FI_ETIMEDOUT, FI_ETIMEDOUT, FI_EHOSTUNREACH]);
    let ((), warnings) = host::warnings(|| converse(&node, &idle, 8));
    assert_eq!(warnings, [""; 0]);
    converse(&node, &late, 8);
}

fn open_operations_end_within_ten_seconds_and_an_idle_link_survives() {
    cut_under_load("lossy");
}

fn a_lost_carrier_ends_them_too() {
    cut_under_load("down");
}

/// Fills the socket to a peer that does not read, and gives an operation that is behind all that.
fn fill_socket(node: &Node, peer: &Peer) -> Op {
    (0..64).for_each(|seed| _ = node.send(with(peer.at), 500_000, seed));
    node.send(with(peer.at).flags(FI_DELIVERY_COMPLETE), 500_000, 64)
}

fn a_peer_that_has_not_read_for_long_is_alive_until_the_cut() {
    let (node, peer) = connected_pair(Config::default());
    peer.run(|peer| peer.hold());
    let last = fill_socket(&node, &peer);
    // By then the kernel asks for room only every 25 s.
    linger(27_000 / u64::from(SETTINGS.slowness));
    assert!(!node.has_ended(last));
    set_link("lossy");
    within(PROMISE, "every operation to end", || node.is_settled());
    set_link("sound");
    assert_eq!(node.wait(last).error, Some(FI_ETIMEDOUT));
}

fn a_stopped_peer_is_alive_whatever_waits_on_it() {
    set_parameter("connect_timeout", 1000 * SETTINGS.slowness);
    set_parameter("peer_timeout", 3000);
    let (node, full) = connected_pair(Config::default());
    let peers = [(); 3].map(|()| Peer::of(&node, Config::default()));
    let waiting = start_waiting(&node, &peers);
    peers.iter().chain([&full]).for_each(Peer::pause);
    let last = fill_socket(&node, &full);
    linger(13_000 / u64::from(SETTINGS.slowness));
    assert!(!waiting.into_iter().chain([last]).any(|op| node.has_ended(op)));
    peers.iter().chain([&full]).for_each(Peer::resume);
    full.run(|peer| (0..=64).for_each(|seed| _ = peer.expect(with(ANYONE), 500_000, seed)));
    for (peer, len) in peers.iter().zip([8 * MIB, 8, 8]) {
        peer.run(move |peer| (peer.release(), peer.expect(with(ANYONE), len, 1)));
    }
    node.finish_all();
}
