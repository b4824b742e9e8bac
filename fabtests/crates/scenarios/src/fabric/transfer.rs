//! Every data transfer call, behind one description of an operation.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::{Address, Buffer, Endpoint, FI_REMOTE_CQ_DATA, Result, Window, status, sys};

/// Which member of a family of calls: `fi_send`, `fi_sendv`, `fi_sendmsg` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Plain,
    Vector,
    Message,
    Data,
    Inject,
    InjectData,
}

impl Call {
    pub const ALL: [Self; 6] = [Self::Plain, Self::Vector, Self::Message, Self::Data, Self::Inject, Self::InjectData];
    /// Those that every family has.
    pub const BASIC: [Self; 3] = [Self::Plain, Self::Vector, Self::Message];

    pub fn is_inject(self) -> bool {
        matches!(self, Self::Inject | Self::InjectData)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub call: Call,
    pub peer: Address,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub data: u64,
    pub flags: u64,
    /// For all the local buffers. With 0, the calls get null pointers.
    pub descriptor: usize,
}

/// An untagged operation towards, or from, a peer.
pub fn with(peer: Address) -> Request {
    Request { call: Call::Plain, peer, tag: None, ignore: 0, data: 0, flags: 0, descriptor: 0 }
}

impl Request {
    pub fn call(self, call: Call) -> Self {
        Self { call, ..self }
    }

    pub fn tag(self, tag: impl Into<Option<u64>>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    pub fn any_tag(self) -> Self {
        Self { tag: Some(0), ignore: u64::MAX, ..self }
    }

    /// Only the calls that take a message structure have flags.
    pub fn flags(self, flags: u64) -> Self {
        Self { call: Call::Message, flags: self.flags | flags, ..self }
    }

    pub fn data(self, data: u64) -> Self {
        Self { data, ..self.flags(FI_REMOTE_CQ_DATA) }
    }
}

/// An atomic operation on elements of `size` bytes. With `compare` it is of the compare family, with only
/// `result` of the fetch family.
#[derive(Clone, Copy)]
pub struct Atomic<'a> {
    pub datatype: sys::fi_datatype,
    pub size: usize,
    pub op: sys::fi_op,
    pub operand: &'a [Buffer],
    pub compare: &'a [Buffer],
    pub result: &'a [Buffer],
    pub target: &'a [Window],
}

#[derive(Clone, Copy)]
pub enum Transfer<'a> {
    Send(&'a [Buffer]),
    Receive(&'a [Buffer]),
    Write(&'a [Buffer], &'a [Window]),
    Read(&'a [Buffer], &'a [Window]),
    Atomic(Atomic<'a>),
}

impl Transfer<'_> {
    /// The local memory. For an atomic, the result comes first.
    pub fn buffers(self) -> Vec<Buffer> {
        match self {
            Self::Send(local) | Self::Receive(local) | Self::Write(local, _) | Self::Read(local, _) => local.to_vec(),
            Self::Atomic(atomic) => [atomic.result, atomic.operand, atomic.compare].concat(),
        }
    }
}

/// A request's descriptor, and an array of it that lasts as long as the `room` for it.
fn descriptors(request: Request, room: &mut [*mut c_void; 8]) -> (*mut c_void, *mut *mut c_void) {
    room.fill(request.descriptor as *mut c_void);
    (room[0], if request.descriptor == 0 { null_mut() } else { room.as_mut_ptr() })
}

fn vectors(local: &[Buffer]) -> Vec<libc::iovec> {
    local.iter().map(|buffer| libc::iovec { iov_base: buffer.pointer(), iov_len: buffer.len() }).collect()
}

/// The one buffer of a call that takes no vector.
fn single(request: Request, local: &[Buffer]) -> (*mut c_void, usize) {
    assert!(local.len() == 1 || matches!(request.call, Call::Vector | Call::Message));
    local.first().map_or((null_mut(), 0), |buffer| (buffer.pointer(), buffer.len()))
}

impl Endpoint {
    /// # Safety
    /// The buffers stay alive until the operation ends or the endpoint closes. With `FI_CLAIM`, `context` is
    /// the address of an `fi_context2`.
    pub unsafe fn post(&self, request: Request, transfer: Transfer, context: u64) -> Result<()> {
        let (ep, context) = (self.object.raw(), context as *mut c_void);
        // SAFETY: as the caller promises.
        status(unsafe {
            match transfer {
                Transfer::Send(local) => message(ep, request, local, context, true),
                Transfer::Receive(local) => message(ep, request, local, context, false),
                Transfer::Write(local, remote) => rma(ep, request, (local, remote), context, true),
                Transfer::Read(local, remote) => rma(ep, request, (local, remote), context, false),
                Transfer::Atomic(operation) => atomic(ep, request, operation, context),
            }
        })
    }
}

unsafe fn message(ep: *mut sys::fid_ep, request: Request, local: &[Buffer], context: *mut c_void, send: bool) -> isize {
    let Request { call, peer: addr, tag, ignore, data, flags, .. } = request;
    let ((buf, len), list) = (single(request, local), vectors(local));
    let mut room = Default::default();
    let (msg_iov, (d, desc), iov_count) = (list.as_ptr(), descriptors(request, &mut room), list.len());
    let plain = sys::fi_msg { msg_iov, desc, iov_count, addr, context, data };
    let tagged = |tag| sys::fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data };
    // SAFETY: as for `post`; the vectors have to last only for the call.
    unsafe {
        match (send, call, tag) {
            (true, Call::Plain, None) => sys::fi_send(ep, buf, len, d, addr, context),
            (true, Call::Vector, None) => sys::fi_sendv(ep, msg_iov, desc, iov_count, addr, context),
            (true, Call::Message, None) => sys::fi_sendmsg(ep, &plain, flags),
            (true, Call::Data, None) => sys::fi_senddata(ep, buf, len, d, data, addr, context),
            (true, Call::Inject, None) => sys::fi_inject(ep, buf, len, addr),
            (true, Call::InjectData, None) => sys::fi_injectdata(ep, buf, len, data, addr),
            (true, Call::Plain, Some(tag)) => sys::fi_tsend(ep, buf, len, d, addr, tag, context),
            (true, Call::Vector, Some(tag)) => sys::fi_tsendv(ep, msg_iov, desc, iov_count, addr, tag, context),
            (true, Call::Message, Some(tag)) => sys::fi_tsendmsg(ep, &tagged(tag), flags),
            (true, Call::Data, Some(tag)) => sys::fi_tsenddata(ep, buf, len, d, data, addr, tag, context),
            (true, Call::Inject, Some(tag)) => sys::fi_tinject(ep, buf, len, addr, tag),
            (true, Call::InjectData, Some(tag)) => sys::fi_tinjectdata(ep, buf, len, data, addr, tag),
            (false, Call::Plain, None) => sys::fi_recv(ep, buf, len, d, addr, context),
            (false, Call::Vector, None) => sys::fi_recvv(ep, msg_iov, desc, iov_count, addr, context),
            (false, Call::Message, None) => sys::fi_recvmsg(ep, &plain, flags),
            (false, Call::Plain, Some(tag)) => sys::fi_trecv(ep, buf, len, d, addr, tag, ignore, context),
            (false, Call::Vector, Some(tag)) => {
                sys::fi_trecvv(ep, msg_iov, desc, iov_count, addr, tag, ignore, context)
            }
            (false, Call::Message, Some(tag)) => sys::fi_trecvmsg(ep, &tagged(tag), flags),
            _ => panic!("there is no receive like {request:?}"),
        }
    }
}

unsafe fn rma(
    ep: *mut sys::fid_ep,
    request: Request,
    (local, remote): (&[Buffer], &[Window]),
    context: *mut c_void,
    write: bool,
) -> isize {
    let Request { call, peer: addr, data, flags, .. } = request;
    assert!(remote.len() == 1 || call == Call::Message);
    let ((buf, len), list) = (single(request, local), vectors(local));
    let mut room = Default::default();
    let (msg_iov, (d, desc), iov_count) = (list.as_ptr(), descriptors(request, &mut room), list.len());
    let Window { address: at, key, .. } = remote[0];
    let remote: Vec<_> = remote.iter().map(|w| sys::fi_rma_iov { addr: w.address, len: w.len, key: w.key }).collect();
    let (rma_iov, rma_iov_count) = (remote.as_ptr(), remote.len());
    let whole = sys::fi_msg_rma { msg_iov, desc, iov_count, addr, rma_iov, rma_iov_count, context, data };
    // SAFETY: as for `message`.
    unsafe {
        match (write, call) {
            (true, Call::Plain) => sys::fi_write(ep, buf, len, d, addr, at, key, context),
            (true, Call::Vector) => sys::fi_writev(ep, msg_iov, desc, iov_count, addr, at, key, context),
            (true, Call::Message) => sys::fi_writemsg(ep, &whole, flags),
            (true, Call::Data) => sys::fi_writedata(ep, buf, len, d, data, addr, at, key, context),
            (true, Call::Inject) => sys::fi_inject_write(ep, buf, len, addr, at, key),
            (true, Call::InjectData) => sys::fi_inject_writedata(ep, buf, len, data, addr, at, key),
            (false, Call::Plain) => sys::fi_read(ep, buf, len, d, addr, at, key, context),
            (false, Call::Vector) => sys::fi_readv(ep, msg_iov, desc, iov_count, addr, at, key, context),
            (false, Call::Message) => sys::fi_readmsg(ep, &whole, flags),
            _ => panic!("there is no read like {request:?}"),
        }
    }
}

unsafe fn atomic(ep: *mut sys::fid_ep, request: Request, operation: Atomic, context: *mut c_void) -> isize {
    let Request { call, peer: addr, data, flags, .. } = request;
    let Atomic { datatype, size, op, operand, compare, result, target } = operation;
    assert!(target.len() == 1 || call == Call::Message);
    let mut lists = [operand, compare, result]
        .map(|list| list.iter().map(|b| sys::fi_ioc { addr: b.pointer(), count: b.len() / size }).collect::<Vec<_>>());
    let [(iov, n), (cv, cn), (rv, rn)] = lists.each_mut().map(|list| (list.as_mut_ptr(), list.len()));
    let [c, r] = [compare, result].map(|list| list.first().map_or(null_mut(), Buffer::pointer));
    let (buf, len) = single(request, operand);
    let mut room = Default::default();
    let (count, (d, dv)) = (len / size, descriptors(request, &mut room));
    let Window { address: at, key, .. } = target[0];
    let remote: Vec<_> =
        target.iter().map(|w| sys::fi_rma_ioc { addr: w.address, count: w.len / size, key: w.key }).collect();
    let (msg_iov, rma_iov, rma_iov_count) = (iov.cast_const(), remote.as_ptr(), remote.len());
    let whole = sys::fi_msg_atomic {
        msg_iov,
        desc: dv,
        iov_count: n,
        addr,
        rma_iov,
        rma_iov_count,
        datatype,
        op,
        context,
        data,
    };
    // SAFETY: as for `message`.
    unsafe {
        match (call, rn, cn) {
            (Call::Plain, 0, 0) => sys::fi_atomic(ep, buf, count, d, addr, at, key, datatype, op, context),
            (Call::Vector, 0, 0) => sys::fi_atomicv(ep, iov, dv, n, addr, at, key, datatype, op, context),
            (Call::Message, 0, 0) => sys::fi_atomicmsg(ep, &whole, flags),
            (Call::Inject, 0, 0) => sys::fi_inject_atomic(ep, buf, count, addr, at, key, datatype, op),
            (Call::Plain, _, 0) => sys::fi_fetch_atomic(ep, buf, count, d, r, d, addr, at, key, datatype, op, context),
            (Call::Vector, _, 0) => {
                sys::fi_fetch_atomicv(ep, iov, dv, n, rv, dv, rn, addr, at, key, datatype, op, context)
            }
            (Call::Message, _, 0) => sys::fi_fetch_atomicmsg(ep, &whole, rv, dv, rn, flags),
            (Call::Plain, ..) => {
                sys::fi_compare_atomic(ep, buf, count, d, c, d, r, d, addr, at, key, datatype, op, context)
            }
            (Call::Vector, ..) => {
                sys::fi_compare_atomicv(ep, iov, dv, n, cv, dv, cn, rv, dv, rn, addr, at, key, datatype, op, context)
            }
            (Call::Message, ..) => sys::fi_compare_atomicmsg(ep, &whole, cv, dv, cn, rv, dv, rn, flags),
            _ => panic!("there is no atomic like {request:?}"),
        }
    }
}
