//! One `weft` endpoint with peers over shared memory and over verbs.

use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        each_peer_is_reached_by_its_own_transport: hybrid,
        a_wildcard_receive_matches_either_transport: hybrid,
        one_key_and_one_atomic_serve_both_transports: hybrid,
        one_wait_is_woken_by_either_transport: hybrid,
        the_death_of_one_peer_spares_the_other_transport: hybrid,
        a_neighbour_of_another_user_is_reached_by_verbs: hybrid root,
    ]
}

/// A node, a peer beside it, and one that shared memory cannot reach: on the other host if there is one, and
/// otherwise with a socket directory of its own, like a container.
fn trio(config: Config) -> (Arc<Node>, [Peer; 2]) {
    let (node, far) = (Node::open(config), Peer::spawn());
    if SETTINGS.agent.is_none() {
        far.run_bare(|| set_parameter("socket_dir", std::env::temp_dir().display()));
    }
    let peers = [Peer::spawn_here(), far].map(|peer| peer.join(&node, Config::default()));
    (node, peers)
}

/// The messages that an endpoint has sent by shared memory, and by verbs.
fn counts(node: &Node) -> [u64; 2] {
    let total = |paths: &[&str]| paths.iter().map(|path| node.endpoint.path_stats(path).unwrap().messages).sum();
    [total(&["inline", "inject", "cma", "sar", "mmap"]), total(&["verbs_send", "verbs_rdma"])]
}

fn each_peer_is_reached_by_its_own_transport() {
    let (node, [near, far]) = trio(Config::default());
    let each = SAMPLE_SIZES.len() as u64;
    assert_ne!(node.info().caps & FI_REMOTE_COMM, 0);
    exercise(&node, &near);
    assert_eq!((counts(&node), near.run(|peer| counts(peer))), ([3 * each, 0], [each, 0]));
    exercise(&node, &far);
    assert_eq!((counts(&node), far.run(|peer| counts(peer))), ([3 * each, 3 * each], [0, each]));
}

fn a_wildcard_receive_matches_either_transport() {
    let (node, peers) = trio(Config::default());
    for (len, turn) in [100, MIB].into_iter().flat_map(|len| [[0, 1], [1, 0]].map(|turn| (len, turn))) {
        let send = |peer: &Peer| {
            let (home, tag) = (peer.home, peer.at);
            peer.run(move |peer| peer.send(with(home).tag(tag), len, tag));
        };
        let senders = turn.map(|index| &peers[index]);
        for (peer, receive) in senders.into_iter().zip([(); 2].map(|()| node.receive(with(ANYONE).any_tag(), len))) {
            send(peer);
            assert_eq!(node.wait(receive).holds(len, peer.at).source, peer.at);
        }
        // Unexpected messages are matched in the order of their arrival.
        for peer in senders {
            send(peer);
            node.await_arrival(with(peer.at).any_tag());
        }
        for peer in senders {
            assert_eq!(node.expect(with(ANYONE).any_tag(), len, peer.at).source, peer.at);
        }
    }
}

fn one_key_and_one_atomic_serve_both_transports() {
    const ADDS: u64 = 50;
    let (node, peers) = trio(Config::default());
    let (number, memory) = (node.expose(Buffer::of(&[0; 8])), node.expose(Buffer::blank(MIB)));
    let adders = peers.each_ref().map(|peer| {
        let home = peer.home;
        peer.start(move |peer| (0..ADDS).map(|_| peer.fetch_add(with(home), number, 1)).sum::<u64>())
    });
    assert_eq!(adders.map(|adder| adder.join()).iter().sum::<u64>(), (0..2 * ADDS).sum());
    for (seed, [writer, reader]) in [(1, [&peers[0], &peers[1]]), (2, [&peers[1], &peers[0]])] {
        let (to, from) = (with(writer.home).flags(FI_DELIVERY_COMPLETE), with(reader.home));
        writer.run(move |peer| drop(peer.finish(peer.write(to, memory, seed))));
        reader.run(move |peer| peer.finish(peer.read(from, memory)).memory().assert_holds(seed));
    }
}

fn one_wait_is_woken_by_either_transport() {
    let (node, peers) = trio(Config { wait: sys::fi_wait_obj_FI_WAIT_FD, ..Config::default() });
    // Each peer first wakes the node with its connection, and then on a link that is up.
    for peer in peers.iter().chain(&peers) {
        let (home, receive) = (peer.home, node.receive(with(ANYONE), 100));
        let sender = peer.start(move |peer| {
            linger(50);
            peer.finish(peer.send(with(home), 100, 1));
        });
        assert!(node.record(node.queue.read_blocking(30_000)), "the wait timed out");
        assert_eq!(node.wait(receive).holds(100, 1).source, peer.at);
        sender.join();
    }
}

fn the_death_of_one_peer_spares_the_other_transport() {
    for victim in 0..2 {
        let (node, peers) = trio(Config::default());
        peers.iter().for_each(|peer| converse(&node, peer, 1));
        let [doomed, spared] = [victim, 1 - victim].map(|index| node.send(with(peers[index].at), MIB, 1));
        peers[victim].kill();
        assert!(node.wait(doomed).error.is_some());
        peers[1 - victim].run(|peer| peer.expect(with(ANYONE), MIB, 1));
        node.finish(spared);
    }
}

fn a_neighbour_of_another_user_is_reached_by_verbs() {
    let node = Node::open(Config::default());
    let [called, calling] = [(); 2].map(|()| {
        let peer = Peer::spawn_here();
        peer.run_bare(host::act_as_nobody);
        peer.join(&node, Config::default())
    });
    converse(&node, &called, MIB);
    deliver_back(&node, &calling, MIB);
    deliver(&node, &calling, MIB);
    assert_eq!(counts(&node), [0, 2]);
}
