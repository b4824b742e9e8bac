//! What programs choose among adapters by: the device's make, its place on the bus, and its link.

/// `fid_nic`, with libfabric's names. An empty text is unknown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nic {
    pub name: String,
    pub device_id: String,
    pub device_version: String,
    pub vendor_id: String,
    pub driver: String,
    pub firmware: String,
    /// The domain, bus, device and function. A software device has none.
    pub pci: Option<(u16, u8, u8, u8)>,
    pub address: String,
    pub mtu: usize,
    /// Bits a second.
    pub speed: u64,
    pub network: &'static str,
}
