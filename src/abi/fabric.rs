//! `fi_ops_fabric`.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments::{array, required},
    completion_queue::QueueObject,
    counter::CounterObject,
    domain,
    event_queue::{self, EventsObject},
    guard::guard,
    handles,
    object::{self, Foreign, Object, table},
    passive,
    sets::{self, WaitObject},
};
use crate::{
    base::{Error, Result, refuse},
    domain::{WaitKind, Waitable},
    sys::{self, fi_fabric_attr, fi_ops_fabric, fid, fid_fabric},
};

/// What a fabric's children hold, so that it is not closed before them.
pub struct Fabric {
    /// The version of the interface that the application was written for.
    pub api_version: u32,
}

impl Drop for Fabric {
    fn drop(&mut self) {
        handles::drop_orphans();
    }
}

pub struct FabricObject(pub Arc<Fabric>);

impl Object for FabricObject {
    type Fid = fid_fabric;
    const CLASS: u32 = sys::FI_CLASS_FABRIC;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.0) > 1).then_some("its domains, passive endpoints, event queues and wait sets")
    }
}

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(passive::open),
    eq_open: Some(event_queue::open),
    wait_open: Some(sets::open_wait),
    trywait: Some(trywait),
    domain2: Some(domain::open_with_flags),
};

pub unsafe extern "C" fn open(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
    // SAFETY: `attr` and `out` are null or valid, as fi_fabric(3) demands.
    guard(|| unsafe {
        let api_version = required(attr, "the fabric's attributes")?.api_version;
        let fid = fid_fabric { ops: table(&OPS), api_version, ..fid_fabric::default() };
        object::open(out, context, || Ok((fid, FabricObject(Arc::new(Fabric { api_version })))))
    })
}

/// Whether the application may sleep on an object's descriptor. `None` if it has none of ours.
fn is_quiet(object: Foreign) -> Option<Result<bool>> {
    let waitable: &dyn Waitable = match (object.get(), object.get(), object.get(), object.get()) {
        (Some(QueueObject { queue, .. }), ..) => &**queue,
        (_, Some(CounterObject(counter, _)), ..) => &**counter,
        (.., Some(EventsObject { queue, .. }), _) => &**queue,
        (.., Some(WaitObject { set, .. })) => return (set.kind == WaitKind::Sleep).then(|| set.try_wait()),
        _ => return None,
    };
    (waitable.progress_set().kind() == WaitKind::Sleep).then(|| waitable.try_wait())
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    let foreign = || Err(refuse!(FI_EINVAL, "fi_trywait takes this provider's objects with FI_WAIT_FD"));
    // SAFETY: fi_trywait(3) takes an array of `count` open objects.
    guard(|| unsafe {
        for &fid in array(fids, count.max(0) as usize, "fi_trywait's array")? {
            if !is_quiet(Foreign::new(fid)).unwrap_or_else(foreign)? {
                return Err(Error::FI_EAGAIN);
            }
        }
        Ok(0)
    })
}
