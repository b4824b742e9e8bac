//! Sending the notes by which the two ends of a link agree on their RDMA.

use super::{endpoint::Verbs, wire};
use crate::{mem::Payload, transport::Outgoing};

const WITHOUT_RDMA: &str = "large transfers are copied through buffers while RDMA is not to be had";

impl Verbs {
    /// Follows a call that may have left notes to send, or met a limit.
    #[inline]
    pub(super) fn send_notes(&mut self) {
        if !self.rdma.noting().is_empty() {
            self.send_all_notes();
        }
        if let Some(failure) = self.rdma.take_shortage() {
            self.warn_of_memory(failure, WITHOUT_RDMA);
        }
    }

    #[inline(never)]
    fn send_all_notes(&mut self) {
        // A link that is done leaves the list.
        for place in (0..self.rdma.noting().len()).rev() {
            self.send_notes_of(self.rdma.noting()[place]);
        }
    }

    /// `false` if some have to wait for a credit or a buffer. No record may pass them.
    #[inline(never)]
    pub(super) fn send_notes_of(&mut self, index: usize) -> bool {
        while self.rdma.has_note(index) {
            let link = &mut self.links[index];
            let has_buffer =
                wire::NOTE_LEN <= link.connection.inline_size() || link.sending.may_keep_buffer(&self.sends);
            let has_room = has_buffer && link.can_post(&self.sends) && link.credits.allow_record();
            if !has_room || link.retirement.stops_records() {
                return false;
            }
            let Some(words) = self.rdma.next_note(index) else { break };
            let frame = Outgoing { extra: &words, ..Outgoing::new(wire::NOTE_HEADER, Payload::bytes(&[])) };
            if let Err(failure) = link.post(&mut self.sends, &frame) {
                self.fail_to_post(index, failure);
            }
        }
        true
    }
}
