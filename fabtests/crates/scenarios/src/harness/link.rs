//! The control channel between two processes of this program: any byte stream, carrying plain values.
//!
//! The program is linked at a fixed address, so function pointers and `&'static str` mean the same on both sides.

use std::fs::File;
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::slice;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A value that owns and borrows nothing, so that a copy of its bytes is as good in another process.
pub trait Plain: Copy + Send + 'static {}

impl<T: Copy + Send + 'static> Plain for T {}

pub struct Link(File);

impl Link {
    pub fn new(stream: impl Into<OwnedFd>) -> Self {
        Self(File::from(stream.into()))
    }

    pub fn send<T: Plain>(&self, value: T) {
        // The byte makes even an empty value arrive.
        let message = (value, 0u8);
        let (mut next, mut left) = ((&raw const message).cast::<u8>(), size_of_val(&message));
        while left > 0 {
            // SAFETY: that many bytes are left of the message. The kernel does not mind padding.
            match usize::try_from(unsafe { libc::write(self.0.as_raw_fd(), next.cast(), left) }) {
                Ok(count) => (next, left) = (next.wrapping_add(count), left - count),
                Err(_) => assert_eq!(io::Error::last_os_error().kind(), io::ErrorKind::Interrupted, "the peer is gone"),
            }
        }
    }

    /// `None` if the other side has gone.
    ///
    /// # Safety
    /// The next value that the other side sends is a `T`.
    pub unsafe fn receive<T: Plain>(&self) -> Option<T> {
        let mut message = MaybeUninit::<(T, u8)>::zeroed();
        // SAFETY: the bytes are initialised, and afterwards they are those of a `T`.
        unsafe {
            let bytes = slice::from_raw_parts_mut(message.as_mut_ptr().cast(), size_of::<(T, u8)>());
            (&self.0).read_exact(bytes).ok().map(|()| message.assume_init().0)
        }
    }

    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}
