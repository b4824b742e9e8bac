//! One link's moves, cut into requests. Those of one rail are posted and end in order.

use std::collections::VecDeque;

use slab::Slab;

use super::{
    note::RAILS,
    pair::Pair,
    rail::{BOUNCE, REQUESTS_PER_LINK, Rail},
};
use crate::{
    mem::{Loan, ViewMut},
    transport::{
        Direction,
        verbs::device::{DeviceError, LocalAccess, Pinned, RemoteMemory, Result, Sge},
    },
};

/// The longest request, and the bytes on their way on one queue pair: about 170 µs at 200 Gb/s.
const CHUNK: usize = 1 << 20;
const WINDOW: usize = 4 << 20;
/// Where in the rail's page a probe's byte lands.
const PROBE_AT: usize = 128;

/// The local side of a request.
#[derive(Clone)]
pub enum LocalPart {
    Pinned(Pinned),
    /// Up to [`BOUNCE`] bytes, which go inline or through a bounce buffer.
    Copied,
    /// It reads a byte of the peer's page. A write's completion does not say that its data is in the peer's memory. That
    /// of a read behind it does.
    Probe,
}

/// Contiguous bytes on both sides.
#[derive(Clone)]
pub struct Request {
    /// The move's place in the table. The first probe of a queue pair has none.
    pub owner: Option<usize>,
    pub offset: usize,
    pub len: usize,
    pub local: LocalPart,
    pub remote: RemoteMemory,
    /// The peer's key for its region, if this is an RMA.
    pub region: Option<u64>,
    /// Whether it must not be cut, since only the peer's device checks its range.
    pub is_whole: bool,
}

impl Request {
    pub fn probe(owner: Option<usize>) -> Self {
        let remote = RemoteMemory::default();
        Self { owner, offset: 0, len: 0, local: LocalPart::Probe, remote, region: None, is_whole: false }
    }
}

struct OpenMove {
    token: u64,
    /// Counts the link's moves.
    number: u64,
    direction: Direction,
    local: Loan,
    /// Its requests that have not ended.
    open: usize,
}

#[derive(Default)]
struct RailRequests {
    waiting: VecDeque<Request>,
    /// Each with its bounce buffer.
    posted: VecDeque<(Request, Option<usize>)>,
    bytes: usize,
}

/// Why no more could be posted.
#[derive(Eq, PartialEq)]
pub enum Posted {
    /// Nothing is left, or one of the queue pair's own requests has to end first.
    Enough,
    /// Other links' requests have to end first.
    Starved,
}

#[derive(Default)]
pub struct Moves {
    open: Slab<OpenMove>,
    count: u64,
    rails: [RailRequests; RAILS],
}

impl Moves {
    /// Gives the place by which its requests name the move. It needs at least one.
    #[inline]
    pub fn add(&mut self, token: u64, direction: Direction, local: Loan) -> usize {
        self.count += 1;
        self.open.insert(OpenMove { token, number: self.count, direction, local, open: 0 })
    }

    #[inline]
    pub fn queue(&mut self, rail: usize, request: Request) {
        request.owner.into_iter().for_each(|owner| self.open[owner].open += 1);
        self.rails[rail].waiting.push_back(request);
    }

    pub fn queue_first(&mut self, rail: usize, request: Request) {
        self.rails[rail].waiting.push_front(request);
    }

    #[inline]
    pub fn has_waiting(&self, rail: usize) -> bool {
        !self.rails[rail].waiting.is_empty()
    }

    pub fn uses(&self, rail: usize) -> bool {
        !self.rails[rail].waiting.is_empty() || !self.rails[rail].posted.is_empty()
    }

    /// The peer's key for the oldest request that is on its way.
    pub fn oldest_region(&self, rail: usize) -> Option<u64> {
        self.rails[rail].posted.front()?.0.region
    }

    /// Posts what may go on a rail, with this work id.
    #[inline]
    pub fn post(&mut self, (place, rail): (usize, &mut Rail), pair: &Pair, id: u64) -> Result<Posted> {
        let (RailRequests { waiting, posted, bytes }, Some(queue_pair)) = (&mut self.rails[place], &pair.queue_pair)
        else {
            return Ok(Posted::Enough);
        };
        while let Some(next) = waiting.front_mut().filter(|next| pair.is_up() || next.owner.is_none()) {
            let longest = CHUNK.min(rail.queues.domain.port().limits.message_size);
            let len = if next.is_whole { next.len } else { next.len.min(longest) };
            if posted.len() == REQUESTS_PER_LINK || *bytes + len.min(CHUNK) > WINDOW {
                break;
            } else if !rail.has_room(posted.len()) {
                return Ok(Posted::Starved);
            }
            let mut bounce = None;
            match (&next.local, next.owner.map(|owner| &mut self.open[owner])) {
                (LocalPart::Probe, _) | (_, None) => queue_pair.post(
                    id,
                    Direction::Pull,
                    (rail.page.element(PROBE_AT, 1), LocalAccess::Element),
                    pair.peer_probe,
                )?,
                (_, Some(work)) if work.local.has_ended() => {
                    return Err(DeviceError { call: "ibv_post_send", errno: libc::EFAULT });
                }
                (local, Some(work)) => {
                    let element = Sge::lent_part(&work.local, next.offset, len, 0);
                    let local = match local {
                        _ if work.direction == Direction::Push && len <= queue_pair.inline_size() => {
                            (element, LocalAccess::Inline)
                        }
                        LocalPart::Pinned(pinned) => (element, LocalAccess::Keys(pinned.keys)),
                        _ if !rail.has_free_bounce() => return Ok(Posted::Starved),
                        _ => {
                            // It is taken once the request is posted.
                            bounce = rail.free_bounces.last().copied();
                            let data =
                                work.local.part(next.offset, if work.direction == Direction::Push { len } else { 0 });
                            let fill = |to: ViewMut| (data.copy_to(to), len.min(BOUNCE)).1;
                            (rail.bounces.fill(bounce.unwrap_or(0), fill).1, LocalAccess::Element)
                        }
                    };
                    queue_pair.post(id, work.direction, local, next.remote)?;
                    work.open += usize::from(len < next.len);
                }
            }
            rail.note_posted();
            bounce.and_then(|_| rail.free_bounces.pop());
            *bytes += len;
            if len == next.len {
                posted.extend(waiting.pop_front().map(|request| (request, bounce)));
            } else {
                posted.push_back((Request { len, ..next.clone() }, bounce));
                (next.offset, next.len) = (next.offset + len, next.len - len);
                next.remote.address = next.remote.address.wrapping_add(len as u64);
            }
        }
        Ok(Posted::Enough)
    }

    /// Counts a rail's oldest request as done, and gives its move's token if that was the last.
    #[inline]
    pub fn finish_request(&mut self, (place, rail): (usize, &mut Rail)) -> Option<u64> {
        let (request, bounce) = self.rails[place].posted.pop_front()?;
        self.rails[place].bytes -= request.len;
        rail.note_ended();
        rail.free_bounces.extend(bounce);
        let (owner, work) = request.owner.map(|owner| (owner, &mut self.open[owner]))?;
        let target = work.local.target().filter(|local| work.direction == Direction::Pull && !local.has_ended());
        if let Some((target, bounce)) = target.zip(bounce) {
            target.write(request.offset, rail.bounces.view(bounce).slice(0, request.len));
        }
        work.open -= 1;
        (work.open == 0).then(|| self.open.remove(owner).token)
    }

    /// Forgets a move and gives `true`, unless the device is working on it.
    pub fn remove_if_still(&mut self, token: u64) -> bool {
        let Some((owner, _)) = self.open.iter().find(|(_, work)| work.token == token) else { return true };
        let is_still = self.rails.iter().flat_map(|rail| &rail.posted).all(|(request, _)| request.owner != Some(owner));
        if is_still {
            self.rails.iter_mut().for_each(|rail| rail.waiting.retain(|request| request.owner != Some(owner)));
            self.open.remove(owner);
        }
        is_still
    }

    /// For when the queue pairs have been destroyed. Gives the moves' tokens, oldest first.
    pub fn abandon(self, rails: &mut [Rail]) -> impl Iterator<Item = u64> + use<> {
        for (rail, RailRequests { posted, .. }) in rails.iter_mut().zip(self.rails) {
            rail.note_orphans(posted.len());
            rail.free_bounces.extend(posted.into_iter().filter_map(|(_, bounce)| bounce));
        }
        let mut moves = Vec::from_iter(self.open.into_iter().map(|(_, work)| (work.number, work.token)));
        moves.sort_unstable();
        moves.into_iter().map(|(_, token)| token)
    }
}
