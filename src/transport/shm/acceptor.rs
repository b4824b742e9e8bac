//! Taking connections at a Unix socket, for the links of RDM endpoints and for passive endpoints alike.

use nix::errno::Errno;
use slab::Slab;

use crate::os::{
    fork::Owner,
    poller::Poller,
    socket::{Listener, Socket},
};

/// What [`Acceptor::accept`] has found.
pub enum Incoming {
    /// With its index in [`Acceptor::sockets`].
    Accepted(usize),
    OtherUser,
    Nothing,
}

/// A listener, and the connections that it has accepted and whose first packet has not been taken. Only processes of
/// the same user get in. When it is dropped, all that wait see the end, even if a forked child holds the sockets.
pub struct Acceptor {
    pub listener: Listener,
    pub sockets: Slab<Socket>,
    has_warned: bool,
    owner: Owner,
}

impl Acceptor {
    pub fn new(listener: Listener) -> Self {
        Self { listener, sockets: Slab::new(), has_warned: false, owner: Owner::current() }
    }

    pub fn listen(&self, poller: &Poller, token: u64) -> nix::Result<()> {
        self.listener.listen().and_then(|()| poller.add(&self.listener, token))
    }

    /// Takes one connection, and has the poller watch it as `first_token` plus its index.
    pub fn accept(&mut self, poller: &Poller, first_token: u64) -> nix::Result<Incoming> {
        let socket = match self.listener.accept() {
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNABORTED | Errno::EINVAL) => return Ok(Incoming::Nothing),
            accepted => accepted?,
        };
        let credentials = socket.credentials()?;
        if !credentials.is_same_user() {
            if !std::mem::replace(&mut self.has_warned, true) {
                log::warn!("refused a connection from user {}: shared memory is for one user", credentials.uid);
            }
            socket.hang_up();
            return Ok(Incoming::OtherUser);
        }
        poller.add(&socket, first_token + self.sockets.vacant_key() as u64).inspect_err(|_| socket.hang_up())?;
        Ok(Incoming::Accepted(self.sockets.insert(socket)))
    }

    /// Hands a connection over, no longer watched.
    pub fn take(&mut self, poller: &Poller, index: usize) -> Socket {
        poller.remove(&self.sockets[index]);
        self.sockets.remove(index)
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        if !self.owner.is_inherited() {
            self.listener.stop();
            let backlog = std::iter::from_fn(|| self.listener.accept().ok());
            self.sockets.drain().chain(backlog).for_each(|socket| socket.hang_up());
        }
    }
}
