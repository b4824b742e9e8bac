//! A domain's RDMA device as a memory domain: what lets it reach a region's bytes without the target's engine.
//!
//! A domain has one for all its endpoints, so a region is pinned only once.

use std::sync::Arc;

use crate::{
    base::{Flags, Result},
    mem::Loan,
    os::fork::{self, Owner},
    transport::verbs::device::{AccessFlags, PinnedRegion, Port, ProtectionDomain, warned},
};

/// A domain's RDMA device, with the one protection domain that all its queue pairs and pinned memory belong to.
pub struct DeviceMemory {
    pub protection: Arc<ProtectionDomain>,
    /// Whether the domain is for MSG and DGRAM endpoints, whose device accesses regions by itself. Only then are they
    /// pinned: an RDM endpoint's engine does the accesses, and pins a buffer just while it moves.
    pub is_native: bool,
    owner: Owner,
}

impl DeviceMemory {
    pub fn open(port: &Arc<Port>, is_native: bool) -> Result<Self> {
        let protection = ProtectionDomain::new(port).map_err(warned)?;
        if is_native {
            fork::note_device_objects();
        }
        Ok(Self { protection, is_native, owner: Owner::current() })
    }

    pub(super) fn pin(&self, buffer: &Loan, access: Flags) -> Result<PinnedRegion> {
        let port = self.protection.port();
        // An atomic both reads and writes, so it needs both rights.
        let atomics = port.limits.atomics && access.contains(Flags::REMOTE_READ | Flags::REMOTE_WRITE);
        let rights = [
            (access.contains(Flags::RECV), AccessFlags::LOCAL_WRITE),
            (access.contains(Flags::READ), AccessFlags::read_sink(port)),
            (access.contains(Flags::REMOTE_READ), AccessFlags::REMOTE_READ),
            (access.contains(Flags::REMOTE_WRITE), AccessFlags::REMOTE_WRITE),
            (atomics, AccessFlags::REMOTE_ATOMIC),
        ];
        let rights = rights.into_iter().filter_map(|(asked, right)| asked.then_some(right)).collect();
        PinnedRegion::new(&self.protection, buffer.clone(), rights).map_err(warned)
    }
}

impl Drop for DeviceMemory {
    /// A forked child would free the protection domain for its parent too.
    fn drop(&mut self) {
        if self.owner.is_inherited() {
            std::mem::forget(self.protection.clone());
        }
    }
}

/// What `fi_mr_desc` gives, on every kind of endpoint: a region's local keys, by value.
///
/// It is not a pointer to the region, since programs pass stale or arbitrary descriptors where they need none. One is
/// never followed, so a wrong one harms no memory: it has no key, or the device refuses the key.
#[derive(Clone, Copy)]
pub struct Descriptor(pub usize);

impl Descriptor {
    /// The upper half, if the lower is a device's local key, and if the region has no key. A descriptor is never null.
    const PINNED: usize = 1;
    const UNPINNED: usize = 2;

    pub(super) fn new(device_key: Option<u32>) -> Self {
        Self(device_key.map_or(Self::UNPINNED << 32, |key| Self::PINNED << 32 | key as usize))
    }

    #[inline(always)]
    pub fn device_key(self) -> Option<u32> {
        (self.0 >> 32 == Self::PINNED).then_some(self.0 as u32)
    }
}
