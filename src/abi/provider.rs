//! `fi_prov_ini`, the library's one export, and the `fi_provider` that it registers.

use std::{
    env,
    ffi::{CStr, CString, OsStr, c_char, c_int},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr,
    sync::{Arc, LazyLock},
};

use super::{guard::guard, info, string};
use crate::{
    base::{Error, Flags, Profile, Settings, refuse, settings::PARAMETERS},
    info::{Query, is_named},
    sys::{self, compat, fi_info, fi_provider},
};

/// The core stores into it, so it is only ever reached through a raw pointer.
static mut PROVIDER: MaybeUninit<fi_provider> = MaybeUninit::zeroed();
static LIBRARY: LazyLock<Library> = LazyLock::new(Library::find);

/// What follows from the file that this copy was loaded from.
struct Library {
    profile: &'static Profile,
    name: CString,
    /// Merely installing Weft must not change which provider a program gets.
    answers_unnamed: bool,
}

impl Library {
    fn find() -> Self {
        let path = own_path().unwrap_or_default();
        let profile = Profile::from_file_name(&path.file_name().unwrap_or_default().to_string_lossy());
        // libfabric opens a folder's files by the folder's name as it was given, after a sign that sets the priority.
        let folders = variable("FI_PROVIDER_PATH").unwrap_or_default();
        let is_chosen = folders
            .split(':')
            .map(|folder| folder.trim_start_matches(['@', '+']))
            .any(|folder| !folder.is_empty() && path.parent() == Some(Path::new(folder)));
        // MPICH would pick among the three by their attributes, and might give a job of many hosts shared memory alone.
        let gives_way = !profile.has_tcp && path.with_file_name(Profile::WEFT.file_name()).exists();
        let name = CString::new(profile.name).unwrap_or_default();
        Self { profile, name, answers_unnamed: is_chosen && !gives_way || profile.is_drop_in }
    }
}

fn own_path() -> Option<PathBuf> {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` leaves the name null, or points it at a string that lives as long as the library.
    unsafe {
        libc::dladdr(raw().cast(), found.as_mut_ptr());
        let name = found.assume_init().dli_fname;
        (!name.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
    }
}

fn variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into())
}

pub fn raw() -> *mut fi_provider {
    (&raw mut PROVIDER).cast()
}

/// The parameters as of now. They come from the environment, since `fi_param_get` cannot read a size such as 64K.
pub fn settings() -> Arc<Settings> {
    Arc::new(Settings::read(LIBRARY.profile, variable))
}

fn provider_version(running: u32) -> u32 {
    if LIBRARY.profile.is_drop_in {
        // A drop-in has to outrank the built-in provider, which is 117.x in libfabric 1.17.
        return compat::version((running >> 16) * 100 + (running & 0xffff), 999);
    }
    let number = |text: &str| text.parse().unwrap_or(0);
    compat::version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR")))
}

fn define_parameters() {
    for parameter in PARAMETERS.iter().filter(|parameter| (parameter.applies)(LIBRARY.profile)) {
        let help = format!("{} (default: {})", parameter.help, parameter.default);
        let [name, help] = [parameter.name, &help].map(|text| CString::new(text).unwrap_or_default());
        // SAFETY: the core copies both strings, and the format takes the one that follows it.
        unsafe { sys::fi_param_define(raw(), name.as_ptr(), parameter.kind, c"%s".as_ptr(), help.as_ptr()) };
    }
}

/// # Safety
/// Only libfabric calls this, under its lock, and while the provider is not registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let status: c_int = guard(|| {
        // SAFETY: nothing else uses the provider now.
        unsafe {
            let running = sys::fi_version();
            raw().write(fi_provider {
                version: provider_version(running),
                fi_version: running,
                context: sys::fi_context::default(),
                name: LIBRARY.name.as_ptr(),
                getinfo: Some(getinfo),
                fabric: Some(super::fabric::open),
                cleanup: Some(cleanup),
            });
        }
        super::log::install();
        define_parameters();
        // Reads the host's name while a descriptor is sure to be free: the loader has just given one back.
        crate::os::host::id();
        Ok(0)
    });
    if status == 0 { raw() } else { ptr::null_mut() }
}

extern "C" fn cleanup() {
    super::log::silence();
}

/// # Safety
/// `hints` is null or valid.
unsafe fn is_wanted(hints: *const fi_info) -> bool {
    // SAFETY: each pointer of a valid `fi_info` is null or valid.
    let hinted = unsafe { hints.as_ref().and_then(|hints| string(hints.fabric_attr.as_ref()?.prov_name)) };
    let lists = [hinted.map(String::from), variable("FI_PROVIDER")];
    LIBRARY.answers_unnamed || lists.iter().flatten().any(|list| is_named(LIBRARY.profile, list))
}

unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    answers: *mut *mut fi_info,
) -> c_int {
    guard(|| {
        let decline = |refusal: String| {
            log::info!("fi_getinfo has no answer: {refusal}");
            Error::FI_ENODATA
        };
        // SAFETY: each pointer is null or valid, as fi_getinfo(3) demands.
        let (node, service, answers, wanted) =
            unsafe { (string(node), string(service), answers.as_mut(), is_wanted(hints)) };
        let answers = answers.ok_or_else(|| refuse!(FI_EINVAL, "fi_getinfo's result pointer is null"))?;
        if !wanted {
            return Err(decline(format!("to use this provider, set FI_PROVIDER={}", LIBRARY.profile.name)));
        }
        let settings = settings();
        // SAFETY: `hints` is null, or an `fi_info` of the API `version`.
        let hints = (!hints.is_null()).then(|| unsafe { info::read_hints(hints, version, &settings) });
        let hints = hints.transpose().map_err(decline)?;
        let [node, service] = [&node, &service].map(|text| text.as_deref().filter(|text| !text.is_empty()));
        let query = Query { version, node, service, flags: Flags::from_bits_retain(flags), hints };
        *answers = info::write(&query.answer(&settings).map_err(decline)?, settings.profile)?;
        Ok(0)
    })
}
