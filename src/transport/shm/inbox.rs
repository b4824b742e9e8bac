//! An endpoint's inbox: one sparse file with its doorbell, and with the channels that peers write to it.
//!
//! A writer opens the reader's inbox through `/proc` and maps a free part of it. What it writes there outlives it,
//! and no descriptor has to wait in a socket, where it would count against a limit that all of the user's processes
//! share. A writer that cannot open the inbox makes a file for the channel, and sends that with its greeting.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::Relaxed,
};

use nix::errno::Errno;

use super::{
    channel::{self, Channel},
    doorbell::{self, Doorbell},
    socket_name,
};
use crate::{
    base::{Address, Place},
    mem::{Extension, Words},
    os::{
        memfd::{self, FileId},
        process,
    },
};

/// The bytes of one channel with its overflow area. The first such part of an inbox has the doorbell.
const PART: u64 = 1 << 34;
/// So many that a part which is picked at random is free, and long forgotten by its last users.
const PARTS: u64 = 1 << 26;
/// A file for one channel is at least this long, whatever the size of a page.
const LEAST_FILE: u64 = 1 << 17;
/// The start of a channel, which has all but the ring and is whole pages.
const CONTROL_PAGES: u64 = 1 << 16;

/// The pid and the place tell it from another process's file, when `/proc` belongs to another PID namespace.
fn name(pid: i32, place: Place, address: &Address) -> String {
    format!("{}-inbox-{pid}-{:x}", socket_name(address), place.space)
}

pub fn create(address: &Address) -> nix::Result<(Doorbell, OwnedFd)> {
    let name = name(std::process::id() as i32, address.place, address);
    let file = memfd::create_sparse(&name, doorbell::LEN as u64, PART * PARTS)?;
    Ok((Doorbell::open(file.as_fd())?, file))
}

/// Finds the inbox of the endpoint at `address`, which is in that process and in our place. `last` is the descriptor of
/// the last one found: one process's tend to follow each other, and like processes have theirs at the same numbers.
pub fn find(pid: i32, place: Place, address: &Address, last: &mut u32) -> Option<FileId> {
    memfd::find(pid, &name(pid, place, address), *last).inspect(|file| *last = file.descriptor as u32)
}

/// Where a channel is.
pub enum Location {
    /// In this part of the reader's inbox.
    Inbox(u64),
    File(OwnedFd),
}

/// Makes a channel for the writer with this token, in the reader's inbox if that could be opened.
pub fn new_channel(inbox: Option<OwnedFd>, token: u64) -> nix::Result<(Channel, Extension, Location)> {
    let claim = |file: BorrowedFd, offset| {
        let (channel, overflow) = Channel::open_extensible(file, offset, PART)?;
        if !channel.replace(channel::WRITER, 0, channel::mark(token), Relaxed) {
            return Err(Errno::EBUSY);
        }
        channel.store(channel::USERS, 2, Relaxed);
        Ok((channel, overflow))
    };
    let part = 1 + process::random()? % (PARTS - 1);
    if let Some((channel, overflow)) = inbox.and_then(|inbox| claim(inbox.as_fd(), part * PART).ok()) {
        return Ok((channel, overflow, Location::Inbox(part)));
    }
    let file = memfd::create_sparse("weft-channel", LEAST_FILE, PART)?;
    let (channel, overflow) = claim(file.as_fd(), 0)?;
    Ok((channel, overflow, Location::File(file)))
}

/// Maps the channel that the writer with this token has made for us.
pub fn open_channel(inbox: BorrowedFd, location: &Location, token: u64) -> nix::Result<(Channel, Extension)> {
    let (channel, overflow) = match location {
        Location::Inbox(part @ 1..PARTS) => Channel::open_extensible(inbox, part * PART, PART)?,
        Location::Inbox(_) => return Err(Errno::EPROTO),
        Location::File(file) => Channel::open_extensible(file.as_fd(), 0, PART)?,
    };
    (channel.load(channel::WRITER, Relaxed) == channel::mark(token)).then_some((channel, overflow)).ok_or(Errno::EPROTO)
}

/// Whether a part still has the channel that a greeting named. This needs no address space, and takes no page.
pub fn has_channel(inbox: BorrowedFd, part: u64, token: u64) -> bool {
    let mut writer = [0; 8];
    (1..PARTS).contains(&part)
        && nix::sys::uio::pread(inbox, &mut writer, (part * PART + channel::WRITER as u64) as _) == Ok(8)
        && u64::from_ne_bytes(writer) == channel::mark(token)
}

/// Frees a part whose reader has left. A writer that is still there has yet to see that, in the start of the channel.
pub fn discard(inbox: BorrowedFd, part: u64, writer_has_left: bool) {
    let kept = if writer_has_left { 0 } else { CONTROL_PAGES };
    if part < PARTS && part != 0 {
        memfd::discard(inbox, part * PART + kept, PART - kept);
    }
}
