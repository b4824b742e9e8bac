//! An endpoint of any kind, as the C tables see it. Each method finds the part that does the job, or refuses the call
//! for a kind that has none. The data calls here are the general path, which is compiled once.

use std::sync::Arc;

use super::{
    base::Lifecycle,
    bindings::Binding,
    connection::{MsgConnection, PEER},
    engine_endpoint::EngineEndpoint,
    native::{Descriptors, NativeEndpoint, has_atomic},
    scalable::{ScalableContext, ScalableEndpoint},
    shared::{ReceiveContext, SharedQueue},
    triggered::{Post, Trigger},
};
use crate::{
    base::{
        Address, Error, Flags, Order, Result, Settings,
        limits::{ATOMIC_SIZE, MESSAGE_SIZE},
        quirks, refuse,
    },
    domain::{NO_ADDRESS, Side},
    engine::{FlushKind, Receive, Transmit},
    mem::atomic::Atomic,
};

/// What does an endpoint's data calls.
#[derive(Clone)]
pub(super) enum Backend {
    Engine(Arc<EngineEndpoint>),
    Native(Arc<NativeEndpoint>),
    ReceiveContext(Arc<ReceiveContext>),
}

/// What an `fid_ep` stands for. Aliases have clones of it, and the last of them calls [`Self::close`].
#[derive(Clone)]
pub struct Endpoint {
    pub(super) backend: Backend,
    /// Only `FI_EP_MSG` has one. It says when the backend may transmit, and has the endpoint's name and event queue.
    pub connection: Option<Arc<MsgConnection>>,
    /// Makes it one side of the backend, which its scalable endpoint closes.
    context: Option<Arc<ScalableContext>>,
}

/// Runs the work on either kind of active endpoint. For a shared receive context it gives `$otherwise`.
macro_rules! on_active {
    ($endpoint:expr, |$active:ident| $work:expr, $otherwise:expr) => {
        match &$endpoint.backend {
            Backend::Engine($active) => $work,
            Backend::Native($active) => $work,
            Backend::ReceiveContext(_) => $otherwise,
        }
    };
}

#[cold]
fn only_receives() -> Error {
    refuse!(FI_ENOSYS, "a shared receive context only takes receives; make this call on one of its endpoints")
}

/// The most elements in one atomic operation, if a native endpoint or an engine has that operation.
pub(super) fn atomic_limit(atomic: Atomic, is_native: bool) -> Option<usize> {
    if is_native { has_atomic(atomic).then_some(1) } else { Some(Endpoint::most_elements(atomic)) }
}

/// What kind of endpoint it is.
impl Endpoint {
    pub(super) fn new(backend: Backend, connection: Option<Arc<MsgConnection>>) -> Self {
        Self { backend, connection, context: None }
    }

    /// The endpoint at each index of a scalable one. They are closed with that.
    pub fn all_of(scalable: &ScalableEndpoint) -> Vec<Self> {
        scalable.endpoints.iter().map(|active| Self::new(Backend::Engine(active.clone()), None)).collect()
    }

    /// Opens a transmit or receive context, which keeps `order` and has room for `size` operations.
    pub fn context_of(
        scalable: &Arc<ScalableEndpoint>,
        side: Side,
        index: usize,
        order: Order,
        size: usize,
    ) -> Result<Self> {
        let context = Arc::new(scalable.context(side, index)?);
        context.endpoint().require(order, side.of(size, 0));
        Ok(Self { backend: Backend::Engine(context.endpoint().clone()), connection: None, context: Some(context) })
    }

    fn engine(&self) -> Option<&Arc<EngineEndpoint>> {
        if let Backend::Engine(active) = &self.backend { Some(active) } else { None }
    }

    pub fn receives_only(&self) -> bool {
        matches!(self.backend, Backend::ReceiveContext(_))
    }

    /// Whether descriptors are needed, or can spare the endpoint a registration.
    #[inline]
    pub fn takes_descriptors(&self) -> bool {
        let domain = match &self.backend {
            Backend::Engine(active) => &active.domain,
            Backend::Native(_) => return true,
            Backend::ReceiveContext(context) => &context.domain,
        };
        self.needs_descriptors() || domain.device_regions().is_some_and(|regions| regions.terms.is_allocated)
    }

    /// Whether the device works on the application's buffers themselves, and so needs their regions' descriptors.
    #[inline]
    pub fn needs_descriptors(&self) -> bool {
        match &self.backend {
            Backend::Engine(_) => false,
            Backend::Native(_) => true,
            Backend::ReceiveContext(context) => matches!(context.queue, SharedQueue::Device(_)),
        }
    }

    /// The length with which `fi_recv` posts a buffer that is null.
    pub fn null_receive_len(&self, len: usize) -> usize {
        if self.engine().is_some() && self.connection.is_none() { len } else { quirks::receive_len(true, len) }
    }

    /// `FI_TRIGGER`, if it has [`Self::defer`].
    #[inline]
    pub fn trigger_flag(&self) -> Flags {
        self.engine().map_or(Flags::empty(), |_| Flags::TRIGGER)
    }

    /// What runs its collective operations. Only `FI_EP_RDM` has them, and not in the contexts of a scalable endpoint.
    pub fn collectives(&self) -> Option<&Arc<EngineEndpoint>> {
        let is_plain = |active: &&Arc<EngineEndpoint>| !active.setup.is_context && active.setup.largest == MESSAGE_SIZE;
        self.engine().filter(is_plain).filter(|_| self.connection.is_none())
    }

    /// The most elements that any endpoint takes in one atomic operation.
    pub fn most_elements(atomic: Atomic) -> usize {
        ATOMIC_SIZE / atomic.operand_len(atomic.size()).max(atomic.size())
    }

    /// The most elements that this one takes, if it has the operation.
    pub fn atomic_limit(&self, atomic: Atomic) -> Option<usize> {
        atomic_limit(atomic, self.needs_descriptors())
    }

    /// `FI_OPT_MAX_ATOMIC_SIZE`.
    pub fn atomic_size(&self) -> usize {
        if self.needs_descriptors() { size_of::<u64>() } else { ATOMIC_SIZE }
    }

    /// Answers `FI_OPT_SHARED_MEMORY_PERMITTED` set to false.
    pub fn forbid_shared_memory(&self, settings: &Settings) -> Result {
        if !self.needs_descriptors() && settings.has_shm() {
            return Err(refuse!(FI_ENOPROTOOPT, "shared memory is turned off only by the parameter transports"));
        }
        Ok(())
    }

    fn receive_context(&self) -> Option<&ReceiveContext> {
        if let Backend::ReceiveContext(context) = &self.backend { Some(context) } else { None }
    }
}

/// Data calls.
impl Endpoint {
    /// Lets a transmit operation through only on a connection that is up, and addresses it to the peer.
    #[inline(always)]
    fn direct(&self, destination: &mut u64) -> Result {
        if let Some(connection) = &self.connection {
            connection.check_up()?;
            *destination = PEER;
        }
        Ok(())
    }

    #[inline]
    pub fn transmit(&self, request: &mut Transmit, descriptors: &Descriptors) -> Result {
        self.direct(&mut request.envelope.destination)?;
        match &self.backend {
            Backend::Engine(active) => active.transmit(request),
            Backend::Native(active) => active.try_data(|state| state.transmit(request, descriptors)),
            Backend::ReceiveContext(_) => Err(only_receives()),
        }
    }

    /// After a connection's end, a receive takes a message that had arrived, or is cancelled.
    #[inline]
    pub fn receive(&self, request: &mut Receive, descriptors: &Descriptors) -> Result {
        match &self.backend {
            Backend::Engine(active) => {
                self.connection.iter().for_each(|_| request.source = NO_ADDRESS);
                active.try_data(|state| state.engine.receive(request))?;
                if self.connection.as_deref().is_some_and(MsgConnection::has_ended) {
                    active.cancel(request.context);
                }
                Ok(())
            }
            Backend::Native(active) => active.try_data(|state| state.receive(request, descriptors)),
            Backend::ReceiveContext(context) => context.receive(request, descriptors),
        }
    }

    /// Keeps an operation with `FI_TRIGGER` until its counter releases it.
    pub fn defer(&self, mut post: Post, trigger: Trigger) -> Result {
        let active = self.engine().ok_or(Error::FI_ENOSYS)?;
        if let Post::Transmit(request) = &mut post {
            self.direct(&mut request.envelope.destination)?;
        }
        active.defer(post, trigger)
    }

    pub fn cancel(&self, context: u64) -> Result {
        match (self.engine(), self.receive_context().map(|context| &context.queue)) {
            (Some(active), _) => active.cancel(context),
            (_, Some(SharedQueue::Engine(receives))) => receives.cancel(context),
            _ => return Err(refuse!(FI_ENOSYS, "a device cannot take a request back; use fi_shutdown or fi_close")),
        }
        Ok(())
    }

    pub fn flush(&self, mut destination: u64, kind: FlushKind, context: u64) -> Result {
        self.direct(&mut destination)?;
        let cause = "a flush needs an endpoint that transmits, and on an RDMA device one of type FI_EP_RDM";
        self.engine().ok_or_else(|| refuse!(FI_EOPNOTSUPP, "{cause}"))?.flush(destination, kind, context)
    }

    /// How many more operations are sure to be accepted.
    pub fn room(&self, side: Side) -> Result<usize> {
        match &self.backend {
            Backend::Engine(active) => active.try_data(|state| state.engine.room(side)),
            Backend::Native(active) => active.try_data(|state| state.room(side)),
            Backend::ReceiveContext(context) if side == Side::Receive => Ok(context.room()),
            Backend::ReceiveContext(_) => Err(only_receives()),
        }
    }
}

/// Control calls.
impl Endpoint {
    pub fn bind(&self, binding: Binding, flags: Flags) -> Result {
        match (&binding, &self.connection, &self.backend) {
            (Binding::Events(events), Some(connection), _) => return connection.bind(events),
            (Binding::Addresses(..), Some(_), _) => return quirks::BIND_UNUSED_ADDRESS_VECTOR,
            // A read of the event queue, which no threading level covers, may end operations.
            (Binding::Counter(counter), Some(_), _) => counter.expect_threads(),
            (Binding::SharedTransmits(_) | Binding::SharedReceives(..), _, Backend::Native(_)) => {
                return Err(cannot_share());
            }
            _ => {}
        }
        let transmits = if let Binding::SharedTransmits(context) = &binding { Some(context.clone()) } else { None };
        match &self.context {
            Some(context) => context.bind(binding, flags),
            None => on_active!(self, |active| active.bind(binding, flags), Err(only_receives())),
        }?;
        self.engine().zip(transmits).inspect(|(active, context)| active.require(context.order, context.size));
        Ok(())
    }

    /// Binds it to a shared receive context.
    pub fn share_receives(&self, other: &Self, flags: Flags) -> Result {
        let context = other.receive_context().ok_or_else(cannot_share)?;
        match (&context.queue, &self.backend) {
            (SharedQueue::Engine(receives), _) => {
                self.bind(Binding::SharedReceives(receives.clone(), context.domain.clone()), flags)?;
                self.engine().inspect(|active| active.require(context.order, 0));
                Ok(())
            }
            (SharedQueue::Device(receives), Backend::Native(active)) => active.binding(|state| state.share(receives)),
            (SharedQueue::Device(_), _) => Err(cannot_share()),
        }
    }

    /// A shared receive context takes receives from the start.
    pub fn enable(&self) -> Result {
        match &self.connection {
            Some(connection) => connection.enable(),
            None => on_active!(self, |active| active.enable(), Ok(())),
        }
    }

    /// What still uses it, if it cannot be closed.
    pub fn users(&self) -> Option<&'static str> {
        self.receive_context().is_some_and(ReceiveContext::is_bound).then_some("the endpoints that are bound to it")
    }

    /// Lets go of all that it is bound to. Its operations are dropped silently.
    pub fn close(&self) {
        let close_backend = || on_active!(self, |active| active.close(), ());
        match &self.connection {
            Some(connection) => connection.close(close_backend),
            None if self.context.is_none() => close_backend(),
            None => {}
        }
    }

    /// Stands for the close in a forked child that cannot take its copy apart. It takes no lock.
    pub fn disown(&self) {
        on_active!(self, |active| active.disown(), ());
    }

    pub fn name(&self) -> Address {
        match &self.connection {
            Some(connection) => connection.name(),
            None => on_active!(self, |active| active.name(), Address::default()),
        }
    }

    pub fn rename(&self, name: Address) -> Result {
        match &self.connection {
            Some(connection) => connection.rename(name),
            None => on_active!(self, |active| active.rename(name), Err(only_receives())),
        }
    }

    /// Reads `FI_OPT_MIN_MULTI_RECV`, after setting it if a value is given. A device has no `FI_MULTI_RECV`.
    pub fn min_multi_recv(&self, value: Option<usize>) -> usize {
        match (self.engine(), self.receive_context().map(|context| &context.queue)) {
            (Some(active), _) => active.min_multi_recv(value),
            (_, Some(SharedQueue::Engine(receives))) => receives.min_multi_recv(value),
            _ => 0,
        }
    }

    /// The messages and bytes on a path, by its place in `Path::NAMES`.
    pub fn path_counts(&self, path: usize) -> (u64, u64) {
        on_active!(self, |active| active.control(|state| state.stats().path(path)), None).unwrap_or_default()
    }
}

fn cannot_share() -> Error {
    refuse!(FI_EINVAL, "an endpoint can only be bound to a shared context, of a kind that its type and device can use")
}
