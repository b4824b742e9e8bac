//! Endpoints as objects: their tables, binding, default flags and aliases.

use std::{
    ffi::{c_int, c_void},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{
    address,
    address_vector::AddressesObject,
    arguments::{self, required, required_mut},
    atomic, collective,
    completion_queue::QueueObject,
    connection,
    counter::CounterObject,
    event_queue::EventsObject,
    extension,
    handles::RequestHandle,
    message,
    object::{self, Foreign, Object, table, unsupported},
    options, rma, tagged,
};
use crate::{
    base::{Address, Error, Flags, Format, Result, Settings, refuse},
    domain::{NO_ADDRESS, Side, Subject},
    endpoint::{Binding, Endpoint, EngineTier, NativeTier, NoTier, QuickTier, TransmitContext},
    info::Info,
    sys::{self, compat, fi_alias, fid, fid_ep, fid_stx},
};

const SIZE_OPTIONS: usize = (compat::FI_OPT_INJECT_ATOMIC_SIZE - compat::FI_OPT_MAX_MSG_SIZE + 1) as usize;

/// The values that the options `FI_OPT_MAX_MSG_SIZE` to `FI_OPT_INJECT_ATOMIC_SIZE` have been set to. Each is the
/// application's promise to stay within it, so no transfer is checked against it.
#[derive(Default)]
pub struct SizeOptions(pub Box<Mutex<[Option<usize>; SIZE_OPTIONS]>>);

impl Clone for SizeOptions {
    fn clone(&self) -> Self {
        Self(Box::new(Mutex::new(*self.0.lock())))
    }
}

/// What the C side remembers of the `fi_info` that an endpoint was opened with.
#[derive(Clone)]
pub struct EndpointAttributes {
    pub format: Format,
    pub settings: Arc<Settings>,
    /// Its type at its limits.
    pub offer: Arc<Info>,
    /// The capabilities that bear on receives.
    pub caps: Flags,
    pub sizes: SizeOptions,
    pub destination: Option<Address>,
    /// The `op_flags` that each side starts with.
    pub defaults: [Flags; 2],
}

impl EndpointAttributes {
    pub fn set_defaults(&mut self, side: Side, op_flags: u64) -> Result {
        let allowed = DEFAULTS[side as usize] | self.offer.caps & Flags::TRIGGER;
        arguments::flags(op_flags, allowed, "op_flags").map(|flags| self.defaults[side as usize] = flags)
    }

    /// # Safety
    /// As for [`address::copy_out`].
    pub unsafe fn copy_name(&self, name: &Address, to: *mut c_void, len: *mut usize) -> Result<c_int> {
        // SAFETY: `copy_out` asks the same of the two pointers.
        unsafe { address::copy_out(&address::encode(self.format, name, self.settings.profile), to, len) }.map(|()| 0)
    }
}

/// What an endpoint and its aliases share. The last of them closes it.
pub struct OpenEndpoint {
    pub endpoint: Endpoint,
    pub attributes: EndpointAttributes,
    /// Only if it was opened for a connection request.
    pub request: Option<RequestHandle>,
}

impl OpenEndpoint {
    /// Gives it to the application as an object of the `class`.
    ///
    /// # Safety
    /// `out` is null or writable.
    #[inline(never)]
    pub unsafe fn publish(self, class: u32, out: *mut *mut fid_ep, context: *mut c_void) -> Result<c_int> {
        let (connection, defaults) = (self.endpoint.connection.clone(), self.attributes.defaults);
        self.request.iter().zip(&connection).for_each(|(request, connection)| request.assign(connection));
        // SAFETY: `open` asks the same of `out`, and has put the new object there when it succeeds.
        let fid = unsafe {
            object::open(out, context, || Ok(EndpointObject::new(Arc::new(self), defaults)))?;
            (**out).fid.fclass = class as usize;
            *out
        };
        connection.inspect(|connection| connection.identify(Subject { fid: fid as usize, context: context as usize }));
        Ok(0)
    }
}

impl Drop for OpenEndpoint {
    fn drop(&mut self) {
        self.endpoint.close();
    }
}

/// Defines tables for the endpoints that lack their calls, or have few of them: every slot gives `-FI_ENOSYS`.
macro_rules! refusing_tables {
    ($($name:ident: $table:ident { $($slot:ident)* })*) => {$(
        pub const $name: sys::$table = sys::$table { size: size_of::<sys::$table>(), $($slot: unsupported()),* };
    )*};
}

refusing_tables! {
    NO_CALLS: fi_ops_ep { cancel getopt setopt tx_ctx rx_ctx rx_size_left tx_size_left }
    NO_CM: fi_ops_cm { setname getname getpeer connect listen accept reject shutdown join }
    NO_MSG: fi_ops_msg { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    NO_TAGGED: fi_ops_tagged { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    NO_RMA: fi_ops_rma { read readv readmsg write writev writemsg inject writedata injectdata }
    NO_ATOMIC: fi_ops_atomic {
        write writev writemsg inject readwrite readwritev readwritemsg compwrite compwritev compwritemsg
        writevalid readwritevalid compwritevalid
    }
    NO_COLLECTIVE: fi_ops_collective {
        barrier broadcast alltoall allreduce allgather reduce_scatter reduce scatter gather msg barrier2
    }
}

/// The `fid` of an endpoint that takes no data call.
pub fn without_data_calls(ops: &'static sys::fi_ops_ep, cm: &'static sys::fi_ops_cm) -> fid_ep {
    let (msg, rma, tagged) = (table(&NO_MSG), table(&NO_RMA), table(&NO_TAGGED));
    let (atomic, collective) = (table(&NO_ATOMIC), table(&NO_COLLECTIVE));
    fid_ep { fid: fid::default(), ops: table(ops), cm: table(cm), msg, rma, tagged, atomic, collective }
}

/// An endpoint or a scalable endpoint, as the calls for its name and its options see it.
pub trait Endpoints: Object {
    /// One, or one for each index of a scalable endpoint.
    fn endpoints(&self) -> &[Endpoint];
    fn attributes(&self) -> &EndpointAttributes;
}

/// The value behind the `fid` of an endpoint, an alias, a context or a shared receive context. It has at hand all that a
/// data call reads on its way in.
pub struct EndpointObject {
    pub endpoint: Endpoint,
    /// The `op_flags` of each side.
    defaults: [AtomicU64; 2],
    /// Those of tagged receives, which have `FI_MULTI_RECV` only with `FI_TAGGED_MULTI_RECV`.
    tagged_defaults: AtomicU64,
    /// For untagged and for tagged receives: `FI_ADDR_UNSPEC`, which has all bits set, if they are not directed, or 0.
    ignored_sources: [u64; 2],
    shared: Arc<OpenEndpoint>,
}

const DEFAULTS: [Flags; 2] = [Flags::TRANSMIT_DEFAULTS, Flags::RECEIVE_DEFAULTS];

/// Splits the argument of `FI_SETOPSFLAG` or `fi_ep_alias`.
fn side_and_flags(endpoint: &Endpoint, bits: u64) -> Result<(Side, Flags)> {
    let side = match Flags::from_bits_retain(bits) & (Flags::SEND | Flags::RECV) {
        Flags::SEND => Side::Transmit,
        Flags::RECV => Side::Receive,
        _ => return Err(refuse!(FI_EINVAL, "the flags have to name either FI_TRANSMIT or FI_RECV")),
    };
    let allowed = DEFAULTS[side as usize] | endpoint.trigger_flag();
    Ok((side, arguments::flags(bits, allowed | Flags::SEND | Flags::RECV, "op_flags")? & allowed))
}

/// The quick tier of untagged messages is `M`, and that of tagged ones, RMA and atomics is `O`. Both have to serve the endpoint.
fn tables<M: QuickTier, O: QuickTier>(endpoint: &Endpoint) -> fid_ep {
    assert!(M::serves(endpoint) && O::serves(endpoint));
    let mut fid = without_data_calls(&options::OPS, &connection::OPS);
    (fid.msg, fid.tagged) = (table(message::ops::<M>()), table(tagged::ops::<O>()));
    if !endpoint.receives_only() {
        (fid.rma, fid.atomic) = (table(rma::ops::<O>()), table(atomic::ops::<O>()));
    }
    if endpoint.collectives().is_some() {
        fid.collective = table(&collective::OPS);
    }
    fid
}

impl EndpointObject {
    fn new(shared: Arc<OpenEndpoint>, defaults: [Flags; 2]) -> (fid_ep, Self) {
        let (caps, endpoint) = (shared.attributes.caps, shared.endpoint.clone());
        let fid = match &endpoint {
            it if EngineTier::<false>::serves(it) => tables::<EngineTier<false>, EngineTier<false>>(it),
            it if EngineTier::<true>::serves(it) => tables::<EngineTier<true>, EngineTier<true>>(it),
            it if NativeTier::serves(it) => tables::<NativeTier, NoTier>(it),
            it => tables::<NoTier, NoTier>(it),
        };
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
            if !self.shared.attributes.caps.contains(Flags::TAGGED_MULTI_RECV) {
                flags -= Flags::MULTI_RECV;
            }
            self.tagged_defaults.store(flags.bits(), Relaxed);
        }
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

impl Endpoints for EndpointObject {
    fn endpoints(&self) -> &[Endpoint] {
        std::slice::from_ref(&self.endpoint)
    }

    fn attributes(&self) -> &EndpointAttributes {
        &self.shared.attributes
    }
}

pub struct TransmitContextObject(pub Arc<TransmitContext>);

impl Object for TransmitContextObject {
    type Fid = fid_stx;
    const CLASS: u32 = sys::FI_CLASS_STX_CTX;

    fn users(&self) -> Option<&'static str> {
        (Arc::strong_count(&self.0) > 1).then_some("the endpoints that are bound to it")
    }
}

pub fn binding(other: Foreign) -> Result<Binding> {
    (other.get::<QueueObject>().map(|object| Binding::Queue(object.queue.clone())))
        .or_else(|| other.get::<CounterObject>().map(|object| Binding::Counter(object.0.clone())))
        .or_else(|| other.get::<EventsObject>().map(|object| Binding::Events(object.queue.clone())))
        .or_else(|| other.get().map(|it: &AddressesObject| Binding::Addresses(it.addresses.clone(), it.domain.clone())))
        .or_else(|| other.get::<TransmitContextObject>().map(|object| Binding::SharedTransmits(object.0.clone())))
        .ok_or_else(|| {
            refuse!(
                FI_EINVAL,
                "an endpoint can only be bound to this provider's queues, counters, address vectors and shared contexts"
            )
        })
}

impl Object for EndpointObject {
    type Fid = fid_ep;
    const CLASS: u32 = sys::FI_CLASS_EP;
    const EXTENSION: Option<(&[u8], *const c_void)> = Some((sys::FI_WEFT_OPS_V1, table(&extension::OPS).cast()));

    fn disown(&self) {
        self.endpoint.disown();
    }

    fn bind(&self, other: Foreign, flags: Flags) -> Result {
        match other.get::<Self>() {
            Some(context) => self.endpoint.share_receives(&context.endpoint, flags),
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
                let (side, _) = side_and_flags(&self.endpoint, *bits()? & (Flags::SEND | Flags::RECV).bits())?;
                *bits()? = self.defaults(side).bits();
            }
            sys::FI_SETOPSFLAG => {
                let (side, flags) = side_and_flags(&self.endpoint, *bits()?)?;
                self.set_defaults(side, flags);
            }
            // SAFETY: this command takes an `fi_alias`, whose `fid` is a place to write, and `own` is this object.
            sys::FI_ALIAS => unsafe {
                let alias = required(argument.cast::<fi_alias>(), "fi_control's argument")?;
                let (side, flags) = side_and_flags(&self.endpoint, alias.flags)?;
                let mut defaults = [Side::Transmit, Side::Receive].map(|side| self.defaults(side));
                defaults[side as usize] = flags;
                object::open(alias.fid.cast(), (*own).context, || Ok(Self::new(self.shared.clone(), defaults)))?;
            },
            _ => return Err(Error::FI_ENOSYS),
        }
        Ok(())
    }
}
