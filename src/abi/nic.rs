//! `fid_nic`. The core copies, prints and frees an info's through the object's own operations.
//!
//! Its texts are blocks of the C library's, as in the core's own NICs, so that a program may replace them.

use std::ffi::{c_char, c_int, c_void};

use super::{guard::guard, object::table, string};
use crate::{
    base::{Error, Nic, Result},
    sys::{self, fid, fid_nic},
};

static OPS: sys::fi_ops = sys::fi_ops {
    size: size_of::<sys::fi_ops>(),
    close: Some(close),
    bind: None,
    control: Some(control),
    ops_open: None,
    tostr: Some(print),
    ops_set: None,
};

/// The texts of a NIC, by their names.
///
/// # Safety
/// `nic` is from [`create`], and outlives the result.
unsafe fn texts(nic: *const fid_nic) -> [(&'static str, *mut *mut c_char); 8] {
    // SAFETY: such a NIC has all its attributes.
    unsafe {
        let (device, link) = ((*nic).device_attr, (*nic).link_attr);
        [
            ("name", &raw mut (*device).name),
            ("device_id", &raw mut (*device).device_id),
            ("device_version", &raw mut (*device).device_version),
            ("vendor_id", &raw mut (*device).vendor_id),
            ("driver", &raw mut (*device).driver),
            ("firmware", &raw mut (*device).firmware),
            ("address", &raw mut (*link).address),
            ("network_type", &raw mut (*link).network_type),
        ]
    }
}

/// A NIC with its attributes.
#[repr(C)]
struct NicBlock {
    nic: fid_nic,
    device: sys::fi_device_attr,
    bus: sys::fi_bus_attr,
    link: sys::fi_link_attr,
}

/// `given` is in the order of [`texts`], and takes the place of those in `link`.
fn create(bus: sys::fi_bus_attr, link: sys::fi_link_attr, given: [&str; 8]) -> Result<*mut fid_nic> {
    let link = sys::fi_link_attr { address: std::ptr::null_mut(), network_type: std::ptr::null_mut(), ..link };
    let block = Box::into_raw(Box::new(NicBlock { nic: fid_nic::default(), device: Default::default(), bus, link }));
    // SAFETY: the block is ours, and starts with the NIC. `strndup` reads no more than the length.
    unsafe {
        let nic = block.cast::<fid_nic>();
        (*nic).fid.ops = table(&OPS);
        ((*nic).device_attr, (*nic).bus_attr) = (&raw mut (*block).device, &raw mut (*block).bus);
        (*nic).link_attr = &raw mut (*block).link;
        for ((_, place), text) in texts(nic).into_iter().zip(given).filter(|(_, text)| !text.is_empty()) {
            *place = libc::strndup(text.as_ptr().cast(), text.len());
            if (*place).is_null() {
                close(nic.cast());
                return Err(Error::FI_ENOMEM);
            }
        }
        Ok(nic)
    }
}

/// A new object, which `fi_freeinfo` closes.
pub fn write(nic: &Nic) -> Result<*mut fid_nic> {
    let mut bus = sys::fi_bus_attr::default();
    if let Some((domain_id, bus_id, device_id, function_id)) = nic.pci {
        (bus.bus_type, bus.attr.pci) =
            (sys::FI_BUS_PCI, sys::fi_pci_attr { domain_id, bus_id, device_id, function_id });
    }
    let link =
        sys::fi_link_attr { mtu: nic.mtu, speed: nic.speed as usize, state: sys::FI_LINK_UP, ..Default::default() };
    let Nic { name, device_id, device_version, vendor_id, driver, firmware, address, network, .. } = nic;
    create(bus, link, [name, device_id, device_version, vendor_id, driver, firmware, address, network])
}

unsafe extern "C" fn close(nic: *mut fid) -> c_int {
    // SAFETY: it is from `create`, and is closed once. Each text is null or the C library's.
    unsafe {
        texts(nic.cast()).into_iter().for_each(|(_, text)| libc::free((*text).cast()));
        drop(Box::from_raw(nic.cast::<NicBlock>()));
    }
    0
}

unsafe extern "C" fn control(nic: *mut fid, command: c_int, copy: *mut c_void) -> c_int {
    let nic = nic.cast::<fid_nic>();
    // SAFETY: it is from `create`, and the argument of `FI_DUP` is the place for a pointer.
    guard(|| unsafe {
        if command != sys::FI_DUP as c_int {
            return Err(Error::FI_ENOSYS);
        }
        let copy = copy.cast::<*mut fid_nic>().as_mut().ok_or(Error::FI_EINVAL)?;
        let given = texts(nic).map(|(_, text)| string(*text).unwrap_or_default());
        *copy = create(*(*nic).bus_attr, *(*nic).link_attr, given.each_ref().map(|text| &**text))?;
        Ok(0)
    })
}

/// Appends to the string in `buffer`, in the form of `fi_tostr`.
unsafe extern "C" fn print(nic: *const fid, buffer: *mut c_char, len: usize) -> c_int {
    let nic = nic.cast::<fid_nic>();
    // SAFETY: it is from `create`, whose bus attributes are plain numbers. The buffer has at least `len` bytes.
    guard(|| unsafe {
        let (bus, link) = (*(*nic).bus_attr, *(*nic).link_attr);
        let line = |name: &str, value: &dyn std::fmt::Display| format!("            {name}: {value}\n");
        let [device @ .., address, network] =
            texts(nic).map(|(name, text)| line(name, &string(*text).unwrap_or("(null)".into())));
        let is_pci = bus.bus_type == sys::FI_BUS_PCI;
        let mut text = format!("    nic:\n        fi_device_attr:\n{}        fi_bus_attr:\n", device.concat());
        text += &line("bus_type", &if is_pci { "FI_BUS_PCI" } else { "FI_BUS_UNKNOWN" });
        if is_pci {
            let sys::fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr.pci;
            text += &line("pci", &format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"));
        }
        let state = line("state", &if link.state == sys::FI_LINK_UP { "FI_LINK_UP" } else { "FI_LINK_DOWN" });
        let (mtu, speed) = (line("mtu", &link.mtu), line("speed", &link.speed));
        text += &format!("        fi_link_attr:\n{address}{mtu}{speed}{state}{network}");
        let used = libc::strnlen(buffer, len);
        if let Some(room) = (len - used).checked_sub(1) {
            let count = text.len().min(room);
            buffer.add(used).copy_from_nonoverlapping(text.as_ptr().cast(), count);
            *buffer.add(used + count) = 0;
        }
        Ok(0)
    })
}
