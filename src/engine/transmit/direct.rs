//! The direct protocol: we move the data of a write or a read ourselves, and the target's engine does not hear of it.

use super::operation::{Operation, Stage};
use crate::{
    base::{Fallback, Flags},
    engine::{handles::Handle, protocol::OpKind},
    transport::{Copies, Direction, Move},
};

/// Says whether the move has started.
pub fn begin(operation: &mut Operation, transport: &mut impl Copies, handle: Handle) -> bool {
    let direction = if operation.kind == OpKind::Read { Direction::Pull } else { Direction::Push };
    let (local, remote) = (operation.buffer.loan(), *operation.regions());
    let started =
        transport.start_move(operation.peer, Move { token: handle, direction, local, remote, remote_is_regions: true });
    if started {
        // If the copy is refused, its second try must not wait for what was posted after it.
        operation.envelope.flags -= Flags::FENCE;
        operation.stage = Stage::Moving;
    }
    started
}

/// A copy that fails is tried again through the target, which knows what the error is.
pub fn fall_back(operation: &mut Operation) {
    (operation.stage, operation.fallback) = (Stage::Queued, Some(Fallback::Refused));
}
