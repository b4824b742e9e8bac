//! Shared mappings of a fixed size. Their bytes are reached as atomics or views, with checked offsets.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{self, AtomicU64, Ordering},
    },
};

use nix::{errno::Errno, sys::mman::ProtFlags};

use super::{
    View, ViewMut,
    mapping::{Extension, Mapping, page_size},
};
use crate::os::memfd;

/// Shared words, named by byte offset. Protocols are written against this so that loom can run them too.
pub trait Words {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// Stores `new` if the word holds `old`, and says whether it did.
    fn replace(&self, offset: usize, old: u64, new: u64, order: Ordering) -> bool;
    fn fence(&self, order: Ordering);
}

/// Shared words that may be read-only, where relaxed loads and fences are all that is defined.
pub trait Published {
    fn peek(&self, offset: usize) -> u64;
    fn acquire(&self);
}

/// A writable mapping of `LEN` bytes. A clone is the same mapping.
#[derive(Clone)]
pub struct Segment<const LEN: usize>(NonNull<u8>, Arc<Mapping>);

// SAFETY: the mapping belongs to no thread, and is reached only as atomics and raw copies.
unsafe impl<const LEN: usize> Send for Segment<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for Segment<LEN> {}

impl<const LEN: usize> Segment<LEN> {
    /// Makes a zeroed segment, and the descriptor through which peers map it.
    pub fn create(name: &str) -> nix::Result<(Self, OwnedFd)> {
        let file = memfd::create(name, LEN)?;
        Ok((Self::open(file.as_fd())?, file))
    }

    /// As [`Self::create`], but peers can only read it.
    pub fn publish(name: &str) -> nix::Result<(Self, OwnedFd)> {
        let (segment, file) = Self::create(name)?;
        memfd::forbid_new_writers(file.as_fd())?;
        Ok((segment, file))
    }

    pub fn open(file: BorrowedFd) -> nix::Result<Self> {
        Self::map(file, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)
    }

    /// Maps the start of `span` bytes of a file, and gives the rest as an extension. The file may end sooner.
    pub fn open_extensible(file: BorrowedFd, offset: u64, span: u64) -> nix::Result<(Self, Extension)> {
        let (page, span) = (page_size(), span.min(memfd::sealed_len(file)?.saturating_sub(offset)) as usize);
        let len = LEN.next_multiple_of(page);
        if span < len + page {
            return Err(Errno::EPROTO);
        }
        let mut mapping = Mapping::new(file, offset, len + page, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        // A sparse file would otherwise get a huge page for each small part, on hosts that are set up for that.
        let _ = mapping.advise(0, len + page, libc::MADV_NOHUGEPAGE);
        let extension = mapping.split_extension((span - len) / page * page);
        Ok((Self::of(mapping), extension))
    }

    /// Zeroed memory that is shared with nobody.
    pub fn private() -> nix::Result<Self> {
        Mapping::private(LEN).map(Self::of)
    }

    fn map(file: BorrowedFd, access: ProtFlags) -> nix::Result<Self> {
        if memfd::sealed_len(file)? < LEN as u64 {
            return Err(Errno::EPROTO);
        }
        Mapping::new(file, 0, LEN, access).map(Self::of)
    }

    fn of(mapping: Mapping) -> Self {
        Self(mapping.start(), Arc::new(mapping))
    }

    /// Gives the pages back to the system. They read as zero afterwards.
    pub fn discard(&self) {
        self.1.discard();
    }

    /// Leaves the mapping out of forked children, which must not touch it.
    pub fn keep_from_children(&self) {
        let _ = self.1.advise(0, LEN, libc::MADV_DONTFORK);
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= LEN && offset <= LEN - len, "access outside a shared segment");
        self.0.as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8), "unaligned shared word");
        // SAFETY: the word is aligned, within the mapping, and lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// Tells valgrind's memcheck, if it is running, that another process will write these bytes. It would otherwise take
    /// them to be as uninitialised as the last payload that we put there.
    #[inline(always)]
    pub fn hand_over(&self, offset: usize, len: usize) {
        use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
        const MAKE_DEFINED: usize = 0x4d43_0002;
        /// Cleared by the first request that nobody answers.
        static MAY_BE_CHECKED: AtomicBool = AtomicBool::new(cfg!(target_arch = "x86_64"));
        if !MAY_BE_CHECKED.load(Relaxed) {
            return;
        }
        crate::base::cold_path();
        let _request = [MAKE_DEFINED, self.at(offset, len).addr(), len, 0, 0, 0];
        // SAFETY: the rotations add up to nothing, and valgrind takes them as a request that only reads the array.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            let answer: usize;
            std::arch::asm!(
                "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
                in("rax") _request.as_ptr(),
                inout("rdx") 0_usize => answer,
                options(nostack, readonly),
            );
            MAY_BE_CHECKED.store(answer != 0, Relaxed);
        }
    }

    /// Starts to fetch a line. It is only a hint, so any offset will do.
    #[inline(always)]
    pub fn prepare_read(&self, offset: usize) {
        let line = self.0.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch accesses nothing and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        }
    }

    /// The same, for writing.
    #[inline(always)]
    pub fn prepare_write(&self, offset: usize) {
        let line = self.0.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch accesses nothing and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        }
    }

    #[inline(always)]
    pub fn view(&self, offset: usize, len: usize) -> View<'_> {
        // SAFETY: the bytes are within the mapping.
        unsafe { View::new(self.at(offset, len), len) }
    }

    #[inline(always)]
    pub fn view_mut(&self, offset: usize, len: usize) -> ViewMut<'_> {
        // SAFETY: the bytes are within the mapping, to which the only references are short-lived atomics.
        unsafe { ViewMut::new(self.at(offset, len), len) }
    }
}

impl<const LEN: usize> Words for Segment<LEN> {
    #[inline(always)]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline(always)]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline]
    fn replace(&self, offset: usize, old: u64, new: u64, order: Ordering) -> bool {
        self.word(offset).compare_exchange(old, new, order, Ordering::Relaxed).is_ok()
    }

    #[inline]
    fn fence(&self, order: Ordering) {
        atomic::fence(order);
    }
}

/// A mapping of what a peer has published.
pub struct ReadOnly<const LEN: usize>(Segment<LEN>);

impl<const LEN: usize> ReadOnly<LEN> {
    pub fn open(file: BorrowedFd) -> nix::Result<Self> {
        Segment::map(file, ProtFlags::PROT_READ).map(Self)
    }

    /// Gives `None` outside the mapping, since the offset comes from the peer.
    #[inline]
    pub fn view(&self, offset: usize, len: usize) -> Option<View<'_>> {
        (len <= LEN && offset <= LEN - len).then(|| self.0.view(offset, len))
    }
}

impl<const LEN: usize> Published for ReadOnly<LEN> {
    #[inline(always)]
    fn peek(&self, offset: usize) -> u64 {
        self.0.load(offset, Ordering::Relaxed)
    }

    #[inline(always)]
    fn acquire(&self) {
        atomic::fence(Ordering::Acquire);
    }
}
