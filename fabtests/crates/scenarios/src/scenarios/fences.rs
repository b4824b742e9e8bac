//! Orders between different kinds of operation, while the target does not poll and a direct copy could pass.

use std::sync::Arc;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_write_follows_a_send_into_its_region: each_path,
        a_read_follows_a_send_into_its_region: each_path,
        a_fence_orders_what_comes_after_it_too: shm,
        an_order_after_sends_does_not_wait_for_a_match: each_path,
        a_send_follows_a_write_by_default: each_path,
        a_later_write_through_another_region_wins: shm,
        a_close_executes_the_writes_that_have_completed: shm,
        a_write_that_races_a_close_lands_or_fails: shm,
        a_connection_completes_messages_in_order: each_path beyond_rdm,
    ]
}

/// Posts operations while the target computes, and lets it poll only once they have had time to pass each other.
fn while_computing<T>(node: &Node, peer: &Peer, post: impl FnOnce() -> T) -> T {
    peer.run(|peer| peer.hold());
    let posted = post();
    (0..50).for_each(|_| node.poll());
    linger(10);
    peer.run(|peer| peer.release());
    posted
}

/// A pair, a region of the peer's, and a receive that is posted on its first `len` bytes.
fn receive_in_region(config: Config, len: usize) -> (Arc<Node>, Peer, Window, Op) {
    let (node, peer) = connected_pair(config.and_caps(FI_FENCE));
    let (window, receive) = peer.run(move |peer| {
        let memory = Buffer::blank(MIB);
        (peer.expose(memory.clone()), peer.post(with(ANYONE), Transfer::Receive(&[memory.part(0, len)])))
    });
    (node, peer, window, receive)
}

fn a_write_follows_a_send_into_its_region() {
    for (order, flags) in [(FI_ORDER_SAS, FI_FENCE), (FI_ORDER_WAS, 0)] {
        for (sent, written) in [(8, MIB), (20_000, MIB), (MIB, 8), (MIB, MIB)] {
            let (node, peer, window, receive) = receive_in_region(Config { order, ..Config::default() }, sent);
            let target = window.part(0, written);
            while_computing(&node, &peer, || {
                (node.send(with(peer.at), sent, 1), node.write(with(peer.at).flags(flags), target, 2))
            });
            node.finish(node.flush(peer.at, Flush::Remote));
            peer.run(move |peer| {
                peer.finish(receive);
                peer.exposed(target).assert_holds(2);
            });
        }
    }
}

fn a_read_follows_a_send_into_its_region() {
    for (order, flags) in [(FI_ORDER_SAS, FI_FENCE), (FI_ORDER_RAS, 0)] {
        for (sent, fetched) in [(8, MIB), (MIB, 8), (MIB, MIB)] {
            let (node, peer, window, _) = receive_in_region(Config { order, ..Config::default() }, sent);
            let read = while_computing(&node, &peer, || {
                node.send(with(peer.at), sent, 1);
                node.read(with(peer.at).flags(flags), window.part(0, fetched))
            });
            node.finish(read).memory().part(0, sent.min(fetched)).assert_holds(1);
            node.finish_all();
        }
    }
}

fn a_fence_orders_what_comes_after_it_too() {
    let (node, peer, window, receive) = receive_in_region(Config::default(), 8);
    while_computing(&node, &peer, || {
        node.send(with(peer.at), 8, 1);
        node.send(with(peer.at).tag(1).flags(FI_FENCE), 8, 3);
        node.write(with(peer.at), window, 2);
    });
    node.finish_all();
    peer.run(move |peer| {
        peer.finish(receive);
        peer.exposed(window).assert_holds(2);
    });
}

fn an_order_after_sends_does_not_wait_for_a_match() {
    let (node, peer) = connected_pair(Config { order: FI_ORDER_WAS | FI_ORDER_RAS, ..Config::default() });
    let send = node.send(with(peer.at).tag(1), MIB, 1);
    [8, MIB].into_iter().for_each(|len| write_and_read(&node, &peer, len));
    peer.run(|peer| peer.expect(with(ANYONE).tag(1), MIB, 1));
    node.finish(send);
}

fn a_send_follows_a_write_by_default() {
    let (node, peer) = connected_pair(Config { order: 0, ..Config::default() });
    for (len, call) in [65_537, 4 * MIB].into_iter().flat_map(|len| [(len, Call::Plain), (len, Call::Inject)]) {
        let (window, receive, home) = (node.expose(Buffer::blank(len)), node.receive(with(ANYONE), 0), peer.home);
        peer.run(move |peer| (peer.write(with(home), window, 1), peer.send(with(home).call(call), 0, 0)));
        node.finish(receive);
        node.withdraw(window).assert_holds(1);
        peer.run(|peer| peer.finish_all());
    }
}

fn a_later_write_through_another_region_wins() {
    let (node, peer) = connected_pair(Config::default());
    let (inner, outer) = peer.run(|peer| {
        let memory = Buffer::blank(2 * MIB);
        (peer.expose(memory.rest(MIB)), peer.expose(memory))
    });
    let later = outer.part(MIB, MIB);
    while_computing(&node, &peer, || {
        node.finish(node.write(with(peer.at), inner.part(0, 8), 1));
        node.write(with(peer.at), later, 2)
    });
    node.finish(node.flush(peer.at, Flush::Remote));
    peer.run(move |peer| peer.exposed(later).assert_holds(2));
}

fn a_close_executes_the_writes_that_have_completed() {
    let (node, peer) = connected_pair(Config::default().and_caps(FI_FENCE));
    for len in [8, 4000, 40_000] {
        let window = peer.run(move |peer| (peer.expose(Buffer::blank(len)), peer.hold()).0);
        node.finish(node.write(with(peer.at), window, 1));
        peer.run(move |peer| (peer.withdraw(window).assert_holds(1), peer.release()));
        node.finish(node.send(with(peer.at).flags(FI_FENCE | FI_DELIVERY_COMPLETE), 8, 1));
    }
}

/// The writer counts up in the region until it is refused, while the target closes it.
fn a_write_that_races_a_close_lands_or_fails() {
    let (node, peer) = connected_pair(Config::default().and_caps(FI_FENCE));
    for _ in 0..200 {
        let window = peer.run(|peer| peer.expose(Buffer::of(&[0; 8])));
        let closing = peer.start(move |peer| peer.withdraw(window).word());
        let write =
            |count: u64| node.post(with(peer.at), Transfer::Write(&[Buffer::of(&count.to_ne_bytes())], &[window]));
        let completed = (1..).take_while(|&count| node.wait(write(count)).error.is_none()).count() as u64;
        let landed = closing.join();
        node.finish(node.send(with(peer.at).flags(FI_FENCE | FI_DELIVERY_COMPLETE), 0, 0));
        let errors = node.take_all().into_iter().inspect(|done| assert_eq!(done.error, Some(FI_EACCES))).count();
        assert_eq!(landed < completed, errors > 0, "{landed} of {completed} writes have landed");
    }
}

fn a_connection_completes_messages_in_order() {
    const LENS: [usize; 4] = [300_000, 8, 70_000, 0];
    // The entries of the queue, as they come.
    fn order(party: &Party) -> Vec<u64> {
        let mut contexts = Vec::new();
        until("the completions", || {
            contexts.extend(party.queue.read().into_iter().flatten().map(|entry| entry.context));
            (contexts.len() == LENS.len()).then_some(())
        });
        contexts
    }
    for posted_first in [true, false] {
        let (party, peer) = connection(CONNECTED);
        let post = || LENS.map(|len| party.receive(len).0);
        let early = (posted_first || party.is_on_device()).then(post);
        let sending = peer.start_bare(|| {
            let party = own_party();
            let sends = LENS.map(|len| party.post(Transfer::Send(&[party.payload(len, 1)])));
            assert_eq!(order(&party), sends);
        });
        let receives = early.unwrap_or_else(|| ((0..5).for_each(|_| party.linger()), post()).1);
        assert_eq!(order(&party), receives);
        sending.join();
    }
}
