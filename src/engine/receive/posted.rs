//! A posted receive, and how a message takes its memory from one.

use slab::Slab;

use super::matching::Pattern;
use crate::{
    base::{Error, Flags, PeerId, Result, limits::WAITING_OPERATIONS, refuse},
    domain::Completion,
    engine::{
        ceilings::{Ceiling, Ceilings},
        handles::{Handle, Keyed},
        request::Receive,
        transfer::MatchedReceive,
        wire,
    },
    mem::TargetBuffer,
    transport::Header,
};

/// A message without its bytes.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub peer: PeerId,
    /// As on the wire.
    pub flags: u8,
    pub tag: u64,
    pub data: u64,
    pub len: usize,
    /// The sender's handle, while it waits for an answer.
    pub answer: Option<Handle>,
}

impl Arrival {
    #[inline(always)]
    pub fn new(
        peer: PeerId,
        Header { flags, words: [tag, data], .. }: Header,
        len: usize,
        answer: Option<Handle>,
    ) -> Self {
        Self { peer, flags, tag, data, len, answer }
    }

    #[inline(always)]
    pub fn class(&self) -> usize {
        usize::from(self.flags & wire::TAGGED)
    }

    pub fn is_offer(&self) -> bool {
        self.flags & wire::OFFER != 0
    }

    /// Whether its sender waits for an answer that comes only with a receive.
    #[inline]
    pub fn awaits_match(&self) -> bool {
        self.answer.is_some() && wire::awaits_match(self.flags)
    }

    #[inline(always)]
    pub fn completion(&self, context: u64) -> Completion {
        let Self { flags, tag, data, len, .. } = *self;
        Completion { len, data, tag, ..Completion::new(context, wire::completion_flags(flags)) }
    }
}

#[derive(Default)]
pub struct PostedReceive {
    /// For multi-recv, what is still free.
    pub buffer: TargetBuffer,
    pub context: u64,
    pub flags: Flags,
    /// Its entry in [`MultiReceives`].
    pub multi: Option<u32>,
}

impl Keyed for PostedReceive {
    type Key = u64;

    #[inline]
    fn key(&self) -> u64 {
        self.context
    }
}

impl PostedReceive {
    /// Takes the request's buffer.
    #[inline(always)]
    pub fn new(request: &mut Receive, multi: Option<u32>) -> Self {
        Self { buffer: std::mem::take(&mut request.buffer), context: request.context, flags: request.flags, multi }
    }

    /// Gives a message its memory, and says whether the receive is used up.
    #[inline]
    pub fn take(&mut self, arrival: &Arrival, multis: &mut MultiReceives) -> (MatchedReceive, TargetBuffer, bool) {
        let (address, len) = (self.buffer.address(), arrival.len.min(self.buffer.len()));
        let completion = Completion { len, buffer: address, ..arrival.completion(self.context) };
        let matched =
            MatchedReceive { completion, overflow: arrival.len - len, posted_with: self.flags, multi: self.multi };
        let Some(index) = self.multi else {
            self.buffer.truncate(len);
            return (matched, std::mem::take(&mut self.buffer), true);
        };
        let (buffer, multi) = (self.buffer.split_front(len), &mut multis.all[index as usize]);
        multi.landing += 1;
        multi.ending = (self.buffer.len() < multis.minimum.max(1)).then_some(Ok(()));
        (matched, buffer, multi.ending.is_some())
    }
}

/// Whether this much could be allocated now. The tables that we use cannot fail to grow, so they are asked for here.
pub fn has_memory(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(bytes).is_ok();
    std::hint::black_box(probe);
    reserved
}

/// The room for posted receives that comes after `room`, if there may be more. The queue doubles when it is full, and
/// may then be indexed.
pub fn more_room(room: usize, ceilings: &mut Ceilings) -> Result<usize> {
    match room {
        WAITING_OPERATIONS.. => Err(ceilings.reach(Ceiling::PostedReceives, WAITING_OPERATIONS)),
        _ if has_memory(6 * room * size_of::<(Pattern, PostedReceive)>()) => Ok(WAITING_OPERATIONS.min(2 * room)),
        _ => Err(refuse!(
            FI_ENOMEM,
            "there is no memory for more than {room} posted receives; see RLIMIT_AS (ulimit -v)"
        )),
    }
}

#[derive(Default)]
struct MultiReceive {
    /// Its messages whose data has not all come.
    landing: usize,
    /// How the release is to be reported, once the buffer takes no more.
    ending: Option<Result>,
    /// The shared context's buffer that this is one message's part of.
    whole: Option<u32>,
}

/// The multi-recv buffers. One is released when it takes no more messages and the last of them has landed.
pub struct MultiReceives {
    all: Slab<MultiReceive>,
    /// `FI_OPT_MIN_MULTI_RECV`.
    pub minimum: usize,
}

impl Default for MultiReceives {
    fn default() -> Self {
        Self { all: Slab::new(), minimum: crate::base::limits::DEFAULT_MIN_MULTI_RECV }
    }
}

impl MultiReceives {
    /// An entry, if the flags ask for one.
    pub fn add(&mut self, flags: Flags) -> Option<u32> {
        flags.contains(Flags::MULTI_RECV).then(|| self.all.insert(MultiReceive::default()) as u32)
    }

    pub fn add_part_of(&mut self, whole: u32) -> u32 {
        self.all.insert(MultiReceive { whole: Some(whole), ..MultiReceive::default() }) as u32
    }

    /// Follows the end of a message. Gives how to report the release if that is due, and the buffer that this is part of.
    pub fn on_landed(&mut self, index: u32) -> (Option<Result>, Option<u32>) {
        let multi = &mut self.all[index as usize];
        multi.landing -= 1;
        let whole = multi.whole;
        (self.release(index), whole)
    }

    /// Says whether a receive that has been taken out of its queue is over now, with no message left to land in it.
    pub fn cancel(&mut self, receive: &PostedReceive) -> bool {
        let Some(index) = receive.multi else { return true };
        self.all[index as usize].ending = Some(Err(Error::FI_ECANCELED));
        self.release(index).is_some()
    }

    fn release(&mut self, index: u32) -> Option<Result> {
        let multi = &self.all[index as usize];
        multi.ending.filter(|_| multi.landing == 0).inspect(|_| _ = self.all.remove(index as usize))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}
