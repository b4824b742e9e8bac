//! `fi_ops_atomic`. Every form of call is brought to the most general one.

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
};

use super::{
    arguments::{self, gather, pieces, required, required_mut, vectors},
    domain::DomainObject,
    endpoint::EndpointObject,
    guard::guard,
    object,
    post::{Call, Form, call},
};
use crate::{
    base::{Error, Flags, Piece, Result, limits::ATOMIC_SIZE, refuse},
    endpoint::{Endpoint, Envelope, Operands, Transmit, has_atomic},
    mem::{
        Buffer, Span,
        atomic::{Atomic, Family, Op},
    },
    sys::{self, fi_addr_t, fi_atomic_attr, fi_ioc, fi_msg_atomic, fi_ops_atomic, fi_rma_ioc, fid_domain, fid_ep},
};

pub fn ops<E: Endpoint>() -> &'static fi_ops_atomic {
    const {
        &fi_ops_atomic {
            size: size_of::<fi_ops_atomic>(),
            write: Some(write::<E>),
            writev: Some(writev::<E>),
            writemsg: Some(writemsg::<E>),
            inject: Some(inject::<E>),
            readwrite: Some(readwrite::<E>),
            readwritev: Some(readwritev::<E>),
            readwritemsg: Some(readwritemsg::<E>),
            compwrite: Some(compwrite::<E>),
            compwritev: Some(compwritev::<E>),
            compwritemsg: Some(compwritemsg::<E>),
            writevalid: Some(valid::<E, { Family::Base as usize }>),
            readwritevalid: Some(valid::<E, { Family::Fetch as usize }>),
            compwritevalid: Some(valid::<E, { Family::Compare as usize }>),
        }
    }
}

/// An array of `fi_ioc` and its length.
type Vectors = (*const fi_ioc, usize);

/// The local memory of a call. What it has decides the family.
#[derive(Clone, Copy)]
struct Local {
    values: Vectors,
    compare: Option<Vectors>,
    results: Option<Vectors>,
}

impl Local {
    fn base(values: Vectors) -> Self {
        Self { values, compare: None, results: None }
    }

    fn fetch(values: Vectors, results: Vectors) -> Self {
        Self { results: Some(results), ..Self::base(values) }
    }

    fn compare(values: Vectors, compare: Vectors, results: Vectors) -> Self {
        Self { compare: Some(compare), ..Self::fetch(values, results) }
    }

    fn family(&self) -> Family {
        self.compare.map(|_| Family::Compare).or(self.results.map(|_| Family::Fetch)).unwrap_or(Family::Base)
    }
}

/// The rest of a call that names one region.
struct Target {
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
}

fn one(start: *const c_void, count: usize) -> fi_ioc {
    fi_ioc { addr: start.cast_mut(), count }
}

fn most_elements(atomic: Atomic) -> usize {
    ATOMIC_SIZE / atomic.operand_len(atomic.size()).max(atomic.size())
}

/// # Safety
/// The table's contract.
unsafe fn post_one<E: Endpoint>(call: Call<E>, local: Local, target: Target) -> Result {
    let Target { peer, address, key, datatype, op, context } = target;
    // A read has no operands, and need not say how many it would have had.
    let (iov, count) = local.results.filter(|_| op == sys::FI_ATOMIC_READ).unwrap_or(local.values);
    // SAFETY: the caller's promise.
    unsafe {
        let count = vectors(iov, count)?.iter().fold(0, |sum: usize, part| sum.saturating_add(part.count));
        let rma_iov = &fi_rma_ioc { addr: address, count, key };
        post(
            call,
            local,
            &fi_msg_atomic { addr: peer, rma_iov, rma_iov_count: 1, datatype, op, context, ..Default::default() },
        )
    }
}

/// # Safety
/// The table's contract.
unsafe fn post<E: Endpoint>(call: Call<E>, local: Local, message: &fi_msg_atomic) -> Result {
    let (family, datatype, op) = (local.family(), message.datatype, message.op);
    let atomic = Atomic::new(family, datatype, op).ok_or_else(|| {
        refuse!(NOT_SUPPORTED, "{family:?} atomics do not have operation {op} on datatype {datatype}")
    })?;
    let bytes = |count: usize| count.saturating_mul(atomic.size());
    // SAFETY: the caller's promise.
    let lend = |given: Option<Vectors>| unsafe {
        let Some((iov, count)) = given else { return Ok(Buffer::default()) };
        gather(vectors(iov, count)?.iter().map(|part| Span { address: part.addr as usize, len: bytes(part.count) }))
    };
    let values = lend(Some(local.values).filter(|_| atomic.op != Op::Read))?;
    let (compare, buffer) = (lend(local.compare)?, lend(local.results)?);
    // SAFETY: the caller's promise.
    let remote = unsafe { vectors(message.rma_iov, message.rma_iov_count) }?.iter();
    let remote = pieces(remote.map(|part| Piece { address: part.addr, len: bytes(part.count) as u64, key: part.key }))?;

    let (len, most) = (remote.len(), most_elements(atomic));
    if len > bytes(most) {
        return Err(refuse!(MESSAGE_SIZE, "an atomic has {} elements, and the limit is {most}", len / atomic.size()));
    }
    let expected =
        [atomic.op != Op::Read, local.compare.is_some(), local.results.is_some()].map(|has| len * usize::from(has));
    if [values.len(), compare.len(), buffer.len()] != expected {
        return Err(refuse!(INVALID, "an atomic's local and remote vectors differ in their numbers of elements"));
    }
    let flags = Flags::ATOMIC | if family == Family::Base { Flags::WRITE } else { Flags::READ };
    let envelope =
        Envelope { destination: message.addr, context: message.context as u64, flags, tag: 0, data: message.data };
    let operands = Some(Operands { atomic, family, values, compare });
    call.transmit(&Transmit { envelope: call.seal(envelope)?, buffer, remote, operands })
}

unsafe extern "C" fn write<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const c_void,
    count: usize,
    _: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Plain, |call| {
            post_one(call, Local::base((&one(values, count), 1)), Target { peer, address, key, datatype, op, context })
        })
    }
}

unsafe extern "C" fn writev<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const fi_ioc,
    _: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Plain, |call| {
            post_one(call, Local::base((values, count)), Target { peer, address, key, datatype, op, context })
        })
    }
}

unsafe extern "C" fn writemsg<E: Endpoint>(ep: *mut fid_ep, message: *const fi_msg_atomic, flags: u64) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Flags(flags), |call| {
            let message = required(message, "the message")?;
            let values = (message.msg_iov, message.iov_count);
            post(call, Local::base(values), message)
        })
    }
}

unsafe extern "C" fn inject<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Inject, |call| {
            post_one(
                call,
                Local::base((&one(values, count), 1)),
                Target { peer, address, key, datatype, op, context: null_mut() },
            )
        })
    }
}

unsafe extern "C" fn readwrite<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const c_void,
    count: usize,
    _: *mut c_void,
    results: *mut c_void,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Plain, |call| {
            post_one(
                call.with(desc),
                Local::fetch((&one(values, count), 1), (&one(results, count), 1)),
                Target { peer, address, key, datatype, op, context },
            )
        })
    }
}

unsafe extern "C" fn readwritev<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const fi_ioc,
    _: *mut *mut c_void,
    count: usize,
    results: *mut fi_ioc,
    desc: *mut *mut c_void,
    result_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Plain, |call| {
            post_one(
                call.with_first(desc, result_count),
                Local::fetch((values, count), (results, result_count)),
                Target { peer, address, key, datatype, op, context },
            )
        })
    }
}

unsafe extern "C" fn readwritemsg<E: Endpoint>(
    ep: *mut fid_ep,
    message: *const fi_msg_atomic,
    results: *mut fi_ioc,
    desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Flags(flags), |call| {
            let message = required(message, "the message")?;
            let values = (message.msg_iov, message.iov_count);
            post(call.with_first(desc, result_count), Local::fetch(values, (results, result_count)), message)
        })
    }
}

unsafe extern "C" fn compwrite<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const c_void,
    count: usize,
    _: *mut c_void,
    compare: *const c_void,
    _: *mut c_void,
    results: *mut c_void,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Plain, |call| {
            post_one(
                call.with(desc),
                Local::compare((&one(values, count), 1), (&one(compare, count), 1), (&one(results, count), 1)),
                Target { peer, address, key, datatype, op, context },
            )
        })
    }
}

unsafe extern "C" fn compwritev<E: Endpoint>(
    ep: *mut fid_ep,
    values: *const fi_ioc,
    _: *mut *mut c_void,
    count: usize,
    compare: *const fi_ioc,
    _: *mut *mut c_void,
    compare_count: usize,
    results: *mut fi_ioc,
    desc: *mut *mut c_void,
    result_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: *mut c_void,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Plain, |call| {
            post_one(
                call.with_first(desc, result_count),
                Local::compare((values, count), (compare, compare_count), (results, result_count)),
                Target { peer, address, key, datatype, op, context },
            )
        })
    }
}

unsafe extern "C" fn compwritemsg<E: Endpoint>(
    ep: *mut fid_ep,
    message: *const fi_msg_atomic,
    compare: *const fi_ioc,
    _: *mut *mut c_void,
    compare_count: usize,
    results: *mut fi_ioc,
    desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> isize {
    // SAFETY: the table's contract.
    unsafe {
        call::<E>(ep, Form::Flags(flags), |call| {
            let message = required(message, "the message")?;
            let values = (message.msg_iov, message.iov_count);
            post(
                call.with_first(desc, result_count),
                Local::compare(values, (compare, compare_count), (results, result_count)),
                message,
            )
        })
    }
}

fn offered(atomic: Option<Atomic>, is_native: bool) -> Result<fi_atomic_attr> {
    let atomic = atomic.filter(|&atomic| !is_native || has_atomic(atomic)).ok_or(Error::NOT_SUPPORTED)?;
    Ok(fi_atomic_attr { count: if is_native { 1 } else { most_elements(atomic) }, size: atomic.size() })
}

/// Programs probe every pair, so a missing one gets no warning.
unsafe extern "C" fn valid<E: Endpoint, const FAMILY: usize>(
    ep: *mut fid_ep,
    datatype: u32,
    op: u32,
    count: *mut usize,
) -> c_int {
    guard(|| {
        // SAFETY: the table's contract.
        let has_atomics = unsafe { object::get::<EndpointObject<E>>(ep) }.offers(Flags::ATOMIC);
        let most = offered(Atomic::new(Family::ALL[FAMILY], datatype, op).filter(|_| has_atomics), E::IS_NATIVE)?.count;
        // SAFETY: the table's contract.
        *unsafe { required_mut(count, "the place for the count") }? = most;
        Ok(0)
    })
}

pub unsafe extern "C" fn query(
    domain: *mut fid_domain,
    datatype: u32,
    op: u32,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    guard(|| {
        let families = Flags::from_bits_retain(sys::FI_FETCH_ATOMIC | sys::FI_COMPARE_ATOMIC);
        let family = match arguments::flags(flags, families | Flags::TAGGED, "fi_query_atomic")?.bits() {
            0 => Family::Base,
            sys::FI_FETCH_ATOMIC => Family::Fetch,
            sys::FI_COMPARE_ATOMIC => Family::Compare,
            _ if flags & Flags::TAGGED.bits() != 0 => return Err(Error::NOT_SUPPORTED),
            _ => {
                return Err(refuse!(BAD_FLAGS, "fi_query_atomic takes FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC, not both"));
            }
        };
        // SAFETY: the table's contract.
        let device = unsafe { object::get::<DomainObject>(domain) }.protection.as_ref();
        let atomic =
            Atomic::new(family, datatype, op).filter(|_| device.is_none_or(|device| device.port().limits.atomics));
        // SAFETY: the table's contract.
        *unsafe { required_mut(attr, "the place for the attributes") }? = offered(atomic, device.is_some())?;
        Ok(0)
    })
}
