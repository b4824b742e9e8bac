//! Registrations that peers reach with no call of ours. They have to end before an event is read, and so before its
//! range is known: each event revokes them all.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use crate::transport::verbs::device::Pinned;

pub struct Exposure {
    bytes: Range<usize>,
    epoch: usize,
    pinned: Mutex<Option<Pinned>>,
}

/// All accesses are sequentially consistent. The reader moves `epoch` and then looks at `live`; whoever adds one moves
/// `live` and then asks whether it is revoked. So one of them sees the other.
#[derive(Default)]
pub struct Exposures {
    epoch: AtomicUsize,
    live: AtomicUsize,
    all: Mutex<Vec<Arc<Exposure>>>,
}

impl Exposures {
    pub fn epoch(&self) -> usize {
        self.epoch.load(SeqCst)
    }

    /// Marks them all, with no lock. [`Self::end_revoked`] deregisters them.
    pub fn revoke(&self) {
        self.epoch.fetch_add(1, SeqCst);
    }

    pub fn live(&self) -> usize {
        self.live.load(SeqCst)
    }

    /// `epoch` is from before the memory was known to be watched.
    pub fn add(&self, bytes: Range<usize>, epoch: usize, pinned: Pinned) -> Arc<Exposure> {
        let exposure = Arc::new(Exposure { bytes, epoch, pinned: Mutex::new(Some(pinned)) });
        let mut all = self.all.lock();
        all.push(exposure.clone());
        self.live.fetch_add(1, SeqCst);
        exposure
    }

    pub fn is_revoked(&self, exposure: &Exposure) -> bool {
        exposure.epoch != self.epoch() || exposure.pinned.lock().as_ref().is_none_or(|it| it.hold.is_revoked())
    }

    /// When this returns the registration has gone, even if another thread was ending it.
    pub fn end(&self, exposure: &Exposure) {
        let mut pinned = exposure.pinned.lock();
        if pinned.take().map(drop).is_some() {
            self.live.fetch_sub(1, SeqCst);
        }
    }

    pub fn end_revoked(&self) {
        let mut all = self.all.lock();
        let epoch = self.epoch();
        all.iter().filter(|exposure| exposure.epoch != epoch).for_each(|exposure| self.end(exposure));
        // Only now, since freeing may have to wait for the thread that waits for us.
        all.retain(|exposure| exposure.epoch == epoch && Arc::strong_count(exposure) > 1);
    }

    pub fn ranges(&self) -> Vec<Range<usize>> {
        let all = self.all.lock();
        all.iter().filter(|it| it.pinned.lock().is_some()).map(|it| it.bytes.clone()).collect()
    }
}
