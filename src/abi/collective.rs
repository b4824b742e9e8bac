//! `fi_ops_collective`, `fi_join_collective` and `fi_query_collective`. A call's `count` is the elements in one block.

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
    sync::Arc,
};

use super::{
    address_set::{NO_SET, SetObject},
    arguments::{self, required, required_mut},
    endpoint::EndpointObject,
    guard::guard,
    object::{self, Object, unsupported},
};
use crate::{
    base::{
        Flags, Result,
        limits::{GROUP_MEMBERS, MESSAGE_SIZE},
        quirks, refuse, refuse_if,
    },
    domain::{Side, Subject},
    endpoint::{Collective, CollectiveKind, EngineEndpoint, Group},
    mem::{
        SourceBuffer, TargetBuffer,
        atomic::{Atomic, Family, Op},
    },
    sys::{self, fi_addr_t, fi_collective_addr, fi_collective_attr, fi_ops_collective, fid_domain, fid_ep, fid_mc},
};

pub static OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Some(barrier),
    broadcast: Some(broadcast),
    alltoall: Some(exchange::<{ sys::FI_ALLTOALL }>),
    allreduce: Some(reduce_for_all::<{ sys::FI_ALLREDUCE }>),
    allgather: Some(exchange::<{ sys::FI_ALLGATHER }>),
    reduce_scatter: Some(reduce_for_all::<{ sys::FI_REDUCE_SCATTER }>),
    reduce: Some(reduce::<{ sys::FI_REDUCE }>),
    scatter: Some(rooted::<{ sys::FI_SCATTER }>),
    gather: Some(rooted::<{ sys::FI_GATHER }>),
    // libfabric has no call that leads here.
    msg: unsupported(),
    barrier2: Some(barrier2),
};

/// An operation's kind and the size of its elements, if the three go together.
fn describe(collective: u32, datatype: u32, op: u32) -> Option<(CollectiveKind, usize)> {
    let size = || Some(Atomic::new(Family::Base, datatype, sys::FI_ATOMIC_WRITE)?.size());
    let reduction = || Atomic::new(Family::Base, datatype, op).filter(|atomic| (atomic.op as u8) < Op::Read as u8);
    let kind = match collective {
        sys::FI_BARRIER => return Some((CollectiveKind::Barrier, 0)),
        sys::FI_BROADCAST => CollectiveKind::Broadcast,
        sys::FI_ALLTOALL => CollectiveKind::AllToAll,
        sys::FI_ALLREDUCE => CollectiveKind::AllReduce(reduction()?),
        sys::FI_ALLGATHER => CollectiveKind::AllGather,
        sys::FI_REDUCE_SCATTER => CollectiveKind::ReduceScatter(reduction()?),
        sys::FI_REDUCE => CollectiveKind::Reduce(reduction()?),
        sys::FI_SCATTER => CollectiveKind::Scatter,
        sys::FI_GATHER => CollectiveKind::Gather,
        _ => return None,
    };
    Some((kind, size()?))
}

fn collectives(object: &EndpointObject) -> Result<&Arc<EngineEndpoint>> {
    object.endpoint.collectives().ok_or_else(|| refuse!(FI_ENOSYS, "collectives need an endpoint of type FI_EP_RDM"))
}

/// The general path of every call. It has the arguments of `fi_reduce`, grouped.
///
/// # Safety
/// `ep` is an open [`EndpointObject`]. The application lends as many blocks of input and output as the kind has.
#[inline(never)]
unsafe fn post(
    (ep, collective): (*mut fid_ep, u32),
    (input, output, count): (*const c_void, *mut c_void, usize),
    (group, root): (fi_addr_t, fi_addr_t),
    (datatype, op): (u32, u32),
    flags: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: the caller vouches for the object and for the loan.
    guard(|| unsafe {
        let object = object::get::<EndpointObject>(ep);
        let allowed = Flags::COMPLETION_LEVELS | Flags::COMPLETION | Flags::MORE | Flags::SEND | Flags::RECV;
        let asked = arguments::flags(flags, allowed, "a collective call")? | object.defaults(Side::Transmit);
        let flags = asked & Flags::COMPLETION | Flags::REPORTABLE | Flags::COLLECTIVE | Flags::SEND;
        let (kind, size) = describe(collective, datatype, op).ok_or_else(|| {
            refuse!(FI_EOPNOTSUPP, "the collective does not have operation {op} on datatype {datatype}")
        })?;
        let lend = |start, blocks: usize| arguments::iov(start, count.saturating_mul(size).saturating_mul(blocks));
        let request = Collective { kind, group, root, context: context as u64, flags };
        collectives(object)?.collective(&request, |blocks| {
            Ok((SourceBuffer::new(lend(input, blocks[0])?), TargetBuffer::new(lend(output, blocks[1])?)))
        })?;
        Ok(0)
    })
}

unsafe extern "C" fn barrier(ep: *mut fid_ep, group: fi_addr_t, context: *mut c_void) -> isize {
    // SAFETY: only an endpoint's own table leads here.
    unsafe { barrier2(ep, group, 0, context) }
}

unsafe extern "C" fn barrier2(ep: *mut fid_ep, group: fi_addr_t, flags: u64, context: *mut c_void) -> isize {
    // SAFETY: only an endpoint's own table leads here, and a barrier has no blocks.
    unsafe { post((ep, sys::FI_BARRIER), (null_mut(), null_mut(), 0), (group, 0), (0, 0), flags, context) }
}

unsafe extern "C" fn broadcast(
    ep: *mut fid_ep,
    data: *mut c_void,
    count: usize,
    _: *mut c_void,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: u32,
    flags: u64,
    context: *mut c_void,
) -> isize {
    // SAFETY: only an endpoint's own table leads here, and the manual has the application lend the one block.
    unsafe { post((ep, sys::FI_BROADCAST), (data, data, count), (group, root), (datatype, 0), flags, context) }
}

/// Defines a call with an input and an output, which may lack a root or an operation.
macro_rules! block_call {
    ($name:ident($($own:ident: $type:ty),*) => $root:expr, $datatype:expr, $op:expr) => {
        unsafe extern "C" fn $name<const COLLECTIVE: u32>(
            ep: *mut fid_ep, input: *const c_void, count: usize, _: *mut c_void, output: *mut c_void, _: *mut c_void,
            group: fi_addr_t, $($own: $type,)* flags: u64, context: *mut c_void,
        ) -> isize {
            // SAFETY: only an endpoint's own table leads here, and the manual has the application lend the blocks.
            unsafe { post((ep, COLLECTIVE), (input, output, count), (group, $root), ($datatype, $op), flags, context) }
        }
    };
}

block_call!(reduce(root: fi_addr_t, datatype: u32, op: u32) => root, datatype, op);
block_call!(exchange(datatype: u32) => 0, datatype, 0);
block_call!(rooted(root: fi_addr_t, datatype: u32) => root, datatype, 0);
block_call!(reduce_for_all(datatype: u32, op: u32) => 0, datatype, op);

pub unsafe extern "C" fn query(
    _: *mut fid_domain,
    collective: u32,
    attr: *mut fi_collective_attr,
    flags: u64,
) -> c_int {
    guard(|| {
        arguments::flags(flags, Flags::empty(), "fi_query_collective")?;
        // SAFETY: `attr` is null or writable.
        let attr = unsafe { required_mut(attr, "the collective's attributes") }?;
        let (_, size) = describe(collective, attr.datatype, attr.op).ok_or(quirks::UNSUPPORTED_PAIR)?;
        attr.datatype_attr.count = (MESSAGE_SIZE / GROUP_MEMBERS).checked_div(size).unwrap_or(0);
        (attr.datatype_attr.size, attr.max_members, attr.mode) = (size, GROUP_MEMBERS, 0);
        Ok(0)
    })
}

struct GroupObject(Arc<Group>);

impl Object for GroupObject {
    type Fid = fid_mc;
    const CLASS: u32 = sys::FI_CLASS_MC;

    fn users(&self) -> Option<&'static str> {
        self.0.has_operations().then_some("its endpoint, or wait for its collective operations,")
    }
}

impl Drop for GroupObject {
    fn drop(&mut self) {
        self.0.close();
    }
}

pub unsafe extern "C" fn join(
    ep: *mut fid_ep,
    address: *const c_void,
    flags: u64,
    out: *mut *mut fid_mc,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only an endpoint's own table leads here, and the pointers are null or valid. The new object is ours until this call returns.
    guard(|| unsafe {
        let flags = arguments::flags(flags, Flags::COLLECTIVE | Flags::SEND | Flags::RECV, "fi_join")?;
        refuse_if!(!flags.contains(Flags::COLLECTIVE), FI_ENOSYS, "multicast is not supported; fi_join_collective is");
        let address = required(address.cast::<fi_collective_addr>(), "the group's address")?;
        let set: &SetObject = object::checked(address.set, NO_SET)?;
        let members = set.members.lock().clone();
        if members.len() > GROUP_MEMBERS {
            return Err(refuse!(FI_EINVAL, "the set has {} members, and the limit is {GROUP_MEMBERS}", members.len()));
        }
        let group = Group::new(collectives(object::get::<EndpointObject>(ep))?, &set.addresses)?;
        object::open(out, context, || Ok((fid_mc::default(), GroupObject(group.clone()))))?;
        let joined = group.join(&set.addresses, members, Subject { fid: *out as usize, context: context as usize });
        (**out).fi_addr = joined.inspect_err(|_| _ = object::close::<GroupObject>(out.replace(null_mut()).cast()))?;
        Ok(0)
    })
}
