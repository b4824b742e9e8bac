//! Shared mappings of a fixed size. Their bytes are reached as atomics or views, with checked offsets.

use std::{
    num::NonZeroUsize,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::atomic::{self, AtomicU64, Ordering},
};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::{View, ViewMut};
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

/// A writable mapping of `LEN` bytes.
pub struct Segment<const LEN: usize>(NonNull<u8>);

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

    fn map(file: BorrowedFd, access: ProtFlags) -> nix::Result<Self> {
        memfd::check(file, LEN)?;
        let len = const { NonZeroUsize::new(LEN).unwrap() };
        // SAFETY: the kernel picks the address, so no existing memory changes.
        unsafe { mmap(None, len, access, MapFlags::MAP_SHARED, file, 0) }.map(|start| Self(start.cast()))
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
        const MAKE_DEFINED: usize = 0x4d43_0002;
        let _request = [MAKE_DEFINED, self.at(offset, len).addr(), len, 0, 0, 0];
        // SAFETY: the rotations add up to nothing, and valgrind takes them as a request that only reads the array.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!(
                "rol rdi, 3; rol rdi, 13; rol rdi, 61; rol rdi, 51; xchg rbx, rbx",
                in("rax") _request.as_ptr(),
                out("rdx") _,
                options(nostack, readonly),
            );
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

impl<const LEN: usize> Drop for Segment<LEN> {
    fn drop(&mut self) {
        // SAFETY: every view borrows `self`, so none is left.
        let _ = unsafe { munmap(self.0.cast(), LEN) };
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
