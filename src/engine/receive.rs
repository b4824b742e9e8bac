//! Receives: posting, multi-recv, peek, claim and discard, and how each ends.

use slab::Slab;

use super::{
    Core, Counted, Ended, Engine, Receive,
    arrive::Arrival,
    budget::{Ceiling, has_memory},
    handles::Handle,
    kept::Kept,
    matching::{Cancellable, Label, Pattern},
    transfer::Purpose,
    wire,
};
use crate::{
    base::{Error, Flags, PeerId, Result, limits::WAITING_OPERATIONS, refuse},
    domain::{Completion, NO_ADDRESS, Side},
    mem::Buffer,
    transport::Transport,
};

/// A posted receive.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    /// For multi-recv, what is still free.
    pub buffer: Buffer,
    pub context: u64,
    pub flags: Flags,
    pub multi: Option<u32>,
}

impl Cancellable for Slot {
    #[inline]
    fn context(&self) -> u64 {
        self.context
    }
}

/// The room for posted receives that comes after `room`, if there may be more. The queue doubles when it is full, and
/// may then be indexed.
pub fn more_room(room: usize) -> Result<usize> {
    match room {
        WAITING_OPERATIONS.. => Err(Error::FI_EAGAIN),
        _ if has_memory(6 * room * size_of::<(Pattern, Slot)>()) => Ok(WAITING_OPERATIONS.min(2 * room)),
        _ => Err(refuse!(
            FI_ENOMEM,
            "there is no memory for more than {room} posted receives; see RLIMIT_AS (ulimit -v)"
        )),
    }
}

/// A multi-recv buffer is released when it takes no more messages and the last of them has landed.
#[derive(Default)]
pub struct MultiReceive {
    pub landing: usize,
    /// How the release is to be reported, once the buffer takes no more.
    ending: Option<Result>,
    /// The shared context's buffer that this is one message's part of.
    whole: Option<u32>,
}

impl MultiReceive {
    pub fn part_of(whole: u32) -> Self {
        Self { whole: Some(whole), ..Self::default() }
    }

    /// How the buffer's release is to be reported, if that is due.
    pub fn release(all: &mut Slab<Self>, index: u32) -> Option<Result> {
        let multi = &all[index as usize];
        multi.ending.filter(|_| multi.landing == 0).inspect(|_| _ = all.remove(index as usize))
    }

    pub fn cancel(all: &mut Slab<Self>, index: u32) -> Option<Result> {
        all[index as usize].ending = Some(Err(Error::FI_ECANCELED));
        Self::release(all, index)
    }
}

/// A receive that has met its message.
#[derive(Clone, Copy)]
pub struct Receipt {
    completion: Completion,
    overflow: usize,
    posted_with: Flags,
    multi: Option<u32>,
}

/// A receive of a connection, whose completion waits for its data or for that of an earlier one.
pub enum Landing {
    Transfer(Handle),
    Ended(Receipt, Result),
}

impl Slot {
    #[inline(always)]
    pub fn new(request: &Receive) -> Self {
        Self { buffer: request.buffer, context: request.context, flags: request.flags, multi: None }
    }

    /// Gives a message its memory, and says whether the receive is used up.
    #[inline]
    pub fn take(
        &mut self,
        arrival: &Arrival,
        multis: &mut Slab<MultiReceive>,
        minimum: usize,
    ) -> (Receipt, Buffer, bool) {
        let buffer = self.buffer.slice(0, arrival.len);
        let completion =
            Completion { len: buffer.len(), buffer: self.buffer.address(), ..describe(arrival, self.context) };
        let receipt =
            Receipt { completion, overflow: arrival.len - buffer.len(), posted_with: self.flags, multi: self.multi };
        let Some(multi) = self.multi.map(|index| &mut multis[index as usize]) else { return (receipt, buffer, true) };
        self.buffer = self.buffer.slice(buffer.len(), usize::MAX);
        multi.landing += 1;
        multi.ending = (self.buffer.len() < minimum.max(1)).then_some(Ok(()));
        (receipt, buffer, multi.ending.is_some())
    }
}

#[inline(always)]
fn describe(arrival: &Arrival, context: u64) -> Completion {
    let Arrival { flags, tag, data, len, .. } = *arrival;
    Completion { len, data, tag, ..Completion::new(context, wire::completion_flags(flags)) }
}

#[inline(always)]
pub fn class_of(flags: Flags) -> usize {
    usize::from(flags.contains(Flags::TAGGED))
}

/// The entry of a receive that has met no message.
fn unmatched(context: u64, flags: Flags) -> Completion {
    Completion::new(context, flags & (Flags::MSG | Flags::TAGGED | Flags::MULTI_RECV) | Flags::RECV)
}

impl Core {
    /// Ends a receive that has needed no transfer.
    #[inline]
    pub(super) fn end_receive(&mut self, peer: PeerId, receipt: &Receipt, outcome: Result) {
        match self.landing.is_empty() {
            true => self.report_receive(peer, receipt, outcome),
            false => self.landing.push_back(Landing::Ended(*receipt, outcome)),
        }
    }

    /// Ends a transfer's receive, and those that have waited for it. A connection has only the one peer.
    pub(super) fn land(&mut self, peer: PeerId, transfer: Handle, receipt: &Receipt, outcome: Result) {
        let is_it = |landing: &&mut Landing| matches!(landing, Landing::Transfer(handle) if *handle == transfer);
        let Some(landing) = self.landing.iter_mut().find(is_it) else {
            return self.report_receive(peer, receipt, outcome);
        };
        *landing = Landing::Ended(*receipt, outcome);
        while let Some(&Landing::Ended(receipt, outcome)) = self.landing.front() {
            self.landing.pop_front();
            self.report_receive(peer, &receipt, outcome);
        }
    }

    #[inline]
    fn report_receive(&mut self, peer: PeerId, receipt: &Receipt, outcome: Result) {
        let mut completion = Completion { source: self.source(peer), ..receipt.completion };
        let mut release = receipt.multi.and_then(|index| {
            let multi = &mut self.multi_receives[index as usize];
            multi.landing -= 1;
            let (whole, release) = (multi.whole, MultiReceive::release(&mut self.multi_receives, index));
            whole.map_or(release, |whole| self.landed_in_shared(whole))
        });
        let (failed, overflow) = (outcome.is_err() || receipt.overflow > 0, receipt.overflow);
        if receipt.posted_with.contains(Flags::DIVERTED) {
            let outcome = outcome.and(if overflow > 0 { Err(Error::FI_ETRUNC) } else { Ok(()) });
            return self.report.diverted.push(Ended { completion, outcome, overflow });
        } else if failed {
            self.fail_receive(completion, overflow, outcome);
        } else if self.config.source_errors && self.peers[peer].source.is_none() {
            self.report.unknown_sender(completion, self.peers[peer].address);
        } else if self.report.earns_entry(Side::Receive, receipt.posted_with) {
            completion.flags.set(Flags::MULTI_RECV, release.take_if(|release| release.is_ok()).is_some());
            self.report.queue(Side::Receive).push(completion);
        }
        if let Some(release) = release {
            self.report.write(Side::Receive, Completion::new(completion.context, Flags::MULTI_RECV), release, 0);
        }
        self.report.count(Counted::Receive, failed);
    }

    #[cold]
    fn fail_receive(&mut self, completion: Completion, overflow: usize, outcome: Result) {
        if outcome.is_err() {
            return self.report.write(Side::Receive, Completion { len: 0, ..completion }, outcome, 0);
        }
        let len = completion.len;
        let error = refuse!(FI_ETRUNC, "a message of {} bytes met a receive with room for {len}", len + overflow);
        self.report.write(Side::Receive, completion, Err(error), overflow);
    }

    /// Gives an unexpected message to a receive, and says whether the receive is used up.
    #[inline]
    pub(super) fn meet(&mut self, class: usize, slot: usize, receive: &mut Slot) -> bool {
        let Kept { arrival, bytes, lost } = self.remove_kept(class, slot);
        let (receipt, buffer, spent) = receive.take(&arrival, &mut self.multi_receives, self.min_multi_recv);
        match lost {
            Some(error) => self.end_receive(arrival.peer, &receipt, Err(error)),
            None => self.deliver(&arrival, bytes.as_slice().into(), (Purpose::Receive(receipt), buffer)),
        }
        self.refund(arrival.peer, bytes);
        spent
    }

    /// Reports an unexpected message without receiving it, and drops it for `FI_DISCARD`.
    fn show(&mut self, class: usize, slot: usize, request: &Receive) {
        let arrival = self.classes[class].unexpected.get_mut(slot).arrival;
        let completion = Completion { source: self.source(arrival.peer), ..describe(&arrival, request.context) };
        self.report.write(Side::Receive, completion, Ok(()), 0);
        if request.flags.contains(Flags::DISCARD) {
            let kept = self.remove_kept(class, slot);
            self.answer(arrival.peer, arrival.answer, Ok(()), None);
            self.refund(arrival.peer, kept.bytes);
        }
    }

    /// Says whether there was such a receive.
    pub(super) fn cancel_receive(&mut self, context: u64) -> bool {
        let slot = self.classes.iter_mut().find_map(|class| class.posted.cancel(context));
        slot.inspect(|slot| self.report_cancelled(slot)).is_some()
    }

    pub(super) fn cancel_receives(&mut self) {
        for class in 0..self.classes.len() {
            self.classes[class].posted.take_all().iter().for_each(|slot| self.report_cancelled(slot));
        }
    }

    fn report_cancelled(&mut self, slot: &Slot) {
        if slot.multi.is_none_or(|index| MultiReceive::cancel(&mut self.multi_receives, index).is_some()) {
            let flags = slot.flags | Flags::RECV;
            self.report.conclude(flags, &Ended::bare(slot.context, flags, Err(Error::FI_ECANCELED)));
        } else {
            self.report.count(Counted::Receive, true);
        }
    }
}

impl<T: Transport> Engine<T> {
    #[inline(always)]
    fn pattern(request: &Receive, source: PeerId) -> Pattern {
        Pattern { label: Label { tag: request.tag, source }, ignore: request.ignore }
    }

    #[inline(always)]
    fn is_directed(&self, request: &Receive) -> bool {
        self.core.config.directed && request.source != NO_ADDRESS
    }

    #[inline]
    pub(super) fn pattern_of(&mut self, request: &Receive) -> Result<Pattern> {
        if !self.is_directed(request) && !request.flags.contains(Flags::COLLECTIVE) {
            return Ok(Self::pattern(request, PeerId::ANY));
        }
        let peer = self.route(request.source)?;
        Ok(Self::pattern(request, self.core.peers.origin(peer)))
    }

    /// The small-message path: a plain receive that is easily seen to match no unexpected message. `false` means that
    /// nothing was done, and [`Self::receive`] has to do it.
    #[inline(always)]
    pub fn receive_quickly(&mut self, request: &Receive) -> bool {
        let source = if self.is_directed(request) { self.core.peers.routed(request.source) } else { Some(PeerId::ANY) };
        let Some(source) = source else { return false };
        let (class, pattern) = (&mut self.core.classes[class_of(request.flags)], Self::pattern(request, source));
        if request.flags.intersects(Flags::PEEK | Flags::CLAIM | Flags::MULTI_RECV | Flags::TRIGGER | Flags::DIVERTED)
            || class.posted.len() >= self.core.receive_size
            || !(class.unexpected.is_empty() || class.unexpected.rules_out(pattern))
        {
            return false;
        }
        class.posted.push(pattern, Slot::new(request));
        true
    }

    #[inline(never)]
    pub fn receive(&mut self, request: &Receive) -> Result {
        if self.receive_quickly(request) {
            return Ok(());
        } else if self.core.receive_size == 0 {
            self.check_enabled(Side::Receive)?;
            self.core.receive_size = self.core.config.receive_size;
        }
        if request.flags & (Flags::PEEK | Flags::CLAIM) == Flags::CLAIM {
            self.claim(request)?;
        } else {
            let pattern = self.pattern_of(request)?;
            if request.flags.contains(Flags::PEEK) {
                self.peek(request, &pattern)
            } else {
                self.post(request, &pattern)
            }?;
        }
        self.serve_if_due();
        Ok(())
    }

    #[inline]
    fn post(&mut self, request: &Receive, pattern: &Pattern) -> Result {
        let (core, class) = (&mut self.core, class_of(request.flags));
        let mut found = core.classes[class].unexpected.find(pattern);
        let is_multi = request.flags.contains(Flags::MULTI_RECV);
        let is_full =
            core.classes[class].posted.len() >= core.receive_size && !request.flags.contains(Flags::COLLECTIVE);
        if (found.is_none() || is_multi) && is_full {
            match more_room(core.receive_size) {
                Ok(room) => core.receive_size = room,
                Err(Error::FI_EAGAIN) => {
                    core.report.aim(Side::Receive, 0);
                    self.progress();
                    return Err(self.core.ceilings.reach(Ceiling::PostedReceives, WAITING_OPERATIONS));
                }
                Err(error) => return Err(error),
            }
        }
        let multi = is_multi.then(|| core.multi_receives.insert(MultiReceive::default()) as u32);
        let mut receive = Slot { multi, ..Slot::new(request) };
        while let Some(slot) = found {
            if core.meet(class, slot, &mut receive) {
                return Ok(());
            }
            found = core.classes[class].unexpected.find(pattern);
        }
        core.classes[class].posted.push(*pattern, receive);
        Ok(())
    }

    fn peek(&mut self, request: &Receive, pattern: &Pattern) -> Result {
        let (class, claims) =
            (class_of(request.flags), request.flags & (Flags::CLAIM | Flags::DISCARD) == Flags::CLAIM);
        if claims && (request.context == 0 || self.core.claimed.contains_key(&request.context)) {
            return Err(refuse!(FI_EINVAL, "FI_CLAIM needs a context that holds no other claimed message"));
        }
        let found = self.core.classes[class].unexpected.find(pattern).or_else(|| {
            self.progress_thoroughly();
            self.core.classes[class].unexpected.find(pattern)
        });
        let Some(slot) = found else {
            let completion = Completion { tag: request.tag, ..unmatched(request.context, request.flags) };
            self.core.report.write(Side::Receive, completion, Err(Error::FI_ENOMSG), 0);
            return Ok(());
        };
        if claims {
            self.core.classes[class].unexpected.withdraw(slot);
            self.core.claimed.insert(request.context, (class, slot));
        }
        self.core.show(class, slot, request);
        Ok(())
    }

    fn claim(&mut self, request: &Receive) -> Result {
        let Some((class, slot)) = self.core.claimed.remove(&request.context) else {
            return Err(refuse!(FI_EINVAL, "no message has been claimed with this context by FI_PEEK | FI_CLAIM"));
        };
        if request.flags.contains(Flags::DISCARD) {
            self.core.show(class, slot, request);
        } else {
            self.core.meet(class, slot, &mut Slot::new(request));
        }
        Ok(())
    }
}
