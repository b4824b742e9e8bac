//! The registration cache, for memory that comes with no descriptor.
//!
//! A mapping can have only one userfaultfd, and the limit on locked memory is the process's, so the caches of all
//! protection domains share one `Monitor`. It has the threads, `changes` is what they have read, `areas` what is watched,
//! `entries` what is cached, and `exposed` what peers reach by themselves.

mod areas;
mod changes;
mod entries;
mod exposed;
mod monitor;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::device::{AccessFlags, Pinned, PinnedRegion, ProtectionDomain};
use crate::{base::Settings, mem::Loan, os::fork::Owner};
use entries::Wanted;
use monitor::Monitor;

pub struct RegistrationCache {
    domain: Arc<ProtectionDomain>,
    size: usize,
    monitor: OnceLock<Option<Arc<Monitor>>>,
    owner: Owner,
}

impl RegistrationCache {
    pub fn new(domain: &Arc<ProtectionDomain>, settings: &Settings) -> Self {
        Self { domain: domain.clone(), size: settings.cache_size, monitor: OnceLock::new(), owner: Owner::current() }
    }

    /// A registration that covers the loan with at least these rights, or `None` if it cannot be watched or pinned.
    pub fn pin(&self, loan: &Loan, access: AccessFlags) -> Option<Pinned> {
        let (monitor, bytes) = self.prepare(loan, access)?;
        let wanted = Wanted { domain: self.id(), bytes, access, is_target: loan.target().is_some() };
        monitor.pin(wanted, self.size, |access| Pinned::lasting(&self.domain, loan, access))
    }

    /// A registration of the loan alone, for peers to reach with no call of ours. It is revoked before a thread that
    /// changes any watched mapping goes on, and when the loan ends.
    pub fn expose(&self, loan: &Loan, access: AccessFlags, shift: u64) -> Option<Pinned> {
        let (monitor, bytes) = self.prepare(loan, access)?;
        monitor.expose(bytes, || PinnedRegion::shifted(&self.domain, loan.clone(), access, shift).map(Pinned::from))
    }

    /// Drops the idle entries of every domain, and says whether there were any.
    pub fn evict(&self) -> bool {
        !self.owner.is_inherited() && Monitor::running().is_some_and(|monitor| monitor.evict())
    }

    fn prepare(&self, loan: &Loan, access: AccessFlags) -> Option<(&Arc<Monitor>, Range<usize>)> {
        let is_allowed = loan.target().is_some() || !access.contains(AccessFlags::LOCAL_WRITE);
        if self.size == 0 || self.owner.is_inherited() || loan.has_ended() || !is_allowed {
            return None;
        }
        let bytes = loan.address()..loan.address().checked_add(loan.len()).filter(|&end| end <= isize::MAX as usize)?;
        if bytes.is_empty() || !loan.live().is_contiguous() {
            return None;
        }
        Some((self.monitor()?, bytes))
    }

    /// Starting the threads is the deepest that a call goes in its stack, so `get_or_init` must not add its frames.
    fn monitor(&self) -> Option<&Arc<Monitor>> {
        if self.monitor.get().is_none() {
            _ = self.monitor.set(Monitor::shared());
        }
        self.monitor.get()?.as_ref()
    }

    fn id(&self) -> usize {
        Arc::as_ptr(&self.domain).addr()
    }
}

impl Drop for RegistrationCache {
    fn drop(&mut self) {
        if let Some(Some(monitor)) = self.monitor.get().filter(|_| !self.owner.is_inherited()) {
            monitor.forget(self.id());
        }
    }
}
