//! Passive endpoints as objects.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    address,
    arguments::{array, required},
    endpoint::{NO_CALLS, NO_CM},
    event_queue::EventsObject,
    fabric::FabricObject,
    guard::guard,
    handles, info,
    object::{self, Foreign, Object, table},
    provider,
};
use crate::{
    base::{Error, Flags, Format, Result, refuse},
    domain::Subject,
    endpoint::{PassiveEndpoint, truncated},
    info::EndpointKind,
    sys::{self, fi_info, fi_ops_cm, fi_ops_ep, fid, fid_fabric, fid_pep},
};

struct PassiveObject {
    passive: Arc<PassiveEndpoint>,
    format: Format,
}

impl Drop for PassiveObject {
    fn drop(&mut self) {
        handles::remove_listener(&self.passive);
        self.passive.close();
    }
}

impl Object for PassiveObject {
    type Fid = fid_pep;
    const CLASS: u32 = sys::FI_CLASS_PEP;

    fn bind(&self, other: Foreign, _: Flags) -> Result {
        let cause = "a passive endpoint can only be bound to this provider's event queues";
        self.passive.bind(other.get::<EventsObject>().ok_or_else(|| refuse!(FI_EINVAL, "{cause}"))?.queue.clone())
    }

    unsafe fn control(&self, _: *mut fid, command: u32, argument: *mut c_void) -> Result {
        match command {
            // SAFETY: this command takes an `int`.
            sys::FI_BACKLOG => self.passive.set_backlog(*unsafe { required(argument.cast(), "the backlog") }?),
            _ => Err(Error::FI_ENOSYS),
        }
    }
}

static OPS: fi_ops_ep = fi_ops_ep { getopt: Some(getopt), setopt: Some(setopt), ..NO_CALLS };

static CM: fi_ops_cm =
    fi_ops_cm { setname: Some(setname), getname: Some(getname), listen: Some(listen), reject: Some(reject), ..NO_CM };

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: only a fabric's own table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let (fabric, info) = (object::get::<FabricObject>(fabric).0.clone(), info::read_boxed(info)?);
        if info.endpoint.kind != EndpointKind::Msg {
            return Err(refuse!(FI_EINVAL, "a passive endpoint is of type FI_EP_MSG, not {:?}", info.endpoint.kind));
        }
        object::open(out, context, || {
            let announce =
                Box::new(move |info: &_, request, subject| handles::announce(info, &fabric, request, subject));
            let (format, passive) =
                (info.format, Arc::new(PassiveEndpoint::open(provider::settings(), info, announce)?));
            Ok((fid_pep { fid: fid::default(), ops: table(&OPS), cm: table(&CM) }, PassiveObject { passive, format }))
        })?;
        let (passive, fid) = (&object::get::<PassiveObject>(*out).passive, (*out).expose_provenance());
        passive.identify(Subject { fid, context: context.expose_provenance() });
        handles::add_listener(fid, passive);
        Ok(0)
    })
}

unsafe extern "C" fn getopt(pep: *mut fid, level: c_int, option: c_int, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only a passive endpoint's table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        if (level as u32, option as u32) != (sys::FI_OPT_ENDPOINT, sys::FI_OPT_CM_DATA_SIZE) {
            return Err(Error::FI_ENOPROTOOPT);
        }
        address::copy_out(&object::get::<PassiveObject>(pep).passive.data_size().to_ne_bytes(), to, len).map(|()| 0)
    })
}

extern "C" fn setopt(_: *mut fid, _: c_int, _: c_int, _: *const c_void, _: usize) -> c_int {
    -Error::FI_ENOPROTOOPT.0
}

unsafe extern "C" fn getname(pep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: only a passive endpoint's table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let PassiveObject { passive, format } = object::get(pep);
        address::copy_out(&address::encode(*format, &passive.name()?, provider::settings().profile), to, len)
            .map(|()| 0)
    })
}

unsafe extern "C" fn setname(pep: *mut fid, from: *mut c_void, len: usize) -> c_int {
    // SAFETY: only a passive endpoint's table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let PassiveObject { passive, format } = object::get(pep);
        passive.rename(address::read_name(*format, from, len, &provider::settings())?).map(|()| 0)
    })
}

unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
    // SAFETY: only a passive endpoint's table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe { object::get::<PassiveObject>(pep) }.passive.listen().map(|()| 0))
}

unsafe extern "C" fn reject(pep: *mut fid_pep, handle: *mut fid, data: *const c_void, len: usize) -> c_int {
    // SAFETY: only a passive endpoint's table leads here, and the manual has the other pointers null or valid.
    guard(|| unsafe {
        let limit = object::get::<PassiveObject>(pep).passive.data_size();
        handles::reject(handle.addr(), truncated(array(data.cast(), len, "the private data")?, limit)).map(|()| 0)
    })
}
