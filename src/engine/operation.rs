//! An operation of ours that could not end in the call that posted it: what it waits for, and how it ends.

use super::{Core, Ended, Transmit, handles::Handle, wire};
use crate::{
    base::{Error, Fallback, Flags, Path, PeerId, Pieces, Result},
    transport::{Moved, Record},
};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Stage {
    Queued,
    /// Its first fragment has gone, and it is still at the head of the backlog.
    Sending,
    /// For the transport's word that its records no longer depend on us.
    Unconfirmed,
    /// For the target's answer.
    Awaiting,
    /// The target has asked for its first `len` bytes in records.
    Streaming {
        to: Handle,
        len: usize,
    },
    /// A direct copy, of which the target does not hear.
    Moving,
}

pub struct Operation {
    pub request: Transmit,
    pub peer: PeerId,
    pub sequence: u64,
    pub stage: Stage,
    /// Bytes sent, or for a read, received.
    pub done: usize,
    pub path: Option<Path>,
    pub fallback: Option<Fallback>,
    /// Whether the target answers it.
    pub answered: bool,
    pub exposed: Pieces,
    /// The count of unanswered writes when it opened, all of which its answer covers.
    pub covers: u64,
}

impl Operation {
    #[inline]
    pub fn flags(&self) -> Flags {
        self.request.envelope.flags
    }

    #[inline]
    pub fn is_rma(&self) -> bool {
        self.flags().intersects(Flags::RMA | Flags::ATOMIC)
    }

    /// Whether the engine made it, for a flush or a fence.
    #[inline]
    pub fn is_internal(&self) -> bool {
        !self.flags().intersects(Flags::SEND | Flags::READ | Flags::WRITE)
    }

    /// The widest path that a fragment took is the operation's.
    #[inline]
    pub fn note_path(&mut self, path: Path) {
        self.path = self.path.filter(|&taken| taken as u8 > path as u8).or(Some(path));
    }
}

impl Core {
    #[inline]
    pub(super) fn add_operation(&mut self, peer: PeerId, request: &Transmit, stage: Stage) -> Handle {
        self.sequence += 1;
        self.peers[peer].outstanding += 1;
        self.operations.insert(Operation {
            request: *request,
            peer,
            sequence: self.sequence,
            stage,
            done: 0,
            path: None,
            fallback: None,
            answered: false,
            exposed: Pieces::default(),
            covers: 0,
        })
    }

    pub(super) fn end_operation(&mut self, handle: Handle, outcome: Result) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        let (peer, sequence, envelope) = (operation.peer, operation.sequence, &operation.request.envelope);
        match outcome {
            _ if operation.is_internal() => {}
            Ok(()) => {
                operation.path.into_iter().for_each(|path| self.stats.note(path, operation.request.len()));
                operation.fallback.into_iter().for_each(|fallback| self.stats.note_fallback(fallback));
                self.stats.atomics += u64::from(envelope.flags.contains(Flags::ATOMIC));
                if envelope.flags.contains(Flags::DIVERTED) {
                    self.report.diverted.push(Ended::bare(envelope.context, envelope.flags, outcome));
                } else {
                    self.report.transmitted(envelope.context, envelope.flags);
                }
            }
            Err(_) => self.report.conclude(envelope.flags, &Ended::bare(envelope.context, envelope.flags, outcome)),
        }
        let traffic = &mut self.peers[peer].traffic;
        if operation.stage != Stage::Queued {
            traffic.begun -= 1;
            traffic.begun_rma -= usize::from(operation.is_rma());
        }
        let unblocks = traffic.barrier.take_if(|barrier| *barrier == handle).is_some();
        if operation.exposed.count() > 0 {
            self.peers.busy(peer).concealing.push(operation.exposed);
        } else if unblocks {
            self.peers.busy(peer);
        }
        let refused_write = operation.flags().contains(Flags::WRITE) || operation.is_internal();
        self.operations.remove(handle);
        self.peers[peer].outstanding -= 1;
        if !self.flushes.is_empty() {
            self.advance_flushes(
                peer,
                sequence,
                outcome.or_else(|error| match error {
                    Error::ACCESS if !refused_write => Ok(()),
                    error => Err(error),
                }),
            );
        }
    }

    /// The operation that an answer names: `Some(None)` if that has ended, and `None` if it cannot be meant.
    #[inline]
    pub(super) fn answered(&mut self, peer: PeerId, handle: Handle) -> Option<Option<&mut Operation>> {
        let Some(operation) = self.operations.get_mut(handle) else { return Some(None) };
        self.peers[peer].traffic.unanswered.answer(operation.covers);
        (operation.peer == peer && operation.answered).then_some(Some(operation))
    }

    pub(super) fn on_done(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let [handle, code] = record.header.words;
        let Some(operation) = self.answered(peer, handle)? else { return Some(()) };
        if let Some(index) = record.header.flags.checked_sub(1) {
            operation.path = Some(*[Path::Cma, Path::VerbsRdma].iter().find(|&&path| path as u8 == index)?);
        }
        let outcome = match code {
            0 => Ok(()),
            _ if code == Error::ACCESS.0 as u64 => Err(super::target::refusal()),
            _ => return None,
        };
        self.end_operation(handle, outcome);
        Some(())
    }

    pub(super) fn on_request(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let ([handle, to], mut extra) = (record.header.words, [0]);
        let len = *record.extra.read_words(&mut extra)?.first()? as usize;
        let Some(operation) = self.answered(peer, handle)? else { return Some(()) };
        let is_offer =
            operation.stage == Stage::Awaiting && operation.done == 0 && operation.request.operands.is_none();
        if !is_offer || operation.flags().contains(Flags::READ) || len > operation.request.buffer.len() {
            return None;
        }
        operation.stage = Stage::Streaming { to, len };
        let fallback = if record.header.flags == 0 { Fallback::Unavailable } else { Fallback::Refused };
        operation.fallback = operation.fallback.or(Some(fallback));
        self.peers.busy(peer).streams.push_back(handle);
        Some(())
    }

    pub(super) fn on_result(&mut self, peer: PeerId, record: &Record) -> Option<()> {
        let ([handle, offset], len) = (record.header.words, record.payload.len());
        let Some(operation) = self.answered(peer, handle)? else { return Some(()) };
        let buffer = &operation.request.buffer;
        let total = buffer.len();
        if !operation.flags().contains(Flags::READ) || offset != operation.done as u64 || len > total - operation.done {
            return None;
        }
        buffer.write(operation.done, record.payload);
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
        traffic.begun -= 1;
        traffic.begun_rma -= 1;
        traffic.barrier.take_if(|barrier| *barrier == handle);
        let head = traffic.backlog.front().and_then(|&head| self.operations.get_mut(head));
        traffic.backlog.insert(usize::from(head.is_some_and(|head| head.stage == Stage::Sending)), handle);
    }
}
