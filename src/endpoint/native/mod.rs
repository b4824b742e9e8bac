//! Endpoints that are a queue pair of an RDMA device, with no engine: `FI_EP_MSG`, `FI_EP_DGRAM`, and the shared
//! receive contexts of the first.

mod carrier;
mod post;
mod shared;
mod work;

use std::{
    collections::VecDeque,
    sync::{Arc, Once},
};

use parking_lot::Mutex;
pub use post::{Bounds, Descriptors, has_atomic};
pub use shared::DeviceReceives;
use work::{Pair, Sends, Work};

use super::{Binding, Endpoint, FlushKind, Receive, Setup, Transmit, bindings::Bindings};
use crate::{
    base::{Address, Error, Flags, Result, refuse},
    domain::{AddressVector, Domain, Failure, Pollable, QueueHead, Side, Waiter},
    engine::{Reporter, Stats},
    mem::{Entries, Guard, Lock},
    os::fork::Owner,
    transport::verbs::{
        device::{
            CompletionChannel, DatagramQueuePair, Depths, DeviceCompletionQueue, ProtectionDomain, Queues, warned,
        },
        directory::Directory,
    },
};

struct State {
    /// None until there is a queue pair, and in a shared receive context.
    work: Option<Work>,
    /// For each side, whether operations may be posted.
    ready: [bool; 2],
    enabled: bool,
    bounds: Bounds,
    report: Reporter,
    stats: Stats,
    shared: Option<Arc<DeviceReceives>>,
    addresses: Option<Arc<AddressVector>>,
    waiters: Vec<Arc<Waiter>>,
    protection: Arc<ProtectionDomain>,
}

impl State {
    fn check_ready(&self, side: Side) -> Result {
        match self.ready[side as usize] {
            true => Ok(()),
            false if !self.enabled => Err(refuse!(FI_EOPBADSTATE, "the endpoint is not enabled; call fi_enable first")),
            false => Err(refuse!(FI_ENOCQ, "the endpoint has nowhere to report {side:?} operations")),
        }
    }

    fn wake_waiters(&self) {
        self.waiters.iter().for_each(|waiter| waiter.wake());
    }

    /// Says whether anything has ended.
    #[inline]
    fn progress(&mut self) -> bool {
        self.directory().into_iter().for_each(Directory::serve_if_due);
        let found = self.work.as_mut().is_some_and(|work| work.reap(&mut self.report));
        if found {
            self.wake_waiters();
        }
        found
    }

    #[inline]
    fn directory(&mut self) -> Option<&mut Directory> {
        if let Pair::Datagram(directory) = &mut self.work.as_mut()?.pair { Some(directory) } else { None }
    }
}

/// Stops the device, and leaves the endpoint as one that has no queue pair.
impl crate::mem::Poison for State {
    fn poison(&mut self) {
        if let Some(work) = self.work.take() {
            _ = work.pair.queue_pair().fail();
            self.waiters.iter().for_each(|waiter| work.descriptors().for_each(|descriptor| waiter.remove(descriptor)));
        }
        self.ready = [false; 2];
    }
}

pub struct Native {
    state: Lock<State>,
    bindings: Mutex<Bindings>,
    setup: Setup,
    is_datagram: bool,
    /// The queue that a shared receive context stands for.
    pub context: Option<Arc<DeviceReceives>>,
    domain: Arc<Domain>,
    owner: Owner,
}

/// A queue of fixed size, which warns the first time that one of its kind is full.
#[derive(Clone, Copy)]
enum Ceiling {
    Sends,
    Receives,
    SharedReceives,
}

impl Ceiling {
    #[cold]
    #[inline(never)]
    fn reach(self) -> Error {
        static WARNED: [Once; 3] = [const { Once::new() }; 3];
        let (queue, name) = match self {
            Self::Sends => ("transmit queue", "tx_attr.size"),
            Self::Receives => ("receive queue", "rx_attr.size"),
            Self::SharedReceives => ("shared receive context", "its rx_attr.size"),
        };
        WARNED[self as usize].call_once(|| {
            log::warn!("a device's {queue} is full, at {name}; further operations get -FI_EAGAIN until some complete");
        });
        Error::FI_EAGAIN
    }
}

impl Native {
    /// The state, for a queue or a counter. `None` in a forked child that has closed it, whose device is its parent's.
    #[inline(always)]
    fn driven(&self) -> Option<Guard<'_, State>> {
        self.state.data_if_serial().or_else(|| (!self.owner.is_inherited()).then(|| self.state.data()))
    }

    /// One that has no queue pair yet.
    pub fn new(domain: &Arc<Domain>, protection: &Arc<ProtectionDomain>, setup: Setup, bounds: Bounds) -> Self {
        let state = State {
            work: None,
            ready: [false; 2],
            enabled: false,
            bounds,
            report: Reporter::default(),
            stats: Stats::default(),
            shared: None,
            addresses: None,
            waiters: Vec::new(),
            protection: protection.clone(),
        };
        let (state, bindings) = (Lock::new(domain.threading, state), Mutex::default());
        Self {
            state,
            bindings,
            setup,
            is_datagram: false,
            context: None,
            domain: domain.clone(),
            owner: Owner::current(),
        }
    }

    pub fn for_datagrams(mut self) -> Result<Self> {
        self.is_datagram = true;
        self.equip(|queues, depths| {
            let port = queues.domain.port().clone();
            let queue_pair = DatagramQueuePair::new(queues, depths).map_err(warned)?;
            let directory = Directory::new(&self.domain.settings, &port, queue_pair, self.setup.source)?;
            Ok(Pair::Datagram(Box::new(directory)))
        })?;
        Ok(self)
    }

    pub fn for_shared_receives(mut self) -> Result<Self> {
        let mut state = self.state.control();
        self.context = Some(DeviceReceives::new(&state.protection, self.setup.config.receive_size)?);
        (state.shared, state.enabled, state.ready) = (self.context.clone(), true, [false, true]);
        drop(state);
        Ok(self)
    }

    /// Gives it a queue pair, with a completion queue that has room for all its work.
    fn equip(&self, make: impl FnOnce(Queues, Depths) -> Result<Pair>) -> Result {
        let (state, config) = (&mut *self.state.control(), &self.setup.config);
        if state.work.is_some() {
            return Ok(());
        }
        let (port, shared, vectors) = (state.protection.port(), state.shared.clone(), state.bounds.vectors as u32);
        let receive_size = if shared.is_some() { 0 } else { config.receive_size };
        let depth = config.transmit_size + shared.as_ref().map_or(receive_size, |shared| shared.size);
        let channel = CompletionChannel::new(port).map_err(warned)?;
        let completions = DeviceCompletionQueue::new(port, depth, Some(&channel)).map_err(warned)?;
        let queues = Queues {
            domain: state.protection.clone(),
            send_completions: completions.clone(),
            receive_completions: completions.clone(),
            shared_receives: shared.as_ref().map(|shared| shared.queue.clone()),
        };
        let depths = Depths {
            sends: config.transmit_size as u32,
            receives: receive_size as u32,
            send_elements: vectors,
            receive_elements: vectors + if self.is_datagram { 2 } else { 0 },
            inline: state.bounds.inject_size as u32,
        };
        let (pair, sends) = (make(queues, depths)?, Sends::new(config.transmit_size, self.is_datagram));
        state.bounds.inject_size = state.bounds.inject_size.min(pair.queue_pair().inline_size());
        let receives = VecDeque::with_capacity(receive_size);
        state.work = Some(Work { pair, sends, receives, receive_size, shared, sink: None, completions, channel });
        Ok(())
    }
}

impl Endpoint for Native {
    const IS_NATIVE: bool = true;
    const TAKES_NULL: bool = true;

    fn transmit(&self, request: &Transmit) -> Result {
        self.transmit_described(request, &Descriptors::NONE, false)
    }

    fn receive(&self, request: &Receive) -> Result {
        self.receive_described(request, &Descriptors::NONE, false)
    }

    #[inline(always)]
    fn transmit_described(&self, request: &Transmit, descriptors: &Descriptors, quick: bool) -> Result {
        if !quick {
            return self.state.data().transmit(request, descriptors);
        }
        let Some(mut state) = self.state.data_if_serial() else { return Err(Error::FI_EAGAIN) };
        if !request.envelope.flags.contains(Flags::REPORTABLE) {
            return state.send_quickly(request, descriptors).ok_or(Error::FI_EAGAIN);
        }
        state.send_plainly(request, descriptors).unwrap_or(Err(Error::FI_EAGAIN))
    }

    #[inline(always)]
    fn receive_described(&self, request: &Receive, descriptors: &Descriptors, quick: bool) -> Result {
        if !quick {
            return self.state.data().receive(request, descriptors);
        }
        let Some(mut state) = self.state.data_if_serial() else { return Err(Error::FI_EAGAIN) };
        state.receive_quickly(request, descriptors).ok_or(Error::FI_EAGAIN)
    }

    /// A device cannot give a request back, so `fi_cancel` is refused before it gets here.
    fn cancel(&self, _: u64) {}

    fn flush(&self, _: u64, _: FlushKind, _: u64) -> Result {
        Err(refuse!(FI_EOPNOTSUPP, "on an RDMA device only endpoints of type FI_EP_RDM can flush"))
    }

    fn room(&self, side: Side) -> Result<usize> {
        let state = self.state.data();
        state.check_ready(side)?;
        Ok(match (side, &state.shared, &state.work) {
            (Side::Receive, Some(shared), _) => shared.room(),
            (Side::Receive, _, Some(work)) => work.receive_size - work.receives.len(),
            (Side::Transmit, _, Some(work)) => work.sends.room(),
            _ => 0,
        })
    }

    fn bind(&self, binding: Binding, flags: Flags) -> Result {
        let (mut bindings, state) = (self.bindings.lock(), &mut *self.state.control());
        match binding {
            _ if state.enabled => Err(refuse!(FI_EOPBADSTATE, "nothing can be bound to an endpoint that is enabled")),
            Binding::SharedTransmits(_) | Binding::SharedReceives(..) => {
                Err(refuse!(FI_EINVAL, "an endpoint of this type and device cannot use that shared context"))
            }
            Binding::DeviceReceives(shared) if !Arc::ptr_eq(&shared.protection, &state.protection) => {
                Err(refuse!(FI_EDOMAIN, "an endpoint can only be bound to objects of its own domain"))
            }
            Binding::DeviceReceives(shared) if state.work.is_none() && state.shared.is_none() => {
                state.shared = Some(shared);
                Ok(())
            }
            other => bindings.add(&self.domain, &mut state.report, other, flags),
        }
    }

    fn enable(self: &Arc<Self>) -> Result {
        let (bindings, member) = (self.bindings.lock(), self.clone() as Arc<dyn Pollable>);
        if self.state.control().enabled {
            return Ok(());
        }
        bindings.check(self.is_datagram)?;
        bindings.join(&self.domain, &member, || {
            let state = &mut *self.state.control();
            state.ready = Side::BOTH.map(|side| state.report.is_bound(side));
            (state.enabled, state.addresses) = (true, bindings.addresses.clone());
            Ok(())
        })
    }

    fn users(&self) -> Option<&'static str> {
        // The context's own state has the queue too.
        self.context
            .as_ref()
            .filter(|shared| Arc::strong_count(shared) > 2)
            .map(|_| "the endpoints that are bound to it")
    }

    fn close(self: &Arc<Self>) {
        let (bindings, member) = (std::mem::take(&mut *self.bindings.lock()), self.clone() as Arc<dyn Pollable>);
        bindings.leave(&member);
        self.domain.remove_endpoint(&member);
        let name = self.name();
        let mut state = self.state.control();
        // A shared receive that a message has taken can be reported by no other endpoint.
        if state.shared.is_some() {
            state.work.iter().for_each(|work| _ = work.pair.queue_pair().fail());
            state.progress();
        }
        if self.domain.settings.stats && state.work.is_some() {
            state.stats.print(self.domain.settings.profile, name);
        }
        (state.work, state.shared) = (None, None);
        let leftovers = bindings.leftovers(&mut state.report);
        drop(state);
        leftovers.into_iter().for_each(|(queue, completions)| queue.inherit(completions));
    }

    fn disown(&self) {
        self.state.bar_serial_path();
    }

    fn name(&self) -> Address {
        self.state.control().directory().map_or(self.setup.source, |directory| directory.name(self.setup.wants_port))
    }

    fn rename(&self, name: Address) -> Result {
        let mut state = self.state.control();
        let is_open = !state.enabled;
        let directory = state.directory().filter(|_| is_open);
        directory.ok_or_else(|| refuse!(FI_EOPBADSTATE, "an endpoint keeps its name once it is enabled"))?.rename(name)
    }

    fn min_multi_recv(&self, _: Option<usize>) -> usize {
        0
    }

    fn path_counts(&self, path: usize) -> (u64, u64) {
        self.state.control().stats.path(path)
    }
}

impl Pollable for Native {
    fn read(&self, side: Side, entries: &mut Entries) -> QueueHead {
        let Some(mut state) = self.driven() else { return QueueHead::Nothing };
        if state.report.queue(side).len() < entries.room().max(1) {
            state.progress();
        }
        state.report.queue(side).read(entries)
    }

    fn take_failure(&self, side: Side) -> Option<Failure> {
        self.driven()?.report.queue(side).take_failure()
    }

    fn progress(&self) {
        if let Some(mut state) = self.driven() {
            state.progress();
        }
    }

    fn progress_ready(&self) {
        let mut state = self.state.data();
        state.directory().into_iter().for_each(Directory::serve);
        state.progress();
    }

    fn arm(&self, side: Option<Side>) -> bool {
        let mut state = self.state.data();
        let armed = state.work.as_ref().is_none_or(|work| work.arm().is_ok());
        armed && !state.progress() && side.is_none_or(|side| state.report.queue(side).is_empty())
    }

    fn attach(&self, waiter: &Arc<Waiter>, _: Option<Side>) -> Result {
        let mut state = self.state.control();
        if !state.waiters.iter().any(|other| Arc::ptr_eq(other, waiter)) {
            state.work.iter().flat_map(Work::descriptors).try_for_each(|descriptor| waiter.add(descriptor))?;
            state.waiters.push(waiter.clone());
        }
        Ok(())
    }

    fn detach(&self, waiter: &Arc<Waiter>) {
        let mut state = self.state.control();
        state.waiters.retain(|other| !Arc::ptr_eq(other, waiter));
        state.work.iter().flat_map(Work::descriptors).for_each(|descriptor| waiter.remove(descriptor));
    }

    fn forget_addresses(&self, indices: &[u64]) {
        let mut state = self.state.control();
        let is_idle = state.work.as_ref().is_none_or(|work| work.sends.is_empty());
        state.directory().into_iter().for_each(|directory| directory.forget(indices, is_idle));
    }
}
