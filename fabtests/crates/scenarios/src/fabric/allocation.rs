//! The table `weft_memory_ops_v1`, declared here as an application's own bindings would.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::{Buffer, Domain, Result, status, sys};

#[repr(C)]
pub struct MemoryOps {
    size: usize,
    pub alloc: unsafe extern "C" fn(*mut sys::fid_domain, usize, u64, *mut *mut c_void) -> c_int,
    pub free: unsafe extern "C" fn(*mut sys::fid_domain, *mut c_void) -> c_int,
}

impl Domain {
    pub fn memory_ops(&self) -> &'static MemoryOps {
        let (name, mut table) = (c"weft_memory_ops_v1", null_mut());
        // SAFETY: the domain is open, and the table is static and starts with its size.
        unsafe {
            status(sys::fi_open_ops(self.object.fid(), name.as_ptr(), 0, &mut table, null_mut())).unwrap();
            assert_eq!(*table.cast::<usize>(), size_of::<MemoryOps>());
            &*table.cast()
        }
    }

    /// The buffer must not be used after [`Self::free`].
    pub fn allocate(&self, len: usize, flags: u64) -> Result<Buffer> {
        let mut start = null_mut();
        // SAFETY: the domain is open.
        status(unsafe { (self.memory_ops().alloc)(self.object.raw(), len, flags, &mut start) })?;
        Ok(Buffer::foreign(start, len))
    }

    pub fn free(&self, memory: &Buffer) -> Result<()> {
        // SAFETY: the domain is open, and the provider checks the address.
        status(unsafe { (self.memory_ops().free)(self.object.raw(), memory.pointer()) })
    }
}
