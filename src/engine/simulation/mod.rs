//! Three engines on an unkind network, driven at random and checked against what the manual promises.
//!
//! One seed decides all of a run. `WEFT_SEEDS=7..8` repeats one, and shows its steps.

thread_local!(static VERBOSE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

macro_rules! trace {
    ($($text:tt)+) => {
        if $crate::engine::simulation::VERBOSE.get() {
            println!($($text)+);
        }
    };
}

mod accesses;
mod cases;
pub mod hostile;
mod messages;
mod network;
mod node;
mod operations;
mod requests;
mod sharing;

use std::{cell::RefCell, collections::BTreeMap, ops::Range, rc::Rc};

use accesses::Area;
use fastrand::Rng;
use messages::Posting;
use network::{Character, NODES, Network, address, bytes};
use node::{Arena, Node, POISON};
use operations::{Flushing, Operation};

use sharing::Sharing;

use super::{Config, FlushKind, WindDown};
use crate::{base::Order, mem::Loan};

const STEPS: usize = 400;

/// In the top half of a context, above the number of the thing that was posted.
const OPERATION: u64 = 1 << 32;
const RECEIVE: u64 = 2 << 32;
const FLUSH: u64 = 3 << 32;
/// The receive inside a region for the operation of that number.
const LANDING: u64 = 4 << 32;

/// What a run may do at each step.
#[derive(Clone, Copy, Debug)]
enum Step {
    Progress,
    Send,
    Receive,
    Peek,
    Access,
    /// A send into a receive buffer that lies in a region.
    Land,
    Flush,
    /// The second node stops making progress, or goes on.
    Doze,
    /// An address is removed and inserted again, which may retire its link.
    Forget,
    // The rest make operations fail.
    Trespass,
    Cancel,
    CancelAll,
    CloseRegion,
    Restart,
    /// The same after an orderly close.
    Reopen,
}

/// Each step with the most weight that a run gives it. A run leaves some out, so that the others go deep.
const WEIGHTS: [(Step, usize); 15] = [
    (Step::Progress, 200),
    (Step::Send, 100),
    (Step::Receive, 80),
    (Step::Peek, 10),
    (Step::Access, 100),
    (Step::Land, 50),
    (Step::Flush, 12),
    (Step::Doze, 6),
    (Step::Forget, 20),
    (Step::Trespass, 4),
    (Step::Cancel, 12),
    (Step::CancelAll, 8),
    (Step::CloseRegion, 1),
    (Step::Restart, 2),
    (Step::Reopen, 2),
];

/// How often each thing worth testing has happened.
type Tally = BTreeMap<&'static str, usize>;
/// The places that call [`World::note`].
const EVENTS: usize = 22;

struct World<'a> {
    rng: Rng,
    network: Rc<RefCell<Network>>,
    config: Config,
    /// In eighths, how often the first node makes progress in place of another.
    bias: u8,
    dozing: bool,
    /// Whether the completions that are being read are those of a close.
    is_closing: bool,
    sharing: Sharing,
    nodes: Vec<Node>,
    arena: Arena,
    /// The source of all payloads.
    noise: &'a [u8],
    operations: Vec<Operation>,
    receives: Vec<Posting>,
    flushes: Vec<Flushing>,
    areas: Vec<Area>,
    /// Buffers that have been given back, and must stay poisoned.
    returned: Vec<Loan>,
    /// Messages whose receives have failed.
    cut_short: Vec<usize>,
    /// Completed writes that a region's close has lost, each with whether that drained first.
    lost_writes: Vec<(usize, bool)>,
    /// How often each node has been told of such a write.
    refusals: [usize; NODES],
    /// Whether anything has happened that could make an operation fail.
    troubled: bool,
    tally: &'a mut Tally,
}

impl World<'_> {
    fn now(&self) -> u64 {
        self.network.borrow().now
    }

    fn note(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }

    fn give_back(&mut self, buffer: Loan) {
        node::poison(&buffer);
        self.returned.push(buffer);
    }

    fn start(&mut self, node: usize) {
        self.start_node(node);
        self.open_areas(node);
    }

    /// The node dies, and another takes its name.
    fn restart(&mut self, node: usize) {
        self.nodes.remove(node);
        self.drop_operations(node);
        self.drop_receives(node);
        self.drop_areas(node);
        self.start(node);
    }

    /// A close gets every accepted inject out, unless it has to wait for a peer.
    fn reopen(&mut self, node: usize) {
        assert!(!self.nodes[node].engine.withdraw_injects());
        let has_finished = matches!(self.nodes[node].engine.wind_down(), WindDown::Finished);
        self.is_closing = true;
        self.collect(node);
        self.is_closing = false;
        if has_finished {
            self.note_injects_sent(node);
        }
        self.restart(node);
    }

    fn forget(&mut self, node: usize, peer: usize) {
        let addresses = self.nodes[node].addresses.clone();
        self.with_callbacks(|| addresses.remove(&[peer as u64])).unwrap();
        assert_eq!(addresses.insert(address(peer), None), Ok(peer as u64));
    }

    /// Checks each completion at the first moment that the application could see it.
    fn collect(&mut self, node: usize) {
        for other in 0..NODES {
            if self.owner(other) == self.owner(node) {
                self.read(other, false);
            }
        }
    }

    fn read(&mut self, node: usize, mut progress: bool) {
        while let Some(entry @ (completion, outcome, _)) = self.nodes[node].next_entry(std::mem::take(&mut progress)) {
            trace!("    {node} reads {:x} {:?} {outcome:?}", completion.context, completion.flags);
            let number = completion.context as u32 as usize;
            match completion.context >> 32 << 32 {
                OPERATION => self.on_transmitted(number, entry),
                RECEIVE => self.on_received(number, entry),
                FLUSH => self.on_flushed(number, outcome),
                LANDING => self.on_landed(number, outcome),
                _ if outcome.is_err() => self.on_write_lost(node, entry),
                _ => self.on_remote_data(completion),
            }
        }
        self.network.borrow_mut().now += 1;
    }

    fn step(&mut self, step: Step) {
        // Most traffic goes between two nodes, so that operations meet.
        let mut pick = |usual| if self.rng.bool() { usual } else { self.rng.usize(..NODES) };
        let (node, peer) = (pick(0), pick(1));
        self.troubled |= step as u8 >= Step::Trespass as u8;
        trace!("{}: {step:?}, with {node} and {peer}", self.now());
        let actor = match step {
            Step::Progress if self.rng.u8(..8) < self.bias => 0,
            Step::Progress if self.dozing => 2 * self.rng.usize(..2),
            Step::Progress => self.rng.usize(..NODES),
            // The receives of a pair would outlive either node.
            Step::Restart | Step::Reopen if self.sharing == Sharing::Pair => 0,
            Step::Receive | Step::Peek | Step::CloseRegion => peer,
            _ => node,
        };
        match step {
            Step::Progress => self.read(actor, true),
            Step::Send => self.send(node, peer),
            Step::Receive => self.receive(peer, node),
            Step::Peek => self.peek(peer, node),
            Step::Access => self.access(node, peer, true),
            Step::Trespass => self.access(node, peer, false),
            Step::Flush if self.rng.bool() => self.flush(node, peer, FlushKind::Local),
            Step::Flush => self.flush(node, peer, FlushKind::Remote),
            Step::CancelAll => self.flush(node, peer, FlushKind::Cancel),
            Step::Cancel if self.rng.bool() => self.cancel_receive(node),
            Step::Cancel => self.cancel_operation(node),
            Step::CloseRegion => self.close_area(node, peer),
            Step::Restart => self.restart(actor),
            Step::Reopen => self.reopen(actor),
            Step::Land => self.land(node, peer),
            Step::Doze => self.dozing ^= true,
            Step::Forget => self.forget(node, peer),
        }
        self.collect(actor);
    }

    /// Runs only the nodes that could not sleep, so work that is left without a wake-up never ends.
    fn settle(&mut self) {
        for _ in 0..100_000 {
            let awake: Vec<_> = (0..NODES).filter(|&node| !self.nodes[node].engine.arm()).collect();
            let Some(node) = self.rng.choice(awake) else { return };
            self.read(node, true);
        }
        panic!("the engines never come to rest");
    }

    fn finish(&mut self) {
        self.settle();
        while self.receive_the_rest() {
            self.settle();
        }
        self.check_operations();
        self.check_messages();
        self.check_areas();
        if self.network.borrow().retirements > 0 {
            self.note("link retired");
        }
        assert!(self.returned.iter().all(|buffer| bytes(buffer) == vec![POISON; buffer.len()]), "a late write");
        assert_eq!(self.network.borrow().grants(), 0);
        for Node { engine, .. } in &self.nodes {
            let parts = &engine.parts;
            assert!(
                parts.transmitter.len() == 0
                    && parts.receiver.multis.is_empty()
                    && !parts.receiver.unexpected.budget.holds_any()
            );
            assert!(
                parts
                    .common
                    .peers
                    .ids()
                    .all(|peer| parts.transfers.count(peer) == 0 && !parts.receiver.unexpected.budget.is_used_by(peer))
            );
        }
    }
}

fn run(seed: u64, noise: &[u8], tally: &mut Tally) {
    let mut rng = Rng::with_seed(seed);
    // Direct copies race with records only in rare runs, so some runs have little else.
    let racing = seed.is_multiple_of(3);
    let mut character = Character::random(&mut rng);
    (character.moves, character.publishes) = (character.moves || racing, character.publishes || racing);
    character.refuses_dials = seed % 4 == 3;
    let config = Config {
        transmit_size: [4, 32, 1024][rng.usize(..3)],
        unexpected_budget: if rng.bool() { 1 } else { 1 << 30 },
        ..node::config([Order::SAS, Order::all(), Order::from_bits_truncate(rng.u64(..) & rng.u64(..))][rng.usize(..3)])
    };
    let mut steps = vec![Step::Progress; 20];
    for (step, most) in WEIGHTS {
        let weight = match step {
            Step::Access if racing => most,
            Step::Land | Step::Doze if racing && rng.bool() => most,
            Step::Progress | Step::Flush | Step::CancelAll if racing => rng.usize(..=2 * most),
            _ if racing || rng.u8(..3) == 0 => 0,
            _ => rng.usize(1..=most),
        };
        steps.extend(std::iter::repeat_n(step, weight));
    }
    trace!("seed {seed}: {character:?}, {:?}", config.order);
    let network = Network::new(rng.fork(), character);
    let (nodes, operations, receives, flushes, areas, returned, cut_short) = Default::default();
    let (arena, troubled, bias) = (Arena::new(), false, rng.u8(..8));
    let sharing = [Sharing::None, Sharing::None, Sharing::Each, Sharing::Pair][rng.usize(..4)];
    let mut world = World {
        sharing,
        dozing: false,
        is_closing: false,
        lost_writes: Vec::new(),
        refusals: [0; NODES],
        rng,
        network,
        config,
        bias,
        nodes,
        arena,
        noise,
        operations,
        receives,
        flushes,
        areas,
        returned,
        cut_short,
        troubled,
        tally,
    };
    (0..NODES).for_each(|node| world.start(node));
    for _ in 0..STEPS {
        let step = steps[world.rng.usize(..steps.len())];
        world.step(step);
        if world.nodes.iter().any(|node| node.engine.parts.receiver.unexpected.budget.holds_any()) {
            world.note("held");
        }
    }
    world.finish();
}

#[test]
fn engines_keep_their_promises_on_any_network() {
    let chosen = std::env::var("WEFT_SEEDS").ok().map(|text| {
        let bounds = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
        bounds.expect("WEFT_SEEDS is FIRST..END")
    });
    let seeds: Range<u64> = chosen.clone().unwrap_or(0..500);
    let (mut noise, mut tally) = (vec![0; 128 << 10], Tally::new());
    Rng::with_seed(0).fill(&mut noise);
    for seed in seeds.clone() {
        VERBOSE.set(seeds.end - seeds.start == 1);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(seed, &noise, &mut tally)));
        assert!(outcome.is_ok(), "repeat this with WEFT_SEEDS={seed}..{}", seed + 1);
    }
    println!("{tally:#?}");
    assert!(chosen.is_some() || tally.len() == EVENTS, "the runs no longer reach all that they did");
}
