//! The entries of a named address vector, in memory that all its users map.
//!
//! The memory is an anonymous file, so nothing is left behind. Users keep a socket bound under the vector's name. A
//! newcomer learns a user's process id from the kernel, by connecting, and opens the file through `/proc`: that user
//! does nothing. An entry is written once and its index is never given out again, so no process needs a lock, or word
//! of a removal.

use std::{
    fs,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
    time::{Duration, Instant},
};

use nix::errno::Errno;

use super::NO_ADDRESS;
use crate::{
    base::{
        Address, Error, Result,
        address::{NATIVE_LEN, stable_hash},
        limits::NAMED_ADDRESSES,
        refuse,
    },
    mem::{Segment, View, Words},
    os::socket::{Listener, Socket},
};

/// The users through which a vector can be found. It outlives them only for those who have it open.
const ANCHORS: usize = 64;
/// How long an open waits for another that is in progress.
const PATIENCE: Duration = Duration::from_secs(2);

/// The segment starts with each entry's `fi_addr_t`, which `map_addr` points at.
const ENTRIES: usize = NAMED_ADDRESSES * 8;
/// An entry is a state and an address.
const ENTRY_LEN: usize = 8 + NATIVE_LEN;
const COUNT: usize = ENTRIES + NAMED_ADDRESSES * ENTRY_LEN;
const LEN: usize = COUNT + 8;

const UNWRITTEN: u64 = 0;
const PRESENT: u64 = 1;
const REMOVED: u64 = 2;

pub struct Named {
    segment: Segment<LEN>,
    anchor: Option<Listener>,
    read_only: bool,
    /// What newcomers open.
    _file: OwnedFd,
}

/// Keeps two processes from each making the vector.
fn exclude_others(directory: Option<&Path>, stem: &str) -> nix::Result<Listener> {
    let started = Instant::now();
    loop {
        match Listener::bind(directory, stem) {
            Err(Errno::EADDRINUSE) if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(1)),
            bound => return bound,
        }
    }
}

/// Opens the file that the user behind an anchor has. `None` if there is no such user.
fn borrow_file(directory: Option<&Path>, anchor: &str, stem: &str) -> Option<nix::Result<OwnedFd>> {
    let user = match Socket::connect(directory, anchor).and_then(|socket| socket.credentials()) {
        Err(Errno::ECONNREFUSED | Errno::ENOENT) => return None,
        Ok(user) if !user.is_same_user() || user.pid == 0 => return Some(Err(Errno::EACCES)),
        Ok(user) => user,
        Err(error) => return Some(Err(error)),
    };
    let wanted = format!("/memfd:{stem} (deleted)");
    let opened = fs::read_dir(format!("/proc/{}/fd", user.pid)).and_then(|links| {
        let mut links = links.flatten().map(|link| link.path());
        let link = links.find(|link| fs::read_link(link).is_ok_and(|target| target == Path::new(&wanted)));
        link.map(|link| fs::File::options().read(true).write(true).open(link)).transpose()
    });
    // A user that has just gone is not an error.
    let opened = opened.map_err(|error| Errno::from_raw(Error::from(error).0)).transpose();
    opened.filter(|opened| !matches!(opened, Err(Errno::ENOENT))).map(|opened| opened.map(OwnedFd::from))
}

impl Named {
    pub fn open(directory: Option<&Path>, name: &str, read_only: bool) -> Result<Self> {
        match Self::try_open(directory, name, read_only) {
            Ok(Some(named)) => Ok(named),
            Ok(None) => {
                Err(refuse!(FI_ENOENT, "no process has the address vector {name:?} open, and FI_READ makes none"))
            }
            Err(Errno::EACCES) => {
                Err(refuse!(FI_EACCES, "the address vector {name:?} belongs to another user or PID namespace"))
            }
            Err(error) => {
                log::warn!("cannot open the address vector {name:?}: {}", Error::from(error));
                Err(error.into())
            }
        }
    }

    fn try_open(directory: Option<&Path>, name: &str, read_only: bool) -> nix::Result<Option<Self>> {
        let stem = format!("weft-av1-{:x}", stable_hash(name.as_bytes()));
        let _exclusion = exclude_others(directory, &stem)?;
        let anchors = || (0..ANCHORS).map(|index| format!("{stem}-{index}"));
        let (mut found, mut refusal) = (None, Ok(()));
        for borrowed in anchors().filter_map(|anchor| borrow_file(directory, &anchor, &stem)) {
            refusal = borrowed.map(|file| found = Some(file));
            if found.is_some() {
                break;
            }
        }
        refusal?;
        let (segment, file) = match found {
            Some(file) => (Segment::open(file.as_fd())?, file),
            None if read_only => return Ok(None),
            None => Segment::create(&stem)?,
        };
        let anchor = anchors().find_map(|anchor| Listener::bind(directory, &anchor).ok());
        anchor.iter().try_for_each(Listener::listen)?;
        Ok(Some(Self { segment, anchor, read_only, _file: file }))
    }

    /// The address of an array with the `fi_addr_t` of each entry that has been inserted.
    pub fn map_address(&self) -> usize {
        self.segment.address()
    }

    /// The number of insertions that have begun.
    pub fn len(&self) -> u64 {
        self.segment.load(COUNT, Acquire).min(NAMED_ADDRESSES as u64)
    }

    fn entry(&self, index: u64) -> Option<usize> {
        (index < self.len()).then(|| ENTRIES + index as usize * ENTRY_LEN)
    }

    /// Whether the entry's insertion has ended. That of a process that was killed never does.
    pub fn is_written(&self, index: u64) -> bool {
        self.entry(index).is_some_and(|at| self.segment.load(at, Acquire) != UNWRITTEN)
    }

    pub fn get(&self, index: u64) -> Option<Address> {
        // Acquire: pairs with the release in `insert`.
        let at = self.entry(index).filter(|&at| self.segment.load(at, Acquire) == PRESENT)?;
        let mut bytes = [0; NATIVE_LEN];
        self.segment.view(at + 8, NATIVE_LEN).copy_to(bytes.as_mut_slice().into());
        Address::from_native(&bytes).ok()
    }

    pub fn check_writable(&self) -> Result {
        // Newcomers' connections would fill the socket's backlog in the end.
        while self.anchor.as_ref().is_some_and(|anchor| anchor.accept().is_ok()) {}
        if self.read_only { Err(refuse!(FI_EACCES, "the address vector was opened with FI_READ")) } else { Ok(()) }
    }

    pub fn insert(&self, address: Address) -> Result<u64> {
        let index = loop {
            let index = self.len();
            if index == NAMED_ADDRESSES as u64 {
                return Err(refuse!(FI_ENOMEM, "a named address vector takes {NAMED_ADDRESSES} insertions in all"));
            } else if self.segment.replace(COUNT, index, index + 1, AcqRel) {
                break index;
            }
        };
        let at = ENTRIES + index as usize * ENTRY_LEN;
        View::from(address.to_native().as_slice()).copy_to(self.segment.view_mut(at + 8, NATIVE_LEN));
        self.segment.store(index as usize * 8, index, Relaxed);
        self.segment.store(at, PRESENT, Release);
        Ok(index)
    }

    /// Says whether the entry was there.
    pub fn remove(&self, index: u64) -> bool {
        let removed = self.entry(index).is_some_and(|at| self.segment.replace(at, PRESENT, REMOVED, Relaxed));
        if removed {
            self.segment.store(index as usize * 8, NO_ADDRESS, Relaxed);
        }
        removed
    }
}
