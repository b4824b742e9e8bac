//! A transport inside one thread that takes every liberty the trait allows: it is slow to connect, delays records,
//! runs out of room, refuses copies half way, changes its limits from call to call, and loses what was not confirmed.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;

use crate::{
    base::{Address, Error, Flags, Path, PeerId, Result, RmaIov, RmaIovs, limits::INJECT_SIZE},
    domain::Region,
    mem::{Loan, Payload, View},
    transport::{
        Capabilities, Copies, Dial, Direction, Flow, Header, Links, Move, Moved, Outgoing, Pace, PollOutcome, Progress,
        Record, Records, Sink, Take, Urgency, Verdict, Withdraw,
        dialler::{Backoff, Crossing, DialAction, DialEvent, Dialler, LinkStage},
    },
};

pub const NODES: usize = 3;
/// The most bytes on the small-message paths.
const SHORT: usize = 400;
/// A dial gets through in the end. What comes of one that does not is the same to the engine as a link that breaks.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1 << 40);
const BACKOFF: Backoff = Backoff { pause: Duration::from_secs(1), longest: Duration::from_secs(4) };

pub fn address(node: usize) -> Address {
    Address { local: node as u64 + 1, ..Address::default() }
}

pub fn bytes(buffer: &Loan) -> Vec<u8> {
    let mut bytes = Vec::new();
    buffer.payload().append_to(&mut bytes);
    bytes
}

/// What kind of network it is.
#[derive(Clone, Copy, Debug)]
pub struct Character {
    /// Records that fit in one direction of a link.
    pub room: usize,
    /// Whether it can copy without records, and whether regions are published.
    pub moves: bool,
    pub publishes: bool,
    /// Whether a record is lost with its sender until it has arrived.
    pub confirms: bool,
    /// Whether it finds room for injects that the peer does not read.
    pub keeps_injects: bool,
    /// One step of a copy in this many is refused.
    pub patience: u8,
    /// Whether an attempt to connect may be refused, so that operations meet a link that is not up.
    pub refuses_dials: bool,
}

impl Character {
    pub fn random(rng: &mut Rng) -> Self {
        let room = [1, 2, 5, 64][rng.usize(..4)];
        let (patience, confirms) = (rng.u8(2..20), rng.bool());
        let keeps_injects = !confirms && rng.bool();
        let (moves, publishes) = (rng.u8(..4) > 0, rng.u8(..4) > 0);
        Self { room, patience, moves, publishes, confirms, keeps_injects, refuses_dials: false }
    }
}

struct Packet {
    header: Header,
    extra: Vec<u64>,
    payload: Vec<u8>,
}

/// One node's half of a link.
#[derive(Default)]
struct End {
    node: usize,
    sent: VecDeque<Packet>,
    /// Counts of its records: those that have arrived, and those that it knows to have.
    arrived: u64,
    confirmed: u64,
    taken_up: bool,
    /// Until an attempt gets through, the peer knows nothing of the link, and there is no room on it.
    dialler: Option<Dialler>,
    blocked: bool,
    holds: bool,
    ended: Option<Error>,
    /// Its node wants to retire the link, and has done so.
    retiring: bool,
    retired: bool,
    granted: BTreeMap<u64, (Loan, Direction)>,
    /// Each with the bytes that it has copied.
    moves: Vec<(Move, usize)>,
}

/// The places in `Network::ends` of our end and the peer's. They are the same for a link to ourselves.
type Link = (usize, usize);

/// For each node and each peer, when something last happened.
pub type Times = [[u64; NODES]; NODES];

pub struct Network {
    pub rng: Rng,
    pub character: Character,
    pub now: u64,
    pub regions: [BTreeMap<u64, Arc<Region>>; NODES],
    /// The node's link to the peer ended; and it may have lost any record then, or only unconfirmed ones.
    pub broken: Times,
    pub lost: Times,
    pub dropped: Times,
    ends: Vec<End>,
    backlogs: [VecDeque<Link>; NODES],
    /// Whether a node's descriptor would be readable.
    news: [bool; NODES],
    last_key: u64,
    pub retirements: usize,
}

impl Network {
    pub fn new(rng: Rng, character: Character) -> Rc<RefCell<Self>> {
        let (regions, backlogs, news, times) = Default::default();
        let (broken, lost, dropped, ends) = (times, times, times, Vec::new());
        let network = Self {
            rng,
            character,
            now: 1,
            regions,
            broken,
            lost,
            dropped,
            ends,
            backlogs,
            news,
            last_key: 0,
            retirements: 0,
        };
        Rc::new(RefCell::new(network))
    }

    pub fn grants(&self) -> usize {
        self.ends.iter().map(|end| end.granted.len()).sum()
    }

    fn stir(&mut self, end: usize) {
        self.news[self.ends[end].node] = true;
    }

    /// Makes an attempt at a link, which may be refused. One that gets through waits in the peer's backlog.
    fn attempt(&mut self, (ours, theirs): Link) {
        let Some(dialler) = &mut self.ends[ours].dialler else { return };
        if self.character.refuses_dials && self.rng.bool() {
            let refused = DialEvent::Failed(Error::FI_ECONNREFUSED);
            assert_eq!(dialler.handle(refused, Duration::from_secs(self.now)), DialAction::Wait);
            self.stir(ours);
        } else {
            self.ends[ours].dialler = None;
            self.backlogs[self.ends[theirs].node].push_back((theirs, ours));
            self.stir(theirs);
        }
    }

    /// Makes the next attempt if it is due, unless the peer's request is about to settle the matter.
    fn advance_dial(&mut self, link @ (ours, theirs): Link) {
        let (node, peer) = (self.ends[ours].node, self.ends[theirs].node);
        let is_crossed = self.backlogs[node].iter().any(|waiting| self.ends[waiting.1].node == peer);
        let Some(dialler) = &mut self.ends[ours].dialler else { return };
        let timeout = DialEvent::Timeout(LinkStage::None);
        if !is_crossed && dialler.handle(timeout, Duration::from_secs(self.now)) == DialAction::Attempt {
            self.attempt(link);
        }
        self.stir(ours);
    }

    fn end(&mut self, (ours, theirs): Link, error: Error) {
        let (node, peer) = (self.ends[ours].node, self.ends[theirs].node);
        self.broken[node][peer] = self.now;
        if ours == theirs || self.ends[theirs].ended.is_some() {
            self.lost[node][peer] = self.now;
        }
        if !self.ends[theirs].sent.is_empty() {
            self.lost[peer][node] = self.now;
        }
        let end = &mut self.ends[ours];
        end.ended = Some(if error == Error::FI_ECANCELED { error } else { Error::FI_ECONNRESET });
        (end.granted, end.moves, end.dialler) = Default::default();
        if self.character.confirms {
            end.sent.clear();
            self.dropped[node][peer] = self.now;
        }
        self.stir(theirs);
    }

    /// Retires a link if that was asked for and nothing is on its way to us, and says whether it did.
    fn retire(&mut self, peer: PeerId, (ours, theirs): Link, sink: &mut impl Sink) -> bool {
        let is_drained = self.ends[theirs].sent.is_empty();
        let was_asked = std::mem::take(&mut self.ends[ours].retiring);
        let is_asked = was_asked && sink.is_idle(peer);
        let is_lossless = !self.character.confirms || self.ends[ours].sent.is_empty();
        let retires =
            is_drained && (self.ends[theirs].retired || is_asked && is_lossless && self.ends[theirs].ended.is_none());
        if retires {
            let end = &mut self.ends[ours];
            (end.retired, end.granted, end.moves, end.dialler) = (true, BTreeMap::new(), Vec::new(), None);
            self.retirements += 1;
            self.stir(theirs);
            sink.retired(peer);
        } else if was_asked {
            sink.stayed(peer);
        }
        retires
    }

    /// The peer's memory behind a move, while it may be touched.
    fn far_side(&self, theirs: usize, work: &Move) -> Option<Loan> {
        let end = Some(&self.ends[theirs]).filter(|end| end.ended.is_none() && !end.retired)?;
        let access = if work.direction == Direction::Pull { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        work.remote.iter().try_fold(Loan::default(), |all, piece| {
            all.join(&match work.remote_is_regions {
                true => self.regions[end.node].get(&piece.key)?.admit(piece, access)?,
                false => end.granted.get(&piece.key).filter(|granted| granted.1 == work.direction)?.0.clone(),
            })
        })
    }

    /// Copies a little of one move, and says if that ends it.
    fn advance_move(&mut self, (ours, theirs): Link) -> Option<(u64, Moved)> {
        let index = self.rng.choice(0..self.ends[ours].moves.len())?;
        let ((work, done), step) = (self.ends[ours].moves[index].clone(), self.rng.usize(..3 * INJECT_SIZE));
        let outcome = match self.far_side(theirs, &work) {
            None => Moved::Revoked,
            Some(_) if self.rng.u8(..self.character.patience) == 0 => Moved::Refused,
            Some(far) => {
                let (near, far) = (work.local.clone(), far.slice(0, work.local.len()));
                let (from, to) = if work.direction == Direction::Pull { (far, near) } else { (near, far) };
                to.target().unwrap().write(done, bytes(&from.slice(done, step)).as_slice().into());
                self.ends[ours].moves[index].1 += step;
                (done + step >= work.local.len()).then_some(Moved::Done(Path::Cma))?
            }
        };
        Some((self.ends[ours].moves.remove(index).0.token, outcome))
    }

    fn take_packet(&mut self, theirs: usize) -> Option<Packet> {
        let packet = self.ends[theirs].sent.pop_front()?;
        self.ends[theirs].arrived += 1;
        if std::mem::take(&mut self.ends[theirs].blocked) || self.character.confirms {
            self.stir(theirs);
        }
        Some(packet)
    }

    /// Gives the sink up to `most` records, and says whether the link lives on.
    fn deliver(&mut self, peer: PeerId, link @ (ours, theirs): Link, most: usize, sink: &mut impl Sink) -> bool {
        let mut error = None;
        for _ in 0..most {
            let Some(Packet { header, extra, payload }) = self.take_packet(theirs) else {
                error = self.ends[theirs].ended;
                break;
            };
            let (extra, payload) = (extra.as_slice().into(), payload.as_slice().into());
            if sink.record(peer, Record { header, extra, payload, path: Path::Inject }) == Flow::Reject {
                error = Some(Error::FI_EIO);
                break;
            }
        }
        if let Some(error) = error {
            self.end(link, error);
            sink.closed(peer, error);
        } else if self.retire(peer, link, sink) {
            return false;
        } else if self.ends[theirs].ended.is_some() || !self.ends[theirs].sent.is_empty() {
            self.stir(ours);
        }
        error.is_none()
    }
}

/// A node's way into the network. Dropping it is the node's death.
pub struct Port {
    network: Rc<RefCell<Network>>,
    node: usize,
    links: BTreeMap<u32, Link>,
}

impl Port {
    pub fn new(network: &Rc<RefCell<Network>>, node: usize) -> Self {
        Self { network: network.clone(), node, links: BTreeMap::new() }
    }

    fn with<R>(&self, peer: PeerId, work: impl FnOnce(&mut Network, Link) -> R) -> R {
        work(&mut self.network.borrow_mut(), *self.links.get(&peer.0).expect("the engine uses a link that it lacks"))
    }

    fn look(&mut self, thoroughly: bool, sink: &mut impl Sink) {
        let network = &mut *self.network.borrow_mut();
        network.news[self.node] = false;
        while (thoroughly || network.rng.bool())
            && let Some(link @ (ours, theirs)) = network.backlogs[self.node].pop_front()
        {
            let peer = sink.identify(&address(network.ends[theirs].node));
            if let Some(earlier) = self.links.insert(peer.0, link) {
                let rank = self.node.cmp(&network.ends[theirs].node);
                let stage = network.ends[earlier.0].dialler.map_or(LinkStage::Established, |_| LinkStage::Preparing);
                if Crossing::decide(stage, rank, false) == Crossing::TakeTheirs {
                    // The engine does not hear of that, so what it has granted stays so.
                    network.ends[ours].granted = std::mem::take(&mut network.ends[earlier.0].granted);
                    network.ends[earlier.0].dialler = None;
                } else {
                    assert!(!network.deliver(peer, earlier, usize::MAX, sink));
                }
            }
            network.ends[ours].taken_up = true;
            sink.opened(peer);
        }
        network.news[self.node] |= !network.backlogs[self.node].is_empty();
        self.links.retain(|&peer, &mut link @ (ours, _)| {
            network.advance_dial(link);
            let (peer, end) = (PeerId(peer), &mut network.ends[ours]);
            if network.character.confirms && end.confirmed < end.arrived && (thoroughly || network.rng.bool()) {
                end.confirmed = network.rng.u64(end.confirmed + 1..=end.arrived);
                sink.confirmed(peer, end.confirmed);
            }
            if let Some((token, outcome)) = network.advance_move(link) {
                sink.moved(peer, token, outcome);
            }
            let end = &network.ends[ours];
            network.news[self.node] |=
                !end.moves.is_empty() || network.character.confirms && end.confirmed < end.arrived;
            let most = if thoroughly { usize::MAX } else { network.rng.usize(..5) };
            network.deliver(peer, link, most, sink)
        });
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let network = &mut *self.network.borrow_mut();
        for link in self.links.values().copied().chain(std::mem::take(&mut network.backlogs[self.node])) {
            network.end(link, Error::FI_ECONNRESET);
        }
        // A dial to this node ends with it. The far end of a dial is the next in the list.
        for near in 0..network.ends.len() {
            if network.ends[near].dialler.is_some() && network.ends[near + 1].node == self.node {
                network.ends[near].dialler = None;
                network.end((near + 1, near), Error::FI_ECONNRESET);
            }
        }
        network.lost.iter_mut().for_each(|times| times[self.node] = network.now);
        network.regions[self.node].clear();
    }
}

impl Links for Port {
    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        let (network, other) = (&mut *self.network.borrow_mut(), address.local as usize - 1);
        let crossed = network.backlogs[self.node].iter().position(|link| network.ends[link.1].node == other);
        let link = crossed.and_then(|index| network.backlogs[self.node].remove(index)).unwrap_or_else(|| {
            let ours = network.ends.len();
            network.ends.push(End { node: self.node, ..End::default() });
            if other != self.node {
                network.ends.push(End { node: other, ..End::default() });
                let now = Duration::from_secs(network.now);
                network.ends[ours].dialler = Some(Dialler::new(Some(dial), CONNECT_TIMEOUT, BACKOFF, now));
                network.attempt((ours, ours + 1));
            }
            (ours, network.ends.len() - 1)
        });
        network.ends[link.0].taken_up = true;
        assert!(self.links.insert(peer.0, link).is_none());
        Ok(())
    }

    /// As for a dial that takes longer than usual: the engine is not told to have its caller try again.
    fn is_connecting(&self, _: PeerId) -> bool {
        false
    }

    fn capabilities(&self, _: PeerId) -> Capabilities {
        let network = &mut *self.network.borrow_mut();
        let (eager_limit, keeps_injects) = (network.rng.usize(..4 * INJECT_SIZE), network.character.keeps_injects);
        Capabilities {
            eager_limit,
            copy_limit: usize::MAX,
            one_sided: network.character.moves,
            keeps_injects,
            is_stream: false,
        }
    }

    fn retire(&mut self, peer: PeerId) {
        self.with(peer, |network, (ours, _)| {
            network.ends[ours].retiring = true;
            network.stir(ours);
        });
    }

    fn disconnect(&mut self, peer: PeerId, error: Error) {
        self.with(peer, |network, link| network.end(link, error));
        self.links.remove(&peer.0);
    }
}

impl Records for Port {
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        self.with(peer, |network, (ours, theirs)| {
            let room = match record.urgency {
                Urgency::Inject if network.character.keeps_injects => network.character.room + 8,
                Urgency::Final if network.character.keeps_injects => usize::MAX,
                _ => network.character.room,
            };
            let (far, room) = (&network.ends[theirs], network.ends[ours].dialler.map_or(room, |_| 0));
            if network.ends[ours].sent.len() >= room || record.holdable && far.holds || far.retired {
                network.ends[ours].blocked = true;
                return None;
            }
            let mut payload = vec![0; record.payload.len()];
            record.payload.copy_to(payload.as_mut_slice().into());
            network.ends[ours].retiring = false;
            network.ends[ours].sent.push_back(Packet { header: record.header, extra: record.extra.to_vec(), payload });
            network.stir(theirs);
            Some(Path::Inject)
        })
    }

    fn send_inline(&mut self, peer: PeerId, header: Header, data: View, holdable: bool) -> Option<Path> {
        let record = Outgoing {
            header,
            extra: &[],
            payload: Payload::Whole(data),
            total: data.len(),
            holdable,
            urgency: Urgency::Normal,
            pace: Pace::Plain,
        };
        let confirms = self.network.borrow().character.confirms;
        (!confirms && data.len() <= SHORT).then(|| self.send(peer, record)).flatten()
    }

    fn fragment(&mut self, peer: PeerId, _: usize) -> usize {
        self.with(peer, |network, _| network.rng.usize(INJECT_SIZE..2 * INJECT_SIZE))
    }

    fn unconfirmed(&mut self, peer: PeerId) -> Option<u64> {
        self.with(peer, |network, (ours, _)| {
            let end = &network.ends[ours];
            Some(end.arrived + end.sent.len() as u64).filter(|&sent| network.character.confirms && sent > end.confirmed)
        })
    }

    fn hold(&mut self, peer: PeerId, hold: bool) {
        self.with(peer, |network, (ours, theirs)| {
            network.ends[ours].holds = hold;
            network.stir(theirs);
        });
    }

    fn is_held(&self, peer: PeerId) -> bool {
        self.with(peer, |network, (_, theirs)| network.ends[theirs].holds)
    }
}

impl Copies for Port {
    fn grant(&mut self, peer: PeerId, buffer: Loan, direction: Direction) -> Option<RmaIovs> {
        self.with(peer, |network, (ours, _)| {
            network.last_key += 1;
            let key = Some(network.last_key).filter(|_| network.character.moves && network.rng.u8(..8) > 0)?;
            network.ends[ours].granted.insert(key, (buffer.clone(), direction));
            RmaIovs::collect([RmaIov { address: 0, len: buffer.len() as u64, key }])
        })
    }

    fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        self.with(peer, |network, (ours, _)| {
            granted.iter().for_each(|piece| assert!(network.ends[ours].granted.remove(&piece.key).is_some()));
        });
    }

    fn revoke(&mut self, peer: PeerId) {
        self.with(peer, |network, (ours, _)| network.ends[ours].granted.clear());
    }

    fn check(&mut self, peer: PeerId, piece: RmaIov, access: Flags) -> Verdict {
        if !self.links.contains_key(&peer.0) {
            return Verdict::Unknown;
        }
        self.with(peer, |network, (_, theirs)| {
            let (end, luck) = (&network.ends[theirs], network.rng.u8(..12));
            match network.regions[end.node].get(&piece.key).and_then(|region| region.admit(piece, access)) {
                _ if !network.character.publishes || !end.taken_up || luck == 0 => Verdict::Unknown,
                None => Verdict::Denied,
                Some(_) if luck == 1 => Verdict::Allowed,
                Some(_) => Verdict::Direct,
            }
        })
    }

    fn start_move(&mut self, peer: PeerId, work: Move) -> bool {
        self.with(peer, |network, (ours, _)| {
            let possible = network.character.moves && network.ends[ours].dialler.is_none() && network.rng.u8(..8) > 0;
            network.ends[ours].moves.extend(possible.then_some((work, 0)));
            network.stir(ours);
            possible
        })
    }

    fn stop_move(&mut self, peer: PeerId, token: u64) {
        self.with(peer, |network, (ours, _)| network.ends[ours].moves.retain(|(work, _)| work.token != token));
    }
}

impl Withdraw for Port {}

impl Progress for Port {
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.look(false, sink);
        true
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        self.look(true, sink);
    }

    fn poll_one(&mut self, _: bool, mut take: impl FnMut(PeerId, Header, View) -> Take) -> PollOutcome {
        let network = &mut *self.network.borrow_mut();
        let Some((&peer, &(_, theirs))) = network.rng.choice(&self.links) else { return PollOutcome::Declined };
        let is_short = |packet: &&Packet| packet.extra.is_empty() && packet.payload.len() <= SHORT;
        match network.ends[theirs].sent.front().filter(is_short) {
            _ if !network.news[self.node] => PollOutcome::Quiet,
            Some(packet) if take(PeerId(peer), packet.header, packet.payload.as_slice().into()) != Take::Left => {
                network.take_packet(theirs);
                PollOutcome::Taken
            }
            _ => PollOutcome::Declined,
        }
    }

    fn is_poll_due(&self) -> bool {
        false
    }

    fn arm(&mut self) -> bool {
        !self.network.borrow().news[self.node]
    }

    fn take_needs_rearm(&mut self) -> bool {
        false
    }
}
