//! Posting work requests. It is all inlined, and writes only the fields that the operation uses.
//!
//! The device checks each element against its key, and a region is deregistered before its memory goes, so a request
//! that outlives its memory fails and harms nothing.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use super::datagram::{AddressHandle, QUEUE_KEY};
use super::failure::{Result, check};
use super::queue_pair::{PostReceive, QueuePair, SharedReceiveQueue};
use crate::mem::{Buffer, View};
use crate::sys::verbs as sys;

/// One entry of a scatter or gather list: less than 4 GiB of local memory, and its region's local key.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Sge<'a>(sys::ibv_sge, PhantomData<View<'a>>);

impl Sge<'_> {
    #[inline(always)]
    pub(super) fn new(address: usize, len: usize, key: u32) -> Self {
        Self(sys::ibv_sge { addr: address as u64, length: len as u32, lkey: key }, PhantomData)
    }

    /// The first span of a buffer. An inline request ignores the key. Leave empty elements out of a list: some
    /// devices take length 0 for 2 GiB.
    #[inline(always)]
    pub fn lent(buffer: &Buffer, key: u32) -> Self {
        let len = if buffer.is_contiguous() { buffer.len() } else { buffer.iovs().next().map_or(0, |span| span.len) };
        Self::new(buffer.address(), len, key)
    }
}

/// Memory at the peer: a virtual address, and its region's remote key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// Immediate data is in host byte order. Atomics act on 8 aligned bytes, and put the old value in their element.
#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Send { immediate: Option<u32> },
    Write { to: Remote, immediate: Option<u32> },
    Read { from: Remote },
    FetchAdd { target: Remote, add: u64 },
    CompareSwap { target: Remote, compare: u64, swap: u64 },
    Datagram { to: &'a AddressHandle, queue_pair: u32, immediate: Option<u32> },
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

impl QueuePair {
    /// `ENOMEM` means that the send queue is full.
    #[inline(always)]
    pub fn post(&self, id: u64, operation: Operation, elements: &[Sge], flags: PostFlags) -> Result<()> {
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
            let aim = move |remote: Remote| {
                (*request).wr.rdma.remote_addr = remote.address;
                (*request).wr.rdma.rkey = remote.key;
            };
            let aim_atomic = move |remote: Remote, compare_add, swap| {
                (*request).wr.atomic.remote_addr = remote.address;
                (*request).wr.atomic.rkey = remote.key;
                (*request).wr.atomic.compare_add = compare_add;
                (*request).wr.atomic.swap = swap;
            };
            (*request).opcode = match operation {
                Operation::Send { immediate } => with(immediate, sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM),
                Operation::Write { to, immediate } => {
                    aim(to);
                    with(immediate, sys::IBV_WR_RDMA_WRITE, sys::IBV_WR_RDMA_WRITE_WITH_IMM)
                }
                Operation::Read { from } => {
                    aim(from);
                    sys::IBV_WR_RDMA_READ
                }
                Operation::FetchAdd { target, add } => {
                    aim_atomic(target, add, 0);
                    sys::IBV_WR_ATOMIC_FETCH_AND_ADD
                }
                Operation::CompareSwap { target, compare, swap } => {
                    aim_atomic(target, compare, swap);
                    sys::IBV_WR_ATOMIC_CMP_AND_SWP
                }
                Operation::Datagram { to, queue_pair, immediate } => {
                    (*request).wr.ud.ah = to.raw.as_ptr();
                    (*request).wr.ud.remote_qpn = queue_pair;
                    (*request).wr.ud.remote_qkey = QUEUE_KEY;
                    with(immediate, sys::IBV_WR_SEND, sys::IBV_WR_SEND_WITH_IMM)
                }
            };
            (self.post_send)(self.raw.as_ptr(), request, refused.as_mut_ptr())
        };
        check("ibv_post_send", status)
    }

    /// Only for a queue pair with no shared receive queue. `ENOMEM` means that the receive queue is full.
    #[inline(always)]
    pub fn receive(&self, id: u64, elements: &[Sge]) -> Result<()> {
        // SAFETY: the queue pair is alive, and the function is its driver's.
        check("ibv_post_recv", unsafe { receive(self.post_receive, self.raw.as_ptr(), id, elements) })
    }
}

impl SharedReceiveQueue {
    /// `ENOMEM` means that the queue is full.
    #[inline(always)]
    pub fn receive(&self, id: u64, elements: &[Sge]) -> Result<()> {
        // SAFETY: the queue is alive, and the function is its driver's.
        check("ibv_post_srq_recv", unsafe { receive(self.post, self.raw.as_ptr(), id, elements) })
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
