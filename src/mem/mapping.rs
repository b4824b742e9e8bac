//! Ranges of address space that show a part of a shared file, and one that can grow without the file's descriptor.

use std::{num::NonZeroUsize, os::fd::BorrowedFd, ptr::NonNull};

use nix::{
    errno::Errno,
    sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap, mmap_anonymous, mremap, munmap},
};

use super::{View, ViewMut};

pub fn page_size() -> usize {
    // SAFETY: the call takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only as atomics and raw copies.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The file has to keep all these bytes, or an access would raise SIGBUS.
    pub fn new(file: BorrowedFd, offset: u64, len: usize, access: ProtFlags) -> nix::Result<Self> {
        let size = NonZeroUsize::new(len).ok_or(Errno::EINVAL)?;
        // SAFETY: the kernel picks the address, so no existing memory changes.
        let start = unsafe { mmap(None, size, access, MapFlags::MAP_SHARED, file, offset as _) }?.cast();
        Ok(Self { start, len })
    }

    pub fn private(len: usize) -> nix::Result<Self> {
        let (size, access) =
            (NonZeroUsize::new(len).ok_or(Errno::EINVAL)?, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: as above.
        Ok(Self { start: unsafe { mmap_anonymous(None, size, access, MapFlags::MAP_PRIVATE) }?.cast(), len })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// `offset` is a multiple of the page size.
    pub fn advise(&self, offset: usize, len: usize, advice: libc::c_int) -> nix::Result<()> {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is within the mapping, whose bytes may change at any time anyway.
        Errno::result(unsafe { libc::madvise(self.start.as_ptr().add(offset).cast(), len, advice) }).map(drop)
    }

    /// Gives the file's pages back to the system. They read as zero afterwards.
    pub fn discard(&self) {
        let _ = self.advise(0, self.len, libc::MADV_REMOVE);
    }

    /// Makes the last page an extension that may grow to `limit` bytes, which the file has to have.
    pub fn split_extension(&mut self, limit: usize) -> Extension {
        let page = page_size();
        assert!(self.len > page && self.len.is_multiple_of(page));
        self.len -= page;
        // SAFETY: the page was within the mapping.
        let mapping = Self { start: unsafe { self.start.add(self.len) }, len: page };
        // It may grow large. This also makes it a mapping of its own now, so that growing takes no further one.
        let _ = mapping.advise(0, page, libc::MADV_DONTDUMP);
        Extension { mapping, limit }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every view borrows an owner of the mapping, so none is left.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// The part of a file behind a segment, of which only as much is mapped as has been needed.
pub struct Extension {
    mapping: Mapping,
    limit: usize,
}

impl Extension {
    fn resize(&mut self, len: usize) -> nix::Result<()> {
        let Mapping { start, len: old } = self.mapping;
        // SAFETY: `&mut self` shows that no view is left, and the file has the bytes.
        self.mapping.start = unsafe { mremap(start.cast(), old, len, MRemapFlags::MREMAP_MAYMOVE, None) }?.cast();
        self.mapping.len = len;
        Ok(())
    }

    /// Maps at least the first `len` bytes.
    #[inline]
    pub fn reach(&mut self, len: usize) -> nix::Result<()> {
        if len <= self.mapping.len {
            return Ok(());
        } else if len > self.limit {
            return Err(Errno::EFBIG);
        }
        let least = len.next_multiple_of(page_size());
        self.resize(least.next_power_of_two().min(self.limit)).or_else(|_| self.resize(least))
    }

    /// Maps a range and finds memory for it, so that a lack is an error here and not a signal later.
    pub fn allocate(&mut self, offset: usize, len: usize) -> nix::Result<()> {
        self.reach(offset + len)?;
        let before = offset % page_size();
        match self.mapping.advise(offset - before, before + len, libc::MADV_POPULATE_WRITE) {
            Err(Errno::ENOMEM | Errno::EFAULT) => Err(Errno::ENOMEM),
            // Before Linux 5.14 the pages come when they are touched.
            _ => Ok(()),
        }
    }

    /// `len` is a multiple of the page size.
    pub fn shrink_to(&mut self, len: usize) {
        if self.mapping.len > len {
            let _ = self.resize(len);
        }
    }

    /// Gives back the pages and the address space of all that is mapped.
    pub fn discard(&mut self) {
        self.mapping.discard();
        self.shrink_to(page_size());
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (len <= self.mapping.len && offset <= self.mapping.len - len)
            .then(|| self.mapping.start.as_ptr().wrapping_add(offset))
    }

    /// Gives `None` outside what is mapped.
    #[inline]
    pub fn view(&self, offset: usize, len: usize) -> Option<View<'_>> {
        // SAFETY: the bytes are within the mapping.
        self.at(offset, len).map(|start| unsafe { View::new(start, len) })
    }

    #[inline]
    pub fn view_mut(&self, offset: usize, len: usize) -> Option<ViewMut<'_>> {
        // SAFETY: the bytes are within the mapping, to which there are no references.
        self.at(offset, len).map(|start| unsafe { ViewMut::new(start, len) })
    }
}
