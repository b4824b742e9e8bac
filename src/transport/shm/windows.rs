//! Our mappings of the memory that a peer has allocated, in which we reach its regions and buffers by loads and stores.

use std::{
    os::fd::AsFd,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::table::{PeerRegions, PublishedAllocation, SlotVersion};
use crate::{
    base::{Flags, RegionExtent, RmaIov},
    mem::{SharedFile, ViewMut},
    os::process,
};

/// The most allocations that are mapped for one link, and in the whole process. Others take the ordinary paths.
const PER_LINK: usize = 64;
const PER_PROCESS: usize = 8192;

/// Relaxed: it only counts.
static WINDOWS: AtomicUsize = AtomicUsize::new(0);

pub fn any_is_mapped() -> bool {
    WINDOWS.load(Relaxed) > 0
}

/// One allocation of the peer's.
struct PeerWindow {
    allocation: PublishedAllocation,
    version: SlotVersion,
    /// `None` if it could not be mapped, so that not every access tries again.
    memory: Option<SharedFile>,
}

impl PeerWindow {
    fn open((allocation, version): (PublishedAllocation, SlotVersion), pid: i32) -> Self {
        let has_room = WINDOWS.fetch_add(1, Relaxed) < PER_PROCESS;
        let memory = has_room.then(|| allocation.file.open(pid).and_then(|file| SharedFile::open(file.as_fd())));
        let explain = |error: &_| log::info!("cannot map a peer's memory ({error}); it is reached as any other");
        let memory = memory.and_then(|memory| memory.inspect_err(explain).ok());
        memory.iter().for_each(SharedFile::exclude_from_dumps);
        Self { allocation, version, memory }
    }
}

impl Drop for PeerWindow {
    fn drop(&mut self) {
        WINDOWS.fetch_sub(1, Relaxed);
    }
}

/// The region that RMA and atomics reach without a search.
pub struct SelectedRegion {
    extent: RegionExtent,
    pub version: SlotVersion,
    /// Its window's place in the list, and its own in that window.
    window: usize,
    offset: u64,
    /// Whether a visit needs a fence of its own. If not, the owner fences us when it takes memory back.
    pub needs_fence: bool,
}

pub struct PeerWindows {
    /// The peer's process, under `/proc`.
    pid: i32,
    all: Vec<PeerWindow>,
    selected: Option<SelectedRegion>,
}

impl PeerWindows {
    pub fn new(pid: i32) -> Self {
        Self { pid, all: Vec::new(), selected: None }
    }

    /// Maps the allocation that has these bytes of the peer's, unless that has been done. Gives the window's place in
    /// the list, and theirs in it.
    fn locate(&mut self, regions: &PeerRegions, address: u64, len: u64) -> Option<(usize, u64)> {
        let has_them =
            |it: &PeerWindow| it.allocation.offset_of(address, len).is_some() && regions.still_has(it.version);
        let place = self.all.iter().position(has_them).or_else(|| {
            let published = regions.allocation(address, len)?;
            self.sweep(regions);
            (self.all.len() < PER_LINK).then(|| self.all.push(PeerWindow::open(published, self.pid)))?;
            Some(self.all.len() - 1)
        })?;
        let PeerWindow { allocation, memory, .. } = &self.all[place];
        memory.as_ref().and(allocation.offset_of(address, len)).map(|offset| (place, offset))
    }

    /// The bytes at a virtual address of the peer's, if they can be mapped.
    pub fn view(&mut self, regions: &PeerRegions, RmaIov { address, len, .. }: RmaIov) -> Option<ViewMut<'_>> {
        let (window, offset) = self.locate(regions, address, len)?;
        self.all[window].memory.as_ref()?.view_mut(offset as usize, len as usize)
    }

    #[inline(always)]
    pub fn is_selected(&self, regions: &PeerRegions, key: u64) -> bool {
        self.selected.as_ref().is_some_and(|it| it.extent.key == key && regions.still_has(it.version))
    }

    /// Says whether the region is mapped.
    pub fn select(&mut self, regions: &PeerRegions, key: u64) -> bool {
        self.selected = regions.mappable_region(key).and_then(|(extent, version)| {
            let (window, offset) = self.locate(regions, extent.address, extent.len)?;
            Some(SelectedRegion { extent, version, window, offset, needs_fence: !process::accept_peers_fences() })
        });
        self.selected.is_some()
    }

    /// Unmaps the allocations that have been freed.
    pub fn sweep(&mut self, regions: &PeerRegions) {
        if self.all.extract_if(.., |window| !regions.still_has(window.version)).count() > 0 {
            self.selected = None;
        }
    }

    /// Bytes of the selected region, if it allows that access. They are for a visit that finds the region still there.
    #[inline(always)]
    pub fn bytes(&self, iov: RmaIov, access: Flags) -> Option<(&SelectedRegion, ViewMut<'_>)> {
        let region = self.selected.as_ref().filter(|region| region.extent.key == iov.key)?;
        let offset = region.extent.offset_of(iov, access)?.wrapping_add(region.offset);
        Some((region, self.all.get(region.window)?.memory.as_ref()?.view_mut(offset as usize, iov.len as usize)?))
    }
}
