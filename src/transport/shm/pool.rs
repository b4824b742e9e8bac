//! Buffers that an endpoint writes and its peers read: the inject pool, and the larger staging segment.
//!
//! A buffer is leased to one ring until that ring's reader has passed the record that names it. No ring gets
//! more than its cap, or more than is left for the others, so a stalled peer cannot starve the rest.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use super::copier::Copier;
use crate::mem::{Payload, Segment};

pub const INJECT_BUFFER: usize = 16 << 10;
pub const INJECT_POOL: usize = 1 << 20;
pub const STAGING_BUFFER: usize = 32 << 10;
pub const STAGING: usize = 4 << 20;

pub type InjectPool = Pool<INJECT_POOL, INJECT_BUFFER, 32>;
pub type Staging = Pool<STAGING, STAGING_BUFFER, 16>;

/// One ring's buffers, oldest first, each with the position behind its record.
#[derive(Default)]
pub struct Leases(VecDeque<(u64, u32)>);

impl Leases {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn last_position(&self) -> Option<u64> {
        self.0.back().map(|lease| lease.0)
    }
}

/// Where one of the inject buffers that [`Pool::reserve`] gave is.
pub fn reserved_offset(reserved: u64, index: usize) -> usize {
    usize::from(reserved.to_le_bytes()[index]) * INJECT_BUFFER
}

pub struct Pool<const LEN: usize, const BUFFER: usize, const CAP: usize> {
    memory: Segment<LEN>,
    file: OwnedFd,
    /// Offsets, last freed on top, so that few pages are ever touched.
    free: Vec<u32>,
}

impl<const LEN: usize, const BUFFER: usize, const CAP: usize> Pool<LEN, BUFFER, CAP> {
    pub fn new(name: &str) -> nix::Result<Self> {
        let (memory, file) = Segment::publish(name)?;
        Ok(Self { memory, file, free: (0..LEN as u32).step_by(BUFFER).rev().collect() })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    pub fn can_lease(&self, leases: &Leases, count: usize) -> bool {
        leases.0.len() + count <= CAP.min(self.free.len())
    }

    /// Whether other rings hold so much that they limit this one.
    pub fn is_short(&self, leases: &Leases, count: usize) -> bool {
        leases.0.len() + count <= CAP && !self.can_lease(leases, count)
    }

    /// Copies a payload into a buffer, which stays leased until the reader is at `position`. Gives its offset.
    #[inline]
    pub fn fill(&mut self, leases: &mut Leases, copier: &mut Copier, position: u64, payload: Payload) -> Option<u64> {
        let offset = self.free.pop()?;
        copier.copy(payload, self.memory.view_mut(offset as usize, BUFFER));
        if leases.0.capacity() == 0 {
            leases.0.reserve(CAP);
        }
        leases.0.push_back((position, offset));
        Some(offset.into())
    }

    /// Leases at most eight buffers without filling them, after [`Self::can_lease`]. Gives their numbers, a byte each.
    pub fn reserve(&mut self, leases: &mut Leases, position: u64, count: usize) -> u64 {
        let mut numbers = [0; 8];
        for (number, offset) in numbers.iter_mut().zip(self.free.drain(self.free.len() - count..)) {
            *number = (offset as usize / BUFFER) as u8;
            leases.0.push_back((position, offset));
        }
        u64::from_le_bytes(numbers)
    }

    pub fn fill_reserved(&mut self, reserved: u64, index: usize, payload: Payload) {
        payload.copy_to(self.memory.view_mut(reserved_offset(reserved, index), BUFFER));
    }

    /// Takes back what a reader at `read` has finished with.
    pub fn reclaim(&mut self, leases: &mut Leases, read: u64) {
        let finished = leases.0.partition_point(|&(position, _)| position <= read);
        self.free.extend(leases.0.drain(..finished).rev().map(|(_, offset)| offset));
    }
}
