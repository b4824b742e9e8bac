//! What a target, or a direct copy, says about our operations.

use super::{
    Transmitter,
    operation::{Operation, Stage},
    ordering::Standing,
    rendezvous,
};
use crate::{
    base::{Error, Fallback, Flags, Path, PeerId, refuse},
    engine::{
        common::Common,
        handles::Handle,
        protocol::OpKind,
        report::Ended,
        wire::{self, Taken, Untaken},
    },
    transport::{Moved, Record},
};

/// What the initiator is told of an access that is not allowed.
pub fn refusal() -> Error {
    refuse!(
        FI_EACCES,
        "an RMA or atomic was refused: the key is unknown, or the range or the right is not the region's"
    )
}

fn on_done(operation: &mut Operation, record: &Record) -> Taken<crate::base::Result> {
    if let Some(index) = record.header.flags.checked_sub(1) {
        let path = [Path::Cma, Path::VerbsRdma, Path::Mapped, Path::Tcp].into_iter().find(|&path| path as u8 == index);
        operation.path = Some(path.ok_or(Untaken::Violation)?);
    }
    match record.header.words[1] {
        0 => Ok(Ok(())),
        code if code == Error::FI_EACCES.0 as u64 => Ok(Err(refusal())),
        code if code == Error::FI_ECANCELED.0 as u64 && operation.cancelling => Ok(Err(Error::FI_ECANCELED)),
        _ => Err(Untaken::Violation),
    }
}

/// Takes a fragment of what a read or an atomic fetches, and says whether it is the last.
fn on_result(operation: &mut Operation, record: &Record) -> Taken<bool> {
    let (offset, len, total) = (record.header.words[1], record.payload.len(), operation.buffer.len());
    let fits = operation.has(Flags::READ) && offset == operation.done as u64 && len <= total - operation.done;
    operation.buffer.target().filter(|_| fits).ok_or(Untaken::Violation)?.write(operation.done, record.payload);
    operation.done += len;
    operation.note_path(if record.path == Path::Inject && len < total { Path::Sar } else { record.path });
    if record.header.flags & wire::OFFER != 0 {
        operation.fallback = operation.fallback.or(Some(Fallback::Unavailable));
    }
    Ok(operation.done == total)
}

impl Transmitter {
    /// Takes a record whose first word names one of our operations. One that has ended meanwhile is no fault.
    pub fn on_answer(&mut self, common: &mut Common, peer: PeerId, record: &Record) -> Taken {
        let handle = record.header.words[0];
        let Some(operation) = self.operations.get_mut(handle) else { return Ok(()) };
        if operation.peer != peer || !operation.answered {
            return Err(Untaken::Violation);
        }
        let in_flight = &mut self.queues[peer].traffic.in_flight;
        in_flight.note_answer(operation.covers);
        match record.header.kind {
            _ if operation.stage == Stage::Succeeded => {}
            wire::DONE => on_done(operation, record).map(|outcome| self.end(common, handle, outcome))?,
            wire::RESULT if on_result(operation, record)? => self.end(common, handle, Ok(())),
            wire::RESULT => {}
            wire::REQUEST => {
                rendezvous::on_request(operation, record).map(|()| common.outbox.add_stream(peer, handle))?
            }
            // The message may now wait for ever, so what can be let past it is.
            wire::UNEXPECTED if operation.kind == OpKind::Send => {
                // To the application, an inject has completed already.
                let standing = if operation.has(Flags::REPORTABLE) { Standing::Unexpected } else { Standing::None };
                in_flight.set(OpKind::Send, &mut operation.standing, standing);
                common.outbox.schedule(peer);
                // A later tag may be the one that the receiver waits for.
                if operation.has(Flags::TAGGED) && std::mem::take(&mut operation.in_order) {
                    self.report_in_order(common, peer, 1);
                }
            }
            _ => return Err(Untaken::Violation),
        }
        Ok(())
    }

    /// The write has completed, so its failure gets an entry with no context, as that of an inject does.
    #[cold]
    pub fn on_refused(common: &mut Common, peer: PeerId) {
        let (address, flags) = (common.peers[peer].address, Flags::RMA | Flags::WRITE);
        let error =
            refuse!(FI_EACCES, "a completed write to {address} is lost: its region was closed before it arrived");
        common.report.conclude(flags, &Ended::bare(0, flags, Err(error)));
    }

    /// The lent message with this ticket has gone in records after all.
    pub fn on_withdrawn(&mut self, peer: PeerId, ticket: u64) {
        let lent = self.queues[peer].traffic.unconfirmed.front().filter(|front| front.0 == ticket);
        lent.and_then(|lent| self.operations.get_mut(lent.1)).into_iter().for_each(|it| it.path = Some(Path::Sar));
    }

    pub fn on_moved(&mut self, common: &mut Common, handle: Handle, outcome: Moved) {
        let Some(operation) = self.operations.get_mut(handle) else { return };
        if let Moved::Done(path) = outcome {
            operation.path = Some(path);
            return self.end(common, handle, Ok(()));
        }
        // A copy that fails is tried again through the target, which knows what the error is.
        (operation.stage, operation.fallback) = (Stage::Queued, Some(Fallback::Refused));
        common.outbox.schedule(operation.peer);
        let queue = &mut self.queues[operation.peer];
        queue.clear = false;
        queue.traffic.in_flight.set(operation.kind, &mut operation.standing, Standing::None);
        let head = queue.traffic.backlog.front().and_then(|&head| self.operations.get(head));
        queue.traffic.backlog.insert(usize::from(head.is_some_and(|head| head.stage == Stage::Sending)), handle);
    }
}
