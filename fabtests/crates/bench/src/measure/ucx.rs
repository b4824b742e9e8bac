//! A UCX worker with one peer, through `ucx_port.c`. Only worker processes load it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Result, anyhow, ensure};

use super::buffer::Buffer;
use super::port::{Port, Region};

/// Null, or what went wrong.
type Status = *const c_char;
type Handle = *mut c_void;
type Open = unsafe extern "C" fn(c_int, *mut Handle) -> Status;
type Name = unsafe extern "C" fn(Handle, *mut *const u8, *mut usize) -> Status;
type Expose = unsafe extern "C" fn(Handle, *mut *mut u8, usize, *mut *const u8, *mut usize) -> Status;
type Connect = unsafe extern "C" fn(Handle, *const u8, *const u8) -> Status;
/// The last argument is a tag or a remote address.
type Transfer = unsafe extern "C" fn(Handle, *mut u8, usize, u64) -> Status;
type Drive = unsafe extern "C" fn(Handle) -> Status;

pub struct Worker {
    handle: Handle,
    /// The packed key of the exposed memory, if there is any.
    key: Option<Vec<u8>>,
    name: Name,
    expose: Expose,
    connect: Connect,
    send: Transfer,
    receive: Transfer,
    write: Transfer,
    read: Transfer,
    fetch_add: Transfer,
    finish_transmits: Drive,
    finish_receives: Drive,
    flush: Drive,
    progress: Drive,
}

#[inline]
fn checked(status: Status) -> Result<()> {
    if status.is_null() { Ok(()) } else { Err(failure(status)) }
}

#[cold]
fn failure(message: *const c_char) -> anyhow::Error {
    // SAFETY: the port and the loader both report errors as C strings.
    anyhow!("UCX: {}", unsafe { CStr::from_ptr(message) }.to_string_lossy())
}

/// # Safety
/// `library` is loaded, and `F` is the type of its function `name`.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Result<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        ensure!(!address.is_null(), "the UCX port has no {name:?}");
        Ok(std::mem::transmute_copy(&address))
    }
}

impl Worker {
    /// `library` is `ucx_port.c`, built as a shared library.
    pub fn open(library: &Path, thread_safe: bool) -> Result<Self> {
        let path = CString::new(library.as_os_str().as_bytes())?;
        // SAFETY: the types are those of `ucx_port.c`, which is never unloaded.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            if library.is_null() {
                return Err(failure(libc::dlerror()));
            }
            let mut handle = null_mut();
            checked(function::<Open>(library, c"port_open")?(thread_safe.into(), &mut handle))?;
            Ok(Self {
                handle,
                key: None,
                name: function(library, c"port_name")?,
                expose: function(library, c"port_expose")?,
                connect: function(library, c"port_connect")?,
                send: function(library, c"port_send")?,
                receive: function(library, c"port_receive")?,
                write: function(library, c"port_write")?,
                read: function(library, c"port_read")?,
                fetch_add: function(library, c"port_fetch_add")?,
                finish_transmits: function(library, c"port_finish_transmits")?,
                finish_receives: function(library, c"port_finish_receives")?,
                flush: function(library, c"port_flush")?,
                progress: function(library, c"port_progress")?,
            })
        }
    }

    /// Exposes `len` bytes at `start`, or new ones if that is null, and returns where they are.
    fn register(&mut self, mut start: *mut u8, len: usize) -> Result<(*mut u8, Region)> {
        let (mut key, mut key_len) = (null(), 0);
        // SAFETY: the range is mapped or null, and the key lasts as long as the port.
        unsafe {
            checked((self.expose)(self.handle, &mut start, len, &mut key, &mut key_len))?;
            self.key = Some(std::slice::from_raw_parts(key, key_len).to_vec());
        }
        Ok((start, Region { address: start as u64, key: 0 }))
    }

    #[inline]
    fn transfer(&self, call: Transfer, buffer: &Buffer, offset: usize, len: usize, to: u64) -> Result<()> {
        // SAFETY: the port is open, and the range is mapped until the operation ends.
        checked(unsafe { call(self.handle, buffer.at(offset, len), len, to) })
    }

    #[inline]
    fn drive(&self, call: Drive) -> Result<()> {
        // SAFETY: the port is open.
        checked(unsafe { call(self.handle) })
    }
}

impl Port for Worker {
    fn name(&self) -> Result<Vec<u8>> {
        let (mut address, mut len) = (null(), 0);
        // SAFETY: the port is open, and its address lasts as long as it does.
        let address = unsafe {
            checked((self.name)(self.handle, &mut address, &mut len))?;
            std::slice::from_raw_parts(address, len)
        };
        Ok(serde_json::to_vec(&(address, &self.key))?)
    }

    fn insert(&self, name: &[u8]) -> Result<u64> {
        let (address, key): (Vec<u8>, Option<Vec<u8>>) = serde_json::from_slice(name)?;
        // SAFETY: another port packed both.
        checked(unsafe { (self.connect)(self.handle, address.as_ptr(), key.as_ref().map_or(null(), Vec::as_ptr)) })?;
        Ok(0)
    }

    fn expose(&mut self, buffer: &Buffer, len: usize) -> Result<Region> {
        Ok(self.register(buffer.at(0, len), len)?.1)
    }

    fn expose_mapped(&mut self, len: usize) -> Result<(Buffer, Region)> {
        let (start, region) = self.register(null_mut(), len.next_multiple_of(8))?;
        // SAFETY: UCX allocated these bytes, and they are never freed.
        Ok((unsafe { Buffer::lent(start, len) }?, region))
    }

    #[inline]
    fn send(&mut self, buffer: &Buffer, len: usize, _: u64, tag: u64) -> Result<()> {
        self.transfer(self.send, buffer, 0, len, tag)
    }

    #[inline]
    fn receive(&mut self, buffer: &Buffer, len: usize, tag: u64) -> Result<()> {
        self.transfer(self.receive, buffer, 0, len, tag)
    }

    #[inline]
    fn write(&mut self, buffer: &Buffer, offset: usize, len: usize, _: u64, region: Region) -> Result<()> {
        self.transfer(self.write, buffer, offset, len, region.address + offset as u64)
    }

    #[inline]
    fn read(&mut self, buffer: &Buffer, offset: usize, len: usize, _: u64, region: Region) -> Result<()> {
        self.transfer(self.read, buffer, offset, len, region.address + offset as u64)
    }

    #[inline]
    fn fetch_add(&mut self, result: &Buffer, _: u64, region: Region) -> Result<()> {
        self.transfer(self.fetch_add, result, 0, 8, region.address)
    }

    #[inline]
    fn finish_transmits(&mut self) -> Result<()> {
        self.drive(self.finish_transmits)
    }

    #[inline]
    fn finish_receives(&mut self) -> Result<()> {
        self.drive(self.finish_receives)
    }

    fn flush(&mut self) -> Result<()> {
        self.drive(self.flush)
    }

    fn progress(&mut self) -> Result<()> {
        self.drive(self.progress)
    }
}
