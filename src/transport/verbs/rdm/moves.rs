//! Bulk data by RDMA. Memory is registered for one transfer and deregistered after it: with no cache, a buffer
//! that was unmapped and mapped again can never be taken for the old one.

use std::{collections::VecDeque, sync::Arc};

use super::{wire::KeyEpoch, work_id::WorkId};
use crate::{
    base::{RmaIov, RmaIovs},
    mem::Loan,
    transport::{
        Direction, Move,
        verbs::device::{
            AccessFlags, Connection, PinnedRegion, PostFlags, ProtectionDomain, RemoteMemory, Result, SendOpcode, Sge,
        },
    },
};

const CHUNK: usize = 1 << 20;
pub const CHUNKS_IN_FLIGHT: usize = 2;
/// Registrations for one peer. A million sends may wait for their match, and further ones go in records.
const MOST_GRANTED: usize = 1024;

/// One end of a queue pair for RDMA. Once it is dropped, the device moves nothing more for it.
pub struct RdmaQp(pub Connection);

impl Drop for RdmaQp {
    fn drop(&mut self) {
        self.0.disconnect();
    }
}

/// A region for each span of a buffer.
fn register(domain: &Arc<ProtectionDomain>, buffer: &Loan, access: AccessFlags) -> Result<Vec<PinnedRegion>> {
    let mut offset = 0;
    let spans = buffer.iovs().iter().map(|span| {
        offset += span.len;
        buffer.slice(offset - span.len, span.len)
    });
    spans.map(|span| PinnedRegion::new(domain, span, access)).collect()
}

struct RdmaMove {
    token: u64,
    direction: Direction,
    local: Vec<PinnedRegion>,
    /// What is still to be posted: from this byte of this span, and these pieces.
    span: usize,
    offset: usize,
    remote: RmaIovs,
    /// A write's completion does not say that its data has landed. That of a read behind it does.
    needs_probe: bool,
    in_flight: usize,
}

impl RdmaMove {
    fn next_chunk(&mut self, limit: usize) -> Option<(SendOpcode, Sge<'_>)> {
        let region = self.local.get(self.span)?;
        let span = region.loan();
        let piece = self.remote.iter().find(|piece| piece.len > 0)?;
        let (start, len) = (self.offset, limit.min(piece.len as usize).min(span.len() - self.offset));
        self.remote = self.remote.slice(len, usize::MAX);
        self.offset += len;
        if self.offset == span.len() {
            (self.span, self.offset) = (self.span + 1, 0);
        }
        let remote = RemoteMemory { address: piece.address, key: piece.key as u32 };
        let operation = match self.direction {
            Direction::Pull => SendOpcode::Read { from: remote },
            Direction::Push => SendOpcode::Write { to: remote, immediate: None },
        };
        Some((operation, Sge::lent_part(span, start, len, region.local_key())))
    }
}

/// What one peer may move data from or to, and the queue pair that it does so through.
pub struct Granted {
    /// First, so that the queue pair is gone before the regions are.
    pub queue_pair: Option<RdmaQp>,
    pub epoch: KeyEpoch,
    /// Oldest first. A region whose loan has ended stays until its release, and a newer one may have got its key.
    regions: VecDeque<PinnedRegion>,
}

impl Granted {
    pub fn new(epoch: KeyEpoch) -> Self {
        Self { queue_pair: None, epoch, regions: VecDeque::new() }
    }

    pub fn add(&mut self, domain: &Arc<ProtectionDomain>, buffer: &Loan, way: Direction) -> Result<Option<RmaIovs>> {
        if self.regions.len() >= MOST_GRANTED {
            return Ok(None);
        }
        let access = if way == Direction::Pull { AccessFlags::REMOTE_READ } else { AccessFlags::REMOTE_WRITE };
        Ok(RmaIovs::collect(register(domain, buffer, access)?.into_iter().map(|region| {
            let (RemoteMemory { address, key }, len) = (region.remote(), region.loan().len() as u64);
            self.regions.push_back(region);
            RmaIov { address, len, key: u64::from(self.epoch.0) << 32 | u64::from(key) }
        })))
    }

    pub fn remove(&mut self, pieces: &RmaIovs) {
        for piece in pieces.iter() {
            let oldest = self.regions.iter().position(|region| region.remote().key == piece.key as u32);
            oldest.and_then(|index| self.regions.remove(index));
        }
    }
}

/// One queue pair's moves, which are posted and end in order.
#[derive(Default)]
pub struct Bulk {
    transfers: VecDeque<RdmaMove>,
    in_flight: usize,
}

impl Bulk {
    pub fn tokens(&self) -> impl Iterator<Item = u64> {
        self.transfers.iter().map(|transfer| transfer.token)
    }

    /// The move must not be empty.
    pub fn add(&mut self, domain: &Arc<ProtectionDomain>, work: &Move) -> Result<()> {
        let access = if work.direction == Direction::Pull {
            AccessFlags::read_sink(domain.port())
        } else {
            AccessFlags::empty()
        };
        self.transfers.push_back(RdmaMove {
            token: work.token,
            direction: work.direction,
            local: register(domain, &work.local, access)?,
            span: 0,
            offset: 0,
            remote: work.remote.slice(0, work.local.len()),
            needs_probe: work.direction == Direction::Push,
            in_flight: 0,
        });
        Ok(())
    }

    /// Posts as many chunks as may be on their way. `probe` is a byte that may be read, and where to.
    pub fn pump(
        &mut self,
        queue_pair: &Connection,
        work: WorkId,
        message_size: usize,
        probe: (RemoteMemory, Sge),
    ) -> Result<()> {
        for transfer in &mut self.transfers {
            loop {
                if self.in_flight == CHUNKS_IN_FLIGHT {
                    return Ok(());
                }
                let post =
                    |operation, element: Sge| queue_pair.post(work.0, operation, &[element], PostFlags::SIGNALED);
                if let Some((operation, element)) = transfer.next_chunk(CHUNK.min(message_size)) {
                    post(operation, element)?;
                } else if std::mem::take(&mut transfer.needs_probe) {
                    post(SendOpcode::Read { from: probe.0 }, probe.1)?;
                } else {
                    break;
                }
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
        if oldest.in_flight > 0 || oldest.remote.len() > 0 || oldest.needs_probe {
            return None;
        }
        self.transfers.pop_front().map(|transfer| transfer.token)
    }

    /// Forgets a move, unless the device is working on it.
    pub fn remove_if_still(&mut self, token: u64) -> bool {
        self.transfers.retain(|transfer| transfer.token != token || transfer.in_flight > 0);
        self.tokens().all(|other| other != token)
    }
}
