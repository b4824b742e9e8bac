//! libfabric, opened at run time. The process is short-lived, so what libfabric allocates is never freed.

use std::{
    collections::HashMap,
    ffi::{CStr, CString, c_char},
    iter,
    mem::MaybeUninit,
    path::{Path, PathBuf},
    ptr::{null, null_mut},
};

use super::{Result, c};

/// The oldest release that Weft serves.
const API_VERSION: u32 = 1 << 16 | 17;

#[derive(Clone, Copy)]
pub struct Library(pub(super) &'static c::Fabric);

/// Each parameter's help text, by its variable.
pub type Parameters = HashMap<String, String>;

/// # Safety
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if pointer.is_null() { String::new() } else { unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into() }
}

fn dotted(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// Loads a library and finds a function in it, for the error that libfabric keeps to itself.
pub fn try_loading(path: &Path, function: &str) -> Result {
    // SAFETY: an application would run the same initialisers. The symbol is only looked up.
    unsafe {
        let library = libloading::os::unix::Library::open(Some(path), libc::RTLD_NOW);
        library.and_then(|library| library.get::<*const ()>(function.as_bytes()).map(drop))
    }
    .map_err(|error| error.to_string())
}

impl Library {
    pub fn open(name: &str) -> Result<Self> {
        // SAFETY: the user names a libfabric, whose functions have kept their signatures since 1.0.
        let library = unsafe { c::Fabric::new(name) }.map_err(|error| error.to_string())?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    pub fn version(self) -> String {
        // SAFETY: the call takes nothing.
        dotted(unsafe { self.0.fi_version() })
    }

    pub fn path(self) -> PathBuf {
        let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `dladdr` leaves the name null, or points it at a string.
        unsafe {
            libc::dladdr(self.0.fi_version as _, found.as_mut_ptr());
            text(found.assume_init().dli_fname).into()
        }
    }

    pub(super) fn check(self, call: &str, status: isize) -> Result<usize> {
        // SAFETY: every number has a static string.
        let describe = |_| format!("{call}: {}", unsafe { text(self.0.fi_strerror(-status as _)) });
        usize::try_from(status).map_err(describe)
    }

    /// The parameters of the core and of every provider that it has loaded.
    pub fn parameters(self) -> Parameters {
        let (mut list, mut count) = (null_mut(), 0);
        // SAFETY: the call gives `count` entries, or leaves it zero.
        unsafe {
            self.0.fi_getparams(&mut list, &mut count);
            let entries = (0..count as usize).map(|index| &*list.add(index));
            entries.map(|entry| (text(entry.name), text(entry.help_string))).collect()
        }
    }

    /// The provider's first answer to a program that wants reliable messages, and addresses as text.
    pub(super) fn offer(self, provider: &str) -> Result<*mut c::fi_info> {
        let name = CString::new(provider).map_err(|error| error.to_string())?;
        let mut list = null_mut();
        // SAFETY: the hints and the answers come from libfabric with all their parts, and only fields that every
        // release has are touched.
        unsafe {
            let hints = self.0.fi_dupinfo(null());
            if hints.is_null() {
                return Err("fi_dupinfo: out of memory".into());
            }
            ((*hints).caps, (*hints).addr_format) = (c::FI_MSG.into(), c::FI_ADDR_STR);
            (*(*hints).ep_attr).type_ = c::FI_EP_RDM;
            (*(*hints).domain_attr).threading = c::FI_THREAD_DOMAIN;
            (*(*hints).fabric_attr).prov_name = name.into_raw();
            self.check("fi_getinfo", self.0.fi_getinfo(API_VERSION, null(), null(), 0, hints, &mut list) as _)?;
            // Utility providers that layer themselves over a drop-in are listed first.
            iter::successors(Some(list), |&info| Some((*info).next).filter(|next| !next.is_null()))
                .find(|&info| text((*(*info).fabric_attr).prov_name) == provider)
                .ok_or_else(|| "fi_getinfo: only a utility provider answers".into())
        }
    }

    /// The domain and the version of the provider's first answer.
    pub fn describe(self, provider: &str) -> Result<[String; 2]> {
        let info = self.offer(provider)?;
        // SAFETY: an answer has all its parts.
        Ok(unsafe { [text((*(*info).domain_attr).name), dotted((*(*info).fabric_attr).prov_version)] })
    }
}
