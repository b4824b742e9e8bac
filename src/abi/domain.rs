//! `fi_ops_domain`.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    address_vector, arguments, atomic, collective, completion_queue, contexts, counter,
    event_queue::EventsObject,
    extension,
    fabric::{Fabric, FabricObject},
    guard::guard,
    info,
    object::{self, Foreign, Object, table},
    opening, provider, region, sets, trigger,
};
use crate::{
    base::{Flags, Result, refuse},
    domain::{DeviceMemory, Domain},
    endpoint::EndpointFactory,
    info::{EndpointKind, Info, Progress},
    mem::Threading,
    sys::{self, fi_info, fi_ops_domain, fid_domain, fid_fabric},
};

pub struct DomainObject {
    pub domain: Arc<Domain>,
    pub info: Info,
    pub fabric: Arc<Fabric>,
}

impl DomainObject {
    pub fn endpoints(&self) -> EndpointFactory<'_> {
        EndpointFactory { domain: &self.domain, info: &self.info }
    }
}

impl Object for DomainObject {
    type Fid = fid_domain;
    const CLASS: u32 = sys::FI_CLASS_DOMAIN;
    const EXTENSION: Option<(&[u8], *const c_void)> =
        Some((sys::FI_WEFT_MEMORY_OPS_V1, table(&extension::MEMORY_OPS).cast()));

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.domain) > 1)
            .then_some("its endpoints, queues, counters, regions and address vectors")
            .or_else(|| (!self.domain.regions.allocations.is_empty()).then_some("the memory that it has allocated"))
    }

    /// A domain has no events: all its control calls finish before they return.
    fn bind(&self, other: Foreign, flags: Flags) -> Result {
        arguments::flags(flags.bits(), Flags::empty(), "fi_domain_bind")?;
        let events = other.get::<EventsObject>();
        events.map(drop).ok_or_else(|| refuse!(FI_EINVAL, "a domain can only be bound to an event queue"))
    }

    unsafe fn control(&self, _: *mut sys::fid, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: `argument` is null, or what the command takes.
        unsafe {
            match command {
                sys::FI_MAP_RAW_MR => region::map_key(argument.cast()),
                sys::FI_UNMAP_KEY => Ok(()),
                _ => trigger::control(&self.domain, command, argument.cast()),
            }
        }
    }
}

static OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(address_vector::open),
    cq_open: Some(completion_queue::open),
    endpoint: Some(opening::open),
    scalable_ep: Some(contexts::open_scalable),
    cntr_open: Some(counter::open),
    poll_open: Some(sets::open_poll),
    stx_ctx: Some(contexts::open_shared_transmits),
    srx_ctx: Some(contexts::open_shared_receives),
    query_atomic: Some(atomic::query),
    query_collective: Some(collective::query),
    endpoint2: Some(opening::open_with_flags),
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fi_domain` has the arguments of `fi_domain2`, with no flags.
    unsafe { open_with_flags(fabric, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    let make = || {
        arguments::flags(flags, Flags::empty(), "fi_domain2")?;
        // SAFETY: this is called on an open fabric, and `info` is null or valid.
        let (fabric, info) = unsafe { (object::get::<FabricObject>(fabric).0.clone(), *info::read_boxed(info)?) };
        let (settings, automatic) = (provider::settings(), info.domain.data_progress == Progress::Auto);
        let (port, is_native) = (crate::info::port(&info, &settings)?, info.endpoint.kind != EndpointKind::Rdm);
        let device = port
            .map(|port| {
                let second = (!is_native).then(|| crate::info::second_rail(&port, &settings)).flatten();
                DeviceMemory::open((&port, second), is_native, info.domain.mr_mode.terms(is_native), &settings)
            })
            .transpose()?;
        let threading = match info.domain.threading {
            _ if automatic => Threading::CONCURRENT,
            // SAFETY: with this level the application serialises its data calls, and the domain makes its locks
            // concurrent before it adds any.
            crate::info::ThreadingLevel::Domain => unsafe { Threading::serial() },
            _ => Threading::biased(),
        };
        let domain = Arc::new(Domain::new(settings, threading, automatic, device)?);
        let fid = fid_domain { ops: table(&OPS), mr: table(&region::OPS), ..fid_domain::default() };
        Ok((fid, DomainObject { domain, info, fabric }))
    };
    // SAFETY: `out` is null or writable.
    guard(|| unsafe { object::open(out, context, make) })
}
