//! Which provider this copy of the library is.

use super::Format;
use crate::sys;

/// All that differs between the providers that the library can register. It is chosen once, by the library's file name,
/// and reaches the rest of the code in [`super::Settings`].
#[derive(Debug)]
pub struct Profile {
    pub name: &'static str,
    pub has_shm: bool,
    pub has_verbs: bool,
    pub has_tcp: bool,
    /// Whether it takes the place of upstream's provider of that name: it outranks that one, and answers unasked.
    pub is_drop_in: bool,
    /// The `addr_format` for a program that names none, and the same for a device's datagram endpoints if that differs.
    pub format: Format,
    pub datagram_format: Option<Format>,
    /// What string addresses start with.
    pub scheme: &'static str,
    /// `ep_attr.protocol` of RDM endpoints.
    pub protocol: u32,
    /// Whether `ofi_rxm` and `ofi_rxd` may run over it without `allow_layering`.
    pub allows_layering: bool,
    /// Whether any node and service name an endpoint, as in `fi_shm(7)`, even if the node has no IP address.
    pub takes_any_node: bool,
}

impl Profile {
    pub const WEFT: Self = Self {
        name: "weft",
        has_shm: true,
        has_verbs: true,
        has_tcp: true,
        is_drop_in: false,
        format: Format::Native,
        datagram_format: None,
        scheme: "fi_weft",
        protocol: sys::FI_WEFT_PROTOCOL,
        allows_layering: false,
        takes_any_node: false,
    };
    pub const SHM: Self = Self { name: "weft_shm", has_verbs: false, has_tcp: false, ..Self::WEFT };
    const VERBS: Self = Self { name: "weft_verbs", has_shm: false, has_tcp: false, ..Self::WEFT };
    const DROP_IN_SHM: Self = Self {
        name: "shm",
        is_drop_in: true,
        format: Format::Text,
        scheme: "fi_shm",
        protocol: sys::FI_PROTO_SHM,
        takes_any_node: true,
        ..Self::SHM
    };
    const DROP_IN_VERBS: Self = Self {
        name: "verbs",
        is_drop_in: true,
        format: Format::Socket,
        datagram_format: Some(Format::QueuePair),
        allows_layering: true,
        ..Self::VERBS
    };

    pub fn from_file_name(file: &str) -> &'static Self {
        let others = [&Self::SHM, &Self::VERBS, &Self::DROP_IN_SHM, &Self::DROP_IN_VERBS];
        others.into_iter().find(|profile| file == profile.file_name()).unwrap_or(&Self::WEFT)
    }

    pub fn file_name(&self) -> String {
        format!("lib{}-fi.so", self.name)
    }

    /// The environment variable that holds a parameter.
    pub fn variable(&self, parameter: &str) -> String {
        format!("FI_{}_{parameter}", self.name).to_uppercase()
    }
}
