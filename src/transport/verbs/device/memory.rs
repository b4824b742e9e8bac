//! Protection domains and registered memory: the application's, and blocks of our own.

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};

use super::failure::{Failure, Result, created};
use super::library::loaded;
use super::port::{Link, Port};
use super::post::{Remote, Sge};
use crate::mem::{Buffer, View, ViewMut};
use crate::sys::verbs as sys;

pub struct ProtectionDomain {
    raw: NonNull<sys::ibv_pd>,
    port: Arc<Port>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub fn new(port: &Arc<Port>) -> Result<Arc<Self>> {
        // SAFETY: the port keeps its context alive, and the domain holds the port.
        let raw = created("ibv_alloc_pd", unsafe { loaded().ibv_alloc_pd(port.context()) })?;
        Ok(Arc::new(Self { raw, port: port.clone() }))
    }

    pub fn port(&self) -> &Arc<Port> {
        &self.port
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: each child holds its domain, so none is left.
        unsafe { loaded().ibv_dealloc_pd(self.raw()) };
    }
}

bitflags::bitflags! {
    /// What the device may do to a region besides reading it for a local request.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// Devices grant this and the next only together with `LOCAL_WRITE`, so they include it.
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_LOCAL_WRITE;
    }
}

impl Access {
    /// For memory that an RDMA read fills. On iWARP the peer writes the answer.
    pub fn read_sink(port: &Port) -> Self {
        if port.link == Link::Iwarp { Self::REMOTE_WRITE } else { Self::LOCAL_WRITE }
    }
}

/// Pinned memory. Once it is dropped the device no longer touches it, so drop it before the loan ends.
pub struct Region {
    raw: NonNull<sys::ibv_mr>,
    local_key: u32,
    remote: Remote,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread safe.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// The buffer must be contiguous and not empty.
    pub fn new(domain: &Arc<ProtectionDomain>, buffer: &Buffer, access: Access) -> Result<Self> {
        if !buffer.is_contiguous() {
            return Err(Failure { call: "ibv_reg_mr", errno: libc::EINVAL });
        }
        // SAFETY: the memory is lent, the domain is alive, and a region's keys never change.
        unsafe {
            let raw = loaded().ibv_reg_mr(domain.raw(), buffer.address() as *mut _, buffer.len(), access.bits() as i32);
            let raw = created("ibv_reg_mr", raw)?;
            let remote = Remote { address: buffer.address() as u64, key: raw.as_ref().rkey };
            Ok(Self { raw, local_key: raw.as_ref().lkey, remote, _domain: domain.clone() })
        }
    }

    #[inline]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// How a peer names the region's first byte.
    pub fn remote(&self) -> Remote {
        self.remote
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is deregistered once. That fails only for a region with windows, and we make none.
        unsafe { loaded().ibv_dereg_mr(self.raw.as_ptr()) };
    }
}

/// `LEN` registered bytes of our own, zero at first. The device may change them, so they are reached as views.
pub struct RegisteredBuffer<const LEN: usize> {
    start: NonNull<u8>,
    region: ManuallyDrop<Region>,
}

// SAFETY: the mapping belongs to no thread, and writing to it takes `&mut self`.
unsafe impl<const LEN: usize> Send for RegisteredBuffer<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for RegisteredBuffer<LEN> {}

impl<const LEN: usize> RegisteredBuffer<LEN> {
    pub fn new(domain: &Arc<ProtectionDomain>, access: Access) -> Result<Self> {
        let (len, rights) = (const { NonZeroUsize::new(LEN).unwrap() }, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: the kernel picks the address, and the mapping is unmapped only once it is not registered.
        unsafe {
            let start = mmap_anonymous(None, len, rights, MapFlags::MAP_PRIVATE)
                .map_err(|errno| Failure { call: "mmap", errno: errno as i32 })?;
            // Before Linux 5.12 a fork would part us from the pinned pages; since then it would copy them.
            _ = madvise(start, LEN, MmapAdvise::MADV_DONTFORK);
            let region = Region::new(domain, &Buffer::new(start.as_ptr() as usize, LEN), access);
            let region = region.inspect_err(|_| _ = munmap(start, LEN))?;
            Ok(Self { start: start.cast(), region: ManuallyDrop::new(region) })
        }
    }

    pub fn remote(&self) -> Remote {
        self.region.remote()
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= LEN && offset <= LEN - len, "access outside a registered block");
        self.start.as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    pub fn view_mut(&mut self, offset: usize, len: usize) -> ViewMut<'_> {
        // SAFETY: the bytes are within the mapping, to which no reference exists.
        unsafe { ViewMut::new(self.at(offset, len), len) }
    }

    #[inline(always)]
    pub fn element(&self, offset: usize, len: usize) -> Sge<'_> {
        Sge::new(self.at(offset, len) as usize, len, self.region.local_key())
    }
}

impl<const LEN: usize> Drop for RegisteredBuffer<LEN> {
    fn drop(&mut self) {
        // SAFETY: the region is dropped once, and before its memory; every view borrows `self`, so none is left.
        unsafe {
            ManuallyDrop::drop(&mut self.region);
            _ = munmap(self.start.cast(), LEN);
        }
    }
}

/// Numbered buffers of `LEN` bytes, registered `BLOCK` bytes at a time.
#[derive(Default)]
pub struct Slots<const LEN: usize, const BLOCK: usize> {
    /// Each buffer's address and local key, worked out once.
    places: Vec<(usize, u32)>,
    blocks: Vec<RegisteredBuffer<BLOCK>>,
}

impl<const LEN: usize, const BLOCK: usize> Slots<LEN, BLOCK> {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Adds a block, and gives the numbers of its buffers.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>, access: Access) -> Result<Range<usize>> {
        let (block, first) = (RegisteredBuffer::new(domain, access)?, self.len());
        self.places
            .extend((0..BLOCK / LEN).map(|index| (block.at(index * LEN, LEN) as usize, block.region.local_key())));
        self.blocks.push(block);
        Ok(first..self.len())
    }

    #[inline(always)]
    pub fn view(&self, slot: usize) -> View<'_> {
        // SAFETY: a place is `LEN` bytes within one of our blocks.
        unsafe { View::new(self.places[slot].0 as *const u8, LEN) }
    }

    #[inline(always)]
    pub fn element(&self, slot: usize) -> Sge<'_> {
        let (address, key) = self.places[slot];
        Sge::new(address, LEN, key)
    }

    /// Has `write` fill a buffer, and gives the length that it reports and the element for that much.
    #[inline(always)]
    pub fn fill(&mut self, slot: usize, write: impl FnOnce(ViewMut) -> usize) -> (usize, Sge<'_>) {
        let (address, key) = self.places[slot];
        // SAFETY: a place is `LEN` bytes within one of our blocks, to which no reference exists.
        let len = write(unsafe { ViewMut::new(address as *mut u8, LEN) }).min(LEN);
        (len, Sge::new(address, len, key))
    }
}
