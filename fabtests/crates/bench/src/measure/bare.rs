//! The ways that two processes can move bytes, with no library, no matching and no checks.

use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, ensure};

use super::buffer::{Buffer, Buffers, CACHE_LINE};
use super::team::Member;
use super::turns::Contender;
use super::work::{KIB, Work};

const HEADER: usize = 8;
const RING: usize = 512 * KIB;
/// Each direction has a ring, then its read position on a page of its own.
const LANE: usize = RING + 4 * KIB;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// Into a shared ring and out again, in chunks, so that both cores work at once.
    TwoCopies,
    /// The receiver calls `process_vm_readv`.
    CmaPull,
    /// The receiver reads one half while the sender writes the other.
    CmaBoth,
}

/// Memory for one `Bare` on each side, to be made before they are forked.
pub fn lanes() -> Result<Buffer> {
    Buffer::shared(2 * LANE)
}

/// Records in one direction. Each starts with its number, which is stored last.
struct Ring<'a> {
    lanes: &'a Buffer,
    start: usize,
    stride: usize,
    /// A power of two.
    slots: u64,
    next: u64,
    freed: u64,
}

impl<'a> Ring<'a> {
    fn new(lanes: &'a Buffer, direction: usize, chunk: usize) -> Self {
        let stride = (HEADER + chunk).next_multiple_of(CACHE_LINE);
        let slots = 1 << (RING / stride).min(1024).ilog2();
        Self { lanes, start: direction * LANE, stride, slots, next: 0, freed: 0 }
    }

    fn advance(&mut self) -> usize {
        let slot = (self.next & (self.slots - 1)) as usize;
        self.next += 1;
        self.start + slot * self.stride
    }

    fn push(&mut self, source: &Buffer, offset: usize, len: usize) {
        while self.next - self.freed >= self.slots {
            self.freed = self.lanes.word(self.start + RING).load(Acquire);
        }
        let record = self.advance();
        self.lanes.copy_from(record + HEADER, source, offset, len);
        self.lanes.word(record).store(self.next, Release);
    }

    fn pop(&mut self, sink: &Buffer, offset: usize, len: usize) {
        let record = self.advance();
        while self.lanes.word(record).load(Acquire) != self.next {}
        sink.copy_from(offset, self.lanes, record + HEADER, len);
        if self.next & (self.slots / 8 - 1) == 0 {
            self.lanes.word(self.start + RING).store(self.next, Release);
        }
    }
}

pub struct Bare<'a> {
    method: Method,
    work: Work,
    chunk: usize,
    buffers: &'a Buffers,
    leads: bool,
    outgoing: Ring<'a>,
    incoming: Ring<'a>,
    peer: i32,
    peer_source: usize,
    peer_sink: usize,
}

impl<'a> Bare<'a> {
    pub fn open(member: Member, method: Method, work: Work, buffers: &'a Buffers, lanes: &'a Buffer) -> Result<Self> {
        let chunk = match method {
            Method::TwoCopies if work.pattern.is_ping_pong() => (work.size / 8).clamp(2 * KIB, 32 * KIB).min(work.size),
            Method::TwoCopies => work.size.min(32 * KIB),
            _ => 0,
        };
        let own = (std::process::id() as i32, buffers.source.at(0, 0) as usize, buffers.sink.at(0, 0) as usize);
        let (peer, peer_source, peer_sink) = member.swap(&own)?;
        let (outgoing, incoming) = (Ring::new(lanes, member.rank, chunk), Ring::new(lanes, 1 - member.rank, chunk));
        let leads = member.rank == 0;
        Ok(Self { method, work, chunk, buffers, leads, outgoing, incoming, peer, peer_source, peer_sink })
    }

    /// The bytes that the receiver reads by CMA; the sender writes the rest.
    fn pulled(&self) -> usize {
        if self.method == Method::CmaBoth { self.work.size / 2 } else { self.work.size }
    }

    fn send(&mut self) -> Result<()> {
        let (source, size) = (&self.buffers.source, self.work.size);
        if self.method == Method::TwoCopies {
            (0..size).step_by(self.chunk).for_each(|at| self.outgoing.push(source, at, self.chunk));
            return Ok(());
        }
        self.outgoing.push(source, 0, 0);
        if self.method == Method::CmaBoth {
            let (at, len) = (self.pulled(), size - self.pulled());
            self.cma(libc::process_vm_writev, source.at(at, len), self.peer_sink + at, len)?;
            self.outgoing.push(source, 0, 0);
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        let sink = &self.buffers.sink;
        if self.method == Method::TwoCopies {
            (0..self.work.size).step_by(self.chunk).for_each(|at| self.incoming.pop(sink, at, self.chunk));
            return Ok(());
        }
        self.incoming.pop(sink, 0, 0);
        self.cma(libc::process_vm_readv, sink.at(0, self.pulled()), self.peer_source, self.pulled())?;
        if self.method == Method::CmaBoth {
            self.incoming.pop(sink, 0, 0);
        }
        Ok(())
    }

    fn cma(&self, call: CmaCall, local: *mut u8, remote: usize, len: usize) -> Result<()> {
        let range = |start: *mut u8| libc::iovec { iov_base: start.cast(), iov_len: len };
        // SAFETY: both ranges lie in buffers that exist for this traffic.
        let copied = unsafe { call(self.peer, &range(local), 1, &range(remote as *mut u8), 1, 0) };
        ensure!(copied == len as isize, "CMA: {}", std::io::Error::last_os_error());
        Ok(())
    }
}

type CmaCall = unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

impl Contender for Bare<'_> {
    fn run(&mut self, repetitions: usize) -> Result<usize> {
        let transfers = repetitions * self.work.transfers();
        let alternates = self.work.pattern.is_ping_pong();
        for transfer in 0..transfers {
            let is_reply = alternates && transfer % 2 == 1;
            if self.leads != is_reply { self.send() } else { self.receive() }?;
        }
        Ok(transfers)
    }

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    fn verify(&mut self, member: Member, seed: u64) -> Result<()> {
        self.buffers.source.fill(seed + member.rank as u64);
        member.meet()?;
        self.run(1)?;
        if !self.leads {
            self.buffers.sink.check(seed, self.work.size)?;
        }
        member.meet()
    }
}
