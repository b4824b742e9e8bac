//! Who takes part in a row, and how each is set up.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::buffer::Buffers;
use super::fabric::{Endpoint, Needs};
use super::link::{Backlog, Link};
use super::team::{Member, Team};
use super::turns::{self, Contender, Samples};
use super::ucx::Worker;
use super::work::{Pattern, Work};

#[derive(Clone, Copy)]
pub enum Library<'a> {
    /// A libfabric provider, by name.
    Provider(&'a str, Backlog),
    /// UCX, by the path of its port.
    Ucx(&'a Path),
}

#[derive(Clone, Copy)]
pub struct Entrant<'a> {
    pub library: Library<'a>,
    pub thread_safe: bool,
    /// Whether the library allocates the target's window, for peers to map.
    pub mapped: bool,
}

impl<'a> Entrant<'a> {
    pub fn new(library: Library<'a>) -> Self {
        Self { library, thread_safe: false, mapped: false }
    }

    fn open<'b>(&self, member: Member, work: Work, buffers: &'b Buffers) -> Result<Box<dyn Contender + 'b>> {
        let Self { library, thread_safe, mapped } = *self;
        Ok(match library {
            Library::Provider(provider, backlog) => {
                let receives = if let Backlog::Posted(count) = backlog { count + work.window() + 1 } else { 0 };
                let (rma, atomics) = (work.pattern.is_rma(), work.pattern == Pattern::FetchAdd);
                let endpoint = Endpoint::alone(provider, Needs { rma, atomics, thread_safe, receives }, 1)?;
                Box::new(Link::open(member, endpoint, work, buffers, mapped)?.with_backlog(member, backlog)?)
            }
            Library::Ucx(port) => {
                Box::new(Link::open(member, Worker::open(port, thread_safe)?, work, buffers, mapped)?)
            }
        })
    }
}

/// Measures `work` on each entrant, in one pair of processes.
pub fn compare(team: &Team, work: Work, entrants: &[Entrant], budget: Duration) -> Result<Samples> {
    team.run(|member| {
        let buffers = Buffers::new(work.span())?;
        let open = |entrant: &Entrant| entrant.open(member, work, &buffers);
        turns::within(member, &mut entrants.iter().map(open).collect::<Result<Vec<_>>>()?, budget)
    })
}
