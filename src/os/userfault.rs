//! Learning from the kernel that pages have left their addresses, however the program asked for that.
//!
//! Ranges are watched in write-protect mode and no page is ever protected, so there is no fault to serve. A thread that
//! changes a watched range sleeps until its event has been read.

use std::{
    ops::Range,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{fork::Withheld, poll::EventFd};

const USER_MODE_ONLY: i32 = 1;
const API_VERSION: u64 = 0xAA;
const MODE_WRITE_PROTECT: u64 = 2;
/// The events for remapping, discarding and unmapping.
const EVENTS: u64 = 1 << 2 | 1 << 3 | 1 << 6;
/// Not used, but it came with Linux 5.19. Before that, a write after `mprotect` could replace a pinned page.
const WRITE_PROTECTS_SHMEM: u64 = 1 << 12;

const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 0x3F);
const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0);
const UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xAA, 1);
const WRITE_PROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xAA, 6);
const CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 7);

const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// The pages have gone, and the addresses may no longer be watched.
    Unmapped,
    /// The pages go some time after the event is read. The addresses stay watched.
    Discarded,
    /// Pages have been moved here, and have brought their watch along.
    Arrived,
}

pub struct Userfault {
    _withheld: Withheld,
    descriptor: OwnedFd,
    stop: EventFd,
}

impl Userfault {
    pub fn new() -> nix::Result<Self> {
        let (stop, flags) = (EventFd::new()?, libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY);
        // SAFETY: the call takes no pointer.
        let raw = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) })? as i32;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        let this = Self { _withheld: Withheld::new(raw), descriptor: unsafe { OwnedFd::from_raw_fd(raw) }, stop };
        let wanted = EVENTS | WRITE_PROTECTS_SHMEM;
        let [_, offered, ..] = this.control(API, [API_VERSION, wanted, 0, 0])?;
        if offered & wanted == wanted { Ok(this) } else { Err(Errno::EOPNOTSUPP) }
    }

    fn control(&self, request: libc::Ioctl, mut words: [u64; 4]) -> nix::Result<[u64; 4]> {
        // SAFETY: each request of this file takes at most four words, and changes the contents of no other memory.
        Errno::result(unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, words.as_mut_ptr()) })?;
        Ok(words)
    }

    /// Holes are passed over. It gives `EBUSY` if another userfaultfd has a part.
    pub fn watch(&self, pages: &Range<usize>) -> nix::Result<()> {
        self.control(REGISTER, [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0]).map(drop)
    }

    pub fn unwatch(&self, pages: &Range<usize>) {
        // Some kernels would end the watch of another userfaultfd too.
        if self.watch(pages).is_ok() {
            let _ = self.control(UNREGISTER, [pages.start as u64, pages.len() as u64, 0, 0]);
        }
    }

    /// Succeeds if the page is watched, and gives `EAGAIN` while [`Self::is_changing`].
    pub fn confirm(&self, page: &Range<usize>) -> nix::Result<()> {
        self.control(WRITE_PROTECT, [page.start as u64, page.len() as u64, 0, 0]).map(drop)
    }

    /// Whether anonymous pages are all in one watched mapping, or `None` while [`Self::is_changing`]. Its cost does not
    /// grow with their number: the request is one for files, which the kernel refuses once it has found the mapping.
    pub fn is_watching(&self, pages: &Range<usize>) -> Option<bool> {
        let refusal = self.control(CONTINUE, [pages.start as u64, pages.len() as u64, 0, 0]).err();
        (refusal != Some(Errno::EAGAIN)).then_some(refusal == Some(Errno::EINVAL))
    }

    /// Whether a change has begun whose event may not have been read. It is so before any page goes.
    pub fn is_changing(&self) -> bool {
        self.confirm(&(0..0)) != Err(Errno::EINVAL)
    }

    /// Sleeps until there is an event, or gives `false` after [`Self::stop`].
    pub fn wait(&self) -> bool {
        let mut both = [self.descriptor.as_fd(), self.stop.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        while poll(&mut both, PollTimeout::NONE).is_err() {}
        both[1].any() == Some(false)
    }

    /// Reads one event, if there is one, and so lets its thread go on. It allocates nothing.
    pub fn read(&self, mut record: impl FnMut(ChangeKind, Range<usize>)) -> nix::Result<()> {
        let mut message = [0; 32];
        match nix::unistd::read(&self.descriptor, &mut message) {
            Ok(32) => {}
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(()),
            other => return other.and(Err(Errno::EBADF)),
        }
        let word = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]) as usize;
        match message[0] {
            EVENT_REMAP => {
                record(ChangeKind::Unmapped, word(1)..word(1) + word(3));
                record(ChangeKind::Arrived, word(2)..word(2) + word(3));
            }
            EVENT_REMOVE => record(ChangeKind::Discarded, word(1)..word(2)),
            _ => record(ChangeKind::Unmapped, word(1)..word(2)),
        }
        Ok(())
    }

    pub fn stop(&self) {
        self.stop.set();
    }

    /// Ends every watch for good, and wakes the threads whose events are unread.
    pub fn shut(&self) {
        // SAFETY: both descriptors are ours, and both stay open.
        unsafe { libc::dup3(self.stop.as_fd().as_raw_fd(), self.descriptor.as_raw_fd(), libc::O_CLOEXEC) };
    }
}

/// One line of `/proc/self/maps`.
pub struct MappedRange {
    pub pages: Range<usize>,
    /// Private and with no file, so that only this process can replace its pages.
    pub is_anonymous: bool,
}

/// In the order of their addresses.
pub fn mapped_ranges() -> Option<Vec<MappedRange>> {
    let parse = |line: &str| {
        let mut fields = line.split(' ');
        let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
        let pages = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(MappedRange { pages, is_anonymous: rights.ends_with('p') && fields.skip(1).take(2).eq(["00:00", "0"]) })
    };
    String::from_utf8_lossy(&std::fs::read("/proc/thread-self/maps").ok()?).lines().map(parse).collect()
}

/// The threads of this process, with no system call, if the C library shows them: glibc does so for debuggers.
pub fn thread_count() -> Option<u32> {
    static COUNT: OnceLock<Option<&AtomicU32>> = OnceLock::new();
    // SAFETY: the symbol is an `unsigned int` that glibc changes atomically, and glibc is never unloaded.
    let find = || unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__nptl_nthreads".as_ptr()).cast::<AtomicU32>().as_ref() };
    COUNT.get_or_init(find).map(|count| count.load(SeqCst))
}
