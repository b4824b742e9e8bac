//! Event queues: news of control operations, and what the application writes itself.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;

use super::{WaitKind, Watch};
use crate::{
    base::{Error, Result, refuse},
    mem::Threading,
};

#[derive(Clone)]
pub struct Event {
    pub kind: u32,
    /// The entry as the application reads it.
    pub bytes: Vec<u8>,
}

pub struct EventQueue {
    events: Mutex<VecDeque<Event>>,
    pub watch: Watch,
}

impl EventQueue {
    pub fn new(wait: WaitKind) -> Result<Self> {
        Ok(Self { events: Mutex::default(), watch: Watch::new(Threading::CONCURRENT, wait)? })
    }

    pub fn push(&self, event: Event) {
        self.events.lock().push_back(event);
        self.watch.wake();
    }

    /// The next event, which stays queued if it is longer than `room`, or with `peek`.
    pub fn read(&self, room: usize, peek: bool) -> Result<Event> {
        self.watch.progress(|| true);
        let mut events = self.events.lock();
        let len = events.front().ok_or(Error::AGAIN)?.bytes.len();
        if len > room {
            return Err(refuse!(TOO_SMALL, "the next event has {len} bytes, and the buffer {room}"));
        }
        if peek { events.front().cloned() } else { events.pop_front() }.ok_or(Error::AGAIN)
    }

    pub fn wait(&self, room: usize, peek: bool, timeout: Option<Duration>) -> Result<Event> {
        if self.watch.kind() == WaitKind::None {
            return Err(refuse!(INVALID, "a blocking read needs an event queue with a wait object"));
        }
        let attempt = || Some(self.read(room, peek)).filter(|read| !matches!(read, Err(Error::AGAIN)));
        self.watch.wait(timeout, attempt).unwrap_or(Err(Error::AGAIN))
    }

    /// Whether the application may wait on the descriptor.
    pub fn try_wait(&self) -> bool {
        self.watch.try_wait() && self.events.lock().is_empty()
    }
}
