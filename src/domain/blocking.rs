//! A blocking call, as a series of turns with a sleep after each.
//!
//! A turn is ordinary work, under locks. The sleep is apart from it and holds nothing but this value, because that is
//! where the thread may be cancelled.

use std::{
    os::fd::RawFd,
    task::Poll,
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{ProgressSet, wait_fd::POLL_INTERVAL, waiter::Sleeper};
use crate::{
    base::{Error, Result},
    os::{
        cancel::Uncancellable,
        sleep::{HeldSignals, PollFds, sleep},
    },
};

/// An answer often comes sooner than a sleep and a wake-up would take.
const SPIN: Duration = Duration::from_micros(20);

/// What follows a turn.
#[derive(Default)]
pub(super) enum Pause {
    /// There is work to do.
    #[default]
    None,
    Yield,
    /// There is nothing to sleep on.
    Nap,
    Until(PollFds),
}

impl Pause {
    pub fn until_readable(descriptor: RawFd) -> Self {
        let mut descriptors = PollFds::default();
        descriptors.push(descriptor);
        Self::Until(descriptors)
    }
}

#[derive(Default)]
pub struct Blocking {
    timeout: Option<Duration>,
    started: Option<Instant>,
    /// The count of signals or errors that the call began with.
    pub(super) baseline: Option<u64>,
    pause: Pause,
    sleeper: Option<Sleeper>,
    /// From the first sleep on. A signal that comes sooner is like one that came just before the call.
    signals: Option<HeldSignals>,
    /// Whether the last sleep may have left a signal pending.
    may_have_signal: bool,
    is_interrupted: bool,
}

impl Blocking {
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, ..Self::default() }
    }

    /// The time since a turn first found nothing, if the call goes on: it ends at the timeout, or once a signal's
    /// handler has run.
    fn elapsed(&mut self) -> Result<Duration> {
        let elapsed = self.started.get_or_insert_with(Instant::now).elapsed();
        match self.timeout {
            Some(timeout) if elapsed >= timeout => Err(Error::FI_ETIMEDOUT),
            _ if self.is_interrupted => Err(Errno::EINTR.into()),
            _ => Ok(elapsed),
        }
    }

    /// Ends a turn that has found nothing.
    pub(super) fn pause<R>(&mut self, pause: Pause) -> Poll<Result<R>> {
        self.elapsed()?;
        self.pause = pause;
        Poll::Pending
    }

    /// Repeats `attempt` until it gives something, or it is time to sleep until the progress set has news.
    #[inline]
    pub(super) fn turn<R>(
        &mut self,
        progress_set: &ProgressSet,
        mut attempt: impl FnMut() -> Option<R>,
    ) -> Poll<Result<R>> {
        // First, so that the attempt's own news need not signal the `Wakeup`.
        self.sleeper = None;
        loop {
            if let Some(outcome) = attempt() {
                return Poll::Ready(Ok(outcome));
            } else if self.elapsed()? >= SPIN {
                break;
            }
            std::hint::spin_loop();
        }
        self.signals.get_or_insert_with(HeldSignals::begin);
        let _uncancellable = Uncancellable::begin();
        (self.sleeper, self.pause) = progress_set.prepare_to_sleep();
        attempt().map_or(Poll::Pending, |outcome| Poll::Ready(Ok(outcome)))
    }

    /// Follows a turn that gave `Poll::Pending`. If the thread is cancelled, this unwinds.
    pub fn sleep(&mut self) {
        let signals = self.signals.get_or_insert_with(HeldSignals::begin);
        let elapsed = self.started.map_or(Duration::ZERO, |started| started.elapsed());
        let left = self.timeout.map(|timeout| timeout.saturating_sub(elapsed));
        let nap = |time| sleep(&mut PollFds::default(), Some(time), signals);
        let slept = match std::mem::take(&mut self.pause) {
            Pause::None => nap(Duration::ZERO),
            Pause::Yield => {
                std::thread::yield_now();
                nap(Duration::ZERO)
            }
            Pause::Nap => nap(POLL_INTERVAL),
            Pause::Until(mut descriptors) => {
                let pending = if self.may_have_signal { nap(Duration::ZERO) } else { Ok(false) };
                match pending.and_then(|_| sleep(&mut descriptors, left, signals)) {
                    // The limit on descriptors has been lowered below their number, or the kernel has no memory.
                    Err(Errno::EINVAL | Errno::ENOMEM) => nap(POLL_INTERVAL),
                    slept => slept,
                }
            }
        };
        (self.may_have_signal, self.is_interrupted) = (slept == Ok(true), slept == Err(Errno::EINTR));
    }
}
