//! Datagram endpoints.

use super::connections::assert_wakes;
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        a_datagram_needs_no_prefix_and_has_a_largest_size,
        a_short_receive_is_truncated_and_the_next_is_whole,
        a_socket_address_finds_its_peer,
        a_removed_entry_can_name_another_peer,
        a_descriptor_wakes_for_a_datagram,
        a_socket_address_that_nobody_has_gives_an_error: verbs,
    ]
}

pub fn insert(party: &Party, name: Name) -> Address {
    party.addresses.as_ref().unwrap().insert(name).unwrap()
}

/// A receiver, a sender, and the first in the second's address vector.
fn pair_of(kind: EndpointKind) -> (Party, Peer, Address) {
    let (party, peer) = (Party::open(kind.info()), Peer::with_party(kind, move || Party::open(kind.info())));
    let name = party.endpoint.name();
    let home = peer.act(move |peer| insert(peer, name));
    (party, peer, home)
}

fn deliver(party: &Party, peer: &Peer, home: Address, len: usize) {
    let receive = party.receive(len);
    let sending = peer.start_bare(move || own_party().send(home, len, 1));
    party.expect(receive, 1);
    sending.join();
}

fn a_datagram_needs_no_prefix_and_has_a_largest_size() {
    let (party, peer, home) = pair_of(DATAGRAM);
    let sys::fi_ep_attr { max_msg_size, msg_prefix_size, .. } = *party.domain.info.endpoint();
    assert_eq!((party.domain.info.mode, msg_prefix_size), (0, 0));
    [0, 1, max_msg_size].into_iter().for_each(|len| deliver(&party, &peer, home, len));
    peer.act(move |peer| {
        assert_eq!(peer.offer(peer.to(home), Transfer::Send(&[peer.memory(max_msg_size + 1)])), Err(FI_EMSGSIZE));
        assert_eq!(peer.offer(peer.to(home + 1), Transfer::Send(&[peer.memory(1)])), Err(FI_EINVAL));
    });
}

fn a_short_receive_is_truncated_and_the_next_is_whole() {
    let (party, peer, home) = pair_of(DATAGRAM);
    let ((context, window), beyond) = (party.receive(104), party.memory(1000));
    peer.act(move |peer| peer.send(home, 1000, 1));
    let entry = party.wait(context);
    assert_eq!((entry.error, entry.len, entry.excess), (Some(FI_ETRUNC), 104, 896));
    party.exposed(window).assert_holds(1);
    assert!(beyond.is_blank());
    deliver(&party, &peer, home, 1000);
}

fn a_socket_address_finds_its_peer() {
    let (party, peer, home) = pair_of(EndpointKind { format: sys::FI_SOCKADDR, ..DATAGRAM });
    deliver(&party, &peer, home, 100);
}

fn a_removed_entry_can_name_another_peer() {
    let (party, peer, home) = pair_of(DATAGRAM);
    deliver(&party, &peer, home, 100);
    let other = Party::open(DATAGRAM.info());
    let name = other.endpoint.name();
    peer.act(move |peer| {
        peer.addresses.as_ref().unwrap().remove(home).unwrap();
        assert_eq!(insert(peer, name), home);
    });
    deliver(&other, &peer, home, 100);
}

fn a_descriptor_wakes_for_a_datagram() {
    let (party, peer, home) = pair_of(DATAGRAM);
    let receive = party.receive(100);
    assert_wakes(&party.domain, &party.queue.object, || peer.act(move |peer| peer.send(home, 100, 1)));
    party.expect(receive, 1);
}

fn a_socket_address_that_nobody_has_gives_an_error() {
    set_parameter("connect_timeout", 300);
    let party = Party::open(DATAGRAM.info());
    let nobody = insert(&party, DATAGRAM.resolve(SETTINGS.host(), 9));
    assert_eq!(party.offer(party.to(nobody), Transfer::Send(&[party.memory(1)])), Err(Errno(libc::EHOSTUNREACH)));
}
