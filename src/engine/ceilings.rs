//! The limits that hold operations up. Each warns once, with its name.

use crate::base::Error;

#[derive(Clone, Copy)]
pub enum Ceiling {
    TransmitQueue,
    UnmatchedSends,
    PostedReceives,
    UnreadCompletions,
    Budget,
    Memory,
}

/// The ceilings that have been reached.
#[derive(Default)]
pub struct Ceilings(u8);

impl Ceilings {
    /// A bit for each, in the order of `status::LIMITS`.
    pub fn reached(&self) -> u8 {
        self.0
    }

    /// Warns the first time, and gives the error for the call.
    #[cold]
    pub fn reach(&mut self, ceiling: Ceiling, limit: usize) -> Error {
        let before = self.0;
        self.0 |= 1 << ceiling as u8;
        match ceiling {
            _ if self.0 == before => {}
            Ceiling::TransmitQueue => log::warn!(
                "{limit} operations wait for one peer to make progress, which is tx_attr.size (the parameter tx_size); \
                 further ones get -FI_EAGAIN until it does"
            ),
            Ceiling::UnmatchedSends => log::warn!(
                "{limit} sends to one peer wait for their match, which is the ceiling on unmatched sends; \
                 further operations get -FI_EAGAIN until it posts receives"
            ),
            Ceiling::PostedReceives => log::warn!(
                "{limit} receives are posted, which is the ceiling on posted receives; further ones get -FI_EAGAIN"
            ),
            Ceiling::UnreadCompletions => log::warn!(
                "{limit} receive completions are unread, which is the ceiling on unread completions; \
                 writes with remote data wait until the queue is read"
            ),
            Ceiling::Budget => log::warn!(
                "unexpected messages have used up their {limit} bytes (the parameter unexpected_budget); \
                 their senders keep the data until receives are posted"
            ),
            Ceiling::Memory => log::warn!(
                "memory is short after {limit} bytes of unexpected messages, see RLIMIT_AS (ulimit -v); \
                 their senders keep the data until receives are posted"
            ),
        }
        Error::FI_EAGAIN
    }
}
