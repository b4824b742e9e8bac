//! Scalable endpoints. The transmit and the receive context of one index are the two sides of an engine endpoint,
//! whose address has that index as its context. Different indices share nothing.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{base::Setup, bindings::Binding, engine_endpoint::EngineEndpoint};
use crate::{
    base::{Address, Error, Flags, Result, limits::CONTEXTS, quirks, refuse, refuse_if},
    domain::{Domain, Side},
    engine::Config,
};

/// Names that are chosen for the first context, only to find a later one's taken, before an open gives up.
const ATTEMPTS: usize = 64;

/// The endpoints of all indices. They are opened together, so that they have one name, and are closed together.
pub struct ScalableEndpoint {
    pub(super) endpoints: Vec<Arc<EngineEndpoint>>,
    /// For each side, which contexts are open.
    open: Mutex<[Vec<bool>; 2]>,
}

fn open_all(domain: &Arc<Domain>, setup: &Setup, count: usize) -> Result<Vec<Arc<EngineEndpoint>>> {
    let open = |source| EngineEndpoint::open(domain, Setup { source, is_context: true, ..setup.clone() });
    let mut endpoints = vec![open(Address { context: 0, ..setup.source })?];
    let name = endpoints[0].name();
    for index in 1..count {
        endpoints.push(open(Address { context: index as u8, ..name })?);
    }
    Ok(endpoints)
}

impl ScalableEndpoint {
    pub(super) fn open(domain: &Arc<Domain>, setup: &Setup, counts: [usize; 2]) -> Result<Self> {
        let count = counts[0].max(counts[1]);
        if count > CONTEXTS {
            return Err(refuse!(FI_EINVAL, "a scalable endpoint has at most {CONTEXTS} contexts a side, none shared"));
        }
        domain.expect_threads();
        let is_named = setup.source.local != 0 || setup.source.socket.is_some_and(|socket| socket.port() != 0);
        let mut attempts = (0..if is_named { 1 } else { ATTEMPTS }).map(|_| open_all(domain, setup, count));
        let endpoints = attempts.find(|opened| !matches!(opened, Err(Error::FI_EADDRINUSE)));
        let endpoints = endpoints.unwrap_or(Err(Error::FI_EADDRINUSE))?;
        Ok(Self { endpoints, open: Mutex::new(counts.map(|count| vec![false; count])) })
    }

    /// What each index is opened with.
    pub fn config(&self) -> &Config {
        &self.endpoints[0].setup.config
    }

    pub fn bind(&self, binding: &Binding, flags: Flags) -> Result {
        if !matches!(binding, Binding::Addresses(..) | Binding::Events(_)) {
            return Err(refuse!(FI_EINVAL, "queues and counters are bound to the contexts of a scalable endpoint"));
        }
        self.endpoints.iter().try_for_each(|endpoint| endpoint.bind(binding.clone(), flags))
    }

    pub(super) fn context(self: &Arc<Self>, side: Side, index: usize) -> Result<ScalableContext> {
        let open = &mut self.open.lock()[side as usize];
        let count = open.len();
        let is_open = open.get_mut(index);
        let is_open =
            is_open.ok_or_else(|| refuse!(FI_EINVAL, "the endpoint was opened with {count} {side:?} contexts"))?;
        refuse_if!(std::mem::replace(is_open, true), FI_EBUSY, "{side:?} context {index} is already open");
        Ok(ScalableContext { parent: self.clone(), side, index })
    }
}

impl Drop for ScalableEndpoint {
    fn drop(&mut self) {
        self.endpoints.iter().for_each(EngineEndpoint::close);
    }
}

/// An open context. Its operations and its bindings end with it.
pub struct ScalableContext {
    parent: Arc<ScalableEndpoint>,
    side: Side,
    index: usize,
}

impl ScalableContext {
    pub fn endpoint(&self) -> &Arc<EngineEndpoint> {
        &self.parent.endpoints[self.index]
    }

    /// Binding the scalable endpoint's own address vector again changes nothing.
    pub fn bind(&self, binding: Binding, flags: Flags) -> Result {
        let bound = self.endpoint().bindings.lock().addresses.clone();
        match (&binding, bound) {
            (Binding::Addresses(addresses, _), Some(bound)) if Arc::ptr_eq(addresses, &bound) => Ok(()),
            (Binding::Addresses(..), _) => {
                Err(refuse!(FI_EINVAL, "an address vector is bound to the scalable endpoint"))
            }
            _ => self.endpoint().bind(binding, quirks::context_bind_flags(flags, self.side.opposite().operations())),
        }
    }
}

impl Drop for ScalableContext {
    fn drop(&mut self) {
        self.endpoint().close_side(self.side);
        self.parent.open.lock()[self.side as usize][self.index] = false;
    }
}
