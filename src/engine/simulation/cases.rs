//! Single situations that the random runs do not make.

use fastrand::Rng;

use super::{
    network::{Character, Network, address},
    node::{Node, config},
};
use crate::{
    base::{Address, Flags, Order, Path},
    domain::NO_ADDRESS,
    engine::{Envelope, Receive, wire},
    mem::Buffer,
    transport::{Record, Sink},
};

#[test]
fn a_context_of_a_scalable_endpoint_meets_the_oldest_receive() {
    let network = Network::new(Rng::with_seed(0), Character::random(&mut Rng::with_seed(0)));
    let mut node = Node::new(&network, 0, config(Order::FREE));
    let sender = node.engine.core.identify(&Address { context: 1, ..address(1) });
    let post = |node: &mut Node, context, source, tag| {
        let (flags, buffer) = (Flags::TAGGED | Flags::REPORTABLE, Buffer::default());
        node.engine.receive(&Receive { source, context, flags, tag, ignore: 0, buffer }).unwrap();
    };
    let arrive = |node: &mut Node, tag| {
        let (header, nothing) =
            (wire::message(&Envelope { flags: Flags::TAGGED, tag, ..Envelope::default() }), &[0_u8; 0][..]);
        node.engine
            .core
            .record(sender, Record { header, extra: nothing.into(), payload: nothing.into(), path: Path::Inline });
        node.next_entry(false).unwrap().0.context
    };
    // A message for the last of many receives has them indexed.
    (0..20).for_each(|tag| post(&mut node, tag, 1, tag));
    assert_eq!(arrive(&mut node, 19), 19);
    post(&mut node, 99, NO_ADDRESS, 5);
    assert_eq!(arrive(&mut node, 5), 5);
}
