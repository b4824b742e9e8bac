//! Bulk data by RDMA. Memory is registered for one transfer and deregistered after it: with no cache, a buffer
//! that was unmapped and mapped again can never be taken for the old one.

use std::{collections::VecDeque, sync::Arc};

use hashbrown::HashMap;

use super::link::Work;
use crate::{
    base::{Piece, Pieces},
    mem::Buffer,
    transport::{
        Direction, Move,
        verbs::device::{Access, Element, Operation, PostFlags, ProtectionDomain, QueuePair, Region, Remote, Result},
    },
};

/// Frames queue behind chunks, so this bounds their delay.
const CHUNK: usize = 1 << 20;
pub const CHUNKS_IN_FLIGHT: usize = 2;

/// Each span of a buffer, with its region.
fn register(domain: &Arc<ProtectionDomain>, buffer: &Buffer, access: Access) -> Result<Vec<(Buffer, Region)>> {
    let mut offset = 0;
    let spans = buffer.spans().map(|span| {
        offset += span.len;
        buffer.slice(offset - span.len, span.len)
    });
    spans.map(|span| Ok((span, Region::new(domain, &span, access)?))).collect()
}

struct Transfer {
    /// `None` once it has been stopped.
    token: Option<u64>,
    direction: Direction,
    local: Vec<(Buffer, Region)>,
    /// What is still to be posted: from this byte of this span, and these pieces.
    span: usize,
    offset: usize,
    remote: Pieces,
    in_flight: usize,
}

impl Transfer {
    fn next_chunk(&mut self, limit: usize) -> Option<(Operation<'static>, Element<'static>)> {
        let (span, region) = self.local.get(self.span)?;
        let piece = self.remote.iter().find(|piece| piece.len > 0)?;
        let chunk = span.slice(self.offset, limit.min(piece.len as usize));
        self.remote = self.remote.slice(chunk.len(), usize::MAX);
        self.offset += chunk.len();
        if self.offset == span.len() {
            (self.span, self.offset) = (self.span + 1, 0);
        }
        let remote = Remote { address: piece.address, key: piece.key as u32 };
        let operation = match self.direction {
            Direction::Pull => Operation::Read { from: remote },
            Direction::Push => Operation::Write { to: remote, immediate: None },
        };
        Some((operation, Element::lent(&chunk, region.local_key())))
    }
}

/// What one peer may move data from or to, by remote key.
#[derive(Default)]
pub struct Exposed(HashMap<u32, Region>);

impl Exposed {
    pub fn add(&mut self, domain: &Arc<ProtectionDomain>, buffer: &Buffer, way: Direction) -> Result<Option<Pieces>> {
        let access = if way == Direction::Pull { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
        Ok(Pieces::collect(register(domain, buffer, access)?.into_iter().map(|(span, region)| {
            let Remote { address, key } = region.remote();
            self.0.insert(key, region);
            Piece { address, len: span.len() as u64, key: key.into() }
        })))
    }

    pub fn remove(&mut self, pieces: &Pieces) {
        for piece in pieces.iter() {
            self.0.remove(&(piece.key as u32));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// One link's moves, which are posted and end in order.
#[derive(Default)]
pub struct Bulk {
    transfers: VecDeque<Transfer>,
    in_flight: usize,
}

impl Bulk {
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The move must not be empty.
    pub fn add(&mut self, domain: &Arc<ProtectionDomain>, work: &Move) -> Result<()> {
        let access = if work.direction == Direction::Pull { Access::read_sink(domain.port()) } else { Access::empty() };
        self.transfers.push_back(Transfer {
            token: Some(work.token),
            direction: work.direction,
            local: register(domain, &work.local, access)?,
            span: 0,
            offset: 0,
            remote: work.remote.slice(0, work.local.len()),
            in_flight: 0,
        });
        Ok(())
    }

    /// Posts as many chunks as may be on their way.
    pub fn pump(&mut self, queue_pair: &QueuePair, work: Work, message_size: usize) -> Result<()> {
        for transfer in &mut self.transfers {
            loop {
                if self.in_flight == CHUNKS_IN_FLIGHT {
                    return Ok(());
                }
                let Some((operation, element)) = transfer.next_chunk(CHUNK.min(message_size)) else { break };
                queue_pair.post(work.0, operation, &[element], PostFlags::SIGNALED)?;
                transfer.in_flight += 1;
                self.in_flight += 1;
            }
        }
        Ok(())
    }

    /// Counts the oldest chunk as done, and gives its move's token if that was the last.
    pub fn finish_chunk(&mut self) -> Option<u64> {
        let oldest = self.transfers.front_mut()?;
        oldest.in_flight -= 1;
        self.in_flight -= 1;
        if oldest.in_flight > 0 || oldest.remote.len() > 0 {
            return None;
        }
        self.transfers.pop_front()?.token
    }

    fn position(&self, token: u64) -> Option<usize> {
        self.transfers.iter().position(|transfer| transfer.token == Some(token))
    }

    /// Whether the device is working on a move.
    pub fn is_moving(&self, token: u64) -> bool {
        self.position(token).is_some_and(|at| self.transfers[at].in_flight > 0)
    }

    /// Forgets a move. The device must have finished its chunks, though their completions may be unread.
    pub fn stop(&mut self, token: u64) {
        let Some(at) = self.position(token) else { return };
        match &mut self.transfers[at] {
            Transfer { in_flight: 0, .. } => drop(self.transfers.remove(at)),
            transfer => (transfer.token, transfer.local, transfer.remote) = (None, Vec::new(), Pieces::default()),
        }
    }
}
