//! A reliable datagram endpoint, with one completion queue for each direction.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, anyhow, ensure};
use libfabric_sys::bindgen as fi;

use super::buffer::Buffer;
use super::port::{Port, Region};

const API_VERSION: u32 = 2 << 16 | 1;
const ANY_SOURCE: u64 = u64::MAX;
/// The most completions that one read asks for.
const BATCH: usize = 16;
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
    pub atomics: bool,
    pub thread_safe: bool,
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
            let one_sided = if needs.rma { fi::FI_RMA } else { 0 } | if needs.atomics { fi::FI_ATOMIC } else { 0 };
            wanted.caps = u64::from(fi::FI_TAGGED | one_sided);
            // As UCX and MPI keep messages in order.
            (*wanted.tx_attr).msg_order = fi::FI_ORDER_SAS.into();
            (*wanted.rx_attr).msg_order = fi::FI_ORDER_SAS.into();
            (*wanted.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            (*wanted.ep_attr).type_ = fi::fi_ep_type_FI_EP_RDM;
            (*wanted.rx_attr).size = needs.receives;
            let domain = &mut *wanted.domain_attr;
            domain.threading =
                if needs.thread_safe { fi::fi_threading_FI_THREAD_SAFE } else { fi::fi_threading_FI_THREAD_DOMAIN };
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

    fn memory_ops(&self) -> Result<MemoryOps> {
        let (name, mut table) = (c"weft_memory_ops_v1", null_mut());
        // SAFETY: the domain is open, and a table of this name has this layout.
        unsafe {
            let status = fi::fi_open_ops(self.domain.fid(), name.as_ptr(), 0, &mut table, null_mut());
            checked("fi_open_ops", status as isize)?;
            Ok(*table.cast())
        }
    }

    /// Whether the provider allocates memory that peers map.
    pub fn maps_memory(&self) -> bool {
        self.memory_ops().is_ok()
    }
}

/// `struct fi_weft_memory_ops_v1`.
#[derive(Clone, Copy)]
#[repr(C)]
struct MemoryOps {
    size: usize,
    alloc: unsafe extern "C" fn(*mut fi::fid_domain, usize, u64, *mut *mut u8) -> i32,
    free: unsafe extern "C" fn(*mut fi::fid_domain, *mut u8) -> i32,
}

/// Memory from `MemoryOps`, freed when dropped.
struct Allocation {
    start: *mut u8,
    ops: MemoryOps,
    domain: Rc<Domain>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is this domain's, and its region has closed.
        unsafe { (self.ops.free)(self.domain.domain.0, self.start) };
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

    /// Reads the entries that are there, up to a batch.
    #[inline]
    fn poll(&mut self) -> Result<bool> {
        let mut entries = std::mem::MaybeUninit::<[fi::fi_cq_tagged_entry; BATCH]>::uninit();
        // SAFETY: there is room for a batch of entries of the queue's format.
        match unsafe { fi::fi_cq_read(self.cq.0, entries.as_mut_ptr().cast(), self.pending.clamp(1, BATCH)) } {
            AGAIN => Ok(false),
            count @ 1.. if count as usize <= self.pending => {
                self.pending -= count as usize;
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

pub struct Endpoint {
    ep: Object<fi::fid_ep>,
    regions: Vec<Object<fi::fid_mr>>,
    allocations: Vec<Allocation>,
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
            let (regions, allocations) = (Vec::new(), Vec::new());
            Ok(Self { ep, regions, allocations, transmit, receive, av, domain, inject_size, yields: false })
        }
    }

    /// An endpoint with a fabric and a domain of its own.
    pub fn alone(provider: &str, needs: Needs, peers: usize) -> Result<Self> {
        Self::open(&Domain::open(Info::get(provider, needs)?)?, peers)
    }

    /// Posts a receive that no message will match.
    pub fn receive_nothing(&mut self, buffer: &Buffer, len: usize, tag: u64) -> Result<()> {
        self.receive(buffer, len, tag)?;
        self.receive.pending -= 1;
        Ok(())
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
    fn rest_unless(&self, busy: bool) {
        if self.yields && !busy {
            std::thread::yield_now();
        }
    }
}

impl Port for Endpoint {
    fn name(&self) -> Result<Vec<u8>> {
        let mut name = vec![0; 256];
        let mut len = name.len();
        // SAFETY: `len` is the room in `name`.
        checked("fi_getname", unsafe { fi::fi_getname(self.ep.fid(), name.as_mut_ptr().cast(), &mut len) } as isize)?;
        name.truncate(len);
        Ok(name)
    }

    fn insert(&self, name: &[u8]) -> Result<u64> {
        let mut address = 0;
        // SAFETY: one address in the provider's format, and room for one result.
        let count = unsafe { fi::fi_av_insert(self.av.0, name.as_ptr().cast(), 1, &mut address, 0, null_mut()) };
        ensure!(count == 1, "fi_av_insert returned {count}");
        Ok(address)
    }

    fn expose(&mut self, buffer: &Buffer, len: usize) -> Result<Region> {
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

    fn expose_mapped(&mut self, len: usize) -> Result<(Buffer, Region)> {
        let (ops, mut start) = (self.domain.memory_ops()?, null_mut());
        // SAFETY: the domain is open, and the endpoint keeps the allocation.
        let buffer = unsafe {
            checked("alloc", (ops.alloc)(self.domain.domain.0, len.next_multiple_of(8), 0, &mut start) as isize)?;
            self.allocations.push(Allocation { start, ops, domain: self.domain.clone() });
            Buffer::lent(start, len)?
        };
        let region = self.expose(&buffer, len)?;
        Ok((buffer, region))
    }

    #[inline]
    fn send(&mut self, buffer: &Buffer, len: usize, peer: u64, tag: u64) -> Result<()> {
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
    fn receive(&mut self, buffer: &Buffer, len: usize, tag: u64) -> Result<()> {
        let data = buffer.at(0, len).cast();
        // SAFETY: the range is mapped until the operation ends.
        checked("fi_trecv", unsafe { fi::fi_trecv(self.ep.0, data, len, null_mut(), ANY_SOURCE, tag, 0, data) })?;
        self.receive.pending += 1;
        Ok(())
    }

    #[inline]
    fn write(&mut self, buffer: &Buffer, offset: usize, len: usize, peer: u64, region: Region) -> Result<()> {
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

    #[inline]
    fn read(&mut self, buffer: &Buffer, offset: usize, len: usize, peer: u64, region: Region) -> Result<()> {
        let data: *mut c_void = buffer.at(offset, len).cast();
        let (from, key) = (region.address + offset as u64, region.key);
        // SAFETY: the range is mapped until the operation ends.
        self.transmit("fi_read", true, |ep| unsafe { fi::fi_read(ep, data, len, null_mut(), peer, from, key, data) })
    }

    #[inline]
    fn fetch_add(&mut self, result: &Buffer, peer: u64, region: Region) -> Result<()> {
        static ONE: u64 = 1;
        let (one, old): (*const c_void, *mut c_void) = ((&raw const ONE).cast(), result.at(0, 8).cast());
        let (Region { address, key }, word, sum) = (region, fi::fi_datatype_FI_UINT64, fi::fi_op_FI_SUM);
        // SAFETY: both words are mapped until the operation ends.
        self.transmit("fi_fetch_atomic", true, |ep| unsafe {
            fi::fi_fetch_atomic(ep, one, 1, null_mut(), old, null_mut(), peer, address, key, word, sum, old)
        })
    }

    #[inline]
    fn finish_transmits(&mut self) -> Result<()> {
        while self.transmit.pending > 0 {
            let busy = self.transmit.poll()?;
            self.rest_unless(busy);
        }
        Ok(())
    }

    #[inline]
    fn finish_receives(&mut self) -> Result<()> {
        while self.receive.pending > 0 {
            let busy = self.receive.poll()?;
            self.rest_unless(busy);
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<()> {
        let busy = self.transmit.poll()? | self.receive.poll()?;
        self.rest_unless(busy);
        Ok(())
    }
}

/// An endpoint that several threads use at once, for messages of one word.
pub struct SharedEndpoint(Endpoint);

// SAFETY: it is opened with `FI_THREAD_SAFE`, and its methods change nothing outside the provider.
unsafe impl Sync for SharedEndpoint {}

impl SharedEndpoint {
    pub fn open(provider: &str) -> Result<Self> {
        Endpoint::alone(provider, Needs { thread_safe: true, ..Needs::default() }, 1).map(Self)
    }

    pub fn insert(&self, peer: &Self) -> Result<u64> {
        self.0.insert(&peer.0.name()?)
    }

    /// Says whether the provider took the message.
    pub fn inject(&self, word: u64, peer: u64, tag: u64) -> Result<bool> {
        // SAFETY: an inject is done with its bytes when it returns.
        match unsafe { fi::fi_tinject(self.0.ep.0, (&raw const word).cast(), 8, peer, tag) } {
            AGAIN => Ok(false),
            status => checked("fi_tinject", status).map(|()| true),
        }
    }

    /// Posts a receive into `word`. The `poll` that reads its completion sets `done`.
    ///
    /// # Safety
    /// Both outlast the receive.
    pub unsafe fn receive(&self, word: &AtomicU64, tag: u64, done: &AtomicBool) -> Result<()> {
        let (data, context) = (word.as_ptr().cast(), done.as_ptr().cast());
        // SAFETY: the caller's promise.
        checked("fi_trecv", unsafe { fi::fi_trecv(self.0.ep.0, data, 8, null_mut(), ANY_SOURCE, tag, 0, context) })
    }

    pub fn poll(&self) -> Result<()> {
        let mut entry = fi::fi_cq_tagged_entry::default();
        // SAFETY: there is room for one entry, and its context is the flag that `receive` was given.
        unsafe {
            match fi::fi_cq_read(self.0.receive.cq.0, (&raw mut entry).cast(), 1) {
                AGAIN => {}
                // Pairs with the load of the thread that posted the receive.
                1 => AtomicBool::from_ptr(entry.op_context.cast()).store(true, Release),
                status => return Err(self.0.receive.error(status)),
            }
        }
        Ok(())
    }
}
