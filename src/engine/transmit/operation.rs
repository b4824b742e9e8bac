//! An operation of ours that could not end in the call that posted it, and the record that opens it.

use smallvec::SmallVec;

use super::ordering::{Standing, Unanswered};
use crate::{
    base::{Fallback, Flags, Path, PeerId, Result, RmaIov, RmaIovs, status},
    engine::{
        handles::{Handle, Keyed},
        protocol::OpKind,
        request::{Envelope, Operands, Rma},
        wire::{self, Opening},
    },
    mem::{Buffer, Payload},
    transport::{EXTRA_WORDS, Header, Outgoing, Pace, Urgency},
};

/// What an operation waits for.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Stage {
    /// Its turn in the backlog.
    #[default]
    Queued,
    /// Room for its further fragments. It is still at the head of the backlog.
    Sending,
    /// The transport's word that its records no longer depend on us.
    Unconfirmed,
    /// The target's answer.
    Awaiting,
    /// Room for its first `len` bytes, which the target has asked for in records.
    Streaming { to: Handle, len: usize },
    /// The end of a direct copy, of which the target does not hear.
    Moving,
    /// It has succeeded, and its completion waits for those of earlier sends.
    Succeeded,
}

/// A send, an RMA, an atomic or a ping, from its posting to its completion. It owns its buffers meanwhile.
#[derive(Default)]
pub struct Operation {
    pub envelope: Envelope,
    pub buffer: Buffer,
    /// Boxed, since a million sends may wait for their match.
    pub rma: Option<Box<Rma>>,
    pub peer: PeerId,
    pub kind: OpKind,
    pub sequence: u64,
    pub stage: Stage,
    pub standing: Standing,
    /// Bytes sent, or for a read, received.
    pub done: usize,
    pub path: Option<Path>,
    pub fallback: Option<Fallback>,
    /// Whether the target answers it.
    pub answered: bool,
    /// Whether it counts against `tx_attr.size`, and whether it completes in order with others of a connection.
    pub is_queued: bool,
    pub in_order: bool,
    /// Whether the target has been asked to drop it.
    pub cancelling: bool,
    /// Whether it is an inject whose buffers have been replaced by copies.
    pub is_copied: bool,
    /// Whether it is a write or a read for which the link has chosen a move.
    pub prefers_move: bool,
    /// Whether its record has gone with a loan of its buffer.
    pub is_lent: bool,
    pub granted: SmallVec<[RmaIov; 1]>,
    /// What its answer covers.
    pub covers: Unanswered,
}

impl Keyed for Operation {
    type Key = u64;

    #[inline(always)]
    fn key(&self) -> u64 {
        self.envelope.context
    }
}

impl Operation {
    #[inline]
    pub fn has(&self, flags: Flags) -> bool {
        self.envelope.flags.contains(flags)
    }

    #[inline]
    pub fn regions(&self) -> &RmaIovs {
        self.rma.as_ref().map_or(&RmaIovs::NONE, |rma| &rma.iovs)
    }

    #[inline]
    pub fn operands(&self) -> Option<&Operands> {
        self.rma.as_ref()?.operands.as_ref()
    }

    /// The bytes that it moves or works on.
    #[inline]
    pub fn len(&self) -> usize {
        self.rma.as_ref().map_or(self.buffer.len(), |rma| rma.iovs.len())
    }

    pub fn awaits_match(&self) -> bool {
        self.kind == OpKind::Send && self.stage == Stage::Awaiting && !self.is_queued
    }

    pub fn describe(&self) -> status::Operation {
        let wait = match self.stage {
            _ if self.awaits_match() => "a receive",
            Stage::Queued | Stage::Succeeded => "its turn",
            Stage::Sending | Stage::Unconfirmed | Stage::Streaming { .. } => "room",
            Stage::Awaiting => "an answer",
            Stage::Moving => "a copy",
        };
        let tag = if self.has(Flags::TAGGED) { self.envelope.tag } else { 0 };
        status::Operation {
            kind: self.kind as u64,
            waits_for: status::number(&status::WAITS, wait),
            tag,
            len: self.len() as u64,
        }
    }

    /// Whether it is an inject that we have accepted and not sent.
    pub fn is_unsent_inject(&self) -> bool {
        self.stage == Stage::Queued && self.has(Flags::INJECT)
    }

    /// Whether it is an inject that a device is writing.
    pub fn is_moving_inject(&self) -> bool {
        self.stage == Stage::Moving && self.has(Flags::INJECT)
    }

    /// Whether it is an inject of which the target has only the envelope.
    pub fn is_offered_inject(&self) -> bool {
        let is_offered = matches!(self.stage, Stage::Awaiting | Stage::Streaming { .. }) && self.done == 0;
        is_offered && self.kind == OpKind::Send && self.is_copied
    }

    /// The widest path that a fragment took is the operation's.
    #[inline]
    pub fn note_path(&mut self, path: Path) {
        self.path = self.path.filter(|&taken| taken as u8 > path as u8).or(Some(path));
    }

    /// Lets go of the buffers that an inject sends from. Doing it again changes nothing.
    pub fn take_copy(&mut self) -> Result {
        match self.rma.as_mut().and_then(|rma| rma.operands.as_mut()) {
            _ if self.is_copied => {}
            Some(operands) => (operands.values, operands.compare) = (operands.values.copy()?, operands.compare.copy()?),
            None => self.buffer = Buffer::Source(self.buffer.copy()?),
        }
        self.is_copied = true;
        Ok(())
    }

    /// Its first record. `answer` has the flags that ask for one, and `words` is room for what follows the header.
    pub fn opening<'a>(
        &self,
        handle: Handle,
        (answer, urgency): (u8, Urgency),
        payload: Payload<'a>,
        words: &'a mut [u64; EXTRA_WORDS],
    ) -> Outgoing<'a> {
        let (Envelope { flags, tag, data, .. }, len) = (self.envelope, self.len());
        let kind = match self.kind {
            OpKind::Send if answer == 0 && payload.len() == len => wire::MESSAGE,
            OpKind::Send => wire::SEND,
            OpKind::Write => wire::WRITE,
            OpKind::Read => wire::READ,
            OpKind::Atomic => wire::ATOMIC,
            OpKind::Ping => wire::PING,
        };
        let offers = answer & wire::OFFER != 0;
        let tag = self.operands().map_or(tag, |operands| wire::encode_atomic(operands.atomic, operands.family));
        let mut header = Header { kind, flags: wire::message_flags(flags) | answer, words: [tag, data] };
        let granted = if offers { &self.granted[..] } else { &[] };
        let extra = match kind {
            wire::MESSAGE => &[],
            _ => Opening::encode(&mut header, (handle, len), (self.regions(), granted), words),
        };
        let holdable = self.kind == OpKind::Send && !offers && urgency != Urgency::Final;
        Outgoing { header, extra, payload, total: len, holdable, urgency, pace: Pace::Plain }
    }
}
