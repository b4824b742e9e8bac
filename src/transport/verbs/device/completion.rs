//! Completion queues, and the channels that let a thread sleep on them.

use std::ffi::CStr;
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use super::error::{DeviceError, Result, check, set_nonblocking};
use super::library::{Owned, loaded};
use super::port::Port;
use crate::sys::verbs as sys;

/// Its descriptor becomes readable when an armed queue gets a completion.
pub struct CompletionChannel {
    raw: Owned<sys::ibv_comp_channel>,
    port: Arc<Port>,
}

impl CompletionChannel {
    pub fn new(port: &Arc<Port>) -> Result<Arc<Self>> {
        // SAFETY: the port keeps its context alive.
        let raw = unsafe {
            let raw = loaded().ibv_create_comp_channel(port.context());
            Owned::new("ibv_create_comp_channel", raw, sys::Rdma::ibv_destroy_comp_channel)
        }?;
        let channel = Self { raw, port: port.clone() };
        set_nonblocking(&channel)?;
        Ok(Arc::new(channel))
    }

    /// Consumes every notification, so that the descriptor is no longer readable. Do this, arm, poll, then sleep.
    pub fn drain(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel does not block, and destroying a queue waits for the acknowledgement.
        unsafe {
            while loaded().ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut context) == 0 {
                loaded().ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: open until the channel is dropped.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

/// How a work request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkStatus(pub u32);

impl WorkStatus {
    #[inline]
    pub fn is_success(self) -> bool {
        self.0 == sys::IBV_WC_SUCCESS
    }

    /// The request never ran, because its queue pair had failed or was shut down.
    pub fn is_flushed(self) -> bool {
        self.0 == sys::IBV_WC_WR_FLUSH_ERR
    }

    /// A message was longer than the receive that it met.
    pub fn is_truncated(self) -> bool {
        self.0 == sys::IBV_WC_LOC_LEN_ERR
    }

    pub fn errno(self) -> i32 {
        match self.0 {
            sys::IBV_WC_SUCCESS => 0,
            sys::IBV_WC_WR_FLUSH_ERR => libc::ECANCELED,
            sys::IBV_WC_LOC_LEN_ERR => libc::EMSGSIZE,
            sys::IBV_WC_LOC_PROT_ERR | sys::IBV_WC_LOC_ACCESS_ERR | sys::IBV_WC_REM_ACCESS_ERR => libc::EACCES,
            sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_RNR_RETRY_EXC_ERR | sys::IBV_WC_RESP_TIMEOUT_ERR => libc::ETIMEDOUT,
            sys::IBV_WC_REM_INV_REQ_ERR | sys::IBV_WC_REM_OP_ERR | sys::IBV_WC_REM_ABORT_ERR => libc::EREMOTEIO,
            _ => libc::EIO,
        }
    }

    pub fn text(self) -> &'static CStr {
        // SAFETY: returns a static string for any value.
        unsafe { CStr::from_ptr(loaded().ibv_wc_status_str(self.0)) }
    }
}

impl fmt::Display for WorkStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text().to_string_lossy())
    }
}

/// The end of one work request. A driver writes only the fields that mean something for it, so each method checks first.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct WorkCompletion(MaybeUninit<sys::ibv_wc>);

impl WorkCompletion {
    #[inline]
    pub fn id(&self) -> u64 {
        // SAFETY: `ibv_poll_cq` sets the id, the status and the queue pair's number in every completion.
        unsafe { (*self.0.as_ptr()).wr_id }
    }

    #[inline]
    pub fn status(&self) -> WorkStatus {
        // SAFETY: as in `id`.
        WorkStatus(unsafe { (*self.0.as_ptr()).status })
    }

    #[inline]
    pub fn queue_pair(&self) -> u32 {
        // SAFETY: as in `id`.
        unsafe { (*self.0.as_ptr()).qp_num }
    }

    /// The opcode, the length and the flags of a receive that has succeeded.
    #[inline]
    fn received(&self) -> Option<(u32, u32, u32)> {
        let raw = self.0.as_ptr();
        // SAFETY: a success has its opcode set, and that of a receive its length and flags.
        unsafe {
            let is_receive = self.status().is_success() && (*raw).opcode & sys::IBV_WC_RECV != 0;
            is_receive.then(|| ((*raw).opcode, (*raw).byte_len, (*raw).wc_flags))
        }
    }

    /// The bytes received.
    #[inline]
    pub fn length(&self) -> usize {
        self.received().map_or(0, |(_, len, _)| len as usize)
    }

    /// A receive that an RDMA write with immediate data consumed.
    #[inline]
    pub fn is_remote_write(&self) -> bool {
        self.received().is_some_and(|(opcode, ..)| opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM)
    }

    /// In host byte order.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.received().filter(|(.., flags)| flags & sys::IBV_WC_WITH_IMM != 0)?;
        // SAFETY: the flag says that the driver has set this member of the union.
        Some(u32::from_be(unsafe { (*self.0.as_ptr()).__bindgen_anon_1.imm_data }))
    }
}

/// Room for one poll's results, which costs nothing to make.
pub struct WorkCompletions<const N: usize>([MaybeUninit<WorkCompletion>; N]);

impl<const N: usize> Default for WorkCompletions<N> {
    #[inline]
    fn default() -> Self {
        Self([const { MaybeUninit::uninit() }; N])
    }
}

type Poll = unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut sys::ibv_wc) -> i32;

/// A completion queue of the device, as opposed to the application's. Each queue pair holds an `Arc` of its own.
pub struct DeviceCompletionQueue {
    raw: Owned<sys::ibv_cq>,
    /// The driver's function, which the header's inline would look up on every call.
    poll: Poll,
    pub(super) port: Arc<Port>,
    _channel: Option<Arc<CompletionChannel>>,
}

impl DeviceCompletionQueue {
    /// `depth` is capped at the device's limit. Overrunning a queue is fatal to it: never have more outstanding.
    pub fn new(port: &Arc<Port>, depth: usize, channel: Option<&Arc<CompletionChannel>>) -> Result<Arc<Self>> {
        if channel.is_some_and(|channel| channel.port.context() != port.context()) {
            return Err(DeviceError { call: "ibv_create_cq", errno: libc::ENODEV });
        }
        let depth = depth.min(port.limits.completion_depth).max(1) as i32;
        let raw_channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.as_ptr());
        // SAFETY: the port keeps its context alive.
        let poll = unsafe { (*port.context()).ops.poll_cq };
        let poll = poll.ok_or(DeviceError { call: "ibv_poll_cq", errno: libc::ENOSYS })?;
        // SAFETY: the context and the channel are alive, and the queue holds both.
        let raw = unsafe {
            let raw = loaded().ibv_create_cq(port.context(), depth, ptr::null_mut(), raw_channel, 0);
            Owned::new("ibv_create_cq", raw, sys::Rdma::ibv_destroy_cq)
        }?;
        Ok(Arc::new(Self { raw, poll, port: port.clone(), _channel: channel.cloned() }))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    /// Takes up to `N` completions.
    #[inline(always)]
    pub fn poll<'a, const N: usize>(&self, room: &'a mut WorkCompletions<N>) -> &'a [WorkCompletion] {
        let first = room.0.as_mut_ptr();
        // SAFETY: the driver writes at most N entries, and returns how many, or a negative number.
        unsafe {
            let count = (self.poll)(self.raw(), N as i32, first.cast());
            std::slice::from_raw_parts(first.cast(), count.max(0) as usize)
        }
    }

    /// Asks for one notification on the channel, at the next completion.
    pub fn arm(&self) -> Result<()> {
        // A software device's driver writes to a descriptor here.
        let _uncancellable = crate::os::cancel::Uncancellable::begin();
        // SAFETY: the port keeps its context alive, and the function is its driver's.
        let status = unsafe { (*(*self.raw()).context).ops.req_notify_cq.map(|notify| notify(self.raw(), 0)) };
        check("ibv_req_notify_cq", status.unwrap_or(libc::ENOSYS))
    }
}
