//! The four messages that make a link, and the proofs in them. Nothing here does I/O.
//!
//! ```text
//!  dialler                        listener
//!    |-- request: a nonce, its address -->|   a stranger's gets no further
//!    |<-- challenge: a nonce -------------|   which proves the listener
//!    |-- response ----------------------->|   which proves the dialler, and cannot be repeated
//!    |<-- verdict ------------------------|
//! ```
//!
//! Each proof is made with the listener's secret and the job's key. It covers the request and the listener's socket, so
//! that whoever has taken over a port cannot pass the messages on to another.

use std::net::SocketAddr;

use crate::{
    base::{
        Address, Secret,
        address::{NATIVE_LEN, ip_octets},
    },
    transport::proof::{Proof, ProofKey, Purpose},
};

const MAGIC: [u8; 4] = *b"Weft";
/// It covers the frames and the engine's records too. It follows the magic in every release.
pub const VERSION: u8 = 1;
/// The magic, the version, a status, padding, a nonce and an [`Attempt`].
const START_LEN: usize = 32;
pub const ANSWER_LEN: usize = START_LEN + size_of::<Proof>();
pub const REQUEST_LEN: usize = ANSWER_LEN + NATIVE_LEN;

/// Tells a request that has crossed a link from one that comes after it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Attempt {
    /// Random above the id of its process, for the endpoint's life. It ranks the two sides.
    pub endpoint: u64,
    /// The attempts that the endpoint has begun.
    pub serial: u64,
}

impl Attempt {
    /// What Linux has for a process id.
    const PROCESS_BITS: u32 = 22;

    pub fn first(random: u64) -> Self {
        Self { endpoint: random << Self::PROCESS_BITS | u64::from(std::process::id()), serial: 0 }
    }

    pub fn process(self) -> u32 {
        self.endpoint as u32 % (1 << Self::PROCESS_BITS)
    }

    /// Whether it had begun by the time of `other`.
    pub fn precedes(self, other: Self) -> bool {
        self.endpoint == other.endpoint && self.serial <= other.serial
    }
}

/// What a listener answers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Status {
    Challenge = 1,
    Accepted,
    /// Another link or request stands in the way, for now.
    Crossed,
    Unproved,
    Version,
}

/// Why a message has not been taken.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Flaw {
    /// It is not Weft's.
    Foreign,
    Version,
    Unproved,
}

fn start(status: u8, nonce: u64, attempt: Attempt) -> Vec<u8> {
    let numbers = [nonce, attempt.endpoint, attempt.serial].map(u64::to_le_bytes);
    [&MAGIC[..], &[VERSION, status, 0, 0], numbers.as_flattened()].concat()
}

fn read_start(bytes: &[u8]) -> (u64, Attempt) {
    let [nonce, endpoint, serial] = [8, 16, 24].map(|at| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i])));
    (nonce, Attempt { endpoint, serial })
}

/// Judges as much of a request or an answer as has come.
pub fn check_beginning(bytes: &[u8]) -> Result<(), Flaw> {
    match bytes.get(MAGIC.len()) {
        _ if bytes.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) => Err(Flaw::Foreign),
        Some(&version) if version != VERSION => Err(Flaw::Version),
        _ => Ok(()),
    }
}

/// The answer to a request that is not taken. It proves nothing.
pub fn refusal(status: Status) -> Vec<u8> {
    [&start(status as u8, 0, Attempt::default())[..], &Proof::default()].concat()
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Request {
    pub nonce: u64,
    pub attempt: Attempt,
    /// The dialler's.
    pub address: Address,
}

/// One handshake, as either side has it.
pub struct Handshake {
    key: ProofKey,
    listener: SocketAddr,
    pub request: Request,
}

impl Handshake {
    pub fn new(key: ProofKey, listener: SocketAddr, request: Request) -> Self {
        Self { key, listener, request }
    }

    /// What every proof covers.
    fn subject(&self) -> Vec<u8> {
        let (Request { nonce, attempt, address }, at) = (self.request, self.listener);
        [&start(0, nonce, attempt)[..], &address.to_native(), &ip_octets(at.ip()), &at.port().to_le_bytes()].concat()
    }

    fn check(&self, purpose: Purpose, more: &[u8], proof: &Proof) -> Result<(), Flaw> {
        self.key.verify(purpose, &[&self.subject(), more], proof).then_some(()).ok_or(Flaw::Unproved)
    }

    pub fn request_bytes(&self) -> Vec<u8> {
        let Request { nonce, attempt, address } = self.request;
        let proof = self.key.prove(Purpose::Request, &[&self.subject()]);
        let masked = Address { secret: self.key.mask(address.secret, &proof), ..address };
        [&start(0, nonce, attempt)[..], &proof, &masked.to_native()].concat()
    }

    /// The listener's first step.
    pub fn from_request(key: ProofKey, listener: SocketAddr, bytes: &[u8; REQUEST_LEN]) -> Result<Self, Flaw> {
        check_beginning(bytes)?;
        let ((nonce, attempt), proof) = (read_start(bytes), std::array::from_fn(|i| bytes[START_LEN + i]));
        let masked = bytes.last_chunk().and_then(Address::from_own_native).ok_or(Flaw::Unproved)?;
        let secret: Secret = key.mask(masked.secret, &proof);
        let this = Self::new(key, listener, Request { nonce, attempt, address: Address { secret, ..masked } });
        this.check(Purpose::Request, &[], &proof).map(|()| this)
    }

    /// A challenge, or a verdict on the response to it.
    pub fn answer(&self, status: Status, nonce: u64, attempt: Attempt) -> Vec<u8> {
        let start = start(status as u8, nonce, attempt);
        [&start[..], &self.key.prove(Purpose::Acceptance, &[&self.subject(), &start])].concat()
    }

    /// Gives the status, the listener's nonce and its latest attempt.
    pub fn read_answer(&self, bytes: &[u8; ANSWER_LEN]) -> Result<(Status, u64, Attempt), Flaw> {
        check_beginning(bytes)?;
        let all = [Status::Challenge, Status::Accepted, Status::Crossed, Status::Unproved, Status::Version];
        let status = all.into_iter().find(|&status| status as u8 == bytes[5]).ok_or(Flaw::Foreign)?;
        let ((nonce, attempt), proof) = (read_start(bytes), std::array::from_fn(|i| bytes[START_LEN + i]));
        if !matches!(status, Status::Unproved | Status::Version) {
            self.check(Purpose::Acceptance, &bytes[..START_LEN], &proof)?;
        }
        Ok((status, nonce, attempt))
    }

    pub fn response(&self, challenge: u64) -> Proof {
        self.key.prove(Purpose::Response, &[&self.subject(), &challenge.to_le_bytes()])
    }

    pub fn check_response(&self, challenge: u64, response: &Proof) -> Result<(), Flaw> {
        self.check(Purpose::Response, &challenge.to_le_bytes(), response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{AuthKey, TcpPort};

    const SECRET: u64 = u64::from_le_bytes(*b"a secret");

    fn key(secret: u64, job: &str) -> ProofKey {
        ProofKey::new(Secret(secret), Some(&AuthKey(job.as_bytes().into())))
    }

    fn at(port: u16) -> SocketAddr {
        ([10, 0, 0, 2], port).into()
    }

    fn dialler() -> Handshake {
        let address =
            Address { socket: Some(at(9)), tcp: TcpPort::AtSocket, secret: Secret(SECRET), ..Address::default() };
        Handshake::new(key(1, "job"), at(7), Request { nonce: 5, attempt: Attempt { endpoint: 3, serial: 4 }, address })
    }

    fn listen(key: ProofKey, port: u16, request: &[u8]) -> Result<Handshake, Flaw> {
        Handshake::from_request(key, at(port), request.try_into().unwrap())
    }

    #[test]
    fn each_side_proves_itself_and_no_secret_is_sent() {
        let (dialler, request) = (dialler(), dialler().request_bytes());
        assert!(!request.windows(8).any(|bytes| bytes == SECRET.to_le_bytes()));
        let listener = listen(key(1, "job"), 7, &request).unwrap();
        assert_eq!(listener.request, dialler.request);
        let challenge = listener.answer(Status::Challenge, 77, Attempt::default());
        assert_eq!(
            dialler.read_answer(&challenge.try_into().unwrap()),
            Ok((Status::Challenge, 77, Attempt::default()))
        );
        assert_eq!(listener.check_response(77, &dialler.response(77)), Ok(()));
        assert_eq!(listener.check_response(78, &dialler.response(77)), Err(Flaw::Unproved), "a repeated response");
    }

    #[test]
    fn another_secret_key_or_socket_proves_nothing() {
        for (key, port) in [(key(2, "job"), 7), (key(1, "other"), 7), (key(1, "job"), 8)] {
            assert_eq!(listen(key, port, &dialler().request_bytes()).err(), Some(Flaw::Unproved));
        }
        let impostor = Handshake { key: key(2, "job"), ..dialler() };
        let answer = impostor.answer(Status::Accepted, 1, Attempt::default());
        assert_eq!(dialler().read_answer(&answer.try_into().unwrap()), Err(Flaw::Unproved));
    }

    #[test]
    fn no_change_to_a_request_changes_what_is_accepted() {
        for bit in 0..8 * REQUEST_LEN {
            let mut bytes = dialler().request_bytes();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let taken = listen(key(1, "job"), 7, &bytes).map(|listener| listener.request);
            assert!(taken.is_err() || taken == Ok(dialler().request), "bit {bit}");
            assert_eq!(taken == Err(Flaw::Version), bit / 8 == MAGIC.len());
        }
    }
}
