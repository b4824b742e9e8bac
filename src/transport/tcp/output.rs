//! What a link has accepted and its socket has not taken yet. A place in the stream is a count of bytes from its start.

use std::{collections::VecDeque, os::fd::BorrowedFd};

use super::frame::Head;
use crate::{
    base::{Error, Result},
    mem::{Gather, Loan, Payload},
};

/// A record that can wait is refused while this much is copied already, or this many payloads are lent.
const ROOM: usize = 32 << 10;
const MOST_LENT: usize = 2;
const PIECES_PER_WRITE: usize = 8;

enum Piece {
    Copied(Vec<u8>),
    Lent(Loan),
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Copied(bytes) => bytes.len(),
            Self::Lent(loan) => loan.len(),
        }
    }
}

#[derive(Default)]
pub struct Output {
    pieces: VecDeque<Piece>,
    /// How much of the first piece has been written, and how long the copied ones are.
    front_written: usize,
    copied: usize,
    /// The end of all that has been accepted, and of what has been written.
    end: u64,
    written: u64,
    /// The ends of the records with a lent payload that have not been written.
    lent_records: VecDeque<u64>,
    /// The end of what the application, or the peer, may take for sent. A close waits for this much.
    promised: u64,
}

impl Output {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.copied < ROOM && self.lent_records.len() < MOST_LENT
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn promised(&self) -> u64 {
        self.promised
    }

    #[inline]
    pub fn promise_all(&mut self) {
        self.promised = self.end;
    }

    /// Writes a frame from where it is, and keeps a copy of what the socket does not take. Nothing may be waiting.
    #[inline]
    pub fn write_through(&mut self, socket: BorrowedFd, start: &[u8], payload: Payload) -> Result {
        let len = start.len() + payload.len();
        let count = Gather::default().with(Payload::bytes(start)).with(payload).write(socket)?;
        if count == len {
            (self.end, self.written) = (self.end + len as u64, self.written + len as u64);
            return Ok(());
        }
        self.append(len, |bytes| {
            bytes.extend_from_slice(start);
            payload.append_to(bytes);
        })?;
        self.advance(count);
        Ok(())
    }

    fn append(&mut self, len: usize, fill: impl FnOnce(&mut Vec<u8>)) -> Result {
        let mut bytes = match self.pieces.pop_back() {
            Some(Piece::Copied(bytes)) if bytes.len() < ROOM => bytes,
            other => {
                self.pieces.extend(other);
                Vec::new()
            }
        };
        let reserved = bytes.try_reserve(len).map_err(|_| Error::FI_ENOMEM);
        if reserved.is_ok() {
            fill(&mut bytes);
            (self.copied, self.end) = (self.copied + len, self.end + len as u64);
        }
        self.pieces.push_back(Piece::Copied(bytes));
        reserved
    }

    pub fn push(&mut self, head: &Head, extra: &[u64], payload: Payload) -> Result {
        self.append(super::frame::HEAD + size_of_val(extra) + payload.len(), |bytes| {
            head.append_to(extra, bytes);
            payload.append_to(bytes);
        })
    }

    /// Adds a frame whose payload stays where it is until it is written.
    pub fn push_lent(&mut self, head: &Head, extra: &[u64], payload: Loan) -> Result {
        self.push(head, extra, Payload::bytes(&[]))?;
        self.end += payload.len() as u64;
        self.pieces.push_back(Piece::Lent(payload));
        Ok(())
    }

    /// The last frame is a record, whose operation may complete once it is written.
    pub fn note_lent_record(&mut self) {
        self.lent_records.push_back(self.end);
    }

    /// Puts a copy in the place of each loan that `must_go`, since a frame cannot be taken back.
    ///
    /// A loan ends with no notice only once the peer has answered that it drops the data. Zeros then fill the frame.
    pub fn copy_loans(&mut self, must_go: impl Fn(&Loan) -> bool) -> Result {
        for piece in &mut self.pieces {
            let Piece::Lent(loan) = piece else { continue };
            if must_go(loan) {
                let mut bytes = Vec::new();
                bytes.try_reserve_exact(loan.len()).map_err(|_| Error::FI_ENOMEM)?;
                if loan.has_ended() {
                    bytes.resize(loan.len(), 0)
                } else {
                    loan.payload().append_to(&mut bytes)
                }
                self.copied += bytes.len();
                *piece = Piece::Copied(bytes);
            }
        }
        Ok(())
    }

    /// Writes until nothing is left, or the socket is full.
    pub fn flush(&mut self, socket: BorrowedFd) -> Result {
        if self.pieces.iter().take(PIECES_PER_WRITE).any(|piece| matches!(piece, Piece::Lent(loan) if loan.has_ended()))
        {
            self.copy_loans(|loan| loan.has_ended())?;
        }
        let (mut gather, mut skipped, mut len) = (Gather::default(), self.front_written, 0);
        for piece in self.pieces.iter().take(PIECES_PER_WRITE) {
            let payload = match piece {
                Piece::Copied(bytes) => Payload::bytes(&bytes[skipped..]),
                Piece::Lent(loan) => loan.part(skipped, usize::MAX),
            };
            gather.push(payload);
            (skipped, len) = (0, len + payload.len());
        }
        let count = if len > 0 { gather.write(socket)? } else { 0 };
        drop(gather);
        self.advance(count);
        if count == len && !self.is_empty() { self.flush(socket) } else { Ok(()) }
    }

    fn advance(&mut self, count: usize) {
        (self.written, self.front_written) = (self.written + count as u64, self.front_written + count);
        while let Some(piece) = self.pieces.front().filter(|piece| piece.len() <= self.front_written) {
            self.front_written -= piece.len();
            self.copied -= if let Piece::Copied(bytes) = piece { bytes.len() } else { 0 };
            self.pieces.pop_front();
        }
        while let Some(&end) = self.lent_records.front().filter(|&&end| end <= self.written) {
            self.promised = self.promised.max(end);
            self.lent_records.pop_front();
        }
    }

    /// Drops all that waits, for a link that has failed.
    pub fn clear(&mut self) {
        *self = Self { end: self.end, written: self.written, ..Self::default() };
    }
}
