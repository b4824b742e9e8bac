//! Protection domains and registered memory: the application's, and blocks of our own.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::error::{DeviceError, Result};
use super::library::{Owned, loaded};
use super::port::{LinkLayer, Port};
use crate::mem::{Loan, Segment, SourceBuffer, Tie, View, ViewMut};
use crate::os::fork::Owner;
use crate::sys::verbs as sys;

/// Says which queue pairs may use which regions. Each child holds an `Arc` of it.
pub struct ProtectionDomain {
    raw: Owned<sys::ibv_pd>,
    port: Arc<Port>,
}

impl ProtectionDomain {
    pub fn new(port: &Arc<Port>) -> Result<Arc<Self>> {
        // SAFETY: the port keeps its context alive, and the domain holds the port.
        let raw =
            unsafe { Owned::new("ibv_alloc_pd", loaded().ibv_alloc_pd(port.context()), sys::Rdma::ibv_dealloc_pd) }?;
        Ok(Arc::new(Self { raw, port: port.clone() }))
    }

    pub fn port(&self) -> &Arc<Port> {
        &self.port
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

bitflags::bitflags! {
    /// What the device may do to a region besides reading it for a local request.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AccessFlags: u32 {
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// Devices grant this and the next only together with `LOCAL_WRITE`, so they include it.
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC | sys::IBV_ACCESS_LOCAL_WRITE;
    }
}

impl AccessFlags {
    /// For memory that an RDMA read fills. On iWARP the peer writes the answer.
    pub fn read_sink(port: &Port) -> Self {
        if port.link == LinkLayer::Iwarp { Self::REMOTE_WRITE } else { Self::LOCAL_WRITE }
    }
}

/// One entry of a scatter or gather list: less than 4 GiB of local memory, and its region's local key.
/// It borrows the memory, since an inline request reads that during the call with no check by the device.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Sge<'a>(sys::ibv_sge, PhantomData<View<'a>>);

impl<'a> Sge<'a> {
    #[inline(always)]
    fn new(address: usize, len: usize, key: u32) -> Self {
        Self(sys::ibv_sge { addr: address as u64, length: len as u32, lkey: key }, PhantomData)
    }

    /// The first span of a buffer. An inline request ignores the key. Leave empty elements out of a list: some
    /// devices take length 0 for 2 GiB.
    #[inline(always)]
    pub fn lent(buffer: &'a SourceBuffer, key: u32) -> Self {
        Self::new(buffer.address(), buffer.live().first().len, key)
    }

    #[inline(always)]
    pub(super) fn raw(self) -> sys::ibv_sge {
        self.0
    }

    /// At most `len` bytes of a buffer from `offset` on, as far as they are in one span.
    pub fn lent_part(buffer: &'a SourceBuffer, offset: usize, len: usize, key: u32) -> Self {
        let part = buffer.live().slice(offset, len).first();
        Self::new(part.address, part.len, key)
    }
}

/// Memory at the peer: a virtual address, and its region's remote key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteMemory {
    pub address: u64,
    pub key: u32,
}

/// How requests name registered memory.
#[derive(Clone, Copy, Debug)]
pub struct MemoryKeys {
    pub local: u32,
    pub remote: u32,
    /// The device knows each byte at its address plus this. Devices soon give a key out again, but a request that was
    /// meant for an earlier registration with another shift is still refused.
    pub shift: u64,
}

impl MemoryKeys {
    /// How a peer names the byte at this address.
    pub fn remote_memory(self, address: usize) -> RemoteMemory {
        RemoteMemory { address: (address as u64).wrapping_add(self.shift), key: self.remote }
    }
}

/// What keeps a registration alive.
pub trait Hold: Send + Sync {
    /// Whether the registration has ended all the same.
    fn is_revoked(&self) -> bool {
        false
    }
}

/// The keys of a registration, which lasts as long as this unless it is revoked.
#[derive(Clone)]
pub struct Pinned {
    pub keys: MemoryKeys,
    pub hold: Arc<dyn Hold>,
}

/// Memory that the device can reach, for as long as this lives.
pub(super) struct Registration {
    raw: Option<(Owned<sys::ibv_mr>, Arc<ProtectionDomain>)>,
    pub keys: MemoryKeys,
    owner: Owner,
}

impl Registration {
    /// `shift` is a multiple of the page size.
    ///
    /// # Safety
    /// The memory outlives the result, or no request reaches it afterwards. If `access` lets the device write, so may
    /// anyone, at any time.
    pub unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        address: usize,
        len: usize,
        access: AccessFlags,
        shift: u64,
    ) -> Result<Self> {
        let known_as = (address as u64).wrapping_add(shift);
        // SAFETY: the caller vouches for the memory. The region holds its domain and gets no window.
        unsafe {
            let raw = loaded().ibv_reg_mr_iova(domain.raw(), address as *mut _, len, known_as, access.bits() as i32);
            let raw = Owned::new("ibv_reg_mr", raw, sys::Rdma::ibv_dereg_mr)?;
            let keys = MemoryKeys { local: (*raw.as_ptr()).lkey, remote: (*raw.as_ptr()).rkey, shift };
            Ok(Self { raw: Some((raw, domain.clone())), keys, owner: Owner::current() })
        }
    }
}

impl Drop for Registration {
    /// A forked child would end its parent's registration.
    fn drop(&mut self) {
        std::mem::forget(self.raw.take_if(|_| self.owner.is_inherited()));
    }
}

/// Lent memory that the device can reach, until this is dropped or the loan ends. Its keys are refused after that.
pub struct PinnedRegion {
    /// First, since the loan may be all that keeps the memory.
    _registration: Tie,
    loan: Loan,
    keys: MemoryKeys,
}

impl Hold for PinnedRegion {
    fn is_revoked(&self) -> bool {
        self.loan.has_ended()
    }
}

impl From<PinnedRegion> for Pinned {
    fn from(region: PinnedRegion) -> Self {
        Self { keys: region.keys, hold: Arc::new(region) }
    }
}

impl PinnedRegion {
    /// The memory must be contiguous and not empty, and a target if the device may write to it.
    pub fn new(domain: &Arc<ProtectionDomain>, loan: Loan, access: AccessFlags) -> Result<Self> {
        Self::shifted(domain, loan, access, 0)
    }

    /// The same with a [`MemoryKeys::shift`].
    pub fn shifted(domain: &Arc<ProtectionDomain>, loan: Loan, access: AccessFlags, shift: u64) -> Result<Self> {
        if !loan.live().is_contiguous() || access.contains(AccessFlags::LOCAL_WRITE) && loan.target().is_none() {
            return Err(DeviceError { call: "ibv_reg_mr", errno: libc::EINVAL });
        }
        // SAFETY: the loan is live and allows the access, and the tie drops the registration before it ends.
        let registration = unsafe { Registration::new(domain, loan.address(), loan.len(), access, shift) }?;
        Ok(Self { keys: registration.keys, _registration: loan.tie(Box::new(registration)), loan })
    }

    pub fn local_key(&self) -> u32 {
        self.keys.local
    }

    /// How a peer names the region's first byte.
    pub fn remote(&self) -> RemoteMemory {
        self.keys.remote_memory(self.loan.address())
    }
}

/// `LEN` registered bytes of our own, zero at first. The device may change them, so they are reached as views.
pub struct RegisteredBuffer<const LEN: usize> {
    /// First, so that it goes before the memory.
    registration: Registration,
    memory: Segment<LEN>,
}

impl<const LEN: usize> RegisteredBuffer<LEN> {
    pub fn new(domain: &Arc<ProtectionDomain>, access: AccessFlags) -> Result<Self> {
        let memory = Segment::private().map_err(|errno| DeviceError { call: "mmap", errno: errno as i32 })?;
        // Before Linux 5.12 a fork would part us from the pinned pages; since then it would copy them.
        memory.keep_from_children();
        // SAFETY: the segment is dropped after the registration, and no reference to its bytes exists.
        Ok(Self { registration: unsafe { Registration::new(domain, memory.address(), LEN, access, 0) }?, memory })
    }

    pub fn remote(&self) -> RemoteMemory {
        self.registration.keys.remote_memory(self.memory.address())
    }

    pub fn view_mut(&mut self, offset: usize, len: usize) -> ViewMut<'_> {
        self.memory.view_mut(offset, len)
    }

    pub fn element(&self, offset: usize, len: usize) -> Sge<'_> {
        Sge::new(self.memory.address() + offset, self.memory.view(offset, len).len(), self.registration.keys.local)
    }
}

/// Numbered buffers of one size, registered `BLOCK` bytes at a time.
pub struct Slots<const BLOCK: usize> {
    size: usize,
    /// Each buffer's address and local key, worked out once.
    places: Vec<(usize, u32)>,
    blocks: Vec<RegisteredBuffer<BLOCK>>,
}

impl<const BLOCK: usize> Slots<BLOCK> {
    pub fn new(size: usize) -> Self {
        Self { size, places: Vec::new(), blocks: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Adds a block, and gives the numbers of its buffers.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>, access: AccessFlags) -> Result<Range<usize>> {
        let (block, first) = (RegisteredBuffer::<BLOCK>::new(domain, access)?, self.len());
        let (start, key) = (block.memory.address(), block.registration.keys.local);
        self.places.extend((0..BLOCK / self.size).map(|index| (start + index * self.size, key)));
        self.blocks.push(block);
        Ok(first..self.len())
    }

    #[inline(always)]
    pub fn view(&self, slot: usize) -> View<'_> {
        // SAFETY: a place is `size` bytes within one of our blocks.
        unsafe { View::new(self.places[slot].0 as *const u8, self.size) }
    }

    #[inline(always)]
    pub fn element(&self, slot: usize) -> Sge<'_> {
        let (address, key) = self.places[slot];
        Sge::new(address, self.size, key)
    }

    /// The element for a buffer's first `len` bytes.
    #[inline(always)]
    pub fn start(&self, slot: usize, len: usize) -> Sge<'_> {
        let (address, key) = self.places[slot];
        Sge::new(address, len.min(self.size), key)
    }

    /// Has `write` fill a buffer, and gives the length that it reports and the element for that much.
    #[inline(always)]
    pub fn fill(&mut self, slot: usize, write: impl FnOnce(ViewMut) -> usize) -> (usize, Sge<'_>) {
        let (address, key) = self.places[slot];
        // SAFETY: a place is `size` bytes within one of our blocks, to which no reference exists.
        let len = write(unsafe { ViewMut::new(address as *mut u8, self.size) }).min(self.size);
        (len, Sge::new(address, len, key))
    }
}
