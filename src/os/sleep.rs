//! The sleep of a blocking call, which a signal's handler or the thread's cancellation ends.

use std::{ffi::c_int, os::fd::RawFd, ptr, time::Duration};

use nix::{
    errno::Errno,
    sys::{
        signal::{SigSet, SigmaskHow, Signal},
        time::TimeSpec,
    },
};
use smallvec::SmallVec;

/// While this lives, the thread's signals wait for its next [`sleep`], so that none is handled unnoticed.
pub struct HeldSignals {
    before: SigSet,
}

impl HeldSignals {
    pub fn begin() -> Self {
        let mut held = SigSet::all();
        // The application may handle faults in its buffers, and a fault that is blocked kills.
        let faults = [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGTRAP, Signal::SIGSYS];
        faults.into_iter().for_each(|signal| held.remove(signal));
        Self { before: held.thread_swap_mask(SigmaskHow::SIG_BLOCK).expect("the arguments are valid") }
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        // The arguments are valid, so the call cannot fail.
        let _ = self.before.thread_set_mask();
    }
}

/// PollFds to sleep on. One that has been closed meanwhile only ends the sleep.
#[derive(Default)]
pub struct PollFds(SmallVec<[libc::pollfd; 4]>);

impl PollFds {
    pub fn push(&mut self, descriptor: RawFd) {
        self.0.push(libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 });
    }
}

unsafe extern "C-unwind" {
    fn ppoll(all: *mut libc::pollfd, count: libc::nfds_t, _: *const libc::timespec, _: *const libc::sigset_t) -> c_int;
}

/// Waits until a descriptor is readable, and says whether one is. After a handler has run, it fails with `EINTR`. A
/// signal stays pending if a descriptor is readable at once.
///
/// If the thread is cancelled, this unwinds. So no caller may hold a lock, catch panics or be `extern "C"`.
pub fn sleep(descriptors: &mut PollFds, timeout: Option<Duration>, signals: &HeldSignals) -> nix::Result<bool> {
    let timeout = timeout.map(TimeSpec::from_duration);
    let timeout = timeout.as_ref().map_or(ptr::null(), |timeout| timeout.as_ref());
    // SAFETY: the array has that length, and the other pointers are null or valid.
    let ready =
        unsafe { ppoll(descriptors.0.as_mut_ptr(), descriptors.0.len() as _, timeout, signals.before.as_ref()) };
    Errno::result(ready).map(|ready| ready > 0)
}
