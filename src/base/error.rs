//! libfabric's error codes.

use std::{fmt, io};

use crate::sys;

/// A positive `FI_E*` code.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Error(pub i32);

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

macro_rules! codes {
    ($($code:ident)*) => {
        impl Error {
            $(pub const $code: Self = Self(sys::$code as i32);)*
        }
    };
}

codes! {
    FI_EACCES FI_EADDRINUSE FI_EADDRNOTAVAIL FI_EAGAIN FI_EAVAIL FI_EBADFLAGS FI_EBUSY FI_ECANCELED FI_ECONNREFUSED
    FI_ECONNRESET FI_EDOMAIN FI_EHOSTUNREACH FI_EINVAL FI_EIO FI_EMSGSIZE FI_ENOAV FI_ENOBUFS FI_ENOCQ FI_ENODATA
    FI_ENOENT FI_ENOEQ FI_ENOKEY FI_ENOMEM FI_ENOMSG FI_ENOPROTOOPT FI_ENOSYS FI_ENOTCONN FI_EOPBADSTATE
    FI_EOPNOTSUPP FI_EOTHER FI_ETIMEDOUT FI_ETOOSMALL FI_ETRUNC
}

impl Error {
    /// Whether it says that a dial could not get to the peer at all.
    pub fn is_unreachable(self) -> bool {
        matches!(self, Self::FI_EACCES | Self::FI_EHOSTUNREACH | Self(libc::EPERM))
    }
}

/// Whether the process has run out of descriptors or memory, so that a later try may succeed.
pub fn is_scarcity(error: impl Into<Error>) -> bool {
    matches!(error.into().0, libc::EMFILE | libc::ENFILE | libc::ENOMEM)
}

impl From<nix::Error> for Error {
    fn from(errno: nix::Error) -> Self {
        Self(errno as i32)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Self::FI_EIO, Self)
    }
}

impl fmt::Display for Error {
    /// Names the limit behind an error that comes from one.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            libc::EMFILE => out.write_str("too many open descriptors; raise RLIMIT_NOFILE (ulimit -n)"),
            libc::ENFILE => out.write_str("too many open descriptors on the host; raise fs.file-max"),
            libc::ENOMEM => out.write_str("out of memory or mappings; see RLIMIT_AS (ulimit -v) and vm.max_map_count"),
            code if code < sys::FI_ERRNO_OFFSET as i32 => out.write_str(nix::Error::from_raw(code).desc()),
            code => write!(out, "libfabric error {code}"),
        }
    }
}

/// Warns with the cause and gives the error: `return Err(refuse!(FI_EINVAL, "..."))`. The work is out of line.
macro_rules! refuse {
    ($code:ident, $($cause:tt)+) => {{
        #[cold]
        #[inline(never)]
        fn cold(warn: impl FnOnce()) {
            warn()
        }
        cold(|| log::warn!($($cause)+));
        $crate::base::Error::$code
    }};
}
pub(crate) use refuse;

/// Returns with that error and warning if the condition holds.
macro_rules! refuse_if {
    ($condition:expr, $code:ident, $($cause:tt)+) => {
        if $condition {
            return Err($crate::base::refuse!($code, $($cause)+));
        }
    };
}
pub(crate) use refuse_if;
