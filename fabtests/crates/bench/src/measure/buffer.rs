//! Anonymous mappings, and payloads that can be checked.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU64};

use anyhow::{Context, Result, bail};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

pub const CACHE_LINE: usize = 64;

/// Zeroed pages that a provider or another process may write, so they are reached by pointer only.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    /// Whether a library owns the pages.
    lent: bool,
}

impl Buffer {
    /// Memory of this process, already faulted in.
    pub fn private(len: usize) -> Result<Self> {
        Self::map(len, MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE)
    }

    /// Memory that is shared with children forked later.
    pub fn shared(len: usize) -> Result<Self> {
        Self::map(len, MapFlags::MAP_SHARED | MapFlags::MAP_NORESERVE)
    }

    fn map(len: usize, flags: MapFlags) -> Result<Self> {
        let length = NonZeroUsize::new(len.next_multiple_of(8)).context("an empty buffer")?;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { mmap_anonymous(None, length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, flags) }?;
        Ok(Self { start: start.cast(), len: length.get(), lent: false })
    }

    /// Zeroes memory that a library allocated.
    ///
    /// # Safety
    /// `len` bytes, rounded up to whole words, are mapped at the aligned `start` for as long as the result is used.
    pub unsafe fn lent(start: *mut u8, len: usize) -> Result<Self> {
        let (start, len) = (NonNull::new(start).context("a null allocation")?, len.next_multiple_of(8));
        // SAFETY: the caller's promise.
        unsafe { start.write_bytes(0, len) };
        Ok(Self { start, len, lent: true })
    }

    /// The address of `len` bytes at `offset`.
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        self.start.as_ptr().wrapping_add(offset)
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: in bounds, aligned, and mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    pub fn byte(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: in bounds, and mapped for as long as `self` lives.
        unsafe { AtomicU8::from_ptr(self.at(offset, 1)) }
    }

    pub fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, len: usize) {
        // SAFETY: `at` checks both ranges.
        unsafe { self.at(offset, len).copy_from(source.at(source_offset, len), len) }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, len).copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }

    /// Writes a payload that depends on `seed` and on the position, in every byte.
    pub fn fill(&self, seed: u64) {
        for offset in (0..self.len).step_by(8) {
            self.write(offset, &payload(seed, offset).to_le_bytes());
        }
    }

    /// Checks that the first `len` bytes are those of `fill(seed)`.
    pub fn check(&self, seed: u64, len: usize) -> Result<()> {
        for offset in (0..len).step_by(8) {
            let found = u64::from_le(self.word(offset).load(std::sync::atomic::Ordering::Relaxed));
            let wanted = u64::MAX >> (64 - 8 * (len - offset).min(8));
            if (found ^ payload(seed, offset)) & wanted != 0 {
                bail!("wrong payload at byte {offset} of {len}");
            }
        }
        Ok(())
    }
}

fn payload(seed: u64, offset: usize) -> u64 {
    (offset as u64 / 8 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ seed.wrapping_mul(0x0101_0101_0101_0101)
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.lent {
            return;
        }
        // SAFETY: the mapping is ours, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// What one process sends from and receives into.
pub struct Buffers {
    pub source: Buffer,
    pub sink: Buffer,
}

impl Buffers {
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { source: Buffer::private(len)?, sink: Buffer::private(len)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_short_or_damaged_payload_is_noticed() {
        for len in [1, 7, 8, 4097] {
            let Buffers { source, sink } = Buffers::new(len).unwrap();
            source.fill(1);
            sink.copy_from(0, &source, 0, len - 1);
            assert!(sink.check(1, len).is_err());
            sink.copy_from(0, &source, 0, len);
            sink.check(1, len).unwrap();
            assert!(sink.check(2, len).is_err());
            sink.write(len / 2, &[!source.read(len / 2, 1)[0]]);
            assert!(sink.check(1, len).is_err());
        }
    }
}
