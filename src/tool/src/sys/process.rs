//! What the kernel allows this process.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Reads one word of a process by cross-memory attach.
pub fn peek(pid: i32, address: u64) -> io::Result<u64> {
    let mut word = 0_u64;
    let [local, remote] = [(&raw mut word).cast(), address as _].map(|iov_base| libc::iovec { iov_base, iov_len: 8 });
    // SAFETY: `local` is `word`, and the kernel checks `remote`.
    let copied = unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) };
    if copied < 0 { Err(io::Error::last_os_error()) } else { Ok(word) }
}

/// The soft and the hard limit. `None` is unlimited.
pub fn limits(resource: libc::__rlimit_resource_t) -> [Option<u64>; 2] {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(resource, &mut limit) };
    [limit.rlim_cur, limit.rlim_max].map(|value| Some(value).filter(|&value| value != libc::RLIM_INFINITY))
}

/// Waits until one of two descriptors can be read, and gives its index.
pub fn first_readable(descriptors: [BorrowedFd; 2]) -> usize {
    let mut entries = descriptors.map(|fd| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 });
    // SAFETY: there are two entries.
    unsafe { libc::poll(entries.as_mut_ptr(), 2, -1) };
    entries.iter().position(|entry| entry.revents != 0).unwrap_or(0)
}

/// Has the kernel end this process after a time, whatever it is stuck in.
pub fn end_after(seconds: u32) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::alarm(seconds) };
}

/// The name of the network interface that has an address.
pub fn interface_of(ip: IpAddr) -> Option<String> {
    nix::ifaddrs::getifaddrs().ok()?.find_map(|entry| {
        let address = entry.address?;
        let own =
            address.as_sockaddr_in().map(|it| it.ip().into()).or(address.as_sockaddr_in6().map(|it| it.ip().into()));
        (own == Some(ip)).then_some(entry.interface_name)
    })
}
