//! Passive endpoints: a name at which connection requests arrive, on either transport.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    base::{Address, Result, Settings, refuse},
    domain::{Event, EventQueue, EventSource, Subject},
    info::address::open_at,
    transport::{
        connector::{Connector, Listen, Request},
        shm::handshake::{ShmConnector, ShmListener},
        verbs::{
            connector::{VerbsConnector, VerbsListener},
            device::Port,
        },
    },
};

const DEFAULT_BACKLOG: i32 = 4096;

/// Turns a request into its `FI_CONNREQ`.
pub type Announce = Box<dyn Fn(Request, Subject) -> Result<Event> + Send + Sync>;

struct State {
    /// None until it has a name, and after it has given that away.
    listener: Option<Box<dyn Listen>>,
    listening: bool,
    backlog: i32,
    events: Option<Arc<EventQueue>>,
    subject: Subject,
}

pub struct Passive {
    state: Mutex<State>,
    /// The name that it takes if it is given no other.
    home: Address,
    port: Option<Arc<Port>>,
    announce: Announce,
    settings: Arc<Settings>,
}

impl Passive {
    /// It takes the name at once, unless that has no port.
    pub fn open(settings: Arc<Settings>, port: Option<Arc<Port>>, home: Address, announce: Announce) -> Result<Self> {
        let (backlog, subject) = (DEFAULT_BACKLOG, Subject::default());
        let state = Mutex::new(State { listener: None, listening: false, backlog, events: None, subject });
        let passive = Self { state, home, port, announce, settings };
        if home.local != 0 || home.socket.is_some_and(|socket| socket.port() != 0) {
            open_at(home, |name| passive.rename(name))?;
        }
        Ok(passive)
    }

    pub fn identify(&self, subject: Subject) {
        self.state.lock().subject = subject;
    }

    pub fn data_size(&self) -> usize {
        if self.port.is_some() { VerbsConnector::DATA_SIZE } else { ShmConnector::DATA_SIZE }
    }

    fn take_name(&self, name: Address) -> Result<Box<dyn Listen>> {
        Ok(match &self.port {
            Some(port) => Box::new(VerbsListener::bind(port, name)?),
            None => Box::new(ShmListener::bind(&self.settings, Address { place: self.home.place, ..name })?),
        })
    }

    fn listener<'a>(&self, listener: &'a mut Option<Box<dyn Listen>>) -> Result<&'a mut Box<dyn Listen>> {
        let bound = listener.take().map_or_else(|| self.take_name(self.home), Ok)?;
        Ok(listener.insert(bound))
    }

    pub fn name(&self) -> Result<Address> {
        Ok(self.listener(&mut self.state.lock().listener)?.name())
    }

    pub fn rename(&self, name: Address) -> Result {
        let mut state = self.state.lock();
        if state.listening {
            return Err(refuse!(FI_EOPBADSTATE, "a passive endpoint keeps its name once it listens"));
        } else if state.listener.as_ref().is_none_or(|own| own.name().socket != name.socket || name.socket.is_none()) {
            state.listener = Some(self.take_name(name)?);
        }
        Ok(())
    }

    /// Frees the name, for an active endpoint to take.
    pub fn surrender(&self) -> Result<Address> {
        let mut state = self.state.lock();
        if state.listening {
            return Err(refuse!(FI_EOPBADSTATE, "a passive endpoint that listens cannot give its name away"));
        }
        Ok(state.listener.take().map_or(self.home, |listener| listener.name()))
    }

    pub fn bind(&self, events: Arc<EventQueue>) -> Result {
        events.expect_sources()?;
        let bound = &mut self.state.lock().events;
        if bound.is_some() {
            return Err(refuse!(FI_EINVAL, "the passive endpoint is already bound to an event queue"));
        }
        *bound = Some(events);
        Ok(())
    }

    pub fn set_backlog(&self, backlog: i32) -> Result {
        if backlog <= 0 {
            return Err(refuse!(FI_EINVAL, "a backlog of {backlog} has no room for a request"));
        }
        let state = &mut *self.state.lock();
        state.backlog = backlog;
        state.listener.as_mut().filter(|_| state.listening).map_or(Ok(()), |listener| listener.listen(backlog))
    }

    pub fn listen(self: &Arc<Self>) -> Result {
        let state = &mut *self.state.lock();
        let events = state.events.as_ref();
        let events = events.ok_or_else(|| refuse!(FI_ENOEQ, "a passive endpoint needs an event queue to listen"))?;
        if !state.listening {
            let listener = self.listener(&mut state.listener)?;
            listener.listen(state.backlog)?;
            events.add(self.clone(), listener.as_fd())?;
            state.listening = true;
        }
        Ok(())
    }

    /// Refuses the requests that the application has not read.
    pub fn close(&self) {
        let mut state = self.state.lock();
        let listener = state.listener.take();
        if let Some(events) = state.events.take() {
            listener.inspect(|listener| events.remove(self, listener.as_fd()));
            events.forget(state.subject);
            drop(state);
            events.wait_for_readers();
        }
    }
}

impl EventSource for Passive {
    fn advance(&self) {
        let State { listener: Some(listener), events: Some(events), subject, .. } = &mut *self.state.lock() else {
            return;
        };
        while let Some(request) = listener.next() {
            let failure = |error| Event { subject: *subject, failure: Some(error), ..Event::default() };
            events.push((self.announce)(request, *subject).unwrap_or_else(failure));
        }
    }
}
