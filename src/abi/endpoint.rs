//! Endpoints as objects: their tables, binding, default flags and aliases.

use std::{
    ffi::{CStr, c_void},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    address_vector::AddressesObject,
    arguments::{self, required, required_mut},
    atomic, collective,
    completion_queue::QueueObject,
    connection,
    contexts::SharedTransmits,
    counter::CounterObject,
    event_queue::EventsObject,
    extension,
    handles::Lease,
    message,
    object::{self, Foreign, Object, table},
    options::{self, Sizes},
    rma, tagged,
};
use crate::{
    base::{Address, Error, Flags, Format, Order, Result, Settings, refuse},
    domain::{NO_ADDRESS, Side},
    endpoint::{self, Binding, Endpoint, Native, SharedContext},
    info::Info,
    sys::{self, fi_alias, fid, fid_ep},
};

/// What an endpoint and its aliases share. The last of them closes it.
pub struct Shared<E: Endpoint> {
    pub endpoint: Arc<E>,
    /// Makes it one side of the endpoint, which its scalable endpoint closes.
    pub context: Option<endpoint::Context>,
    pub format: Format,
    pub settings: Arc<Settings>,
    pub destination: Option<Address>,
    /// Its kind at its limits.
    pub offer: Arc<Info>,
    /// The capabilities that it was opened with.
    pub caps: Flags,
    pub sizes: Sizes,
    /// Only if it was opened for a connection request.
    pub _request: Option<Lease>,
    /// For a shared receive context, the order that its endpoints have to keep.
    pub order: Order,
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
    /// Those of tagged receives, which have `FI_MULTI_RECV` only with `FI_TAGGED_MULTI_RECV`.
    tagged_defaults: AtomicU64,
    /// For untagged and for tagged receives: `FI_ADDR_UNSPEC`, which has all bits set, if they are not directed, or 0.
    ignored_sources: [u64; 2],
    shared: Arc<Shared<E>>,
}

pub const DEFAULTS: [Flags; 2] = [Flags::TRANSMIT_DEFAULTS, Flags::RECEIVE_DEFAULTS];

/// Splits the argument of `FI_SETOPSFLAG` or `fi_ep_alias`.
fn side_and_flags<E: Endpoint>(bits: u64) -> Result<(Side, Flags)> {
    let side = match Flags::from_bits_retain(bits) & (Flags::SEND | Flags::RECV) {
        Flags::SEND => Side::Transmit,
        Flags::RECV => Side::Receive,
        _ => return Err(refuse!(FI_EINVAL, "the flags have to name either FI_TRANSMIT or FI_RECV")),
    };
    let allowed = DEFAULTS[side as usize] | E::TRIGGER;
    Ok((side, arguments::flags(bits, allowed | Flags::SEND | Flags::RECV, "op_flags")? & allowed))
}

impl<E: Endpoint> EndpointObject<E> {
    pub fn new(shared: Arc<Shared<E>>, defaults: [Flags; 2]) -> (fid_ep, Self) {
        let (msg, rma, tagged) = match !E::IS_NATIVE && shared.settings.profile.has_shm {
            true => (message::ops::<E, true>(), rma::ops::<E, true>(), tagged::ops::<E, true>()),
            false => (message::ops::<E, false>(), rma::ops::<E, false>(), tagged::ops::<E, false>()),
        };
        let fid = fid_ep {
            fid: fid::default(),
            ops: table(options::ops::<E>()),
            cm: table(connection::ops::<E>()),
            msg: table(msg),
            rma: table(rma),
            tagged: table(tagged),
            atomic: table(atomic::ops::<E>()),
            collective: table(collective::ops::<E>()),
        };
        let (caps, endpoint) = (shared.caps, shared.endpoint.clone());
        // Beside FI_TAGGED_DIRECTED_RECV, FI_EXACT_DIRECTED_RECV is only a modifier.
        let untagged = caps.contains(Flags::DIRECTED_RECV) || caps & Flags::DIRECTED == Flags::EXACT_DIRECTED_RECV;
        let ignored_sources = [untagged, caps.intersects(Flags::DIRECTED)].map(|is| if is { 0 } else { NO_ADDRESS });
        let object =
            Self { endpoint, defaults: Default::default(), tagged_defaults: 0.into(), ignored_sources, shared };
        Side::BOTH.into_iter().for_each(|side| object.set_defaults(side, defaults[side as usize]));
        (fid, object)
    }

    fn set_defaults(&self, side: Side, mut flags: Flags) {
        self.defaults[side as usize].store(flags.bits(), Relaxed);
        if side == Side::Receive {
            if !self.shared.caps.contains(Flags::TAGGED_MULTI_RECV) {
                flags -= Flags::MULTI_RECV;
            }
            self.tagged_defaults.store(flags.bits(), Relaxed);
        }
    }

    pub fn sizes(&self) -> &Sizes {
        &self.shared.sizes
    }

    /// What it takes to read and write the endpoint's addresses.
    pub fn spelling(&self) -> (Format, &Settings) {
        (self.shared.format, &self.shared.settings)
    }

    pub fn offer(&self) -> &Info {
        &self.shared.offer
    }

    pub fn destination(&self) -> Option<Address> {
        self.shared.destination
    }

    #[inline(always)]
    pub fn defaults(&self, side: Side) -> Flags {
        Flags::from_bits_retain(self.defaults[side as usize].load(Relaxed))
    }

    #[inline(always)]
    pub fn tagged_defaults(&self) -> Flags {
        Flags::from_bits_retain(self.tagged_defaults.load(Relaxed))
    }

    /// The bits to set in a receive's source address.
    #[inline(always)]
    pub fn ignored_source(&self, tagged: bool) -> u64 {
        self.ignored_sources[usize::from(tagged)]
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
        .or_else(|| other.get::<SharedTransmits>().map(|object| Binding::SharedTransmits(object.context.clone())))
        .or_else(|| shared.map(|it| Binding::SharedReceives(it.receives.clone(), it.domain.clone())))
        .or_else(|| other.get::<EndpointObject<Native>>()?.endpoint.context.clone().map(Binding::DeviceReceives))
        .ok_or_else(|| {
            refuse!(
                FI_EINVAL,
                "an endpoint can only be bound to this provider's queues, counters, address vectors and shared contexts"
            )
        })
}

impl<E: Endpoint> Object for EndpointObject<E> {
    type Fid = fid_ep;
    const CLASS: u32 = sys::FI_CLASS_EP;

    fn disown(&self) {
        self.endpoint.disown();
    }

    fn bind(&self, other: Foreign, flags: Flags) -> Result {
        match &self.shared.context {
            Some(context) => context.bind(binding(other)?, flags),
            None => self.endpoint.bind(binding(other)?, flags),
        }?;
        if let Some(transmits) = other.get::<SharedTransmits>() {
            self.endpoint.require(transmits.order, transmits.size);
        } else if let Some(receives) = other.get::<EndpointObject<SharedContext>>() {
            self.endpoint.require(receives.shared.order, 0);
        }
        Ok(())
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
                self.set_defaults(side, flags);
            }
            // SAFETY: the caller's promise.
            sys::FI_ALIAS => unsafe {
                let alias = required(argument.cast::<fi_alias>(), "fi_control's argument")?;
                let (side, flags) = side_and_flags::<E>(alias.flags)?;
                let mut defaults = [Side::Transmit, Side::Receive].map(|side| self.defaults(side));
                defaults[side as usize] = flags;
                object::open(alias.fid.cast(), (*own).context, || Ok(Self::new(self.shared.clone(), defaults)))?;
            },
            _ => return Err(Error::FI_ENOSYS),
        }
        Ok(())
    }

    fn extension(&self, name: &CStr) -> Option<*const c_void> {
        extension::find::<E>(name)
    }
}
