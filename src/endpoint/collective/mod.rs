//! Collectives: groups, and the running of their plans on an engine.
//!
//! Their messages are untagged ones with a tag that is not zero, which no receive of the application's can match.
//! A tag is a lane, in which operations run one after another. A failure does not stop a plan: its later messages
//! carry the error and no data, so that every member who depends on a dead one hears of it, and none waits for ever.

mod plan;

use std::collections::VecDeque;

use hashbrown::HashMap;
pub use plan::CollectiveKind;
use plan::{Plan, Step};
use slab::Slab;

use super::{Envelope, Receive, Transmit, triggered::Poster};
use crate::{
    base::{Error, Flags, Result, limits::QUEUED_COLLECTIVES, refuse},
    engine::{Ended, Engine},
    mem::{
        Buffer, Loan, SourceBuffer, TargetBuffer,
        atomic::{Atomic, Family},
    },
    os::process,
    sys,
    transport::routes::Routes,
};

/// A collective operation as the application posts it.
pub struct Collective {
    pub kind: CollectiveKind,
    /// What `fi_mc_addr` gave.
    pub group: u64,
    pub root: u64,
    pub context: u64,
    pub flags: Flags,
}

const FILLS: &str = "a plan fills only its output and its scratch";
/// Marks the tag of a join, which is made from the members' names. A group's own is random.
const JOINING: u64 = 1 << 63;
const JOINED: u64 = 1 << 62;

#[derive(Default)]
struct Roster {
    /// By rank.
    members: Vec<u64>,
    /// By rank, how many links to the member had failed before the join.
    failures: Vec<u64>,
    rank: Option<usize>,
    /// Known once the join has succeeded.
    tag: Option<u64>,
    /// The ranks whose links have ended. Whoever has the name now is not the member.
    lost: HashMap<usize, Error>,
    /// Tells the application how the join has ended. It goes when the group is closed.
    announce: Option<Box<dyn FnOnce(Result) + Send>>,
    closed: bool,
    /// Whether an operation has made links to all the members.
    meshed: bool,
}

enum RunKind {
    Operation { context: u64, flags: Flags },
    Join { agreed: Loan },
}

struct Run {
    group: u64,
    kind: CollectiveKind,
    plan: Plan,
    purpose: RunKind,
    next: usize,
    /// The sends and receives that have not ended.
    open: usize,
    outcome: Result,
    /// The member whose end is the cause of the failure.
    culprit: Option<usize>,
}

/// A send or a receive of the run at the head of a lane.
struct OpenStep {
    lane: u64,
    group: u64,
    rank: usize,
    /// For a receive, the bytes that it has to bring.
    expected: Option<usize>,
}

#[derive(Default)]
pub struct Collectives {
    /// Whether a group has reached the ceiling on queued collectives.
    has_warned: bool,
    groups: HashMap<u64, Roster>,
    numbered: u64,
    lanes: HashMap<u64, VecDeque<Run>>,
    transfers: Slab<OpenStep>,
}

fn unknown(group: u64) -> Error {
    refuse!(FI_EINVAL, "{group:#x} is not the address of a group that the endpoint has joined; use fi_mc_addr")
}

impl Collectives {
    /// Starts to join, and gives the group's address. `fingerprint` is the same at all members.
    pub fn join(
        &mut self,
        engine: &mut Engine<Routes>,
        (members, rank): (Vec<u64>, Option<usize>),
        fingerprint: u64,
        announce: Box<dyn FnOnce(Result) + Send>,
    ) -> Result<u64> {
        // So that the end of an earlier owner of a name is not taken for the member's.
        engine.progress_thoroughly();
        let failures = members.iter().map(|&member| engine.link_failures(member)).collect::<Result<_>>()?;
        self.numbered += 1;
        let (group, count) = (self.numbered, members.len());
        let mut roster = Roster { members, failures, rank, ..Roster::default() };
        if let Some(rank) = rank {
            let (mut agreed, proposal) = (Buffer::Target(TargetBuffer::zeroed(8)?), TargetBuffer::zeroed(8)?);
            proposal.write(0, process::random()?.to_ne_bytes().as_slice().into());
            let kind =
                CollectiveKind::Agree(Atomic::new(Family::Base, sys::FI_UINT64, sys::FI_MAX).ok_or(Error::FI_EOTHER)?);
            let (purpose, buffers) = (RunKind::Join { agreed: agreed.loan() }, [Buffer::Target(proposal), agreed]);
            let plan = Plan::new(kind, [count, rank, 0], buffers, &mut roster.meshed)?;
            self.queue(fingerprint | JOINING, group, kind, plan, purpose);
            roster.announce = Some(announce);
        } else {
            announce(Ok(()));
        }
        self.groups.insert(group, roster);
        Ok(group)
    }

    fn queue(&mut self, lane: u64, group: u64, kind: CollectiveKind, plan: Plan, purpose: RunKind) {
        let run = Run { group, kind, plan, purpose, next: 0, open: 0, outcome: Ok(()), culprit: None };
        self.lanes.entry(lane).or_default().push_back(run);
    }

    pub fn is_active(&self) -> bool {
        !self.lanes.is_empty()
    }

    pub fn is_joining(&self, group: u64) -> bool {
        self.groups.get(&group).is_some_and(|roster| roster.announce.is_some())
    }

    pub fn has_operations(&self, group: u64) -> bool {
        self.groups.get(&group).and_then(|roster| roster.tag).is_some_and(|tag| self.lanes.contains_key(&tag))
    }

    /// A join that has begun goes on, for the other members' sake.
    pub fn leave(&mut self, group: u64) {
        match self.groups.get_mut(&group) {
            Some(roster) if roster.announce.is_some() => (roster.announce, roster.closed) = (None, true),
            _ => drop(self.groups.remove(&group)),
        }
    }

    /// `lend` gives the input and the output, for their numbers of blocks.
    pub fn post(
        &mut self,
        request: &Collective,
        lend: impl FnOnce([usize; 2]) -> Result<(SourceBuffer, TargetBuffer)>,
    ) -> Result {
        let Collective { kind, group, root, context, flags } = *request;
        let roster = self.groups.get_mut(&group).filter(|roster| !roster.closed).ok_or_else(|| unknown(group))?;
        let rank = roster.rank.ok_or_else(|| refuse!(FI_EINVAL, "the endpoint is not a member of the group"))?;
        let tag = roster.tag.ok_or_else(|| refuse!(FI_EOPBADSTATE, "the group has had no FI_JOIN_COMPLETE"))?;
        let root = if kind.has_root() { roster.members.iter().position(|&member| member == root) } else { Some(0) };
        let root =
            root.ok_or_else(|| refuse!(FI_EINVAL, "root_addr {:#x} is not a member of the group", request.root))?;
        if self.lanes.get(&tag).is_some_and(|lane| lane.len() >= QUEUED_COLLECTIVES) {
            if !std::mem::replace(&mut self.has_warned, true) {
                log::warn!(
                    "{QUEUED_COLLECTIVES} collective operations are outstanding in one group, which is the ceiling on \
                     queued collectives; further ones get -FI_EAGAIN"
                );
            }
            return Err(Error::FI_EAGAIN);
        }
        let (input, output) = lend(kind.blocks(roster.members.len(), rank == root))?;
        let buffers = [Buffer::Source(input), Buffer::Target(output)];
        let plan = Plan::new(kind, [roster.members.len(), rank, root], buffers, &mut roster.meshed)?;
        self.queue(tag, group, kind, plan, RunKind::Operation { context, flags });
        Ok(())
    }

    pub fn on_ended(&mut self, ticket: usize, ended: &Ended) {
        let OpenStep { lane, group, rank, expected } = self.transfers.remove(ticket);
        let Some(run) = self.lanes.get_mut(&lane).and_then(VecDeque::front_mut) else { return };
        let differs = || refuse!(FI_EINVAL, "the members of a group have made different collective calls");
        let (Some(roster), word) = (self.groups.get_mut(&group), ended.completion.data) else { return };
        let (kind, culprit, code) = (word >> 56, (word >> 32 & 0xff_ffff).checked_sub(1), word as i32);
        let outcome = match (ended.outcome, expected) {
            (Err(Error::FI_ETRUNC), _) => Err(differs()),
            (Err(error), _) => Err(run.blame(roster, rank, error)),
            (_, Some(_)) if code > 0 => {
                // Otherwise there is a link to the culprit, which says more than hearsay does.
                if let Some(culprit) = culprit.filter(|_| run.plan.makes_links) {
                    run.blame(roster, culprit as usize, Error(code));
                }
                Err(Error(code))
            }
            (_, Some(len)) if (len, run.kind.number()) != (ended.completion.len, kind) => Err(differs()),
            _ => Ok(()),
        };
        (run.open, run.outcome) = (run.open - 1, run.outcome.and(outcome));
    }

    pub fn advance(&mut self, engine: &mut Engine<Routes>) {
        let Self { groups, lanes, transfers, .. } = self;
        if lanes.is_empty() {
            return;
        }
        lanes.retain(|&lane, runs| {
            while let Some(run) = runs.front_mut()
                && let Some(roster) = groups.get_mut(&run.group)
                && run.advance(engine, lane, roster, transfers)
            {
                runs.pop_front().into_iter().for_each(|run| run.end(engine, groups));
            }
            !runs.is_empty()
        });
        // The engine leaves a receive posted when its peer dies.
        for (ticket, transfer) in transfers.iter().filter(|(_, transfer)| transfer.expected.is_some()) {
            let Some(roster) = groups.get_mut(&transfer.group) else { continue };
            if let Err(error) = roster.check(engine, transfer.rank)
                && engine.cancel_receive(Poster::Collective.context(ticket))
            {
                roster.lost.insert(transfer.rank, error);
            }
        }
    }
}

/// Out of line, so that its scratch space is not on the stack during the plan's sends too.
#[inline(never)]
fn reduce(atomic: Atomic, from: &Loan, to: &Loan) {
    atomic.reduce(from, to.target().expect(FILLS));
}

impl Roster {
    fn check(&self, engine: &mut Engine<Routes>, rank: usize) -> Result {
        let member = self.members[rank];
        match self.lost.get(&rank) {
            Some(&error) => Err(error),
            // The engine would dial again, and reach whoever has the name now.
            None if engine.link_failures(member)? != self.failures[rank] => Err(Error::FI_ECONNRESET),
            None => engine.keep_linked(member),
        }
    }
}

impl Run {
    /// Notes that a member is lost, and gives the error with which it first was. Others are told, since one that has no
    /// link to it would wait for it as for a peer that has yet to start.
    fn blame(&mut self, roster: &mut Roster, rank: usize, error: Error) -> Error {
        if rank >= roster.members.len() || error == Error::FI_ECANCELED && !roster.lost.contains_key(&rank) {
            return error;
        }
        self.culprit.get_or_insert(rank);
        *roster.lost.entry(rank).or_insert(error)
    }

    /// Says whether the plan is at its end.
    fn advance(
        &mut self,
        engine: &mut Engine<Routes>,
        tag: u64,
        roster: &mut Roster,
        transfers: &mut Slab<OpenStep>,
    ) -> bool {
        while let Some(step) = self.plan.steps.get(self.next).cloned() {
            let (context, flags) =
                (Poster::Collective.context(transfers.vacant_key()), Flags::MSG | Flags::COLLECTIVE | Flags::DIVERTED);
            let posted = match step {
                Step::Wait if self.open > 0 => return false,
                Step::Send(rank, buffer) => {
                    let culprit = self.culprit.map_or(0, |rank| rank as u64 + 1);
                    let data =
                        self.kind.number() << 56 | culprit << 32 | self.outcome.err().map_or(0, |error| error.0 as u64);
                    let flags = flags | Flags::SEND | Flags::REMOTE_CQ_DATA;
                    let envelope = Envelope { destination: roster.members[rank], context, flags, tag, data };
                    let buffer = &mut self.outcome.map_or(Buffer::default(), |()| Buffer::Source(buffer.into_source()));
                    let request = &mut Transmit { envelope, buffer, rma: None };
                    Some((rank, None, roster.check(engine, rank).and_then(|()| engine.transmit(request))))
                }
                Step::Receive(rank, buffer) => {
                    let buffer = buffer.into_target().expect(FILLS);
                    let request = &mut Receive { source: roster.members[rank], context, flags, tag, ignore: 0, buffer };
                    Some((rank, Some(request.buffer.len()), engine.receive(request)))
                }
                Step::Copy { from, to } if self.outcome.is_ok() => {
                    to.target().expect(FILLS).copy_from(&from);
                    None
                }
                Step::Reduce { from, to, atomic } if self.outcome.is_ok() => {
                    reduce(atomic, &from, &to);
                    None
                }
                _ => None,
            };
            match posted {
                Some((.., Err(Error::FI_EAGAIN))) => return false,
                Some((rank, _, Err(error))) => self.outcome = self.outcome.and(Err(self.blame(roster, rank, error))),
                Some((rank, expected, Ok(()))) => {
                    transfers.insert(OpenStep { lane: tag, group: self.group, rank, expected });
                    self.open += 1;
                }
                None => {}
            }
            self.next += 1;
        }
        true
    }

    fn end(self, engine: &mut Engine<Routes>, groups: &mut HashMap<u64, Roster>) {
        if let Err(error) = self.outcome {
            log::warn!("a collective operation has failed: {error}");
        }
        match (self.purpose, groups.get_mut(&self.group)) {
            (RunKind::Operation { context, flags }, _) => {
                engine.report().conclude(flags, &Ended::bare(context, flags, self.outcome));
            }
            (RunKind::Join { agreed }, Some(roster)) if !roster.closed => {
                let mut bytes = [0; 8];
                agreed.payload().copy_to(bytes.as_mut_slice().into());
                roster.tag = self.outcome.ok().map(|()| u64::from_ne_bytes(bytes) & !JOINING | JOINED);
                roster.announce.take().into_iter().for_each(|announce| announce(self.outcome));
            }
            _ => drop(groups.remove(&self.group)),
        }
    }
}
