//! Links that have ended for the engine, and whose last bytes have not reached the peer's host.
//!
//! The socket has to stay open until then. The kernel would answer the peer's next write to a closed one with a reset,
//! and drop what it has not sent.

use std::{os::fd::AsFd, time::Duration};

use super::link::Link;
use crate::{base::PeerId, mem::Scatter};

/// The reads with which one turn drops the peer's data, which must not fill our buffer while the peer waits to write.
const READS_PER_TURN: usize = 64;

pub struct ClosingLink {
    pub peer: PeerId,
    link: Box<Link>,
    /// How much of the stream had arrived at the last turn, and since when.
    acknowledged: u64,
    since: Duration,
}

impl ClosingLink {
    pub fn new(peer: PeerId, mut link: Box<Link>, now: Duration) -> Self {
        link.give_back_buffers();
        link.pacing.settle(&link.socket);
        Self { peer, link, acknowledged: 0, since: now }
    }

    /// Says whether it goes on. It gives up once the peer has taken nothing for `patience`.
    pub fn advance(&mut self, scratch: &mut [u8], (patience, variable): (Duration, &str), now: Duration) -> bool {
        let link = &mut self.link;
        link.write();
        for _ in 0..READS_PER_TURN {
            match Scatter::default().with(scratch).read(link.socket.as_fd()) {
                Ok(0) => break,
                Ok(_) => {}
                Err(_) => return false,
            }
        }
        let acknowledged = link.acknowledged();
        if std::mem::replace(&mut self.acknowledged, acknowledged) < acknowledged {
            self.since = now;
        }
        let is_owing = acknowledged < link.output.promised() && link.failure.is_none();
        if is_owing && now - self.since >= patience {
            let peer = link.listener.map_or("itself".into(), |listener| listener.to_string());
            log::warn!("a close may drop messages to {peer}, which has taken none for {patience:?}; see {variable}");
            return false;
        }
        is_owing
    }
}
