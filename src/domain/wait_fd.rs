//! The descriptor that `FI_GETWAIT` gives: an epoll set of endpoints' descriptors, and a `Wakeup` for news from this
//! process. It is opened at first use.
//!
//! Only an `fi_trywait` clears the `Wakeup`, and one that is refused signals it again. So the descriptor is either
//! readable or fully armed, whatever other threads do while one of them sleeps on it.

use std::{
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::{
    base::{Error, Result},
    os::{
        fork::Owner,
        poll::{EventFd, Timer},
        poller::{Poller, Source},
    },
};

/// How often a sleeper looks for news that no descriptor would show it.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// An eventfd that wakes one sleeper, and makes a system call only when its state changes.
pub(super) struct Wakeup {
    pub event: EventFd,
    is_set: Mutex<bool>,
    pub owner: Owner,
}

impl Wakeup {
    pub fn new() -> nix::Result<Arc<Self>> {
        Ok(Arc::new(Self { event: EventFd::new()?, is_set: Mutex::new(false), owner: Owner::current() }))
    }

    pub fn signal(&self) {
        self.turn(true, EventFd::set);
    }

    pub fn clear(&self) {
        self.turn(false, EventFd::clear);
    }

    fn turn(&self, wanted: bool, change: fn(&EventFd)) {
        if !self.owner.is_inherited() {
            let mut is_set = self.is_set.lock();
            if std::mem::replace(&mut *is_set, wanted) != wanted {
                change(&self.event);
            }
        }
    }
}

struct OpenWaitFd {
    poller: Poller,
    wakeup: Arc<Wakeup>,
    /// How often each descriptor has been added.
    added: HashMap<RawFd, usize>,
    /// Whether the kernel has refused one of them.
    is_incomplete: Arc<AtomicBool>,
    timer: Option<Timer>,
}

#[derive(Default)]
pub struct WaitFd(Mutex<Option<OpenWaitFd>>);

impl WaitFd {
    /// A forked child gets a set of its own, under the number that the application knows.
    fn with_open<R>(&self, work: impl FnOnce(&mut OpenWaitFd) -> R) -> Result<R> {
        let mut slot = self.0.lock();
        if let Some(open) = slot.as_mut().filter(|open| !open.poller.is_inherited()) {
            return Ok(work(open));
        }
        let made = Wakeup::new().and_then(|wakeup| {
            let mut poller = Poller::new()?;
            poller.add(&wakeup.event, 0)?;
            slot.as_mut().map_or(Ok(()), |inherited| poller.take_number_of(&mut inherited.poller))?;
            let is_incomplete = Arc::new(AtomicBool::new(false));
            let (flag, sleeper) = (is_incomplete.clone(), wakeup.clone());
            poller.on_refusal(move |error| {
                // Pairs with the load in `try_wait`, which follows the clearing of this signal.
                if !flag.swap(true, SeqCst) {
                    log::warn!(
                        "a wait object cannot watch an endpoint, and will wake every {POLL_INTERVAL:?}: {error}"
                    );
                }
                sleeper.signal();
            });
            Ok(OpenWaitFd { poller, wakeup, added: HashMap::new(), is_incomplete, timer: None })
        });
        let open = made.map_err(Error::from).inspect_err(|error| log::warn!("cannot make a wait object: {error}"))?;
        Ok(work(slot.insert(open)))
    }

    fn if_open<R>(&self, work: impl FnOnce(&mut OpenWaitFd) -> R) -> Option<R> {
        self.0.lock().as_mut().filter(|open| !open.poller.is_inherited()).map(work)
    }

    pub fn descriptor(&self) -> Result<RawFd> {
        self.with_open(|open| open.poller.as_fd().as_raw_fd())
    }

    /// The descriptor for the application, which may poll it before any `fi_trywait`. `share` fills it.
    pub(super) fn get_wait(&self, share: impl FnOnce(&Arc<Wakeup>)) -> Result<RawFd> {
        share(&self.with_open(|open| open.wakeup.clone())?);
        self.descriptor()
    }

    /// An `fi_trywait`. `arm` has the `Wakeup` listen to all that it stands for, and says whether that has no news.
    pub(super) fn try_wait(&self, arm: impl FnOnce(&Arc<Wakeup>) -> bool) -> Result<bool> {
        let (wakeup, is_incomplete) = self.with_open(|open| {
            open.timer.iter().for_each(Timer::stop);
            (open.wakeup.clone(), open.is_incomplete.clone())
        })?;
        wakeup.clear();
        if is_incomplete.load(SeqCst) {
            self.end_sleep_soon();
        }
        let is_quiet = arm(&wakeup);
        if !is_quiet {
            wakeup.signal();
        }
        Ok(is_quiet)
    }

    pub(super) fn signal(&self) {
        self.if_open(|open| open.wakeup.signal());
    }

    pub(super) fn wakeup_address(&self) -> Option<usize> {
        self.if_open(|open| Arc::as_ptr(&open.wakeup).addr())
    }

    /// Makes it readable after [`POLL_INTERVAL`], in place of descriptors that it cannot contain.
    pub(super) fn end_sleep_soon(&self) {
        self.if_open(|open| {
            if open.timer.is_none() {
                open.timer = Timer::new().ok().filter(|timer| open.poller.add(timer, 0).is_ok());
            }
            open.timer.as_ref().map_or_else(|| open.wakeup.signal(), |timer| timer.start(POLL_INTERVAL));
        });
    }

    pub(super) fn add(&self, source: &Source) {
        self.if_open(|open| {
            let count = open.added.entry(source.descriptor).or_default();
            *count += 1;
            if *count == 1 {
                // The only failure is a refusal.
                _ = open.poller.include(source, 0);
            }
        });
    }

    pub(super) fn remove(&self, source: &Source) {
        self.if_open(|open| match open.added.get_mut(&source.descriptor) {
            Some(count @ 2..) => *count -= 1,
            Some(_) => {
                open.added.remove(&source.descriptor);
                open.poller.exclude(source);
            }
            None => {}
        });
    }
}
