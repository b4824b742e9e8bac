//! The descriptors that lead to a peer, through which we wake it and learn of its end.

use std::{
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use hashbrown::{HashMap, HashSet};
use nix::errno::Errno;

use super::hello;
use crate::{
    base::PeerId,
    os::{
        poll::{self, Timer},
        poller::Poller,
        socket::{self, Socket},
    },
};

/// What a descriptor in the poller is. A token is one of these and an index.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Watched {
    Listener,
    Timer,
    /// Accepted, and not yet greeted.
    Accepted,
    Socket,
    Spare,
    Process,
}

impl Watched {
    pub const ALL: [Self; 6] = [Self::Listener, Self::Timer, Self::Accepted, Self::Socket, Self::Spare, Self::Process];

    pub fn token(self, index: usize) -> u64 {
        (self as u64) << 32 | index as u64
    }
}

/// The descriptors of one peer. A link to ourselves has none. A copy serves a wait that outlasts the endpoint's lock.
#[derive(Clone, Default)]
pub struct PeerHandles {
    pub socket: Option<Arc<Socket>>,
    /// After crossed connects, the socket that the peer made, until the peer closes it.
    pub spare: Option<Arc<Socket>>,
    /// Shared by all links to that process.
    pub process: Option<Arc<OwnedFd>>,
    /// Zero if the process is outside our PID namespace.
    pub pid: i32,
}

impl PeerHandles {
    #[cold]
    pub fn wake(&self, own_timer: &Timer) {
        match &self.socket {
            // A full socket will wake it anyway, and a closed one needs no waking.
            Some(socket) => drop(socket.send(hello::WAKE, &[])),
            None => own_timer.start(Duration::ZERO),
        }
    }

    /// Whether the peer's death would go unreported while a forked child of its holds the socket.
    pub fn lacks_process(&self) -> bool {
        self.process.is_none() && self.pid > 0
    }

    pub fn is_gone(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| poll::is_hung_up(socket.as_fd()))
            || match &self.process {
                Some(process) => poll::wait_readable(process.as_fd(), Some(Duration::ZERO)),
                None => self.pid > 0 && socket::has_no_process(self.pid),
            }
    }

    /// Whether the peer is another endpoint, and one that may yet touch our memory.
    pub fn is_there(&self) -> bool {
        self.socket.is_some() && !self.is_gone()
    }

    /// Waits for something that the peer does within one chunk's copy, or for its end.
    pub fn wait_until(&self, done: impl Fn() -> bool) {
        let backoff = crossbeam_utils::Backoff::new();
        while !done() {
            if !backoff.is_completed() {
                backoff.snooze();
            } else if self.is_there() {
                std::thread::sleep(Duration::from_micros(50));
            } else {
                return;
            }
        }
    }
}

/// An endpoint's peers by the descriptor of their process, which its poller can hold only once.
#[derive(Default)]
pub struct Processes(HashMap<usize, HashSet<PeerId>>);

impl Processes {
    /// Watches the process at the other end of the socket, if the kernel can.
    pub fn watch(&mut self, poller: &Poller, peer: PeerId, handles: &mut PeerHandles) -> Result<(), Errno> {
        let Some(socket) = handles.socket.as_ref().filter(|_| handles.process.is_none()) else { return Ok(()) };
        let Some(process) = socket.watch_peer_jointly()? else { return Ok(()) };
        let number = process.as_raw_fd() as usize;
        if !self.0.contains_key(&number) {
            poller.add(&process, Watched::Process.token(number))?;
        }
        self.0.entry(number).or_default().insert(peer);
        handles.process = Some(process);
        Ok(())
    }

    pub fn forget(&mut self, poller: &Poller, peer: PeerId, handles: &PeerHandles) {
        let Some(process) = &handles.process else { return };
        let number = process.as_raw_fd() as usize;
        if self.0.get_mut(&number).is_some_and(|peers| peers.remove(&peer) && peers.is_empty()) {
            self.0.remove(&number);
            poller.remove(process);
        }
    }

    pub fn peers(&self, number: usize) -> Vec<PeerId> {
        self.0.get(&number).into_iter().flatten().copied().collect()
    }
}
