//! Counters of operations that have ended, well or badly.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, Release, SeqCst},
        },
    },
    time::Duration,
};

use super::{Domain, WaitKind, Watch};
use crate::base::{Error, Result, refuse};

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
    /// Whether a success needs only a plain store: calls are serial, and no work has ever waited here.
    plain: AtomicBool,
    /// Whether it drives all the endpoints of its domain, for deferred work's sake.
    enlisted: AtomicBool,
    /// The lowest threshold that work waits for.
    due_at: AtomicU64,
    pub watch: Arc<Watch>,
    pub domain: Arc<Domain>,
}

impl Counter {
    pub fn new(domain: Arc<Domain>, wait: WaitKind) -> Result<Self> {
        let (watch, plain) = (Arc::new(Watch::new(domain.threading, wait)?), domain.threading.is_serial().into());
        let (enlisted, due_at) = (AtomicBool::new(false), AtomicU64::new(u64::MAX));
        Ok(Self { successes: Count::default(), errors: Count::default(), plain, enlisted, due_at, watch, domain })
    }

    fn count(&self, errors: bool) -> &Count {
        if errors { &self.errors } else { &self.successes }
    }

    /// Counts one operation.
    #[inline]
    pub fn note(&self, failed: bool) {
        if self.plain.load(Relaxed) && !failed {
            self.successes.value.store(self.successes.value.load(Relaxed).wrapping_add(1), Release);
            self.watch.wake();
        } else {
            self.note_slowly(failed);
        }
    }

    #[inline(never)]
    fn note_slowly(&self, failed: bool) {
        self.count(failed).value.fetch_add(1, SeqCst);
        self.watch.wake();
        self.release_work();
    }

    /// Leaves deferred work to the caller.
    pub(super) fn change(&self, errors: bool, change: impl Fn(u64) -> u64) -> &Self {
        // The closure never declines.
        let _ = self.count(errors).value.fetch_update(SeqCst, SeqCst, |old| Some(change(old)));
        self.watch.wake();
        self
    }

    /// Says whether any may have been due.
    fn release_work(&self) -> bool {
        let [successes, errors] = self.values();
        let is_due = successes.saturating_add(errors) >= self.due_at.load(SeqCst);
        if is_due {
            self.domain.deferred.release(self);
        }
        is_due
    }

    pub(super) fn watch_for(&self, threshold: u64) {
        self.due_at.store(threshold, SeqCst);
    }

    /// From now on it may be counted on by threads that the application does not serialise.
    pub fn expect_threads(&self) {
        self.plain.store(false, Relaxed);
    }

    /// Readies it for a part in deferred work, which may run through any endpoint of the domain.
    pub fn enlist(&self, domain: &Arc<Domain>) -> Result {
        if !Arc::ptr_eq(domain, &self.domain) {
            return Err(refuse!(DOMAIN, "deferred work can only use the counters of its own domain"));
        } else if !self.enlisted.load(SeqCst) {
            self.expect_threads();
            domain.follow(&self.watch)?;
            self.enlisted.store(true, SeqCst);
        }
        Ok(())
    }

    /// The application's own change, which starts the work that it releases.
    pub fn update(&self, errors: bool, change: impl Fn(u64) -> u64) {
        if self.change(errors, change).release_work() {
            self.progress();
        }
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
