//! Endpoints that are a queue pair of an RDMA device, with no engine: `FI_EP_MSG`, `FI_EP_DGRAM`, and the shared
//! receive contexts of the first.

mod msg;
mod post;
mod shared;
mod work;

use std::{
    collections::VecDeque,
    sync::{Arc, Once},
};

pub use msg::connection;
pub use post::{Descriptors, has_atomic};
pub use shared::DeviceReceives;
use work::{NativeQueuePair, SendQueue, WorkQueues};

use super::{
    base::{ActiveEndpoint, Lifecycle, Polled, Setup, Waiters, wake_all},
    bindings::Bindings,
};
use crate::{
    base::{Address, EndpointKind, Error, Flags, Result, refuse, refuse_if},
    domain::{AddressVector, Domain, QueueHead, Side},
    engine::{Reporter, Stats},
    info::Info,
    mem::Entries,
    os::poller::Source,
    transport::verbs::{
        device::{
            CompletionChannel, DatagramQueuePair, Depths, DeviceCompletionQueue, ProtectionDomain, Queues, warned,
        },
        directory::Directory,
    },
};

pub type NativeEndpoint = ActiveEndpoint<NativeState>;

/// What one operation may be.
#[derive(Clone, Copy)]
pub struct OperationLimits {
    caps: Flags,
    largest: usize,
    inject_size: usize,
    vectors: usize,
    has_data: bool,
}

impl OperationLimits {
    pub fn of(offer: &Info) -> Self {
        Self {
            caps: offer.caps,
            largest: offer.endpoint.max_msg_size,
            inject_size: offer.transmit.inject_size,
            vectors: offer.transmit.iov_limit,
            has_data: offer.domain.cq_data_size > 0,
        }
    }
}

/// All that is under the lock of a [`NativeEndpoint`].
pub struct NativeState {
    /// None until there is a queue pair. A MSG endpoint gets its own when it is enabled, and so knows what it shares.
    work: Option<WorkQueues>,
    /// For each side, whether operations may be posted.
    ready: [bool; 2],
    enabled: bool,
    limits: OperationLimits,
    report: Reporter,
    stats: Stats,
    shared: Option<Arc<DeviceReceives>>,
    addresses: Option<Arc<AddressVector>>,
    waiters: Waiters,
    protection: Arc<ProtectionDomain>,
}

impl NativeState {
    fn check_ready(&self, side: Side) -> Result {
        match self.ready[side as usize] {
            true => Ok(()),
            false if !self.enabled => Err(refuse!(FI_EOPBADSTATE, "the endpoint is not enabled; call fi_enable first")),
            false => Err(refuse!(FI_ENOCQ, "the endpoint has nowhere to report {side:?} operations")),
        }
    }

    /// Says whether anything has ended.
    #[inline]
    fn progress(&mut self) -> bool {
        self.directory().into_iter().for_each(Directory::serve_if_due);
        let found = self.work.as_mut().is_some_and(|work| work.reap(&mut self.report));
        if found {
            wake_all(&self.waiters);
        }
        found
    }

    #[inline]
    fn directory(&mut self) -> Option<&mut Directory> {
        if let NativeQueuePair::Datagram(directory) = &mut self.work.as_mut()?.pair { Some(directory) } else { None }
    }

    /// How many more operations are sure to be accepted.
    pub fn room(&self, side: Side) -> Result<usize> {
        self.check_ready(side)?;
        Ok(match (side, &self.shared, &self.work) {
            (Side::Receive, Some(shared), _) => shared.room(),
            (Side::Receive, _, Some(work)) => work.receive_size - work.receives.len(),
            (Side::Transmit, _, Some(work)) => work.sends.room(),
            _ => 0,
        })
    }

    /// Binds a shared receive context.
    pub fn share(&mut self, receives: &Arc<DeviceReceives>) -> Result {
        if !Arc::ptr_eq(&receives.protection, &self.protection) {
            return Err(refuse!(FI_EDOMAIN, "an endpoint can only be bound to objects of its own domain"));
        } else if self.work.is_some() || self.shared.is_some() {
            return Err(refuse!(
                FI_EINVAL,
                "a device's shared receive context is bound once, to endpoints of type FI_EP_MSG"
            ));
        }
        self.shared = Some(receives.clone());
        Ok(())
    }
}

/// A queue of fixed size, which warns the first time that one of its kind is full.
#[derive(Clone, Copy)]
enum DeviceQueue {
    Sends,
    Receives,
    SharedReceives,
}

impl DeviceQueue {
    #[cold]
    #[inline(never)]
    fn full(self) -> Error {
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

impl NativeEndpoint {
    #[inline(never)]
    pub(super) fn open(
        domain: &Arc<Domain>,
        protection: &Arc<ProtectionDomain>,
        setup: Setup,
        limits: OperationLimits,
    ) -> Result<Arc<Self>> {
        let (report, stats, waiters, protection) =
            (Reporter::default(), Stats::default(), Vec::new(), protection.clone());
        let (work, shared, addresses, ready, enabled) = Default::default();
        let state = NativeState { work, ready, enabled, limits, report, stats, shared, addresses, waiters, protection };
        let endpoint = Self::new(domain, setup, Box::new(state));
        if endpoint.setup.config.kind == EndpointKind::Dgram {
            endpoint.create_queue_pair(|queues, depths| {
                let port = queues.domain.port().clone();
                let queue_pair = DatagramQueuePair::new(queues, depths).map_err(warned)?;
                let directory =
                    Directory::new(&endpoint.setup.settings(domain), &port, queue_pair, endpoint.setup.source)?;
                Ok(NativeQueuePair::Datagram(Box::new(directory)))
            })?;
        }
        Ok(endpoint)
    }

    /// Gives it a queue pair if it has none, with a completion queue that has room for all its work.
    fn create_queue_pair(&self, make: impl FnOnce(Queues, Depths) -> Result<NativeQueuePair>) -> Result {
        let (config, is_datagram) = (&self.setup.config, self.setup.config.kind == EndpointKind::Dgram);
        self.try_control(|state| {
            if state.work.is_some() {
                return Ok(());
            }
            let (port, shared, vectors) = (state.protection.port(), state.shared.clone(), state.limits.vectors as u32);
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
                receive_elements: vectors + if is_datagram { 2 } else { 0 },
                inline: state.limits.inject_size as u32,
            };
            let (pair, sends) = (make(queues, depths)?, SendQueue::new(config.transmit_size, is_datagram));
            state.limits.inject_size =
                state.limits.inject_size.min(pair.queue_pair().map_or(0, |pair| pair.inline_size()));
            let receives = VecDeque::with_capacity(receive_size);
            state.work =
                Some(WorkQueues { pair, sends, receives, receive_size, shared, sink: None, completions, channel });
            Ok(())
        })
    }
}

impl Polled for NativeState {
    fn report(&mut self) -> &mut Reporter {
        &mut self.report
    }

    #[inline]
    fn read(&mut self, side: Side, entries: &mut Entries) -> QueueHead {
        if entries.room() == 0 || self.report.queue(side).len() < entries.room() {
            self.progress();
        }
        self.report.queue(side).read(entries)
    }

    fn progress_ready(&mut self) {
        self.directory().into_iter().for_each(Directory::serve);
        self.progress();
    }

    fn arm(&mut self, side: Option<Side>) -> bool {
        let armed = self.work.as_ref().is_none_or(|work| work.arm().is_ok());
        armed && !self.progress() && side.is_none_or(|side| self.report.queue(side).is_empty())
    }

    fn sources(&self) -> impl Iterator<Item = Source> {
        self.work.iter().flat_map(WorkQueues::descriptors).map(Source::from)
    }

    fn change_waiters<R>(&mut self, change: impl FnOnce(&mut Waiters) -> R) -> R {
        change(&mut self.waiters)
    }

    fn check_late_counter(&self, counted: Flags) -> Result {
        refuse_if!(
            counted.intersects(Side::Transmit.operations()) && self.work.as_ref().is_some_and(WorkQueues::has_sends),
            FI_EOPBADSTATE,
            "the device will not report the transmits that are posted; bind their counter before the first"
        );
        Ok(())
    }

    fn forget_addresses(&mut self, indices: &[u64]) {
        let is_idle = self.work.as_ref().is_none_or(|work| work.sends.is_empty());
        self.directory().into_iter().for_each(|directory| directory.forget(indices, is_idle));
    }
}

impl Lifecycle for NativeState {
    fn address(&self, setup: &Setup) -> Address {
        match self.work.as_ref().map(|work| &work.pair) {
            Some(NativeQueuePair::Datagram(directory)) => directory.name(setup.wants_port),
            _ => setup.source,
        }
    }

    /// The name of a MSG endpoint is its connection's.
    fn rename(&mut self, _: &NativeEndpoint, name: Address) -> Result {
        self.directory().ok_or(Error::FI_EOPBADSTATE)?.rename(name)
    }

    fn is_enabled(&self) -> bool {
        self.enabled
    }

    fn start(&mut self, _: &Arc<NativeEndpoint>, bindings: &Bindings) -> Result {
        self.ready = Side::BOTH.map(|side| self.report.is_bound(side));
        (self.enabled, self.addresses) = (true, bindings.addresses.clone());
        Ok(())
    }

    /// A shared receive that a message has taken can be reported by no other endpoint.
    fn stop(endpoint: &NativeEndpoint) {
        endpoint.while_closing(|state| {
            if state.shared.is_some() {
                state.work.iter().for_each(|work| work.pair.fail());
                state.progress();
            }
        });
    }

    fn stats(&self) -> &Stats {
        &self.stats
    }
}
