//! librdmacm and libibverbs, opened at first use so that Weft loads where they are absent.

use std::{ffi::c_int, ops::Deref, ptr::NonNull, sync::OnceLock};

use super::error::{self, created};
use crate::{os::cancel::Uncancellable, sys::verbs::Rdma};

/// The functions of both libraries, or why they cannot be had now. They are never unloaded.
pub fn load() -> Result<&'static Rdma, String> {
    static LIBRARY: OnceLock<Rdma> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    // SAFETY: the bindings come from this library's headers. Its handle also finds the symbols of libibverbs,
    // which it links.
    let library = unsafe { Rdma::new("librdmacm.so.1") }.map_err(|error| error.to_string())?;
    Ok(LIBRARY.get_or_init(|| library))
}

/// The functions, for a call during which the thread cannot be cancelled: many have cancellation points.
pub struct Loaded {
    library: &'static Rdma,
    _uncancellable: Uncancellable,
}

impl Deref for Loaded {
    type Target = Rdma;

    fn deref(&self) -> &Rdma {
        self.library
    }
}

/// For code that holds a verbs object, which proves that loading worked.
pub fn loaded() -> Loaded {
    let library = load().expect("a verbs object exists, so the library is loaded");
    Loaded { library, _uncancellable: Uncancellable::begin() }
}

/// An object of either library, which is destroyed when this is dropped. In a struct it comes before the fields that
/// hold the object's parents, since fields are dropped in order.
pub struct Owned<T, Return = c_int> {
    raw: NonNull<T>,
    destroy: unsafe fn(&Rdma, *mut T) -> Return,
}

// SAFETY: the libraries tie no object to a thread.
unsafe impl<T, Return> Send for Owned<T, Return> {}
// SAFETY: the libraries lock what threads may share, except an id, which `CmId` locks.
unsafe impl<T, Return> Sync for Owned<T, Return> {}

impl<T, Return> Owned<T, Return> {
    /// # Safety
    /// `raw` is null or a new object from `call`, and `destroy` is that call's counterpart. The object's parents outlive
    /// the result, and its children do not.
    pub unsafe fn new(
        call: &'static str,
        raw: *mut T,
        destroy: unsafe fn(&Rdma, *mut T) -> Return,
    ) -> error::Result<Self> {
        created(call, raw).map(|raw| Self { raw, destroy })
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T, Return> Drop for Owned<T, Return> {
    fn drop(&mut self) {
        // SAFETY: this happens once, between the ends of the children and of the parents, as `new` demands.
        unsafe { (self.destroy)(&loaded(), self.as_ptr()) };
    }
}
