//! Unreliable datagram queue pairs, and the address handles that they send to.

use std::sync::Arc;

use super::cm::PortAddress;
use super::error::{DeviceError, Result};
use super::library::{Owned, loaded, query_gid};
use super::memory::ProtectionDomain;
use super::port::{LinkLayer, Port};
use super::queue_pair::{Depths, QueuePair, Queues};
use crate::sys::verbs as sys;

/// Bytes that the device puts before each received datagram, and counts in its length.
pub const ROUTING_HEADER: usize = 40;
/// The key of libfabric's own `verbs`, so that the two can talk.
pub(super) const QUEUE_KEY: u32 = 0x1111_1111;
const HOP_LIMIT: u8 = 64;

/// Where the port's address is in its GID table. RoCE lists it once for each version, and the newest is routable.
fn gid_index(port: &Port) -> Result<u8> {
    let (context, own) = (port.context(), port.datagram_address.gid);
    let query = query_gid().ok_or(DeviceError { call: "ibv_query_gid_ex", errno: libc::ENOSYS })?;
    let entry = |index: u8| {
        let mut entry = sys::ibv_gid_entry::default();
        let (number, size) = (port.number.into(), size_of_val(&entry));
        // SAFETY: the port keeps its context alive, the size is the entry's, and a GID is plain bytes.
        let found = unsafe { query(context, number, index.into(), &mut entry, 0, size) == 0 && entry.gid.raw == own };
        found.then_some((entry.gid_type, index))
    };
    let best = (0..=u8::MAX).filter_map(entry).max();
    best.map(|(_, index)| index).ok_or(DeviceError { call: "ibv_query_gid_ex", errno: libc::EADDRNOTAVAIL })
}

/// Where the partition of the port's interface is in its table, which may list the port as only a limited member.
fn partition_index(port: &Port) -> Result<u16> {
    const FULL_MEMBER: u16 = 0x8000;
    if port.link != LinkLayer::InfiniBand {
        return Ok(0);
    }
    // SAFETY: the port keeps its context alive.
    let index = |key: u16| unsafe { loaded().ibv_get_pkey_index(port.context(), port.number, key.to_be()) };
    let keys = [port.partition | FULL_MEMBER, port.partition & !FULL_MEMBER];
    let found = keys.into_iter().find_map(|key| u16::try_from(index(key)).ok());
    found.ok_or(DeviceError { call: "ibv_get_pkey_index", errno: libc::EADDRNOTAVAIL })
}

/// The path to a port. A send that still names it when it is dropped fails, and harms no memory.
pub struct AddressHandle {
    pub(super) raw: Owned<sys::ibv_ah>,
    pub(super) domain: Arc<ProtectionDomain>,
}

/// Ready to send and receive from the start.
pub struct DatagramQueuePair {
    queue_pair: QueuePair,
    gid_index: u8,
}

impl DatagramQueuePair {
    pub fn new(queues: Queues, depths: Depths) -> Result<Self> {
        let port = queues.domain.port();
        let (port_num, gid_index, pkey_index) = (port.number, gid_index(port)?, partition_index(port)?);
        let queue_pair = QueuePair::new(sys::IBV_QPT_UD, queues, depths, None)?;
        for (qp_state, mask) in [
            (sys::IBV_QPS_INIT, sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY),
            (sys::IBV_QPS_RTR, 0),
            (sys::IBV_QPS_RTS, sys::IBV_QP_SQ_PSN),
        ] {
            let attributes = sys::ibv_qp_attr { qp_state, port_num, pkey_index, qkey: QUEUE_KEY, ..Default::default() };
            queue_pair.modify(attributes, sys::IBV_QP_STATE | mask)?;
        }
        Ok(Self { queue_pair, gid_index })
    }

    /// What it has in common with a connection. That does not include sending.
    #[inline]
    pub fn queue_pair(&self) -> &QueuePair {
        &self.queue_pair
    }

    /// On RoCE this waits for the neighbour to be resolved.
    pub fn address_handle(&self, destination: PortAddress, traffic_class: u8) -> Result<AddressHandle> {
        let domain = &self.queue_pair.queues.domain;
        let port = domain.port();
        let mut attributes = sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: destination.gid },
                sgid_index: self.gid_index,
                hop_limit: HOP_LIMIT,
                traffic_class,
                ..Default::default()
            },
            dlid: destination.lid,
            is_global: (port.link != LinkLayer::InfiniBand).into(),
            port_num: port.number,
            ..Default::default()
        };
        // SAFETY: the domain is alive, and the handle holds it.
        let raw = unsafe {
            let raw = loaded().ibv_create_ah(domain.raw(), &mut attributes);
            Owned::new("ibv_create_ah", raw, sys::Rdma::ibv_destroy_ah)
        }?;
        Ok(AddressHandle { raw, domain: domain.clone() })
    }
}
