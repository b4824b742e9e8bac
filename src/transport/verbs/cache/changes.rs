//! The changes that have been read, in a ring whose one writer never waits or allocates: the thread whose event it
//! is reading may hold any lock, malloc's too.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::os::userfault::ChangeKind;

pub const CAPACITY: usize = 256;
const KINDS: [ChangeKind; 3] = [ChangeKind::Unmapped, ChangeKind::Discarded, ChangeKind::Arrived];

/// All accesses are sequentially consistent.
pub struct Changes {
    /// Set from before an event is read until it is in the ring, since its thread goes on in between.
    pub is_reading: AtomicBool,
    written: AtomicUsize,
    ring: Box<[[AtomicUsize; 3]]>,
}

impl Changes {
    /// `is_reading` is set until the reader has started.
    pub fn new() -> Self {
        Self { is_reading: true.into(), written: 0.into(), ring: (0..CAPACITY).map(|_| Default::default()).collect() }
    }

    pub fn record(&self, kind: ChangeKind, pages: Range<usize>) {
        let slot = &self.ring[self.written.load(SeqCst) % CAPACITY];
        slot.iter().zip([kind as usize, pages.start, pages.end]).for_each(|(word, value)| word.store(value, SeqCst));
        self.written.fetch_add(1, SeqCst);
    }

    /// Visits the changes from number `seen` on. If some have been overwritten, everything counts as changed.
    pub fn visit(&self, seen: &mut usize, mut visit: impl FnMut(ChangeKind, Range<usize>)) {
        while *seen != self.written.load(SeqCst) {
            let [kind, start, end] = self.ring[*seen % CAPACITY].each_ref().map(|word| word.load(SeqCst));
            let written = self.written.load(SeqCst);
            if written - *seen < CAPACITY {
                *seen += 1;
                visit(KINDS[kind], start..end);
            } else {
                *seen = written;
                KINDS.into_iter().for_each(|kind| visit(kind, 0..usize::MAX));
            }
        }
    }
}
