//! The array that the application passes to `fi_cq_read`.

use std::marker::PhantomData;

/// Room for completion entries. Each of libfabric's formats is a prefix of the six words of the tagged one.
pub struct Entries<'a> {
    next: *mut u64,
    sources: *mut u64,
    words: usize,
    room: usize,
    memory: PhantomData<&'a mut [u64]>,
}

#[cfg(test)]
impl<'a> Entries<'a> {
    /// Room for one tagged entry.
    pub fn one(entry: &'a mut [u64; 6], source: &'a mut u64) -> Self {
        // SAFETY: both are borrowed for as long as this lives.
        unsafe { Self::new(entry.as_mut_ptr(), 6, 1, source) }
    }
}

impl Entries<'_> {
    /// # Safety
    /// `start` has room for `room` entries of `words` words, which is 1, 3, 5 or 6. `sources` is null or has
    /// room for `room` words.
    #[inline]
    pub unsafe fn new(start: *mut u64, words: usize, room: usize, sources: *mut u64) -> Self {
        Self { next: start, sources, words, room, memory: PhantomData }
    }

    /// An array that takes nothing.
    pub fn none() -> Self {
        Self { next: std::ptr::null_mut(), sources: std::ptr::null_mut(), words: 1, room: 0, memory: PhantomData }
    }

    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    /// Runs a loop of pushes on a copy, which is written back once and not after each.
    #[inline(always)]
    pub fn in_registers(&mut self, pushes: impl FnOnce(&mut Self)) {
        let mut copy = Self { ..*self };
        pushes(&mut copy);
        (self.next, self.sources, self.room) = (copy.next, copy.sources, copy.room);
    }

    /// Adds an entry. `source` runs only if the application asked for sources.
    #[inline(always)]
    pub fn push(&mut self, entry: [u64; 6], source: impl FnOnce() -> u64) {
        assert!(self.room > 0);
        self.room -= 1;
        // SAFETY: there was room for one more entry, and only the words of its format are written.
        unsafe {
            let put = |index: usize| self.next.add(index).write_unaligned(entry[index]);
            put(0);
            if self.words >= 3 {
                put(1);
                put(2);
                if self.words >= 5 {
                    put(3);
                    put(4);
                    if self.words == 6 {
                        put(5);
                    }
                }
            }
            self.next = self.next.add(self.words);
            if !self.sources.is_null() {
                self.sources.write_unaligned(source());
                self.sources = self.sources.add(1);
            }
        }
    }
}
