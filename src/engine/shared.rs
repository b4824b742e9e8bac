//! Shared receive contexts: posted receives that several engines draw on when none of their own matches.
//!
//! Unexpected messages stay with their engines. An engine that keeps one takes a new number among the holders, and a
//! receive is posted only when it has been offered to every holder up to the latest. So no receive waits while a
//! message that it matches does. The lock here is taken under an engine's, and never the other way round.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use slab::Slab;

use super::{
    Core, Ended, Engine, Receive,
    arrive::Arrival,
    budget::{Ceiling, Ceilings},
    matching::{Label, Pattern, Posted},
    receive::{MultiReceive, Slot, class_of, more_room},
    transfer::Purpose,
};
use crate::{
    base::{
        Error, Flags, PeerId, Result,
        limits::{DEFAULT_MIN_MULTI_RECV, WAITING_OPERATIONS},
        refuse,
    },
    domain::{AddressVector, NO_ADDRESS},
    transport::Transport,
};

/// Among shared receives a source is an index in the address vector. This is the source of a peer that has none.
const STRANGER: PeerId = PeerId(u32::MAX - 1);

/// What a shared context asks of one of its endpoints.
pub struct SrxCall<'a>(Task<'a>);

enum Task<'a> {
    /// Is done once unexpected messages have used up the receive.
    Offer(&'a Receive, &'a mut Slot),
    /// A peek or a claim. Is done if the endpoint has the message.
    Search(&'a Receive, &'a mut Result),
    Report(Flags, Ended),
}

pub trait SrxMember: Send + Sync {
    /// Calls [`Engine::run_srx_call`].
    fn run_srx_call(&self, errand: &mut SrxCall) -> bool;
}

struct State {
    posted: [Posted<Slot>; 2],
    /// The receives that a class may hold without a look at the limits.
    room: usize,
    ceilings: Ceilings,
    multi_receives: Slab<MultiReceive>,
    min_multi_recv: usize,
    endpoints: Vec<Weak<dyn SrxMember>>,
    /// The endpoints that may have unexpected messages.
    holders: BTreeMap<u64, Weak<dyn SrxMember>>,
    numbered: u64,
    addresses: Weak<AddressVector>,
}

pub struct SharedReceives {
    state: Mutex<State>,
    size: usize,
    directed: bool,
}

/// An engine's place in a shared context.
pub(super) struct Sharing {
    context: Arc<SharedReceives>,
    own: Weak<dyn SrxMember>,
    number: u64,
}

impl Drop for Sharing {
    fn drop(&mut self) {
        let mut state = self.context.state.lock();
        state.holders.remove(&self.number);
        state.endpoints.retain(|other| !Weak::ptr_eq(other, &self.own));
    }
}

impl State {
    /// Cuts a message's part from a receive, as a receive of the engine's own. Says whether the whole is used up.
    fn carve(
        (shared, minimum): (&mut Slab<MultiReceive>, usize),
        whole: &mut Slot,
        arrival: &Arrival,
        own: &mut Slab<MultiReceive>,
    ) -> (Slot, bool) {
        let (_, buffer, spent) = whole.take(arrival, shared, minimum);
        let multi = whole.multi.map(|index| own.insert(MultiReceive::part_of(index)) as u32);
        (Slot { buffer, multi, ..*whole }, spent)
    }
}

impl SharedReceives {
    pub fn new(size: usize, directed: bool) -> Self {
        let (posted, ceilings, multi_receives, endpoints, holders, numbered, addresses) = Default::default();
        let min_multi_recv = DEFAULT_MIN_MULTI_RECV;
        let state = State {
            posted,
            room: size,
            ceilings,
            multi_receives,
            min_multi_recv,
            endpoints,
            holders,
            numbered,
            addresses,
        };
        Self { state: Mutex::new(state), size, directed }
    }

    /// Reads `FI_OPT_MIN_MULTI_RECV`, after setting it if a value is given.
    pub fn min_multi_recv(&self, value: Option<usize>) -> usize {
        let minimum = &mut self.state.lock().min_multi_recv;
        *minimum = value.unwrap_or(*minimum);
        *minimum
    }

    pub fn room(&self) -> usize {
        self.size.saturating_sub(self.state.lock().posted.iter().map(Posted::len).sum())
    }

    /// Says whether any endpoint has done the errand.
    fn ask_each(&self, task: Task) -> bool {
        let (endpoints, mut errand) = (self.state.lock().endpoints.clone(), SrxCall(task));
        endpoints.iter().filter_map(Weak::upgrade).any(|endpoint| endpoint.run_srx_call(&mut errand))
    }

    /// A receive that has met no message is reported by the first endpoint.
    fn report(&self, context: u64, flags: Flags, error: Error) -> bool {
        let flags = flags | Flags::RECV;
        self.ask_each(Task::Report(flags, Ended::bare(context, flags, Err(error))))
    }

    fn source(&self, request: &Receive) -> Result<PeerId> {
        if request.source == NO_ADDRESS {
            return Ok(PeerId::ANY);
        }
        let addresses = self.state.lock().addresses.upgrade();
        let addresses = addresses.ok_or_else(|| refuse!(FI_ENOAV, "no endpoint of the context is enabled"))?;
        let index = addresses.find_origin(&addresses.get(request.source)?.address);
        Ok(index.map_or(STRANGER, |index| PeerId(index as u32)))
    }

    pub fn receive(&self, request: &Receive) -> Result {
        let request = &Receive { source: if self.directed { request.source } else { NO_ADDRESS }, ..*request };
        let pattern =
            Pattern { label: Label { tag: request.tag, source: self.source(request)? }, ignore: request.ignore };
        if request.flags.intersects(Flags::PEEK | Flags::CLAIM) {
            return self.search(request);
        }
        let (mut state, class) = (self.state.lock(), class_of(request.flags));
        if state.posted[class].len() >= state.room {
            state.room = more_room(state.room).map_err(|error| match error {
                Error::FI_EAGAIN => state.ceilings.reach(Ceiling::PostedReceives, WAITING_OPERATIONS),
                error => error,
            })?;
        }
        let is_multi = request.flags.contains(Flags::MULTI_RECV);
        let multi = is_multi.then(|| state.multi_receives.insert(MultiReceive::default()) as u32);
        let (mut slot, mut next) = (Slot { multi, ..Slot::new(request) }, 0);
        while let Some((&number, holder)) = state.holders.range(next..).next() {
            let holder = holder.upgrade();
            drop(state);
            if holder.is_some_and(|holder| holder.run_srx_call(&mut SrxCall(Task::Offer(request, &mut slot)))) {
                return Ok(());
            }
            (state, next) = (self.state.lock(), number + 1);
        }
        state.posted[class].push(pattern, slot);
        Ok(())
    }

    fn search(&self, request: &Receive) -> Result {
        let mut outcome = Ok(());
        if self.ask_each(Task::Search(request, &mut outcome)) {
            outcome
        } else if !request.flags.contains(Flags::PEEK) {
            Err(refuse!(FI_EINVAL, "no message has been claimed with this context by FI_PEEK | FI_CLAIM"))
        } else if self.report(request.context, request.flags, Error::FI_ENOMSG) {
            Ok(())
        } else {
            Err(refuse!(FI_EOPBADSTATE, "a peek needs an enabled endpoint that is bound to the context"))
        }
    }

    pub fn cancel(&self, context: u64) {
        let mut state = self.state.lock();
        let Some(slot) = state.posted.iter_mut().find_map(|posted| posted.cancel(context)) else { return };
        let is_over = slot.multi.is_none_or(|index| MultiReceive::cancel(&mut state.multi_receives, index).is_some());
        drop(state);
        if is_over {
            self.report(context, slot.flags, Error::FI_ECANCELED);
        }
    }
}

impl Core {
    /// The shared receive that a message meets. Without one, the message is to be kept before the engine's lock goes.
    #[inline(never)]
    pub(super) fn match_shared(&mut self, arrival: &Arrival) -> Option<Slot> {
        let sharing = self.sharing.as_mut()?;
        let index = sharing.context.directed.then(|| self.peers.entry(arrival.peer)).flatten();
        let label = Label { tag: arrival.tag, source: index.map_or(STRANGER, |index| PeerId(index as u32)) };
        let state = &mut *sharing.context.state.lock();
        let posted = &mut state.posted[arrival.class()];
        let Some(place) = posted.find(label) else {
            state.holders.remove(&sharing.number);
            state.numbered += 1;
            sharing.number = state.numbered;
            state.holders.insert(sharing.number, sharing.own.clone());
            return None;
        };
        let shared = (&mut state.multi_receives, state.min_multi_recv);
        let (part, spent) = State::carve(shared, posted.get_mut(place), arrival, &mut self.multi_receives);
        if spent {
            posted.remove(place);
        }
        Some(part)
    }

    /// Follows the end of a message in a shared multi-recv buffer, and gives the buffer's release if that is due.
    #[cold]
    pub(super) fn landed_in_shared(&mut self, index: u32) -> Option<Result> {
        let multis = &mut self.sharing.as_ref()?.context.state.lock().multi_receives;
        multis[index as usize].landing -= 1;
        MultiReceive::release(multis, index)
    }

    fn offer(&mut self, pattern: &Pattern, whole: &mut Slot) -> Option<bool> {
        let (class, mut spent) = (class_of(whole.flags), false);
        while !spent && let Some(slot) = self.classes[class].unexpected.find(pattern) {
            let mut part;
            let (arrival, mut guard) =
                (self.classes[class].unexpected.get_mut(slot).arrival, self.sharing.as_ref()?.context.state.lock());
            let state = &mut *guard;
            let shared = (&mut state.multi_receives, state.min_multi_recv);
            (part, spent) = State::carve(shared, whole, &arrival, &mut self.multi_receives);
            drop(guard);
            self.meet(class, slot, &mut part);
        }
        if self.classes.iter().all(|class| class.unexpected.is_empty()) {
            let sharing = self.sharing.as_ref()?;
            sharing.context.state.lock().holders.remove(&sharing.number);
        }
        Some(spent)
    }
}

impl<T: Transport> Engine<T> {
    /// Comes before the first message.
    pub fn share(
        &mut self,
        context: Arc<SharedReceives>,
        own: Weak<dyn SrxMember>,
        addresses: &Arc<AddressVector>,
    ) -> Result {
        let mut state = context.state.lock();
        if self.core.config.directed && context.directed {
            if state.addresses.upgrade().is_some_and(|theirs| !Arc::ptr_eq(&theirs, addresses)) {
                return Err(refuse!(FI_EINVAL, "the endpoints of a shared receive context need one address vector"));
            }
            state.addresses = Arc::downgrade(addresses);
        }
        state.endpoints.push(own.clone());
        drop(state);
        self.core.sharing = Some(Sharing { context, own, number: 0 });
        Ok(())
    }

    /// The context outlives the endpoint, so its receives that are half filled here have to end.
    pub fn stop_sharing(&mut self) {
        if self.core.sharing.is_some() {
            self.end_transfers(|purpose| matches!(purpose, Purpose::Receive(_)), T::stop_move, Error::FI_ECANCELED);
        }
        self.core.sharing = None;
    }

    /// Says whether the errand is done.
    pub fn run_srx_call(&mut self, SrxCall(task): &mut SrxCall) -> bool {
        let done = match task {
            _ if self.core.sharing.is_none() => false,
            Task::Offer(request, whole) => {
                self.pattern_of(request).ok().and_then(|pattern| self.core.offer(&pattern, whole)) == Some(true)
            }
            Task::Search(request, outcome) => {
                let has_it = if request.flags.contains(Flags::PEEK) {
                    self.progress_thoroughly();
                    let pattern = self.pattern_of(request).ok();
                    pattern.and_then(|it| self.core.classes[class_of(request.flags)].unexpected.find(&it)).is_some()
                } else {
                    self.core.claimed.contains_key(&request.context)
                };
                has_it.then(|| **outcome = self.receive(request)).is_some()
            }
            Task::Report(flags, ended) => {
                self.core.report.conclude(*flags, ended);
                true
            }
        };
        self.serve_if_due();
        done
    }
}
