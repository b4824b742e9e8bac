//! What reliable and datagram queue pairs have in common, and shared receive queues.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;

use super::cm::CmId;
use super::completion::DeviceCompletionQueue;
use super::error::{DeviceError, Result, check, created};
use super::library::{Owned, loaded};
use super::memory::ProtectionDomain;
use super::port::Port;
use crate::sys::verbs as sys;

pub(super) type PostSend =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut sys::ibv_send_wr, *mut *mut sys::ibv_send_wr) -> i32;
pub(super) type PostReceive<Queue> =
    unsafe extern "C" fn(*mut Queue, *mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> i32;

const NO_POSTING: DeviceError = DeviceError { call: "ibv_post_send", errno: libc::ENOSYS };

pub struct SharedReceiveQueue {
    pub(super) raw: Owned<sys::ibv_srq>,
    pub(super) post: PostReceive<sys::ibv_srq>,
    domain: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    pub fn new(domain: &Arc<ProtectionDomain>, depth: u32, elements: u32) -> Result<Arc<Self>> {
        let mut attributes = sys::ibv_srq_init_attr::default();
        (attributes.attr.max_wr, attributes.attr.max_sge) = (depth, elements);
        // SAFETY: the domain keeps its context alive.
        let post = unsafe { (*domain.port().context()).ops.post_srq_recv }.ok_or(NO_POSTING)?;
        // SAFETY: the domain is alive, and the queue holds it.
        let raw = unsafe {
            let raw = loaded().ibv_create_srq(domain.raw(), &mut attributes);
            Owned::new("ibv_create_srq", raw, sys::Rdma::ibv_destroy_srq)
        }?;
        Ok(Arc::new(Self { raw, post, domain: domain.clone() }))
    }
}

/// What a queue pair is attached to.
#[derive(Clone)]
pub struct Queues {
    pub domain: Arc<ProtectionDomain>,
    pub send_completions: Arc<DeviceCompletionQueue>,
    pub receive_completions: Arc<DeviceCompletionQueue>,
    pub shared_receives: Option<Arc<SharedReceiveQueue>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Depths {
    pub sends: u32,
    pub receives: u32,
    pub send_elements: u32,
    pub receive_elements: u32,
    /// Bytes. No device reports its limit, so this is a wish: see `QueuePair::inline_size`.
    pub inline: u32,
}

/// What a `Connection` and a `DatagramQueuePair` have in common: receiving, and failing. Only those two can send.
pub struct QueuePair {
    pub(super) raw: NonNull<sys::ibv_qp>,
    /// The driver's functions, which the header's inlines would look up on every call.
    pub(super) post_send: PostSend,
    pub(super) post_receive: PostReceive<sys::ibv_qp>,
    inline_size: usize,
    /// The id that moves this queue pair through its states, unless we do.
    pub(super) manager: Option<Arc<CmId>>,
    pub(super) queues: Queues,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

/// A driver's `write` is a cancellation point, at which a thread must not end with our locks held.
unsafe extern "C" fn post_uncancellably(
    raw: *mut sys::ibv_qp,
    request: *mut sys::ibv_send_wr,
    refused: *mut *mut sys::ibv_send_wr,
) -> std::ffi::c_int {
    let _uncancellable = crate::os::cancel::Uncancellable::begin();
    // SAFETY: this stands where the driver's function would, so it is given a live queue pair and a whole request.
    unsafe { (*(*raw).context).ops.post_send.map_or(libc::ENOSYS, |post| post(raw, request, refused)) }
}

/// Stands in for the driver's function where a shared queue takes the receives. Not every driver checks for that.
extern "C" fn refuse_receive(_: *mut sys::ibv_qp, _: *mut sys::ibv_recv_wr, _: *mut *mut sys::ibv_recv_wr) -> i32 {
    libc::EINVAL
}

impl QueuePair {
    pub(super) fn new(kind: u32, queues: Queues, depths: Depths, manager: Option<Arc<CmId>>) -> Result<Self> {
        let port = queues.domain.port();
        let mut inline = port.known_inline_size().map_or(depths.inline, |known| depths.inline.min(known as u32));
        loop {
            let failure = match Self::create(kind, &queues, Depths { inline, ..depths }, manager.clone()) {
                Err(failure) if inline > 0 => failure,
                made => return made,
            };
            inline = match port.inline_size() {
                Ok(most) if most < inline as usize => most as u32,
                // The limit may be lower for this kind, or this depth.
                _ if failure.errno == libc::EINVAL => (inline / 2) & !15,
                _ => return Err(failure),
            };
        }
    }

    fn create(kind: u32, queues: &Queues, depths: Depths, manager: Option<Arc<CmId>>) -> Result<Self> {
        // A driver takes any queue for one of its own.
        let is_foreign = |port: &Port| port.context() != queues.domain.port().context();
        if [&queues.send_completions, &queues.receive_completions].iter().any(|queue| is_foreign(&queue.port))
            || queues.shared_receives.as_ref().is_some_and(|shared| is_foreign(shared.domain.port()))
        {
            return Err(DeviceError { call: "ibv_create_qp", errno: libc::ENODEV });
        }
        // SAFETY: the domain keeps its context alive.
        let driver = unsafe { &(*queues.domain.port().context()).ops };
        let (post_send, post_receive) = driver.post_send.zip(driver.post_recv).ok_or(NO_POSTING)?;
        let post_send = if queues.domain.port().posts_by_system_call { post_uncancellably } else { post_send };
        let post_receive = if queues.shared_receives.is_some() { refuse_receive } else { post_receive };
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: queues.send_completions.raw(),
            recv_cq: queues.receive_completions.raw(),
            srq: queues.shared_receives.as_ref().map_or(ptr::null_mut(), |shared| shared.raw.as_ptr()),
            cap: sys::ibv_qp_cap {
                max_send_wr: depths.sends,
                max_recv_wr: depths.receives,
                max_send_sge: depths.send_elements,
                max_recv_sge: depths.receive_elements,
                max_inline_data: depths.inline,
            },
            qp_type: kind,
            ..Default::default()
        };
        // SAFETY: all that the attributes point to is alive, and the queue pair holds it.
        let made = unsafe {
            match &manager {
                None => created("ibv_create_qp", loaded().ibv_create_qp(queues.domain.raw(), &mut attributes)),
                Some(id) => id.with(|rdma, id| {
                    check("rdma_create_qp", rdma.rdma_create_qp(id, queues.domain.raw(), &mut attributes))?;
                    created("rdma_create_qp", (*id).qp)
                }),
            }
        };
        let inline_size = attributes.cap.max_inline_data.min(depths.inline) as usize;
        Ok(Self { raw: made?, post_send, post_receive, inline_size, manager, queues: queues.clone() })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and this field never changes.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// The most that a request with `PostFlags::INLINE` takes.
    #[inline]
    pub fn inline_size(&self) -> usize {
        self.inline_size
    }

    pub(super) fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: u32) -> Result<()> {
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check("ibv_modify_qp", unsafe { loaded().ibv_modify_qp(self.raw.as_ptr(), &mut attributes, mask as i32) })
    }

    /// Stops all traffic for good. Outstanding requests complete as flushed.
    pub fn fail(&self) -> Result<()> {
        self.modify(sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() }, sys::IBV_QP_STATE)
    }
}

/// By the device's name.
static INLINE_SIZES: Mutex<Vec<(String, usize)>> = Mutex::new(Vec::new());

impl Port {
    fn known_inline_size(&self) -> Option<usize> {
        INLINE_SIZES.lock().iter().find_map(|(device, size)| (*device == self.device).then_some(*size))
    }

    /// The inline bytes that the device's queue pairs get, up to 256. Only making one tells, so that is done once.
    pub fn inline_size(self: &Arc<Self>) -> Result<usize> {
        if let Some(size) = self.known_inline_size() {
            return Ok(size);
        }
        let (domain, queue) = (ProtectionDomain::new(self)?, DeviceCompletionQueue::new(self, 2, None)?);
        let queues =
            Queues { domain, send_completions: queue.clone(), receive_completions: queue, shared_receives: None };
        let mut depths = Depths { sends: 1, receives: 1, send_elements: 1, receive_elements: 1, inline: 256 };
        let size = loop {
            match QueuePair::create(sys::IBV_QPT_RC, &queues, depths, None) {
                // Some drivers refuse a size without setting errno.
                Err(_) if depths.inline > 0 => depths.inline -= 16,
                made => break made?.inline_size,
            }
        };
        INLINE_SIZES.lock().push((self.device.clone(), size));
        Ok(size)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, in the way that it was made.
        unsafe {
            match &self.manager {
                Some(id) => id.with(|rdma, id| rdma.rdma_destroy_qp(id)),
                None => _ = loaded().ibv_destroy_qp(self.raw.as_ptr()),
            }
        }
    }
}
