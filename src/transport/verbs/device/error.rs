//! A failed library call, worded so that a warning names the limit behind it.

use std::{fmt, io, os::fd::AsFd, ptr::NonNull};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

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

fn write_limit(f: &mut fmt::Formatter<'_>, resource: Resource, flag: char) -> fmt::Result {
    match getrlimit(resource) {
        Ok((RLIM_INFINITY, _)) | Err(_) => Ok(()),
        Ok((value, _)) => write!(f, "; {resource:?} is {value}, raise it with ulimit -{flag}"),
    }
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.call, io::Error::from_raw_os_error(self.errno))?;
        let registers = self.call == "ibv_reg_mr";
        // Adapters pin the memory of their queues too.
        let pins = matches!(self.call, "ibv_create_cq" | "ibv_create_qp" | "rdma_create_qp" | "ibv_create_srq");
        match self.errno {
            libc::EMFILE => write_limit(f, Resource::RLIMIT_NOFILE, 'n'),
            errno if (registers || pins) && errno == libc::ENOMEM || registers && errno == libc::EPERM => {
                write_limit(f, Resource::RLIMIT_MEMLOCK, 'l')?;
                write_limit(f, Resource::RLIMIT_AS, 'v')
            }
            libc::ENOMEM => write_limit(f, Resource::RLIMIT_AS, 'v'),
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
pub(super) fn set_nonblocking(descriptor: impl AsFd) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop).map_err(|_| DeviceError::last("fcntl"))
}
