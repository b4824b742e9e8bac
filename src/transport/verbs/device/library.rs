//! librdmacm and libibverbs, opened at first use so that Weft loads where they are absent.

use std::{ops::Deref, sync::OnceLock};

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
