//! The overflow area behind a ring, for records that have to be accepted while the reader does not read.
//!
//! A record in the ring, the marker, stands for a batch of records here, which keeps the order. The writer adds to the
//! batch by raising the count in the marker, until it writes anything else. The reader closes the count when it has
//! caught up, and goes on in the ring. Records are packed into chunks, which are used again once they are read. Pages
//! and address space are taken only at need.

use std::{
    collections::VecDeque,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};

use super::{
    channel::{self, Channel, ChannelFull, PayloadPlace, Ring, RingFrame},
    ring::RingWriter,
};
use crate::{
    base::{Path, is_scarcity},
    mem::{Extension, View, Words},
    transport::{Header, Outgoing, Record, Urgency},
};

const CHUNK: usize = 32 << 10;
/// The words of a marker: where the batch starts, and its count.
const START: usize = 8;
const COUNT: usize = 16;
const CLOSED: u64 = 1 << 63;
/// So that a wild count cannot keep a reader for ever.
const LONGEST_BATCH: u64 = 1 << 24;
/// The low byte of an entry. A jump has the number of the next chunk above it.
const RECORD: u64 = 1;
const JUMP: u64 = 2;
/// How long a writer that needs its pages again and again keeps them after all was read, and how much a reader keeps mapped between batches.
const KEPT_FOR: Duration = Duration::from_millis(100);
const KEPT_MAPPED: usize = 256 << 10;

/// Adds a written record to a batch of `count`, unless the reader has closed it.
pub fn extend(memory: &impl Words, marker: usize, count: u64) -> bool {
    // Release: pairs with `count`.
    memory.replace(marker + COUNT, count, count + 1, Release)
}

pub fn count(memory: &impl Words, marker: usize) -> u64 {
    // Acquire: pairs with `extend`.
    memory.load(marker + COUNT, Acquire)
}

/// Ends a batch of which `count` records are read, unless it has grown.
pub fn close(memory: &impl Words, marker: usize, count: u64) -> bool {
    memory.replace(marker + COUNT, count, count | CLOSED, Relaxed)
}

/// The writer's side of one overflow area: its chunks, and the batch that it is adding to.
#[derive(Default)]
pub struct OverflowWriter {
    /// There from the greeting on.
    pub memory: Option<Extension>,
    /// The unused rest of the chunk that is being filled.
    room: std::ops::Range<usize>,
    /// Full chunks, oldest first, each with the number of records that were written before the jump out of it.
    full: VecDeque<(u64, usize)>,
    free: Vec<usize>,
    chunks: usize,
    written: u64,
    /// The records that were read when we last looked.
    read: u64,
    /// The numbers of the unread records that are normal, and of those that are injects.
    limited: [VecDeque<u64>; 2],
    /// The last marker's offset and count.
    batch: (usize, u64),
    /// Since when all has been read.
    drained: Option<Duration>,
    /// When pages were last given back.
    trimmed: Option<Duration>,
}

impl OverflowWriter {
    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn last_seen_read(&self) -> u64 {
        self.read
    }

    /// Looks at how many records are read. A number that cannot be true is ignored.
    pub fn refresh(&mut self, channel: &Channel) -> u64 {
        // Acquire: pairs with `OverflowReader::pass`, so our next writes follow its reads.
        let read = channel.load(channel::OVERFLOW_READ, Acquire);
        if (self.read..=self.written).contains(&read) {
            self.read = read;
        }
        for numbers in &mut self.limited {
            numbers.drain(..numbers.partition_point(|&number| number < self.read));
        }
        let finished = self.full.partition_point(|&(before, _)| before < self.read);
        self.free.extend(self.full.drain(..finished).map(|(_, chunk)| chunk));
        self.read
    }

    /// Writes a record behind all that are in the ring. Unless it is final, there is no room for it while `limit`
    /// of its urgency are unread.
    pub fn write(
        &mut self,
        channel: &Channel,
        ring: &mut RingWriter,
        record: &Outgoing,
        limit: usize,
    ) -> Result<(), ChannelFull> {
        let (is_limited, class) = (record.urgency != Urgency::Final, usize::from(record.urgency == Urgency::Inject));
        if is_limited && self.limited[class].len() >= limit {
            self.refresh(channel);
        }
        let is_full = is_limited && self.limited[class].len() >= limit
            || ring.is_behind_marker() && self.batch.1 == LONGEST_BATCH;
        if is_full || self.limited[class].try_reserve(1).is_err() {
            return Err(ChannelFull);
        }
        let frame = RingFrame::of(record, PayloadPlace::Ring);
        let (entry, len) = (self.room.start, frame.body() + frame.len);
        let start = self.reserve(channel, len.next_multiple_of(8)).ok_or(ChannelFull)?;
        let mut to = self.memory.as_ref().and_then(|memory| memory.view_mut(start, len)).ok_or(ChannelFull)?;
        let words = [frame.encode() | RECORD, record.header.words[0], record.header.words[1]];
        View::from(&words[..]).copy_to(to.skip(0));
        View::from(record.extra).copy_to(to.skip(channel::HEADER));
        record.payload.copy_to(to.skip(frame.body()));

        if ring.is_behind_marker() && extend(channel, self.batch.0, self.batch.1) {
            self.batch.1 += 1;
        } else {
            // The ring keeps a line free, except behind a marker. A reader that has closed that has freed the rest.
            channel.fence(Acquire);
            let marker = ring.reserve_marker::<Ring>(channel).ok_or(ChannelFull)?;
            channel.store(marker + START, entry as u64, Relaxed);
            channel.store(marker + COUNT, 1, Relaxed);
            ring.publish_marker::<Ring>(channel, RingFrame::MARKER.encode());
            self.batch = (marker, 1);
        }
        self.limited[class].extend(is_limited.then_some(self.written));
        (self.written, self.drained) = (self.written + 1, None);
        Ok(())
    }

    /// Finds a place for `len` bytes, and leaves a jump if that is in another chunk.
    fn reserve(&mut self, channel: &Channel, len: usize) -> Option<usize> {
        if self.room.len() < len + 8 {
            self.refresh(channel);
            self.full.try_reserve(1).ok()?;
            let memory = self.memory.as_mut()?;
            let chunk = match self.free.pop() {
                Some(chunk) => chunk,
                None => {
                    memory.allocate(self.chunks * CHUNK, CHUNK).ok()?;
                    self.chunks += 1;
                    self.chunks - 1
                }
            };
            if !self.room.is_empty() {
                View::from(&[JUMP | (chunk as u64) << 8][..]).copy_to(memory.view_mut(self.room.start, 8)?);
                self.full.push_back((self.written, self.room.start / CHUNK));
            }
            self.room = chunk * CHUNK..(chunk + 1) * CHUNK;
        }
        self.room.start += len;
        Some(self.room.start - len)
    }

    /// Gives the pages back if all has been read, and says whether it has.
    pub fn trim(&mut self, channel: &Channel, ring: &RingWriter, now: Duration) -> bool {
        if self.refresh(channel) != self.written {
            return false;
        }
        let drained = *self.drained.get_or_insert(now);
        if self.trimmed.is_some_and(|trimmed| drained - trimmed < KEPT_FOR) && now - drained < KEPT_FOR {
            return false;
        }
        // A reader that has not closed the last batch would look for its next record where the last one ended.
        if ring.is_behind_marker() && count(channel, self.batch.0) & CLOSED == 0 {
            return false;
        }
        self.discard();
        self.trimmed = Some(now);
        true
    }

    pub fn discard(&mut self) {
        self.memory.iter_mut().for_each(Extension::discard);
        let Self { written, read, batch, .. } = *self;
        *self = Self { memory: self.memory.take(), written, read, batch, ..Self::default() };
    }
}

/// What comes next in a batch.
pub enum OverflowEntry<'a> {
    /// With the offset behind it.
    Record(Record<'a>, usize),
    /// There is no address space for it now.
    Unmapped,
    Nonsense,
}

/// The reader's side. It follows the markers that it meets in the ring.
pub struct OverflowReader {
    memory: Extension,
    /// The next entry, and how many of this batch came before it.
    offset: usize,
    taken: u64,
    read: u64,
}

impl OverflowReader {
    pub fn new(memory: Extension) -> Self {
        Self { memory, offset: 0, taken: 0, read: 0 }
    }

    /// How many records of the marker's batch are unread, unless it makes no sense.
    pub fn unread(&mut self, channel: &Channel, marker: usize) -> Option<u64> {
        if self.taken == 0 {
            self.offset = channel.load(marker + START, Relaxed) as usize;
        }
        Some(count(channel, marker)).filter(|&count| count <= LONGEST_BATCH)?.checked_sub(self.taken)
    }

    pub fn next(&mut self) -> OverflowEntry<'_> {
        let mut start = self.offset;
        for _ in 0..2 {
            match self.memory.reach((start / CHUNK * CHUNK).saturating_add(CHUNK)) {
                Err(error) if is_scarcity(error) => return OverflowEntry::Unmapped,
                Err(_) => break,
                Ok(()) => {}
            }
            let Some([word]) = self.memory.view(start, 8).and_then(|entry| entry.words_at(0)) else { break };
            match word & 0xff {
                JUMP => start = ((word >> 8) as usize).saturating_mul(CHUNK),
                RECORD => return self.record(start, word).unwrap_or(OverflowEntry::Nonsense),
                _ => break,
            }
        }
        OverflowEntry::Nonsense
    }

    fn record(&self, start: usize, word: u64) -> Option<OverflowEntry<'_>> {
        let frame = RingFrame::decode(word).filter(|frame| frame.place == PayloadPlace::Ring)?;
        let whole = self.memory.view(start, frame.body() + frame.len)?;
        let record = Record {
            header: Header { kind: frame.kind, flags: frame.flags, words: whole.words_at(8)? },
            extra: whole.slice(channel::HEADER, 8 * frame.extra_words),
            payload: whole.slice(frame.body(), frame.len),
            path: Path::Inject,
        };
        Some(OverflowEntry::Record(record, start + whole.len().next_multiple_of(8)))
    }

    pub fn pass(&mut self, channel: &Channel, end: usize) {
        (self.offset, self.taken, self.read) = (end, self.taken + 1, self.read + 1);
        // Release: pairs with `OverflowWriter::refresh`.
        channel.store(channel::OVERFLOW_READ, self.read, Release);
    }

    /// Ends the batch, unless the writer has added to it. Our position in the ring has to be published.
    pub fn finish(&mut self, channel: &Channel, marker: usize) -> bool {
        // Pairs with the fence in `OverflowWriter::write`.
        channel.fence(Release);
        let ended = close(channel, marker, self.taken);
        if ended {
            self.taken = 0;
            self.memory.shrink_to(KEPT_MAPPED);
        }
        ended
    }
}
