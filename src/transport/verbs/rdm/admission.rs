//! Who gets a link: the proofs in a request and in its acceptance, both made with the listener's secret.

use std::net::SocketAddr;

use super::{
    endpoint::Verbs,
    link::LinkRole,
    wire::{Attempt, LinkAcceptance, LinkRequest, RejectReason, VERSION},
};
use crate::{
    base::{Error, Result, Secret, refuse},
    transport::{proof::ProofKey, verbs::device::CmId},
};

impl Verbs {
    fn key(&self, listener: Secret) -> ProofKey {
        ProofKey::new(listener, self.settings.auth_key.as_ref())
    }

    /// Where we listen.
    fn own_socket(&self) -> SocketAddr {
        let port = self.address.socket.map_or(0, |socket| socket.port());
        SocketAddr::new(self.port().address.ip(), port.wrapping_add(self.address.context.into()))
    }

    /// The request of a link that we dial, with its key and its listener. A probe of a host has none.
    fn own_request(&self, index: usize) -> Option<(LinkRequest, ProofKey, SocketAddr)> {
        let link = self.links.get(index).filter(|link| link.role == LinkRole::Primary)?;
        let dial = self.dials.get(&link.peer)?;
        let request = LinkRequest { attempt: Attempt { serial: link.serial(), ..self.attempt }, address: self.address };
        Some((request, self.key(dial.secret), dial.socket))
    }

    pub(super) fn request_data(&self, index: usize) -> Vec<u8> {
        self.own_request(index).map_or(vec![VERSION], |(request, key, to)| request.encode(&key, to))
    }

    /// The first step for a request that has come. A refusal changes nothing but the count of warnings.
    pub(super) fn check_request(&mut self, id: &CmId, data: &[u8]) -> std::result::Result<LinkRequest, RejectReason> {
        let from = id.peer_address().ok_or(RejectReason::Unproved)?.ip();
        let checked = LinkRequest::decode(data, &self.key(self.address.secret), from, self.own_socket());
        checked.inspect_err(|&reason| match reason {
            RejectReason::Version => {
                self.refusals.warn(from, format_args!("it is no RDM endpoint with version {VERSION} of the protocol"))
            }
            _ => self.refusals.warn(from, "it lacks the secret in this endpoint's address, or its auth_key differs"),
        })
    }

    pub(super) fn acceptance_data(&self, request: &LinkRequest, acceptance: &LinkAcceptance) -> Vec<u8> {
        request.accept(acceptance, &self.key(self.address.secret), self.own_socket())
    }

    pub(super) fn check_acceptance(&self, index: usize, data: &[u8]) -> Result<LinkAcceptance> {
        match (LinkAcceptance::decode(data), self.own_request(index)) {
            (Some(answer), Some((request, key, to))) if request.is_accepted(&answer, data, &key, to) => Ok(answer),
            (Some(_), Some((_, _, to))) => Err(refuse!(
                FI_EACCES,
                "what accepted at {to} lacks the secret in its address, or its auth_key differs"
            )),
            _ => Err(refuse!(FI_EIO, "what accepted our connection is not an RDM endpoint of this version of Weft")),
        }
    }

    /// The error of a link whose proof the peer has refused.
    pub(super) fn unproved(&self, index: usize) -> Error {
        let cause = match self.dials.get(&self.links[index].peer).map(|dial| dial.secret) {
            Some(Secret::NONE) => "it wants a secret, which only the address from its fi_getname has",
            _ => "the secret in its address is wrong, or that of an earlier endpoint",
        };
        let variable = self.settings.profile.variable("auth_key");
        refuse!(FI_EACCES, "the peer refuses us: {cause}; or its auth_key ({variable}) differs from ours")
    }
}
