//! The limits that the engine has on every transport. `docs/features.md` lists them for users.

/// Local vectors, and remote vectors, in one operation.
pub const VECTORS: usize = 4;
/// Bytes in an inject call. Every transport can carry this much in one record.
pub const INJECT_SIZE: usize = 4096;
/// Bytes of operands in one atomic operation, compare values included.
pub const ATOMIC_SIZE: usize = INJECT_SIZE;
pub const MESSAGE_SIZE: usize = 1 << 40;
/// Operations that may be outstanding in each direction, unless the application asks for more.
pub const DEFAULT_QUEUE_SIZE: usize = 1024;
pub const TRANSMIT_QUEUE_SIZE: usize = 1 << 16;
pub const RECEIVE_QUEUE_SIZE: usize = 1 << 20;
/// Receives of one class that may be posted, and sends to one peer that may wait for their match, whatever the size of
/// their queue. MPI libraries repeat a refused call for ever, so a lower limit would be a deadlock.
pub const WAITING_OPERATIONS: usize = 1 << 20;
/// The entries that a table keeps memory for once it is empty.
pub const IDLE_TABLE: usize = 1 << 16;
pub const DEFAULT_MIN_MULTI_RECV: usize = 64;
/// Insertions into a named address vector, over its whole life.
pub const NAMED_ADDRESSES: usize = 1 << 20;
/// Triggered operations and deferred work that may wait in one domain.
pub const DEFERRED_WORK: usize = 1 << 20;
pub const GROUP_MEMBERS: usize = 1 << 16;
/// Collective operations that may be outstanding in one group.
pub const QUEUED_COLLECTIVES: usize = 1024;
/// Transmit contexts, and receive contexts, of one scalable endpoint.
pub const CONTEXTS: usize = 256;
/// Bytes of `err_data` in a completion: an address in any format.
pub const ERROR_DATA: usize = 128;
/// The bytes of an `auth_key`.
pub const AUTH_KEY_SIZE: usize = 256;
