//! How often an endpoint's transports but the first are polled. A look at idle sockets is a system call, which a stream
//! of shared-memory messages should seldom pay for. Each tick of the clock gives every transport a turn as well.

/// A transport is idle after this many polls that found nothing, unless it was the last to have work.
const POLLS_UNTIL_IDLE: u32 = 256;
/// An idle transport that has links gets one poll in this many.
const IDLE_STRIDE: u32 = 128;

pub struct PollSchedule<const COUNT: usize> {
    /// The polls for which only the first transport has a turn.
    pub rest: u32,
    /// For each transport, its turns since it last had work.
    fruitless: [u32; COUNT],
    /// The one that last had work.
    latest: usize,
    /// The rounds since all had a turn. 0 after a rest.
    rounds: u32,
}

impl<const COUNT: usize> PollSchedule<COUNT> {
    pub fn new() -> Self {
        Self { rest: 0, fruitless: [POLLS_UNTIL_IDLE; COUNT], latest: 0, rounds: 0 }
    }

    /// A transport has been given work, or may have found some.
    #[inline(always)]
    pub fn wake(&mut self, place: usize) {
        if place > 0 {
            (self.rest, self.fruitless[place]) = (0, 0);
        }
    }

    /// The next round is at once, and for all.
    pub fn wake_all(&mut self) {
        (self.rest, self.rounds) = (0, 0);
    }

    fn is_busy(&self, place: usize) -> bool {
        self.fruitless[place] < POLLS_UNTIL_IDLE || self.latest == place
    }

    pub fn has_turn(&self, place: usize) -> bool {
        self.rounds == 0 || self.is_busy(place)
    }

    #[inline(always)]
    pub fn note_first(&mut self, is_busy: bool) {
        if is_busy {
            self.latest = 0;
        }
    }

    pub fn note(&mut self, place: usize, is_busy: bool) {
        self.fruitless[place] = if is_busy { 0 } else { self.fruitless[place].saturating_add(1) };
        self.latest = if is_busy { place } else { self.latest };
    }

    /// `first_idle_polls` says how long the first transport has found nothing: past a point it is no longer worth sparing.
    pub fn end_round(&mut self, has_links: bool, first_idle_polls: u32) {
        let is_busy = has_links && (1..COUNT).any(|place| self.is_busy(place));
        self.rounds = if is_busy { (self.rounds + 1) % IDLE_STRIDE } else { 0 };
        self.rest = match () {
            _ if !has_links => u32::MAX,
            _ if is_busy || first_idle_polls >= POLLS_UNTIL_IDLE => 0,
            _ => IDLE_STRIDE - 1,
        };
    }
}
