//! Places in this process, as `struct iovec` names them. They give no access by themselves.

use crate::base::limits::{MESSAGE_SIZE, VECTORS};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Iov {
    pub address: usize,
    pub len: usize,
}

/// Up to [`VECTORS`] vectors, counted as one run of bytes.
#[derive(Clone, Copy, Debug)]
pub struct Iovs {
    len: usize,
    /// Those past the last used one are empty.
    all: [Iov; VECTORS],
}

impl Default for Iovs {
    #[inline(always)]
    fn default() -> Self {
        Self::one(0, 0)
    }
}

impl Iovs {
    #[inline(always)]
    pub fn one(address: usize, len: usize) -> Self {
        // Spelled out, since the compiler builds a repeated element on the stack and copies it.
        const NONE: Iov = Iov { address: 0, len: 0 };
        Self { len, all: [Iov { address, len }, NONE, NONE, NONE] }
    }

    /// Gives `None` for too many vectors, or more than [`MESSAGE_SIZE`] bytes.
    #[inline]
    pub fn collect(iovs: impl IntoIterator<Item = Iov>) -> Option<Self> {
        let mut list = Self::default();
        for (index, iov) in iovs.into_iter().filter(|iov| iov.len > 0).enumerate() {
            *list.all.get_mut(index)? = iov;
            list.len = list.len.checked_add(iov.len).filter(|&len| len <= MESSAGE_SIZE)?;
        }
        Some(list)
    }

    /// The bytes in all vectors.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn first(&self) -> Iov {
        self.all[0]
    }

    #[inline(always)]
    pub fn is_contiguous(&self) -> bool {
        self.all[0].len == self.len
    }

    /// The vectors that are not empty.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Iov> + Clone + '_ {
        self.all.iter().copied().filter(|iov| iov.len > 0)
    }

    /// The part that starts `offset` bytes in and is at most `len` long.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        if !self.is_contiguous() {
            return self.slice_scattered(offset, len);
        }
        let offset = offset.min(self.len);
        Self::one(self.all[0].address.wrapping_add(offset), len.min(self.len - offset))
    }

    #[inline(never)]
    fn slice_scattered(&self, mut offset: usize, mut len: usize) -> Self {
        let parts = self.iter().map(|iov| {
            let skip = offset.min(iov.len);
            let take = len.min(iov.len - skip);
            offset -= skip;
            len -= take;
            Iov { address: iov.address + skip, len: take }
        });
        // A completion names the start of its buffer even if it is empty.
        Self::collect(parts).filter(|part| part.len > 0).unwrap_or(Self::one(self.all[0].address, 0))
    }
}
