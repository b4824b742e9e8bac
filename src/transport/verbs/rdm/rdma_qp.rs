//! Lanes: the queue pairs that carry RDMA, apart from those that carry frames.
//!
//! A device can be kept from a buffer only by breaking the queue pair. So the side that moves data makes a lane at its
//! first move, and either side may drop it at any time: its moves are refused, the engine sends their data in records,
//! and no frame is lost. A lane is good for one pass of the peer's, so a key that was taken back is never used.

use std::sync::Arc;

use super::{
    endpoint::{PROBE_AT, Verbs},
    link::{LinkState, WorkId, WorkKind},
    moves::{Bulk, CHUNKS_IN_FLIGHT, KeyEpoch},
    wire,
};
use crate::{
    base::{Path, PeerId},
    transport::{
        Move, Moved, Sink,
        verbs::device::{CmId, Connection, Depths, Queues, RdmaEventKind, Result, WorkStatus},
    },
};

const DEPTHS: Depths =
    Depths { sends: CHUNKS_IN_FLIGHT as u32, receives: 1, send_elements: 1, receive_elements: 1, inline: 0 };
/// In the token of a lane's id. The rest is the peer.
pub const LANE: u64 = 1 << 32;
/// The token of an id whose events mean nothing to us.
pub const UNHEARD: u64 = u32::MAX as u64;
pub const WITHOUT_RDMA: &str = "large transfers are copied through buffers while RDMA is not to be had";

/// One end of a lane. Once it is dropped, the device moves nothing more for it.
pub struct RdmaQp(Connection);

impl Drop for RdmaQp {
    fn drop(&mut self) {
        self.0.disconnect();
    }
}

pub struct Lane {
    /// First, so that the queue pair is gone before the regions are.
    end: RdmaQp,
    bulk: Bulk,
    epoch: KeyEpoch,
    work: WorkId,
    is_up: bool,
}

impl Verbs {
    fn lane_end(&self, id: CmId) -> Result<RdmaQp> {
        let queues = Queues { shared_receives: None, ..self.queues.clone() };
        Connection::new(Arc::new(id), queues, DEPTHS, (&self.settings).into()).map(RdmaQp)
    }

    fn dial_lane(&mut self, peer: PeerId, index: usize, epoch: KeyEpoch) -> Result<()> {
        let id = CmId::new(&self.events, LANE | u64::from(peer.0))?;
        id.bind(self.port().address)?;
        let end = self.lane_end(id)?;
        end.0.id().resolve_address(self.links[index].listener, self.settings.connect_timeout)?;
        let work = WorkId::new(WorkKind::Chunk, peer.index(), self.next_serial());
        self.rdma_qp.insert(peer, Lane { end, bulk: Bulk::default(), epoch, work, is_up: false });
        self.dialling_lanes += 1;
        Ok(())
    }

    /// Takes the lane of a peer that has asked for one. Dropping the id refuses it.
    pub(super) fn serve_lane(&mut self, id: CmId, epoch: KeyEpoch) {
        let Some(peer) = self.granted.iter().find_map(|(&peer, all)| (all.epoch == epoch).then_some(peer)) else {
            return;
        };
        id.set_token(UNHEARD);
        match self.lane_end(id).and_then(|end| end.0.accept(&[]).map(|()| end)) {
            Ok(end) => _ = self.granted.entry(peer).and_modify(|all| all.lane = Some(end)),
            Err(failure) => log::info!("cannot accept a queue pair for RDMA: {failure}"),
        }
    }

    /// `false` if the move cannot be done.
    pub(super) fn add_move(&mut self, peer: PeerId, work: &Move) -> bool {
        let index = self.primary(peer).filter(|&index| self.links[index].state == LinkState::Up);
        let (Some(index), Some(epoch)) = (index, KeyEpoch::of(&work.remote)) else { return false };
        match self.rdma_qp.get(&peer).map(|lane| lane.epoch) {
            Some(current) if epoch.precedes(current) => return false,
            Some(current) if epoch != current => self.refuse_moves(peer),
            _ => {}
        }
        let dialled = if self.rdma_qp.contains_key(&peer) { Ok(()) } else { self.dial_lane(peer, index, epoch) };
        let added = dialled
            .and_then(|()| self.rdma_qp.get_mut(&peer).map_or(Ok(()), |lane| lane.bulk.add(&self.queues.domain, work)));
        added.map(|()| self.pump(peer)).map_err(|failure| self.warn_of_memory(failure, WITHOUT_RDMA)).is_ok()
    }

    pub(super) fn remove_move(&mut self, peer: PeerId, token: u64) {
        if self.rdma_qp.get_mut(&peer).is_some_and(|lane| !lane.bulk.remove_if_still(token)) {
            self.refuse_moves(peer);
        }
        self.refused.retain(|&refused| refused != (peer, token));
    }

    /// Drops a lane, and gives the tokens of its moves.
    pub(super) fn drop_lane(&mut self, peer: PeerId) -> Vec<u64> {
        let Some(lane) = self.rdma_qp.remove(&peer) else { return Vec::new() };
        self.dialling_lanes -= usize::from(!lane.is_up);
        lane.bulk.tokens().collect()
    }

    /// Drops a lane. The next poll tells the engine of its moves.
    #[cold]
    fn refuse_moves(&mut self, peer: PeerId) {
        let tokens = self.drop_lane(peer);
        self.refused.extend(tokens.into_iter().map(|token| (peer, token)));
        (self.urgent, self.needs_rearm) = (true, true);
    }

    fn pump(&mut self, peer: PeerId) {
        let (message_size, probe_page) =
            (self.port().limits.message_size, self.link(peer).and_then(|link| link.probe_page));
        let (Some(lane), Some(probe_page)) = (self.rdma_qp.get_mut(&peer).filter(|lane| lane.is_up), probe_page) else {
            return;
        };
        let probe = (probe_page, self.probe_page.element(PROBE_AT, 1));
        if let Err(failure) = lane.bulk.pump(&lane.end.0, lane.work, message_size, probe) {
            log::info!("a queue pair for RDMA is lost: {failure}");
            self.refuse_moves(peer);
        }
    }

    pub(super) fn finish_chunk(&mut self, work: WorkId, status: WorkStatus, sink: &mut impl Sink) {
        let peer = PeerId(work.index() as u32);
        let Some(lane) = self.rdma_qp.get_mut(&peer).filter(|lane| lane.work == work) else { return };
        if !status.is_success() {
            log::info!("an RDMA transfer has failed, perhaps because the peer has cancelled it: {status}");
            return self.refuse_moves(peer);
        }
        if let Some(token) = lane.bulk.finish_chunk() {
            sink.moved(peer, token, Moved::Done(Path::VerbsRdma));
        }
        self.pump(peer);
    }

    pub(super) fn handle_lane_event(&mut self, peer: PeerId, kind: &RdmaEventKind) {
        let Some(lane) = self.rdma_qp.get_mut(&peer) else { return };
        let connection = &lane.end.0;
        let is_up = match kind {
            RdmaEventKind::AddressResolved => {
                connection.id().resolve_route(self.settings.connect_timeout).map(|()| false)
            }
            RdmaEventKind::RouteResolved => connection.connect(&wire::rdma_qp_request(lane.epoch)).map(|()| false),
            RdmaEventKind::Response => connection.establish().map(|()| true),
            RdmaEventKind::Established => Ok(true),
            _ => return self.refuse_moves(peer),
        };
        match is_up {
            Ok(true) if !lane.is_up => {
                lane.is_up = true;
                self.dialling_lanes -= 1;
                self.pump(peer);
            }
            Ok(_) => {}
            Err(failure) => {
                log::info!("cannot connect a queue pair for RDMA: {failure}");
                self.refuse_moves(peer);
            }
        }
    }
}
