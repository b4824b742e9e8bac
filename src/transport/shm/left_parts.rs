//! Parts of our inbox that we read no more. The last side to leave frees one, so we step in for a writer that dies.

use std::{collections::VecDeque, os::fd::BorrowedFd, sync::atomic::Ordering::Relaxed};

use super::{
    channel,
    hello::{Hello, LAST_PACKETS, LinkPacket, Peeked, peek_packet},
    inbox::{self, Location},
};
use crate::{
    mem::Words,
    os::socket::{Socket, has_no_process},
};

struct Part {
    number: u64,
    token: u64,
    pid: i32,
    /// Whether we could not tell the writer that we have left, so that it will not free the part.
    is_untold: bool,
}

/// The parts that their writers have yet to free. One is looked at in each tick of the clock.
#[derive(Default)]
pub struct LeftParts(VecDeque<Part>);

impl LeftParts {
    /// For a channel that we leave before its writer does.
    pub fn add(&mut self, hello: &Hello, pid: i32, is_untold: bool) {
        if hello.part != 0 {
            self.0.push_back(Part { number: hello.part, token: hello.token, pid, is_untold });
        }
    }

    /// Hangs up, and leaves the channels of the greetings that are unread in the socket.
    pub fn refuse_greetings(&mut self, inbox: BorrowedFd, socket: &Socket, pid: i32) {
        socket.hang_up();
        for _ in 0..LAST_PACKETS {
            match peek_packet(socket) {
                Peeked::Nothing | Peeked::End => break,
                Peeked::Packet(LinkPacket::Hello(hello), _) if inbox::has_channel(inbox, hello.part, hello.token) => {
                    let is_told = leave(inbox, hello.part, hello.token);
                    self.add(&hello, pid, !is_told);
                }
                _ => {}
            }
            socket.skip();
        }
    }

    /// Looks at the next part in turn.
    pub fn sweep(&mut self, inbox: BorrowedFd) {
        let Some(mut part) = self.0.pop_front().filter(|part| inbox::has_channel(inbox, part.number, part.token))
        else {
            return;
        };
        if part.pid > 0 && has_no_process(part.pid) {
            return inbox::discard(inbox, part.number, true);
        }
        part.is_untold = part.is_untold && !leave(inbox, part.number, part.token);
        self.0.push_back(part);
    }
}

/// Leaves a channel that we never read. `false` if it cannot be mapped now.
fn leave(inbox: BorrowedFd, part: u64, token: u64) -> bool {
    let opened = inbox::open_channel(inbox, &Location::Inbox(part), token);
    let writer_has_left = opened.as_ref().is_ok_and(|(channel, _)| {
        channel.store(channel::SIGNALS, channel::CLOSED, Relaxed);
        channel::leave(channel)
    });
    inbox::discard(inbox, part, writer_has_left);
    opened.is_ok()
}
