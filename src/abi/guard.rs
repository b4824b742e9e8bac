//! The one boundary at which errors become negative codes, and panics stop.

use std::{
    any::Any,
    ffi::c_int,
    panic::{AssertUnwindSafe, catch_unwind},
};

use crate::base::{Error, Result};

/// What a C function returns: a count, or a negative code.
pub trait Status {
    fn failure(error: Error) -> Self;
}

impl Status for c_int {
    #[inline(always)]
    fn failure(error: Error) -> Self {
        -error.0
    }
}

impl Status for isize {
    #[inline(always)]
    fn failure(error: Error) -> Self {
        -(error.0 as Self)
    }
}

#[inline(always)]
pub fn guard<R: Status>(body: impl FnOnce() -> Result<R>) -> R {
    match catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(R::failure))) {
        Ok(status) => status,
        Err(panic) => R::failure(report(panic)),
    }
}

#[cold]
#[inline(never)]
fn report(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    log::warn!("a call failed on a bug in Weft: {}", text.unwrap_or("no message"));
    Error::OTHER
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_and_panics_become_negative_codes() {
        assert_eq!(guard(|| Ok(3_isize)), 3);
        assert_eq!(guard::<isize>(|| Err(Error::AGAIN)), -libc::EAGAIN as isize);
        assert_eq!(guard::<c_int>(|| panic!("on purpose")), -Error::OTHER.0);
    }
}
