//! The layout of the segment that an endpoint makes for each peer: its ring to that peer, and the words that
//! steer it. Words that different sides write are two cache lines apart, since lines are fetched in pairs.

use std::sync::atomic::Ordering::AcqRel;

use super::ring::{Geometry, LINE};
use crate::{
    base::limits::INJECT_SIZE,
    mem::{Segment, Words},
    transport::{EXTRA_WORDS, Header, Outgoing},
};

/// The reader's standing wishes, a set of the bits below.
pub const SIGNALS: usize = 0;
/// Which slot of its doorbell the reader has given this ring.
pub const BELL_SLOT: usize = 8;
/// Set by a reader that may be asleep.
pub const WANTS_RECORDS: usize = 16;
/// Zero until an endpoint takes the channel to read it, or the writer retires it.
pub const READER: usize = 24;
/// The mark of the endpoint that made the channel.
pub const WRITER: usize = 32;
/// Two until either side leaves.
pub const USERS: usize = 40;
/// Whether the link stays, when the reader wants to retire it.
pub const RETIREMENT: usize = 48;
/// Which slot of its doorbell the writer has for the reader's visits.
pub const VISIT_SLOT: usize = 56;
const READ_POSITION: usize = 128;
/// How many records of the overflow area are read.
pub const OVERFLOW_READ: usize = 1152;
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
/// The reader wants to retire the link, or has done so.
pub const RETIRING: u64 = 16;
/// The reader has mapped the writer's inject pool.
pub const HAS_POOL: u64 = 32;
/// The reader cannot map the writer's staging segment.
pub const NO_STAGING: u64 = 64;
/// The reader has taken the descriptors of the writer's segments out of its socket.
pub const GOT_SEGMENTS: u64 = 128;
/// Likewise for the staging segment.
pub const GOT_STAGING: u64 = 256;

/// The reader wants the messages of one class of lengths (`tuner::class`) to be lent.
pub fn wants_loans(class: usize) -> u64 {
    1 << (16 + class)
}

/// In [`READER`]: the writer has retired the link, and its records are all that is left of it.
pub const RETIRED_UNREAD: u64 = 2;

/// In [`READER`] or [`WRITER`]: the endpoint with this token.
pub fn mark(token: u64) -> u64 {
    token | 1
}

/// Says that one side has finished with a channel, and whether the other had already, so that its pages can go.
pub fn leave(channel: &Channel) -> bool {
    // AcqRel: pairs with the other side's call.
    !channel.replace(USERS, 2, 1, AcqRel)
}

pub const HEADER: usize = 24;
const LONGEST_RECORD: usize = HEADER + 8 * EXTRA_WORDS + INJECT_SIZE;

/// A record has not been written, because the ring, the pool or the overflow area has no room for it now.
#[derive(Debug)]
pub struct ChannelFull;

/// Where the ring lies in a channel.
pub struct Ring;

impl Geometry for Ring {
    const LINES: usize = 256;
    const FIRST_LINE: usize = FIRST_LINE;
    const READ_POSITION: usize = READ_POSITION;
}

pub type Channel = Segment<{ (FIRST_LINE + Ring::LINES * LINE + LONGEST_RECORD).next_multiple_of(4096) }>;

/// Where a record's payload is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PayloadPlace {
    Ring,
    /// In the writer's inject pool, at the offset in the low half of the word that follows the extra words. In the first
    /// fragment of a message, the high half has the message's length.
    Pool,
    /// Likewise, in its staging segment.
    Staging,
    /// The record is a marker, which stands for a batch of records in the overflow area.
    Overflow,
    /// In the writer's own memory. Two words follow the extra ones: its address, and the pool buffers for a withdrawal.
    Lent,
}

/// The first word of a record: a byte each for the stamp, kind, flags and shape, and then the payload's length.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct RingFrame {
    pub kind: u8,
    pub flags: u8,
    pub extra_words: usize,
    pub place: PayloadPlace,
    pub len: usize,
}

impl RingFrame {
    pub const MARKER: Self = Self { kind: 0, flags: 0, extra_words: 0, place: PayloadPlace::Overflow, len: 0 };

    #[inline(always)]
    pub fn of(record: &Outgoing, place: PayloadPlace) -> Self {
        assert!(record.extra.len() <= EXTRA_WORDS);
        let Header { kind, flags, .. } = record.header;
        Self { kind, flags, extra_words: record.extra.len(), place, len: record.payload.len() }
    }

    #[inline(always)]
    pub fn encode(self) -> u64 {
        let shape = self.extra_words as u64 | (self.place as u64) << 5;
        u64::from(self.kind) << 8 | u64::from(self.flags) << 16 | shape << 24 | (self.len as u64) << 32
    }

    /// Gives `None` unless the payload is inline and there are no extra words.
    #[inline(always)]
    pub fn decode_short(word: u64) -> Option<Self> {
        let (kind, flags, len) = ((word >> 8) as u8, (word >> 16) as u8, (word >> 32) as usize);
        let frame = Self { kind, flags, extra_words: 0, place: PayloadPlace::Ring, len };
        ((word >> 24) as u8 == 0 && len <= INJECT_SIZE).then_some(frame)
    }

    /// Gives `None` unless the record lies within the segment.
    #[inline(always)]
    pub fn decode(word: u64) -> Option<Self> {
        let (shape, len) = ((word >> 24) as u8, (word >> 32) as usize);
        let place = match shape >> 5 {
            0 if len <= INJECT_SIZE => PayloadPlace::Ring,
            1 => PayloadPlace::Pool,
            2 => PayloadPlace::Staging,
            3 => PayloadPlace::Overflow,
            4 => PayloadPlace::Lent,
            _ => return None,
        };
        let (kind, flags, extra_words) = ((word >> 8) as u8, (word >> 16) as u8, usize::from(shape & 31));
        (extra_words <= EXTRA_WORDS).then_some(Self { kind, flags, extra_words, place, len })
    }

    /// The offset in the record of the payload, or of the word that says where it is.
    #[inline(always)]
    pub fn body(self) -> usize {
        HEADER + 8 * self.extra_words
    }

    #[inline(always)]
    pub fn lines(self) -> usize {
        let body = match self.place {
            PayloadPlace::Ring => self.len,
            PayloadPlace::Lent => 16,
            _ => 8,
        };
        (self.body() + body).div_ceil(LINE)
    }
}
