//! An endpoint's part in a group. Until the join has ended, reads of the event queue drive the endpoint.

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    base::{Polled, closed},
    engine_endpoint::EngineEndpoint,
};
use crate::{
    base::{Result, address::stable_hash, refuse},
    domain::{AddressVector, Event, EventQueue, Pollable, Side, Subject, Waiter},
    sys,
};

pub struct Group {
    /// What `fi_mc_addr` gives, once the join has begun.
    address: OnceLock<u64>,
    endpoint: Weak<EngineEndpoint>,
    events: Arc<EventQueue>,
    joining: AtomicBool,
    subject: OnceLock<Subject>,
}

impl Group {
    pub fn new(endpoint: &Arc<EngineEndpoint>, addresses: &Arc<AddressVector>) -> Result<Arc<Self>> {
        let bindings = endpoint.bindings.lock().clone();
        if !bindings.addresses.as_ref().is_some_and(|own| Arc::ptr_eq(own, addresses)) {
            return Err(refuse!(FI_EINVAL, "the set belongs to another address vector than the endpoint's"));
        }
        let events = bindings.events.ok_or_else(|| refuse!(FI_ENOEQ, "a join needs an event queue"))?;
        let (endpoint, joining) = (Arc::downgrade(endpoint), AtomicBool::new(false));
        let (address, subject) = Default::default();
        Ok(Arc::new(Self { address, endpoint, events, joining, subject }))
    }

    /// Starts the join, and gives the group's address.
    pub fn join(self: &Arc<Self>, addresses: &AddressVector, members: Vec<u64>, subject: Subject) -> Result<u64> {
        let endpoint = self.endpoint.upgrade().ok_or_else(closed)?;
        let names = members.iter().map(|&member| Ok(addresses.get(member)?.address)).collect::<Result<Vec<_>>>()?;
        let own = endpoint.name().identity(addresses.here);
        let rank = names.iter().position(|name| name.identity(addresses.here) == own);
        // Members spell each other's hosts differently, but agree on the port or else the shared-memory name.
        let numbers = names.iter().map(|name| match name.socket.map_or(0, |socket| socket.port()) {
            0 => name.local,
            port => port.into(),
        });
        let fingerprint = stable_hash(&numbers.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
        let (events, subject) = (self.events.clone(), *self.subject.get_or_init(|| subject));
        let announce = Box::new(move |outcome: Result| {
            let entry = [subject.fid as u64, subject.context as u64, 0].map(u64::to_ne_bytes).concat();
            let bytes = outcome.map_or(Vec::new(), |()| entry);
            let (kind, failure) = (sys::FI_JOIN_COMPLETE, outcome.err());
            events.push(Event { kind, bytes, subject, failure, ..Event::default() });
        });
        let address = endpoint.control_scheduled(|scheduled, engine| {
            engine.check_enabled(Side::Transmit)?;
            scheduled.collectives.join(engine, (members, rank), fingerprint, announce)
        });
        let address = address.ok_or_else(closed)??;
        self.address.get_or_init(|| address);
        self.joining.store(true, Relaxed);
        self.events.progress_set.join(&(self.clone() as _), None);
        Ok(address)
    }

    fn parts(&self) -> Option<(Arc<EngineEndpoint>, u64)> {
        Some((self.endpoint.upgrade().filter(|endpoint| !endpoint.is_inherited())?, *self.address.get()?))
    }

    pub fn has_operations(&self) -> bool {
        self.parts().is_some_and(|(endpoint, address)| {
            endpoint.control_scheduled(|scheduled, _| scheduled.collectives.has_operations(address)) == Some(true)
        })
    }

    pub fn close(self: &Arc<Self>) {
        self.events.progress_set.leave(&(self.clone() as _));
        if let Some((endpoint, address)) = self.parts() {
            endpoint.control_scheduled(|scheduled, _| scheduled.collectives.leave(address));
        }
        self.subject.get().inspect(|&&subject| self.events.forget(subject));
    }
}

/// Reads of an event queue are control calls, which may come from any thread.
impl Pollable for Group {
    fn progress(&self) {
        let Some((endpoint, address)) = self.parts().filter(|_| self.joining.load(Relaxed)) else { return };
        let joining = endpoint.control_scheduled(|scheduled, engine| {
            engine.progress_thoroughly();
            scheduled.advance(engine);
            scheduled.collectives.is_joining(address)
        }) == Some(true);
        if !joining {
            self.events.progress_set.waiter.iter().for_each(|waiter| self.detach(waiter));
        }
        self.joining.store(joining, Relaxed);
    }

    fn progress_ready(&self) {
        self.progress();
    }

    fn arm(&self, _: Option<Side>) -> bool {
        let (Some((endpoint, _)), Some(waiter)) = (self.parts(), &self.events.progress_set.waiter) else { return true };
        !self.joining.load(Relaxed) || {
            // Attached anew each time, since the end of another join detaches the endpoint.
            endpoint.attach(waiter, None);
            endpoint.control(|state| state.arm(None)) != Some(false)
        }
    }

    fn detach(&self, waiter: &Arc<Waiter>) {
        if let Some(endpoint) = self.endpoint.upgrade().filter(|_| self.joining.load(Relaxed)) {
            endpoint.detach(waiter);
            // Another join may be asleep.
            waiter.wake();
        }
    }
}
