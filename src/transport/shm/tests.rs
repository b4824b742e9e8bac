//! The life of links between endpoints in one process, in orders that real processes meet only by chance.

use std::sync::Arc;

use super::{RegionTable, Shm, bind, claims, hello};
use crate::{
    base::{Address, Error, Flags, Flavor, Path, PeerId, Pieces, Settings},
    mem::{Buffer, Payload},
    transport::{Dial, Flow, Header, Moved, Outgoing, Record, Sink, Transport, Urgency},
};

#[derive(Debug, Eq, PartialEq)]
pub enum Event {
    Record(Vec<u8>),
    Closed(Error),
}

#[derive(Default)]
struct Log {
    peers: Vec<Address>,
    events: Vec<Event>,
}

impl Sink for Log {
    fn identify(&mut self, address: &Address) -> PeerId {
        if !self.peers.contains(address) {
            self.peers.push(*address);
        }
        PeerId(self.peers.iter().position(|peer| peer == address).unwrap() as u32)
    }

    fn record(&mut self, _: PeerId, record: Record) -> Flow {
        let mut bytes = Vec::new();
        record.extra.append_to(&mut bytes);
        record.payload.append_to(&mut bytes);
        self.events.push(Event::Record(bytes));
        Flow::Continue
    }

    fn closed(&mut self, _: PeerId, error: Error) {
        self.events.push(Event::Closed(error));
    }

    fn is_idle(&self, _: PeerId) -> bool {
        true
    }

    fn retired(&mut self, _: PeerId) {}
    fn opened(&mut self, _: PeerId) {}
    fn confirmed(&mut self, _: PeerId, _: u64) {}
    fn moved(&mut self, _: PeerId, _: u64, _: Moved) {}
    fn regions(&mut self, _: &Pieces, _: Flags) -> Option<Buffer> {
        None
    }
}

pub struct End {
    pub shm: Shm,
    log: Log,
}

impl End {
    pub fn open() -> Self {
        let (settings, mut address) = (Arc::new(Settings::read(Flavor::Shm, |_| None)), Address::default());
        let listener = bind(&settings, &mut address, false).unwrap();
        let mut shm = Shm::new(settings, Arc::new(RegionTable::new().unwrap()), listener, address).unwrap();
        shm.enable(false, 1024).unwrap();
        Self { shm, log: Log::default() }
    }

    pub fn connect(&mut self, other: &Self) -> PeerId {
        let peer = self.log.identify(&other.shm.address);
        self.shm.connect(peer, &other.shm.address, Dial::UntilTimeout).unwrap();
        peer
    }

    pub fn send(&mut self, peer: PeerId, len: usize, byte: u8, total: usize) -> Option<Path> {
        let bytes = vec![byte; len];
        let payload = Payload::bytes(&bytes);
        self.shm.send(
            peer,
            Outgoing {
                header: Header::default(),
                extra: &[],
                payload,
                total,
                holdable: true,
                urgency: Urgency::Normal,
            },
        )
    }

    /// What a few polls bring.
    pub fn hear(&mut self) -> Vec<Event> {
        (0..3).for_each(|_| self.shm.poll_thoroughly(&mut self.log));
        std::mem::take(&mut self.log.events)
    }
}

const GONE: Event = Event::Closed(Error::CONNECTION_RESET);

#[test]
fn a_crossed_peer_that_answers_and_leaves_is_heard_before_its_end() {
    for higher in [false, true] {
        let (mut ours, mut theirs) = (End::open(), End::open());
        (*ours.shm.token, *theirs.shm.token) = if higher { (9, 5) } else { (5, 9) };
        let (them, us) = (ours.connect(&theirs), theirs.connect(&ours));
        ours.send(them, 8, 1, 8).unwrap();
        assert_eq!(theirs.hear(), [Event::Record(vec![1; 8])]);
        theirs.send(us, 8, 2, 8).unwrap();
        drop(theirs);
        assert_eq!(ours.hear(), [Event::Record(vec![2; 8]), GONE]);
    }
}

#[test]
fn payloads_outlast_the_link_that_they_were_sent_on() {
    let (mut sender, mut first, second) = (End::open(), End::open(), End::open());
    let (one, two) = (sender.connect(&first), sender.connect(&second));
    assert_eq!(sender.send(one, 2000, 1, 2000), Some(Path::Inject));
    sender.shm.disconnect(one, Error::CANCELED);
    assert_eq!(sender.send(two, 2000, 2, 2000), Some(Path::Inject));
    assert_eq!(first.hear(), [Event::Record(vec![1; 2000]), GONE]);
    sender.shm.reclaim_departed();
    assert!(sender.shm.departed.is_empty());
}

#[test]
fn a_peer_that_leaves_without_reading_gives_its_buffers_back() {
    let (mut sender, receiver) = (End::open(), End::open());
    let peer = sender.connect(&receiver);
    sender.send(peer, 2000, 1, 2000).unwrap();
    sender.shm.disconnect(peer, Error::CANCELED);
    sender.shm.reclaim_departed();
    assert_eq!(sender.shm.departed.len(), 1);
    drop(receiver);
    sender.shm.reclaim_departed();
    assert!(sender.shm.departed.is_empty());
}

#[test]
fn a_segment_behind_many_wake_ups_outlives_its_sender() {
    let (mut sender, mut receiver) = (End::open(), End::open());
    let peer = sender.connect(&receiver);
    assert_eq!((receiver.hear(), sender.hear()), (vec![], vec![]));
    let socket = sender.shm.links.get(peer).unwrap().ties.socket.as_ref().unwrap();
    (0..200).for_each(|_| socket.send(hello::WAKE, &[]).unwrap());
    assert!(sender.shm.next_fragment(peer, 1 << 20) >= 20_000);
    assert_eq!(sender.send(peer, 20_000, 1, 1 << 20), Some(Path::Mmap));
    drop(sender);
    receiver.shm.peer_ended(PeerId(0), &mut receiver.log);
    assert_eq!(receiver.hear(), [Event::Record(vec![1; 20_000]), GONE]);
}

#[test]
fn an_unread_invitation_never_matches_a_later_copy() {
    let ours = End::open();
    let (memory, invited) = (&ours.shm.bell, 5);
    for last in [invited + (1 << 20) - 1, invited - 1] {
        claims::Driver::start(memory, 0, claims::next_generation(last, invited), 2);
        claims::help(memory, 0, invited, 2, |_| panic!("helped with another copy"));
    }
}
