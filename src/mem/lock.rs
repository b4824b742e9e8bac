//! A lock whose data path costs two plain stores and a load when the application serialises its data calls.
//!
//! Control calls must stay thread safe even then. They pay instead: one announces itself, fences every
//! thread of the process, and waits for the data call that may be inside.

use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, compiler_fence},
};

use crossbeam_utils::Backoff;
use parking_lot::{RawMutex, lock_api::RawMutex as _};

use crate::os::process;

/// The number of the latest fence of all threads to begin, and the highest of those that have ended.
static FENCES_BEGUN: AtomicU64 = AtomicU64::new(0);
static FENCES_ENDED: AtomicU64 = AtomicU64::new(0);

/// Whether data calls can come from several threads at once.
#[derive(Clone, Copy)]
pub struct Threading {
    serial: bool,
}

impl Threading {
    pub const CONCURRENT: Self = Self { serial: false };

    /// # Safety
    /// No two threads are ever inside [`Lock::data`], or hold its guard, on a lock made with this value, until
    /// [`Lock::make_concurrent`].
    pub unsafe fn serial() -> Self {
        Self { serial: process::can_fence_all_threads() }
    }

    #[inline]
    pub fn is_serial(self) -> bool {
        self.serial
    }
}

pub struct Lock<T> {
    /// Sends data calls to the mutex: always if they are concurrent, otherwise during a control call.
    contended: AtomicBool,
    /// A data call is inside without the mutex.
    inside: AtomicBool,
    /// Changed only under the mutex, and never back to `true`.
    serial: AtomicBool,
    /// The callers that expect control calls, for whom `contended` stays set, and the last fence that began before it
    /// was. Both are used only under the mutex.
    expecting: AtomicU32,
    contended_since: AtomicU64,
    mutex: RawMutex,
    value: UnsafeCell<T>,
}

// SAFETY: a guard gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    holds_mutex: bool,
    /// Sharing a guard shares the value, so it must not be `Sync` on the strength of `T: Send`.
    exclusive: std::marker::PhantomData<&'a mut T>,
}

impl<T> Lock<T> {
    pub fn new(threading: Threading, value: T) -> Self {
        let (contended, inside) = (AtomicBool::new(!threading.serial), AtomicBool::new(false));
        Self {
            contended,
            inside,
            serial: threading.serial.into(),
            expecting: 0.into(),
            contended_since: 0.into(),
            mutex: RawMutex::INIT,
            value: UnsafeCell::new(value),
        }
    }

    /// For calls that the threading level covers. It is not re-entrant.
    #[inline(always)]
    pub fn data(&self) -> Guard<'_, T> {
        let serial = self.serial.load(Ordering::Relaxed).then(|| self.data_if_serial()).flatten();
        serial.unwrap_or_else(|| self.lock_for_data())
    }

    /// As [`Self::data`], if that needs no mutex.
    #[inline(always)]
    pub fn data_if_serial(&self) -> Option<Guard<'_, T>> {
        // If calls are concurrent, `contended` is always set and nothing reads `inside`.
        self.inside.store(true, Ordering::Relaxed);
        // Becomes a full fence when `control` fences all threads.
        compiler_fence(Ordering::SeqCst);
        // Acquire: pairs with the release in `unlock`.
        if self.contended.load(Ordering::Acquire) {
            // Release: the control call may read this store rather than the one that ended our last visit.
            self.inside.store(false, Ordering::Release);
            return None;
        }
        Some(Guard { lock: self, holds_mutex: false, exclusive: std::marker::PhantomData })
    }

    #[inline(never)]
    fn lock_for_data(&self) -> Guard<'_, T> {
        self.mutex.lock();
        Guard { lock: self, holds_mutex: true, exclusive: std::marker::PhantomData }
    }

    /// For calls that may come from any thread at any time.
    pub fn control(&self) -> Guard<'_, T> {
        self.mutex.lock();
        if self.serial.load(Ordering::Relaxed) {
            self.contended.store(true, Ordering::SeqCst);
            // Any fence will do that began after `contended` was set.
            if self.expecting.load(Ordering::Relaxed) == 0
                || FENCES_ENDED.load(Ordering::SeqCst) <= self.contended_since.load(Ordering::Relaxed)
            {
                let number = FENCES_BEGUN.fetch_add(1, Ordering::SeqCst) + 1;
                process::fence_all_threads();
                FENCES_ENDED.fetch_max(number, Ordering::SeqCst);
            }
            let backoff = Backoff::new();
            // Acquire: pairs with the release in `Guard::drop`.
            while self.inside.load(Ordering::Acquire) {
                backoff.snooze();
            }
        }
        Guard { lock: self, holds_mutex: true, exclusive: std::marker::PhantomData }
    }

    /// Between `true` and `false`, data calls take the mutex. Control calls on any number of such locks share one fence.
    pub fn expect_control_calls(&self, are_coming: bool) {
        self.mutex.lock();
        if !are_coming {
            self.expecting.fetch_sub(1, Ordering::Relaxed);
        } else if self.expecting.fetch_add(1, Ordering::Relaxed) == 0 {
            self.contended.store(true, Ordering::SeqCst);
            self.contended_since.store(FENCES_BEGUN.load(Ordering::SeqCst), Ordering::Relaxed);
        }
        self.unlock();
    }

    /// Makes [`Self::data_if_serial`] fail until the mutex is next taken. It waits for nothing, so a forked child can
    /// call it whatever its parent's threads held.
    pub fn bar_serial_path(&self) {
        self.contended.store(true, Ordering::Relaxed);
    }

    /// From now on data calls take the mutex, and so may come from several threads at once.
    pub fn make_concurrent(&self) {
        let _guard = self.control();
        self.serial.store(false, Ordering::Relaxed);
    }

    #[inline(never)]
    fn unlock(&self) {
        if self.serial.load(Ordering::Relaxed) && self.expecting.load(Ordering::Relaxed) == 0 {
            self.contended.store(false, Ordering::Release);
        }
        // SAFETY: only the holder of the mutex calls this.
        unsafe { self.mutex.unlock() };
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.holds_mutex { self.lock.unlock() } else { self.lock.inside.store(false, Ordering::Release) }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_calls_exclude_a_serial_data_thread() {
        // SAFETY: one thread calls `data`.
        let lock = Lock::new(unsafe { Threading::serial() }, 0_u64);
        let bump = |mut count: Guard<u64>| *count = std::hint::black_box(*count) + 1;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..2_000_000).for_each(|_| bump(lock.data())));
            (0..2_000).for_each(|_| bump(lock.control()));
        });
        assert_eq!(*lock.control(), 2_002_000);
    }

    #[test]
    fn control_calls_that_share_a_fence_exclude_a_serial_data_thread() {
        // SAFETY: one thread calls `data`.
        let locks = [(); 3].map(|()| Lock::new(unsafe { Threading::serial() }, 0_u64));
        let bump = |mut count: Guard<u64>| *count = std::hint::black_box(*count) + 1;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..300_000).for_each(|_| locks.iter().for_each(|lock| bump(lock.data()))));
            for _ in 0..2_000 {
                locks.iter().for_each(|lock| lock.expect_control_calls(true));
                locks.iter().for_each(|lock| bump(lock.control()));
                locks.iter().for_each(|lock| lock.expect_control_calls(false));
            }
        });
        assert_eq!(locks.each_ref().map(|lock| *lock.control()), [302_000; 3]);
    }

    #[test]
    fn a_lock_made_concurrent_takes_a_second_data_thread() {
        // SAFETY: the second thread calls `data` only after `make_concurrent`.
        let lock = Lock::new(unsafe { Threading::serial() }, 0_u64);
        let bump = |mut count: Guard<u64>| *count = std::hint::black_box(*count) + 1;
        std::thread::scope(|scope| {
            scope.spawn(|| (0..500_000).for_each(|_| bump(lock.data())));
            lock.make_concurrent();
            (0..500_000).for_each(|_| bump(lock.data()));
        });
        assert_eq!(*lock.control(), 1_000_000);
    }
}
