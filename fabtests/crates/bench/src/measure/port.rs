//! What traffic asks of a library, so that the same loops drive libfabric and UCX.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::buffer::Buffer;

/// How a peer names registered memory.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Region {
    pub address: u64,
    pub key: u64,
}

/// Operations take ranges of `Buffer`s, which the caller keeps until the operation or the port has ended.
pub trait Port {
    /// What a peer needs to reach this port and the memory that it has exposed so far.
    fn name(&self) -> Result<Vec<u8>>;
    /// Takes the `name` of a port of the same library, and returns the peer's address.
    fn insert(&self, name: &[u8]) -> Result<u64>;
    /// Opens the first `len` bytes to remote access, until the port closes.
    fn expose(&mut self, buffer: &Buffer, len: usize) -> Result<Region>;
    /// Exposes `len` bytes that the library allocates for peers to map. They last as long as the port.
    fn expose_mapped(&mut self, len: usize) -> Result<(Buffer, Region)>;
    fn send(&mut self, buffer: &Buffer, len: usize, peer: u64, tag: u64) -> Result<()>;
    fn receive(&mut self, buffer: &Buffer, len: usize, tag: u64) -> Result<()>;
    /// Writes `len` bytes at `offset` to the same offset of the peer's region.
    fn write(&mut self, buffer: &Buffer, offset: usize, len: usize, peer: u64, region: Region) -> Result<()>;
    /// Reads `len` bytes at `offset` from the same offset of the peer's region.
    fn read(&mut self, buffer: &Buffer, offset: usize, len: usize, peer: u64, region: Region) -> Result<()>;
    /// Adds one to the first word of the peer's region, and fetches what it was into the first word of `result`.
    fn fetch_add(&mut self, result: &Buffer, peer: u64, region: Region) -> Result<()>;
    fn finish_transmits(&mut self) -> Result<()>;
    fn finish_receives(&mut self) -> Result<()>;
    /// Keeps a later message from overtaking the writes so far, where it could.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
    fn progress(&mut self) -> Result<()>;
}
