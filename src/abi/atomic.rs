//! `fi_ops_atomic`. Every form of call is brought to the most general one.

use std::{
    ffi::{c_int, c_void},
    ptr::{null, null_mut},
};

use super::{
    arguments::{self, gather, required_mut, rma_iovs_for, vectors},
    domain::DomainObject,
    endpoint::{EndpointObject, Endpoints},
    guard::guard,
    object,
    post::{Desc, Form, GeneralCall, QuickCall, data_calls},
};
use crate::{
    base::{Error, Flags, Result, RmaIov, quirks, refuse, refuse_if},
    endpoint::{
        Declined, Descriptors, Endpoint, Envelope, Lent, Operands, QuickTier, Rma, ShortAtomic, Transmit, Tried,
    },
    mem::{
        Buffer, Iov, Iovs, SourceBuffer, TargetBuffer, View,
        atomic::{Atomic, Family, Op},
    },
    sys::{self, fi_addr_t, fi_atomic_attr, fi_ioc, fi_msg_atomic, fi_ops_atomic, fi_rma_ioc, fid_domain, fid_ep},
};

/// An array of `fi_ioc` and its length.
type Vectors = (*const fi_ioc, usize);

/// The local memory of a call. What it has decides the family.
#[derive(Clone, Copy)]
struct AtomicMemory {
    values: Vectors,
    compare: Option<Vectors>,
    results: Option<Vectors>,
    /// The descriptors of the results. An endpoint that needs them has one element in an atomic, and so uses the first.
    desc: *const Desc,
}

impl AtomicMemory {
    fn base(values: Vectors) -> Self {
        Self { values, compare: None, results: None, desc: null() }
    }

    fn fetch(values: Vectors, results: Vectors, desc: *const Desc) -> Self {
        Self { results: Some(results), desc, ..Self::base(values) }
    }

    fn compare(values: Vectors, compare: Vectors, results: Vectors, desc: *const Desc) -> Self {
        Self { compare: Some(compare), ..Self::fetch(values, results, desc) }
    }

    fn family(&self) -> Family {
        self.compare.map(|_| Family::Compare).or(self.results.map(|_| Family::Fetch)).unwrap_or(Family::Base)
    }
}

/// The rest of a call that names one region.
struct AtomicTarget {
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

#[inline(always)]
fn envelope(family: Family, destination: fi_addr_t, context: *mut c_void) -> Envelope {
    let flags = Flags::ATOMIC | if family == Family::Base { Flags::WRITE } else { Flags::READ };
    Envelope { destination, context: context as u64, flags, tag: 0, data: 0 }
}

/// The only vector, if it has memory.
///
/// # Safety
/// The array is null or as long as it is said to be.
#[inline(always)]
unsafe fn only((iov, count): Vectors) -> Tried<fi_ioc> {
    // SAFETY: the array is null or has one element.
    let one = if count == 1 { unsafe { iov.as_ref() } } else { None };
    one.copied().filter(|one| !one.addr.is_null()).ok_or(Declined)
}

impl<Q: QuickTier> QuickCall<'_, Q> {
    #[inline(always)]
    unsafe fn atomic_at(&self, local: AtomicMemory, target: AtomicTarget) -> Tried {
        // SAFETY: the memory is as the type asks.
        unsafe { self.atomic_within(local, target, usize::MAX) }
    }

    #[inline(always)]
    unsafe fn atomic(&self, local: AtomicMemory, message: &fi_msg_atomic) -> Tried {
        let &fi_msg_atomic { addr: peer, datatype, op, context, .. } = message;
        // SAFETY: the array is null or as long as it is said to be, and the memory is as the type asks.
        unsafe {
            let region = if message.rma_iov_count == 1 { message.rma_iov.as_ref() } else { None };
            let &fi_rma_ioc { addr: address, count, key } = region.ok_or(Declined)?;
            self.atomic_within(local, AtomicTarget { peer, address, key, datatype, op, context }, count)
        }
    }

    /// The target has `room` for so many elements.
    #[inline(always)]
    unsafe fn atomic_within(&self, local: AtomicMemory, target: AtomicTarget, room: usize) -> Tried {
        let (AtomicTarget { peer, address, key, datatype, op, context }, family) = (target, local.family());
        let atomic = Atomic::new(family, datatype, op).ok_or(Declined)?;
        let values = Some(local.values).filter(|_| atomic.op != Op::Read);
        // SAFETY: each array is null or as long as it is said to be.
        let count = unsafe { only(values.or(local.results).ok_or(Declined)?) }?.count;
        let len = count.saturating_mul(atomic.size());
        if len > ShortAtomic::LONGEST || count > room {
            return Err(Declined);
        }
        let memory = |given: Option<Vectors>| {
            let Some(given) = given else { return Ok((std::ptr::dangling_mut(), 0)) };
            // SAFETY: as above.
            let one = unsafe { only(given) }?;
            if one.count == count { Ok((one.addr, len)) } else { Err(Declined) }
        };
        let (values, compare, results) = (memory(values)?, memory(local.compare)?, memory(local.results)?);
        // SAFETY: the application lends the operands for the call, and the results until the atomic ends.
        let (values, compare, results) = unsafe {
            let results = TargetBuffer::new(Iovs::one(results.0 as usize, results.1));
            (View::new(values.0.cast(), values.1), View::new(compare.0.cast(), compare.1), Lent::new(results))
        };
        let request = ShortAtomic { atomic, family, iov: RmaIov { address, len: len as u64, key }, values, compare };
        self.short_atomic(envelope(family, peer, context), &request, results)
    }
}

impl GeneralCall<'_> {
    unsafe fn atomic_at(&self, local: AtomicMemory, target: AtomicTarget) -> Result {
        let AtomicTarget { peer, address, key, datatype, op, context } = target;
        // A read has no operands, and need not say how many it would have had.
        let (iov, count) = local.results.filter(|_| op == sys::FI_ATOMIC_READ).unwrap_or(local.values);
        // SAFETY: each array is null or as long as it is said to be.
        unsafe {
            let count = vectors(iov, count)?.iter().fold(0, |sum: usize, part| sum.saturating_add(part.count));
            let rma_iov = &fi_rma_ioc { addr: address, count, key };
            let message = fi_msg_atomic { rma_iov, rma_iov_count: 1, ..Default::default() };
            self.atomic(local, &fi_msg_atomic { addr: peer, datatype, op, context, ..message })
        }
    }

    unsafe fn atomic(&self, local: AtomicMemory, message: &fi_msg_atomic) -> Result {
        let (family, datatype, op) = (local.family(), message.datatype, message.op);
        let atomic = Atomic::new(family, datatype, op).ok_or_else(|| {
            refuse!(FI_EOPNOTSUPP, "{family:?} atomics do not have operation {op} on datatype {datatype}")
        })?;
        let bytes = |count: usize| count.saturating_mul(atomic.size());
        // SAFETY: each array is null or as long as it is said to be.
        let lend = |given: Option<Vectors>| unsafe {
            let Some((iov, count)) = given else { return Ok(Iovs::default()) };
            gather(vectors(iov, count)?.iter().map(|part| Iov { address: part.addr as usize, len: bytes(part.count) }))
        };
        let values = lend(Some(local.values).filter(|_| atomic.op != Op::Read))?;
        let (compare, buffer) = (lend(local.compare)?, lend(local.results)?);
        // SAFETY: each array is null or as long as it is said to be.
        let remote = unsafe { vectors(message.rma_iov, message.rma_iov_count) }?.iter();
        let has_target = remote.clone().any(|part| part.count > 0);
        let remote = remote.map(|part| RmaIov { address: part.addr, len: bytes(part.count) as u64, key: part.key });
        // The operands say how many elements there are. The other vectors may have room for more.
        let remote = rma_iovs_for(if atomic.op == Op::Read { buffer.len() } else { values.len() }, remote)?;
        let (len, most) = (remote.len(), Endpoint::most_elements(atomic));
        let (compare, buffer) = (compare.slice(0, len), buffer.slice(0, len));
        refuse_if!(
            len > bytes(most),
            FI_EMSGSIZE,
            "an atomic has {} elements, and the limit is {most}",
            len / atomic.size()
        );
        let expected =
            [atomic.op != Op::Read, local.compare.is_some(), local.results.is_some()].map(|has| len * usize::from(has));
        let lacks_results = len == 0 && atomic.op == Op::Read && has_target;
        if [values.len(), compare.len(), buffer.len()] != expected || lacks_results {
            return Err(refuse!(FI_EINVAL, "an atomic's remote, compare or result vectors have too few elements"));
        }
        let envelope = Envelope { data: message.data, ..envelope(family, message.addr, message.context) };
        let mut descriptors = Descriptors::NONE;
        // SAFETY: there is a descriptor for each result vector, the application lends the memory, of which only the
        // results are filled, and the context is as `GeneralCall` asks.
        unsafe {
            let given = self.descriptors(local.desc, local.results.map_or(0, |(_, count)| count))?;
            descriptors.0[0] = given.first().map_or(0, |descriptor| descriptor.addr());
            let (values, compare) = (SourceBuffer::new(values), SourceBuffer::new(compare));
            let rma = &mut Rma { iovs: remote, operands: Some(Operands { atomic, family, values, compare }) };
            let buffer = &mut Buffer::Target(TargetBuffer::new(buffer));
            self.transmit(&mut Transmit { envelope, buffer, rma: Some(rma) }, &descriptors)
        }
    }
}

data_calls! {
    fi_ops_atomic {
        writevalid: Some(valid::<{ Family::Base as usize }>),
        readwritevalid: Some(valid::<{ Family::Fetch as usize }>),
        compwritevalid: Some(valid::<{ Family::Compare as usize }>),
    }:

    fn write(
        values: *const c_void, count: usize, _desc: Desc,
        peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32, context: *mut c_void
    ) as Form::Plain => |call| {
        call.atomic_at(AtomicMemory::base((&one(values, count), 1)), AtomicTarget { peer, address, key, datatype, op, context })
    };

    fn writev(
        values: *const fi_ioc, _desc: *mut Desc, count: usize,
        peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32, context: *mut c_void
    ) as Form::Plain => |call| {
        call.atomic_at(AtomicMemory::base((values, count)), AtomicTarget { peer, address, key, datatype, op, context })
    };

    fn writemsg(message: *const fi_msg_atomic, flags: u64) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        call.atomic(AtomicMemory::base((message.msg_iov, message.iov_count)), message)
    };

    fn inject(
        values: *const c_void, count: usize, peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32
    ) as Form::Inject => |call| {
        let target = AtomicTarget { peer, address, key, datatype, op, context: null_mut() };
        call.atomic_at(AtomicMemory::base((&one(values, count), 1)), target)
    };

    fn readwrite(
        values: *const c_void, count: usize, _desc: Desc, results: *mut c_void, desc: Desc,
        peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32, context: *mut c_void
    ) as Form::Plain => |call| {
        let (values, results) = (one(values, count), one(results, count));
        let local = AtomicMemory::fetch((&values, 1), (&results, 1), &desc);
        call.atomic_at(local, AtomicTarget { peer, address, key, datatype, op, context })
    };

    fn readwritev(
        values: *const fi_ioc, _desc: *mut Desc, count: usize,
        results: *mut fi_ioc, desc: *mut Desc, result_count: usize,
        peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32, context: *mut c_void
    ) as Form::Plain => |call| {
        let local = AtomicMemory::fetch((values, count), (results, result_count), desc);
        call.atomic_at(local, AtomicTarget { peer, address, key, datatype, op, context })
    };

    fn readwritemsg(
        message: *const fi_msg_atomic, results: *mut fi_ioc, desc: *mut Desc, result_count: usize, flags: u64
    ) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        let local = AtomicMemory::fetch((message.msg_iov, message.iov_count), (results, result_count), desc);
        call.atomic(local, message)
    };

    fn compwrite(
        values: *const c_void, count: usize, _desc: Desc, compare: *const c_void, _compare_desc: Desc,
        results: *mut c_void, desc: Desc,
        peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32, context: *mut c_void
    ) as Form::Plain => |call| {
        let (values, compare, results) = (one(values, count), one(compare, count), one(results, count));
        let local = AtomicMemory::compare((&values, 1), (&compare, 1), (&results, 1), &desc);
        call.atomic_at(local, AtomicTarget { peer, address, key, datatype, op, context })
    };

    fn compwritev(
        values: *const fi_ioc, _desc: *mut Desc, count: usize,
        compare: *const fi_ioc, _compare_desc: *mut Desc, compare_count: usize,
        results: *mut fi_ioc, desc: *mut Desc, result_count: usize,
        peer: fi_addr_t, address: u64, key: u64, datatype: u32, op: u32, context: *mut c_void
    ) as Form::Plain => |call| {
        let local = AtomicMemory::compare((values, count), (compare, compare_count), (results, result_count), desc);
        call.atomic_at(local, AtomicTarget { peer, address, key, datatype, op, context })
    };

    fn compwritemsg(
        message: *const fi_msg_atomic, compare: *const fi_ioc, _compare_desc: *mut Desc, compare_count: usize,
        results: *mut fi_ioc, desc: *mut Desc, result_count: usize, flags: u64
    ) as Form::Flags(flags) => |call| {
        let message = call.message(message)?;
        let local = AtomicMemory::compare((message.msg_iov, message.iov_count), (compare, compare_count), (results, result_count), desc);
        call.atomic(local, message)
    };
}

unsafe extern "C" fn valid<const FAMILY: usize>(ep: *mut fid_ep, datatype: u32, op: u32, count: *mut usize) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and `count` is null or writable.
    guard(|| unsafe {
        let object = object::get::<EndpointObject>(ep);
        let atomic = Atomic::new(Family::ALL[FAMILY], datatype, op)
            .filter(|_| object.attributes().offer.caps.contains(Flags::ATOMIC));
        let most = atomic.and_then(|atomic| object.endpoint.atomic_limit(atomic)).ok_or(quirks::UNSUPPORTED_PAIR)?;
        *required_mut(count, "the place for the count")? = most;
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
            _ if flags & Flags::TAGGED.bits() != 0 => return Err(Error::FI_EOPNOTSUPP),
            _ => {
                return Err(refuse!(
                    FI_EBADFLAGS,
                    "fi_query_atomic takes FI_FETCH_ATOMIC or FI_COMPARE_ATOMIC, not both"
                ));
            }
        };
        let atomic = Atomic::new(family, datatype, op).ok_or(quirks::UNSUPPORTED_PAIR)?;
        // SAFETY: only a domain's own table leads here, and `attr` is null or writable.
        unsafe {
            let count =
                object::get::<DomainObject>(domain).endpoints().atomic_limit(atomic).ok_or(quirks::UNSUPPORTED_PAIR)?;
            *required_mut(attr, "the place for the attributes")? = fi_atomic_attr { count, size: atomic.size() };
        }
        Ok(0)
    })
}
