//! Address vectors. An `fi_addr_t` is an index, in maps as in tables, and the lowest free one is used first.
//! Its top bits may name a receive context.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    sync::Arc,
};

use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};

use super::{Named, Pollable};
use crate::base::{Address, Error, Identity, Place, Result, refuse};

/// `FI_ADDR_NOTAVAIL` and `FI_ADDR_UNSPEC`.
pub const NO_ADDRESS: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct AddressEntry {
    pub address: Address,
    /// The number of insertions up to and including this one.
    pub insertion: u64,
}

#[derive(Default)]
struct AddressTable {
    /// Empty for a named vector.
    entries: Vec<Option<AddressEntry>>,
    free: BinaryHeap<Reverse<u64>>,
    /// An address may be inserted more than once.
    indices: HashMap<Identity, BTreeSet<u64>>,
    /// For a named vector, those that `indices` is sure to have.
    insertions: u64,
    user_ids: HashMap<u64, u64>,
    /// Entries that have been removed, until the endpoints have heard of that.
    leaving: HashMap<u64, Address>,
}

/// What `fi_av_attr` asks for.
#[derive(Default)]
pub struct AddressOptions {
    pub context_bits: u32,
    /// Whether completions give only user ids, and none for an entry that has none.
    pub only_user_ids: bool,
    pub named: Option<Named>,
}

/// `fid_av`. Endpoints look an entry up at its first use and remember it, so they are told when one is removed.
pub struct AddressVector {
    pub here: Place,
    pub options: AddressOptions,
    table: RwLock<AddressTable>,
    endpoints: Mutex<Vec<Arc<dyn Pollable>>>,
}

fn missing(index: u64) -> Error {
    refuse!(FI_EINVAL, "the fi_addr_t {index:#x} is not in the address vector")
}

impl AddressTable {
    fn remove(&mut self, index: u64, here: Place) -> Option<Address> {
        let entry = self.entries.get_mut(index as usize)?.take()?;
        let identity = entry.address.identity(here);
        if self.indices.get_mut(&identity).is_some_and(|same| same.remove(&index) && same.is_empty()) {
            self.indices.remove(&identity);
        }
        Some(entry.address)
    }

    /// Takes in what any process has inserted.
    fn index_named(&mut self, named: &Named, here: Place) {
        for index in self.insertions..named.len() {
            self.insertions += u64::from(index == self.insertions && named.is_written(index));
            if let Some(address) = named.get(index) {
                self.indices.entry(address.identity(here)).or_default().insert(index);
            }
        }
    }
}

impl AddressVector {
    pub fn new(here: Place) -> Self {
        Self::with(here, AddressOptions::default())
    }

    pub fn with(here: Place, options: AddressOptions) -> Self {
        Self { here, options, table: RwLock::default(), endpoints: Mutex::default() }
    }

    pub fn join(&self, endpoint: &Arc<dyn Pollable>) {
        self.endpoints.lock().push(endpoint.clone());
    }

    pub fn leave(&self, endpoint: &Arc<dyn Pollable>) {
        self.endpoints.lock().retain(|other| !Arc::ptr_eq(other, endpoint));
    }

    pub fn check_writable(&self) -> Result {
        self.options.named.as_ref().map_or(Ok(()), Named::check_writable)
    }

    pub fn insert(&self, address: Address, user_id: Option<u64>) -> Result<u64> {
        let table = &mut *self.table.write();
        let index = if let Some(named) = &self.options.named {
            named.insert(address)?
        } else {
            table.insertions += 1;
            let index = table.free.pop().map(|free| free.0).unwrap_or_else(|| {
                table.entries.push(None);
                table.entries.len() as u64 - 1
            });
            table.entries[index as usize] = Some(AddressEntry { address, insertion: table.insertions });
            table.indices.entry(address.identity(self.here)).or_default().insert(index);
            index
        };
        table.user_ids.extend(user_id.map(|id| (index, id)));
        Ok(index)
    }

    /// Removes the entries that exist, and fails if one does not.
    pub fn remove(&self, indices: &[u64]) -> Result {
        self.check_writable()?;
        let (mut removed, mut outcome) = (Vec::new(), Ok(()));
        let mut table = self.table.write();
        for &index in indices {
            let address = match &self.options.named {
                Some(named) => named.get(index).filter(|_| named.remove(index)),
                None => table.remove(index, self.here),
            };
            if let Some(address) = address {
                table.user_ids.remove(&index);
                table.leaving.insert(index, address);
                removed.push(index);
            } else {
                outcome = Err(missing(index));
            }
        }
        drop(table);
        // No index is given out again while an endpoint may still take it for the old peer.
        self.tell_endpoints(&removed);
        let table = &mut *self.table.write();
        removed.iter().for_each(|index| _ = table.leaving.remove(index));
        table.free.extend(removed.into_iter().filter(|_| self.options.named.is_none()).map(Reverse));
        outcome
    }

    /// The address in an entry, even while that is being removed.
    pub fn last_address(&self, index: u64) -> Option<Address> {
        self.entry(index).map(|entry| entry.address).or_else(|| self.table.read().leaving.get(&index).copied())
    }

    fn tell_endpoints(&self, changed: &[u64]) {
        self.endpoints.lock().iter().for_each(|endpoint| endpoint.forget_addresses(changed));
    }

    pub fn set_user_id(&self, index: u64, id: u64) -> Result {
        self.entry(index).ok_or_else(|| missing(index))?;
        self.table.write().user_ids.insert(index, id);
        self.tell_endpoints(&[index]);
        Ok(())
    }

    fn entry(&self, index: u64) -> Option<AddressEntry> {
        match &self.options.named {
            Some(named) => named.get(index).map(|address| AddressEntry { address, insertion: index + 1 }),
            None => self.table.read().entries.get(index as usize).copied().flatten(),
        }
    }

    /// An `fi_addr_t` without its receive context.
    pub fn index_of(&self, address: u64) -> u64 {
        address & u64::MAX >> self.options.context_bits
    }

    pub fn get(&self, address: u64) -> Result<AddressEntry> {
        let index = self.index_of(address);
        let mut entry = self.entry(index).ok_or_else(|| missing(address))?;
        if index != address {
            let context = (address ^ index).rotate_left(self.options.context_bits);
            entry.address.context = context.try_into().map_err(|_| missing(address))?;
        }
        Ok(entry)
    }

    /// The indices in use, in order.
    pub fn indices(&self) -> impl Iterator<Item = u64> {
        let len = self.options.named.as_ref().map_or_else(|| self.table.read().entries.len() as u64, Named::len);
        (0..len).filter(|&index| self.entry(index).is_some())
    }

    pub fn find(&self, identity: &Identity) -> Option<u64> {
        let Some(named) = &self.options.named else { return self.table.read().indices.get(identity)?.first().copied() };
        let mut table = self.table.write();
        table.index_named(named, self.here);
        table.indices.get(identity)?.iter().copied().find(|&index| named.get(index).is_some())
    }

    /// The entry of the endpoint that has this address, or a context at it.
    pub fn find_origin(&self, address: &Address) -> Option<u64> {
        self.find(&Address { context: 0, ..*address }.identity(self.here))
    }

    /// What a completion gives as the source of a message from an entry.
    pub fn source(&self, index: u64) -> u64 {
        let plain = if self.options.only_user_ids { NO_ADDRESS } else { index };
        self.table.read().user_ids.get(&index).copied().unwrap_or(plain)
    }

    pub fn insertions(&self) -> u64 {
        self.options.named.as_ref().map_or_else(|| self.table.read().insertions, Named::len)
    }
}
