//! From the engine's grants and moves to keys and requests: how the local memory is reached, and on which rails.

use std::collections::VecDeque;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{
    keys::DevicePlace,
    link::{RdmaCommon, RdmaLink},
    moves::{LocalPart, Request},
    note::RdmaTraits,
    rail::BOUNCE,
    regions::{DescribedPin, SHORTEST_STRIPED},
};
use crate::{
    base::{Flags, PeerId, RmaIov, RmaIovs},
    mem::Loan,
    transport::{
        Direction, Move,
        verbs::device::{AccessFlags, LinkLayer, Pinned, RemoteMemory},
    },
};

/// Grants to one peer. A million sends may wait for their match, and further ones go in records.
const MOST_GRANTED: usize = 1024;
/// A granted piece's key has the device's in its lower half, then the rail, and then the generation.
const RAIL_SHIFT: u32 = 32;
const GENERATION_SHIFT: u32 = 33;

struct Grant {
    pieces: RmaIovs,
    _pins: SmallVec<[Pinned; 2]>,
    _buffer: Loan,
}

/// A part of a move's remote memory, on one rail.
struct RemotePart {
    rail: usize,
    memory: RemoteMemory,
    len: usize,
    region: Option<u64>,
    is_whole: bool,
}

#[derive(Default)]
pub struct Transfers {
    /// Oldest first. It is kept by peer, because a link that is not up may be replaced unknown to the engine.
    granted: HashMap<PeerId, VecDeque<Grant>>,
    /// By a region's number, the rail and the rights that were asked for, so that a descriptor takes no shared lock.
    described: HashMap<(u32, usize, u32), DescribedPin>,
}

/// Where a striped transfer passes from the first rail to the second.
fn half(len: usize) -> usize {
    (len / 2).next_multiple_of(4096)
}

/// Whether a transfer of this length is striped. If the second rail is not up yet, it may be for the next.
fn stripes(link: &mut RdmaLink, common: &mut RdmaCommon, len: usize) -> bool {
    len >= SHORTEST_STRIPED && link.rails(common) > 1 && link.want(common, 1) && link.pairs[1].is_up()
}

impl Transfers {
    /// The registration that the memory's descriptor names, if it serves.
    #[inline]
    fn pin_described(&mut self, common: &RdmaCommon, rail: usize, span: &Loan, access: AccessFlags) -> Option<Pinned> {
        let number = span.descriptor().region_number().filter(|_| common.regions.terms.is_allocated)?;
        let key = (number, rail, access.bits());
        if let Some(known) = self.described.get(&key).filter(|known| !known.pinned.hold.is_revoked()) {
            return known.serves(span).then(|| known.pinned.clone());
        }
        let found = common.regions.described(number, rail, access)?;
        if self.described.len() == self.described.capacity() {
            self.described.retain(|_, known| !known.pinned.hold.is_revoked());
        }
        let pinned = found.serves(span).then(|| found.pinned.clone());
        self.described.insert(key, found);
        pinned
    }

    fn pin(&mut self, common: &mut RdmaCommon, rail: usize, span: &Loan, access: AccessFlags) -> Option<Pinned> {
        self.pin_described(common, rail, span, access)
            .or_else(|| common.regions.pin(rail, span, access).map_err(|failure| common.shortage = Some(failure)).ok())
    }

    /// `link` is the peer's, if that is up.
    pub fn grant(
        &mut self,
        common: &mut RdmaCommon,
        (peer, mut link): (PeerId, Option<&mut RdmaLink>),
        buffer: Loan,
        direction: Direction,
    ) -> Option<RmaIovs> {
        let is_full = self.granted.get(&peer).is_some_and(|all| all.len() >= MOST_GRANTED);
        if is_full || link.as_mut().is_some_and(|link| !link.want(common, 0)) {
            return None;
        }
        let access = if direction == Direction::Pull { AccessFlags::REMOTE_READ } else { AccessFlags::REMOTE_WRITE };
        let is_striped =
            buffer.iovs().is_contiguous() && link.as_mut().is_some_and(|link| stripes(link, common, buffer.len()));
        let lens: SmallVec<[usize; 4]> = match is_striped {
            true => [half(buffer.len()), buffer.len() - half(buffer.len())].into_iter().collect(),
            false => buffer.iovs().iter().map(|iov| iov.len).collect(),
        };
        let generation = u64::from(link.map_or(0, |link| link.generation)) << GENERATION_SHIFT;
        let (mut pins, mut pieces, mut offset) = (SmallVec::new(), SmallVec::<[RmaIov; 4]>::new(), 0);
        for (place, len) in lens.into_iter().enumerate() {
            let (span, rail) = (buffer.slice(offset, len), if is_striped { place } else { 0 });
            let pinned = self.pin(common, rail, &span, access)?;
            let RemoteMemory { address, key } = pinned.keys.remote_memory(span.address());
            pieces.push(RmaIov {
                address,
                len: len as u64,
                key: generation | (rail as u64) << RAIL_SHIFT | u64::from(key),
            });
            pins.push(pinned);
            offset += len;
        }
        self.keep(peer, &pieces, pins, buffer)
    }

    /// Out of line, since pinning needs the stack.
    #[inline(never)]
    fn keep(&mut self, peer: PeerId, pieces: &[RmaIov], pins: SmallVec<[Pinned; 2]>, buffer: Loan) -> Option<RmaIovs> {
        let pieces = RmaIovs::collect(pieces.iter().copied())?;
        self.granted.entry(peer).or_default().push_back(Grant { pieces, _pins: pins, _buffer: buffer });
        Some(pieces)
    }

    pub fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        if let Some(all) = self.granted.get_mut(&peer) {
            all.iter().position(|grant| grant.pieces == *granted).and_then(|place| all.remove(place));
        }
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.granted.remove(&peer);
    }

    /// Where the device finds bytes of a peer's region, if it does.
    #[inline]
    pub fn locate(link: &mut RdmaLink, common: &mut RdmaCommon, iov: RmaIov, access: Flags) -> Option<DevicePlace> {
        link.peer_traits.filter(|traits| traits.contains(RdmaTraits::ONE_SIDED))?;
        let wants_rails = iov.len as usize >= SHORTEST_STRIPED && link.rails(common) > 1;
        let place = link.keys.locate(iov, access, wants_rails);
        if !link.keys.unsent.is_empty() {
            link.expect_notes(common);
            // The answer may well be the last that the peer's engine is there for.
            link.want(common, 0);
        }
        place
    }

    #[inline]
    fn remote_parts(link: &mut RdmaLink, common: &mut RdmaCommon, work: &Move) -> Option<SmallVec<[RemotePart; 4]>> {
        let access = if work.direction == Direction::Pull { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE };
        let mut parts = SmallVec::new();
        for iov in work.remote.iter().filter(|iov| iov.len > 0) {
            let len = iov.len as usize;
            if !work.remote_is_regions {
                let rail = (iov.key >> RAIL_SHIFT & 1) as usize;
                let may_go = rail < link.rails(common) && link.want(common, rail);
                (may_go && (iov.key ^ u64::from(link.generation) << GENERATION_SHIFT) >> GENERATION_SHIFT == 0)
                    .then_some(())?;
                parts.push(RemotePart {
                    rail,
                    memory: RemoteMemory { address: iov.address, key: iov.key as u32 },
                    len,
                    region: None,
                    is_whole: false,
                });
                continue;
            }
            let ((address, [first, second]), region) = (Self::locate(link, common, iov, access)?, Some(iov.key));
            // The device checks each request alone, so a wrong write of several would be made in part.
            let is_whole = work.direction == Direction::Push && !link.keys.has_extent(iov.key);
            let longest = common.rails[0].queues.domain.port().limits.message_size;
            if is_whole && (len < work.local.len() || len > longest || !work.local.iovs().is_contiguous()) {
                link.keys.ask(iov.key, false);
                link.expect_notes(common);
                return None;
            }
            let is_striped = !work.is_ordered && stripes(link, common, len);
            let second = second.filter(|_| is_striped);
            let split = second.map_or(len, |_| half(len));
            parts.push(RemotePart {
                rail: 0,
                memory: RemoteMemory { address, key: first? },
                len: split,
                region,
                is_whole,
            });
            let rest = |key| RemoteMemory { address: address.wrapping_add(split as u64), key };
            parts.extend(second.map(|key| RemotePart {
                rail: 1,
                memory: rest(key),
                len: len - split,
                region,
                is_whole,
            }));
        }
        Some(parts)
    }

    /// `false` if the move cannot be done.
    #[inline]
    pub fn start(&mut self, common: &mut RdmaCommon, link: &mut RdmaLink, work: Move) -> bool {
        if work.local.len() == 0 || work.local.len() != work.remote.len() || !link.want(common, 0) {
            return false;
        } else if work.is_ordered && common.refused.iter().any(|refused| refused.0 == link.peer) {
            // It must not pass those, which are going to be tried again.
            common.refused.push((link.peer, work.token));
            return true;
        }
        let Some(parts) = Self::remote_parts(link, common, &work) else { return false };
        let (mut requests, mut offset) = (SmallVec::<[(usize, Request); 2]>::new(), 0);
        for RemotePart { rail, mut memory, len, region, is_whole } in parts {
            let end = offset + len;
            while offset < end {
                let len = work.local.iovs().slice(offset, end - offset).first().len;
                let Some(local) = self.local_part(common, rail, &work.local.slice(offset, len), work.direction) else {
                    return false;
                };
                requests.push((rail, Request { owner: None, offset, len, local, remote: memory, region, is_whole }));
                (offset, memory.address) = (offset + len, memory.address.wrapping_add(len as u64));
            }
        }
        let rails = [0, 1].map(|rail| requests.iter().any(|request| request.0 == rail));
        let owner = Some(link.moves.add(work.token, work.direction, work.local));
        requests.into_iter().for_each(|(rail, request)| link.moves.queue(rail, Request { owner, ..request }));
        for rail in (0..rails.len()).filter(|&rail| rails[rail]) {
            // What follows through the same adapter reaches memory behind a write that it has acknowledged.
            let is_acknowledged = rail == 0 && common.rails[0].queues.domain.port().link != LinkLayer::Iwarp;
            if work.direction == Direction::Push && (work.must_land || !is_acknowledged) {
                link.moves.queue(rail, Request::probe(owner));
            }
        }
        (0..rails.len()).filter(|&rail| rails[rail]).for_each(|rail| link.post(common, rail));
        if work.is_inject && link.moves.has_waiting(0) && link.pairs[0].is_up() {
            link.collect_done(common, 0);
            link.post(common, 0);
        }
        !(work.is_inject && link.moves.has_waiting(0) && link.moves.remove_if_still(work.token))
    }

    #[inline]
    fn local_part(
        &mut self,
        common: &mut RdmaCommon,
        rail: usize,
        span: &Loan,
        direction: Direction,
    ) -> Option<LocalPart> {
        let port = common.rails[rail].queues.domain.port();
        let access = if direction == Direction::Pull { AccessFlags::read_sink(port) } else { AccessFlags::empty() };
        if span.len() > BOUNCE {
            return self.pin(common, rail, span, access).map(LocalPart::Pinned);
        }
        let pinned = self.pin_described(common, rail, span, access).map(LocalPart::Pinned);
        let rail = &mut common.rails[rail];
        pinned.or_else(|| (rail.bounces.len() > 0 || rail.has_free_bounce()).then_some(LocalPart::Copied))
    }
}
