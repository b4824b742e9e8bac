//! Loom models of the shared-memory protocols. They run the real code over every interleaving and every stale
//! read that the memory model allows, and then once more for each ordering, weakened, which has to fail.

mod memory;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use memory::{Bytes, Memory, Run, prove, race};

use super::{
    claims::{self, Driver, Help},
    doorbell::{self, RECORDS},
    gate,
    mailbox::Mailbox,
    overflow,
    ring::{Geometry, LINE, RingReader, RingWriter},
    table,
};
use crate::mem::Words;

struct Small;

impl Geometry for Small {
    const LINES: usize = 4;
    const FIRST_LINE: usize = LINE;
    const READ_POSITION: usize = 0;
}

/// A ring and its slack, with the first word of each line and the rest of it.
struct Ring {
    memory: Memory,
    rest: [Bytes; Small::LINES + 2],
}

impl Ring {
    /// What would pass for a record on the second lap, if a payload's leftovers were trusted.
    const DECOY: u64 = 0xdead_0081;

    fn new(run: &Arc<Run>, others: &[usize]) -> Self {
        let words = (0..Small::LINES + 2).map(|line| line * LINE).chain(others.iter().copied());
        Self { memory: Memory::new(run, words), rest: Default::default() }
    }

    fn send(&self, writer: &mut RingWriter, number: u64, lines: usize) -> bool {
        let Some(start) = writer.reserve::<Small>(&self.memory, lines) else { return false };
        (0..lines).for_each(|line| self.rest[start / LINE + line].write(number));
        (1..lines).for_each(|line| self.memory.store(start + line * LINE, Self::DECOY, Relaxed));
        writer.publish::<Small>(&self.memory, lines, number << 16 | (lines as u64) << 8);
        true
    }

    fn receive(&self, reader: &mut RingReader) -> Option<u64> {
        let (start, word) = reader.peek::<Small>(&self.memory)?;
        let (number, lines) = (word >> 16, usize::from((word >> 8) as u8));
        assert_ne!(word, Self::DECOY);
        (0..lines).for_each(|line| assert_eq!(self.rest[start / LINE + line].read(), number));
        if reader.advance::<Small>(lines) {
            reader.publish::<Small>(&self.memory);
        }
        Some(number)
    }
}

#[test]
fn a_ring_gives_whole_records_once_and_in_order() {
    // The third record runs into the slack, and the line behind it last held a payload.
    const LINES: [usize; 4] = [2, 1, 2, 1];
    prove("ring.rs", 4, |run| {
        let ring = Arc::new(Ring::new(run, &[]));
        let write = |ring: &Ring| {
            let mut writer = RingWriter::default();
            (1..).zip(LINES).take_while(|&(number, lines)| ring.send(&mut writer, number, lines)).count() as u64
        };
        let mut reader = RingReader::default();
        let mut read = |ring: &Ring| std::iter::from_fn(|| ring.receive(&mut reader)).collect::<Vec<_>>();
        let (sent, early) = race(&ring, write, &mut read);
        assert_eq!([early, read(&ring)].concat(), (1..=sent).collect::<Vec<_>>());
    });
}

#[test]
fn a_record_is_seen_or_leaves_the_doorbell_ringing() {
    prove("doorbell.rs", 2, |run| {
        let shared = Arc::new((Ring::new(run, &[]), Memory::contended(run, RECORDS.words(0))));
        let write = |(ring, bell): &(Ring, Memory)| {
            let mut writer = RingWriter::default();
            for number in 1..=2 {
                assert!(ring.send(&mut writer, number, 1));
                RECORDS.ring(bell, 0);
            }
        };
        let (mut reader, mut last) = (RingReader::default(), None);
        let mut answer = |(ring, bell): &(Ring, Memory)| {
            RECORDS.answer(bell, 1, |_| last = std::iter::from_fn(|| ring.receive(&mut reader)).last().or(last));
        };
        race(&shared, write, &mut answer);
        answer(&shared);
        assert_eq!(last, Some(2));
    });
}

#[test]
fn a_record_in_the_mailbox_keeps_its_place_among_those_in_the_ring() {
    const MAILBOX: usize = 16;
    prove("mailbox.rs", 2, |run| {
        let shared = Arc::new((Ring::new(run, &[MAILBOX]), Bytes::default()));
        let write = |(ring, letter): &(Ring, Bytes)| {
            let mut writer = RingWriter::default();
            assert!(ring.send(&mut writer, 1, 1));
            letter.write(2);
            Mailbox::<MAILBOX>::new(true).publish(&ring.memory, writer.position(), 0);
            assert!(ring.send(&mut writer, 3, 1));
        };
        let (mut reader, mut mailbox) = (RingReader::default(), Mailbox::<MAILBOX>::new(false));
        let mut read = |(ring, letter): &(Ring, Bytes)| {
            let next = || match (reader.peek::<Small>(&ring.memory), mailbox.peek(&ring.memory, reader.position())) {
                (_, Some(_)) => {
                    mailbox.advance();
                    Some(letter.read())
                }
                (in_ring, None) => in_ring.and_then(|_| ring.receive(&mut reader)),
            };
            std::iter::from_fn(next).collect::<Vec<_>>()
        };
        let ((), early) = race(&shared, write, &mut read);
        assert_eq!([early, read(&shared)].concat(), [1, 2, 3]);
    });
}

const WANTED: usize = 8;

#[test]
fn a_reader_that_sleeps_is_woken_by_a_record() {
    prove("doorbell.rs", 2, |run| {
        // The second time, a request is left over from a sleep that did not happen.
        for left_over in [false, true] {
            let ring = Arc::new(Ring::new(run, &[WANTED]));
            if left_over {
                doorbell::request_wake(&ring.memory, WANTED);
            }
            let write = |ring: &Ring| {
                assert!(ring.send(&mut RingWriter::default(), 1, 1));
                doorbell::take_wake_request(&ring.memory, WANTED)
            };
            let (woken, sleeps) = race(&ring, write, |ring| {
                doorbell::request_wake(&ring.memory, WANTED);
                doorbell::settle_requests(&ring.memory);
                RingReader::default().peek::<Small>(&ring.memory).is_none()
            });
            assert!(woken || !sleeps);
        }
    });
}

#[test]
fn a_writer_that_sleeps_is_woken_by_room() {
    prove("doorbell.rs", 2, |run| {
        let (ring, mut writer) = (Arc::new(Ring::new(run, &[WANTED])), RingWriter::default());
        assert!(ring.send(&mut writer, 1, 2) && !ring.send(&mut writer, 2, 2));
        let read = |ring: &Ring| {
            assert_eq!(ring.receive(&mut RingReader::default()), Some(1));
            doorbell::take_wake_request(&ring.memory, WANTED)
        };
        let (woken, sleeps) = race(&ring, read, |ring| {
            doorbell::request_wake(&ring.memory, WANTED);
            doorbell::settle_requests(&ring.memory);
            writer.last_seen_read() == writer.refresh::<Small>(&ring.memory)
        });
        assert!(woken || !sleeps);
    });
}

/// The counters of a copy, and how often each chunk was copied.
type Chunks = (Memory, [Bytes; 3]);

fn copy_chunk((_, chunks): &Chunks, index: u32) -> bool {
    chunks[index as usize].write(chunks[index as usize].read() + 1);
    true
}

fn start_copy(run: &Arc<Run>) -> (Arc<Chunks>, Driver) {
    let copy: Arc<Chunks> = Arc::new((Memory::new(run, [0, 8]), Default::default()));
    let driver = Driver::start(&copy.0, 0, 1, 3);
    (copy, driver)
}

fn help(copy: &Chunks) -> bool {
    claims::help(&copy.0, 0, 1, 3, |index| copy_chunk(copy, index))
}

#[test]
fn each_chunk_is_copied_once_before_the_driver_ends() {
    prove("claims.rs", 4, |run| {
        let (copy, mut driver) = start_copy(run);
        race(&copy, help, |copy| {
            while let Some(index) = driver.claim(&copy.0, 1) {
                copy_chunk(copy, index);
            }
            match driver.help(&copy.0) {
                Help::Finished => copy.1.iter().for_each(|chunk| assert_eq!(chunk.read(), 1)),
                help => assert_eq!(help, Help::Copying),
            }
        });
        assert_eq!(driver.help(&copy.0), Help::Finished);
    });
}

#[test]
fn a_helper_touches_neither_a_stopped_copy_nor_the_next() {
    prove("claims.rs", 4, |run| {
        let (copy, mut driver) = start_copy(run);
        race(&copy, help, |copy| {
            driver.claim(&copy.0, u32::MAX);
            if driver.help(&copy.0) != Help::Copying {
                copy.1.iter().for_each(|chunk| chunk.write(9));
                assert_eq!(Driver::start(&copy.0, 0, 2, 3).claim(&copy.0, 1), Some(0));
            }
        });
    });
}

#[test]
fn no_visitor_is_inside_once_the_gate_has_shut() {
    prove("gate.rs", 6, |run| {
        let shared = Arc::new((Memory::new(run, [0, 64]), Bytes::default()));
        let visit = |(memory, buffer): &(Memory, Bytes)| {
            for number in 1..=2 {
                gate::visit(memory, 0, (number, true), |epoch| (epoch == 0).then(|| buffer.write(1)));
            }
        };
        race(&shared, visit, |(memory, buffer)| {
            gate::set_epoch(memory, 0, 1);
            if gate::current_visit(memory, 0).is_none_or(|visit| gate::has_ended(memory, 0, visit)) {
                buffer.write(2);
            }
        });
    });
}

#[test]
fn a_withdrawn_loan_is_whole_in_the_pool() {
    prove("gate.rs", 2, |run| {
        let shared = Arc::new((Memory::new(run, [gate::WITHDRAWN]), Bytes::default()));
        let withdraw = |(memory, pool): &(Memory, Bytes)| {
            pool.write(1);
            gate::withdraw_loans(memory, 0, 1);
        };
        race(&shared, withdraw, |(memory, pool)| assert!(!gate::is_withdrawn(memory, 0, 1) || pool.read() == 1));
    });
}

#[test]
fn no_visitor_is_inside_a_region_once_it_has_closed() {
    const SLOT: usize = 128;
    prove("gate.rs", 6, |run| {
        let shared = Arc::new((Memory::new(run, [0, 64, SLOT, SLOT + 8]), Bytes::default()));
        table::write_slot(&shared.0, SLOT, [7]);
        let visit = |(memory, region): &(Memory, Bytes)| {
            for number in 1..=2 {
                let listed = || table::read_slot(memory, SLOT) == Some([7]);
                gate::visit(memory, 0, (number, true), |_| listed().then(|| region.write(1)));
            }
        };
        race(&shared, visit, |(memory, region)| {
            table::write_slot(memory, SLOT, [0]);
            if gate::current_visit(memory, 0).is_none_or(|visit| gate::has_ended(memory, 0, visit)) {
                region.write(2);
            }
        });
    });
}

#[test]
fn a_visit_to_another_region_is_not_taken_for_one_that_has_left() {
    const KEY: u64 = 7;
    // The gate's other orderings have the models above, and here the mark could stand in for these two.
    prove("gate.rs", 2, |run| {
        let shared = Arc::new((Memory::new(run, [gate::REGIONS, gate::REGIONS + 8]), Bytes::default()));
        gate::name_regions(&shared.0, 0, [KEY].into_iter());
        let visit = |(memory, region): &(Memory, Bytes)| {
            region.write(1);
            gate::name_regions(memory, 0, [KEY + 1].into_iter());
        };
        race(&shared, visit, |(memory, region)| {
            if gate::regions(memory, 0).all(|key| key != KEY) {
                region.write(2);
            }
        });
    });
}

#[test]
fn a_record_joins_a_batch_whole_or_finds_it_closed() {
    prove("overflow.rs", 2, |run| {
        let shared = Arc::new((Memory::new(run, [16]), Bytes::default()));
        let write = |(memory, record): &(Memory, Bytes)| {
            record.write(1);
            overflow::extend(memory, 0, 0)
        };
        let (added, read) = race(&shared, write, |(memory, record)| {
            let is_closed = overflow::close(memory, 0, 0);
            !is_closed && overflow::count(memory, 0) == 1 && record.read() == 1
        });
        assert_eq!(added, read);
    });
}

#[test]
fn a_listing_is_read_whole_or_not_at_all() {
    prove("table.rs", 4, |run| {
        let memory = Arc::new(Memory::new(run, [0, 8, 16]));
        let (read, ()) =
            race(&memory, |memory| table::read_slot(memory, 0), |memory| table::write_slot(memory, 0, [1, 1]));
        assert!(matches!(read, None | Some([0, 0] | [1, 1])), "{read:?}");
    });
}
