//! Address vectors. An `fi_addr_t` is an index, in maps as in tables, and the lowest free one is used first.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    sync::Arc,
};

use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};

use super::Member;
use crate::base::{Address, Identity, Place, Result, refuse};

/// `FI_ADDR_NOTAVAIL` and `FI_ADDR_UNSPEC`.
pub const NO_ADDRESS: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Entry {
    pub address: Address,
    /// The number of insertions up to and including this one.
    pub insertion: u64,
}

#[derive(Default)]
struct Table {
    entries: Vec<Option<Entry>>,
    free: BinaryHeap<Reverse<u64>>,
    /// An address may be inserted more than once.
    indices: HashMap<Identity, BTreeSet<u64>>,
    insertions: u64,
}

pub struct AddressVector {
    pub here: Place,
    table: RwLock<Table>,
    endpoints: Mutex<Vec<Arc<dyn Member>>>,
}

impl AddressVector {
    pub fn new(here: Place) -> Self {
        Self { here, table: RwLock::default(), endpoints: Mutex::default() }
    }

    pub fn join(&self, endpoint: &Arc<dyn Member>) {
        self.endpoints.lock().push(endpoint.clone());
    }

    pub fn leave(&self, endpoint: &Arc<dyn Member>) {
        self.endpoints.lock().retain(|other| !Arc::ptr_eq(other, endpoint));
    }

    pub fn insert(&self, address: Address) -> u64 {
        let table = &mut *self.table.write();
        table.insertions += 1;
        let index = table.free.pop().map(|free| free.0).unwrap_or_else(|| {
            table.entries.push(None);
            table.entries.len() as u64 - 1
        });
        table.entries[index as usize] = Some(Entry { address, insertion: table.insertions });
        table.indices.entry(address.identity(self.here)).or_default().insert(index);
        index
    }

    /// Removes the entries that exist, and fails if one does not.
    pub fn remove(&self, indices: &[u64]) -> Result {
        let (mut removed, mut outcome) = (Vec::new(), Ok(()));
        let mut table = self.table.write();
        for &index in indices {
            let Some(entry) = table.entries.get_mut(index as usize).and_then(Option::take) else {
                outcome = Err(refuse!(INVALID, "cannot remove {index:#x}: it is not in the address vector"));
                continue;
            };
            let identity = entry.address.identity(self.here);
            if table.indices.get_mut(&identity).is_some_and(|same| same.remove(&index) && same.is_empty()) {
                table.indices.remove(&identity);
            }
            removed.push(index);
        }
        drop(table);
        // No index is given out again while an endpoint may still take it for the old peer.
        self.endpoints.lock().iter().for_each(|endpoint| endpoint.forget_addresses(&removed));
        self.table.write().free.extend(removed.into_iter().map(Reverse));
        outcome
    }

    pub fn get(&self, index: u64) -> Result<Entry> {
        let entry = self.table.read().entries.get(index as usize).copied().flatten();
        entry.ok_or_else(|| refuse!(INVALID, "the fi_addr_t {index:#x} is not in the address vector"))
    }

    pub fn find(&self, identity: &Identity) -> Option<u64> {
        self.table.read().indices.get(identity)?.first().copied()
    }

    pub fn insertions(&self) -> u64 {
        self.table.read().insertions
    }
}
