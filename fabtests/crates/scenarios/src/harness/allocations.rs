//! Counts allocations, those of shared libraries too: this program's `malloc` comes before the C library's.
#![cfg_attr(feature = "sanitizer", allow(dead_code))]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static COUNT: AtomicUsize = AtomicUsize::new(0);

macro_rules! counted {
    ($($name:ident $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        unsafe extern "C" {
            fn $real($($argument: $type),*) -> *mut c_void;
        }

        #[cfg_attr(not(feature = "sanitizer"), unsafe(no_mangle))]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            COUNT.fetch_add(1, Relaxed);
            // SAFETY: it is glibc's other name for the same function.
            unsafe { $real($($argument),*) }
        }
    )*};
}

counted! {
    malloc __libc_malloc(len: usize);
    calloc __libc_calloc(count: usize, len: usize);
    realloc __libc_realloc(old: *mut c_void, len: usize);
    memalign __libc_memalign(alignment: usize, len: usize);
}

#[cfg_attr(not(feature = "sanitizer"), unsafe(no_mangle))]
unsafe extern "C" fn posix_memalign(out: *mut *mut c_void, alignment: usize, len: usize) -> c_int {
    // SAFETY: the caller gives a place for the result.
    unsafe {
        *out = memalign(alignment, len);
        if (*out).is_null() { libc::ENOMEM } else { 0 }
    }
}

/// The allocations of the whole process while `action` runs.
pub fn count(action: impl FnOnce()) -> usize {
    let before = COUNT.load(Relaxed);
    action();
    COUNT.load(Relaxed) - before
}
