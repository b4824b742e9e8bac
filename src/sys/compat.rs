//! What differs from libfabric 1.17 to 2.6, spelled so that one binary serves them all.
//!
//! Structures that grew are reached field by field through raw pointers: the running library's may be
//! shorter or longer than the one in the headers.

use std::{
    ffi::{c_int, c_void},
    marker::PhantomData,
};

use super::{fi_addr_t, fi_av_attr, fi_av_set_attr, fi_domain_attr, fi_mr_attr, fid_av, fid_av_set, fid_mr, iovec};

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Marks the queries that `ofi_rxm` and `ofi_rxd` make before they layer themselves over a provider.
pub const LAYERING_QUERY: u64 = 1 << 59;
/// Flags of `fi_getinfo` that change nothing here: those that the core keeps for itself, and `FI_RESCAN`.
pub const IDLE_QUERY_FLAGS: u64 = 1 << 58 | 1 << 60 | 1 << 61 | 1 << 35;
/// The first API version whose `fi_cq_err_entry` has `src_addr`, which follows 80 older bytes.
pub const ERROR_SOURCE_SINCE: u32 = version(1, 20);
pub const ERROR_SOURCE_OFFSET: usize = 80;
pub const FI_PROGRESS_CONTROL_UNIFIED: u32 = 3;
pub const FI_MR_BASIC: c_int = 1;
pub const FI_MR_SCALABLE: c_int = 2;
pub const FI_FIREWALL_ADDR: u64 = 1 << 42;
/// These three bits have other meanings before API 2.0.
pub const FI_TAGGED_DIRECTED_RECV: u64 = 1 << 45;
pub const FI_TAGGED_MULTI_RECV: u64 = 1 << 46;
pub const FI_EXACT_DIRECTED_RECV: u64 = 1 << 48;
pub const FI_SOCKADDR_IP: u32 = 17;
pub const FI_OPT_CUDA_API_PERMITTED: u32 = 10;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: u32 = 11;
pub const FI_OPT_MAX_MSG_SIZE: u32 = 12;
pub const FI_OPT_MAX_RMA_SIZE: u32 = 14;
pub const FI_OPT_MAX_ATOMIC_SIZE: u32 = 15;
pub const FI_OPT_INJECT_MSG_SIZE: u32 = 16;
pub const FI_OPT_INJECT_ATOMIC_SIZE: u32 = 19;

/// A field of type `T` that a structure `S` has gained after 1.17.
pub struct Added<S, T> {
    since: u32,
    offset: usize,
    types: PhantomData<fn(S) -> T>,
}

impl<S, T> Added<S, T> {
    const fn new(since: u32, offset: usize) -> Self {
        Self { since, offset, types: PhantomData }
    }

    /// The field's address, if the structure has the field in this version.
    pub fn of(&self, structure: *const S, version: u32) -> Option<*mut T> {
        (version >= self.since).then(|| structure.wrapping_byte_add(self.offset).cast_mut().cast())
    }
}

pub const MAX_EP_AUTH_KEY: Added<fi_domain_attr, usize> = Added::new(version(1, 20), 192);
pub const MAX_GROUP_ID: Added<fi_domain_attr, u32> = Added::new(version(2, 0), 200);
pub const MAX_CNTR_VALUE: Added<fi_domain_attr, u64> = Added::new(version(2, 5), 208);
pub const MAX_ERR_CNTR_VALUE: Added<fi_domain_attr, u64> = Added::new(version(2, 5), 216);
pub const BASE_MR: Added<fi_mr_attr, *mut fid_mr> = Added::new(version(2, 0), 96);

/// `fi_ops_av` with the three slots that came after 1.17.
#[repr(C)]
pub struct fi_ops_av {
    pub size: usize,
    pub insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64, *mut c_void) -> c_int,
    pub insertsvc: unsafe extern "C" fn(*mut fid_av, Text, Text, *mut fi_addr_t, u64, *mut c_void) -> c_int,
    pub insertsym:
        unsafe extern "C" fn(*mut fid_av, Text, usize, Text, usize, *mut fi_addr_t, u64, *mut c_void) -> c_int,
    pub remove: unsafe extern "C" fn(*mut fid_av, *mut fi_addr_t, usize, u64) -> c_int,
    pub lookup: unsafe extern "C" fn(*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int,
    pub straddr: unsafe extern "C" fn(*mut fid_av, *const c_void, *mut std::ffi::c_char, *mut usize) -> Text,
    pub av_set: unsafe extern "C" fn(*mut fid_av, *mut fi_av_set_attr, *mut *mut fid_av_set, *mut c_void) -> c_int,
    pub insert_auth_key: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64) -> c_int,
    pub lookup_auth_key: unsafe extern "C" fn(*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int,
    pub set_user_id: unsafe extern "C" fn(*mut fid_av, fi_addr_t, fi_addr_t, u64) -> c_int,
}

type Text = *const std::ffi::c_char;

const _: () = {
    use memoffset::offset_of;
    assert!(offset_of!(fi_ops_av, av_set) == offset_of!(super::fi_ops_av, av_set));
    assert!(size_of::<fi_ops_av>() >= size_of::<super::fi_ops_av>());
    assert!(offset_of!(super::fi_cq_err_entry, err_data_size) + 8 == ERROR_SOURCE_OFFSET);
    assert!(offset_of!(fi_mr_attr, iov_count) == 8);
    assert!(offset_of!(fi_av_attr, type_) == 0);
    assert!(offset_of!(fi_domain_attr, tclass) + 8 == MAX_EP_AUTH_KEY.offset);
    assert!(offset_of!(fi_mr_attr, device) + 24 == BASE_MR.offset);
};

/// The address of `data_progress`, which newer headers put in an anonymous union.
pub fn data_progress(attr: *mut fi_domain_attr) -> *mut u32 {
    attr.wrapping_byte_add(memoffset::offset_of!(fi_domain_attr, control_progress) + 4).cast()
}

/// The address of `mr_iov`, which newer headers put in an anonymous union.
pub fn mr_iov(attr: *const fi_mr_attr) -> *const *const iovec {
    attr.cast()
}
