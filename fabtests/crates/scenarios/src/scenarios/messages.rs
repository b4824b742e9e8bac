//! Every call of `fi_msg(3)` and `fi_tagged(3)`, at every size.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        every_size_arrives_when_expected: each_path,
        every_size_arrives_when_unexpected: each_path,
        every_send_call_meets_every_receive_call,
        vectors_of_unequal_shapes_meet: each_path,
        an_injected_buffer_is_free_at_once,
        an_endpoint_can_send_to_itself: each_path,
        a_short_buffer_keeps_the_beginning_and_reports_the_rest: each_path,
        a_full_transmit_queue_says_try_again,
        several_senders_keep_their_order_and_their_bytes: each_path,
        both_directions_can_be_full_at_once: each_path,
    ]
}

fn every_size_arrives_when_expected() {
    let (node, peer) = pair(Config::default());
    for len in all_sizes() {
        println!("{len} bytes");
        let receive = peer.run(move |peer| peer.receive(with(ANYONE), len + 3));
        assert_eq!(node.finish(node.send(with(peer.at), len, 1)).flags, FI_MSG | FI_SEND);
        assert_eq!(peer.run(move |peer| peer.wait(receive).holds(len, 1).flags), FI_MSG | FI_RECV);
        converse(&node, &peer, len);
    }
}

fn every_size_arrives_when_unexpected() {
    let (node, peer) = pair(Config::default());
    for len in all_sizes() {
        println!("{len} bytes");
        node.send(with(peer.at), len, 1);
        node.send(with(peer.at).tag(5), len, 2);
        peer.run(move |peer| {
            assert_eq!(peer.await_arrival(with(ANYONE).tag(5)).len, len);
            peer.expect(with(ANYONE).tag(5), len, 2);
            peer.expect(with(ANYONE), len, 1);
        });
        assert_eq!(node.finish_all(), 2);
    }
}

fn every_send_call_meets_every_receive_call() {
    let (node, peer) = pair(Config::default());
    let inject_size = node.info().tx().inject_size;
    let cases = [None, Some(u64::MAX - 1)].into_iter().flat_map(|tag| Call::ALL.map(|call| (tag, call)));
    for ((tag, send), receive) in cases.flat_map(|case| Call::BASIC.map(|receive| (case, receive))) {
        for len in SAMPLE_SIZES.into_iter().chain([inject_size]).filter(|&len| len <= inject_size || !send.is_inject())
        {
            println!("{send:?} to {receive:?}, tag {tag:?}, {len} bytes");
            let (data, kind) = (fastrand::u64(..), if tag.is_some() { FI_TAGGED } else { FI_MSG });
            let op = node.send(with(peer.at).tag(tag).data(data).call(send), len, data);
            let entry = peer.run(move |peer| peer.expect(with(ANYONE).tag(tag).call(receive), len, data));
            if matches!(send, Call::Message | Call::Data | Call::InjectData) {
                assert_eq!((entry.flags, entry.data), (kind | FI_RECV | FI_REMOTE_CQ_DATA, data));
            } else {
                assert_eq!(entry.flags, kind | FI_RECV);
            }
            assert_eq!(entry.tag, tag.unwrap_or(0));
            assert!(send.is_inject() || node.finish(op).flags == kind | FI_SEND);
        }
    }
    assert_eq!(node.finish_all(), 0, "an inject call made an entry");
}

fn vectors_of_unequal_shapes_meet() {
    let (node, peer) = pair(Config::default());
    let limit = node.info().tx().iov_limit.min(node.info().rx().iov_limit);
    let shapes = (1..=limit).flat_map(|sent| (1..=limit).map(move |received| (sent, received)));
    for ((sent, received), len) in shapes.flat_map(|shape| SAMPLE_SIZES.map(|len| (shape, len))) {
        println!("{len} bytes from {sent} pieces to {received}");
        let request = with(ANYONE).tag(fastrand::bool().then_some(1)).call(Call::Vector);
        let pieces = Buffer::payload(len, 9).scatter(&cut(len, sent));
        node.post(Request { peer: peer.at, ..request }, Transfer::Send(&pieces));
        peer.run(move |peer| {
            let pieces = Buffer::blank(len + 5).scatter(&cut(len + 5, received));
            peer.wait(peer.post(request, Transfer::Receive(&pieces))).holds(len, 9);
        });
        node.finish_all();
    }
    node.finish(node.post(with(peer.at).call(Call::Vector), Transfer::Send(&[])));
    peer.run(|peer| drop(peer.wait(peer.post(with(ANYONE).call(Call::Vector), Transfer::Receive(&[]))).holds(0, 0)));
}

fn an_injected_buffer_is_free_at_once() {
    let (node, peer) = pair(Config::default());
    let bits = node.info().tx().inject_size.ilog2();
    // The receiver starts late, so that some of the messages have to wait at the sender.
    let receiver = peer.start(move |peer| {
        std::thread::sleep(std::time::Duration::from_millis(30));
        peer.expect_stream(ANYONE, 0..3000, bits);
    });
    for number in 0..3000 {
        let (request, buffer) = (with(peer.at).tag(number), [Buffer::payload(mixed_size(number, bits), number)]);
        node.post(
            if number < 1500 { request.flags(FI_INJECT) } else { request.call(Call::Inject) },
            Transfer::Send(&buffer),
        );
        buffer[0].clear();
    }
    receiver.join();
    assert_eq!(node.finish_all(), 1500);
}

fn an_endpoint_can_send_to_itself() {
    let node = Node::open(Config::default());
    let itself = Peer::at(Place::Itself, &node, Config::default());
    exercise(&node, &itself);
    for len in all_sizes() {
        let send = node.send(with(itself.at).tag(1), len, 3);
        node.await_arrival(with(itself.at).tag(1));
        assert_eq!(node.expect(with(itself.at).tag(1), len, 3).source, itself.at);
        node.finish(send);
    }
}

fn a_short_buffer_keeps_the_beginning_and_reports_the_rest() {
    let (node, peer) = pair(Config::default());
    let home = peer.home;
    for len in all_sizes().into_iter().filter(|&len| len > 0) {
        for (room, expected) in [(0, true), (len / 2, false), (len / 2, true), (len - 1, false)] {
            println!("{len} bytes into {room}, expected: {expected}");
            let early = expected.then(|| node.receive(with(ANYONE).tag(1), room));
            peer.run(move |peer| [peer.send(with(home).tag(1), len, 1), peer.send(with(home).tag(2), 30, 2)]);
            node.expect(with(ANYONE).tag(2), 30, 2);
            let done = node.wait(early.unwrap_or_else(|| node.receive(with(ANYONE).tag(1), room)));
            assert_eq!((done.error, done.len, done.excess, done.tag), (Some(FI_ETRUNC), room, len - room, 1));
            done.memory().assert_holds(1);
            assert_eq!(peer.run(|peer| peer.finish_all()), 2);
        }
    }
}

fn a_full_transmit_queue_says_try_again() {
    let (node, peer) = connected_pair(Config::default());
    for call in [Call::Plain, Call::Inject] {
        peer.run(|peer| peer.hold());
        let send = |number| {
            let buffer = Buffer::payload(mixed_size(number, 11), number);
            node.try_post(with(peer.at).tag(number).call(call), Transfer::Send(&[buffer]))
        };
        let count = node.fill(20, send).len() as u64;
        assert!(call == Call::Inject || count >= node.info().tx().size as u64, "only {count} were accepted");
        let receiver = peer.start(move |peer| peer.expect_stream(ANYONE, 0..count + 100, 11));
        node.send_stream(peer.at, count..count + 100, 11);
        receiver.join();
        node.finish_all();
    }
}

fn several_senders_keep_their_order_and_their_bytes() {
    const EACH: u64 = 3000;
    let node = Node::open(Config::default());
    let peers: Vec<Peer> = (0..4).map(|_| Peer::of(&node, Config::default())).collect();
    let mut senders = Vec::new();
    for peer in &peers {
        let (first, home) = (peer.at * EACH, peer.home);
        senders.push(peer.start(move |peer| peer.send_stream(home, first..first + EACH, 18)));
    }
    let mut next = [0, EACH, 2 * EACH, 3 * EACH];
    let room = Buffer::blank(1 << 18);
    for _ in 0..4 * EACH {
        let done = node.finish(node.post(with(ANYONE).any_tag(), Transfer::Receive(std::slice::from_ref(&room))));
        let number = &mut next[done.source as usize];
        assert_eq!((done.tag, done.len), (*number, mixed_size(*number, 18)));
        room.part(0, done.len).assert_holds(*number);
        *number += 1;
    }
    senders.into_iter().for_each(|sender| sender.join());
}

fn both_directions_can_be_full_at_once() {
    fn cross(node: &Node, other: Address) {
        for number in 0..600 {
            node.send(with(other).tag(number), mixed_size(number, 19), number);
        }
        node.expect_stream(other, 0..600, 19);
        assert_eq!(node.finish_all(), 600);
    }
    let (node, peer) = pair(Config::default());
    let other = peer.start(move |node| cross(node, peer.home));
    cross(&node, peer.at);
    other.join();
}
