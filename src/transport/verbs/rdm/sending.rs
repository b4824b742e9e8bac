//! A link's frames from their writing to their completion: which go in one chain, and which are signalled.
//!
//! A completion also ends all earlier frames. A frame is signalled if something waits for it or for its buffer, so what
//! is left unsignalled at the end was inline, and holds nothing but its place in the queues.

use super::{
    buffers::SendPool,
    wire::{self, Stamp},
    work_id::WorkId,
};
use crate::transport::{
    Outgoing, Pace,
    verbs::device::{CHAIN, Connection, PostFlags, Result, SendOpcode},
};

/// A link's frames on their way at once.
pub const FRAMES_IN_FLIGHT: usize = 44;
/// Those of all links, besides one for each. Any of them may be flushed, so the completion queue has room for all.
pub const ALL_FRAMES_IN_FLIGHT: usize = 1024;
const SIGNAL_INTERVAL: u64 = 16;
/// A chain goes once it has this many bytes, so that the device works while we copy: if that is idle, and if not.
const CHAIN_BYTES: [usize; 2] = [4096, 32 * 1024];
const SLOTS: usize = FRAMES_IN_FLIGHT.next_power_of_two();

#[derive(Clone, Copy)]
struct SentFrame {
    buffer: u16,
    len: u16,
    flags: PostFlags,
}

/// Frames are counted by their tickets.
pub struct Sending {
    /// The id of the frames.
    name: WorkId,
    /// The last frame that was written, that was given to the device, and that has ended.
    pub written: u64,
    posted: u64,
    pub ended: u64,
    /// The last frame that a completion will cover, and the last that keeps its buffer until then.
    signalled: u64,
    buffered: u64,
    /// How many keep theirs.
    buffers: usize,
    chain_bytes: usize,
    frames: [SentFrame; SLOTS],
}

impl Sending {
    pub fn new(name: WorkId) -> Self {
        let ticket = u64::from(name.serial()) << 40;
        Self {
            name,
            written: ticket,
            posted: ticket,
            ended: ticket,
            signalled: ticket,
            buffered: ticket,
            buffers: 0,
            chain_bytes: 0,
            frames: [SentFrame { buffer: 0, len: 0, flags: PostFlags::empty() }; SLOTS],
        }
    }

    #[inline]
    pub fn count(&self) -> usize {
        (self.written - self.ended) as usize
    }

    #[inline]
    pub fn expects_completion(&self) -> bool {
        self.signalled > self.ended
    }

    /// Whether the last frames would end with no completion.
    #[inline]
    pub fn has_silent_tail(&self) -> bool {
        self.written > self.signalled.max(self.ended)
    }

    #[inline]
    pub fn has_room(&self, pool: &SendPool) -> bool {
        self.count() < FRAMES_IN_FLIGHT
            && !pool.free.is_empty()
            && (pool.in_flight < ALL_FRAMES_IN_FLIGHT || !self.expects_completion())
    }

    /// Whether a frame may keep a buffer. The more a link has, the more it must leave, so that links to dead peers
    /// cannot stop the others. A quarter of the pool is for links that have none, and its last buffer for inline frames.
    #[inline]
    pub fn may_keep_buffer(&self, pool: &SendPool) -> bool {
        let left = if self.buffers == 0 { 1 } else { pool.frames.len() / 4 + self.buffers / 2 };
        pool.free.len() > left
    }

    #[inline]
    pub fn is_chain_full(&self) -> bool {
        self.written - self.posted >= CHAIN as u64
            || self.chain_bytes >= CHAIN_BYTES[usize::from(self.expects_completion())]
    }

    /// Adds a frame to the chain, which must not be full. Call it only if there is room.
    #[inline(always)]
    pub fn write(&mut self, pool: &mut SendPool, inline_size: usize, stamp: Stamp, record: &Outgoing) {
        let buffer = pool.free.pop().expect("`has_room` has seen a free buffer");
        let (len, _) = pool.frames.fill(
            buffer.into(),
            #[inline(always)]
            |to| wire::write(to, stamp, record),
        );
        self.written += 1;
        self.chain_bytes += len;
        pool.in_flight += 1;
        let flags = if len <= inline_size {
            PostFlags::INLINE
        } else {
            (self.buffered, self.buffers) = (self.written, self.buffers + 1);
            PostFlags::empty()
        };
        self.frames[self.written as usize % SLOTS] = SentFrame { buffer, len: len as u16, flags };
        // Silent tails stay until their links send again, so they get only half of the room.
        if record.pace == Pace::Awaited
            || self.written - self.signalled >= SIGNAL_INTERVAL
            || pool.in_flight > ALL_FRAMES_IN_FLIGHT / 2
        {
            self.signal_last();
        }
    }

    /// Has the last frame signalled, unless it is with the device already.
    #[inline]
    pub fn signal_last(&mut self) {
        if self.written > self.posted {
            self.frames[self.written as usize % SLOTS].flags |= PostFlags::SIGNALED;
            self.signalled = self.written;
        }
    }

    /// Gives the id for another signalled request, which is posted behind all frames.
    pub fn cover(&mut self, work: WorkId) -> WorkId {
        self.signalled = self.written;
        work.with_ticket(self.written)
    }

    /// Gives the chain to the device. After a failure its frames still count as on their way.
    #[inline(always)]
    pub fn post(&mut self, pool: &mut SendPool, connection: &Connection) -> Result<()> {
        if self.buffered > self.signalled {
            self.signal_last();
        }
        let tickets = self.posted + 1..self.written + 1;
        (self.posted, self.chain_bytes) = (self.written, 0);
        let request = |ticket: u64| {
            let SentFrame { buffer, len, flags } = self.frames[ticket as usize % SLOTS];
            (self.name.with_ticket(ticket).0, pool.frames.start(buffer.into(), len.into()), flags)
        };
        let posted = match tickets.end - tickets.start {
            0 => return Ok(()),
            1 => {
                let (id, element, flags) = request(tickets.start);
                connection.post(id, SendOpcode::Send { immediate: None }, &[element], flags)
            }
            _ => connection.send_chain(tickets.clone().map(request)),
        };
        for frame in tickets.map(|ticket| self.frames[ticket as usize % SLOTS]) {
            if frame.flags.contains(PostFlags::INLINE) {
                pool.free.push(frame.buffer);
            }
        }
        posted
    }

    /// Ends the frames up to the one that a completion names, and gives that one's ticket.
    #[inline]
    pub fn end_through(&mut self, pool: &mut SendPool, work: WorkId) -> u64 {
        let ticket = self.ended + u64::from(work.ticket().wrapping_sub(self.ended as u8));
        if ticket <= self.posted {
            self.end_up_to(pool, ticket);
        }
        self.ended
    }

    /// For a queue pair that is gone.
    pub fn end_all(&mut self, pool: &mut SendPool) {
        self.end_up_to(pool, self.written);
    }

    #[inline]
    fn end_up_to(&mut self, pool: &mut SendPool, ticket: u64) {
        while self.ended < ticket {
            self.ended += 1;
            pool.in_flight -= 1;
            let frame = self.frames[self.ended as usize % SLOTS];
            let is_buffered = !frame.flags.contains(PostFlags::INLINE);
            self.buffers -= usize::from(is_buffered);
            if is_buffered || self.ended > self.posted {
                pool.free.push(frame.buffer);
            }
        }
    }
}
