//! The file in which an endpoint shows its state to `weft status`. `base/status.rs` has the layout.
//!
//! The tool finds it among the process's descriptors, so the kernel decides who may look.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    sync::atomic::Ordering::{Relaxed, Release},
    time::Duration,
};

use crate::{
    base::status::{self, Fields, Peer, Summary},
    mem::{Segment, Words},
    os::{fork::Withheld, process::coarse_time},
};

pub struct StatusPage {
    segment: Segment<{ status::FILE_LEN }>,
    sequence: u64,
    /// A forked child would show its parent's endpoints as its own.
    _withheld: Withheld,
    _file: OwnedFd,
}

impl StatusPage {
    pub fn new() -> nix::Result<Self> {
        let (segment, file) = Segment::publish(status::FILE_NAME)?;
        let page = Self { segment, sequence: 0, _withheld: Withheld::new(file.as_raw_fd()), _file: file };
        page.segment.store(status::VERSION_AT, status::VERSION, Relaxed);
        page.note_progress(coarse_time());
        Ok(page)
    }

    pub fn note_progress(&self, time: Duration) {
        self.segment.store(status::PROGRESS_AT, time.as_nanos() as u64, Relaxed);
    }

    pub fn note_armed(&self, is_armed: bool) {
        self.segment.store(status::ARMED_AT, is_armed.into(), Relaxed);
    }

    fn put(&self, mut offset: usize, record: &impl Fields) {
        record.write(&mut |word| {
            self.segment.store(offset, word, Relaxed);
            offset += 8;
        });
    }

    /// `peers` are those that may have changed, by their numbers.
    pub fn write(&mut self, summary: &Summary, peers: impl Iterator<Item = (usize, Peer)>) {
        self.segment.store(status::SEQUENCE_AT, self.sequence + 1, Relaxed);
        // Both orderings pair with the tool's two reads of the sequence, which are system calls.
        self.segment.fence(Release);
        self.put(status::SUMMARY_AT, summary);
        let shown = peers.filter(|(number, _)| *number < status::MOST_PEERS);
        shown.for_each(|(number, peer)| self.put(status::PEERS_AT + number * 8 * Peer::WORDS, &peer));
        self.sequence += 2;
        self.segment.store(status::SEQUENCE_AT, self.sequence, Release);
    }
}
