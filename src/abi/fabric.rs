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
    base::{Error, refuse},
    domain::{ProgressSet, WaitKind, Waitable},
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
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let api_version = required(attr, "the fabric's attributes")?.api_version;
        let fid = fid_fabric { ops: table(&OPS), api_version, ..fid_fabric::default() };
        object::open(out, context, || Ok((fid, FabricObject(Arc::new(Fabric { api_version })))))
    })
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
    guard(|| {
        // SAFETY: the table's contract.
        for &fid in unsafe { array(fids, count.max(0) as usize, "fi_trywait's array") }? {
            // SAFETY: the table's contract.
            let object = unsafe { Foreign::new(fid) };
            let sleeps = |progress_set: &ProgressSet| progress_set.kind() == WaitKind::Sleep;
            let quiet = match (object.get::<QueueObject>(), object.get::<CounterObject>(), object.get::<EventsObject>())
            {
                (Some(object), ..) if sleeps(&object.queue.progress_set) => object.queue.try_wait(),
                (_, Some(object), _) if sleeps(&object.0.progress_set) => object.0.try_wait(),
                (.., Some(object)) if sleeps(&object.queue.progress_set) => object.queue.try_wait(),
                _ => match object.get::<WaitObject>().filter(|object| object.set.kind == WaitKind::Sleep) {
                    Some(object) => object.set.try_wait(),
                    None => return Err(refuse!(FI_EINVAL, "fi_trywait takes this provider's objects with FI_WAIT_FD")),
                },
            };
            if !quiet? {
                return Err(Error::FI_EAGAIN);
            }
        }
        Ok(0)
    })
}
