//! What a target says about our operations. `None` is the result for a record that makes no sense.

use super::{
    Core, Ended,
    handles::Handle,
    operation::{Operation, Stage},
    ordering::{Kind, Standing},
    target::refusal,
    wire,
};
use crate::{
    base::{Error, Fallback, Flags, Path, PeerId, limits::INJECT_SIZE, refuse},
    transport::{Moved, Record},
};

impl Core {
    /// The operation that an answer names: `Some(None)` if that has ended, and `None` if it cannot be meant.
    #[inline]
    pub(super) fn answered(&mut self, peer: PeerId, handle: Handle) -> Option<Option<&mut Operation>> {
        let Some(operation) = self.operations.get_mut(handle) else { return Some(None) };
        if operation.peer != peer || !operation.answered {
            return None;
        }
        self.peers[peer].traffic.in_flight.note_answer(operation.covers);
        Some(Some(operation).filter(|operation| operation.stage != Stage::Succeeded))
    }

    pub(super) fn on_done(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let [handle, code] = record.header.words;
        let Some(operation) = self.answered(peer, handle)? else { return Some(()) };
        if let Some(index) = record.header.flags.checked_sub(1) {
            operation.path = Some(*[Path::Cma, Path::VerbsRdma].iter().find(|&&path| path as u8 == index)?);
        }
        let outcome = match code {
            0 => Ok(()),
            _ if code == Error::FI_EACCES.0 as u64 => Err(refusal()),
            _ if code == Error::FI_ECANCELED.0 as u64 && operation.cancelling => Err(Error::FI_ECANCELED),
            _ => return None,
        };
        self.end_operation(handle, outcome);
        Some(())
    }

    /// The message may now wait for ever, so what can be let past it is.
    pub(super) fn on_unexpected(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let Some(operation) = self.answered(peer, record.header.words[0])? else { return Some(()) };
        if operation.kind != Kind::Send {
            return None;
        }
        // To the application, an inject has completed already.
        let standing = if operation.has(Flags::REPORTABLE) { Standing::Unexpected } else { Standing::None };
        let mut old = std::mem::replace(&mut operation.standing, standing);
        // A later tag may be the one that the receiver waits for.
        let leaves_order = operation.has(Flags::TAGGED) && std::mem::take(&mut operation.in_order);
        self.peers.busy(peer).in_flight.set(Kind::Send, &mut old, standing);
        if leaves_order {
            self.report_in_order(peer, 1);
        }
        Some(())
    }

    /// The write has completed, so its failure gets an entry with no context, as that of an inject does.
    #[cold]
    pub(super) fn on_refused(&mut self, peer: PeerId) {
        let (address, flags) = (self.peers[peer].address, Flags::RMA | Flags::WRITE);
        let error =
            refuse!(FI_EACCES, "a completed write to {address} is lost: its region was closed before it arrived");
        self.report.conclude(flags, &Ended::bare(0, flags, Err(error)));
    }

    pub(super) fn on_request(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let ([handle, to], mut extra) = (record.header.words, [0]);
        let len = *record.extra.read_words(&mut extra)?.first()? as usize;
        let Some(operation) = self.answered(peer, handle)? else { return Some(()) };
        let is_offer = operation.stage == Stage::Awaiting && operation.done == 0;
        if !is_offer || !matches!(operation.kind, Kind::Send | Kind::Write) || len > operation.buffer.len() {
            return None;
        }
        operation.stage = Stage::Streaming { to, len };
        let fallback = if record.header.flags == 0 { Fallback::Unavailable } else { Fallback::Refused };
        operation.fallback = operation.fallback.or(Some(fallback).filter(|_| operation.len() > INJECT_SIZE));
        self.peers.busy(peer).streams.push_back(handle);
        Some(())
    }

    pub(super) fn on_result(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let ([handle, offset], len) = (record.header.words, record.payload.len());
        let Some(operation) = self.answered(peer, handle)? else { return Some(()) };
        let total = operation.buffer.len();
        if !operation.has(Flags::READ) || offset != operation.done as u64 || len > total - operation.done {
            return None;
        }
        operation.buffer.write(operation.done, record.payload);
        operation.done += len;
        operation.note_path(if record.path == Path::Inject && len < total { Path::Sar } else { record.path });
        if record.header.flags & wire::OFFER != 0 {
            operation.fallback = operation.fallback.or(Some(Fallback::Unavailable));
        }
        if operation.done == total {
            self.end_operation(handle, Ok(()));
        }
        Some(())
    }

    /// A direct copy that fails is tried again through the target, which knows what the error is.
    pub(super) fn on_moved_directly(&mut self, handle: Handle, outcome: Moved) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        if let Moved::Done(path) = outcome {
            operation.path = Some(path);
            return self.end_operation(handle, Ok(()));
        }
        (operation.stage, operation.fallback) = (Stage::Queued, Some(Fallback::Refused));
        let peer = operation.peer;
        self.peers[peer].clear = false;
        let traffic = self.peers.busy(peer);
        traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::None);
        let head = traffic.backlog.front().and_then(|&head| self.operations.get_mut(head));
        traffic.backlog.insert(usize::from(head.is_some_and(|head| head.stage == Stage::Sending)), handle);
    }
}
