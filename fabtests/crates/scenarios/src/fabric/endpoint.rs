//! An endpoint's control calls, and Weft's extension as `rdma/fi_ext_weft.h` declares it.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::{Address, Domain, FI_COMPARE_ATOMIC, FI_FETCH_ATOMIC, Fid, Info, Name, Result, status, sys};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    Local = 1,
    Remote = 2,
    Cancel = 3,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathStats {
    pub messages: u64,
    pub bytes: u64,
}

#[repr(C)]
pub struct Extension {
    size: usize,
    flush: unsafe extern "C" fn(*mut sys::fid_ep, Address, c_uint, *mut c_void) -> isize,
    path_stats: unsafe extern "C" fn(*mut sys::fid_ep, *const c_char, *mut PathStats) -> c_int,
}

const EXTENSION: &CStr = c"weft_ops_v1";
const LEVEL: c_int = sys::FI_OPT_ENDPOINT as c_int;

pub struct Endpoint {
    pub object: Fid<sys::fid_ep>,
    _domain: Arc<Domain>,
}

impl Endpoint {
    pub fn open(domain: &Arc<Domain>, info: &Info) -> Result<Self> {
        // SAFETY: the domain is open.
        let object = Fid::open(|out| unsafe { sys::fi_endpoint(domain.object.raw(), info.raw(), out, null_mut()) })?;
        Ok(Self::adopt(domain, object))
    }

    /// For an alias, a context or a scalable endpoint.
    pub fn adopt(domain: &Arc<Domain>, object: Fid<sys::fid_ep>) -> Self {
        Self { object, _domain: domain.clone() }
    }

    /// The object has to outlive the endpoint, or its close fails.
    pub fn bind<T>(&self, object: &Fid<T>, flags: u64) -> Result<()> {
        // SAFETY: both are open.
        status(unsafe { sys::fi_ep_bind(self.object.raw(), object.fid(), flags) })
    }

    pub fn enable(&self) -> Result<()> {
        // SAFETY: the endpoint is open.
        status(unsafe { sys::fi_enable(self.object.raw()) })
    }

    pub fn name_within(&self, room: usize) -> (Result<()>, Name) {
        // SAFETY: `fetch` gives a buffer and its length.
        Name::fetch(room, |to, len| unsafe { sys::fi_getname(self.object.fid(), to, len) })
    }

    pub fn name(&self) -> Name {
        let (result, name) = self.name_within(128);
        result.expect("fi_getname");
        name
    }

    pub fn set_name(&self, mut name: Name) -> Result<()> {
        // SAFETY: the name has that length.
        status(unsafe { sys::fi_setname(self.object.fid(), name.bytes.as_mut_ptr().cast(), name.len) })
    }

    pub fn option(&self, option: u32) -> Result<usize> {
        let (mut value, mut len) = (0usize, size_of::<usize>());
        // SAFETY: the value has that length.
        status(unsafe {
            sys::fi_getopt(self.object.fid(), LEVEL, option as c_int, (&raw mut value).cast(), &mut len)
        })?;
        assert_eq!(len, size_of::<usize>());
        Ok(value)
    }

    pub fn set_option(&self, option: u32, value: usize) -> Result<()> {
        self.set_option_as(option, value)
    }

    pub fn set_option_as<T>(&self, option: u32, value: T) -> Result<()> {
        let (from, len) = ((&raw const value).cast(), size_of::<T>());
        // SAFETY: the value has that length.
        status(unsafe { sys::fi_setopt(self.object.fid(), LEVEL, option as c_int, from, len) })
    }

    pub fn cancel(&self, context: u64) -> Result<()> {
        // SAFETY: the context is only compared.
        status(unsafe { sys::fi_cancel(self.object.fid(), context as *mut c_void) })
    }

    /// The most elements in one atomic. `family` is as for `fi_query_atomic`.
    pub fn atomic_limit(&self, datatype: sys::fi_datatype, op: sys::fi_op, family: u64) -> Result<usize> {
        let call = match family {
            FI_FETCH_ATOMIC => sys::fi_fetch_atomicvalid,
            FI_COMPARE_ATOMIC => sys::fi_compare_atomicvalid,
            _ => sys::fi_atomicvalid,
        };
        let mut count = 0;
        // SAFETY: the endpoint is open.
        status(unsafe { call(self.object.raw(), datatype, op, &mut count) }).map(|()| count)
    }

    pub fn extension(&self, name: &CStr) -> Result<&Extension> {
        let mut table = null_mut();
        // SAFETY: the endpoint is open, and the table is static and starts with its size.
        unsafe {
            status(sys::fi_open_ops(self.object.fid(), name.as_ptr(), 0, &mut table, null_mut()))?;
            assert_eq!(*table.cast::<usize>(), size_of::<Extension>());
            Ok(&*table.cast())
        }
    }

    pub fn flush(&self, peer: Address, kind: c_uint, context: u64) -> Result<()> {
        // SAFETY: the endpoint is open, and the context is only handed back.
        status(unsafe { (self.extension(EXTENSION)?.flush)(self.object.raw(), peer, kind, context as *mut c_void) })
    }

    pub fn path_stats(&self, path: &str) -> Result<PathStats> {
        let (path, mut stats) = (CString::new(path).unwrap(), PathStats::default());
        // SAFETY: the endpoint is open.
        status(unsafe { (self.extension(EXTENSION)?.path_stats)(self.object.raw(), path.as_ptr(), &mut stats) })?;
        Ok(stats)
    }
}
