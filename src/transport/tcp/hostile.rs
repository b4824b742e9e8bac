//! The bodies of the fuzz targets for what comes through a socket.

use super::{
    frame,
    handshake::{Attempt, Handshake, Request, Status, check_beginning},
    input::{Consumers, Input, Stop},
    moves::Moves,
    output::Output,
};
use crate::{
    base::{Address, Error, Flags, PeerId, RmaIovs, Secret},
    mem::{Buffer, Loan, TargetBuffer, View},
    transport::{Direction, Flow, Move, Moved, Record, Sink, proof::ProofKey},
};

/// No bytes pass for a proof, and none make a parser panic.
pub fn handshakes(bytes: &[u8]) {
    let (key, at) = (|| ProofKey::new(Secret(1), None), ([127, 0, 0, 1], 7).into());
    _ = check_beginning(bytes);
    bytes.first_chunk().inspect(|request| assert!(Handshake::from_request(key(), at, request).is_err()));
    let own = Handshake::new(key(), at, Request { nonce: 2, attempt: Attempt::default(), address: Address::default() });
    let status = bytes.first_chunk().and_then(|answer| own.read_answer(answer).ok()).map(|(status, ..)| status);
    assert!(matches!(status, None | Some(Status::Unproved | Status::Version)));
    bytes.first_chunk().inspect(|response| assert!(own.check_response(3, response).is_err()));
}

/// Writes down all that it is given. A record's first word is the length of the buffer that it has for the payload.
#[derive(Default)]
struct Log {
    bytes: Vec<u8>,
    place: Option<Loan>,
    buffers: Vec<Loan>,
}

impl Log {
    fn buffer(&mut self, len: usize) -> Loan {
        self.buffers.push(Buffer::Target(TargetBuffer::zeroed(len).unwrap()).into_loan());
        self.buffers[self.buffers.len() - 1].clone()
    }
}

impl Sink for Log {
    fn identify(&mut self, _: &Address) -> PeerId {
        unreachable!()
    }

    fn opened(&mut self, _: PeerId) {}

    fn record(&mut self, _: PeerId, Record { header, extra, payload, .. }: Record) -> Flow {
        assert!(payload.len() <= frame::LONGEST_COPIED);
        self.bytes.push(header.kind);
        [extra, payload].into_iter().for_each(|view| view.append_to(&mut self.bytes));
        self.place = Some(header.words[0] as u8).filter(|&len| len > 0).map(|len| self.buffer(len.into()));
        Flow::Continue
    }

    fn place_for_payload(&mut self, _: PeerId) -> Option<(u64, Loan)> {
        self.place.take().map(|buffer| (9, buffer))
    }

    fn payload(&mut self, _: PeerId, part: View) -> Flow {
        part.append_to(&mut self.bytes);
        Flow::Continue
    }

    fn confirmed(&mut self, _: PeerId, _: u64) {}

    fn moved(&mut self, _: PeerId, token: u64, outcome: Moved) {
        self.bytes.extend([token as u8, u8::from(outcome == Moved::Revoked)]);
    }

    fn closed(&mut self, _: PeerId, _: Error) {}

    fn is_idle(&self, _: PeerId) -> bool {
        true
    }

    fn retired(&mut self, _: PeerId) {}

    fn regions(&mut self, _: &RmaIovs, _: Flags) -> Option<Loan> {
        None
    }
}

/// All that a stream does to a link with one grant of each kind and one pull, if it arrives in reads of `step` bytes.
fn effects(stream: &[u8], step: usize) -> (Vec<u8>, u64, bool) {
    let (mut input, mut moves, mut output, mut log): (Input, Moves, Output, Log) = Default::default();
    moves.grant(1, log.buffer(100), Direction::Pull);
    moves.grant(2, log.buffer(100), Direction::Push);
    moves.start(&mut output, 0, Move::granted(3, Direction::Pull, log.buffer(100), RmaIovs::NONE)).unwrap();
    let mut unread = Vec::new();
    let is_sound = stream.chunks(step).all(|read| {
        let staged = [&unread[..], read].concat();
        let mut bytes = &staged[..];
        loop {
            match input.take(
                &mut bytes,
                &mut Consumers { peer: PeerId(0), moves: &mut moves, output: &mut output, sink: &mut log },
            ) {
                Ok(Stop::Control(kind, _)) => log.bytes.push(kind),
                Ok(_) => break,
                Err(_) => return false,
            }
        }
        assert!(bytes.len() < frame::LONGEST_WHOLE);
        unread = bytes.to_vec();
        true
    });
    while moves.feed(&mut output).unwrap() {}
    log.buffers.iter().for_each(|buffer| buffer.payload().append_to(&mut log.bytes));
    (log.bytes, output.end(), is_sound)
}

/// What a stream does never depends on how it is cut into reads. The first byte is the length of a read.
pub fn streams(bytes: &[u8]) {
    if let Some((&step, stream)) = bytes.split_first() {
        assert_eq!(effects(stream, usize::from(step) + 1), effects(stream, usize::MAX));
    }
}

#[test]
fn frames_of_every_kind_arrive_however_they_are_cut() {
    use frame::{Head, Marks};
    let mut stream = Vec::new();
    let mut add = |kind, words, marks, extra: &[u64], payload: &[u8]| {
        Head { len: payload.len(), marks, ..Head::of(kind, words) }.append_to(extra, &mut stream);
        stream.extend(payload);
    };
    add(1, [0; 2], Marks::empty(), &[], b"whole");
    add(3, [4, 0], Marks::STREAMED, &[], b"truncated");
    add(frame::PULL, [1, 5], Marks::empty(), &[100], &[]);
    add(frame::PULLED, [3, 0], Marks::STREAMED, &[], &[7; 100]);
    add(frame::PUSHED, [2, 99], Marks::STREAMED, &[], &[8]);
    add(frame::HOLD, [1, 0], Marks::empty(), &[], &[]);
    let given = [&[1][..], b"whole", &[3, 9, 0, 3, 0, frame::HOLD], &[0; 199], &[8], &[7; 100], b"trun"].concat();
    (1..40).for_each(|step| assert_eq!(effects(&stream, step), (given.clone(), 32 + 24 + 100, true)));
    Head { len: 2, marks: Marks::STREAMED, ..Head::of(frame::PUSHED, [2, 99]) }.append_to(&[], &mut stream);
    assert!(!effects(&stream, 7).2, "a push past the end of its grant");
}
