//! The sender's side of a lent message, which its receiver copies straight out of the sender's buffer by CMA as it reads
//! the record (`borrowing.rs`).
//!
//! The record also names buffers of the pool, which stay empty. If the receiver does not come at once, the sender
//! withdraws the loan: it fills those buffers and says so in the gate. The send then completes as any eager one.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    Shm,
    channel::{self, GATE, PayloadPlace, Ring, RingFrame},
    copies::Lent,
    gate,
    link::ShmLink,
    pool::{INJECT_BUFFER, InjectPool},
    send::write_words,
    tuner,
};
use crate::{
    base::{Path, PeerId},
    mem::{Loan, Words},
    transport::{Outgoing, Sink},
};

/// How long a loan waits for a receiver that shows no sign of reading.
const PATIENCE: Duration = Duration::from_micros(15);
/// The most messages that are not lent after a withdrawal. Each further one doubles their number.
const LONGEST_PAUSE: u32 = 1024;

impl ShmLink {
    /// Takes back the buffers of all lent messages, which are delivered from the pool instead. The peer may still be
    /// finishing a chunk in one.
    pub(super) fn withdraw_loans(&mut self, pool: &mut InjectPool) {
        let loans = &mut self.copies.loans;
        if loans.open.is_empty() {
            return;
        }
        let read = self.writer.refresh::<Ring>(&self.channel);
        let is_needed = |lent: &Lent| lent.end > read && !lent.is_withdrawn;
        // An engine that is dropped without a close has let its buffers go. The receiver then gets an error.
        if loans.open.iter().any(|lent| is_needed(lent) && lent.buffer.has_ended()) {
            return;
        }
        for lent in loans.open.iter_mut().filter(|lent| is_needed(lent)) {
            for (index, start) in (0..lent.buffer.len()).step_by(INJECT_BUFFER).enumerate() {
                pool.fill_reserved(lent.reserved, index, lent.buffer.part(start, INJECT_BUFFER));
            }
            lent.is_withdrawn = true;
        }
        gate::withdraw_loans(&self.channel, GATE, self.writer.position());
        loans.visit = gate::current_visit(&self.channel, GATE);
    }

    /// Tells the sink of the lent messages that no longer depend on our buffers.
    pub(super) fn confirm_loans(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let (loans, read) = (&mut self.copies.loans, self.writer.refresh::<Ring>(&self.channel));
        loans.visit.take_if(|mark| gate::has_ended(&self.channel, GATE, *mark));
        while let Some(lent) =
            loans.open.front().filter(|it| it.end <= read || it.is_withdrawn && loans.visit.is_none())
        {
            if lent.is_withdrawn {
                sink.withdrawn(peer, lent.end);
            } else {
                loans.next_pause /= 2;
            }
            sink.confirmed(peer, lent.end);
            loans.open.pop_front();
            loans.since = None;
        }
    }

    pub(super) fn advance_loans(&mut self, peer: PeerId, pool: &mut InjectPool, sink: &mut impl Sink) {
        self.confirm_loans(peer, sink);
        let loans = &mut self.copies.loans;
        if !loans.has_unwithdrawn() || loans.since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
            return;
        }
        loans.since = None;
        // A receiver that has begun another copy since the last look is at work.
        let visit = gate::current_visit(&self.channel, GATE);
        if std::mem::replace(&mut loans.seen_visit, visit) == visit || visit.is_none() {
            loans.next_pause = LONGEST_PAUSE.min(2 * loans.next_pause + 4);
            loans.pause = loans.next_pause;
            self.withdraw_loans(pool);
            self.confirm_loans(peer, sink);
        }
    }
}

impl Shm {
    /// See `Copies::wants_loan`.
    #[inline]
    pub(super) fn is_loan_wanted(&mut self, peer: PeerId, len: usize) -> bool {
        let Some(link) = self.links.get_mut(peer).filter(|_| len <= tuner::LONGEST) else { return false };
        let wish = channel::wants_loans(tuner::class(len)) | channel::HAS_POOL;
        if link.signals() & (wish | channel::COLD) != wish {
            return false;
        } else if let Some(pause) = link.copies.loans.pause.checked_sub(1) {
            link.copies.loans.pause = pause;
            return false;
        }
        // Buffers that other peers hold may never come back.
        !self.pool.is_short(&link.pool_leases, len.div_ceil(INJECT_BUFFER))
    }

    /// See `Copies::lend`.
    pub(super) fn send_lent(&mut self, peer: PeerId, record: Outgoing, buffer: Loan) -> Option<(u64, Path)> {
        let is_mapped = self.regions.is_mappable(buffer.address() as u64, buffer.len() as u64);
        let (count, signals) = (buffer.len().div_ceil(INJECT_BUFFER), self.links.get(peer)?.signals());
        let frame = RingFrame { len: buffer.len(), ..RingFrame::of(&record, PayloadPlace::Lent) };
        let (has_buffers, link) = (self.can_pool(peer, count), self.links.get_mut(peer)?);
        let may_go = has_buffers && link.accepts(signals, record.holdable);
        let Some(start) = link.writer.reserve::<Ring>(&link.channel, frame.lines()).filter(|_| may_go) else {
            self.note_blocked(peer, signals);
            return None;
        };
        let end = link.writer.position() + frame.lines() as u64;
        let reserved = self.pool.reserve(&mut link.pool_leases, end, count);
        link.channel.store(start + frame.body(), buffer.address() as u64, Relaxed);
        link.channel.store(start + frame.body() + 8, reserved, Relaxed);
        write_words(&link.channel, start, &record);
        link.writer.publish::<Ring>(&link.channel, frame.lines(), frame.encode());
        self.pending.leasing.insert(peer);
        link.notify(&self.timer).then_some(())?;
        link.copies.may_be_entered = true;
        link.copies.loans.open.push_back(Lent { end, buffer, reserved, is_withdrawn: false });
        link.copies.loans.since.get_or_insert_with(Instant::now);
        self.note_copying(peer);
        Some((end, if is_mapped { Path::Mapped } else { Path::Cma }))
    }

    /// The peer's link, with its loans withdrawn, for a step that takes memory back from the peer.
    pub(super) fn without_loans(&mut self, peer: PeerId) -> Option<&mut ShmLink> {
        let link = self.links.get_mut(peer)?;
        link.withdraw_loans(&mut self.pool);
        Some(link)
    }
}
