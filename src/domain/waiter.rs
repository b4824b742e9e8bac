//! Who has to be woken when a queue or a counter has news, and the endpoints' descriptors that show news from peers.
//!
//! A sleeper listens, arms the endpoints, looks again, and sleeps. Each has a [`Wakeup`] of its own, so none can clear
//! a wake-up that another has yet to see. A waiter itself owns no descriptor, and so costs none until it is slept on.

use std::{
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use hashbrown::{HashMap, HashSet};
use parking_lot::{Mutex, MutexGuard};

use super::wait_fd::{WaitFd, Wakeup};
use crate::os::{fork::Owner, poller::Source, sleep::PollFds};

/// The kernel limits the epoll sets that lead to one descriptor, to 50 at the depth that ours can reach. This leaves
/// some for an endpoint's own queues and counters.
const MOST_WAIT_FDS: usize = 32;

#[derive(Default)]
struct WaiterState {
    sources: HashMap<RawFd, Source>,
    /// The `Wakeup`s that the next wake-up signals, by their addresses.
    wakeups: HashMap<usize, Arc<Wakeup>>,
    /// The application's descriptors that contain ours, each with the progress sets that have asked for that.
    wait_fds: Vec<(Arc<WaitFd>, HashSet<usize>)>,
    owner: Owner,
}

#[derive(Default)]
pub struct Waiter {
    /// Whether there may be `Wakeup`s to signal.
    armed: AtomicBool,
    state: Mutex<WaiterState>,
}

impl Waiter {
    /// A forked child starts afresh, since the endpoints and the sleepers are its parent's.
    fn state(&self) -> MutexGuard<'_, WaiterState> {
        let mut state = self.state.lock();
        if state.owner.is_inherited() {
            *state = WaiterState::default();
        }
        state
    }

    /// The source has to stay open until [`Self::remove`].
    pub fn add(&self, source: Source) {
        let mut state = self.state();
        if !state.sources.contains_key(&source.descriptor) {
            state.wait_fds.iter().for_each(|(wait_fd, _)| wait_fd.add(&source));
            state.sources.insert(source.descriptor, source);
        }
    }

    pub fn remove(&self, source: Source) {
        let mut state = self.state();
        if state.sources.remove(&source.descriptor).is_some() {
            state.wait_fds.iter().for_each(|(wait_fd, _)| wait_fd.remove(&source));
            drop(state);
            // A sleeper keeps the descriptors open that it sleeps on.
            self.wake();
        }
    }

    /// The change that it follows was made under a lock that sleepers take after listening, or with `SeqCst`.
    #[inline]
    pub fn wake(&self) {
        if self.armed.load(SeqCst) {
            self.signal_all();
        }
    }

    #[inline(never)]
    fn signal_all(&self) {
        if self.armed.swap(false, SeqCst) {
            self.state().wakeups.drain().for_each(|(_, wakeup)| wakeup.signal());
        }
    }

    /// Has the next wake-up signal the `Wakeup`.
    pub(super) fn listen(&self, wakeup: &Arc<Wakeup>) {
        self.state().wakeups.insert(Arc::as_ptr(wakeup).addr(), wakeup.clone());
        self.armed.store(true, SeqCst);
    }

    /// Keeps the application's descriptor readable while an endpoint's is, until each `user` has called
    /// [`Self::unshare`]. `false` if there are too many such.
    pub(super) fn share(&self, wait_fd: &Arc<WaitFd>, user: usize) -> bool {
        let state = &mut *self.state();
        if let Some((_, users)) = state.wait_fds.iter_mut().find(|(other, _)| Arc::ptr_eq(other, wait_fd)) {
            users.insert(user);
        } else if state.wait_fds.len() < MOST_WAIT_FDS {
            state.sources.values().for_each(|source| wait_fd.add(source));
            state.wait_fds.push((wait_fd.clone(), HashSet::from_iter([user])));
        } else {
            return false;
        }
        true
    }

    pub(super) fn unshare(&self, wait_fd: &Arc<WaitFd>, user: usize) {
        let WaiterState { sources, wait_fds, wakeups, .. } = &mut *self.state();
        let is_last = |(other, users): &mut (_, HashSet<_>)| {
            Arc::ptr_eq(other, wait_fd) && users.remove(&user) && users.is_empty()
        };
        if wait_fds.extract_if(.., is_last).count() > 0 {
            sources.values().for_each(|source| wait_fd.remove(source));
        }
        // Other users of the descriptor may be listening, so the `Wakeup` is signalled and not just dropped.
        wait_fd.wakeup_address().and_then(|address| wakeups.remove(&address)).inspect(|wakeup| wakeup.signal());
    }
}

/// The `Wakeup`s of sleeps that have ended, for the next ones.
static SPARE_WAKEUPS: Mutex<Vec<Arc<Wakeup>>> = Mutex::new(Vec::new());

impl Drop for Waiter {
    fn drop(&mut self) {
        // So that a process which has closed everything has no descriptor left.
        drop(SPARE_WAKEUPS.try_lock().map(|mut spares| std::mem::take(&mut *spares)));
    }
}

/// One sleep of a thread in a blocking call.
pub(super) struct Sleeper {
    wakeup: Arc<Wakeup>,
    waiters: [Option<Arc<Waiter>>; 2],
}

impl Sleeper {
    /// Listens to the waiters. `None` if the process has no descriptor to spare.
    pub fn listen(waiters: [Option<Arc<Waiter>>; 2]) -> Option<Self> {
        // Never waited for, since a fork may have left it locked.
        let spare = SPARE_WAKEUPS.try_lock().and_then(|mut spares| spares.pop());
        let wakeup = spare.filter(|wakeup| !wakeup.owner.is_inherited()).or_else(|| Wakeup::new().ok())?;
        waiters.iter().flatten().for_each(|waiter| waiter.listen(&wakeup));
        Some(Self { wakeup, waiters })
    }

    pub fn descriptors(&self) -> PollFds {
        let mut all = PollFds::default();
        all.push(self.wakeup.event.as_fd().as_raw_fd());
        for waiter in self.waiters.iter().flatten() {
            waiter.state().sources.keys().for_each(|&descriptor| all.push(descriptor));
        }
        all
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let address = Arc::as_ptr(&self.wakeup).addr();
        self.waiters.iter().flatten().for_each(|waiter| drop(waiter.state().wakeups.remove(&address)));
        self.wakeup.clear();
        if let Some(mut spares) = SPARE_WAKEUPS.try_lock() {
            spares.push(self.wakeup.clone());
        }
    }
}
