//! Operations as the application posts them. The engine takes a request's buffers only if it accepts the operation.

use crate::{
    base::{Flags, RmaIov, RmaIovs},
    mem::{
        Buffer, SourceBuffer, TargetBuffer, View,
        atomic::{Atomic, Family, Op},
    },
};

/// What every transmit operation has.
#[derive(Clone, Copy, Default)]
pub struct Envelope {
    pub destination: u64,
    pub context: u64,
    /// The operation's flags, and those that name its kind in a completion.
    pub flags: Flags,
    pub tag: u64,
    pub data: u64,
}

impl Envelope {
    #[inline(always)]
    pub fn with_data(self, data: u64) -> Self {
        Self { data, flags: self.flags | Flags::REMOTE_CQ_DATA, ..self }
    }
}

/// The rights that an atomic needs.
#[inline]
pub fn atomic_access(op: Op, family: Family) -> Flags {
    match family {
        Family::Base => Flags::REMOTE_WRITE,
        _ if op == Op::Read => Flags::REMOTE_READ,
        _ => Flags::REMOTE_ACCESS,
    }
}

pub struct Operands {
    pub atomic: Atomic,
    pub family: Family,
    pub values: SourceBuffer,
    pub compare: SourceBuffer,
}

/// An atomic on one region, as the quick tier takes it. Each view is as long as the region's part, or empty if the
/// atomic has no use for it.
#[derive(Clone, Copy)]
pub struct ShortAtomic<'a> {
    pub atomic: Atomic,
    pub family: Family,
    pub iov: RmaIov,
    pub values: View<'a>,
    pub compare: View<'a>,
}

impl ShortAtomic<'_> {
    /// The most bytes that it works on.
    pub const LONGEST: usize = 8;
}

/// What an RMA or an atomic has beyond a send.
#[derive(Default)]
pub struct Rma {
    /// The target's memory, as long as the data.
    pub iovs: RmaIovs,
    pub operands: Option<Operands>,
}

impl Rma {
    /// The rights that an operation with these flags needs in its regions.
    #[inline]
    pub fn access(&self, flags: Flags) -> Flags {
        match &self.operands {
            Some(operands) => atomic_access(operands.atomic.op, operands.family),
            None if flags.contains(Flags::READ) => Flags::REMOTE_READ,
            None => Flags::REMOTE_WRITE,
        }
    }
}

/// A send, an RMA or an atomic.
pub struct Transmit<'a> {
    pub envelope: Envelope,
    /// What a send or a write sends, or what a read or a fetching atomic fills.
    pub buffer: &'a mut Buffer,
    pub rma: Option<&'a mut Rma>,
}

impl Transmit<'_> {
    /// The bytes that the operation moves or works on.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.rma.as_ref().map_or(self.buffer.len(), |rma| rma.iovs.len())
    }
}

pub struct Receive {
    pub source: u64,
    pub context: u64,
    pub flags: Flags,
    pub tag: u64,
    pub ignore: u64,
    pub buffer: TargetBuffer,
}

/// Untagged (0) and tagged (1) messages are matched apart, and complete in order apart.
#[inline(always)]
pub fn class_of(flags: Flags) -> usize {
    usize::from(flags.contains(Flags::TAGGED))
}
