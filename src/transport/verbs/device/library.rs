//! librdmacm and libibverbs, opened at first use so that Weft loads where they are absent.

use std::sync::OnceLock;

use crate::sys::verbs::Rdma;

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

/// For code that holds a verbs object, which proves that loading worked.
pub fn loaded() -> &'static Rdma {
    load().expect("a verbs object exists, so the library is loaded")
}
