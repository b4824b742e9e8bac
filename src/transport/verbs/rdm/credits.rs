//! Flow control for one link, with no I/O. A credit is a posted receive buffer, and every frame costs one.
//!
//! Records never take the last credit, and a frame that takes it grants some. So the two sides are never both out of
//! credits, and a side that is out is owed a grant by a peer that can send it.

/// Buffers that each link always has. With fewer, answering a grant would call for another, for ever.
pub const MIN_WINDOW: u16 = 3;
pub const MAX_WINDOW: u16 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Credits {
    /// Frames that we may send.
    available: u16,
    /// Our buffers that are set aside for the peer.
    window: u16,
    /// The part of the window that the peer has used and not been granted again.
    owed: u16,
    /// The part of that whose buffers are not posted again yet. It is 0 whenever a control frame is sent.
    pub unposted: u16,
}

impl Credits {
    /// The whole window is still to be granted.
    pub fn new(window: u16) -> Self {
        Self { available: 0, window, owed: window, unposted: 0 }
    }

    pub fn window(self) -> u16 {
        self.window
    }

    #[inline]
    pub fn allow_record(self) -> bool {
        self.available > 1
    }

    pub fn allow_control(self) -> bool {
        self.allow_record() || self.available == 1 && self.owed > 0
    }

    /// Whether a grant must go out even with no record to ride on.
    #[inline]
    pub fn is_grant_due(self) -> bool {
        self.owed >= self.window - self.owed
    }

    #[inline]
    pub fn take_grant(&mut self) -> u16 {
        let grant = self.owed.saturating_sub(self.unposted);
        self.owed -= grant;
        grant
    }

    /// Pays for a frame, and gives the grant for it to carry.
    #[inline]
    pub fn spend(&mut self) -> u16 {
        self.available -= 1;
        self.take_grant()
    }

    /// `false` if the peer grants more than any window holds.
    #[inline]
    pub fn add(&mut self, grant: u16) -> bool {
        self.available = self.available.saturating_add(grant);
        self.available <= MAX_WINDOW
    }

    /// Counts a frame from the peer. `false` if it had no credit for it.
    #[inline]
    pub fn receive(&mut self, grant: u16) -> bool {
        let paid = self.owed < self.window;
        self.owed += u16::from(paid);
        paid && self.add(grant)
    }

    /// Moves the window towards `target` as far as the `spare` buffers and the peer's credits allow.
    pub fn resize(&mut self, target: u16, spare: &mut usize) {
        let target = target.clamp(MIN_WINDOW, MAX_WINDOW);
        if target > self.window {
            let more = usize::from(target - self.window).min(*spare);
            *spare -= more;
            self.window += more as u16;
            self.owed += more as u16;
        } else {
            let fewer = (self.window - target).min(self.owed.saturating_sub(1));
            *spare += usize::from(fewer);
            self.window -= fewer;
            self.owed -= fewer;
        }
    }

    /// Gives up all credits but the least. The next frame must say so.
    pub fn surrender(&mut self) -> u16 {
        let surplus = self.available.saturating_sub(MIN_WINDOW);
        self.available -= surplus;
        surplus
    }

    /// Takes back what the peer surrendered. `false` if it never had that much to spare.
    pub fn take_back(&mut self, count: u16, spare: &mut usize) -> bool {
        let honest = count <= self.window - self.owed.max(MIN_WINDOW);
        if honest {
            self.window -= count;
            *spare += usize::from(count);
        }
        honest
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    const BUFFERS: usize = 40;

    struct Party {
        credits: Credits,
        spare: usize,
        /// The grant and the surrender of each frame on its way here.
        arriving: VecDeque<(u16, u16)>,
    }

    fn side(window: u16) -> Party {
        Party { credits: Credits::new(window), spare: BUFFERS - usize::from(window), arriving: VecDeque::new() }
    }

    impl Party {
        fn control(&mut self, peer: &mut Self, target: u16, surrender: bool) {
            if self.credits.allow_control() {
                self.credits.resize(target, &mut self.spare);
                let surrendered = if surrender { self.credits.surrender() } else { 0 };
                peer.arriving.push_back((self.credits.spend(), surrendered));
            }
        }

        fn receive(&mut self) {
            if let Some((grant, surrendered)) = self.arriving.pop_front() {
                assert!(self.credits.receive(grant) && self.credits.take_back(surrendered, &mut self.spare));
            }
        }

        fn settle(&mut self, peer: &mut Self) {
            self.receive();
            if self.credits.is_grant_due() {
                self.control(peer, MIN_WINDOW, false);
            }
        }
    }

    proptest! {
        #[test]
        fn no_frame_lacks_a_buffer_and_the_link_never_locks_or_chatters(
            windows in (MIN_WINDOW..9, MIN_WINDOW..9),
            steps in vec((any::<bool>(), 0..6, 0..20_u16), 0..300),
        ) {
            let (mut active, mut passive) = (side(windows.0), side(windows.1));
            active.credits.add(passive.credits.take_grant());
            for (turn, action, target) in steps {
                let (this, peer) = if turn { (&mut active, &mut passive) } else { (&mut passive, &mut active) };
                match action {
                    0 | 1 if this.credits.allow_record() => peer.arriving.push_back((this.credits.spend(), 0)),
                    2 => this.control(peer, target, target % 5 == 0),
                    _ => this.receive(),
                }
                prop_assert!(peer.arriving.len() <= peer.credits.window().into());
                prop_assert_eq!(this.spare + usize::from(this.credits.window()), BUFFERS);
            }
            for _ in 0..200 {
                active.settle(&mut passive);
                passive.settle(&mut active);
            }
            prop_assert!(active.arriving.is_empty() && passive.arriving.is_empty());
            prop_assert!(active.credits.allow_record() && passive.credits.allow_record());
        }
    }

    #[test]
    fn a_peer_that_cheats_is_caught() {
        let mut credits = Credits::new(5);
        assert!(!credits.receive(0), "nothing was granted");
        credits.take_grant();
        assert!(!credits.take_back(3, &mut 0));
        assert!(!credits.receive(MAX_WINDOW + 1));
    }
}
