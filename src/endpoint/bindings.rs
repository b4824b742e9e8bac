//! The objects that an endpoint is bound to, and joining and leaving them.

use std::sync::Arc;

use crate::{
    base::{Flags, Order, Result, refuse},
    domain::{AddressVector, CompletionQueue, Completions, Counter, Domain, EventQueue, Pollable, ProgressSet, Side},
    engine::{Counted, Reporter, SharedReceives},
};

/// A shared transmit context. An endpoint's queue takes memory only while it is in use, so there is nothing to share.
pub struct TransmitContext {
    pub domain: Arc<Domain>,
    /// What each endpoint that is bound to it has at least.
    pub order: Order,
    pub size: usize,
}

/// An object that `fi_ep_bind` is given. Those that do not know their domain come with it.
#[derive(Clone)]
pub enum Binding {
    Addresses(Arc<AddressVector>, Arc<Domain>),
    Queue(Arc<CompletionQueue>),
    Counter(Arc<Counter>),
    Events(Arc<EventQueue>),
    SharedTransmits(Arc<TransmitContext>),
    SharedReceives(Arc<SharedReceives>, Arc<Domain>),
}

impl Binding {
    /// See `base::quirks`.
    pub fn may_follow_enable(&self) -> bool {
        matches!(self, Self::Counter(_) | Self::SharedTransmits(_))
    }
}

const SIDES: [(Side, Flags); 2] = [(Side::Transmit, Flags::SEND), (Side::Receive, Flags::RECV)];

/// All that one endpoint is bound to. Its lock comes before the endpoint's own.
#[derive(Clone, Default)]
pub struct Bindings {
    pub addresses: Option<Arc<AddressVector>>,
    pub events: Option<Arc<EventQueue>>,
    pub receives: Option<Arc<SharedReceives>>,
    transmits: Option<Arc<TransmitContext>>,
    queues: [Option<Arc<CompletionQueue>>; 2],
    counters: Vec<Arc<Counter>>,
}

impl Bindings {
    /// Changes nothing if it fails.
    pub fn add(&mut self, domain: &Arc<Domain>, report: &mut Reporter, binding: Binding, flags: Flags) -> Result {
        let (its_domain, allowed) = match &binding {
            Binding::Addresses(_, domain) => (domain, Flags::all()),
            Binding::SharedTransmits(transmits) => (&transmits.domain, Flags::SEND),
            Binding::SharedReceives(_, domain) => (domain, Flags::RECV),
            Binding::Events(_) => (domain, Flags::all()),
            Binding::Queue(queue) => (&queue.domain, Flags::SEND | Flags::RECV | Flags::SELECTIVE_COMPLETION),
            Binding::Counter(counter) => (&counter.domain, Counted::ALL.iter().map(|counted| counted.1).collect()),
        };
        if !Arc::ptr_eq(its_domain, domain) {
            return Err(refuse!(FI_EDOMAIN, "an endpoint can only be bound to objects of its own domain"));
        } else if !allowed.contains(flags) {
            let others = (flags - allowed).bits();
            return Err(refuse!(FI_EBADFLAGS, "fi_ep_bind does not take the flags {others:#x} here"));
        }
        let taken = || Err(refuse!(FI_EINVAL, "the endpoint is already bound to such an object"));
        match binding {
            Binding::Addresses(..) if self.addresses.is_some() => return taken(),
            Binding::Addresses(addresses, _) => self.addresses = Some(addresses),
            Binding::Events(events) => self.events = Some(events),
            Binding::SharedTransmits(_) if self.transmits.is_some() => return taken(),
            Binding::SharedTransmits(transmits) => self.transmits = Some(transmits),
            Binding::SharedReceives(..) if self.receives.is_some() => return taken(),
            Binding::SharedReceives(receives, _) => self.receives = Some(receives),
            Binding::Queue(_) if !flags.intersects(Flags::SEND | Flags::RECV) => {
                return Err(refuse!(FI_EBADFLAGS, "a completion queue is bound for FI_TRANSMIT, FI_RECV or both"));
            }
            Binding::Queue(queue) => {
                let sides = SIDES.into_iter().filter(|side| flags.contains(side.1)).map(|side| side.0);
                if sides.clone().any(|side| report.has_queue(side)) {
                    return taken();
                }
                for side in sides {
                    self.queues[side as usize] = Some(queue.clone());
                    let joined =
                        self.queues.iter().all(|other| other.as_ref().is_some_and(|other| Arc::ptr_eq(other, &queue)));
                    report.bind_queue(side, flags.contains(Flags::SELECTIVE_COMPLETION), joined);
                }
            }
            Binding::Counter(counter) => {
                let kinds = Counted::ALL.into_iter().filter(|kind| flags.contains(kind.1)).map(|kind| kind.0);
                if kinds.clone().any(|kind| report.counter(kind).is_some()) {
                    return taken();
                }
                kinds.for_each(|kind| *report.counter(kind) = Some(counter.clone()));
                self.counters.push(counter);
            }
        }
        Ok(())
    }

    /// Lets go of a side's queue and counters, and gives the queue with its unread completions.
    pub fn remove(&mut self, report: &mut Reporter, side: Side) -> Option<(Arc<CompletionQueue>, Completions)> {
        for (kind, _) in Counted::ALL.into_iter().filter(|kind| side.operations().contains(kind.1)) {
            *report.counter(kind) = None;
        }
        self.counters = Counted::ALL.into_iter().filter_map(|(kind, _)| report.counter(kind).clone()).collect();
        self.queues[side as usize].take().map(|queue| (queue, report.unbind_queue(side)))
    }

    /// Takes the unread completions of an endpoint that closes. Its queues inherit them once it has dropped its lock.
    pub fn leftovers(&self, report: &mut Reporter) -> Vec<(&CompletionQueue, Completions)> {
        self.queues().map(|(queue, side)| (queue, std::mem::take(report.queue(side)))).collect()
    }

    fn queues(&self) -> impl Iterator<Item = (&CompletionQueue, Side)> {
        SIDES.into_iter().filter_map(|(side, _)| Some((self.queues[side as usize].as_deref()?, side)))
    }

    fn progress_sets(&self) -> impl Iterator<Item = (&ProgressSet, Option<Side>)> {
        let queues = self.queues().map(|(queue, side)| (&queue.progress_set, Some(side)));
        queues.chain(self.counters.iter().map(|counter| (&counter.progress_set, None)))
    }

    /// Whether the endpoint has what it needs to be enabled.
    pub fn check(&self, needs_addresses: bool) -> Result {
        if self.progress_sets().next().is_none() {
            Err(refuse!(FI_ENOCQ, "the endpoint needs a completion queue before fi_enable"))
        } else if needs_addresses && self.addresses.is_none() {
            Err(refuse!(FI_ENOAV, "the endpoint needs an address vector before fi_enable"))
        } else {
            Ok(())
        }
    }

    /// Joins all, then calls `start`, and leaves again if either fails. The caller must not hold the endpoint's lock.
    pub fn join(&self, domain: &Domain, member: &Arc<dyn Pollable>, start: impl FnOnce() -> Result) -> Result {
        self.addresses.iter().for_each(|addresses| addresses.join(member));
        let started = domain.add_endpoint(member).map(|()| self.join_progress_sets(member)).and_then(|()| start());
        started.inspect_err(|_| {
            domain.remove_endpoint(member);
            self.leave(member);
        })
    }

    /// Joining again changes nothing.
    pub fn join_progress_sets(&self, member: &Arc<dyn Pollable>) {
        self.progress_sets().for_each(|(set, side)| set.join(member, side));
    }

    pub fn leave_progress_sets(&self, member: &Arc<dyn Pollable>) {
        self.progress_sets().for_each(|(set, _)| set.leave(member));
    }

    /// The caller must not hold the endpoint's lock.
    pub fn leave(&self, member: &Arc<dyn Pollable>) {
        self.leave_progress_sets(member);
        self.addresses.iter().for_each(|addresses| addresses.leave(member));
    }
}
