//! Counters of operations that have ended, well or badly.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, Release, SeqCst},
        },
    },
    task::Poll,
};

use super::{Blocking, Domain, ProgressSet, WaitKind, Waitable};
use crate::base::{Error, Result, refuse};

/// The value is the sum of two parts, so that a plain store never overwrites another thread's change.
#[derive(Default)]
struct SplitCount {
    /// Changed only by the data calls that the application serialises.
    serial: AtomicU64,
    /// Changed by any thread, with atomic operations.
    shared: AtomicU64,
    /// The value that the application last read.
    seen: AtomicU64,
}

impl SplitCount {
    fn value(&self) -> u64 {
        self.serial.load(SeqCst).wrapping_add(self.shared.load(SeqCst))
    }

    fn read(&self) -> u64 {
        let value = self.value();
        self.seen.store(value, Relaxed);
        value
    }

    fn has_changed(&self) -> bool {
        self.value() != self.seen.load(Relaxed)
    }
}

/// `fid_cntr`. Endpoints and regions count on it with [`Self::note`]; reading it drives the endpoints that are bound.
pub struct Counter {
    successes: SplitCount,
    errors: SplitCount,
    /// The errors that the application knows of, because it has read them or made them itself.
    known_errors: AtomicU64,
    /// Whether a success may need only a plain store: no work has ever waited here.
    plain: AtomicBool,
    /// The lowest threshold that work waits for.
    pub(super) due_at: AtomicU64,
    pub progress_set: ProgressSet,
    pub domain: Arc<Domain>,
}

impl Counter {
    pub fn new(domain: Arc<Domain>, wait: WaitKind) -> Self {
        let (successes, errors, known_errors) = Default::default();
        let (progress_set, plain, due_at) = (ProgressSet::new(domain.threading, wait), true.into(), u64::MAX.into());
        Self { successes, errors, known_errors, plain, due_at, progress_set, domain }
    }

    fn count(&self, errors: bool) -> &SplitCount {
        if errors { &self.errors } else { &self.successes }
    }

    /// Counts one operation.
    #[inline]
    pub fn note(&self, failed: bool) {
        if !failed && self.plain.load(Relaxed) && self.domain.is_serial_data_call() {
            self.successes.serial.store(self.successes.serial.load(Relaxed).wrapping_add(1), Release);
            self.progress_set.wake();
        } else {
            self.note_slowly(failed);
        }
    }

    #[inline(never)]
    fn note_slowly(&self, failed: bool) {
        self.count(failed).shared.fetch_add(1, SeqCst);
        self.progress_set.wake();
        self.release_work();
    }

    /// Leaves deferred work to the caller.
    pub(super) fn change(&self, errors: bool, change: impl Fn(u64) -> u64) {
        let count = self.count(errors);
        let serial = count.serial.load(SeqCst);
        // The closures never decline.
        let _ = count
            .shared
            .fetch_update(SeqCst, SeqCst, |shared| Some(change(shared.wrapping_add(serial)).wrapping_sub(serial)));
        if errors {
            let _ = self.known_errors.fetch_update(SeqCst, SeqCst, |known| Some(change(known)));
        }
        self.progress_set.wake();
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

    /// From now on it may be counted on by threads that the application does not serialise.
    pub fn expect_threads(&self) {
        self.plain.store(false, Relaxed);
    }

    /// Readies it for a part in deferred work, which may run through any endpoint of the domain.
    pub fn prepare_for_deferred_work(&self, domain: &Arc<Domain>) -> Result {
        if !Arc::ptr_eq(domain, &self.domain) {
            return Err(refuse!(FI_EDOMAIN, "deferred work can only use the counters of its own domain"));
        }
        self.expect_threads();
        if self.progress_set.followed.get().is_none() {
            domain.follow(&self.progress_set);
        }
        Ok(())
    }

    /// The application's own change, which starts the work that it releases.
    pub fn update(&self, errors: bool, change: impl Fn(u64) -> u64) {
        self.change(errors, change);
        if self.release_work() {
            self.progress();
        }
    }

    /// Successes and errors, without progress.
    pub fn values(&self) -> [u64; 2] {
        [&self.successes, &self.errors].map(SplitCount::value)
    }

    pub fn progress(&self) {
        self.progress_set.progress(|| self.successes.has_changed());
    }

    pub fn read(&self, errors: bool) -> u64 {
        self.progress();
        if errors { self.read_errors() } else { self.successes.read() }
    }

    fn read_errors(&self) -> u64 {
        let errors = self.errors.read();
        self.known_errors.store(errors, Relaxed);
        errors
    }

    /// One turn of a wait. It ends with `Error::FI_EAVAIL` if the errors change, or some are new to the application.
    pub fn wait(&self, threshold: u64, blocking: &mut Blocking) -> Poll<Result> {
        let errors = *blocking.baseline.get_or_insert_with(|| self.known_errors.load(Relaxed));
        let attempt = || {
            self.progress();
            if self.successes.read() >= threshold {
                Some(Ok(()))
            } else {
                (self.read_errors() != errors).then_some(Err(Error::FI_EAVAIL))
            }
        };
        blocking.turn(&self.progress_set, attempt).map(|ended| ended?)
    }
}

impl Waitable for Counter {
    fn progress_set(&self) -> &ProgressSet {
        &self.progress_set
    }

    fn domain(&self) -> Option<&Domain> {
        Some(&self.domain)
    }

    /// A change is news once. The application has yet to learn that it was an error.
    fn take_news(&self) -> bool {
        let seen = [&self.successes, &self.errors].map(|count| count.seen.load(Relaxed));
        seen != [self.successes.read(), self.errors.read()]
    }
}
