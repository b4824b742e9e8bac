//! Memory of our own that is lent to operations, as the application's is.

use smallvec::SmallVec;

use super::Buffer;
use crate::base::{Result, refuse};

/// Its owner keeps it until the operations that it was lent to have ended.
#[derive(Default)]
pub struct Scratch(SmallVec<[Vec<u8>; 1]>);

impl Scratch {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn copy(&mut self, from: &Buffer) -> Result<Buffer> {
        self.lend(from.len()).inspect(|copy| copy.copy_from(from))
    }

    /// The bytes are to be written before they are read.
    pub fn lend(&mut self, len: usize) -> Result<Buffer> {
        let mut bytes = Vec::<u8>::new();
        bytes.try_reserve_exact(len).map_err(|_| refuse!(FI_ENOMEM, "cannot allocate {len} bytes of working space"))?;
        // SAFETY: the allocation stays where it is until `self` is dropped, and is reached only through the buffer.
        let buffer = unsafe { Buffer::new(bytes.as_mut_ptr() as usize, len) };
        self.0.push(bytes);
        Ok(buffer)
    }
}
