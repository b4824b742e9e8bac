//! A reliable queue pair joined to the rdma_cm id that connects it.
//!
//! Either librdmacm moves the queue pair through its states, or it is external and we do. The peer cannot tell.

use std::ops::Deref;
use std::sync::Arc;

use super::cm::{CmId, private_length};
use super::error::{DeviceError, Result};
use super::port::LinkLayer;
use super::queue_pair::{Depths, QueuePair, Queues};
use crate::sys::verbs as sys;

/// 0.64 ms before a send that found no receive is repeated. rdma_cm's own choice is 655 ms.
const RNR_TIMER: u8 = 12;
const RETRY_FOR_EVER: u8 = 7;

#[derive(Clone, Copy, Debug)]
pub struct ConnectOptions {
    pub external_queue_pair: bool,
    /// How often an unacknowledged packet is repeated. Some devices take 7 as "for ever".
    pub retry_count: u8,
    /// A packet counts as lost after 4.096 µs times two to this power.
    pub ack_timeout: u8,
    /// The IP header's byte, which is four times the DSCP. None leaves it to the system.
    pub traffic_class: Option<u8>,
}

pub struct Connection {
    queue_pair: QueuePair,
    id: Arc<CmId>,
    options: ConnectOptions,
}

impl Deref for Connection {
    type Target = QueuePair;

    #[inline]
    fn deref(&self) -> &QueuePair {
        &self.queue_pair
    }
}

impl Connection {
    /// The id must be on the domain's device: bound, resolved, from a request, or unbound with the port's address for
    /// its source. Receives may be posted at once.
    pub fn new(id: Arc<CmId>, queues: Queues, depths: Depths, options: ConnectOptions) -> Result<Self> {
        let port = queues.domain.port();
        if !port.serves(&id) {
            return Err(DeviceError { call: "rdma_create_qp", errno: libc::ENODEV });
        }
        if port.link != LinkLayer::Iwarp
            && let Err(failure) = id.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, options.ack_timeout)
        {
            log::info!("the kernel keeps its own acknowledgement timeout: {failure}");
        }
        if let Some(class) = options.traffic_class {
            id.set_option(sys::RDMA_OPTION_ID_TOS, class)?;
        }
        // librdmacm would give the side that accepts the class of the request.
        let is_external =
            options.external_queue_pair || options.traffic_class.is_some() && port.link == LinkLayer::Roce;
        // librdmacm takes no queue pair for an id that has no device yet.
        let is_unbound = id.pending_source().is_some();
        let (port_num, link) = (port.number, port.link);
        let manager = (!is_external && !is_unbound).then(|| id.clone());
        let connection = Self { queue_pair: QueuePair::new(sys::IBV_QPT_RC, queues, depths, manager)?, id, options };
        if is_unbound {
            // The partition is a stand-in until `make_ready`.
            let partition = if link == LinkLayer::Iwarp { 0 } else { sys::IBV_QP_PKEY_INDEX };
            let mask = sys::IBV_QP_STATE | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS | partition;
            connection
                .modify(sys::ibv_qp_attr { qp_state: sys::IBV_QPS_INIT, port_num, ..Default::default() }, mask)?;
        } else {
            connection.advance(&[sys::IBV_QPS_INIT])?;
        }
        Ok(connection)
    }

    pub fn id(&self) -> &CmId {
        &self.id
    }

    /// Moves an external queue pair through these states, with the attributes that rdma_cm has negotiated.
    fn advance(&self, states: &[u32]) -> Result<()> {
        if self.manager.is_some() {
            return Ok(());
        }
        let (served, issued) = self.reads();
        for &qp_state in states {
            let (mut attributes, mut mask) = (sys::ibv_qp_attr { qp_state, ..Default::default() }, 0);
            // SAFETY: the pointers are to locals.
            self.id.call("rdma_init_qp_attr", |rdma, id| unsafe {
                rdma.rdma_init_qp_attr(id, &mut attributes, &mut mask)
            })?;
            attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(served);
            attributes.max_rd_atomic = attributes.max_rd_atomic.min(issued);
            let class = &mut attributes.ah_attr.grh.traffic_class;
            *class = self.options.traffic_class.unwrap_or(*class);
            self.modify(attributes, mask as u32)?;
        }
        Ok(())
    }

    /// INIT comes again because the access rights are known only once there is a peer.
    fn make_ready(&self) -> Result<()> {
        self.advance(&[sys::IBV_QPS_INIT, sys::IBV_QPS_RTR, sys::IBV_QPS_RTS])
    }

    fn reads(&self) -> (u8, u8) {
        let limits = &self.queues.domain.port().limits;
        let (served, issued) = self.id.asked.unwrap_or((u8::MAX, u8::MAX));
        (served.min(limits.reads_served), issued.min(limits.reads_issued))
    }

    fn parameters(&self, call: &'static str, data: &[u8]) -> Result<sys::rdma_conn_param> {
        let (responder_resources, initiator_depth) = self.reads();
        Ok(sys::rdma_conn_param {
            private_data: data.as_ptr().cast(),
            private_data_len: private_length(call, data)?,
            responder_resources,
            initiator_depth,
            flow_control: 1,
            retry_count: self.options.retry_count,
            rnr_retry_count: RETRY_FOR_EVER,
            srq: self.queues.shared_receives.is_some().into(),
            qp_num: self.number(),
        })
    }

    /// Call it after `RouteResolved`, with at most 56 bytes. It ends in `Established`, `Response`, `Rejected` or `Failed`.
    pub fn connect(&self, data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters("rdma_connect", data)?;
        if self.id.context() != self.queues.domain.port().context() {
            return Err(DeviceError { call: "rdma_connect", errno: libc::ENODEV });
        }
        // SAFETY: the id has a device, and the parameters point into `data`.
        self.id.call("rdma_connect", |rdma, id| unsafe { rdma.rdma_connect(id, &mut parameters) })
    }

    /// Accepts the request that the id came from, with at most 196 bytes. It ends in `Established` or a failure.
    pub fn accept(&self, data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters("rdma_accept", data)?;
        self.make_ready()?;
        // SAFETY: as in `connect`.
        self.id.on_device()?.call("rdma_accept", |rdma, id| unsafe { rdma.rdma_accept(id, &mut parameters) })
    }

    /// Answers `Response`. The connection is then up, and no `Established` follows.
    pub fn establish(&self) -> Result<()> {
        self.make_ready()?;
        // SAFETY: the id has a device.
        self.id.on_device()?.call("rdma_establish", |rdma, id| unsafe { rdma.rdma_establish(id) })
    }

    /// Call it once the connection is up. A device that refuses only recovers more slowly from an empty receive queue.
    pub fn shorten_receiver_backoff(&self) {
        if self.queues.domain.port().link != LinkLayer::Iwarp {
            let attributes = sys::ibv_qp_attr { min_rnr_timer: RNR_TIMER, ..Default::default() };
            _ = self.modify(attributes, sys::IBV_QP_MIN_RNR_TIMER);
        }
    }

    /// Tells the peer, if there is one, and flushes what is outstanding. It may be called in any state, and again.
    pub fn disconnect(&self) {
        self.id.disconnect();
        // It fails only when the device is gone, which has stopped the queue pair too.
        _ = self.fail();
    }

    /// The same just before a drop, unless that could lose an acknowledgement. The drop tells the peer too.
    pub fn prepare_to_drop(&self) {
        if !self.queues.domain.port().acknowledges_late() {
            self.disconnect();
        }
    }
}
