//! The steps of every connect through rdma_cm: the address, the route, the request, and the peer's response.

use std::time::Duration;

use super::device::{CmId, CmOutcome, Connection, RdmaEvent, RdmaEventKind, Result};

/// A query may be lost, so one gets only a part of the connect's `timeout`. It may be repeated after `NoRoute`.
pub fn query_route(id: &CmId, timeout: Duration) -> Result<()> {
    id.resolve_route(timeout / 5)
}

/// Takes the step that an event calls for, and gives the outcome if there is one by now. The first step is the
/// caller's [`CmId::resolve_address`]. `request` is called as the request leaves, and gives its private data. An id
/// with no `connection` asks for a datagram queue pair.
pub fn advance(
    event: &RdmaEvent,
    id: &CmId,
    connection: Option<&Connection>,
    timeout: Duration,
    request: impl FnOnce() -> Vec<u8>,
) -> Result<Option<CmOutcome>> {
    match (&event.kind, connection) {
        (RdmaEventKind::AddressResolved, _) => query_route(id, timeout).map(|()| None),
        (RdmaEventKind::RouteResolved, Some(connection)) => connection.connect(&request()).map(|()| None),
        (RdmaEventKind::RouteResolved, None) => id.ask().map(|()| None),
        (RdmaEventKind::Response, Some(connection)) => connection.establish().map(|()| Some(CmOutcome::Established)),
        (RdmaEventKind::NoRoute(errno), _) => Ok(Some(CmOutcome::Failed(*errno))),
        (RdmaEventKind::Outcome(outcome), _) => Ok(Some(*outcome)),
        (RdmaEventKind::Response | RdmaEventKind::Request(_), _) => Ok(None),
    }
}
