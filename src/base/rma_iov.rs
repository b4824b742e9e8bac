//! Lists of remote memory, as applications name it and as it travels between peers.

use super::{
    Flags,
    limits::{MESSAGE_SIZE, VECTORS},
};

/// Bytes in another process: part of a region, or of a buffer that a transport has granted.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct RmaIov {
    pub address: u64,
    pub len: u64,
    pub key: u64,
}

/// Where a region lies and what it allows: all that a target, or an initiator, needs to check an access.
#[derive(Clone, Copy)]
pub struct RegionExtent {
    pub key: u64,
    /// The RMA address of the first byte.
    pub base: u64,
    pub len: u64,
    /// The virtual address of the first byte.
    pub address: u64,
    /// The `access` of `fi_mr_reg`, and `RMA_EVENT` if the target has to see each write.
    pub access: Flags,
}

impl RegionExtent {
    /// How far into the region the bytes start, if the access to them is allowed.
    #[inline]
    pub fn offset_of(&self, iov: RmaIov, access: Flags) -> Option<u64> {
        let offset = iov.address.checked_sub(self.base)?;
        (self.access.contains(access) && offset <= self.len && iov.len <= self.len - offset).then_some(offset)
    }
}

/// At most [`VECTORS`] pieces, whose lengths add up to no more than [`MESSAGE_SIZE`].
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct RmaIovs {
    count: usize,
    len: usize,
    words: [[u64; 3]; VECTORS],
}

impl RmaIovs {
    pub const NONE: Self = Self { count: 0, len: 0, words: [[0; 3]; VECTORS] };

    /// Gives `None` past either limit.
    #[inline]
    pub fn collect(pieces: impl IntoIterator<Item = RmaIov>) -> Option<Self> {
        let mut all = Self::default();
        for piece in pieces {
            *all.words.get_mut(all.count)? = [piece.address, piece.len, piece.key];
            all.count += 1;
            all.len = all.len.checked_add(piece.len as usize).filter(|&len| len <= MESSAGE_SIZE)?;
        }
        Some(all)
    }

    /// Reads what [`Self::words`] wrote.
    #[inline]
    pub fn from_words(words: &[u64]) -> Option<Self> {
        let (triples, []) = words.as_chunks() else { return None };
        Self::collect(triples.iter().map(|&[address, len, key]| RmaIov { address, len, key }))
    }

    #[inline]
    pub fn words(&self) -> &[u64] {
        self.words[..self.count].as_flattened()
    }

    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = RmaIov> + '_ {
        self.words[..self.count].iter().map(|&[address, len, key]| RmaIov { address, len, key })
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The bytes in all pieces.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The part that starts `offset` bytes in and is at most `len` long.
    pub fn slice(&self, mut offset: usize, mut len: usize) -> Self {
        let parts = self.iter().filter_map(|piece| {
            let skip = offset.min(piece.len as usize);
            let take = len.min(piece.len as usize - skip);
            offset -= skip;
            len -= take;
            (take > 0).then_some(RmaIov { address: piece.address.wrapping_add(skip as u64), len: take as u64, ..piece })
        });
        Self::collect(parts).unwrap_or_default()
    }
}
