//! Anonymous files that back shared segments. Their size is sealed, so that no peer can cause a SIGBUS.

use std::os::fd::{BorrowedFd, OwnedFd};

use nix::{
    errno::Errno,
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        stat::fstat,
    },
    unistd::ftruncate,
};

pub fn create(name: &str, len: usize) -> nix::Result<OwnedFd> {
    let file = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    ftruncate(&file, len as _)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
    Ok(file)
}

/// Lets only the mappings that exist now write to the file.
pub fn forbid_new_writers(file: BorrowedFd) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_FUTURE_WRITE)).map(drop)
}

/// Checks that a peer's file has `len` bytes and always will.
pub fn check(file: BorrowedFd, len: usize) -> nix::Result<()> {
    let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
    let whole = seals.contains(SealFlag::F_SEAL_SHRINK) && fstat(file)?.st_size as usize == len;
    if whole { Ok(()) } else { Err(Errno::EPROTO) }
}
