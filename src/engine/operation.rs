//! An operation of ours that could not end in the call that posted it: what it waits for, and how it ends.

use smallvec::SmallVec;

use super::{
    Core, Ended, Envelope, Operands, Service, Transmit,
    handles::{Handle, Keyed},
    ordering::{Kind, Standing, Unanswered},
    receive::class_of,
};
use crate::{
    base::{Error, Fallback, Flags, Path, PeerId, Result, RmaIov, RmaIovs},
    mem::{Buffer, Scratch},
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
    /// It has succeeded, and its completion waits for those of earlier sends.
    Succeeded,
}

/// What an RMA or an atomic has beyond a send. It is kept apart since a million sends may wait for their match.
#[derive(Default)]
pub struct Target {
    pub regions: RmaIovs,
    pub operands: Option<Operands>,
}

pub struct Operation {
    pub envelope: Envelope,
    pub buffer: Buffer,
    pub target: Option<Box<Target>>,
    pub peer: PeerId,
    pub kind: Kind,
    pub sequence: u64,
    pub stage: Stage,
    pub standing: Standing,
    /// Bytes sent, or for a read, received.
    pub done: usize,
    pub path: Option<Path>,
    pub fallback: Option<Fallback>,
    /// Whether the target answers it.
    pub answered: bool,
    /// Whether it is among its peer's `queued`, and in one of its `in_order`.
    pub is_queued: bool,
    pub in_order: bool,
    /// Whether the target has been asked to drop it.
    pub cancelling: bool,
    pub granted: SmallVec<[RmaIov; 1]>,
    /// Holds the data of an inject that could not go within its call.
    pub copy: Scratch,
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
        self.target.as_ref().map_or(&RmaIovs::NONE, |target| &target.regions)
    }

    #[inline]
    pub fn operands(&self) -> Option<&Operands> {
        self.target.as_ref()?.operands.as_ref()
    }

    /// The bytes that it moves or works on.
    #[inline]
    pub fn len(&self) -> usize {
        self.target.as_ref().map_or(self.buffer.len(), |target| target.regions.len())
    }

    pub fn granted(&self) -> RmaIovs {
        RmaIovs::collect(self.granted.iter().copied()).unwrap_or_default()
    }

    /// The widest path that a fragment took is the operation's.
    #[inline]
    pub fn note_path(&mut self, path: Path) {
        self.path = self.path.filter(|&taken| taken as u8 > path as u8).or(Some(path));
    }

    /// Lets go of the buffers that an inject sends from. Doing it again changes nothing.
    pub fn take_copy(&mut self) -> Result {
        if !self.copy.is_empty() {
            return Ok(());
        }
        let mut copy = Scratch::default();
        match self.target.as_mut().and_then(|target| target.operands.as_mut()) {
            Some(operands) => {
                (operands.values, operands.compare) = (copy.copy(&operands.values)?, copy.copy(&operands.compare)?)
            }
            None => self.buffer = copy.copy(&self.buffer)?,
        }
        self.copy = copy;
        Ok(())
    }
}

impl Core {
    /// An operation with no regions or operands.
    #[inline(always)]
    pub(super) fn add_operation(&mut self, peer: PeerId, envelope: Envelope, buffer: Buffer, stage: Stage) -> Handle {
        self.sequence += 1;
        let state = &mut self.peers[peer];
        state.outstanding += 1;
        state.queued += 1;
        let operation = Operation {
            envelope,
            buffer,
            target: None,
            peer,
            kind: Kind::of(envelope.flags),
            sequence: self.sequence,
            stage,
            standing: Standing::None,
            done: 0,
            path: None,
            fallback: None,
            answered: false,
            is_queued: true,
            in_order: false,
            cancelling: false,
            granted: SmallVec::new(),
            copy: Scratch::default(),
            covers: Unanswered::default(),
        };
        self.operations.insert(&mut state.operations, operation)
    }

    /// Puts an operation at the end of its peer's backlog.
    #[inline]
    pub(super) fn add_to_backlog(&mut self, peer: PeerId, request: &Transmit, awaits_match: bool) -> Handle {
        self.recall_departed(peer);
        let handle = self.add_operation(peer, request.envelope, request.buffer, Stage::Queued);
        let state = &mut self.peers[peer];
        state.traffic.backlog.push_back(handle);
        let Some(operation) = self.operations.get_mut(handle) else { return handle };
        if !matches!(operation.kind, Kind::Send | Kind::Ping) {
            let mut target = self.spare_targets.pop().unwrap_or_default();
            *target = Target { regions: request.remote, operands: request.operands };
            operation.target = Some(target);
        } else if operation.kind == Kind::Send && self.config.service == Service::Connected {
            operation.in_order = true;
            state.traffic.in_order[class_of(operation.envelope.flags)].push_back(handle);
        }
        operation.is_queued = !awaits_match;
        state.queued -= usize::from(awaits_match);
        handle
    }

    /// Takes an operation out of the tables, with no word to the application.
    #[inline(always)]
    pub(super) fn remove_operation(&mut self, peer: PeerId, handle: Handle) {
        let state = &mut self.peers[peer];
        let mut operation = self.operations.remove(&mut state.operations, handle);
        state.outstanding -= 1;
        state.queued -= usize::from(operation.is_queued);
        let unblocks = operation.standing == Standing::Steps || operation.in_order || state.unwanted;
        state.traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::None);
        if !operation.granted.is_empty() {
            self.peers.busy(peer).releasing.push(operation.granted());
        } else if unblocks {
            self.peers.busy(peer);
        }
        if let Some(target) = operation.target.filter(|_| self.spare_targets.len() < self.config.transmit_size) {
            self.spare_targets.push(target);
        }
    }

    pub(super) fn end_operation(&mut self, handle: Handle, outcome: Result) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        if !operation.in_order {
            return self.report_operation(handle, outcome);
        }
        let (peer, class) = (operation.peer, class_of(operation.envelope.flags));
        if outcome.is_ok() {
            operation.stage = Stage::Succeeded;
            self.peers[peer].queued -= usize::from(std::mem::take(&mut operation.is_queued));
            self.peers[peer].traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::None);
        } else if operation.stage != Stage::Succeeded {
            self.report_operation(handle, outcome);
        }
        self.report_in_order(peer, class);
    }

    /// Reports the sends of a connection that no earlier one holds up any more.
    pub(super) fn report_in_order(&mut self, peer: PeerId, class: usize) {
        while let Some(&handle) = self.peers.busy(peer).in_order[class].front() {
            match self.operations.get_mut(handle).filter(|operation| operation.in_order) {
                Some(operation) if operation.stage != Stage::Succeeded => return,
                Some(_) => self.report_operation(handle, Ok(())),
                None => {}
            }
            self.peers[peer].traffic.in_order[class].pop_front();
        }
    }

    fn report_operation(&mut self, handle: Handle, outcome: Result) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        let (peer, sequence, Envelope { context, flags, .. }) =
            (operation.peer, operation.sequence, operation.envelope);
        match outcome {
            _ if operation.kind == Kind::Ping => {}
            Ok(()) => {
                operation.path.into_iter().for_each(|path| self.stats.note(path, operation.len()));
                operation.fallback.into_iter().for_each(|fallback| self.stats.note_fallback(fallback));
                self.stats.atomics += u64::from(operation.kind == Kind::Atomic);
                if flags.contains(Flags::DIVERTED) {
                    self.report.diverted.push(Ended::bare(context, flags, outcome));
                } else {
                    self.report.transmitted(context, flags);
                }
            }
            Err(_) => self.report.conclude(flags, &Ended::bare(context, flags, outcome)),
        }
        let refused_write = flags.contains(Flags::WRITE) || operation.kind == Kind::Ping;
        self.remove_operation(peer, handle);
        if !self.flushes.is_empty() {
            let outcome = if outcome == Err(Error::FI_EACCES) && !refused_write { Ok(()) } else { outcome };
            self.advance_flushes(peer, sequence, outcome);
        }
    }
}
