//! Records: what the engines of two peers send each other. A transport reads only their lengths.

use crate::{
    base::Path,
    mem::{Payload, View},
};

/// The most words that go between a record's header and its payload.
pub const EXTRA_WORDS: usize = 28;
/// Record kinds from here up are for a transport's own use.
pub const PRIVATE_KINDS: u8 = 0x80;

/// The start of a record. Its meaning is the engine's.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    pub words: [u64; 2],
}

/// A record to send.
#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub header: Header,
    pub extra: &'a [u64],
    /// At most `limits::INJECT_SIZE` bytes, or what the transport has just allowed for a fragment.
    pub payload: Payload<'a>,
    /// The length of the whole transfer that the payload is part of.
    pub total: usize,
    /// Whether the record starts a message, and so has to wait while the peer holds new messages back.
    pub holdable: bool,
    pub urgency: Urgency,
    pub pace: Pace,
}

impl<'a> Outgoing<'a> {
    /// A record with no extra words, which is a whole transfer and is never held back.
    #[inline(always)]
    pub fn new(header: Header, payload: Payload<'a>) -> Self {
        let (urgency, pace) = (Urgency::Normal, Pace::Plain);
        Self { header, extra: &[], payload, total: payload.len(), holdable: false, urgency, pace }
    }
}

/// How much room a transport finds for a record while its peer does not read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Urgency {
    /// The engine can try again later.
    Normal,
    /// The application may never call again. See `Capabilities::keeps_injects`.
    Inject,
    /// The peer's operation fails if this is still unsent when we close. A transport that keeps injects takes any
    /// number of these, while memory lasts.
    Final,
}

/// What follows a record. It is a hint, by which a transport can spare its device some work.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Pace {
    Plain,
    /// The engine will ask for its ticket.
    Awaited,
    /// The application has more to post, so it may wait for the next record or poll.
    More,
}

/// A record as the peer sent it, valid for one call of `Sink::record`.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub header: Header,
    pub extra: View<'a>,
    pub payload: View<'a>,
    pub path: Path,
}
