//! The one way from a Rust value to a `fid` and back. The application owns an object from open until `fi_close`.

use std::{
    any::TypeId,
    ffi::{CStr, c_char, c_int, c_void},
};

use super::{
    arguments::required_mut,
    guard::{Status, guard},
};
use crate::{
    base::{Error, Flags, Result, refuse, refuse_if},
    os::fork::{self, Owner},
    sys::{self, fi_ops, fid},
};

/// A value behind a `fid`, and its part of `fi_ops`. The application may call on it, or close it, from any thread.
pub trait Object: Send + Sync + Sized + 'static {
    /// The C structure, which starts with a `fid`.
    type Fid;
    const CLASS: u32;
    /// The table that `fi_open_ops` gives, with its name as a C string.
    const EXTENSION: Option<(&[u8], *const c_void)> = None;

    /// What still uses the object, if it cannot be closed.
    fn users(&self) -> Option<&'static str> {
        None
    }

    /// Whether a forked child takes its copy apart. It leaves the copy as it is if that could hang, or harm the parent.
    fn can_drop_inherited(&self) -> bool {
        fork::locks_are_free() && !fork::has_device_objects()
    }

    /// Stands for the close of a copy that is left as it is. It must take no lock.
    fn disown(&self) {}

    fn bind(&self, _: Foreign, _: Flags) -> Result {
        Err(Error::FI_ENOSYS)
    }

    /// # Safety
    /// `argument` is null, or what the command takes. `_own` is the `fid` of `self`.
    unsafe fn control(&self, _own: *mut fid, _command: u32, _argument: *mut c_void) -> Result {
        Err(Error::FI_ENOSYS)
    }
}

#[repr(C)]
struct Boxed<T: Object> {
    fid: T::Fid,
    value: T,
    owner: Owner,
}

/// Its address tells this copy of the library from others in the process, whose types may be laid out differently.
static TAG: u8 = 0;

/// What `fid.ops` points at. `ops.size` covers all of it, so [`Foreign`] can tell whether a table has a `tag` to read.
#[repr(C)]
struct ObjectOps {
    ops: fi_ops,
    /// Null, for the slots that a later libfabric may add to `fi_ops`.
    reserved: [usize; 16],
    tag: *const u8,
    kind: fn() -> TypeId,
}

impl<T: Object> Boxed<T> {
    const TABLE: &ObjectOps = &ObjectOps {
        ops: fi_ops {
            size: size_of::<ObjectOps>(),
            close: Some(close::<T>),
            bind: Some(bind::<T>),
            control: Some(control::<T>),
            ops_open: Some(ops_open::<T>),
            tostr: unsupported(),
            ops_set: unsupported(),
        },
        reserved: [0; 16],
        tag: &raw const TAG,
        kind: TypeId::of::<T>,
    };
}

/// Hands a new object to the application. `make` runs only if there is a place for the result.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn open<T: Object>(
    out: *mut *mut T::Fid,
    context: *mut c_void,
    make: impl FnOnce() -> Result<(T::Fid, T)>,
) -> Result<c_int> {
    // SAFETY: `out` is null or writable.
    let out = unsafe { required_mut(out, "the place for the new object") }?;
    let (fid, value) = make()?;
    let boxed = Box::into_raw(Box::new(Boxed { fid, value, owner: Owner::current() }));
    // SAFETY: the box starts with a `fid`.
    unsafe {
        boxed.cast::<fid>().write(fid { fclass: T::CLASS as usize, context, ops: table(Boxed::<T>::TABLE).cast() })
    };
    *out = boxed.cast();
    Ok(0)
}

/// # Safety
/// `pointer` came from [`open`] with this type, and is not closed during `'a`.
#[inline(always)]
pub unsafe fn get<'a, T: Object>(pointer: *mut impl Sized) -> &'a T {
    // SAFETY: the pointer is to a `Boxed<T>` that is open. The application may write to the `fid`, so the reference
    // leaves it out.
    unsafe { &(*pointer.cast::<Boxed<T>>()).value }
}

/// C declares its tables mutable, and never writes to them.
pub const fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// The type of a slot in a table: a C function that returns a [`Status`].
pub trait TableSlot {
    const UNSUPPORTED: Self;
}

macro_rules! table_slots {
    ($($first:ident $($rest:ident)*)?) => {
        impl<R: Status, $($first, $($rest),*)?> TableSlot for unsafe extern "C" fn($($first, $($rest),*)?) -> R {
            const UNSUPPORTED: Self = {
                extern "C" fn refuse<R: Status, $($first, $($rest),*)?>($(_: $first, $(_: $rest),*)?) -> R {
                    R::failure(Error::FI_ENOSYS)
                }
                refuse
            };
        }
        $(table_slots!($($rest)*);)?
    };
}
table_slots!(A B C D E F G H I J K L M N O P);

/// Fills a slot of any table with a function that gives `-FI_ENOSYS`.
pub const fn unsupported<F: TableSlot>() -> Option<F> {
    Some(F::UNSUPPORTED)
}

/// A `fid` that the application has passed, which may be of any type or provider.
#[derive(Clone, Copy)]
pub struct Foreign<'a>(Option<&'a fid>, *mut fid);

impl<'a> Foreign<'a> {
    /// # Safety
    /// `pointer` is null, or an object that is not closed during `'a`.
    pub unsafe fn new(pointer: *mut fid) -> Self {
        // SAFETY: it is null, or starts with a `fid` that stays open.
        Self(unsafe { pointer.as_ref() }, pointer)
    }

    pub fn class(self) -> Option<u32> {
        self.0.map(|fid| fid.fclass as u32)
    }

    /// Whether it is an endpoint or a context that takes data calls.
    pub fn is_endpoint(self) -> bool {
        matches!(self.class(), Some(sys::FI_CLASS_EP | sys::FI_CLASS_TX_CTX | sys::FI_CLASS_RX_CTX))
    }

    fn ops(self) -> Option<&'a ObjectOps> {
        let ops = Some(self.0?.ops.cast::<ObjectOps>()).filter(|ops| !ops.is_null())?;
        // SAFETY: an open object's table starts with its size, and has that many bytes. Only ours have our tag.
        unsafe { ((*ops).ops.size == size_of::<ObjectOps>() && (*ops).tag == &raw const TAG).then(|| &*ops) }
    }

    pub fn is_ours(self) -> bool {
        self.ops().is_some()
    }

    pub fn get<T: Object>(self) -> Option<&'a T> {
        // SAFETY: only `open` gives an object the table that names `T`, and the object is open during `'a`.
        ((self.ops()?.kind)() == TypeId::of::<T>()).then(|| unsafe { get(self.1) })
    }
}

/// An object that the application has passed, and that has to be a `T` of ours. If it is not, `otherwise` says why.
///
/// # Safety
/// As for [`Foreign::new`].
pub unsafe fn checked<'a, T: Object>(pointer: *const impl Sized, otherwise: &str) -> Result<&'a T> {
    // SAFETY: `Foreign` asks the same of its pointer.
    unsafe { Foreign::new(pointer.cast_mut().cast()) }.get().ok_or_else(|| refuse!(FI_EINVAL, "{otherwise}"))
}

pub unsafe extern "C" fn close<T: Object>(fid: *mut fid) -> c_int {
    guard(|| {
        // SAFETY: only the table of a `Boxed<T>` leads here, and the application closes an object once.
        let (owner, object) = unsafe { ((*fid.cast::<Boxed<T>>()).owner, get::<T>(fid)) };
        if owner.is_inherited() && !object.can_drop_inherited() {
            object.disown();
            return Ok(0);
        } else if let Some(users) = object.users() {
            return Err(refuse!(FI_EBUSY, "the object is still in use; close {users} first"));
        }
        // SAFETY: `open` made the box, and the application gives it back.
        drop(unsafe { Box::from_raw(fid.cast::<Boxed<T>>()) });
        Ok(0)
    })
}

unsafe extern "C" fn bind<T: Object>(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: only the table of an open `T` leads here, and `other` is null or an open object.
    guard(|| unsafe { get::<T>(fid).bind(Foreign::new(other), Flags::from_bits_retain(flags)) }.map(|()| 0))
}

unsafe extern "C" fn control<T: Object>(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: only the table of an open `T` leads here, and `argument` is null, or what the command takes.
    guard(|| unsafe { get::<T>(fid).control(fid, command as u32, argument) }.map(|()| 0))
}

unsafe extern "C" fn ops_open<T: Object>(
    _: *mut fid,
    name: *const c_char,
    _: u64,
    out: *mut *mut c_void,
    _: *mut c_void,
) -> c_int {
    guard(|| {
        refuse_if!(name.is_null(), FI_EINVAL, "fi_open_ops needs a name");
        // SAFETY: `name` is a string, and `out` is null or writable.
        unsafe {
            let known = T::EXTENSION.filter(|(known, _)| *known == CStr::from_ptr(name).to_bytes_with_nul());
            *required_mut(out, "the place for the table")? = known.ok_or(Error::FI_ENOSYS)?.1.cast_mut();
        }
        Ok(0)
    })
}
