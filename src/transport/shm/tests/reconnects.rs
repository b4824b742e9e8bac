//! Two ends that dial, send, retire and poll in any order.

use std::time::Duration;

use super::{End, Event, OTHER, numbered, records};
use crate::transport::{
    Dial, Links, Urgency,
    shm::{acceptor::Incoming, handles::Watched},
};

#[derive(Clone, Copy, Debug)]
enum Step {
    Dial,
    Send,
    Retire,
    Poll,
}

struct Side {
    end: End,
    sent: usize,
    received: usize,
}

impl Side {
    /// Gives the first event that is neither the next record nor a retirement.
    fn take_events(&mut self) -> Result<(), Event> {
        for event in std::mem::take(&mut self.end.log.events) {
            match event {
                Event::Record(bytes) if bytes == numbered(self.received) => self.received += 1,
                Event::Retired => {}
                event => return Err(event),
            }
        }
        Ok(())
    }

    fn take(&mut self, step: Step) -> Result<(), Event> {
        let End { shm, log } = &mut self.end;
        match step {
            Step::Dial | Step::Send if !shm.has_link(OTHER) => {
                shm.connect(OTHER, &log.peers[0], Dial::UntilTimeout).unwrap();
                return self.take(step);
            }
            Step::Dial => {}
            Step::Send => self.sent = self.end.send_numbered(Urgency::Normal, OTHER, self.sent..self.sent + 1),
            Step::Retire => {
                shm.retire(OTHER);
                std::thread::sleep(Duration::from_micros(1100));
                shm.advance_retirements(log);
            }
            Step::Poll => self.end.log.events = self.end.hear(),
        }
        self.take_events()
    }
}

/// Fails unless every record arrives, in order, and no link ends with an error.
fn play(steps: &[(usize, Step)], tokens: [u64; 2]) {
    let mut sides = tokens.map(|token| {
        let mut end = End::open();
        *end.shm.token = token;
        Side { end, sent: 0, received: 0 }
    });
    for side in 0..2 {
        sides[side].end.log.peers.push(sides[1 - side].end.shm.address);
    }
    let run = |sides: &mut [Side; 2], steps: &[(usize, Step)]| {
        steps.iter().try_for_each(|&(side, step)| sides[side].take(step))
    };
    assert_eq!(run(&mut sides, steps), Ok(()), "{tokens:?} {steps:?}");
    for _ in 0..5000 {
        assert_eq!(run(&mut sides, &[(0, Step::Poll), (1, Step::Poll)]), Ok(()), "{tokens:?} {steps:?}");
        if sides[0].sent == sides[1].received && sides[1].sent == sides[0].received {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("a record is lost: {tokens:?} {steps:?}");
}

/// Side 1 hears of three links at once. The second is the other half of its own, which alone says that it was retired.
#[test]
fn a_crossed_link_that_retires_behind_an_unread_one_is_no_failure() {
    use Step::*;
    let steps = [(0, Send), (0, Retire), (0, Send), (1, Dial), (0, Poll), (0, Retire), (0, Send), (1, Poll)];
    [[5, 9], [9, 5]].into_iter().for_each(|tokens| play(&steps, tokens));
}

#[test]
fn no_order_of_dials_and_retirements_loses_a_record_or_fails_a_link() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        // Most of the trouble comes when one side is away for long.
        let share = random.u8(1..5);
        let choices = [Step::Dial, Step::Send, Step::Send, Step::Retire, Step::Retire, Step::Poll];
        let steps = Vec::from_iter(
            (0..random.usize(4..20)).map(|_| (usize::from(random.u8(..8) < share), random.choice(choices).unwrap())),
        );
        play(&steps, if random.bool() { [5, 9] } else { [9, 5] });
    }
}

/// A connection may be accepted before its greeting is there, and the poller may then show a later one first.
#[test]
fn a_connection_that_was_accepted_empty_is_not_passed() {
    for is_reply in [false, true] {
        let (mut leaver, mut other) = (End::open(), End::open());
        leaver.connect(&other);
        assert!(matches!(
            other.shm.acceptor.accept(&other.shm.poller, Watched::Accepted.token(0)),
            Ok(Incoming::Accepted(_))
        ));
        leaver.send_numbered(Urgency::Normal, OTHER, 0..1);
        leaver.shm.retire(OTHER);
        assert_eq!(leaver.hear_later(), [Event::Retired]);
        let first_shown = if is_reply {
            other.connect(&leaver);
            leaver.hear();
            Watched::Socket
        } else {
            leaver.connect(&other);
            Watched::Listener
        };
        leaver.send_numbered(Urgency::Normal, OTHER, 1..2);
        other.shm.handle(first_shown, OTHER.index(), &mut other.log);
        let heard = (0..2).flat_map(|_| other.hear_later()).filter(|event| *event != Event::Retired);
        assert_eq!(Vec::from_iter(heard), records(0..2));
    }
}
