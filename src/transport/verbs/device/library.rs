//! librdmacm and libibverbs, opened at first use so that Weft loads where they are absent.

use std::{ffi::c_int, ops::Deref, ptr::NonNull, sync::OnceLock};

use super::error::{self, created};
use crate::{
    os::cancel::Uncancellable,
    sys::verbs::{self as sys, Rdma},
};

const NAME: &str = "librdmacm.so.1";

/// The functions of both libraries, or why they cannot be had now. They are never unloaded.
pub fn load() -> Result<&'static Rdma, String> {
    static LIBRARY: OnceLock<Rdma> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    // SAFETY: the bindings come from this library's headers. Its handle also finds the symbols of libibverbs,
    // which it links.
    let library = unsafe { Rdma::new(NAME) }.map_err(|error| error.to_string())?;
    Ok(LIBRARY.get_or_init(|| {
        prepare_for_forks(&library);
        library
    }))
}

/// A function that older releases of rdma-core lack.
///
/// # Safety
/// `F` is the function's type, and the library has been loaded for good.
unsafe fn optional<F: Copy>(name: &[u8]) -> Option<F> {
    // SAFETY: this only takes another handle of the library, which outlives it.
    unsafe { libloading::Library::new(NAME).ok()?.get::<F>(name).ok().map(|function| *function) }
}

type QueryGid = unsafe extern "C" fn(*mut sys::ibv_context, u32, u32, *mut sys::ibv_gid_entry, u32, usize) -> c_int;

/// `_ibv_query_gid_ex`, which rdma-core has since version 32.
pub fn query_gid() -> Option<QueryGid> {
    // SAFETY: that is its type in the header, and `load` keeps the library.
    load().ok().and_then(|_| unsafe { optional(b"_ibv_query_gid_ex") })
}

/// Before Linux 5.12 a parent that writes to a pinned page after a fork gets a copy, while the device keeps the old
/// page. libibverbs can prevent that by keeping registered pages from children.
fn prepare_for_forks(library: &Rdma) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    if copies_pinned_pages(&release) {
        return;
    }
    // SAFETY: that is its type in the header. It gives 0 unless forks are safe already, as where the kernel's mend has
    // been ported back. Neither function takes anything.
    let is_safe = unsafe {
        let state = optional::<unsafe extern "C" fn() -> c_int>(b"ibv_is_fork_initialized");
        state.is_some_and(|state| state() != 0) || library.ibv_fork_init() == 0
    };
    if !is_safe {
        log::warn!("ibv_fork_init has failed, so on this kernel a fork may corrupt transfers; set RDMAV_FORK_SAFE=1");
    }
}

fn copies_pinned_pages(release: &str) -> bool {
    let numbers = release.split(|letter: char| !letter.is_ascii_digit()).map_while(|number| number.parse::<u32>().ok());
    numbers.ge([5, 12])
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

#[cfg(test)]
mod tests {
    #[test]
    fn forks_are_safe_since_linux_5_12() {
        let releases = ["4.18.0-513.el8", "5.4.0", "", "5.12-rc1", "5.14.0-427.el9", "6.1.0\n"];
        assert_eq!(releases.map(super::copies_pinned_pages), [false, false, false, true, true, true]);
    }
}
