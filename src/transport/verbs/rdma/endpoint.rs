//! The RDMA of all of an endpoint's links: what the transport calls. A link is named by its place in the endpoint.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use super::{
    link::{RdmaCommon, RdmaLink},
    moves::Request,
    note::{Note, NoteWords, RdmaTraits},
    pair::{PairSetup, PairStage, read_ticket},
    rail::{Rail, RailPage},
    regions::DeviceRegions,
    transfers::Transfers,
};
use crate::{
    base::{Flags, Path, PeerId, RmaIov, RmaIovs, Settings},
    mem::Loan,
    transport::{
        Direction, Enabling, Move, Moved, Sink,
        verbs::device::{CmId, ConnectOptions, DeviceError, LinkLayer, RdmaEventKind, Result, WorkCompletion},
    },
};

pub struct Rdma {
    /// First, so that the queue pairs are gone before what is granted.
    links: Vec<Option<Box<RdmaLink>>>,
    transfers: Transfers,
    common: RdmaCommon,
    timeout: Duration,
}

impl Rdma {
    pub fn new(regions: &Arc<DeviceRegions>, page: Arc<RailPage>, settings: &Settings) -> Result<Self> {
        let (mut rails, mut page) = (Vec::new(), Some(page));
        for protection in regions.protections() {
            match Rail::new(protection, page.take()) {
                Err(failure) if !rails.is_empty() => log::info!("doing without a second rail: {failure}"),
                rail => rails.push(rail?),
            }
        }
        let mut traits = RdmaTraits::empty();
        traits.set(RdmaTraits::PROVIDER_KEYS, regions.terms.has_device_keys);
        traits.set(RdmaTraits::SECOND_RAIL, rails.len() > 1);
        let (is_eager, done, refused, noting, serial, shortage, needs_rearm) = Default::default();
        let regions = regions.clone();
        let common =
            RdmaCommon { rails, regions, traits, is_eager, done, refused, noting, serial, shortage, needs_rearm };
        Ok(Self { links: Vec::new(), transfers: Transfers::default(), common, timeout: settings.connect_timeout })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let events = self.common.rails.iter().filter_map(|rail| Some(rail.listener.as_ref()?.events.as_fd()));
        self.common.rails.iter().map(|rail| rail.notifications.as_fd()).chain(events)
    }

    pub fn enable(&mut self, enabling: &Enabling) {
        // On iWARP a write completes before the target has checked it, and the soft device takes no shift.
        let can_be_one_sided = self.common.rails[0].queues.domain.port().link != LinkLayer::Iwarp;
        self.common.traits.set(RdmaTraits::ONE_SIDED, can_be_one_sided);
        self.common.is_eager = can_be_one_sided && enabling.has_rma;
    }

    pub fn count_accesses(&mut self) {
        self.common.traits -= RdmaTraits::ONE_SIDED;
    }

    pub fn regions(&self) -> &DeviceRegions {
        &self.common.regions
    }

    #[inline]
    fn link(&mut self, index: usize) -> Option<(&mut RdmaLink, &mut RdmaCommon)> {
        Some((self.links.get_mut(index)?.as_deref_mut()?, &mut self.common))
    }

    pub fn add_link(&mut self, index: usize, peer: PeerId, id: Arc<CmId>, options: ConnectOptions) {
        let setup = PairSetup { id, index, is_dialler: true, options, timeout: self.timeout };
        self.links.resize_with(self.links.len().max(index + 1), || None);
        self.links[index] = Some(Box::new(RdmaLink::new(&mut self.common, peer, setup)));
    }

    /// The note for the acceptance of a link. With it the dialler is ready before its first frame, so that an
    /// application which has had a message can reach its sender's regions, although that makes no further call.
    pub fn accept_link(&mut self, index: usize) -> NoteWords {
        let Some((link, common)) = self.link(index) else { return NoteWords::default() };
        link.setup.is_dialler = false;
        if common.is_eager {
            link.want(common, 0);
        }
        link.announce(common, 0).encode()
    }

    /// Destroys a link's queue pairs. Its moves count as refused.
    pub fn remove_link(&mut self, index: usize) {
        if let Some(mut link) = self.links.get_mut(index).and_then(Option::take) {
            link.begin_generation(&mut self.common, 0);
            self.common.noting.retain(|&other| other != index);
        }
    }

    /// Follows the removal of a peer's link: drops all that concerns the peer, with no word to the engine.
    pub fn forget(&mut self, peer: PeerId) {
        self.transfers.forget(peer);
        self.common.done.retain(|done| done.0 != peer);
        self.common.refused.retain(|refused| refused.0 != peer);
    }

    /// `false` if the note breaks the protocol.
    pub fn take_note(&mut self, index: usize, words: NoteWords) -> bool {
        self.link(index).zip(Note::decode(words)).is_some_and(|((link, common), note)| link.take_note(common, note))
    }

    /// The links that may owe a note.
    #[inline]
    pub fn noting(&self) -> &[usize] {
        &self.common.noting
    }

    /// Whether the link owes one. If not, it leaves that list.
    pub fn has_note(&mut self, index: usize) -> bool {
        let Some((link, common)) = self.link(index).filter(|(link, _)| link.is_noting) else { return false };
        link.is_noting = link.has_note();
        if !link.is_noting {
            common.noting.retain(|&other| other != index);
        }
        link.is_noting
    }

    pub fn next_note(&mut self, index: usize) -> Option<NoteWords> {
        self.link(index).and_then(|(link, common)| link.next_note(common)).map(Note::encode)
    }

    pub fn on_region_closed(&mut self, key: u64) {
        self.links.iter_mut().flatten().for_each(|link| link.on_region_closed(&mut self.common, key));
    }

    /// Whether the device may be able to serve an access without the peer's engine. If not, it may next time.
    #[inline]
    pub fn reaches(&mut self, index: usize, iov: RmaIov, access: Flags) -> bool {
        self.link(index).is_some_and(|(link, common)| Transfers::locate(link, common, iov, access).is_some())
    }

    /// `index` is that of the peer's link, if that is up.
    pub fn grant(&mut self, peer: PeerId, index: Option<usize>, buffer: Loan, direction: Direction) -> Option<RmaIovs> {
        let link = index.and_then(|index| self.links.get_mut(index)?.as_deref_mut());
        self.transfers.grant(&mut self.common, (peer, link), buffer, direction)
    }

    pub fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        self.transfers.release(peer, granted);
    }

    /// `index` is as for a grant. A link that has never been up has carried no offer.
    pub fn revoke(&mut self, peer: PeerId, index: Option<usize>) {
        if let Some((link, common)) = index.and_then(|index| self.link(index)) {
            link.renew(common);
        }
        self.transfers.forget(peer);
    }

    /// Starts a move on a link that is up. `false` if it cannot be done.
    #[inline]
    pub fn start_move(&mut self, index: usize, work: Move) -> bool {
        let Some(link) = self.links.get_mut(index).and_then(Option::as_deref_mut) else { return false };
        self.transfers.start(&mut self.common, link, work)
    }

    pub fn stop_move(&mut self, peer: PeerId, index: Option<usize>, token: u64) {
        if let Some((link, common)) = index.and_then(|index| self.link(index))
            && !link.moves.remove_if_still(token)
        {
            link.renew(common);
        }
        self.common.done.retain(|&done| done != (peer, token));
        self.common.refused.retain(|&refused| refused != (peer, token));
    }

    pub fn take_shortage(&mut self) -> Option<DeviceError> {
        self.common.shortage.take()
    }

    /// Whether [`Self::poll`] has anything to look for.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.common.rails.iter().any(Rail::is_busy) || self.has_ended_moves()
    }

    #[inline]
    fn has_ended_moves(&self) -> bool {
        !(self.common.done.is_empty() && self.common.refused.is_empty())
    }

    fn report_done(&mut self, sink: &mut impl Sink) {
        self.common.done.drain(..).for_each(|(peer, token)| sink.moved(peer, token, Moved::Done(Path::VerbsRdma)));
    }

    /// Tells the sink of the moves that have ended.
    pub fn poll(&mut self, sink: &mut impl Sink) {
        self.report_done(sink);
        for rail in 0..self.common.rails.len() {
            self.common.rails[rail].take_completions();
            while let Some(completion) = self.common.rails[rail].completions.pop_front() {
                self.complete(rail, &completion, sink);
            }
            for index in std::mem::take(&mut self.common.rails[rail].starved) {
                self.link(index).into_iter().for_each(|(link, common)| link.post(common, rail));
            }
        }
        self.report_done(sink);
        // The engine puts each at the head of its backlog, so the youngest comes first.
        self.common.refused.drain(..).rev().for_each(|(peer, token)| sink.moved(peer, token, Moved::Refused));
    }

    #[inline]
    fn complete(&mut self, rail: usize, completion: &WorkCompletion, sink: &mut impl Sink) {
        let (index, serial, status) = ((completion.id() >> 32) as usize, completion.id() as u32, completion.status());
        let Some((link, common)) = self.link(index).filter(|(link, _)| link.serial == serial) else { return };
        if !status.is_success() {
            log::info!("an RDMA request has failed ({status}); the link's transfers go on through its buffers");
            link.moves
                .oldest_region(rail)
                .filter(|_| !status.is_flushed())
                .into_iter()
                .for_each(|key| link.keys.ask(key, true));
            if rail > 0 && status.errno() == libc::ETIMEDOUT {
                link.follow(common, rail, Err(DeviceError { call: "ibv_post_send", errno: libc::ETIMEDOUT }));
            }
            return link.renew(common);
        }
        if let Some(token) = link.moves.finish_request((rail, &mut common.rails[rail])) {
            sink.moved(link.peer, token, Moved::Done(Path::VerbsRdma));
        }
        if link.pairs[rail].stage == PairStage::Probing {
            link.pairs[rail].enter(PairStage::Ready);
            link.expect_notes(common);
        }
        link.post(common, rail);
    }

    /// Reads the events of the queue pairs that connect through rdma_cm.
    pub fn poll_events(&mut self) {
        for rail in 0..self.common.rails.len() {
            while let Some(event) =
                self.common.rails[rail].listener.as_ref().and_then(|listener| listener.events.next())
            {
                self.common.needs_rearm = true;
                if let RdmaEventKind::Request(id) = event.kind {
                    let Some(ticket) = read_ticket(&event.data) else { continue };
                    let Some((link, common)) = self.link(ticket[0] as usize) else { continue };
                    let accepted = link.pairs[rail].accept(&common.rails[rail], &link.setup, id, ticket);
                    link.follow(common, rail, accepted);
                } else if let Some((link, common)) = self.link(event.token as usize) {
                    match link.pairs[rail].on_event(&event, &link.setup) {
                        Ok(false) => {}
                        Ok(true) => {
                            link.moves.queue_first(rail, Request::probe(None));
                            link.post(common, rail);
                        }
                        // The peer has dropped its end, and its note may come later than this.
                        Err(failure)
                            if link.pairs[rail].stage == PairStage::Ready
                                || failure.errno == libc::ECONNRESET && rail == 0 =>
                        {
                            link.renew(common)
                        }
                        Err(failure) => link.follow(common, rail, Err(failure)),
                    }
                }
            }
        }
    }

    /// As `Progress::arm`.
    pub fn arm(&mut self) -> bool {
        let arm = |is_quiet: bool, rail: &mut Rail| {
            rail.notifications.drain();
            if !rail.is_busy() {
                return is_quiet;
            }
            let is_armed = rail.queues.send_completions.arm().is_ok();
            rail.take_completions();
            is_quiet && is_armed && !rail.has_news()
        };
        self.common.rails.iter_mut().fold(true, arm) && !self.has_ended_moves()
    }

    pub fn take_needs_rearm(&mut self) -> bool {
        std::mem::take(&mut self.common.needs_rearm)
    }
}
