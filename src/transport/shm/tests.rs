//! The life of links between endpoints in one process, in orders that real processes meet only by chance.

mod reconnects;

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use nix::errno::Errno;

use super::{RegionTable, Shm, claims, handles::Watched, hello};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Profile, RmaIovs, Settings},
    mem::{Buffer, Loan, Payload, TargetBuffer, View},
    os::poll,
    transport::{
        Copies, Dial, Enabling, Flow, Header, Links, Moved, Outgoing, Progress, Record, Records, Resources, Routable,
        Sink, Urgency,
    },
};

#[derive(Debug, Eq, PartialEq)]
pub enum Event {
    Record(Vec<u8>),
    Closed(Error),
    Retired,
}

#[derive(Default)]
struct Log {
    peers: Vec<Address>,
    events: Vec<Event>,
    /// How many more records there is memory for, if that is limited.
    room: Option<usize>,
    is_busy: bool,
}

impl Sink for Log {
    fn identify(&mut self, address: &Address) -> PeerId {
        if !self.peers.contains(address) {
            self.peers.push(*address);
        }
        PeerId(self.peers.iter().position(|peer| peer == address).unwrap() as u32)
    }

    fn record(&mut self, _: PeerId, record: Record) -> Flow {
        match &mut self.room {
            Some(0) => return Flow::Later,
            room => *room = room.map(|room| room - 1),
        }
        let mut bytes = Vec::new();
        record.extra.append_to(&mut bytes);
        record.payload.append_to(&mut bytes);
        self.events.push(Event::Record(bytes));
        Flow::Continue
    }

    fn payload(&mut self, _: PeerId, data: View) -> Flow {
        if let Some(Event::Record(bytes)) = self.events.last_mut() {
            data.append_to(bytes);
        }
        Flow::Continue
    }

    fn closed(&mut self, _: PeerId, error: Error) {
        self.events.push(Event::Closed(error));
    }

    fn is_idle(&self, _: PeerId) -> bool {
        !self.is_busy
    }

    fn retired(&mut self, _: PeerId) {
        self.events.push(Event::Retired);
    }

    fn opened(&mut self, _: PeerId) {}
    fn confirmed(&mut self, _: PeerId, _: u64) {}
    fn moved(&mut self, _: PeerId, _: u64, _: Moved) {}
    fn regions(&mut self, _: &RmaIovs, _: Flags) -> Option<Loan> {
        None
    }
}

pub struct End {
    pub shm: Box<Shm>,
    log: Log,
}

impl End {
    pub fn open() -> Self {
        Self::open_at(Address::default())
    }

    fn open_at(mut address: Address) -> Self {
        let settings = Arc::new(Settings::read(&Profile::SHM, |_| None));
        let regions = Arc::new(RegionTable::new().unwrap());
        let resources = Resources {
            settings: &settings,
            regions: &regions,
            device: None,
            wants_port: false,
            auth_key: None,
            is_remote: false,
            is_context: false,
            absence: Default::default(),
        };
        let mut shm = Shm::open(&resources, &mut address).unwrap().unwrap();
        shm.enable(address, &Enabling { transmit_size: 1024, ..Enabling::default() }).unwrap();
        Self { shm, log: Log::default() }
    }

    pub fn connect(&mut self, other: &Self) -> PeerId {
        let peer = self.log.identify(&other.shm.address);
        self.shm.connect(peer, &other.shm.address, Dial::UntilTimeout).unwrap();
        peer
    }

    pub fn send(&mut self, peer: PeerId, len: usize, byte: u8, total: usize) -> Option<Path> {
        self.send_as(Urgency::Normal, peer, &vec![byte; len], total)
    }

    fn send_as(&mut self, urgency: Urgency, peer: PeerId, bytes: &[u8], total: usize) -> Option<Path> {
        let payload = Payload::bytes(bytes);
        self.shm.send(peer, Outgoing { total, holdable: true, urgency, ..Outgoing::new(Header::default(), payload) })
    }

    /// Sends the records with these numbers, as far as there is room, and gives the first that is left.
    fn send_numbered(&mut self, urgency: Urgency, peer: PeerId, numbers: std::ops::Range<usize>) -> usize {
        let is_refused = |&number: &usize| self.send_as(urgency, peer, &numbered(number), 0).is_none();
        numbers.clone().find(is_refused).unwrap_or(numbers.end)
    }

    /// What polls bring once the timer has run.
    fn hear_later(&mut self) -> Vec<Event> {
        std::thread::sleep(Duration::from_millis(40));
        self.hear()
    }

    /// What a few polls bring.
    pub fn hear(&mut self) -> Vec<Event> {
        (0..3).for_each(|_| self.shm.poll_thoroughly(&mut self.log));
        std::mem::take(&mut self.log.events)
    }
}

fn numbered(number: usize) -> Vec<u8> {
    vec![number as u8; [8, 900, 0, 4096, 33, 8, 2001][number % 7]]
}

fn records(numbers: std::ops::Range<usize>) -> Vec<Event> {
    numbers.map(|number| Event::Record(numbered(number))).collect()
}

/// Two ends that have greeted each other. Each is the other's [`OTHER`].
fn linked() -> (End, End) {
    let (mut ours, mut theirs) = (End::open(), End::open());
    ours.connect(&theirs);
    assert_eq!((theirs.hear(), ours.hear()), (vec![], vec![]));
    (ours, theirs)
}

const OTHER: PeerId = PeerId(0);
const GONE: Event = Event::Closed(Error::FI_ECONNRESET);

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
fn giving_way_to_a_crossed_connect_does_not_look_like_the_peers_end() {
    let (mut ours, mut theirs) = (End::open(), End::open());
    (*ours.shm.token, *theirs.shm.token) = (5, 9);
    _ = (ours.connect(&theirs), theirs.connect(&ours));
    theirs.hear();
    let waiter = ours.shm.links.get(OTHER).unwrap().handles.clone();
    assert_eq!(ours.hear(), []);
    assert!(waiter.is_there());
    assert_eq!((theirs.hear(), ours.hear()), (vec![], vec![]));
    assert!(theirs.shm.links.get(OTHER).unwrap().handles.spare.is_none());
}

#[test]
fn a_loan_is_taken_back_behind_one_that_was_read_and_freed() {
    let (mut sender, mut receiver) = linked();
    let lend = |sender: &mut End| {
        let mut buffer = Buffer::Target(TargetBuffer::zeroed(8000).unwrap());
        sender.shm.lend(OTHER, Outgoing::new(Header::default(), Payload::bytes(&[])), buffer.loan()).unwrap();
        buffer
    };
    let first = lend(&mut sender);
    receiver.hear();
    sender.shm.revoke(OTHER);
    drop(first);
    receiver.hear();
    let second = lend(&mut sender);
    sender.shm.revoke(OTHER);
    second.target().unwrap().write(0, [7_u8; 8][..].into());
    assert!(receiver.hear() == [Event::Record(vec![0; 8000])]);
}

#[test]
fn payloads_outlast_the_link_that_they_were_sent_on() {
    let ((mut sender, mut first), mut second) = (linked(), End::open());
    let (one, two) = (OTHER, sender.connect(&second));
    second.hear();
    assert_eq!(sender.send(one, 2000, 1, 2000), Some(Path::Inject));
    sender.shm.disconnect(one, Error::FI_ECANCELED);
    assert_eq!(sender.send(two, 2000, 2, 2000), Some(Path::Inject));
    assert_eq!(first.hear(), [Event::Record(vec![1; 2000]), GONE]);
    sender.shm.reclaim_ended_links();
    assert!(sender.shm.ended_links.is_empty());
}

#[test]
fn a_peer_that_leaves_without_reading_gives_its_buffers_back() {
    let ((mut sender, receiver), peer) = (linked(), OTHER);
    sender.send(peer, 2000, 1, 2000).unwrap();
    sender.shm.disconnect(peer, Error::FI_ECANCELED);
    sender.shm.reclaim_ended_links();
    assert_eq!(sender.shm.ended_links.len(), 1);
    drop(receiver);
    sender.shm.reclaim_ended_links();
    assert!(sender.shm.ended_links.is_empty());
}

#[test]
fn a_segment_behind_many_wake_ups_outlives_its_sender() {
    let (mut sender, mut receiver) = (End::open(), End::open());
    let peer = sender.connect(&receiver);
    assert_eq!((receiver.hear(), sender.hear()), (vec![], vec![]));
    let socket = sender.shm.links.get(peer).unwrap().handles.socket.as_ref().unwrap();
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

#[test]
fn a_queue_of_injects_outlives_its_sender_on_first_contact_too() {
    for has_met in [false, true] {
        let (mut sender, mut receiver) = if has_met { linked() } else { (End::open(), End::open()) };
        let peer = if has_met { OTHER } else { sender.connect(&receiver) };
        let injects = sender.send_numbered(Urgency::Inject, peer, 0..10_000);
        assert!((1024..2048).contains(&injects), "{injects}");
        assert_eq!(sender.send_numbered(Urgency::Final, peer, injects..10_000), 10_000);
        drop(sender);
        assert!(receiver.hear() == records(0..10_000).into_iter().chain([GONE]).collect::<Vec<_>>());
    }
}

#[test]
fn records_keep_their_order_between_mailbox_ring_and_overflow() {
    let ((mut sender, mut receiver), mut random) = (linked(), fastrand::Rng::with_seed(1));
    let mut sent = 0;
    for _ in 0..3000 {
        let urgency = [Urgency::Normal, Urgency::Inject, Urgency::Final][random.usize(..3)];
        sent = sender.send_numbered(urgency, OTHER, sent..sent + random.usize(..60));
        receiver.log.room = Some(random.usize(..70));
        if random.bool() {
            receiver.shm.poll(&mut receiver.log);
        } else {
            receiver.shm.poll_thoroughly(&mut receiver.log);
        }
        // An answer gives the sender the mailbox.
        receiver.send(OTHER, 8, 0, 8);
        sender.hear();
    }
    receiver.log.room = None;
    assert!(receiver.hear() == records(0..sent));
}

/// The pages of an end's inbox, which has the channels to it.
fn inbox_pages(end: &End) -> i64 {
    nix::sys::stat::fstat(&end.shm.inbox).unwrap().st_blocks * 512 / 4096
}

#[test]
fn pages_go_back_when_the_overflow_is_idle_and_when_the_link_ends() {
    let (mut sender, mut receiver) = linked();
    for _ in 0..2 {
        sender.send_numbered(Urgency::Final, OTHER, 0..5000);
        let full = inbox_pages(&receiver);
        assert!(receiver.hear() == records(0..5000));
        (0..5).for_each(|_| _ = sender.hear_later());
        assert!(inbox_pages(&receiver) < full / 20, "{} of {full}", inbox_pages(&receiver));
    }
    let (before, used) = (inbox_pages(&End::open()), inbox_pages(&receiver));
    receiver.shm.disconnect(OTHER, Error::FI_ECANCELED);
    assert_eq!(sender.hear(), [GONE]);
    assert!(inbox_pages(&receiver) < used && inbox_pages(&sender) <= before + 2);
}

#[test]
fn a_record_that_has_to_wait_keeps_the_link_and_precedes_the_next() {
    let (mut sender, mut receiver) = linked();
    sender.send_numbered(Urgency::Inject, OTHER, 0..500);
    sender.shm.disconnect(OTHER, Error::FI_ECANCELED);
    sender.connect(&receiver);
    sender.send_numbered(Urgency::Inject, OTHER, 500..501);
    receiver.log.room = Some(300);
    assert!(receiver.hear() == records(0..300));
    assert_eq!(receiver.hear_later(), []);
    assert!(receiver.shm.arm(), "a waiter would spin");
    receiver.log.room = None;
    let rest: Vec<_> = records(300..500).into_iter().chain([GONE]).chain(records(500..501)).collect();
    assert!(receiver.hear_later() == rest);
}

#[test]
fn a_single_dial_to_nobody_fails_within_the_call() {
    let (mut ours, address) = (End::open(), End::open().shm.address);
    assert_eq!(ours.shm.connect(OTHER, &address, Dial::Once), Err(Error::FI_EHOSTUNREACH));
    assert!(!ours.shm.has_link(OTHER));
}

#[test]
fn a_names_last_owner_ends_the_link_to_its_next_only_if_work_is_under_way() {
    for (has_replied, is_busy) in [(false, false), (true, false), (false, true), (true, true)] {
        let (mut ours, mut old) = (End::open(), End::open());
        old.connect(&ours);
        old.send_numbered(Urgency::Normal, OTHER, 0..1);
        let address = old.shm.address;
        drop(old);
        let mut new = End::open_at(address);
        ours.connect(&new);
        if has_replied {
            new.hear();
        }
        ours.log.is_busy = is_busy;
        if is_busy {
            let heard: Vec<_> = (0..2).flat_map(|_| ours.hear_later()).collect();
            assert_eq!((heard, new.hear()), (vec![Event::Record(numbered(0)), GONE], vec![GONE]));
            ours.connect(&new);
        } else {
            assert_eq!(ours.hear(), records(0..1));
        }
        ours.send_numbered(Urgency::Normal, OTHER, 1..2);
        assert_eq!(new.hear(), records(1..2));
    }
}

#[test]
fn a_link_retires_without_its_peer_and_either_side_can_dial_again() {
    for (has_met, redials) in [(true, true), (true, false), (false, true), (false, false)] {
        let (mut leaver, mut other) = if has_met { linked() } else { (End::open(), End::open()) };
        if !has_met {
            leaver.connect(&other);
        }
        leaver.send_numbered(Urgency::Inject, OTHER, 0..100);
        leaver.shm.retire(OTHER);
        assert_eq!(leaver.hear_later(), [Event::Retired]);
        let mut expected: Vec<_> = records(0..100).into_iter().chain([Event::Retired]).collect();
        if redials {
            leaver.connect(&other);
            leaver.send_numbered(Urgency::Normal, OTHER, 100..101);
            expected.extend(records(100..101));
        } else if has_met {
            assert_eq!(other.send(OTHER, 8, 1, 8), None);
        }
        assert!(other.hear() == expected);
        if !redials {
            other.connect(&leaver);
        }
        other.send_numbered(Urgency::Normal, OTHER, 0..1);
        assert_eq!(leaver.hear(), records(0..1));
    }
}

#[test]
fn a_link_that_retired_unread_is_delivered_before_the_one_that_its_peer_made() {
    let (mut leaver, mut other) = (End::open(), End::open());
    leaver.connect(&other);
    leaver.send_numbered(Urgency::Inject, OTHER, 0..100);
    leaver.shm.retire(OTHER);
    assert_eq!(leaver.hear_later(), [Event::Retired]);
    other.connect(&leaver);
    leaver.hear();
    leaver.send_numbered(Urgency::Normal, OTHER, 100..101);
    other.log.room = Some(50);
    assert!(other.hear() == records(0..50));
    other.log.room = None;
    assert!(other.hear_later() == records(50..101));
}

#[test]
fn a_send_from_either_side_keeps_a_retiring_link() {
    for leaver_sends in [false, true] {
        let (mut leaver, mut other) = linked();
        leaver.shm.retire(OTHER);
        let (sender, receiver) = if leaver_sends { (&mut leaver, &mut other) } else { (&mut other, &mut leaver) };
        sender.send_numbered(Urgency::Normal, OTHER, 0..1);
        assert_eq!((receiver.hear_later(), sender.hear_later()), (records(0..1), vec![]));
    }
}

#[test]
fn a_writer_that_loses_to_a_retirement_knows_whether_its_record_arrived() {
    for (earlier, is_read) in (0..4).flat_map(|earlier| [(earlier, false), (earlier, true)]) {
        let (mut leaver, mut writer) = linked();
        // The record takes the mailbox in some rounds, and the ring in others.
        for turn in 0..earlier {
            [&mut leaver, &mut writer][turn % 2].send(OTHER, 8, 0, 8).unwrap();
            _ = (leaver.hear(), writer.hear());
        }
        let (header, payload) = (Header::default(), Payload::bytes(&[]));
        let record = Outgoing { total: 0, holdable: true, ..Outgoing::new(header, payload) };
        let link = writer.shm.links.get_mut(OTHER).unwrap();
        if is_read {
            link.write_inline(&record).unwrap();
            assert_eq!(leaver.hear().len(), 1);
        }
        leaver.shm.retire(OTHER);
        assert_eq!(leaver.hear_later(), [Event::Retired]);
        if !is_read {
            link.write_inline(&record).unwrap();
        }
        assert_eq!(link.notify(&writer.shm.timer), is_read);
    }
}

#[test]
fn a_link_that_outlasts_its_peer_forgets_the_pid() {
    let (mut sender, mut receiver) = linked();
    sender.send_numbered(Urgency::Normal, OTHER, 0..1);
    drop(sender);
    receiver.log.room = Some(0);
    assert_eq!(receiver.hear(), []);
    assert_eq!(receiver.shm.links.get(OTHER).unwrap().remote.as_ref().unwrap().pid, None);
}

#[test]
fn an_answer_and_a_request_outlast_a_full_socket() {
    let (mut ours, theirs) = linked();
    let [near, far] = [&ours, &theirs].map(|end| end.shm.links.get(OTHER).unwrap().handles.socket.clone().unwrap());
    while near.send(hello::WAKE, &[]).is_ok() {}
    ours.shm.links.get_mut(OTHER).unwrap().remote.as_mut().unwrap().segments = None;
    far.send(hello::QUESTION, &[]).unwrap();
    ours.hear();
    let take = || {
        let mut word = [0];
        far.receive(&mut word).ok().map(|_| word)
    };
    assert!(std::iter::from_fn(take).all(|word| word == hello::WAKE));
    ours.hear_later();
    assert_eq!(
        std::iter::from_fn(take).flatten().collect::<Vec<_>>(),
        [hello::ANSWER, hello::SEGMENTS_WANTED].concat()
    );
}

#[test]
fn a_staging_segment_holds_a_permit_until_it_is_read_even_if_the_link_ends() {
    for ends in [false, true] {
        let (mut sender, mut receiver) = linked();
        sender.hear();
        sender.shm.next_fragment(OTHER, 1 << 20);
        let holds = |end: &mut End| {
            end.shm.reclaim_ended_links();
            let link = end.shm.links.get_mut(OTHER).or(end.shm.ended_links.first_mut().map(|link| &mut **link));
            link.is_some_and(|link| link.passing.release(&link.channel))
        };
        if ends {
            sender.shm.disconnect(OTHER, Error::FI_ECANCELED);
        }
        assert!(holds(&mut sender));
        receiver.hear();
        assert!(!holds(&mut sender));
    }
}

#[test]
fn a_reply_waits_for_a_postponed_connection_with_older_records() {
    for leaves in [false, true] {
        let (mut leaver, mut other) = (End::open(), End::open());
        leaver.connect(&other);
        leaver.send_numbered(Urgency::Normal, OTHER, 0..1);
        leaver.shm.retire(OTHER);
        assert_eq!(leaver.hear_later(), [Event::Retired]);
        other.connect(&leaver);
        leaver.hear();
        leaver.send_numbered(Urgency::Normal, OTHER, 1..2);
        other.shm.starve(Watched::Listener, 0, Errno::EMFILE);
        if leaves {
            drop(leaver);
            other.shm.peer_ended(OTHER, &mut other.log);
        } else {
            other.shm.read_socket(OTHER, 1).unwrap();
        }
        let heard: Vec<_> = (0..2).flat_map(|_| other.hear_later()).collect();
        assert_eq!(heard, records(0..2).into_iter().chain(leaves.then_some(GONE)).collect::<Vec<_>>());
    }
}

#[test]
fn a_peer_that_cannot_be_mapped_is_told_at_once_and_heard_later_or_leaves_no_pages() {
    for error in [Errno::ENOMEM, Errno::EMFILE] {
        let (mut sender, mut receiver) = (End::open(), End::open());
        let before = inbox_pages(&receiver);
        sender.connect(&receiver);
        sender.send_numbered(Urgency::Inject, OTHER, 0..500);
        let index = receiver.shm.acceptor.sockets.insert(receiver.shm.acceptor.listener.accept().unwrap());
        receiver.shm.reject_accepted(index, error);
        assert_eq!(sender.hear(), [GONE]);
        if error == Errno::ENOMEM {
            assert!(receiver.hear_later() == records(0..500).into_iter().chain([GONE]).collect::<Vec<_>>());
        }
        assert!(inbox_pages(&receiver) <= before + 1);
    }
}

#[test]
fn an_unread_reply_leaves_no_pages() {
    let (mut ours, mut theirs) = (End::open(), End::open());
    let before = inbox_pages(&ours);
    ours.connect(&theirs);
    theirs.hear();
    theirs.send_numbered(Urgency::Inject, OTHER, 0..500);
    ours.shm.disconnect(OTHER, Error::FI_ECANCELED);
    assert_eq!(theirs.hear(), [GONE]);
    assert!(inbox_pages(&ours) <= before + 1);
}

/// Makes a link look as if its peer had died behind a forked child, on a kernel with no descriptors for processes.
fn lose_process(end: &mut End) {
    let handles = &mut end.shm.links.get_mut(OTHER).unwrap().handles;
    end.shm.processes.forget(&end.shm.poller, OTHER, handles);
    (handles.process, handles.pid) = (None, i32::MAX);
}

#[test]
fn the_pages_of_a_peer_that_dies_after_we_left_go_back() {
    let (mut ours, mut theirs) = linked();
    theirs.send_numbered(Urgency::Normal, OTHER, 0..100);
    ours.hear();
    // The link's own watch still shows a live process.
    ours.shm.links.get_mut(OTHER).unwrap().handles.pid = i32::MAX;
    ours.shm.disconnect(OTHER, Error::FI_ECANCELED);
    let kept = inbox_pages(&ours);
    ours.hear_later();
    assert!(inbox_pages(&ours) < kept && inbox_pages(&ours) <= 2);
}

#[test]
fn a_sleeper_learns_of_a_death_that_no_descriptor_shows() {
    let (mut ours, _theirs) = linked();
    lose_process(&mut ours);
    ours.shm.pending.unwatched.insert(OTHER);
    ours.shm.processes_checked = crate::os::process::coarse_time();
    let mut heard = Vec::new();
    while heard.is_empty() {
        assert!(ours.shm.arm() && poll::wait_readable(ours.shm.poller.as_fd(), Some(Duration::from_secs(5))));
        heard = ours.hear();
    }
    assert_eq!(heard, [GONE]);
}
