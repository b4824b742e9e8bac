//! One connection to one peer, and the sending of frames on it.

use std::{collections::VecDeque, net::SocketAddr};

use super::{
    buffers::SendPool,
    credits::Credits,
    wire::{self, Attempt, Stamp},
    work_id::{WorkId, WorkKind},
};
use crate::{
    base::{Error, PeerId},
    transport::{
        Outgoing,
        dialler::LinkStage,
        verbs::device::{Connection, PostFlags, RemoteMemory, Result, SendOpcode},
    },
};

/// Frames on their way at once. Less than the pool has, so that a dead link cannot stop the others.
pub const FRAMES_IN_FLIGHT: usize = 44;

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

/// The send buffers of frames on their way, by ticket.
pub struct Sending {
    /// The tickets of the last frame that was posted, and of the last that has ended.
    pub posted: u64,
    pub ended: u64,
    buffers: [u16; Self::SLOTS],
}

impl Sending {
    const SLOTS: usize = FRAMES_IN_FLIGHT.next_power_of_two();

    fn after(ticket: u64) -> Self {
        Self { posted: ticket, ended: ticket, buffers: [0; Self::SLOTS] }
    }

    #[inline]
    pub fn count(&self) -> usize {
        (self.posted - self.ended) as usize
    }

    #[inline]
    fn push(&mut self, buffer: u16) {
        self.posted += 1;
        self.buffers[self.posted as usize % Self::SLOTS] = buffer;
    }

    #[inline]
    pub fn pop(&mut self) -> Option<u16> {
        (self.count() > 0).then(|| {
            self.ended += 1;
            self.buffers[self.ended as usize % Self::SLOTS]
        })
    }
}

/// One reliable connection, with its credits and the frames that are on their way. `connect.rs` brings it up,
/// `progress.rs` reads its frames and watches it, and `links.rs` ends it.
pub struct VerbsLink {
    pub connection: Connection,
    pub peer: PeerId,
    /// Where the peer takes connections.
    pub listener: SocketAddr,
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
    pub probing: bool,
    pub activity: Activity,
    /// Watches in a row at which work was outstanding and none had completed.
    pub stalled: u32,
    /// Whether it is in the endpoint's `pending_links`.
    pub is_pending: bool,
}

impl VerbsLink {
    pub fn new(
        connection: Connection,
        (peer, listener): (PeerId, SocketAddr),
        role: LinkRole,
        name: WorkId,
        window: u16,
    ) -> Self {
        Self {
            connection,
            peer,
            listener,
            role,
            state: VerbsLinkState::Resolving,
            name,
            companion: None,
            remote: Attempt::default(),
            probe_page: None,
            credits: Credits::new(window),
            holding: false,
            held: false,
            retirement: RetirementState::None,
            peer_leaving: false,
            deferred: VecDeque::new(),
            owed: ControlOwed::default(),
            sending: Sending::after(u64::from(name.serial()) << 40),
            probing: false,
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

    #[inline]
    pub fn can_post(&self, pool: &SendPool) -> bool {
        matches!(self.state, VerbsLinkState::Up) && self.sending.count() < FRAMES_IN_FLIGHT && !pool.free.is_empty()
    }

    #[inline]
    pub fn needs_control(&self) -> bool {
        self.credits.is_grant_due() || self.owed != ControlOwed::default()
    }

    /// Call it only if [`Self::can_post`] and the credits allow. After a failure the buffer is still the link's.
    #[inline(always)]
    pub fn post(&mut self, pool: &mut SendPool, record: &Outgoing) -> Result<()> {
        let frame = pool.free.pop().expect("`can_post` has seen a free buffer");
        self.sending.push(frame);
        let stamp = Stamp { grant: self.credits.spend(), hold: self.holding };
        let (len, element) = pool.frames.fill(
            frame.into(),
            #[inline(always)]
            |to| wire::write(to, stamp, record),
        );
        let mut flags = PostFlags::SIGNALED;
        flags.set(PostFlags::INLINE, len <= self.connection.inline_size());
        self.connection.post(self.name.0, SendOpcode::Send { immediate: None }, &[element], flags)
    }
}
