//! The packets on a link's socket. Each side sends one greeting, which says where its segments are.

use std::os::fd::OwnedFd;

use nix::errno::Errno;

use crate::{
    base::{Address, Error, address::NATIVE_LEN, is_scarcity, refuse},
    os::{memfd::FileId, socket::Socket},
};

/// Covers this packet, the segments' layouts and the engine's records.
pub const VERSION: u8 = 2;
const MAGIC: &[u8; 4] = b"Weft";
const WORDS: usize = 10;
const HELLO_LEN: usize = 8 + 8 * WORDS + NATIVE_LEN;

/// From a peer that could not open our segments by itself, and the answer with their descriptors.
pub const SEGMENTS_WANTED: &[u8] = b"?";
pub const SEGMENTS: &[u8] = b"!";
/// Asks whether the peer reads its socket, and says that we do.
pub const QUESTION: &[u8] = b"q";
pub const ANSWER: &[u8] = b"a";
pub const WAKE: &[u8] = b"w";
/// Carries the descriptor of the staging segment.
pub const STAGING: &[u8] = b"s";
const NOTES: [&[u8]; 6] = [SEGMENTS_WANTED, SEGMENTS, QUESTION, ANSWER, WAKE, STAGING];

/// Packets taken from a peer that has gone: more than a socket holds, since a segment may come behind wake-ups.
pub const LAST_PACKETS: usize = 1 << 16;

bitflags::bitflags! {
    /// What an endpoint says of itself.
    #[derive(Clone, Copy, Debug, Eq, PartialEq)]
    pub struct Traits: u8 {
        const ALLOWS_CMA = 2;
        /// It helps with copies, and lets peers write into it.
        const ALLOWS_DIRECT = 4;
        /// It counts remote reads or writes, so none may bypass it.
        const COUNTS_RMA = 8;
        /// It has left a link unread, so older records of its may wait behind the receiver's listener.
        const HAS_LEFT_UNREAD = 16;
    }
}

/// The greeting.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Hello {
    pub traits: Traits,
    /// Random. It decides crossed connects, and proves that CMA reaches the right process.
    pub token: u64,
    /// Where the sender keeps the token.
    pub token_address: u64,
    /// Counts the sender's greetings.
    pub serial: u64,
    /// The part of the receiver's inbox that has the channel. If zero, its descriptor comes with the greeting.
    pub part: u64,
    /// The sender's inbox, inject pool and region table.
    pub files: [FileId; 3],
    pub address: Address,
}

#[derive(Debug, Eq, PartialEq)]
pub enum LinkPacket {
    Hello(Hello),
    OtherVersion(u8),
    /// One of [`NOTES`].
    Note(&'static [u8]),
    Nonsense,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let start = [VERSION, self.traits.bits(), 0, 0];
        let files = self.files.into_iter().flat_map(|file| [file.descriptor, file.inode]);
        let words = [self.token, self.token_address, self.serial, self.part].into_iter().chain(files);
        [MAGIC, &start[..], &words.flat_map(u64::to_le_bytes).collect::<Vec<_>>(), &self.address.to_native()].concat()
    }
}

impl LinkPacket {
    pub fn decode(bytes: &[u8]) -> Self {
        let hello = |rest: &[u8]| {
            let (&[_, traits, ..], rest) = rest.split_first_chunk::<4>()?;
            let (words, address) = rest.split_at_checked(8 * WORDS)?;
            let word = |index: usize| u64::from_le_bytes(words.as_chunks().0[index]);
            Some(Hello {
                traits: Traits::from_bits_truncate(traits),
                token: word(0),
                token_address: word(1),
                serial: word(2),
                part: word(3),
                files: [4, 6, 8].map(|index| FileId { descriptor: word(index), inode: word(index + 1) }),
                address: Address::from_native(address).ok()?,
            })
        };
        match bytes.strip_prefix(MAGIC) {
            Some(rest @ [VERSION, ..]) if bytes.len() == HELLO_LEN => hello(rest).map_or(Self::Nonsense, Self::Hello),
            Some(&[version, ..]) if version != VERSION => Self::OtherVersion(version),
            _ => NOTES.into_iter().find(|&note| note == bytes).map_or(Self::Nonsense, Self::Note),
        }
    }

    /// Says what is wrong with a packet that was not expected.
    pub fn warn_unexpected(&self) -> Error {
        match self {
            Self::OtherVersion(theirs) => refuse!(
                FI_ECONNREFUSED,
                "a peer speaks version {theirs} of the shared-memory protocol and this Weft {VERSION}; use one release on both sides"
            ),
            _ => refuse!(FI_EIO, "a shared-memory peer sent a packet that makes no sense, and is cut off"),
        }
    }
}

/// What is at the head of a socket.
pub enum Peeked {
    Nothing,
    Packet(LinkPacket, Vec<OwnedFd>),
    /// A packet waits until this process has descriptors for it.
    Starved(Errno),
    End,
}

/// The packet stays in the socket until it is skipped.
pub fn peek_packet(socket: &Socket) -> Peeked {
    let mut bytes = [0; HELLO_LEN + 1];
    match socket.peek(&mut bytes) {
        Ok((0, _)) => Peeked::End,
        Ok((len, files)) => Peeked::Packet(LinkPacket::decode(&bytes[..len]), files),
        Err(Errno::EAGAIN | Errno::EINTR) => Peeked::Nothing,
        Err(error) if is_scarcity(error) => Peeked::Starved(error),
        Err(_) => Peeked::End,
    }
}

/// Sends a packet that has no descriptors. `false` if that has to be tried again.
pub fn send_note(socket: &Socket, note: &[u8]) -> bool {
    matches!(socket.send(note, &[]), Ok(()) | Err(Errno::EPIPE | Errno::ECONNRESET))
}

/// The start of a greeting, which tells a peer of another version ours.
pub fn version_notice() -> Vec<u8> {
    [&MAGIC[..], &[VERSION]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_of_another_version_is_told_from_nonsense() {
        let hello = Hello {
            traits: Traits::all(),
            token: 7,
            token_address: 9,
            serial: 3,
            part: 4,
            files: [1, 2, 3].map(|descriptor| FileId { descriptor, inode: 10 * descriptor }),
            address: Address::default(),
        };
        let mut bytes = hello.encode();
        assert_eq!(LinkPacket::decode(&bytes), LinkPacket::Hello(hello));
        assert_eq!(LinkPacket::decode(&bytes[..HELLO_LEN - 1]), LinkPacket::Nonsense);
        bytes[4] = 1;
        assert_eq!(LinkPacket::decode(&bytes), LinkPacket::OtherVersion(1));
    }
}
