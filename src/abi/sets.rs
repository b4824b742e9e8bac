//! `fi_ops_wait` and `fi_ops_poll`.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments::{self, required},
    completion_queue::QueueObject,
    counter::CounterObject,
    domain::DomainObject,
    fabric::{Fabric, FabricObject},
    guard::{blocking_slot, guard, guard_blocking, guard_data_call},
    object::{self, Foreign, Object, table},
    wait,
};
use crate::{
    base::{Flags, Result, refuse, refuse_if},
    domain::{Domain, Membership, PollSet, PollSetMember, WaitKind, WaitSet, Waitable},
    os::cancel::Uncancellable,
    sys::{
        self, fi_ops_poll, fi_ops_wait, fi_poll_attr, fi_wait_attr, fid, fid_domain, fid_fabric, fid_poll, fid_wait,
    },
};

pub struct WaitObject {
    pub set: Arc<WaitSet>,
    _fabric: Arc<Fabric>,
}

impl Object for WaitObject {
    type Fid = fid_wait;
    const CLASS: u32 = sys::FI_CLASS_WAIT;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.set) > 1).then_some("the queues and counters that belong to it")
    }

    unsafe fn control(&self, _: *mut fid, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: `argument` is null, or what the command takes.
        unsafe { wait::control(self.set.kind, || self.set.get_wait(), command, argument) }
    }
}

/// Makes a queue or a counter with the wait object that its attributes name, and adds it to their wait set.
///
/// # Safety
/// With `FI_WAIT_SET`, `set` is null or an open object.
pub unsafe fn make_waitable<T: Waitable + 'static>(
    wait_object: u32,
    set: *mut fid_wait,
    make: impl FnOnce(WaitKind) -> T,
) -> Result<(Arc<T>, Option<Membership>)> {
    if wait_object != sys::FI_WAIT_SET {
        return Ok((Arc::new(make(wait::kind(wait_object)?)), None));
    }
    // SAFETY: with this wait object, `set` is null or an open object.
    let object: &WaitObject = unsafe { object::checked(set, "FI_WAIT_SET needs a wait set of this provider") }?;
    let member = Arc::new(make(WaitKind::Sleep));
    Ok((member.clone(), Some(object.set.add(member))))
}

/// Whether more than its own object and its wait set holds a queue or a counter.
pub fn is_used<T>(member: &Arc<T>, membership: &Option<Membership>) -> bool {
    Arc::strong_count(member) > 1 + membership.as_ref().map_or(0, |_| Membership::REFERENCES)
}

pub unsafe extern "C" fn open_wait(fabric: *mut fid_fabric, attr: *mut fi_wait_attr, out: *mut *mut fid_wait) -> c_int {
    static OPS: fi_ops_wait =
        fi_ops_wait { size: size_of::<fi_ops_wait>(), wait: blocking_slot!(wait(*mut fid_wait, c_int) -> c_int) };
    // SAFETY: this is called on an open fabric; `attr` and `out` are null or valid.
    guard(|| unsafe {
        let (fabric, attr) = (object::get::<FabricObject>(fabric), required(attr, "the wait set's attributes")?);
        arguments::flags(attr.flags, Flags::empty(), "fi_wait_open")?;
        let kind = wait::kind(attr.wait_obj)?;
        if kind == WaitKind::None {
            return Err(refuse!(FI_EINVAL, "a wait set needs a wait object; use FI_WAIT_FD or FI_WAIT_UNSPEC"));
        }
        object::open(out, std::ptr::null_mut(), || {
            let object = WaitObject { set: Arc::new(WaitSet::new(kind)), _fabric: fabric.0.clone() };
            Ok((fid_wait { ops: table(&OPS), ..fid_wait::default() }, object))
        })
    })
}

unsafe extern "C-unwind" fn wait(set: *mut fid_wait, timeout: c_int) -> c_int {
    // SAFETY: only the table of an open wait set leads here.
    let set = unsafe { &object::get::<WaitObject>(set).set };
    guard_blocking(timeout, |blocking| {
        let _uncancellable = Uncancellable::begin();
        set.wait(blocking).map_ok(|()| 0)
    })
}

struct PollObject {
    set: PollSet,
    domain: Arc<Domain>,
}

impl Object for PollObject {
    type Fid = fid_poll;
    const CLASS: u32 = sys::FI_CLASS_POLL;

    fn users(&self) -> Option<&'static str> {
        (!self.set.is_empty()).then_some("its memberships, with fi_poll_del,")
    }
}

pub unsafe extern "C" fn open_poll(domain: *mut fid_domain, attr: *mut fi_poll_attr, out: *mut *mut fid_poll) -> c_int {
    static OPS: fi_ops_poll = fi_ops_poll {
        size: size_of::<fi_ops_poll>(),
        poll: Some(poll),
        poll_add: Some(change::<true>),
        poll_del: Some(change::<false>),
    };
    // SAFETY: this is called on an open domain; `attr` and `out` are null or valid.
    guard(|| unsafe {
        arguments::flags(attr.as_ref().map_or(0, |attr| attr.flags), Flags::empty(), "fi_poll_open")?;
        let object = PollObject { set: PollSet::default(), domain: object::get::<DomainObject>(domain).domain.clone() };
        object::open(out, std::ptr::null_mut(), || Ok((fid_poll { ops: table(&OPS), ..fid_poll::default() }, object)))
    })
}

unsafe extern "C" fn change<const ADD: bool>(set: *mut fid_poll, member: *mut fid, flags: u64) -> c_int {
    // SAFETY: only the table of an open poll set leads here, and `member` is null or an open object.
    guard(|| unsafe {
        arguments::flags(flags, Flags::empty(), "a change to a poll set")?;
        let (object, other) = (object::get::<PollObject>(set), Foreign::new(member));
        let is_near = |domain| Arc::ptr_eq(domain, &object.domain);
        let polled = match (other.get::<QueueObject>(), other.get::<CounterObject>()) {
            (Some(it), _) if is_near(&it.queue.domain) => PollSetMember::Queue(it.queue.clone()),
            (_, Some(it)) if is_near(&it.0.domain) => PollSetMember::Counter(it.0.clone(), it.0.values()),
            _ => return Err(refuse!(FI_EINVAL, "a poll set takes the completion queues and counters of its domain")),
        };
        if ADD { object.set.add(polled, (*member).context as usize) } else { object.set.remove(&polled) }.map(|()| 0)
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
    guard_data_call(|| {
        refuse_if!(contexts.is_null() || count <= 0, FI_EINVAL, "fi_poll needs room for a context");
        // SAFETY: the set is open, and the array has room for `count` contexts. The array is only written.
        unsafe {
            let contexts = std::slice::from_raw_parts_mut(contexts.cast(), count as usize);
            Ok(object::get::<PollObject>(set).set.poll(contexts) as c_int)
        }
    })
}
