//! A queue pair's outstanding work: what has been posted, and how each request ends exactly once.
//!
//! Requests finish in the order of their queue, so a list is all the bookkeeping. A device may use a buffer until it
//! has flushed its request, so a stop waits for that. Not every device reports what it flushes, so the wait has a
//! limit, after which the lists say what is cancelled and later completions are ignored.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use super::shared::{DeviceReceives, RECEIVE, SrqReceive};
use crate::{
    base::{Error, Flags, Result},
    domain::{Completion, Side},
    endpoint::base::pause_for_copy,
    engine::{Counted, Ended, Reporter},
    transport::verbs::{
        connector::ConnectedQueuePair,
        device::{
            self, CompletionChannel, DeviceCompletionQueue, PostFlags, QueuePair, ROUTING_HEADER, RegisteredBuffer,
            RemoteMemory, SendOpcode, Sge, WorkCompletion, WorkCompletions, WorkRequest, WorkStatus, warned,
        },
        directory::Directory,
    },
};

/// Room for a routing header and the largest datagram.
pub const SINK_LEN: usize = 8192;
const BATCH: usize = 16;
/// The longest wait for a flush, which takes an adapter microseconds.
const FLUSH_PATIENCE: Duration = Duration::from_millis(100);
/// Stands for a request of our own among the sends. Each of the application's has a flag for its kind.
const PROBE: (u64, Flags) = (0, Flags::empty());

pub enum NativeQueuePair {
    Connected(Arc<ConnectedQueuePair>),
    Datagram(Box<Directory>),
    /// A connection's, where failing it could have lost an acknowledgement. Its completions are still there.
    Destroyed,
}

impl NativeQueuePair {
    #[inline(always)]
    pub fn queue_pair(&self) -> Option<&QueuePair> {
        match self {
            Self::Connected(connected) => Some(&connected.connection),
            Self::Datagram(directory) => Some(directory.queue_pair.queue_pair()),
            Self::Destroyed => None,
        }
    }

    pub fn fail(&self) {
        // It fails only when the device is gone, which has stopped the queue pair too.
        _ = self.queue_pair().map(QueuePair::fail);
    }

    /// None for datagrams, which can only be sent.
    pub fn connected(&self, operation: SendOpcode) -> Option<WorkRequest<'_>> {
        let Self::Connected(connected) = self else { return None };
        Some(WorkRequest::Connected(&connected.connection, operation))
    }
}

/// The transmit operations that have not been seen to end.
pub struct SendQueue {
    /// The context and flags of each.
    ring: Box<[(u64, Flags)]>,
    /// The numbers of the oldest and of the next. The ring's length is a power of two, and a number's low bits its place.
    first: u64,
    next: u64,
    /// Zero once the queue pair has stopped.
    size: usize,
    /// One less than a power of two. A request whose number has none of these bits is signalled, to free its places.
    stride: u64,
}

impl SendQueue {
    /// With `all_signalled`, every request gives a completion.
    pub fn new(size: usize, all_signalled: bool) -> Self {
        let stride = if all_signalled { 0 } else { (1 << (size / 2).clamp(1, 64).ilog2()) - 1 };
        Self { ring: vec![(0, Flags::empty()); size.next_power_of_two()].into(), first: 0, next: 0, size, stride }
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.size.saturating_sub((self.next - self.first) as usize)
    }

    #[inline(always)]
    fn place(&mut self, number: u64) -> &mut (u64, Flags) {
        &mut self.ring[number as usize & self.ring.len().wrapping_sub(1)]
    }

    pub fn is_empty(&self) -> bool {
        self.first == self.next
    }

    /// There has to be room. After a failure nothing has been done.
    #[inline(always)]
    pub fn post(
        &mut self,
        (context, flags): (u64, Flags),
        (request, elements): (WorkRequest, &[Sge]),
        mut how: PostFlags,
    ) -> device::Result<()> {
        if self.next & self.stride == 0 {
            how |= PostFlags::SIGNALED;
        }
        request.post(self.next, elements, how)?;
        *self.place(self.next) = (context, flags);
        self.next += 1;
        Ok(())
    }

    fn newest(&mut self) -> Option<(u64, Flags)> {
        (!self.is_empty()).then(|| *self.place(self.next - 1))
    }

    /// Those before the numbered one have succeeded, and nobody has asked to hear of it.
    #[inline]
    fn take(&mut self, number: u64) -> Option<(u64, Flags)> {
        (self.first..self.next).contains(&number).then(|| {
            self.first = number + 1;
            *self.place(number)
        })
    }
}

/// A queue pair with its completion queue, and the operations that are outstanding on it. It works until a request
/// fails or the connection ends, and is then stopped for good.
pub struct WorkQueues {
    pub pair: NativeQueuePair,
    pub sends: SendQueue,
    pub receives: VecDeque<SrqReceive>,
    /// Zero once the queue pair has stopped, and with a shared queue.
    pub receive_size: usize,
    pub shared: Option<Arc<DeviceReceives>>,
    /// Takes what the device has to write and nobody reads.
    pub sink: Option<RegisteredBuffer<SINK_LEN>>,
    pub completions: Arc<DeviceCompletionQueue>,
    pub channel: Arc<CompletionChannel>,
}

fn error_of(status: WorkStatus) -> Error {
    if !status.is_flushed() {
        log::warn!("a work request has failed, which stops its endpoint: {status}");
    }
    if status.is_truncated() { Error::FI_ETRUNC } else { Error(status.errno()) }
}

/// The application knows an inject by nothing, so the end of the connection is its only report.
fn fail_send(report: &mut Reporter, (context, flags): (u64, Flags), error: Error) {
    if flags.contains(Flags::REPORTABLE) {
        report.conclude(flags, &Ended::bare(context, flags, Err(error)));
    } else {
        report.count(Counted::transmit(flags), true);
    }
}

pub fn fail_receive(report: &mut Reporter, posted: SrqReceive, error: Error) {
    let flags = posted.flags | Flags::RECV;
    report.conclude(flags, &Ended::bare(posted.context, flags, Err(error)));
}

impl WorkQueues {
    pub fn is_stopped(&self) -> bool {
        self.sends.size == 0
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let directory =
            if let NativeQueuePair::Datagram(directory) = &self.pair { Some(directory.as_fd()) } else { None };
        directory.into_iter().chain([self.channel.as_fd()])
    }

    /// Reports all that has ended, and says whether there was any.
    #[inline]
    pub fn reap(&mut self, report: &mut Reporter) -> bool {
        let (mut room, mut found, mut failed) = (WorkCompletions::<BATCH>::default(), false, false);
        loop {
            let batch = self.completions.poll(&mut room);
            for completion in batch {
                failed |= !completion.status().is_success();
                if completion.id() & RECEIVE == 0 {
                    self.sent(completion, report)
                } else {
                    self.received(completion, report)
                }
            }
            found |= !batch.is_empty();
            if batch.len() < BATCH {
                break;
            }
        }
        if failed && !self.is_stopped() {
            self.stop(report);
            if let NativeQueuePair::Connected(connected) = &self.pair {
                connected.report_failure();
            }
        }
        found
    }

    #[inline]
    fn sent(&mut self, completion: &WorkCompletion, report: &mut Reporter) {
        match self.sends.take(completion.id()) {
            Some((_, flags)) if flags.is_empty() => self.probed(completion.status(), report),
            Some((context, flags)) if completion.status().is_success() => report.transmitted(context, flags),
            Some(send) => fail_send(report, send, error_of(completion.status())),
            None => {}
        }
    }

    pub fn has_sends(&self) -> bool {
        !self.sends.is_empty()
    }

    /// Says whether the queue pair works. If no transmit would show its failure, sends an empty write, which the
    /// peer's device acknowledges without a word to its process.
    pub fn probe(&mut self, report: &Reporter) -> bool {
        let will_show = self.sends.newest().is_some_and(|send| send == PROBE || report.is_observed(send.1));
        if will_show || self.sends.room() == 0 {
            return !self.is_stopped();
        }
        let write = SendOpcode::Write { to: RemoteMemory::default(), immediate: None };
        let Some(write) = self.pair.connected(write) else { return true };
        self.sends.post(PROBE, (write, &[]), PostFlags::SIGNALED).map_err(warned).is_ok()
    }

    /// The transmit behind a failed probe gets the error that it would have met itself.
    #[cold]
    fn probed(&mut self, status: WorkStatus, report: &mut Reporter) {
        if !status.is_success() {
            let error = error_of(status);
            self.sends.take(self.sends.first).into_iter().for_each(|send| fail_send(report, send, error));
        }
    }

    #[inline]
    fn received(&mut self, completion: &WorkCompletion, report: &mut Reporter) {
        let slot = completion.id() & !RECEIVE;
        let posted = self.shared.as_ref().map_or_else(|| self.receives.pop_front(), |shared| shared.take(slot));
        let Some(posted) = posted else { return };
        if !completion.status().is_success() {
            return fail_receive(report, posted, error_of(completion.status()));
        }
        let header = if matches!(self.pair, NativeQueuePair::Datagram(_)) { ROUTING_HEADER } else { 0 };
        let (len, data) = (completion.length().saturating_sub(header), completion.immediate());
        let mut entry =
            Completion { len, data: data.unwrap_or(0).into(), ..Completion::new(posted.context, Flags::empty()) };
        entry.flags.set(Flags::REMOTE_CQ_DATA, data.is_some());
        if completion.is_remote_write() {
            entry.flags |= Flags::RMA | Flags::REMOTE_WRITE;
            return report.write(Side::Receive, entry, Ok(()), 0);
        }
        (entry.flags, entry.buffer) = (entry.flags | Flags::MSG | Flags::RECV, posted.address);
        if len > posted.len {
            log::warn!("a datagram of {len} bytes met a receive with room for {}", posted.len);
            let cut = Completion { len: posted.len, ..entry };
            report.write(Side::Receive, cut, Err(Error::FI_ETRUNC), len - posted.len);
        } else if report.earns_entry(Side::Receive, posted.flags) {
            report.queue(Side::Receive).push(entry);
        }
        report.count(Counted::Receive, len > posted.len);
    }

    /// Ends all traffic for good: reports what has finished, and cancels the rest.
    #[cold]
    pub fn stop(&mut self, report: &mut Reporter) {
        let has_room = self.sends.room() > 0;
        (self.sends.size, self.receive_size) = (0, 0);
        self.pair.fail();
        self.reap(report);
        if self.pair.queue_pair().is_some() {
            self.await_flush(has_room, report);
        }
        // A send that wanted no completion may well have succeeded.
        while let Some(send) = self.sends.take(self.sends.first) {
            if send != PROBE && report.is_observed(send.1) {
                fail_send(report, send, Error::FI_ECANCELED);
            }
        }
        self.receives.drain(..).for_each(|posted| fail_receive(report, posted, Error::FI_ECANCELED));
    }

    fn await_flush(&mut self, has_room: bool, report: &mut Reporter) {
        // A send that has succeeded unasked is never heard of again, so a request behind it has to show the end.
        let marker = self.pair.connected(SendOpcode::Write { to: RemoteMemory::default(), immediate: None });
        let will_show = match (self.sends.newest(), marker) {
            (Some(send), Some(marker)) if send != PROBE && !report.is_observed(send.1) => {
                has_room && self.sends.post(PROBE, (marker, &[]), PostFlags::SIGNALED).is_ok()
            }
            _ => true,
        };
        let deadline = Instant::now() + FLUSH_PATIENCE;
        while (!self.receives.is_empty() || will_show && !self.sends.is_empty()) && Instant::now() < deadline {
            if !self.reap(report) {
                pause_for_copy();
            }
        }
    }

    /// Asks that a descriptor become readable at the next completion. Reap afterwards.
    pub fn arm(&self) -> Result {
        self.channel.drain();
        self.completions.arm().map_err(warned)
    }
}
