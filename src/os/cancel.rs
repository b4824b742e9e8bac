//! Thread cancellation. A thread that `pthread_cancel` ended in the middle of a call would leave locks held and state
//! half changed, so the one cancellation point of this library is [`super::sleep::sleep`].

use std::{ffi::c_int, marker::PhantomData};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// While this lives, a request to cancel the thread stays pending. It costs two atomic operations.
pub struct Uncancellable {
    before: c_int,
    same_thread: PhantomData<*const ()>,
}

impl Uncancellable {
    pub fn begin() -> Self {
        let mut before = 0;
        // SAFETY: `before` is a valid place for the result.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
        Self { before, same_thread: PhantomData }
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: the state is one that libc gave. With deferred cancellation, the call is no cancellation point.
        unsafe { pthread_setcancelstate(self.before, &mut 0) };
    }
}

/// A data call cannot afford an [`Uncancellable`], yet may come to a system call, if only by dropping a descriptor. So
/// this library has its own definition of each of libc's cancellation points, which calls libc's under one. The
/// definitions are hidden: they serve our code and the crates linked into it, and nothing else in the process.
#[cfg(not(test))]
mod points {
    use std::sync::OnceLock;

    use super::Uncancellable;

    /// Each of the functions takes at most six integers or pointers, which are passed in registers.
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

    unsafe extern "C" fn call<const INDEX: usize>(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
        // All are looked up at once, so that no later call needs the loader's lock.
        static FUNCTIONS: OnceLock<[usize; NAMES.len()]> = OnceLock::new();
        let _uncancellable = Uncancellable::begin();
        // SAFETY: each name ends with a zero.
        let find = |index: usize| unsafe { libc::dlsym(libc::RTLD_DEFAULT, NAMES[index].as_ptr().cast()) } as usize;
        let address = FUNCTIONS.get_or_init(|| std::array::from_fn(find))[INDEX];
        // SAFETY: libc has the function, and gets the registers that our caller filled for it.
        unsafe { std::mem::transmute::<usize, Function>(address)(a, b, c, d, e, f) }
    }

    #[cfg(target_arch = "x86_64")]
    macro_rules! jump {
        () => {
            "jmp {}"
        };
    }

    #[cfg(not(target_arch = "x86_64"))]
    macro_rules! jump {
        () => {
            "b {}"
        };
    }

    macro_rules! define {
        ($($name:ident)*) => {
            const NAMES: &[&str] = &[$(concat!(stringify!($name), "\0")),*];

            #[allow(non_camel_case_types)]
            enum CancellationPoint {
                $($name),*
            }

            // Rust has no attribute that gives a function a C name without exporting it.
            $(std::arch::global_asm!(
                ".pushsection .text",
                ".balign 4",
                concat!(".globl ", stringify!($name)),
                concat!(".hidden ", stringify!($name)),
                concat!(".type ", stringify!($name), ", %function"),
                concat!(stringify!($name), ":"),
                jump!(),
                ".popsection",
                sym call::<{ CancellationPoint::$name as usize }>,
            );)*
        };
    }

    define! {
        accept accept4 clock_nanosleep close connect epoll_wait fallocate fallocate64 getrandom nanosleep open open64
        openat openat64 poll pread pread64 pwrite pwrite64 read readv recv recvfrom recvmsg send sendmsg sendto write
        writev
    }
}
