//! Counters of operations that have ended, well or badly.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Relaxed, Release, SeqCst},
        },
    },
    time::Duration,
};

use super::{Domain, WaitKind, Watch};
use crate::base::{Error, Result};

#[derive(Default)]
struct Count {
    value: AtomicU64,
    /// The value that the application last read.
    seen: AtomicU64,
}

impl Count {
    fn read(&self) -> u64 {
        let value = self.value.load(SeqCst);
        self.seen.store(value, Relaxed);
        value
    }

    fn has_changed(&self) -> bool {
        self.value.load(SeqCst) != self.seen.load(Relaxed)
    }
}

pub struct Counter {
    successes: Count,
    errors: Count,
    serial: bool,
    pub watch: Arc<Watch>,
    pub domain: Arc<Domain>,
}

impl Counter {
    pub fn new(domain: Arc<Domain>, wait: WaitKind) -> Result<Self> {
        let (watch, serial) = (Arc::new(Watch::new(domain.threading, wait)?), domain.threading.is_serial());
        Ok(Self { successes: Count::default(), errors: Count::default(), serial, watch, domain })
    }

    fn count(&self, errors: bool) -> &Count {
        if errors { &self.errors } else { &self.successes }
    }

    /// Counts one operation.
    #[inline]
    pub fn note(&self, failed: bool) {
        if self.serial && !failed {
            self.successes.value.store(self.successes.value.load(Relaxed).wrapping_add(1), Release);
            self.watch.wake();
        } else {
            self.add(failed, 1);
        }
    }

    pub fn add(&self, errors: bool, amount: u64) {
        self.count(errors).value.fetch_add(amount, SeqCst);
        self.watch.wake();
    }

    pub fn set(&self, errors: bool, value: u64) {
        self.count(errors).value.store(value, SeqCst);
        self.watch.wake();
    }

    /// Successes and errors, without progress.
    pub fn values(&self) -> [u64; 2] {
        [&self.successes, &self.errors].map(|count| count.value.load(SeqCst))
    }

    pub fn progress(&self) {
        self.watch.progress(|| self.successes.has_changed());
    }

    pub fn read(&self, errors: bool) -> u64 {
        self.progress();
        self.count(errors).read()
    }

    /// Ends with `Error::AVAILABLE` if there are errors that the application has not heard of.
    pub fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result {
        let errors = self.errors.seen.load(Relaxed);
        let attempt = || {
            self.progress();
            if self.successes.read() >= threshold {
                Some(Ok(()))
            } else {
                (self.errors.read() != errors).then_some(Err(Error::AVAILABLE))
            }
        };
        self.watch.wait(timeout, attempt).unwrap_or(Err(Error::TIMED_OUT))
    }

    /// Whether the application may wait on the descriptor. A change refuses that once.
    pub fn try_wait(&self) -> bool {
        let quiet = self.watch.try_wait() && !self.successes.has_changed() && !self.errors.has_changed();
        self.successes.read();
        self.errors.read();
        quiet
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.domain.unfollow(&self.watch);
    }
}
