//! Answering a batch of short reads with one record.

use super::RmaTarget;
use crate::{
    base::RmaIov,
    engine::{
        common::Common,
        report::Counted,
        wire::{
            Taken, Untaken,
            short_read::{ANSWER, BATCH, DENIED, LONGEST, REQUEST},
        },
    },
    mem::View,
};

impl RmaTarget {
    /// Gives the payload of the reply.
    #[inline(always)]
    pub fn on_short_reads(&mut self, common: &mut Common, requests: View) -> Taken<Vec<u8>> {
        if requests.len() > BATCH * REQUEST {
            return Err(Untaken::Violation);
        }
        let mut bytes = common.outbox.bytes(requests.len() / REQUEST * (ANSWER + LONGEST))?;
        for offset in (0..requests.len()).step_by(REQUEST) {
            let request = requests.words_at(offset).filter(|words| words[1] <= LONGEST as u64);
            let [address, len, key] = request.ok_or(Untaken::Violation)?;
            let data = self.regions.get(key).and_then(|region| region.view(RmaIov { address, len, key }));
            bytes.extend_from_slice(&if data.is_some() { len } else { DENIED }.to_ne_bytes());
            if let Some(data) = data {
                data.append_to(&mut bytes);
                common.report.count(Counted::RemoteRead, false);
            }
        }
        Ok(bytes)
    }
}
