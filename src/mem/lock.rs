//! A lock whose data path costs two plain stores and a load when the application serialises its data calls.
//!
//! Control calls must stay thread safe even then. They pay instead: one announces itself, fences every
//! thread of the process, and waits for the data call that may be inside.
//!
//! A thread that takes a lock which it holds never gets a second guard: it panics, or waits for ever as on any mutex.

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

/// A value under a [`Lock`]. A panic may leave it half changed, and the process goes on, since panics stop in `abi/`.
pub trait Poison {
    /// `false` if no panic can do that, so that a guard need not look for one.
    const IS_NEEDED: bool = true;

    /// Makes the value refuse all further use but its close. It runs while the panic unwinds, and must not panic
    /// itself.
    fn poison(&mut self) {}
}

/// An `Option` that a panic empties. The half-changed value is set aside, for whoever has to take it apart.
pub struct Poisonable<T> {
    pub healthy: Option<T>,
    pub poisoned: Option<T>,
}

impl<T> Poison for Poisonable<T> {
    fn poison(&mut self) {
        self.poisoned = self.healthy.take().or(self.poisoned.take());
    }
}

/// Guards an endpoint's state or a queue's list of endpoints. Data calls use [`Self::data`], others [`Self::control`].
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

pub struct Guard<'a, T: Poison> {
    lock: &'a Lock<T>,
    holds_mutex: bool,
    /// Sharing a guard shares the value, so it must not be `Sync` on the strength of `T: Send`.
    exclusive: std::marker::PhantomData<&'a mut T>,
}

impl<T: Poison> Lock<T> {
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

    /// For calls that the threading level covers.
    #[inline(always)]
    pub fn data(&self) -> Guard<'_, T> {
        let serial = self.serial.load(Ordering::Relaxed).then(|| self.data_if_serial()).flatten();
        serial.unwrap_or_else(|| self.lock_for_data())
    }

    /// As [`Self::data`], if that needs no mutex.
    #[inline(always)]
    pub fn data_if_serial(&self) -> Option<Guard<'_, T>> {
        // If calls are concurrent, `contended` is always set and `inside` means nothing.
        let was_inside = self.inside.load(Ordering::Relaxed);
        self.inside.store(true, Ordering::Relaxed);
        // Becomes a full fence when `control` fences all threads.
        compiler_fence(Ordering::SeqCst);
        // Acquire: pairs with the release in `unlock`.
        if self.contended.load(Ordering::Acquire) | was_inside {
            // Release: the control call may read this store rather than the one that ended our last visit.
            self.inside.store(was_inside, Ordering::Release);
            return None;
        }
        Some(Guard { lock: self, holds_mutex: false, exclusive: std::marker::PhantomData })
    }

    /// As [`Self::data_if_serial`], for the small-message path: only a `work` that panics pays for poisoning.
    #[inline(always)]
    pub fn if_serial<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        /// Stands for the guard while a panic unwinds. The guard's own drop would have to find it on the stack.
        struct OnPanic<'a, T: Poison>(&'a Lock<T>);
        impl<T: Poison> Drop for OnPanic<'_, T> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.drop_serial_guard();
            }
        }
        let (mut guard, on_panic) = (std::mem::ManuallyDrop::new(self.data_if_serial()?), OnPanic(self));
        let outcome = work(&mut guard);
        std::mem::forget(on_panic);
        self.inside.store(false, Ordering::Release);
        Some(outcome)
    }

    #[cold]
    #[inline(never)]
    fn drop_serial_guard(&self) {
        drop(Guard { lock: self, holds_mutex: false, exclusive: std::marker::PhantomData });
    }

    #[inline(never)]
    fn lock_for_data(&self) -> Guard<'_, T> {
        // While data calls are serial, only this thread can have set `inside`.
        let is_nested = self.serial.load(Ordering::Relaxed) && self.inside.load(Ordering::Relaxed);
        assert!(!is_nested, "a data call has begun inside another on the same object");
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

    /// Between `true` and `false`, data calls take the mutex. Control calls on any number of such locks share one
    /// fence.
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

impl<T: Poison> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if T::IS_NEEDED && std::thread::panicking() {
            self.poison();
        }
        if self.holds_mutex { self.lock.unlock() } else { self.lock.inside.store(false, Ordering::Release) }
    }
}

impl<T: Poison> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mutex, or `inside` and the promise behind `Threading::serial`, admit one guard at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T: Poison> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the mutex, or `inside` and the promise behind `Threading::serial`, admit one guard at a time.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    impl Poison for u64 {}

    fn serial<T: Poison>(value: T) -> Lock<T> {
        // SAFETY: in each test one thread calls `data`, and a second only after `make_concurrent`.
        let lock = Lock::new(unsafe { Threading::serial() }, value);
        assert!(lock.data_if_serial().is_some(), "without membarrier(2) these tests would only try a mutex");
        lock
    }

    fn bump(mut count: Guard<u64>) {
        *count = std::hint::black_box(*count) + 1;
    }

    #[test]
    fn control_calls_exclude_a_serial_data_thread() {
        let lock = serial(0);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..2_000_000).for_each(|_| bump(lock.data())));
            (0..2_000).for_each(|_| bump(lock.control()));
        });
        assert_eq!(lock.if_serial(|count| *count), Some(2_002_000));
    }

    #[test]
    fn control_calls_that_share_a_fence_exclude_a_serial_data_thread() {
        let locks = [0; 3].map(serial);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..300_000).for_each(|_| locks.iter().for_each(|lock| bump(lock.data()))));
            for _ in 0..2_000 {
                locks.iter().for_each(|lock| lock.expect_control_calls(true));
                locks.iter().for_each(|lock| bump(lock.control()));
                locks.iter().for_each(|lock| lock.expect_control_calls(false));
            }
        });
        assert_eq!(locks.each_ref().map(|lock| lock.if_serial(|count| *count)), [Some(302_000); 3]);
    }

    #[test]
    fn a_lock_made_concurrent_takes_a_second_data_thread() {
        let lock = serial(0);
        std::thread::scope(|scope| {
            scope.spawn(|| (0..500_000).for_each(|_| bump(lock.data())));
            lock.make_concurrent();
            (0..500_000).for_each(|_| bump(lock.data()));
        });
        assert_eq!(*lock.control(), 1_000_000);
    }

    #[test]
    fn a_nested_data_call_gets_no_second_guard() {
        for expects_control_calls in [false, true] {
            let lock = serial(0);
            let outer = lock.data();
            if expects_control_calls {
                lock.expect_control_calls(true);
            }
            assert!(lock.data_if_serial().is_none());
            assert!(catch_unwind(AssertUnwindSafe(|| drop(lock.data()))).is_err());
            drop(outer);
            bump(lock.data());
        }
    }

    #[test]
    fn a_panic_under_any_kind_of_guard_poisons_the_value_and_frees_the_lock() {
        let fail = |_: &mut Poisonable<u8>| panic!("on purpose");
        for way in 0..3 {
            let lock = serial(Poisonable { healthy: Some(7), poisoned: None });
            let call = || match way {
                0 => _ = lock.if_serial(fail),
                1 => _ = fail(&mut lock.data()),
                _ => _ = fail(&mut lock.control()),
            };
            assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
            assert_eq!((lock.if_serial(|value| value.healthy), lock.control().poisoned), (Some(None), Some(7)));
        }
    }
}
