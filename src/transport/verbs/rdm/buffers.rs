//! The registered buffers that frames are sent from and received into. They are shared by all links, and
//! registered in small blocks as links appear, so an endpoint that never uses the device pins almost nothing.

use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit};

use super::{
    credits::{Credits, MAX_WINDOW, MIN_WINDOW},
    wire::{LEAST_FRAGMENT, frame_size},
    work_id::WorkId,
};
use crate::base::Settings;
use crate::transport::verbs::device::{
    AccessFlags, CHAIN, ProtectionDomain, QueuePair, RegisteredBuffer, Result, Sge, SharedReceiveQueue, Slots,
};

/// The most buffers in a block. It has six large ones, of which three take a message of 64 KiB.
const BLOCK_FRAMES: usize = 16;
const LARGE_FRAGMENT: u16 = 22_272;
const _: () = assert!(6 * frame_size(LARGE_FRAGMENT) <= BLOCK_FRAMES * frame_size(LEAST_FRAGMENT));
/// Under this `RLIMIT_MEMLOCK` the buffers are small, since the limit would run out before the peers.
const AMPLE_MEMLOCK: u64 = 1 << 30;
const SEND_FRAMES: usize = 5 * BLOCK_FRAMES;
/// Receive buffers that no credit stands for, since a goodbye is sent without one.
const GOODBYE_FRAMES: usize = 4;
/// The buffers of a link with a receive queue of its own, one of which is for a goodbye. A device gives none back, so it
/// keeps what it gets at first: the most while there are shared buffers left, and then the usual.
pub const MOST_OWN_FRAMES: usize = 32;
const USUAL_OWN_FRAMES: usize = 8;

/// A page that peers read as a probe. It also holds the goodbye frame, and takes what our own probes read.
pub type ProbePage = RegisteredBuffer<4096>;
pub const GOODBYE_AT: usize = 64;
pub const PROBE_AT: usize = 128;

type Frames = Slots<{ BLOCK_FRAMES * frame_size(LEAST_FRAGMENT) }>;

/// The payload that an endpoint's buffers take.
pub fn fragment(settings: &Settings) -> u16 {
    let is_ample = getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|(limit, _)| limit >= AMPLE_MEMLOCK);
    if is_ample && !settings.small_buffers { LARGE_FRAGMENT } else { LEAST_FRAGMENT }
}

pub struct SendPool {
    pub frames: Frames,
    pub free: Vec<u16>,
    /// The frames of all links that have not ended.
    pub in_flight: usize,
}

impl SendPool {
    pub fn new(fragment: u16) -> Self {
        Self { frames: Frames::new(frame_size(fragment)), free: Vec::new(), in_flight: 0 }
    }

    /// Registers one more block, unless the pool is complete.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>) -> Result<bool> {
        let wanted = self.frames.len() < SEND_FRAMES;
        if wanted {
            self.free.extend(self.frames.grow(domain, AccessFlags::empty())?.map(|frame| frame as u16));
        }
        Ok(wanted)
    }
}

/// The buffers of a link's own receive queue.
#[derive(Default)]
pub struct OwnReceives {
    pub all: Vec<u32>,
    pub unposted: Vec<u32>,
}

/// Buffers that have been read are posted again in batches. With a shared queue no more of them wait than are spare,
/// so every credit stands for one that is posted. Without one, a link's credits wait with its buffers.
pub struct ReceivePool {
    pub queue: Option<Arc<SharedReceiveQueue>>,
    /// Buffers that wait for the shared queue, or else belong to no link.
    pub unposted: Vec<u32>,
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
    /// The buffers that each link adds.
    pub fn for_each_link(has_queue: bool) -> usize {
        if has_queue { MIN_WINDOW.into() } else { USUAL_OWN_FRAMES }
    }

    fn needed(&self, links: usize) -> usize {
        GOODBYE_FRAMES + self.shared + Self::for_each_link(self.queue.is_some()) * links
    }

    /// The most buffers that there can be besides those for each link, since they come in whole blocks.
    pub fn fixed(shared: usize) -> usize {
        GOODBYE_FRAMES + shared + BLOCK_FRAMES
    }

    pub fn new(
        domain: &Arc<ProtectionDomain>,
        (shared, fragment): (usize, u16),
        links: usize,
        has_queue: bool,
    ) -> Result<Self> {
        let depth = Self::fixed(shared) + Self::for_each_link(has_queue) * links;
        let queue = has_queue.then(|| SharedReceiveQueue::new(domain, depth as u32, 1)).transpose()?;
        let (frames, unposted) = (Frames::new(frame_size(fragment)), Vec::new());
        Ok(Self { queue, unposted, frames, spare: 0, shared, busy_links: 0, is_short: false })
    }

    /// Registers one more block, unless there are enough for so many links.
    pub fn grow(&mut self, domain: &Arc<ProtectionDomain>, links: usize) -> Result<bool> {
        let wanted = self.frames.len() < self.needed(links);
        if wanted {
            let frames = self.frames.grow(domain, AccessFlags::LOCAL_WRITE)?;
            self.unposted.extend(frames.clone().map(|frame| frame as u32));
            self.post_shared()?;
            self.spare += frames.filter(|&frame| frame >= GOODBYE_FRAMES).count();
        }
        Ok(wanted)
    }

    fn requests<'a>(&'a self, frames: &'a [u32]) -> impl Iterator<Item = (u64, Sge<'a>)> {
        frames.iter().map(|&frame| (WorkId::receive(frame as usize).0, self.frames.element(frame as usize)))
    }

    #[inline(never)]
    fn post_shared(&mut self) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        let posted = self.unposted.chunks(CHAIN).try_for_each(|frames| queue.receive_chain(self.requests(frames)));
        self.unposted.clear();
        posted
    }

    /// Posts the buffers that wait for the shared queue, if they are a batch or a credit may stand for one.
    #[inline]
    pub fn post_if_due(&mut self) {
        if self.unposted.len() > self.spare.min(CHAIN - 1)
            && let Err(failure) = self.post_shared()
        {
            log::warn!("receive buffers are lost: {failure}");
        }
    }

    pub fn post_own(&self, own: &mut OwnReceives, queue_pair: &QueuePair) -> Result<()> {
        let posted = own.unposted.chunks(CHAIN).try_for_each(|frames| queue_pair.receive_chain(self.requests(frames)));
        own.unposted.clear();
        posted
    }

    /// The window that a busy link should have. It is the least while memory cannot be had for all `links`.
    fn share(&self, links: usize) -> u16 {
        let complete = self.frames.len() >= self.needed(links);
        let loan = if complete { self.shared / self.busy_links.max(1) } else { 0 };
        (usize::from(MIN_WINDOW) + loan).min(MAX_WINDOW.into()) as u16
    }

    /// Spare buffers that are never lent: those of links that have gone, and what whole blocks add. A new link
    /// may need them.
    fn reserved(&self, links: usize) -> usize {
        self.frames.len().saturating_sub(self.needed(links)).min(self.spare)
    }

    /// Moves a busy link's window towards its share.
    pub fn lend(&mut self, credits: &mut Credits, links: usize) {
        if self.queue.is_none() {
            return;
        }
        let (share, reserved) = (self.share(links), self.reserved(links));
        self.spare -= reserved;
        credits.resize(share, &mut self.spare);
        self.spare += reserved;
        self.is_short |= credits.window() < share;
        self.post_if_due();
    }

    /// Sets a new link's first window aside, leaving some for the next.
    pub fn admit(&mut self, links: usize) -> Option<(u16, OwnReceives)> {
        if self.queue.is_none() {
            let free = self.unposted.len();
            // The buffers of links that have gone are kept for those that come.
            let lendable = self.needed(links).saturating_sub(self.frames.len() - free).min(free);
            let count = (lendable / 2).clamp(USUAL_OWN_FRAMES, MOST_OWN_FRAMES).min(free);
            let window = count.checked_sub(1).filter(|&window| window >= MIN_WINDOW.into())?;
            let all = self.unposted.split_off(free - count);
            return Some((window as u16, OwnReceives { unposted: all.clone(), all }));
        }
        let loan = self.spare.checked_sub(MIN_WINDOW.into())?.saturating_sub(self.reserved(links)) / 2;
        let window = usize::from(self.share(links)).min(usize::from(MIN_WINDOW) + loan);
        self.spare -= window;
        self.post_if_due();
        Some((window as u16, OwnReceives::default()))
    }

    /// Takes back what a destroyed link had.
    pub fn release(&mut self, window: u16, own: OwnReceives) {
        match self.queue {
            Some(_) => self.spare += usize::from(window),
            None => self.unposted.extend(own.all),
        }
    }
}
