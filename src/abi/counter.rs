//! `fi_ops_cntr`.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments::{self, required},
    domain::DomainObject,
    guard::{blocking_slot, guard, guard_blocking, guard_data_call},
    object::{self, Object, table},
    sets, wait,
};
use crate::{
    base::{Flags, Result, refuse},
    domain::{Counter, Membership},
    sys::{self, fi_cntr_attr, fi_ops_cntr, fid_cntr, fid_domain},
};

pub struct CounterObject(pub Arc<Counter>, pub Option<Membership>);

impl Object for CounterObject {
    type Fid = fid_cntr;
    const CLASS: u32 = sys::FI_CLASS_CNTR;

    fn users(&self) -> Option<&'static str> {
        sets::is_used(&self.0, &self.1).then_some("the endpoints, regions, poll sets and deferred work that use it")
    }

    unsafe fn control(&self, _: *mut sys::fid, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: `argument` is null, or what the command takes.
        unsafe { wait::control(self.0.progress_set.kind(), || self.0.progress_set.get_wait(), command, argument) }
    }
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read::<false>),
    readerr: Some(read::<true>),
    add: Some(add::<false>),
    adderr: Some(add::<true>),
    set: Some(set::<false>),
    seterr: Some(set::<true>),
    wait: blocking_slot!(wait(*mut fid_cntr, u64, c_int) -> c_int),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this is called on an open domain; `attr` and `out` are null or valid.
    guard(|| unsafe {
        let (domain, attr) = (object::get::<DomainObject>(domain), required(attr, "the counter's attributes")?);
        arguments::flags(attr.flags, Flags::empty(), "fi_cntr_open")?;
        if attr.events != sys::FI_CNTR_EVENTS_COMP {
            return Err(refuse!(FI_ENOSYS, "counters count operations (FI_CNTR_EVENTS_COMP) and nothing else"));
        }
        object::open(out, context, || {
            let (counter, membership) =
                sets::make_waitable(attr.wait_obj, attr.wait_set, |kind| Counter::new(domain.domain.clone(), kind))?;
            Ok((fid_cntr { ops: table(&OPS), ..fid_cntr::default() }, CounterObject(counter, membership)))
        })
    })
}

/// # Safety
/// `cntr` is an open counter.
#[inline(always)]
unsafe fn with(cntr: *mut fid_cntr, work: impl FnOnce(&Counter)) -> c_int {
    guard_data_call(|| {
        // SAFETY: `cntr` is an open counter.
        work(unsafe { &object::get::<CounterObject>(cntr).0 });
        Ok(0)
    })
}

unsafe extern "C" fn read<const ERRORS: bool>(cntr: *mut fid_cntr) -> u64 {
    let mut value = 0;
    // SAFETY: only the table of an open counter leads here.
    unsafe { with(cntr, |counter| value = counter.read(ERRORS)) };
    value
}

unsafe extern "C" fn add<const ERRORS: bool>(cntr: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: only the table of an open counter leads here.
    unsafe { with(cntr, |counter| counter.update(ERRORS, |old| old.wrapping_add(amount))) }
}

unsafe extern "C" fn set<const ERRORS: bool>(cntr: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: only the table of an open counter leads here.
    unsafe { with(cntr, |counter| counter.update(ERRORS, |_| value)) }
}

unsafe extern "C-unwind" fn wait(cntr: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: only the table of an open counter leads here.
    let counter = unsafe { &object::get::<CounterObject>(cntr).0 };
    guard_blocking(timeout, |blocking| counter.wait(threshold, blocking).map_ok(|()| 0))
}
