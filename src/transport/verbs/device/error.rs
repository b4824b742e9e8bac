//! A failed library call, worded so that a warning names the limit behind it.

use std::ptr::NonNull;
use std::{fmt, io};

pub type Result<T> = std::result::Result<T, DeviceError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceError {
    pub call: &'static str,
    /// Positive. libfabric's error codes have errno's values.
    pub errno: i32,
}

impl DeviceError {
    pub(super) fn last(call: &'static str) -> Self {
        let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno > 0);
        Self { call, errno: errno.unwrap_or(libc::EIO) }
    }

    /// Whether the call may have run into `RLIMIT_MEMLOCK`.
    fn is_memlock(&self) -> bool {
        self.call == "ibv_reg_mr" && matches!(self.errno, libc::ENOMEM | libc::EPERM)
    }
}

/// For calls that return -1 and set errno, and for those that return the errno.
#[inline]
pub(super) fn check(call: &'static str, status: i32) -> Result<()> {
    #[cold]
    fn failure(call: &'static str, status: i32) -> DeviceError {
        if status == -1 { DeviceError::last(call) } else { DeviceError { call, errno: status.abs() } }
    }
    if status == 0 { Ok(()) } else { Err(failure(call, status)) }
}

/// For calls that return null and set errno.
pub(super) fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| DeviceError::last(call))
}

fn write_limit(f: &mut fmt::Formatter<'_>, name: &str, resource: libc::__rlimit_resource_t, flag: char) -> fmt::Result {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a local of the right type.
    unsafe { libc::getrlimit(resource, &mut limit) };
    match limit.rlim_cur {
        libc::RLIM_INFINITY => Ok(()),
        value => write!(f, "; {name} is {value}, raise it with ulimit -{flag}"),
    }
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.call, io::Error::from_raw_os_error(self.errno))?;
        // Adapters pin the memory of their queues too.
        let pins = matches!(self.call, "ibv_create_cq" | "ibv_create_qp" | "rdma_create_qp" | "ibv_create_srq");
        match self.errno {
            libc::EMFILE => write_limit(f, "RLIMIT_NOFILE", libc::RLIMIT_NOFILE, 'n'),
            errno if self.is_memlock() || pins && errno == libc::ENOMEM => {
                write_limit(f, "RLIMIT_MEMLOCK", libc::RLIMIT_MEMLOCK, 'l')?;
                write_limit(f, "RLIMIT_AS", libc::RLIMIT_AS, 'v')
            }
            libc::ENOMEM => write_limit(f, "RLIMIT_AS", libc::RLIMIT_AS, 'v'),
            _ => Ok(()),
        }
    }
}

impl From<DeviceError> for crate::base::Error {
    fn from(failure: DeviceError) -> Self {
        Self(failure.errno)
    }
}

/// Warns of a failure, and gives its code.
#[cold]
pub fn warned(failure: DeviceError) -> crate::base::Error {
    log::warn!("{failure}");
    failure.into()
}

/// The same, saying what cannot be done.
pub fn cannot(what: &str) -> impl Fn(DeviceError) -> crate::base::Error {
    move |failure| {
        log::warn!("cannot {what}: {failure}");
        failure.into()
    }
}

/// Lets a descriptor be drained without blocking.
pub(super) fn set_nonblocking(descriptor: i32) -> Result<()> {
    // SAFETY: F_SETFL takes an integer and touches no memory.
    check("fcntl", unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_NONBLOCK) })
}
