//! Non-blocking Unix packet sockets that carry descriptors and say who is at the other end.

use std::{
    collections::BTreeMap,
    fs,
    io::IoSlice,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use nix::{
    errno::Errno,
    fcntl::{Flock, FlockArg},
    sys::signal::kill,
    sys::socket::{self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt},
    unistd::Pid,
};

use super::{
    fork::{Owner, Withheld},
    host::refused,
};
use crate::base::is_scarcity;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
/// The most descriptors in one packet.
pub const DESCRIPTORS: usize = 4;

fn open() -> nix::Result<OwnedFd> {
    socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None).map_err(refused("socket"))
}

/// Whether a process is gone for good. It serves where the kernel has no descriptors for processes.
pub fn has_no_process(pid: i32) -> bool {
    kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH)
}

/// An abstract address, which leaves nothing behind, or a file in `directory`.
fn address(directory: Option<&Path>, name: &str) -> nix::Result<UnixAddr> {
    directory.map_or_else(|| UnixAddr::new_abstract(name.as_bytes()), |directory| UnixAddr::new(&directory.join(name)))
}

pub struct Listener {
    /// The name has to come free when its process dies, even if a forked child lives on.
    _withheld: Withheld,
    socket: OwnedFd,
    /// The socket's file and the process that has to remove it.
    file: Option<(PathBuf, Owner)>,
}

impl Listener {
    /// Takes a name. Connections are refused until [`Self::listen`].
    pub fn bind(directory: Option<&Path>, name: &str) -> nix::Result<Self> {
        let (socket, address) = (open()?, address(directory, name)?);
        // The lock keeps two processes from each replacing the same stale file.
        let _lock = directory.and_then(|path| Flock::lock(fs::File::open(path).ok()?, FlockArg::LockExclusive).ok());
        let path = directory.map(|directory| directory.join(name));
        if let Some(path) = path.as_ref().filter(|path| path.exists()) {
            // A datagram probe tells a dead owner (refused) from a live one (wrong type), listening or not.
            let probe = socket::socket(AddressFamily::Unix, SockType::Datagram, FLAGS, None)?;
            if socket::connect(probe.as_raw_fd(), &address) == Err(Errno::ECONNREFUSED) {
                let _ = fs::remove_file(path);
            }
        }
        socket::bind(socket.as_raw_fd(), &address)?;
        Ok(Self {
            _withheld: Withheld::new(socket.as_raw_fd()),
            socket,
            file: path.map(|path| (path, Owner::current())),
        })
    }

    pub fn listen(&self) -> nix::Result<()> {
        socket::listen(&self.socket, Backlog::MAXALLOWABLE).map_err(refused("listen"))
    }

    pub fn accept(&self) -> nix::Result<Socket> {
        let accepted = socket::accept4(self.socket.as_raw_fd(), FLAGS)?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(Socket(unsafe { OwnedFd::from_raw_fd(accepted) }))
    }

    /// Refuses new connections, even if a forked child holds the socket.
    pub fn stop(&self) {
        let _ = socket::shutdown(self.socket.as_raw_fd(), socket::Shutdown::Read);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, _)) = self.file.as_ref().filter(|(_, owner)| !owner.is_inherited()) {
            let _ = fs::remove_file(path);
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The other end as the kernel reports it.
#[derive(Clone, Copy)]
pub struct Credentials {
    /// Zero if the process is outside our PID namespace.
    pub pid: i32,
    pub uid: u32,
}

impl Credentials {
    pub fn is_same_user(self) -> bool {
        self.uid == nix::unistd::geteuid().as_raw()
    }
}

pub struct Socket(OwnedFd);

impl Socket {
    pub fn connect(directory: Option<&Path>, name: &str) -> nix::Result<Self> {
        let socket = open()?;
        socket::connect(socket.as_raw_fd(), &address(directory, name)?)?;
        Ok(Self(socket))
    }

    pub fn credentials(&self) -> nix::Result<Credentials> {
        socket::getsockopt(&self.0, sockopt::PeerCredentials)
            .map(|peer| Credentials { pid: peer.pid(), uid: peer.uid() })
    }

    /// A descriptor that becomes readable when the process at the other end ends, which the socket does
    /// not show while a forked child holds it. `None` if the kernel cannot name the process.
    pub fn watch_peer(&self) -> nix::Result<Option<OwnedFd>> {
        let watched = socket::getsockopt(&self.0, sockopt::PeerPidfd).or_else(|error| match self.credentials()?.pid {
            pid if pid > 0 && error == Errno::ENOPROTOOPT => super::process::pidfd_open(pid),
            _ => Err(error),
        });
        match watched {
            Err(error) if is_scarcity(error) => Err(error),
            other => Ok(other.ok()),
        }
    }

    /// As [`Self::watch_peer`], with one descriptor for all the sockets that lead to one process.
    pub fn watch_peer_jointly(&self) -> nix::Result<Option<Arc<OwnedFd>>> {
        /// By our own pid too, since a forked child may have closed what it inherited.
        static WATCHED: Mutex<BTreeMap<(u32, i32), Weak<OwnedFd>>> = Mutex::new(BTreeMap::new());
        let key = (std::process::id(), self.credentials()?.pid);
        // In a forked child the lock may be held for ever, and sharing is only a saving.
        let Some(mut watched) = WATCHED.try_lock().ok().filter(|_| key.1 > 0) else {
            return Ok(self.watch_peer()?.map(Arc::new));
        };
        // The pid of a process that has ended may name another by now.
        let is_alive = |process: &Arc<OwnedFd>| !super::poll::wait_readable(process.as_fd(), Some(Default::default()));
        if let Some(process) = watched.get(&key).and_then(Weak::upgrade).filter(is_alive) {
            return Ok(Some(process));
        }
        // The first unused entries behind this one are dropped, which keeps up with the insertions.
        let neighbours = watched.range(key..).chain(watched.range(..key)).take(8);
        let unused: Vec<_> =
            neighbours.filter(|(_, process)| process.strong_count() == 0).map(|(&key, _)| key).collect();
        unused.iter().for_each(|key| _ = watched.remove(key));
        Ok(self.watch_peer()?.map(Arc::new).inspect(|process| _ = watched.insert(key, Arc::downgrade(process))))
    }

    pub fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd]) -> nix::Result<()> {
        let raw: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        let control = if raw.is_empty() { &[][..] } else { &rights };
        socket::sendmsg::<()>(self.0.as_raw_fd(), &[IoSlice::new(bytes)], control, MsgFlags::MSG_NOSIGNAL, None)
            .map(drop)
    }

    /// Shows the other end that we have gone, even if a forked child holds the socket.
    pub fn hang_up(&self) {
        let _ = socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Both);
    }

    /// As [`Self::hang_up`], but we can still tell when the other end hangs up too.
    pub fn hang_up_sending(&self) {
        let _ = socket::shutdown(self.0.as_raw_fd(), socket::Shutdown::Write);
    }

    /// Takes one packet: its length, zero at the end, and its descriptors. `EMFILE` means that the packet's
    /// descriptors do not fit in this process, and leaves it waiting.
    pub fn receive(&self, bytes: &mut [u8]) -> nix::Result<(usize, Vec<OwnedFd>)> {
        self.peek(bytes).inspect(|&(len, _)| _ = (len > 0).then(|| self.skip()))
    }

    /// As [`Self::receive`], but the packet stays until [`Self::skip`].
    pub fn peek(&self, bytes: &mut [u8]) -> nix::Result<(usize, Vec<OwnedFd>)> {
        let (len, descriptors, whole) = match self.receive_with(bytes, libc::MSG_PEEK) {
            // The kernel reports a peer that closed with unread data once, ahead of what that peer sent.
            Err(Errno::ECONNRESET) => self.receive_with(bytes, libc::MSG_PEEK),
            other => other,
        }?;
        if !whole {
            return Err(if descriptors.len() < DESCRIPTORS { Errno::EMFILE } else { Errno::EPROTO });
        }
        Ok((len, descriptors))
    }

    pub fn skip(&self) {
        while socket::recv(self.0.as_raw_fd(), &mut [], MsgFlags::empty()) == Err(Errno::ECONNRESET) {}
    }

    /// nix hides the descriptors of a truncated control message, which would leak them.
    fn receive_with(&self, bytes: &mut [u8], flags: libc::c_int) -> nix::Result<(usize, Vec<OwnedFd>, bool)> {
        #[repr(C)]
        struct Rights {
            header: libc::cmsghdr,
            descriptors: [RawFd; DESCRIPTORS],
        }
        let mut data = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: both are plain data, for which zero is valid.
        let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
        message.msg_iov = &mut data;
        message.msg_iovlen = 1;
        message.msg_control = (&raw mut rights).cast();
        message.msg_controllen = size_of::<Rights>();
        // SAFETY: `message` points to `bytes` and `rights`, with their lengths.
        let len =
            Errno::result(unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut message, flags | libc::MSG_CMSG_CLOEXEC) })?;
        let count = match (rights.header.cmsg_level, rights.header.cmsg_type) {
            (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                (rights.header.cmsg_len - size_of::<libc::cmsghdr>()) / size_of::<RawFd>()
            }
            _ => 0,
        };
        // SAFETY: the kernel has just installed these descriptors, so nothing else owns them.
        let descriptors = rights.descriptors[..count].iter().map(|&raw| unsafe { OwnedFd::from_raw_fd(raw) }).collect();
        Ok((len as usize, descriptors, message.msg_flags & libc::MSG_CTRUNC == 0))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
