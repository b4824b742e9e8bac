//! Two peers that make a link by request, acceptance and confirmation, over a network that delays and reorders.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::{Backoff, Crossing, DialAction, DialEvent, Dialler, LinkStage};
use crate::{base::Error, transport::Dial};

const SEEDS: u64 = 3000;
/// Times are in milliseconds.
const TIMEOUT: u64 = 1000;
const LONGEST_DELAY: u64 = 20;
const NEVER: u64 = 1000 * TIMEOUT;
const BACKOFF: Backoff = Backoff { pause: time(2), longest: time(64) };

const fn time(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A connection is named by the peer that asked for it, and that peer's count of its connections.
type ConnectionName = (usize, u32);

/// What happens to a peer.
#[derive(Clone, Copy)]
enum Arrival {
    /// Its application wants the link.
    Connect(Dial),
    /// Its request is ready to leave.
    Prepared(ConnectionName),
    /// So is its probe.
    ProbePrepared,
    Request(ConnectionName),
    /// With the sender's count of connections.
    Acceptance(ConnectionName, u32),
    Confirmation(ConnectionName),
    Ended(ConnectionName, DialEvent),
    Probe,
    ProbeAnswer,
}

struct SimulatedPeer {
    listens_from: u64,
    /// Until then its process is stopped, and only its kernel answers.
    runs_from: u64,
    /// From then on its host answers nothing.
    dies_at: u64,
    /// Its application makes progress only at multiples of this.
    polls_every: u64,
    /// How many of its queries for a route are yet to fail.
    lost_routes: u32,
    stage: LinkStage,
    connection: Option<ConnectionName>,
    count: u32,
    /// The other peer's count when it took part in our connection.
    their_count: u32,
    dialler: Option<Dialler>,
    /// When the dial began, or the other host last answered a probe.
    deadline_from: u64,
    first_request: Option<ConnectionName>,
    established: Vec<ConnectionName>,
    failures: Vec<(u64, Error)>,
}

impl Default for SimulatedPeer {
    fn default() -> Self {
        Self {
            listens_from: 0,
            runs_from: 0,
            dies_at: NEVER,
            polls_every: 1,
            lost_routes: 0,
            stage: LinkStage::None,
            connection: None,
            count: 0,
            their_count: 0,
            dialler: None,
            deadline_from: 0,
            first_request: None,
            established: Vec::new(),
            failures: Vec::new(),
        }
    }
}

struct TwoPeers {
    rng: Rng,
    now: u64,
    peers: [SimulatedPeer; 2],
    /// By time, and then in the order of sending.
    arrivals: BTreeMap<(u64, usize), (usize, Arrival)>,
    sent: usize,
    crossings: Vec<Crossing>,
}

impl TwoPeers {
    fn new(seed: u64) -> Self {
        let (peers, arrivals, crossings) = Default::default();
        Self { rng: Rng::with_seed(seed), now: 0, peers, arrivals, sent: 0, crossings }
    }

    fn any_dial(&mut self) -> Dial {
        if self.rng.bool() { Dial::Once } else { Dial::UntilTimeout }
    }

    fn plan(&mut self, at: u64, to: usize, arrival: Arrival) {
        self.sent += 1;
        self.arrivals.insert((at, self.sent), (to, arrival));
    }

    fn send(&mut self, to: usize, arrival: Arrival) {
        let delay = self.rng.u64(1..=LONGEST_DELAY);
        self.plan(self.now + delay, to, arrival);
    }

    fn begin(&mut self, us: usize, dial: Option<Dial>) {
        let peer = &mut self.peers[us];
        if peer.dialler.is_none() {
            peer.dialler = Some(Dialler::new(dial, time(TIMEOUT), BACKOFF, time(self.now)));
            peer.deadline_from = self.now;
        }
    }

    fn attempt(&mut self, us: usize) {
        let peer = &mut self.peers[us];
        assert_eq!(peer.stage, LinkStage::None, "two attempts at once");
        peer.count += 1;
        let name = (us, peer.count);
        (peer.stage, peer.connection) = (LinkStage::Preparing, Some(name));
        self.send(us, Arrival::Prepared(name));
    }

    fn drop_connection(&mut self, us: usize) {
        self.peers[us].stage = LinkStage::None;
        if let Some(name) = self.peers[us].connection.take() {
            self.send(1 - us, Arrival::Ended(name, DialEvent::Failed(Error::FI_ECONNRESET)));
        }
    }

    fn establish(&mut self, us: usize, name: ConnectionName) {
        let peer = &mut self.peers[us];
        (peer.stage, peer.dialler) = (LinkStage::Established, None);
        peer.established.push(name);
    }

    fn tell(&mut self, us: usize, event: DialEvent) {
        let peer = &mut self.peers[us];
        let Some(dialler) = &mut peer.dialler else { return };
        let action = dialler.handle(event, time(self.now));
        if event == DialEvent::HostAnswered {
            peer.deadline_from = self.now;
        }
        let is_in_time = self.now <= peer.deadline_from + TIMEOUT * 3 / 2;
        assert!(is_in_time || peer.polls_every > 1, "a dial has outlived its deadline");
        match action {
            DialAction::Wait => {}
            DialAction::Attempt => self.attempt(us),
            DialAction::ProbeHost => self.send(us, Arrival::ProbePrepared),
            DialAction::GiveUp(error) => {
                peer.dialler = None;
                peer.failures.push((self.now, error));
                self.drop_connection(us);
            }
        }
    }

    fn answer(&mut self, us: usize, name: ConnectionName) {
        let peer = &self.peers[us];
        let crossing = Crossing::decide(peer.stage, us.cmp(&name.0), name.1 < peer.their_count);
        if peer.stage != LinkStage::None {
            self.crossings.push(crossing);
        }
        if crossing == Crossing::KeepOurs {
            return self.send(name.0, Arrival::Ended(name, DialEvent::Failed(Error::FI_ECONNREFUSED)));
        }
        self.drop_connection(us);
        self.begin(us, None);
        let peer = &mut self.peers[us];
        peer.count += 1;
        (peer.stage, peer.connection, peer.their_count) = (LinkStage::Accepted, Some(name), name.1);
        self.send(name.0, Arrival::Acceptance(name, self.peers[us].count));
        self.tell(us, DialEvent::Stepped);
    }

    fn arrive(&mut self, us: usize, arrival: Arrival) {
        let (peer, them) = (&mut self.peers[us], 1 - us);
        match arrival {
            _ if self.now >= peer.dies_at => {}
            Arrival::Probe => self.send(them, Arrival::ProbeAnswer),
            Arrival::Request(name) if self.now < peer.listens_from => {
                self.send(them, Arrival::Ended(name, DialEvent::NobodyListens));
            }
            _ if self.now < peer.runs_from => self.plan(self.peers[us].runs_from, us, arrival),
            _ if !self.now.is_multiple_of(peer.polls_every) => {
                self.plan(self.now.next_multiple_of(self.peers[us].polls_every), us, arrival);
            }
            Arrival::ProbePrepared => {
                self.send(them, Arrival::Probe);
                self.tell(us, DialEvent::ProbeStepped);
            }
            Arrival::Prepared(name) if peer.connection == Some(name) && peer.lost_routes > 0 => {
                (peer.stage, peer.connection, peer.lost_routes) = (LinkStage::None, None, peer.lost_routes - 1);
                let jitter = self.rng.u8(..);
                self.tell(us, DialEvent::NoRoute { jitter });
            }
            Arrival::Connect(dial) if peer.dialler.is_none() && peer.connection.is_none() => {
                self.begin(us, Some(dial));
                self.attempt(us);
            }
            Arrival::ProbeAnswer => self.tell(us, DialEvent::HostAnswered),
            Arrival::Request(name) => self.answer(us, name),
            Arrival::Prepared(name) if peer.connection == Some(name) => {
                peer.stage = LinkStage::Requested;
                peer.first_request.get_or_insert(name);
                self.send(them, Arrival::Request(name));
                self.tell(us, DialEvent::Stepped);
            }
            Arrival::Acceptance(name, count) if peer.connection == Some(name) => {
                peer.their_count = count;
                self.establish(us, name);
                self.send(them, Arrival::Confirmation(name));
            }
            // It was given up meanwhile.
            Arrival::Acceptance(name, _) => {
                self.send(them, Arrival::Ended(name, DialEvent::Failed(Error::FI_ECONNRESET)));
            }
            Arrival::Confirmation(name) if peer.connection == Some(name) => self.establish(us, name),
            Arrival::Ended(name, event) if peer.connection == Some(name) => {
                (peer.stage, peer.connection) = (LinkStage::None, None);
                self.tell(us, event);
            }
            _ => {}
        }
    }

    /// Runs until nothing is on its way and no living peer dials. A peer wakes only when its dialler has asked for that.
    fn run(&mut self) {
        for _ in 0..10_000 {
            let timeout = |us: usize| {
                let due = self.peers[us].dialler?.next_timeout().as_nanos().div_ceil(1_000_000) as u64;
                let due = due.next_multiple_of(self.peers[us].polls_every);
                (due < self.peers[us].dies_at).then_some((due, us))
            };
            let arrival = self.arrivals.first_key_value().map(|(&(at, _), _)| at);
            match (0..2).filter_map(timeout).min() {
                Some((due, us)) if arrival.is_none_or(|at| due < at) => {
                    self.now = due;
                    self.tell(us, DialEvent::Timeout(self.peers[us].stage));
                }
                _ => {
                    let Some(((at, _), (to, arrival))) = self.arrivals.pop_first() else { return };
                    self.now = at;
                    self.arrive(to, arrival);
                }
            }
        }
        panic!("a dial never ends");
    }

    fn has_one_link(&self) -> bool {
        let [first, second] = &self.peers;
        let is_sound = |peer: &SimulatedPeer| peer.stage == LinkStage::Established && peer.failures.is_empty();
        is_sound(first) && is_sound(second) && first.established.len() == 1 && first.established == second.established
    }
}

#[test]
fn exactly_one_link_survives_a_crossing() {
    let mut crossings = Vec::new();
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        for us in 0..2 {
            let (at, dial) = (run.rng.u64(..2 * LONGEST_DELAY), run.any_dial());
            run.plan(at, us, Arrival::Connect(dial));
        }
        run.run();
        assert!(run.has_one_link(), "seed {seed}");
        let winner = run.peers[1].first_request.or(run.peers[0].first_request);
        assert_eq!(run.peers[0].connection, winner, "seed {seed}: the higher rank's first request has to win");
        crossings.extend(run.crossings);
    }
    assert!(crossings.contains(&Crossing::KeepOurs) && crossings.contains(&Crossing::TakeTheirs));
}

#[test]
fn a_peer_that_starts_late_or_is_stopped_for_long_is_reached() {
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        let (us, start) = (run.rng.usize(..2), run.rng.u64(..TIMEOUT * 3 / 4));
        let runs_from = if run.rng.bool() { start } else { run.rng.u64(start..10 * TIMEOUT) };
        (run.peers[1 - us].listens_from, run.peers[1 - us].runs_from) = (start, runs_from);
        run.plan(0, us, Arrival::Connect(Dial::UntilTimeout));
        if run.rng.bool() {
            run.plan(start, 1 - us, Arrival::Connect(Dial::UntilTimeout));
        }
        run.run();
        assert!(run.has_one_link(), "seed {seed}");
    }
}

#[test]
fn a_living_peer_is_reached_however_seldom_both_poll() {
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        let (us, dial) = (run.rng.usize(..2), run.any_dial());
        for peer in &mut run.peers {
            peer.polls_every = run.rng.u64(1..3 * TIMEOUT);
        }
        run.peers[1 - us].runs_from = run.rng.u64(..5 * TIMEOUT);
        run.plan(0, us, Arrival::Connect(dial));
        run.run();
        assert!(run.has_one_link(), "seed {seed}");
    }
}

#[test]
fn an_absent_peer_is_given_up_by_a_program_that_polls_in_bursts() {
    let (timeout, pause) = (Duration::from_secs(9), Duration::from_secs(5));
    let mut dialler = Dialler::new(Some(Dial::UntilTimeout), timeout, BACKOFF, Duration::ZERO);
    let gives_up = |now| {
        let action = match dialler.handle(DialEvent::Timeout(LinkStage::None), now) {
            DialAction::Attempt => dialler.handle(DialEvent::NobodyListens, now),
            action => action,
        };
        matches!(action, DialAction::GiveUp(_))
    };
    assert!((1..5).map(|burst| pause * burst).any(gives_up));
}

#[test]
fn a_lost_route_is_asked_for_again_until_the_deadline() {
    let mut times = std::collections::BTreeSet::new();
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        let (dial, has_route) = (run.any_dial(), run.rng.bool());
        run.peers[0].lost_routes = if has_route { 5 } else { u32::MAX };
        run.plan(0, 0, Arrival::Connect(dial));
        run.run();
        if has_route {
            assert!(run.has_one_link(), "seed {seed}");
            times.insert(run.now);
        } else {
            assert!(matches!(run.peers[0].failures[..], [(TIMEOUT.., Error::FI_EHOSTUNREACH)]), "seed {seed}");
        }
    }
    assert!(times.len() as u64 > 9 * LONGEST_DELAY, "the network's delays alone would not spread them so far");
}

#[test]
fn a_dial_to_nobody_ends_at_once_or_at_its_deadline() {
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        let (dial, has_host) = (run.any_dial(), run.rng.bool());
        (run.peers[1].listens_from, run.peers[1].dies_at) = (NEVER, if has_host { NEVER } else { 0 });
        run.plan(0, 0, Arrival::Connect(dial));
        run.run();
        let [(at, error)] = run.peers[0].failures[..] else { panic!("seed {seed}: not one failure") };
        let is_right = match (has_host, dial) {
            (false, _) => (at, error) == (TIMEOUT, Error::FI_ETIMEDOUT),
            (true, Dial::Once) => at <= 3 * LONGEST_DELAY && error == Error::FI_EHOSTUNREACH,
            (true, Dial::UntilTimeout) => at >= TIMEOUT && error == Error::FI_ECONNREFUSED,
        };
        assert!(is_right, "seed {seed}: {error} at {at}");
    }
}

#[test]
fn a_dial_ends_whenever_its_peer_dies() {
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        let (us, dial) = (run.rng.usize(..2), run.any_dial());
        let span = if run.rng.bool() { 5 * LONGEST_DELAY } else { 3 * TIMEOUT };
        let [runs_from, dies_at, their_dial] = [(); 3].map(|()| run.rng.u64(..span));
        (run.peers[1 - us].runs_from, run.peers[1 - us].dies_at) = (runs_from, dies_at);
        run.plan(0, us, Arrival::Connect(dial));
        run.plan(their_dial, 1 - us, Arrival::Connect(dial));
        run.run();
        let peer = &run.peers[us];
        assert!(peer.dialler.is_none() && peer.established.len() + peer.failures.len() == 1, "seed {seed}");
        assert!(peer.failures.iter().all(|&(at, _)| at <= dies_at + 3 * LONGEST_DELAY + TIMEOUT), "seed {seed}");
    }
}

#[test]
fn a_peer_that_has_dropped_its_link_gets_a_new_one() {
    for seed in 0..SEEDS {
        let mut run = TwoPeers::new(seed);
        let (first, second) = (run.rng.usize(..2), run.rng.usize(..2));
        run.plan(0, first, Arrival::Connect(Dial::Once));
        run.run();
        // The other peer does not hear of that.
        (run.peers[second].stage, run.peers[second].connection) = (LinkStage::None, None);
        run.peers.iter_mut().for_each(|peer| peer.established.clear());
        run.plan(run.now, second, Arrival::Connect(Dial::Once));
        run.run();
        assert!(run.has_one_link() && run.crossings == [Crossing::Restart], "seed {seed}");
    }
}

#[test]
fn a_step_that_the_application_was_away_for_gets_its_time() {
    let mut dialler = Dialler::new(Some(Dial::UntilTimeout), time(TIMEOUT), BACKOFF, time(0));
    assert_eq!(dialler.handle(DialEvent::NobodyListens, time(1)), DialAction::Wait);
    assert_eq!(dialler.handle(DialEvent::Timeout(LinkStage::None), time(9 * TIMEOUT)), DialAction::Attempt);
    let silent = DialEvent::Timeout(LinkStage::Requested);
    assert_eq!(dialler.handle(silent, dialler.next_timeout()), DialAction::ProbeHost);
    assert_eq!(dialler.next_timeout(), time(9 * TIMEOUT + TIMEOUT / 2));
    assert_eq!(dialler.handle(silent, dialler.next_timeout()), DialAction::GiveUp(Error::FI_ECONNREFUSED));
}

#[test]
fn a_shortage_is_waited_out_until_the_deadline_even_by_a_single_dial() {
    let (mut dialler, error) = (Dialler::new(Some(Dial::Once), time(TIMEOUT), BACKOFF, time(0)), Error(libc::EMFILE));
    assert_eq!(dialler.handle(DialEvent::Starved(error), time(TIMEOUT - 1)), DialAction::Wait);
    assert_eq!(dialler.handle(DialEvent::Starved(error), time(TIMEOUT)), DialAction::GiveUp(error));
}
