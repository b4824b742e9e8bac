//! An endpoint with all that it needs, which keeps each operation's buffers alive until the operation ends.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::ledger::Ledger;
use super::{Config, Done, Op, Progress, until, watch};
use crate::fabric::*;

/// Fields close in this order: the endpoint first, and the buffers of open operations after it.
pub struct Node {
    pub endpoint: Endpoint,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    regions: Mutex<HashMap<u64, Region>>,
    counters: Vec<(u64, Counter)>,
    pub queue: Queue,
    pub addresses: AddressVector,
    pub domain: Arc<Domain>,
    ledger: Mutex<Ledger>,
    /// Keeps the ledger in the queue's order when threads share the node.
    reading: Mutex<()>,
    held: AtomicBool,
    config: Config,
}

impl Progress for Node {
    fn progress(&self) {
        if !self.held.load(Relaxed) {
            self.poll();
        }
    }
}

impl Node {
    pub fn open(config: Config) -> Arc<Self> {
        Self::try_open(config).expect("opening an endpoint")
    }

    pub fn try_open(config: Config) -> Result<Arc<Self>> {
        Self::prepare(&config.domain()?, config)?.enable()
    }

    pub fn open_in(domain: &Arc<Domain>, config: Config) -> Arc<Self> {
        Self::prepare(domain, config).and_then(Self::enable).expect("opening an endpoint")
    }

    /// Opens and binds everything, and leaves the endpoint disabled.
    pub fn prepare(domain: &Arc<Domain>, config: Config) -> Result<Self> {
        Self::prepare_with(domain, config, AddressVector::open(domain, config.av_type)?)
    }

    pub fn prepare_with(domain: &Arc<Domain>, config: Config, addresses: AddressVector) -> Result<Self> {
        let (size, format, wait_obj, wait_set) = (config.queue_size, config.format, config.wait, config.wait_set as _);
        let queue =
            Queue::open_with(domain, sys::fi_cq_attr { size, format, wait_obj, wait_set, ..Default::default() })?;
        let kinds = (0..64).map(|bit| config.counted & 1 << bit).filter(|&kind| kind != 0);
        let counters = kinds.map(|kind| Ok((kind, Counter::open(domain, config.wait)?))).collect::<Result<Vec<_>>>()?;
        let endpoint = Endpoint::open(domain, &domain.info)?;
        endpoint.bind(&addresses.object, 0)?;
        endpoint.bind(&queue.object, FI_SEND | FI_RECV | if config.selective { FI_SELECTIVE_COMPLETION } else { 0 })?;
        counters.iter().try_for_each(|(kind, counter)| endpoint.bind(&counter.object, *kind))?;
        let (regions, ledger, reading, held) = Default::default();
        Ok(Self {
            endpoint,
            attachment: OnceLock::new(),
            regions,
            counters,
            queue,
            addresses,
            domain: domain.clone(),
            ledger,
            reading,
            held,
            config,
        })
    }

    pub fn enable(self) -> Result<Arc<Self>> {
        self.endpoint.enable()?;
        let node = Arc::new(self);
        node.adopt();
        Ok(node)
    }

    /// Keeps a scenario's further objects, which close just after the endpoint.
    pub fn attach(&self, objects: impl Any + Send + Sync) {
        assert!(self.attachment.set(Box::new(objects)).is_ok());
    }

    pub fn attached<T: Any>(&self) -> &T {
        self.attachment.get().and_then(|objects| objects.downcast_ref()).expect("attached objects")
    }

    /// Has this thread's waits make progress on the node.
    pub fn adopt(self: &Arc<Self>) {
        watch(Arc::<Self>::downgrade(self));
    }

    pub fn info(&self) -> &Info {
        &self.domain.info
    }

    pub fn name(&self) -> Name {
        self.endpoint.name()
    }

    pub fn insert(&self, name: Name) -> Address {
        self.addresses.insert(name).expect("fi_av_insert")
    }

    pub fn remove(&self, address: Address) {
        self.addresses.remove(address).expect("fi_av_remove");
    }

    pub fn counter(&self, kind: u64) -> &Counter {
        &self.counters.iter().find(|(counted, _)| *counted == kind).expect("a counted kind").1
    }

    /// From now on libfabric is called only when the scenario says so, as if the process were computing.
    pub fn hold(&self) {
        self.held.store(true, Relaxed);
    }

    pub fn release(&self) {
        self.held.store(false, Relaxed);
    }

    pub fn poll(&self) {
        if let Some(_order) = self.reading.try_lock() {
            self.poll_unordered();
        }
    }

    /// Lets several threads be in the provider's read at once.
    pub fn poll_unordered(&self) {
        while self.record(self.queue.read()) {}
    }

    /// Books the result of a read of the queue. Returns whether there was anything.
    pub fn record(&self, read: Result<Vec<Entry>>) -> bool {
        let read =
            read.or_else(|error| if error == FI_EAVAIL { Ok(vec![self.queue.read_error()?]) } else { Err(error) });
        if read.as_ref().is_err_and(|&error| error == FI_EAGAIN) {
            return false;
        }
        let mut ledger = self.ledger.lock();
        read.expect("reading the queue").into_iter().for_each(|entry| ledger.record(entry));
        true
    }

    /// Books an operation that `call` posts in its own way.
    pub fn post_with(
        &self,
        op: Op,
        buffers: Vec<Buffer>,
        multi_recv: bool,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<Op> {
        self.ledger.lock().open(op, buffers, multi_recv);
        call().map(|()| op).inspect_err(|_| self.ledger.lock().refused(op))
    }

    pub fn try_post_as(&self, op: Op, request: Request, transfer: Transfer) -> Result<Op> {
        let flags = if request.call == Call::Message { request.flags } else { self.config.rx_flags };
        let completes = !request.call.is_inject();
        if completes {
            let multi_recv = matches!(transfer, Transfer::Receive(_)) && flags & FI_MULTI_RECV != 0;
            self.ledger.lock().open(op, transfer.buffers(), multi_recv);
        }
        // SAFETY: the ledger keeps the buffers, and an inject call is done with them when it returns.
        let result = unsafe { self.endpoint.post(request, transfer, op.0) };
        if completes && result.is_err() {
            self.ledger.lock().refused(op);
        }
        result.map(|()| op)
    }

    pub fn try_post(&self, request: Request, transfer: Transfer) -> Result<Op> {
        self.try_post_as(Op::fresh(), request, transfer)
    }

    /// Posts, retrying for as long as the answer is `-FI_EAGAIN`.
    pub fn offer(&self, request: Request, transfer: Transfer) -> Result<Op> {
        until("room for an operation", || match self.try_post(request, transfer) {
            Err(FI_EAGAIN) => {
                self.poll();
                None
            }
            result => Some(result),
        })
    }

    pub fn post(&self, request: Request, transfer: Transfer) -> Op {
        self.offer(request, transfer).unwrap_or_else(|error| panic!("{request:?} was refused: {error:?}"))
    }

    pub fn try_flush(&self, peer: Address, kind: Flush) -> Result<Op> {
        let op = Op::fresh();
        self.ledger.lock().open(op, Vec::new(), false);
        self.endpoint.flush(peer, kind as u32, op.0).map(|()| op).inspect_err(|_| self.ledger.lock().refused(op))
    }

    pub fn flush(&self, peer: Address, kind: Flush) -> Op {
        self.try_flush(peer, kind).expect("flush")
    }

    pub fn cancel(&self, op: Op) {
        self.endpoint.cancel(op.0).expect("fi_cancel");
    }

    /// Whether an entry for the operation has been read. This does not call libfabric.
    pub fn has_ended(&self, op: Op) -> bool {
        self.ledger.lock().has_entry(op)
    }

    pub fn take(&self, op: Op) -> Option<Done> {
        self.ledger.lock().take(op)
    }

    /// The next entry for the operation, be it a success or an error.
    pub fn wait(&self, op: Op) -> Done {
        until("a completion", || {
            self.take(op).or_else(|| {
                self.poll();
                self.take(op)
            })
        })
    }

    pub fn finish(&self, op: Op) -> Done {
        self.wait(op).ok()
    }

    /// The memory of an operation that has not ended.
    pub fn memory_of(&self, op: Op) -> Option<Buffer> {
        self.ledger.lock().buffers(op).map(|buffers| Buffer::gather(&buffers))
    }

    pub fn is_settled(&self) -> bool {
        self.ledger.lock().is_settled()
    }

    /// Waits for every operation to end. Returns the entries that nobody has taken, in the order of posting.
    pub fn settle(&self) -> Vec<Done> {
        until("all operations to end", || {
            self.poll();
            self.is_settled().then_some(())
        });
        self.take_all()
    }

    pub fn take_all(&self) -> Vec<Done> {
        self.ledger.lock().take_all()
    }

    pub fn finish_all(&self) -> usize {
        self.settle().into_iter().map(Done::ok).count()
    }

    pub fn keep(&self, region: Region) -> Window {
        let window = region.window;
        assert!(self.regions.lock().insert(window.key, region).is_none(), "two regions have one key");
        window
    }

    pub fn expose_for(&self, memory: Buffer, access: u64) -> Window {
        self.keep(Region::register(&self.domain, memory, access, Op::fresh().0 & 0xFFFF_FFFF, 0).expect("fi_mr_reg"))
    }

    pub fn expose(&self, memory: Buffer) -> Window {
        self.expose_for(memory, FI_REMOTE_READ | FI_REMOTE_WRITE)
    }

    /// The local memory behind a window, or a part of one.
    pub fn exposed(&self, window: Window) -> Buffer {
        let region = &self.regions.lock()[&window.key];
        region.memory.part((window.address - region.window.address) as usize, window.len)
    }

    /// Closes a region, and returns its memory.
    pub fn withdraw(&self, window: Window) -> Buffer {
        let region = self.regions.lock().remove(&window.key).expect("a region");
        region.memory.clone()
    }
}
