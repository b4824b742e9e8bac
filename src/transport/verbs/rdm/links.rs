//! An endpoint's links: finding, adding and ending them, and the buffers that they stand for.

use std::{sync::Arc, time::Duration};

use super::{
    buffers::{MOST_OWN_FRAMES, OwnReceives},
    endpoint::{LINK_WORK, SPARE_LINKS, Verbs},
    link::{LinkRole, VerbsLink, VerbsLinkState},
    sending::FRAMES_IN_FLIGHT,
    wire::Attempt,
    work_id::{WorkId, WorkKind},
};
use crate::{
    base::{Error, PeerId, Result, refuse},
    os::process::coarse_time,
    transport::Sink,
    transport::verbs::device::{CmId, Connection, Depths, DeviceError, Fault, cannot},
};

const DEPTHS: Depths = Depths {
    sends: (FRAMES_IN_FLIGHT + LINK_WORK) as u32,
    receives: 0,
    send_elements: 1,
    receive_elements: 1,
    inline: 160,
};
/// How long a dead link's queue pair is kept for its flushed receives to show.
const LINGER: Duration = Duration::from_millis(100);
/// How often that is repeated for a device that has yet to report the last of them. Another library may take the event.
const MOST_LINGERS: u8 = 30;
const NO_LINK: usize = usize::MAX;

impl Verbs {
    #[inline]
    pub(super) fn primary(&self, peer: PeerId) -> Option<usize> {
        self.primaries.get(peer.index()).copied().filter(|&index| index != NO_LINK)
    }

    #[inline]
    pub(super) fn link(&mut self, peer: PeerId) -> Option<&mut VerbsLink> {
        self.links.get_mut(*self.primaries.get(peer.index())?)
    }

    #[inline]
    pub(super) fn link_if_up(&self, peer: PeerId) -> Option<usize> {
        self.primary(peer).filter(|&index| self.links[index].state == VerbsLinkState::Up)
    }

    /// Grows the pools for one more link, in turns so that a low limit leaves some of each. Gives its window.
    fn admit(&mut self) -> Result<(u16, OwnReceives)> {
        let (domain, links) = (self.queues.domain.clone(), self.links.len() + 1);
        let mut grow = || {
            while self.sends.grow(&domain)? | self.receives.grow(&domain, links)? {}
            Ok(())
        };
        let grown = grow().or_else(|failure| if self.rdma.regions().evict() { grow() } else { Err(failure) });
        let window = if self.sends.frames.len() > 0 { self.receives.admit(links) } else { None };
        match (window, grown) {
            (Some(window), Ok(())) => Ok(window),
            (Some(window), Err(failure)) => {
                self.warn_of_memory(failure, "running with few buffers");
                Ok(window)
            }
            (None, Err(failure)) => Err(cannot("register buffers for another peer")(failure)),
            (None, Ok(())) => Err(refuse!(FI_ENOBUFS, "no receive buffer is left for another peer")),
        }
    }

    /// Makes a link on an id that is bound to our device.
    pub(super) fn add_link(&mut self, id: Arc<CmId>, peer: PeerId, role: LinkRole) -> Result<usize> {
        if self.links.len() >= self.max_peers + SPARE_LINKS {
            let (limit, variable) = (self.max_peers, self.settings.profile.variable("max_peers"));
            return Err(refuse!(
                FI_ENOBUFS,
                "the endpoint has {limit} peers; {variable} and the device's queues limit that"
            ));
        }
        if let Some(fault) = self.fault.filter(|&fault| fault != Fault::PortDown) {
            return Err(refuse!(FI_EIO, "{} has reported {fault}", self.port().device));
        }
        let depths =
            Depths { receives: if self.receives.queue.is_some() { 0 } else { MOST_OWN_FRAMES as u32 }, ..DEPTHS };
        let index = self.links.vacant_key();
        id.set_token(index as u64);
        let connection = Connection::new(id.clone(), self.queues.clone(), depths, (&self.settings).into())
            .map_err(cannot("make a queue pair"))?;
        let (window, mut own_receives) = self.admit()?;
        if let Err(failure) = self.receives.post_own(&mut own_receives, &connection) {
            self.receives.release(window, own_receives);
            return Err(cannot("post receives for another peer")(failure));
        }
        self.attempt.serial = (self.attempt.serial + 1) % Attempt::SERIALS;
        let name = WorkId::new(WorkKind::Frame, index, self.attempt.serial);
        self.rdma.add_link(index, peer, id, (&self.settings).into());
        self.by_queue_pair.insert(connection.number(), index);
        self.links.insert(VerbsLink::new(connection, peer, role, name, window));
        self.links[index].own_receives = own_receives;
        if role == LinkRole::Primary {
            self.primaries.resize(self.primaries.len().max(peer.index() + 1), NO_LINK);
            self.primaries[peer.index()] = index;
        } else if let Some(primary) = self.link(peer) {
            primary.companion = Some(index);
        }
        Ok(index)
    }

    pub(super) fn schedule(&mut self, time: Duration) {
        self.next_timeout = self.next_timeout.min(time);
        self.needs_rearm = true;
    }

    /// Has the next poll look at a link.
    pub(super) fn mark_pending(&mut self, index: usize) {
        self.urgent = true;
        if !std::mem::replace(&mut self.links[index].is_pending, true) {
            self.pending_links.push(index);
        }
    }

    /// Marks a link as broken. The engine hears of it once all its records are given.
    #[cold]
    pub(super) fn fail(&mut self, index: usize, error: Error) {
        let link = &mut self.links[index];
        if !matches!(link.state, VerbsLinkState::Failed(_) | VerbsLinkState::Dead) {
            link.state = VerbsLinkState::Failed(error);
            self.mark_pending(index);
        }
    }

    #[cold]
    pub(super) fn fail_to_post(&mut self, index: usize, failure: DeviceError) {
        // A device may refuse work for a queue pair that the peer has just shut down.
        log::info!("a link is lost: {failure}");
        self.fail(index, Error::FI_ECONNRESET);
    }

    /// Drops all that concerns a peer. Nothing touches the application's memory on its behalf afterwards.
    pub(super) fn forget(&mut self, peer: PeerId) {
        if let Some(index) = self.primary(peer) {
            self.kill(index);
        }
        self.rdma.forget(peer);
        self.dials.remove(&peer);
    }

    /// Ends a link at once, with no word to the engine.
    pub(super) fn kill(&mut self, index: usize) {
        let until = coarse_time() + LINGER;
        let link = &mut self.links[index];
        if link.is_dead() {
            return;
        }
        link.state = VerbsLinkState::Dead;
        self.rdma.remove_link(index);
        self.dead.push_back((until, index));
        let deferred = std::mem::take(&mut link.deferred);
        link.connection.disconnect();
        let (peer, role, companion) = (link.peer, link.role, link.companion.take());
        if role == LinkRole::Primary {
            self.primaries[peer.index()] = NO_LINK;
        } else if let Some(primary) = self.link(peer) {
            primary.companion = None;
        }
        if let Some(companion) = companion {
            self.kill(companion);
        }
        deferred.into_iter().for_each(|(frame, _)| self.repost(None, frame));
        self.schedule(until);
    }

    /// Destroys the dead links whose time has come, once their queue pairs hold none of the shared buffers.
    pub(super) fn destroy_dead_links(&mut self, now: Duration, sink: &mut impl Sink) {
        if self.dead.front().is_some_and(|&(time, _)| time <= now) {
            self.read_async_events();
        }
        while let Some(&(time, index)) = self.dead.front() {
            if now < time {
                return self.schedule(time);
            }
            self.dead.pop_front();
            let link = &mut self.links[index];
            // A peer can have sent only if it has had our acceptance, or given us its own.
            let may_receive = link.remote != Attempt::default() && link.lingered < MOST_LINGERS;
            if may_receive && link.last_receive.as_ref().is_some_and(|last| !last.is_reached()) {
                link.lingered += 1;
                self.dead.push_back((coarse_time() + LINGER, index));
            } else {
                self.drain(sink);
                self.destroy(index);
            }
        }
    }

    /// The completion queue has to be emptied first.
    fn destroy(&mut self, index: usize) {
        let mut link = self.links.remove(index);
        self.by_queue_pair.remove(&link.connection.number());
        if link.is_pending {
            self.pending_links.retain(|&other| other != index);
        }
        link.sending.end_all(&mut self.sends);
        self.receives.release(link.credits.window(), std::mem::take(&mut link.own_receives));
    }
}
