//! Reading a device's description from its attributes and from sysfs.

use std::{fs, path::Path};

use crate::{base::Nic, sys::verbs as sys};

pub(super) const DEVICES: &str = "/sys/class/infiniband";

impl Nic {
    /// All but the link.
    pub(super) fn of(name: &str, device: &sys::ibv_device_attr) -> Self {
        let folder = Path::new(DEVICES).join(name).join("device");
        let driver = fs::read_link(folder.join("driver")).unwrap_or_default();
        let firmware: Vec<u8> = device.fw_ver.iter().map(|letter| letter.to_ne_bytes()[0]).collect();
        Self {
            name: name.into(),
            device_id: format!("{:#06x}", device.vendor_part_id),
            device_version: device.hw_ver.to_string(),
            vendor_id: format!("{:#06x}", device.vendor_id),
            driver: driver.file_name().unwrap_or_default().to_string_lossy().into(),
            firmware: String::from_utf8_lossy(firmware.split(|&byte| byte == 0).next().unwrap_or_default()).into(),
            pci: folder.canonicalize().ok().and_then(|path| pci_address(path.to_str()?)),
            ..Self::default()
        }
    }
}

/// The last PCI address in a path of sysfs. Bridges come before it, and a subfunction after it.
fn pci_address(path: &str) -> Option<(u16, u8, u8, u8)> {
    let parts = |name| <[&str; 4]>::try_from(str::split(name, [':', '.']).collect::<Vec<_>>()).ok();
    let [domain, rest @ ..] = path.rsplit('/').find_map(parts)?;
    let [bus, device, function] = rest.map(|part| u8::from_str_radix(part, 16).ok());
    Some((u16::from_str_radix(domain, 16).ok()?, bus?, device?, function?))
}

#[cfg(test)]
mod tests {
    use super::pci_address;

    #[test]
    fn the_pci_address_is_that_of_the_function_behind_the_bridges() {
        let function = "/sys/devices/pci0001:3a/0001:3a:00.0/0001:3b:1f.7";
        assert_eq!(pci_address(function), Some((1, 0x3b, 0x1f, 7)));
        assert_eq!(pci_address(&format!("{function}/mlx5_core.sf.2")), Some((1, 0x3b, 0x1f, 7)));
        assert_eq!(pci_address("/sys/devices/virtual/net/eth0"), None);
    }
}
