//! Non-blocking TCP sockets. `mem/vectors.rs` has the calls that move an operation's data through one.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt::TcpCongestion},
};

use super::fork::Withheld;

/// Seconds of silence before the first keepalive and between the later ones, and how many the kernel sends. Its own
/// limit is only a last resort: the transport gives up sooner.
const KEEPALIVE: [(libc::c_int, libc::c_int); 3] =
    [(libc::TCP_KEEPIDLE, 2), (libc::TCP_KEEPINTVL, 1), (libc::TCP_KEEPCNT, 127)];
/// The seconds for which the kernel keeps a connection to itself that has sent nothing.
const DEFERRAL: libc::c_int = 3;

fn errno(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}

/// A failure leaves the socket slower, and no less right.
fn set<T>(socket: BorrowedFd, level: libc::c_int, name: libc::c_int, value: T) {
    // SAFETY: the call reads `value`, whose size it is given.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), size_of::<T>() as _) };
}

/// What the user has chosen for an endpoint's sockets.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub traffic_class: Option<u8>,
    pub keeps_bbr: bool,
}

/// BBR spreads each message over time at the rate that it has measured, which the pauses between messages keep low, and
/// all but stops every ten seconds to measure again. Any other choice of the host's stays.
fn replace_bbr(socket: &OwnedFd) {
    if socket::getsockopt(socket, TcpCongestion).is_ok_and(|name| name.as_encoded_bytes().starts_with(b"bbr")) {
        // Only Reno is always open to an ordinary user.
        _ = ["cubic", "reno"].into_iter().any(|name| socket::setsockopt(socket, TcpCongestion, &name.into()).is_ok());
    }
}

/// An accepted socket inherits these options from its listener.
fn open(family_of: SocketAddr, Tuning { traffic_class, keeps_bbr }: Tuning) -> nix::Result<OwnedFd> {
    let (family, level, class) = match family_of {
        SocketAddr::V4(_) => (AddressFamily::Inet, libc::IPPROTO_IP, libc::IP_TOS),
        SocketAddr::V6(_) => (AddressFamily::Inet6, libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
    };
    let socket = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    // A port stays usable while the last connections of its earlier owner wait to expire.
    set(socket.as_fd(), libc::SOL_SOCKET, libc::SO_REUSEADDR, 1);
    set(socket.as_fd(), libc::IPPROTO_TCP, libc::TCP_NODELAY, 1);
    KEEPALIVE.into_iter().for_each(|(name, value)| set(socket.as_fd(), libc::IPPROTO_TCP, name, value));
    traffic_class.into_iter().for_each(|byte| set(socket.as_fd(), level, class, libc::c_int::from(byte)));
    if !keeps_bbr {
        replace_bbr(&socket);
    }
    Ok(socket)
}

pub struct Listener {
    _withheld: Withheld,
    socket: TcpListener,
}

impl Listener {
    /// Port 0 is any free one.
    pub fn open(at: SocketAddr, tuning: Tuning) -> nix::Result<Self> {
        let socket = open(at, tuning)?;
        set(socket.as_fd(), libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFERRAL);
        socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(at))?;
        socket::listen(&socket, Backlog::MAXALLOWABLE)?;
        Ok(Self { _withheld: Withheld::new(socket.as_raw_fd()), socket: socket.into() })
    }

    pub fn address(&self) -> nix::Result<SocketAddr> {
        self.socket.local_addr().map_err(errno)
    }

    pub fn accept(&self) -> nix::Result<(Stream, SocketAddr)> {
        let (socket, from) = self.socket.accept().map_err(errno)?;
        socket.set_nonblocking(true).map_err(errno)?;
        Ok((Stream::new(socket), from))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What the kernel knows of the other end.
pub struct Silence {
    /// Since its last segment.
    pub length: Duration,
    /// Our repeats and probes since then.
    pub unanswered: u8,
}

pub struct Stream {
    /// The peer learns of our death only when the last copy closes, so a forked child gets none.
    _withheld: Withheld,
    socket: TcpStream,
}

impl Stream {
    fn new(socket: TcpStream) -> Self {
        Self { _withheld: Withheld::new(socket.as_raw_fd()), socket }
    }

    /// Begins to connect. [`Self::is_connected`] tells the outcome.
    pub fn connect(to: SocketAddr, tuning: Tuning) -> nix::Result<Self> {
        let socket = open(to, tuning)?;
        match socket::connect(socket.as_raw_fd(), &SockaddrStorage::from(to)) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(Self::new(socket.into())),
            Err(error) => Err(error),
        }
    }

    /// Two ends within this process, on which the options of TCP have no effect. A TCP socket that is connected to its own
    /// address would need only one, but can stall for good after a lost packet.
    pub fn pair() -> nix::Result<[Self; 2]> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (first, second) = socket::socketpair(AddressFamily::Unix, SockType::Stream, None, flags)?;
        Ok([first, second].map(|end| Self::new(end.into())))
    }

    /// `false` while that is still open.
    pub fn is_connected(&self) -> nix::Result<bool> {
        match (self.socket.take_error().map_err(errno)?, self.socket.peer_addr()) {
            (Some(error), _) => Err(errno(error)),
            // The kernel may give a dial to a free port of this host that very port as its source.
            (None, Ok(peer)) if self.socket.local_addr().is_ok_and(|own| own == peer) => Err(Errno::ECONNREFUSED),
            (None, peer) => Ok(peer.is_ok()),
        }
    }

    /// Whether short writes wait for the acknowledgement of an earlier one (Nagle's algorithm). Turning that off sends them.
    pub fn set_nagle(&self, is_on: bool) {
        set(self.as_fd(), libc::IPPROTO_TCP, libc::TCP_NODELAY, libc::c_int::from(!is_on));
    }

    /// Sends the acknowledgement that the kernel is delaying. With an even value, it goes on delaying later ones.
    pub fn acknowledge(&self) {
        set(self.as_fd(), libc::IPPROTO_TCP, libc::TCP_QUICKACK, 2);
    }

    /// Whether the socket counts as full, to writes and to pollers, for as long as it has anything [`Self::unsent`].
    pub fn set_full_until_sent(&self, is_on: bool) {
        set(self.as_fd(), libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, libc::c_int::from(is_on));
    }

    /// The most that one packet carries, or 0 if the kernel does not say.
    pub fn segment_size(&self) -> usize {
        socket::getsockopt(self, socket::sockopt::TcpMaxSeg).map_or(0, |size| size as usize)
    }

    pub fn set_keepalive(&self, is_on: bool) {
        set(self.as_fd(), libc::SOL_SOCKET, libc::SO_KEEPALIVE, libc::c_int::from(is_on));
    }

    /// Has the close send a reset, which leaves nothing behind on either host.
    pub fn reset_at_close(&self) {
        set(self.as_fd(), libc::SOL_SOCKET, libc::SO_LINGER, libc::linger { l_onoff: 1, l_linger: 0 });
    }

    fn queued(&self, request: libc::Ioctl) -> u64 {
        let mut count: libc::c_int = 0;
        // SAFETY: both requests write one `int`.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), request, &raw mut count) };
        count as u64
    }

    /// The bytes that have been written, and that the peer's host has not acknowledged.
    pub fn unacknowledged(&self) -> u64 {
        self.queued(libc::TIOCOUTQ)
    }

    /// Those of them that the kernel has not sent even once.
    pub fn unsent(&self) -> u64 {
        self.queued(libc::SIOCOUTQNSD as _)
    }

    pub fn silence(&self) -> Silence {
        // SAFETY: zero is a valid `tcp_info`, and the call writes at most `len` bytes of it.
        let info = unsafe {
            let (mut info, mut len) = (std::mem::zeroed::<libc::tcp_info>(), size_of::<libc::tcp_info>() as _);
            libc::getsockopt(
                self.socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
            info
        };
        let length = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        Silence { length, unanswered: info.tcpi_probes.max(info.tcpi_retransmits) }
    }
}

impl AsFd for Stream {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
