//! The decisions in making a link, which are the same for every transport: how long to go on trying, and which link
//! stays when two peers connect to each other at once.
//!
//! Nothing here does I/O or reads a clock, so `simulation.rs` can drive it through any order of events. A time is a
//! `Duration` since any start that the caller keeps to.

#[cfg(test)]
mod simulation;

use std::{cmp::Ordering, time::Duration};

use super::Dial;
use crate::base::Error;

/// A pause that doubles, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub pause: Duration,
    pub longest: Duration,
}

impl Backoff {
    pub fn grow(&mut self) {
        self.pause = self.longest.min(self.pause * 2);
    }
}

/// How far a transport's link to a peer has come.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LinkStage {
    /// There is none, as between two attempts.
    None,
    /// Our request has not left yet.
    Preparing,
    Requested,
    /// We have accepted the peer's request, and the peer has yet to confirm.
    Accepted,
    Established,
}

/// What a transport tells a [`Dialler`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DialEvent {
    /// The attempt has found that nothing listens at the address.
    NobodyListens,
    /// The attempt has failed. Another may follow if it was refused, reset or timed out.
    Failed(Error),
    /// The attempt's query for a route has failed, as some do when a whole job asks at once. The pause is stretched by
    /// a random `jitter`, so that those who failed together do not ask again together.
    NoRoute { jitter: u8 },
    /// The attempt has taken a step that had to wait for this process.
    Stepped,
    /// The same for the probe.
    ProbeStepped,
    /// This process lacks descriptors or memory for the attempt, which it may have later.
    Starved(Error),
    /// The peer's host has answered a probe, so the peer is only busy or stopped. That earns it a new deadline.
    HostAnswered,
    /// Time has passed. This does no harm before [`Dialler::next_timeout`].
    Timeout(LinkStage),
}

/// What the transport has to do next.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DialAction {
    Wait,
    /// Send a new request.
    Attempt,
    /// The peer is silent. Ask its kernel for something that it is bound to refuse, unless that is under way.
    ProbeHost,
    /// End the link with this error, and drop the dialler.
    GiveUp(Error),
}

/// One link that is not up yet, over all the attempts at it.
///
/// A transport makes one together with its first attempt, or when it accepts a request, and drops it once the link is
/// up. Until then it reports each failed attempt, sends [`DialEvent::Timeout`] at [`Self::next_timeout`], and does what
/// [`Self::handle`] says. The dialler gives up at the deadline, unless the peer's host shows that it is alive.
/// A step of our own always gets time for its answer, however late the application has let it be taken.
#[derive(Clone, Copy, Debug)]
pub struct Dialler {
    /// `None` if the peer began. It is then the one to try again.
    dial: Option<Dial>,
    timeout: Duration,
    /// No attempt starts after this.
    deadline: Duration,
    /// Until then the latest step of the attempt under way may still be answered.
    grace: Duration,
    /// When to try again, or to probe if an attempt is under way.
    next_step: Duration,
    backoff: Backoff,
    /// What to give up with at the deadline.
    last_error: Error,
    /// The deadline has been put off for an application that was away. That happens once, or it might never come.
    is_extended: bool,
}

impl Dialler {
    /// `dial` is `None` for a request that we have accepted.
    pub fn new(dial: Option<Dial>, timeout: Duration, backoff: Backoff, now: Duration) -> Self {
        let (deadline, next_step) = (now.saturating_add(timeout), now + timeout / 2);
        let last_error = Error::FI_ETIMEDOUT;
        Self { dial, timeout, deadline, grace: now, next_step, backoff, last_error, is_extended: false }
    }

    /// Whether it goes on when nothing listens yet. If not, an absent peer is no cause for a warning.
    pub fn waits_for_peer(&self) -> bool {
        self.dial == Some(Dial::UntilTimeout)
    }

    pub fn next_timeout(&self) -> Duration {
        self.next_step.min(self.end())
    }

    fn end(&self) -> Duration {
        self.deadline.max(self.grace)
    }

    /// The probe for an attempt needs its answer before the end.
    fn plan_probe(&mut self, now: Duration) {
        self.next_step = now + (self.end() - now) / 2;
    }

    pub fn handle(&mut self, event: DialEvent, now: Duration) -> DialAction {
        match event {
            DialEvent::Timeout(stage) => self.step(stage, now),
            DialEvent::HostAnswered => {
                (self.deadline, self.next_step) = (now.saturating_add(self.timeout), now + self.timeout / 2);
                self.is_extended = false;
                DialAction::Wait
            }
            DialEvent::Stepped | DialEvent::ProbeStepped => {
                self.grace = now + self.timeout / 4;
                if event == DialEvent::Stepped {
                    self.plan_probe(now);
                }
                DialAction::Wait
            }
            // To the engine this is a reset, after which either side may connect again.
            _ if self.dial.is_none() => DialAction::GiveUp(Error::FI_ECANCELED),
            DialEvent::NobodyListens if self.waits_for_peer() => self.back_off(Error::FI_ECONNREFUSED, now),
            DialEvent::NobodyListens => DialAction::GiveUp(Error::FI_EHOSTUNREACH),
            DialEvent::NoRoute { jitter } => {
                let stretch = self.backoff.pause * jitter.into() / 64;
                let action = self.back_off(Error::FI_EHOSTUNREACH, now);
                self.next_step += stretch;
                action
            }
            // The peer may be starting, or its own request may be on its way.
            DialEvent::Failed(error @ (Error::FI_ECONNREFUSED | Error::FI_ECONNRESET | Error::FI_ETIMEDOUT))
            | DialEvent::Starved(error) => self.back_off(error, now),
            DialEvent::Failed(error) => DialAction::GiveUp(error),
        }
    }

    fn back_off(&mut self, error: Error, now: Duration) -> DialAction {
        (self.next_step, self.grace, self.last_error) = (now + self.backoff.pause, now, error);
        self.backoff.grow();
        if now < self.deadline { DialAction::Wait } else { DialAction::GiveUp(error) }
    }

    fn step(&mut self, stage: LinkStage, now: Duration) -> DialAction {
        let quarter = self.timeout / 4;
        // If the application was away for an attempt that was due, that attempt gets its time now.
        let was_away = !self.is_extended && self.next_step < self.deadline && now >= self.next_step + quarter;
        match stage {
            _ if now < self.next_timeout() => DialAction::Wait,
            LinkStage::Requested | LinkStage::Accepted if now >= self.next_step => {
                (self.next_step, self.grace) = (Duration::MAX, now + quarter);
                DialAction::ProbeHost
            }
            LinkStage::None if now < self.deadline || was_away => {
                if now >= self.deadline {
                    (self.deadline, self.is_extended) = (now + 2 * quarter, true);
                }
                self.plan_probe(now);
                DialAction::Attempt
            }
            _ if now >= self.end() => DialAction::GiveUp(self.last_error),
            _ => {
                self.next_step = Duration::MAX;
                DialAction::Wait
            }
        }
    }
}

/// What to do with a peer's request, given the link that we have to that peer already.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Crossing {
    /// Ours stays, and the peer is going to take it or has done so.
    KeepOurs,
    /// Take the request in place of our attempt, if there is one. The engine need not hear of that.
    TakeTheirs,
    /// The peer has dropped our link, or is a new process under the old name: end the link, then take the request.
    Restart,
}

impl Crossing {
    /// Of two requests that cross, that of the higher rank wins. `rank` compares ours with the peer's, by any order that
    /// both sides agree on. `is_stale` says that the peer sent the request before it took part in our link.
    pub fn decide(ours: LinkStage, rank: Ordering, is_stale: bool) -> Self {
        match ours {
            LinkStage::Requested if rank.is_gt() => Self::KeepOurs,
            LinkStage::None | LinkStage::Preparing | LinkStage::Requested => Self::TakeTheirs,
            _ if is_stale => Self::KeepOurs,
            LinkStage::Accepted => Self::TakeTheirs,
            LinkStage::Established => Self::Restart,
        }
    }
}
