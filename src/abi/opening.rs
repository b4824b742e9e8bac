//! `fi_endpoint`: from an `fi_info` to an endpoint of the right kind, and its object.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    arguments,
    domain::DomainObject,
    endpoint::{DEFAULTS, EndpointObject, Shared},
    guard::guard,
    handles::{self, Lease},
    info, native, object,
    options::Sizes,
};
use crate::{
    base::{Address, Error, Flags, Format, Order, Result, Settings, limits, refuse},
    domain::{Side, Subject},
    endpoint::{self, Config, Connected, Endpoint, EngineEndpoint, Service, Setup},
    info::{EndpointKind, Info, Refusal, address::open_at, check_endpoint},
    os::host,
    sys::{fi_info, fid_domain, fid_ep},
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the table's contract.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        arguments::flags(flags, Flags::empty(), "fi_endpoint2")?;
        let (domain, info) = (object::get::<DomainObject>(domain), info::read_boxed(info)?);
        let opening = Opening::new(domain, &info, out, context)?;
        match info.endpoint.kind {
            EndpointKind::Msg | EndpointKind::Dgram if domain.domain.port().is_some() => {
                native::open(domain, &info, opening)
            }
            EndpointKind::Msg => open_connected(domain, &info, opening),
            EndpointKind::Rdm | EndpointKind::Dgram => open_unconnected(domain, &info, opening),
        }
    })
}

/// Each kind of endpoint is opened out of line, so that a small stack has to hold only one kind.
///
/// # Safety
/// As for [`Opening::finish`].
#[inline(never)]
unsafe fn open_unconnected(domain: &DomainObject, info: &Info, opening: Opening) -> Result<c_int> {
    let setup = setup(domain, info, &opening.offer)?;
    let open = |source| EngineEndpoint::open(domain.domain.clone(), Setup { source, ..setup.clone() }).map(Arc::new);
    // SAFETY: the caller's promise.
    unsafe { opening.finish(open_at(setup.source, open)?, Role::Plain) }
}

/// # Safety
/// As for [`Opening::finish`].
#[inline(never)]
unsafe fn open_connected(domain: &DomainObject, info: &Info, opening: Opening) -> Result<c_int> {
    let mut setup = setup(domain, info, &opening.offer)?;
    let (mut request, lease) = handles::inherit(info.handle, &mut setup.source)?.unzip();
    let open = |source| {
        Connected::over_shared_memory(&domain.domain, Setup { source, ..setup.clone() }, request.take()).map(Arc::new)
    };
    // SAFETY: the caller's promise.
    unsafe { opening.finish(open_at(setup.source, open)?, lease.map_or(Role::Plain, Role::Answering)) }
}

/// What an endpoint is opened as.
pub enum Role {
    Plain,
    /// One side of an index of a scalable endpoint.
    Context(endpoint::Context),
    /// The answer to a connection request.
    Answering(Lease),
}

/// All of a new endpoint's object but the endpoint.
#[derive(Clone)]
pub struct Opening {
    pub format: Format,
    pub settings: Arc<Settings>,
    pub offer: Arc<Info>,
    /// The capabilities that bear on receives.
    pub caps: Flags,
    pub order: Order,
    pub sizes: Sizes,
    pub out: *mut *mut fid_ep,
    pub context: *mut c_void,
    destination: Option<Address>,
    defaults: [Flags; 2],
}

impl Opening {
    #[inline(never)]
    pub fn new(domain: &DomainObject, info: &Info, out: *mut *mut fid_ep, context: *mut c_void) -> Result<Self> {
        if out.is_null() {
            return Err(refuse!(FI_EINVAL, "the place for the new endpoint is a null pointer"));
        }
        let (format, settings) = (domain.info.format, domain.domain.settings.clone());
        let offer = Arc::<Info>::from(crate::info::offer(info.endpoint.kind, &settings, domain.domain.port())?);
        check_endpoint(&offer, info).map_err(unsupported_attributes)?;
        let (caps, order, sizes) = (info.caps | info.receive.caps, info.receive.order, Sizes::default());
        let (destination, defaults) = (info.destination, Default::default());
        let mut opening = Self { format, settings, offer, caps, order, sizes, out, context, destination, defaults };
        opening.set_defaults(Side::Transmit, info.transmit.op_flags.bits())?;
        opening.set_defaults(Side::Receive, info.receive.op_flags.bits()).map(|()| opening)
    }

    pub fn set_defaults(&mut self, side: Side, op_flags: u64) -> Result {
        let allowed = DEFAULTS[side as usize] | self.offer.caps & Flags::TRIGGER;
        arguments::flags(op_flags, allowed, "op_flags").map(|flags| self.defaults[side as usize] = flags)
    }

    /// # Safety
    /// `out` is null or writable.
    #[inline(never)]
    pub unsafe fn finish<E: Endpoint>(self, endpoint: Arc<E>, role: Role) -> Result<c_int> {
        let Self { format, settings, destination, offer, caps, order, sizes, defaults, out, context } = self;
        let (own, request) = match role {
            Role::Plain => (None, None),
            Role::Context(own) => (Some(own), None),
            Role::Answering(lease) => (None, Some(lease)),
        };
        let connection = endpoint.connection();
        request.iter().zip(&connection).for_each(|(lease, connection)| lease.assign(connection));
        let shared = Arc::new(Shared {
            endpoint,
            context: own,
            format,
            settings,
            destination,
            offer,
            caps,
            order,
            sizes,
            _request: request,
        });
        // SAFETY: the caller's promise.
        let fid = unsafe { object::open(out, context, || Ok(EndpointObject::new(shared, defaults))).map(|_| *out) }?;
        connection.inspect(|connection| connection.identify(Subject { fid: fid as usize, context: context as usize }));
        Ok(0)
    }
}

pub fn unsupported_attributes(refusal: Refusal) -> Error {
    refuse!(FI_EINVAL, "the attributes cannot be had: {refusal}")
}

/// The size of a queue for which `asked` was given, or 0.
pub fn queue_size(asked: usize, limit: usize) -> Result<usize> {
    match asked {
        0 => Ok(limits::DEFAULT_QUEUE_SIZE.min(limit)),
        size if size <= limit => Ok(size),
        size => Err(refuse!(FI_EINVAL, "a queue of {size} operations was asked for, and the limit is {limit}")),
    }
}

pub fn setup(domain: &DomainObject, info: &Info, offer: &Info) -> Result<Setup> {
    let (settings, caps) = (&domain.domain.settings, info.caps | info.receive.caps);
    let config = Config {
        service: match info.endpoint.kind {
            EndpointKind::Rdm => Service::Reliable,
            EndpointKind::Msg => Service::Connected,
            EndpointKind::Dgram => Service::Datagram,
        },
        transmit_size: queue_size(info.transmit.size, offer.transmit.size)?,
        receive_size: queue_size(info.receive.size, offer.receive.size)?,
        order: info.transmit.order | info.receive.order,
        directed: caps.intersects(Flags::DIRECTED),
        with_source: caps.contains(Flags::SOURCE),
        source_errors: caps.contains(Flags::SOURCE | Flags::SOURCE_ERR),
        unexpected_budget: settings.unexpected_budget,
    };
    let unnamed = Address { local: 0, ..domain.info.source.unwrap_or_default() };
    let unnamed = Address { socket: unnamed.socket.map(|socket| (socket.ip(), 0).into()), ..unnamed };
    let source = Address { place: host::place(settings.socket_dir.as_deref()), ..info.source.unwrap_or(unnamed) };
    let wants_port = domain.info.format.is_socket();
    let largest = offer.endpoint.max_msg_size;
    Ok(Setup { config, largest, source, wants_port, is_context: false, has_events: caps.contains(Flags::RMA_EVENT) })
}
