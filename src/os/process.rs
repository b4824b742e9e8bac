//! This process and others: identity, randomness, the clock and process-wide barriers.

use std::{
    os::fd::{FromRawFd, OwnedFd},
    sync::OnceLock,
    time::Duration,
};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

pub fn random() -> nix::Result<u64> {
    let mut bits = 0_u64;
    loop {
        // SAFETY: the kernel writes at most the eight bytes of `bits`.
        match Errno::result(unsafe { libc::getrandom((&raw mut bits).cast(), 8, 0) }) {
            Err(Errno::EINTR) => {}
            result => return result.map(|_| bits),
        }
    }
}

/// A monotonic time that moves once in a few milliseconds, and costs a few nanoseconds and no system call.
#[inline(always)]
pub fn coarse_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    // SAFETY: the kernel gives less than a second of nanoseconds, and a failure leaves 0.
    unsafe { std::hint::assert_unchecked((time.tv_nsec as u32) < 1_000_000_000) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// A descriptor that becomes readable when the process ends.
pub fn pidfd_open(pid: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Whether [`fence_all_threads`] works here.
pub fn can_fence_all_threads() -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
}

/// Acts as a full fence in every thread of this process.
pub fn fence_all_threads() {
    fence(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
}

/// Whether other processes' calls of [`fence_peers`] reach this one. The first call may take some milliseconds.
pub fn accept_peers_fences() -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED))
}

/// Acts as a full fence in every thread of the processes that have accepted that.
pub fn fence_peers() {
    fence(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED);
}

fn fence(command: libc::c_int) {
    if !membarrier(command) {
        // A filter refuses the call. Store buffers drain in far less than this.
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// An even number above 2 that no other live thread of this process has. A thread may get that of one which has ended,
/// and gets a new one in a forked child. It makes no call where the thread pointer can be read directly.
#[inline(always)]
pub fn thread_id() -> u64 {
    let pointer: u64;
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: by the ABI, the first word of a thread's control block holds the block's address.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(all(target_arch = "x86_64", not(miri))))]
    {
        thread_local!(static MARK: u64 = const { 0 });
        pointer = MARK.with(|mark| std::ptr::from_ref(mark).addr() as u64);
    }
    pointer + 2 * u64::from(super::fork::generation())
}

/// Starts a thread that takes none of the application's signals.
pub fn spawn_quietly(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<std::thread::JoinHandle<()>> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    before.thread_set_mask()?;
    thread
}
