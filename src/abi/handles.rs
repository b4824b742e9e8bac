//! `fi_info.handle`: the passive endpoints and the connection requests that it may name.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::c_int,
    ptr,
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
    endpoint::{MsgConnection, PassiveEndpoint, Request},
    info::Info,
    sys::{self, fi_ops, fid},
};

/// How many later requests have to end before a request's handle is given to another.
const QUARANTINE: usize = 256;

/// What an `fi_info.handle` stands for.
enum InfoHandle {
    Listener(Weak<PassiveEndpoint>),
    /// With the fabric with which it goes if it is never answered, and the address of its event's info.
    Request(Box<Request>, Weak<Fabric>, usize),
    /// A request that an endpoint has been opened for. With `None` that has closed or failed to open, which has refused
    /// the request.
    Taken(Option<Weak<MsgConnection>>),
}

/// Programs keep a request's `fi_info` after they have answered it, print it, and pass its handle again. So handles are
/// looked up and never followed, and the `fid` behind a request's is never freed, only reused much later.
struct HandleTable {
    known: BTreeMap<usize, InfoHandle>,
    /// The handles of requests that have ended, oldest first.
    retired: VecDeque<usize>,
}

static HANDLES: Mutex<HandleTable> = Mutex::new(HandleTable { known: BTreeMap::new(), retired: VecDeque::new() });

impl HandleTable {
    fn new_handle(&mut self) -> usize {
        if self.retired.len() > QUARANTINE
            && let Some(handle) = self.retired.pop_front()
        {
            self.known.remove(&handle);
            return handle;
        }
        let token = fid { fclass: sys::FI_CLASS_CONNREQ as usize, context: ptr::null_mut(), ops: table(&TOKEN_OPS) };
        Box::into_raw(Box::new(token)).expose_provenance()
    }

    fn take_request(&mut self, handle: usize) -> Result<Request> {
        let is_request = matches!(self.known.get(&handle), Some(InfoHandle::Request(..)));
        match is_request.then(|| self.known.remove(&handle)).flatten() {
            Some(InfoHandle::Request(request, ..)) => Ok(*request),
            _ => Err(refuse!(FI_EINVAL, "the handle is not that of a connection request, or that has been answered")),
        }
    }

    fn retire(&mut self, handle: usize) {
        self.known.remove(&handle);
        self.retired.push_back(handle);
    }
}

/// Keeps a request's handle for as long as the endpoint that was opened for it.
pub struct RequestHandle(usize);

impl RequestHandle {
    /// Lets `fi_reject` reach the endpoint.
    pub fn assign(&self, connection: &Arc<MsgConnection>) {
        HANDLES.lock().known.insert(self.0, InfoHandle::Taken(Some(Arc::downgrade(connection))));
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        let mut handles = HANDLES.lock();
        handles.known.entry(self.0).and_modify(|handle| *handle = InfoHandle::Taken(None));
        handles.retired.push_back(self.0);
    }
}

static TOKEN_OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close_request),
    bind: unsupported(),
    control: unsupported(),
    ops_open: unsupported(),
    tostr: unsupported(),
    ops_set: unsupported(),
};

pub fn add_listener(handle: usize, passive: &Arc<PassiveEndpoint>) {
    HANDLES.lock().known.insert(handle, InfoHandle::Listener(Arc::downgrade(passive)));
}

pub fn remove_listener(passive: &Arc<PassiveEndpoint>) {
    let own = Arc::downgrade(passive);
    HANDLES.lock().known.retain(|_, handle| !matches!(handle, InfoHandle::Listener(other) if other.ptr_eq(&own)));
}

/// Refuses a request that has not been accepted, whether or not an endpoint has been opened for it.
pub fn reject(handle: usize, data: &[u8]) -> Result {
    let mut handles = HANDLES.lock();
    if let Some(InfoHandle::Taken(connection)) = handles.known.get(&handle) {
        let connection = connection.as_ref().and_then(Weak::upgrade);
        // A connection's lock comes before this one.
        drop(handles);
        connection.map_or(Ok(()), |connection| connection.reject(data))?;
        HANDLES.lock().known.remove(&handle);
    } else {
        handles.take_request(handle)?.caller.reject(data);
        handles.retire(handle);
    }
    Ok(())
}

/// Refuses the requests of fabrics that have been closed.
pub fn drop_orphans() {
    let HandleTable { known, retired } = &mut *HANDLES.lock();
    known.retain(|&address, handle| {
        let is_orphan = matches!(handle, InfoHandle::Request(_, fabric, _) if fabric.strong_count() == 0);
        retired.extend(is_orphan.then_some(address));
        !is_orphan
    });
}

/// Gives an active endpoint what its handle stands for: a request, whose handle goes into `taken`, or a
/// passive endpoint's name in `name`.
pub fn inherit(handle: usize, name: &mut Address, taken: &mut Option<RequestHandle>) -> Result<Option<Request>> {
    let mut handles = HANDLES.lock();
    if let Some(InfoHandle::Listener(passive)) = handles.known.get(&handle)
        && let Some(passive) = passive.upgrade()
    {
        // A passive endpoint's lock comes before this one.
        drop(handles);
        *name = passive.surrender()?;
    } else if handle != 0 {
        let request = handles.take_request(handle)?;
        handles.known.insert(handle, InfoHandle::Taken(None));
        *taken = Some(RequestHandle(handle));
        return Ok(Some(request));
    }
    Ok(None)
}

/// Closing a request refuses it, unless an endpoint has taken it over.
extern "C" fn close_request(handle: *mut fid) -> c_int {
    guard(|| {
        let is_taken = matches!(HANDLES.lock().known.get(&handle.addr()), Some(InfoHandle::Taken(_)));
        if is_taken { Ok(0) } else { reject(handle.addr(), &[]).map(|()| 0) }
    })
}

/// This info does not pass through the core, so it gets the provider's name and the versions here.
pub fn announce(described: &Info, fabric: &Arc<Fabric>, request: Request, subject: Subject) -> Result<Event> {
    let profile = provider::settings().profile;
    let raw = info::write(std::slice::from_ref(described), profile)?;
    // SAFETY: the info is fresh and has all its attributes, and the provider's version never changes once it is loaded.
    unsafe {
        let attr = (*raw).fabric_attr;
        ((*attr).api_version, (*attr).prov_version) = (fabric.api_version, (*provider::raw()).version);
        (*attr).prov_name = info::allocate(profile.name.as_bytes()).inspect_err(|_| sys::fi_freeinfo(raw))?;
    }
    let handle = HANDLES.lock().new_handle();
    // SAFETY: the info is still ours.
    unsafe { (*raw).handle = ptr::with_exposed_provenance_mut(handle) };
    let raw = raw.expose_provenance();
    let event = Event::of_connection(sys::FI_CONNREQ, subject, raw, &request.data);
    HANDLES.lock().known.insert(handle, InfoHandle::Request(Box::new(request), Arc::downgrade(fabric), raw));
    let discard = move || {
        // After a peek the request may have been answered, and its handle may even be another's by now.
        let mut handles = HANDLES.lock();
        if matches!(handles.known.get(&handle), Some(InfoHandle::Request(.., info)) if *info == raw) {
            handles.retire(handle);
        }
        drop(handles);
        // SAFETY: the event is dropped unread, so the info is still ours.
        unsafe { sys::fi_freeinfo(ptr::with_exposed_provenance_mut(raw)) };
    };
    Ok(Event { discard: Some(Arc::new(discard)), ..event })
}
