//! The calls of a reliable endpoint that go beyond its engine: triggers, collectives, and being a context.

use std::sync::Arc;

use super::{
    Collective, Post, Trigger,
    bindings::Bindings,
    engine_endpoint::{EngineEndpoint, State},
    extras::Extras,
    pause_for_copy,
    triggered::PendingCompletion,
};
use crate::{
    base::{Flags, Result, refuse},
    domain::{Action, Pollable, Side},
    engine::{Engine, SrxCall, SrxMember},
    mem::Buffer,
    transport::routes::Routes,
};

impl State {
    /// The call that uses them has to end with [`State::attend`].
    fn extras(&mut self) -> (&mut Extras, &mut Engine<Routes>) {
        if self.extras.is_none() {
            self.extras = Some(Box::default());
            self.publish_waiters();
        }
        self.watched = true;
        (self.extras.get_or_insert_default(), &mut self.engine)
    }

    /// Follows each change of the waiters.
    pub(super) fn publish_waiters(&self) {
        if let Some(extras) = &self.extras {
            *extras.released.mailbox.waiters.lock() = self.waiters.iter().map(|(waiter, _)| waiter.clone()).collect();
        }
    }
}

impl EngineEndpoint {
    pub(super) fn bindings(&self) -> Bindings {
        self.bindings.lock().clone()
    }

    /// `None` after a close.
    pub(super) fn control_extras<R>(&self, work: impl FnOnce(&mut Extras, &mut Engine<Routes>) -> R) -> Option<R> {
        self.with_state(|state| {
            let (extras, engine) = state.extras();
            let outcome = work(extras, engine);
            state.attend();
            outcome
        })
    }

    pub(super) fn arm_from_any_thread(&self) -> bool {
        self.with_state(|state| state.arm(None)).unwrap_or(true)
    }

    /// `lend` gives the input and the output, for their numbers of blocks.
    pub fn collective(&self, request: &Collective, lend: impl FnOnce([usize; 2]) -> Result<[Buffer; 2]>) -> Result {
        self.try_with(|state| state.extras().0.collectives.post(request, lend))
    }

    pub(super) fn hold_back(
        &self,
        mut post: Post,
        Trigger { condition, context, completion_counter }: Trigger,
    ) -> Result {
        let (side, is_work) = (post.side(), condition.work.is_some());
        let flags = (*post.context_and_flags().1 - Flags::TRIGGER) | side.of(Flags::empty(), Flags::RECV);
        if flags.contains(Flags::INJECT) {
            return Err(refuse!(
                FI_EBADFLAGS,
                "a triggered operation reads its buffer later, so it cannot have FI_INJECT"
            ));
        } else if is_work && flags.intersects(Flags::MULTI_RECV | Flags::PEEK | Flags::CLAIM) {
            return Err(refuse!(FI_ENOSYS, "deferred work cannot have FI_MULTI_RECV, FI_PEEK or FI_CLAIM"));
        }
        [&condition.counter]
            .into_iter()
            .chain(&completion_counter)
            .try_for_each(|it| it.prepare_for_deferred_work(&self.domain))?;
        let debt = PendingCompletion { context, flags, is_work, counter: completion_counter };
        self.try_with(|state| {
            let (extras, engine) = state.extras();
            engine.check_enabled(side)?;
            let mailbox = extras.released.mailbox.clone();
            let endpoint = mailbox.owner(side);
            let release = Box::new(move |outcome| mailbox.deliver(post, debt, outcome));
            self.domain.deferred.add(condition, Action::Post { endpoint, context, release })
        })
    }

    /// Says whether there was such an operation outside the engine.
    pub(super) fn cancel_held(&self, State { extras, engine, .. }: &mut State, context: u64) -> bool {
        extras.as_mut().is_some_and(|extras| {
            let owners = Side::BOTH.map(|side| extras.released.mailbox.owner(side));
            owners.iter().any(|&owner| self.domain.deferred.cancel(owner, context))
                || extras.released.cancel(engine, context)
        })
    }

    /// Drops a side's triggered operations silently.
    pub(super) fn forget_held(&self, state: &mut State, side: Side) {
        if let Some(extras) = &mut state.extras {
            self.domain.deferred.forget(extras.released.mailbox.owner(side));
            extras.released.forget(side);
        }
    }

    /// Closes one side of a context: it lets go of its queue and counters, and its operations are dropped silently.
    pub(super) fn retire(self: &Arc<Self>, side: Side) {
        // The first look spares the twin from leaving its queues for each attempt.
        while self.with_state(|state| self.withdraw(state, side)) == Some(true) || !self.try_retire(side) {
            pause_for_copy();
        }
    }

    /// Says whether a peer is still copying in the side's buffers.
    fn withdraw(&self, state: &mut State, side: Side) -> bool {
        !self.is_inherited() && state.engine.withdraw_side(side)
    }

    fn try_retire(self: &Arc<Self>, side: Side) -> bool {
        let (mut bindings, member) = (self.bindings.lock(), self.clone() as Arc<dyn Pollable>);
        bindings.leave_watches(&member);
        let retired = self.with_state(|state| {
            if self.withdraw(state, side) {
                return Some((None, true));
            }
            let leftovers = bindings.remove(state.engine.report(), side);
            self.forget_held(state, side);
            // A forked child would take back what its parent has granted.
            (!self.is_inherited()).then(|| {
                state.engine.end_side(side);
                (Some(leftovers), state.engine.is_enabled())
            })
        });
        let Some((leftovers, is_enabled)) = retired.flatten() else { return true };
        let is_retired = leftovers.is_some();
        leftovers.into_iter().flatten().for_each(|(queue, completions)| queue.inherit(completions));
        if is_enabled && let Err(error) = bindings.join_watches(&member) {
            log::warn!("a context no longer makes progress, since its twin has closed: {error}");
        }
        is_retired
    }
}

impl SrxMember for EngineEndpoint {
    fn run_srx_call(&self, errand: &mut SrxCall) -> bool {
        !self.is_inherited() && self.with(|state| state.engine.run_srx_call(errand)) == Some(true)
    }
}
