//! Taking a link's stream apart. Nothing here does I/O: the link reads, and gives the bytes here.

use super::{
    frame::{self, HEAD, Head, Marks},
    moves::Moves,
    output::Output,
};
use crate::{
    base::{Error, Path, PeerId, Result},
    mem::{Loan, TargetBuffer, View},
    transport::{Flow, Moved, PRIVATE_KINDS, Record, Sink},
};

/// Where a streamed payload goes.
enum Destination {
    /// To the engine, in parts, until it has a buffer for the rest.
    Engine,
    /// Into a buffer of a move of ours, which the payload may end. What does not fit is dropped.
    Move {
        token: u64,
        buffer: Loan,
        is_last: bool,
    },
    Grant {
        key: u64,
        buffer: Loan,
    },
    Nowhere,
}

/// A streamed payload that has not all come.
struct Inflow {
    destination: Destination,
    /// The bytes that its destination has had, and those to come.
    done: usize,
    left: usize,
}

/// Why [`Input::take`] has stopped.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stop {
    /// What is left is no whole frame.
    Starved,
    /// The engine has no memory for what is next.
    Later,
    /// A frame about the link itself, with its first word.
    Control(u8, u64),
}

/// The other parts of a link that frames concern, and the engine.
pub struct Consumers<'a, S> {
    pub peer: PeerId,
    pub moves: &'a mut Moves,
    pub output: &'a mut Output,
    pub sink: &'a mut S,
}

#[derive(Default)]
pub struct Input {
    inflow: Option<Inflow>,
    /// The marks of the latest frame. The next is probably like it.
    pub latest: Marks,
    /// Whether the engine has said that it has what it came for.
    pub has_enough: bool,
}

impl Input {
    /// The buffer that the stream's next bytes belong in, the offset there, and how many they are.
    pub fn place(&self) -> Option<(&TargetBuffer, usize, usize)> {
        let Inflow { destination: Destination::Move { buffer, .. } | Destination::Grant { buffer, .. }, done, left } =
            self.inflow.as_ref()?
        else {
            return None;
        };
        let len = buffer.len().saturating_sub(*done).min(*left);
        buffer.target().filter(|_| len > 0 && !buffer.has_ended()).map(|target| (target, *done, len))
    }

    pub fn is_within_payload(&self) -> bool {
        self.inflow.is_some()
    }

    /// Follows bytes of a streamed payload that have got to where they go.
    pub fn advance(&mut self, count: usize, peer: PeerId, sink: &mut impl Sink) {
        let Some(inflow) = &mut self.inflow else { return };
        (inflow.done, inflow.left) = (inflow.done + count, inflow.left - count);
        let ended = self.inflow.take_if(|inflow| inflow.left == 0).map(|inflow| inflow.destination);
        if let Some(Destination::Move { token, is_last: true, .. }) = ended {
            sink.moved(peer, token, Moved::Done(Path::Tcp));
        }
    }

    /// Drops the rest of a payload for this move.
    pub fn stop_move(&mut self, stopped: u64) {
        self.drop_if(|destination| matches!(destination, Destination::Move { token, .. } if *token == stopped));
    }

    /// The same for this grant, or for any.
    pub fn stop_grant(&mut self, stopped: Option<u64>) {
        self.drop_if(
            |it| matches!(it, Destination::Grant { key, .. } if stopped.is_none_or(|stopped| stopped == *key)),
        );
    }

    fn drop_if(&mut self, is_stopped: impl Fn(&Destination) -> bool) {
        self.inflow
            .iter_mut()
            .filter(|it| is_stopped(&it.destination))
            .for_each(|it| it.destination = Destination::Nowhere);
    }

    /// Takes what it can off the front of `bytes`. An error ends the link: `FI_EIO` for a breach of the protocol.
    #[inline]
    pub fn take<S: Sink>(&mut self, bytes: &mut &[u8], to: &mut Consumers<S>) -> Result<Stop> {
        loop {
            if self.inflow.is_some() {
                if !self.take_payload(bytes, to)? {
                    return Ok(Stop::Later);
                } else if self.inflow.is_some() {
                    return Ok(Stop::Starved);
                }
            }
            let Some(head) = bytes.first_chunk() else { return Ok(Stop::Starved) };
            let head = Head::decode(head).ok_or(Error::FI_EIO)?;
            self.latest = head.marks;
            let Some((whole, rest)) = bytes.split_at_checked(head.whole_len()) else { return Ok(Stop::Starved) };
            let (extra, payload) = whole[HEAD..].split_at(8 * head.extra_words);
            let destination = if head.header.kind < PRIVATE_KINDS {
                let record =
                    Record { header: head.header, extra: extra.into(), payload: payload.into(), path: Path::Tcp };
                if !self.follow(to.sink.record(to.peer, record))? {
                    return Ok(Stop::Later);
                }
                Destination::Engine
            } else if head.header.kind < frame::HOLD {
                take_move(&head, extra.into(), to)?
            } else if head.header.kind <= frame::RESET && head.len == 0 {
                *bytes = rest;
                return Ok(Stop::Control(head.header.kind, head.header.words[0]));
            } else {
                return Err(Error::FI_EIO);
            };
            *bytes = rest;
            if head.marks.contains(Marks::STREAMED) {
                self.inflow = Some(Inflow { destination, done: 0, left: head.len });
            }
        }
    }

    /// Says whether the engine has taken what it was given.
    #[inline]
    fn follow(&mut self, flow: Flow) -> Result<bool> {
        self.has_enough |= flow == Flow::Enough;
        if flow == Flow::Reject { Err(Error::FI_EIO) } else { Ok(flow != Flow::Later) }
    }

    /// Gives the engine the chance to name a buffer for the rest of a payload, as when a receive has been posted.
    pub fn find_place(&mut self, peer: PeerId, sink: &mut impl Sink) -> Result {
        let Some(inflow @ Inflow { destination: Destination::Engine, .. }) = &mut self.inflow else { return Ok(()) };
        if let Some((token, buffer)) = sink.place_for_payload(peer) {
            if buffer.len() > inflow.left {
                return Err(Error::FI_EIO);
            }
            (inflow.destination, inflow.done) = (Destination::Move { token, buffer, is_last: true }, 0);
        }
        Ok(())
    }

    #[inline(never)]
    fn take_payload<S: Sink>(&mut self, bytes: &mut &[u8], to: &mut Consumers<S>) -> Result<bool> {
        self.find_place(to.peer, to.sink)?;
        let Some(inflow) = &self.inflow else { return Ok(true) };
        let (part, rest) = bytes.split_at(inflow.left.min(bytes.len()));
        if let Some((buffer, offset, _)) = self.place() {
            buffer.write(offset, part.into());
        } else if matches!(inflow.destination, Destination::Engine)
            && !part.is_empty()
            && !self.follow(to.sink.payload(to.peer, part.into()))?
        {
            return Ok(false);
        }
        *bytes = rest;
        self.advance(part.len(), to.peer, to.sink);
        Ok(true)
    }
}

/// Takes a frame about a move, and says where its payload goes.
#[inline(never)]
fn take_move<S: Sink>(head: &Head, extra: View, to: &mut Consumers<S>) -> Result<Destination> {
    let (words @ [name, _], is_streamed) = (head.header.words, head.marks.contains(Marks::STREAMED));
    let destination = match (head.header.kind, is_streamed, extra.words_at(0)) {
        (frame::PULL, false, Some([len])) => to.moves.on_pull(to.output, words, len).map(|()| None)?,
        (frame::REVOKED, false, _) => {
            if to.moves.on_revoked(name) {
                to.sink.moved(to.peer, name, Moved::Revoked);
            }
            None
        }
        (frame::PULLED, true, _) => to.moves.on_pulled(words, head.len)?.map(|(buffer, is_last)| Destination::Move {
            token: name,
            buffer,
            is_last,
        }),
        (frame::PUSHED, true, _) => {
            to.moves.on_pushed(words, head.len)?.map(|buffer| Destination::Grant { key: name, buffer })
        }
        _ => return Err(Error::FI_EIO),
    };
    Ok(destination.unwrap_or(Destination::Nowhere))
}
