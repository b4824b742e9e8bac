//! Lists of memory for one write to a socket, or one read from it.
//!
//! The calls are made directly, since libc's are cancellation points, and guarding one costs more than a short write.

use std::{
    marker::PhantomData,
    os::fd::{AsRawFd, BorrowedFd},
};

use nix::errno::Errno;
use smallvec::SmallVec;

use super::{Payload, TargetBuffer, View, ViewMut};

type Iovecs = SmallVec<[libc::iovec; 8]>;

fn add(iovecs: &mut Iovecs, start: *const u8, len: usize) {
    if len > 0 {
        iovecs.push(libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len });
    }
}

/// `calls` are the system calls for one vector and for several.
///
/// # Safety
/// The vectors may be accessed as those calls do.
#[inline]
unsafe fn transfer(socket: BorrowedFd, iovecs: &mut [libc::iovec], calls: [libc::c_long; 2]) -> nix::Result<usize> {
    let (socket, flags) = (socket.as_raw_fd(), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
    // SAFETY: the caller vouches for the vectors, and zero is a valid `msghdr`.
    let count = unsafe {
        if let [only] = iovecs {
            libc::syscall(calls[0], socket, only.iov_base, only.iov_len, flags, 0_usize, 0_usize)
        } else {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (iovecs.as_mut_ptr(), iovecs.len());
            libc::syscall(calls[1], socket, &raw mut message, flags)
        }
    };
    Errno::result(count).map(|count| count as usize)
}

/// Bytes to write, in order.
#[derive(Default)]
pub struct Gather<'a>(Iovecs, PhantomData<View<'a>>);

impl<'a> Gather<'a> {
    #[inline]
    pub fn with(mut self, payload: Payload<'a>) -> Self {
        self.push(payload);
        self
    }

    #[inline]
    pub fn push(&mut self, payload: Payload<'a>) {
        match payload {
            Payload::Whole(view) => add(&mut self.0, view.start(), view.len()),
            Payload::Scattered(_) => payload.for_each_view(|view| add(&mut self.0, view.start(), view.len())),
        }
    }

    /// Gives the bytes that the socket has taken, which may be none.
    #[inline]
    pub fn write(&mut self, socket: BorrowedFd) -> nix::Result<usize> {
        // SAFETY: each vector is readable for `'a`.
        match unsafe { transfer(socket, &mut self.0, [libc::SYS_sendto, libc::SYS_sendmsg]) } {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
            written => written,
        }
    }
}

/// Room to read into, in order.
#[derive(Default)]
pub struct Scatter<'a>(Iovecs, PhantomData<ViewMut<'a>>);

impl<'a> Scatter<'a> {
    #[inline]
    pub fn with(mut self, room: &'a mut [u8]) -> Self {
        add(&mut self.0, room.as_mut_ptr(), room.len());
        self
    }

    /// The part of a buffer that starts `offset` bytes in and is at most `len` long.
    pub fn of(buffer: &'a TargetBuffer, offset: usize, len: usize) -> Self {
        let mut scatter = Self::default();
        buffer.live().slice(offset, len).iter().for_each(|iov| add(&mut scatter.0, iov.address as _, iov.len));
        scatter
    }

    /// Gives the bytes that have come, which may be none. The end of the stream is `ECONNRESET`.
    #[inline]
    pub fn read(mut self, socket: BorrowedFd) -> nix::Result<usize> {
        // SAFETY: each vector is writable for `'a`.
        match unsafe { transfer(socket, &mut self.0, [libc::SYS_recvfrom, libc::SYS_recvmsg]) } {
            Ok(0) => Err(Errno::ECONNRESET),
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(0),
            read => read,
        }
    }
}
