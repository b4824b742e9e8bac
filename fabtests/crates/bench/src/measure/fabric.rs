//! A reliable datagram endpoint, opened and polled as fabtests does: one queue for each direction, one entry a read.
//!
//! Operations take ranges of `Buffer`s, which the caller keeps until the operation or the endpoint has ended.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use libfabric_sys::bindgen as fi;
use serde::{Deserialize, Serialize};

use super::buffer::Buffer;

const API_VERSION: u32 = 2 << 16 | 1;
const ANY_SOURCE: u64 = u64::MAX;
const AGAIN: isize = -(libc::EAGAIN as isize);

/// The version of the libfabric that was loaded. Asking does not initialise it.
pub fn library_version() -> String {
    // SAFETY: returns a constant.
    let version = unsafe { fi::fi_version() };
    format!("{}.{}", version >> 16, version & 0xffff)
}

fn checked(call: &str, status: isize) -> Result<()> {
    if status < 0 { Err(failure(call, -status as i32)) } else { Ok(()) }
}

#[cold]
fn failure(call: &str, code: i32) -> anyhow::Error {
    // SAFETY: `fi_strerror` returns a static string for any code.
    anyhow!("{call}: {}", unsafe { CStr::from_ptr(fi::fi_strerror(code)) }.to_string_lossy())
}

/// A libfabric object, closed when dropped. Every such struct starts with its `fid`.
struct Object<T>(*mut T);

impl<T> Object<T> {
    fn open(call: &str, open: impl FnOnce(*mut *mut T) -> i32) -> Result<Self> {
        let mut object = null_mut();
        checked(call, open(&mut object) as isize)?;
        Ok(Self(object))
    }

    fn fid(&self) -> *mut fi::fid {
        self.0.cast()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and its owner's fields are declared children first.
        unsafe { fi::fi_close(self.fid()) };
    }
}

/// What an endpoint needs beyond tagged messages with one peer.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    pub rma: bool,
    /// The size of the receive queue, or 0 for the provider's default.
    pub receives: usize,
}

pub struct Info(*mut fi::fi_info);

impl Info {
    pub fn get(provider: &str, needs: Needs) -> Result<Self> {
        let name = CString::new(provider)?;
        // SAFETY: `fi_allocinfo` fills in every attribute pointer, and `fi_freeinfo` frees the copied name.
        unsafe {
            let hints = Self(fi::fi_allocinfo());
            let wanted = hints.0.as_mut().context("fi_allocinfo")?;
            wanted.caps = u64::from(fi::FI_TAGGED | if needs.rma { fi::FI_RMA } else { 0 });
            (*wanted.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            (*wanted.ep_attr).type_ = fi::fi_ep_type_FI_EP_RDM;
            (*wanted.rx_attr).size = needs.receives;
            let domain = &mut *wanted.domain_attr;
            domain.threading = fi::fi_threading_FI_THREAD_DOMAIN;
            domain.__bindgen_anon_1.data_progress = fi::fi_progress_FI_PROGRESS_MANUAL;
            domain.resource_mgmt = fi::fi_resource_mgmt_FI_RM_ENABLED;
            domain.mr_mode = (fi::FI_MR_VIRT_ADDR | fi::FI_MR_ALLOCATED | fi::FI_MR_PROV_KEY) as i32;
            let mut info = null_mut();
            let status = fi::fi_getinfo(API_VERSION, null(), null(), 0, hints.0, &mut info);
            checked(&format!("fi_getinfo for {provider}"), status as isize)?;
            Ok(Self(info))
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is ours, or null.
        unsafe { fi::fi_freeinfo(self.0) }
    }
}

pub struct Domain {
    domain: Object<fi::fid_domain>,
    _fabric: Object<fi::fid_fabric>,
    info: Info,
}

impl Domain {
    pub fn open(info: Info) -> Result<Rc<Self>> {
        // SAFETY: `info` came from `fi_getinfo`.
        unsafe {
            let fabric = Object::open("fi_fabric", |out| fi::fi_fabric((*info.0).fabric_attr, out, null_mut()))?;
            let domain = Object::open("fi_domain", |out| fi::fi_domain(fabric.0, info.0, out, null_mut()))?;
            Ok(Rc::new(Self { domain, _fabric: fabric, info }))
        }
    }
}

/// A completion queue and the number of operations that still owe it an entry.
struct Queue {
    cq: Object<fi::fid_cq>,
    pending: usize,
}

impl Queue {
    fn open(domain: &Domain, size: usize) -> Result<Self> {
        let mut attr = fi::fi_cq_attr { size, format: fi::fi_cq_format_FI_CQ_FORMAT_TAGGED, ..Default::default() };
        // SAFETY: the domain is open.
        let cq =
            Object::open("fi_cq_open", |out| unsafe { fi::fi_cq_open(domain.domain.0, &mut attr, out, null_mut()) })?;
        Ok(Self { cq, pending: 0 })
    }

    /// Reads one entry if there is one.
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        let mut entry = std::mem::MaybeUninit::<fi::fi_cq_tagged_entry>::uninit();
        // SAFETY: there is room for one entry of the queue's format.
        match unsafe { fi::fi_cq_read(self.cq.0, entry.as_mut_ptr().cast(), 1) } {
            AGAIN => Ok(false),
            1 if self.pending > 0 => {
                self.pending -= 1;
                Ok(true)
            }
            status => Err(self.error(status)),
        }
    }

    #[cold]
    fn error(&self, status: isize) -> anyhow::Error {
        let mut entry = fi::fi_cq_err_entry::default();
        // SAFETY: the entry has the layout of the API version that was asked for.
        match (status, unsafe { fi::fi_cq_readerr(self.cq.0, &mut entry, 0) }) {
            (0.., _) => anyhow!("fi_cq_read returned {status} with {} operations pending", self.pending),
            (_, 1) => failure("an operation failed", entry.err),
            _ => failure("fi_cq_read", -status as i32),
        }
    }
}

/// How a peer names registered memory.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Region {
    address: u64,
    key: u64,
}

pub struct Endpoint {
    ep: Object<fi::fid_ep>,
    regions: Vec<Object<fi::fid_mr>>,
    transmit: Queue,
    receive: Queue,
    av: Object<fi::fid_av>,
    domain: Rc<Domain>,
    inject_size: usize,
    /// Whether to give up the core after an empty poll, as MPI libraries do when they outnumber the cores.
    pub yields: bool,
}

impl Endpoint {
    pub fn open(domain: &Rc<Domain>, peers: usize) -> Result<Self> {
        // SAFETY: the domain is open, and its info came from `fi_getinfo`.
        unsafe {
            let (info, parent) = (domain.info.0, domain.domain.0);
            let mut attr = fi::fi_av_attr { type_: fi::fi_av_type_FI_AV_TABLE, count: peers, ..Default::default() };
            let av = Object::open("fi_av_open", |out| fi::fi_av_open(parent, &mut attr, out, null_mut()))?;
            let transmit = Queue::open(domain, (*(*info).tx_attr).size)?;
            let receive = Queue::open(domain, (*(*info).rx_attr).size)?;
            let ep = Object::open("fi_endpoint", |out| fi::fi_endpoint(parent, info, out, null_mut()))?;
            for (fid, flags) in [(av.fid(), 0), (transmit.cq.fid(), fi::FI_TRANSMIT), (receive.cq.fid(), fi::FI_RECV)] {
                checked("fi_ep_bind", fi::fi_ep_bind(ep.0, fid, flags.into()) as isize)?;
            }
            checked("fi_enable", fi::fi_enable(ep.0) as isize)?;
            let (domain, inject_size) = (domain.clone(), (*(*info).tx_attr).inject_size);
            Ok(Self { ep, regions: Vec::new(), transmit, receive, av, domain, inject_size, yields: false })
        }
    }

    /// An endpoint with a fabric and a domain of its own.
    pub fn alone(provider: &str, needs: Needs, peers: usize) -> Result<Self> {
        Self::open(&Domain::open(Info::get(provider, needs)?)?, peers)
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let mut name = vec![0; 256];
        let mut len = name.len();
        // SAFETY: `len` is the room in `name`.
        checked("fi_getname", unsafe { fi::fi_getname(self.ep.fid(), name.as_mut_ptr().cast(), &mut len) } as isize)?;
        name.truncate(len);
        Ok(name)
    }

    /// Inserts the `name` of an endpoint of the same provider.
    pub fn insert(&self, name: &[u8]) -> Result<u64> {
        let mut address = 0;
        // SAFETY: one address in the provider's format, and room for one result.
        let count = unsafe { fi::fi_av_insert(self.av.0, name.as_ptr().cast(), 1, &mut address, 0, null_mut()) };
        ensure!(count == 1, "fi_av_insert returned {count}");
        Ok(address)
    }

    /// Opens the first `len` bytes to remote reads and writes, until the endpoint closes.
    pub fn expose(&mut self, buffer: &Buffer, len: usize) -> Result<Region> {
        let (start, key) = (buffer.at(0, len), self.regions.len() as u64 + 1);
        let access = (fi::FI_REMOTE_READ | fi::FI_REMOTE_WRITE).into();
        // SAFETY: the domain is open and the range is mapped.
        unsafe {
            let domain = self.domain.domain.0;
            let register = |out| fi::fi_mr_reg(domain, start.cast(), len, access, 0, key, 0, out, null_mut());
            let mr = Object::open("fi_mr_reg", register)?;
            let by_address = (*(*self.domain.info.0).domain_attr).mr_mode & fi::FI_MR_VIRT_ADDR as i32 != 0;
            let region = Region { address: if by_address { start as u64 } else { 0 }, key: fi::fi_mr_key(mr.0) };
            self.regions.push(mr);
            Ok(region)
        }
    }

    /// Calls `post` until the provider accepts the operation, which will complete if it is not an inject.
    #[inline]
    fn transmit(&mut self, call: &str, completes: bool, post: impl Fn(*mut fi::fid_ep) -> isize) -> Result<()> {
        loop {
            match post(self.ep.0) {
                AGAIN => {
                    let busy = self.transmit.poll()?;
                    self.rest_unless(busy);
                }
                status => {
                    self.transmit.pending += usize::from(completes);
                    return checked(call, status);
                }
            }
        }
    }

    #[inline]
    pub fn send(&mut self, buffer: &Buffer, len: usize, peer: u64, tag: u64) -> Result<()> {
        let data: *mut c_void = buffer.at(0, len).cast();
        // SAFETY: the range is mapped until the operation ends.
        unsafe {
            if len <= self.inject_size {
                self.transmit("fi_tinject", false, |ep| fi::fi_tinject(ep, data, len, peer, tag))
            } else {
                self.transmit("fi_tsend", true, |ep| fi::fi_tsend(ep, data, len, null_mut(), peer, tag, data))
            }
        }
    }

    #[inline]
    pub fn receive(&mut self, buffer: &Buffer, len: usize, tag: u64) -> Result<()> {
        let data = buffer.at(0, len).cast();
        // SAFETY: the range is mapped until the operation ends.
        checked("fi_trecv", unsafe { fi::fi_trecv(self.ep.0, data, len, null_mut(), ANY_SOURCE, tag, 0, data) })?;
        self.receive.pending += 1;
        Ok(())
    }

    /// Posts a receive that no message will match.
    pub fn receive_nothing(&mut self, buffer: &Buffer, len: usize, tag: u64) -> Result<()> {
        self.receive(buffer, len, tag)?;
        self.receive.pending -= 1;
        Ok(())
    }

    /// Writes `len` bytes at `offset` to the same offset of the peer's region.
    #[inline]
    pub fn write(&mut self, buffer: &Buffer, offset: usize, len: usize, peer: u64, region: Region) -> Result<()> {
        let data: *mut c_void = buffer.at(offset, len).cast();
        let (to, key) = (region.address + offset as u64, region.key);
        // SAFETY: the range is mapped until the operation ends.
        unsafe {
            if len <= self.inject_size {
                self.transmit("fi_inject_write", false, |ep| fi::fi_inject_write(ep, data, len, peer, to, key))
            } else {
                self.transmit("fi_write", true, |ep| fi::fi_write(ep, data, len, null_mut(), peer, to, key, data))
            }
        }
    }

    /// Reads `len` bytes at `offset` from the same offset of the peer's region.
    #[inline]
    pub fn read(&mut self, buffer: &Buffer, offset: usize, len: usize, peer: u64, region: Region) -> Result<()> {
        let data: *mut c_void = buffer.at(offset, len).cast();
        let (from, key) = (region.address + offset as u64, region.key);
        // SAFETY: the range is mapped until the operation ends.
        self.transmit("fi_read", true, |ep| unsafe { fi::fi_read(ep, data, len, null_mut(), peer, from, key, data) })
    }

    #[inline]
    pub fn finish_transmits(&mut self) -> Result<()> {
        while self.transmit.pending > 0 {
            let busy = self.transmit.poll()?;
            self.rest_unless(busy);
        }
        Ok(())
    }

    #[inline]
    pub fn finish_receives(&mut self) -> Result<()> {
        while self.receive.pending > 0 {
            let busy = self.receive.poll()?;
            self.rest_unless(busy);
        }
        Ok(())
    }

    pub fn progress(&mut self) -> Result<()> {
        let busy = self.transmit.poll()? | self.receive.poll()?;
        self.rest_unless(busy);
        Ok(())
    }

    #[inline]
    fn rest_unless(&self, busy: bool) {
        if self.yields && !busy {
            std::thread::yield_now();
        }
    }
}
