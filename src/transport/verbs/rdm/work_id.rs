//! The id that a work request carries to its completion.

/// A kind, and the index of a receive buffer or a link.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct WorkId(pub u64);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum WorkKind {
    Receive,
    Frame,
    Probe,
    Goodbye,
}

impl WorkId {
    /// The most links, and receive buffers, that an id can tell apart.
    pub const INDICES: usize = 1 << 24;

    pub fn new(kind: WorkKind, index: usize, serial: u32) -> Self {
        Self(kind as u64 | (index as u64) << 8 | u64::from(serial) << 32)
    }

    #[inline]
    pub fn receive(frame: usize) -> Self {
        Self((frame as u64) << 8)
    }

    #[inline]
    pub fn kind(self) -> WorkKind {
        match self.0 as u8 {
            0 => WorkKind::Receive,
            1 => WorkKind::Frame,
            2 => WorkKind::Probe,
            _ => WorkKind::Goodbye,
        }
    }

    #[inline]
    pub fn index(self) -> usize {
        (self.0 as u32 >> 8) as usize
    }

    /// Tells a link from earlier ones with the same index.
    #[inline]
    pub fn serial(self) -> u32 {
        (self.0 >> 32) as u32 & 0xff_ffff
    }

    /// The same, with the low byte of the ticket of the last frame that it is or follows.
    #[inline]
    pub fn with_ticket(self, ticket: u64) -> Self {
        Self(self.0 | ticket << 56)
    }

    #[inline]
    pub fn ticket(self) -> u8 {
        (self.0 >> 56) as u8
    }
}
