//! Passive endpoints, an endpoint's connection calls, and their events.

use std::ptr::null_mut;
use std::sync::Arc;

use super::{Domain, Endpoint, Errno, FI_EAVAIL, Fid, Info, Name, Result, check, status, sys};

pub const FI_ECONNREFUSED: Errno = Errno(libc::ECONNREFUSED);
pub const FI_ENOTCONN: Errno = Errno(libc::ENOTCONN);

/// An `fi_eq_cm_entry`, or an error entry.
pub struct Event {
    pub kind: Result<u32>,
    pub fid: *mut sys::fid,
    pub info: Option<Info>,
    pub data: Vec<u8>,
}

pub struct Events {
    pub object: Fid<sys::fid_eq>,
    _domain: Arc<Domain>,
}

impl Events {
    pub fn open(domain: &Arc<Domain>) -> Self {
        let mut attributes = sys::fi_eq_attr { size: 32, wait_obj: sys::fi_wait_obj_FI_WAIT_FD, ..Default::default() };
        // SAFETY: the fabric is open.
        let object = Fid::open(|out| unsafe { sys::fi_eq_open(domain.fabric.raw(), &mut attributes, out, null_mut()) });
        Self { object: object.expect("fi_eq_open"), _domain: domain.clone() }
    }

    /// Blocks for at most `timeout` milliseconds, with room for `room` bytes of private data.
    pub fn read(&self, timeout: i32, room: usize) -> Result<Event> {
        const HEAD: usize = size_of::<sys::fi_eq_cm_entry>();
        let (mut bytes, mut kind) = (vec![0_u8; HEAD + room], 0);
        let (queue, to) = (self.object.raw(), bytes.as_mut_ptr().cast());
        // SAFETY: the buffer has that length, and an entry starts with its two pointers. A request's info is ours.
        unsafe {
            let len = match check(sys::fi_eq_sread(queue, &mut kind, to, HEAD + room, timeout, 0)) {
                Err(FI_EAVAIL) => {
                    let mut entry = sys::fi_eq_err_entry { err_data: to, err_data_size: room, ..Default::default() };
                    assert_eq!(check(sys::fi_eq_readerr(queue, &mut entry, 0)), Ok(size_of_val(&entry)));
                    bytes.truncate(entry.err_data_size);
                    return Ok(Event { kind: Err(Errno(entry.err)), fid: entry.fid, info: None, data: bytes });
                }
                len => len?,
            };
            let sys::fi_eq_cm_entry { fid, info, .. } = to.cast::<sys::fi_eq_cm_entry>().read_unaligned();
            let info = (kind == sys::FI_CONNREQ).then(|| Info::adopt(info));
            Ok(Event { kind: Ok(kind), fid, info, data: bytes[HEAD..len].into() })
        }
    }
}

pub struct Passive {
    pub object: Fid<sys::fid_pep>,
}

impl Passive {
    /// The domain has to outlive it.
    pub fn open(domain: &Domain) -> Result<Self> {
        // SAFETY: the fabric is open.
        let open = |out| unsafe { sys::fi_passive_ep(domain.fabric.raw(), domain.info.raw(), out, null_mut()) };
        Ok(Self { object: Fid::open(open)? })
    }

    pub fn bind(&self, events: &Events) -> Result<()> {
        // SAFETY: both are open.
        status(unsafe { sys::fi_pep_bind(self.object.raw(), events.object.fid(), 0) })
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: it is open.
        status(unsafe { sys::fi_listen(self.object.raw()) })
    }

    pub fn name(&self) -> Name {
        // SAFETY: `fetch` gives a buffer and its length.
        let (result, name) = Name::fetch(128, |to, len| unsafe { sys::fi_getname(self.object.fid(), to, len) });
        result.map(|()| name).expect("fi_getname")
    }

    pub fn set_name(&self, mut name: Name) -> Result<()> {
        // SAFETY: the name has that length.
        status(unsafe { sys::fi_setname(self.object.fid(), name.bytes.as_mut_ptr().cast(), name.len) })
    }

    pub fn reject(&self, request: &Info, data: &[u8]) -> Result<()> {
        // SAFETY: the data has that length.
        status(unsafe { sys::fi_reject(self.object.raw(), request.handle, data.as_ptr().cast(), data.len()) })
    }
}

impl Endpoint {
    pub fn connect(&self, to: Name, data: &[u8]) -> Result<()> {
        // SAFETY: the data has that length.
        status(unsafe {
            sys::fi_connect(self.object.raw(), to.bytes.as_ptr().cast(), data.as_ptr().cast(), data.len())
        })
    }

    pub fn accept(&self, data: &[u8]) -> Result<()> {
        // SAFETY: the data has that length.
        status(unsafe { sys::fi_accept(self.object.raw(), data.as_ptr().cast(), data.len()) })
    }

    pub fn shutdown(&self, flags: u64) -> Result<()> {
        // SAFETY: it is open.
        status(unsafe { sys::fi_shutdown(self.object.raw(), flags) })
    }

    pub fn peer(&self) -> Result<Name> {
        // SAFETY: `fetch` gives a buffer and its length.
        let (result, name) = Name::fetch(128, |to, len| unsafe { sys::fi_getpeer(self.object.raw(), to, len) });
        result.map(|()| name)
    }
}
