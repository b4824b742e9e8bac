//! The cache on this kernel's userfaultfd, with registrations that are only counted.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::changes::{CAPACITY, Changes};
use super::entries::{MOST_ENTRIES, Wanted};
use super::monitor::Monitor;
use crate::os::pages::{PRIVATE, TestPages};
use crate::os::userfault::{ChangeKind, Userfault, thread_count};
use crate::transport::verbs::device::{AccessFlags, Hold, MemoryKeys, Pinned, Result};

const LEN: usize = 256 << 10;
const READ: AccessFlags = AccessFlags::REMOTE_READ;
const WRITE: AccessFlags = AccessFlags::LOCAL_WRITE;

/// Calls its function when it is deregistered.
struct Counted(Box<dyn Fn() + Send + Sync>);

impl Hold for Counted {}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0();
    }
}

/// The local key is a serial number, and the remote one the rights.
fn registration(access: AccessFlags, at_end: impl Fn() + Send + Sync + 'static) -> Result<Pinned> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let keys = MemoryKeys { local: SERIAL.fetch_add(1, SeqCst), remote: access.bits(), shift: 0 };
    Ok(Pinned { keys, hold: Arc::new(Counted(Box::new(at_end))) })
}

fn start() -> Arc<Monitor> {
    Arc::new(Monitor::start().expect("these tests need userfaultfd, on Linux 5.19 or later"))
}

fn pin_within(monitor: &Monitor, pages: &TestPages, access: AccessFlags, size: usize) -> Option<Pinned> {
    let wanted = Wanted { domain: 0, bytes: pages.range(), access, is_target: access.contains(WRITE) };
    monitor.pin(wanted, size, |access| registration(access, || ()))
}

fn pin(monitor: &Monitor, pages: &TestPages) -> Option<Pinned> {
    pin_within(monitor, pages, READ, usize::MAX)
}

fn serial(monitor: &Monitor, pages: &TestPages) -> Option<u32> {
    pin(monitor, pages).map(|pinned| pinned.keys.local)
}

fn held(pinned: Option<Pinned>) -> Weak<dyn Hold> {
    Arc::downgrade(&pinned.unwrap().hold)
}

fn eventually(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(20));
        thread::sleep(Duration::from_millis(5));
    }
}

fn is_unwatched(pages: &TestPages) -> bool {
    Userfault::new().unwrap().watch(&pages.range()).is_ok()
}

const CHANGES: [fn(&TestPages); 8] = [
    |pages| (pages.unmap(), pages.map(PRIVATE, -1)).1,
    |pages| pages.map(PRIVATE, -1),
    |pages| pages.part(LEN / 2, LEN / 4).map(PRIVATE, -1),
    |pages| (pages.move_to(&TestPages::new(2 * LEN), 0), pages.map(PRIVATE, -1)).1,
    |pages| pages.move_to(&TestPages::new(LEN), libc::MREMAP_DONTUNMAP),
    |pages| TestPages::new(LEN).move_to(pages, 0),
    |pages| pages.advise(libc::MADV_DONTNEED),
    |pages| pages.advise(libc::MADV_FREE),
];

#[test]
fn each_change_ends_the_entry_and_the_memory_is_cached_again() {
    let monitor = start();
    for (index, change) in CHANGES.iter().enumerate() {
        let pages = TestPages::new(LEN);
        for _ in 0..2 {
            eventually(|| serial(&monitor, &pages).is_some());
            let before = serial(&monitor, &pages);
            assert_eq!(serial(&monitor, &pages.part(100, 1000)), before);
            change(&pages);
            assert_ne!(serial(&monitor, &pages), before, "change {index}");
            // Some kernels cannot move what is now several mappings.
            pages.map(PRIVATE, -1);
        }
    }
}

#[test]
fn a_change_that_gives_no_event_ends_the_entry_too() {
    let monitor = start();
    for (part, is_mapped_again) in [(0..LEN, false), (LEN / 2..LEN / 4 * 3, false), (0..LEN, true)] {
        let whole = TestPages::new(2 * LEN);
        let (pages, neighbour) = (whole.part(0, LEN), whole.part(LEN, LEN));
        neighbour.unmap();
        eventually(|| serial(&monitor, &pages).is_some());
        let before = serial(&monitor, &pages);
        assert_eq!(serial(&monitor, &pages), before);
        pages.part(part.start, part.len()).attach_segment();
        if is_mapped_again {
            // The neighbour's entry has the new mapping watched, the old buffer's addresses included.
            whole.map(PRIVATE, -1);
            eventually(|| serial(&monitor, &neighbour).is_some());
        }
        assert_ne!(serial(&monitor, &pages), before);
    }
}

#[test]
fn each_change_waits_until_exposed_memory_is_deregistered() {
    let monitor = start();
    for change in CHANGES {
        let (pages, (ended, has_ended)) = (TestPages::new(LEN), mpsc::channel());
        let register = || {
            let ended = ended.clone();
            registration(READ, move || (thread::sleep(Duration::from_millis(2)), ended.send(()).unwrap()).1)
        };
        let exposed = monitor.expose(pages.range(), register).unwrap();
        assert!(!exposed.hold.is_revoked());
        let started = Instant::now();
        change(&pages);
        assert!(has_ended.try_recv().is_ok() || started.elapsed() >= Duration::from_millis(100));
        assert!(exposed.hold.is_revoked());
    }
}

#[test]
fn a_change_goes_on_although_it_holds_a_lock_that_deregistering_needs() {
    static HEAP: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let (monitor, pages) = (start(), TestPages::new(LEN));
    let exposed = monitor.expose(pages.range(), || registration(READ, || drop(HEAP.lock()))).unwrap();
    let locked = HEAP.lock();
    pages.unmap();
    assert!(exposed.hold.is_revoked());
    drop(locked);
}

#[test]
fn a_change_by_another_thread_counts_before_its_event_is_read() {
    let (monitor, pages) = (start(), TestPages::new(LEN));
    let is_mapped = || crate::os::userfault::mapped_ranges().unwrap().iter().any(|it| it.pages == pages.range());
    for _ in 0..50 {
        let before = serial(&monitor, &pages);
        thread::scope(|scope| {
            scope.spawn(|| pages.unmap());
            while is_mapped() {}
            pages.map(PRIVATE, -1);
            assert!(before.is_none() || serial(&monitor, &pages) != before);
        });
    }
}

#[test]
fn the_kernel_tells_of_an_unread_change() {
    let (userfault, pages) = (Userfault::new().unwrap(), TestPages::new(LEN));
    userfault.watch(&pages.range()).unwrap();
    assert!(!userfault.is_changing());
    let (mut read, mut was_changing) = (Vec::with_capacity(2), false);
    thread::scope(|scope| {
        scope.spawn(|| pages.unmap());
        was_changing = userfault.wait() && userfault.is_changing();
        userfault.read(|kind, range| read.push((kind, range))).unwrap();
    });
    assert!(was_changing && !userfault.is_changing());
    assert_eq!(read, [(ChangeKind::Unmapped, pages.range())]);
}

#[test]
fn a_second_thread_shows_in_the_count() {
    assert!(thread::spawn(thread_count).join().unwrap().is_none_or(|count| count >= 2));
}

#[test]
fn a_change_while_registering_ends_the_new_entry() {
    let (monitor, pages) = (start(), TestPages::new(LEN));
    let wanted = Wanted { domain: 0, bytes: pages.range(), access: READ, is_target: false };
    let first = monitor.pin(wanted, LEN, |access| (pages.map(PRIVATE, -1), registration(access, || ())).1);
    assert_ne!(serial(&monitor, &pages), Some(first.unwrap().keys.local));
}

#[test]
fn a_ring_that_overflows_reports_all_memory() {
    let (changes, mut seen, mut ends) = (Changes::new(), 0, Vec::new());
    (0..=CAPACITY).for_each(|_| changes.record(ChangeKind::Discarded, 1..2));
    changes.visit(&mut seen, |_, pages| ends.push(pages.end));
    changes.record(ChangeKind::Unmapped, 3..4);
    changes.visit(&mut seen, |_, pages| ends.push(pages.end));
    assert_eq!(ends, [usize::MAX, usize::MAX, usize::MAX, 4]);
}

#[test]
fn what_others_can_change_or_watch_is_not_cached() {
    let monitor = start();
    let file = std::fs::File::from(nix::sys::memfd::memfd_create("cache", nix::sys::memfd::MFdFlags::empty()).unwrap());
    file.set_len(LEN as u64).unwrap();
    let (file, other) = (file.as_raw_fd(), Userfault::new().unwrap());
    let spoilers: [&dyn Fn(&TestPages); 5] = [
        &|half| half.map(libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1),
        &|half| half.map(libc::MAP_SHARED, file),
        &|half| half.map(libc::MAP_PRIVATE, file),
        &|half| half.unmap(),
        &|half| other.watch(&half.range()).unwrap(),
    ];
    for spoil in spoilers {
        let pages = TestPages::new(LEN);
        spoil(&pages.part(LEN / 2, LEN / 2));
        assert!(pin(&monitor, &pages).is_none());
        assert!(monitor.expose(pages.range(), || registration(READ, || ())).is_none());
        assert!(pin(&monitor, &pages.part(0, LEN / 2)).is_some());
    }
}

#[test]
fn a_buffer_settles_on_one_entry_with_the_rights_of_its_uses() {
    let monitor = start();
    for (order, rights) in [([READ, WRITE], READ | WRITE), ([WRITE, READ], READ)] {
        let pages = TestPages::new(LEN);
        let pin = |access| pin_within(&monitor, &pages, access, usize::MAX);
        let first = held(pin(order[0]));
        assert_eq!(pin(order[1]).unwrap().keys.remote, rights.bits());
        assert_eq!(pin(WRITE).unwrap().keys.local, pin(READ).unwrap().keys.local);
        assert_eq!(first.strong_count(), 0);
    }
}

#[test]
fn the_idle_entry_that_was_used_longest_ago_is_evicted_and_unwatched() {
    let (monitor, pages) = (start(), [(); 4].map(|()| TestPages::new(LEN)));
    let pin = |index: usize| pin_within(&monitor, &pages[index], READ, 3 * LEN);
    let busy = pin(0);
    let [second, third, _, fourth] = [1, 2, 1, 3].map(|index| held(pin(index)));
    assert_eq!([&second, &third, &fourth].map(Weak::strong_count), [1, 0, 1]);
    eventually(|| is_unwatched(&pages[2]));
    assert!(!is_unwatched(&pages[1]));
    let all_busy = (pin(1), pin(3));
    assert!(pin(2).is_none() && !monitor.evict());
    drop(all_busy);
    assert!(monitor.evict() && second.strong_count() == 0);
    assert_eq!(pin(0).unwrap().keys.local, busy.unwrap().keys.local);
}

#[test]
fn the_number_of_entries_is_bounded() {
    let (monitor, pages) = (start(), TestPages::new(LEN));
    let all: Vec<_> = (0..MOST_ENTRIES + 9).map(|index| held(pin(&monitor, &pages.part(index, 1)))).collect();
    assert!(all.iter().map(Weak::strong_count).sum::<usize>() <= MOST_ENTRIES);
}

#[test]
fn unmapped_pages_are_let_go_with_no_further_call() {
    let (monitor, pages) = (start(), TestPages::new(LEN));
    let hold = held(pin(&monitor, &pages));
    pages.unmap();
    eventually(|| hold.strong_count() == 0);
}

#[test]
fn a_mapping_with_a_cached_part_can_still_grow() {
    let (monitor, pages, larger) = (start(), TestPages::new(LEN), TestPages::new(2 * LEN));
    let hold = held(pin(&monitor, &pages.part(LEN / 4, LEN / 4)));
    pages.move_to(&larger, 0);
    eventually(|| hold.strong_count() == 0 && is_unwatched(&larger.part(0, LEN)));
    assert!(is_unwatched(&larger));
}

#[test]
fn the_end_of_the_monitor_ends_its_watch() {
    let (monitor, pages) = (start(), TestPages::new(LEN));
    let hold = held(pin(&monitor, &pages));
    drop(monitor);
    assert!(hold.strong_count() == 0 && is_unwatched(&pages));
}
