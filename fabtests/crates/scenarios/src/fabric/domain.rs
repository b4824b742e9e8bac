//! A fabric with one domain, and the address vectors and memory regions in it.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;
use std::{fmt, slice};

use super::{ANYONE, Address, Buffer, Counter, FI_EINVAL, Fid, Info, Result, check, status, sys};

pub struct Domain {
    pub object: Fid<sys::fid_domain>,
    pub fabric: Fid<sys::fid_fabric>,
    pub info: Info,
}

impl Domain {
    pub fn open(info: Info) -> Result<Arc<Self>> {
        // SAFETY: the info is an answer of fi_getinfo.
        let fabric = Fid::open(|out| unsafe { sys::fi_fabric(info.fabric_attr, out, null_mut()) })?;
        // SAFETY: as above, and the fabric is open.
        let object = Fid::open(|out| unsafe { sys::fi_domain(fabric.raw(), info.raw(), out, null_mut()) })?;
        Ok(Arc::new(Self { object, fabric, info }))
    }

    /// Whether it is safe to block on this object's descriptor.
    pub fn try_wait<T>(&self, object: &Fid<T>) -> Result<()> {
        // SAFETY: both are open, and the array has one entry.
        status(unsafe { sys::fi_trywait(self.fabric.raw(), &mut object.fid(), 1) })
    }

    pub fn query_atomic(&self, datatype: sys::fi_datatype, op: sys::fi_op, flags: u64) -> Result<sys::fi_atomic_attr> {
        let mut attributes = sys::fi_atomic_attr::default();
        // SAFETY: the domain is open.
        status(unsafe { sys::fi_query_atomic(self.object.raw(), datatype, op, &mut attributes, flags) })?;
        Ok(attributes)
    }
}

/// An endpoint's address, as `fi_getname` gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Name {
    pub bytes: [u8; 128],
    pub len: usize,
}

impl Name {
    /// Has `call` fill in a name, given room for `room` bytes. The length is what the call reports.
    pub fn fetch(room: usize, call: impl FnOnce(*mut libc::c_void, *mut usize) -> libc::c_int) -> (Result<()>, Self) {
        let mut name = Self { bytes: [0; 128], len: room.min(128) };
        let result = status(call(name.bytes.as_mut_ptr().cast(), &mut name.len));
        assert!(name.bytes.iter().skip(room).all(|&byte| byte == 0), "more than {room} bytes were written");
        (result, name)
    }

    /// The destination that `fi_getinfo` resolved.
    pub fn destination(info: &Info) -> Self {
        assert!(!info.dest_addr.is_null(), "no destination address");
        let mut name = Self { bytes: [0; 128], len: info.dest_addrlen };
        // SAFETY: the info owns that many bytes there.
        name.bytes[..name.len].copy_from_slice(unsafe { slice::from_raw_parts(info.dest_addr.cast(), name.len) });
        name
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.bytes[..self.len].escape_ascii())
    }
}

pub struct AddressVector {
    pub object: Fid<sys::fid_av>,
    _domain: Arc<Domain>,
}

impl AddressVector {
    pub fn open(domain: &Arc<Domain>, kind: sys::fi_av_type) -> Result<Self> {
        Self::open_with(domain, &mut sys::fi_av_attr { type_: kind, ..Default::default() })
    }

    pub fn open_with(domain: &Arc<Domain>, attributes: &mut sys::fi_av_attr) -> Result<Self> {
        // SAFETY: the domain is open.
        let object = Fid::open(|out| unsafe { sys::fi_av_open(domain.object.raw(), attributes, out, null_mut()) })?;
        Ok(Self { object, _domain: domain.clone() })
    }

    /// Inserts the names with one call. Returns how many went in, and an address for each name.
    pub fn insert_all(&self, names: &[Name]) -> Result<(usize, Vec<Address>)> {
        let packed: Vec<u8> = names.iter().flat_map(|name| &name.bytes[..name.len]).copied().collect();
        let mut addresses = vec![ANYONE - 1; names.len()];
        let (from, to) = (packed.as_ptr().cast(), addresses.as_mut_ptr());
        // SAFETY: both arrays have that many entries.
        let count = check(unsafe { sys::fi_av_insert(self.object.raw(), from, names.len(), to, 0, null_mut()) })?;
        Ok((count, addresses))
    }

    pub fn insert(&self, name: Name) -> Result<Address> {
        let (count, addresses) = self.insert_all(&[name])?;
        if count == 1 { Ok(addresses[0]) } else { Err(FI_EINVAL) }
    }

    pub fn insert_service(&self, node: &str, service: &str) -> Result<Address> {
        let (node, service, mut address) = (CString::new(node).unwrap(), CString::new(service).unwrap(), ANYONE);
        // SAFETY: two C strings, and room for one address.
        let count = check(unsafe {
            sys::fi_av_insertsvc(self.object.raw(), node.as_ptr(), service.as_ptr(), &mut address, 0, null_mut())
        })?;
        if count == 1 { Ok(address) } else { Err(FI_EINVAL) }
    }

    pub fn remove(&self, mut address: Address) -> Result<()> {
        // SAFETY: an array of one.
        status(unsafe { sys::fi_av_remove(self.object.raw(), &mut address, 1, 0) })
    }

    pub fn lookup(&self, address: Address, room: usize) -> Result<Name> {
        // SAFETY: `fetch` gives a buffer and its length.
        let (result, name) =
            Name::fetch(room, |to, len| unsafe { sys::fi_av_lookup(self.object.raw(), address, to, len) });
        result.map(|()| name)
    }

    /// `fi_av_straddr` into `room` bytes: those bytes, and the length that the whole text needs.
    pub fn describe(&self, name: Name, room: usize) -> (Vec<u8>, usize) {
        let (text, mut len) = (Buffer::blank(room), room);
        // SAFETY: the buffer has that length.
        let result = unsafe {
            sys::fi_av_straddr(self.object.raw(), name.bytes.as_ptr().cast(), text.pointer().cast(), &mut len)
        };
        assert_eq!(result, text.pointer().cast_const().cast());
        (text.to_vec(), len)
    }
}

/// Remote memory, as an initiator names it.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub address: u64,
    pub len: usize,
    pub key: u64,
}

impl Window {
    /// Not checked, so that a scenario can overstep.
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), len, ..self }
    }
}

pub struct Region {
    object: Fid<sys::fid_mr>,
    pub memory: Buffer,
    pub window: Window,
    _domain: Arc<Domain>,
}

impl Region {
    pub fn register(domain: &Arc<Domain>, memory: Buffer, access: u64, key: u64, flags: u64) -> Result<Self> {
        let (start, len) = (memory.pointer(), memory.len());
        // SAFETY: the region keeps the memory until it is closed.
        let object = Fid::open(|out| unsafe {
            sys::fi_mr_reg(domain.object.raw(), start, len, access, 0, key, flags, out, null_mut())
        })?;
        let is_virtual = domain.info.domain().mr_mode as u32 & sys::FI_MR_VIRT_ADDR != 0;
        // SAFETY: the region is open.
        let key = unsafe { sys::fi_mr_key(object.raw()) };
        let window = Window { address: if is_virtual { start as u64 } else { 0 }, len, key };
        Ok(Self { object, memory, window, _domain: domain.clone() })
    }

    pub fn descriptor(&self) -> usize {
        // SAFETY: the region is open.
        unsafe { sys::fi_mr_desc(self.object.raw()) as usize }
    }

    /// Binds a counter, which has to outlive the region, and enables the region.
    pub fn count_with(&self, counter: &Counter, events: u64) -> Result<()> {
        // SAFETY: both are open.
        unsafe {
            status(sys::fi_mr_bind(self.object.raw(), counter.object.fid(), events))?;
            status(sys::fi_mr_enable(self.object.raw()))
        }
    }
}
