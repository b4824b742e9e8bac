//! Reading completions, and the progress that a read makes.

use super::{Engine, wire};
use crate::{
    domain::{Left, Side},
    mem::Entries,
    transport::{Flow, Transport},
};

/// Reads that find completions waiting still make progress this often, for the peers' sake.
const READY_READS_PER_POLL: u8 = 32;

impl<T: Transport> Engine<T> {
    /// The small-message path: takes completions that wait, or else writes those of arriving messages straight into
    /// `entries`. After `None`, [`Self::read`] has to do the rest.
    #[inline(always)]
    pub fn read_quickly(&mut self, side: Side, entries: &mut Entries) -> Option<Left> {
        let core = &mut self.core;
        if !core.report.queue(side).is_empty() {
            self.ready_reads = self.ready_reads.wrapping_add(1);
            let polls = self.ready_reads.is_multiple_of(READY_READS_PER_POLL) || entries.room() == 0;
            return if polls { None } else { Some(core.report.queue(side).read(entries)) };
        } else if core.peers.any_busy() {
            return None;
        }
        let receives = core.report.has_receives(side);
        let enough = self.transport.glance(
            #[inline(always)]
            |peer, header, data| match header.kind {
                wire::MESSAGE if receives && entries.room() > 0 => {
                    let delivered = core.deliver_quickly(peer, header, data, Some(entries));
                    delivered.then(|| if entries.room() == 0 { Flow::Enough } else { Flow::Continue })
                }
                wire::PUT => {
                    core.on_put(peer, header, data);
                    Some(Flow::Continue)
                }
                _ => None,
            },
        );
        enough.then_some(Left::Nothing)
    }

    #[inline(never)]
    pub fn read(&mut self, side: Side, entries: &mut Entries) -> Left {
        self.core.report.aim(side, entries.room());
        self.progress();
        self.core.report.queue(side).read(entries)
    }
}
