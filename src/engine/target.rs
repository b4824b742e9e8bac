//! RMA and atomics at the target. Key, bounds and access are checked here, whatever the initiator has checked.

use super::{
    Core, Counted, Engine, Operands,
    handles::Handle,
    outbox::Reply,
    transfer::Purpose,
    wire::{self, Opening, Taken, Untaken},
};
use crate::{
    base::{
        Error, Flags, Path, PeerId, Result, RmaIov, RmaIovs,
        limits::{ATOMIC_SIZE, INJECT_SIZE},
        refuse,
    },
    domain::{Completion, Side},
    mem::{
        View,
        atomic::{Family, Op},
    },
    transport::{Header, Transport},
};

/// A peer's access to our regions.
#[derive(Clone, Copy)]
pub struct Access {
    /// `REMOTE_READ` or `REMOTE_WRITE`, with `ATOMIC` for an atomic.
    pub kind: Flags,
    regions: RmaIovs,
    changes: bool,
    data: Option<u64>,
}

impl Access {
    fn new(opening: &Opening, kind: Flags, changes: bool) -> Self {
        Self { kind, regions: opening.regions, changes, data: opening.data() }
    }
}

/// What the initiator is told of an access that is not allowed.
pub fn refusal() -> Error {
    refuse!(
        FI_EACCES,
        "an RMA or atomic was refused: the key is unknown, or the range or the right is not the region's"
    )
}

fn atomic_access(op: Op, family: Family) -> Flags {
    match family {
        Family::Base => Flags::REMOTE_WRITE,
        _ if op == Op::Read => Flags::REMOTE_READ,
        _ => Flags::REMOTE_READ | Flags::REMOTE_WRITE,
    }
}

/// The rights that an operation needs.
#[inline]
pub fn access_of(flags: Flags, operands: Option<&Operands>) -> Flags {
    match operands {
        Some(operands) => atomic_access(operands.atomic.op, operands.family),
        None if flags.contains(Flags::READ) => Flags::REMOTE_READ,
        None => Flags::REMOTE_WRITE,
    }
}

impl Core {
    #[inline]
    pub(super) fn answer(&mut self, peer: PeerId, to: Option<Handle>, outcome: Result, path: Option<Path>) {
        match to {
            Some(to) => self.reply(peer, Reply::Done { to, outcome, path }),
            None if outcome.is_err() => self.report_refusal(peer),
            None => {}
        }
    }

    /// The initiator has reported the write as a success. It is told now, and again by its next remote flush.
    #[cold]
    fn report_refusal(&mut self, peer: PeerId) {
        let traffic = &mut self.peers[peer].traffic;
        traffic.refused = true;
        if !matches!(traffic.replies.back(), Some(Reply::Refused)) {
            self.reply(peer, Reply::Refused);
        }
    }

    #[cold]
    pub(super) fn deny(&mut self, peer: PeerId, to: Option<Handle>) {
        log::info!("refused a peer's RMA or atomic: the key is unknown, or the range or the right is not the region's");
        self.answer(peer, to, Err(Error::FI_EACCES), None);
    }

    /// Tells the application of an access that has succeeded.
    pub(super) fn note_access(&mut self, peer: PeerId, access: &Access) {
        for (index, piece) in access.regions.iter().enumerate().filter(|_| access.changes) {
            if access.regions.iter().take(index).all(|earlier| earlier.key != piece.key) {
                self.regions.get(piece.key).into_iter().for_each(|region| region.note_write());
            }
        }
        if let Some(data) = access.data {
            let class = if access.kind.contains(Flags::ATOMIC) { Flags::empty() } else { Flags::RMA };
            let completion = Completion::new(0, access.kind | class | Flags::REMOTE_CQ_DATA);
            let completion = Completion { len: access.regions.len(), data, source: self.source(peer), ..completion };
            self.report.write(Side::Receive, completion, Ok(()), 0);
        }
        let counted = if access.kind.contains(Flags::REMOTE_READ) { Counted::RemoteRead } else { Counted::RemoteWrite };
        self.report.count(counted, false);
    }

    #[inline(always)]
    pub(super) fn on_put(&mut self, peer: PeerId, header: Header, data: View) {
        let [address, key] = header.words;
        let piece = RmaIov { address, len: data.len() as u64, key };
        let Some(region) = self.regions.get(key) else { return self.deny(peer, None) };
        let Some(buffer) = region.admit(piece, Flags::REMOTE_WRITE) else { return self.deny(peer, None) };
        data.copy_to(buffer.first_iov());
        region.note_write();
        self.report.count(Counted::RemoteWrite, false);
    }

    pub(super) fn on_write(&mut self, peer: PeerId, opening: &Opening, data: View) {
        let Some(buffer) = self.regions.admit(&opening.regions, Flags::REMOTE_WRITE) else {
            return self.deny(peer, opening.answer());
        };
        let access = Access::new(opening, Flags::REMOTE_WRITE, true);
        if opening.header.flags & wire::OFFER != 0 {
            return self.exchange(peer, (Purpose::Access(access), buffer), opening.handle, &opening.granted);
        }
        buffer.write(0, data);
        if data.len() < opening.len {
            return self.follow(peer, (Purpose::Access(access), buffer), (data.len(), opening.len), opening.answer());
        }
        self.note_access(peer, &access);
        self.answer(peer, opening.answer(), Ok(()), None);
    }

    pub(super) fn on_read(&mut self, peer: PeerId, opening: &Opening) -> Taken {
        let Some(buffer) = self.regions.admit(&opening.regions, Flags::REMOTE_READ) else {
            self.deny(peer, Some(opening.handle));
            return Ok(());
        };
        let access = Access::new(opening, Flags::REMOTE_READ, false);
        if opening.len > INJECT_SIZE {
            self.exchange(peer, (Purpose::Access(access), buffer), opening.handle, &opening.granted);
            return Ok(());
        }
        // The bytes as they are now, whatever comes before the answer can go.
        let mut bytes = self.budget.buffer(opening.len).ok_or(Untaken::NoMemory)?;
        buffer.append_to(&mut bytes);
        self.reply(peer, Reply::Result { to: opening.handle, bytes });
        self.note_access(peer, &access);
        Ok(())
    }

    pub(super) fn on_atomic(&mut self, peer: PeerId, opening: &Opening, operands: View) -> Taken {
        let (atomic, family) = wire::decode_atomic(opening.header.words[0]).ok_or(Untaken::Nonsense)?;
        let whole = opening.regions.iter().all(|piece| (piece.len as usize).is_multiple_of(atomic.size()));
        if !whole || opening.len > ATOMIC_SIZE || operands.len() != atomic.operand_len(opening.len) {
            return Err(Untaken::Nonsense);
        }
        let Some(buffer) = self.regions.admit(&opening.regions, atomic_access(atomic.op, family)) else {
            self.deny(peer, opening.answer());
            return Ok(());
        };
        let mut old =
            (family != Family::Base).then(|| self.budget.buffer(opening.len).ok_or(Untaken::NoMemory)).transpose()?;
        atomic.apply(&buffer, operands, old.as_mut());
        let kind = Flags::ATOMIC | if old.is_some() { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        self.note_access(peer, &Access::new(opening, kind, atomic.op != Op::Read));
        match old {
            Some(bytes) => self.reply(peer, Reply::Result { to: opening.handle, bytes }),
            None => self.answer(peer, opening.answer(), Ok(()), None),
        }
        Ok(())
    }

    /// Only a flush hears of refused writes; a fence's ping leaves the news for it.
    pub(super) fn on_ping(&mut self, peer: PeerId, opening: &Opening) {
        let refused = opening.header.words[0] != 0 && std::mem::take(&mut self.peers[peer].traffic.refused);
        self.answer(peer, Some(opening.handle), if refused { Err(Error::FI_EACCES) } else { Ok(()) }, None);
    }
}

impl<T: Transport> Engine<T> {
    /// Ends the accesses in progress to a region that is being closed.
    pub fn forget_region(&mut self, key: u64) {
        self.core.regions.forget(key);
        let uses = |access: &Access| access.regions.iter().any(|piece| piece.key == key);
        if self.core.accesses > 0 {
            let wanted = |purpose: &Purpose| matches!(purpose, Purpose::Access(access) if uses(access));
            self.end_transfers(wanted, T::abandon_move, Error::FI_EACCES);
        }
        self.serve_if_due();
    }
}
