//! An `Arc` of a trait object that is called on the small-message path.

use std::{ops::Deref, ptr::NonNull, sync::Arc};

/// Keeps the value's address, which an `Arc<dyn _>` works out from the value's alignment at each use.
pub struct Resolved<T: ?Sized> {
    value: NonNull<T>,
    owner: Arc<T>,
}

// SAFETY: it gives no access that its `Arc` does not.
unsafe impl<T: ?Sized + Send + Sync> Send for Resolved<T> {}

impl<T: ?Sized> Resolved<T> {
    pub fn new(owner: Arc<T>) -> Self {
        Self { value: NonNull::from(&*owner), owner }
    }

    pub fn is(&self, other: &Arc<T>) -> bool {
        Arc::ptr_eq(&self.owner, other)
    }
}

impl<T: ?Sized> Deref for Resolved<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `owner` keeps the value alive, shared and in its place.
        unsafe { self.value.as_ref() }
    }
}
