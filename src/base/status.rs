//! The layout of the page on which an endpoint shows what it waits for. `weft status` reads it, and includes this file.
//!
//! The page is an anonymous file that only the endpoint writes. All is in 64-bit words. No field holds a payload, a
//! secret, a key or remote data.

#![allow(dead_code, reason = "the provider only writes, and the tool only reads")]

pub const FILE_NAME: &str = "weft-status";
/// A change to anything here needs a new one.
pub const VERSION: u64 = 1;

// Byte offsets.
pub const VERSION_AT: usize = 0;
/// Odd while the summary or the peers are being written.
pub const SEQUENCE_AT: usize = 8;
/// Nanoseconds of the monotonic clock at the last progress, or at `fi_enable`.
pub const PROGRESS_AT: usize = 16;
/// Whether the last call prepared to sleep.
pub const ARMED_AT: usize = 24;
pub const SUMMARY_AT: usize = 64;
pub const PEERS_AT: usize = 2048;
/// Further peers are not shown. Only the pages that are written take memory.
pub const MOST_PEERS: usize = 4096;
pub const FILE_LEN: usize = PEERS_AT + MOST_PEERS * 8 * Peer::WORDS;

/// The receives, and the messages, that are shown of each class.
pub const OLDEST: usize = 4;
/// In place of a peer's number, or of an `fi_addr_t`.
pub const ANY: u64 = u32::MAX as u64;

// What the numbers in fields stand for.
pub const PATHS: [&str; 9] = ["inline", "inject", "cma", "sar", "mmap", "verbs_send", "verbs_rdma", "mapped", "tcp"];
pub const ENDPOINT_KINDS: [&str; 3] = ["RDM", "MSG", "DGRAM"];
pub const TRANSPORTS: [&str; 4] = ["none", "shm", "verbs", "tcp"];
pub const LINK_STATES: [&str; 4] = ["none", "connecting", "up", "failed"];
pub const OPERATIONS: [&str; 5] = ["send", "write", "read", "atomic", "flush"];
pub const WAITS: [&str; 5] = ["its turn", "room", "a receive", "an answer", "a copy"];
pub const LIMITS: [&str; 6] =
    ["tx_size", "unmatched sends", "posted receives", "unread completions", "unexpected_budget", "memory"];

/// The number of a word in one of those lists.
pub fn number(list: &[&str], word: &str) -> u64 {
    list.iter().position(|&entry| entry == word).unwrap_or(0) as u64
}

pub trait Fields: Copy + Default {
    const WORDS: usize;

    fn write(&self, put: &mut impl FnMut(u64));
    fn read(next: &mut impl FnMut() -> u64) -> Self;
}

impl Fields for u64 {
    const WORDS: usize = 1;

    fn write(&self, put: &mut impl FnMut(u64)) {
        put(*self);
    }

    fn read(next: &mut impl FnMut() -> u64) -> Self {
        next()
    }
}

impl<T: Fields, const N: usize> Fields for [T; N]
where
    Self: Default,
{
    const WORDS: usize = N * T::WORDS;

    fn write(&self, put: &mut impl FnMut(u64)) {
        self.iter().for_each(|item| item.write(put));
    }

    fn read(next: &mut impl FnMut() -> u64) -> Self {
        std::array::from_fn(|_| T::read(next))
    }
}

macro_rules! records {
    ($($(#[$about:meta])* $name:ident { $($(#[$meaning:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
        pub struct $name {
            $($(#[$meaning])* pub $field: $type,)*
        }

        impl Fields for $name {
            const WORDS: usize = 0 $(+ <$type>::WORDS)*;

            fn write(&self, put: &mut impl FnMut(u64)) {
                $(self.$field.write(put);)*
            }

            fn read(next: &mut impl FnMut() -> u64) -> Self {
                Self { $($field: Fields::read(next),)* }
            }
        }
    )*};
}

records! {
    /// An address without its secret. `host` is 0 if that is not known, and `port` if nothing listens for other hosts.
    Name {
        host: u64,
        local: u64,
        context: u64,
        ip: [u64; 2],
        port: u64,
    }

    /// A posted receive.
    Wanted {
        tag: u64,
        ignore: u64,
        peer: u64,
    }

    /// An unexpected message.
    Kept {
        tag: u64,
        len: u64,
        peer: u64,
    }

    /// Where in the process the latest receives are. Posting one takes too few instructions to show it on the page too.
    Ring {
        /// The addresses of three counters: the entries that have left, those that have come, and `indexed`.
        head_at: u64,
        tail_at: u64,
        indexed_at: u64,
        /// How many had left it for the index, and how many receives the index had.
        indexed: u64,
        older: u64,
        /// The address of the slots, their number and their size.
        slots: u64,
        capacity: u64,
        stride: u64,
        /// The offsets in a slot of the fields of [`Wanted`]. The last has 32 bits.
        offsets: [u64; 3],
    }

    /// The receive side, for untagged messages or for tagged ones.
    Class {
        posted: u64,
        /// Changes whenever a posted receive meets a message.
        received: u64,
        unexpected: u64,
        oldest_posted: [Wanted; OLDEST],
        oldest_unexpected: [Kept; OLDEST],
        ring: Ring,
    }

    Summary {
        kind: u64,
        name: Name,
        peers: u64,
        /// Our operations that have not ended.
        open: u64,
        unread_completions: u64,
        /// A bit for each limit that has ever been reached.
        limits: u64,
        messages: [u64; PATHS.len()],
        bytes: [u64; PATHS.len()],
        classes: [Class; 2],
    }

    Operation {
        kind: u64,
        waits_for: u64,
        tag: u64,
        len: u64,
    }

    Peer {
        name: Name,
        fi_addr: u64,
        process: u64,
        transport: u64,
        link: u64,
        /// Why the link has failed.
        error: u64,
        /// Our operations that have not ended, those of them that wait for a receive, and the first.
        open: u64,
        unmatched: u64,
        oldest: Operation,
        /// Its operations whose data is on its way, or which we have yet to answer.
        incoming: u64,
        unexpected_bytes: u64,
        /// Whether we have told it to hold its data back, and whether it has told us.
        is_held_by_us: u64,
        holds_us: u64,
    }
}

const _: () = assert!(SUMMARY_AT + 8 * Summary::WORDS <= PEERS_AT);
