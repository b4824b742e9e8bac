//! Descriptors that a forked child must not keep open, since peers learn of a death only when they close.

use std::{
    iter,
    os::fd::RawFd,
    sync::{
        Once, OnceLock,
        atomic::{AtomicI32, Ordering::SeqCst},
    },
};

const FREE: RawFd = -1;
/// In a child, a slot whose owner is a copy of the parent's.
const INHERITED: RawFd = -2;

/// A list that only grows, so that a child can walk it whatever the parent's other threads were doing.
struct Slot {
    descriptor: AtomicI32,
    next: OnceLock<Box<Slot>>,
}

impl Slot {
    const fn new() -> Self {
        Self { descriptor: AtomicI32::new(FREE), next: OnceLock::new() }
    }
}

static FIRST: Slot = Slot::new();

/// While this lives, a forked child finds `/dev/null` in the descriptor's place. Drop it before closing that.
pub struct Withheld(&'static Slot);

impl Withheld {
    pub fn new(descriptor: RawFd) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler is async-signal-safe, and libc forgets it when this library is unloaded.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(withhold)) });
        let mut slot = &FIRST;
        while slot.descriptor.compare_exchange(FREE, descriptor, SeqCst, SeqCst).is_err() {
            slot = slot.next.get_or_init(|| Box::new(Slot::new()));
        }
        Self(slot)
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        self.0.descriptor.store(FREE, SeqCst);
    }
}

extern "C" fn withhold() {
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
