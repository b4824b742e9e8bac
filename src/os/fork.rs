//! What a fork means to this library: which values are the parent's, whether their locks can be trusted, and which
//! descriptors the child must not keep open.

use std::{
    iter,
    os::{fd::RawFd, unix::fs::MetadataExt},
    sync::{
        Once, OnceLock,
        atomic::{
            AtomicBool, AtomicI32, AtomicU32, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

/// The forks between the process that loaded the library and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The threads that are inside `fork`.
static FORKING: AtomicU32 = AtomicU32::new(0);
/// The threads that this library has started, and those of them that may hold a lock.
static OWN_THREADS: AtomicU64 = AtomicU64::new(0);
static WORKING: AtomicU32 = AtomicU32::new(0);
/// Whether the latest fork found no other thread that could hold a lock of ours.
static FORKS_ALONE: AtomicBool = AtomicBool::new(true);
static LOCKS_ARE_FREE: AtomicBool = AtomicBool::new(true);
static HAS_DEVICE_OBJECTS: AtomicBool = AtomicBool::new(false);

/// How long a fork waits for our own threads to finish a turn, and how often either side looks.
const PATIENCE: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(50);

fn install_handlers() {
    static INSTALLED: Once = Once::new();
    // SAFETY: the child's handler is async-signal-safe, and libc forgets all three when this library is unloaded.
    INSTALLED.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
}

extern "C" fn before_fork() {
    FORKING.fetch_add(1, SeqCst);
    let started = Instant::now();
    while WORKING.load(SeqCst) > 0 && started.elapsed() < PATIENCE {
        std::thread::sleep(NAP);
    }
    // The folder has a link for each thread, and the usual two.
    let is_alone = std::fs::metadata("/proc/self/task").is_ok_and(|all| all.nlink() == 3 + OWN_THREADS.load(SeqCst));
    FORKS_ALONE.store(is_alone && started.elapsed() < PATIENCE, SeqCst);
}

extern "C" fn in_parent() {
    FORKING.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, SeqCst);
    LOCKS_ARE_FREE.fetch_and(FORKS_ALONE.load(SeqCst), SeqCst);
    FORKING.store(0, SeqCst);
    WORKING.store(0, SeqCst);
    OWN_THREADS.store(0, SeqCst);
    withhold();
}

#[inline(always)]
pub(super) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// The process that made a value.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Owner(u32);

impl Owner {
    pub fn current() -> Self {
        install_handlers();
        Self(GENERATION.load(Relaxed))
    }

    /// Whether this is a forked child's copy. It makes no system call.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}

impl Default for Owner {
    fn default() -> Self {
        Self::current()
    }
}

/// Whether a forked child can be sure that no thread of its parent was inside this library at the fork.
pub fn locks_are_free() -> bool {
    LOCKS_ARE_FREE.load(SeqCst)
}

/// Says that objects may hold resources of an RDMA device, which a child's drop would destroy for its parent too.
pub fn note_device_objects() {
    HAS_DEVICE_OBJECTS.store(true, SeqCst);
}

pub fn has_device_objects() -> bool {
    HAS_DEVICE_OBJECTS.load(SeqCst)
}

/// Stands for a thread of this library, which takes locks only inside [`Self::hold_off_forks`].
pub struct OwnThread(());

/// While this lives, `fork` waits.
pub struct Working(());

impl OwnThread {
    pub fn count() -> Self {
        install_handlers();
        OWN_THREADS.fetch_add(1, SeqCst);
        Self(())
    }

    pub fn hold_off_forks() -> Working {
        loop {
            // Either this sees the fork, or `before_fork` sees this.
            WORKING.fetch_add(1, SeqCst);
            let working = Working(());
            if FORKING.load(SeqCst) == 0 {
                return working;
            }
            drop(working);
            std::thread::sleep(NAP);
        }
    }
}

impl Drop for OwnThread {
    fn drop(&mut self) {
        OWN_THREADS.fetch_sub(1, SeqCst);
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        WORKING.fetch_sub(1, SeqCst);
    }
}

const FREE: RawFd = -1;
/// In a child, a slot whose owner is a copy of the parent's.
const INHERITED: RawFd = -2;

/// A list that only grows, so that a child can walk it whatever the parent's other threads were doing.
struct WithheldSlot {
    descriptor: AtomicI32,
    next: OnceLock<Box<WithheldSlot>>,
}

impl WithheldSlot {
    const fn new() -> Self {
        Self { descriptor: AtomicI32::new(FREE), next: OnceLock::new() }
    }
}

static FIRST: WithheldSlot = WithheldSlot::new();

/// While this lives, a forked child finds `/dev/null` in the descriptor's place, since peers learn of a death only
/// when it closes. Drop this before closing the descriptor.
pub struct Withheld(&'static WithheldSlot);

impl Withheld {
    pub fn new(descriptor: RawFd) -> Self {
        install_handlers();
        let mut slot = &FIRST;
        while slot.descriptor.compare_exchange(FREE, descriptor, SeqCst, SeqCst).is_err() {
            slot = slot.next.get_or_init(|| Box::new(WithheldSlot::new()));
        }
        Self(slot)
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        self.0.descriptor.store(FREE, SeqCst);
    }
}

fn withhold() {
    for slot in iter::successors(Some(&FIRST), |slot| slot.next.get().map(Box::as_ref)) {
        let descriptor = slot.descriptor.load(SeqCst);
        if descriptor >= 0 {
            slot.descriptor.store(INHERITED, SeqCst);
            // SAFETY: the descriptor stays open for its owner to close. If the open fails, so do the other calls.
            unsafe {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
                libc::dup3(null, descriptor, libc::O_CLOEXEC);
                libc::close(null);
            }
        }
    }
}
