//! Atomics, which the target's processor runs on every transport.

use super::{RmaTarget, access, deny};
use crate::{
    base::{Flags, PeerId, RmaIov, limits::ATOMIC_SIZE},
    domain::Region,
    engine::{
        common::Common,
        outbox::Reply,
        report::Counted,
        request::atomic_access,
        wire::{
            self, Opening, Taken, Untaken,
            short_atomic::{HEAD, LEN_SHIFT, LONGEST},
            short_read::{ANSWER, DENIED},
        },
    },
    mem::{
        View,
        atomic::{Atomic, Family, Op},
    },
};

/// Runs a short atomic and appends its answer to `reply`, if the region allows it.
#[inline(always)]
fn apply(
    region: &Region,
    (atomic, family): (Atomic, Family),
    iov: RmaIov,
    operands: View,
    mut reply: Option<&mut Vec<u8>>,
) -> bool {
    // The processor adds to a word in one instruction, and that needs no loan.
    if atomic.op == Op::Sum
        && atomic.is_word()
        && (family == Family::Base || region.view(iov).is_some())
        && let Some([operand]) = operands.words_at(0)
        && let Some(old) = region.view_mut(iov).and_then(|word| word.fetch_add(operand))
    {
        reply.into_iter().for_each(|bytes| View::from(&[iov.len, old][..]).append_to(bytes));
        return true;
    }
    let Some(memory) = region.admit(iov, atomic_access(atomic.op, family)) else { return false };
    reply.iter_mut().for_each(|bytes| bytes.extend_from_slice(&iov.len.to_ne_bytes()));
    atomic.apply(&memory, operands, reply);
    true
}

impl RmaTarget {
    /// Gives the payload of the reply, if the atomic fetches. After an error, nothing has been done.
    #[inline(always)]
    pub fn on_short_atomic(
        &mut self,
        common: &mut Common,
        peer: PeerId,
        [address, key]: [u64; 2],
        payload: View,
    ) -> Taken<Option<Vec<u8>>> {
        let [head] = payload.words_at(0).ok_or(Untaken::Violation)?;
        let (atomic, family) = wire::decode_atomic(head).ok_or(Untaken::Violation)?;
        let (len, operands) = ((head >> LEN_SHIFT) as usize, payload.slice(HEAD, usize::MAX));
        // The size of an element is a power of two.
        if len > LONGEST || len & (atomic.size() - 1) != 0 || operands.len() != atomic.operand_len(len) {
            return Err(Untaken::Violation);
        }
        let mut reply = (family != Family::Base).then(|| common.outbox.bytes(ANSWER + LONGEST)).transpose()?;
        let iov = RmaIov { address, len: len as u64, key };
        let Some(region) =
            self.regions.get(key).filter(|it| apply(it, (atomic, family), iov, operands, reply.as_mut()))
        else {
            match &mut reply {
                Some(bytes) => bytes.extend_from_slice(&DENIED.to_ne_bytes()),
                None => deny(common, peer, None),
            }
            return Ok(reply);
        };
        if atomic.op != Op::Read {
            region.note_write();
        }
        common.report.count(if reply.is_some() { Counted::RemoteRead } else { Counted::RemoteWrite }, false);
        Ok(reply)
    }

    pub fn on_atomic(&mut self, common: &mut Common, peer: PeerId, opening: &Opening, operands: View) -> Taken {
        let (atomic, family) = wire::decode_atomic(opening.header.words[0]).ok_or(Untaken::Violation)?;
        let whole = opening.regions.iter().all(|iov| (iov.len as usize).is_multiple_of(atomic.size()));
        if !whole || opening.len > ATOMIC_SIZE || operands.len() != atomic.operand_len(opening.len) {
            return Err(Untaken::Violation);
        }
        let Some(memory) = self.regions.admit(&opening.regions, atomic_access(atomic.op, family)) else {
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
