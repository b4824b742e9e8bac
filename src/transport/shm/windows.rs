//! Our mappings of the memory that a peer has allocated, in which we reach its regions by loads and stores.

use std::{
    os::fd::AsFd,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::table::{Listing, PeerRegions};
use crate::{
    base::{Flags, RmaIov},
    mem::{SharedFile, ViewMut},
    os::memfd::FileId,
};

/// The most allocations that are mapped for one link, and in the whole process. Others take the ordinary paths.
const PER_LINK: usize = 64;
const PER_PROCESS: usize = 8192;

/// Relaxed: it only counts.
static WINDOWS: AtomicUsize = AtomicUsize::new(0);

/// One allocation of the peer's.
struct PeerWindow {
    file: FileId,
    /// `None` if it could not be mapped, so that not every access tries again.
    memory: Option<SharedFile>,
    /// The region in it that was last used.
    key: u64,
}

impl PeerWindow {
    fn open(file: FileId, pid: i32, key: u64) -> Self {
        let has_room = WINDOWS.fetch_add(1, Relaxed) < PER_PROCESS;
        let memory = has_room.then(|| file.open(pid).and_then(|file| SharedFile::open(file.as_fd())));
        let explain = |error: &_| log::info!("cannot map a peer's memory ({error}); it is reached as any other");
        let memory = memory.and_then(|memory| memory.inspect_err(explain).ok());
        memory.iter().for_each(SharedFile::exclude_from_dumps);
        Self { file, memory, key }
    }
}

impl Drop for PeerWindow {
    fn drop(&mut self) {
        WINDOWS.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
pub struct PeerWindows {
    all: Vec<PeerWindow>,
    /// The region that [`Self::bytes`] serves, and the place of its window in `all`.
    selected: Option<(Listing, usize)>,
}

impl PeerWindows {
    #[inline(always)]
    pub fn is_selected(&self, regions: &PeerRegions, key: u64) -> bool {
        self.selected.as_ref().is_some_and(|(listing, _)| listing.extent.key == key && regions.still_has(listing))
    }

    /// Maps the allocation that a region lies in, unless that has been done, and says whether it is mapped.
    pub fn select(&mut self, regions: &PeerRegions, pid: impl FnOnce() -> i32, key: u64) -> bool {
        self.selected = regions.listing(key).and_then(|listing| {
            let file = listing.backing.file;
            let place = self.all.iter().position(|window| window.file == file).or_else(|| {
                if self.all.len() == PER_LINK {
                    self.sweep(regions);
                }
                (self.all.len() < PER_LINK).then(|| self.all.push(PeerWindow::open(file, pid(), key)))?;
                Some(self.all.len() - 1)
            })?;
            self.all[place].key = key;
            self.all[place].memory.is_some().then_some((listing, place))
        });
        self.selected.is_some()
    }

    /// Unmaps the allocations whose last used regions have closed, and says whether any are left.
    pub fn sweep(&mut self, regions: &PeerRegions) -> bool {
        self.selected = None;
        self.all.retain(|window| regions.listing(window.key).is_some_and(|it| it.backing.file == window.file));
        !self.all.is_empty()
    }

    /// Bytes of the selected region, if it allows that access. They are for a visit that finds the listing still there.
    #[inline(always)]
    pub fn bytes(&self, iov: RmaIov, access: Flags) -> Option<(&Listing, ViewMut<'_>)> {
        let (listing, place) = self.selected.as_ref().filter(|(listing, _)| listing.extent.key == iov.key)?;
        let offset = listing.extent.offset_of(iov, access)?.checked_add(listing.backing.offset)?;
        Some((listing, self.all.get(*place)?.memory.as_ref()?.view_mut(offset as usize, iov.len as usize)?))
    }
}
