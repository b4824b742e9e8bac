//! Waiting on one descriptor, and descriptors to wait on: wake-up events and timers.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        eventfd::{self, EfdFlags},
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};

/// Waits until the descriptor is readable or hung up. A signal ends the wait early, with `false`.
pub fn wait_readable(descriptor: BorrowedFd, timeout: Option<Duration>) -> bool {
    let millis = timeout.map(|timeout| timeout.as_nanos().div_ceil(1_000_000));
    let timeout = millis.map_or(PollTimeout::NONE, |millis| PollTimeout::try_from(millis).unwrap_or(PollTimeout::MAX));
    poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], timeout).is_ok_and(|ready| ready > 0)
}

/// Whether the other end of a socket is closed, even if data is still waiting.
pub fn is_hung_up(socket: BorrowedFd) -> bool {
    let mut watched = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: the call is given one valid entry.
    unsafe { libc::poll(&mut watched, 1, 0) > 0 }
}

/// A descriptor that is readable from `set` until `clear`.
pub struct EventFd(eventfd::EventFd);

impl EventFd {
    pub fn new() -> nix::Result<Self> {
        eventfd::EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map(Self)
    }

    pub fn set(&self) {
        // This fails only if the count is at its limit, and then the event is set.
        let _ = self.0.write(1);
    }

    pub fn clear(&self) {
        // This fails only if the event is clear.
        let _ = self.0.read();
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that becomes readable after a delay, and stays so until it is started again or stopped.
pub struct Timer(TimerFd);

impl Timer {
    pub fn new() -> nix::Result<Self> {
        TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK).map(Self)
    }

    pub fn start(&self, delay: Duration) {
        // Zero would stop the timer. The arguments are valid, so the call cannot fail.
        let delay = delay.max(Duration::from_nanos(1));
        let _ = self.0.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty());
    }

    pub fn stop(&self) {
        let _ = self.0.unset();
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
