//! Which receive a message meets: tags, sources, order, peek, claim, discard and cancel.

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        matching_follows_a_plain_model,
        a_large_message_is_matched_before_a_later_small_one: each_path,
        sources_are_ignored_without_directed_receive,
        a_peek_describes_a_message_and_leaves_it,
        a_claimed_message_goes_only_to_its_claim: each_path,
        a_discarded_message_is_gone_and_its_send_completes: each_path,
        a_cancelled_receive_ends_once_and_takes_nothing,
    ]
}

/// Random posts and arrivals from two senders, against two lists that are searched from the front.
fn matching_follows_a_plain_model() {
    let node = Node::open(Config::default());
    let senders = [0, 1].map(|_| Peer::at(Place::Neighbour, &node, Config::default()));
    let meets = |receive: &Request, message: &Request| {
        let tags = match (receive.tag, message.tag) {
            (Some(wanted), Some(tag)) => (wanted ^ tag) & !receive.ignore == 0,
            (wanted, tag) => wanted == tag,
        };
        tags && [ANYONE, message.peer].contains(&receive.peer)
    };
    // Bits 0, 1 and 63, so that both ends of the tag count.
    let bits = || fastrand::u64(..) & (1 << 63 | 3);
    let (mut posted, mut arrived) = (Vec::<(Request, Op)>::new(), Vec::<(Request, u64)>::new());
    for seed in 0..3000 {
        let (sender, tag) = (&senders[fastrand::usize(..2)], (fastrand::u8(..5) > 0).then(bits));
        // The balance swings, so that both lists get long in turn.
        if fastrand::u64(..10) < 3 + seed / 300 % 2 * 4 {
            let (home, message) = (sender.home, with(sender.at).tag(tag));
            sender.run(move |node| {
                drop(node.finish(node.send(with(home).tag(tag).flags(FI_DELIVERY_COMPLETE), 16, seed)))
            });
            match posted.iter().position(|(receive, _)| meets(receive, &message)) {
                Some(index) => drop(node.wait(posted.remove(index).1).holds(16, seed)),
                None => arrived.push((message, seed)),
            }
        } else {
            let source = if fastrand::bool() { sender.at } else { ANYONE };
            let receive = Request { ignore: if fastrand::bool() { bits() } else { 0 }, ..with(source).tag(tag) };
            let op = node.receive(receive, 16);
            match arrived.iter().position(|(message, _)| meets(&receive, message)) {
                Some(index) => drop(node.wait(op).holds(16, arrived.remove(index).1)),
                None => posted.push((receive, op)),
            }
        }
    }
    assert!(!posted.iter().any(|&(_, op)| node.has_ended(op)));
}

fn a_large_message_is_matched_before_a_later_small_one() {
    let (node, peer) = pair(Config::default());
    let (sizes, home) = ([2 * MIB, 1, 40_000, 0, MIB, 5000, 8], peer.home);
    for expected in [true, false] {
        let receives = expected.then(|| sizes.map(|_| node.receive(with(ANYONE).tag(1), 2 * MIB)));
        peer.run(move |peer| {
            (sizes.map(|len| peer.send(with(home).tag(1), len, len as u64)), peer.send(with(home), 0, 0))
        });
        node.expect(with(ANYONE), 0, 0);
        let receives = receives.unwrap_or_else(|| sizes.map(|_| node.receive(with(ANYONE).tag(1), 2 * MIB)));
        for (receive, len) in receives.into_iter().zip(sizes) {
            node.wait(receive).holds(len, len as u64);
        }
    }
}

fn sources_are_ignored_without_directed_receive() {
    let (node, peer) = pair(Config { caps: FI_MSG | FI_TAGGED, ..Config::default() });
    let itself = node.insert(node.name());
    for tag in [None, Some(1)] {
        peer.run(move |node| node.send(with(peer.home).tag(tag), 10, 1));
        node.expect(with(itself).tag(tag), 10, 1);
    }
}

fn look(node: &Node, op: Op, tag: u64, flags: u64, buffers: &[Buffer]) -> Done {
    node.wait(node.try_post_as(op, with(ANYONE).tag(tag).flags(flags), Transfer::Receive(buffers)).unwrap())
}

fn a_peek_describes_a_message_and_leaves_it() {
    // The first message of a new peer is among those peeked at.
    let (node, peer) = pair(Config::default());
    for len in SAMPLE_SIZES {
        assert_eq!(look(&node, Op::fresh(), 6, FI_PEEK, &[]).error, Some(FI_ENOMSG));
        peer.run(move |node| node.send(with(peer.home).tag(6).data(77), len, 1));
        for request in [with(ANYONE).any_tag(), with(peer.at).tag(6)] {
            let entry = node.await_arrival(request);
            assert_eq!((entry.len, entry.tag, entry.data, entry.source), (len, 6, 77, peer.at));
            assert_eq!(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
        }
        assert_eq!(look(&node, Op::fresh(), 7, FI_PEEK, &[]).error, Some(FI_ENOMSG));
        node.expect(with(ANYONE).tag(6), len, 1);
    }
}

/// Has the peer send two messages with tag 1, and waits until both are there.
fn two_arrive(node: &Node, peer: &Peer, len: usize) {
    let home = peer.home;
    peer.run(move |peer| [1, 2].map(|seed| peer.send(with(home).tag(1), len, seed)));
    deliver_back(node, peer, 0);
}

fn a_claimed_message_goes_only_to_its_claim() {
    let (node, peer) = pair(Config::default());
    for len in SAMPLE_SIZES {
        two_arrive(&node, &peer, len);
        let claim = Op::with_storage();
        assert_eq!(look(&node, claim, 1, FI_PEEK | FI_CLAIM, &[]).ok().len, len);
        node.expect(with(ANYONE).tag(1), len, 2);
        assert_eq!(look(&node, Op::with_storage(), 1, FI_PEEK | FI_CLAIM, &[]).error, Some(FI_ENOMSG));
        look(&node, claim, 1, FI_CLAIM, &[Buffer::blank(len + 1)]).holds(len, 1);
        assert_eq!(peer.run(|peer| peer.finish_all()), 2);
    }
}

fn a_discarded_message_is_gone_and_its_send_completes() {
    let (node, peer) = pair(Config::default());
    for len in SAMPLE_SIZES {
        for steps in [&[FI_PEEK | FI_DISCARD][..], &[FI_PEEK | FI_CLAIM, FI_CLAIM | FI_DISCARD]] {
            two_arrive(&node, &peer, len);
            let op = Op::with_storage();
            for &flags in steps {
                // A discard ignores its vectors, even more of them than the limit.
                let vectors: Vec<_> =
                    (0..if flags & FI_DISCARD == 0 { 1 } else { 5 }).map(|_| Buffer::blank(8)).collect();
                assert!(look(&node, op, 1, flags, &vectors).ok().memory().is_blank());
            }
            node.expect(with(ANYONE).tag(1), len, 2);
            assert_eq!(peer.run(|peer| peer.finish_all()), 2);
        }
    }
}

fn a_cancelled_receive_ends_once_and_takes_nothing() {
    let (node, peer) = pair(Config::default());
    for request in [with(ANYONE), with(peer.at), with(ANYONE).tag(3), with(peer.at).any_tag()] {
        let [first, cancelled, last] = [0; 3].map(|_| node.receive(request, 10));
        node.cancel(cancelled);
        let done = node.wait(cancelled);
        assert_eq!(done.error, Some(FI_ECANCELED));
        peer.run(move |node| [1, 2].map(|seed| node.send(with(peer.home).tag(request.tag), 10, seed)));
        node.wait(first).holds(10, 1);
        node.wait(last).holds(10, 2);
        assert!(done.memory().is_blank());
        // The manual leaves the return value open. The ledger fails the scenario if an entry follows.
        [cancelled, first].iter().for_each(|op| _ = node.endpoint.cancel(op.0));
        node.poll();
    }
}
