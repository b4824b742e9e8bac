//! The ways to reach peers. A transport carries ordered records, copies bulk data, reports failures, and has a
//! descriptor to sleep on. It knows nothing of tags, receives or completions.
//!
//! A transport has at most one link for each [`PeerId`]. A link begins with [`Links::connect`] or [`Sink::opened`],
//! and ends with [`Links::disconnect`], [`Sink::closed`] or [`Sink::retired`].

pub mod background;
pub mod connector;
pub mod dialler;
pub mod proof;
mod record;
pub mod routes;
mod schedule;
pub mod shm;
pub mod tcp;
pub mod verbs;

use std::{cell::Cell, sync::Arc, time::Duration};

pub use record::{EXTRA_WORDS, Header, Outgoing, PRIVATE_KINDS, Pace, Record, Urgency};

pub use crate::os::cma::Direction;
use crate::{
    base::{Address, AuthKey, Error, Flags, Path, PeerId, Place, Result, RmaIov, RmaIovs, Settings},
    mem::{Buffer, Loan, View, ViewMut},
    os::poller::Poller,
};

/// What a transport can do. The engine picks each operation's protocol from this.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Capabilities {
    /// The largest transfer that is better sent in records at once than by a rendezvous.
    pub eager_limit: usize,
    /// The longest payload that it should be given in records, if it takes any longer one as a loan: see [`Copies::lend`].
    pub copy_limit: usize,
    /// Whether a [`Move`] can read and write the peer's regions without the peer's engine.
    pub one_sided: bool,
    /// Whether a link that is up takes a transmit queue's worth of injects that the peer does not read, and delivers
    /// them without our help. If not, the engine keeps copies.
    pub keeps_injects: bool,
    /// Whether only the kernel's buffers bound what is on its way.
    pub is_stream: bool,
}

/// What a transport knows of one link.
#[derive(Clone, Copy, Default)]
pub struct LinkFacts {
    /// Its name.
    pub transport: &'static str,
    pub is_up: bool,
    /// The peer's process id on its own host, or 0.
    pub process: u32,
}

/// What a dial does about a peer that is not there.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Dial {
    /// Tries until the connect timeout.
    UntilTimeout,
    /// Fails with `FI_EHOSTUNREACH`, within the call if that can be told at once, and with no warning.
    Once,
}

/// What the engine wants after a record.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Flow {
    Continue,
    /// The caller has what it came for. Further records may wait for the next poll, or be given anyway.
    Enough,
    /// There is no memory for it. Give it again in a later poll, and nothing of that link before then. The link does
    /// not end meanwhile, even if the peer has gone.
    Later,
    /// The record breaks the protocol: end the link with `FI_EIO`, and warn once.
    Reject,
}

/// What the engine has done with a record that [`Progress::poll_one`] showed it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Take {
    Left,
    /// It has taken the record, and wants no more.
    Enough,
    More,
}

/// The result of [`Progress::poll_one`].
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PollOutcome {
    /// A full poll would find nothing.
    Quiet,
    Taken,
    /// The same for an answer that the caller has been polling for. It should have that at once.
    Awaited,
    /// A full poll is due. This comes now and then even if records keep coming.
    Declined,
}

/// What the peer's published regions say about an access. That of several vectors is the least of theirs.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Verdict {
    Denied,
    /// Only the target can tell.
    Unknown,
    /// Only the target can tell, and its device does so for a move, which beats records at any length. Moves that ask
    /// for it take effect in order.
    Device,
    Allowed,
    /// Allowed, and the target has no need to hear of it, so a move may name the regions.
    Direct,
    /// As `Direct`, and we have the region in our own memory: see [`Copies::with_mapped`].
    Mapped,
}

/// A copy between our memory and the peer's that needs no record from the peer: CMA, or an RDMA read or write.
#[derive(Clone)]
pub struct Move {
    /// The engine's name for it, unique among the moves in progress.
    pub token: u64,
    pub direction: Direction,
    pub local: Loan,
    /// As long as `local`: the start of what the peer's [`Copies::grant`] gave, or its regions.
    pub remote: RmaIovs,
    pub remote_is_regions: bool,
    /// Whether it may pass no other move that says so, and no part of one.
    pub is_ordered: bool,
    /// Whether a push may end only once its data is in the peer's memory, and not merely ahead of all that follows.
    pub must_land: bool,
    /// No further call may follow, so it is declined unless it begins at once.
    pub is_inject: bool,
}

impl Move {
    /// To or from what the peer has granted.
    pub fn granted(token: u64, direction: Direction, local: Loan, remote: RmaIovs) -> Self {
        let (remote_is_regions, is_ordered, is_inject) = (false, false, false);
        Self { token, direction, local, remote, remote_is_regions, is_ordered, must_land: true, is_inject }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Moved {
    Done(Path),
    /// It cannot be done this way. The engine sends the data in records instead.
    Refused,
    /// The peer has taken its buffer back, or is gone.
    Revoked,
}

/// How a transfer within the eager limit is copied.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CopyMethod {
    /// Into records, and out of them.
    TwoCopies,
    /// Once, from one process to the other.
    Cma,
    /// The same, with each side's core taking half.
    SharedCma,
}

/// Waits for one copy that a peer is making in our memory. It borrows nothing, so it is called with no lock held.
pub type PeerCopy = Box<dyn FnOnce()>;

/// The engine, as a transport sees it during a poll.
pub trait Sink {
    /// The number of the peer at an address. It has no other effect.
    fn identify(&mut self, address: &Address) -> PeerId;
    /// Whether a link that the peer asks for may be made. It may not if a preferred transport has one.
    fn admits(&self, _: PeerId) -> bool {
        true
    }
    /// The peer has made a link, on which we can send too. Harmless if we had connected as well.
    fn opened(&mut self, peer: PeerId);
    fn record(&mut self, peer: PeerId, record: Record) -> Flow;
    /// Every record up to this ticket of [`Records::unconfirmed`] no longer depends on us.
    fn confirmed(&mut self, peer: PeerId, ticket: u64);
    fn moved(&mut self, peer: PeerId, token: u64, outcome: Moved);
    /// The message with this ticket of [`Copies::lend`] has gone in records after all. Its confirmation follows.
    fn withdrawn(&mut self, _: PeerId, _ticket: u64) {}
    /// After the record of a lent payload: the buffer for the rest of that, if it has one yet. A move with this token
    /// fills it, and is reported only if it succeeds.
    fn place_for_payload(&mut self, _: PeerId) -> Option<(u64, Loan)> {
        None
    }
    /// Otherwise the payload is given here, in order.
    fn payload(&mut self, _: PeerId, _: View) -> Flow {
        Flow::Reject
    }
    /// Or it never comes, since its sender has gone. The later records still do.
    fn payload_lost(&mut self, _: PeerId, _: Error) {}
    /// The link is gone, after all its records were given. Its moves have stopped, with no call of `moved`,
    /// and nothing is granted to it. `FI_ECANCELED` means that the peer only reset it, and may be connected to again.
    fn closed(&mut self, peer: PeerId, error: Error);
    /// A dial has been given up, so its link has carried nothing. `cause` is for a warning, if one is still due.
    fn unreachable(&mut self, peer: PeerId, error: Error, _cause: Option<&str>) {
        self.closed(peer, error);
    }
    /// Whether nothing is under way with the peer, in either direction.
    fn is_idle(&self, peer: PeerId) -> bool;
    /// Whether something waits on the peer, or has since the last call, and so needs to hear of a cut link.
    fn is_awaited(&mut self, peer: PeerId) -> bool {
        !self.is_idle(peer)
    }
    /// The link is gone because one side had no more use for it. Every record that either side had sent is delivered.
    /// Its moves have stopped, with no call of `moved`, and nothing is granted to it.
    fn retired(&mut self, peer: PeerId);
    /// A link that we wanted to retire was in use. The sink may ask again.
    fn stayed(&mut self, _: PeerId) {}
    /// Our memory behind vectors of regions, if peers may access it directly. Valid for this poll.
    fn regions(&mut self, iovs: &RmaIovs, access: Flags) -> Option<Loan>;
}

/// Making and ending links.
pub trait Links {
    /// Starts a link without blocking. Until it is up, sends may find no room.
    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result;
    /// Whether sends find no room only because the link is coming up, so that the caller should soon try again.
    fn is_connecting(&self, peer: PeerId) -> bool;
    /// Peers that link from now on have to let the engine hear of each access.
    fn count_accesses(&mut self) {}
    /// For the status page.
    fn facts(&self, _: PeerId) -> LinkFacts {
        LinkFacts::default()
    }
    /// Those of the transport that has the peer's link.
    fn capabilities(&self, peer: PeerId) -> Capabilities;
    /// Lets go of a link that we have no more use for, in later polls, if [`Sink::is_idle`] still holds and neither side
    /// sends meanwhile. Both sides then get [`Sink::retired`]. Otherwise we get [`Sink::stayed`]. No record is lost.
    fn retire(&mut self, peer: PeerId);
    /// Ends a link, if there is one. On return nothing touches the buffers of its moves or what was granted to it. The
    /// peer sees `error` as `FI_ECANCELED` if it is that, and as a failure otherwise.
    fn disconnect(&mut self, peer: PeerId, error: Error);
}

/// Sending records, which arrive in order.
pub trait Records {
    /// Copies a record for sending, whole, or gives `None` if there is no room now.
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path>;
    /// The quick tier: sends a record with no extra words, if that takes one copy after which it no longer depends
    /// on us. After `None`, nothing has been done.
    #[inline(always)]
    fn send_inline(&mut self, _: PeerId, _: Header, _payload: View, _holdable: bool) -> Option<Path> {
        None
    }
    /// The payload to put in the next record of a transfer of `total` bytes: `limits::INJECT_SIZE` or more.
    fn fragment(&mut self, peer: PeerId, total: usize) -> usize;
    /// A ticket for the last record sent, if it would still be lost with this process. Tickets grow. Ask only for
    /// one that is waited for, since its confirmation may cost a request.
    fn unconfirmed(&mut self, peer: PeerId) -> Option<u64>;
    /// The same if the record has not reached the peer's host, which `FI_TRANSMIT_COMPLETE` asks for.
    #[inline(always)]
    fn unreceived(&mut self, peer: PeerId) -> Option<u64> {
        self.unconfirmed(peer)
    }
    /// The engine has kept a copy of an inject, which goes when somebody makes progress.
    fn note_kept_inject(&mut self, _: PeerId) {}
    /// Whether anything that it has accepted still needs progress to go.
    fn has_unsent(&self) -> bool {
        false
    }
    /// Begins or ends a run of records to one peer, which may wait for each other until it ends.
    #[inline(always)]
    fn gather(&mut self, _: PeerId, _is_on: bool) {}
    /// Tells the peer to hold new messages back, or to go on.
    fn hold(&mut self, peer: PeerId, hold: bool);
    /// Whether the peer has told us that.
    fn is_held(&self, peer: PeerId) -> bool;
}

/// Copying bulk data without records. The defaults are those of a transport that has only grants and moves.
pub trait Copies {
    /// Lets the peer move data from (`Pull`) or to (`Push`) a buffer. `None` if that cannot be done.
    fn grant(&mut self, peer: PeerId, buffer: Loan, direction: Direction) -> Option<RmaIovs>;
    /// Ends one grant, which the peer has finished with or never heard of.
    fn release(&mut self, peer: PeerId, granted: &RmaIovs);
    /// Takes back all that is granted to the peer, even in mid-move. The link goes on.
    fn revoke(&mut self, peer: PeerId);
    /// Checks an RMA against what the peer has published. `access` is `REMOTE_READ`, `REMOTE_WRITE` or both.
    /// The peer need not have a link.
    #[inline(always)]
    fn check(&mut self, _: PeerId, _: RmaIov, _access: Flags) -> Verdict {
        Verdict::Unknown
    }
    /// The fastest method for a write (`Push`) or a read of regions, if there is a choice. The operation is timed.
    fn choose_method(&mut self, _: PeerId, _: Direction, _len: usize) -> Option<CopyMethod> {
        None
    }
    /// That method could not be used.
    fn give_up_method(&mut self, _: PeerId, _: Direction, _len: usize) {}
    /// Whether the peer has executed all our records. It waits some microseconds for one that is doing so.
    fn await_execution(&mut self, _: PeerId) -> bool {
        false
    }
    /// A whole move to or from one region, within the call. After `false` a part may have been copied.
    fn move_at_once(&mut self, _: PeerId, _: Direction, _local: &Buffer, _region: RmaIov) -> bool {
        false
    }
    /// Whether the peer would rather copy a message of this length out of our buffer than get it in records.
    fn wants_loan(&mut self, _: PeerId, _len: usize) -> bool {
        false
    }
    /// Sends a record whose payload stays in a buffer of ours, and gives its path and a ticket for [`Sink::confirmed`].
    /// Until then the buffer counts as granted. `None` if there is no room now. After [`Self::wants_loan`], the buffer has
    /// to be contiguous, and the ticket is confirmed without the peer's help too.
    fn lend(&mut self, _: PeerId, _: Outgoing, _payload: Loan) -> Option<(u64, Path)> {
        None
    }
    /// Its own lines of the statistics, such as the methods that its links have chosen.
    fn describe(&self) -> String {
        String::new()
    }
    /// Runs `work` on bytes of the region for which a check last gave `Mapped`, and gives its result. A close of the region
    /// waits for it. `false` for any other region, an access that it does not allow, or if it or the link has closed.
    fn with_mapped(&mut self, _: PeerId, _: RmaIov, _access: Flags, _work: impl FnOnce(ViewMut) -> bool) -> bool {
        false
    }
    /// Starts a move, which ends in [`Sink::moved`] during a later poll. `false` if it cannot be done.
    fn start_move(&mut self, peer: PeerId, work: Move) -> bool;
    /// Drops a move, after which nothing touches its buffer.
    fn stop_move(&mut self, peer: PeerId, token: u64);
}

/// Taking memory back from peers whose own processors copy in it, where a stopped peer may stay for any length of time.
/// No method waits. Those that give `true` while a peer is still copying are repeated after a pause with no lock held.
pub trait Withdraw: Copies {
    /// Lets the peer start no further chunk in what is granted to it. After `false`, a revocation or the link's end
    /// does not wait for those buffers. Transfers that are left to go on do so in records.
    fn withdraw_granted(&mut self, _: PeerId) -> bool {
        false
    }
    /// The same for the peer's help with the moves whose tokens are `wanted`, until the next poll.
    fn withdraw_help(&mut self, _: PeerId, _wanted: &dyn Fn(u64) -> bool) -> bool {
        false
    }
    /// The same for all peers and all memory, for a close. No poll may follow.
    fn withdraw_all(&mut self) -> bool {
        false
    }
    /// Drops a move in a region that is being closed. [`Self::copies_in_region`] covers a peer that still helps with it.
    fn abandon_move(&mut self, peer: PeerId, token: u64) {
        self.stop_move(peer, token);
    }
    /// The peers' copies that may still be in a region which is no longer published.
    fn copies_in_region(&mut self, _key: u64) -> Vec<PeerCopy> {
        Vec::new()
    }
}

/// Receiving, and sleeping until there is something to receive.
pub trait Progress {
    /// Gives the sink what has arrived, and advances moves. It looks for new and dead peers at a limited rate.
    /// Says whether it found work, or has some under way.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;
    /// As [`Self::poll`], but misses nothing that a peer sent before the call, even on a new link.
    fn poll_thoroughly(&mut self, sink: &mut impl Sink);
    /// The quick tier: shows `take` the next record if it is short and has no extra words, and perhaps those behind it
    /// for as long as it wants more. `again` says that this is not the first such poll of a call.
    #[inline(always)]
    fn poll_one(&mut self, _again: bool, _take: impl FnMut(PeerId, Header, View) -> Take) -> PollOutcome {
        PollOutcome::Declined
    }
    /// Whether the clock has moved on since a poll last looked for new and dead peers. It makes no system call.
    fn is_poll_due(&self) -> bool;
    /// The time on that clock when a poll last did.
    fn last_tick(&self) -> Duration {
        Duration::ZERO
    }
    /// Asks that the descriptor become readable when a poll would find something new, such as room after a
    /// failed send. `false` if a poll would find something now. It follows a thorough poll, and lasts until a
    /// poll for which [`Self::take_needs_rearm`] is true.
    fn arm(&mut self) -> bool;
    /// Whether, since the last call, a poll has used up the arming or a link has begun that it does not cover.
    fn take_needs_rearm(&mut self) -> bool;
}

/// All that the engine needs.
pub trait Transport: Links + Records + Withdraw + Progress {}

impl<T: Links + Records + Withdraw + Progress> Transport for T {}

/// What an endpoint's transports are opened with.
pub struct Resources<'a> {
    pub settings: &'a Arc<Settings>,
    pub regions: &'a Arc<shm::RegionTable>,
    pub device: Option<&'a Arc<verbs::rdma::DeviceRegions>>,
    /// Whether all of the endpoint's names have to be one port number, so that a socket address says it all.
    pub wants_port: bool,
    pub auth_key: Option<&'a AuthKey>,
    /// Whether it may have peers on other hosts, and whether it is a context of a scalable endpoint.
    pub is_remote: bool,
    pub is_context: bool,
    /// Where a transport that the settings allow says why this endpoint goes without it.
    pub absence: Cell<Option<String>>,
}

/// What decides whether an address can be reached, before any attempt.
#[derive(Clone)]
pub struct Reach {
    pub settings: Arc<Settings>,
    pub here: Place,
    pub has_device: bool,
    pub has_key: bool,
    /// The transports that are left out, by name, each with its reason.
    pub absences: Vec<(&'static str, String)>,
}

/// What an endpoint is by the time that it is enabled.
#[derive(Default)]
pub struct Enabling {
    /// Whether it makes or serves RMA.
    pub has_rma: bool,
    pub transmit_size: usize,
    pub background: Arc<background::BackgroundProgress>,
}

/// What [`routes::Routes`] needs to hold a transport beside others.
pub trait Routable: Transport + Sized {
    /// As in the parameter `transports`.
    const NAME: &str;

    /// Takes its part of the endpoint's name, and fills in what `address` leaves open. `None` if it is not to be used.
    fn open(resources: &Resources, address: &mut Address) -> Result<Option<Box<Self>>>;
    /// Starts to take connections, under the endpoint's whole address.
    fn enable(&mut self, address: Address, enabling: &Enabling) -> Result;
    /// What stands in the way of reaching an address with this transport, as part of a warning.
    fn obstacle(reach: &Reach, address: &Address) -> Option<String>;
    /// Whether to dial an address this way. `has_fallback` says that a less preferred transport would.
    fn reaches(&self, address: &Address, has_fallback: bool) -> Result<bool>;
    /// Whether the peer's link may have carried records, so that it cannot be replaced unnoticed.
    fn is_established(&self, peer: PeerId) -> bool;
    /// Whether it has any link, or is making one. If not, it needs a poll only at each tick of the clock.
    fn has_links(&self) -> bool {
        true
    }
    /// How many polls in a row have found nothing, if it counts them.
    fn idle_polls(&self) -> u32 {
        0
    }
    /// Readable when a poll would find something, once it is armed.
    fn poller(&self) -> &Poller;
    /// `false` for a forked child's copy whose drop would end its parent's links.
    fn may_drop(&self) -> bool {
        true
    }
}
