//! Waiting. Whenever a thread waits, it makes progress on all the endpoints that it opened.

use std::cell::RefCell;
use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

use super::SETTINGS;

/// Long enough for a loaded machine; a wait that takes longer is a hang.
const PATIENCE: Duration = Duration::from_secs(30);
/// Polls between naps. A nap lets the other side run even where a yield would not.
const POLLS: usize = 48;
const NAP: Duration = Duration::from_micros(10);

pub trait Progress {
    fn progress(&self);
}

thread_local! {
    static WATCHED: RefCell<Vec<Weak<dyn Progress>>> = RefCell::default();
}

/// Has this thread's waits make progress on an object, for as long as it lives.
pub fn watch(object: Weak<dyn Progress>) {
    WATCHED.with_borrow_mut(|watched| {
        watched.retain(|object| object.strong_count() > 0);
        watched.push(object);
    });
}

/// For a forked child, which must leave its parent's endpoints alone.
pub fn forget_watched() {
    WATCHED.take();
}

fn progress() {
    WATCHED.with_borrow(|watched| watched.iter().filter_map(Weak::upgrade).for_each(|object| object.progress()));
}

/// Makes progress until `ready` is true, or the time is up.
pub fn poll_for(limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    loop {
        let expired = started.elapsed() > limit;
        for _ in 0..POLLS {
            if ready() {
                return true;
            }
            progress();
        }
        if expired {
            return false;
        }
        thread::sleep(NAP);
    }
}

/// Waits for something that the provider promises within a time.
pub fn within(limit: Duration, what: &str, ready: impl FnMut() -> bool) {
    let limit = limit * SETTINGS.slowness;
    assert!(poll_for(limit, ready), "waited {limit:?} in vain for {what}");
}

pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut result = None;
    within(PATIENCE, what, || {
        result = attempt();
        result.is_some()
    });
    result.unwrap()
}

/// Makes progress for some milliseconds, to give a wrong event time to happen.
pub fn linger(milliseconds: u64) {
    poll_for(Duration::from_millis(milliseconds) * SETTINGS.slowness, || false);
}
