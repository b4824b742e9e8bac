//! An endpoint's address, its native and string forms, and the identity that all its forms share.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6},
};

use super::{Result, refuse};

/// `addr_format` of the native form: provider-specific, and then "W".
pub const NATIVE_FORMAT: u32 = 1 << 31 | 0x57;
pub const NATIVE_LEN: usize = 48;
const MAGIC: [u8; 2] = *b"Wf";
const VERSION: u8 = 1;
const HAS_IPV4: u8 = 1;
const HAS_IPV6: u8 = 2;
const HAS_RDMA: u8 = 4;

/// Where shared memory can reach: one booted kernel, and in it one network namespace or socket directory.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Place {
    pub host: u64,
    pub space: u32,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Address {
    pub place: Place,
    /// The shared-memory name: a port, or a token with its top bit set. Zero for none, or not chosen yet.
    pub local: u64,
    /// Tells apart the contexts of a scalable endpoint.
    pub context: u8,
    pub socket: Option<SocketAddr>,
    /// Whether an RDMA listener is at `socket`.
    pub rdma: bool,
}

/// What makes two addresses the same peer, as seen from one place.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Identity {
    Local { place: Place, name: u64, context: u8 },
    Remote { ip: IpAddr, port: u16, context: u8 },
}

/// A hash that is the same in every process and release (FNV-1a), since names are made from it.
pub fn stable_hash(bytes: &[u8]) -> u64 {
    extend_hash(0xcbf2_9ce4_8422_2325, bytes)
}

/// The hash of a longer text. Its low bits depend only on the low bits of `hash`.
fn extend_hash(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// A shared-memory name that cannot be taken for a port.
pub fn token(bits: u64) -> u64 {
    bits | 1 << 63
}

/// In `local`, marks the LID and the number of a datagram queue pair.
const QUEUE_PAIR: u64 = 1 << 62;
/// In `local`, marks a name prefix. The bits below it are those of the prefix's hash.
const PREFIX: u64 = 1 << 61;

impl Address {
    /// A shared-memory endpoint that the application names as it likes.
    pub fn named(place: Place, name: &str) -> Self {
        Self::prefix(place, name).fixed()
    }

    /// A source address that stands for many names: each endpoint that is opened with it gets a suffix.
    pub fn prefix(place: Place, name: &str) -> Self {
        Self { place, local: PREFIX | (stable_hash(name.as_bytes()) % PREFIX), ..Self::default() }
    }

    pub fn is_prefix(&self) -> bool {
        self.local / PREFIX == 1
    }

    /// The name that a prefix and a suffix spell. Any other address stays as it is.
    pub fn with_suffix(self, suffix: &str) -> Self {
        match self.is_prefix() {
            true => Self { local: token(extend_hash(self.local, suffix.as_bytes()) % PREFIX), ..self },
            false => self,
        }
    }

    /// Takes a prefix for a whole name.
    pub fn fixed(self) -> Self {
        self.with_suffix("")
    }

    /// A datagram endpoint of an RDMA device.
    pub fn of_queue_pair(socket: Option<SocketAddr>, number: u32, lid: u16) -> Self {
        Self { local: QUEUE_PAIR | u64::from(lid) << 32 | u64::from(number), socket, rdma: true, ..Self::default() }
    }

    pub fn queue_pair(&self) -> Option<(u32, u16)> {
        (self.local >> 48 == QUEUE_PAIR >> 48).then_some((self.local as u32, (self.local >> 32) as u16))
    }

    /// Whether shared memory can reach it from `here`.
    pub fn is_near(&self, here: Place) -> bool {
        self.local != 0 && self.place == here
    }

    pub fn identity(&self, here: Place) -> Identity {
        match self.socket {
            Some(socket) if !self.is_near(here) && (self.rdma || self.local == 0) => {
                Identity::Remote { ip: socket.ip().to_canonical(), port: socket.port(), context: self.context }
            }
            _ => Identity::Local { place: self.place, name: self.local, context: self.context },
        }
    }

    pub fn to_native(self) -> [u8; NATIVE_LEN] {
        let (family, ip, scope) = match self.socket {
            None => (0, Ipv6Addr::UNSPECIFIED, 0),
            Some(SocketAddr::V4(socket)) => (HAS_IPV4, socket.ip().to_ipv6_mapped(), 0),
            Some(SocketAddr::V6(socket)) => (HAS_IPV6, *socket.ip(), socket.scope_id()),
        };
        let mut bytes = [0; NATIVE_LEN];
        bytes[..2].copy_from_slice(&MAGIC);
        bytes[2..5].copy_from_slice(&[VERSION, family | if self.rdma { HAS_RDMA } else { 0 }, self.context]);
        bytes[6..8].copy_from_slice(&self.socket.map_or(0, |socket| socket.port()).to_le_bytes());
        bytes[8..16].copy_from_slice(&self.place.host.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.local.to_le_bytes());
        bytes[24..28].copy_from_slice(&self.place.space.to_le_bytes());
        bytes[28..32].copy_from_slice(&scope.to_le_bytes());
        bytes[32..].copy_from_slice(&ip.octets());
        bytes
    }

    pub fn from_native(bytes: &[u8]) -> Result<Self> {
        let Some(bytes) = bytes.first_chunk::<NATIVE_LEN>().filter(|bytes| bytes[..2] == MAGIC) else {
            return Err(refuse!(FI_EINVAL, "this is not a Weft address; take it from fi_getname or fi_getinfo"));
        };
        check_version(bytes[2])?;
        fn field<const N: usize>(bytes: &[u8; NATIVE_LEN], at: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[at + index])
        }
        let (ip, port) = (Ipv6Addr::from(field::<16>(bytes, 32)), u16::from_le_bytes(field(bytes, 6)));
        let rdma = bytes[3] & HAS_RDMA != 0;
        let socket = match (bytes[3] & !HAS_RDMA, ip.to_ipv4_mapped()) {
            (0, _) if !rdma => None,
            (HAS_IPV4, Some(ip)) => Some((ip, port).into()),
            (HAS_IPV6, _) => Some(SocketAddrV6::new(ip, port, 0, u32::from_le_bytes(field(bytes, 28))).into()),
            _ => return Err(refuse!(FI_EINVAL, "the Weft address is damaged")),
        };
        let place = Place { host: u64::from_le_bytes(field(bytes, 8)), space: u32::from_le_bytes(field(bytes, 24)) };
        Ok(Self { place, local: u64::from_le_bytes(field(bytes, 16)), context: bytes[4], socket, rdma })
    }

    /// Reads what `Display` wrote, or gives `None` for text of another shape.
    pub fn from_text(text: &str) -> Option<Result<Self>> {
        let (near, socket) = match text.split_once('@') {
            Some((near, socket)) => (near, Some(socket.parse().ok()?)),
            None => (text, None),
        };
        let mut fields = near.split('.');
        let mut next = |digits| {
            let field = fields.next().filter(|field| field.len() == digits)?;
            u64::from_str_radix(field, 16).ok()
        };
        let (version, host, space, local, context) = (next(1)?, next(16)?, next(8)?, next(16)?, next(2)?);
        let place = Place { host, space: space as u32 };
        let address = Self { place, local, context: context as u8, socket, rdma: socket.is_some() };
        fields.next().is_none().then(|| check_version(version as u8).map(|()| address))
    }
}

fn check_version(version: u8) -> Result {
    if version == VERSION {
        return Ok(());
    }
    Err(refuse!(
        FI_EINVAL,
        "the address has version {version} and this Weft reads {VERSION}; use one release on both sides"
    ))
}

impl fmt::Display for Address {
    /// Without an RDMA part the length is fixed, which MPICH needs of string addresses.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { place: Place { host, space }, local, context, .. } = self;
        write!(out, "{VERSION:x}.{host:016x}.{space:08x}.{local:016x}.{context:02x}")?;
        self.socket.filter(|_| self.rdma).map_or(Ok(()), |socket| write!(out, "@{socket}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::Error;

    fn address() -> impl Strategy<Value = Address> {
        any::<(u64, u32, u64, u8, Option<(IpAddr, u16)>)>().prop_map(|(host, space, local, context, socket)| Address {
            place: Place { host, space },
            local,
            context,
            socket: socket.map(SocketAddr::from),
            rdma: socket.is_some(),
        })
    }

    proptest! {
        #[test]
        fn both_forms_give_back_the_address(address in address()) {
            prop_assert_eq!(Address::from_native(&address.to_native()), Ok(address));
            prop_assert_eq!(Address::from_text(&address.to_string()), Some(Ok(address)));
        }
    }

    #[test]
    fn another_version_is_refused() {
        let mut bytes = Address::default().to_native();
        bytes[2] += 1;
        assert_eq!(Address::from_native(&bytes), Err(Error::FI_EINVAL));
        assert_eq!(
            Address::from_text(&Address::default().to_string().replacen('1', "2", 1)),
            Some(Err(Error::FI_EINVAL))
        );
    }
}
