//! The kinds of traffic that rows are made of, and their names.

use std::fmt;

use serde::{Deserialize, Serialize};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
const UNEVEN_SIZES: [usize; 12] = [3, 100, 700, 1500, 3000, 6001, 12_000, 24_001, 48_000, 100_003, 700_000, 3_000_001];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// Tagged ping-pong; a transfer is half a round trip.
    Latency,
    /// The same, with the sender writing and the receiver reading every cache line.
    Touched,
    /// Windows of tagged sends from one buffer, each window acknowledged.
    Stream,
    /// One-way RMA on one buffer, with the target polling.
    Write,
    Read,
    /// One operation at a time, each waiting for its result.
    ReadOne,
    FetchAdd,
    /// RMA in both directions at once, each operation of a window on its own bytes, as in `fi_rma_bw`.
    WriteBoth,
    ReadBoth,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub pattern: Pattern,
    pub size: usize,
}

impl Pattern {
    pub const fn of(self, size: usize) -> Work {
        Work { pattern: self, size }
    }

    pub fn is_rma(self) -> bool {
        !matches!(self, Self::Latency | Self::Touched | Self::Stream)
    }

    pub fn is_ping_pong(self) -> bool {
        matches!(self, Self::Latency | Self::Touched)
    }

    pub fn waits_for_each(self) -> bool {
        matches!(self, Self::ReadOne | Self::FetchAdd)
    }

    pub fn is_two_way_rma(self) -> bool {
        matches!(self, Self::WriteBoth | Self::ReadBoth)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Touched => "touched",
            Self::Stream => "stream",
            Self::Write => "write",
            Self::Read => "read",
            Self::ReadOne => "read-one",
            Self::FetchAdd => "fetch-add",
            Self::WriteBoth => "write-both",
            Self::ReadBoth => "read-both",
        }
    }
}

impl Work {
    /// Latency, then stream, at every power of two from 1 B to 64 MiB.
    pub fn sweep() -> impl Iterator<Item = Self> {
        let works = [Pattern::Latency, Pattern::Stream].into_iter().flat_map(Self::all_sizes);
        works.filter(|work| work.size.is_power_of_two())
    }

    /// `pattern` at every power of two from 1 B to 64 MiB, and at sizes between them.
    pub fn all_sizes(pattern: Pattern) -> impl Iterator<Item = Self> {
        let mut sizes: Vec<usize> = (0..=26).map(|power| 1 << power).chain(UNEVEN_SIZES).collect();
        sizes.sort_unstable();
        sizes.into_iter().map(move |size| pattern.of(size))
    }

    /// Operations in flight: 64 as in fabtests, and fewer above 1 MiB to keep a turn short.
    pub fn window(self) -> usize {
        if self.pattern.waits_for_each() { 1 } else { (64 * MIB / self.size).clamp(2, 64) }
    }

    /// Transfers in one repetition, which is a round trip or a window.
    pub fn transfers(self) -> usize {
        if self.pattern.is_ping_pong() { 2 } else { self.window() }
    }

    /// The length of each buffer.
    pub fn span(self) -> usize {
        if self.pattern.is_two_way_rma() { self.size * self.window() } else { self.size }
    }

    /// Iterations that keep a program which cannot be given a time busy for some tens of milliseconds.
    pub fn iterations(self) -> usize {
        let fixed = match self.pattern {
            Pattern::Read | Pattern::ReadBoth => 1000,
            Pattern::Latency | Pattern::Touched => 500,
            _ => 150,
        };
        (30_000_000 / (fixed + self.size / 6)).next_multiple_of(self.window())
    }
}

impl fmt::Display for Work {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.pattern.name(), size_name(self.size))
    }
}

pub fn size_name(size: usize) -> String {
    match size {
        MIB.. if size.is_multiple_of(MIB) => format!("{}M", size / MIB),
        KIB.. if size.is_multiple_of(KIB) => format!("{}K", size / KIB),
        _ => size.to_string(),
    }
}
