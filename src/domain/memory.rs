//! A domain's RDMA device as a memory domain: what lets it reach a region's bytes without the target's engine.
//!
//! A domain has one for all its endpoints, so a region is pinned only once.

use std::sync::Arc;

use crate::{
    base::{Flags, Result, Settings},
    mem::Loan,
    os::{
        fork::{self, Owner},
        process,
    },
    transport::verbs::{
        device::{AccessFlags, PinnedRegion, Port, ProtectionDomain, warned},
        rdma::{DeviceRegions, RegionTerms},
    },
};

/// A domain's RDMA device, with the one protection domain that all its queue pairs and pinned memory belong to.
pub struct DeviceMemory {
    pub protection: Arc<ProtectionDomain>,
    /// Whether the domain is for MSG and DGRAM endpoints, whose device takes the application's buffers as they come. All
    /// its regions are pinned then.
    pub is_native: bool,
    /// What RDM endpoints have registered.
    pub regions: Arc<DeviceRegions>,
    owner: Owner,
}

impl DeviceMemory {
    /// `second` is another port, over which RDM endpoints stripe large transfers.
    pub fn open(
        (port, second): (&Arc<Port>, Option<Arc<Port>>),
        is_native: bool,
        terms: RegionTerms,
        settings: &Settings,
    ) -> Result<Self> {
        let protection = ProtectionDomain::new(port).map_err(warned)?;
        if is_native {
            fork::note_device_objects();
        }
        let second = second.and_then(|port| ProtectionDomain::new(&port).map_err(warned).ok());
        let rails = Vec::from_iter([protection.clone()].into_iter().chain(second));
        let regions = Arc::new(DeviceRegions::new(&rails, terms, settings, process::random()? as u32));
        Ok(Self { protection, is_native, regions, owner: Owner::current() })
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    pub(super) fn pin(&self, buffer: &Loan, access: Flags) -> Result<PinnedRegion> {
        let port = self.protection.port();
        // An atomic both reads and writes, so it needs both rights.
        let atomics = port.limits.atomics && access.contains(Flags::REMOTE_ACCESS);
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
            std::mem::forget(self.regions.clone());
        }
    }
}
