//! Passing descriptors to peers that cannot open our files through `/proc`.
//!
//! Until it is read, a descriptor counts against a limit that all of the user's processes share, 1,024 as a rule. So
//! each takes a permit, which is one of a fixed set of abstract socket names. With no permit to be had, a greeting goes
//! only to a peer that has just shown that it is reading, and the segments wait.

use std::{
    os::fd::AsFd,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::{Shm, channel, hello, link::Link};
use crate::{
    base::PeerId,
    mem::Words,
    os::{process, socket::Listener},
};

/// The permits of a user: for greetings, with one descriptor each, and for segments, with three.
const GREETINGS: std::ops::Range<u64> = 0..512;
const SEGMENTS: std::ops::Range<u64> = 512..576;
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
    owes_segments: bool,
    attention: Attention,
    questions: u8,
}

impl Passing {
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

impl Link {
    /// Gives `EINPROGRESS` if a greeting with a descriptor has to wait for the peer's answer.
    pub(super) fn clear_greeting(&mut self) -> nix::Result<()> {
        let passing = &mut self.passing;
        passing.greeting = passing.greeting.take().or_else(|| Permit::take(GREETINGS));
        match (&passing.attention, &self.ties.socket) {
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
    pub(super) fn owe_segments(&mut self, peer: PeerId) {
        self.links.get_mut(peer).into_iter().for_each(|link| link.passing.owes_segments = true);
        self.agenda.passing.insert(peer);
        self.advance_passing();
    }

    /// Gives back the permits for what has been read, and sends the segments that are owed as far as permits go.
    #[inline(never)]
    pub(super) fn advance_passing(&mut self) {
        let (files, mut has_permits) = ([self.inbox.as_fd(), self.pool.file(), self.regions.file()], true);
        self.agenda.passing.retain(|peer| {
            let Some(link) = self.links.get_mut(peer) else { return false };
            let (is_taken, signals) = (link.channel.load(channel::READER, Relaxed) != 0, link.signals());
            let passing = &mut link.passing;
            passing.greeting.take_if(|_| is_taken);
            passing.segments.take_if(|_| signals & channel::GOT_SEGMENTS != 0);
            if let Some(socket) = link.ties.socket.as_ref().filter(|_| passing.owes_segments && has_permits) {
                passing.segments = Permit::take(SEGMENTS).filter(|_| socket.send(hello::SEGMENTS, &files).is_ok());
                has_permits = passing.segments.is_some();
                passing.owes_segments = !has_permits;
            }
            passing.greeting.is_some() || passing.segments.is_some() || passing.owes_segments
        });
    }

    /// A link needs their descriptors more.
    pub(super) fn drop_permits(&mut self) {
        for peer in self.agenda.passing.to_vec() {
            if let Some(link) = self.links.get_mut(peer) {
                (link.passing.greeting, link.passing.segments) = (None, None);
            }
        }
    }
}
