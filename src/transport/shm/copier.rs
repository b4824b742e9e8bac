//! How a payload is written into a buffer that one peer reads: through the cache, or past it.
//!
//! Between cores that share a cache the first is twice as fast, and between cores that do not, the second. A virtual
//! machine hides which is the case, and the scheduler changes it, so both are timed now and then.

use std::{
    sync::atomic::{Ordering::SeqCst, fence},
    time::Instant,
};

use crate::mem::{Payload, ViewMut};

/// Shorter payloads gain nothing from going past the cache.
const SHORTEST: usize = 2048;
/// Copies from one comparison to the next, while the results agree and while they do not.
const CALM: u8 = 128;
const UNSURE: u8 = 16;
const CERTAIN: i8 = 2;

#[derive(Default)]
pub struct Copier {
    /// Copies until the next comparison.
    rest: u8,
    /// Nanoseconds for each byte of the cached copy that has just been timed.
    cached: Option<f32>,
    /// Above zero, going past the cache has won more often.
    score: i8,
}

impl Copier {
    #[inline]
    pub fn copy(&mut self, payload: Payload, to: ViewMut) {
        let view = match payload {
            Payload::Whole(view) if view.len() >= SHORTEST && ViewMut::CAN_STREAM => view,
            _ => return payload.copy_to(to),
        };
        let copy = |streams| if streams { view.stream_to(to) } else { payload.copy_to(to) };
        let Some(rest) = self.rest.checked_sub(1) else { return self.compare(view.len(), copy) };
        self.rest = rest;
        copy(self.score > 0);
    }

    #[cold]
    fn compare(&mut self, len: usize, copy: impl FnOnce(bool)) {
        // The fences make the time that of this copy's stores, and of no others.
        fence(SeqCst);
        let started = Instant::now();
        copy(self.cached.is_some());
        fence(SeqCst);
        let cost = started.elapsed().as_nanos() as f32 / len as f32;
        let Some(cached) = self.cached.take() else { return self.cached = Some(cost) };
        self.score = (self.score + if cost < cached { 1 } else { -1 }).clamp(-CERTAIN, CERTAIN);
        self.rest = if self.score.abs() == CERTAIN { CALM } else { UNSURE };
    }
}
