//! Single-copy moves that we drive, and our help with those that the peer drives. A copy is by CMA, or by loads and
//! stores if the other side's memory is mapped.
//!
//! A driver invites its peer with a record, and both then claim chunks, so two cores copy. The driver enters
//! the peer's memory through the gate, a chunk at a time. The helper needs no gate: the driver waits for it.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{
    Shm,
    channel::{CLAIMS, GATE, Ring, VISIT_SLOT},
    claims::{self, Driver, Help},
    copies::{Job, LENT, Share},
    doorbell, gate,
    hello::Traits,
    link::ShmLink,
    table::RegionTable,
    tuner::SMALLEST_CHUNK,
};
use crate::{
    base::{Flags, Path, PeerId, RmaIov, RmaIovs, limits},
    mem::{Buffer, Iov, Loan, Payload, Words},
    os::{poll::Timer, process},
    transport::{Direction, EXTRA_WORDS, Flow, Header, Move, Moved, Outgoing, PRIVATE_KINDS, Record, Sink},
};

/// Large enough to hide a system call, and small enough that waiting for one is short.
const LARGEST_CHUNK: usize = 512 << 10;
/// Chunks that one poll copies for one peer, so that a huge transfer does not shut out the rest.
const CHUNKS_PER_POLL: usize = 16;
const _: () = assert!(limits::MESSAGE_SIZE / LARGEST_CHUNK <= claims::MOST_CHUNKS);

/// How long later copies wait for a helper that is in the middle of a chunk.
const PATIENCE: Duration = Duration::from_micros(500);
/// How long a job that only the helper can copy waits for its next claim, before the data is asked for in records.
const PATIENCE_WITHOUT_CMA: Duration = Duration::from_millis(5);

/// The invitation. Its words are the counter and its generation; its extra words are the helper's pieces and
/// then the driver's. The low bits of its flags count the former.
const INVITATION: u8 = PRIVATE_KINDS;
const PUSH: u8 = 0x10;
const REGIONS: u8 = 0x20;
/// The driver cannot copy at all.
const ALL_YOURS: u8 = 0x40;

fn chunk_len(len: usize) -> usize {
    len.div_ceil(2).next_multiple_of(4096).clamp(SMALLEST_CHUNK, LARGEST_CHUNK)
}

fn access(direction: Direction) -> Flags {
    if direction == Direction::Pull { Flags::REMOTE_READ } else { Flags::REMOTE_WRITE }
}

fn describe(buffer: &Loan, key: u64) -> RmaIovs {
    let pieces = buffer.iovs().iter().map(|span| RmaIov { address: span.address as u64, len: span.len as u64, key });
    RmaIovs::collect(pieces).unwrap_or_default()
}

impl ShmLink {
    /// Whether we have moves in progress, or the peer has buffers of ours.
    pub(super) fn is_copying(&self) -> bool {
        !self.copies.is_idle() || !self.copies.granted.is_empty()
    }

    /// Whether we may copy to and from the peer's regions.
    #[inline]
    pub(super) fn reaches_regions(&self) -> bool {
        self.copies.direct
            && self.remote.as_ref().is_some_and(|remote| {
                remote.pid.is_some() && remote.segments.is_some() && !remote.hello.traits.contains(Traits::COUNTS_RMA)
            })
    }

    /// Queues a move, and says whether it can be done. `own` is our table.
    pub(super) fn queue_move(&mut self, work: Move, own: &RegionTable) -> bool {
        let Some(remote) = &self.remote else { return false };
        let is_mappable = |iov: Iov| own.is_mappable(iov.address as u64, iov.len as u64);
        let job = match work.remote_is_regions {
            true => self.reaches_regions().then(|| Job::new(work)),
            false if !self.copies.direct && work.direction == Direction::Push => None,
            false if remote.path_to(&work.remote).is_some() => Some(Job::new(work)),
            false if !self.copies.direct || self.copies.alone.get() || !work.local.iovs().iter().all(is_mappable) => {
                None
            }
            false => Some(Job { is_helpers: true, ..Job::new(work) }),
        };
        job.map(|job| self.copies.waiting.push_back(job)).is_some()
    }

    pub(super) fn grant(&mut self, buffer: Loan, direction: Direction) -> RmaIovs {
        self.copies.may_be_entered = true;
        let granted = describe(&buffer, u64::from(self.copies.epoch) << 32 | self.copies.granted.vacant_key() as u64);
        self.copies.granted.insert((buffer, direction));
        granted
    }

    fn grant_index(&self, pieces: &RmaIovs) -> Option<usize> {
        let key = pieces.iter().next()?.key;
        (key >> 32 == u64::from(self.copies.epoch)).then_some(key as u32 as usize)
    }

    pub(super) fn release(&mut self, granted: &RmaIovs) {
        self.grant_index(granted).map(|index| self.copies.granted.try_remove(index));
    }

    /// Takes back all that is granted. The peer may still be finishing a chunk.
    pub(super) fn begin_epoch(&mut self) {
        self.copies.granted.clear();
        self.copies.epoch = (self.copies.epoch + 1) % (LENT >> 32) as u32;
        self.copies.publish_epoch(&self.channel);
    }

    /// See `Withdraw::withdraw_help`.
    pub(super) fn withdraw_help(&mut self, wanted: &dyn Fn(u64) -> bool) -> bool {
        let mut is_helping = false;
        for job in self.copies.jobs.iter_mut().chain(&mut self.copies.borrowed).filter(|job| wanted(job.work.token)) {
            if let Share::Shared(driver, _) = &mut job.share {
                driver.claim(&self.channel, u32::MAX);
                // Nobody copies the chunks that were just claimed.
                job.outcome.get_or_insert(Moved::Refused);
                is_helping |= driver.help(&self.channel) == Help::Copying;
            }
        }
        is_helping && self.handles.is_there()
    }

    /// Ends all copying in both directions, for good. The peer may still be finishing a chunk in a region.
    pub(super) fn stop_copies(&mut self) {
        gate::set_epoch(&self.channel, GATE, gate::SHUT);
        self.copies.waiting.clear();
        while let Some(job) = self.copies.jobs.pop_front().or_else(|| self.copies.borrowed.take()) {
            self.stop(job);
        }
        self.wait_for_buffers();
    }

    /// Lets the peer start no further chunk, and says whether it is still in the middle of one.
    pub(super) fn shut_out(&mut self) -> bool {
        gate::set_epoch(&self.channel, GATE, gate::SHUT);
        self.withdraw_help(&|_| true) || self.is_visited() && self.handles.is_there()
    }

    pub(super) fn take_job(&mut self, token: u64) -> Option<Job> {
        self.copies.waiting.retain(|job| job.work.token != token);
        let borrowed = self.copies.borrowed.take_if(|job| job.work.token == token);
        borrowed.or_else(|| self.copies.jobs.remove(self.copies.jobs.iter().position(|job| job.work.token == token)?))
    }

    pub(super) fn stop_move(&mut self, token: u64) {
        self.take_job(token).into_iter().for_each(|job| self.stop(job));
    }

    fn stop(&self, job: Job) {
        if let Share::Shared(mut driver, _) = job.share {
            driver.claim(&self.channel, u32::MAX);
            self.handles.wait_until(|| driver.help(&self.channel) != Help::Copying);
        }
    }

    /// Whether a poll would get further with a move.
    pub(super) fn can_advance_copies(&self) -> bool {
        let loans = &self.copies.loans;
        !self.copies.waiting.is_empty()
            || loans.has_unwithdrawn()
            || !loans.open.is_empty() && loans.visit.is_none()
            || self.copies.jobs.iter().any(|job| match &job.share {
                Share::Shared(driver, _) if job.outcome.is_some() => driver.help(&self.channel) != Help::Copying,
                _ => true,
            })
    }

    /// Shares a job out if it is worth it and a counter is free. `taken` is that of a job which is off the list.
    fn share(&mut self, len: usize, taken: Option<usize>) -> Share {
        let copies = &mut self.copies;
        let chunks = len.div_ceil(chunk_len(len));
        copies.abandoned.retain(|dropped| dropped.driver.help(&self.channel) == Help::Copying);
        let in_use = |counter| {
            let mut jobs = copies.jobs.iter().chain(&copies.borrowed);
            jobs.any(|job| matches!(job.share, Share::Shared(_, used) if used == counter))
                || copies.abandoned.iter().any(|dropped| dropped.counter == counter)
        };
        // Taking turns gives each counter's last invitation the longest time to be read.
        let mut turns = (0..CLAIMS.len()).map(|turn| (copies.generation as usize + turn) % CLAIMS.len());
        match turns.find(|&counter| !in_use(counter) && Some(counter) != taken) {
            Some(counter) if chunks > 1 && copies.direct && !copies.alone.get() => {
                copies.generation = claims::next_generation(copies.generation, copies.invited[counter].1);
                Share::Shared(Driver::start(&self.channel, CLAIMS[counter], copies.generation, chunks as u32), counter)
            }
            _ => Share::Alone(0),
        }
    }

    /// Invites the peer, unless the counter's last invitation is unread: a peer that is not polling must not
    /// find its ring full of them.
    fn invite(&mut self, Job { work, is_helpers, .. }: &Job, counter: usize, generation: u32, own_timer: &Timer) {
        let (invited, _) = self.copies.invited[counter];
        if !self.accepts(self.signals(), false)
            || (self.writer.last_seen_read() < invited && self.writer.refresh::<Ring>(&self.channel) < invited)
        {
            return;
        }
        let (ours, mut extra) = (describe(&work.local, 0), [0; EXTRA_WORDS]);
        let words = work.remote.words().iter().chain(ours.words());
        let count = extra.iter_mut().zip(words).map(|(slot, word)| *slot = *word).count();
        let flags = work.remote.count() as u8
            | if work.direction == Direction::Push { PUSH } else { 0 }
            | if work.remote_is_regions { REGIONS } else { 0 }
            | if *is_helpers { ALL_YOURS } else { 0 };
        let header = Header { kind: INVITATION, flags, words: [counter as u64, generation.into()] };
        let record = Outgoing { extra: &extra[..count], ..Outgoing::new(header, Payload::bytes(&[])) };
        if self.write_inline(&record).is_ok() {
            self.copies.invited[counter] = (self.writer.position(), generation);
            self.notify(own_timer);
        }
    }

    /// Copies at most `len` bytes from `start` on, in one visit.
    pub(super) fn copy_range(
        &mut self,
        local: &Buffer,
        (theirs, is_regions): (&RmaIovs, bool),
        direction: Direction,
        (start, len): (usize, usize),
    ) -> Result<Path, Moved> {
        let remote = self.remote.as_mut().ok_or(Moved::Refused)?;
        self.copies.visits = self.copies.visits.wrapping_add(1);
        let regions = if is_regions { theirs.slice(start, len) } else { RmaIovs::NONE };
        gate::name_regions(&remote.channel, GATE, regions.iter().map(|piece| piece.key));
        let copied = gate::visit(&remote.channel, GATE, (self.copies.visits, true), |epoch| {
            let permitted = match is_regions {
                true => remote.segments.as_ref().filter(|_| epoch != gate::SHUT).and_then(|segments| {
                    doorbell::announce_visit(&segments.bell, remote.channel.load(VISIT_SLOT, Relaxed) as usize);
                    segments.regions.locate(theirs, access(direction))
                }),
                false => Some(*theirs).filter(|pieces| {
                    pieces.iter().all(|piece| match piece.key & LENT {
                        0 => piece.key >> 32 == epoch,
                        _ => epoch != gate::SHUT && !gate::is_withdrawn(&remote.channel, GATE, piece.key & !LENT),
                    })
                }),
            };
            remote.copy(local, start, direction, &permitted.ok_or(Errno::ESRCH)?.slice(start, len))
        });
        copied.map_err(|error| match error {
            Errno::ESRCH => Moved::Revoked,
            Errno::EFAULT | Errno::ENOMEM => Moved::Refused,
            error => {
                log::info!("the system refuses CMA ({error}); large transfers take SAR or mmap from now on");
                remote.pid = None;
                Moved::Refused
            }
        })
    }

    /// Lets the helper start on a job. The first chunk stays ours.
    fn offer(&mut self, job: &mut Job, taken: Option<usize>, own_timer: &Timer) {
        if let Share::Unstarted = job.share {
            job.share = self.share(job.work.local.len(), taken);
            if let (Share::Shared(driver, _), false) = (&mut job.share, job.is_helpers) {
                job.claimed = driver.claim(&self.channel, 1);
            }
        }
        // A helper leaves a long copy after a while, and has to be asked again.
        if let Share::Shared(driver, counter) = &job.share
            && (self.copies.invited[*counter].1 != driver.generation() || job.claimed.is_none())
        {
            self.invite(job, *counter, driver.generation(), own_timer);
        }
    }

    /// Copies our share of a job, as far as `budget` chunks go.
    pub(super) fn drive(&mut self, job: &mut Job, budget: &mut usize, own_timer: &Timer) {
        let len = job.work.local.len();
        self.offer(job, None, own_timer);
        // The helper goes straight on to the next job, without waiting for a word from us.
        if let Share::Shared(_, counter) = job.share
            && let Some(mut following) = self.copies.jobs.pop_front()
        {
            if let Share::Unstarted = following.share {
                self.offer(&mut following, Some(counter), own_timer);
            }
            self.copies.jobs.push_front(following);
        }
        if let (Share::Shared(driver, _), true) = (&mut job.share, job.is_helpers) {
            let (before, left) = (driver.unclaimed(), driver.look(&self.channel));
            job.waiting_since.take_if(|_| left != before);
            let waited = job.waiting_since.get_or_insert_with(Instant::now).elapsed();
            let is_lost = waited > PATIENCE_WITHOUT_CMA;
            job.outcome = if left == 0 { Some(Moved::Done(Path::Mapped)) } else { is_lost.then_some(Moved::Refused) };
            return;
        }
        while job.outcome.is_none() && *budget > 0 {
            let chunk = if let Share::Alone(_) = job.share { LARGEST_CHUNK } else { chunk_len(len) };
            let next = match &mut job.share {
                Share::Shared(driver, _) => {
                    job.claimed.take().or_else(|| driver.claim(&self.channel, 1)).map(|index| index as usize)
                }
                Share::Alone(next) => Some(std::mem::replace(next, *next + 1)).filter(|index| index * chunk < len),
                Share::Unstarted => None,
            };
            *budget -= usize::from(next.is_some());
            let Move { local, remote, remote_is_regions, direction, .. } = &job.work;
            let copy = |index| self.copy_range(local, (remote, *remote_is_regions), *direction, (index * chunk, chunk));
            match next.map(copy) {
                Some(Ok(path)) => job.path = path,
                Some(Err(failure)) => job.outcome = Some(failure),
                None => job.outcome = Some(Moved::Done(job.path)),
            }
        }
    }

    /// The outcome of a job whose helper has finished too.
    pub(super) fn conclude(&self, job: &mut Job) -> Option<Moved> {
        let outcome = job.outcome?;
        let Share::Shared(driver, _) = &mut job.share else { return Some(outcome) };
        driver.claim(&self.channel, u32::MAX);
        match (driver.help(&self.channel), outcome) {
            (Help::Copying, _) => None,
            (Help::Failed, _) if job.is_helpers => {
                self.copies.alone.set(true);
                Some(Moved::Refused)
            }
            (Help::Failed, Moved::Done(_)) => {
                self.copies.alone.set(true);
                (job.share, job.outcome) = (Share::Alone(0), None);
                None
            }
            _ => Some(outcome),
        }
    }

    fn advance(&mut self, peer: PeerId, sink: &mut impl Sink, own_timer: &Timer) {
        let mut budget = CHUNKS_PER_POLL;
        while self.copies.jobs.iter().filter(|job| job.outcome.is_none()).count() < 2
            && let Some(job) = self.copies.waiting.pop_front()
        {
            self.copies.jobs.push_back(job);
        }
        for _ in 0..self.copies.jobs.len() {
            let Some(mut job) = self.copies.jobs.pop_front() else { break };
            if job.outcome.is_none() && budget > 0 {
                self.drive(&mut job, &mut budget, own_timer);
            }
            // A peer that retires the link shuts its gate, which is no fault of the move's.
            if let Some(outcome) =
                self.conclude(&mut job).filter(|&outcome| outcome != Moved::Revoked || !self.is_retired())
            {
                sink.moved(peer, job.work.token, outcome);
                // The peer should hear of it before we start on another.
                budget = 0;
                continue;
            }
            // Running ahead would take the helper's halves, and with them lines that are in its cache.
            if job.outcome.is_some() && job.waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                budget = 0;
            }
            self.copies.jobs.push_back(job);
        }
    }

    /// Whether the peer's pid still names it. An invitation may be read long after its writer has died.
    pub(super) fn is_alive(&self) -> bool {
        let now = process::coarse_time();
        if self.copies.seen_alive.get() != now && !self.handles.is_gone() {
            self.copies.seen_alive.set(now);
        }
        self.copies.seen_alive.get() == now
    }

    /// Answers an invitation. One that has gone stale is harmless.
    #[inline(never)]
    pub(super) fn help(&self, record: &Record, sink: &mut impl Sink, own_timer: &Timer) -> Flow {
        let (Header { kind, flags, words: [counter, generation] }, mut words) = (record.header, [0; EXTRA_WORDS]);
        let parsed = record.extra.read_words(&mut words).filter(|_| kind == INVITATION).and_then(|words| {
            let (ours, theirs) = words.split_at_checked(3 * usize::from(flags & 7))?;
            Some((RmaIovs::from_words(ours)?, RmaIovs::from_words(theirs)?, *CLAIMS.get(counter as usize)?))
        });
        let Some((ours, theirs, counter)) = parsed else { return Flow::Reject };
        // A driver that depends on us learns from a failed chunk that we cannot reach it.
        let is_needed = flags & ALL_YOURS != 0;
        let Some(remote) = self.remote.as_ref().filter(|remote| is_needed || remote.path_to(&theirs).is_some()) else {
            return Flow::Continue;
        };
        let (driven, helping) = match flags & PUSH {
            0 => (Direction::Pull, Direction::Push),
            _ => (Direction::Push, Direction::Pull),
        };
        let key = ours.iter().next().map_or(0, |piece| piece.key);
        let buffer = match flags & REGIONS {
            0 if key & LENT != 0 => (self.copies.loans.open.iter())
                .find(|lent| lent.end == key & !LENT && !lent.is_withdrawn && driven == Direction::Pull)
                .map(|lent| lent.buffer.clone()),
            0 => self
                .grant_index(&ours)
                .and_then(|index| self.copies.granted.get(index))
                .filter(|granted| granted.1 == driven)
                .map(|granted| granted.0.clone()),
            _ => sink.regions(&ours, access(driven)),
        };
        // With copies of our own to drive, this core has no time to spare.
        let idle = is_needed || self.copies.jobs.is_empty() && self.copies.waiting.is_empty();
        if let Some(buffer) =
            buffer.filter(|_| idle && self.copies.direct && !self.copies.alone.get() && self.is_alive())
        {
            let len = chunk_len(theirs.len());
            let helped = claims::help(&remote.channel, counter, generation as u32, 2 * CHUNKS_PER_POLL, |index| {
                let start = index as usize * len;
                remote.copy(&buffer, start, helping, &theirs.slice(start, len)).is_ok()
            });
            self.copies.alone.set(!helped);
            self.notify(own_timer);
        }
        Flow::Continue
    }
}

impl Shm {
    pub(super) fn note_copying(&mut self, peer: PeerId) {
        self.needs_rearm = true;
        if !self.copying.contains(&peer) {
            self.copying.push(peer);
        }
    }

    pub(super) fn advance_copies(&mut self, sink: &mut impl Sink) {
        self.copying.retain(|&peer| {
            self.links.get_mut(peer).is_some_and(|link| {
                if !link.copies.loans.open.is_empty() {
                    link.advance_loans(peer, &mut self.pool, sink);
                }
                link.advance(peer, sink, &self.timer);
                !link.copies.is_idle()
            })
        });
    }
}
