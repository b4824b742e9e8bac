//! The cached registrations. Each is of the very bytes of one buffer, and serves the buffers inside that too.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::areas::overlap;
use crate::mem::page_size;
use crate::transport::verbs::device::{AccessFlags, Pinned};

pub const MOST_ENTRIES: usize = 1024;

pub struct Wanted {
    pub domain: usize,
    pub bytes: Range<usize>,
    pub access: AccessFlags,
    pub is_target: bool,
}

/// The domain, the first byte, the end and the rights.
type Place = (usize, usize, usize, u32);

struct Cached {
    pinned: Pinned,
    last_use: u64,
}

impl Cached {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.pinned.hold) == 1
    }
}

/// What the kernel counts against the limit for a registration of these bytes.
pub fn locked_size(bytes: &Range<usize>) -> usize {
    (bytes.end.div_ceil(page_size()) - bytes.start / page_size()) * page_size()
}

/// An entry that is removed while a transfer uses it stays registered until that ends.
#[derive(Default)]
pub struct Entries {
    all: BTreeMap<Place, Cached>,
    uses: u64,
}

impl Entries {
    /// Adds the rights that the same buffer has had, as far as this loan allows, so that one entry serves all its uses.
    pub fn widen(&self, wanted: &mut Wanted) {
        let allowed = if wanted.is_target { AccessFlags::all() } else { AccessFlags::REMOTE_READ };
        let place = |rights| (wanted.domain, wanted.bytes.start, wanted.bytes.end, rights);
        let had = self.all.range(place(0)..=place(u32::MAX)).fold(0, |had, (&(.., rights), _)| had | rights);
        wanted.access |= AccessFlags::from_bits_retain(had) & allowed;
    }

    pub fn find(&mut self, Wanted { domain, bytes, access, is_target }: &Wanted) -> Option<Pinned> {
        // The key of a source must not let a peer write it.
        let barred = if *is_target { 0 } else { (AccessFlags::REMOTE_WRITE - AccessFlags::LOCAL_WRITE).bits() };
        let suits = |rights: u32| access.bits() & !rights == 0 && rights & barred == 0;
        let before = self.all.range_mut((*domain, 0, 0, 0)..(*domain, bytes.start + 1, 0, 0));
        let (_, cached) = before.rev().find(|&(&(.., end, rights), _)| end >= bytes.end && suits(rights))?;
        self.uses += 1;
        cached.last_use = self.uses;
        Some(cached.pinned.clone())
    }

    /// Drops what the new entry will replace, and then the idle entries that were used longest ago, until it fits.
    pub fn make_room(&mut self, Wanted { domain, bytes, access, .. }: &Wanted, budget: usize) -> bool {
        self.all.retain(|&(other, start, end, rights), _| {
            other != *domain || start < bytes.start || end > bytes.end || rights & !access.bits() != 0
        });
        let mut total = locked_size(bytes) + self.ranges().map(|range| locked_size(&range)).sum::<usize>();
        while total > budget || self.all.len() >= MOST_ENTRIES {
            let idle = self.all.iter().filter(|(_, cached)| cached.is_idle());
            let Some((&place, _)) = idle.min_by_key(|(_, cached)| cached.last_use) else { return false };
            self.all.remove(&place);
            total -= locked_size(&(place.1..place.2));
        }
        true
    }

    pub fn insert(&mut self, Wanted { domain, bytes, access, .. }: Wanted, pinned: Pinned) {
        self.uses += 1;
        self.all.insert((domain, bytes.start, bytes.end, access.bits()), Cached { pinned, last_use: self.uses });
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.all.keys().map(|&(_, start, end, _)| start..end)
    }

    pub fn remove_overlapping(&mut self, pages: &Range<usize>) {
        self.all.retain(|&(_, start, end, _), _| !overlap(&(start..end), pages));
    }

    pub fn remove_domain(&mut self, domain: usize) {
        self.all.retain(|&(other, ..), _| other != domain);
    }

    /// Says whether there were any.
    pub fn remove_idle(&mut self) -> bool {
        let before = self.all.len();
        self.all.retain(|_, cached| !cached.is_idle());
        self.all.len() < before
    }
}
