//! The one way from a Rust value to a `fid` and back. The application owns an object from open until `fi_close`.

use std::{
    any::TypeId,
    ffi::{CStr, c_char, c_int, c_void},
};

use super::{arguments::required_mut, guard::guard};
use crate::{
    base::{Error, Flags, Result, refuse},
    os::fork::{self, Owner},
    sys::{self, fi_ops, fid},
};

/// A value behind a `fid`, and its part of `fi_ops`.
pub trait Object: Sized + 'static {
    /// The C structure, which starts with a `fid`.
    type Fid;
    const CLASS: u32;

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

    fn extension(&self, _name: &CStr) -> Option<*const c_void> {
        None
    }
}

#[repr(C)]
struct Boxed<T: Object> {
    fid: T::Fid,
    value: T,
    owner: Owner,
}

/// What `fid.ops` points at. [`Foreign`] tells ours from others by their `tostr`, and then reads the type.
#[repr(C)]
struct ObjectOps {
    ops: fi_ops,
    kind: fn() -> TypeId,
}

impl<T: Object> Boxed<T> {
    const TABLE: &ObjectOps = &ObjectOps {
        ops: fi_ops {
            size: size_of::<fi_ops>(),
            close: Some(close::<T>),
            bind: Some(bind::<T>),
            control: Some(control::<T>),
            ops_open: Some(ops_open::<T>),
            tostr: Some(tostr),
            ops_set: unsupported(),
        },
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
    // SAFETY: the caller's promise.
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
    // SAFETY: the caller's promise. The application may write to the `fid`, so the reference leaves it out.
    unsafe { &(*pointer.cast::<Boxed<T>>()).value }
}

/// C declares its tables mutable, and never writes to them.
pub const fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Fills a slot of any table with a function that gives `-FI_ENOSYS`.
pub const fn unsupported<F: Copy>() -> Option<F> {
    extern "C" fn refuse() -> isize {
        -(Error::FI_ENOSYS.0 as isize)
    }
    assert!(size_of::<F>() == size_of::<extern "C" fn() -> isize>());
    // SAFETY: only C calls it, where a function may ignore its arguments and an `int` result is the low half.
    Some(unsafe { std::mem::transmute_copy(&(refuse as extern "C" fn() -> isize)) })
}

/// A `fid` that the application has passed, which may be of any type or provider.
#[derive(Clone, Copy)]
pub struct Foreign<'a>(Option<&'a fid>, *mut fid);

impl<'a> Foreign<'a> {
    /// # Safety
    /// `pointer` is null, or an object that is not closed during `'a`.
    pub unsafe fn new(pointer: *mut fid) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { pointer.as_ref() }, pointer)
    }

    pub fn class(self) -> Option<u32> {
        self.0.map(|fid| fid.fclass as u32)
    }

    /// Whether it is an endpoint or a context that takes data calls.
    pub fn is_endpoint(self) -> bool {
        matches!(self.class(), Some(sys::FI_CLASS_EP | sys::FI_CLASS_TX_CTX | sys::FI_CLASS_RX_CTX))
    }

    pub fn is_ours(self) -> bool {
        let is_marker = |theirs| std::ptr::fn_addr_eq(theirs, tostr as unsafe extern "C" fn(_, _, _) -> _);
        let ops = self.0.map(|fid| fid.ops).filter(|ops| !ops.is_null());
        // SAFETY: every table has its size.
        ops.is_some_and(|ops| unsafe { (*ops).size == size_of::<fi_ops>() && (*ops).tostr.is_some_and(is_marker) })
    }

    pub fn get<T: Object>(self) -> Option<&'a T> {
        let ops = self.0.filter(|_| self.is_ours())?.ops;
        // SAFETY: a table with our `tostr` is a `ObjectOps`, and that names the object's type.
        unsafe { (((*ops.cast::<ObjectOps>()).kind)() == TypeId::of::<T>()).then(|| get(self.1)) }
    }
}

#[inline(never)]
unsafe extern "C" fn tostr(_: *const fid, _: *mut c_char, _: usize) -> c_int {
    -Error::FI_ENOSYS.0
}

pub unsafe extern "C" fn close<T: Object>(fid: *mut fid) -> c_int {
    guard(|| {
        // SAFETY: the table's contract.
        if unsafe { (*fid.cast::<Boxed<T>>()).owner.is_inherited() && !get::<T>(fid).can_drop_inherited() } {
            // SAFETY: as above.
            unsafe { get::<T>(fid) }.disown();
            return Ok(0);
        }
        // SAFETY: the table's contract.
        if let Some(users) = unsafe { get::<T>(fid) }.users() {
            return Err(refuse!(FI_EBUSY, "the object is still in use; close {users} first"));
        }
        // SAFETY: `open` made the box, and the application gives it back.
        drop(unsafe { Box::from_raw(fid.cast::<Boxed<T>>()) });
        Ok(0)
    })
}

unsafe extern "C" fn bind<T: Object>(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { get::<T>(fid).bind(Foreign::new(other), Flags::from_bits_retain(flags)) }.map(|()| 0))
}

unsafe extern "C" fn control<T: Object>(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe { get::<T>(fid).control(fid, command as u32, argument) }.map(|()| 0))
}

unsafe extern "C" fn ops_open<T: Object>(
    fid: *mut fid,
    name: *const c_char,
    _: u64,
    out: *mut *mut c_void,
    _: *mut c_void,
) -> c_int {
    guard(|| {
        if name.is_null() {
            return Err(refuse!(FI_EINVAL, "fi_open_ops needs a name"));
        }
        // SAFETY: the table's contract.
        unsafe {
            let ops = get::<T>(fid).extension(CStr::from_ptr(name)).ok_or(Error::FI_ENOSYS)?;
            *required_mut(out, "the place for the table")? = ops.cast_mut();
        }
        Ok(0)
    })
}
