//! Addresses as applications spell them: bytes in each format, and node and service.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::Refusal;
use crate::{
    base::{Address, Error, Format, Place, Profile, Result, Settings, TcpPort, address::ip_octets, refuse, refuse_if},
    os::host,
};

pub const IPV4_LEN: usize = size_of::<libc::sockaddr_in>();
pub const IPV6_LEN: usize = size_of::<libc::sockaddr_in6>();
/// `FI_ADDR_IB_UD`: a GID, a queue pair's number, a LID, a partition key, a port number, a service level and padding.
pub const QUEUE_PAIR_LEN: usize = 32;
/// The suffixes that are tried for one endpoint. Other processes may have taken some.
const SUFFIX_ATTEMPTS: usize = 1 << 16;
const DEFAULT_PARTITION: u16 = 0xffff;
pub const IPV4_FAMILY: [u8; 2] = (libc::AF_INET as u16).to_ne_bytes();
pub const IPV6_FAMILY: [u8; 2] = (libc::AF_INET6 as u16).to_ne_bytes();

pub fn here(settings: &Settings) -> Place {
    host::place(settings.socket_dir.as_deref())
}

/// On this host, a port is also a shared-memory name.
fn from_socket(socket: SocketAddr, settings: &Settings) -> Result<Address> {
    let tcp = if settings.has_tcp() { TcpPort::AtSocket } else { TcpPort::None };
    let far = Address { socket: Some(socket), rdma: true, tcp, ..Address::default() };
    if !host::is_own(socket)? {
        return Ok(far);
    }
    let ip = socket.ip().to_canonical();
    let local = if settings.has_shm() { socket.port().into() } else { 0 };
    let is_verbs_alone = !settings.has_shm() && !settings.has_tcp();
    let rdma = is_verbs_alone || settings.has_verbs() && !ip.is_loopback() && !ip.is_unspecified();
    Ok(Address { place: here(settings), local, rdma, ..far })
}

/// Opens something at a source address. A prefix gets `:UID:INDEX` after it, as in fi_shm(7), with the process's next
/// index whose name is free.
pub fn open_at<T>(source: Address, mut open: impl FnMut(Address) -> Result<T>) -> Result<T> {
    static NEXT_INDEX: AtomicU64 = AtomicU64::new(0);
    let mut attempts = if source.is_prefix() { SUFFIX_ATTEMPTS } else { 1 };
    loop {
        let suffix =
            source.is_prefix().then(|| format!(":{}:{}", nix::unistd::getuid(), NEXT_INDEX.fetch_add(1, Relaxed)));
        attempts -= 1;
        match open(source.with_suffix(&suffix.unwrap_or_default())) {
            Err(Error::FI_EADDRINUSE) if attempts > 0 => {}
            opened => return opened,
        }
    }
}

fn from_text(text: &str, settings: &Settings) -> Result<Address> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
    if scheme.starts_with("fi_sockaddr") {
        let socket = rest.split(['/', '?']).next().and_then(|socket| socket.parse().ok());
        let socket = socket.ok_or_else(|| refuse!(FI_EINVAL, "{text:?} does not hold an IP address and a port"))?;
        return from_socket(socket, settings);
    }
    refuse_if!(rest.is_empty(), FI_EINVAL, "the address {text:?} names nothing");
    let free_name = if scheme == "fi_shm" { Address::prefix } else { Address::named };
    Address::from_text(rest).unwrap_or_else(|| Ok(free_name(here(settings), rest)))
}

fn decode_socket(format: Format, bytes: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    match *bytes.first_chunk()? {
        IPV4_FAMILY if format != Format::SocketV6 => Some((*bytes.get(4..IPV4_LEN)?.first_chunk::<4>()?, port).into()),
        IPV6_FAMILY if format != Format::SocketV4 => {
            let (ip, scope) = bytes.get(8..)?.split_first_chunk::<16>()?;
            Some(SocketAddrV6::new((*ip).into(), port, 0, u32::from_ne_bytes(*scope.first_chunk()?)).into())
        }
        _ => None,
    }
}

/// Without a queue pair's number, the GID and the port number are a socket address.
fn decode_queue_pair(bytes: &[u8], settings: &Settings) -> Option<Result<Address>> {
    let (gid, rest) = bytes.get(..QUEUE_PAIR_LEN)?.split_first_chunk::<16>()?;
    let (number, rest) = rest.split_first_chunk()?;
    let [lid, service] = [0, 4].map(|at| u16::from_ne_bytes([rest[at], rest[at + 1]]));
    let socket = (Ipv6Addr::from(*gid).to_canonical(), service).into();
    match u32::from_ne_bytes(*number) {
        0 => (service != 0 || *gid != [0; 16]).then(|| from_socket(socket, settings)),
        number => Some(Ok(Address::of_queue_pair(Some(socket), number, lid))),
    }
}

pub fn decode(format: Format, bytes: &[u8], settings: &Settings) -> Result<Address> {
    decode_source(format, bytes, settings).map(Address::fixed)
}

/// As [`decode`], but the result may be a prefix.
pub fn decode_source(format: Format, bytes: &[u8], settings: &Settings) -> Result<Address> {
    match format {
        Format::Native => Address::from_native(bytes),
        Format::QueuePair => decode_queue_pair(bytes, settings)
            .ok_or_else(|| refuse!(FI_EINVAL, "the address is not one in the format FI_ADDR_IB_UD"))?,
        Format::Text => {
            let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
            from_text(&String::from_utf8_lossy(text), settings)
        }
        _ => decode_socket(format, bytes)
            .map(|socket| from_socket(socket, settings))
            .ok_or_else(|| refuse!(FI_EINVAL, "the address's family or length is not that of the format {format:?}"))?,
    }
}

/// The format of an address that came without one.
pub fn guess_format(bytes: &[u8]) -> Format {
    match bytes.first_chunk() {
        Some(&IPV4_FAMILY | &IPV6_FAMILY) => Format::Socket,
        _ if bytes.windows(3).any(|window| window == b"://") => Format::Text,
        _ => Format::Native,
    }
}

/// The address as a socket address of the format's family. Shared memory alone is at the loopback address.
fn to_socket(format: Format, address: &Address) -> SocketAddr {
    let port = address.socket.map_or(u16::try_from(address.local).unwrap_or(0), |socket| socket.port());
    match (format, address.socket) {
        (Format::SocketV6, Some(SocketAddr::V4(socket))) => (socket.ip().to_ipv6_mapped(), port).into(),
        (Format::SocketV6, None) => (Ipv6Addr::LOCALHOST, port).into(),
        (Format::SocketV4, Some(SocketAddr::V6(socket))) => {
            (socket.ip().to_ipv4_mapped().unwrap_or(Ipv4Addr::LOCALHOST), port).into()
        }
        (_, socket) => socket.unwrap_or((Ipv4Addr::LOCALHOST, port).into()),
    }
}

/// What `fi_av_straddr` prints. It is accepted as a node, and as a string address. Programs log it, so it has no secret.
pub fn text(format: Format, address: &Address, profile: &Profile) -> String {
    match to_socket(format, address) {
        socket if format.is_socket() => format!("fi_sockaddr_in{}://{socket}", if socket.is_ipv6() { "6" } else { "" }),
        _ => format!("{}://{address}", profile.scheme),
    }
}

/// The bytes that an application sees. A string has its NUL.
pub fn encode(format: Format, address: &Address, profile: &Profile) -> Vec<u8> {
    let socket = to_socket(format, address);
    let port = socket.port().to_be_bytes();
    match (format, socket) {
        (Format::Native, _) => address.to_native().into(),
        (Format::Text, _) => format!("{}://{}\0", profile.scheme, address.to_text_with_secret()).into(),
        (Format::QueuePair, _) => {
            let (number, lid) = address.queue_pair().unwrap_or_default();
            let rest = [lid, DEFAULT_PARTITION, socket.port(), 0, 0, 0].map(u16::to_ne_bytes);
            [&ip_octets(socket.ip())[..], &number.to_ne_bytes(), rest.as_flattened()].concat()
        }
        (_, SocketAddr::V4(socket)) => [&IPV4_FAMILY[..], &port, &socket.ip().octets(), &[0; 8]].concat(),
        (_, SocketAddr::V6(socket)) => {
            [&IPV6_FAMILY[..], &port, &[0; 4], &socket.ip().octets(), &socket.scope_id().to_ne_bytes()].concat()
        }
    }
}

/// Finds a node's address, in the format's family if it has both. No node is the wildcard address.
fn find_host(node: Option<&str>, format: Format, numeric: bool) -> Option<SocketAddr> {
    let wants_ipv6 = format == Format::SocketV6;
    let node = node.unwrap_or(if wants_ipv6 { "::" } else { "0.0.0.0" });
    if numeric {
        node.split('%').next()?.parse::<IpAddr>().ok()?;
    }
    (node, 0).to_socket_addrs().ok()?.min_by_key(|socket| socket.is_ipv6() != wants_ipv6)
}

/// With `numeric`, no name service is asked. The result may be a prefix.
pub(super) fn look_up(
    node: Option<&str>,
    service: Option<&str>,
    format: Format,
    numeric: bool,
    settings: &Settings,
) -> Result<Address, Refusal> {
    if let Some(text) = node.filter(|node| node.contains("://")) {
        let address = from_text(text, settings).ok().filter(|_| service.is_none());
        // The text may hold a secret.
        return address.ok_or_else(|| "node: it is malformed, or is a whole address and has a service".into());
    }
    let (profile, name) = (settings.profile, node.unwrap_or_default());
    match (find_host(node, format, numeric), service.map_or(Ok(0), |service| service.parse().or(Err(service)))) {
        (Some(mut socket), Ok(port)) => {
            socket.set_port(port);
            from_socket(socket, settings).map_err(|error| error.to_string())
        }
        (Some(socket), Err(service)) if settings.has_shm() && host::is_own(socket) == Ok(true) => {
            Ok(Address::named(here(settings), service))
        }
        (Some(_), Err(service)) => Err(format!("service: {service:?} is not a port number")),
        (None, _) => match service {
            // Other providers may know the node, so it is taken for a free name only where those are expected.
            None if settings.has_shm() && format == Format::Text => Ok(Address::prefix(here(settings), name)),
            Some(service) if profile.takes_any_node => Ok(Address::named(here(settings), &format!("{name}:{service}"))),
            _ => Err(format!("node: {name:?} has no IP address")),
        },
    }
}

/// The peer at a node and service, of which one may be missing.
pub fn resolve(node: Option<&str>, service: Option<&str>, settings: &Settings) -> Result<Address> {
    look_up(node, service, Format::preferred(settings), false, settings)
        .map(Address::fixed)
        .map_err(|refusal| refuse!(FI_EADDRNOTAVAIL, "{refusal}"))
}

/// The node or service `step` places after `first` in a symmetric range: the next IP addresses, or the same name
/// with a higher number at its end.
pub fn successor(first: &str, step: usize) -> Result<String> {
    let (name, digits) = first.split_at(first.trim_end_matches(|letter: char| letter.is_ascii_digit()).len());
    let next = match first.parse() {
        _ if step == 0 => Some(first.into()),
        Ok(IpAddr::V4(ip)) => u32::try_from(ip.to_bits() as usize + step).ok().map(|ip| Ipv4Addr::from(ip).to_string()),
        Ok(IpAddr::V6(ip)) => ip.to_bits().checked_add(step as u128).map(|ip| Ipv6Addr::from(ip).to_string()),
        Err(_) => digits
            .parse::<usize>()
            .ok()
            .and_then(|number| number.checked_add(step))
            .map(|number| format!("{name}{number:0width$}", width = digits.len())),
    };
    next.ok_or_else(|| refuse!(FI_EINVAL, "a range cannot be counted from {first:?}: it needs a number at its end"))
}

/// Whatever is understood has to survive being written and read again. Nothing here asks the system about a host.
#[cfg(test)]
pub fn fuzz(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(address) = Address::from_native(bytes) {
        assert_eq!(Address::from_native(&encode(Format::Native, &address, &Profile::SHM)), Ok(address));
    }
    if let Some(Ok(address)) = Address::from_text(&text) {
        assert_eq!(Address::from_text(&address.to_text_with_secret()), Some(Ok(address)));
    }
    for format in [guess_format(bytes), Format::SocketV4, Format::SocketV6].into_iter().filter(|form| form.is_socket())
    {
        let Some(socket) = decode_socket(format, bytes) else { continue };
        let address = Address { socket: Some(socket), ..Address::default() };
        assert_eq!(decode_socket(format, &encode(format, &address, &Profile::SHM)), Some(socket));
    }
    assert!(successor(&text, 1).is_err() || successor(&text, 1) != successor(&text, 2));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings() -> Settings {
        Settings::read(&Profile::SHM, |_| None)
    }

    #[test]
    fn every_spelling_of_a_local_port_is_one_peer() {
        let settings = settings();
        let identity = |address: Result<Address>| address.unwrap().identity(here(&settings));
        let address = resolve(Some("127.0.0.1"), Some("4000"), &settings).unwrap();
        assert_eq!(address.local, 4000);
        let expected = identity(Ok(address));
        assert_eq!(identity(resolve(None, Some("4000"), &settings)), expected);
        for format in Format::ALL {
            assert_eq!(identity(decode(format, &encode(format, &address, &Profile::SHM), &settings)), expected);
            assert_eq!(identity(resolve(Some(&text(format, &address, &Profile::SHM)), None, &settings)), expected);
        }
    }

    #[test]
    fn a_free_name_does_not_depend_on_its_scheme() {
        let named = |text: &str| decode(Format::Text, text.as_bytes(), &settings()).unwrap();
        assert_eq!(named("fi_ns://server"), named("fi_shm://server\0rest"));
        assert_ne!(named("fi_ns://server"), named("fi_ns://client"));
    }

    #[test]
    fn a_malformed_address_is_refused() {
        for format in Format::ALL {
            assert_eq!(decode(format, &[0; 48], &settings()), Err(Error::FI_EINVAL));
        }
        let ipv6 = encode(Format::SocketV6, &Address::default(), &Profile::SHM);
        assert_eq!(decode(Format::SocketV4, &ipv6, &settings()), Err(Error::FI_EINVAL));
        assert_eq!(decode(Format::SocketV6, &ipv6[..IPV6_LEN - 1], &settings()), Err(Error::FI_EINVAL));
    }
}
