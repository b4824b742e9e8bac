//! Counts what a call executes. Unlike a time, that does not depend on what else the machine is doing.

use std::arch::asm;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::signal::{SigHandler, Signal, signal};

/// With this flag, x86 traps after each instruction. The kernel clears it while a signal handler runs.
const TRAP_FLAG: i64 = 0x100;

static STEPS: AtomicU64 = AtomicU64::new(0);

extern "C" fn on_step(_: libc::c_int) {
    STEPS.fetch_add(1, Relaxed);
}

/// The instructions that this thread runs for `work`, outside the kernel. Each takes microseconds, so keep it short.
pub fn count(work: impl FnOnce()) -> u64 {
    // SAFETY: the handler touches only an atomic.
    unsafe { signal(Signal::SIGTRAP, SigHandler::Handler(on_step)) }.unwrap();
    STEPS.store(0, Relaxed);
    // SAFETY: it changes one flag, whose traps now have a handler, and leaves the stack as it was.
    unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
    work();
    // SAFETY: as above.
    unsafe { asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP_FLAG) };
    STEPS.load(Relaxed)
}

/// The least count of a few rounds, after one that is free to build tables.
pub fn steady(mut round: impl FnMut()) -> u64 {
    round();
    (0..3).map(|_| count(&mut round)).min().unwrap()
}

/// `measure` gives the count at a size. Thirty times the size may cost up to twice as much, for a deeper tree. A
/// search would cost more.
pub fn assert_level(size: u64, measure: impl FnMut(u64) -> u64) {
    let [small, large] = [size, 30 * size].map(measure);
    assert!(large < 2 * small, "{small} instructions at {size}, and {large} at thirty times that");
}
