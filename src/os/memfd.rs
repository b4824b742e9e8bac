//! Anonymous files that back shared segments. Their size is sealed, so that no peer can cause a SIGBUS.

use std::{
    fs,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use nix::{
    errno::Errno,
    fcntl::{self, FallocateFlags, FcntlArg, OFlag, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        resource::{Resource, getrlimit},
        stat::{Mode, fstat, stat},
    },
    unistd::ftruncate,
};

use super::host::refused;

/// How many descriptors [`find`] tries at each likely place, before it lists them all.
const GUESSES: u32 = 48;

pub fn create(name: &str, len: usize) -> nix::Result<OwnedFd> {
    create_sparse(name, len as u64, len as u64)
}

/// Makes a file of `wanted` bytes, or as many as `RLIMIT_FSIZE` allows. Only the pages that are used take memory.
pub fn create_sparse(name: &str, least: u64, wanted: u64) -> nix::Result<OwnedFd> {
    // Passing the limit would raise SIGXFSZ.
    let len = getrlimit(Resource::RLIMIT_FSIZE).map_or(wanted, |(soft, _)| wanted.min(soft));
    if len < least {
        log::warn!("a shared segment needs {least} bytes; raise RLIMIT_FSIZE (ulimit -f)");
        return Err(Errno::EFBIG);
    }
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = memfd_create(name, flags).map_err(refused("memfd_create"))?;
    ftruncate(&file, len as _).map_err(refused("ftruncate"))?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map_err(refused("fcntl(F_ADD_SEALS)"))?;
    Ok(file)
}

/// Lets only the mappings that exist now write to the file. Before Linux 5.1 it does nothing, and peers still map the
/// file read-only.
pub fn forbid_new_writers(file: BorrowedFd) -> nix::Result<()> {
    match fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_FUTURE_WRITE)) {
        Ok(_) | Err(Errno::EINVAL) => Ok(()),
        Err(error) => Err(refused("fcntl(F_ADD_SEALS)")(error)),
    }
}

/// The length that a peer's file has and always will.
pub fn sealed_len(file: BorrowedFd) -> nix::Result<u64> {
    let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
    if seals.contains(SealFlag::F_SEAL_SHRINK) { Ok(fstat(file)?.st_size as u64) } else { Err(Errno::EPROTO) }
}

/// Takes the pages of the first `len` bytes now.
pub fn reserve(file: BorrowedFd, len: usize) -> nix::Result<()> {
    /// A signal undoes the call that it interrupts, so each is short.
    const STEP: usize = 1 << 20;
    let mut done = 0;
    while done < len {
        match fcntl::fallocate(file, FallocateFlags::empty(), done as _, STEP.min(len - done) as _) {
            Ok(()) => done += STEP,
            Err(Errno::EINTR) => {}
            Err(Errno::ENOMEM | Errno::ENOSPC) => return Err(Errno::ENOMEM),
            // Where the call is forbidden, the pages come when they are touched.
            Err(_) => break,
        }
    }
    Ok(())
}

/// Gives the pages of a range back to the system. They read as zero afterwards.
pub fn discard(file: BorrowedFd, offset: u64, len: u64) {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    // If this is refused, the pages go with the file.
    let _ = fcntl::fallocate(file, flags, offset as _, len as _);
}

/// What another process needs to open one of our files through `/proc`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct FileId {
    pub descriptor: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(file: BorrowedFd) -> nix::Result<Self> {
        Ok(Self { descriptor: file.as_raw_fd() as u64, inode: fstat(file)?.st_ino })
    }

    /// Opens the file if the process still has it, and the system lets us look.
    pub fn open(self, pid: i32) -> nix::Result<OwnedFd> {
        // The number may name something else by now, and merely opening a device can have an effect.
        let path = format!("/proc/{pid}/fd/{}", self.descriptor);
        let is_it = |found: libc::stat| found.st_ino == self.inode && found.st_mode & libc::S_IFMT == libc::S_IFREG;
        if !is_it(stat(&*path)?) {
            return Err(Errno::ENOENT);
        }
        let flags = OFlag::O_RDWR | OFlag::O_CLOEXEC | OFlag::O_NOCTTY | OFlag::O_NONBLOCK;
        let file = fcntl::open(&*path, flags, Mode::empty())?;
        if is_it(fstat(&file)?) { Ok(file) } else { Err(Errno::ENOENT) }
    }
}

/// Looks among another process's descriptors for the anonymous file with this name. It starts at `likely`, since
/// the process may have thousands.
pub fn find(pid: i32, name: &str, likely: u32) -> Option<FileId> {
    let (folder, wanted) = (format!("/proc/{pid}/fd"), format!("/memfd:{name} (deleted)"));
    let has_name = |number: &u32| fs::read_link(format!("{folder}/{number}")).is_ok_and(|file| file == *wanted);
    let listed = fs::read_dir(&folder).ok()?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let number = (likely..likely + GUESSES).chain(0..GUESSES).chain(listed).find(has_name)?;
    let inode = stat(&*format!("{folder}/{number}")).ok()?.st_ino;
    // The descriptor may have been closed and used again in between.
    has_name(&number).then_some(FileId { descriptor: number.into(), inode })
}
