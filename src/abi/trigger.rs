//! Triggered operations, and the domain's `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.
//!
//! Deferred work is posted through its endpoint's own table, as a triggered operation with a context of ours.

use std::{ffi::c_void, sync::Arc};

use super::{arguments::required, counter::CounterObject, object::Foreign};
use crate::{
    base::{Error, Flags, Result, refuse, refuse_if},
    domain::{Action, Condition, Counter, Domain},
    endpoint::Trigger,
    sys::{self, fi_deferred_work, fi_triggered_context, fid_cntr, fid_ep},
};

/// The `event_type` of a [`WorkContext`].
const WORK: u32 = 0x5765_6674;

#[repr(C)]
struct WorkContext {
    event_type: u32,
    work: *const fi_deferred_work,
    /// The application's.
    context: *mut c_void,
}

/// # Safety
/// `pointer` is null, or an open object.
unsafe fn counter(pointer: *mut fid_cntr, what: &str) -> Result<Arc<Counter>> {
    // SAFETY: `Foreign` asks the same of its pointer.
    let object = unsafe { Foreign::new(pointer.cast()) }.get::<CounterObject>();
    object.map(|object| object.0.clone()).ok_or_else(|| refuse!(FI_EINVAL, "{what} is not a counter of this provider"))
}

/// # Safety
/// `work` is as the manual describes.
unsafe fn condition(work: &fi_deferred_work) -> Result<Condition> {
    // SAFETY: the manual has `triggering_cntr` null or open.
    let counter = unsafe { counter(work.triggering_cntr, "triggering_cntr") }?;
    Ok(Condition { counter, threshold: work.threshold, work: Some(std::ptr::from_ref(work).addr()) })
}

/// Reads the context of an operation with `FI_TRIGGER`.
///
/// # Safety
/// `context` is null, an `fi_triggered_context` or a [`WorkContext`].
pub unsafe fn read(context: u64) -> Result<Trigger> {
    // SAFETY: the context is one of the two structures. Both start with the type.
    unsafe {
        match *required(context as *const u32, "the context of a triggered operation")? {
            sys::FI_TRIGGER_THRESHOLD => {
                let given = (*(context as *const fi_triggered_context)).trigger.threshold;
                let counter = counter(given.cntr, "the trigger's cntr")?;
                let condition = Condition { counter, threshold: given.threshold as u64, work: None };
                Ok(Trigger { condition, context, completion_counter: None })
            }
            WORK => {
                let WorkContext { work, context, .. } = *(context as *const WorkContext);
                let completion = Some((*work).completion_cntr).filter(|counter| !counter.is_null());
                let completion_counter = completion.map(|it| counter(it, "completion_cntr")).transpose()?;
                Ok(Trigger { condition: condition(&*work)?, context: context as u64, completion_counter })
            }
            other => Err(refuse!(FI_ENOSYS, "trigger event {other} is not supported; use FI_TRIGGER_THRESHOLD")),
        }
    }
}

/// # Safety
/// `work` is as the manual describes.
unsafe fn queue(domain: &Arc<Domain>, work: &fi_deferred_work) -> Result {
    // This is a control call, which goes on as a data call.
    domain.make_concurrent();
    /// Calls a slot of the endpoint's with a copy of the operation's message, and then the further arguments.
    macro_rules! post {
        ($operation:ident => $table:ident.$slot:ident($($further:expr),*)) => {{
            let $operation = required(work.op.$operation, "the deferred operation")?;
            let ep: *mut fid_ep = $operation.ep;
            let other = Foreign::new(ep.cast());
            if !other.is_ours() || !other.is_endpoint() {
                return Err(refuse!(FI_EINVAL, "deferred work needs an endpoint of this provider"));
            }
            let mut message = $operation.msg;
            let mut context = WorkContext { event_type: WORK, work, context: message.context };
            message.context = (&raw mut context).cast();
            let slot = (*(*ep).$table).$slot.ok_or(Error::FI_ENOSYS)?;
            slot(ep, &message, $($further,)* $operation.flags | Flags::TRIGGER.bits())
        }};
    }
    // SAFETY: the work is as the manual describes: the union holds what `op_type` says.
    let status = unsafe {
        match work.op_type {
            sys::FI_OP_RECV => post!(msg => msg.recvmsg()),
            sys::FI_OP_SEND => post!(msg => msg.sendmsg()),
            sys::FI_OP_TRECV => post!(tagged => tagged.recvmsg()),
            sys::FI_OP_TSEND => post!(tagged => tagged.sendmsg()),
            sys::FI_OP_READ => post!(rma => rma.readmsg()),
            sys::FI_OP_WRITE => post!(rma => rma.writemsg()),
            sys::FI_OP_ATOMIC => post!(atomic => atomic.writemsg()),
            sys::FI_OP_FETCH_ATOMIC => post!(fetch_atomic => atomic.readwritemsg(
                fetch_atomic.fetch.msg_iov, fetch_atomic.fetch.desc, fetch_atomic.fetch.iov_count
            )),
            sys::FI_OP_COMPARE_ATOMIC => post!(compare_atomic => atomic.compwritemsg(
                compare_atomic.compare.msg_iov, compare_atomic.compare.desc, compare_atomic.compare.iov_count,
                compare_atomic.fetch.msg_iov, compare_atomic.fetch.desc, compare_atomic.fetch.iov_count
            )),
            sys::FI_OP_CNTR_SET => return queue_count(domain, work, Action::Set),
            sys::FI_OP_CNTR_ADD => return queue_count(domain, work, Action::Add),
            other => return Err(refuse!(FI_ENOSYS, "{other} is not a type of deferred work")),
        }
    };
    if status < 0 { Err(Error(-status as i32)) } else { Ok(()) }
}

/// # Safety
/// `work` is an operation on a counter.
unsafe fn queue_count(
    domain: &Arc<Domain>,
    work: &fi_deferred_work,
    action: fn(Arc<Counter>, u64) -> Action,
) -> Result {
    refuse_if!(!work.completion_cntr.is_null(), FI_EINVAL, "deferred work on a counter cannot have a completion_cntr");
    // SAFETY: the operation is null or valid, and its counters are null or open.
    let (condition, target, value) = unsafe {
        let operation = required(work.op.cntr, "the deferred operation")?;
        (condition(work)?, counter(operation.cntr, "the operation's cntr")?, operation.value)
    };
    condition.counter.prepare_for_deferred_work(domain).and(target.prepare_for_deferred_work(domain))?;
    domain.deferred.add(condition, action(target.clone(), value))?;
    target.progress();
    Ok(())
}

/// # Safety
/// With a command for deferred work, `work` is null or as the manual describes.
pub unsafe fn control(domain: &Arc<Domain>, command: u32, work: *mut fi_deferred_work) -> Result {
    // SAFETY: only these commands follow the pointer.
    unsafe {
        match command {
            sys::FI_QUEUE_WORK => queue(domain, required(work, "the deferred work")?),
            sys::FI_CANCEL_WORK => {
                required(work, "the deferred work")?;
                domain.deferred.cancel_work(work.addr()).then_some(()).ok_or(Error::FI_ENOENT)
            }
            sys::FI_FLUSH_WORK => {
                let only = work.as_ref().map(|work| work.triggering_cntr).filter(|it| !it.is_null());
                let only = only.map(|it| counter(it, "triggering_cntr")).transpose();
                only.map(|only| domain.deferred.flush_work(only.as_deref()))
            }
            _ => Err(Error::FI_ENOSYS),
        }
    }
}
