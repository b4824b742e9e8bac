//! Passive endpoints as objects, and the handles of their requests.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{
    address,
    arguments::{array, required},
    event_queue::EventsObject,
    fabric::{Fabric, FabricObject},
    guard::guard,
    info,
    object::{self, Foreign, Object, table, unsupported},
    provider,
};
use crate::{
    base::{Address, Error, Flags, Format, Result, refuse},
    domain::{Event, Subject},
    endpoint::Passive,
    info::{EndpointKind, Info},
    sys::{self, fi_info, fi_ops, fi_ops_cm, fi_ops_ep, fid, fid_fabric, fid_pep},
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

fn take_request(handle: usize) -> Result<Request> {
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
fn announce(template: &Info, fabric: &Arc<Fabric>, request: Request, subject: Subject) -> Result<Event> {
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

struct PassiveObject {
    passive: Arc<Passive>,
    format: Format,
}

impl Drop for PassiveObject {
    fn drop(&mut self) {
        let own = Arc::downgrade(&self.passive);
        HANDLES.lock().retain(|_, handle| !matches!(handle, Handle::Listener(other) if other.ptr_eq(&own)));
        self.passive.close();
    }
}

impl Object for PassiveObject {
    type Fid = fid_pep;
    const CLASS: u32 = sys::FI_CLASS_PEP;

    fn bind(&self, other: Foreign, _: Flags) -> Result {
        let cause = "a passive endpoint can only be bound to this provider's event queues";
        self.passive.bind(other.get::<EventsObject>().ok_or_else(|| refuse!(INVALID, "{cause}"))?.queue.clone())
    }

    unsafe fn control(&self, _: *mut fid, command: u32, argument: *mut c_void) -> Result {
        match command {
            // SAFETY: the caller's promise.
            sys::FI_BACKLOG => self.passive.set_backlog(*unsafe { required(argument.cast(), "the backlog") }?),
            _ => Err(Error::NOT_IMPLEMENTED),
        }
    }
}

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: unsupported(),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: unsupported(),
    rx_ctx: unsupported(),
    rx_size_left: unsupported(),
    tx_size_left: unsupported(),
};

static CM: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: unsupported(),
    connect: unsupported(),
    listen: Some(listen),
    accept: unsupported(),
    reject: Some(reject),
    shutdown: unsupported(),
    join: unsupported(),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let (fabric, info) = (object::get::<FabricObject>(fabric).0.clone(), info::read(info)?);
        if info.endpoint.kind != EndpointKind::Msg {
            return Err(refuse!(INVALID, "a passive endpoint is of type FI_EP_MSG, not {:?}", info.endpoint.kind));
        }
        object::open(out, context, || {
            let (settings, format) = (provider::settings(), info.format);
            let home = Address { place: crate::info::address::here(&settings), ..info.source.unwrap_or_default() };
            let port = crate::info::port(&info, &settings)?;
            let announce = Box::new(move |request, subject| announce(&info, &fabric, request, subject));
            let passive = Arc::new(Passive::open(settings, port, home, announce)?);
            Ok((fid_pep { fid: fid::default(), ops: table(&OPS), cm: table(&CM) }, PassiveObject { passive, format }))
        })?;
        let (passive, fid) = (&object::get::<PassiveObject>(*out).passive, (*out).expose_provenance());
        passive.identify(Subject { fid, context: context.expose_provenance() });
        HANDLES.lock().insert(fid, Handle::Listener(Arc::downgrade(passive)));
        Ok(0)
    })
}

unsafe extern "C" fn getopt(pep: *mut fid, level: c_int, option: c_int, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        if (level as u32, option as u32) != (sys::FI_OPT_ENDPOINT, sys::FI_OPT_CM_DATA_SIZE) {
            return Err(Error::NO_OPTION);
        }
        address::copy_out(&object::get::<PassiveObject>(pep).passive.data_size().to_ne_bytes(), to, len).map(|()| 0)
    })
}

extern "C" fn setopt(_: *mut fid, _: c_int, _: c_int, _: *const c_void, _: usize) -> c_int {
    -Error::NO_OPTION.0
}

unsafe extern "C" fn getname(pep: *mut fid, to: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let PassiveObject { passive, format } = object::get(pep);
        address::copy_out(&address::encode(*format, &passive.name()?, provider::settings().flavor), to, len).map(|()| 0)
    })
}

unsafe extern "C" fn setname(pep: *mut fid, from: *mut c_void, len: usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let PassiveObject { passive, format } = object::get(pep);
        passive.rename(address::read_name(*format, from, len, &provider::settings())?).map(|()| 0)
    })
}

unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { object::get::<PassiveObject>(pep) }.passive.listen().map(|()| 0))
}

unsafe extern "C" fn reject(pep: *mut fid_pep, handle: *mut fid, data: *const c_void, len: usize) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let data = array(data.cast(), len, "the private data")?;
        object::get::<PassiveObject>(pep).passive.reject(data, || take_request(handle.addr())).map(|()| 0)
    })
}
