//! Shared memory as a transport: what the engine and the routes call.

use std::time::Instant;

use super::{Shm, bind, channel, handles::Watched, hello::Traits, link::ShmLink, tuner, unopened};
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Result, RmaIov, RmaIovs},
    mem::{Buffer, Loan, View, ViewMut},
    os::poller::Poller,
    os::{host, process},
    transport::{
        Capabilities, Copies, CopyMethod, Dial, Direction, Enabling, Header, LinkFacts, Links, Move, Outgoing,
        PollOutcome, Progress, Reach, Records, Resources, Routable, Sink, Take, Verdict,
    },
};

impl Routable for Shm {
    const NAME: &str = "shm";

    fn open(resources: &Resources, address: &mut Address) -> Result<Option<Box<Self>>> {
        let &Resources { settings, wants_port, .. } = resources;
        if !settings.has_shm() {
            address.local = 0;
            return Ok(None);
        } else if wants_port && address.local == 0 {
            address.local = address.socket.map_or(0, |socket| socket.port().into());
        }
        let listener = bind(settings, address, wants_port)?;
        Self::new(resources, listener, *address).map(Some).map_err(unopened)
    }

    fn enable(&mut self, address: Address, enabling: &Enabling) -> Result {
        self.address.secret = address.secret;
        self.transmit_size = enabling.transmit_size;
        let listening = self.acceptor.listen(&self.poller, Watched::Listener.token(0));
        listening.and_then(|()| self.poller.add(&self.timer, Watched::Timer.token(0))).map_err(unopened)
    }

    fn obstacle(&Reach { ref settings, here, .. }: &Reach, address: &Address) -> Option<String> {
        let place = match () {
            _ if !settings.profile.has_shm => return Some(format!("the provider {} has none", settings.profile.name)),
            _ if !settings.has_shm() => {
                return Some(format!("{} leaves it out", settings.profile.variable("transports")));
            }
            _ if address.is_near(here) => return None,
            _ if address.place.host != here.host => "on another host",
            _ if address.local == 0 => "without shared memory",
            _ => "in another network namespace or socket directory",
        };
        Some(format!("it is {place}"))
    }

    fn reaches(&self, address: &Address, has_fallback: bool) -> Result<bool> {
        // Virtual machines resumed from one snapshot share a boot id, and differ only in their addresses.
        let doubted = address.socket.filter(|_| has_fallback && self.settings.socket_dir.is_none());
        Ok(address.is_near(self.address.place) && doubted.map_or(Ok(true), host::is_own)?)
    }

    fn is_established(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| link.remote.is_some() || link.has_greeted())
    }

    #[inline]
    fn idle_polls(&self) -> u32 {
        self.idle_polls.min(u32::MAX.into()) as u32
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }
}

impl Links for Shm {
    fn count_accesses(&mut self) {
        self.traits |= Traits::COUNTS_RMA;
    }

    fn facts(&self, peer: PeerId) -> LinkFacts {
        let process = self.links.get(peer).map_or(0, |link| link.handles.pid as u32);
        LinkFacts { transport: Self::NAME, is_up: self.is_established(peer), process }
    }

    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result {
        self.start_link(peer, address, dial)
    }

    fn is_connecting(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| !link.has_greeted() || link.is_retired())
    }

    #[inline]
    fn capabilities(&self, _: PeerId) -> Capabilities {
        Capabilities {
            eager_limit: self.settings.cma_threshold,
            copy_limit: usize::MAX,
            one_sided: true,
            keeps_injects: true,
            is_stream: false,
        }
    }

    fn retire(&mut self, peer: PeerId) {
        self.start_retirement(peer);
    }

    fn disconnect(&mut self, peer: PeerId, _: Error) {
        self.remove_link(peer);
    }
}

impl Records for Shm {
    #[inline(always)]
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        self.send_record(peer, record)
    }

    #[inline(always)]
    fn send_inline(&mut self, peer: PeerId, header: Header, payload: View, holdable: bool) -> Option<Path> {
        self.send_short(peer, header, payload, holdable)
    }

    fn fragment(&mut self, peer: PeerId, total: usize) -> usize {
        self.next_fragment(peer, total)
    }

    #[inline(always)]
    fn unconfirmed(&mut self, _: PeerId) -> Option<u64> {
        None
    }

    fn hold(&mut self, peer: PeerId, hold: bool) {
        if let Some(link) = self.links.get_mut(peer) {
            link.remote.iter_mut().for_each(|remote| remote.signal(channel::HOLD, hold));
            link.offer_room(&self.timer);
        }
    }

    fn is_held(&self, peer: PeerId) -> bool {
        self.links.get(peer).is_some_and(|link| link.signals() & channel::HOLD != 0)
    }
}

impl Copies for Shm {
    fn grant(&mut self, peer: PeerId, buffer: Loan, direction: Direction) -> Option<RmaIovs> {
        let link = self.links.get_mut(peer)?;
        let can_copy = self.traits.contains(Traits::ALLOWS_CMA)
            || self.regions.has_allocations()
            || link.remote.as_ref().is_some_and(|remote| remote.has_allocations());
        let may_copy = direction == Direction::Pull || self.traits.contains(Traits::ALLOWS_DIRECT);
        (can_copy && may_copy).then(|| link.grant(buffer, direction))
    }

    fn release(&mut self, peer: PeerId, granted: &RmaIovs) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.release(granted));
    }

    fn revoke(&mut self, peer: PeerId) {
        let Some(link) = self.without_loans(peer) else { return };
        link.begin_epoch();
        link.wait_for_buffers();
    }

    #[inline(always)]
    fn check(&mut self, peer: PeerId, iov: RmaIov, access: Flags) -> Verdict {
        let Some(ShmLink { remote: Some(remote), .. }) = self.links.get_mut(peer) else { return Verdict::Unknown };
        let Some(segments) = &remote.segments else { return Verdict::Unknown };
        match segments.regions.check(iov, access) {
            Verdict::Mapped if !remote.windows.get_mut().is_selected(&segments.regions, iov.key) => {
                self.select_window(peer, iov.key).unwrap_or(Verdict::Direct)
            }
            verdict => verdict,
        }
    }

    #[inline(always)]
    fn with_mapped(&mut self, peer: PeerId, iov: RmaIov, access: Flags, work: impl FnOnce(ViewMut) -> bool) -> bool {
        self.enter_window(peer, (iov, access), work) == Some(true)
    }

    #[inline]
    fn choose_method(&mut self, peer: PeerId, direction: Direction, len: usize) -> Option<CopyMethod> {
        let may_copy = len <= tuner::LONGEST && (direction == Direction::Pull || len >= tuner::SHORTEST_WRITE);
        let link = self.links.get_mut(peer).filter(|link| may_copy && link.reaches_regions())?;
        let tuner = link.tuners.get(direction.into(), len);
        let method = tuner.wanted();
        tuner.note(method, len, Instant::now);
        Some(method)
    }

    fn give_up_method(&mut self, peer: PeerId, direction: Direction, len: usize) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.tuners.get(direction.into(), len).give_up());
    }

    fn await_execution(&mut self, peer: PeerId) -> bool {
        self.links.get_mut(peer).is_some_and(ShmLink::await_execution)
    }

    fn move_at_once(&mut self, peer: PeerId, direction: Direction, local: &Buffer, region: RmaIov) -> bool {
        // The pid of a peer that has gone may name another process.
        let link = self.links.get_mut(peer).filter(|link| link.reaches_regions() && link.is_alive());
        let Some((link, region)) = link.zip(RmaIovs::collect([region])) else { return false };
        link.copy_range(local, (&region, true), direction, (0, local.len())).is_ok()
    }

    #[inline]
    fn wants_loan(&mut self, peer: PeerId, len: usize) -> bool {
        self.is_loan_wanted(peer, len)
    }

    fn lend(&mut self, peer: PeerId, record: Outgoing, payload: Loan) -> Option<(u64, Path)> {
        self.send_lent(peer, record, payload)
    }

    fn describe(&self) -> String {
        let mut choices = self.choices.clone();
        self.links.peers().filter_map(|peer| self.links.get(peer)).for_each(|link| choices.add(&link.tuners));
        choices.describe()
    }

    fn start_move(&mut self, peer: PeerId, work: Move) -> bool {
        let is_queued = self.links.get_mut(peer).is_some_and(|link| link.queue_move(work, &self.regions));
        is_queued.then(|| self.note_copying(peer)).is_some()
    }

    fn stop_move(&mut self, peer: PeerId, token: u64) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.stop_move(token));
    }
}

impl Progress for Shm {
    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.poll_rings(sink);
        self.idle_polls == 0
    }

    fn poll_thoroughly(&mut self, sink: &mut impl Sink) {
        self.poll_everything(sink);
    }

    #[inline(always)]
    fn poll_one(&mut self, again: bool, take: impl FnMut(PeerId, Header, View) -> Take) -> PollOutcome {
        self.poll_hot_rings(again, take)
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        process::coarse_time() != self.last_tick
    }

    #[inline(always)]
    fn last_tick(&self) -> std::time::Duration {
        self.last_tick
    }

    fn arm(&mut self) -> bool {
        self.prepare_to_sleep()
    }

    fn take_needs_rearm(&mut self) -> bool {
        std::mem::take(&mut self.needs_rearm)
    }
}
