//! What a buffer shares with its loans: whether it has gone, and what has to go before it does.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::os::fork::Owner;

type Tied = Arc<Mutex<Option<Box<dyn Send>>>>;

/// Holds a value through which memory is reached with no check, such as a device's registration. The value is dropped
/// with this, or when a lease that it is tied to ends, whichever comes first.
pub struct Tie(Tied);

impl Tie {
    pub(super) fn new(value: Box<dyn Send>) -> Self {
        Self(Arc::new(Mutex::new(Some(value))))
    }
}

impl Drop for Tie {
    fn drop(&mut self) {
        // Under the lock, so that no lease ends while the value is still being dropped.
        *self.0.lock() = None;
    }
}

#[derive(Default)]
pub struct Lease {
    /// Relaxed: the owner and its borrowers are used under one endpoint's lock, or a region's close waits for them.
    ended: AtomicBool,
    /// What is tied to it, and in which process.
    tied: OnceLock<Box<(Owner, Mutex<Vec<Tied>>)>>,
    /// The memory, if it is Weft's own. It is reached only through buffers.
    scratch: Vec<u8>,
    /// For a loan that is joined from several, theirs.
    parts: Vec<Arc<Lease>>,
}

impl Lease {
    pub fn new(scratch: Vec<u8>, parts: Vec<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { scratch, parts, ..Self::default() })
    }

    /// Makes it as good as new, and says whether it is worth keeping.
    pub fn renew(&mut self) -> bool {
        self.end();
        (self.ended, self.tied) = Default::default();
        self.parts.is_empty() && self.scratch.len() <= crate::base::limits::INJECT_SIZE
    }

    /// The address of `len` bytes that go with it, if they can be had.
    pub fn scratch(&mut self, len: usize) -> Option<usize> {
        self.scratch.try_reserve_exact(len.saturating_sub(self.scratch.len())).ok()?;
        self.scratch.resize(len.max(self.scratch.len()), 0);
        Some(self.scratch.as_mut_ptr() as usize)
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ended.load(Relaxed) || !self.parts.is_empty() && self.has_ended_part()
    }

    #[cold]
    fn has_ended_part(&self) -> bool {
        self.parts.iter().any(|part| part.has_ended())
    }

    pub fn tie(&self, tie: &Tie) {
        self.parts.iter().for_each(|part| part.tie(tie));
        let mut tied = self.tied.get_or_init(Box::default).1.lock();
        // A region outlives any number of ties.
        if tied.len() == tied.capacity() {
            tied.retain(|value| value.lock().is_some());
        }
        tied.push(tie.0.clone());
    }

    #[inline(never)]
    pub fn end(&self) {
        self.ended.store(true, Relaxed);
        // In a forked child the values are the parent's, and reach only the parent's memory.
        if let Some((_, tied)) = self.tied.get().map(Box::as_ref).filter(|(owner, _)| !owner.is_inherited()) {
            tied.lock().drain(..).for_each(|value| *value.lock() = None);
        }
    }
}
