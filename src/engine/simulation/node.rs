//! An engine with what an endpoint would give it, and memory to lend to it.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use fastrand::Rng;

use super::{
    network::{NODES, Network, Port, address},
    sharing::Callback,
};
use crate::{
    base::{EndpointKind, Flags, Order, Place, Profile, Result, Settings},
    domain::{AddressVector, Completion, Domain, QueueHead, Region, Side},
    engine::{Config, Engine, SharedReceives},
    mem::{Buffer, Entries, Loan, Threading},
};

/// What memory holds while no operation may touch it.
pub const POISON: u8 = 0xee;

pub fn poison(buffer: &Loan) {
    buffer.target().unwrap().write(0, vec![POISON; buffer.len()].as_slice().into());
}

pub fn config(order: Order) -> Config {
    Config {
        kind: EndpointKind::Rdm,
        transmit_size: 1024,
        receive_size: 1024,
        order,
        directed: true,
        with_source: true,
        source_errors: false,
        unexpected_budget: 1 << 20,
    }
}

/// Memory that each run on a thread uses anew.
pub struct Arena(Loan);

impl Arena {
    pub fn new() -> Self {
        thread_local!(static MEMORY: Loan = Loan::leak(vec![0; 64 << 20]));
        Self(MEMORY.with(Loan::clone))
    }

    pub fn take(&mut self, len: usize) -> Loan {
        let buffer = self.0.slice(0, len);
        assert_eq!(buffer.len(), len);
        poison(&buffer);
        self.0 = self.0.slice(len.next_multiple_of(8), usize::MAX);
        buffer
    }

    /// Sometimes in two spans, the second before the first.
    pub fn scatter(&mut self, rng: &mut Rng, len: usize) -> Loan {
        let (whole, cut) = (self.take(len), if rng.u8(..4) == 0 { rng.usize(..=len) } else { 0 });
        whole.slice(cut, len).join(&whole.slice(0, cut)).unwrap()
    }
}

/// An entry of a completion queue, with its outcome and the bytes that did not fit.
pub type Entry = (Completion, Result, usize);

pub struct Node {
    pub engine: Engine<Port>,
    pub domain: Arc<Domain>,
    /// Each node's `fi_addr_t` is its number.
    pub addresses: Arc<AddressVector>,
    pub context: Option<Arc<SharedReceives>>,
    pub callback: Arc<Callback>,
    network: Rc<RefCell<Network>>,
    number: usize,
    pub born: u64,
}

impl Node {
    pub fn new(network: &Rc<RefCell<Network>>, number: usize, config: Config) -> Self {
        Self::sharing(network, number, config, None)
    }

    /// With another node's address vector, if one is given.
    pub fn sharing(
        network: &Rc<RefCell<Network>>,
        number: usize,
        config: Config,
        addresses: Option<Arc<AddressVector>>,
    ) -> Self {
        let settings = Arc::new(Settings::read(&Profile::SHM, |_| None));
        let domain = Arc::new(Domain::new(settings, Threading::CONCURRENT, false, None).unwrap());
        let addresses = addresses.unwrap_or_else(|| {
            let own = Arc::new(AddressVector::new(Place::default()));
            (0..NODES).for_each(|node| assert_eq!(own.insert(address(node), None), Ok(node as u64)));
            own
        });
        let mut engine =
            Engine::new(Port::new(network, number), crate::engine::Dispatcher::new(config, domain.regions.clone()));
        [Side::Transmit, Side::Receive].into_iter().for_each(|side| engine.report().bind_queue(side, false, true));
        engine.enable(addresses.clone());
        let (callback, born) = (Arc::new(Callback(number)), network.borrow().now);
        Self { engine, domain, addresses, context: None, callback, network: network.clone(), number, born }
    }

    pub fn register(&self, memory: &Loan, base: u64, key: u64) -> Arc<Region> {
        let region = self
            .domain
            .regions
            .add(Buffer::Target(memory.clone().into_target().unwrap()), base, Flags::REMOTE_ACCESS, Some(key))
            .unwrap();
        self.network.borrow_mut().regions[self.number].insert(key, region.clone());
        region
    }

    pub fn close_region(&mut self, region: &Region) {
        self.network.borrow_mut().regions[self.number].remove(&region.key());
        self.domain.close_region(region);
        self.engine.forget_region(region.key());
    }

    /// With `progress` it is a read by the application, and without, only a look at the queue.
    pub fn next_entry(&mut self, progress: bool) -> Option<Entry> {
        let (mut words, mut source) = ([0; 6], 0);
        let mut entries = Entries::one(&mut words, &mut source);
        let left = match progress {
            true => self.engine.read(Side::Transmit, &mut entries),
            false => self.engine.report().queue(Side::Transmit).read(&mut entries),
        };
        let queue = self.engine.report().queue(Side::Transmit);
        if entries.room() > 0 {
            let failure = (left == QueueHead::Failure).then(|| queue.take_failure())??;
            return Some((failure.completion, Err(failure.error), failure.overflow));
        }
        let [context, flags, len, buffer, data, tag] = words;
        let (flags, len, buffer) = (Flags::from_bits_retain(flags), len as usize, buffer as usize);
        Some((Completion { context, flags, len, buffer, data, tag, source }, Ok(()), 0))
    }
}
