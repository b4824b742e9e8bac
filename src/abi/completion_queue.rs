//! `fi_ops_cq`.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    address,
    arguments::{self, required, required_mut},
    domain::DomainObject,
    guard::{blocking_slot, guard, guard_blocking},
    object::{self, Object, table},
    sets, wait,
};
use crate::{
    base::{Error, Flags, Format, Result, cold_path, refuse, refuse_if},
    domain::{CompletionQueue, Failure, Membership},
    mem::Entries,
    sys::{self, compat, fi_addr_t, fi_cq_attr, fi_cq_err_entry, fi_ops_cq, fid_cq, fid_domain},
};

pub struct QueueObject {
    pub queue: Arc<CompletionQueue>,
    /// In one entry of the queue's format.
    words: usize,
    api_version: u32,
    membership: Option<Membership>,
    format: Format,
    /// The last failure's data, for an application that gave no buffer.
    error_data: Mutex<Vec<u8>>,
}

impl Object for QueueObject {
    type Fid = fid_cq;
    const CLASS: u32 = sys::FI_CLASS_CQ;

    fn users(&self) -> Option<&'static str> {
        sets::is_used(&self.queue, &self.membership).then_some("the endpoints and poll sets that use it")
    }

    unsafe fn control(&self, _: *mut sys::fid, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: `argument` is null, or what the command takes.
        unsafe {
            wait::control(self.queue.progress_set.kind(), || self.queue.progress_set.get_wait(), command, argument)
        }
    }
}

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: Some(read),
    readfrom: Some(readfrom),
    readerr: Some(readerr),
    sread: blocking_slot!(sread(*mut fid_cq, *mut c_void, usize, *const c_void, c_int) -> isize),
    sreadfrom: blocking_slot!(
        sreadfrom(*mut fid_cq, *mut c_void, usize, *mut fi_addr_t, *const c_void, c_int) -> isize
    ),
    signal: Some(signal),
    strerror: Some(wait::strerror),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: this is called on an open domain; `attr` and `out` are null or valid.
    guard(|| unsafe {
        let (domain, attr) = (object::get::<DomainObject>(domain), required_mut(attr, "the queue's attributes")?);
        arguments::flags(attr.flags, Flags::AFFINITY, "fi_cq_open")?;
        if attr.format == sys::FI_CQ_FORMAT_UNSPEC {
            attr.format = sys::FI_CQ_FORMAT_CONTEXT;
        }
        let words = match attr.format {
            sys::FI_CQ_FORMAT_CONTEXT => 1,
            sys::FI_CQ_FORMAT_MSG => 3,
            sys::FI_CQ_FORMAT_DATA => 5,
            sys::FI_CQ_FORMAT_TAGGED => 6,
            other => return Err(refuse!(FI_EINVAL, "{other} is not a format of completion queue")),
        };
        object::open(out, context, || {
            let make = |kind| CompletionQueue::new(domain.domain.clone(), kind);
            let (queue, membership) = sets::make_waitable(attr.wait_obj, attr.wait_set, make)?;
            let object = QueueObject {
                queue,
                words,
                membership,
                format: domain.info.format,
                error_data: Mutex::default(),
                api_version: domain.fabric.api_version,
            };
            Ok((fid_cq { ops: table(&OPS), ..fid_cq::default() }, object))
        })
    })
}

/// # Safety
/// `cq` is open during `'a`. Each array is null, or has room for `count` entries.
#[inline(always)]
unsafe fn destination<'a>(
    cq: *mut fid_cq,
    start: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
) -> Result<(&'a CompletionQueue, Entries<'a>)> {
    if start.is_null() {
        cold_path();
        refuse_if!(count > 0, FI_EINVAL, "the array for completions is a null pointer");
    }
    // SAFETY: the arrays have room for `count` entries.
    unsafe {
        let object = object::get::<QueueObject>(cq);
        Ok((&object.queue, Entries::new(start.cast(), object.words, count, sources)))
    }
}

/// It has a body of its own, since a polling loop would notice the jump to [`readfrom`].
unsafe extern "C" fn read(cq: *mut fid_cq, start: *mut c_void, count: usize) -> isize {
    guard(
        #[inline(always)]
        || {
            // SAFETY: only the table of an open queue leads here, and the array has room for `count` entries.
            let (queue, mut entries) = unsafe { destination(cq, start, count, ptr::null_mut()) }?;
            queue.read(&mut entries).map(|count| count as isize)
        },
    )
}

unsafe extern "C" fn readfrom(cq: *mut fid_cq, start: *mut c_void, count: usize, sources: *mut fi_addr_t) -> isize {
    guard(
        #[inline(always)]
        || {
            // SAFETY: only the table of an open queue leads here, and the arrays have room for `count` entries.
            let (queue, mut entries) = unsafe { destination(cq, start, count, sources) }?;
            queue.read(&mut entries).map(|count| count as isize)
        },
    )
}

unsafe extern "C-unwind" fn sread(
    cq: *mut fid_cq,
    start: *mut c_void,
    count: usize,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: `fi_cq_sreadfrom` takes the same, and null for no sources.
    unsafe { sreadfrom(cq, start, count, ptr::null_mut(), condition, timeout) }
}

/// The manual lets a provider take the condition as a hint, and return with fewer entries.
unsafe extern "C-unwind" fn sreadfrom(
    cq: *mut fid_cq,
    start: *mut c_void,
    count: usize,
    sources: *mut fi_addr_t,
    _: *const c_void,
    timeout: c_int,
) -> isize {
    guard_blocking(timeout, |blocking| {
        // SAFETY: only the table of an open queue leads here, and the arrays have room for `count` entries.
        let (queue, mut entries) = unsafe { destination(cq, start, count, sources) }?;
        queue.wait(&mut entries, blocking).map_ok(|count| count as isize)
    })
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, entry: *mut fi_cq_err_entry, _: u64) -> isize {
    // SAFETY: the queue is open, and `entry` null or valid. The structure has grown, so only the fields that the
    // application has are written.
    guard(|| unsafe {
        required(entry.cast::<u64>(), "the error entry")?;
        let object = object::get::<QueueObject>(cq);
        let Failure { completion, error, overflow, sender } = object.queue.take_failure().ok_or(Error::FI_EAGAIN)?;
        completion.write(&mut Entries::new(entry.cast(), 6, 1, ptr::null_mut()));
        ((*entry).olen, (*entry).err, (*entry).prov_errno) = (overflow, error.0, error.0);
        let (mut data, profile) = (object.error_data.lock(), object.queue.domain.settings.profile);
        // An entry that is used again may still point to the last data.
        let last = data.as_mut_ptr().cast();
        *data = sender.map_or(Vec::new(), |sender| address::encode(object.format, &sender, profile));
        let has_size = object.api_version >= compat::version(1, 5);
        let mut len = data.len();
        if has_size && len == 0 {
            // A buffer of the application's stays. Nothing branches on the two fields; see `base::quirks`.
            let is_theirs = ((*entry).err_data_size > 0) & ((*entry).err_data != last);
            let mask = std::hint::black_box(usize::from(is_theirs).wrapping_neg());
            (*entry).err_data = (*entry).err_data.map_addr(|address| address & mask);
        } else if has_size && (*entry).err_data_size > 0 && ![ptr::null_mut(), last].contains(&(*entry).err_data) {
            len = len.min((*entry).err_data_size);
            ptr::copy_nonoverlapping(data.as_ptr(), (*entry).err_data.cast(), len);
        } else {
            (*entry).err_data = if len == 0 { ptr::null_mut() } else { data.as_mut_ptr().cast() };
        }
        if has_size {
            (*entry).err_data_size = len;
        }
        if object.api_version >= compat::ERROR_SOURCE_SINCE {
            entry.byte_add(compat::ERROR_SOURCE_OFFSET).cast::<fi_addr_t>().write(completion.source);
        }
        Ok(1)
    })
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    guard(|| {
        // SAFETY: only the table of an open queue leads here.
        unsafe { object::get::<QueueObject>(cq) }.queue.signal();
        Ok(0)
    })
}
