//! What the two ends of a link tell each other about RDMA. A note goes in a frame of its own, ahead of later records.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::{
    base::{Flags, RegionExtent},
    transport::verbs::device::RemoteMemory,
};

pub const RAILS: usize = 2;

pub type NoteWords = [u64; 8];

bitflags::bitflags! {
    /// What an endpoint says of itself.
    #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
    pub struct RdmaTraits: u8 {
        /// Its regions may be accessed without its engine.
        const ONE_SIDED = 1;
        /// Its keys hold the device's.
        const PROVIDER_KEYS = 2;
        const SECOND_RAIL = 4;
    }
}

/// How one end's queue pair on a rail is reached.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Contact {
    /// It has not needed one yet.
    Idle,
    /// It cannot have one.
    Unavailable,
    /// A sibling of the link's queue pair, with this number.
    Sibling(u32),
    /// It connects through rdma_cm, once it knows where to.
    Dialler,
    /// It accepts a request that has this ticket.
    Listener(SocketAddr, [u64; 2]),
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Announcement {
    pub traits: RdmaTraits,
    pub rail: usize,
    pub generation: u32,
    pub contact: Contact,
    /// Its queue pair serves requests.
    pub is_ready: bool,
    /// A byte that may be read on this rail.
    pub probe: RemoteMemory,
}

/// A region as the device serves it. The extent's `address` is the device's for the first byte.
#[derive(Clone, Copy)]
pub struct ExposedRegion {
    pub extent: RegionExtent,
    pub keys: [Option<u32>; RAILS],
}

#[derive(Clone, Copy)]
pub enum Note {
    Announcement(Announcement),
    /// Asks how the device reaches the region with this key.
    Question(u64),
    /// `None` if only the engine does.
    Answer(u64, Option<ExposedRegion>),
    /// The region of an earlier answer has been closed.
    Closed(u64),
}

impl Note {
    pub fn encode(self) -> NoteWords {
        match self {
            Self::Announcement(Announcement { traits, rail, generation, contact, is_ready, probe }) => {
                let (way, number, ip, [first, second]) = match contact {
                    Contact::Idle => (0, 0, 0, [0; 2]),
                    Contact::Unavailable => (1, 0, 0, [0; 2]),
                    Contact::Sibling(number) => (2, number, 0, [0; 2]),
                    Contact::Dialler => (3, 0, 0, [0; 2]),
                    Contact::Listener(socket, ticket) => {
                        let ip = match socket.ip() {
                            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                            IpAddr::V6(ip) => ip,
                        };
                        (4, socket.port().into(), ip.to_bits(), ticket)
                    }
                };
                let head = u64::from_le_bytes([0, traits.bits(), rail as u8, way, is_ready.into(), 0, 0, 0]);
                let [numbers, key] = [u64::from(generation) << 32 | u64::from(number), probe.key.into()];
                [head, numbers, probe.address, key, (ip >> 64) as u64, ip as u64, first, second]
            }
            Self::Question(key) => [1, key, 0, 0, 0, 0, 0, 0],
            Self::Answer(key, None) => [2, key, 0, 0, 0, 0, 0, 0],
            Self::Answer(
                key,
                Some(ExposedRegion { extent: RegionExtent { base, len, address, access, .. }, keys }),
            ) => {
                let [first, second] = keys.map(|key| key.map_or(u64::MAX, u64::from));
                [3, key, base, len, address, access.bits(), first, second]
            }
            Self::Closed(key) => [4, key, 0, 0, 0, 0, 0, 0],
        }
    }

    pub fn decode(words: NoteWords) -> Option<Self> {
        let ([kind, traits, rail, way, is_ready, ..], key) = (words[0].to_le_bytes(), words[1]);
        Some(match kind {
            0 if usize::from(rail) < RAILS => {
                let [_, numbers, address, probe_key, high, low, first, second] = words;
                let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical();
                let contact = match way {
                    0 => Contact::Idle,
                    1 => Contact::Unavailable,
                    2 => Contact::Sibling(numbers as u32),
                    3 => Contact::Dialler,
                    4 => Contact::Listener(SocketAddr::new(ip, numbers as u16), [first, second]),
                    _ => return None,
                };
                Self::Announcement(Announcement {
                    traits: RdmaTraits::from_bits(traits)?,
                    rail: rail.into(),
                    generation: (numbers >> 32) as u32,
                    contact,
                    is_ready: is_ready != 0,
                    probe: RemoteMemory { address, key: probe_key as u32 },
                })
            }
            1 => Self::Question(key),
            2 => Self::Answer(key, None),
            3 => {
                let [.., base, len, address, access, first, second] = words;
                let extent = RegionExtent { key, base, len, address, access: Flags::from_bits_retain(access) };
                let keys = [Some(u32::try_from(first).ok()?), u32::try_from(second).ok()];
                Self::Answer(key, Some(ExposedRegion { extent, keys }))
            }
            4 => Self::Closed(key),
            _ => return None,
        })
    }
}

/// Whatever is understood has to survive being written and read again.
#[cfg(test)]
pub fn fuzz(words: NoteWords) {
    if let Some(written) = Note::decode(words).map(Note::encode) {
        assert_eq!(Note::decode(written).map(Note::encode), Some(written));
    }
}
