//! What the engine needs of a way to reach peers: ordered records, bulk moves, limits, news of failure, and a
//! descriptor to sleep on. A transport knows nothing of tags, receives or completions.
//!
//! A transport has at most one link for each [`PeerId`]. A link begins with [`Transport::connect`] or
//! [`Sink::opened`], and ends with [`Transport::disconnect`] or [`Sink::closed`].

pub mod hybrid;
pub mod line;
pub mod verbs;
pub mod shm;

use std::os::fd::BorrowedFd;

pub use crate::os::cma::Direction;
use crate::{
    base::{Address, Error, Flags, Path, PeerId, Piece, Pieces, Result},
    mem::{Buffer, Payload, View},
};

/// The most words that go between a record's header and its payload.
pub const EXTRA_WORDS: usize = 28;
/// Record kinds from here up are for a transport's own use.
pub const PRIVATE_KINDS: u8 = 0x80;

/// The start of a record. Its meaning is the engine's.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    pub words: [u64; 2],
}

#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub header: Header,
    pub extra: &'a [u64],
    /// At most `limits::INJECT_SIZE` bytes, or what [`Transport::fragment`] has just allowed.
    pub payload: Payload<'a>,
    /// The length of the whole transfer that the payload is part of.
    pub total: usize,
    /// Whether the record starts a message, and so has to wait while the peer holds new messages back.
    pub holdable: bool,
    pub urgency: Urgency,
}

/// How much room a transport finds for a record while its peer does not read.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Urgency {
    /// The engine can try again later.
    Normal,
    /// The application may never call again. See [`Transport::keeps_injects`].
    Inject,
    /// The peer's operation fails if this is still unsent when we close. A transport that keeps injects takes any
    /// number of these, while memory lasts.
    Final,
}

/// What a dial does about a peer that is not there.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Dial {
    /// Tries until the connect timeout.
    UntilTimeout,
    /// Fails with `Error::HOST_UNREACHABLE`, within the call if that can be told at once, and with no warning.
    Once,
}

/// A record as the peer sent it, valid for one call of [`Sink::record`].
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub header: Header,
    pub extra: View<'a>,
    pub payload: View<'a>,
    pub path: Path,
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
    /// The record is nonsense: end the link with `Error::IO`, and warn once.
    Reject,
}

/// What the engine has done with a record that it was offered in a glance.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Take {
    Left,
    Enough,
    More,
}

/// What a glance has come to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Glance {
    /// A poll would find nothing.
    Quiet,
    Taken,
    /// The same for an answer that the caller has been polling for. It should have that at once.
    Awaited,
    /// A poll is due. This comes now and then even if records keep coming.
    Declined,
}

/// What the peer's published regions say about an access. That of several pieces is the least of theirs.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Verdict {
    Denied,
    /// Only the target can tell.
    Unknown,
    Allowed,
    /// Allowed, and the target has no need to hear of it, so a move may name the regions.
    Direct,
}

/// A copy between our memory and the peer's that needs no record from the peer.
#[derive(Clone, Copy)]
pub struct Move {
    /// The engine's name for it, unique among the moves in progress.
    pub token: u64,
    pub direction: Direction,
    pub local: Buffer,
    /// As long as `local`: the start of what the peer's [`Transport::expose`] gave, or its regions.
    pub remote: Pieces,
    pub remote_is_regions: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Moved {
    Done(Path),
    /// It cannot be done this way. The engine sends the data in records instead.
    Refused,
    /// The peer has taken its buffer back, or is gone.
    Revoked,
}

/// The engine, as a transport sees it during a poll.
pub trait Sink {
    /// The number of the peer at an address. It has no other effect.
    fn identify(&mut self, address: &Address) -> PeerId;
    /// Whether a link that the peer asks for may be made. Only a sink that joins two transports says no.
    fn admits(&self, _: PeerId) -> bool {
        true
    }
    /// The peer has made a link, on which we can send too. Harmless if we had connected as well.
    fn opened(&mut self, peer: PeerId);
    fn record(&mut self, peer: PeerId, record: Record) -> Flow;
    /// Every record up to this ticket of [`Transport::unconfirmed`] no longer depends on us.
    fn confirmed(&mut self, peer: PeerId, ticket: u64);
    fn moved(&mut self, peer: PeerId, token: u64, outcome: Moved);
    /// The link is gone, after all its records were given. Its moves have stopped, with no call of `moved`,
    /// and nothing is exposed to it. `Error::CANCELED` means that the peer only reset it, and may be
    /// connected to again.
    fn closed(&mut self, peer: PeerId, error: Error);
    /// Whether nothing is under way with the peer, in either direction.
    fn is_idle(&self, peer: PeerId) -> bool;
    /// The link is gone because one side had no more use for it. Every record that either side had sent is delivered.
    /// Its moves have stopped, with no call of `moved`, and nothing is exposed to it.
    fn retired(&mut self, peer: PeerId);
    /// A link that we wanted to retire was in use. The sink may ask again.
    fn stayed(&mut self, _: PeerId) {}
    /// Our memory behind pieces of regions, if peers may access it directly. Valid for this poll.
    fn regions(&mut self, pieces: &Pieces, access: Flags) -> Option<Buffer>;
}

pub trait Transport {
    /// Starts a link without blocking. Until it is up, sends may find no room.
    fn connect(&mut self, peer: PeerId, address: &Address, dial: Dial) -> Result;
    /// Whether sends find no room only because the link is coming up, so that the caller should soon try again.
    fn is_connecting(&self, _: PeerId) -> bool {
        false
    }
    /// Lets go of a link that we have no more use for, in later polls, if [`Sink::is_idle`] still holds and neither side
    /// sends meanwhile. Both sides then get [`Sink::retired`]. Otherwise we get [`Sink::stayed`]. No record is lost either way.
    fn retire(&mut self, _: PeerId) {}
    /// Ends a link. On return nothing touches the buffers of its moves or what was exposed to it. The peer sees
    /// `error` as `Error::CANCELED` if it is that, and as a failure otherwise.
    fn disconnect(&mut self, peer: PeerId, error: Error);

    /// Copies a record for sending, whole, or gives `None` if there is no room now.
    fn send(&mut self, peer: PeerId, record: Outgoing) -> Option<Path>;
    /// Whether the link takes a transmit queue's worth of injects that the peer does not read, and delivers them
    /// without our help. If not, the engine keeps copies.
    fn keeps_injects(&self, _: PeerId) -> bool {
        false
    }
    /// As [`Self::send`] for a record with no extra words, if it can go inline and no longer depends on us then.
    /// After `false`, nothing has been done.
    fn send_short(&mut self, _: PeerId, _: Header, _payload: View, _holdable: bool) -> bool {
        false
    }
    /// Sends a record that is a whole message, and gives the ticket that [`Self::unconfirmed`] would.
    #[inline(always)]
    fn send_message(&mut self, peer: PeerId, header: Header, payload: Payload) -> Option<(Path, Option<u64>)> {
        let (total, urgency) = (payload.len(), Urgency::Normal);
        let path = self.send(peer, Outgoing { header, extra: &[], payload, total, holdable: true, urgency })?;
        Some((path, self.unconfirmed(peer)))
    }
    /// The payload to put in the next record of a transfer of `total` bytes: `limits::INJECT_SIZE` or more.
    fn fragment(&mut self, peer: PeerId, total: usize) -> usize;
    /// The largest transfer that is sent in records at once, rather than offered.
    fn eager_limit(&mut self, peer: PeerId, len: usize) -> usize;
    /// A ticket for the last record sent, if it would still be lost with this process. Tickets grow.
    fn unconfirmed(&self, peer: PeerId) -> Option<u64>;
    /// Tells the peer to hold new messages back, or to go on.
    fn hold(&mut self, peer: PeerId, hold: bool);
    /// Whether the peer has told us that.
    fn is_held(&self, peer: PeerId) -> bool;

    /// Lets the peer move data from (`Pull`) or to (`Push`) a buffer. `None` if that cannot be done.
    fn expose(&mut self, peer: PeerId, buffer: &Buffer, direction: Direction) -> Option<Pieces>;
    /// Ends one exposure, which the peer has finished with or never heard of.
    fn conceal(&mut self, peer: PeerId, exposed: &Pieces);
    /// Takes back all that is exposed to the peer, even in mid-move. The link goes on.
    fn revoke(&mut self, peer: PeerId);
    /// Checks an RMA against what the peer has published. `access` is `REMOTE_READ`, `REMOTE_WRITE` or both.
    fn check(&mut self, peer: PeerId, piece: Piece, access: Flags) -> Verdict;
    /// Starts a move, which ends in [`Sink::moved`] during a later poll. `false` if it cannot be done.
    fn start_move(&mut self, peer: PeerId, work: &Move) -> bool;
    /// Drops a move, after which nothing touches its buffer.
    fn stop_move(&mut self, peer: PeerId, token: u64);
    /// The same for a move whose buffer is a region that is being closed. The close waits for a peer that is still
    /// copying, so this need not.
    fn abandon_move(&mut self, peer: PeerId, token: u64) {
        self.stop_move(peer, token);
    }

    /// Gives the sink what has arrived, and advances moves. It looks for new and dead peers at a limited rate.
    fn poll(&mut self, sink: &mut impl Sink);
    /// Whether the clock has moved on since a poll last looked for new and dead peers. It makes no system call.
    fn is_poll_due(&self) -> bool {
        false
    }
    /// Offers `take` the next record if it is inline and has no extra words, and perhaps those behind it for as long as
    /// it wants more. `again` says that it is not the first glance of a call.
    fn glance(&mut self, _again: bool, _take: impl FnMut(PeerId, Header, View) -> Take) -> Glance {
        Glance::Declined
    }
    /// As [`Self::poll`], but misses nothing that a peer sent before the call, even on a new link.
    fn poll_thoroughly(&mut self, sink: &mut impl Sink);
    /// Asks that the descriptor become readable when a poll would find something new, such as room after a
    /// failed send. `false` if a poll would find something now. It follows a thorough poll, and lasts until a
    /// poll for which [`Self::take_stirred`] is true.
    fn arm(&mut self) -> bool;
    /// Whether, since the last call, a poll has used up the arming or a link has begun that it does not cover.
    fn take_stirred(&mut self) -> bool;
    fn descriptor(&self) -> BorrowedFd<'_>;
}
