//! Operations as the application posts them.

use crate::{
    base::{Flags, RmaIovs},
    mem::{
        Buffer,
        atomic::{Atomic, Family},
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

#[derive(Clone, Copy)]
pub struct Operands {
    pub atomic: Atomic,
    pub family: Family,
    pub values: Buffer,
    pub compare: Buffer,
}

#[derive(Clone, Copy, Default)]
pub struct Transmit {
    pub envelope: Envelope,
    /// What a send or a write sends, or what a read or a fetching atomic fills.
    pub buffer: Buffer,
    /// The regions of an RMA or an atomic, as long as the data.
    pub remote: RmaIovs,
    pub operands: Option<Operands>,
}

impl Transmit {
    /// The bytes that the operation moves or works on.
    #[inline(always)]
    pub fn len(&self) -> usize {
        if self.operands.is_some() { self.remote.len() } else { self.buffer.len() }
    }
}

#[derive(Clone, Copy)]
pub struct Receive {
    pub source: u64,
    pub context: u64,
    pub flags: Flags,
    pub tag: u64,
    pub ignore: u64,
    pub buffer: Buffer,
}
