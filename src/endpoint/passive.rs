//! Passive endpoints: a name at which connection requests arrive, on either transport.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    base::{Address, Result, Settings, refuse, refuse_if},
    domain::{Event, EventQueue, EventSource, Subject},
    info::{
        self, Info,
        address::{here, open_at},
    },
    transport::{
        connector::{Listen, Request},
        shm::handshake::{self, ShmListener},
        verbs::{
            connector::{self, VerbsListener},
            device::Port,
        },
    },
};

const DEFAULT_BACKLOG: i32 = 4096;

/// Turns a request, and the info that describes it, into its `FI_CONNREQ`.
pub type Announce = Box<dyn Fn(&Info, Request, Subject) -> Result<Event> + Send + Sync>;

struct ListenerState {
    /// None until it has a name, and after it has given that away.
    listener: Option<Box<dyn Listen>>,
    listening: bool,
    backlog: i32,
    events: Option<Arc<EventQueue>>,
    subject: Subject,
}

/// Reads of its event queue drive it once it listens, and get an `FI_CONNREQ` for each request.
pub struct PassiveEndpoint {
    state: Mutex<ListenerState>,
    /// The name that it takes if it is given no other.
    home: Address,
    port: Option<Arc<Port>>,
    /// What it was opened with.
    info: Box<Info>,
    announce: Announce,
    settings: Arc<Settings>,
}

impl PassiveEndpoint {
    /// It takes the name at once, unless that has no port.
    pub fn open(settings: Arc<Settings>, info: Box<Info>, announce: Announce) -> Result<Self> {
        let (home, port) =
            (Address { place: here(&settings), ..info.source.unwrap_or_default() }, info::port(&info, &settings)?);
        let (backlog, subject) = (DEFAULT_BACKLOG, Subject::default());
        let state = Mutex::new(ListenerState { listener: None, listening: false, backlog, events: None, subject });
        let passive = Self { state, home, port, info, announce, settings };
        if home.local != 0 || home.socket.is_some_and(|socket| socket.port() != 0) {
            open_at(home, |name| passive.rename(name))?;
        }
        Ok(passive)
    }

    pub fn identify(&self, subject: Subject) {
        self.state.lock().subject = subject;
    }

    pub fn data_size(&self) -> usize {
        if self.port.is_some() { connector::DATA_SIZE } else { handshake::DATA_SIZE }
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
        refuse_if!(state.listening, FI_EOPBADSTATE, "a passive endpoint keeps its name once it listens");
        if state.listener.as_ref().is_none_or(|own| own.name().socket != name.socket || name.socket.is_none()) {
            state.listener = Some(self.take_name(name)?);
        }
        Ok(())
    }

    /// Frees the name, for an active endpoint to take.
    pub fn surrender(&self) -> Result<Address> {
        let mut state = self.state.lock();
        refuse_if!(state.listening, FI_EOPBADSTATE, "a passive endpoint that listens cannot give its name away");
        Ok(state.listener.take().map_or(self.home, |listener| listener.name()))
    }

    pub fn bind(&self, events: Arc<EventQueue>) -> Result {
        events.expect_sources()?;
        let bound = &mut self.state.lock().events;
        refuse_if!(bound.is_some(), FI_EINVAL, "the passive endpoint is already bound to an event queue");
        *bound = Some(events);
        Ok(())
    }

    pub fn set_backlog(&self, backlog: i32) -> Result {
        refuse_if!(backlog <= 0, FI_EINVAL, "a backlog of {backlog} has no room for a request");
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
            events.add(self.clone(), &listener.source())?;
            state.listening = true;
        }
        Ok(())
    }

    /// The info of a request's event.
    fn describe(&self, request: &Request) -> Result<Info> {
        let mut described =
            Info { source: Some(request.name), destination: Some(request.peer), ..(*self.info).clone() };
        described.nic = self.port.as_ref().map(|port| port.nic.clone());
        let [listener, asked] = [self.info.source, described.source].map(|name| Some(name?.socket?.ip()));
        if request.names_device && listener != asked {
            // A wildcard listener serves every device.
            described.domain.name.clear();
            let port = info::port(&described, &self.settings)?;
            described.nic = port.as_ref().map(|port| port.nic.clone()).or(described.nic);
            described.domain.name = port.map_or(self.info.domain.name.clone(), |port| port.device.clone());
        }
        Ok(described)
    }

    /// Refuses the requests that the application has not read.
    pub fn close(&self) {
        let mut state = self.state.lock();
        let listener = state.listener.take();
        if let Some(events) = state.events.take() {
            listener.inspect(|listener| events.remove(self, &listener.source()));
            events.forget(state.subject);
            drop(state);
            events.wait_for_readers();
        }
    }
}

impl EventSource for PassiveEndpoint {
    fn advance(&self) {
        let ListenerState { listener: Some(listener), events: Some(events), subject, .. } = &mut *self.state.lock()
        else {
            return;
        };
        let failure = |error| Event { subject: *subject, failure: Some(error), ..Event::default() };
        while let Some(request) = listener.next() {
            events.advance_connections();
            let event = self.describe(&request).and_then(|info| (self.announce)(&info, request, *subject));
            events.push(event.unwrap_or_else(failure));
        }
        listener.take_failure().into_iter().for_each(|error| events.push(failure(error)));
    }

    fn is_listener(&self) -> bool {
        true
    }
}
