//! Memory that a provider may write at any time, and payloads that show any misplaced byte.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{ptr, slice};

use nix::sys::memfd::{MFdFlags, memfd_create};

/// What a buffer holds before anything is written to it.
const BLANK: u8 = 0xEE;
/// Blank bytes on both sides of each allocation, checked when it is freed.
const MARGIN: usize = 64;

struct Allocation(*mut [u8]);

// SAFETY: it is plain bytes, and scenarios look at them only while no transfer should be touching them.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`.
        let bytes = unsafe { Box::from_raw(self.0) };
        assert!(is_blank(&bytes[..MARGIN]) && is_blank(&bytes[bytes.len() - MARGIN..]), "a write beside a buffer");
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| *chunk == [BLANK; 4096][..chunk.len()])
}

/// Calls `visit` with each block of the payload that `seed` stands for. No two of its words are alike.
fn payload(seed: u64, len: usize, mut visit: impl FnMut(usize, &[u8])) {
    let mut word = fastrand::Rng::with_seed(seed).u64(..);
    let mut block = [0; 1024];
    for offset in (0..len).step_by(block.len()) {
        let count = block.len().min(len - offset);
        for bytes in block[..count.next_multiple_of(8)].chunks_exact_mut(8) {
            word = word.wrapping_add(0x9E37_79B9_7F4A_7C15);
            bytes.copy_from_slice(&word.to_le_bytes());
        }
        visit(offset, &block[..count]);
    }
}

/// A shared view of part of an allocation.
#[derive(Clone)]
pub struct Buffer {
    allocation: Arc<Allocation>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub fn blank(len: usize) -> Self {
        let bytes = vec![BLANK; len + 2 * MARGIN].into_boxed_slice();
        Self { allocation: Arc::new(Allocation(Box::into_raw(bytes))), start: MARGIN, len }
    }

    /// A huge buffer in three periods of memory: the first, the last, and one that is mapped in all places between.
    /// It is never freed.
    pub fn folded(period: usize, periods: usize) -> Self {
        let (file, len) = (File::from(memfd_create("folded", MFdFlags::MFD_CLOEXEC).unwrap()), period * periods);
        file.set_len(3 * period as u64).unwrap();
        let map = |at: *mut libc::c_void, len, flags, index: usize| {
            let (access, offset) = (libc::PROT_READ | libc::PROT_WRITE, (index * period) as i64);
            // SAFETY: the first call finds free addresses, and the others replace parts of what it mapped.
            let start = unsafe { libc::mmap(at, len, access, libc::MAP_SHARED | flags, file.as_raw_fd(), offset) };
            assert_ne!(start, libc::MAP_FAILED);
            start
        };
        let start = map(ptr::null_mut(), len, 0, 0);
        for place in 0..periods {
            let index = usize::from(place > 0) + usize::from(place == periods - 1);
            map(start.wrapping_byte_add(place * period), period, libc::MAP_FIXED | libc::MAP_POPULATE, index);
        }
        Self::foreign(start, len)
    }

    /// Memory that something else owns.
    pub fn foreign(start: *mut libc::c_void, len: usize) -> Self {
        let allocation = Arc::new(Allocation(ptr::slice_from_raw_parts_mut(start.cast(), len)));
        std::mem::forget(allocation.clone());
        Self { allocation, start: 0, len }
    }

    pub fn payload(len: usize, seed: u64) -> Self {
        let buffer = Self::blank(len);
        buffer.fill(seed);
        buffer
    }

    pub fn of(bytes: &[u8]) -> Self {
        let buffer = Self::blank(bytes.len());
        buffer.store(0, bytes);
        buffer
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pointer(&self) -> *mut libc::c_void {
        self.allocation.0.cast::<u8>().wrapping_add(self.start).cast()
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "{len} bytes at {offset} lie outside {}", self.len);
        Self { allocation: self.allocation.clone(), start: self.start + offset, len }
    }

    pub fn rest(&self, offset: usize) -> Self {
        self.part(offset, self.len - offset)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the view lies inside the allocation, and the slice does not leave this file.
        unsafe { slice::from_raw_parts(self.pointer().cast(), self.len) }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.bytes().to_vec()
    }

    /// The first eight bytes as a number.
    pub fn word(&self) -> u64 {
        u64::from_ne_bytes(self.bytes()[..8].try_into().unwrap())
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: checked just above.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.pointer().cast::<u8>().add(offset), bytes.len()) };
    }

    pub fn fill(&self, seed: u64) {
        payload(seed, self.len, |offset, block| self.store(offset, block));
    }

    pub fn clear(&self) {
        // SAFETY: the view lies inside the allocation.
        unsafe { self.pointer().cast::<u8>().write_bytes(BLANK, self.len) };
    }

    pub fn is_blank(&self) -> bool {
        is_blank(self.bytes())
    }

    /// Where the buffer first differs from a payload.
    pub fn mismatch(&self, seed: u64) -> Option<usize> {
        let mut first = None;
        payload(seed, self.len, |offset, block| {
            let actual = &self.bytes()[offset..offset + block.len()];
            if first.is_none() && actual != block {
                first = Some(offset + actual.iter().zip(block).take_while(|(a, b)| a == b).count());
            }
        });
        first
    }

    pub fn assert_holds(&self, seed: u64) {
        if let Some(offset) = self.mismatch(seed) {
            let found = &self.bytes()[offset..self.len.min(offset + 8)];
            panic!("payload {seed} of {} bytes is wrong at {offset}: found {found:x?}", self.len);
        }
    }

    /// Copies of this buffer's pieces, of the given lengths, in allocations of their own.
    pub fn scatter(&self, lengths: &[usize]) -> Vec<Self> {
        assert_eq!(lengths.iter().sum::<usize>(), self.len);
        let mut rest = self.bytes();
        lengths.iter().map(|&len| Self::of(rest.split_off(..len).unwrap())).collect()
    }

    pub fn gather(pieces: &[Self]) -> Self {
        match pieces {
            [only] => only.clone(),
            _ => Self::of(&pieces.iter().map(Self::bytes).collect::<Vec<_>>().concat()),
        }
    }
}
