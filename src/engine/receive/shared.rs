//! Shared receive contexts (SRX): posted receives that several engines draw on when none of their own matches.
//!
//! Unexpected messages stay with their engines. An engine that keeps one takes a new number among the holders, and a
//! receive is posted only when it has been offered to every holder up to the latest. So no receive waits while a
//! message that it matches does. The lock here is taken under an engine's, and never the other way round.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{
    Receiver,
    matching::{Label, Pattern, PostedQueue},
    posted::{Arrival, MultiReceives, PostedReceive, more_room},
    unclaimed,
};
use crate::{
    base::{Error, Flags, PeerId, Result, refuse},
    domain::{AddressVector, NO_ADDRESS},
    engine::{
        ceilings::Ceilings,
        common::Common,
        report::Ended,
        request::{Receive, class_of},
        transfer::Transfers,
    },
};

/// Among shared receives a source is an index in the address vector. This is the source of a peer that has none.
const UNLISTED: PeerId = PeerId(u32::MAX - 1);

/// What a shared context asks of one of its endpoints.
pub enum SrxCall<'a> {
    /// Is done once unexpected messages have used up the receive.
    Offer(&'a Receive, &'a mut PostedReceive),
    /// A peek or a claim. Is done if the endpoint has the message.
    Search(&'a mut Receive, &'a mut Result),
    Report(Flags, Ended),
}

/// An endpoint that is bound to a shared context.
pub trait SrxMember: Send + Sync {
    /// Calls the engine's method of this name.
    fn run_srx_call(&self, call: &mut SrxCall) -> bool;
}

#[derive(Default)]
struct SrxState {
    posted: [PostedQueue<PostedReceive>; 2],
    /// The receives that a class may hold without a look at the limits.
    room: usize,
    ceilings: Ceilings,
    multis: MultiReceives,
    endpoints: Vec<Weak<dyn SrxMember>>,
    /// The endpoints that may have unexpected messages.
    holders: BTreeMap<u64, Weak<dyn SrxMember>>,
    numbered: u64,
    addresses: Weak<AddressVector>,
}

pub struct SharedReceives {
    state: Mutex<SrxState>,
    size: usize,
    directed: bool,
}

/// Cuts a message's part from a shared receive, as a receive of the engine's own. Says whether the whole is used up.
fn carve(
    whole: &mut PostedReceive,
    arrival: &Arrival,
    [shared, own]: [&mut MultiReceives; 2],
) -> (PostedReceive, bool) {
    let (_, buffer, spent) = whole.take(arrival, shared);
    let multi = whole.multi.map(|index| own.add_part_of(index));
    (PostedReceive { buffer, multi, ..*whole }, spent)
}

impl SharedReceives {
    pub fn new(size: usize, directed: bool) -> Self {
        Self { state: Mutex::new(SrxState { room: size, ..SrxState::default() }), size, directed }
    }

    /// Reads `FI_OPT_MIN_MULTI_RECV`, after setting it if a value is given.
    pub fn min_multi_recv(&self, value: Option<usize>) -> usize {
        let minimum = &mut self.state.lock().multis.minimum;
        *minimum = value.unwrap_or(*minimum);
        *minimum
    }

    pub fn room(&self) -> usize {
        self.size.saturating_sub(self.state.lock().posted.iter().map(PostedQueue::len).sum())
    }

    /// Says whether any endpoint has done it.
    fn ask_each(&self, mut call: SrxCall) -> bool {
        let endpoints = self.state.lock().endpoints.clone();
        endpoints.iter().filter_map(Weak::upgrade).any(|endpoint| endpoint.run_srx_call(&mut call))
    }

    /// A receive that has met no message is reported by the first endpoint.
    fn report(&self, context: u64, flags: Flags, error: Error) -> bool {
        let flags = flags | Flags::RECV;
        self.ask_each(SrxCall::Report(flags, Ended::bare(context, flags, Err(error))))
    }

    fn source(&self, request: &Receive) -> Result<PeerId> {
        if request.source == NO_ADDRESS {
            return Ok(PeerId::ANY);
        }
        let addresses = self.state.lock().addresses.upgrade();
        let addresses = addresses.ok_or_else(|| refuse!(FI_ENOAV, "no endpoint of the context is enabled"))?;
        let index = addresses.find_origin(&addresses.get(request.source)?.address);
        Ok(index.map_or(UNLISTED, |index| PeerId(index as u32)))
    }

    pub fn receive(&self, request: &mut Receive) -> Result {
        request.source = if self.directed { request.source } else { NO_ADDRESS };
        let pattern = Pattern::new(request, self.source(request)?);
        if request.flags.intersects(Flags::PEEK | Flags::CLAIM) {
            return self.search(request);
        }
        let (mut state, class) = (self.state.lock(), class_of(request.flags));
        if state.posted[class].len() >= state.room {
            state.room = more_room(state.room, &mut state.ceilings)?;
        }
        let (mut receive, mut next) = (PostedReceive::new(request, state.multis.add(request.flags)), 0);
        while let Some((&number, holder)) = state.holders.range(next..).next() {
            let holder = holder.upgrade();
            drop(state);
            if holder.is_some_and(|holder| holder.run_srx_call(&mut SrxCall::Offer(request, &mut receive))) {
                return Ok(());
            }
            (state, next) = (self.state.lock(), number + 1);
        }
        state.posted[class].push(pattern, receive);
        Ok(())
    }

    fn search(&self, request: &mut Receive) -> Result {
        let mut outcome = Ok(());
        if self.ask_each(SrxCall::Search(request, &mut outcome)) {
            outcome
        } else if !request.flags.contains(Flags::PEEK) {
            Err(unclaimed())
        } else if self.report(request.context, request.flags, Error::FI_ENOMSG) {
            Ok(())
        } else {
            Err(refuse!(FI_EOPBADSTATE, "a peek needs an enabled endpoint that is bound to the context"))
        }
    }

    pub fn cancel(&self, context: u64) {
        let mut state = self.state.lock();
        let Some(receive) = state.posted.iter_mut().find_map(|posted| posted.cancel(context)) else { return };
        let is_over = state.multis.cancel(&receive);
        drop(state);
        if is_over {
            self.report(context, receive.flags, Error::FI_ECANCELED);
        }
    }
}

/// An engine's place in a shared context.
pub struct SrxBinding {
    context: Arc<SharedReceives>,
    own: Weak<dyn SrxMember>,
    /// Its number among the holders.
    number: u64,
}

impl Drop for SrxBinding {
    fn drop(&mut self) {
        let mut state = self.context.state.lock();
        state.holders.remove(&self.number);
        state.endpoints.retain(|other| !Weak::ptr_eq(other, &self.own));
    }
}

impl SrxBinding {
    /// The shared receive that a message meets. Without one, the message is to be kept before the engine's lock goes.
    #[inline(never)]
    pub(super) fn find(
        &mut self,
        common: &Common,
        arrival: &Arrival,
        own: &mut MultiReceives,
    ) -> Option<PostedReceive> {
        let index = self.context.directed.then(|| common.peers.entry(arrival.peer)).flatten();
        let label = Label { tag: arrival.tag, source: index.map_or(UNLISTED, |index| PeerId(index as u32)) };
        let state = &mut *self.context.state.lock();
        let posted = &mut state.posted[arrival.class()];
        let Some(place) = posted.find(label) else {
            state.holders.remove(&self.number);
            state.numbered += 1;
            self.number = state.numbered;
            state.holders.insert(self.number, self.own.clone());
            return None;
        };
        let (part, spent) = carve(posted.get_mut(place), arrival, [&mut state.multis, own]);
        spent.then(|| posted.remove(place));
        Some(part)
    }

    /// Follows the end of a message in a shared multi-recv buffer, and gives the buffer's release if that is due.
    #[cold]
    pub(super) fn on_landed(&self, index: u32) -> Option<Result> {
        self.context.state.lock().multis.on_landed(index).0
    }
}

impl Receiver {
    /// Comes before the first message. `addresses` is given if the endpoint's receives are directed.
    pub fn share(
        &mut self,
        context: Arc<SharedReceives>,
        own: Weak<dyn SrxMember>,
        addresses: Option<&Arc<AddressVector>>,
    ) -> Result {
        let mut state = context.state.lock();
        if let Some(addresses) = addresses.filter(|_| context.directed) {
            if state.addresses.upgrade().is_some_and(|theirs| !Arc::ptr_eq(&theirs, addresses)) {
                return Err(refuse!(FI_EINVAL, "the endpoints of a shared receive context need one address vector"));
            }
            state.addresses = Arc::downgrade(addresses);
        }
        state.endpoints.push(own.clone());
        drop(state);
        self.srx = Some(SrxBinding { context, own, number: 0 });
        Ok(())
    }

    pub fn is_sharing(&self) -> bool {
        self.srx.is_some()
    }

    pub fn stop_sharing(&mut self) {
        self.srx = None;
    }

    /// Gives a shared receive the unexpected messages that it matches, and says whether they use it up.
    pub fn offer(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        pattern: &Pattern,
        whole: &mut PostedReceive,
    ) -> bool {
        let Some((context, number)) = self.srx.as_ref().map(|srx| (srx.context.clone(), srx.number)) else {
            return false;
        };
        let mut spent = false;
        while !spent && let Some(id) = self.unexpected.find(class_of(whole.flags), pattern) {
            let mut part;
            (part, spent) =
                carve(whole, &self.unexpected.get(id).arrival, [&mut context.state.lock().multis, &mut self.multis]);
            self.meet(common, transfers, id, &mut part);
        }
        if self.unexpected.is_empty() {
            context.state.lock().holders.remove(&number);
        }
        spent
    }
}
