//! `fi_ops_eq`.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
    task::Poll,
};

use parking_lot::Mutex;

use super::{
    arguments::{self, array, required, required_mut},
    fabric::{Fabric, FabricObject},
    guard::{blocking_slot, guard, guard_blocking},
    object::{self, Object, table},
    sets, wait,
};
use crate::{
    base::{Error, Flags, Result, refuse},
    domain::{Blocking, Event, EventQueue, Membership},
    os::cancel::Uncancellable,
    sys::{self, compat, fi_eq_attr, fi_eq_err_entry, fi_ops_eq, fid_eq, fid_fabric},
};

pub struct EventsObject {
    pub queue: Arc<EventQueue>,
    fabric: Arc<Fabric>,
    membership: Option<Membership>,
    /// The last failure's data, for an application that gave no buffer.
    error_data: Mutex<Vec<u8>>,
}

impl Object for EventsObject {
    type Fid = fid_eq;
    const CLASS: u32 = sys::FI_CLASS_EQ;

    fn users(&self) -> Option<&'static str> {
        sets::is_used(&self.queue, &self.membership).then_some("the endpoints that are bound to it")
    }

    unsafe fn control(&self, _: *mut sys::fid, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: `argument` is null, or what the command takes.
        unsafe {
            wait::control(self.queue.progress_set.kind(), || self.queue.progress_set.get_wait(), command, argument)
        }
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: blocking_slot!(sread(*mut fid_eq, *mut u32, *mut c_void, usize, c_int, u64) -> isize),
    strerror: Some(wait::strerror),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this is called on an open fabric; `attr` and `out` are null or valid.
    guard(|| unsafe {
        let (fabric, attr) = (object::get::<FabricObject>(fabric), required(attr, "the queue's attributes")?);
        arguments::flags(attr.flags, Flags::WRITE | Flags::AFFINITY, "fi_eq_open")?;
        object::open(out, context, || {
            let (queue, membership) = sets::make_waitable(attr.wait_obj, attr.wait_set, EventQueue::new)?;
            let object = EventsObject { queue, membership, fabric: fabric.0.clone(), error_data: Mutex::default() };
            Ok((fid_eq { ops: table(&OPS), ..fid_eq::default() }, object))
        })
    })
}

/// # Safety
/// `eq` is an open event queue, `kind` is null or writable, and `to` is null or has `room` bytes.
unsafe fn fill(
    eq: *mut fid_eq,
    (kind, to, room): (*mut u32, *mut c_void, usize),
    flags: u64,
    blocking: Option<&mut Blocking>,
) -> Poll<Result<isize>> {
    // Connections are driven through other libraries.
    let _uncancellable = Uncancellable::begin();
    // SAFETY: `eq` is open, `to` has `room` bytes, and the queue gives no event that is longer than the room.
    unsafe {
        let peek = arguments::flags(flags, Flags::PEEK, "fi_eq_read")?.contains(Flags::PEEK);
        let kind = required_mut(kind, "the place for the event")?;
        if to.is_null() && room > 0 {
            return Poll::Ready(Err(refuse!(FI_EINVAL, "the buffer for the event is a null pointer")));
        }
        let queue = &object::get::<EventsObject>(eq).queue;
        let event = match blocking {
            Some(blocking) => std::task::ready!(queue.wait(room, peek, blocking))?,
            None => queue.read(room, peek)?,
        };
        *kind = event.kind;
        event.bytes.iter().enumerate().for_each(|(index, &byte)| to.cast::<u8>().add(index).write(byte));
        Poll::Ready(Ok(event.bytes.len() as isize))
    }
}

unsafe extern "C" fn read(eq: *mut fid_eq, kind: *mut u32, to: *mut c_void, room: usize, flags: u64) -> isize {
    // SAFETY: only the table of an open queue leads here, and the buffer has `room` bytes.
    guard(|| match unsafe { fill(eq, (kind, to, room), flags, None) } {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(Error::FI_EAGAIN),
    })
}

unsafe extern "C-unwind" fn sread(
    eq: *mut fid_eq,
    kind: *mut u32,
    to: *mut c_void,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: only the table of an open queue leads here, and the buffer has `room` bytes.
    guard_blocking(timeout, |blocking| unsafe { fill(eq, (kind, to, room), flags, Some(blocking)) })
}

unsafe extern "C" fn readerr(eq: *mut fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize {
    // SAFETY: the queue is open, and `entry` null or valid. Before API 1.5 the last two fields are only written.
    guard(|| unsafe {
        let peek = arguments::flags(flags, Flags::PEEK, "fi_eq_readerr")?.contains(Flags::PEEK);
        let (object, entry) = (object::get::<EventsObject>(eq), required_mut(entry, "the error entry")?);
        let Event { bytes, subject, failure, .. } = object.queue.read_failure(peek).ok_or(Error::FI_EAGAIN)?;
        let mut kept = object.error_data.lock();
        // An entry that is used again may still point to the last data.
        let is_theirs = |buffer| ![std::ptr::null_mut(), kept.as_ptr().cast_mut().cast()].contains(&buffer);
        if object.fabric.api_version >= compat::version(1, 5) && entry.err_data_size > 0 && is_theirs(entry.err_data) {
            entry.err_data_size = entry.err_data_size.min(bytes.len());
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), entry.err_data.cast(), entry.err_data_size);
        } else {
            *kept = bytes;
            entry.err_data = if kept.is_empty() { std::ptr::null_mut() } else { kept.as_mut_ptr().cast() };
            entry.err_data_size = kept.len();
        }
        let code = failure.unwrap_or(Error::FI_EOTHER).0;
        (entry.fid, entry.context, entry.data) = (subject.fid as _, subject.context as _, 0);
        (entry.err, entry.prov_errno) = (code, code);
        Ok(size_of::<fi_eq_err_entry>() as isize)
    })
}

unsafe extern "C" fn write(eq: *mut fid_eq, kind: u32, from: *const c_void, len: usize, _: u64) -> isize {
    // SAFETY: only the table of an open queue leads here, and `from` has `len` bytes.
    guard(|| unsafe {
        let bytes = array(from.cast::<u8>(), len, "the event")?.to_vec();
        object::get::<EventsObject>(eq).queue.push(Event { kind, bytes, ..Event::default() });
        Ok(len as isize)
    })
}
