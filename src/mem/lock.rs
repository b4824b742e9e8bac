//! A lock whose data path costs plain loads and stores, when the application serialises its data calls or one thread
//! makes them all.
//!
//! Other callers pay instead: one announces itself, fences every thread of the process, and waits for the data call
//! that may be inside.
//!
//! A thread that has made a long run of data calls on a thread-safe lock takes its *seat*, and the lock is then *biased*
//! to it. Any other thread ends the bias. It cannot free the seat, whose holder may have been preempted just before a
//! store to it. The holder does that itself, at its next call, and until then the lock is a mutex.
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

/// What a seat holds, if not a [`process::thread_id`]: the data calls are serial, or all take the mutex.
const ANYONE: u64 = 0;
const NOBODY: u64 = 2;
/// Added to the seat while a data call is inside without the mutex.
const INSIDE: u64 = 1;

/// The data calls in a row that earn a bias. Each bias that ends doubles them, so that its fence costs next to nothing.
const SHORTEST_RUN: u32 = 256;
const LONGEST_RUN: u32 = 1 << 20;

/// Whether data calls can come from several threads at once.
#[derive(Clone, Copy)]
pub struct Threading {
    serial: bool,
    may_bias: bool,
}

impl Threading {
    /// They can, and several threads are expected.
    pub const CONCURRENT: Self = Self { serial: false, may_bias: false };

    /// They can, but one thread may well make them all.
    pub fn biased() -> Self {
        Self { serial: false, may_bias: process::can_fence_all_threads() }
    }

    /// # Safety
    /// No two threads are ever inside [`Lock::data`], or hold its guard, on a lock made with this value, until
    /// [`Lock::make_concurrent`].
    pub unsafe fn serial() -> Self {
        Self { serial: process::can_fence_all_threads(), may_bias: false }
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
    /// Sends data calls to the mutex. It is clear only while they are serial or the lock is biased.
    contended: AtomicBool,
    /// Who may enter without the mutex, and [`INSIDE`]. While it names a thread, no other thread writes it.
    seat: AtomicU64,
    /// Changed only under the mutex, and never back to `true`.
    serial: AtomicBool,
    may_bias: bool,
    /// Used only under the mutex, as are the last caller, its data calls in a row, and how many earn a bias.
    biased: AtomicBool,
    last_caller: AtomicU64,
    run: AtomicU32,
    needed_run: AtomicU32,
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
        Self {
            contended: (!threading.serial).into(),
            seat: if threading.serial { ANYONE } else { NOBODY }.into(),
            serial: threading.serial.into(),
            may_bias: threading.may_bias,
            biased: false.into(),
            last_caller: NOBODY.into(),
            run: 0.into(),
            needed_run: SHORTEST_RUN.into(),
            expecting: 0.into(),
            contended_since: 0.into(),
            mutex: RawMutex::INIT,
            value: UnsafeCell::new(value),
        }
    }

    /// For calls that the threading level covers.
    #[inline(always)]
    pub fn data(&self) -> Guard<'_, T> {
        self.data_if_serial().unwrap_or_else(|| self.lock_for_data())
    }

    /// As [`Self::data`], if that needs no mutex: data calls are serial, or the lock is biased to this thread.
    #[inline(always)]
    pub fn data_if_serial(&self) -> Option<Guard<'_, T>> {
        let seat = self.seat.load(Ordering::Relaxed);
        // A nested call finds `INSIDE`, and so matches neither.
        let has_entered =
            if seat == ANYONE { self.enter(ANYONE) } else { seat == process::thread_id() && self.enter(seat) };
        has_entered.then(|| Guard { lock: self, holds_mutex: false, exclusive: std::marker::PhantomData })
    }

    #[inline(always)]
    fn enter(&self, seat: u64) -> bool {
        self.seat.store(seat + INSIDE, Ordering::Relaxed);
        // Becomes a full fence when `shut_out` fences all threads.
        compiler_fence(Ordering::SeqCst);
        // Acquire: pairs with the release in `unlock`.
        let is_contended = self.contended.load(Ordering::Acquire);
        if is_contended {
            self.leave();
        }
        !is_contended
    }

    #[inline(always)]
    fn leave(&self) {
        // Release: pairs with the acquire in `shut_out`, which may also read the store of a call that was turned away.
        self.seat.store(self.seat.load(Ordering::Relaxed) & !INSIDE, Ordering::Release);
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
        self.leave();
        Some(outcome)
    }

    #[cold]
    #[inline(never)]
    fn drop_serial_guard(&self) {
        drop(Guard { lock: self, holds_mutex: false, exclusive: std::marker::PhantomData });
    }

    #[inline(never)]
    fn lock_for_data(&self) -> Guard<'_, T> {
        let caller = process::thread_id();
        let own_seat = if self.serial.load(Ordering::Relaxed) { ANYONE } else { caller };
        let is_nested = self.seat.load(Ordering::Relaxed) == own_seat + INSIDE;
        assert!(!is_nested, "a data call has begun inside another on the same object");
        self.mutex.lock();
        if self.may_bias {
            self.settle_bias(caller);
            self.extend_run(caller);
        } else {
            // Against a nested call, if data calls are serial.
            self.contended.store(true, Ordering::Relaxed);
        }
        Guard { lock: self, holds_mutex: true, exclusive: std::marker::PhantomData }
    }

    /// For calls that may come from any thread at any time.
    pub fn control(&self) -> Guard<'_, T> {
        self.mutex.lock();
        if self.may_bias {
            self.settle_bias(process::thread_id());
        } else if self.serial.load(Ordering::Relaxed) {
            self.shut_out();
        }
        Guard { lock: self, holds_mutex: true, exclusive: std::marker::PhantomData }
    }

    /// Under the mutex: ends another thread's bias and run, or frees the seat of a caller whose bias has been ended.
    #[inline(always)]
    fn settle_bias(&self, caller: u64) {
        let is_seated = self.seat.load(Ordering::Relaxed) == caller;
        match (self.biased.load(Ordering::Relaxed), is_seated) {
            // Against a nested call.
            (true, true) => self.contended.store(true, Ordering::Relaxed),
            (true, false) => self.end_bias(),
            (false, true) => self.seat.store(NOBODY, Ordering::Relaxed),
            (false, false) => {}
        }
        if self.last_caller.load(Ordering::Relaxed) != caller {
            self.last_caller.store(caller, Ordering::Relaxed);
            self.run.store(0, Ordering::Relaxed);
        }
    }

    #[cold]
    fn end_bias(&self) {
        self.shut_out();
        self.biased.store(false, Ordering::Relaxed);
        self.needed_run.store(LONGEST_RUN.min(2 * self.needed_run.load(Ordering::Relaxed)), Ordering::Relaxed);
    }

    /// Under the mutex: counts a data call. A bias that it earns begins with `unlock`.
    #[inline(always)]
    fn extend_run(&self, caller: u64) {
        let run = self.run.load(Ordering::Relaxed);
        if run < self.needed_run.load(Ordering::Relaxed) {
            self.run.store(run + 1, Ordering::Relaxed);
        } else if self.seat.load(Ordering::Relaxed) == NOBODY {
            self.seat.store(caller, Ordering::Relaxed);
            self.biased.store(true, Ordering::Relaxed);
        }
    }

    /// Under the mutex: sends data calls to it, and waits for the one that may be inside without it.
    fn shut_out(&self) {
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
        // Acquire: pairs with the release in `leave`.
        while self.seat.load(Ordering::Acquire) & INSIDE != 0 {
            backoff.snooze();
        }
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

    /// From now on data calls may come from several threads at once. Those that were serial take the mutex for good.
    pub fn make_concurrent(&self) {
        let _guard = self.control();
        self.serial.store(false, Ordering::Relaxed);
    }

    #[inline(never)]
    fn unlock(&self) {
        let has_plain_path = self.serial.load(Ordering::Relaxed) || self.biased.load(Ordering::Relaxed);
        if has_plain_path && self.expecting.load(Ordering::Relaxed) == 0 {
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
        if self.holds_mutex { self.lock.unlock() } else { self.lock.leave() }
    }
}

impl<T: Poison> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mutex, or the seat with its bias or the promise of `Threading::serial`, admit one guard at a time.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T: Poison> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the mutex, or the seat with its bias or the promise of `Threading::serial`, admit one guard at a time.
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

    /// Makes data calls until the lock is biased to this thread, and says how many that took.
    fn earn_bias<T: Poison>(lock: &Lock<T>) -> Option<u32> {
        (0..8 * SHORTEST_RUN).find(|_| lock.data_if_serial().is_some() || (drop(lock.data()), false).1)
    }

    fn biased<T: Poison>(value: T) -> Lock<T> {
        let lock = Lock::new(Threading::biased(), value);
        assert_eq!(earn_bias(&lock), Some(SHORTEST_RUN + 1));
        lock
    }

    fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    #[test]
    fn a_bias_outlasts_its_own_threads_control_calls_and_costs_more_after_anothers() {
        let lock = biased(0);
        bump(lock.control());
        assert_eq!(elsewhere(|| lock.if_serial(|count| *count)), None);
        assert_eq!(lock.if_serial(|count| *count), Some(1));
        elsewhere(|| bump(lock.control()));
        assert_eq!(earn_bias(&lock), Some(2 * SHORTEST_RUN + 1));
        assert_eq!(earn_bias(&Lock::new(Threading::CONCURRENT, 0)), None);
    }

    #[test]
    fn a_bias_moves_only_once_its_thread_has_left_the_seat() {
        let lock = biased(0);
        assert_eq!(elsewhere(|| earn_bias(&lock)), None);
        bump(lock.data());
        assert!(elsewhere(|| earn_bias(&lock)).is_some());
        assert!(lock.data_if_serial().is_none());
    }

    #[test]
    fn a_second_thread_waits_for_the_biased_call_that_is_inside() {
        let lock = biased(0);
        std::thread::scope(|scope| {
            let mut inside = lock.data_if_serial().unwrap();
            let second = scope.spawn(|| *lock.data());
            while !lock.contended.load(Ordering::Relaxed) {
                std::thread::yield_now();
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
            *inside = 7;
            drop(inside);
            assert_eq!(second.join().unwrap(), 7);
        });
    }

    #[test]
    fn threads_that_keep_taking_the_bias_from_each_other_lose_no_update() {
        let lock = biased(0);
        let work = || {
            for _ in 0..2_000 {
                (0..200).for_each(|_| bump(lock.data()));
                let guard = lock.control();
                lock.needed_run.store(1, Ordering::Relaxed);
                bump(guard);
            }
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(work));
            work();
        });
        assert_eq!(*lock.control(), 4 * 2_000 * 201);
    }

    #[test]
    fn a_biased_lock_refuses_nested_calls_and_is_poisoned_by_a_panic() {
        let lock = biased(Poisonable { healthy: Some(7), poisoned: None });
        let outer = lock.control();
        assert!(lock.data_if_serial().is_none());
        drop(outer);
        assert!(catch_unwind(AssertUnwindSafe(|| lock.if_serial(|_| drop(lock.data())))).is_err());
        assert_eq!(elsewhere(|| lock.data().poisoned), Some(7));
    }
}
