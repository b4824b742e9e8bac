//! Endpoints as objects: opening, binding, aliases and `fi_ops_ep`.

use std::{
    ffi::{CStr, c_int, c_void},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    address,
    address_vector::AddressesObject,
    arguments::{self, array, required, required_mut},
    atomic, collective,
    completion_queue::QueueObject,
    connection,
    contexts::SharedTransmits,
    counter::CounterObject,
    domain::DomainObject,
    event_queue::EventsObject,
    extension,
    guard::guard,
    info, message, native,
    object::{self, Foreign, Object, table, unsupported},
    passive, rma, tagged,
};
use crate::{
    base::{Address, Error, Flags, Format, Result, Settings, limits, refuse},
    domain::{Side, Subject},
    endpoint::{self, Binding, Config, Connected, Endpoint, Native, Reliable, Setup, SharedContext},
    info::{Context, EndpointKind, Info},
    os::host,
    sys::{self, compat, fi_alias, fi_info, fi_ops_ep, fid, fid_domain, fid_ep},
};

/// What an endpoint and its aliases share. The last of them closes it.
struct Shared<E: Endpoint> {
    endpoint: Arc<E>,
    /// Makes it one side of the endpoint, which its scalable endpoint closes.
    context: Option<endpoint::Context>,
    format: Format,
    settings: Arc<Settings>,
    destination: Option<Address>,
    /// Its kind at its limits.
    offer: Info,
}

impl<E: Endpoint> Shared<E> {
    /// The options that state a limit. An application may promise to stay below one, which changes nothing.
    fn limit(&self, option: u32) -> Option<usize> {
        match option {
            compat::FI_OPT_MAX_MSG_SIZE..=compat::FI_OPT_MAX_RMA_SIZE => Some(self.offer.endpoint.max_msg_size),
            compat::FI_OPT_MAX_ATOMIC_SIZE => Some(if E::IS_NATIVE { size_of::<u64>() } else { limits::ATOMIC_SIZE }),
            compat::FI_OPT_INJECT_MSG_SIZE..=compat::FI_OPT_INJECT_ATOMIC_SIZE => Some(self.offer.transmit.inject_size),
            _ => None,
        }
    }
}

impl<E: Endpoint> Drop for Shared<E> {
    fn drop(&mut self) {
        if self.context.is_none() {
            self.endpoint.close();
        }
    }
}

pub struct EndpointObject<E: Endpoint> {
    pub endpoint: Arc<E>,
    /// The `op_flags` of each side.
    defaults: [AtomicU64; 2],
    shared: Arc<Shared<E>>,
}

const DEFAULTS: [Flags; 2] = [Flags::TRANSMIT_DEFAULTS, Flags::RECEIVE_DEFAULTS];

/// Splits the argument of `FI_SETOPSFLAG` or `fi_ep_alias`.
fn side_and_flags<E: Endpoint>(bits: u64) -> Result<(Side, Flags)> {
    let side = match Flags::from_bits_retain(bits) & (Flags::SEND | Flags::RECV) {
        Flags::SEND => Side::Transmit,
        Flags::RECV => Side::Receive,
        _ => return Err(refuse!(INVALID, "the flags have to name either FI_TRANSMIT or FI_RECV")),
    };
    let allowed = DEFAULTS[side as usize] | E::TRIGGER;
    Ok((side, arguments::flags(bits, allowed | Flags::SEND | Flags::RECV, "op_flags")? & allowed))
}

impl<E: Endpoint> EndpointObject<E> {
    const OPS: &fi_ops_ep = &fi_ops_ep {
        size: size_of::<fi_ops_ep>(),
        cancel: Some(cancel::<E>),
        getopt: Some(getopt::<E>),
        setopt: Some(setopt::<E>),
        tx_ctx: unsupported(),
        rx_ctx: unsupported(),
        rx_size_left: Some(size_left::<E, true>),
        tx_size_left: Some(size_left::<E, false>),
    };

    fn new(shared: Arc<Shared<E>>, defaults: [Flags; 2]) -> (fid_ep, Self) {
        let (msg, rma, tagged) = match !E::IS_NATIVE && shared.settings.flavor.has_shm() {
            true => (message::ops::<E, true>(), rma::ops::<E, true>(), tagged::ops::<E, true>()),
            false => (message::ops::<E, false>(), rma::ops::<E, false>(), tagged::ops::<E, false>()),
        };
        let fid = fid_ep {
            fid: fid::default(),
            ops: table(Self::OPS),
            cm: table(connection::ops::<E>()),
            msg: table(msg),
            rma: table(rma),
            tagged: table(tagged),
            atomic: table(atomic::ops::<E>()),
            collective: table(collective::ops::<E>()),
        };
        (fid, Self { endpoint: shared.endpoint.clone(), defaults: defaults.map(|flags| flags.bits().into()), shared })
    }

    /// What it takes to read and write the endpoint's addresses.
    pub fn spelling(&self) -> (Format, &Settings) {
        (self.shared.format, &self.shared.settings)
    }

    pub fn offers(&self, caps: Flags) -> bool {
        self.shared.offer.caps.contains(caps)
    }

    pub fn destination(&self) -> Option<Address> {
        self.shared.destination
    }

    #[inline(always)]
    pub fn defaults(&self, side: Side) -> Flags {
        Flags::from_bits_retain(self.defaults[side as usize].load(Relaxed))
    }
}

pub fn binding(other: Foreign) -> Result<Binding> {
    let shared = other.get::<EndpointObject<SharedContext>>().map(|object| &object.endpoint);
    (other.get::<QueueObject>().map(|object| Binding::Queue(object.queue.clone())))
        .or_else(|| other.get::<CounterObject>().map(|object| Binding::Counter(object.0.clone())))
        .or_else(|| other.get::<EventsObject>().map(|object| Binding::Events(object.queue.clone())))
        .or_else(|| {
            other.get::<AddressesObject>().map(|it| Binding::Addresses(it.addresses.clone(), it.domain.clone()))
        })
        .or_else(|| other.get::<SharedTransmits>().map(|object| Binding::SharedTransmits(object.0.clone())))
        .or_else(|| shared.map(|it| Binding::SharedReceives(it.receives.clone(), it.domain.clone())))
        .or_else(|| other.get::<EndpointObject<Native>>()?.endpoint.context.clone().map(Binding::DeviceReceives))
        .ok_or_else(|| {
            refuse!(
                INVALID,
                "an endpoint can only be bound to this provider's queues, counters, address vectors and shared contexts"
            )
        })
}

impl<E: Endpoint> Object for EndpointObject<E> {
    type Fid = fid_ep;
    const CLASS: u32 = sys::FI_CLASS_EP;

    fn bind(&self, other: Foreign, flags: Flags) -> Result {
        match &self.shared.context {
            Some(context) => context.bind(binding(other)?, flags),
            None => self.endpoint.bind(binding(other)?, flags),
        }
    }

    fn users(&self) -> Option<&'static str> {
        self.endpoint.users()
    }

    unsafe fn control(&self, own: *mut sys::fid, command: u32, argument: *mut c_void) -> Result {
        // SAFETY: the two commands that use this take flags.
        let bits = || unsafe { required_mut(argument.cast::<u64>(), "fi_control's argument") };
        match command {
            sys::FI_ENABLE => return self.endpoint.enable(),
            sys::FI_GETOPSFLAG => {
                let (side, _) = side_and_flags::<E>(*bits()? & (Flags::SEND | Flags::RECV).bits())?;
                *bits()? = self.defaults(side).bits();
            }
            sys::FI_SETOPSFLAG => {
                let (side, flags) = side_and_flags::<E>(*bits()?)?;
                self.defaults[side as usize].store(flags.bits(), Relaxed);
            }
            // SAFETY: the caller's promise.
            sys::FI_ALIAS => unsafe {
                let alias = required(argument.cast::<fi_alias>(), "fi_control's argument")?;
                let (side, flags) = side_and_flags::<E>(alias.flags)?;
                let mut defaults = [Side::Transmit, Side::Receive].map(|side| self.defaults(side));
                defaults[side as usize] = flags;
                object::open(alias.fid.cast(), (*own).context, || Ok(Self::new(self.shared.clone(), defaults)))?;
            },
            _ => return Err(Error::NOT_IMPLEMENTED),
        }
        Ok(())
    }

    fn extension(&self, name: &CStr) -> Option<*const c_void> {
        extension::find::<E>(name)
    }
}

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
        let (domain, info) = (object::get::<DomainObject>(domain), info::read(info)?);
        let opening = Opening::new(domain, &info, out, context)?;
        if domain.port.is_some() && info.endpoint.kind != EndpointKind::Rdm {
            return native::open(domain, &info, opening);
        }
        let mut setup = setup(domain, &info, &opening.offer)?;
        match info.endpoint.kind {
            EndpointKind::Rdm | EndpointKind::Dgram => opening.finish(Reliable::open(domain.domain.clone(), setup)?),
            EndpointKind::Msg => {
                let request = passive::inherit(info.handle, &mut setup.source)?;
                opening.finish(Connected::over_shared_memory(&domain.domain, setup, request)?)
            }
        }
    })
}

/// All of a new endpoint's object but the endpoint.
#[derive(Clone)]
pub struct Opening {
    pub format: Format,
    pub settings: Arc<Settings>,
    pub offer: Info,
    pub out: *mut *mut fid_ep,
    pub context: *mut c_void,
    destination: Option<Address>,
    defaults: [Flags; 2],
}

impl Opening {
    pub fn new(domain: &DomainObject, info: &Info, out: *mut *mut fid_ep, context: *mut c_void) -> Result<Self> {
        if out.is_null() {
            return Err(refuse!(INVALID, "the place for the new endpoint is a null pointer"));
        }
        let (format, settings) = (domain.info.format, domain.domain.settings.clone());
        let offer = crate::info::offer(info.endpoint.kind, &settings, domain.port.as_ref())?;
        let (destination, defaults) = (info.destination, Default::default());
        let mut opening = Self { format, settings, offer, out, context, destination, defaults };
        opening.set_defaults(Side::Transmit, info.transmit.op_flags.bits())?;
        opening.set_defaults(Side::Receive, info.receive.op_flags.bits()).map(|()| opening)
    }

    pub fn set_defaults(&mut self, side: Side, op_flags: u64) -> Result {
        let allowed = DEFAULTS[side as usize] | self.offer.caps & Flags::TRIGGER;
        arguments::flags(op_flags, allowed, "op_flags").map(|flags| self.defaults[side as usize] = flags)
    }

    /// # Safety
    /// `out` is null or writable.
    pub unsafe fn finish<E: Endpoint>(self, endpoint: E) -> Result<c_int> {
        // SAFETY: the caller's promise.
        unsafe { self.finish_context(Arc::new(endpoint), None) }
    }

    /// # Safety
    /// As for [`Self::finish`].
    pub unsafe fn finish_context<E: Endpoint>(self, endpoint: Arc<E>, own: Option<endpoint::Context>) -> Result<c_int> {
        let Self { format, settings, destination, offer, defaults, out, context } = self;
        let connection = endpoint.connection();
        let shared = Arc::new(Shared { endpoint, context: own, format, settings, destination, offer });
        // SAFETY: the caller's promise.
        let fid = unsafe { object::open(out, context, || Ok(EndpointObject::new(shared, defaults))).map(|_| *out) }?;
        connection.inspect(|connection| connection.identify(Subject { fid: fid as usize, context: context as usize }));
        Ok(0)
    }
}

pub fn setup(domain: &DomainObject, info: &Info, offer: &Info) -> Result<Setup> {
    let size = |side: &Context, limit| match side.size {
        0 => Ok(limits::DEFAULT_QUEUE_SIZE.min(limit)),
        size if size <= limit => Ok(size),
        size => Err(refuse!(INVALID, "a queue of {size} operations was asked for, and the limit is {limit}")),
    };
    let (settings, caps) = (&domain.domain.settings, info.caps | info.receive.caps);
    let config = Config {
        transmit_size: size(&info.transmit, offer.transmit.size)?,
        receive_size: size(&info.receive, offer.receive.size)?,
        order: info.transmit.order,
        directed: caps.contains(Flags::DIRECTED_RECV),
        with_source: caps.contains(Flags::SOURCE),
        source_errors: caps.contains(Flags::SOURCE | Flags::SOURCE_ERR),
        unexpected_budget: settings.unexpected_budget,
    };
    let unnamed = Address { local: 0, ..domain.info.source.unwrap_or_default() };
    let unnamed = Address { socket: unnamed.socket.map(|socket| (socket.ip(), 0).into()), ..unnamed };
    let source = Address { place: host::place(settings.socket_dir.as_deref()), ..info.source.unwrap_or(unnamed) };
    let (port, wants_port) = (domain.port.clone(), domain.info.format.is_socket());
    let largest = offer.endpoint.max_msg_size;
    Ok(Setup {
        config,
        largest,
        port,
        source,
        wants_port,
        is_context: false,
        has_events: caps.contains(Flags::RMA_EVENT),
    })
}

unsafe extern "C" fn cancel<E: Endpoint>(ep: *mut fid, context: *mut c_void) -> isize {
    guard(|| {
        // SAFETY: the table's contract.
        unsafe { object::get::<EndpointObject<E>>(ep) }.endpoint.cancel(context as u64);
        Ok(0)
    })
}

unsafe extern "C" fn size_left<E: Endpoint, const RECEIVE: bool>(ep: *mut fid_ep) -> isize {
    let side = if RECEIVE { Side::Receive } else { Side::Transmit };
    // SAFETY: the table's contract.
    guard(|| unsafe { object::get::<EndpointObject<E>>(ep) }.endpoint.room(side).map(|room| room as isize))
}

unsafe extern "C" fn getopt<E: Endpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    to: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the table's contract.
    guard(|| unsafe {
        let object = object::get::<EndpointObject<E>>(ep);
        let value = match (level as u32, option as u32) {
            (sys::FI_OPT_ENDPOINT, sys::FI_OPT_MIN_MULTI_RECV) => object.endpoint.min_multi_recv(None),
            (sys::FI_OPT_ENDPOINT, sys::FI_OPT_CM_DATA_SIZE) => {
                object.endpoint.connection().ok_or(Error::NO_OPTION)?.data_size()
            }
            (sys::FI_OPT_ENDPOINT, option) => object.shared.limit(option).ok_or(Error::NO_OPTION)?,
            _ => return Err(Error::NO_OPTION),
        };
        address::copy_out(&value.to_ne_bytes(), to, len).map(|()| 0)
    })
}

unsafe extern "C" fn setopt<E: Endpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    from: *const c_void,
    len: usize,
) -> c_int {
    guard(|| {
        // SAFETY: the table's contract.
        let (object, bytes) =
            unsafe { (object::get::<EndpointObject<E>>(ep), array(from.cast::<u8>(), len, "the value")?) };
        let size =
            || bytes.try_into().map(usize::from_ne_bytes).map_err(|_| refuse!(INVALID, "the option takes a size_t"));
        match (option as u32, object.shared.limit(option as u32)) {
            _ if level as u32 != sys::FI_OPT_ENDPOINT => return Err(Error::NO_OPTION),
            (sys::FI_OPT_MIN_MULTI_RECV, _) => drop(object.endpoint.min_multi_recv(Some(size()?))),
            // There is no device memory, so no CUDA call is ever made.
            (compat::FI_OPT_CUDA_API_PERMITTED, _) => {}
            (compat::FI_OPT_SHARED_MEMORY_PERMITTED, _) if bytes == [0] && object.shared.settings.flavor.has_shm() => {
                return Err(refuse!(NOT_SUPPORTED, "shared memory cannot be turned off; use the provider weft_verbs"));
            }
            (compat::FI_OPT_SHARED_MEMORY_PERMITTED, _) => {}
            (_, Some(limit)) if size()? > limit => return Err(refuse!(INVALID, "option {option} is at most {limit}")),
            (_, Some(_)) => {}
            (_, None) => return Err(Error::NO_OPTION),
        }
        Ok(0)
    })
}
