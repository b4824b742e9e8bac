//! Writing records: inline in the ring, or with the payload in the inject pool (the inject and SAR paths) or
//! the staging segment (the mmap path). What has to go although there is no room takes the overflow area.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    Shm,
    channel::{self, Channel, ChannelFull, PayloadPlace, Ring, RingFrame},
    link::{ROOM_SIGNALS, ShmLink},
    pool::{INJECT_BUFFER, InjectPool, STAGING_BUFFER, Staging},
    remote::PeerStaging,
    ring::LINE,
    tuner,
};
use crate::{
    base::{Path, PeerId, limits::INJECT_SIZE},
    mem::{Payload, View, Words},
    transport::{Header, Outgoing, Urgency},
};

/// Larger payloads would leave the ring too few records.
const INLINE_LIMIT: usize = 960;

/// How far ahead a writer of one-line records takes its lines out of the reader's cache.
const LINES_AHEAD: usize = 8;

/// How long an inject waits for a reader that may be at work, and how often while it is. The ring is faster than the
/// overflow area, so a stream should stay in it.
const READER_PAUSE: Duration = Duration::from_micros(10);
const READER_PAUSES: usize = 20;

/// The records that stand in for the pool until the reader has mapped it: as many bytes as it would lend.
const RECORDS_WITHOUT_POOL: usize = 128;

/// The reader is polling the first line, so these stores come after those of the body.
#[inline(always)]
pub(super) fn write_words(channel: &Channel, start: usize, record: &Outgoing) {
    for (index, &word) in record.extra.iter().enumerate() {
        channel.store(start + channel::HEADER + 8 * index, word, Relaxed);
    }
    channel.store(start + 8, record.header.words[0], Relaxed);
    channel.store(start + 16, record.header.words[1], Relaxed);
}

impl ShmLink {
    #[inline(always)]
    pub(super) fn write_inline(&mut self, record: &Outgoing) -> Result<(), ChannelFull> {
        let frame = RingFrame::of(record, PayloadPlace::Ring);
        let lines = frame.lines();
        if let Some(remote) = &mut self.remote
            && remote.mailbox.is_ours()
            && lines == 1
            // A later record could be added to the marker's batch, and so pass this one.
            && !self.writer.is_behind_marker()
        {
            let channel = if remote.hosts { &self.channel } else { &remote.channel };
            record.payload.copy_to(channel.view_mut(channel::MAILBOX + frame.body(), frame.len));
            write_words(channel, channel::MAILBOX, record);
            remote.mailbox.publish(channel, self.writer.position(), frame.encode());
            channel.hand_over(channel::MAILBOX, LINE);
            return Ok(());
        }
        let start = self.writer.reserve::<Ring>(&self.channel, lines).ok_or(ChannelFull)?;
        record.payload.copy_to(self.channel.view_mut(start + frame.body(), frame.len));
        write_words(&self.channel, start, record);
        self.writer.publish::<Ring>(&self.channel, lines, frame.encode());
        // The next record is likely to be as long. Its first line is left to the reader, which polls it.
        let prepare =
            |ahead| self.writer.free_line::<Ring>(ahead).into_iter().for_each(|line| self.channel.prepare_write(line));
        if lines == 1 {
            prepare(LINES_AHEAD)
        } else {
            (1..lines).for_each(prepare)
        }
        Ok(())
    }

    /// Apart, so that the code for the shortest records has no loop and no call. The header comes in registers, since each
    /// store that the caller saves lets it run further ahead of a cache miss.
    #[inline(never)]
    fn write_longer(&mut self, [kind, flags]: [u8; 2], first: u64, second: u64, data: View) -> bool {
        let header = Header { kind, flags, words: [first, second] };
        self.write_inline(&Outgoing::new(header, Payload::Whole(data))).is_ok()
    }

    #[inline(always)]
    fn write_pooled(&mut self, record: &Outgoing, pool: &mut InjectPool) -> Result<(), ChannelFull> {
        let announced = if record.holdable && record.total <= tuner::LONGEST { record.total as u64 } else { 0 };
        self.write_leased(
            record,
            PayloadPlace::Pool,
            #[inline(always)]
            |link, end, payload| {
                pool.fill(&mut link.pool_leases, &mut link.copier, end, payload).map(|offset| offset | announced << 32)
            },
        )
    }

    /// `fill` gets the position behind the record, and gives the offset of the buffer that it has leased.
    #[inline(always)]
    fn write_leased(
        &mut self,
        record: &Outgoing,
        place: PayloadPlace,
        fill: impl FnOnce(&mut Self, u64, Payload) -> Option<u64>,
    ) -> Result<(), ChannelFull> {
        let frame = RingFrame::of(record, place);
        let start = self.writer.reserve::<Ring>(&self.channel, frame.lines()).ok_or(ChannelFull)?;
        let buffer = fill(self, self.writer.position() + frame.lines() as u64, record.payload).ok_or(ChannelFull)?;
        self.channel.store(start + frame.body(), buffer, Relaxed);
        write_words(&self.channel, start, record);
        self.writer.publish::<Ring>(&self.channel, frame.lines(), frame.encode());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn accepts(&self, signals: u64, holdable: bool) -> bool {
        let stop = channel::CLOSED | if holdable { channel::HOLD } else { 0 };
        self.has_greeted() && signals & stop == 0
    }

    pub(super) fn give_back(&mut self, read: u64, pool: &mut InjectPool, staging: &mut Option<Staging>) {
        pool.reclaim(&mut self.pool_leases, read);
        staging.iter_mut().for_each(|staging| staging.reclaim(&mut self.staging_leases, read));
    }

    /// Takes back the buffers that the peer has read.
    pub(super) fn reclaim(&mut self, pool: &mut InjectPool, staging: &mut Option<Staging>) {
        if self.has_leases() {
            let read = self.writer.refresh::<Ring>(&self.channel);
            self.give_back(read, pool, staging);
        }
    }
}

impl Shm {
    #[inline(always)]
    pub(super) fn send_short(&mut self, peer: PeerId, header: Header, data: View, holdable: bool) -> Option<Path> {
        if data.len() > INLINE_LIMIT {
            // A longer write may be better off as one copy, which the general path decides.
            let is_sent = holdable && self.send_pooled(peer, [header.kind, header.flags], header.words, data);
            return is_sent.then_some(Path::Inject);
        }
        let (link, record) = (self.links.get_mut(peer)?, Outgoing::new(header, Payload::Whole(data)));
        let is_sent = link.accepts(link.signals(), holdable)
            && match data.len() <= View::SHORT {
                true => link.write_inline(&record).is_ok(),
                false => link.write_longer([header.kind, header.flags], header.words[0], header.words[1], data),
            }
            && link.notify(&self.timer);
        is_sent.then_some(Path::Inline)
    }

    /// The quick tier of a message that goes through one buffer of the pool.
    #[inline(never)]
    fn send_pooled(&mut self, peer: PeerId, [kind, flags]: [u8; 2], words: [u64; 2], data: View) -> bool {
        let may_go = data.len() <= INJECT_SIZE && self.can_pool(peer, 1);
        let Some(link) = self.links.get_mut(peer).filter(|link| may_go && link.accepts(link.signals(), true)) else {
            return false;
        };
        self.pending.leasing.insert(peer);
        let record = Outgoing { holdable: true, ..Outgoing::new(Header { kind, flags, words }, Payload::Whole(data)) };
        link.write_pooled(&record, &mut self.pool).is_ok() && link.notify(&self.timer)
    }

    #[inline(always)]
    pub(super) fn send_record(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        if record.payload.len() <= INLINE_LIMIT {
            let link = self.links.get_mut(peer)?;
            if link.accepts(link.signals(), record.holdable) && link.write_inline(&record).is_ok() {
                return link.notify(&self.timer).then_some(Path::Inline);
            }
        }
        self.send_otherwise(peer, record)
    }

    #[inline(never)]
    fn send_otherwise(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        let link = self.links.get(peer)?;
        let signals = link.signals();
        if link.accepts(signals, record.holdable)
            && let Some(path) = self.write(peer, &record).or_else(|| self.write_without_room(peer, &record, signals))
        {
            return self.links.get(peer)?.notify(&self.timer).then_some(path);
        }
        self.note_blocked(peer, signals)
    }

    #[inline(always)]
    fn write(&mut self, peer: PeerId, record: &Outgoing) -> Option<Path> {
        if record.payload.len() > INLINE_LIMIT {
            return self.write_large(peer, record);
        }
        self.links.get_mut(peer)?.write_inline(record).ok().map(|()| Path::Inline)
    }

    #[cold]
    fn write_without_room(&mut self, peer: PeerId, record: &Outgoing, signals: u64) -> Option<Path> {
        let len = record.payload.len();
        let limit = match record.urgency {
            _ if len > INJECT_SIZE => return None,
            Urgency::Normal if len <= INLINE_LIMIT || signals & channel::HAS_POOL != 0 => return None,
            Urgency::Normal => RECORDS_WITHOUT_POOL,
            Urgency::Inject | Urgency::Final => self.transmit_size,
        };
        if record.urgency == Urgency::Inject
            && let Some(path) = self.wait_for_reader(peer, record)
        {
            return Some(path);
        }
        let link = self.links.get_mut(peer)?;
        self.pending.overflowing.insert(peer);
        link.overflow.write(&link.channel, &mut link.writer, record, limit).ok()?;
        Some(match len {
            ..=INLINE_LIMIT => Path::Inline,
            _ if record.total > len => Path::Sar,
            _ => Path::Inject,
        })
    }

    /// Tries again for as long as the reader seems to be making room.
    fn wait_for_reader(&mut self, peer: PeerId, record: &Outgoing) -> Option<Path> {
        // It has been waited for already, or has not begun to read, or may be waiting for us in the same way.
        let is_futile = |link: &ShmLink| {
            link.writer.is_behind_marker() || link.signals() & channel::HAS_POOL == 0 || link.has_record()
        };
        let mut read = self.links.get_mut(peer).filter(|link| !is_futile(link))?.refresh();
        for _ in 0..READER_PAUSES {
            let started = Instant::now();
            while started.elapsed() < READER_PAUSE {
                if let Some(path) = self.write(peer, record) {
                    return Some(path);
                }
                std::hint::spin_loop();
            }
            if std::mem::replace(&mut read, self.links.get_mut(peer)?.refresh()) == read {
                break;
            }
        }
        None
    }

    fn write_large(&mut self, peer: PeerId, record: &Outgoing) -> Option<Path> {
        let len = record.payload.len();
        if len > INJECT_BUFFER || self.wants_staging(peer, record.total) {
            let (leased, link, staging) = (self.can_stage(peer), self.links.get_mut(peer)?, self.staging.as_mut()?);
            if leased {
                self.pending.leasing.insert(peer);
                let fill = |link: &mut ShmLink, end, payload: Payload| {
                    staging.fill(&mut link.staging_leases, &mut link.copier, end, payload)
                };
                return link.write_leased(record, PayloadPlace::Staging, fill).ok().map(|()| Path::Mmap);
            }
            if len > INJECT_BUFFER || !link.staging_leases.is_empty() {
                return None;
            }
        }
        let (leased, link) = (self.can_pool(peer, 1), self.links.get_mut(peer)?);
        if leased {
            self.pending.leasing.insert(peer);
            link.write_pooled(record, &mut self.pool).ok()?;
            Some(if record.total > len { Path::Sar } else { Path::Inject })
        } else if link.pool_leases.is_empty() && len <= INJECT_SIZE && link.signals() & channel::HAS_POOL != 0 {
            // Other peers hold the whole pool, and this one must not wait for them.
            link.write_inline(record).ok().map(|()| Path::Inline)
        } else {
            None
        }
    }

    /// `signals` are those that the send saw. Newer ones would hide a change from `prepare_to_sleep`.
    #[cold]
    pub(super) fn note_blocked(&mut self, peer: PeerId, signals: u64) -> Option<Path> {
        let link = self.links.get_mut(peer)?;
        link.blocked = (link.writer.last_seen_read() + link.overflow.last_seen_read(), signals & ROOM_SIGNALS);
        self.needs_rearm |= !self.pending.blocked.contains(peer);
        self.pending.blocked.insert(peer);
        self.must_poll_descriptors |= signals & channel::CLOSED != 0 && link.ending.is_none();
        None
    }

    pub(super) fn next_fragment(&mut self, peer: PeerId, total: usize) -> usize {
        if self.wants_staging(peer, total) && self.can_stage(peer) {
            STAGING_BUFFER
        } else if self.can_pool(peer, 1) {
            // Shorter fragments would let the reader start sooner, but each costs more than that gains.
            INJECT_BUFFER
        } else {
            INJECT_SIZE
        }
    }

    /// Whether a transfer takes the mmap path. The segment is made, and sent to each peer, at first need; if
    /// either fails, SAR does the job.
    fn wants_staging(&mut self, peer: PeerId, total: usize) -> bool {
        let Some(link) = self.links.get_mut(peer).filter(|_| total > self.settings.sar_threshold.max(INJECT_BUFFER))
        else {
            return false;
        };
        // Before the peer's greeting it is not settled which socket stays.
        if !link.shares_staging && link.remote.is_some() && link.has_greeted() {
            self.staging = self.staging.take().or_else(|| Staging::new("weft-staging").ok());
            link.shares_staging = self.staging.as_ref().is_some_and(|staging| match &link.handles.socket {
                Some(socket) => {
                    self.pending.passing.insert(peer);
                    link.passing.send_staging(socket, staging.file())
                }
                None => (link.remote.as_mut().zip(crate::mem::ReadOnly::open(staging.file()).ok()))
                    .map(|(remote, own)| remote.staging = Some(PeerStaging::Mapped(own)))
                    .is_some(),
            });
        }
        link.shares_staging && link.signals() & channel::NO_STAGING == 0
    }

    #[inline]
    pub(super) fn can_pool(&mut self, peer: PeerId, count: usize) -> bool {
        self.links.get(peer).is_some_and(|link| link.signals() & channel::HAS_POOL != 0)
            && self.can_lease(peer, |shm, link| {
                (shm.pool.can_lease(&link.pool_leases, count), shm.pool.is_short(&link.pool_leases, count))
            })
    }

    fn can_stage(&mut self, peer: PeerId) -> bool {
        self.can_lease(peer, |shm, link| match &shm.staging {
            Some(staging) => (staging.can_lease(&link.staging_leases, 1), staging.is_short(&link.staging_leases, 1)),
            None => (false, false),
        })
    }

    /// Takes buffers back only when they are needed, since a look at a reader's position is a cache miss.
    /// `state` says whether the peer can have a buffer, and if not, whether other peers are the cause.
    #[inline]
    fn can_lease(&mut self, peer: PeerId, state: impl Fn(&Self, &ShmLink) -> (bool, bool)) -> bool {
        let state = |shm: &Self| shm.links.get(peer).map_or((false, false), |link| state(shm, link));
        if state(self).0 {
            return true;
        }
        self.links.get_mut(peer).into_iter().for_each(|link| link.reclaim(&mut self.pool, &mut self.staging));
        if state(self).1 {
            self.pending.leasing.retain(|other| {
                self.links.get_mut(other).is_some_and(|link| {
                    link.reclaim(&mut self.pool, &mut self.staging);
                    link.has_leases()
                })
            });
            self.reclaim_ended_links();
        }
        state(self).0
    }
}
