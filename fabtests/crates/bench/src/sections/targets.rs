//! How many times as fast as the fastest other column of its table Weft aims to be.

use crate::measure::work::Pattern::{FetchAdd, Latency, Read, ReadBoth, ReadOne, Stream, Touched, Write, WriteBoth};
use crate::measure::work::{KIB, MIB, Work};

/// Against the faster of libfabric's shm and UCX.
pub const AGAINST_BOTH: [(Work, f64); 22] = [
    (Latency.of(8), 1.3),
    (Latency.of(512), NO_SLOWER),
    (Latency.of(4 * KIB), NO_SLOWER),
    (Latency.of(64 * KIB), 1.2),
    (Latency.of(MIB), 1.8),
    (Stream.of(8), 1.7),
    (Stream.of(4 * KIB), NO_SLOWER),
    (Stream.of(64 * KIB), 1.3),
    (Stream.of(MIB), 1.8),
    (Touched.of(8 * KIB), 1.3),
    (Touched.of(16 * KIB), 1.3),
    (Touched.of(32 * KIB), 1.3),
    (Touched.of(64 * KIB), 1.3),
    (Touched.of(2 * MIB), 1.3),
    (Write.of(8), 2.5),
    (Write.of(64 * KIB), 1.3),
    (Write.of(MIB), 1.8),
    (ReadOne.of(8), 1.6),
    (ReadOne.of(4 * KIB), NO_SLOWER),
    (ReadOne.of(64 * KIB), 1.3),
    (ReadOne.of(MIB), NO_SLOWER),
    (FetchAdd.of(8), 1.5),
];

pub const THREAD_SAFE: [(Work, f64); 3] = [(Latency.of(8), 1.2), (Stream.of(8), 1.4), (Write.of(8), 2.0)];

/// On memory that peers map, with UCX's allocated window among the others.
pub const MAPPED: [(Work, f64); 5] = [
    (Write.of(8), NO_SLOWER),
    (Write.of(4 * KIB), NO_SLOWER),
    (FetchAdd.of(8), NO_SLOWER),
    (ReadOne.of(8), 20.0),
    (ReadOne.of(64 * KIB), 1.8),
];

/// This and the next three are against libfabric's shm alone.
pub const TAGGED: [(Work, f64); 9] = [
    (Latency.of(8), 1.7),
    (Latency.of(512), 1.5),
    (Latency.of(4 * KIB), 1.3),
    (Latency.of(64 * KIB), 1.8),
    (Latency.of(MIB), 1.8),
    (Stream.of(8), 3.0),
    (Stream.of(4 * KIB), 1.3),
    (Stream.of(64 * KIB), 1.8),
    (Stream.of(MIB), 1.8),
];

pub const TWO_WAY_RMA: [(Work, f64); 4] =
    [(WriteBoth.of(8), 3.0), (ReadBoth.of(8), 10.0), (WriteBoth.of(MIB), 1.0), (ReadBoth.of(MIB), 1.0)];

pub const WINDOWS_OF_READS: [(Work, f64); 2] = [(Read.of(8), 10.0), (Read.of(MIB), 1.8)];

/// Against libfabric's tcp.
pub fn over_tcp() -> impl Iterator<Item = (Work, f64)> {
    let small = [8, 512, 4 * KIB, 16 * KIB];
    let large = [24_001, 64 * KIB, 256 * KIB, MIB, MIB + 1, 4 * MIB];
    let streams =
        [(8, 2.5), (4 * KIB, 2.0), (16 * KIB, NO_SLOWER)].into_iter().chain(large.map(|size| (size, NO_SLOWER)));
    let latencies = small.into_iter().chain(large).map(|size| (Latency.of(size), NO_SLOWER));
    latencies.chain(streams.map(|(size, ratio)| (Stream.of(size), ratio)))
}

pub const AMONG_900_TAGS: f64 = 10.0;

/// Wherever nothing higher is asked.
pub const NO_SLOWER: f64 = 1.0;

/// Against Weft itself with nothing else to match: a backlog may add a quarter.
pub const FLAT: f64 = 1.0 / 1.25;

/// Against Weft itself with one peer: idle peers may add a tenth.
pub const AMONG_IDLE_PEERS: f64 = 1.0 / 1.1;
