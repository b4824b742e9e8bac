//! Operations that a counter has released, on their way into the engine.
//!
//! A counter changes under some endpoint's lock, so it only leaves the operation in the mailbox of its own endpoint.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst, fence},
    },
};

use parking_lot::Mutex;
use slab::Slab;

use crate::{
    base::{Error, Flags, Result},
    domain::{Condition, Counter, Side, Waiter},
    engine::{Ended, Engine, Envelope, Receive, Rma, Transmit},
    mem::Buffer,
    transport::routes::Routes,
};

/// Who has posted an operation with `Flags::DIVERTED`, and so hears of its end in place of the application.
#[derive(Clone, Copy)]
pub enum Poster {
    Deferred,
    Collective,
}

impl Poster {
    /// No pointer has these top bits, so `fi_cancel` cannot name such an operation.
    pub fn context(self, ticket: usize) -> u64 {
        (0xd1e0 | self as u64) << 48 | ticket as u64
    }
}

/// A [`Transmit`] that owns what it names.
pub struct DeferredTransmit {
    pub envelope: Envelope,
    buffer: Buffer,
    rma: Option<Rma>,
}

impl DeferredTransmit {
    pub fn request(&mut self) -> Transmit<'_> {
        Transmit { envelope: self.envelope, buffer: &mut self.buffer, rma: self.rma.as_mut() }
    }
}

/// An operation that is kept until its counter releases it.
pub enum Post {
    Transmit(Box<DeferredTransmit>),
    Receive(Receive),
}

impl Post {
    /// Takes the request's buffers.
    pub fn transmit(request: &mut Transmit) -> Self {
        let (buffer, rma) = (std::mem::take(request.buffer), request.rma.as_deref_mut().map(std::mem::take));
        Self::Transmit(Box::new(DeferredTransmit { envelope: request.envelope, buffer, rma }))
    }

    pub fn side(&self) -> Side {
        if matches!(self, Self::Transmit(_)) { Side::Transmit } else { Side::Receive }
    }

    pub fn context_and_flags(&mut self) -> (&mut u64, &mut Flags) {
        match self {
            Self::Transmit(request) => (&mut request.envelope.context, &mut request.envelope.flags),
            Self::Receive(request) => (&mut request.context, &mut request.flags),
        }
    }
}

/// When an operation is to start, and for deferred work, how its end is reported.
pub struct Trigger {
    pub condition: Condition,
    pub context: u64,
    pub completion_counter: Option<Arc<Counter>>,
}

/// Where the end of a released operation is reported: the context and the flags that the application gave it.
#[derive(Clone)]
pub struct PendingCompletion {
    pub context: u64,
    pub flags: Flags,
    /// Deferred work reports to its counter, and to the endpoint only on request.
    pub is_work: bool,
    pub counter: Option<Arc<Counter>>,
}

impl PendingCompletion {
    fn report(self, engine: &mut Engine<Routes>, mut ended: Ended) {
        ended.completion.context = self.context;
        if !self.is_work || self.flags.contains(Flags::COMPLETION) {
            engine.report().conclude(self.flags, &ended);
        } else if ended.outcome.is_err() {
            engine.report().enter(self.flags, &ended);
        }
        self.counter.inspect(|counter| counter.note(ended.outcome.is_err()));
    }

    fn fail(self, engine: &mut Engine<Routes>, error: Error) {
        let ended = Ended::bare(self.context, self.flags, Err(error));
        self.report(engine, ended);
    }
}

#[derive(Default)]
pub struct FiredOperations {
    has_mail: AtomicBool,
    /// With an error for one that was cancelled.
    mail: Mutex<Vec<(Post, PendingCompletion, Result)>>,
    /// Those that drive the endpoint.
    pub waiters: Mutex<Vec<Arc<Waiter>>>,
}

impl FiredOperations {
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(SeqCst)
    }

    pub fn deliver(&self, post: Post, pending: PendingCompletion, outcome: Result) {
        self.mail.lock().push((post, pending, outcome));
        self.has_mail.store(true, SeqCst);
        self.waiters.lock().iter().for_each(|waiter| waiter.wake());
    }

    /// Names the endpoint's side to the domain's deferred work.
    pub fn owner(&self, side: Side) -> usize {
        std::ptr::from_ref(self).addr() + side as usize
    }
}

#[derive(Default)]
pub struct Released {
    pub mailbox: Arc<FiredOperations>,
    /// For each side, what the engine has had no room for.
    queues: [VecDeque<(Post, PendingCompletion)>; 2],
    posted: Slab<PendingCompletion>,
    /// The context and the ticket of each of those.
    tickets: BTreeSet<(u64, usize)>,
}

impl Released {
    pub fn is_active(&self) -> bool {
        // Each operation that waits holds the mailbox, and lets go after it is delivered.
        let is_awaited = Arc::strong_count(&self.mailbox) > 1;
        fence(SeqCst);
        is_awaited || self.mailbox.has_mail() || !self.posted.is_empty() || self.queues.iter().any(|it| !it.is_empty())
    }

    pub fn forget(&mut self, side: Side) {
        self.mailbox.mail.lock().retain(|(post, ..)| post.side() != side);
        self.queues[side as usize].clear();
    }

    pub fn advance(&mut self, engine: &mut Engine<Routes>) {
        if self.mailbox.has_mail() {
            self.mailbox.has_mail.store(false, SeqCst);
            let mail = std::mem::take(&mut *self.mailbox.mail.lock());
            for (post, pending, outcome) in mail {
                match outcome {
                    Ok(()) => self.queues[post.side() as usize].push_back((post, pending)),
                    Err(error) => pending.fail(engine, error),
                }
            }
        }
        for queue in &mut self.queues {
            while let Some((mut post, pending)) = queue.pop_front() {
                let (context, flags) = post.context_and_flags();
                (*context, *flags) = match pending.is_work {
                    true => (Poster::Deferred.context(self.posted.vacant_key()), pending.flags | Flags::DIVERTED),
                    false => (pending.context, pending.flags),
                };
                let posted = match &mut post {
                    Post::Transmit(request) => engine.transmit(&mut request.request()),
                    Post::Receive(request) => engine.receive(request),
                };
                match posted {
                    Ok(()) if pending.is_work => {
                        _ = self.tickets.insert((pending.context, self.posted.insert(pending)))
                    }
                    Ok(()) => {}
                    Err(Error::FI_EAGAIN) => {
                        queue.push_front((post, pending));
                        break;
                    }
                    Err(error) => pending.fail(engine, error),
                }
            }
        }
    }

    pub fn on_ended(&mut self, engine: &mut Engine<Routes>, ticket: usize, ended: Ended) {
        let pending = self.posted.remove(ticket);
        self.tickets.remove(&(pending.context, ticket));
        pending.report(engine, ended);
    }

    /// Cancels an operation that has been released, and says whether there was one that only this layer knows.
    pub fn cancel(&mut self, engine: &mut Engine<Routes>, context: u64) -> bool {
        self.advance(engine);
        let take = |queue: &mut VecDeque<(Post, PendingCompletion)>| {
            queue.remove(queue.iter().position(|it| it.1.context == context)?)
        };
        if let Some((_, pending)) = self.queues.iter_mut().find_map(take) {
            pending.fail(engine, Error::FI_ECANCELED);
            return true;
        }
        let posted = self.tickets.range((context, 0)..=(context, usize::MAX)).next();
        posted.inspect(|(_, ticket)| engine.cancel(Poster::Deferred.context(*ticket))).is_some()
    }
}
