//! How peers on a network show that they know an address's secret and the job's key, and send neither.
//!
//! Both go into one [`ProofKey`], and a proof is a keyed hash (SipHash-2-4) of what it vouches for. Nothing here does
//! I/O, or knows what a transport sends.

use std::fmt::Display;

use siphasher::{sip::SipHasher24, sip128};
use subtle::ConstantTimeEq;

use crate::{
    base::{AuthKey, Result, Secret},
    os::{host::refused, process::random},
};

/// The refusals that an endpoint warns of.
const WARNINGS: u32 = 8;

pub type Proof = [u8; 8];

/// What a hash is for, so that none can stand in for another.
#[derive(Clone, Copy)]
pub enum Purpose {
    Request = 1,
    Acceptance = 2,
    Mask = 3,
    Response = 4,
}

pub fn new_secret() -> Result<Secret> {
    Ok(Secret(random().map_err(refused("getrandom"))?.max(1)))
}

/// What a listener shares with those who may connect to it. With no secret and no job key, anybody can make it.
pub struct ProofKey(SipHasher24);

impl ProofKey {
    pub fn new(listener: Secret, job: Option<&AuthKey>) -> Self {
        let known = [&listener.0.to_le_bytes()[..], job.map_or(&[][..], |key| &key.0)].concat();
        Self(SipHasher24::new_with_key(&sip128::SipHasher24::new().hash(&known).as_bytes()))
    }

    /// For one purpose, only the last part may vary in length.
    pub fn prove(&self, purpose: Purpose, parts: &[&[u8]]) -> Proof {
        self.0.hash(&[&[purpose as u8][..], &parts.concat()].concat()).to_le_bytes()
    }

    /// Takes the same time wherever the proof is wrong.
    pub fn verify(&self, purpose: Purpose, parts: &[&[u8]], proof: &Proof) -> bool {
        self.prove(purpose, parts).ct_eq(proof).into()
    }

    /// Hides a secret, or brings it back. `proof` has to cover that secret, so that no other gets the same mask.
    pub fn mask(&self, secret: Secret, proof: &Proof) -> Secret {
        Secret(secret.0 ^ u64::from_le_bytes(self.prove(Purpose::Mask, &[proof])))
    }
}

/// Keeps strangers from filling a listener's log.
#[derive(Default)]
pub struct Refusals(u32);

impl Refusals {
    pub fn warn(&mut self, caller: impl Display, cause: impl Display) {
        if self.0 < WARNINGS {
            self.0 += 1;
            let last = if self.0 == WARNINGS { "; further refusals are not logged" } else { "" };
            log::warn!("refusing a connection from {caller}: {cause}{last}");
        }
    }
}
