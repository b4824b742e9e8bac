//! A device's asynchronous events: fatal errors, ports that go down, and a queue pair's last receive.
//!
//! Their descriptor belongs to the device's context, which librdmacm gives to all its users in the process. So one
//! table serves all endpoints, and events are read only when they have been left there: a library that waits for them
//! keeps them, and our timeouts stand in.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use parking_lot::Mutex;

use super::library::loaded;
use super::port::Port;
use super::queue_pair::{QueuePair, Queues};
use crate::os::{poll::wait_readable, process::coarse_time};
use crate::sys::verbs as sys;

/// How long events are left for another reader.
const COURTESY: Duration = Duration::from_millis(20);

/// Objects and contexts are known by their addresses, which are never followed.
struct EventTable {
    /// What is watched, and whether it has had its event.
    objects: BTreeMap<usize, bool>,
    failed_contexts: BTreeSet<usize>,
    down_ports: BTreeSet<(usize, i32)>,
    /// Since when a context's descriptor has been found readable.
    unread_since: BTreeMap<usize, Duration>,
}

static TABLE: Mutex<EventTable> = Mutex::new(EventTable {
    objects: BTreeMap::new(),
    failed_contexts: BTreeSet::new(),
    down_ports: BTreeSet::new(),
    unread_since: BTreeMap::new(),
});

impl EventTable {
    fn read(&mut self, port: &Port) {
        let (library, context, now) = (loaded(), port.context(), coarse_time());
        // SAFETY: the port keeps its context, and so the descriptor, open.
        let descriptor = unsafe { BorrowedFd::borrow_raw((*context).async_fd) };
        if wait_readable(descriptor, Some(Duration::ZERO)) {
            if now < *self.unread_since.entry(context.addr()).or_insert(now) + COURTESY {
                return;
            }
            let Ok(flags) = fcntl(descriptor, FcntlArg::F_GETFL).map(OFlag::from_bits_retain) else { return };
            if fcntl(descriptor, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK)).is_ok() {
                let mut event = MaybeUninit::zeroed();
                // SAFETY: the call fills the event in. Each is acknowledged, which destroying its object waits for.
                unsafe {
                    while library.ibv_get_async_event(context, event.as_mut_ptr()) == 0 {
                        self.note(context.addr(), event.assume_init_ref());
                        library.ibv_ack_async_event(event.as_mut_ptr());
                    }
                }
                // This has just worked with the same descriptor.
                _ = fcntl(descriptor, FcntlArg::F_SETFL(flags));
            }
        }
        self.unread_since.remove(&context.addr());
    }

    fn note(&mut self, context: usize, event: &sys::ibv_async_event) {
        // SAFETY: the union began as zeros, and its members are plain numbers and addresses.
        let (object, port) = unsafe { (event.element.qp.addr(), event.element.port_num) };
        match event.event_type {
            sys::IBV_EVENT_DEVICE_FATAL => _ = self.failed_contexts.insert(context),
            sys::IBV_EVENT_PORT_ERR => _ = self.down_ports.insert((context, port)),
            sys::IBV_EVENT_PORT_ACTIVE => _ = self.down_ports.remove(&(context, port)),
            sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR | sys::IBV_EVENT_QP_LAST_WQE_REACHED => {
                self.objects.entry(object).and_modify(|has_happened| *has_happened = true);
            }
            _ => {}
        }
    }
}

/// One object's place in the table. Drop it before the object, whose address another may get.
struct WatchedObject(usize);

impl WatchedObject {
    fn new<T>(object: *mut T) -> Self {
        TABLE.lock().objects.insert(object.addr(), false);
        Self(object.addr())
    }

    fn has_had_event(&self) -> bool {
        TABLE.lock().objects.get(&self.0) == Some(&true)
    }
}

impl Drop for WatchedObject {
    fn drop(&mut self) {
        TABLE.lock().objects.remove(&self.0);
    }
}

/// Tells when a failed queue pair takes no more from its shared receive queue. One that is destroyed earlier may take a
/// buffer with it. Drop this before the queue pair.
pub struct LastReceive(WatchedObject);

impl LastReceive {
    /// `None` if there is nothing to wait for. The kernel's software devices flush within the call, and need not tell.
    pub fn of(queue_pair: &QueuePair) -> Option<Self> {
        let Queues { shared_receives, domain, .. } = &queue_pair.queues;
        (shared_receives.is_some() && !domain.port().posts_by_system_call)
            .then(|| Self(WatchedObject::new(queue_pair.raw.as_ptr())))
    }

    /// As of the last [`AsyncEvents::read`].
    pub fn is_reached(&self) -> bool {
        self.0.has_had_event()
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Fault {
    Device,
    CompletionQueue,
    SharedReceiveQueue,
    /// The only one that can pass.
    PortDown,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "a fatal error (IBV_EVENT_DEVICE_FATAL)",
            Self::CompletionQueue => "a broken completion queue (IBV_EVENT_CQ_ERR)",
            Self::SharedReceiveQueue => "a broken shared receive queue (IBV_EVENT_SRQ_ERR)",
            Self::PortDown => "that its port is down (IBV_EVENT_PORT_ERR)",
        })
    }
}

/// The events that concern one endpoint's queues.
pub struct AsyncEvents {
    completions: WatchedObject,
    shared_receives: Option<WatchedObject>,
    /// Last, so that they outlive their places in the table.
    queues: Queues,
}

impl AsyncEvents {
    pub fn new(queues: &Queues) -> Self {
        Self {
            completions: WatchedObject::new(queues.send_completions.raw()),
            shared_receives: queues.shared_receives.as_ref().map(|shared| WatchedObject::new(shared.raw.as_ptr())),
            queues: queues.clone(),
        }
    }

    /// Reads the device's events, with a system call, and gives the worst that is wrong now.
    pub fn read(&self) -> Option<Fault> {
        let port = self.queues.domain.port();
        let (mut table, context) = (TABLE.lock(), port.context().addr());
        table.read(port);
        let has_failed = table.failed_contexts.contains(&context);
        let is_down = table.down_ports.contains(&(context, port.number.into()));
        drop(table);
        match () {
            _ if has_failed => Some(Fault::Device),
            _ if self.completions.has_had_event() => Some(Fault::CompletionQueue),
            _ if self.shared_receives.as_ref().is_some_and(WatchedObject::has_had_event) => {
                Some(Fault::SharedReceiveQueue)
            }
            _ => is_down.then_some(Fault::PortDown),
        }
    }
}
