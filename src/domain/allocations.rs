//! The memory that a domain has allocated for the application, which peers on this host can map.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    base::{Result, refuse},
    mem::SharedFile,
    os::{
        fork::Owner,
        memfd::{self, FileId},
    },
    transport::shm::Backing,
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
    /// Where peers find these bytes, if they all lie here.
    pub fn backing(&self, address: usize, len: usize) -> Option<Backing> {
        let offset = address.checked_sub(self.memory.address())?;
        self.memory.view_mut(offset, len).and(self.id).map(|file| Backing { file, offset: offset as u64 })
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
    /// Gives the address.
    pub fn allocate(&self, len: usize, peers_may_map: bool) -> Result<usize> {
        let made = SharedFile::create(len).and_then(|(memory, file)| Ok((memory, FileId::of(file.as_fd())?, file)));
        let (memory, id, file) = made.map_err(|error| refuse!(FI_ENOMEM, "cannot allocate {len} bytes: {error}"))?;
        let (address, id) = (memory.address(), peers_may_map.then_some(id));
        self.0.lock().insert(address, Arc::new(Allocation { memory, file, id, owner: Owner::current() }));
        Ok(address)
    }

    pub fn free(&self, address: usize) -> Result {
        let mut all = self.0.lock();
        match all.get(&address).map(Arc::strong_count) {
            None => Err(refuse!(FI_EINVAL, "{address:#x} is not the start of memory that this domain has allocated")),
            Some(1) => {
                let freed = all.remove(&address);
                // Giving pages back is slow.
                drop((all, freed));
                Ok(())
            }
            Some(_) => {
                Err(refuse!(FI_EBUSY, "the memory at {address:#x} is still registered; close its regions first"))
            }
        }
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
