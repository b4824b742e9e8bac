//! Cross-memory attach: copying to and from another process in one step.

use nix::errno::Errno;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Direction {
    /// From the peer's memory to ours.
    Pull,
    Push,
}

/// Makes one call, which may copy less than asked.
///
/// # Safety
/// `local` names memory that may be read, and for a pull written, with no Rust reference to it alive.
pub unsafe fn copy(
    pid: i32,
    direction: Direction,
    local: &[libc::iovec],
    remote: &[libc::iovec],
) -> nix::Result<usize> {
    let call = match direction {
        Direction::Pull => libc::process_vm_readv,
        Direction::Push => libc::process_vm_writev,
    };
    // SAFETY: the lengths are those of the slices, the caller vouches for `local`, and the kernel checks `remote`.
    let copied = unsafe { call(pid, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0) };
    Errno::result(copied).map(|copied| copied as usize)
}

/// Reads one word of another process.
pub fn peek(pid: i32, address: u64) -> nix::Result<u64> {
    let mut word = 0_u64;
    let local = libc::iovec { iov_base: (&raw mut word).cast(), iov_len: 8 };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: 8 };
    // SAFETY: `local` is `word`, which is not borrowed during the call.
    let copied = unsafe { copy(pid, Direction::Pull, &[local], &[remote]) }?;
    if copied == 8 { Ok(word) } else { Err(Errno::EFAULT) }
}
