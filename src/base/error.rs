//! libfabric's error codes.

use std::{fmt, io};

use crate::sys;

/// A positive `FI_E*` code.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Error(pub i32);

pub type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! codes {
    ($($name:ident = $code:ident),* $(,)?) => {
        impl Error {
            $(pub const $name: Self = Self(sys::$code as i32);)*
        }
    };
}

codes! {
    ACCESS = FI_EACCES,
    ADDRESS_IN_USE = FI_EADDRINUSE,
    ADDRESS_NOT_AVAILABLE = FI_EADDRNOTAVAIL,
    AGAIN = FI_EAGAIN,
    AVAILABLE = FI_EAVAIL,
    BAD_FLAGS = FI_EBADFLAGS,
    BAD_STATE = FI_EOPBADSTATE,
    BUSY = FI_EBUSY,
    CANCELED = FI_ECANCELED,
    CONNECTION_REFUSED = FI_ECONNREFUSED,
    CONNECTION_RESET = FI_ECONNRESET,
    DOMAIN = FI_EDOMAIN,
    HOST_UNREACHABLE = FI_EHOSTUNREACH,
    INVALID = FI_EINVAL,
    IO = FI_EIO,
    KEY_IN_USE = FI_ENOKEY,
    MESSAGE_SIZE = FI_EMSGSIZE,
    NO_ADDRESS_VECTOR = FI_ENOAV,
    NO_BUFFERS = FI_ENOBUFS,
    NO_COMPLETION_QUEUE = FI_ENOCQ,
    NO_DATA = FI_ENODATA,
    NO_ENTRY = FI_ENOENT,
    NO_EVENT_QUEUE = FI_ENOEQ,
    NO_MEMORY = FI_ENOMEM,
    NO_MESSAGE = FI_ENOMSG,
    NO_OPTION = FI_ENOPROTOOPT,
    NOT_CONNECTED = FI_ENOTCONN,
    NOT_IMPLEMENTED = FI_ENOSYS,
    NOT_SUPPORTED = FI_EOPNOTSUPP,
    OTHER = FI_EOTHER,
    TIMED_OUT = FI_ETIMEDOUT,
    TOO_SMALL = FI_ETOOSMALL,
    TRUNCATED = FI_ETRUNC,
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
        error.raw_os_error().map_or(Self::IO, Self)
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

/// Warns with the cause and gives the error: `return Err(refuse!(INVALID, "..."))`. The work is out of line.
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
