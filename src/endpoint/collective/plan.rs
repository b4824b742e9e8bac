//! What one member does in a collective operation, as a list of steps. Nothing is sent here.
//!
//! Every algorithm takes a logarithmic number of rounds, and talks only to members a power of two away, with whom the
//! join has made links. The exception is an all-to-all of large blocks, which go straight to their targets.

use crate::{
    base::Result,
    mem::{Buffer, Loan, TargetBuffer, atomic::Atomic},
};

/// Above this block size, an all-to-all's forwarding costs more than the rounds that it saves.
const FORWARDED_BLOCK: usize = 256;
/// The members that a direct all-to-all talks to at a time.
const WINDOW: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum CollectiveKind {
    Barrier,
    /// An all-reduce for operations that may meet a value twice, such as the maximum.
    Agree(Atomic),
    Broadcast,
    AllToAll,
    AllReduce(Atomic),
    AllGather,
    ReduceScatter(Atomic),
    Reduce(Atomic),
    Scatter,
    Gather,
}

impl CollectiveKind {
    /// The same in all members' calls.
    pub fn number(self) -> u64 {
        match self {
            Self::Barrier => 0,
            Self::Agree(_) => 1,
            Self::Broadcast => 2,
            Self::AllToAll => 3,
            Self::AllReduce(_) => 4,
            Self::AllGather => 5,
            Self::ReduceScatter(_) => 6,
            Self::Reduce(_) => 7,
            Self::Scatter => 8,
            Self::Gather => 9,
        }
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce(_) | Self::Scatter | Self::Gather)
    }

    /// The blocks in a member's input and in its output.
    pub fn blocks(self, members: usize, is_root: bool) -> [usize; 2] {
        let at_root = usize::from(is_root);
        match self {
            Self::Barrier => [0, 0],
            Self::Agree(_) | Self::AllReduce(_) => [1, 1],
            Self::Broadcast => [at_root, 1 - at_root],
            Self::AllToAll => [members, members],
            Self::AllGather => [1, members],
            Self::ReduceScatter(_) => [members, 1],
            Self::Reduce(_) => [1, at_root],
            Self::Scatter => [members * at_root, 1],
            Self::Gather => [1, members * at_root],
        }
    }
}

/// Members are named by rank.
#[derive(Clone)]
pub enum Step {
    Send(usize, Loan),
    Receive(usize, Loan),
    /// For all the sends and receives so far.
    Wait,
    Copy {
        from: Loan,
        to: Loan,
    },
    Reduce {
        from: Loan,
        to: Loan,
        atomic: Atomic,
    },
}

pub struct Plan {
    pub steps: Vec<Step>,
    /// Whether it talks to members that the group has no links to yet.
    pub makes_links: bool,
    /// The owners of all that the steps have on loan: the input, the output, and scratch.
    memory: Vec<Buffer>,
    members: usize,
    rank: usize,
    root: usize,
}

/// The same bytes, starting at `offset` and wrapping around.
fn rotated(buffer: &Loan, offset: usize) -> Loan {
    buffer.slice(offset, usize::MAX).join(&buffer.slice(0, offset)).expect("a collective's buffer is contiguous")
}

impl Plan {
    /// The buffers have the lengths that [`CollectiveKind::blocks`] gives. The root is 0 for a kind that has none. `meshed` is
    /// the group's record of whether it has links between all its members.
    pub fn new(
        kind: CollectiveKind,
        [members, rank, root]: [usize; 3],
        mut buffers: [Buffer; 2],
        meshed: &mut bool,
    ) -> Result<Self> {
        let [input, output] = &buffers.each_mut().map(Buffer::loan);
        let mut plan = Self { steps: Vec::new(), makes_links: false, memory: buffers.into(), members, rank, root };
        match kind {
            CollectiveKind::Barrier => plan.barrier(),
            CollectiveKind::Agree(atomic) => plan.exchange_all(input, output, atomic, Self::ring_partners)?,
            CollectiveKind::Broadcast => plan.broadcast(if rank == root { input } else { output }),
            CollectiveKind::AllToAll if input.len() / members > FORWARDED_BLOCK => {
                plan.makes_links = !*meshed;
                if plan.makes_links {
                    // Spreads the news of a dead member before others try to connect to it.
                    plan.barrier();
                }
                plan.direct_all_to_all(input, output)?;
                *meshed = true;
            }
            CollectiveKind::AllToAll => plan.all_to_all(input, output)?,
            CollectiveKind::AllReduce(atomic) if members.is_power_of_two() => {
                plan.exchange_all(input, output, atomic, |plan, distance| [plan.rank ^ distance; 2])?;
            }
            CollectiveKind::AllReduce(atomic) => {
                plan.reduce(input, Some(output), atomic)?;
                plan.broadcast(output);
            }
            CollectiveKind::AllGather => plan.all_gather(input, output),
            CollectiveKind::ReduceScatter(atomic) => {
                let total = plan.reduce(input, None, atomic)?;
                plan.scatter(&total, output)?;
            }
            CollectiveKind::Reduce(atomic) => drop(plan.reduce(input, (rank == root).then_some(output), atomic)?),
            CollectiveKind::Scatter => plan.scatter(input, output)?,
            CollectiveKind::Gather => plan.gather(input, output)?,
        }
        plan.steps.push(Step::Wait);
        Ok(plan)
    }

    fn scratch(&mut self, len: usize) -> Result<Loan> {
        let mut buffer = Buffer::Target(TargetBuffer::zeroed(len)?);
        Ok((buffer.loan(), self.memory.push(buffer)).0)
    }

    fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.members.next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    /// The members that far ahead and that far behind.
    fn ring_partners(&self, distance: usize) -> [usize; 2] {
        [distance, self.members - distance].map(|step| (self.rank + step) % self.members)
    }

    fn exchange(&mut self, [to, from]: [usize; 2], outgoing: &Loan, incoming: &Loan) {
        self.steps.extend([Step::Receive(from, incoming.clone()), Step::Send(to, outgoing.clone())]);
    }

    fn shift(&mut self, distance: usize, outgoing: &Loan, incoming: &Loan) {
        self.exchange(self.ring_partners(distance), outgoing, incoming);
        self.steps.push(Step::Wait);
    }

    fn barrier(&mut self) {
        self.distances().for_each(|distance| self.shift(distance, &Loan::default(), &Loan::default()));
    }

    fn copy(&mut self, from: &Loan, to: &Loan) {
        self.steps.push(Step::Copy { from: from.clone(), to: to.clone() });
    }

    /// This member's place in the binomial tree, and the size of its subtree, which holds the places that follow.
    fn subtree(&self) -> (usize, usize) {
        let place = (self.rank + self.members - self.root) % self.members;
        (place, if place == 0 { self.members } else { (1 << place.trailing_zeros()).min(self.members - place) })
    }

    fn parent(&self) -> Option<usize> {
        let (place, _) = self.subtree();
        (place > 0).then(|| self.ring_partners(1 << place.trailing_zeros())[1])
    }

    /// Each child's rank and distance, the nearest first. Its subtree is at most as large as the distance.
    fn children(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + use<> {
        let ((_, size), rank, members) = (self.subtree(), self.rank, self.members);
        self.distances()
            .filter(move |&distance| distance < size)
            .map(move |distance| ((rank + distance) % members, distance))
    }

    /// Sends to the parent or receives from it, if there is one, and waits.
    fn with_parent(&mut self, step: fn(usize, Loan) -> Step, buffer: &Loan) {
        self.steps.extend(self.parent().into_iter().flat_map(|parent| [step(parent, buffer.clone()), Step::Wait]));
    }

    fn broadcast(&mut self, buffer: &Loan) {
        self.with_parent(Step::Receive, buffer);
        self.steps.extend(self.children().rev().map(|(child, _)| Step::Send(child, buffer.clone())));
    }

    /// Gives the subtree's total, which is in `total` if this member has children or is the root.
    fn reduce(&mut self, input: &Loan, total: Option<&Loan>, atomic: Atomic) -> Result<Loan> {
        let mut sum = input.clone();
        if self.children().next().is_some() || self.parent().is_none() {
            sum = total.cloned().map_or_else(|| self.scratch(input.len()), Ok)?;
            let theirs = self.scratch(input.len())?;
            self.copy(input, &sum);
            for (child, _) in self.children() {
                self.steps.push(Step::Receive(child, theirs.clone()));
                self.steps.extend([Step::Wait, Step::Reduce { from: theirs.clone(), to: sum.clone(), atomic }]);
            }
        }
        self.with_parent(Step::Send, &sum);
        Ok(sum)
    }

    /// In each round, every member combines its total with a partner's.
    fn exchange_all(
        &mut self,
        input: &Loan,
        output: &Loan,
        atomic: Atomic,
        partners: impl Fn(&Self, usize) -> [usize; 2],
    ) -> Result {
        let theirs = self.scratch(input.len())?;
        self.copy(input, output);
        for distance in self.distances() {
            self.exchange(partners(self, distance), output, &theirs);
            self.steps.extend([Step::Wait, Step::Reduce { from: theirs.clone(), to: output.clone(), atomic }]);
        }
        Ok(())
    }

    /// Room for the blocks of this member's subtree, its own first. `all` is the root's, and `own` will do for a leaf.
    fn subtree_blocks(&mut self, all: &Loan, own: &Loan) -> Result<Loan> {
        match self.subtree() {
            (0, _) => Ok(rotated(all, self.root * own.len())),
            (_, 1) => Ok(own.clone()),
            (_, size) => self.scratch(size * own.len()),
        }
    }

    fn scatter(&mut self, input: &Loan, output: &Loan) -> Result {
        let (blocks, block) = (self.subtree_blocks(input, output)?, output.len());
        self.with_parent(Step::Receive, &blocks);
        for (child, distance) in self.children().rev() {
            self.steps.push(Step::Send(child, blocks.slice(distance * block, distance * block)));
        }
        // The root's output may lie within its input.
        self.steps.push(Step::Wait);
        self.copy(&blocks.slice(0, block), output);
        Ok(())
    }

    fn gather(&mut self, input: &Loan, output: &Loan) -> Result {
        let (blocks, block) = (self.subtree_blocks(output, input)?, input.len());
        // A leaf sends its input as it is, which may not be writable.
        if self.children().next().is_some() || self.parent().is_none() {
            self.copy(input, &blocks.slice(0, block));
        }
        for (child, distance) in self.children() {
            self.steps.push(Step::Receive(child, blocks.slice(distance * block, distance * block)));
        }
        self.steps.push(Step::Wait);
        self.with_parent(Step::Send, &blocks);
        Ok(())
    }

    /// Each round doubles the run of blocks that a member has, which starts with its own.
    fn all_gather(&mut self, input: &Loan, output: &Loan) {
        let block = input.len();
        let blocks = rotated(output, self.rank * block);
        self.copy(input, &blocks.slice(0, block));
        for distance in self.distances() {
            let incoming = blocks.slice(distance * block, distance * block);
            self.shift(self.members - distance, &blocks.slice(0, incoming.len()), &incoming);
        }
    }

    /// A block travels its distance one binary digit in each round.
    fn all_to_all(&mut self, input: &Loan, output: &Loan) -> Result {
        let (len, block) = (input.len(), input.len() / self.members);
        let (blocks, outgoing, incoming) = (self.scratch(len)?, self.scratch(len)?, self.scratch(len)?);
        self.copy(&rotated(input, self.rank * block), &blocks);
        for distance in self.distances() {
            let run = distance * block;
            let starts = (distance..self.members).step_by(2 * distance);
            let runs: Vec<_> = starts.map(|start| blocks.slice(start * block, run)).collect();
            let packed = runs.iter().map(|run| run.len()).sum();
            runs.iter().enumerate().for_each(|(nth, from)| self.copy(from, &outgoing.slice(nth * run, from.len())));
            self.shift(distance, &outgoing.slice(0, packed), &incoming.slice(0, packed));
            runs.iter().enumerate().for_each(|(nth, to)| self.copy(&incoming.slice(nth * run, to.len()), to));
        }
        for distance in 0..self.members {
            let [_, from] = self.ring_partners(distance);
            self.copy(&blocks.slice(distance * block, block), &output.slice(from * block, block));
        }
        Ok(())
    }

    fn direct_all_to_all(&mut self, input: &Loan, output: &Loan) -> Result {
        let mut input = input.clone();
        if input.address().abs_diff(output.address()) < input.len() {
            let apart = self.scratch(input.len())?;
            self.copy(&std::mem::replace(&mut input, apart.clone()), &apart);
        }
        let block = input.len() / self.members;
        let nth = |buffer: &Loan, rank: usize| buffer.slice(rank * block, block);
        self.copy(&nth(&input, self.rank), &nth(output, self.rank));
        for distance in 1..self.members {
            let [to, from] = self.ring_partners(distance);
            self.exchange([to, from], &nth(&input, to), &nth(output, from));
            self.steps.extend(distance.is_multiple_of(WINDOW).then_some(Step::Wait));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, VecDeque};

    use super::*;
    use crate::{mem::atomic::Family, sys};

    fn bytes(buffer: &Loan) -> Vec<u8> {
        let mut bytes = Vec::new();
        buffer.payload().append_to(&mut bytes);
        bytes
    }

    /// Runs the plans in lockstep, with sends that end only when they are received. Gives the number of rounds.
    fn run(plans: &[Plan]) -> usize {
        let mut left: Vec<_> = plans.iter().map(|plan| plan.steps.iter().peekable()).collect();
        let mut open = vec![0; plans.len()];
        let mut links: HashMap<[usize; 2], [VecDeque<Loan>; 2]> = HashMap::new();
        for round in 0.. {
            for (rank, steps) in left.iter_mut().enumerate() {
                while let Some(step) = steps.next_if(|step| !matches!(step, Step::Wait) || open[rank] == 0) {
                    match step.clone() {
                        Step::Send(to, buffer) => links.entry([rank, to]).or_default()[0].push_back(buffer),
                        Step::Receive(from, buffer) => links.entry([from, rank]).or_default()[1].push_back(buffer),
                        Step::Copy { from, to } => to.target().unwrap().copy_from(&from),
                        Step::Reduce { from, to, atomic } => atomic.reduce(&from, to.target().unwrap()),
                        Step::Wait => {}
                    }
                    open[rank] += usize::from(matches!(step, Step::Send(..) | Step::Receive(..)));
                }
            }
            let before: usize = open.iter().sum();
            if before == 0 {
                return round;
            }
            for (ends, [sends, receives]) in &mut links {
                let count = sends.len().min(receives.len());
                for (from, to) in sends.drain(..count).zip(receives.drain(..count)) {
                    assert_eq!(from.len(), to.len());
                    to.target().unwrap().copy_from(&from);
                    ends.iter().for_each(|&rank| open[rank] -= 1);
                }
            }
            assert!(open.iter().sum::<usize>() < before, "deadlock");
        }
        unreachable!()
    }

    fn expected(kind: CollectiveKind, inputs: &[Vec<u8>], rank: usize, root: usize, block: usize) -> Vec<u8> {
        let nth = |bytes: &[u8]| bytes[rank * block..][..block].to_vec();
        let fold = |op: fn(u8, u8) -> u8| -> Vec<u8> {
            (0..inputs[0].len()).map(|at| inputs.iter().map(|input| input[at]).fold(0, op)).collect()
        };
        match kind {
            CollectiveKind::Barrier => Vec::new(),
            CollectiveKind::Agree(_) => fold(u8::max),
            CollectiveKind::Broadcast => inputs[root].clone(),
            CollectiveKind::AllToAll => inputs.iter().flat_map(|input| nth(input)).collect(),
            CollectiveKind::AllReduce(_) | CollectiveKind::Reduce(_) => fold(u8::wrapping_add),
            CollectiveKind::AllGather | CollectiveKind::Gather => inputs.concat(),
            CollectiveKind::ReduceScatter(_) => nth(&fold(u8::wrapping_add)),
            CollectiveKind::Scatter => nth(&inputs[root]),
        }
    }

    #[test]
    fn every_kind_gives_its_result_in_logarithmic_rounds() {
        let [sum, max] = [sys::FI_SUM, sys::FI_MAX].map(|op| Atomic::new(Family::Base, sys::FI_UINT8, op).unwrap());
        let reductions = [
            CollectiveKind::Agree(max),
            CollectiveKind::AllReduce(sum),
            CollectiveKind::ReduceScatter(sum),
            CollectiveKind::Reduce(sum),
        ];
        let moves = [
            CollectiveKind::Barrier,
            CollectiveKind::Broadcast,
            CollectiveKind::AllToAll,
            CollectiveKind::AllGather,
            CollectiveKind::Scatter,
            CollectiveKind::Gather,
        ];
        let shapes =
            (1..=19).chain([32, 67]).flat_map(|members| [0, 3, FORWARDED_BLOCK + 1].map(|block| (members, block)));
        for (members, block) in shapes {
            for kind in reductions.into_iter().chain(moves) {
                let root = if kind.has_root() { (block + 2) % members } else { 0 };
                let lens = |rank| kind.blocks(members, rank == root).map(|blocks| blocks * block);
                let input = |rank: usize| (0..lens(rank)[0]).map(|at| ((at * 7 + rank * 131) % 251) as u8).collect();
                let inputs: Vec<Vec<u8>> = (0..members).map(input).collect();
                let outputs: Vec<_> = (0..members).map(|rank| Loan::leak(vec![0xee; lens(rank)[1]])).collect();
                let plan = |rank: usize| {
                    Plan::new(
                        kind,
                        [members, rank, root],
                        [
                            Buffer::Source(Loan::leak(inputs[rank].clone()).into_source()),
                            Buffer::Target(outputs[rank].clone().into_target().unwrap()),
                        ],
                        &mut false,
                    )
                    .unwrap()
                };
                let rounds = run(&(0..members).map(plan).collect::<Vec<_>>());
                assert!(rounds <= 2 * members.next_power_of_two().ilog2() as usize, "{kind:?} of {members}: {rounds}");
                for rank in (0..members).filter(|&rank| lens(rank)[1] > 0) {
                    let wanted = expected(kind, &inputs, rank, root, block);
                    assert!(bytes(&outputs[rank]) == wanted, "{kind:?}, rank {rank} of {members}, blocks of {block}");
                }
            }
        }
    }
}
