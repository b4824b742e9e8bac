//! Writing records: inline in the ring, or with the payload in the inject pool (the inject and SAR paths) or
//! the staging segment (the mmap path).

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Shm,
    channel::{self, Carrier, Channel, Frame, Ring},
    hello,
    link::{Greeting, Link},
    pool::{INJECT_BUFFER, InjectPool, STAGING_BUFFER, Staging},
    ring::LINE,
};
use crate::{
    base::{Path, PeerId, limits::INJECT_SIZE},
    mem::{Payload, View, Words},
    os::socket::Socket,
    transport::{EXTRA_WORDS, Header, Outgoing, Urgency},
};

/// Larger payloads would leave the ring too few records.
const INLINE_LIMIT: usize = 960;

/// How far ahead a writer of one-line records takes its lines out of the reader's cache.
const LINES_AHEAD: usize = 8;

impl Frame {
    #[inline(always)]
    fn of(record: &Outgoing, carrier: Carrier) -> Self {
        assert!(record.extra.len() <= EXTRA_WORDS);
        let Header { kind, flags, .. } = record.header;
        Self { kind, flags, extra_words: record.extra.len(), carrier, len: record.payload.len() }
    }
}

/// The reader is polling the first line, so these stores come after those of the body.
#[inline(always)]
fn write_words(channel: &Channel, start: usize, record: &Outgoing) {
    for (index, &word) in record.extra.iter().enumerate() {
        channel.store(start + channel::HEADER + 8 * index, word, Relaxed);
    }
    channel.store(start + 8, record.header.words[0], Relaxed);
    channel.store(start + 16, record.header.words[1], Relaxed);
}

impl Link {
    #[inline(always)]
    pub(super) fn write_inline(&mut self, record: &Outgoing) -> Option<()> {
        let frame = Frame::of(record, Carrier::Ring);
        let lines = frame.lines();
        if let Some(remote) = &mut self.remote
            && remote.mailbox.is_ours()
            && lines == 1
        {
            let channel = if remote.hosts { &self.channel } else { &remote.channel };
            record.payload.copy_to(channel.view_mut(channel::MAILBOX + frame.body(), frame.len));
            write_words(channel, channel::MAILBOX, record);
            remote.mailbox.publish(channel, self.writer.position(), frame.encode());
            channel.hand_over(channel::MAILBOX, LINE);
            return Some(());
        }
        let start = self.writer.reserve::<Ring>(&self.channel, lines)?;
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
        Some(())
    }

    /// Apart, so that the code for the shortest records has no loop and no call.
    #[inline(never)]
    fn write_longer(&mut self, header: Header, data: View) -> bool {
        self.write_inline(&Outgoing {
            header,
            extra: &[],
            payload: Payload::Whole(data),
            total: 0,
            holdable: false,
            urgency: Urgency::Normal,
        })
        .is_some()
    }

    /// `fill` gets the position behind the record, and gives the offset of the buffer that it has leased.
    fn write_leased(
        &mut self,
        record: &Outgoing,
        carrier: Carrier,
        fill: impl FnOnce(&mut Self, u64, Payload) -> Option<u64>,
    ) -> Option<()> {
        let frame = Frame::of(record, carrier);
        let start = self.writer.reserve::<Ring>(&self.channel, frame.lines())?;
        let buffer = fill(self, self.writer.position() + frame.lines() as u64, record.payload)?;
        self.channel.store(start + frame.body(), buffer, Relaxed);
        write_words(&self.channel, start, record);
        self.writer.publish::<Ring>(&self.channel, frame.lines(), frame.encode());
        Some(())
    }

    #[inline(always)]
    pub(super) fn accepts(&self, signals: u64, holdable: bool) -> bool {
        let stop = channel::CLOSED | if holdable { channel::HOLD } else { 0 };
        matches!(self.greeting, Greeting::Sent) && signals & stop == 0
    }

    fn give_back(&mut self, read: u64, pool: &mut InjectPool, staging: &mut Option<Staging>) {
        pool.reclaim(&mut self.pool_leases, read);
        staging.iter_mut().for_each(|staging| staging.reclaim(&mut self.staging_leases, read));
    }

    /// Takes back what it can from a link that has ended, and says whether the peer may still read the rest.
    pub(super) fn still_lends(&mut self, pool: &mut InjectPool, staging: &mut Option<Staging>) -> bool {
        let read = self.writer.refresh::<Ring>(&self.channel);
        self.give_back(read, pool, staging);
        if self.has_leases() && (self.ties.socket.is_none() || self.ties.is_gone()) {
            // After crossed connects our greeting may still wait in the peer's backlog.
            self.channel.replace(channel::READER, 0, channel::ABANDONED, Relaxed);
            self.give_back(u64::MAX, pool, staging);
        }
        if !self.has_leases() {
            self.ties.socket.iter().for_each(Socket::hang_up);
        }
        self.has_leases()
    }
}

impl Shm {
    #[inline(always)]
    pub(super) fn send_inline(&mut self, peer: PeerId, header: Header, data: View, holdable: bool) -> bool {
        let Some(link) = self.links.get_mut(peer).filter(|_| data.len() <= INLINE_LIMIT) else { return false };
        let record = Outgoing {
            header,
            extra: &[],
            payload: Payload::Whole(data),
            total: data.len(),
            holdable,
            urgency: Urgency::Normal,
        };
        let sent = link.accepts(link.signals(), holdable)
            && match data.len() <= View::SHORT {
                true => link.write_inline(&record).is_some(),
                false => link.write_longer(header, data),
            };
        if sent {
            link.notify(&self.timer);
        }
        sent
    }

    #[inline(always)]
    pub(super) fn send_record(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        if record.payload.len() > INLINE_LIMIT {
            return self.send_large(peer, record);
        }
        let link = self.links.get_mut(peer)?;
        let signals = link.signals();
        if !link.accepts(signals, record.holdable) || link.write_inline(&record).is_none() {
            return self.note_blocked(peer, signals);
        }
        link.notify(&self.timer);
        Some(Path::Inline)
    }

    #[inline(never)]
    fn send_large(&mut self, peer: PeerId, record: Outgoing) -> Option<Path> {
        let link = self.links.get(peer)?;
        let signals = link.signals();
        let sent = link.accepts(signals, record.holdable).then(|| self.write_large(peer, &record)).flatten();
        match sent {
            Some(_) => self.links.get(peer)?.notify(&self.timer),
            None => return self.note_blocked(peer, signals),
        }
        sent
    }

    fn write_large(&mut self, peer: PeerId, record: &Outgoing) -> Option<Path> {
        let len = record.payload.len();
        if len > INJECT_BUFFER || self.wants_staging(peer, record.total) {
            let (leased, link, staging) = (self.can_stage(peer), self.links.get_mut(peer)?, self.staging.as_mut()?);
            if leased {
                let fill = |link: &mut Link, end, payload: Payload| {
                    staging.fill(&mut link.staging_leases, &mut link.copier, end, payload)
                };
                return link.write_leased(record, Carrier::Staging, fill).map(|()| Path::Mmap);
            }
            if len > INJECT_BUFFER || !link.staging_leases.is_empty() {
                return None;
            }
        }
        let (leased, link) = (self.can_pool(peer), self.links.get_mut(peer)?);
        if leased {
            let fill = |link: &mut Link, end, payload: Payload| {
                self.pool.fill(&mut link.pool_leases, &mut link.copier, end, payload)
            };
            link.write_leased(record, Carrier::Pool, fill)?;
            Some(if record.total > len { Path::Sar } else { Path::Inject })
        } else if link.pool_leases.is_empty() && len <= INJECT_SIZE {
            // Other peers hold the whole pool, and this one must not wait for them.
            link.write_inline(record).map(|()| Path::Inline)
        } else {
            None
        }
    }

    /// `signals` are those that the send saw. Newer ones would hide a change from `prepare_to_sleep`.
    #[cold]
    fn note_blocked(&mut self, peer: PeerId, signals: u64) -> Option<Path> {
        let link = self.links.get_mut(peer)?;
        self.stirred |= link.blocked.replace((link.writer.last_seen_read(), signals & channel::HOLD)).is_none();
        self.must_look |= signals & channel::CLOSED != 0;
        None
    }

    pub(super) fn next_fragment(&mut self, peer: PeerId, total: usize) -> usize {
        if self.wants_staging(peer, total) && self.can_stage(peer) {
            STAGING_BUFFER
        } else if self.can_pool(peer) {
            // The reader starts once the first fragment is there, so a short transfer gets short ones.
            if total > 2 * INJECT_BUFFER { INJECT_BUFFER } else { INJECT_BUFFER / 2 }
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
        if !link.shares_staging && link.remote.is_some() && matches!(link.greeting, Greeting::Sent) {
            self.staging = self.staging.take().or_else(|| Staging::new("weft-staging").ok());
            link.shares_staging = self.staging.as_ref().is_some_and(|staging| match &link.ties.socket {
                Some(socket) => socket.send(hello::STAGING, &[staging.file()]).is_ok(),
                None => crate::mem::ReadOnly::open(staging.file()).map(|own| link.peer_staging = Some(own)).is_ok(),
            });
        }
        link.shares_staging
    }

    #[inline]
    fn can_pool(&mut self, peer: PeerId) -> bool {
        self.can_lease(peer, |shm, link| (shm.pool.can_lease(&link.pool_leases), shm.pool.is_short(&link.pool_leases)))
    }

    fn can_stage(&mut self, peer: PeerId) -> bool {
        self.can_lease(peer, |shm, link| match &shm.staging {
            Some(staging) => (staging.can_lease(&link.staging_leases), staging.is_short(&link.staging_leases)),
            None => (false, false),
        })
    }

    /// Takes buffers back only when they are needed, since a look at a reader's position is a cache miss.
    /// `state` says whether the peer can have a buffer, and if not, whether other peers are the cause.
    #[inline]
    fn can_lease(&mut self, peer: PeerId, state: impl Fn(&Self, &Link) -> (bool, bool)) -> bool {
        let state = |shm: &Self| shm.links.get(peer).map_or((false, false), |link| state(shm, link));
        if state(self).0 {
            return true;
        }
        self.reclaim(peer);
        if state(self).1 {
            self.links.peers().for_each(|other| self.reclaim(other));
            self.reclaim_departed();
        }
        state(self).0
    }

    fn reclaim(&mut self, peer: PeerId) {
        if let Some(link) = self.links.get_mut(peer).filter(|link| link.has_leases()) {
            let read = link.writer.refresh::<Ring>(&link.channel);
            link.give_back(read, &mut self.pool, &mut self.staging);
        }
    }

    pub(super) fn reclaim_departed(&mut self) {
        self.departed.retain_mut(|link| link.still_lends(&mut self.pool, &mut self.staging));
    }
}
