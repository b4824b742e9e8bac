//! A thread that makes progress on an endpoint while it owes a peer something that the application will not wait for.
//!
//! An inject has no completion, so the application may never call again. Where nothing outside this process can hold
//! it, somebody has to. The thread lives only until that is done.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU8, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread::JoinHandle,
    time::Duration,
};

use parking_lot::Mutex;

use crate::os::{
    fork::{OwnThread, Owner},
    process::spawn_quietly,
};

const FIRST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(16);
/// The turns in a row that are left to an application which makes progress itself.
const MOST_SKIPPED: u32 = 64;

/// No thread runs; one runs; or one runs, and has been asked for since its turn began.
const NONE: u8 = 0;
const RUNNING: u8 = 1;
const WANTED: u8 = 2;

#[derive(Default)]
pub struct BackgroundProgress {
    /// Makes progress from any thread, and says whether anything is still owed.
    turn: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    state: AtomicU8,
    /// Changes whenever waiting data goes out.
    advances: AtomicU64,
    is_stopped: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
    owner: Owner,
}

impl BackgroundProgress {
    pub fn set_turn(&self, turn: impl Fn() -> bool + Send + Sync + 'static) {
        self.turn.get_or_init(|| Box::new(turn));
    }

    /// Called under the endpoint's lock.
    pub fn note_advance(&self) {
        self.advances.store(self.advances.load(Relaxed) + 1, Relaxed);
    }

    /// Makes sure that a turn begins after this call.
    pub fn request(self: &Arc<Self>) {
        if self.state.swap(WANTED, SeqCst) != NONE {
            return;
        }
        let mut thread = self.thread.lock();
        if self.is_stopped.load(SeqCst) {
            return;
        }
        // The last one has ended its turns, and so needs no lock.
        thread.take().map(JoinHandle::join);
        let this = self.clone();
        let started = spawn_quietly("weft-send", move || this.run());
        // The state stays, so there is no further attempt or warning.
        *thread = started
            .inspect_err(|error| {
                log::warn!("cannot start a thread, so injects that find no room wait for the next call: {error}")
            })
            .ok();
    }

    fn run(&self) {
        let _counted = OwnThread::count();
        let (mut pause, mut skipped) = (FIRST_PAUSE, 0);
        loop {
            let before = self.advances.load(Relaxed);
            std::thread::park_timeout(pause);
            if self.is_stopped.load(SeqCst) {
                return;
            } else if self.advances.load(Relaxed) != before && skipped < MOST_SKIPPED {
                skipped += 1;
                continue;
            }
            self.state.store(RUNNING, SeqCst);
            let working = OwnThread::hold_off_forks();
            let is_owing = self.turn.get().is_some_and(|turn| turn());
            drop(working);
            if !is_owing && self.state.compare_exchange(RUNNING, NONE, SeqCst, SeqCst).is_ok() {
                return;
            }
            skipped = 0;
            pause = if self.advances.load(Relaxed) == before { LONGEST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
        }
    }

    /// On return no turn runs, now or later. The endpoint's lock must not be held.
    pub fn stop(&self) {
        if self.owner.is_inherited() {
            // A forked child has no such thread.
            return std::mem::forget(self.thread.try_lock().and_then(|mut thread| thread.take()));
        }
        self.is_stopped.store(true, SeqCst);
        let thread = self.thread.lock().take();
        if let Some(thread) = thread {
            thread.thread().unpark();
            // A panic has poisoned the endpoint, which reports it.
            _ = thread.join();
        }
    }
}
