//! The one boundary at which errors become negative codes, and panics stop.

use std::{
    any::Any,
    ffi::c_int,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};

use super::arguments;
use crate::{
    base::{Error, Result},
    domain::Blocking,
    os::cancel::Uncancellable,
};

/// What a C function returns: a count, or a negative code.
pub trait Status {
    /// libfabric's control calls return an `int`, and its data calls an `ssize_t`.
    const IS_CONTROL: bool;

    fn failure(error: Error) -> Self;
}

impl Status for c_int {
    const IS_CONTROL: bool = true;

    #[inline(always)]
    fn failure(error: Error) -> Self {
        -error.0
    }
}

impl Status for isize {
    const IS_CONTROL: bool = false;

    #[inline(always)]
    fn failure(error: Error) -> Self {
        -(error.0 as Self)
    }
}

/// A control call also holds off the thread's cancellation, since it may enter other libraries.
#[inline(always)]
pub fn guard<R: Status>(body: impl FnOnce() -> Result<R>) -> R {
    if !R::IS_CONTROL {
        return guard_data_call(body);
    }
    let _uncancellable = Uncancellable::begin();
    guard_data_call(body)
}

/// For a data call, whatever it returns.
#[inline(always)]
pub fn guard_data_call<R: Status>(body: impl FnOnce() -> Result<R>) -> R {
    match catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(R::failure))) {
        Ok(status) => status,
        Err(panic) => R::failure(report(panic)),
    }
}

/// For a blocking call: guards each turn, and sleeps outside the guard, where the thread may be cancelled. That unwinds
/// the stack, so the caller has to be `extern "C-unwind"`; see [`blocking_slot`].
#[inline(always)]
pub fn guard_blocking<R: Status>(timeout: c_int, mut turn: impl FnMut(&mut Blocking) -> Poll<Result<R>>) -> R {
    let mut blocking = Blocking::new(arguments::timeout(timeout));
    loop {
        let mut is_pending = false;
        let status = guard_data_call(|| match turn(&mut blocking) {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => {
                is_pending = true;
                Err(Error::FI_EAGAIN)
            }
        });
        if !is_pending {
            return status;
        }
        blocking.sleep();
    }
}

/// Fills a table's slot, which the bindings declare `extern "C"`, with an `extern "C-unwind"` function.
macro_rules! blocking_slot {
    ($function:ident($($argument:ty),*) -> $status:ty) => {{
        type Unwinding = unsafe extern "C-unwind" fn($($argument),*) -> $status;
        // SAFETY: the two are called in the same way, and only C calls through the slot.
        Some(unsafe { std::mem::transmute::<Unwinding, unsafe extern "C" fn($($argument),*) -> $status>($function) })
    }};
}
pub(super) use blocking_slot;

#[cold]
#[inline(never)]
fn report(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    log::warn!("a call failed on a bug in Weft: {}", text.unwrap_or("no message"));
    Error::FI_EOTHER
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_and_panics_become_negative_codes() {
        assert_eq!(guard(|| Ok(3_isize)), 3);
        assert_eq!(guard::<isize>(|| Err(Error::FI_EAGAIN)), -libc::EAGAIN as isize);
        assert_eq!(guard::<c_int>(|| panic!("on purpose")), -Error::FI_EOTHER.0);
    }
}
