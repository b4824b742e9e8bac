//! The process's one userfaultfd, its two threads, and the order of steps that keeps a stale entry from being used.
//!
//! The reader only reads events into a ring, so that it can always let a thread go on. The cleaner deregisters, which
//! frees memory and so may have to wait for such a thread. Whoever uses the table first applies the ring to it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::{Mutex, MutexGuard};

use super::areas::Areas;
use super::changes::Changes;
use super::entries::{Entries, Wanted, locked_size};
use super::exposed::{Exposure, Exposures};
use crate::os::fork::{OwnThread, Owner};
use crate::os::process::spawn_quietly;
use crate::os::userfault::{ChangeKind, Userfault, thread_count};
use crate::transport::verbs::device::{AccessFlags, Hold, Pinned, Result};

/// The longest that one thread waits for another.
const PATIENCE: Duration = Duration::from_millis(100);
/// How long a mapping stays watched with no entry, in case it gets another.
const LINGER: Duration = Duration::from_millis(100);
/// The caller, the reader and the cleaner.
const KNOWN_THREADS: u32 = 3;

static RUNNING: Mutex<Weak<Monitor>> = Mutex::new(Weak::new());

/// Says whether the condition came true in time. It allocates nothing.
fn wait_until(condition: impl Fn() -> bool) -> bool {
    let mut started = None;
    while !condition() {
        match started.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > PATIENCE => return false,
            waited if waited.as_micros() < 50 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }
    true
}

#[derive(Default)]
struct CacheTable {
    entries: Entries,
    areas: Areas,
    /// The changes that have been applied.
    seen: usize,
    /// Once true it stays so, since a thread still unmaps stacks after it has left the count.
    has_other_threads: bool,
}

/// What the threads share. Its flags are sequentially consistent.
struct Watch {
    userfault: Userfault,
    changes: Changes,
    exposures: Exposures,
    table: Mutex<CacheTable>,
    is_cleaning: AtomicBool,
    is_stopping: AtomicBool,
    /// The program has closed the descriptors, so changes go unreported.
    is_broken: AtomicBool,
}

impl Watch {
    /// Out of line, so that its frame is gone before the threads are started.
    #[inline(never)]
    fn new() -> nix::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            userfault: Userfault::new()?,
            changes: Changes::new(),
            exposures: Exposures::default(),
            table: Mutex::default(),
            is_cleaning: false.into(),
            is_stopping: false.into(),
            is_broken: false.into(),
        }))
    }

    fn read(&self, cleaner: &Thread) {
        self.changes.is_reading.store(false, SeqCst);
        while self.userfault.wait() {
            self.changes.is_reading.store(true, SeqCst);
            self.exposures.revoke();
            if self.exposures.live() != 0 {
                cleaner.unpark();
                self.await_exposures();
            }
            if self.userfault.read(|kind, pages| self.changes.record(kind, pages)).is_err() {
                break;
            }
            self.changes.is_reading.store(false, SeqCst);
            cleaner.unpark();
        }
        if self.is_stopping.load(SeqCst) {
            // A thread frees memory as it ends, and nobody would read that event.
            return self.userfault.shut();
        }
        self.is_broken.store(true, SeqCst);
        self.exposures.revoke();
        self.changes.record(ChangeKind::Unmapped, 0..usize::MAX);
        cleaner.unpark();
    }

    /// Deregistering may need a lock that the changing thread holds, so this gives up once none ends any more.
    fn await_exposures(&self) {
        let mut live = self.exposures.live();
        while live != 0 && wait_until(|| self.exposures.live() < live) {
            live = self.exposures.live();
        }
    }

    fn clean(&self) {
        let mut sweep_at: Option<Instant> = None;
        while !self.is_stopping.load(SeqCst) {
            let due = *sweep_at.get_or_insert_with(|| Instant::now() + LINGER);
            self.is_cleaning.store(true, SeqCst);
            self.exposures.end_revoked();
            // The lock's holder may be waiting for the reader, and that for us.
            if let Some(mut table) = self.table.try_lock() {
                self.apply_changes(&mut table);
                if sweep_at.take_if(|_| Instant::now() >= due).is_some() {
                    self.sweep(&mut table);
                }
            }
            self.is_cleaning.store(false, SeqCst);
            if sweep_at.is_some() { thread::park_timeout(LINGER) } else { thread::park() }
        }
    }

    fn sweep(&self, table: &mut CacheTable) {
        let mut used = self.exposures.ranges();
        used.extend(table.entries.ranges());
        table.areas.sweep(&self.userfault, &used);
    }

    fn apply_changes(&self, table: &mut CacheTable) {
        let CacheTable { entries, areas, seen, has_other_threads } = table;
        self.changes.visit(seen, |kind, pages| {
            entries.remove_overlapping(&pages);
            areas.apply(kind, pages, note_threads(has_other_threads));
        });
    }

    /// The table, with every change applied that the caller can know of.
    fn current_table(&self) -> Option<MutexGuard<'_, CacheTable>> {
        let mut table = self.table.lock();
        if self.is_broken.load(SeqCst) {
            return None;
        }
        // An unmapping gives its event afterwards, so the caller may have got the addresses again while another thread
        // has yet to report it. Only the kernel knows that. The caller's own changes have been read.
        let must_ask = note_threads(&mut table.has_other_threads) || self.is_cleaning.load(SeqCst);
        let is_settled = || !(must_ask && self.userfault.is_changing() || self.changes.is_reading.load(SeqCst));
        wait_until(is_settled).then(|| {
            self.apply_changes(&mut table);
            table
        })
    }
}

fn note_threads(has_other_threads: &mut bool) -> bool {
    *has_other_threads = *has_other_threads || thread_count() != Some(KNOWN_THREADS);
    *has_other_threads
}

/// Makes a registration, if need be with the locked memory of the idle entries.
fn register_or_evict(table: &mut CacheTable, register: impl Fn() -> Result<Pinned>) -> Option<Pinned> {
    match register() {
        Err(error) if error.errno == libc::ENOMEM && table.entries.remove_idle() => register().ok(),
        result => result.ok(),
    }
}

/// The threads run for as long as this lives.
pub struct Monitor {
    watch: Arc<Watch>,
    cleaner: Thread,
    /// The cleaner, and then the reader.
    threads: Vec<(JoinHandle<()>, OwnThread)>,
    owner: Owner,
}

impl Monitor {
    pub fn running() -> Option<Arc<Self>> {
        RUNNING.lock().upgrade().filter(|monitor| !monitor.owner.is_inherited())
    }

    pub fn shared() -> Option<Arc<Self>> {
        let mut running = RUNNING.lock();
        running.upgrade().filter(|monitor| !monitor.owner.is_inherited()).or_else(|| {
            let refused =
                |error: &_| log::info!("no registration cache: it needs userfaultfd and two threads: {error}");
            let monitor = Arc::new(Self::start().inspect_err(refused).ok()?);
            *running = Arc::downgrade(&monitor);
            Some(monitor)
        })
    }

    pub fn start() -> std::io::Result<Self> {
        let watch = Watch::new()?;
        let (cleaned, read) = (watch.clone(), watch.clone());
        let thread = spawn_quietly("weft-unpin", move || cleaned.clean())?;
        let cleaner = thread.thread().clone();
        let threads = vec![(thread, OwnThread::count())];
        let mut monitor = Self { watch, cleaner: cleaner.clone(), threads, owner: Owner::current() };
        monitor.threads.push((spawn_quietly("weft-watch", move || read.read(&cleaner))?, OwnThread::count()));
        // A thread allocates as it starts, so nothing may be watched before that.
        while !wait_until(|| !monitor.watch.changes.is_reading.load(SeqCst)) {}
        Ok(monitor)
    }

    fn drop_lost(&self, CacheTable { entries, areas, .. }: &mut CacheTable) {
        for pages in areas.lost.drain(..) {
            entries.remove_overlapping(&pages);
            self.watch.exposures.revoke();
            self.cleaner.unpark();
        }
    }

    /// The table, with no stale entry for these bytes.
    fn table_for(&self, bytes: &Range<usize>) -> Option<MutexGuard<'_, CacheTable>> {
        let mut table = self.watch.current_table()?;
        let rechecked = table.areas.recheck(&self.watch.userfault, bytes);
        self.drop_lost(&mut table);
        rechecked.map(|()| table)
    }

    /// Says whether the bytes are watched now.
    fn cover(&self, table: &mut CacheTable, bytes: &Range<usize>) -> bool {
        let is_watched = table.areas.watch(&self.watch.userfault, bytes);
        self.drop_lost(table);
        is_watched
    }

    /// Keeps all entries within `size`, and within half of the locked memory, since endpoints need some too.
    pub fn pin(
        &self,
        mut wanted: Wanted,
        size: usize,
        register: impl Fn(AccessFlags) -> Result<Pinned>,
    ) -> Option<Pinned> {
        let mut table = self.table_for(&wanted.bytes)?;
        table.entries.widen(&mut wanted);
        if let Some(pinned) = table.entries.find(&wanted) {
            return Some(pinned);
        }
        if table.areas.refuses(&wanted.bytes) {
            return None;
        }
        let budget = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(size, |(limit, _)| size.min((limit / 2) as usize));
        if locked_size(&wanted.bytes) > budget {
            return None;
        }
        // The memory is watched before it is pinned, and the lock is held, so a change in between finds the entry.
        let fits = self.cover(&mut table, &wanted.bytes) && table.entries.make_room(&wanted, budget);
        let pinned = fits.then(|| register_or_evict(&mut table, || register(wanted.access))).flatten();
        if let Some(pinned) = &pinned {
            table.entries.insert(wanted, pinned.clone());
        }
        self.sweep_soon(table);
        pinned
    }

    pub fn expose(self: &Arc<Self>, bytes: Range<usize>, register: impl Fn() -> Result<Pinned>) -> Option<Pinned> {
        let exposures = &self.watch.exposures;
        // Any event spoils an attempt, even one that the attempt causes by freeing memory.
        for _ in 0..3 {
            let epoch = exposures.epoch();
            let mut table = self.table_for(&bytes)?;
            if table.areas.refuses(&bytes) {
                return None;
            }
            let pinned = self.cover(&mut table, &bytes).then(|| register_or_evict(&mut table, &register));
            let added = pinned.flatten().map(|pinned| (pinned.keys, exposures.add(bytes.clone(), epoch, pinned)));
            self.sweep_soon(table);
            let (keys, exposure) = added?;
            let hold = Exposed { exposure, monitor: self.clone() };
            if !hold.is_revoked() {
                return Some(Pinned { keys, hold: Arc::new(hold) });
            }
        }
        None
    }

    pub fn evict(&self) -> bool {
        let mut table = self.watch.table.lock();
        let were_any = table.entries.remove_idle();
        self.sweep_soon(table);
        were_any
    }

    pub fn forget(&self, domain: usize) {
        let mut table = self.watch.table.lock();
        table.entries.remove_domain(domain);
        self.sweep_soon(table);
    }

    fn sweep_soon(&self, table: MutexGuard<CacheTable>) {
        drop(table);
        self.cleaner.unpark();
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if self.owner.is_inherited() {
            // A forked child has no such threads.
            return std::mem::forget((threads, self.watch.clone()));
        }
        // Closing would not end the watches if a child of a raw `clone` had the descriptor too.
        let mut table = self.watch.table.lock();
        self.watch.apply_changes(&mut table);
        table.areas.sweep(&self.watch.userfault, &[]);
        drop(table);
        self.watch.is_stopping.store(true, SeqCst);
        self.cleaner.unpark();
        for (thread, counted) in threads {
            drop(counted);
            if thread.join().is_err() {
                log::warn!("a thread of the registration cache had failed");
            }
            self.watch.userfault.stop();
        }
    }
}

struct Exposed {
    exposure: Arc<Exposure>,
    monitor: Arc<Monitor>,
}

impl Hold for Exposed {
    fn is_revoked(&self) -> bool {
        self.monitor.owner.is_inherited() || self.monitor.watch.exposures.is_revoked(&self.exposure)
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if !self.monitor.owner.is_inherited() {
            self.monitor.watch.exposures.end(&self.exposure);
            self.monitor.cleaner.unpark();
        }
    }
}
