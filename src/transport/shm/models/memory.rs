//! Shared words for loom, in which any one ordering can be weakened.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{self, AssertUnwindSafe, Location},
    sync::{
        Arc, Mutex,
        atomic::Ordering::{self, AcqRel, Acquire, Relaxed, SeqCst},
    },
};

use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU64, fence},
};

use crate::mem::{Published, Words};

/// A place in the source that asks for an ordering.
type Site = &'static Location<'static>;

/// One exploration of a model.
#[derive(Default)]
pub struct Run {
    weakened: Option<Site>,
    seen: Mutex<BTreeSet<Site>>,
}

pub struct Memory {
    run: Arc<Run>,
    words: BTreeMap<usize, AtomicU64>,
    contended: bool,
}

impl Memory {
    /// Zeroed words at these offsets.
    pub fn new(run: &Arc<Run>, offsets: impl IntoIterator<Item = usize>) -> Self {
        let words = offsets.into_iter().map(|offset| (offset, AtomicU64::new(0))).collect();
        Self { run: run.clone(), words, contended: false }
    }

    /// For words that one thread stores and another exchanges. Loom lets a plain store fall between the halves of
    /// an exchange, which the memory model forbids, so here a store is an exchange too.
    pub fn contended(run: &Arc<Run>, offsets: impl IntoIterator<Item = usize>) -> Self {
        Self { contended: true, ..Self::new(run, offsets) }
    }

    /// The ordering that the caller gets.
    #[track_caller]
    fn granted(&self, order: Ordering) -> Ordering {
        let site = Location::caller();
        if order != Relaxed {
            self.run.seen.lock().unwrap().insert(site);
        }
        match order {
            _ if self.run.weakened != Some(site) => order,
            SeqCst => AcqRel,
            _ => Relaxed,
        }
    }
}

impl Words for Memory {
    #[track_caller]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[&offset].load(self.granted(order))
    }

    #[track_caller]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        let (word, order) = (&self.words[&offset], self.granted(order));
        if self.contended {
            word.swap(value, order);
        } else {
            word.store(value, order);
        }
    }

    #[track_caller]
    fn replace(&self, offset: usize, old: u64, new: u64, order: Ordering) -> bool {
        self.words[&offset].compare_exchange(old, new, self.granted(order), Relaxed).is_ok()
    }

    #[track_caller]
    fn fence(&self, order: Ordering) {
        match self.granted(order) {
            Relaxed => {}
            order => fence(order),
        }
    }
}

impl Published for Memory {
    fn peek(&self, offset: usize) -> u64 {
        self.load(offset, Relaxed)
    }

    #[track_caller]
    fn acquire(&self) {
        self.fence(Acquire);
    }
}

/// Plain bytes. Loom fails the model unless each access is ordered against each write.
pub struct Bytes(Mutex<(UnsafeCell<()>, u64)>);

impl Default for Bytes {
    fn default() -> Self {
        Self(Mutex::new((UnsafeCell::new(()), 0)))
    }
}

impl Bytes {
    pub fn read(&self) -> u64 {
        // Loom does not see this mutex, so it orders nothing.
        let held = self.0.lock().unwrap();
        held.0.with(|_| held.1)
    }

    pub fn write(&self, value: u64) {
        let mut held = self.0.lock().unwrap();
        held.0.with_mut(|_| ());
        held.1 = value;
    }
}

/// Runs `first` on another thread while this one runs `second`.
///
/// Loom may not try a store ahead of `second`'s loads if `first` loads the same word just before it.
pub fn race<S: 'static, A: 'static, B>(
    shared: &Arc<S>,
    first: impl FnOnce(&S) -> A + 'static,
    second: impl FnOnce(&S) -> B,
) -> (A, B) {
    let theirs = shared.clone();
    let thread = loom::thread::spawn(move || first(&theirs));
    let second = second(shared);
    (thread.join().unwrap(), second)
}

fn explore(model: fn(&Arc<Run>), weakened: Option<Site>) -> BTreeSet<Site> {
    let run = Arc::new(Run { weakened, ..Run::default() });
    let shared = run.clone();
    loom::model(move || model(&shared));
    std::mem::take(&mut run.seen.lock().unwrap())
}

/// Checks that a model holds, that it passes `orderings` places in `file` that are not relaxed, and that it fails
/// when any one of them is weakened.
pub fn prove(file: &str, orderings: usize, model: fn(&Arc<Run>)) {
    let sites: Vec<_> = explore(model, None).into_iter().filter(|site| site.file().ends_with(file)).collect();
    assert_eq!(sites.len(), orderings, "{sites:?}");
    for site in sites {
        let weakened = panic::catch_unwind(AssertUnwindSafe(|| explore(model, Some(site))));
        assert!(weakened.is_err(), "the model holds without the ordering at {site}");
    }
}
