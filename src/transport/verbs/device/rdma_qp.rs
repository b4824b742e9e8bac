//! A reliable queue pair that carries only RDMA reads and writes. Once it is dropped, the device moves nothing more for it.

use std::{mem::MaybeUninit, sync::Arc};

use super::{
    cm::CmId,
    connection::Connection,
    error::{Result, check},
    memory::{MemoryKeys, RemoteMemory, Sge},
    queue_pair::{Depths, QueuePair, Queues},
};
use crate::{os::cma::Direction, sys::verbs as sys};

pub enum RdmaQp {
    /// It takes the path that the id has found for another queue pair, and needs no word from rdma_cm itself.
    Sibling(QueuePair, Arc<CmId>),
    /// With an id of its own, for iWARP or another port.
    Dialled(Connection),
}

/// How the device gets at a request's local memory.
#[derive(Clone, Copy)]
pub enum LocalAccess {
    /// It copies the bytes during the call. Only for a write within [`RdmaQp::inline_size`].
    Inline,
    /// By the element's own key.
    Element,
    Keys(MemoryKeys),
}

impl RdmaQp {
    /// The id must have a request or a connection, on InfiniBand or RoCE.
    pub fn sibling(id: &Arc<CmId>, queues: Queues, depths: Depths) -> Result<Self> {
        let sibling = Self::Sibling(QueuePair::new(sys::IBV_QPT_RC, queues, depths, None)?, id.clone());
        sibling.advance(sys::IBV_QPS_INIT, |_| {}).map(|()| sibling)
    }

    fn queue_pair(&self) -> &QueuePair {
        match self {
            Self::Sibling(queue_pair, _) => queue_pair,
            Self::Dialled(connection) => connection,
        }
    }

    pub fn number(&self) -> u32 {
        self.queue_pair().number()
    }

    pub fn inline_size(&self) -> usize {
        self.queue_pair().inline_size()
    }

    fn advance(&self, qp_state: u32, adjust: impl FnOnce(&mut sys::ibv_qp_attr)) -> Result<()> {
        let Self::Sibling(queue_pair, id) = self else { return Ok(()) };
        let (mut attributes, mut mask) = (sys::ibv_qp_attr { qp_state, ..Default::default() }, 0);
        // SAFETY: the pointers are to locals.
        id.call("rdma_init_qp_attr", |rdma, id| unsafe { rdma.rdma_init_qp_attr(id, &mut attributes, &mut mask) })?;
        let limits = &queue_pair.queues.domain.port().limits;
        attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(limits.reads_served);
        attributes.max_rd_atomic = attributes.max_rd_atomic.min(limits.reads_issued);
        adjust(&mut attributes);
        queue_pair.modify(attributes, mask as u32)
    }

    /// Joins a sibling to the peer's. Both ends give the same `skip`, which moves the packet numbers away from those of
    /// earlier siblings, whose packets may still be on the wire.
    pub fn join(&self, peer_number: u32, skip: u32, traffic_class: Option<u8>) -> Result<()> {
        let moved = |number: u32| number.wrapping_add(skip) & 0xff_ffff;
        self.advance(sys::IBV_QPS_RTR, |it| {
            (it.dest_qp_num, it.rq_psn) = (peer_number, moved(it.rq_psn));
            it.ah_attr.grh.traffic_class = traffic_class.unwrap_or(it.ah_attr.grh.traffic_class);
        })?;
        self.advance(sys::IBV_QPS_RTS, |it| it.sq_psn = moved(it.sq_psn))
    }

    /// Posts a read (`Pull`) or a write, which gives a completion.
    #[inline]
    pub fn post(
        &self,
        id: u64,
        direction: Direction,
        (local, access): (Sge, LocalAccess),
        at: RemoteMemory,
    ) -> Result<()> {
        let (queue_pair, mut element) = (self.queue_pair(), local.raw());
        let opcode = if direction == Direction::Pull { sys::IBV_WR_RDMA_READ } else { sys::IBV_WR_RDMA_WRITE };
        let mut request = sys::ibv_send_wr { wr_id: id, num_sge: 1, opcode, ..Default::default() };
        match access {
            LocalAccess::Inline if direction == Direction::Push => request.send_flags = sys::IBV_SEND_INLINE,
            LocalAccess::Inline | LocalAccess::Element => {}
            LocalAccess::Keys(keys) => {
                (element.addr, element.lkey) = (element.addr.wrapping_add(keys.shift), keys.local)
            }
        }
        (request.sg_list, request.send_flags) = (&mut element, request.send_flags | sys::IBV_SEND_SIGNALED);
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (at.address, at.key);
        // SAFETY: the request is whole, and the driver does not keep it. An inline element is readable, and the device
        // checks any other against its key.
        check("ibv_post_send", unsafe {
            (queue_pair.post_send)(queue_pair.raw.as_ptr(), &mut request, MaybeUninit::uninit().as_mut_ptr())
        })
    }
}

impl Drop for RdmaQp {
    fn drop(&mut self) {
        if let Self::Dialled(connection) = self {
            connection.disconnect();
        }
    }
}
