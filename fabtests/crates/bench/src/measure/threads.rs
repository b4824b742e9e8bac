//! Two threads, one on each core, that contend for the same two endpoints of one process.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Result, anyhow, ensure};

use super::fabric::SharedEndpoint;
use super::team::{Member, pin};
use super::turns::Contender;

/// What each thread sends in one repetition: enough to outweigh the start of a thread.
const MESSAGES: usize = 256;

/// Where one thread's message arrives, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Inbox {
    word: AtomicU64,
    full: AtomicBool,
}

pub struct Contending {
    sender: SharedEndpoint,
    receiver: SharedEndpoint,
    /// After the endpoints, so that a receive which a failure left posted does not outlast them.
    inboxes: Box<[Inbox; 2]>,
    peer: u64,
    cores: [usize; 2],
}

impl Contending {
    pub fn open(provider: &str, cores: [usize; 2]) -> Result<Self> {
        let (sender, receiver) = (SharedEndpoint::open(provider)?, SharedEndpoint::open(provider)?);
        let peer = sender.insert(&receiver)?;
        Ok(Self { sender, receiver, inboxes: Box::default(), peer, cores })
    }

    /// Sends `count` numbers one at a time, and checks each as it arrives.
    fn relay(&self, thread: usize, count: usize, started: &AtomicU64) -> Result<()> {
        let (Inbox { word, full }, tag) = (&self.inboxes[thread], thread as u64);
        let pinned = pin(self.cores[thread]);
        started.fetch_add(1, AcqRel);
        while started.load(Acquire) < 2 {
            std::thread::yield_now();
        }
        pinned?;
        for number in (1..=count as u64).map(|number| number << 1 | tag) {
            full.store(false, Relaxed);
            // SAFETY: the inbox outlasts the endpoint.
            unsafe { self.receiver.receive(word, tag, full) }?;
            while !self.sender.inject(number, self.peer, tag)? {
                self.poll()?;
            }
            // Pairs with the store of whichever thread read the completion.
            while !full.load(Acquire) {
                self.poll()?;
            }
            ensure!(word.load(Relaxed) == number, "message {number} arrived as {word:?}");
        }
        Ok(())
    }

    fn poll(&self) -> Result<()> {
        self.receiver.poll()?;
        self.sender.poll()
    }
}

impl Contender for Contending {
    fn run(&mut self, repetitions: usize) -> Result<usize> {
        let (count, started) = (repetitions * MESSAGES, AtomicU64::new(0));
        std::thread::scope(|scope| {
            let other = scope.spawn(|| self.relay(1, count, &started));
            self.relay(0, count, &started)?;
            other.join().map_err(|_| anyhow!("a thread panicked"))?
        })?;
        Ok(2 * count)
    }

    fn progress(&mut self) -> Result<()> {
        self.poll()
    }

    fn verify(&mut self, _: Member, _: u64) -> Result<()> {
        self.run(1).map(drop)
    }
}
