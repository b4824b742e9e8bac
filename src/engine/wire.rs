//! The records that engines exchange. A change here needs a new version in each transport's greeting.

use super::{handles::Handle, request::Envelope};
use crate::{
    base::{Flags, RmaIov, RmaIovs, limits::MESSAGE_SIZE},
    mem::{
        Payload,
        atomic::{Atomic, Family},
    },
    transport::{EXTRA_WORDS, Header, Outgoing, Record},
};

/// A whole message that wants no answer. Words: tag, data.
pub const MESSAGE: u8 = 1;
/// A whole write to one region that wants no answer. Words: address, key.
pub const PUT: u8 = 2;

// These are an [`Opening`]. The payload of a send or a write is its first fragment.
pub const SEND: u8 = 3;
pub const WRITE: u8 = 4;
pub const READ: u8 = 5;
pub const ATOMIC: u8 = 6;
/// Does nothing, and its answer says whether a write that wanted none has been refused.
pub const PING: u8 = 7;

/// The next fragment of the last send or write.
pub const MORE: u8 = 8;
/// The initiator has cancelled all that it had begun.
pub const ABORT: u8 = 9;
/// The operation has ended, or has been cancelled as [`CANCEL`] asked. Words: the initiator's handle, an error code. Flags: 1 + the path of a move, or 0.
pub const DONE: u8 = 10;
/// Asks for an offer's data in records. Words: the initiator's handle, the target's. Extra: the length.
/// Flags: whether a move was refused half way.
pub const REQUEST: u8 = 11;
/// A fragment that a request asked for. Words: the target's handle, the offset.
pub const DATA: u8 = 12;
/// A fragment of what a read or an atomic fetches. Words: the initiator's handle, the offset.
pub const RESULT: u8 = 13;

/// A batch of short reads, and their data. [`short_read`] has the payloads.
pub const SHORT_READS: u8 = 14;
pub const READ_REPLIES: u8 = 15;

/// The message has met no receive, and is kept until it does. Words: the sender's handle.
pub const UNEXPECTED: u8 = 16;
/// Asks to drop a message unless a receive has met it. Words: the sender's handle.
pub const CANCEL: u8 = 17;
/// All the data of an offered inject, whose sender is closing and wants no answer. Words: the sender's handle.
pub const FILL: u8 = 18;
/// A write that wanted no answer has been refused.
pub const REFUSED: u8 = 19;
/// A whole atomic on one region. Words: address, key. [`short_atomic`] has the payload. One that fetches is answered
/// as a short read is, and any other wants no answer.
pub const SHORT_ATOMIC: u8 = 20;

// The flags of a message and of an opening.
pub const TAGGED: u8 = 1;
pub const HAS_DATA: u8 = 2;
/// Answer once the data is all here. With either of the next two: say [`UNEXPECTED`] if no receive is posted.
pub const ACKNOWLEDGE: u8 = 4;
/// Answer once the data is all here and a receive has matched.
pub const ACKNOWLEDGE_MATCH: u8 = 8;
/// The data stays with the initiator until the target fetches it, and then answers.
pub const OFFER: u8 = 16;
const REGIONS_SHIFT: u32 = 5;

/// The payloads of a batch of short reads, and of its reply.
pub mod short_read {
    pub const BATCH: usize = 16;
    /// A request is an address, a length and a key. An answer is a length, followed by the data.
    pub const REQUEST: usize = 24;
    pub const ANSWER: usize = 8;
    /// In place of an answer's length.
    pub const DENIED: u64 = u64::MAX;
    /// The answers to a batch fit one record.
    pub const LONGEST: usize = crate::base::limits::INJECT_SIZE / BATCH - ANSWER;
}

/// The payload of a short atomic: one word with the atomic and its length, then the operands and the compare values.
pub mod short_atomic {
    pub const HEAD: usize = 8;
    pub const LEN_SHIFT: u32 = 48;
    pub const LONGEST: usize = crate::engine::request::ShortAtomic::LONGEST;
}

/// Why a record has not been taken.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Untaken {
    /// It breaks the protocol.
    Violation,
    /// There is no memory for it now. Nothing has changed.
    NoMemory,
}

pub type Taken<T = ()> = Result<T, Untaken>;

/// A record has not been sent, since the transport has no room for it now.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct NoRoom;

pub type Sent<T = ()> = Result<T, NoRoom>;

/// Whether a message with these flags is answered only once a receive has met it.
#[inline]
pub fn awaits_match(flags: u8) -> bool {
    flags & (OFFER | ACKNOWLEDGE_MATCH) != 0
}

#[inline(always)]
pub fn message_flags(flags: Flags) -> u8 {
    (u8::from(flags.contains(Flags::TAGGED)) * TAGGED) | (u8::from(flags.contains(Flags::REMOTE_CQ_DATA)) * HAS_DATA)
}

#[inline(always)]
pub fn message(envelope: &Envelope) -> Header {
    Header { kind: MESSAGE, flags: message_flags(envelope.flags), words: [envelope.tag, envelope.data] }
}

/// The flags of the completion that a message gives its receiver.
#[inline(always)]
pub fn completion_flags(flags: u8) -> Flags {
    const BASE: [Flags; 2] = [Flags::RECV.union(Flags::MSG), Flags::RECV.union(Flags::TAGGED)];
    const ALL: [Flags; 4] =
        [BASE[0], BASE[1], BASE[0].union(Flags::REMOTE_CQ_DATA), BASE[1].union(Flags::REMOTE_CQ_DATA)];
    ALL[usize::from(flags & (TAGGED | HAS_DATA))]
}

/// A record that is never held back.
#[inline(always)]
pub fn plain<'a>(kind: u8, flags: u8, words: [u64; 2], payload: Payload<'a>, total: usize) -> Outgoing<'a> {
    Outgoing { total, ..Outgoing::new(Header { kind, flags, words }, payload) }
}

pub fn encode_atomic(atomic: Atomic, family: Family) -> u64 {
    u64::from(atomic.datatype()) << 16 | (atomic.op as u64) << 8 | family as u64
}

#[inline(always)]
pub fn decode_atomic(word: u64) -> Option<(Atomic, Family)> {
    let family = *Family::ALL.get(word as u8 as usize)?;
    Some((Atomic::new(family, (word >> 16) as u32, (word >> 8) as u8 as u32)?, family))
}

/// The first record of an operation. Words: the tag or the atomic, data. Extra: the initiator's handle, the
/// length, the regions (counted in the top bits of the flags), and what is granted of the initiator's buffer.
pub struct Opening {
    pub header: Header,
    pub handle: Handle,
    pub len: usize,
    pub regions: RmaIovs,
    pub granted: RmaIovs,
}

impl Opening {
    #[inline]
    pub fn encode<'a>(
        header: &mut Header,
        (handle, len): (Handle, usize),
        (regions, granted): (&RmaIovs, &[RmaIov]),
        extra: &'a mut [u64; EXTRA_WORDS],
    ) -> &'a [u64] {
        header.flags |= (regions.count() as u8) << REGIONS_SHIFT;
        (extra[0], extra[1]) = (handle, len as u64);
        let words = regions.words().iter().copied().chain(granted.iter().flat_map(|it| [it.address, it.len, it.key]));
        let count = extra[2..].iter_mut().zip(words).map(|(slot, word)| *slot = word).count();
        &extra[..2 + count]
    }

    #[inline]
    pub fn decode(record: &Record) -> Option<Self> {
        let (header, mut extra) = (record.header, [0; EXTRA_WORDS]);
        let (&[handle, len], pieces) = record.extra.read_words(&mut extra)?.split_first_chunk()?;
        let (regions, granted) = pieces.split_at_checked(3 * usize::from(header.flags >> REGIONS_SHIFT))?;
        let (len, regions, granted) = (len as usize, RmaIovs::from_words(regions)?, RmaIovs::from_words(granted)?);
        let sound = len <= MESSAGE_SIZE
            && regions.len() == if header.kind == SEND { 0 } else { len }
            && (granted.count() == 0 || granted.len() == len);
        sound.then_some(Self { header, handle, len, regions, granted })
    }

    /// The handle to answer to, if the initiator waits for an answer.
    #[inline]
    pub fn answer(&self) -> Option<Handle> {
        (self.header.flags & (ACKNOWLEDGE | ACKNOWLEDGE_MATCH | OFFER) != 0).then_some(self.handle)
    }

    #[inline]
    pub fn data(&self) -> Option<u64> {
        (self.header.flags & HAS_DATA != 0).then_some(self.header.words[1])
    }
}
