//! Lets contenders take short turns, so that each sample has a rival taken under the same conditions.
//!
//! A virtual machine's cores move, and a run's speed with them. Only ratios within one round mean much.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::team::Member;

const TURN: Duration = Duration::from_millis(2);
const FEWEST_ROUNDS: usize = 3;

/// One member's side of some traffic. Every member makes the same calls in the same order.
pub trait Contender {
    /// Repeats the traffic, and returns the number of transfers that this made.
    fn run(&mut self, repetitions: usize) -> Result<usize>;
    /// Does what others may still be waiting for after `run` has returned here.
    fn progress(&mut self) -> Result<()>;
    /// Runs the traffic with a payload made from `seed` and `seed + 1`, and checks every byte.
    fn verify(&mut self, member: Member, seed: u64) -> Result<()>;
}

impl Contender for Box<dyn Contender + '_> {
    fn run(&mut self, repetitions: usize) -> Result<usize> {
        (**self).run(repetitions)
    }

    fn progress(&mut self) -> Result<()> {
        (**self).progress()
    }

    fn verify(&mut self, member: Member, seed: u64) -> Result<()> {
        (**self).verify(member, seed)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Samples {
    /// For each contender, one figure from each round.
    pub values: Vec<Vec<f64>>,
    /// The nanoseconds that a cache line took to cross, in each round.
    pub crossings: Vec<f64>,
}

/// The order in which contenders go. It rotates, so that none always inherits another's caches.
fn order(round: usize, contenders: usize) -> impl Iterator<Item = usize> {
    (0..contenders).map(move |position| (position + round) % contenders)
}

/// Microseconds for each transfer, from turns of a few milliseconds within one team. Member 0's are the result.
pub fn within<C: Contender>(member: Member, contenders: &mut [C], budget: Duration) -> Result<Samples> {
    let mut repetitions = Vec::new();
    for (index, contender) in contenders.iter_mut().enumerate() {
        contender.verify(member, 1 + 2 * index as u64).with_context(|| format!("column {}", index + 1))?;
        repetitions.push(calibrate(member, contender)?);
    }
    let mut samples = Samples { values: vec![Vec::new(); contenders.len()], crossings: Vec::new() };
    let start = Instant::now();
    for round in 0.. {
        if member.agree((round < FEWEST_ROUNDS || start.elapsed() < budget).into())? == 0 {
            break;
        }
        if member.size == 2 {
            samples.crossings.push(member.crossing()?);
        }
        for index in order(round, contenders.len()) {
            let (time, transfers) = turn(member, &mut contenders[index], repetitions[index])?;
            samples.values[index].push(time.as_secs_f64() * 1e6 / transfers as f64);
        }
    }
    for (index, contender) in contenders.iter_mut().enumerate() {
        contender.verify(member, 101 + 2 * index as u64).with_context(|| format!("column {}", index + 1))?;
    }
    member.meet()?;
    Ok(samples)
}

/// Times one turn, up to the moment when the last member is done.
fn turn(member: Member, contender: &mut impl Contender, repetitions: usize) -> Result<(Duration, usize)> {
    member.meet()?;
    let start = Instant::now();
    let transfers = contender.run(repetitions)?;
    member.meet_while(|| contender.progress())?;
    Ok((start.elapsed(), transfers))
}

/// The repetitions that fill a turn. Each try counts its faster half, so one interruption does not shorten all turns.
fn calibrate(member: Member, contender: &mut impl Contender) -> Result<usize> {
    let mut repetitions = 1;
    loop {
        let time = turn(member, contender, repetitions)?.0.min(turn(member, contender, repetitions)?.0);
        let time = Duration::from_nanos(member.agree(time.as_nanos() as u64)?);
        if time > TURN / 4 {
            return Ok((repetitions as f64 * TURN.div_duration_f64(time)).ceil() as usize);
        }
        repetitions *= 4;
    }
}

/// Samples from contenders that need processes of their own for every turn: `run(index)` takes one.
pub fn between<T>(contenders: usize, budget: Duration, mut run: impl FnMut(usize) -> Result<T>) -> Result<Vec<Vec<T>>> {
    let mut values: Vec<Vec<T>> = (0..contenders).map(|_| Vec::new()).collect();
    let start = Instant::now();
    for round in (0..).take_while(|&round| round < FEWEST_ROUNDS || start.elapsed() < budget) {
        for index in order(round, contenders) {
            values[index].push(run(index)?);
        }
    }
    Ok(values)
}

impl From<Vec<Vec<f64>>> for Samples {
    fn from(values: Vec<Vec<f64>>) -> Self {
        Self { values, crossings: Vec::new() }
    }
}

/// Regroups the result of `between`, where every turn measured the same rows, into the samples of each row.
pub fn by_row(contenders: &[Vec<Vec<f64>>]) -> Vec<Samples> {
    let of_row = |row: usize| contenders.iter().map(move |turns| turns.iter().map(|turn| turn[row]).collect());
    (0..contenders[0][0].len()).map(|row| of_row(row).collect::<Vec<Vec<f64>>>().into()).collect()
}
