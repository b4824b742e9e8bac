//! Single situations that the random runs make seldom or never.

use fastrand::Rng;

use super::{
    network::{Character, Network, address, bytes},
    node::{Arena, Node, config},
    requests::{SimReceive, SimTransmit},
};
use crate::{
    base::{Address, Flags, Order, Path, RmaIov, RmaIovs, limits::INJECT_SIZE},
    domain::NO_ADDRESS,
    engine::{Envelope, FlushKind, wire},
    mem::Loan,
    transport::{Record, Sink},
};

#[test]
fn a_context_of_a_scalable_endpoint_meets_the_oldest_receive() {
    let network = Network::new(Rng::with_seed(0), Character::random(&mut Rng::with_seed(0)));
    let mut node = Node::new(&network, 0, config(Order::SAS));
    let sender = node.engine.parts.identify(&Address { context: 1, ..address(1) });
    let post = |node: &mut Node, context, source, tag| {
        let (flags, buffer) = (Flags::TAGGED | Flags::REPORTABLE, Loan::default());
        node.engine.receive(&mut SimReceive { source, context, flags, tag, ignore: 0, buffer }.request()).unwrap();
    };
    let arrive = |node: &mut Node, tag| {
        let (header, nothing) =
            (wire::message(&Envelope { flags: Flags::TAGGED, tag, ..Envelope::default() }), &[0_u8; 0][..]);
        node.engine
            .parts
            .record(sender, Record { header, extra: nothing.into(), payload: nothing.into(), path: Path::Inline });
        node.next_entry(false).unwrap().0.context
    };
    // A message for the last of many receives has them indexed.
    (0..20).for_each(|tag| post(&mut node, tag, 1, tag));
    assert_eq!(arrive(&mut node, 19), 19);
    post(&mut node, 99, NO_ADDRESS, 5);
    assert_eq!(arrive(&mut node, 5), 5);
}

/// Long enough to be copied directly now and then.
const LARGE: usize = 3 * INJECT_SIZE;

/// Runs a script on many networks, with an initiator that has a link to a target, and the target's region.
fn with_direct_copies(script: impl Fn(&mut [Node; 2], &mut Arena, Loan)) {
    for seed in 0..200 {
        let character = Character {
            room: 64,
            moves: true,
            publishes: true,
            confirms: false,
            keeps_injects: false,
            patience: 3,
            refuses_dials: false,
        };
        let (network, mut arena) = (Network::new(Rng::with_seed(seed), character), Arena::new());
        let (mut nodes, region) =
            ([0, 1].map(|number| Node::new(&network, number, config(Order::SAS))), arena.take(LARGE));
        nodes[1].register(&region, 0, 0);
        nodes[0].engine.reach(1).unwrap();
        nodes[1].engine.progress_thoroughly();
        script(&mut nodes, &mut arena, region);
    }
}

fn write(node: &mut Node, buffer: Loan, byte: u8, level: Flags) {
    buffer.target().unwrap().write(0, vec![byte; buffer.len()].as_slice().into());
    let envelope = Envelope {
        destination: 1,
        flags: Flags::RMA | Flags::WRITE | Flags::REPORTABLE | level,
        ..Envelope::default()
    };
    let remote = RmaIovs::collect([RmaIov { address: 0, len: buffer.len() as u64, key: 0 }]).unwrap();
    SimTransmit { envelope, buffer, remote, operands: None }.post(&mut node.engine).unwrap();
}

/// The initiator runs ahead of the target.
fn flush_remotely([initiator, target]: &mut [Node; 2]) {
    initiator.engine.flush(1, FlushKind::Remote, 1).unwrap();
    for _ in 0..1000 {
        if (0..10).filter_map(|_| initiator.next_entry(true)).any(|(completion, ..)| completion.context == 1) {
            return;
        }
        target.engine.progress();
    }
    panic!("the flush never ends");
}

#[test]
fn a_remote_flush_covers_a_write_whose_direct_copy_is_refused() {
    with_direct_copies(|nodes, arena, region| {
        write(&mut nodes[0], arena.take(LARGE), 1, Flags::empty());
        flush_remotely(nodes);
        assert!(bytes(&region) == [1; LARGE]);
    });
}

#[test]
fn a_cancelled_write_does_not_land_on_a_later_one() {
    with_direct_copies(|nodes, arena, region| {
        write(&mut nodes[0], arena.take(8), 1, Flags::DELIVERY_COMPLETE);
        nodes[0].engine.flush(1, FlushKind::Cancel, 2).unwrap();
        write(&mut nodes[0], arena.take(LARGE), 2, Flags::DELIVERY_COMPLETE);
        flush_remotely(nodes);
        assert!(bytes(&region) == [2; LARGE]);
    });
}
