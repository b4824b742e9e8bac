//! The registered buffers that frames are sent from and received into. They are shared by all links, and
//! registered in small blocks as links appear, so an endpoint that never uses the device pins almost nothing.

use std::sync::Arc;

use super::{
    credits::{Credits, MAX_WINDOW, MIN_WINDOW},
    wire::FRAME,
    work_id::WorkId,
};
use crate::transport::verbs::device::{
    AccessFlags, ProtectionDomain, RegisteredBuffer, Result, SharedReceiveQueue, Slots,
};

const BLOCK_FRAMES: usize = 16;
pub const SEND_FRAMES: usize = 5 * BLOCK_FRAMES;
/// Receive buffers that no credit stands for, since a goodbye is sent without one.
const GOODBYE_FRAMES: usize = 4;

/// A page that peers read as a probe. It also holds the goodbye frame, and takes what our own probes read.
pub type ProbePage = RegisteredBuffer<4096>;
pub const GOODBYE_AT: usize = 64;
pub const PROBE_AT: usize = 128;

type Frames = Slots<FRAME, { BLOCK_FRAMES * FRAME }>;

#[derive(Default)]
pub struct SendPool {
    pub frames: Frames,
    pub free: Vec<u16>,
}

impl SendPool {
    /// Registers one more block, unless the pool is complete.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>) -> Result<bool> {
        let wanted = self.frames.len() < SEND_FRAMES;
        if wanted {
            self.free.extend(self.frames.grow(domain, AccessFlags::empty())?.map(|frame| frame as u16));
        }
        Ok(wanted)
    }
}

/// Every buffer is posted, but for the moment in which its frame is read.
pub struct ReceivePool {
    pub queue: Arc<SharedReceiveQueue>,
    pub frames: Frames,
    /// Buffers that are in no link's window.
    pub spare: usize,
    /// How many buffers, beyond each link's least, are there to be lent to busy links.
    shared: usize,
    /// Links that brought records in the last watch interval.
    pub busy_links: usize,
    /// A link got less than its share, so idle links should give theirs back.
    pub is_short: bool,
}

impl ReceivePool {
    fn needed(shared: usize, links: usize) -> usize {
        GOODBYE_FRAMES + shared + usize::from(MIN_WINDOW) * links
    }

    /// The most buffers that so many links can need, in whole blocks.
    pub fn depth(shared: usize, links: usize) -> usize {
        Self::needed(shared, links).next_multiple_of(BLOCK_FRAMES)
    }

    pub fn new(domain: &Arc<ProtectionDomain>, shared: usize, links: usize) -> Result<Self> {
        let queue = SharedReceiveQueue::new(domain, Self::depth(shared, links) as u32, 1)?;
        Ok(Self { queue, frames: Frames::default(), spare: 0, shared, busy_links: 0, is_short: false })
    }

    /// Registers one more block, unless there are enough for so many links.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>, links: usize) -> Result<bool> {
        let wanted = self.frames.len() < Self::depth(self.shared, links);
        if wanted {
            for frame in self.frames.grow(domain, AccessFlags::LOCAL_WRITE)? {
                self.post(frame)?;
                self.spare += usize::from(frame >= GOODBYE_FRAMES);
            }
        }
        Ok(wanted)
    }

    #[inline(always)]
    pub fn post(&self, frame: usize) -> Result<()> {
        self.queue.receive(WorkId::receive(frame).0, &[self.frames.element(frame)])
    }

    /// The window that a busy link should have. It is the least while memory cannot be had for all `links`.
    fn share(&self, links: usize) -> u16 {
        let complete = self.frames.len() >= Self::depth(self.shared, links);
        let loan = if complete { self.shared / self.busy_links.max(1) } else { 0 };
        (usize::from(MIN_WINDOW) + loan).min(MAX_WINDOW.into()) as u16
    }

    /// Spare buffers that are never lent: those of links that have gone, and what whole blocks add. A new link
    /// may need them.
    fn reserved(&self, links: usize) -> usize {
        self.frames.len().saturating_sub(Self::needed(self.shared, links)).min(self.spare)
    }

    /// Moves a busy link's window towards its share.
    pub fn lend(&mut self, credits: &mut Credits, links: usize) {
        let (share, reserved) = (self.share(links), self.reserved(links));
        self.spare -= reserved;
        credits.resize(share, &mut self.spare);
        self.spare += reserved;
        self.is_short |= credits.window() < share;
    }

    /// Sets a new link's first window aside, leaving some for the next.
    pub fn admit(&mut self, links: usize) -> Option<u16> {
        let loan = self.spare.checked_sub(MIN_WINDOW.into())?.saturating_sub(self.reserved(links)) / 2;
        let window = usize::from(self.share(links)).min(usize::from(MIN_WINDOW) + loan);
        self.spare -= window;
        Some(window as u16)
    }
}
