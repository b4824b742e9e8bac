//! `fi_info.handle`: the passive endpoints and the connection requests that it may name.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{
    fabric::Fabric,
    guard::guard,
    info,
    object::{table, unsupported},
    provider,
};
use crate::{
    base::{Address, Result, refuse},
    domain::{Event, Subject},
    endpoint::Passive,
    info::Info,
    sys::{self, fi_ops, fid},
    transport::line::{Caller, Request},
};

/// What an `fi_info.handle` stands for.
enum Handle {
    Listener(Weak<Passive>),
    /// With the `fid` that the handle points to, and the fabric with which it goes if it is never answered.
    Request {
        request: Box<Request>,
        _token: Box<Token>,
        fabric: Weak<Fabric>,
    },
}

#[repr(transparent)]
struct Token(fid);

// SAFETY: it points only to a static table.
unsafe impl Send for Token {}

/// Handles are looked up and never followed: programs pass a request's again after it has been used.
static HANDLES: Mutex<BTreeMap<usize, Handle>> = Mutex::new(BTreeMap::new());

static TOKEN_OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close_request),
    bind: unsupported(),
    control: unsupported(),
    ops_open: unsupported(),
    tostr: unsupported(),
    ops_set: unsupported(),
};

pub fn add_listener(handle: usize, passive: &Arc<Passive>) {
    HANDLES.lock().insert(handle, Handle::Listener(Arc::downgrade(passive)));
}

pub fn remove_listener(passive: &Arc<Passive>) {
    let own = Arc::downgrade(passive);
    HANDLES.lock().retain(|_, handle| !matches!(handle, Handle::Listener(other) if other.ptr_eq(&own)));
}

pub fn take_request(handle: usize) -> Result<Request> {
    let mut handles = HANDLES.lock();
    let is_request = matches!(handles.get(&handle), Some(Handle::Request { .. }));
    match is_request.then(|| handles.remove(&handle)).flatten() {
        Some(Handle::Request { request, .. }) => Ok(*request),
        _ => Err(refuse!(INVALID, "the handle is not that of a connection request, or that has been answered")),
    }
}

/// Refuses the requests of fabrics that have been closed.
pub fn drop_orphans() {
    HANDLES.lock().retain(|_, handle| !matches!(handle, Handle::Request { fabric, .. } if fabric.strong_count() == 0));
}

/// Gives an active endpoint what its handle stands for: a request, or a passive endpoint's name in `name`.
pub fn inherit(handle: usize, name: &mut Address) -> Result<Option<Request>> {
    let passive = match HANDLES.lock().get(&handle) {
        Some(Handle::Listener(passive)) => passive.upgrade(),
        _ => None,
    };
    match passive {
        Some(passive) => *name = passive.surrender()?,
        None if handle != 0 => return take_request(handle).map(Some),
        None => {}
    }
    Ok(None)
}

extern "C" fn close_request(handle: *mut fid) -> c_int {
    guard(|| take_request(handle.addr()).map(|_| 0))
}

/// This info does not pass through the core, so it gets the provider's name and the versions here.
pub fn announce(template: &Info, fabric: &Arc<Fabric>, request: Request, subject: Subject) -> Result<Event> {
    let (flavor, class) = (provider::settings().flavor, sys::FI_CLASS_CONNREQ as usize);
    let token = Box::new(Token(fid { fclass: class, context: std::ptr::null_mut(), ops: table(&TOKEN_OPS) }));
    let handle = std::ptr::from_ref(&*token).expose_provenance();
    let mut described =
        Info { source: Some(request.name), destination: Some(request.peer), handle, ..template.clone() };
    let [listener, asked] = [template.source, described.source].map(|name| Some(name?.socket?.ip()));
    if matches!(request.caller, Caller::Verbs(_)) && listener != asked {
        // A wildcard listener serves every device.
        described.domain.name.clear();
        let port = crate::info::port(&described, &provider::settings())?;
        described.domain.name = port.map_or(template.domain.name.clone(), |port| port.device.clone());
    }
    let raw = info::write(&[described], flavor)?;
    // SAFETY: the info is fresh and has all its attributes, and the provider's version never changes once it is loaded.
    unsafe {
        let attr = (*raw).fabric_attr;
        ((*attr).api_version, (*attr).prov_version) = (fabric.api_version, (*provider::raw()).version);
        (*attr).prov_name = info::allocate_name(flavor.name()).inspect_err(|_| sys::fi_freeinfo(raw))?;
    }
    let raw = raw.expose_provenance();
    let event = Event::of_connection(sys::FI_CONNREQ, subject, raw, &request.data);
    HANDLES
        .lock()
        .insert(handle, Handle::Request { request: Box::new(request), _token: token, fabric: Arc::downgrade(fabric) });
    let discard = move || {
        HANDLES.lock().remove(&handle);
        // SAFETY: the event is dropped unread, so the info is still ours.
        unsafe { sys::fi_freeinfo(std::ptr::with_exposed_provenance_mut(raw)) };
    };
    Ok(Event { discard: Some(Arc::new(discard)), ..event })
}
