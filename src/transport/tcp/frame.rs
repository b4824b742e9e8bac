//! What goes through a link once it is up: frames, each a record of the engine's or one of the kinds here.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | the length of the payload |
//! | 1, 1 | the record's kind and flags |
//! | 1 | the number of extra words |
//! | 1 | marks |
//! | 16 | the record's two words |
//!
//! The extra words and the payload follow. Numbers are little-endian.

use crate::transport::{EXTRA_WORDS, Header, PRIVATE_KINDS};

pub const HEAD: usize = 24;
/// A longer payload goes from buffer to buffer, where this much is cheaper to copy than to read by a call of its own.
pub const LONGEST_COPIED: usize = 16 << 10;
/// The longest frame that is read as a whole.
pub const LONGEST_WHOLE: usize = HEAD + 8 * EXTRA_WORDS + LONGEST_COPIED;
pub const LONGEST_PAYLOAD: usize = 1 << 30;

/// Asks for the data of a grant. Words: its key, the move's token. Extra: the length.
pub const PULL: u8 = PRIVATE_KINDS;
/// A chunk of that data. Words: the token, the offset.
pub const PULLED: u8 = PULL + 1;
/// No more of it comes. Words: the token.
pub const REVOKED: u8 = PULL + 2;
/// A chunk for a granted buffer. Words: its key, the offset.
pub const PUSHED: u8 = PULL + 3;
/// Words: whether to hold new messages back.
pub const HOLD: u8 = PULL + 4;
/// The sender has no more use for the link, and sends no record until it hears one of the next two.
pub const LEAVE: u8 = PULL + 5;
pub const AGREE: u8 = PULL + 6;
pub const STAY: u8 = PULL + 7;
/// The sender ends the link and lives on.
pub const RESET: u8 = PULL + 8;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
    pub struct Marks: u8 {
        /// The sender's kernel may hold later frames back until this one is acknowledged.
        const ACKNOWLEDGE = 1;
        /// The payload may have any length, and is taken as it comes.
        const STREAMED = 2;
    }
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Head {
    pub header: Header,
    pub extra_words: usize,
    pub len: usize,
    pub marks: Marks,
}

impl Head {
    /// For a frame of the transport's own.
    pub fn of(kind: u8, words: [u64; 2]) -> Self {
        Self { header: Header { kind, flags: 0, words }, ..Self::default() }
    }

    /// With its extra words, which take the place of the count.
    #[inline]
    pub fn append_to(&self, extra: &[u64], bytes: &mut Vec<u8>) {
        let Header { kind, flags, words: [first, second] } = self.header;
        let small = u32::from_le_bytes([kind, flags, extra.len() as u8, self.marks.bits()]);
        bytes.extend_from_slice(
            [u64::from(small) << 32 | self.len as u64, first, second].map(u64::to_le_bytes).as_flattened(),
        );
        extra.iter().for_each(|word| bytes.extend_from_slice(&word.to_le_bytes()));
    }

    /// `None` for bytes that no link sends.
    #[inline]
    pub fn decode(bytes: &[u8; HEAD]) -> Option<Self> {
        let [start, first, second] = [0, 8, 16].map(|at| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i])));
        let (len, extra_words, marks) = (start as u32 as usize, usize::from(bytes[6]), Marks::from_bits(bytes[7])?);
        let longest = if marks.contains(Marks::STREAMED) { LONGEST_PAYLOAD } else { LONGEST_COPIED };
        let header = Header { kind: bytes[4], flags: bytes[5], words: [first, second] };
        (len <= longest && extra_words <= EXTRA_WORDS).then_some(Self { header, extra_words, len, marks })
    }

    /// The bytes that have to be there before any of the frame is taken.
    #[inline]
    pub fn whole_len(&self) -> usize {
        HEAD + 8 * self.extra_words + if self.marks.contains(Marks::STREAMED) { 0 } else { self.len }
    }
}
