//! What travels between two RDM endpoints: connection data, and the frame around each message.
//! Everything that a peer sent is checked here.

use std::net::{IpAddr, SocketAddr};

use crate::{
    base::{Address, Path, address::ip_octets},
    mem::{View, ViewMut},
    transport::{
        EXTRA_WORDS, Header, Outgoing, PRIVATE_KINDS, Record,
        proof::{Proof, ProofKey, Purpose},
        verbs::{device::RemoteMemory, rdma::NoteWords},
    },
};

/// Frames are in the sender's byte order, so that is part of the version.
pub const VERSION: u8 = 5 | (cfg!(target_endian = "big") as u8) << 7;
/// The payload that every endpoint's buffers take. A peer says if its own take more.
pub const LEAST_FRAGMENT: u16 = 8192;
const HEADER: usize = 24;

/// The largest frame with such a payload, in whole cache lines.
pub const fn frame_size(fragment: u16) -> usize {
    (HEADER + 8 * EXTRA_WORDS + fragment as usize).next_multiple_of(64)
}

const CONTROL: u8 = PRIVATE_KINDS;
const GOODBYE: u8 = PRIVATE_KINDS + 1;
const NOTE: u8 = PRIVATE_KINDS + 2;
/// That of a frame whose extra words are a note about RDMA.
pub const NOTE_HEADER: Header = Header { kind: NOTE, flags: 0, words: [0; 2] };
pub const NOTE_LEN: usize = HEADER + size_of::<NoteWords>();
/// A whole frame that says that the link is being reset or retired on purpose.
pub const GOODBYE_FRAME: [u64; 3] = [GOODBYE as u64, 0, 0];

/// One attempt to connect. `endpoint` is random, and `serial` grows with each link that it makes.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Attempt {
    pub endpoint: u32,
    pub serial: u32,
}

impl Attempt {
    pub const SERIALS: u32 = 1 << 24;

    /// Whether the same endpoint made this one before `other`.
    pub fn precedes(self, other: Self) -> bool {
        self.endpoint == other.endpoint && self.serial.wrapping_sub(other.serial) & (Self::SERIALS / 2) != 0
    }

    fn encode(self) -> [u8; 8] {
        (u64::from(VERSION) | u64::from(self.serial) << 8 | u64::from(self.endpoint) << 32).to_le_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (word, rest) = bytes.split_first_chunk().filter(|(word, _)| word[0] == VERSION)?;
        let word = u64::from_le_bytes(*word);
        Some((Self { endpoint: (word >> 32) as u32, serial: word as u32 >> 8 }, rest))
    }
}

/// A connection request's data: the attempt, the dialler's compact address with its secret masked, and a proof. That is
/// 53 of the 56 bytes that InfiniBand allows. The connection itself tells the dialler's IP address.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct LinkRequest {
    pub attempt: Attempt,
    pub address: Address,
}

impl LinkRequest {
    /// What the proof covers. `to` is the listener's socket.
    fn statement(&self, to: SocketAddr) -> Vec<u8> {
        [&self.attempt.encode()[..], &self.address.to_native(), &ip_octets(to.ip()), &to.port().to_le_bytes()].concat()
    }

    pub fn encode(&self, key: &ProofKey, to: SocketAddr) -> Vec<u8> {
        let proof = key.prove(Purpose::Request, &[&self.statement(to)]);
        let masked = Address { secret: key.mask(self.address.secret, &proof), ..self.address };
        [&self.attempt.encode()[..], &masked.to_compact(), &proof].concat()
    }

    /// Gives only a request that is proved.
    pub fn decode(bytes: &[u8], key: &ProofKey, from: IpAddr, to: SocketAddr) -> Result<Self, RejectReason> {
        let split = |(attempt, rest): (Attempt, &[u8])| {
            let (address, rest) = rest.split_first_chunk()?;
            Some((attempt, *address, *rest.first_chunk()?))
        };
        let (attempt, address, proof) = Attempt::decode(bytes).and_then(split).ok_or(RejectReason::Version)?;
        let masked = Address::from_compact(&address, from).filter(|it| it.rdma).ok_or(RejectReason::Unproved)?;
        let request = Self { attempt, address: Address { secret: key.mask(masked.secret, &proof), ..masked } };
        key.verify(Purpose::Request, &[&request.statement(to)], &proof).then_some(request).ok_or(RejectReason::Unproved)
    }

    /// The data that accepts this request: the acceptance, and a proof of both.
    pub fn accept(&self, acceptance: &LinkAcceptance, key: &ProofKey, to: SocketAddr) -> Vec<u8> {
        let bytes = acceptance.encode();
        [&bytes[..], &key.prove(Purpose::Acceptance, &[&self.statement(to), &bytes])].concat()
    }

    /// Whether `bytes`, from which `acceptance` was read, are that.
    pub fn is_accepted(&self, acceptance: &LinkAcceptance, bytes: &[u8], key: &ProofKey, to: SocketAddr) -> bool {
        let said = acceptance.encode();
        let proof: Option<&Proof> = bytes.get(said.len()..).and_then(<[u8]>::first_chunk);
        proof.is_some_and(|proof| key.verify(Purpose::Acceptance, &[&self.statement(to), &said], proof))
    }
}

const MAGIC: &[u8; 4] = b"Weft";

/// An acceptance's data.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct LinkAcceptance {
    pub attempt: Attempt,
    pub credits: u16,
    /// The payload that the sender's buffers take.
    pub fragment: u16,
    pub probe_page: RemoteMemory,
    pub note: NoteWords,
}

impl LinkAcceptance {
    pub fn encode(&self) -> Vec<u8> {
        let RemoteMemory { address, key } = self.probe_page;
        let note = self.note.map(u64::to_ne_bytes);
        [
            MAGIC,
            &self.attempt.encode()[..],
            &self.credits.to_le_bytes(),
            &self.fragment.to_le_bytes(),
            &address.to_le_bytes(),
            &key.to_le_bytes(),
            note.as_flattened(),
        ]
        .concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (attempt, rest) = Attempt::decode(bytes.strip_prefix(MAGIC)?)?;
        let (credits, rest) = rest.split_first_chunk()?;
        let (fragment, rest) = rest.split_first_chunk()?;
        let (address, rest) = rest.split_first_chunk()?;
        let probe_page =
            RemoteMemory { address: u64::from_le_bytes(*address), key: u32::from_le_bytes(*rest.first_chunk()?) };
        let [credits, fragment] = [*credits, *fragment].map(u16::from_le_bytes);
        Some(Self { attempt, credits, fragment, probe_page, note: View::from(rest).words_at(4)? })
    }
}

/// A rejection's data. Its form is the same in every version.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum RejectReason {
    /// The peer's own request wins, or has won.
    Crossed = 1,
    Version = 2,
    /// The peer has reached a limit, which its own warning names.
    Limit = 3,
    /// The request was not made with the secret and the key that the peer has.
    Unproved = 4,
}

impl RejectReason {
    pub fn encode(self) -> Vec<u8> {
        [MAGIC, &[self as u8][..]].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let code = *bytes.strip_prefix(MAGIC)?.first()?;
        [Self::Crossed, Self::Version, Self::Limit, Self::Unproved].into_iter().find(|&reason| reason as u8 == code)
    }
}

/// Flow control, which rides on every frame.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Stamp {
    pub grant: u16,
    pub hold: bool,
}

/// What a frame with no record carries besides its stamp.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ControlFrame {
    /// Where a probe may read.
    pub probe_page: RemoteMemory,
    /// The payload that the sender's buffers take.
    pub fragment: u16,
    /// Asks for unused credits back.
    pub recall: bool,
    pub surrendered: u16,
    /// The sender has no more use for the link, and sends no record until it has a goodbye or a `stay`.
    pub leave: bool,
    pub stay: bool,
}

impl ControlFrame {
    pub fn header(self) -> Header {
        let counts = u64::from(self.surrendered) | u64::from(self.fragment) << 16;
        let words = [self.probe_page.address, u64::from(self.probe_page.key) | counts << 32];
        Header {
            kind: CONTROL,
            flags: u8::from(self.recall) | u8::from(self.leave) << 1 | u8::from(self.stay) << 2,
            words,
        }
    }
}

pub enum Frame<'a> {
    Record(Record<'a>),
    Control(ControlFrame),
    Note(NoteWords),
    Goodbye,
}

#[inline(always)]
pub fn frame_len(record: &Outgoing) -> usize {
    HEADER + size_of_val(record.extra) + record.payload.len()
}

/// Writes a frame, and gives its length.
#[inline(always)]
pub fn write(mut to: ViewMut, stamp: Stamp, record: &Outgoing) -> usize {
    let Header { kind, flags, words } = record.header;
    let first = u64::from(kind)
        | u64::from(flags) << 8
        | (record.extra.len() as u64) << 16
        | u64::from(stamp.hold) << 24
        | u64::from(stamp.grant) << 32;
    for (index, word) in [first, words[0], words[1]].into_iter().enumerate() {
        View::from(&[word][..]).copy_to(to.skip(8 * index));
    }
    let start = HEADER + View::from(record.extra).copy_to(to.skip(HEADER));
    record.payload.copy_to(to.skip(start));
    start + record.payload.len()
}

#[inline(always)]
pub fn read(from: View<'_>) -> Option<(Stamp, Frame<'_>)> {
    let mut words = [0; 3];
    let &[first, second, third] = from.slice(0, HEADER).read_words(&mut words)? else { return None };
    let header = Header { kind: first as u8, flags: (first >> 8) as u8, words: [second, third] };
    let stamp = Stamp { grant: (first >> 32) as u16, hold: first >> 24 & 1 != 0 };
    let extra = 8 * usize::from((first >> 16) as u8);
    let frame = match header.kind {
        ..PRIVATE_KINDS if extra <= 8 * EXTRA_WORDS && HEADER + extra <= from.len() => Frame::Record(Record {
            header,
            extra: from.slice(HEADER, extra),
            payload: from.slice(HEADER + extra, usize::MAX),
            path: Path::VerbsSend,
        }),
        CONTROL => Frame::Control(ControlFrame {
            probe_page: RemoteMemory { address: second, key: third as u32 },
            recall: header.flags & 1 != 0,
            leave: header.flags & 2 != 0,
            stay: header.flags & 4 != 0,
            surrendered: (third >> 32) as u16,
            fragment: (third >> 48) as u16,
        }),
        NOTE => Frame::Note(from.words_at(HEADER)?),
        GOODBYE => Frame::Goodbye,
        _ => return None,
    };
    Some((stamp, frame))
}

/// Whatever is understood has to survive being written and read again.
#[cfg(test)]
pub fn fuzz(bytes: &[u8]) {
    let (key, to) = (ProofKey::new(crate::base::Secret(1), None), SocketAddr::from(([127, 0, 0, 1], 7)));
    assert!(LinkRequest::decode(bytes, &key, to.ip(), to).is_err(), "a proof was guessed");
    if let Some((attempt, rest)) = Attempt::decode(bytes)
        && let Some(address) = rest.first_chunk().and_then(|it| Address::from_compact(it, to.ip())).filter(|it| it.rdma)
    {
        let request = LinkRequest { attempt, address };
        assert_eq!(LinkRequest::decode(&request.encode(&key, to), &key, to.ip(), to), Ok(request));
    }
    LinkAcceptance::decode(bytes)
        .inspect(|acceptance| assert_eq!(LinkAcceptance::decode(&acceptance.encode()), Some(*acceptance)));
    View::from(bytes).words_at(0).into_iter().for_each(crate::transport::verbs::rdma::fuzz);
    RejectReason::decode(bytes).inspect(|reason| assert!(bytes.starts_with(&reason.encode())));
    if let Some((_, Frame::Record(record))) = read(bytes.into()) {
        let mut rest = Vec::new();
        [record.extra, record.payload].iter().for_each(|view| view.append_to(&mut rest));
        assert!(record.extra.len() <= 8 * EXTRA_WORDS && rest == bytes[HEADER..]);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{
        base::{AuthKey, Secret},
        mem::Payload,
    };

    const LISTENER: SocketAddr = SocketAddr::new(IpAddr::V6(std::net::Ipv6Addr::LOCALHOST), 9);

    fn key(secret: u64, job: &[u8]) -> ProofKey {
        ProofKey::new(Secret(secret), Some(&AuthKey(job.into())))
    }

    fn encoded() -> Vec<u8> {
        request().encode(&key(5, b"job"), LISTENER)
    }

    fn decode(bytes: &[u8]) -> Result<LinkRequest, RejectReason> {
        LinkRequest::decode(bytes, &key(5, b"job"), request().address.socket.unwrap().ip(), LISTENER)
    }

    fn request() -> LinkRequest {
        let address = Address {
            socket: "[fe80::1%3]:7".parse().ok(),
            rdma: true,
            secret: Secret(u64::from_le_bytes(*b"a secret")),
            ..Address::default()
        };
        LinkRequest { attempt: Attempt { endpoint: u32::MAX, serial: Attempt::SERIALS - 1 }, address }
    }

    #[test]
    fn connection_data_fits_and_survives_padding() {
        let padded = |mut bytes: Vec<u8>| {
            bytes.resize(196, 0);
            bytes
        };
        let acceptance = LinkAcceptance {
            attempt: request().attempt,
            credits: 9,
            fragment: 20_000,
            probe_page: RemoteMemory { address: 1 << 46, key: 5 },
            note: [7; 8],
        };
        assert!(encoded().len() <= 56);
        assert_eq!(decode(&padded(encoded())), Ok(request()));
        let (right, later) = (key(5, b"job"), LinkRequest { attempt: Attempt::default(), ..request() });
        let answer = padded(request().accept(&acceptance, &right, LISTENER));
        assert!(request().is_accepted(&acceptance, &answer, &right, LISTENER));
        assert!(!request().is_accepted(&acceptance, &answer, &key(6, b"job"), LISTENER));
        assert!(!request().is_accepted(&LinkAcceptance { credits: 8, ..acceptance }, &answer, &right, LISTENER));
        assert!(!later.is_accepted(&acceptance, &answer, &right, LISTENER));
        assert_eq!(LinkAcceptance::decode(&padded(acceptance.encode())), Some(acceptance));
        assert_eq!(RejectReason::decode(&padded(RejectReason::Limit.encode())), Some(RejectReason::Limit));
        assert_eq!(RejectReason::decode(&padded(Vec::new())), None);
    }

    #[test]
    fn a_short_hello_or_another_version_is_refused() {
        let mut bytes = encoded();
        assert!((0..bytes.len()).all(|len| decode(&bytes[..len]) == Err(RejectReason::Version)));
        bytes[0] += 1;
        assert_eq!(decode(&bytes), Err(RejectReason::Version));
    }

    #[test]
    fn a_proof_holds_for_one_request_key_dialler_and_listener() {
        assert!(!encoded().windows(8).any(|bytes| bytes == b"a secret"));
        for bit in 8..8 * encoded().len() {
            let mut bytes = encoded();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&bytes), Err(RejectReason::Unproved), "{bit}");
        }
        let (from, other) = (request().address.socket.unwrap().ip(), "[fe80::2]:9".parse::<SocketAddr>().unwrap());
        for (key, from, to) in [
            (key(6, b"job"), from, LISTENER),
            (key(5, b""), from, LISTENER),
            (key(5, b"job"), other.ip(), LISTENER),
            (key(5, b"job"), from, other),
            (key(5, b"job"), from, SocketAddr::new(LISTENER.ip(), 10)),
        ] {
            assert_eq!(LinkRequest::decode(&encoded(), &key, from, to), Err(RejectReason::Unproved));
        }
    }

    #[test]
    fn attempts_stay_ordered_when_serials_wrap() {
        let (last, first) = (request().attempt, Attempt { serial: 0, ..request().attempt });
        assert!(last.precedes(first) && !first.precedes(last) && !last.precedes(last));
        assert!(!last.precedes(Attempt { endpoint: 1, ..first }));
    }

    proptest! {
        #[test]
        fn a_record_comes_back_as_it_was_sent(
            (kind, flags, words, grant, hold) in (0..PRIVATE_KINDS, any::<u8>(), any::<[u64; 2]>(), any::<u16>(), any::<bool>()),
            extra in vec(any::<u64>(), 0..=EXTRA_WORDS),
            len in prop_oneof![0..100_usize, Just(LEAST_FRAGMENT.into())],
        ) {
            let (header, stamp) = (Header { kind, flags, words }, Stamp { grant, hold });
            let payload: Vec<u8> = (0..len).map(|index| index as u8).collect();
            let sent = Outgoing { extra: &extra, ..Outgoing::new(header, Payload::bytes(&payload)) };
            let mut frame = vec![0_u8; frame_size(LEAST_FRAGMENT)];
            let len = write(frame.as_mut_slice().into(), stamp, &sent);
            let Some((read_stamp, Frame::Record(record))) = read(frame[..len].into()) else { panic!("no record") };
            let (mut read_extra, mut read_payload) = ([0; EXTRA_WORDS], Vec::new());
            record.payload.append_to(&mut read_payload);
            prop_assert_eq!((read_stamp, record.header, read_payload), (stamp, header, payload));
            prop_assert_eq!(record.extra.read_words(&mut read_extra), Some(&extra[..]));
        }
    }
}
