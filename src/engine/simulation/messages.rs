//! Messages: each is received once and intact, in order, and multi-recv buffers add up.
//!
//! A message carries its number in the top half of its tag, which all receives ignore, or as remote data.

use super::{
    RECEIVE, World,
    network::{NODES, bytes},
    node::{Entry, POISON},
    operations::Operation,
    requests::{SimReceive, SimTransmit},
    sharing::Sharing,
};
use crate::{
    base::{
        Error, Flags,
        limits::{DEFAULT_MIN_MULTI_RECV, INJECT_SIZE},
    },
    domain::NO_ADDRESS,
    mem::Loan,
};

const NUMBER: u64 = u64::MAX << 32;
const LONGEST: usize = 5 * INJECT_SIZE;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum State {
    Posted,
    /// A peek has reserved this message.
    Claiming(usize),
    Ended,
    Dropped,
}

pub struct Posting {
    node: usize,
    /// The nodes whose messages it can take.
    takers: [bool; NODES],
    request: SimReceive,
    state: State,
    cancelled: bool,
    /// For multi-recv, the offset and the length of each message's part.
    parts: Vec<(usize, usize)>,
}

impl Posting {
    fn has(&self, flags: Flags) -> bool {
        self.request.flags.contains(flags)
    }

    fn matches(&self, message: &Operation) -> bool {
        let SimReceive { source, tag, ignore, .. } = self.request;
        self.takers[message.to]
            && message.has(Flags::TAGGED) == self.has(Flags::TAGGED)
            && message.access.is_none()
            && (source == NO_ADDRESS || source == message.from as u64)
            && (tag ^ message.request.envelope.tag) & !ignore == 0
    }
}

impl World<'_> {
    fn length(&mut self) -> usize {
        match self.rng.u8(..8) {
            0 => self.rng.usize(..2),
            1 => self.rng.usize(INJECT_SIZE - 1..=INJECT_SIZE + 1),
            2..5 => self.rng.usize(..300),
            _ => self.rng.usize(..LONGEST),
        }
    }

    pub(super) fn send(&mut self, from: usize, to: usize) {
        let (len, tagged) = (self.length(), self.rng.u8(..3) > 0);
        let mut flags = Flags::SEND | if tagged { Flags::TAGGED } else { Flags::MSG };
        flags.set(Flags::REMOTE_CQ_DATA, !tagged || self.rng.bool());
        let mut envelope = self.envelope(to, flags, len);
        envelope.tag = if tagged { envelope.data << 32 | self.rng.u64(..4) } else { 0 };
        let request = SimTransmit { envelope, buffer: self.filled(len), ..SimTransmit::default() };
        self.post(from, request, None);
    }

    fn request(&mut self, from: usize, flags: Flags, buffer: Loan) -> SimReceive {
        let tagged = flags.contains(Flags::TAGGED);
        let (tag, ignore) = if tagged { (self.rng.u64(..4), NUMBER | self.rng.u64(..4)) } else { (0, 0) };
        let source = if self.rng.bool() { from as u64 } else { NO_ADDRESS };
        let context = RECEIVE | self.receives.len() as u64;
        SimReceive { source, context, flags: flags | Flags::REPORTABLE, tag, ignore, buffer }
    }

    fn post_receive(&mut self, node: usize, request: SimReceive) {
        let takers = std::array::from_fn(|other| self.owner(other) == self.owner(node));
        let posting = Posting {
            node,
            takers,
            request: request.clone(),
            state: State::Posted,
            cancelled: false,
            parts: Vec::new(),
        };
        match self.receives.get_mut(request.context as u32 as usize) {
            Some(peek) => *peek = posting,
            None => self.receives.push(posting),
        }
        trace!("    {:x} {:?} of {} from {:x}", request.context, request.flags, request.buffer.len(), request.source);
        self.receive_at(node, &request);
        self.collect(node);
    }

    pub(super) fn receive(&mut self, node: usize, from: usize) {
        let mut flags = if self.rng.u8(..3) > 0 { Flags::TAGGED } else { Flags::MSG };
        // Two queues do not say which of their entries came first, which the checks of a release need.
        flags.set(Flags::MULTI_RECV, self.rng.u8(..6) == 0 && self.sharing != Sharing::Pair);
        let len = if self.rng.u8(..4) == 0 { self.length() } else { LONGEST };
        let buffer = match flags.contains(Flags::MULTI_RECV) {
            true => self.arena.take(len * 2),
            false => self.arena.scatter(&mut self.rng, len),
        };
        let request = self.request(from, flags, buffer);
        self.post_receive(node, request);
    }

    pub(super) fn peek(&mut self, node: usize, from: usize) {
        if self.rng.bool() || !self.claim(node) {
            let also = [Flags::empty(), Flags::CLAIM, Flags::CLAIM, Flags::DISCARD][self.rng.usize(..4)];
            let request = self.request(from, Flags::TAGGED | Flags::PEEK | also, Loan::default());
            self.post_receive(node, request);
            assert_ne!(self.receives.last().unwrap().state, State::Posted, "a peek waits");
        }
    }

    /// Receives or discards a message that a peek has reserved, if there is one.
    fn claim(&mut self, node: usize) -> bool {
        let mut claims = self.receives.iter().filter(|receive| receive.node == node);
        let Some((request, number)) = claims.find_map(|receive| match receive.state {
            State::Claiming(number) => Some((receive.request.clone(), number)),
            _ => None,
        }) else {
            return false;
        };
        self.operations[number].taken = None;
        let mut flags = request.flags - Flags::PEEK;
        flags.set(Flags::DISCARD, self.rng.u8(..4) == 0);
        let buffer = self.arena.take(LONGEST);
        self.post_receive(node, SimReceive { flags, buffer, ..request });
        self.note("claimed");
        true
    }

    pub(super) fn cancel_receive(&mut self, node: usize) {
        let waits = |receive: &&mut Posting| receive.node == node && receive.state == State::Posted;
        if let Some(receive) = self.receives.iter_mut().filter(waits).nth(self.rng.usize(..4)) {
            receive.cancelled = true;
            let context = receive.request.context;
            self.cancel_at(node, context);
        }
    }

    pub(super) fn on_received(&mut self, number: usize, entry @ (completion, outcome, _): Entry) {
        let receive = &mut self.receives[number];
        assert_eq!(receive.state, State::Posted, "receive {number:x} has ended twice");
        let is_multi = receive.has(Flags::MULTI_RECV);
        if !is_multi || completion.flags.contains(Flags::MULTI_RECV) {
            receive.state = State::Ended;
        }
        match outcome {
            Err(Error::FI_ENOMSG) => assert!(receive.has(Flags::PEEK)),
            _ if completion.source != NO_ADDRESS => self.on_message(number, entry),
            Ok(()) => assert!(is_multi),
            Err(error) => assert!(error == Error::FI_ECANCELED && receive.cancelled),
        }
        let Posting { state, cancelled, request: SimReceive { ref buffer, .. }, ref mut parts, .. } =
            self.receives[number];
        let buffer = buffer.clone();
        if state != State::Ended {
            return;
        }
        if is_multi {
            parts.sort_unstable();
            let used = parts.iter().fold(0, |end, &(offset, len)| {
                assert!(offset == end && (end == 0 || buffer.len() - end >= DEFAULT_MIN_MULTI_RECV));
                end + len
            });
            assert!(cancelled || buffer.len() - used < DEFAULT_MIN_MULTI_RECV, "an early release");
            self.note("released");
        }
        self.returned.push(buffer);
    }

    fn on_message(&mut self, taker: usize, (completion, outcome, overflow): Entry) {
        let receive = &self.receives[taker];
        let number = if receive.has(Flags::TAGGED) { completion.tag >> 32 } else { completion.data } as usize;
        let (message, whole) = (&self.operations[number], receive.request.buffer.clone());
        trace!("      which is message {number:x}");
        if message.access.is_some() {
            // Its own receive has gone with the name's last owner, before there was a link for it to begin on.
            assert!(self.nodes[message.to].born >= message.posted && self.network.borrow().retirements > 0);
            return super::node::poison(&whole);
        }
        assert!(receive.matches(message) && completion.source == message.from as u64);
        assert_eq!(message.taken, None, "{number:x} is received twice");
        assert_eq!(completion.flags.contains(Flags::REMOTE_CQ_DATA), message.has(Flags::REMOTE_CQ_DATA));
        assert!(!message.has(Flags::REMOTE_CQ_DATA) || completion.data == number as u64);
        let len = message.request.len();
        if receive.has(Flags::PEEK) || receive.has(Flags::DISCARD) {
            assert_eq!((outcome, completion.len), (Ok(()), len));
            if receive.has(Flags::CLAIM) || receive.has(Flags::DISCARD) {
                self.operations[number].taken = Some((taker, 0));
            }
            if receive.has(Flags::PEEK | Flags::CLAIM) {
                self.receives[taker].state = State::Claiming(number);
            }
            return self.note("peeked");
        }

        let offset = completion.buffer - whole.address();
        let part = whole.slice(offset, len);
        if matches!(outcome, Ok(()) | Err(Error::FI_ETRUNC)) {
            assert_eq!((completion.len, overflow, outcome.is_ok()), (part.len(), len - part.len(), overflow == 0));
            assert!(bytes(&part) == self.payload(number, part.len()), "{number:x} is damaged");
            if self.check_writes_before(number) {
                self.note("visible before a message");
            }
            self.note(if overflow == 0 { "received" } else { "truncated" });
        } else {
            assert!(self.troubled && matches!(outcome, Err(Error::FI_ECANCELED | Error::FI_ECONNRESET)));
            self.cut_short.push(number);
            self.note("receive failed");
        }
        part.target().unwrap().write(0, vec![POISON; part.len()].as_slice().into());
        self.operations[number].taken = Some((taker, offset));
        self.receives[taker].parts.push((offset, part.len()));
    }

    pub(super) fn drop_receives(&mut self, node: usize) {
        for receive in self.receives.iter_mut().filter(|receive| receive.node == node && receive.state != State::Ended)
        {
            receive.state = State::Dropped;
        }
    }

    /// Sees that each node waits for any message of each kind, and says whether it had to post for that.
    pub(super) fn receive_the_rest(&mut self) -> bool {
        let mut posted = false;
        for (node, flags) in (0..NODES).flat_map(|node| [(node, Flags::MSG), (node, Flags::TAGGED)]) {
            posted |= self.claim(node);
            let takes_all = |receive: &Posting| {
                let SimReceive { source, ignore, .. } = receive.request;
                (receive.node, receive.state, source, ignore) == (node, State::Posted, NO_ADDRESS, u64::MAX)
                    && receive.has(flags)
            };
            if !self.receives.iter().any(takes_all) {
                let buffer = self.arena.take(LONGEST);
                let request = SimReceive { source: NO_ADDRESS, ignore: u64::MAX, ..self.request(0, flags, buffer) };
                self.post_receive(node, request);
                posted = true;
            }
        }
        posted
    }

    pub(super) fn check_messages(&mut self) {
        for (number, message) in self.operations.iter().enumerate().filter(|(_, other)| other.access.is_none()) {
            let whole = message.taken.is_some() && !self.cut_short.contains(&number);
            assert!(whole || !self.is_sure(message), "{number:x} is lost");
            assert!(!whole || !message.was_withdrawn(), "{number:x} is both cancelled and received");
            let Some(place @ (taker, _)) = message.taken else { continue };
            for (index, earlier) in self.before(number).filter(|(_, other)| self.receives[taker].matches(other)) {
                assert!(earlier.taken <= Some(place), "{number:x} has passed {index:x}");
            }
            let passed = |receive: &Posting| receive.state == State::Posted && receive.matches(message);
            assert!(!self.receives[..taker].iter().any(passed), "{number:x} has passed over a receive");
        }
        for number in 0..self.receives.len() {
            let receive = &mut self.receives[number];
            if receive.state == State::Posted {
                receive.cancelled = true;
                let (node, context) = (receive.node, receive.request.context);
                self.cancel_at(node, context);
                self.collect(node);
                assert_eq!(self.receives[number].state, State::Ended, "receive {number:x} never ends");
            }
        }
    }
}
