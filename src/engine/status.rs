//! What the engine shows on its status page, and when it writes that.
//!
//! The page is written at each tick of the clock that a poll sees, before a sleep, and after the first few changes in
//! between, since the application may then stop calling. The quick tier never writes it. Each write takes a bounded time.

use std::{collections::VecDeque, time::Duration};

use super::{dispatch::Dispatcher, peers::LinkState};
use crate::{
    base::{
        Address, EndpointKind, PeerId,
        address::ip_octets,
        status::{self, Name, Peer, Summary},
    },
    domain::{Side, StatusPage},
    transport::Transport,
};

/// Changes that are shown at once. One more is earned in each millisecond.
const MOST_CREDIT: u128 = 16;
/// The peers that one write takes of those that have had work, and that one tick takes of all in turn.
const MARKED_PER_WRITE: usize = 32;
const SWEPT_PER_TICK: usize = 8;

#[derive(Default)]
pub struct Status {
    /// `None` until the endpoint is enabled.
    page: Option<Box<(StatusPage, Name)>>,
    tick: Duration,
    credit: u8,
    is_armed: bool,
    /// Whether the page has unexpected messages on it. Without any, a message that meets its receive waits for the tick.
    shows_waiting: bool,
    /// The peers that have had work since they were last written, and by number whether each is among them.
    marked: VecDeque<PeerId>,
    is_marked: Vec<bool>,
    next_swept: usize,
    /// Where the page says that the latest receives are.
    slots: [u64; 2],
}

fn name_of(address: &Address) -> Name {
    let socket = address.socket.filter(|_| address.has_listener());
    let ip = socket.map_or(0, |socket| u128::from_be_bytes(ip_octets(socket.ip())));
    let (host, local, context) = (address.place.host, address.local, address.context.into());
    Name {
        host,
        local,
        context,
        ip: [(ip >> 64) as u64, ip as u64],
        port: socket.map_or(0, |socket| socket.port().into()),
    }
}

fn describe(parts: &Dispatcher, transport: &impl Transport, peer: PeerId) -> Peer {
    let (state, facts) = (&parts.common.peers[peer], transport.facts(peer));
    let (link, error) = match state.link {
        LinkState::None => ("none", 0),
        LinkState::Made => (if facts.is_up { "up" } else { "connecting" }, 0),
        LinkState::Failed(error) => ("failed", error.0 as u64),
    };
    let (unexpected_bytes, is_held_by_us) = parts.receiver.unexpected.budget.account(peer);
    Peer {
        name: name_of(&state.address),
        fi_addr: parts.common.peers.entry(peer).unwrap_or(status::ANY),
        process: facts.process.into(),
        transport: status::number(
            &status::TRANSPORTS,
            if state.link == LinkState::None { "none" } else { facts.transport },
        ),
        link: status::number(&status::LINK_STATES, link),
        error,
        incoming: (parts.transfers.count(peer) + parts.common.outbox.replies(peer).0) as u64,
        unexpected_bytes: unexpected_bytes as u64,
        is_held_by_us: is_held_by_us.into(),
        holds_us: transport.is_held(peer).into(),
        ..parts.transmitter.describe(peer)
    }
}

impl Status {
    pub fn begin(&mut self, page: StatusPage, own: &Address) {
        (self.page, self.credit) = (Some(Box::new((page, name_of(own)))), MOST_CREDIT as u8);
    }

    /// Has the next write show a peer.
    #[inline]
    pub fn mark(&mut self, peer: PeerId) {
        if self.is_marked.get(peer.index()) != Some(&true) {
            self.add_mark(peer);
        }
    }

    #[inline(never)]
    fn add_mark(&mut self, peer: PeerId) {
        self.is_marked.resize(self.is_marked.len().max(peer.index() + 1), false);
        self.is_marked[peer.index()] = true;
        self.marked.push_back(peer);
    }

    /// Follows a full poll.
    #[inline(always)]
    pub fn on_progress(&mut self, parts: &mut Dispatcher, transport: &impl Transport, has_found_work: bool) {
        if transport.last_tick() != self.tick || self.is_armed {
            self.on_tick(parts, transport);
        } else if has_found_work && (self.shows_waiting || !self.marked.is_empty() || parts.receiver.has_unexpected()) {
            self.on_change(parts, transport);
        }
    }

    #[inline(never)]
    fn on_tick(&mut self, parts: &mut Dispatcher, transport: &impl Transport) {
        let (before, tick) = (std::mem::replace(&mut self.tick, transport.last_tick()), transport.last_tick());
        let Some((page, _)) = self.page.as_deref() else { return };
        self.is_armed = false;
        page.note_armed(false);
        if tick <= before {
            return self.on_change(parts, transport);
        }
        page.note_progress(tick);
        self.credit = MOST_CREDIT.min(u128::from(self.credit) + (tick - before).as_millis()) as u8;
        let count = parts.common.peers.ids().len();
        for _ in 0..SWEPT_PER_TICK.min(count) {
            self.next_swept = (self.next_swept + 1) % count;
            self.mark(PeerId(self.next_swept as u32));
        }
        self.write(parts, transport);
    }

    /// Follows a call of the general path that may have left something open.
    #[inline(always)]
    pub fn on_change(&mut self, parts: &mut Dispatcher, transport: &impl Transport) {
        if self.credit > 0 {
            self.credit -= 1;
            self.write(parts, transport);
        }
    }

    /// The same for a receive. The page must not point at a queue that has moved.
    #[inline]
    pub fn on_receive(&mut self, parts: &mut Dispatcher, transport: &impl Transport) {
        self.credit = self.credit.max((parts.receiver.slots() != self.slots).into());
        self.on_change(parts, transport);
    }

    pub fn on_sleep(&mut self, parts: &mut Dispatcher, transport: &impl Transport) {
        self.write(parts, transport);
        self.page.iter().for_each(|page| page.0.note_armed(true));
        self.is_armed = true;
    }

    #[inline(never)]
    pub fn write(&mut self, parts: &mut Dispatcher, transport: &impl Transport) {
        let Some((page, name)) = self.page.as_deref_mut() else { return };
        let report = &mut parts.common.report;
        let transmits = if report.has_receives(Side::Transmit) { 0 } else { report.queue(Side::Transmit).len() };
        let unread_completions = (transmits + report.queue(Side::Receive).len()) as u64;
        let Dispatcher { common, transmitter, receiver, .. } = &*parts;
        let summary = Summary {
            kind: EndpointKind::ALL.iter().position(|&kind| kind == common.config.kind).unwrap_or(0) as u64,
            name: *name,
            peers: common.peers.ids().len() as u64,
            open: transmitter.len() as u64,
            unread_completions,
            limits: common.ceilings.reached().into(),
            messages: std::array::from_fn(|path| common.stats.path(path).0),
            bytes: std::array::from_fn(|path| common.stats.path(path).1),
            classes: [0, 1].map(|class| receiver.describe(class)),
        };
        (self.slots, self.shows_waiting) = (receiver.slots(), receiver.has_unexpected());
        let count = self.marked.len().min(MARKED_PER_WRITE);
        let peers = (0..count).filter_map(|_| {
            let peer = self.marked.pop_front()?;
            let shown = describe(parts, transport, peer);
            // What is open may end within a poll, with no further mark.
            self.is_marked[peer.index()] = shown.open + shown.incoming > 0;
            self.marked.extend(self.is_marked[peer.index()].then_some(peer));
            Some((peer.index(), shown))
        });
        // The peers that the summary names have to be there.
        let named = summary.classes.iter().flat_map(|class| {
            let posted = class.oldest_posted.iter().take(class.posted as usize).map(|it| it.peer);
            posted.chain(class.oldest_unexpected.iter().take(class.unexpected as usize).map(|it| it.peer))
        });
        let mut last = status::ANY;
        let named = named.filter(|&peer| peer != status::ANY && std::mem::replace(&mut last, peer) != peer);
        page.write(
            &summary,
            peers.chain(named.map(|peer| (peer as usize, describe(parts, transport, PeerId(peer as u32))))),
        );
    }
}
