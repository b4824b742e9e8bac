//! A whole anonymous file in memory: what the application allocates for peers to map, and a peer's mapping of that.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::{errno::Errno, sys::mman::ProtFlags};

use super::{
    ViewMut,
    mapping::{Mapping, page_size},
};
use crate::os::{host, memfd};

/// The file's size is sealed, so no access raises SIGBUS, whatever becomes of the other processes that have it.
pub struct SharedFile {
    mapping: Mapping,
    len: usize,
}

impl SharedFile {
    /// Makes at least `len` zeroed bytes. The pages are taken now, so that a lack is an error and not a signal later.
    pub fn create(len: usize) -> nix::Result<(Self, OwnedFd)> {
        let len = len.checked_next_multiple_of(page_size()).filter(|&len| len < host::physical_memory());
        let file = memfd::create("weft-memory", len.ok_or(Errno::ENOMEM)?)?;
        let memory = Self::open(file.as_fd())?;
        memfd::reserve(file.as_fd(), memory.len)?;
        Ok((memory, file))
    }

    pub fn open(file: BorrowedFd) -> nix::Result<Self> {
        let len = memfd::sealed_len(file)? as usize;
        Ok(Self { mapping: Mapping::new(file, 0, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?, len })
    }

    /// Keeps another process's data out of our core dumps.
    pub fn exclude_from_dumps(&self) {
        let _ = self.mapping.advise(0, self.len, libc::MADV_DONTDUMP);
    }

    pub fn address(&self) -> usize {
        self.mapping.start().as_ptr().expose_provenance()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Gives `None` outside the file, since the offset comes from a peer.
    #[inline(always)]
    pub fn view_mut(&self, offset: usize, len: usize) -> Option<ViewMut<'_>> {
        // SAFETY: the bytes are within the mapping, to which the only references are short-lived atomics.
        (len <= self.len && offset <= self.len - len)
            .then(|| unsafe { ViewMut::new(self.mapping.start().as_ptr().add(offset), len) })
    }
}
