//! The close of a reliable endpoint. It takes the state away from all other callers first, so that it can wait for
//! peers without holding them up, and so that nothing of the endpoint is live when it returns.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{EngineEndpoint, State};
use crate::{
    domain::{Pollable, Side},
    endpoint::pause_for_copy,
    engine::{Engine, WindDown},
    transport::{Progress, Withdraw, routes::Routes},
};

/// The first and the longest pause between attempts to send what peers would miss.
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

impl EngineEndpoint {
    pub(super) fn tear_down(self: &Arc<Self>) {
        let (bindings, member) = (std::mem::take(&mut *self.bindings.lock()), self.clone() as Arc<dyn Pollable>);
        bindings.leave(&member);
        self.domain.stop_driving(&member);
        let control = self.domain.control_call();
        let mut closing = self.closing.lock();
        *closing = self.state.control().healthy.take();
        let Some(state) = closing.as_deref_mut() else {
            drop((closing, control));
            return self.close_poisoned(&member);
        };
        // Those of event queues, for joins that have not ended.
        for (waiter, _) in std::mem::take(&mut state.waiters) {
            waiter.remove(state.engine.transport.descriptor());
        }
        state.publish_waiters();
        Side::BOTH.into_iter().for_each(|side| self.forget_held(state, side));
        drop((closing, control));
        if !self.owner.is_inherited() {
            self.while_copying(|engine| {
                let is_copying = engine.withdraw_shared_receives();
                if !is_copying {
                    engine.stop_sharing();
                }
                is_copying
            });
            let leftovers = self.with_closing(|state| bindings.leftovers(state.engine.report()));
            leftovers.into_iter().flatten().for_each(|(queue, completions)| queue.inherit(completions));
            self.while_copying(|engine| {
                let is_copying = engine.withdraw_injects();
                // Other peers get their injects meanwhile.
                if is_copying {
                    engine.wind_down();
                }
                is_copying
            });
            self.linger();
            self.while_copying(|engine| engine.transport.withdraw_all());
        }
        *self.closing.lock() = None;
        self.domain.remove_endpoint(&member);
        // A read that drives a join may still hold the endpoint, and with it the domain.
        bindings.events.inspect(|events| events.wait_for_readers());
    }

    /// After a panic the engine is not run again. The transport still has to keep peers out of the application's memory.
    fn close_poisoned(&self, member: &Arc<dyn Pollable>) {
        let withdraw = |state: &mut Box<State>| {
            state.waiters.drain(..).for_each(|(waiter, _)| waiter.remove(state.engine.transport.descriptor()));
            Side::BOTH.into_iter().for_each(|side| self.forget_held(state, side));
            !self.is_inherited() && state.engine.transport.withdraw_all()
        };
        while self.state.control().poisoned.as_mut().is_some_and(withdraw) {
            pause_for_copy();
        }
        self.state.control().poisoned = None;
        self.domain.remove_endpoint(member);
    }

    pub(super) fn with_closing<R>(&self, work: impl FnOnce(&mut State) -> R) -> Option<R> {
        let _control = self.domain.control_call();
        self.closing.lock().as_deref_mut().map(work)
    }

    /// Repeats a step for as long as it finds a peer in the middle of a chunk.
    fn while_copying(&self, step: impl Fn(&mut Engine<Routes>) -> bool) {
        while self.with_closing(|state| step(&mut state.engine)) == Some(true) {
            pause_for_copy();
        }
    }

    /// Sends the injects and the answers that peers would miss, for as long as they keep taking some.
    fn linger(&self) {
        let settings = &self.domain.settings;
        let (mut since, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            match self.with_closing(|state| state.engine.wind_down()) {
                Some(WindDown::Advancing) => (since, pause) = (Instant::now(), FIRST_PAUSE),
                Some(WindDown::Waiting) if since.elapsed() < settings.connect_timeout => {
                    std::thread::sleep(pause);
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
                Some(WindDown::Waiting) => {
                    let (limit, name) = (settings.connect_timeout, settings.profile.variable("connect_timeout"));
                    log::warn!(
                        "a close drops injects or answers, since a peer has taken none for {limit:?}; see {name}"
                    );
                    break;
                }
                Some(WindDown::Finished) | None => break,
            }
        }
        if settings.stats {
            self.with_closing(|state| state.engine.stats().print(settings.profile, state.engine.transport.address()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::{
        base::{Address, Error, Order, Profile, Settings, limits::MESSAGE_SIZE},
        domain::Domain,
        endpoint::{Config, Endpoint, Service, Setup},
        mem::Threading,
        os::host,
    };

    #[test]
    fn after_a_panic_calls_fail_and_the_close_frees_the_engine() {
        let settings = Arc::new(Settings::read(&Profile::SHM, |_| None));
        let domain = Arc::new(Domain::new(settings, Threading::CONCURRENT, false, None).unwrap());
        let config = Config {
            service: Service::Reliable,
            transmit_size: 8,
            receive_size: 8,
            order: Order::empty(),
            directed: false,
            with_source: false,
            source_errors: false,
            unexpected_budget: 0,
        };
        let source = Address { place: host::place(None), ..Address::default() };
        let (largest, [wants_port, is_context, has_events]) = (MESSAGE_SIZE, [false; 3]);
        let setup = Setup { config, source, wants_port, largest, is_context, has_events };
        let endpoint = Arc::new(EngineEndpoint::open(domain.clone(), setup).unwrap());
        assert_eq!(endpoint.try_with(|_| Ok(())), Ok(()));
        assert!(catch_unwind(AssertUnwindSafe(|| endpoint.with(|_| panic!("on purpose")))).is_err());
        assert_eq!(endpoint.try_with(|_| Ok(())), Err(Error::FI_EOPBADSTATE));
        endpoint.close();
        // The engine held the other reference.
        assert_eq!(Arc::strong_count(&domain.regions), 1);
    }
}
