//! What a peer has to know to be let in. Neither type has a `Display`, and `Debug` shows nothing of the value.

use std::{fmt, sync::Arc};

/// The random part of an address. Zero for an endpoint that has none.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub struct Secret(pub u64);

impl Secret {
    pub const NONE: Self = Self(0);
}

/// The key of a job: libfabric's `auth_key`, or the parameter of that name.
#[derive(Clone, Eq, PartialEq)]
pub struct AuthKey(pub Arc<[u8]>);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::NONE { "none" } else { "hidden" })
    }
}

impl fmt::Debug for AuthKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("hidden")
    }
}
