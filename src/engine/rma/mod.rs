//! RMA and atomics at the target. Key, bounds and access are checked here, whatever the initiator has checked.

mod atomics;

use std::sync::Arc;

use super::{
    common::Common,
    handles::Handle,
    outbox::Reply,
    report::Counted,
    transfer::{Purpose, RegionAccess, Transfers},
    wire::{
        self, Opening, Taken, Untaken,
        short_read::{ANSWER, BATCH, DENIED, LONGEST, REQUEST},
    },
};
use crate::{
    base::{Error, Flags, PeerId, RmaIov, limits::INJECT_SIZE},
    domain::{Completion, RegionCache, Regions, Side},
    mem::{Buffer, Loan, View},
    transport::Header,
};

/// Executes what peers do to the domain's regions, in the order of their records.
pub struct RmaTarget {
    pub regions: RegionCache,
}

fn access(opening: &Opening, kind: Flags, changes: bool) -> RegionAccess {
    RegionAccess { kind, iovs: opening.regions, changes, data: opening.data() }
}

#[cold]
fn deny(common: &mut Common, peer: PeerId, to: Option<Handle>) {
    log::info!("refused a peer's RMA or atomic: the key is unknown, or the range or the right is not the region's");
    common.outbox.answer(peer, to, Err(Error::FI_EACCES), None);
}

impl RmaTarget {
    pub fn new(regions: Arc<Regions>) -> Self {
        Self { regions: RegionCache::new(regions) }
    }

    /// Tells the application of an access that has succeeded.
    pub fn report(&mut self, common: &mut Common, peer: PeerId, access: &RegionAccess) {
        for (index, iov) in access.iovs.iter().enumerate().filter(|_| access.changes) {
            if access.iovs.iter().take(index).all(|earlier| earlier.key != iov.key) {
                self.regions.get(iov.key).into_iter().for_each(|region| region.note_write());
            }
        }
        if let Some(data) = access.data {
            let class = if access.kind.contains(Flags::ATOMIC) { Flags::empty() } else { Flags::RMA };
            let completion = Completion::new(0, access.kind | class | Flags::REMOTE_CQ_DATA);
            let completion = Completion { len: access.iovs.len(), data, source: common.source(peer), ..completion };
            common.report.write(Side::Receive, completion, Ok(()), 0);
        }
        let counted = if access.kind.contains(Flags::REMOTE_READ) { Counted::RemoteRead } else { Counted::RemoteWrite };
        common.report.count(counted, false);
    }

    #[inline(always)]
    pub fn on_put(&mut self, common: &mut Common, peer: PeerId, header: Header, data: View) {
        let [address, key] = header.words;
        let Some(region) = self.regions.get(key) else { return deny(common, peer, None) };
        let Some(view) = region.view_mut(RmaIov { address, len: data.len() as u64, key }) else {
            return deny(common, peer, None);
        };
        data.copy_to(view);
        region.note_write();
        common.report.count(Counted::RemoteWrite, false);
    }

    pub fn on_write(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        peer: PeerId,
        opening: &Opening,
        data: View,
    ) {
        let Some(buffer) = self.regions.admit(&opening.regions, Flags::REMOTE_WRITE).and_then(Loan::into_target) else {
            return deny(common, peer, opening.answer());
        };
        let access = access(opening, Flags::REMOTE_WRITE, true);
        if opening.header.flags & wire::OFFER != 0 {
            let target = (Purpose::Access(access), Buffer::Target(buffer));
            transfers.exchange(&mut common.outbox, peer, target, (opening.handle, &opening.granted));
            return;
        }
        buffer.write(0, data);
        if data.len() < opening.len {
            let target = (Purpose::Access(access), Buffer::Target(buffer));
            transfers.follow(peer, target, (data.len(), opening.len), opening.answer());
            return;
        }
        self.report(common, peer, &access);
        common.outbox.answer(peer, opening.answer(), Ok(()), None);
    }

    pub fn on_read(
        &mut self,
        common: &mut Common,
        transfers: &mut Transfers,
        peer: PeerId,
        opening: &Opening,
    ) -> Taken {
        let Some(buffer) = self.regions.admit(&opening.regions, Flags::REMOTE_READ).map(Loan::into_source) else {
            deny(common, peer, Some(opening.handle));
            return Ok(());
        };
        let access = access(opening, Flags::REMOTE_READ, false);
        if opening.len > INJECT_SIZE {
            let source = (Purpose::Access(access), Buffer::Source(buffer));
            transfers.exchange(&mut common.outbox, peer, source, (opening.handle, &opening.granted));
            return Ok(());
        }
        // The bytes as they are now, whatever comes before the answer can go.
        let mut bytes = common.outbox.bytes(opening.len)?;
        buffer.payload().append_to(&mut bytes);
        common.outbox.reply(peer, Reply::Result { to: opening.handle, bytes });
        self.report(common, peer, &access);
        Ok(())
    }

    /// Answers a batch of short reads with one record, and gives its payload.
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

/// Only a flush hears of refused writes; a fence's ping leaves the news for it.
pub fn on_ping(common: &mut Common, peer: PeerId, opening: &Opening) {
    let refused = opening.header.words[0] != 0 && common.outbox.take_refusal(peer);
    common.outbox.answer(peer, Some(opening.handle), if refused { Err(Error::FI_EACCES) } else { Ok(()) }, None);
}
