//! One connection to one peer, and the sending of frames on it.

use std::collections::VecDeque;

use super::{
    buffers::{OwnReceives, SendPool},
    credits::Credits,
    sending::Sending,
    wire::{Attempt, LEAST_FRAGMENT, Stamp},
    work_id::{WorkId, WorkKind},
};
use crate::{
    base::{Error, PeerId},
    transport::{
        Outgoing,
        dialler::LinkStage,
        verbs::device::{Connection, LastReceive, RemoteMemory, Result},
    },
};

/// A link goes through these in order. One that we dial skips `Accepted`, and one that we accept starts there.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum VerbsLinkState {
    Resolving,
    Requested,
    /// We accepted. The link is up at the peer's first frame, since on iWARP that side must speak first.
    Accepted,
    Up,
    /// Broken, with records perhaps still in the completion queue.
    Failed(Error),
    /// Over for the engine. The queue pair stays for a while, until the device has given back our buffers.
    Dead,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LinkRole {
    /// The peer's link.
    Primary,
    /// The accepting end of an endpoint's link to itself.
    Loopback,
}

/// How far a link is on its way to being given up with no loss.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum RetirementState {
    None,
    /// It could not be done. The engine hears of that at the next watch, so that it does not ask all the time.
    Declined,
    /// We wait for the peer's answer.
    Asked,
    /// The peer has asked, and our goodbye is on its way.
    Agreed,
}

impl RetirementState {
    #[inline(always)]
    pub fn stops_records(self) -> bool {
        matches!(self, Self::Asked | Self::Agreed)
    }
}

/// What the next control frame is needed for.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub struct ControlOwed {
    pub announce_hold: bool,
    pub recall: bool,
    pub surrender: bool,
    pub leave: bool,
    pub stay: bool,
}

/// What has happened since the last watch.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub received: bool,
    pub completed: bool,
}

/// One reliable connection, with its credits and the frames that are on their way. `connect.rs` brings it up,
/// `progress.rs` reads its frames, `watch.rs` watches it, and `links.rs` ends it.
pub struct VerbsLink {
    /// First, so that it goes before the queue pair.
    pub last_receive: Option<LastReceive>,
    pub connection: Connection,
    pub peer: PeerId,
    pub role: LinkRole,
    pub state: VerbsLinkState,
    /// The id of its frames.
    name: WorkId,
    /// A primary link's loopback end.
    pub companion: Option<usize>,
    /// The peer's name for the link.
    pub remote: Attempt,
    pub probe_page: Option<RemoteMemory>,
    pub credits: Credits,
    /// The payload that the peer's buffers take.
    pub fragment: u16,
    /// We tell the peer to hold new messages back.
    pub holding: bool,
    /// The peer tells us to.
    pub held: bool,
    pub retirement: RetirementState,
    /// The peer has asked to retire the link, and has no answer yet.
    pub peer_leaving: bool,
    /// The receive buffers and lengths of frames that the engine has had no memory for, and of all behind them.
    pub deferred: VecDeque<(usize, usize)>,
    pub owed: ControlOwed,
    pub sending: Sending,
    /// Empty if the device has a shared receive queue.
    pub own_receives: OwnReceives,
    pub probing: bool,
    /// Frames behind the probe are waited for, so another has to follow it.
    pub wants_probe: bool,
    /// One of its requests has failed, so later completions say nothing of earlier frames.
    pub is_flushing: bool,
    /// How often its destruction has been put off.
    pub lingered: u8,
    pub activity: Activity,
    /// Watches in a row at which work was outstanding and none had completed.
    pub stalled: u32,
    /// Whether it is in the endpoint's `pending_links`.
    pub is_pending: bool,
}

impl VerbsLink {
    pub fn new(connection: Connection, peer: PeerId, role: LinkRole, name: WorkId, window: u16) -> Self {
        Self {
            last_receive: LastReceive::of(&connection),
            connection,
            peer,
            role,
            state: VerbsLinkState::Resolving,
            name,
            companion: None,
            remote: Attempt::default(),
            probe_page: None,
            credits: Credits::new(window),
            fragment: LEAST_FRAGMENT,
            holding: false,
            held: false,
            retirement: RetirementState::None,
            peer_leaving: false,
            deferred: VecDeque::new(),
            owed: ControlOwed::default(),
            sending: Sending::new(name),
            own_receives: OwnReceives::default(),
            probing: false,
            wants_probe: false,
            is_flushing: false,
            lingered: 0,
            activity: Activity::default(),
            stalled: 0,
            is_pending: false,
        }
    }

    #[inline]
    pub fn index(&self) -> usize {
        self.name.index()
    }

    #[inline]
    pub fn serial(&self) -> u32 {
        self.name.serial()
    }

    #[inline]
    pub fn work(&self, kind: WorkKind) -> WorkId {
        WorkId::new(kind, self.index(), self.serial())
    }

    /// One that has failed counts as established until it is ended, since it may have records left.
    pub fn stage(&self) -> LinkStage {
        match self.state {
            VerbsLinkState::Resolving => LinkStage::Preparing,
            VerbsLinkState::Requested => LinkStage::Requested,
            VerbsLinkState::Accepted => LinkStage::Accepted,
            VerbsLinkState::Up | VerbsLinkState::Failed(_) | VerbsLinkState::Dead => LinkStage::Established,
        }
    }

    #[inline]
    pub fn is_dead(&self) -> bool {
        matches!(self.state, VerbsLinkState::Dead)
    }

    /// Whether we have dialled, and have no acceptance that is proved.
    #[inline(always)]
    pub fn is_unproved(&self) -> bool {
        self.remote == Attempt::default()
    }

    #[inline]
    pub fn can_post(&self, pool: &SendPool) -> bool {
        matches!(self.state, VerbsLinkState::Up) && self.sending.has_room(pool)
    }

    #[inline]
    pub fn needs_control(&self) -> bool {
        self.credits.is_grant_due() || self.owed != ControlOwed::default()
    }

    /// Adds a frame to the chain. Call it only if [`Self::can_post`] and the credits allow, and the chain is not full.
    #[inline(always)]
    pub fn write(&mut self, pool: &mut SendPool, record: &Outgoing) {
        let stamp = Stamp { grant: self.credits.spend(), hold: self.holding };
        self.sending.write(pool, self.connection.inline_size(), stamp, record);
    }

    /// Sends a frame at once, behind the chain. Call it only if [`Self::can_post`] and the credits allow.
    pub fn post(&mut self, pool: &mut SendPool, record: &Outgoing) -> Result<()> {
        self.sending.post(pool, &self.connection)?;
        self.write(pool, record);
        self.sending.post(pool, &self.connection)
    }
}
