//! Registrations that outlast the loan that they were made for, as the cache needs.

use std::sync::Arc;

use super::error::{DeviceError, Result};
use super::memory::{AccessFlags, Hold, Pinned, ProtectionDomain, Registration};
use crate::mem::Loan;

impl Hold for Registration {}

impl Pinned {
    /// Registers the loan's bytes and no others. They must be contiguous, and a target if the device may write to them.
    /// The keys are for requests on live loans of these bytes, for as long as the same pages are behind them.
    pub fn lasting(domain: &Arc<ProtectionDomain>, loan: &Loan, access: AccessFlags) -> Result<Self> {
        if !loan.live().is_contiguous() || access.contains(AccessFlags::LOCAL_WRITE) && loan.target().is_none() {
            return Err(DeviceError { call: "ibv_reg_mr", errno: libc::EINVAL });
        }
        // SAFETY: the loan is live and allows the access. Afterwards the kernel keeps the pages, our own requests name
        // only live loans, and a peer is told of the memory only for the time of a transfer.
        let registration = unsafe { Registration::new(domain, loan.address(), loan.len(), access, 0) }?;
        Ok(Self { keys: registration.keys, hold: Arc::new(registration) })
    }
}
