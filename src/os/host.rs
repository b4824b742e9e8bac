//! What this host is called, and which addresses are its own.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::OnceLock,
};

use nix::errno::Errno;

use crate::base::{Error, Place, Result, address::stable_hash, is_scarcity};

/// For `map_err`: names a system call that this kernel lacks, or that a filter forbids.
pub fn refused(call: &'static str) -> impl Fn(Errno) -> Errno {
    move |error| {
        if !is_scarcity(error) {
            log::warn!("the system call {call} was refused ({error}); the kernel is too old, or a filter forbids it");
        }
        error
    }
}

/// The boot id names the host, since clones share a host name and a machine id.
pub fn id() -> u64 {
    static HOST: OnceLock<u64> = OnceLock::new();
    match HOST.get() {
        Some(&host) => host,
        // A failure, for want of a descriptor say, is not remembered.
        None => fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| *HOST.get_or_init(|| stable_hash(&id))),
    }
}

/// Where this thread is.
pub fn place(socket_dir: Option<&Path>) -> Place {
    let space = fs::metadata(socket_dir.unwrap_or(Path::new("/proc/thread-self/ns/net")));
    Place::new(id(), space.map_or(0, |space| space.ino()))
}

/// Whether an address belongs to this host. Nothing is sent.
pub fn is_own(mut address: SocketAddr) -> Result<bool> {
    address.set_port(0);
    let ip = address.ip().to_canonical();
    if ip.is_loopback() || ip.is_unspecified() {
        return Ok(true);
    }
    match UdpSocket::bind(address).map_err(Error::from) {
        Err(error) if is_scarcity(error) => {
            log::warn!("cannot find out whether {ip} is an address of this host: {error}");
            Err(error)
        }
        bound => Ok(bound.is_ok()),
    }
}

/// The address of this host from which the routing table would reach `peer`. Nothing is sent.
pub fn route_to(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
}

/// Whether the kernel lists an RDMA device, usable or not.
pub fn has_rdma_device() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// The host's memory in bytes.
pub fn physical_memory() -> usize {
    // SAFETY: the calls take no pointer.
    let [pages, page] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) } as usize);
    pages.saturating_mul(page)
}
