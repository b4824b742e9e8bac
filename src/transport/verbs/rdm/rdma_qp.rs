//! The queue pairs that carry RDMA reads and writes, apart from the links that carry frames.
//!
//! A device can be kept from a buffer only by breaking the queue pair. So the side that moves data makes one at its
//! first move, and either side may drop it at any time: its moves are refused, the engine sends their data in records,
//! and no frame is lost. It is good for one [`KeyEpoch`] of the peer's, so a key that was taken back is never used.

use std::{sync::Arc, time::Duration};

use hashbrown::HashMap;

use super::{
    buffers::{PROBE_AT, ProbePage},
    link::VerbsLink,
    moves::{Bulk, CHUNKS_IN_FLIGHT, Granted, RdmaQp},
    wire::{self, KeyEpoch},
    work_id::{WorkId, WorkKind},
};
use crate::{
    base::{Path, PeerId, RmaIovs, Settings},
    mem::Loan,
    transport::{
        Direction, Move, Moved, Sink,
        verbs::{
            cm_driver,
            device::{
                CmChannel, CmId, CmOutcome, ConnectOptions, Connection, Depths, Queues, RdmaEvent, RemoteMemory,
                Result, WorkStatus,
            },
        },
    },
};

const DEPTHS: Depths =
    Depths { sends: CHUNKS_IN_FLIGHT as u32, receives: 1, send_elements: 1, receive_elements: 1, inline: 0 };
/// In the token of an id that [`RdmaQps`] has dialled. The rest is the peer.
pub const RDMA_QP_TOKEN: u64 = 1 << 32;
/// The token of an id whose events mean nothing to us.
pub const IGNORED_TOKEN: u64 = u32::MAX as u64;

/// The queue pair that we have made to one peer, and the moves on it.
struct DialledQp {
    /// First, so that the queue pair is gone before the regions are.
    queue_pair: RdmaQp,
    bulk: Bulk,
    epoch: KeyEpoch,
    work: WorkId,
    peer_probe_page: RemoteMemory,
    is_up: bool,
}

/// All of an endpoint's RDMA: the moves that it makes, and the memory that it has granted for its peers' moves.
/// It is kept by peer and not in the link, because a link that is not up may be replaced unknown to the engine.
pub struct RdmaQps {
    dialled: HashMap<PeerId, DialledQp>,
    /// How many of those are not up yet.
    dialling: usize,
    granted: HashMap<PeerId, Granted>,
    /// The latest that was given out.
    epoch: KeyEpoch,
    /// Counts the queue pairs, so that a completion of an earlier one is told apart.
    serial: u32,
    /// Moves that have lost their queue pair, which the engine has yet to hear.
    refused: Vec<(PeerId, u64)>,
    probe_page: Arc<ProbePage>,
    queues: Queues,
    options: ConnectOptions,
    timeout: Duration,
}

impl RdmaQps {
    pub fn new(queues: &Queues, probe_page: Arc<ProbePage>, epoch: KeyEpoch, settings: &Settings) -> Self {
        let (dialled, dialling, granted, serial, refused) = Default::default();
        let queues = Queues { shared_receives: None, ..queues.clone() };
        let (options, timeout) = (settings.into(), settings.connect_timeout);
        Self { dialled, dialling, granted, epoch, serial, refused, probe_page, queues, options, timeout }
    }

    #[inline]
    pub fn is_dialling(&self) -> bool {
        self.dialling > 0
    }

    /// Whether [`Self::report_refused`] has work.
    #[inline]
    pub fn has_refused(&self) -> bool {
        !self.refused.is_empty()
    }

    pub fn report_refused(&mut self, sink: &mut impl Sink) {
        self.refused.drain(..).for_each(|(peer, token)| sink.moved(peer, token, Moved::Refused));
    }

    /// Drops all that concerns a peer, with no word to the engine.
    pub fn forget(&mut self, peer: PeerId) {
        self.revoke(peer);
        self.refuse_moves(peer);
        self.refused.retain(|refused| refused.0 != peer);
    }

    pub fn grant(&mut self, peer: PeerId, buffer: &Loan, direction: Direction) -> Result<Option<RmaIovs>> {
        let all = self.granted.entry(peer).or_insert_with(|| {
            self.epoch = KeyEpoch(self.epoch.0.wrapping_add(1));
            Granted::new(self.epoch)
        });
        all.add(&self.queues.domain, buffer, direction)
    }

    pub fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        self.granted.get_mut(&peer).into_iter().for_each(|all| all.remove(granted));
    }

    pub fn revoke(&mut self, peer: PeerId) {
        self.granted.remove(&peer);
    }

    fn queue_pair(&self, id: CmId) -> Result<RdmaQp> {
        Connection::new(Arc::new(id), self.queues.clone(), DEPTHS, self.options).map(RdmaQp)
    }

    /// Answers a peer that asks for a queue pair. Dropping the id refuses it.
    pub fn accept(&mut self, id: CmId, epoch: KeyEpoch) {
        let Some(peer) = self.granted.iter().find_map(|(&peer, all)| (all.epoch == epoch).then_some(peer)) else {
            return;
        };
        id.set_token(IGNORED_TOKEN);
        match self.queue_pair(id).and_then(|accepted| accepted.0.accept(&[]).map(|()| accepted)) {
            Ok(accepted) => _ = self.granted.entry(peer).and_modify(|all| all.queue_pair = Some(accepted)),
            Err(error) => log::info!("cannot accept a queue pair for RDMA: {error}"),
        }
    }

    /// Starts a move to the peer of a link that is up. `false` if it cannot be done.
    pub fn start_move(&mut self, link: &VerbsLink, events: &Arc<CmChannel>, work: &Move) -> Result<bool> {
        let (peer, Some(epoch), Some(peer_probe_page)) = (link.peer, KeyEpoch::of(&work.remote), link.probe_page)
        else {
            return Ok(false);
        };
        match self.dialled.get(&peer).map(|dialled| dialled.epoch) {
            Some(current) if epoch.precedes(current) => return Ok(false),
            Some(current) if epoch != current => self.refuse_moves(peer),
            _ => {}
        }
        if !self.dialled.contains_key(&peer) {
            let id = CmId::unbound(events, RDMA_QP_TOKEN | u64::from(peer.0), self.queues.domain.port().address)?;
            let queue_pair = self.queue_pair(id)?;
            queue_pair.0.id().resolve_address(link.listener, self.timeout)?;
            (self.serial, self.dialling) = (self.serial.wrapping_add(1), self.dialling + 1);
            let (bulk, work) = (Bulk::default(), WorkId::new(WorkKind::Chunk, peer.index(), self.serial));
            self.dialled.insert(peer, DialledQp { queue_pair, bulk, epoch, work, peer_probe_page, is_up: false });
        }
        self.dialled.get_mut(&peer).map_or(Ok(()), |dialled| dialled.bulk.add(&self.queues.domain, work))?;
        self.post_chunks(peer);
        Ok(true)
    }

    pub fn stop_move(&mut self, peer: PeerId, token: u64) {
        if self.dialled.get_mut(&peer).is_some_and(|dialled| !dialled.bulk.remove_if_still(token)) {
            self.refuse_moves(peer);
        }
        self.refused.retain(|&refused| refused != (peer, token));
    }

    /// Drops the queue pair that we have made to a peer. The next poll tells the engine of its moves.
    #[cold]
    fn refuse_moves(&mut self, peer: PeerId) {
        let Some(dialled) = self.dialled.remove(&peer) else { return };
        self.dialling -= usize::from(!dialled.is_up);
        self.refused.extend(dialled.bulk.tokens().map(|token| (peer, token)));
    }

    fn post_chunks(&mut self, peer: PeerId) {
        let Some(dialled) = self.dialled.get_mut(&peer).filter(|dialled| dialled.is_up) else { return };
        let probe = (dialled.peer_probe_page, self.probe_page.element(PROBE_AT, 1));
        let message_size = self.queues.domain.port().limits.message_size;
        if let Err(error) = dialled.bulk.pump(&dialled.queue_pair.0, dialled.work, message_size, probe) {
            log::info!("a queue pair for RDMA is lost: {error}");
            self.refuse_moves(peer);
        }
    }

    pub fn finish_chunk(&mut self, work: WorkId, status: WorkStatus, sink: &mut impl Sink) {
        let peer = PeerId(work.index() as u32);
        let Some(dialled) = self.dialled.get_mut(&peer).filter(|dialled| dialled.work == work) else { return };
        if !status.is_success() {
            log::info!("an RDMA transfer has failed, perhaps because the peer has cancelled it: {status}");
            return self.refuse_moves(peer);
        }
        if let Some(token) = dialled.bulk.finish_chunk() {
            sink.moved(peer, token, Moved::Done(Path::VerbsRdma));
        }
        self.post_chunks(peer);
    }

    /// For an event with [`RDMA_QP_TOKEN`].
    pub fn handle_event(&mut self, event: &RdmaEvent) {
        let peer = PeerId(event.token as u32);
        let Some(dialled) = self.dialled.get_mut(&peer) else { return };
        let (connection, request) = (&dialled.queue_pair.0, || wire::rdma_qp_request(dialled.epoch));
        let outcome = cm_driver::advance(event, connection.id(), Some(connection), self.timeout, request);
        match outcome.inspect_err(|error| log::info!("cannot connect a queue pair for RDMA: {error}")) {
            Ok(None) => {}
            Ok(Some(CmOutcome::Established)) => {
                self.dialling -= usize::from(!std::mem::replace(&mut dialled.is_up, true));
                self.post_chunks(peer);
            }
            _ => self.refuse_moves(peer),
        }
    }
}
