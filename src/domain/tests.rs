//! Threads that meet in a queue, in orders that a program meets only by chance.

use std::{
    collections::HashSet,
    os::fd::AsFd,
    sync::{Arc, Barrier},
    task::Poll,
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Blocking, CompletionQueue, Domain, EventQueue, EventSource, Pollable, QueueHead, Side, WaitKind, Waitable,
};
use crate::{
    base::{Error, Profile, Settings},
    mem::{Entries, Threading},
    os::poll,
};

/// An endpoint with no news, which notes who has asked.
#[derive(Default)]
struct Quiet(Mutex<HashSet<ThreadId>>);

impl Pollable for Quiet {
    fn read(&self, _: Side, _: &mut Entries) -> QueueHead {
        self.0.lock().insert(thread::current().id());
        QueueHead::Nothing
    }

    fn arm(&self, _: Option<Side>) -> bool {
        true
    }
}

#[test]
fn one_signal_ends_every_wait_and_no_later_one() {
    const FOR_EVER: Duration = Duration::from_secs(60);
    let settings = Arc::new(Settings::read(&Profile::SHM, |_| None));
    let domain = Arc::new(Domain::new(settings, Threading::CONCURRENT, false, None).unwrap());
    let (queue, endpoint) = (CompletionQueue::new(domain, WaitKind::Sleep), Arc::new(Quiet::default()));
    queue.progress_set.join(&(endpoint.clone() as _), Some(Side::Receive));
    let started = Instant::now();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut blocking = Blocking::new(Some(FOR_EVER));
                loop {
                    match queue.wait(&mut Entries::none(), &mut blocking) {
                        Poll::Ready(read) => return assert_eq!(read, Err(Error::FI_EAGAIN)),
                        Poll::Pending => blocking.sleep(),
                    }
                }
            });
        }
        while endpoint.0.lock().len() < 3 {
            thread::yield_now();
        }
        queue.signal();
    });
    assert!(started.elapsed() < FOR_EVER && queue.try_wait() == Ok(true));
}

/// A connection that keeps its reader for a while.
struct Slow(Barrier);

impl EventSource for Slow {
    fn advance(&self) {
        self.0.wait();
        thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn no_reader_holds_a_connection_after_its_close() {
    let (queue, source) = (EventQueue::new(WaitKind::None), Arc::new(Slow(Barrier::new(2))));
    let ready = poll::EventFd::new().unwrap();
    ready.set();
    queue.expect_sources().unwrap();
    queue.add(source.clone(), &ready.as_fd().into()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| queue.read(0, false).is_ok());
        source.0.wait();
        queue.remove(&*source, &ready.as_fd().into());
        queue.wait_for_readers();
        assert_eq!(Arc::strong_count(&source), 1);
    });
}
