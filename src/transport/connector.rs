//! What a connected endpoint needs of a transport to make and end its connection. Nothing here blocks for long.

use std::any::Any;

use crate::{
    base::{Address, Error, Result, refuse},
    os::poller::Source,
};

/// News from the other end. Bytes are the application's private data.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum CmEvent {
    Established(Vec<u8>),
    /// Refused by the peer, or because nothing listens there.
    Rejected(Vec<u8>),
    Failed(Error),
    /// The peer has shut down, closed or died.
    Closed,
    /// It is time to check the connection, whose failure the peer may be past reporting.
    Check,
}

/// One end of a connection.
pub trait Connector: Send + 'static {
    /// Ready while [`Self::next`] has work.
    fn source(&self) -> Source;
    fn name(&self) -> Address;
    /// Takes another name, before the endpoint is enabled.
    fn rename(&mut self, name: Address) -> Result;
    /// An error is about the arguments or this process. What becomes of the attempt is an event.
    fn connect(&mut self, to: Address, data: &[u8]) -> Result;
    /// Accepts the request that the connector was made from. The outcome is an event.
    fn accept(&mut self, data: &[u8]);
    /// Refuses that request instead.
    fn reject(&mut self, data: &[u8]);
    /// Tells the peer, in any state.
    fn hang_up(&mut self);
    fn next(&mut self) -> Option<CmEvent>;
}

/// The transport's part of a request. Dropping it refuses the request.
pub trait ConnRequest: Any + Send {
    fn reject(&self, data: &[u8]);
}

impl dyn ConnRequest {
    /// The request as the transport that is to accept it knows it.
    pub fn downcast<T: ConnRequest>(self: Box<Self>) -> Result<Box<T>> {
        let request: Box<dyn Any> = self;
        request.downcast().map_err(|_| refuse!(FI_EDOMAIN, "the request came through another domain's transport"))
    }
}

/// A peer that asks for a connection.
pub struct Request {
    pub caller: Box<dyn ConnRequest>,
    /// Whether `name` says which device it came through. A listener on a wildcard address serves them all.
    pub names_device: bool,
    pub name: Address,
    pub peer: Address,
    pub data: Vec<u8>,
}

/// A name at which requests arrive.
pub trait Listen: Send {
    /// Ready while [`Self::next`] has work.
    fn source(&self) -> Source;
    fn name(&self) -> Address;
    fn listen(&mut self, backlog: i32) -> Result;
    fn next(&mut self) -> Option<Request>;
    /// Says once why no more requests will come, if [`Self::next`] has found that out.
    fn take_failure(&mut self) -> Option<Error> {
        None
    }
}
