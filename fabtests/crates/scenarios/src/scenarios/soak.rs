//! The soak: eight processes send, write, read and add among themselves, while they are killed, paused and restarted.
//!
//! Every payload is checked, and so is the order of messages. An error is allowed only on an operation whose peer
//! has been killed. At the end each living pair has received exactly what it sent.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![eight_processes_survive_kills_pauses_and_restarts: local]
}

const SLOTS: usize = 8;
const BITS: u32 = 20;
/// Each sender's part of a region: its counter, and room for its writes.
const LANE: usize = 8 + (1 << BITS);

/// One life of one slot.
#[derive(Clone, Copy)]
struct Member {
    id: u64,
    slot: usize,
    name: Name,
    region: Window,
}

/// A message's tag is also the seed of its size and its payload.
fn tag(from: u64, to: u64, number: u64) -> u64 {
    from << 48 | to << 32 | number
}

enum Step {
    Send,
    /// A read of the same bytes follows it.
    Write(Window, u64),
    Read(u64),
    Add,
}

struct Contact {
    member: Member,
    at: Address,
    sent: u64,
    /// What the next addition has to find.
    sum: Option<u64>,
    open: Vec<(Op, Step, Instant)>,
}

struct Worker {
    node: Arc<Node>,
    own: Member,
    contacts: HashMap<u64, Contact>,
    doomed: HashSet<u64>,
    receives: VecDeque<(Op, Buffer)>,
    /// The number of messages from each member.
    received: HashMap<u64, u64>,
    posting: bool,
    operations: u64,
}

impl Contact {
    /// Starts an operation. Only one at a time uses the lane.
    fn post(&mut self, node: &Node, own: Member) -> Result<()> {
        let (request, lane) = (with(self.at), self.member.region.part(own.slot * LANE, LANE));
        let lane_is_free = self.open.iter().all(|(_, step, _)| matches!(step, Step::Send));
        let (op, step) = match fastrand::u8(..8) {
            0 | 1 if lane_is_free => {
                let seed = fastrand::u64(..);
                let (window, payload) =
                    (lane.part(8, mixed_size(seed, BITS)), Buffer::payload(mixed_size(seed, BITS), seed));
                let write = node.try_post(request.flags(FI_DELIVERY_COMPLETE), Transfer::Write(&[payload], &[window]));
                (write?, Step::Write(window, seed))
            }
            2 if lane_is_free => (node.offer_add(request, lane, 1, true)?, Step::Add),
            _ => {
                let tag = tag(own.id, self.member.id, self.sent);
                let level = fastrand::choice([0, 0, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE]).unwrap();
                let payload = [Buffer::payload(mixed_size(tag, BITS), tag)];
                let send = node.try_post(request.tag(tag).flags(level), Transfer::Send(&payload))?;
                self.sent += 1;
                (send, Step::Send)
            }
        };
        self.open.push((op, step, Instant::now()));
        Ok(())
    }

    /// Checks the operations that have ended, and gives their count or the first error.
    fn reap(&mut self, node: &Node) -> Result<u64> {
        let mut outcome = Ok(0);
        for (op, step, started) in std::mem::take(&mut self.open) {
            let Some(done) = node.take(op) else {
                assert!(started.elapsed() < Duration::from_secs(60) * SETTINGS.slowness, "an operation hangs");
                self.open.push((op, step, started));
                continue;
            };
            let checked = done.error.map_or_else(|| self.check(node, step, &done), Err);
            outcome = outcome.and_then(|count| checked.map(|()| count + 1));
        }
        outcome
    }

    fn check(&mut self, node: &Node, step: Step, done: &Done) -> Result<()> {
        match step {
            Step::Send => {}
            Step::Write(window, seed) => {
                let read = node.offer(with(self.at), Transfer::Read(&[Buffer::blank(window.len)], &[window]))?;
                self.open.push((read, Step::Read(seed), Instant::now()));
            }
            Step::Read(seed) => done.memory().assert_holds(seed),
            Step::Add => {
                let found = done.buffers[0].word();
                assert!(self.sum.replace(found.wrapping_add(1)).is_none_or(|sum| sum == found), "an addition was lost");
            }
        }
        Ok(())
    }
}

impl Worker {
    fn post_receive(&mut self, room: Buffer) {
        let op = self.node.post(with(ANYONE).any_tag(), Transfer::Receive(std::slice::from_ref(&room)));
        self.receives.push_back((op, room));
    }

    fn step(&mut self) {
        self.node.poll();
        // Receives are looked at in the order of posting, which is the order of matching.
        while let Some(done) = self.node.take(self.receives[0].0) {
            let (from, room) = (done.tag >> 48, self.receives.pop_front().unwrap().1);
            if done.error.is_some() {
                assert!(self.doomed.contains(&from), "{:?}", done.entry);
            } else {
                assert_eq!(done.len, mixed_size(done.tag, BITS));
                room.part(0, done.len).assert_holds(done.tag);
            }
            let next = self.received.entry(from).or_default();
            assert_eq!(done.tag, tag(from, self.own.id, *next), "a message is out of order, or meant for another");
            *next += 1;
            self.post_receive(room);
        }
        let turn = fastrand::usize(..SLOTS);
        for contact in self.contacts.values_mut() {
            let mut outcome = contact.reap(&self.node).map(|count| self.operations += count);
            if self.posting && contact.member.slot == turn && contact.open.len() < 6 {
                outcome = outcome.and(contact.post(&self.node, self.own));
            }
            let is_allowed = matches!(outcome, Ok(()) | Err(FI_EAGAIN)) || self.doomed.contains(&contact.member.id);
            assert!(is_allowed, "{outcome:?} from a peer that lives");
        }
    }

    /// Ends all that we have with a dead member, so that nothing is left for the next owner of its name.
    fn retire(&mut self, id: u64) {
        let contact = self.contacts.remove(&id).unwrap();
        self.node.finish(self.node.flush(contact.at, Flush::Cancel));
        contact.open.iter().for_each(|(op, ..)| assert!(self.node.take(*op).is_some()));
        self.node.remove(contact.at);
    }
}

impl Progress for Mutex<Worker> {
    fn progress(&self) {
        // It is locked if this wait is one of its own.
        if let Some(mut worker) = self.try_lock() {
            worker.step();
        }
    }
}

thread_local! {
    static WORKER: RefCell<Option<Arc<Mutex<Worker>>>> = const { RefCell::new(None) };
}

fn worker<R>(job: impl FnOnce(&mut Worker) -> R) -> R {
    WORKER.with_borrow(|worker| job(&mut worker.as_ref().unwrap().lock()))
}

fn become_worker(node: &Arc<Node>, id: u64, slot: usize) -> Member {
    fastrand::seed(SETTINGS.seed << 16 | id);
    let own = Member { id, slot, name: node.name(), region: node.expose(Buffer::blank(SLOTS * LANE)) };
    let (contacts, doomed, receives, received) = Default::default();
    let mut worker =
        Worker { node: node.clone(), own, contacts, doomed, receives, received, posting: true, operations: 0 };
    (0..8).for_each(|_| worker.post_receive(Buffer::blank(1 << BITS)));
    let worker = Arc::new(Mutex::new(worker));
    watch(Arc::<Mutex<Worker>>::downgrade(&worker));
    WORKER.set(Some(worker));
    own
}

fn introduce(peer: &Peer, member: Member) {
    peer.run(move |node| {
        let contact = Contact { member, at: node.insert(member.name), sent: 0, sum: None, open: Vec::new() };
        worker(|worker| _ = worker.contacts.insert(member.id, contact));
    });
}

/// Starts the next life of a slot, under the slot's name.
fn start(team: &mut Vec<(Peer, Member)>, id: u64, slot: usize) {
    let (peer, port) = (Peer::spawn(), Config::named().port.map(|port| port + slot as u16));
    peer.run_bare(move || set_parameter("disable_cma", id.is_multiple_of(4)));
    peer.open(Config { port, ..if id.is_multiple_of(3) { Config::automatic() } else { Config::default() } });
    let member = peer.run(move |node| become_worker(node, id, slot));
    for (other, other_member) in team.iter() {
        introduce(other, member);
        introduce(&peer, *other_member);
    }
    introduce(&peer, member);
    team.push((peer, member));
}

fn eight_processes_survive_kills_pauses_and_restarts() {
    let (mut team, started) = (Vec::new(), Instant::now());
    (0..SLOTS).for_each(|slot| start(&mut team, slot as u64, slot));
    let (mut kills, mut pauses, mut operations) = (0, 0, 0);
    let nap = |most| std::thread::sleep(Duration::from_millis(fastrand::u64(..most)));
    while started.elapsed() < SETTINGS.soak || kills == 0 || pauses == 0 {
        nap(400);
        let index = fastrand::usize(..SLOTS);
        if fastrand::bool() {
            team[index].0.pause();
            nap(300);
            team[index].0.resume();
            pauses += 1;
            continue;
        }
        let (victim, Member { id, slot, .. }) = team.swap_remove(index);
        team.iter().for_each(|(peer, _)| peer.run(move |_| worker(|worker| _ = worker.doomed.insert(id))));
        operations += victim.run(|_| worker(|worker| worker.operations));
        nap(10);
        victim.kill();
        nap(30);
        team.iter().for_each(|(peer, _)| peer.run(move |_| worker(|worker| worker.retire(id))));
        start(&mut team, SLOTS as u64 + kills, slot);
        kills += 1;
    }

    team.iter().for_each(|(peer, _)| peer.run(|_| worker(|worker| worker.posting = false)));
    for (sender, Member { id: from, .. }) in &team {
        let is_quiet = |worker: &mut Worker| worker.contacts.values().all(|contact| contact.open.is_empty());
        sender.run(move |_| until("every operation to end", || worker(is_quiet).then_some(())));
        for &(ref receiver, Member { id: to, .. }) in &team {
            let (from, sent) = (*from, sender.run(move |_| worker(|worker| worker.contacts[&to].sent)));
            let has_all = move |worker: &mut Worker| worker.received.get(&from).copied().unwrap_or(0) == sent;
            receiver.run(move |_| until("every message", || worker(has_all).then_some(())));
        }
    }
    for (peer, _) in &team {
        operations += peer.run(|_| {
            let usage = host::Usage::now();
            assert!(usage.descriptors < 64 && usage.mappings < 80 && usage.heap < 320 * MIB, "{usage:?}");
            WORKER.take().unwrap().lock().operations
        });
    }
    println!("{}{operations} operations, {kills} kills and {pauses} pauses in {:.0?}", host::REPORT, started.elapsed());
}
