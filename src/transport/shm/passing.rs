//! Passing descriptors to peers that cannot open our files through `/proc`.
//!
//! Until it is read, a descriptor counts against a limit that all of the user's processes share, 1,024 as a rule. So
//! each takes a permit, which is one of a fixed set of abstract socket names. With no permit to be had, a greeting goes
//! only to a peer that has just shown that it is reading, the segments wait, and SAR stands in for
//! the staging segment.

use std::{
    os::fd::BorrowedFd,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{
    channel::{self, Channel},
    hello,
};
use crate::{
    mem::Words,
    os::{
        process,
        socket::{Listener, Socket},
    },
};

/// The permits of a user: for segments, with three descriptors each, and for greetings and staging segments, with one.
const GREETINGS: std::ops::Range<u64> = 0..512;
const SEGMENTS: std::ops::Range<u64> = 512..576;
const STAGING: std::ops::Range<u64> = 576..704;
/// A permit is a descriptor too, so a process holds no more than this many.
const MOST_HELD: usize = 320;
/// A peer that answers within this time is taken to be reading. So is one that has answered this often.
const PROMPT: Duration = Duration::from_millis(100);
const MOST_QUESTIONS: u8 = 3;

static HELD: AtomicUsize = AtomicUsize::new(0);

struct Permit {
    _name: Listener,
}

impl Permit {
    fn take(numbers: std::ops::Range<u64>) -> Option<Self> {
        let user = nix::unistd::geteuid();
        let attempt = |_| {
            let number = numbers.start + process::random().unwrap_or(0) % (numbers.end - numbers.start);
            Listener::bind(None, &format!("weft-permit-{user}-{number}"))
        };
        let mut attempts = (0..32).take_while(|_| HELD.load(Relaxed) < MOST_HELD).map(attempt);
        let name = attempts.find(|bound| !matches!(bound, Err(Errno::EADDRINUSE)))?.ok()?;
        HELD.fetch_add(1, Relaxed);
        Some(Self { _name: name })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

/// What we know of whether the peer reads its socket.
#[derive(Default)]
enum Attention {
    #[default]
    Unknown,
    Asked(Instant),
    Reading,
}

/// One link's permits, and the packets that it owes its peer.
#[derive(Default)]
pub struct Passing {
    greeting: Option<Permit>,
    segments: Option<Permit>,
    staging: Option<Permit>,
    /// The coarse time at which the staging segment last could not be sent.
    staging_tried: Duration,
    pub owes_segments: bool,
    pub owes_answer: bool,
    attention: Attention,
    questions: u8,
}

impl Passing {
    /// Gives back the permits for what the reader of our channel has taken, and says whether any is left.
    pub fn release(&mut self, channel: &Channel) -> bool {
        let signals = channel.load(channel::SIGNALS, Relaxed);
        self.greeting.take_if(|_| ![0, channel::RETIRED_UNREAD].contains(&channel.load(channel::READER, Relaxed)));
        self.segments.take_if(|_| signals & channel::GOT_SEGMENTS != 0);
        self.staging.take_if(|_| signals & channel::GOT_STAGING != 0);
        self.greeting.is_some() || self.segments.is_some() || self.staging.is_some()
    }

    pub fn drop_permits(&mut self) {
        (self.greeting, self.segments, self.staging) = (None, None, None);
    }

    /// Says whether the staging segment has gone. Each fragment asks, so this tries only once in a tick.
    pub fn send_staging(&mut self, socket: &Socket, file: BorrowedFd) -> bool {
        let now = process::coarse_time();
        if std::mem::replace(&mut self.staging_tried, now) != now {
            self.staging = Permit::take(STAGING).filter(|_| socket.send(hello::STAGING, &[file]).is_ok());
        }
        self.staging.is_some()
    }

    /// A question on the link's last socket will not be answered.
    pub fn forget_question(&mut self) {
        self.attention = Attention::Unknown;
    }

    pub fn take_answer(&mut self) {
        if let Attention::Asked(since) = self.attention {
            let reads = since.elapsed() < PROMPT || self.questions >= MOST_QUESTIONS;
            self.attention = if reads { Attention::Reading } else { Attention::Unknown };
        }
    }

    /// Says whether the greeting has a permit now.
    pub fn take_greeting_permit(&mut self) -> bool {
        self.greeting = self.greeting.take().or_else(|| Permit::take(GREETINGS));
        self.greeting.is_some()
    }

    /// Gives `EINPROGRESS` if a greeting with a descriptor has to wait for the peer's answer.
    pub fn permit_greeting(&mut self, socket: &Socket) -> nix::Result<()> {
        if self.take_greeting_permit() || matches!(self.attention, Attention::Reading) {
            return Ok(());
        } else if matches!(self.attention, Attention::Unknown) {
            socket.send(hello::QUESTION, &[])?;
            (self.attention, self.questions) = (Attention::Asked(Instant::now()), self.questions.saturating_add(1));
        }
        Err(Errno::EINPROGRESS)
    }

    /// Says whether the segments have gone.
    pub fn send_segments(&mut self, socket: &Socket, files: &[BorrowedFd]) -> bool {
        self.segments = Permit::take(SEGMENTS).filter(|_| socket.send(hello::SEGMENTS, files).is_ok());
        self.owes_segments = self.segments.is_none();
        !self.owes_segments
    }
}
