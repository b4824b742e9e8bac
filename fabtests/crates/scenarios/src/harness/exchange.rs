//! The steps that most scenarios are made of.

use std::sync::Arc;
use std::time::Duration;

use super::wait::poll_for;
use super::{Config, Node, Op, Peer, SETTINGS, until};
use crate::fabric::*;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// Above the threshold of every transport, so a send waits for its receive.
pub const LARGE: usize = MIB + 1;
/// A size well inside each data path's range.
pub const SAMPLE_SIZES: [usize; 7] = [0, 8, 700, 4000, 20_000, 300_000, 3 * MIB + 1];
/// The tag of the traffic that `deliver` and `deliver_back` make.
const DELIVERY: u64 = 0xD311 << 32;

/// Every size at which a provider may change its path, with both neighbours, and 8 MiB.
pub fn all_sizes() -> Vec<usize> {
    let edges = (0..=20).map(|power| 1 << power).chain([40, 960]);
    let mut sizes: Vec<usize> = edges.flat_map(|edge| [edge - 1, edge, edge + 1]).chain([8 * MIB]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// A size for each number: mostly small, and now and then as large as `1 << bits`.
pub fn mixed_size(number: u64, bits: u32) -> usize {
    let mut random = fastrand::Rng::with_seed(number);
    let limit = 1 << random.u32(..=bits);
    random.usize(..=limit)
}

/// `len` cut into `count` unequal pieces.
pub fn cut(len: usize, count: usize) -> Vec<usize> {
    let mut edges: Vec<usize> = (1..count).map(|_| fastrand::usize(..=len)).chain([0, len]).collect();
    edges.sort_unstable();
    edges.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

/// A node in this process and a peer in another.
pub fn pair(config: Config) -> (Arc<Node>, Peer) {
    let node = Node::open(config);
    let peer = Peer::of(&node, config);
    (node, peer)
}

/// A pair that has talked in both directions.
pub fn connected_pair(config: Config) -> (Arc<Node>, Peer) {
    let (node, peer) = pair(config);
    converse(&node, &peer, 1);
    (node, peer)
}

impl Node {
    pub fn send(&self, request: Request, len: usize, seed: u64) -> Op {
        self.post(request, Transfer::Send(&[Buffer::payload(len, seed)]))
    }

    pub fn receive(&self, request: Request, len: usize) -> Op {
        self.post(request, Transfer::Receive(&[Buffer::blank(len)]))
    }

    /// Receives one message, which has to be this payload.
    pub fn expect(&self, request: Request, len: usize, seed: u64) -> Entry {
        self.wait(self.receive(request, len)).holds(len, seed).entry
    }

    pub fn write(&self, request: Request, window: Window, seed: u64) -> Op {
        self.post(request, Transfer::Write(&[Buffer::payload(window.len, seed)], &[window]))
    }

    pub fn read(&self, request: Request, window: Window) -> Op {
        self.post(request, Transfer::Read(&[Buffer::blank(window.len)], &[window]))
    }

    /// Adds to a 64-bit number. If `fetch`, the operation's first buffer gets the number from before.
    pub fn offer_add(&self, request: Request, window: Window, amount: u64, fetch: bool) -> Result<Op> {
        let result = if fetch { vec![Buffer::blank(8)] } else { Vec::new() };
        let atomic = Atomic {
            datatype: sys::fi_datatype_FI_UINT64,
            size: 8,
            op: sys::fi_op_FI_SUM,
            operand: &[Buffer::of(&amount.to_ne_bytes())],
            compare: &[],
            result: &result,
            target: &[window.part(0, 8)],
        };
        self.offer(request, Transfer::Atomic(atomic))
    }

    pub fn fetch_add(&self, request: Request, window: Window, amount: u64) -> u64 {
        self.finish(self.offer_add(request, window, amount, true).unwrap()).buffers[0].word()
    }

    /// Waits until a tagged message is there, and leaves it there.
    pub fn await_arrival(&self, request: Request) -> Entry {
        until("a message to peek at", || self.peek(request))
    }

    pub fn peek(&self, request: Request) -> Option<Entry> {
        let peek = self.wait(self.post(request.flags(FI_PEEK), Transfer::Receive(&[])));
        (peek.error != Some(FI_ENOMSG)).then(|| peek.ok().entry)
    }

    /// Posts until `-FI_EAGAIN` has been the answer for `quiet` milliseconds. Returns what was accepted.
    pub fn fill(&self, quiet: u64, mut post: impl FnMut(u64) -> Result<Op>) -> Vec<Op> {
        let mut accepted = Vec::new();
        let mut attempt = || match post(accepted.len() as u64) {
            Err(FI_EAGAIN) => false,
            result => {
                accepted.push(result.expect("filling"));
                assert!(accepted.len() < 4_000_000, "the provider never pushes back");
                true
            }
        };
        while poll_for(Duration::from_millis(quiet) * SETTINGS.slowness, &mut attempt) {}
        accepted
    }

    /// Sends to a peer that has gone until that is refused, and returns the error. Each send has to end.
    pub fn await_refusal(&self, peer: Address) -> Errno {
        until("a send to be refused", || {
            self.offer(with(peer), Transfer::Send(&[Buffer::blank(1)])).map(|op| self.wait(op)).err()
        })
    }

    /// Sends messages of mixed sizes, a few at a time, with their numbers as tags.
    pub fn send_stream(&self, to: Address, numbers: std::ops::Range<u64>, bits: u32) {
        let mut window = std::collections::VecDeque::new();
        for number in numbers {
            window.push_back(self.send(with(to).tag(number), mixed_size(number, bits), number));
            if window.len() > 16 {
                self.finish(window.pop_front().unwrap());
            }
        }
        window.into_iter().for_each(|op| drop(self.finish(op)));
    }

    /// Receives what `send_stream` sends, whatever its tag, so that any change of order shows.
    pub fn expect_stream(&self, from: Address, numbers: std::ops::Range<u64>, bits: u32) {
        for number in numbers {
            assert_eq!(self.expect(with(from).any_tag(), mixed_size(number, bits), number).tag, number);
        }
    }
}

/// One checked message from the node to the peer.
pub fn deliver(node: &Node, peer: &Peer, len: usize) {
    let seed = fastrand::u64(..);
    let receive = peer.run(move |peer| peer.receive(with(ANYONE).tag(DELIVERY ^ seed), len));
    node.finish(node.send(with(peer.at).tag(DELIVERY ^ seed), len, seed));
    peer.run(move |peer| drop(peer.wait(receive).holds(len, seed)));
}

pub fn deliver_back(node: &Node, peer: &Peer, len: usize) {
    let (seed, home) = (fastrand::u64(..), peer.home);
    let receive = node.receive(with(ANYONE).tag(DELIVERY ^ seed), len);
    peer.run(move |peer| drop(peer.finish(peer.send(with(home).tag(DELIVERY ^ seed), len, seed))));
    node.wait(receive).holds(len, seed);
}

pub fn converse(node: &Node, peer: &Peer, len: usize) {
    deliver(node, peer, len);
    deliver_back(node, peer, len);
}

/// Writes to the peer, checks its memory, and reads the same back.
pub fn write_and_read(node: &Node, peer: &Peer, len: usize) {
    let (seed, whole) = (fastrand::u64(..), peer.run(move |peer| peer.expose(Buffer::blank(len + 2))));
    let window = whole.part(1, len);
    node.finish(node.write(with(peer.at).flags(FI_DELIVERY_COMPLETE), window, seed));
    peer.run(move |peer| peer.exposed(window).assert_holds(seed));
    node.finish(node.read(with(peer.at), window)).memory().assert_holds(seed);
    peer.run(move |peer| {
        let memory = peer.withdraw(whole);
        assert!(memory.part(0, 1).is_blank() && memory.rest(len + 1).is_blank(), "a write went too far");
    });
}

/// Messages both ways, writes and reads, at a size for each path.
pub fn exercise(node: &Node, peer: &Peer) {
    for len in SAMPLE_SIZES {
        println!("{len} bytes");
        converse(node, peer, len);
        write_and_read(node, peer, len);
    }
}
