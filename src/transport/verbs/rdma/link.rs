//! The RDMA of one link: its queue pairs, its generation, its moves, and the notes that it owes.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use hashbrown::HashSet;

use super::{
    keys::{MOST_QUESTIONS, PeerKeys},
    moves::{Moves, Posted},
    note::{Announcement, Contact, Note, RAILS, RdmaTraits},
    pair::{Pair, PairSetup, PairStage},
    rail::Rail,
    regions::DeviceRegions,
};
use crate::{
    base::PeerId,
    os::process::coarse_time,
    transport::verbs::device::{DeviceError, Result},
};

/// How long the first rail is left alone after its queue pair could not be made. The second is left for good.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// What all links of an endpoint share.
pub struct RdmaCommon {
    pub rails: Vec<Rail>,
    pub regions: Arc<DeviceRegions>,
    pub traits: RdmaTraits,
    /// Whether a link gets its first queue pair at once, since its peer may make no call when an RMA needs it.
    pub is_eager: bool,
    /// Moves that were found to be done outside a poll, oldest first.
    pub done: Vec<(PeerId, u64)>,
    /// Moves that have lost their queue pair, which the engine has yet to hear, oldest first.
    pub refused: Vec<(PeerId, u64)>,
    /// The links that may owe a note.
    pub noting: Vec<usize>,
    /// Counts the generations of all links, so that a completion of an earlier one is told apart.
    pub serial: u32,
    /// The last failure to get a queue pair or a registration, until it has been warned of.
    pub shortage: Option<DeviceError>,
    pub needs_rearm: bool,
}

pub struct RdmaLink {
    /// First, so that the queue pairs are gone before the memory of their moves.
    pub pairs: [Pair; RAILS],
    pub moves: Moves,
    pub peer: PeerId,
    pub setup: PairSetup,
    /// A key that was granted in one generation is good in no other, so nothing that was taken back is ever used.
    pub generation: u32,
    pub serial: u32,
    /// `None` until the peer's first announcement.
    pub peer_traits: Option<RdmaTraits>,
    pub keys: PeerKeys,
    /// The peer's questions that we have yet to answer, our regions that it knows of, and those that have closed since.
    questions: VecDeque<u64>,
    answered: HashSet<u64>,
    closed: Vec<u64>,
    pub is_noting: bool,
}

impl RdmaLink {
    pub fn new(common: &mut RdmaCommon, peer: PeerId, setup: PairSetup) -> Self {
        common.serial = common.serial.wrapping_add(1);
        let (pairs, moves, generation, peer_traits, keys, questions, answered, closed, is_noting) = Default::default();
        let serial = common.serial;
        Self {
            pairs,
            moves,
            peer,
            setup,
            generation,
            serial,
            peer_traits,
            keys,
            questions,
            answered,
            closed,
            is_noting,
        }
    }

    /// Has the next poll, or the next record, look for notes.
    #[inline]
    pub fn expect_notes(&mut self, common: &mut RdmaCommon) {
        if !std::mem::replace(&mut self.is_noting, true) {
            common.noting.push(self.setup.index);
        }
    }

    /// The rails that both ends have.
    #[inline]
    pub fn rails(&self, common: &RdmaCommon) -> usize {
        1 + usize::from((self.peer_traits.unwrap_or_default() & common.traits).contains(RdmaTraits::SECOND_RAIL))
    }

    /// Begins a rail's queue pair if there is none, and says whether there may be one.
    #[inline]
    pub fn want(&mut self, common: &mut RdmaCommon, rail: usize) -> bool {
        if self.pairs[rail].is_up() {
            return true;
        }
        if matches!(self.pairs[rail].stage, PairStage::Unavailable(since) if rail == 0 && coarse_time() > since + PAUSE_AFTER_FAILURE)
        {
            self.begin_generation(common, self.generation.wrapping_add(1));
        }
        let begun = self.pairs[rail].begin(&mut common.rails[rail], &self.setup);
        self.follow(common, rail, begun);
        !self.pairs[rail].is_unavailable()
    }

    /// Follows a step towards a queue pair.
    pub fn follow(&mut self, common: &mut RdmaCommon, rail: usize, step: Result<()>) {
        if let Err(failure) = step {
            log::info!(
                "a queue pair for RDMA cannot be had on {}: {failure}",
                common.rails[rail].queues.domain.port().device
            );
            common.shortage = common.shortage.or(Some(failure).filter(|_| rail == 0));
            self.give_up(common, rail);
        }
        self.expect_notes(common);
    }

    fn give_up(&mut self, common: &mut RdmaCommon, rail: usize) {
        if self.moves.uses(rail) {
            self.begin_generation(common, self.generation.wrapping_add(1));
        }
        self.pairs[rail] = Pair::default();
        self.pairs[rail].enter(PairStage::Unavailable(coarse_time()));
    }

    fn work_id(&self) -> u64 {
        (self.setup.index as u64) << 32 | u64::from(self.serial)
    }

    /// Ends the requests that have succeeded on a rail, and leaves all else to the next poll.
    #[cold]
    pub fn collect_done(&mut self, common: &mut RdmaCommon, place: usize) {
        let (id, rail) = (self.work_id(), &mut common.rails[place]);
        rail.take_completions();
        while let Some(next) = rail.completions.iter().position(|completion| completion.id() == id)
            && rail.completions[next].status().is_success()
        {
            rail.completions.remove(next);
            common.done.extend(self.moves.finish_request((place, rail)).map(|token| (self.peer, token)));
        }
    }

    /// Destroys the queue pairs. The next poll tells the engine of their moves.
    pub fn begin_generation(&mut self, common: &mut RdmaCommon, generation: u32) {
        // A write that has landed must not be made again, over what the peer has stored since.
        (0..common.rails.len()).for_each(|rail| self.collect_done(common, rail));
        self.pairs[0] = Pair::default();
        // The peer has to hear of it, or its moves would wait for their timeout.
        self.pairs[0].needs_announcing = true;
        self.pairs[1..].iter_mut().filter(|pair| !pair.is_unavailable()).for_each(|pair| *pair = Pair::default());
        let tokens = std::mem::take(&mut self.moves).abandon(&mut common.rails);
        common.refused.extend(tokens.map(|token| (self.peer, token)));
        common.serial = common.serial.wrapping_add(1);
        (self.generation, self.serial, common.needs_rearm) = (generation, common.serial, true);
        self.expect_notes(common);
    }

    /// Destroys the queue pairs and begins new ones.
    #[cold]
    pub fn renew(&mut self, common: &mut RdmaCommon) {
        self.begin_generation(common, self.generation.wrapping_add(1));
        if common.is_eager {
            self.want(common, 0);
        }
    }

    /// Posts what may go on a rail.
    #[inline]
    pub fn post(&mut self, common: &mut RdmaCommon, rail: usize) {
        let id = self.work_id();
        common.needs_rearm = true;
        match self.moves.post((rail, &mut common.rails[rail]), &self.pairs[rail], id) {
            Ok(Posted::Starved) if !common.rails[rail].starved.contains(&self.setup.index) => {
                common.rails[rail].starved.push(self.setup.index)
            }
            Ok(_) => {}
            Err(failure) => {
                log::info!("a queue pair for RDMA is lost: {failure}");
                self.renew(common);
            }
        }
    }

    /// `false` if the note breaks the protocol.
    pub fn take_note(&mut self, common: &mut RdmaCommon, note: Note) -> bool {
        match note {
            Note::Announcement(announcement) if announcement.rail < common.rails.len() => {
                self.take_announcement(common, announcement)
            }
            Note::Question(key) if self.questions.len() < MOST_QUESTIONS => self.questions.push_back(key),
            Note::Announcement(_) | Note::Question(_) => return false,
            Note::Answer(key, region) => return self.keys.on_answer(key, region),
            Note::Closed(key) => self.keys.on_closed(key),
        }
        self.expect_notes(common);
        true
    }

    fn take_announcement(&mut self, common: &mut RdmaCommon, announcement: Announcement) {
        let Announcement { traits, rail, generation, contact, is_ready, probe } = announcement;
        let is_first = self.peer_traits.replace(traits).is_none();
        self.keys.are_providers = traits.contains(RdmaTraits::PROVIDER_KEYS);
        // The peer has to learn our traits too. An acceptance has them already.
        self.pairs[0].needs_announcing |= is_first && self.setup.is_dialler;
        let lead = generation.wrapping_sub(self.generation).cast_signed();
        if lead > 0 {
            self.begin_generation(common, generation);
        }
        match contact {
            _ if self.pairs[rail].is_unavailable() => {}
            Contact::Unavailable if lead >= 0 || rail > 0 => self.give_up(common, rail),
            Contact::Idle | Contact::Unavailable => {}
            _ if lead < 0 => {}
            _ => {
                let pair = &mut self.pairs[rail];
                (pair.is_peer_ready, pair.peer_probe) = (is_ready, probe);
                let met = pair.meet(&mut common.rails[rail], &self.setup, contact, generation);
                self.follow(common, rail, met);
                self.post(common, rail);
            }
        }
        if common.is_eager && self.pairs[0].stage == PairStage::Idle {
            self.want(common, 0);
        }
    }

    pub fn on_region_closed(&mut self, common: &mut RdmaCommon, key: u64) {
        if self.answered.remove(&key) {
            self.closed.push(key);
            self.expect_notes(common);
        }
    }

    pub fn announce(&mut self, common: &RdmaCommon, rail: usize) -> Note {
        let (pair, generation, traits) = (&mut self.pairs[rail], self.generation, common.traits);
        pair.needs_announcing = false;
        let (contact, is_ready, probe) =
            (pair.contact(), pair.stage == PairStage::Ready, common.rails[rail].page.remote());
        Note::Announcement(Announcement { traits, rail, generation, contact, is_ready, probe })
    }

    pub fn has_note(&self) -> bool {
        self.pairs.iter().any(|pair| pair.needs_announcing)
            || !(self.closed.is_empty() && self.questions.is_empty() && self.keys.unsent.is_empty())
    }

    /// A question is answered only now, so that no answer is older than the note of a close before it.
    pub fn next_note(&mut self, common: &RdmaCommon) -> Option<Note> {
        if let Some(rail) = self.pairs.iter().position(|pair| pair.needs_announcing) {
            return Some(self.announce(common, rail));
        } else if let Some(key) = self.closed.pop() {
            return Some(Note::Closed(key));
        }
        let Some(key) = self.questions.pop_front() else { return self.keys.unsent.pop().map(Note::Question) };
        let may_expose = common.traits.contains(RdmaTraits::ONE_SIDED);
        let region = may_expose.then(|| common.regions.expose(key, self.rails(common))).flatten();
        self.answered.extend(region.map(|_| key));
        Some(Note::Answer(key, region.flatten()))
    }
}
