//! The layout of the segment that an endpoint makes for each peer: its ring to that peer, and the words that
//! steer it. Words that different sides write are two cache lines apart, since lines are fetched in pairs.

use super::ring::{Geometry, LINE};
use crate::{base::limits::INJECT_SIZE, mem::Segment, transport::EXTRA_WORDS};

/// The reader's standing wishes, a set of the bits below.
pub const SIGNALS: usize = 0;
/// Which slot of its doorbell the reader has given this ring.
pub const BELL_SLOT: usize = 8;
/// Set by a reader that may be asleep.
pub const WANTS_RECORDS: usize = 16;
/// Zero until an endpoint takes the channel to read it, or the writer abandons it.
pub const READER: usize = 24;
const READ_POSITION: usize = 128;
/// Set by a writer that may be asleep with something to send.
pub const WANTS_ROOM: usize = 256;
/// Set for good by a writer that has begun to sleep.
pub const WRITER_SLEEPS: usize = 264;
/// The gate through which the reader enters the writer's memory.
pub const GATE: usize = 384;
/// The counters of the copies that the writer drives and the reader may help with.
pub const CLAIMS: [usize; 4] = [512, 640, 768, 896];
/// The pair's mailbox, in the channel of the side with the higher token.
pub const MAILBOX: usize = 1024;
const FIRST_LINE: usize = 1280;

/// Start no new messages.
pub const HOLD: u64 = 1;
/// The reader has closed.
pub const CLOSED: u64 = 2;
/// The reader does not poll this ring: ring the doorbell.
pub const COLD: u64 = 4;
/// The reader has begun to sleep, or has not said yet.
pub const MAY_SLEEP: u64 = 8;

/// In [`READER`]: the payloads of the records are gone, so nobody may start to read them.
pub const ABANDONED: u64 = 2;

/// In [`READER`]: the endpoint with this token reads the channel.
pub fn reader_mark(token: u64) -> u64 {
    token | 1
}

pub const HEADER: usize = 24;
const LONGEST_RECORD: usize = HEADER + 8 * EXTRA_WORDS + INJECT_SIZE;

pub struct Ring;

impl Geometry for Ring {
    const LINES: usize = 256;
    const FIRST_LINE: usize = FIRST_LINE;
    const READ_POSITION: usize = READ_POSITION;
}

pub type Channel = Segment<{ (FIRST_LINE + Ring::LINES * LINE + LONGEST_RECORD).next_multiple_of(4096) }>;

/// Where a record's payload is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Carrier {
    Ring,
    /// In the writer's inject pool, at the offset that follows the extra words.
    Pool,
    /// Likewise, in its staging segment.
    Staging,
}

/// The first word of a record: a byte each for the stamp, kind, flags and shape, and then the payload's length.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub extra_words: usize,
    pub carrier: Carrier,
    pub len: usize,
}

impl Frame {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        let shape = self.extra_words as u64 | (self.carrier as u64) << 6;
        u64::from(self.kind) << 8 | u64::from(self.flags) << 16 | shape << 24 | (self.len as u64) << 32
    }

    /// Gives `None` unless the payload is inline and there are no extra words.
    #[inline(always)]
    pub fn decode_short(word: u64) -> Option<Self> {
        let (kind, flags, len) = ((word >> 8) as u8, (word >> 16) as u8, (word >> 32) as usize);
        ((word >> 24) as u8 == 0 && len <= INJECT_SIZE).then_some(Self {
            kind,
            flags,
            extra_words: 0,
            carrier: Carrier::Ring,
            len,
        })
    }

    /// Gives `None` unless the record lies within the segment.
    #[inline(always)]
    pub fn decode(word: u64) -> Option<Self> {
        let (shape, len) = ((word >> 24) as u8, (word >> 32) as usize);
        let carrier = match shape >> 6 {
            0 if len <= INJECT_SIZE => Carrier::Ring,
            1 => Carrier::Pool,
            2 => Carrier::Staging,
            _ => return None,
        };
        let frame = Self {
            kind: (word >> 8) as u8,
            flags: (word >> 16) as u8,
            extra_words: usize::from(shape & 63),
            carrier,
            len,
        };
        (frame.extra_words <= EXTRA_WORDS).then_some(frame)
    }

    /// The offset in the record of the payload, or of the word that says where it is.
    #[inline(always)]
    pub fn body(self) -> usize {
        HEADER + 8 * self.extra_words
    }

    #[inline(always)]
    pub fn lines(self) -> usize {
        (self.body() + if self.carrier == Carrier::Ring { self.len } else { 8 }).div_ceil(LINE)
    }
}
