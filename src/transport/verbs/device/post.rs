//! Posting work requests. It is all inlined, and writes only the fields that the operation uses.
//!
//! The device checks each element against its key, and a region is deregistered before its memory goes, so a request
//! that outlives its memory fails and harms nothing.

use std::mem::MaybeUninit;
use std::{ptr, sync::Arc};

use super::connection::Connection;
use super::datagram::{AddressHandle, DatagramQueuePair, QUEUE_KEY};
use super::error::{DeviceError, Result, check};
use super::memory::{RemoteMemory, Sge};
use super::queue_pair::{PostReceive, QueuePair, SharedReceiveQueue};
use crate::sys::verbs as sys;

/// The most requests that are posted in one call.
pub const CHAIN: usize = 16;

/// What a request on a connection does. Immediate data is in host byte order. Atomics act on 8 aligned bytes,
/// and put the old value in their element.
#[derive(Clone, Copy)]
pub enum SendOpcode {
    Send { immediate: Option<u32> },
    Write { to: RemoteMemory, immediate: Option<u32> },
    Read { from: RemoteMemory },
    FetchAdd { target: RemoteMemory, add: u64 },
    CompareSwap { target: RemoteMemory, compare: u64, swap: u64 },
}

/// A request together with a queue pair that can carry it. A datagram driver follows the address handle in every
/// request, so one of another kind must never reach it.
#[derive(Clone, Copy)]
pub enum WorkRequest<'a> {
    Connected(&'a Connection, SendOpcode),
    Datagram { from: &'a DatagramQueuePair, to: &'a AddressHandle, queue_pair: u32, immediate: Option<u32> },
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct PostFlags: u32 {
        /// Gives a completion on success too. A request's place in the queue is freed by its own or a later one.
        const SIGNALED = sys::IBV_SEND_SIGNALED;
        /// Copies the data during the call, up to `QueuePair::inline_size`. Only for sends and writes.
        const INLINE = sys::IBV_SEND_INLINE;
        /// Waits for earlier reads and atomics.
        const FENCE = sys::IBV_SEND_FENCE;
    }
}

impl Connection {
    /// As [`WorkRequest::post`].
    #[inline(always)]
    pub fn post(&self, id: u64, operation: SendOpcode, elements: &[Sge], flags: PostFlags) -> Result<()> {
        WorkRequest::Connected(self, operation).post(id, elements, flags)
    }

    /// Posts up to [`CHAIN`] sends with one doorbell. After a failure, some may have been posted.
    #[inline(never)]
    pub fn send_chain<'a>(&self, sends: impl Iterator<Item = (u64, Sge<'a>, PostFlags)>) -> Result<()> {
        let mut room = [const { MaybeUninit::<(sys::ibv_send_wr, Sge)>::uninit() }; CHAIN];
        let mut first = ptr::null_mut();
        let mut link = &raw mut first;
        // SAFETY: each write is to `first` or to a field in `room`, and a driver reads only the fields of a send. It
        // does not keep or change the list. Elements are readable, which is all that an inline request needs.
        let status = unsafe {
            for (place, (id, sge, flags)) in room.iter_mut().map(MaybeUninit::as_mut_ptr).zip(sends) {
                let (request, element) = (&raw mut (*place).0, &raw mut (*place).1);
                element.write(sge);
                ((*request).wr_id, (*request).next) = (id, ptr::null_mut());
                ((*request).sg_list, (*request).num_sge) = (element.cast(), 1);
                ((*request).opcode, (*request).send_flags) = (sys::IBV_WR_SEND, flags.bits());
                *link = request;
                link = &raw mut (*request).next;
            }
            if first.is_null() {
                return Ok(());
            }
            (self.post_send)(self.raw.as_ptr(), first, MaybeUninit::uninit().as_mut_ptr())
        };
        check("ibv_post_send", status)
    }
}

impl WorkRequest<'_> {
    /// `ENOMEM` means that the send queue is full.
    #[inline(always)]
    pub fn post(self, id: u64, elements: &[Sge], flags: PostFlags) -> Result<()> {
        let queue_pair: &QueuePair = match self {
            Self::Connected(connection, _) => connection,
            // A driver takes any handle for one of its own, so only those of the same domain may reach it.
            Self::Datagram { from, to, .. } if Arc::ptr_eq(&to.domain, &from.queue_pair().queues.domain) => {
                from.queue_pair()
            }
            Self::Datagram { .. } => return Err(DeviceError { call: "ibv_post_send", errno: libc::EINVAL }),
        };
        let mut request = MaybeUninit::<sys::ibv_send_wr>::uninit();
        let mut refused = MaybeUninit::uninit();
        let request = request.as_mut_ptr();
        // SAFETY: each write is to a field of the local request, and a driver reads only the fields of the opcode.
        // It does not keep or change the list. Elements are readable, which is all that an inline request needs.
        let status = unsafe {
            (*request).wr_id = id;
            (*request).next = ptr::null_mut();
            (*request).sg_list = elements.as_ptr().cast_mut().cast();
            (*request).num_sge = elements.len() as i32;
            (*request).send_flags = flags.bits();
            let with = move |immediate: Option<u32>, plain, carrying| {
                immediate.map_or(plain, |data| {
                    (*request).__bindgen_anon_1.imm_data = data.to_be();
                    carrying
                })
            };
            let aim = move |remote: RemoteMemory| {
                (*request).wr.rdma.remote_addr = remote.address;
                (*request).wr.rdma.rkey = remote.key;
            };
            let aim_atomic = move |remote: RemoteMemory, compare_add, swap| {
                (*request).wr.atomic.remote_addr = remote.address;
                (*request).wr.atomic.rkey = remote.key;
                (*request).wr.atomic.compare_add = compare_add;
                (*request).wr.atomic.swap = swap;
            };
            (*request).opcode = match self {
                Self::Connected(_, SendOpcode::Send { immediate }) => {
                    with(immediate, sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM)
                }
                Self::Connected(_, SendOpcode::Write { to, immediate }) => {
                    aim(to);
                    with(immediate, sys::IBV_WR_RDMA_WRITE, sys::IBV_WR_RDMA_WRITE_WITH_IMM)
                }
                Self::Connected(_, SendOpcode::Read { from }) => {
                    aim(from);
                    sys::IBV_WR_RDMA_READ
                }
                Self::Connected(_, SendOpcode::FetchAdd { target, add }) => {
                    aim_atomic(target, add, 0);
                    sys::IBV_WR_ATOMIC_FETCH_AND_ADD
                }
                Self::Connected(_, SendOpcode::CompareSwap { target, compare, swap }) => {
                    aim_atomic(target, compare, swap);
                    sys::IBV_WR_ATOMIC_CMP_AND_SWP
                }
                Self::Datagram { to, queue_pair, immediate, .. } => {
                    (*request).wr.ud.ah = to.raw.as_ptr();
                    (*request).wr.ud.remote_qpn = queue_pair;
                    (*request).wr.ud.remote_qkey = QUEUE_KEY;
                    with(immediate, sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM)
                }
            };
            (queue_pair.post_send)(queue_pair.raw.as_ptr(), request, refused.as_mut_ptr())
        };
        check("ibv_post_send", status)
    }
}

impl QueuePair {
    /// `ENOMEM` means that the receive queue is full, and `EINVAL` that the queue pair uses a shared one.
    #[inline(always)]
    pub fn receive(&self, id: u64, elements: &[Sge]) -> Result<()> {
        // SAFETY: the queue pair is alive, and the function is its driver's.
        check("ibv_post_recv", unsafe { receive(self.post_receive, self.raw.as_ptr(), id, elements) })
    }

    /// Posts up to [`CHAIN`] receives in one call. After a failure, some may have been posted.
    pub fn receive_chain<'a>(&self, receives: impl Iterator<Item = (u64, Sge<'a>)>) -> Result<()> {
        // SAFETY: the queue pair is alive, and the function is its driver's.
        check("ibv_post_recv", unsafe { receive_chain(self.post_receive, self.raw.as_ptr(), receives) })
    }
}

impl SharedReceiveQueue {
    /// `ENOMEM` means that the queue is full.
    #[inline(always)]
    pub fn receive(&self, id: u64, elements: &[Sge]) -> Result<()> {
        // SAFETY: the queue is alive, and the function is its driver's.
        check("ibv_post_srq_recv", unsafe { receive(self.post, self.raw.as_ptr(), id, elements) })
    }

    /// As [`QueuePair::receive_chain`].
    pub fn receive_chain<'a>(&self, receives: impl Iterator<Item = (u64, Sge<'a>)>) -> Result<()> {
        // SAFETY: the queue is alive, and the function is its driver's.
        check("ibv_post_srq_recv", unsafe { receive_chain(self.post, self.raw.as_ptr(), receives) })
    }
}

/// # Safety
/// `post` is the driver's function for the live `queue`.
#[inline(always)]
unsafe fn receive<Queue>(post: PostReceive<Queue>, queue: *mut Queue, id: u64, elements: &[Sge]) -> i32 {
    let (sg_list, num_sge) = (elements.as_ptr().cast_mut().cast(), elements.len() as i32);
    let mut request = sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge };
    // SAFETY: the driver does not keep or change the list.
    unsafe { post(queue, &mut request, MaybeUninit::uninit().as_mut_ptr()) }
}

/// # Safety
/// As for [`receive`].
unsafe fn receive_chain<'a, Queue>(
    post: PostReceive<Queue>,
    queue: *mut Queue,
    receives: impl Iterator<Item = (u64, Sge<'a>)>,
) -> i32 {
    let mut room = [const { MaybeUninit::<(sys::ibv_recv_wr, Sge)>::uninit() }; CHAIN];
    let mut first = ptr::null_mut();
    let mut link = &raw mut first;
    // SAFETY: each write is to `first` or within `room`, and the driver does not keep or change the list.
    unsafe {
        for (place, (wr_id, sge)) in room.iter_mut().map(MaybeUninit::as_mut_ptr).zip(receives) {
            let (request, element) = (&raw mut (*place).0, &raw mut (*place).1);
            element.write(sge);
            request.write(sys::ibv_recv_wr { wr_id, next: ptr::null_mut(), sg_list: element.cast(), num_sge: 1 });
            *link = request;
            link = &raw mut (*request).next;
        }
        if first.is_null() { 0 } else { post(queue, first, MaybeUninit::uninit().as_mut_ptr()) }
    }
}
