//! The packets on a link's socket. Each side sends one greeting, with the descriptors of its segments.

use crate::base::{Address, address::NATIVE_LEN};

/// Covers this packet, the segments' layouts and the engine's records.
pub const VERSION: u8 = 1;
const MAGIC: &[u8; 4] = b"Weft";
pub const HELLO_LEN: usize = 24 + NATIVE_LEN;

pub const WAKE: &[u8] = b"w";
/// Carries the descriptor of the staging segment.
pub const STAGING: &[u8] = b"s";

bitflags::bitflags! {
    /// What an endpoint says of itself.
    #[derive(Clone, Copy, Debug, Eq, PartialEq)]
    pub struct Traits: u8 {
        const ALLOWS_CMA = 2;
        /// It helps with copies, and lets peers write into it.
        const ALLOWS_DIRECT = 4;
        /// It counts remote reads or writes, so none may bypass it.
        const COUNTS_RMA = 8;
    }
}

/// The descriptors that go with it are the channel, doorbell, inject pool and region table, in that order.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Hello {
    pub traits: Traits,
    /// Random. It breaks ties, and proves that CMA reaches the right process.
    pub token: u64,
    /// Where the sender keeps the token.
    pub token_address: u64,
    pub address: Address,
}

#[derive(Debug, Eq, PartialEq)]
pub enum Packet {
    Hello(Hello),
    OtherVersion(u8),
    Wake,
    Staging,
    Nonsense,
}

impl Hello {
    pub fn encode(&self) -> Vec<u8> {
        let start = [VERSION, self.traits.bits(), 0, 0];
        [MAGIC, &start[..], &self.token.to_le_bytes(), &self.token_address.to_le_bytes(), &self.address.to_native()]
            .concat()
    }
}

impl Packet {
    pub fn decode(bytes: &[u8]) -> Self {
        let hello = |rest: &[u8]| {
            let (&[_, traits, ..], rest) = rest.split_first_chunk::<4>()?;
            let (token, rest) = rest.split_first_chunk()?;
            let (token_address, address) = rest.split_first_chunk()?;
            Some(Hello {
                traits: Traits::from_bits_truncate(traits),
                token: u64::from_le_bytes(*token),
                token_address: u64::from_le_bytes(*token_address),
                address: Address::from_native(address).ok()?,
            })
        };
        match (bytes, bytes.strip_prefix(MAGIC)) {
            (WAKE, _) => Self::Wake,
            (STAGING, _) => Self::Staging,
            (_, Some(rest @ [VERSION, ..])) if bytes.len() == HELLO_LEN => {
                hello(rest).map_or(Self::Nonsense, Self::Hello)
            }
            (_, Some(&[version, ..])) if version != VERSION => Self::OtherVersion(version),
            _ => Self::Nonsense,
        }
    }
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
        let hello = Hello { traits: Traits::all(), token: 7, token_address: 9, address: Address::default() };
        let mut bytes = hello.encode();
        assert_eq!(Packet::decode(&bytes), Packet::Hello(hello));
        assert_eq!(Packet::decode(&bytes[..HELLO_LEN - 1]), Packet::Nonsense);
        bytes[4] = 2;
        assert_eq!(Packet::decode(&bytes), Packet::OtherVersion(2));
    }
}
