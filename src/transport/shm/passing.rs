//! Passing descriptors to peers that cannot open our files through `/proc`.
//!
//! Until it is read, a descriptor counts against a limit that all of the user's processes share, 1,024 as a rule. So
//! each takes a permit, which is one of a fixed set of abstract socket names. With no permit to be had, a greeting goes
//! only to a peer that has just shown that it is reading, the segments wait, and SAR stands in for
//! the staging segment.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{
    Shm,
    channel::{self, Channel},
    hello,
    link::{Greeting, ShmLink},
};
use crate::{
    base::PeerId,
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

#[derive(Default)]
pub struct Passing {
    greeting: Option<Permit>,
    segments: Option<Permit>,
    staging: Option<Permit>,
    /// The coarse time at which the staging segment last could not be sent.
    staging_tried: Duration,
    owes_segments: bool,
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
}

impl ShmLink {
    /// Gives `EINPROGRESS` if a greeting with a descriptor has to wait for the peer's answer.
    pub(super) fn clear_greeting(&mut self) -> nix::Result<()> {
        let passing = &mut self.passing;
        passing.greeting = passing.greeting.take().or_else(|| Permit::take(GREETINGS));
        match (&passing.attention, &self.handles.socket) {
            _ if passing.greeting.is_some() => return Ok(()),
            (Attention::Reading, _) | (_, None) => return Ok(()),
            (Attention::Asked(_), _) => {}
            (Attention::Unknown, Some(socket)) => {
                socket.send(hello::QUESTION, &[])?;
                (passing.attention, passing.questions) =
                    (Attention::Asked(Instant::now()), passing.questions.saturating_add(1));
            }
        }
        Err(Errno::EINPROGRESS)
    }
}

impl Shm {
    /// Answers the peer's question, and asks for its segments if `/proc` did not give them. What finds the socket full
    /// is left to the timer.
    pub(super) fn send_owed(&mut self, peer: PeerId) {
        self.pending.owing.remove(peer);
        let Some(link) = self.links.get_mut(peer) else { return };
        let Some(socket) = &link.handles.socket else { return };
        link.passing.owes_answer = link.passing.owes_answer && !hello::send_word(socket, hello::ANSWER);
        let mut owes = link.passing.owes_answer;
        if let (Some(remote), Greeting::Sent) = (&mut link.remote, &link.greeting)
            && remote.segments.is_none()
            && !remote.has_asked
        {
            remote.has_asked = hello::send_word(socket, hello::SEGMENTS_WANTED);
            owes |= !remote.has_asked;
        }
        if owes {
            self.pending.owing.insert(peer);
            self.retry_later();
        }
    }

    /// Gives permits that have come free to the greetings that wait.
    pub(super) fn retry_permits(&mut self) {
        for peer in self.pending.unpermitted.to_vec() {
            let Some(link) = self.links.get_mut(peer) else { continue };
            link.passing.greeting = Permit::take(GREETINGS);
            if link.passing.greeting.is_none() {
                return self.retry_later();
            }
            self.pending.unpermitted.remove(peer);
            self.pending.passing.insert(peer);
            self.pending.ungreeted.insert(peer);
        }
    }

    pub(super) fn owe_segments(&mut self, peer: PeerId) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.passing.owes_segments = true);
        self.pending.passing.insert(peer);
        self.advance_passing();
    }

    /// Gives back the permits for what has been read, and sends the segments that are owed as far as permits go.
    #[inline(never)]
    pub(super) fn advance_passing(&mut self) {
        let (files, mut has_permits) = ([self.inbox.as_fd(), self.pool.file(), self.regions.file()], true);
        self.pending.passing.retain(|peer| {
            let Some(link) = self.links.get_mut(peer) else { return false };
            let passing = &mut link.passing;
            if let Some(socket) = link.handles.socket.as_ref().filter(|_| passing.owes_segments && has_permits) {
                passing.segments = Permit::take(SEGMENTS).filter(|_| socket.send(hello::SEGMENTS, &files).is_ok());
                has_permits = passing.segments.is_some();
                passing.owes_segments = !has_permits;
            }
            passing.release(&link.channel) || passing.owes_segments
        });
    }

    /// A link needs their descriptors more.
    pub(super) fn drop_permits(&mut self) {
        for peer in self.pending.passing.to_vec() {
            self.links.get_mut(peer).into_iter().for_each(|link| link.passing.drop_permits());
        }
        self.ended_links.iter_mut().for_each(|link| link.passing.drop_permits());
        self.reclaim_ended_links();
    }
}
