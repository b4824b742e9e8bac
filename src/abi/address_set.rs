//! `fi_ops_av_set`: ordered subsets of an address vector.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use hashbrown::HashSet;
use parking_lot::Mutex;

use super::{
    address_vector::AddressesObject,
    arguments::{self, required, required_mut},
    guard::guard,
    object::{self, Object, checked, table},
};
use crate::{
    base::{Flags, Result, refuse, refuse_if},
    domain::{AddressVector, NO_ADDRESS},
    sys::{self, fi_addr_t, fi_av_set_attr, fi_ops_av_set, fid_av, fid_av_set},
};

/// `FI_BARRIER_SET` to `FI_GATHER_SET`. Every set serves all the operations.
const OPERATIONS: u64 = (sys::FI_GATHER_SET << 1) - sys::FI_BARRIER_SET;

pub struct SetObject {
    pub addresses: Arc<AddressVector>,
    pub members: Mutex<Vec<u64>>,
}

impl Object for SetObject {
    type Fid = fid_av_set;
    const CLASS: u32 = sys::FI_CLASS_AV_SET;
}

static OPS: fi_ops_av_set = fi_ops_av_set {
    size: size_of::<fi_ops_av_set>(),
    set_union: Some(combine::<UNION>),
    intersect: Some(combine::<INTERSECTION>),
    diff: Some(combine::<DIFFERENCE>),
    insert: Some(insert),
    remove: Some(remove),
    addr: Some(address),
};

fn first_members(addresses: &AddressVector, attr: &fi_av_set_attr) -> Result<Vec<u64>> {
    let &fi_av_set_attr { count, start_addr: start, end_addr: end, stride, flags, .. } = attr;
    arguments::flags(flags, Flags::from_bits_retain(OPERATIONS | sys::FI_UNIVERSE), "fi_av_set")?;
    let members: Vec<_> = match (start, end) {
        _ if attr.comm_key_size > 0 => return Err(refuse!(FI_EINVAL, "communication keys are not supported")),
        _ if flags & sys::FI_UNIVERSE != 0 => return Ok(addresses.indices().collect()),
        (NO_ADDRESS, NO_ADDRESS) => Vec::new(),
        _ if start > end || end == NO_ADDRESS || stride == 0 => {
            return Err(refuse!(FI_EINVAL, "{start:#x} to {end:#x} with a stride of {stride} is not a range"));
        }
        _ => addresses.indices().filter(|at| (start..=end).contains(at) && (at - start) % stride == 0).collect(),
    };
    if count > 0 && members.len() > count {
        return Err(refuse!(FI_EINVAL, "the range has {} addresses, and count is {count}", members.len()));
    }
    Ok(members)
}

pub unsafe extern "C" fn open(
    av: *mut fid_av,
    attr: *mut fi_av_set_attr,
    out: *mut *mut fid_av_set,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this is called on an open address vector; `attr` and `out` are null or valid.
    guard(|| unsafe {
        let addresses = object::get::<AddressesObject>(av).addresses.clone();
        let members = first_members(&addresses, required(attr, "the set's attributes")?)?.into();
        let fid = fid_av_set { ops: table(&OPS), ..fid_av_set::default() };
        object::open(out, context, || Ok((fid, SetObject { addresses, members })))
    })
}

pub const NO_SET: &str = "the set is not an address vector set of this provider";

const UNION: u8 = 0;
const INTERSECTION: u8 = 1;
const DIFFERENCE: u8 = 2;

unsafe extern "C" fn combine<const OPERATION: u8>(to: *mut fid_av_set, from: *const fid_av_set) -> c_int {
    guard(|| {
        // SAFETY: each is null or an open object.
        let [to, from]: [&SetObject; 2] = unsafe { [checked(to, NO_SET)?, checked(from, NO_SET)?] };
        if !Arc::ptr_eq(&to.addresses, &from.addresses) {
            return Err(refuse!(FI_EINVAL, "the two sets belong to different address vectors"));
        }
        let theirs = from.members.lock().clone();
        let mut members = to.members.lock();
        if OPERATION == UNION {
            let ours: HashSet<u64> = members.iter().copied().collect();
            members.extend(theirs.into_iter().filter(|member| !ours.contains(member)));
        } else {
            let theirs: HashSet<u64> = theirs.into_iter().collect();
            members.retain(|member| theirs.contains(member) == (OPERATION == INTERSECTION));
        }
        Ok(0)
    })
}

unsafe extern "C" fn insert(set: *mut fid_av_set, member: fi_addr_t) -> c_int {
    guard(|| {
        // SAFETY: only the table of an open set leads here.
        let set: &SetObject = unsafe { checked(set, NO_SET) }?;
        set.addresses.get(member)?;
        let mut members = set.members.lock();
        refuse_if!(members.contains(&member), FI_EINVAL, "{member:#x} is already in the set");
        members.push(member);
        Ok(0)
    })
}

unsafe extern "C" fn remove(set: *mut fid_av_set, member: fi_addr_t) -> c_int {
    guard(|| {
        // SAFETY: only the table of an open set leads here.
        let set: &SetObject = unsafe { checked(set, NO_SET) }?;
        let removed = set.members.lock().extract_if(.., |other| *other == member).count();
        if removed == 0 { Err(refuse!(FI_EINVAL, "{member:#x} is not in the set")) } else { Ok(0) }
    })
}

/// A join needs only the members of its set, so this address is no more than a name.
unsafe extern "C" fn address(set: *mut fid_av_set, out: *mut fi_addr_t) -> c_int {
    guard(|| {
        // SAFETY: `out` is null or writable.
        *unsafe { required_mut(out, "the place for the address") }? = set as fi_addr_t;
        Ok(0)
    })
}
