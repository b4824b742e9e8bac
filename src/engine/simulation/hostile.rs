//! An engine with operations of every kind outstanding, and a peer that sends it whatever a fuzzer likes.

use arbitrary::{Result, Unstructured};
use fastrand::Rng;

use super::{
    network::{Character, Network, Port, address, bytes},
    node::{Arena, Node, POISON, config},
    requests::{SimReceive, SimTransmit},
};
use crate::{
    base::{Flags, Order, PeerId, RmaIov, RmaIovs, limits::INJECT_SIZE},
    domain::NO_ADDRESS,
    engine::{Envelope, FlushKind},
    mem::{Loan, Payload},
    transport::{Dial, EXTRA_WORDS, Header, Links, Outgoing, Records},
};

const VICTIM: PeerId = PeerId(0);

/// Mostly words that mean something: small numbers, lengths, and the first handles of either table.
fn word(input: &mut Unstructured) -> Result<u64> {
    let byte = u64::from(input.arbitrary::<u8>()?);
    Ok(match byte {
        ..0x40 => byte,
        0x40..0x60 => (byte - 0x40) * 1024,
        0x60..0x70 => u64::MAX - (byte - 0x60),
        0x70..0x80 => input.arbitrary()?,
        _ => (byte >> 6 & 1) << 63 | (byte >> 3 & 7) << 31 | byte & 7,
    })
}

struct Scene {
    victim: Node,
    peer: Port,
    arena: Arena,
    /// Memory that is not lent: on both sides of each buffer.
    guards: Vec<Loan>,
    /// By context less one, whether each operation has ended.
    ended: Vec<bool>,
}

impl Scene {
    fn buffer(&mut self, len: usize) -> Loan {
        let whole = self.arena.take(len + 128);
        self.guards.extend([whole.slice(0, 64), whole.slice(64 + len, 64)]);
        whole.slice(64, len)
    }

    fn send(&mut self, input: &mut Unstructured) -> Result<()> {
        let (kind, flags) = (input.int_in_range(0..=22)?, input.arbitrary()?);
        let header = Header { kind, flags, words: [word(input)?, word(input)?] };
        let extra = (0..input.int_in_range(0..=EXTRA_WORDS)?).map(|_| word(input)).collect::<Result<Vec<_>>>()?;
        let mut payload = [word(input)?.to_ne_bytes(), word(input)?.to_ne_bytes()].concat();
        payload.resize(word(input)? as usize % (8 * INJECT_SIZE), 1);
        let payload = Payload::bytes(&payload);
        self.peer.send(VICTIM, Outgoing { extra: &extra, total: 0, ..Outgoing::new(header, payload) });
        Ok(())
    }

    fn post(&mut self, input: &mut Unstructured) -> Result<()> {
        let (len, context) = (word(input)? as usize % (8 * INJECT_SIZE), self.ended.len() as u64 + 1);
        let (buffer, engine) = (self.buffer(len), &mut self.victim.engine);
        let kinds = [
            Flags::RECV | Flags::TAGGED,
            Flags::RECV | Flags::MSG | Flags::MULTI_RECV,
            Flags::SEND | Flags::TAGGED,
            Flags::SEND | Flags::MSG | Flags::MATCH_COMPLETE,
            Flags::RMA | Flags::READ,
            Flags::RMA | Flags::WRITE | Flags::FENCE,
            Flags::empty(),
        ];
        let flags = *input.choose(&kinds)? | Flags::REPORTABLE;
        let posted = if flags.contains(Flags::RECV) {
            engine.receive(&mut SimReceive { source: NO_ADDRESS, context, flags, tag: 0, ignore: 3, buffer }.request())
        } else if flags == Flags::REPORTABLE {
            engine.flush(1, *input.choose(&[FlushKind::Remote, FlushKind::Cancel])?, context)
        } else {
            let piece = flags.contains(Flags::RMA).then_some(RmaIov { address: 0, len: len as u64, key: 0 });
            let envelope = Envelope { destination: 1, context, flags, ..Envelope::default() };
            SimTransmit { envelope, buffer, remote: RmaIovs::collect(piece).unwrap(), operands: None }.post(engine)
        };
        self.ended.push(posted.is_err());
        Ok(())
    }

    fn read(&mut self) {
        while let Some((completion, ..)) = self.victim.next_entry(true) {
            let goes_on = completion.flags & (Flags::RECV | Flags::MSG | Flags::MULTI_RECV) == Flags::RECV | Flags::MSG;
            if let Some(index) = completion.context.checked_sub(1) {
                assert!(!std::mem::replace(&mut self.ended[index as usize], !goes_on), "{completion:?} ends twice");
            }
        }
    }
}

/// Nothing outside the lent buffers may change, and each operation has to end once when the peer has gone.
pub fn records(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let mut rng = Rng::with_seed(input.arbitrary::<u8>().unwrap_or(0).into());
    let character = Character { room: 64, publishes: false, ..Character::random(&mut rng) };
    let network = Network::new(rng, character);
    let (victim, peer) = (Node::new(&network, 0, config(Order::all())), Port::new(&network, 1));
    let mut scene = Scene { victim, peer, arena: Arena::new(), guards: Vec::new(), ended: Vec::new() };
    let memory = scene.buffer(4 * INJECT_SIZE);
    scene.victim.register(&memory, 0, 0);
    scene.peer.connect(VICTIM, &address(0), Dial::Once).unwrap();
    for _ in 0..64 {
        let acted = match input.arbitrary::<u8>() {
            _ if input.is_empty() => break,
            Ok(..0x40) => scene.post(&mut input),
            _ => scene.send(&mut input),
        };
        acted.unwrap_or_default();
        scene.victim.engine.progress_thoroughly();
        scene.read();
    }
    assert!(scene.victim.engine.try_sever());
    scene.read();
    assert!(scene.ended.iter().all(|&ended| ended), "an operation never ends");
    assert!(scene.guards.iter().all(|guard| bytes(guard) == [POISON; 64]), "a write out of bounds");
}
