//! A link's grants and moves. The side that has the data writes it in chunks, straight from its buffer, and the other
//! reads each straight into its own.

use std::collections::VecDeque;

use hashbrown::HashMap;

use super::{
    frame::{self, Head, Marks},
    output::Output,
};
use crate::{
    base::{Error, Result},
    mem::{Loan, Payload},
    transport::{Direction, Move},
};

/// Records wait behind one chunk at most.
const CHUNK: usize = 1 << 20;

/// Data on its way out.
struct Outflow {
    /// The frames' kind and first word.
    kind: u8,
    name: u64,
    /// Our move, for a push.
    token: Option<u64>,
    data: Loan,
    done: usize,
}

#[derive(Default)]
pub struct Moves {
    /// By key. One for a pull is used up by the peer's request.
    grants: HashMap<u64, (Loan, Direction)>,
    /// Our pulls by token, each with the bytes that have come or are coming.
    pulls: HashMap<u64, (Loan, usize)>,
    outflows: VecDeque<Outflow>,
    /// Where the latest chunk ends in the stream, and the push whose last chunk that is.
    chunk_end: u64,
    ending_push: Option<u64>,
}

fn say(output: &mut Output, kind: u8, words: [u64; 2], extra: &[u64]) -> Result {
    output.push(&Head::of(kind, words), extra, Payload::bytes(&[]))
}

impl Moves {
    /// Whether there is data to write, or a push to report.
    #[inline]
    pub fn is_sending(&self) -> bool {
        !self.outflows.is_empty() || self.ending_push.is_some()
    }

    pub fn is_idle(&self) -> bool {
        !self.is_sending() && self.pulls.is_empty()
    }

    pub fn stop_sending(&mut self) {
        (self.outflows, self.ending_push) = Default::default();
    }

    pub fn grant(&mut self, key: u64, buffer: Loan, direction: Direction) {
        self.grants.insert(key, (buffer, direction));
    }

    pub fn release(&mut self, key: u64) {
        self.grants.remove(&key);
    }

    pub fn revoke(&mut self, output: &mut Output) -> Result {
        self.grants.clear();
        let pulled: Vec<_> = self.outflows.iter().filter(|it| it.token.is_none()).map(|it| it.name).collect();
        self.outflows.retain(|outflow| outflow.token.is_some());
        pulled.into_iter().try_for_each(|token| say(output, frame::REVOKED, [token, 0], &[]))
    }

    pub fn start(&mut self, output: &mut Output, key: u64, Move { token, direction, local, .. }: Move) -> Result {
        if direction == Direction::Push {
            self.outflows.push_back(Outflow {
                kind: frame::PUSHED,
                name: key,
                token: Some(token),
                data: local,
                done: 0,
            });
            return Ok(());
        }
        let len = local.len() as u64;
        self.pulls.insert(token, (local, 0));
        say(output, frame::PULL, [key, token], &[len])
    }

    /// Says whether it was a push, of which a chunk may be in the output.
    pub fn stop(&mut self, token: u64) -> bool {
        let count = self.outflows.len();
        self.pulls.remove(&token);
        self.outflows.retain(|outflow| outflow.token != Some(token));
        self.ending_push.take_if(|ending| *ending == token).is_some() || self.outflows.len() < count
    }

    /// Gives the push that has been written whole, if there is one.
    pub fn take_written(&mut self, output: &Output) -> Option<u64> {
        self.ending_push.take_if(|_| output.written() >= self.chunk_end)
    }

    /// Adds the next chunk if the last has gone, and says whether it has.
    pub fn feed(&mut self, output: &mut Output) -> Result<bool> {
        if output.written() < self.chunk_end || self.ending_push.is_some() {
            return Ok(false);
        }
        // Such an operation has been answered, so the peer wants no more of it.
        while self.outflows.front().is_some_and(|outflow| outflow.data.has_ended() && outflow.token.is_none()) {
            self.outflows.pop_front();
        }
        let Some(outflow) = self.outflows.front_mut() else { return Ok(false) };
        let chunk = outflow.data.slice(outflow.done, CHUNK);
        let head = Head::of(outflow.kind, [outflow.name, outflow.done as u64]);
        outflow.done += chunk.len();
        output.push_lent(&Head { len: chunk.len(), marks: Marks::STREAMED, ..head }, &[], chunk)?;
        self.chunk_end = output.end();
        if outflow.done == outflow.data.len() {
            self.ending_push = self.outflows.pop_front().and_then(|outflow| outflow.token);
        }
        Ok(true)
    }

    pub fn on_pull(&mut self, output: &mut Output, [key, token]: [u64; 2], len: u64) -> Result {
        match self.grants.remove(&key).filter(|(buffer, _)| !buffer.has_ended()) {
            Some((buffer, Direction::Pull)) if (1..=buffer.len() as u64).contains(&len) => {
                let data = buffer.slice(0, len as usize);
                self.outflows.push_back(Outflow { kind: frame::PULLED, name: token, token: None, data, done: 0 });
                Ok(())
            }
            Some(_) => Err(Error::FI_EIO),
            None => say(output, frame::REVOKED, [token, 0], &[]),
        }
    }

    /// Says whether we had such a pull.
    pub fn on_revoked(&mut self, token: u64) -> bool {
        self.pulls.remove(&token).is_some()
    }

    /// Where a chunk of a pull goes, and whether it is the last. `None` for a pull that has been stopped.
    pub fn on_pulled(&mut self, [token, offset]: [u64; 2], len: usize) -> Result<Option<(Loan, bool)>> {
        let Some((buffer, done)) = self.pulls.get_mut(&token) else { return Ok(None) };
        if offset != *done as u64 || len > buffer.len() - *done {
            return Err(Error::FI_EIO);
        }
        *done += len;
        let place = (buffer.slice(offset as usize, len), *done == buffer.len());
        if place.1 {
            self.pulls.remove(&token);
        }
        Ok(Some(place))
    }

    /// Where a chunk of the peer's push goes. `None` for a grant that has been taken back.
    pub fn on_pushed(&self, [key, offset]: [u64; 2], len: usize) -> Result<Option<Loan>> {
        match self.grants.get(&key) {
            Some((buffer, Direction::Push)) if offset.saturating_add(len as u64) <= buffer.len() as u64 => {
                Ok(Some(buffer.slice(offset as usize, len)))
            }
            Some(_) => Err(Error::FI_EIO),
            None => Ok(None),
        }
    }
}
