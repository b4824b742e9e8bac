//! A reliable endpoint with one peer, whose calls wait until they are done.

use std::{
    ffi::CString,
    ptr::{null, null_mut},
    thread,
    time::Duration,
};

use super::{Result, c, library::Library};

const AGAIN: isize = -(c::FI_EAGAIN as isize);
/// Empty polls after which a peer that shares our core gets its turn.
const POLLS_PER_YIELD: u32 = 256;
/// After this many, nobody is calling yet, and the polls get pauses.
const BUSY_POLLS: u32 = 4_000_000;

/// What the header's inline functions do: a call through one of an object's tables.
macro_rules! call {
    ($table:expr, $slot:ident($($argument:expr),*)) => {
        (*$table).$slot.map_or(-(c::FI_ENOSYS as isize), |function| function($($argument),*) as isize)
    };
}

/// The objects that it points to stay open until the process ends.
pub struct Endpoint {
    library: Library,
    endpoint: *mut c::fid_ep,
    queue: *mut c::fid_cq,
    addresses: *mut c::fid_av,
    peer: c::fi_addr_t,
}

impl Endpoint {
    pub fn open(library: Library, provider: &str) -> Result<Self> {
        let info = library.offer(provider)?;
        let (mut fabric, mut domain, none) = (null_mut(), null_mut(), null_mut());
        let (mut endpoint, mut queue, mut addresses) = (null_mut(), null_mut(), null_mut());
        let mut queue_attr = c::fi_cq_attr { format: c::FI_CQ_FORMAT_MSG, ..Default::default() };
        let mut av_attr = c::fi_av_attr::default();
        // SAFETY: each object is used only after the call that opens it has succeeded, and begins with its `fid`.
        unsafe {
            library.check("fi_fabric", library.0.fi_fabric((*info).fabric_attr, &mut fabric, none) as _)?;
            library.check("fi_domain", call!((*fabric).ops, domain(fabric, info, &mut domain, none)))?;
            let table = (*domain).ops;
            library.check("fi_cq_open", call!(table, cq_open(domain, &mut queue_attr, &mut queue, none)))?;
            library.check("fi_av_open", call!(table, av_open(domain, &mut av_attr, &mut addresses, none)))?;
            library.check("fi_endpoint", call!(table, endpoint(domain, info, &mut endpoint, none)))?;
            let (table, fid) = ((*endpoint).fid.ops, endpoint.cast());
            library.check("fi_ep_bind", call!(table, bind(fid, queue.cast(), (c::FI_SEND | c::FI_RECV).into())))?;
            library.check("fi_ep_bind", call!(table, bind(fid, addresses.cast(), 0)))?;
            library.check("fi_enable", call!(table, control(fid, c::FI_ENABLE as _, none)))?;
        }
        Ok(Self { library, endpoint, queue, addresses, peer: 0 })
    }

    /// The endpoint's address.
    pub fn name(&self) -> Result<String> {
        let (mut name, mut len) = (vec![0_u8; 256], 256);
        // SAFETY: `name` has room for `len` bytes.
        let status =
            unsafe { call!((*self.endpoint).cm, getname(self.endpoint.cast(), name.as_mut_ptr().cast(), &mut len)) };
        self.library.check("fi_getname", status).map(|_| String::from_utf8_lossy(&name).trim_end_matches('\0').into())
    }

    /// Takes what [`Self::name`] gave the peer.
    pub fn meet(&mut self, name: &str) -> Result {
        let name = CString::new(name).map_err(|error| error.to_string())?;
        let (av, name) = (self.addresses, name.as_ptr().cast());
        // SAFETY: the endpoint's addresses are C strings.
        let status = unsafe { call!((*av).ops, insert(av, name, 1, &mut self.peer, 0, null_mut())) };
        match self.library.check("fi_av_insert", status)? {
            1 => Ok(()),
            _ => Err("fi_av_insert: the peer's address was refused".into()),
        }
    }

    pub fn send(&mut self, data: &[u8]) -> Result {
        let (ep, peer, none) = (self.endpoint, self.peer, null_mut());
        // SAFETY: the operation ends before the borrow does.
        let post = || unsafe { call!((*ep).msg, send(ep, data.as_ptr().cast(), data.len(), none, peer, none)) };
        self.run("fi_send", post).map(drop)
    }

    /// Gives the length of the message.
    pub fn receive(&mut self, room: &mut [u8]) -> Result<usize> {
        let (ep, peer, none) = (self.endpoint, self.peer, null_mut());
        // SAFETY: the operation ends before the borrow does.
        let post = || unsafe { call!((*ep).msg, recv(ep, room.as_mut_ptr().cast(), room.len(), none, peer, none)) };
        self.run("fi_recv", post)
    }

    /// Posts the only outstanding operation, and waits for its end.
    fn run(&mut self, name: &str, mut post: impl FnMut() -> isize) -> Result<usize> {
        let (queue, mut entry, mut is_posted, mut polls) = (self.queue, c::fi_cq_msg_entry::default(), false, 0_u32);
        loop {
            if !is_posted {
                let status = post();
                is_posted = status != AGAIN && self.library.check(name, status).map(|_| true)?;
            }
            // SAFETY: the entry has the queue's format.
            match unsafe { call!((*queue).ops, read(queue, (&raw mut entry).cast(), 1)) } {
                AGAIN if polls > BUSY_POLLS => thread::sleep(Duration::from_millis(1)),
                AGAIN if polls % POLLS_PER_YIELD == POLLS_PER_YIELD - 1 => thread::yield_now(),
                AGAIN => {}
                1 => return Ok(entry.len),
                status => return self.library.check(name, self.take_error().unwrap_or(status)),
            }
            polls = polls.wrapping_add(1);
        }
    }

    fn take_error(&mut self) -> Option<isize> {
        let mut entry = c::fi_cq_err_entry::default();
        // SAFETY: the entry is at least as long as that of the API version asked for.
        let count = unsafe { call!((*self.queue).ops, readerr(self.queue, &mut entry, 0)) };
        (count == 1).then_some(-entry.err as isize)
    }

    /// The messages sent on each path. Only Weft has these counts.
    pub fn paths(&self, names: &[&str]) -> Result<Vec<(String, u64)>> {
        let (ep, mut table) = (self.endpoint, null::<c::fi_weft_ops_v1>());
        // SAFETY: the name stands for this table, which is used only if it was given.
        unsafe {
            let (name, out) = (c::FI_WEFT_OPS_V1.as_ptr().cast(), (&raw mut table).cast());
            if call!((*ep).fid.ops, ops_open(ep.cast(), name, 0, out, null_mut())) != 0 {
                return Err("the provider that answered is not Weft".into());
            }
            let count = |&path: &&str| {
                let (name, mut stats) =
                    (CString::new(path).map_err(|error| error.to_string())?, c::fi_weft_path_stats::default());
                self.library.check("path_stats", call!(table, path_stats(ep, name.as_ptr(), &mut stats)))?;
                Ok((path.into(), stats.messages))
            };
            names.iter().map(count).collect()
        }
    }
}
