//! What runs on top of an endpoint's engine: triggered operations and collectives.
//!
//! An endpoint has none of this until it is first used. While it has work, it is advanced at the end of every call.

use super::{collective::Collectives, triggered::Released};
use crate::{
    engine::{Ended, Engine},
    transport::Transport,
};

/// Who has posted an operation with `Flags::DIVERTED`.
#[derive(Clone, Copy)]
pub enum Owner {
    Deferred,
    Collective,
}

impl Owner {
    /// No pointer has these top bits, so `fi_cancel` cannot name such an operation.
    pub fn context(self, ticket: usize) -> u64 {
        (0xd1e0 | self as u64) << 48 | ticket as u64
    }
}

#[derive(Default)]
pub struct Extras {
    pub released: Released,
    pub collectives: Collectives,
    ended: Vec<Ended>,
}

impl Extras {
    /// Goes on until all that is left waits for a peer or a counter, and says whether anything is left.
    pub fn advance<T: Transport>(&mut self, engine: &mut Engine<T>) -> bool {
        loop {
            std::mem::swap(&mut self.ended, &mut engine.report().diverted);
            for ended in self.ended.drain(..) {
                let ticket = ended.completion.context as u32 as usize;
                if ended.completion.context == Owner::Collective.context(ticket) {
                    self.collectives.on_ended(ticket, &ended);
                } else {
                    self.released.on_ended(engine, ticket, ended);
                }
            }
            self.released.advance(engine);
            self.collectives.advance(engine);
            if engine.report().diverted.is_empty() && !self.released.mailbox.has_mail() {
                return self.collectives.is_active() || self.released.is_active();
            }
        }
    }
}
