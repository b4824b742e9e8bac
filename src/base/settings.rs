//! The parameters that users set.

use std::{path::PathBuf, time::Duration};

use super::{AuthKey, Profile};
use crate::sys;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Eq, PartialEq)]
    pub struct Transports: u8 {
        const SHM = 1;
        const VERBS = 2;
        const TCP = 4;
    }
}

/// A type that a parameter can have.
trait Value: Sized {
    const KIND: sys::fi_param_type;
    const FORM: &str;
    const PARSE: fn(&str) -> Option<Self>;
}

macro_rules! values {
    ($($type:ty: $kind:ident, $form:literal, $parse:expr;)*) => {$(
        impl Value for $type {
            const KIND: sys::fi_param_type = sys::$kind;
            const FORM: &str = $form;
            const PARSE: fn(&str) -> Option<Self> = $parse;
        }
    )*};
}

values! {
    bool: FI_PARAM_BOOL, "1, yes, true, on, 0, no, false or off", parse_switch;
    usize: FI_PARAM_SIZE_T, "a size such as 4096, 64K, 1M or 2G", parse_size;
    u8: FI_PARAM_INT, "a small whole number", |text| text.parse().ok();
    Option<u8>: FI_PARAM_STRING, "a whole number up to 255", |text| match text {
        "none" => Some(None),
        _ => text.parse().ok().map(Some),
    };
    Transports: FI_PARAM_STRING, "a list of shm, verbs and tcp", |text| {
        text.split(',').map(|name| Transports::from_name(&name.trim().to_ascii_uppercase())).collect()
    };
    String: FI_PARAM_STRING, "a name", |text| Some(text.into());
    Duration: FI_PARAM_INT, "a whole number of milliseconds",
        |ms| Some(Self::from_millis(ms.parse::<u32>().ok()?.into()));
    Option<AuthKey>: FI_PARAM_STRING, "a key", |text| Some((text != "none").then(|| AuthKey(text.as_bytes().into())));
    Option<PathBuf>: FI_PARAM_STRING, "an absolute path", |text| match text {
        "none" => Some(None),
        _ => text.starts_with('/').then(|| Some(text.into())),
    };
}

fn parse_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "yes" | "true" | "on" => Some(true),
        "0" | "no" | "false" | "off" => Some(false),
        _ => None,
    }
}

fn parse_size(text: &str) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    if let Some(digits) = text.strip_prefix("0x") {
        return usize::from_str_radix(digits, 16).ok();
    }
    let (digits, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return None,
    };
    digits.parse::<usize>().ok()?.checked_mul(1 << shift)
}

pub struct Parameter {
    pub name: &'static str,
    pub kind: sys::fi_param_type,
    pub default: &'static str,
    pub help: &'static str,
    pub applies: fn(&Profile) -> bool,
}

fn value<T: Value>(variable: &str, given: Option<String>, default: &str) -> T {
    let parsed = given.as_deref().map(str::trim).filter(|text| !text.is_empty()).and_then(|text| {
        let parsed = T::PARSE(text);
        if parsed.is_none() {
            log::warn!("{variable}={text:?} is not {}; using the default, {default}", T::FORM);
        }
        parsed
    });
    parsed.or_else(|| T::PARSE(default)).expect("a test parses every default")
}

/// The providers that have a parameter.
mod applies {
    pub const SHM: fn(&super::Profile) -> bool = |profile| profile.has_shm;
    pub const VERBS: fn(&super::Profile) -> bool = |profile| profile.has_verbs;
    pub const TCP: fn(&super::Profile) -> bool = |profile| profile.has_tcp;
    /// Every provider that has TCP has verbs too.
    pub const NETWORK: fn(&super::Profile) -> bool = VERBS;
    pub const ALL: fn(&super::Profile) -> bool = |_| true;
}

macro_rules! parameters {
    ($($applies:ident $name:ident: $type:ty = $default:literal, $help:literal;)*) => {
        #[derive(Clone, Debug)]
        pub struct Settings {
            pub profile: &'static Profile,
            $(#[doc = $help] pub $name: $type,)*
        }

        pub const PARAMETERS: &[Parameter] = &[$(Parameter {
            name: stringify!($name),
            kind: <$type>::KIND,
            default: $default,
            help: $help,
            applies: applies::$applies,
        }),*];

        impl Settings {
            /// `lookup` gives the text of an environment variable. A bad value gets a warning and the default.
            pub fn read(profile: &'static Profile, lookup: impl Fn(&str) -> Option<String>) -> Self {
                Self {
                    profile,
                    $($name: {
                        let variable = profile.variable(stringify!($name));
                        value(&variable, lookup(&variable).filter(|_| applies::$applies(profile)), $default)
                    },)*
                }
            }
        }
    };
}

parameters! {
    TCP transports: Transports = "shm,verbs,tcp",
        "The transports that may be used. Of these, each peer gets the first that reaches it, in the default's order.";
    SHM disable_cma: bool = "no",
        "Never use process_vm_readv or process_vm_writev; large transfers take SAR or mmap.";
    SHM disable_direct: bool = "no",
        "Do not let a peer write into this process: no helping with large copies, no direct RMA.";
    SHM cma_threshold: usize = "64K",
        "Larger messages wait for their receive and move by CMA; smaller ones complete without it.";
    SHM sar_threshold: usize = "256K",
        "Without CMA, larger transfers go through the mmap staging segment and smaller ones by SAR.";
    SHM socket_dir: Option<PathBuf> = "none",
        "A directory for the endpoints' sockets, for containers that do not share a network namespace.";
    SHM claim_remote_comm: bool = "no",
        "Grant FI_REMOTE_COMM to endpoints that have only shared memory, so that Open MPI uses them on one host.";
    NETWORK iface: String = "any",
        "Use only network interfaces whose name begins with this, such as ib0, or the RDMA device of this name.";
    VERBS device_name: String = "any",
        "Use only the RDMA devices whose name begins with this, such as mlx5.";
    VERBS external_qp: bool = "no",
        "Move all queue pairs through their states outside rdma_cm, and not only those that dial.";
    NETWORK traffic_class: Option<u8> = "none",
        "The traffic class byte, four times the DSCP, of endpoints whose tclass names no DSCP.";
    VERBS retry_count: u8 = "6",
        "How often the device repeats an unacknowledged packet, up to 7; some devices take 7 as for ever.";
    VERBS ack_timeout: u8 = "17",
        "The device waits 4.096 microseconds times two to this power for an acknowledgement, up to 31.";
    NETWORK peer_timeout: Duration = "6000",
        "Milliseconds for which a peer's device or kernel may stay silent before an RDM endpoint fails the peer.";
    VERBS keepalive: Duration = "2000",
        "Milliseconds between the probes by which a MSG endpoint notices a cut link; 0 for none.";
    VERBS rdma_threshold: usize = "64K",
        "Larger RDM messages wait for their receive and move by RDMA; smaller ones are copied through buffers.";
    VERBS cache_size: usize = "4G",
        "The most memory that the registration cache keeps pinned, within half of RLIMIT_MEMLOCK; 0 turns it off.";
    VERBS rails: u8 = "2",
        "The ports, 1 or 2, over which an RDM endpoint stripes a large transfer, if the host has equal ones.";
    VERBS receive_buffers: usize = "128",
        "Receive buffers that an RDM endpoint lends to busy peers, beyond three for each peer.";
    VERBS small_buffers: bool = "no",
        "Give an RDM endpoint buffers of 8 KiB and not 22 KiB, as an RLIMIT_MEMLOCK under 1 GiB does.";
    VERBS max_peers: usize = "2048",
        "The peers that an RDM endpoint's device queues are sized for.";
    TCP tcp_threshold: usize = "1M",
        "Larger messages over TCP wait for their receive; smaller ones are sent at once.";
    TCP keep_bbr: bool = "no",
        "Keep the congestion control BBR where it is the host's default, as for a long path; otherwise CUBIC or Reno is used.";
    NETWORK auth_key: Option<AuthKey> = "none",
        "A long random text that RDM peers on a network have to share; an auth_key in the fi_info takes its place.";
    ALL socket_addresses: bool = "no",
        "Give socket addresses to a program that names no addr_format; they fit where 48 bytes do not.";
    ALL auto_progress: bool = "no",
        "Give FI_PROGRESS_AUTO, and so a thread for each domain, to a program that leaves data_progress open.";
    ALL tx_size: usize = "1024",
        "The transmit queue size that fi_getinfo gives when the hints name none, up to what is offered.";
    ALL rx_size: usize = "1024",
        "The receive queue size that fi_getinfo gives when the hints name none, up to what is offered.";
    ALL unexpected_budget: usize = "256M",
        "Memory for each endpoint's unexpected messages; past it, senders keep their data until it is received.";
    ALL connect_timeout: Duration = "9000",
        "Milliseconds to wait for a peer to appear before operations to it fail.";
    ALL allow_layering: bool = "no",
        "Let ofi_rxm and ofi_rxd run over this provider's MSG and DGRAM endpoints.";
    ALL stats: bool = "no",
        "Print the messages and bytes on each path, and the reason for each fallback, when an endpoint closes.";
}

/// The transports that the provider has and the parameters allow.
impl Settings {
    pub fn has_shm(&self) -> bool {
        self.profile.has_shm && self.transports.contains(Transports::SHM)
    }

    pub fn has_verbs(&self) -> bool {
        self.profile.has_verbs && self.transports.contains(Transports::VERBS)
    }

    pub fn has_tcp(&self) -> bool {
        self.profile.has_tcp && self.transports.contains(Transports::TCP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, text: &str) -> Settings {
        Settings::read(&Profile::SHM, |variable| (variable == name).then(|| text.to_owned()))
    }

    #[test]
    fn sizes_take_units_in_any_case() {
        for (text, size) in [("0", 0), ("4096", 4096), ("64K", 65536), ("1m", 1 << 20), (" 2GiB ", 2 << 30)] {
            assert_eq!(with("FI_WEFT_SHM_SAR_THRESHOLD", text).sar_threshold, size);
        }
    }

    #[test]
    fn switches_take_libfabric_spellings() {
        for (text, on) in [("1", true), ("YES", true), ("On", true), ("true", true), ("OFF", false), ("0", false)] {
            assert_eq!(with("FI_WEFT_SHM_DISABLE_CMA", text).disable_cma, on);
        }
    }

    #[test]
    fn a_list_of_transports_counts_whole_or_not_at_all() {
        let allowed = |text: &str| {
            let settings = Settings::read(&Profile::WEFT, |name| (name == "FI_WEFT_TRANSPORTS").then(|| text.into()));
            [settings.has_shm(), settings.has_verbs(), settings.has_tcp()]
        };
        assert_eq!([allowed("TCP, shm"), allowed("verbs")], [[true, false, true], [false, true, false]]);
        assert_eq!([allowed("shm,tpc"), allowed("shm,")], [[true; 3]; 2]);
    }

    #[test]
    fn a_bad_value_gives_the_default() {
        for text in ["-1", "K", "1.5M", "%s%n", "99999999999G", ""] {
            assert_eq!(with("FI_WEFT_SHM_UNEXPECTED_BUDGET", text).unexpected_budget, 256 << 20);
        }
    }
}
