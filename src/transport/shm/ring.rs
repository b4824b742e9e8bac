//! The single-writer ring: records of whole cache lines, each published by its first word.
//!
//! The low byte of that word is a stamp that changes with each lap, so an old record never looks new, and
//! the reader writes nothing into the ring. A record that starts near the end runs on into slack behind it,
//! so none wraps. Positions count lines since the start; each side keeps its own privately.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mem::Words;

pub const LINE: usize = 64;

/// Where a ring lies in its segment.
pub trait Geometry {
    /// A power of two, at most [`MOST_LINES`].
    const LINES: usize;
    const FIRST_LINE: usize;
    /// The word in which the reader publishes its position.
    const READ_POSITION: usize;
}

const MOST_LINES: usize = 256;

#[inline(always)]
fn offset<G: Geometry>(position: u64) -> usize {
    G::FIRST_LINE + position as usize % G::LINES * LINE
}

#[inline(always)]
fn stamp<G: Geometry>(position: u64) -> u8 {
    (position / G::LINES as u64) as u8 | 0x80
}

/// The writer's private cursors. A record is reserved, filled, and then published.
pub struct RingWriter {
    position: u64,
    /// The reader's position when we last looked.
    read: u64,
    /// The position behind the last marker.
    marked: u64,
    /// Lines that do not begin with last lap's stamp, and so might by chance begin with this lap's.
    unstamped: [bool; MOST_LINES],
}

impl Default for RingWriter {
    fn default() -> Self {
        Self { position: 0, read: 0, marked: u64::MAX, unstamped: [false; MOST_LINES] }
    }
}

impl RingWriter {
    /// The offset at which to write a record of `lines` lines, if there is room for it.
    #[inline(always)]
    pub fn reserve<G: Geometry>(&mut self, memory: &impl Words, lines: usize) -> Option<usize> {
        // The line behind the record has to be ours too: `publish` may clear its first word.
        let fits = |position: u64, read: u64| position + (lines as u64) < read + G::LINES as u64;
        (fits(self.position, self.read) || fits(self.position, self.refresh::<G>(memory)))
            .then(|| offset::<G>(self.position))
    }

    /// As [`Self::reserve`] for a marker, which may take the last free line. The line behind that starts a record
    /// of the last lap, so it needs no clearing.
    pub fn reserve_marker<G: Geometry>(&mut self, memory: &impl Words) -> Option<usize> {
        (self.position < self.refresh::<G>(memory) + G::LINES as u64).then(|| offset::<G>(self.position))
    }

    pub fn publish_marker<G: Geometry>(&mut self, memory: &impl Words, word: u64) {
        self.publish::<G>(memory, 1, word);
        self.marked = self.position;
    }

    /// Whether the last record is a marker.
    #[inline(always)]
    pub fn is_behind_marker(&self) -> bool {
        self.position == self.marked
    }

    /// Looks at the reader's position. One that cannot be true is ignored.
    pub fn refresh<G: Geometry>(&mut self, memory: &impl Words) -> u64 {
        // Acquire: pairs with `RingReader::publish`, so our next writes follow its reads.
        let read = memory.load(G::READ_POSITION, Acquire);
        if (self.read..=self.position).contains(&read) {
            self.read = read;
        }
        self.read
    }

    /// Publishes the reserved record. The low byte of `word` is left for the stamp.
    #[inline(always)]
    pub fn publish<G: Geometry>(&mut self, memory: &impl Words, lines: usize, word: u64) {
        let (start, end) = (self.position, self.position + lines as u64);
        if lines > 1 {
            self.mark_body::<G>(lines);
        }
        let next = &mut self.unstamped[end as usize % G::LINES];
        if *next {
            *next = false;
            memory.store(offset::<G>(end), 0, Relaxed);
        }
        // Release: pairs with `RingReader::peek`.
        memory.store(offset::<G>(start), word | u64::from(stamp::<G>(start)), Release);
        self.position = end;
    }

    #[inline]
    fn mark_body<G: Geometry>(&mut self, lines: usize) {
        for line in 1..lines {
            self.unstamped[(self.position as usize + line) % G::LINES] = true;
        }
    }

    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The offset of the line this far ahead, if the reader has finished with it.
    #[inline(always)]
    pub fn free_line<G: Geometry>(&self, ahead: usize) -> Option<usize> {
        let position = self.position + ahead as u64;
        (position < self.read + G::LINES as u64).then(|| offset::<G>(position))
    }

    pub fn last_seen_read(&self) -> u64 {
        self.read
    }
}

#[derive(Default)]
pub struct RingReader {
    position: u64,
    published: u64,
}

impl RingReader {
    /// The offset and first word of the next record.
    #[inline(always)]
    pub fn peek<G: Geometry>(&self, memory: &impl Words) -> Option<(usize, u64)> {
        let offset = offset::<G>(self.position);
        // Acquire: pairs with `RingWriter::publish`.
        let word = memory.load(offset, Acquire);
        (word as u8 == stamp::<G>(self.position)).then_some((offset, word))
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The offset of the line this far ahead.
    #[inline(always)]
    pub fn ahead<G: Geometry>(&self, lines: usize) -> usize {
        offset::<G>(self.position + lines as u64)
    }

    /// Passes a record, and says whether it is time to publish. The writer's cache keeps the line between times.
    #[inline(always)]
    pub fn advance<G: Geometry>(&mut self, lines: usize) -> bool {
        self.position += lines as u64;
        self.position - self.published >= G::LINES as u64 / 4
    }

    #[inline]
    pub fn publish<G: Geometry>(&mut self, memory: &impl Words) {
        self.published = self.position;
        // Release: pairs with `RingWriter::refresh`.
        memory.store(G::READ_POSITION, self.position, Release);
    }
}
