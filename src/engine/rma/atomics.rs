//! Atomics, which the target's processor runs on every transport.

use super::{RmaTarget, access, deny};
use crate::{
    base::{Flags, PeerId, limits::ATOMIC_SIZE},
    engine::{
        common::Common,
        outbox::Reply,
        wire::{self, Opening, Taken, Untaken},
    },
    mem::{
        View,
        atomic::{Family, Op},
    },
};

impl RmaTarget {
    pub fn on_atomic(&mut self, common: &mut Common, peer: PeerId, opening: &Opening, operands: View) -> Taken {
        let (atomic, family) = wire::decode_atomic(opening.header.words[0]).ok_or(Untaken::Violation)?;
        let whole = opening.regions.iter().all(|iov| (iov.len as usize).is_multiple_of(atomic.size()));
        if !whole || opening.len > ATOMIC_SIZE || operands.len() != atomic.operand_len(opening.len) {
            return Err(Untaken::Violation);
        }
        let Some(memory) = self.admit(&opening.regions, wire::atomic_access(atomic.op, family)) else {
            deny(common, peer, opening.answer());
            return Ok(());
        };
        let mut old = (family != Family::Base).then(|| common.outbox.bytes(opening.len)).transpose()?;
        atomic.apply(&memory, operands, old.as_mut());
        let kind = Flags::ATOMIC | if old.is_some() { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        self.report(common, peer, &access(opening, kind, atomic.op != Op::Read));
        match old {
            Some(bytes) => common.outbox.reply(peer, Reply::Result { to: opening.handle, bytes }),
            None => common.outbox.answer(peer, opening.answer(), Ok(()), None),
        }
        Ok(())
    }
}
