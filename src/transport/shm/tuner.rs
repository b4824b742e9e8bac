//! Choosing how a link copies transfers of middling size, by timing the application's own traffic.
//!
//! Which way is fastest depends on the processor, on what a system call costs, and on whether the application touches
//! its buffers. So a link times the interval from one transfer to the next, which has all that in it, and now and then
//! gives the other ways a few transfers. Where the application's own time hides the difference, the choice matters
//! little.

use std::{fmt::Write, time::Instant};

use crate::{
    base::limits::INJECT_SIZE,
    transport::{CopyMethod, Direction},
};

/// Longer transfers are never worth two copies.
pub const LONGEST: usize = 64 << 10;
/// Shorter writes are in the target's ring before a system call has begun.
pub const SHORTEST_WRITE: usize = 2049;
/// Two cores share no copy in shorter parts.
pub const SMALLEST_CHUNK: usize = 8 << 10;
/// A class has the lengths up to a power of two, from 512 bytes to [`LONGEST`].
const CLASSES: usize = 8;
/// After a change of method, the transfers that bring the caches into step, and those that are then timed.
const WARM_UP: usize = 2;
const TIMED: usize = 7;
/// The transfers between two timings of the method in use.
const REST: u32 = 48;
/// The most of those timings between two comparisons. A comparison comes sooner if the time has changed by `CHANGE`.
const MOST_CHECKS: u32 = 64;
const CHANGE: f32 = 1.3;
/// How much faster another method has to be.
const MARGIN: f32 = 1.05;

const METHODS: [CopyMethod; 3] = [CopyMethod::TwoCopies, CopyMethod::Cma, CopyMethod::SharedCma];

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Tuned {
    /// Timed by the receiver, since a sender runs ahead of it.
    Receive,
    Write,
    Read,
}

impl From<Direction> for Tuned {
    fn from(direction: Direction) -> Self {
        if direction == Direction::Pull { Self::Read } else { Self::Write }
    }
}

pub fn class(len: usize) -> usize {
    (len.clamp(512, LONGEST).next_power_of_two().ilog2() - 9) as usize
}

/// The methods to choose from. The first is used until another has proved faster.
fn candidates(kind: Tuned, class: usize) -> &'static [CopyMethod] {
    let longest = 512 << class;
    // A longer read has to end although its target makes no call.
    let first = usize::from(kind == Tuned::Read && longest > INJECT_SIZE);
    &METHODS[first..if longest > SMALLEST_CHUNK { 3 } else { 2 }]
}

/// The choice for one kind and class of transfer. It rests, times the best method, and then perhaps each other one.
#[derive(Default)]
pub struct Tuner {
    methods: &'static [CopyMethod],
    /// Places in `methods`: the one that won the last comparison, and the one to use now.
    best: usize,
    wanted: usize,
    rest: u32,
    /// The transfers of this timing so far, and the start and length of the last.
    seen: usize,
    last: Option<(Instant, usize)>,
    /// Nanoseconds for each byte: of this timing's transfers, and of each method.
    times: [f32; TIMED],
    costs: [f32; METHODS.len()],
    /// The timings since the last comparison, and after how many the next is due.
    checks: u32,
    due: u32,
}

impl Tuner {
    fn new(methods: &'static [CopyMethod]) -> Self {
        Self { methods, rest: REST, ..Self::default() }
    }

    #[inline]
    pub fn wanted(&self) -> CopyMethod {
        self.methods[self.wanted]
    }

    /// Counts a transfer that takes `method`.
    #[inline]
    pub fn note(&mut self, method: CopyMethod, len: usize, now: impl FnOnce() -> Instant) {
        match self.rest.checked_sub(1) {
            Some(rest) => self.rest = rest,
            None if method != self.wanted() => self.seen = 0,
            None => self.time(now(), len),
        }
    }

    /// The wanted method could not be used.
    pub fn give_up(&mut self) {
        self.rest = 0;
        self.conclude(f32::INFINITY);
    }

    fn time(&mut self, now: Instant, len: usize) {
        if let Some(((then, len), place)) = self.last.replace((now, len)).zip(self.seen.checked_sub(WARM_UP + 1)) {
            self.times[place] = (now - then).as_nanos() as f32 / len as f32;
        }
        self.seen += 1;
        if self.seen > WARM_UP + TIMED {
            // The median ignores the application's pauses.
            self.times.sort_unstable_by(f32::total_cmp);
            self.conclude(self.times[TIMED / 2]);
        }
    }

    fn conclude(&mut self, cost: f32) {
        self.seen = 0;
        let before = self.costs[self.wanted];
        if self.wanted == self.best && self.checks < self.due && (before / CHANGE..before * CHANGE).contains(&cost) {
            (self.checks, self.rest) = (self.checks + 1, REST);
            return;
        }
        self.costs[self.wanted] = cost;
        self.wanted = (self.wanted + 1) % self.methods.len();
        if self.wanted != self.best {
            return;
        }
        let handicapped = |place: usize| self.costs[place] * if place == self.best { 1.0 } else { MARGIN };
        let best = (0..self.methods.len()).min_by(|&a, &b| handicapped(a).total_cmp(&handicapped(b))).unwrap_or(0);
        // A new choice is soon put to the test again, and one that keeps winning ever more seldom.
        self.due = if best == self.best { MOST_CHECKS.min(4 * self.due + 4) } else { 0 };
        (self.best, self.wanted, self.checks, self.rest) = (best, best, 0, REST);
    }
}

/// One link's tuners, each made at first need.
#[derive(Default)]
pub struct Tuners([[Option<Box<Tuner>>; CLASSES]; 3]);

impl Tuners {
    #[inline]
    pub fn get(&mut self, kind: Tuned, len: usize) -> &mut Tuner {
        let class = class(len);
        self.0[kind as usize][class].get_or_insert_with(|| Box::new(Tuner::new(candidates(kind, class))))
    }
}

/// How many links have settled on each method, by kind and class.
#[derive(Clone, Default)]
pub struct Choices([[[u32; METHODS.len()]; CLASSES]; 3]);

impl Choices {
    pub fn add(&mut self, tuners: &Tuners) {
        for (counts, tuner) in self.0.iter_mut().flatten().zip(tuners.0.iter().flatten()) {
            tuner.iter().for_each(|tuner| counts[tuner.methods[tuner.best] as usize] += 1);
        }
    }

    /// The lines of the statistics.
    pub fn describe(&self) -> String {
        let mut text = String::new();
        for (kind, classes) in ["receive", "write", "read"].iter().zip(&self.0) {
            for (class, counts) in classes.iter().enumerate() {
                for (method, links) in ["two_copies", "cma", "cma_on_both_cores"].iter().zip(counts) {
                    if *links > 0 {
                        _ = writeln!(text, "weft: chose={method} for={kind} up_to={} links={links}", 512 << class);
                    }
                }
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Runs transfers that take so many microseconds by each method, with a long pause after every twentieth. Gives how
    /// many took each method.
    fn run(tuner: &mut Tuner, now: &mut Instant, costs: [u64; 3], count: u64) -> [u64; 3] {
        let mut taken = [0; 3];
        for number in 0..count {
            let method = tuner.wanted();
            tuner.note(method, 20_000, || *now);
            *now += Duration::from_micros(costs[method as usize] + if number % 20 == 0 { 5000 } else { 0 });
            taken[method as usize] += 1;
        }
        taken
    }

    #[test]
    fn the_fastest_method_is_found_kept_and_dropped_when_it_slows() {
        let (mut tuner, mut now) = (Tuner::new(&METHODS), Instant::now());
        for (costs, fastest) in [([9, 6, 4], 2), ([9, 6, 20], 1), ([10, 25, 20], 0)] {
            run(&mut tuner, &mut now, costs, 200);
            let taken = run(&mut tuner, &mut now, costs, 20_000);
            assert!(taken[fastest] > 19_700, "{taken:?} at {costs:?}");
        }
    }

    #[test]
    fn a_method_that_gets_faster_unseen_is_found_in_the_end() {
        let (mut tuner, mut now) = (Tuner::new(&METHODS), Instant::now());
        run(&mut tuner, &mut now, [5, 9, 9], 20_000);
        run(&mut tuner, &mut now, [5, 2, 9], 4000);
        assert!(run(&mut tuner, &mut now, [5, 2, 9], 10_000)[1] > 9800);
    }

    #[test]
    fn a_method_that_cannot_be_used_is_left() {
        let (mut tuner, mut now) = (Tuner::new(&METHODS[..2]), Instant::now());
        run(&mut tuner, &mut now, [9, 2, 0], 1000);
        assert_eq!(tuner.methods[tuner.best], CopyMethod::Cma);
        while tuner.wanted() != CopyMethod::Cma {
            run(&mut tuner, &mut now, [9, 2, 0], 1);
        }
        tuner.give_up();
        assert_eq!(run(&mut tuner, &mut now, [9, 2, 0], 40), [40, 0, 0]);
    }
}
