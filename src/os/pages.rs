//! Memory for tests that change mappings, by raw system calls and far from all other memory.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Addresses to which no reference points, and that nothing else maps.
pub struct TestPages(Range<usize>);

impl TestPages {
    pub fn new(len: usize) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x20_0000_0000);
        let start = NEXT.fetch_add(1 << 28, Relaxed);
        let pages = Self(start..start + len);
        pages.map(PRIVATE, -1);
        pages
    }

    pub fn range(&self) -> Range<usize> {
        self.0.clone()
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.0.len());
        Self(self.0.start + offset..self.0.start + offset + len)
    }

    fn call(&self, number: libc::c_long, rest: [usize; 3]) {
        // SAFETY: each call of this file affects only such addresses.
        let result = unsafe { libc::syscall(number, self.0.start, self.0.len(), rest[0], rest[1], rest[2], 0_usize) };
        assert_ne!(result, -1, "{}", std::io::Error::last_os_error());
    }

    pub fn map(&self, flags: i32, file: i32) {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        self.call(libc::SYS_mmap, [rights, flags | libc::MAP_FIXED, file].map(|word| word as usize));
    }

    pub fn unmap(&self) {
        self.call(libc::SYS_munmap, [0; 3]);
    }

    /// Puts a System V segment in their place, which the kernel reports to no userfaultfd.
    pub fn attach_segment(&self) {
        // SAFETY: only these addresses are affected, and the segment goes with its last mapping.
        let attached = unsafe {
            let segment = libc::shmget(libc::IPC_PRIVATE, self.0.len(), 0o600);
            let attached = libc::shmat(segment, self.0.start as *const _, libc::SHM_REMAP);
            libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
            attached
        };
        assert_eq!(attached.addr(), self.0.start, "{}", std::io::Error::last_os_error());
    }

    pub fn advise(&self, advice: i32) {
        self.call(libc::SYS_madvise, [advice as usize, 0, 0]);
    }

    pub fn move_to(&self, to: &Self, flags: i32) {
        let flags = flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        self.call(libc::SYS_mremap, [to.0.len(), flags as usize, to.0.start]);
    }
}
