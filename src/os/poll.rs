//! Waiting on descriptors: epoll sets, wake-up events and timers.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
        eventfd::{self, EfdFlags},
        timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
    },
};

use super::fork::Owner;

/// What a descriptor is watched for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Interest {
    pub read: bool,
    pub write: bool,
}

impl Interest {
    pub const NONE: Self = Self { read: false, write: false };
    pub const READ: Self = Self { read: true, write: false };
    pub const WRITE: Self = Self { read: false, write: true };
}

/// A level-triggered set of descriptors, itself a descriptor that is readable while any of them is.
pub struct Poller {
    epoll: Epoll,
    owner: Owner,
}

impl Poller {
    pub fn new() -> nix::Result<Self> {
        Ok(Self { epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, owner: Owner::current() })
    }

    /// A set of these descriptors and a new timer, for one who asks only whether any is readable.
    pub fn with_timer(descriptors: &[BorrowedFd]) -> nix::Result<(Self, Timer)> {
        let (poller, timer) = (Self::new()?, Timer::new()?);
        descriptors.iter().chain([&timer.as_fd()]).try_for_each(|descriptor| poller.add(descriptor, 0))?;
        Ok((poller, timer))
    }

    pub fn add(&self, descriptor: impl AsFd, token: u64) -> nix::Result<()> {
        self.epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, token))
    }

    /// For a descriptor that its owner keeps open until [`Self::remove_raw`].
    pub fn add_raw(&self, descriptor: RawFd) -> nix::Result<()> {
        // SAFETY: the number is only passed to the kernel, which checks it.
        self.add(unsafe { BorrowedFd::borrow_raw(descriptor) }, 0)
    }

    pub fn remove_raw(&self, descriptor: RawFd) {
        // SAFETY: as above.
        self.remove(unsafe { BorrowedFd::borrow_raw(descriptor) });
    }

    /// Moves this set to the other's descriptor. The other is only fit to be dropped afterwards.
    pub fn take_number_of(&mut self, other: &mut Self) -> nix::Result<()> {
        // SAFETY: both descriptors are ours, and both stay open.
        nix::Error::result(unsafe {
            libc::dup3(self.epoll.0.as_raw_fd(), other.epoll.0.as_raw_fd(), libc::O_CLOEXEC)
        })?;
        std::mem::swap(&mut self.epoll, &mut other.epoll);
        Ok(())
    }

    /// Changes the token and the interest of a descriptor that is in the set. With none, a hang-up may be reported once.
    pub fn watch(&self, descriptor: impl AsFd, token: u64, interest: Interest) -> nix::Result<()> {
        let mut flags = EpollFlags::empty();
        flags.set(EpollFlags::EPOLLIN, interest.read);
        flags.set(EpollFlags::EPOLLOUT, interest.write);
        flags.set(EpollFlags::EPOLLONESHOT, interest == Interest::NONE);
        self.epoll.modify(descriptor, &mut EpollEvent::new(flags, token))
    }

    /// Gives a descriptor that is in the set another token.
    pub fn rename(&self, descriptor: impl AsFd, token: u64) -> nix::Result<()> {
        self.watch(descriptor, token, Interest::READ)
    }

    /// Stops watching a descriptor until [`Self::rename`].
    pub fn mute(&self, descriptor: impl AsFd, token: u64) -> nix::Result<()> {
        self.watch(descriptor, token, Interest::NONE)
    }

    /// Closing is not enough: a forked child's copy would keep the descriptor in the set.
    pub fn remove(&self, descriptor: impl AsFd) {
        if !self.is_inherited() {
            // The only failure is a descriptor that was never added.
            let _ = self.epoll.delete(descriptor);
        }
    }

    /// Whether this is a forked child's copy, through which the parent's set must not be changed.
    pub fn is_inherited(&self) -> bool {
        self.owner.is_inherited()
    }

    /// The tokens of some descriptors that are ready now.
    pub fn ready(&self) -> impl ExactSizeIterator<Item = u64> + use<> {
        let mut events = [EpollEvent::empty(); Self::BATCH];
        let count = self.epoll.wait(&mut events, PollTimeout::ZERO).unwrap_or(0);
        events.into_iter().take(count).map(|event| event.data())
    }

    /// The most that [`Self::ready`] gives at once.
    pub const BATCH: usize = 64;
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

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
