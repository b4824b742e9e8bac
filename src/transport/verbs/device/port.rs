//! Finds the ports of RDMA devices through their IP addresses, and reads their limits.

use std::cmp::Reverse;
use std::ffi::CStr;
use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use nix::net::if_::InterfaceFlags;

use super::cm::{CmChannel, CmId, PortAddress, ip_address};
use super::error::{DeviceError, Result, cannot, check};
use super::library::{load, loaded, query_gid};
use super::nic::DEVICES;
use crate::base::Nic;
use crate::base::{Error, is_scarcity};
use crate::os::fork::Owner;
use crate::sys::verbs as sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Roce,
    Iwarp,
}

/// The `vendor_id` of rxe in old kernels and in new ones, of siw, and of the adapters on the kernel's rdmavt.
const SYSTEM_CALL_VENDORS: [u32; 4] = [0, 0xff_ffff, 0x62_6d74, 0x1175];

/// What the device and the port report.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub queue_pairs: usize,
    pub queue_depth: usize,
    pub elements: usize,
    pub read_elements: usize,
    pub completion_queues: usize,
    pub completion_depth: usize,
    pub regions: usize,
    /// 0 without shared receive queues.
    pub shared_depth: usize,
    pub shared_elements: usize,
    /// RDMA reads and atomics at once on one queue pair, as target and as initiator.
    pub reads_served: u8,
    pub reads_issued: u8,
    pub message_size: usize,
    pub mtu: usize,
    pub atomics: bool,
    pub immediate_data: bool,
    pub datagrams: bool,
}

/// One IP address of one active port.
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    pub number: u8,
    /// The network interface that has the address, such as `ib0`.
    pub interface: String,
    /// With port 0, and with its scope if it is link-local.
    pub address: SocketAddr,
    pub link: LinkLayer,
    /// Bits a second, as the link is sold: 100 Gb/s for four lanes of EDR. 0 if the device does not say.
    pub speed: u64,
    /// False if the process may run on no processor of the device's NUMA node.
    pub is_near: bool,
    pub limits: Limits,
    pub nic: Arc<Nic>,
    pub datagram_address: PortAddress,
    /// The key of the interface's partition.
    pub(super) partition: u16,
    /// Whether its driver posts a send by a system call, as those of the kernel's software devices do.
    pub(super) posts_by_system_call: bool,
    /// librdmacm keeps a device open for as long as an id is bound to it.
    anchor: CmId,
}

/// Why there is no port.
pub struct NoPort {
    pub reason: String,
    /// The error, if the ports could not be looked for. It has had its warning.
    pub scarcity: Option<Error>,
}

impl From<String> for NoPort {
    fn from(reason: String) -> Self {
        Self { reason, scarcity: None }
    }
}

impl From<DeviceError> for NoPort {
    fn from(failure: DeviceError) -> Self {
        let scarcity = is_scarcity(failure).then(|| cannot("look for RDMA ports")(failure));
        Self { reason: failure.to_string(), scarcity }
    }
}

impl Port {
    /// Whether its listeners take their port numbers from the kernel's TCP.
    pub fn shares_tcp_ports(&self) -> bool {
        self.link == LinkLayer::Iwarp
    }

    /// Every usable port and address as of now: IPv4 first and link-local last, and among those the fastest first, and
    /// then the near ones.
    pub fn all() -> std::result::Result<Vec<Arc<Self>>, NoPort> {
        // This spares a machine with no device from loading the libraries.
        match Path::new(DEVICES).read_dir().map(|mut devices| devices.next().is_some()) {
            Ok(true) => load().map_err(|reason| format!("librdmacm cannot be loaded: {reason}"))?,
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(DeviceError { call: DEVICES, errno: Error::from(error).0 }.into());
            }
            _ => return Err(format!("{DEVICES} lists no RDMA device").into()),
        };
        // librdmacm keeps its devices open for good, and they serve only the process that opened them.
        static OPENER: OnceLock<Owner> = OnceLock::new();
        if OPENER.get_or_init(Owner::current).is_inherited() {
            let reason = "the RDMA devices were opened before a fork, and serve only the parent; fork first, or exec";
            log::warn!("{reason}");
            return Err(reason.to_owned().into());
        }
        let (channel, mut ports) = (CmChannel::new()?, Vec::new());
        let interfaces =
            nix::ifaddrs::getifaddrs().map_err(|errno| DeviceError { call: "getifaddrs", errno: errno as i32 })?;
        for interface in interfaces.filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP)) {
            let Some(address) = interface.address.as_ref().and_then(ip_address) else { continue };
            match Self::open(&channel, interface.interface_name, address) {
                Err(failure) if is_scarcity(failure) => return Err(failure.into()),
                opened => ports.extend(opened),
            }
        }
        ports.sort_by_key(|port| rank(port.address, port.speed, port.is_near));
        if ports.is_empty() {
            return Err("no active port of an RDMA device has an IP address".to_owned().into());
        }
        Ok(ports)
    }

    fn open(channel: &Arc<CmChannel>, interface: String, address: SocketAddr) -> Result<Arc<Self>> {
        let anchor = CmId::new(channel, 0, address)?;
        let context = anchor.context();
        if context.is_null() {
            return Err(DeviceError { call: "rdma_bind_addr", errno: libc::ENODEV });
        }
        let (mut device, mut port) = (sys::ibv_device_attr::default(), sys::ibv_port_attr::default());
        // SAFETY: the id is bound, so the library has filled these in; both unions hold plain bytes.
        let (number, gid, partition) = anchor.with(|_, id| unsafe {
            let own = &(*id).route.addr.addr.ibaddr;
            ((*id).port_num, own.sgid.raw, u16::from_be(own.pkey))
        });
        // SAFETY: the anchor keeps the context and its device alive. The exported `ibv_query_port` fills in a prefix
        // of today's structure.
        let (name, transport) = unsafe {
            check("ibv_query_device", loaded().ibv_query_device(context, &mut device))?;
            check("ibv_query_port", loaded().ibv_query_port(context, number, (&raw mut port).cast()))?;
            let identity = &*(*context).device;
            (CStr::from_ptr(identity.name.as_ptr()).to_string_lossy().into_owned(), identity.transport_type)
        };
        if port.state != sys::IBV_PORT_ACTIVE {
            return Err(DeviceError { call: "ibv_query_port", errno: libc::ENETDOWN });
        }
        let link = match u32::from(port.link_layer) {
            _ if transport == sys::IBV_TRANSPORT_IWARP => LinkLayer::Iwarp,
            sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Roce,
            _ => LinkLayer::InfiniBand,
        };
        let (limits, speed) = (Limits::new(&device, &port, link), speed(port.active_speed, port.active_width));
        let network = if link == LinkLayer::InfiniBand { "InfiniBand" } else { "Ethernet" };
        let nic = Nic { address: address.ip().to_string(), mtu: limits.mtu, speed, network, ..Nic::of(&name, &device) };
        Ok(Arc::new(Self {
            speed,
            nic: Arc::new(nic),
            partition,
            is_near: is_near(&name),
            device: name,
            number,
            interface,
            address,
            link,
            limits,
            datagram_address: PortAddress { gid, lid: port.lid },
            posts_by_system_call: SYSTEM_CALL_VENDORS.contains(&device.vendor_id),
            anchor,
        }))
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        self.anchor.context()
    }

    /// Soft-RoCE shows a receive before it has sent the acknowledgement, and drops that if the queue pair is failed in
    /// between. The sender then times out on a message that was delivered. Destroying the queue pair waits for it.
    pub fn acknowledges_late(&self) -> bool {
        self.link == LinkLayer::Roce && self.posts_by_system_call
    }

    /// Whether an id is on this port's device, or is unbound and going to be.
    pub fn serves(&self, id: &CmId) -> bool {
        id.context() == self.context() || id.pending_source() == Some(self.address)
    }
}

fn rank(address: SocketAddr, speed: u64, is_near: bool) -> impl Ord {
    let family = match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => 1 + u8::from(address.ip().is_unicast_link_local()),
    };
    (family, Reverse(speed), !is_near)
}

/// Each of the two codes is one bit.
fn speed(active_speed: u8, active_width: u8) -> u64 {
    const LANE_MEGABITS: [u64; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    const LANES: [u64; 5] = [1, 4, 8, 12, 2];
    let decode = |table: &[u64], code: u8| table.get(code.trailing_zeros() as usize).copied().unwrap_or(0);
    decode(&LANE_MEGABITS, active_speed) * decode(&LANES, active_width) * 1_000_000
}

fn is_near(device: &str) -> bool {
    let Ok(local) = fs::read_to_string(format!("{DEVICES}/{device}/device/local_cpus")) else { return true };
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:")).is_none_or(|allowed| overlap(&local, allowed))
}

/// Whether two of the kernel's masks of processors have one in common.
fn overlap(first: &str, second: &str) -> bool {
    let [first, second] = [first, second].map(|mask| mask.chars().rev().filter_map(|digit| digit.to_digit(16)));
    first.zip(second).any(|(first, second)| first & second != 0)
}

impl Limits {
    fn new(device: &sys::ibv_device_attr, port: &sys::ibv_port_attr, link: LinkLayer) -> Self {
        let count = |value: i32| usize::try_from(value).unwrap_or(0);
        // 255 means "as many as possible" to librdmacm.
        let reads = |value: i32| count(value).min(254) as u8;
        Self {
            queue_pairs: count(device.max_qp),
            queue_depth: count(device.max_qp_wr),
            elements: count(device.max_sge),
            read_elements: count(device.max_sge_rd).max(1),
            completion_queues: count(device.max_cq),
            completion_depth: count(device.max_cqe),
            regions: count(device.max_mr),
            shared_depth: if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 },
            shared_elements: count(device.max_srq_sge),
            reads_served: reads(device.max_qp_rd_atom),
            reads_issued: reads(device.max_qp_init_rd_atom),
            message_size: (port.max_msg_sz as usize).min(1 << 31),
            mtu: 128 << port.active_mtu.min(sys::IBV_MTU_4096),
            atomics: device.atomic_cap != sys::IBV_ATOMIC_NONE,
            immediate_data: link != LinkLayer::Iwarp,
            datagrams: link != LinkLayer::Iwarp && device.max_ah > 0 && query_gid().is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_speed_is_that_of_a_lane_times_the_lanes() {
        let gigabits = [(32, 2), (64, 16), (128, 2), (8, 1), (0, 2), (32, 0)].map(|(lane, width)| speed(lane, width));
        assert_eq!(gigabits, [100, 100, 400, 10, 0, 0].map(|count| count * 1_000_000_000));
    }

    #[test]
    fn a_fast_port_comes_before_a_near_one() {
        let address = "192.0.2.1:0".parse().unwrap();
        assert!([(100, true), (100, false), (1, true)].map(|(speed, near)| rank(address, speed, near)).is_sorted());
        assert!(overlap("0000ff00,00000000\n", "\t100,00000001") && !overlap("0000ff00,00000000\n", "\tffffffff"));
    }
}
