//! When the kernel may join a link's short writes, and when we acknowledge the peer's.
//!
//! A write that goes at once costs a packet, which takes several times as long as the write itself. So from the third
//! in a row, Nagle's algorithm is on: the kernel collects writes until the peer has acknowledged the earlier ones. That
//! needs no further call of ours. The peer's kernel would delay its acknowledgement for 40 ms, so a peer that polls sends
//! it: at its next poll if the frames are marked, and otherwise a few polls later, unless a reply has carried it.
//!
//! The kernel holds back only a part of one segment. So a longer write gains nothing, and its end would go as a packet apart.

use super::frame::Marks;
use crate::os::tcp::Stream;

/// The writes in a row that go at once. The last of them is marked.
const UNJOINED_WRITES: u8 = 2;
/// This many polls with no write end a run of writes.
const POLLS_PER_PAUSE: u8 = 2;
/// How long an unmarked frame's acknowledgement waits for a reply.
const POLLS_FOR_REPLY: u8 = 8;

pub struct Pacing {
    /// The longest write of which two fit a segment.
    joinable: usize,
    /// The writes in a row, up to one more than `UNJOINED_WRITES`, and the polls since the last.
    run: u8,
    polls: u8,
    /// The polls until we acknowledge, or 0 if nothing has been read since we did.
    acknowledge_in: u8,
}

impl Pacing {
    pub fn new(socket: &Stream) -> Self {
        Self { joinable: socket.segment_size() / 2, run: 0, polls: 0, acknowledge_in: 0 }
    }

    #[inline]
    pub fn is_joining(&self) -> bool {
        self.run > UNJOINED_WRITES
    }

    /// Whether it needs [`Self::on_poll`].
    #[inline]
    pub fn is_active(&self) -> bool {
        self.run > 0 || self.owes_acknowledgement()
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.acknowledge_in > 0
    }

    /// Those of the frames in the next write.
    #[inline]
    pub fn marks(&self) -> Marks {
        if self.run + 1 >= UNJOINED_WRITES { Marks::ACKNOWLEDGE } else { Marks::empty() }
    }

    #[inline]
    pub fn before_write(&mut self, socket: &Stream, len: usize) {
        self.polls = 0;
        if len > self.joinable {
            self.end_run(socket);
            self.acknowledge_in = 0;
        } else if self.run < UNJOINED_WRITES {
            (self.run, self.acknowledge_in) = (self.run + 1, 0);
        } else if self.run == UNJOINED_WRITES {
            self.run += 1;
            socket.set_nagle(true);
        }
    }

    /// Sends what the kernel is holding back.
    #[inline]
    pub fn end_run(&mut self, socket: &Stream) {
        if self.is_joining() {
            socket.set_nagle(false);
        }
        self.run = 0;
    }

    /// `marks` are those of the last frame that was read.
    #[inline]
    pub fn on_read(&mut self, socket: &Stream, marks: Marks) {
        self.end_run(socket);
        let polls = if marks.contains(Marks::ACKNOWLEDGE) { 1 } else { POLLS_FOR_REPLY };
        self.acknowledge_in = if self.owes_acknowledgement() { self.acknowledge_in.min(polls) } else { polls };
    }

    #[inline]
    pub fn on_poll(&mut self, socket: &Stream) {
        self.polls = self.polls.saturating_add(1);
        if self.polls >= POLLS_PER_PAUSE {
            self.end_run(socket);
        }
        if self.acknowledge_in == 1 {
            socket.acknowledge();
        }
        self.acknowledge_in = self.acknowledge_in.saturating_sub(1);
    }

    /// Does now what later polls would.
    pub fn settle(&mut self, socket: &Stream) {
        self.end_run(socket);
        if std::mem::take(&mut self.acknowledge_in) > 0 {
            socket.acknowledge();
        }
    }
}
