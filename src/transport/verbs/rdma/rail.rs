//! What an endpoint has on one port for the RDMA of all its links.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc};

use crate::{
    base::limits::INJECT_SIZE,
    transport::verbs::device::{
        AccessFlags, CmChannel, CmId, CompletionChannel, Depths, DeviceCompletionQueue, DeviceError, LinkLayer,
        ProtectionDomain, Queues, RegisteredBuffer, Result, Slots, WorkCompletion, WorkCompletions,
    },
};

/// Requests on their way for one link, and for all. Past half of the latter a link gets only `FEWEST`, so that a few
/// dead peers cannot stop the others.
pub const REQUESTS_PER_LINK: usize = 32;
const REQUESTS: usize = 1024;
const FEWEST: usize = 2;
pub const DEPTHS: Depths =
    Depths { sends: REQUESTS_PER_LINK as u32, receives: 1, send_elements: 1, receive_elements: 1, inline: 64 };

/// Memory that is not registered goes through a bounce buffer up to this length.
pub const BOUNCE: usize = INJECT_SIZE;
const MOST_BOUNCES: usize = 128;
const BACKLOG: i32 = 1024;

/// A page that peers read as a probe, and that takes what our own probes read.
pub type RailPage = RegisteredBuffer<4096>;

/// Where a rail's queue pairs connect through rdma_cm.
pub struct RailListener {
    pub events: Arc<CmChannel>,
    id: Option<CmId>,
}

pub struct Rail {
    pub queues: Queues,
    pub notifications: Arc<CompletionChannel>,
    /// `None` if its queue pairs are siblings of the links'.
    pub listener: Option<RailListener>,
    pub page: Arc<RailPage>,
    pub bounces: Slots<{ 16 * BOUNCE }>,
    pub free_bounces: Vec<usize>,
    /// The requests whose completions may yet be in the queue, and those of them whose queue pair has gone.
    in_flight: usize,
    orphans: usize,
    /// The links that wait for others' requests to end.
    pub starved: Vec<usize>,
    /// Completions that have been taken from the queue and not handled.
    pub completions: VecDeque<WorkCompletion>,
}

impl Rail {
    /// The first rail shares the endpoint's `page`.
    pub fn new(domain: &Arc<ProtectionDomain>, page: Option<Arc<RailPage>>) -> Result<Self> {
        let port = domain.port();
        let notifications = CompletionChannel::new(port)?;
        let queue = DeviceCompletionQueue::new(port, REQUESTS, Some(&notifications))?;
        let events = (page.is_none() || port.link == LinkLayer::Iwarp).then(CmChannel::new).transpose()?;
        let make_page = || RailPage::new(domain, AccessFlags::REMOTE_READ | AccessFlags::read_sink(port)).map(Arc::new);
        let (domain, shared_receives) = (domain.clone(), None);
        Ok(Self {
            page: page.map_or_else(make_page, Ok)?,
            queues: Queues { domain, send_completions: queue.clone(), receive_completions: queue, shared_receives },
            notifications,
            listener: events.map(|events| RailListener { events, id: None }),
            bounces: Slots::new(BOUNCE),
            free_bounces: Vec::new(),
            in_flight: 0,
            orphans: 0,
            starved: Vec::new(),
            completions: VecDeque::new(),
        })
    }

    /// Where requests for queue pairs are taken, from now on.
    pub fn listen(&mut self) -> Result<SocketAddr> {
        let missing = DeviceError { call: "rdma_listen", errno: libc::EADDRNOTAVAIL };
        let RailListener { events, id } = self.listener.as_mut().ok_or(missing)?;
        if id.is_none() {
            let listener = CmId::new(events, u64::MAX, self.queues.domain.port().address)?;
            listener.listen(BACKLOG)?;
            *id = Some(listener);
        }
        id.as_ref().and_then(CmId::local_address).ok_or(missing)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.in_flight > 0 || !self.completions.is_empty() || !self.starved.is_empty()
    }

    /// Whether a poll would get further now.
    pub fn has_news(&self) -> bool {
        !self.completions.is_empty() || self.in_flight == 0 && !self.starved.is_empty()
    }

    /// Whether a link that has so many requests on their way may post another.
    #[inline]
    pub fn has_room(&self, posted: usize) -> bool {
        let most = REQUESTS.min(self.queues.domain.port().limits.completion_depth);
        self.in_flight < if posted < FEWEST { most } else { most / 2 }
    }

    #[inline]
    pub fn note_posted(&mut self) {
        self.in_flight += 1;
    }

    /// For requests whose queue pair has been destroyed. Each may have left a completion, or not.
    pub fn note_orphans(&mut self, count: usize) {
        self.orphans += count;
    }

    /// For a request that has ended, of a queue pair that is still there.
    #[inline]
    pub fn note_ended(&mut self) {
        self.in_flight -= 1;
    }

    /// Moves all that is in the completion queue to `completions`.
    #[inline]
    pub fn take_completions(&mut self) {
        const BATCH: usize = 16;
        let mut room = WorkCompletions::<BATCH>::default();
        while self.in_flight > 0 {
            let taken = self.queues.send_completions.poll(&mut room);
            self.completions.extend(taken);
            if taken.len() < BATCH {
                self.in_flight -= std::mem::take(&mut self.orphans);
                break;
            }
        }
    }

    /// Makes sure of a free bounce buffer, if there can be one.
    #[inline]
    pub fn has_free_bounce(&mut self) -> bool {
        if self.free_bounces.is_empty() && self.bounces.len() < MOST_BOUNCES {
            let domain = &self.queues.domain;
            self.free_bounces.extend(self.bounces.grow(domain, AccessFlags::read_sink(domain.port())).unwrap_or(0..0));
        }
        !self.free_bounces.is_empty()
    }
}
