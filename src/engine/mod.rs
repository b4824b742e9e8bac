//! The protocol of a reliable endpoint, over any transport: matching, multi-recv, rendezvous, RMA and atomics
//! at the target, ordering and flush. It does no I/O of its own and reads no clock.
//!
//! An accepted operation ends exactly once. Receiving never waits on sending: while the transport polls, what
//! has to be sent is only noted with its peer, and `outbox` sends it afterwards.

mod answers;
mod arrive;
mod budget;
mod cancel;
mod departed;
mod flush;
mod gets;
mod handles;
mod kept;
mod layers;
mod links;
mod matching;
mod opening;
mod operation;
mod ordering;
mod outbox;
mod peers;
mod read;
mod receive;
mod report;
mod request;
mod shared;
#[cfg(test)]
pub mod simulation;
mod target;
mod transfer;
mod transmit;
mod wire;

use std::{collections::VecDeque, sync::Arc};

use budget::{Budget, Ceilings};
pub use cancel::WindDown;
use flush::Flush;
pub use flush::FlushKind;
use handles::Handles;
use hashbrown::HashMap;
use kept::{Awaiting, Kept};
use matching::{Posted, Unexpected};
use operation::{Operation, Target};
use ordering::Rules;
use peers::Peers;
use receive::{Landing, MultiReceive, Slot};
pub use report::{Counted, Ended, Reporter, Stats};
pub use request::{Envelope, Operands, Receive, Transmit};
use shared::Sharing;
pub use shared::{SharedReceives, SrxCall, SrxMember};
use slab::Slab;
use transfer::Transfer;

use crate::{
    base::{Order, Result, limits::DEFAULT_MIN_MULTI_RECV, refuse},
    domain::{AddressVector, RegionCache, Regions, Side},
    transport::Transport,
};

/// The endpoint's type.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Service {
    /// `FI_EP_RDM`.
    Reliable,
    /// `FI_EP_MSG`: messages complete in order, and the link's end is final.
    Connected,
    /// `FI_EP_DGRAM`: what nobody is there for is dropped.
    Datagram,
}

/// What the endpoint was asked to be.
#[derive(Clone, Copy)]
pub struct Config {
    pub service: Service,
    pub transmit_size: usize,
    pub receive_size: usize,
    pub order: Order,
    /// Whether receives look at their source address, and whether completions give one.
    pub directed: bool,
    pub with_source: bool,
    /// Whether a message from a peer that is not in the address vector ends in an error that names the peer.
    pub source_errors: bool,
    pub unexpected_budget: usize,
}

/// Untagged and tagged messages are matched apart.
#[derive(Default)]
struct Class {
    posted: Posted<Slot>,
    unexpected: Unexpected<Kept>,
}

/// All of the engine that a transport's poll may change.
struct Core {
    peers: Peers,
    classes: [Class; 2],
    report: Reporter,
    /// The receives that a class may hold without a look at the limits: none until the first has found the endpoint
    /// ready for it.
    receive_size: usize,
    /// What we have initiated, and what peers have.
    operations: Handles<Operation>,
    transfers: Handles<Transfer>,
    /// The short reads that are not among the operations.
    unlisted_reads: usize,
    /// The transfers that are RMA.
    accesses: usize,
    /// So that an RMA allocates nothing.
    #[expect(clippy::vec_box)]
    spare_targets: Vec<Box<Target>>,
    awaiting: Awaiting,
    /// On a connection, the receives from the oldest whose data has not all come.
    landing: VecDeque<Landing>,
    multi_receives: Slab<MultiReceive>,
    min_multi_recv: usize,
    /// Messages that a peek has reserved, by its context: the class and the slot.
    claimed: HashMap<u64, (usize, usize)>,
    flushes: Vec<Flush>,
    sharing: Option<Sharing>,
    /// The number of the latest operation.
    sequence: u64,
    budget: Budget,
    ceilings: Ceilings,
    rules: Rules,
    /// Whether this is the last chance to send.
    closing: bool,
    /// Whether an inject is having its first try, which takes only the room that any record would find.
    first_try: bool,
    regions: RegionCache,
    stats: Stats,
    config: Config,
}

pub struct Engine<T> {
    core: Core,
    pub transport: T,
    /// Whether the outbox has work that waits for its next turn, and not for room.
    unfinished: bool,
    enabled: bool,
    ready_reads: u8,
}

impl<T: Transport> Engine<T> {
    pub fn new(transport: T, config: Config, regions: Arc<Regions>) -> Self {
        let core = Core {
            peers: Peers::default(),
            classes: Default::default(),
            report: Reporter::default(),
            receive_size: 0,
            operations: Handles::new(0),
            transfers: Handles::new(transfer::MARK),
            unlisted_reads: 0,
            accesses: 0,
            spare_targets: Vec::new(),
            awaiting: Awaiting::default(),
            landing: VecDeque::new(),
            multi_receives: Slab::new(),
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
            claimed: HashMap::new(),
            flushes: Vec::new(),
            sharing: None,
            sequence: 0,
            budget: Budget::new(config.unexpected_budget),
            ceilings: Ceilings::default(),
            rules: Rules::new(config.order),
            closing: false,
            first_try: false,
            regions: RegionCache::new(regions),
            stats: Stats::default(),
            config,
        };
        Self { core, transport, unfinished: false, enabled: false, ready_reads: 0 }
    }

    pub fn enable(&mut self, addresses: Arc<AddressVector>) {
        self.core.peers.enable(addresses);
        self.enabled = true;
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub fn check_enabled(&self, side: Side) -> Result {
        if !self.is_enabled() {
            Err(refuse!(FI_EOPBADSTATE, "the endpoint is not enabled; call fi_enable first"))
        } else if !self.core.report.is_bound(side) {
            Err(refuse!(FI_ENOCQ, "the endpoint has no completion queue or counter for {side:?} operations"))
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub fn report(&mut self) -> &mut Reporter {
        &mut self.core.report
    }

    pub fn stats(&self) -> &Stats {
        &self.core.stats
    }

    pub fn min_multi_recv(&mut self) -> &mut usize {
        &mut self.core.min_multi_recv
    }

    /// How many more operations are sure to be accepted.
    pub fn room(&self, side: Side) -> Result<usize> {
        self.check_enabled(side)?;
        let Core { config, operations, unlisted_reads, classes, .. } = &self.core;
        Ok(match side {
            Side::Transmit => config.transmit_size.saturating_sub(operations.len() + unlisted_reads),
            Side::Receive => config.receive_size.saturating_sub(classes.iter().map(|class| class.posted.len()).sum()),
        })
    }

    /// Takes in what has arrived, and sends what has been waiting.
    #[inline(never)]
    pub fn progress(&mut self) {
        self.transport.poll(&mut self.core);
        self.serve_if_due();
    }

    /// As [`Self::progress`], but misses nothing that was sent before the call.
    #[inline(never)]
    pub fn progress_thoroughly(&mut self) {
        self.transport.poll_thoroughly(&mut self.core);
        self.serve_if_due();
    }

    #[inline(always)]
    fn serve_if_due(&mut self) {
        if self.core.peers.any_busy() {
            self.serve();
        }
    }

    /// Whether it is safe to sleep on the transport's descriptor.
    pub fn arm(&mut self) -> bool {
        !self.unfinished && self.transport.arm()
    }

    /// Whether a thread that sleeps on the descriptor has to look again.
    #[inline]
    pub fn take_needs_rearm(&mut self) -> bool {
        self.transport.take_needs_rearm() | self.unfinished
    }
}
