//! How many times as fast as libfabric's shm Weft aims to be.

use crate::measure::work::Pattern::{Latency, Read, ReadBoth, Stream, Touched, Write, WriteBoth};
use crate::measure::work::{KIB, MIB, Work};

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

pub const ONE_WAY_RMA: [(Work, f64); 4] =
    [(Write.of(8), 3.0), (Read.of(8), 10.0), (Write.of(MIB), 1.8), (Read.of(MIB), 1.8)];

pub const TOUCHED: [(Work, f64); 2] = [(Touched.of(32 * KIB), 1.3), (Touched.of(2 * MIB), 1.3)];

pub const AMONG_900_TAGS: f64 = 10.0;

/// Wherever nothing higher is asked.
pub const NO_SLOWER: f64 = 1.0;

/// Against Weft itself with nothing else to match: a backlog may add a quarter.
pub const FLAT: f64 = 1.0 / 1.25;

/// Against Weft itself with one peer: idle peers may add a tenth.
pub const AMONG_IDLE_PEERS: f64 = 1.0 / 1.1;
