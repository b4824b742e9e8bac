//! An endpoint's address, its native and string forms, and the identity that all its forms share.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6},
};

use super::{Result, Secret, refuse};

pub const NATIVE_LEN: usize = crate::sys::FI_WEFT_ADDR_SIZE as usize;
const MAGIC: [u8; 2] = *b"Wf";
const VERSION: u8 = 2;
const HAS_IPV4: u8 = 1;
const HAS_IPV6: u8 = 2;
const HAS_RDMA: u8 = 4;
/// The IP address is in fe80::/64, and has its scope in place of the second four bytes, which are zero.
const HAS_SCOPE: u8 = 8;
const HAS_TCP: u8 = 16;
/// The TCP listener has an IPv4 socket of its own, in the six bytes that an IPv4 address leaves zero at its start.
const HAS_TCP_APART: u8 = 32;
const LISTENERS: u8 = HAS_RDMA | HAS_TCP | HAS_TCP_APART;
const LINK_LOCAL: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];
/// The compact form is the native one without its magic, its version and the second half of the IP address.
const COMPACT_AT: usize = 3;
pub const COMPACT_LEN: usize = NATIVE_LEN - COMPACT_AT - 8;

/// Where shared memory can reach: one booted kernel, and in it one network namespace or socket directory.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Place {
    pub host: u64,
    pub space: u32,
}

impl Place {
    /// Folds both numbers to what an address has room for: 48 bits and 24.
    pub fn new(host: u64, space: u64) -> Self {
        Self { host: (host ^ host >> 48) % (1 << 48), space: ((space ^ space >> 24 ^ space >> 48) % (1 << 24)) as u32 }
    }
}

/// Where an endpoint listens for TCP.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum TcpPort {
    #[default]
    None,
    AtSocket,
    /// Only beside an RDMA listener at an IPv4 socket.
    Apart(SocketAddrV4),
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
    pub tcp: TcpPort,
    /// What those listeners want proved. It is no part of the identity, and `Display` leaves it out.
    pub secret: Secret,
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

    /// The port that it names, or 0 if that is left open.
    pub fn port(&self) -> u16 {
        self.socket.map(|socket| socket.port()).filter(|&port| port != 0).or(self.local.try_into().ok()).unwrap_or(0)
    }

    pub fn tcp_socket(&self) -> Option<SocketAddr> {
        match self.tcp {
            TcpPort::None => None,
            TcpPort::AtSocket => self.socket,
            TcpPort::Apart(socket) => Some(socket.into()),
        }
    }

    /// Whether anything listens for other hosts.
    pub fn has_listener(&self) -> bool {
        self.rdma || self.tcp != TcpPort::None
    }

    /// Whether shared memory can reach it from `here`.
    pub fn is_near(&self, here: Place) -> bool {
        self.local != 0 && self.place == here
    }

    pub fn identity(&self, here: Place) -> Identity {
        match self.socket {
            Some(socket) if !self.is_near(here) && (self.has_listener() || self.local == 0) => {
                Identity::Remote { ip: socket.ip().to_canonical(), port: socket.port(), context: self.context }
            }
            _ => Identity::Local { place: self.place, name: self.local, context: self.context },
        }
    }

    pub fn to_native(self) -> [u8; NATIVE_LEN] {
        let (mut flags, mut ip, scope) = match self.socket {
            None => (0, [0; 16], 0),
            Some(SocketAddr::V4(socket)) => (HAS_IPV4, socket.ip().to_ipv6_mapped().octets(), 0),
            Some(SocketAddr::V6(socket)) => (HAS_IPV6, socket.ip().octets(), socket.scope_id()),
        };
        if scope != 0 && ip.starts_with(&LINK_LOCAL) {
            flags |= HAS_SCOPE;
            ip[4..8].copy_from_slice(&scope.to_le_bytes());
        }
        match self.tcp {
            TcpPort::Apart(socket) if flags == HAS_IPV4 => {
                flags |= HAS_TCP_APART;
                ip[..4].copy_from_slice(&socket.ip().octets());
                ip[4..6].copy_from_slice(&socket.port().to_le_bytes());
            }
            TcpPort::AtSocket => flags |= HAS_TCP,
            _ => {}
        }
        let mut bytes = [0; NATIVE_LEN];
        bytes[..2].copy_from_slice(&MAGIC);
        bytes[2..5].copy_from_slice(&[VERSION, flags | if self.rdma { HAS_RDMA } else { 0 }, self.context]);
        bytes[5..7].copy_from_slice(&self.socket.map_or(0, |socket| socket.port()).to_le_bytes());
        bytes[7..13].copy_from_slice(&self.place.host.to_le_bytes()[..6]);
        bytes[13..16].copy_from_slice(&self.place.space.to_le_bytes()[..3]);
        bytes[16..24].copy_from_slice(&self.local.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.secret.0.to_le_bytes());
        bytes[32..].copy_from_slice(&ip);
        bytes
    }

    pub fn from_native(bytes: &[u8]) -> Result<Self> {
        let Some(bytes) = bytes.first_chunk::<NATIVE_LEN>().filter(|bytes| bytes[..2] == MAGIC) else {
            return Err(refuse!(FI_EINVAL, "this is not a Weft address; take it from fi_getname or fi_getinfo"));
        };
        check_version(bytes[2])?;
        Self::from_fields(bytes).ok_or_else(|| refuse!(FI_EINVAL, "the Weft address is damaged"))
    }

    /// As [`Self::from_native`], for bytes that may be a stranger's and are worth no warning.
    pub fn from_own_native(bytes: &[u8; NATIVE_LEN]) -> Option<Self> {
        Self::from_fields(bytes).filter(|_| bytes[..2] == MAGIC && bytes[2] == VERSION)
    }

    fn from_fields(bytes: &[u8; NATIVE_LEN]) -> Option<Self> {
        let number = |at: usize, len| bytes[at..at + len].iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
        let (mut ip, port, rdma) = (*bytes.last_chunk::<16>()?, number(5, 2) as u16, bytes[3] & HAS_RDMA != 0);
        let tcp = match bytes[3] & (HAS_TCP | HAS_TCP_APART) {
            0 => TcpPort::None,
            HAS_TCP => TcpPort::AtSocket,
            _ if bytes[3] != HAS_IPV4 | HAS_RDMA | HAS_TCP_APART => return None,
            _ => {
                ip[..6].fill(0);
                TcpPort::Apart(SocketAddrV4::new((*bytes[32..].first_chunk::<4>()?).into(), number(36, 2) as u16))
            }
        };
        let socket = match bytes[3] & !LISTENERS {
            0 if bytes[3] == 0 => None,
            HAS_IPV4 => Some((Ipv6Addr::from(ip).to_ipv4_mapped()?, port).into()),
            HAS_IPV6 => Some((ip, port).into()),
            flags if flags == HAS_IPV6 | HAS_SCOPE && ip[..4] == LINK_LOCAL[..4] => {
                ip[..8].copy_from_slice(&LINK_LOCAL);
                Some(SocketAddrV6::new(ip.into(), port, 0, number(36, 4) as u32).into())
            }
            _ => return None,
        };
        let place = Place { host: number(7, 6), space: number(13, 3) as u32 };
        Some(Self { place, local: number(16, 8), context: bytes[4], socket, rdma, tcp, secret: Secret(number(24, 8)) })
    }

    /// The form for a reader that knows the IP address.
    pub fn to_compact(self) -> [u8; COMPACT_LEN] {
        let native = self.to_native();
        std::array::from_fn(|index| native[COMPACT_AT + index])
    }

    /// `None` unless the bytes are those of an address at `ip`.
    pub fn from_compact(bytes: &[u8; COMPACT_LEN], ip: IpAddr) -> Option<Self> {
        let mut native = [0; NATIVE_LEN];
        native[32..].copy_from_slice(&ip_octets(ip));
        native[COMPACT_AT..][..COMPACT_LEN].copy_from_slice(bytes);
        Self::from_fields(&native).filter(|it| it.socket.is_some_and(|socket| ip_octets(socket.ip()) == ip_octets(ip)))
    }

    /// What `Display` writes, and the secret. This is a name for peers, and never for a log.
    pub fn to_text_with_secret(self) -> String {
        match self.secret {
            Secret::NONE => self.to_string(),
            Secret(secret) => self.to_string().replacen('@', &format!(".{secret:016x}@"), 1),
        }
    }

    /// Reads either text, or gives `None` for text of another shape.
    pub fn from_text(text: &str) -> Option<Result<Self>> {
        let (near, listeners) = text.split_once('@').map_or((text, None), |(near, rest)| (near, Some(rest)));
        let (socket, rdma, tcp) = match listeners.map(|text| text.split_once('+').unwrap_or((text, "rdma"))) {
            None => (None, false, TcpPort::None),
            Some((socket, "rdma")) => (Some(socket.parse().ok()?), true, TcpPort::None),
            Some((socket, kind @ ("tcp" | "both"))) => (Some(socket.parse().ok()?), kind == "both", TcpPort::AtSocket),
            Some((socket, apart)) => {
                (Some(SocketAddr::V4(socket.parse().ok()?)), true, TcpPort::Apart(apart.parse().ok()?))
            }
        };
        let mut fields = near.split('.');
        let number = |field: &str, digits| u64::from_str_radix(field, 16).ok().filter(|_| field.len() == digits);
        let mut next = |digits| number(fields.next()?, digits);
        let (version, host, space, local, context) = (next(1)?, next(16)?, next(8)?, next(16)?, next(2)?);
        let secret = Secret(fields.next().map_or(Some(0), |field| socket.and(number(field, 16)))?);
        let place = Place::new(host, space);
        let address = Self { place, local, context: context as u8, socket, rdma, tcp, secret };
        fields.next().is_none().then(|| check_version(version as u8).map(|()| address))
    }
}

/// An IP address of either version as one of IPv6.
pub fn ip_octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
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
    /// Without a listener the length is fixed, which MPICH needs of string addresses.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { place: Place { host, space }, local, context, .. } = self;
        write!(out, "{VERSION:x}.{host:016x}.{space:08x}.{local:016x}.{context:02x}")?;
        match (self.socket.filter(|_| self.has_listener()), self.tcp) {
            (None, _) => Ok(()),
            (Some(socket), TcpPort::None) => write!(out, "@{socket}"),
            (Some(socket), TcpPort::AtSocket) => write!(out, "@{socket}+{}", if self.rdma { "both" } else { "tcp" }),
            (Some(socket), TcpPort::Apart(apart)) => write!(out, "@{socket}+{apart}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::Error;

    fn address() -> impl Strategy<Value = Address> {
        let link_local = any::<(u64, u16, u32)>().prop_map(|(low, port, scope)| {
            Some(SocketAddrV6::new((0xfe80 << 112 | u128::from(low)).into(), port, 0, scope).into())
        });
        let socket = prop_oneof![any::<Option<(IpAddr, u16)>>().prop_map(|it| it.map(SocketAddr::from)), link_local];
        let listeners = (0..4, any::<SocketAddrV4>());
        (any::<(u64, u64, u64, u8, u64)>(), socket, listeners).prop_map(|(numbers, socket, (kind, apart))| {
            let (host, space, local, context, secret) = numbers;
            let (rdma, tcp) = match (socket, kind) {
                (None, _) => (false, TcpPort::None),
                (Some(SocketAddr::V4(_)), 0) => (true, TcpPort::Apart(apart)),
                (_, 1) => (true, TcpPort::None),
                _ => (kind == 2, TcpPort::AtSocket),
            };
            let secret = Secret(socket.map_or(0, |_| secret));
            Address { place: Place::new(host, space), local, context, socket, rdma, tcp, secret }
        })
    }

    proptest! {
        #[test]
        fn every_form_gives_back_the_address(address in address()) {
            prop_assert_eq!(Address::from_native(&address.to_native()), Ok(address));
            prop_assert_eq!(Address::from_text(&address.to_text_with_secret()), Some(Ok(address)));
            if let Some(socket) = address.socket {
                prop_assert_eq!(Address::from_compact(&address.to_compact(), socket.ip()), Some(address));
            }
        }

        #[test]
        fn the_secret_is_neither_shown_nor_part_of_the_identity(address in address()) {
            let other = Address { secret: Secret(address.secret.0.reverse_bits()), ..address };
            prop_assert_eq!(format!("{address} {address:?}"), format!("{other} {other:?}"));
            prop_assert_eq!(address.identity(Place::default()), other.identity(Place::default()));
        }
    }

    #[test]
    fn another_version_is_refused() {
        let mut bytes = Address::default().to_native();
        bytes[2] += 1;
        assert_eq!(Address::from_native(&bytes), Err(Error::FI_EINVAL));
        assert_eq!(
            Address::from_text(&Address::default().to_string().replacen('2', "1", 1)),
            Some(Err(Error::FI_EINVAL))
        );
    }
}
