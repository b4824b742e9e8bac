//! The memory that a domain has allocated for the application, which peers on this host can map.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    base::{Result, refuse, refuse_if},
    mem::SharedFile,
    os::{
        fork::Owner,
        memfd::{self, FileId},
    },
    transport::shm::PublishedAllocation,
};

/// Each open region that has any of its bytes holds a reference.
pub(super) struct Allocation {
    memory: SharedFile,
    file: OwnedFd,
    /// `None` if peers are not to map it.
    id: Option<FileId>,
    owner: Owner,
}

impl Allocation {
    fn published(&self) -> Option<PublishedAllocation> {
        let (address, len) = (self.memory.address() as u64, self.memory.len() as u64);
        self.id.map(|file| PublishedAllocation { address, len, file })
    }
}

impl Drop for Allocation {
    /// Peers' mappings would keep the pages. A forked child leaves them to its parent.
    fn drop(&mut self) {
        if !self.owner.is_inherited() {
            memfd::discard(self.file.as_fd(), 0, self.memory.len() as u64);
        }
    }
}

/// By the address of the first byte.
#[derive(Default)]
pub struct Allocations(Mutex<BTreeMap<usize, Arc<Allocation>>>);

impl Allocations {
    /// Gives the address, and what peers are to be told.
    pub(super) fn allocate(&self, len: usize, peers_may_map: bool) -> Result<(usize, Option<PublishedAllocation>)> {
        let made = SharedFile::create(len).and_then(|(memory, file)| Ok((memory, FileId::of(file.as_fd())?, file)));
        let (memory, id, file) = made.map_err(|error| refuse!(FI_ENOMEM, "cannot allocate {len} bytes: {error}"))?;
        let (address, id) = (memory.address(), peers_may_map.then_some(id));
        let allocation = Arc::new(Allocation { memory, file, id, owner: Owner::current() });
        self.0.lock().insert(address, allocation.clone());
        Ok((address, allocation.published()))
    }

    /// The memory goes with the result.
    pub(super) fn remove(&self, address: usize) -> Result<Arc<Allocation>> {
        let mut all = self.0.lock();
        let is_used = all.get(&address).is_some_and(|allocation| Arc::strong_count(allocation) > 1);
        refuse_if!(is_used, FI_EBUSY, "the memory at {address:#x} is still registered; close its regions first");
        all.remove(&address)
            .ok_or_else(|| refuse!(FI_EINVAL, "{address:#x} is not the start of memory that this domain has allocated"))
    }

    pub(super) fn published(&self) -> Vec<PublishedAllocation> {
        self.0.lock().values().filter_map(|allocation| allocation.published()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// Those that have any of these bytes.
    pub(super) fn overlapping(&self, address: usize, len: usize) -> Vec<Arc<Allocation>> {
        let all = self.0.lock();
        let below_end = all.range(..address.saturating_add(len)).rev();
        below_end.take_while(|(start, it)| *start + it.memory.len() > address).map(|(_, it)| it.clone()).collect()
    }
}
