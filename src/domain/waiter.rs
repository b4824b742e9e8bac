//! A descriptor to sleep on: the endpoints' descriptors, and an event for news from this process.
//!
//! A sleeper arms, looks again, and sleeps. One thread at a time sleeps on the descriptor; the others wait for
//! the end of its round, so that none can clear an event that another has yet to see.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{
    base::{Error, Result},
    os::poll::{self, Event, Poller},
};

#[derive(Default)]
struct Round {
    number: u64,
    has_leader: bool,
}

pub struct Waiter {
    armed: AtomicBool,
    poller: Poller,
    event: Event,
    round: Mutex<Round>,
    round_ended: Condvar,
}

impl Waiter {
    pub(super) fn new() -> nix::Result<Self> {
        let (poller, event) = (Poller::new()?, Event::new()?);
        poller.add(&event, 0)?;
        Ok(Self { armed: AtomicBool::new(false), poller, event, round: Mutex::default(), round_ended: Condvar::new() })
    }

    pub fn add(&self, descriptor: BorrowedFd) -> Result {
        let added = self.poller.add(descriptor, 0).map_err(Error::from);
        added.inspect_err(|error| log::warn!("cannot join an endpoint to a wait object: {error}"))
    }

    pub fn remove(&self, descriptor: BorrowedFd) {
        self.poller.remove(descriptor);
    }

    /// The change that it follows was made under a lock that sleepers take after arming, or with `SeqCst`.
    #[inline]
    pub fn wake(&self) {
        if self.armed.load(SeqCst) && self.armed.swap(false, SeqCst) {
            self.event.set();
        }
    }

    /// Gives the round to sleep in.
    pub(super) fn arm(&self) -> u64 {
        let number = self.round.lock().number;
        self.armed.store(true, SeqCst);
        number
    }

    /// Arms for a sleeper outside the library.
    pub(super) fn reset(&self) {
        let mut round = self.round.lock();
        if !round.has_leader {
            self.end_round(&mut round);
        }
        self.armed.store(true, SeqCst);
    }

    pub(super) fn sleep(&self, number: u64, timeout: Option<Duration>) {
        let mut round = self.round.lock();
        match timeout {
            _ if round.number != number => {}
            _ if !round.has_leader => {
                round.has_leader = true;
                MutexGuard::unlocked(&mut round, || poll::wait_readable(self.as_fd(), timeout));
                self.end_round(&mut round);
            }
            Some(timeout) => drop(self.round_ended.wait_for(&mut round, timeout)),
            None => self.round_ended.wait(&mut round),
        }
    }

    fn end_round(&self, round: &mut Round) {
        self.event.clear();
        *round = Round { number: round.number + 1, has_leader: false };
        self.round_ended.notify_all();
    }
}

impl AsFd for Waiter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
