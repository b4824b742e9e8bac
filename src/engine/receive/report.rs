//! How a receive ends: with its message, in order on a connection, or by a cancel.

use super::{Receiver, posted::PostedReceive};
use crate::{
    base::{Error, Flags, PeerId, Result, refuse},
    domain::{Completion, Side},
    engine::{
        common::Common,
        handles::Handle,
        report::{Counted, Ended, Reporter},
        transfer::MatchedReceive,
    },
};

/// A receive of a connection, whose completion waits for its data or for that of an earlier one.
pub enum Landing {
    Transfer(Handle),
    Ended(MatchedReceive, Result),
}

#[cold]
fn report_failure(report: &mut Reporter, completion: Completion, overflow: usize, outcome: Result) {
    if outcome.is_err() {
        return report.write(Side::Receive, Completion { len: 0, ..completion }, outcome, 0);
    }
    let len = completion.len;
    let error = refuse!(FI_ETRUNC, "a message of {} bytes met a receive with room for {len}", len + overflow);
    report.write(Side::Receive, completion, Err(error), overflow);
}

impl Receiver {
    /// Ends a receive that has needed no transfer.
    #[inline]
    pub(super) fn end(&mut self, common: &mut Common, peer: PeerId, matched: &MatchedReceive, outcome: Result) {
        match self.landing.is_empty() {
            true => self.report(common, peer, matched, outcome),
            false => self.landing.push_back(Landing::Ended(*matched, outcome)),
        }
    }

    /// Ends a transfer's receive, and those that have waited for it. A connection has only the one peer.
    pub fn land(
        &mut self,
        common: &mut Common,
        (peer, transfer): (PeerId, Handle),
        matched: &MatchedReceive,
        outcome: Result,
    ) {
        let is_it = |landing: &&mut Landing| matches!(landing, Landing::Transfer(handle) if *handle == transfer);
        let Some(landing) = self.landing.iter_mut().find(is_it) else {
            return self.report(common, peer, matched, outcome);
        };
        *landing = Landing::Ended(*matched, outcome);
        while let Some(&Landing::Ended(matched, outcome)) = self.landing.front() {
            self.landing.pop_front();
            self.report(common, peer, &matched, outcome);
        }
    }

    #[inline]
    fn report(&mut self, common: &mut Common, peer: PeerId, matched: &MatchedReceive, outcome: Result) {
        let mut completion = Completion { source: common.source(peer), ..matched.completion };
        let mut release = matched.multi.and_then(|index| match self.multis.on_landed(index) {
            (_, Some(whole)) => self.srx.as_ref()?.on_landed(whole),
            (release, None) => release,
        });
        let (failed, overflow, report) =
            (outcome.is_err() || matched.overflow > 0, matched.overflow, &mut common.report);
        if matched.posted_with.contains(Flags::DIVERTED) {
            let outcome = outcome.and(if overflow > 0 { Err(Error::FI_ETRUNC) } else { Ok(()) });
            return report.diverted.push(Ended { completion, outcome, overflow });
        } else if failed {
            report_failure(report, completion, overflow, outcome);
        } else if common.config.source_errors && common.peers[peer].source.is_none() {
            report.unknown_sender(completion, common.peers[peer].address);
        } else if report.earns_entry(Side::Receive, matched.posted_with) {
            completion.flags.set(Flags::MULTI_RECV, release.take_if(|release| release.is_ok()).is_some());
            report.queue(Side::Receive).push(completion);
        }
        if let Some(release) = release {
            report.write(Side::Receive, Completion::new(completion.context, Flags::MULTI_RECV), release, 0);
        }
        report.count(Counted::Receive, failed);
    }

    /// Says whether there was such a receive that had met no message.
    pub fn cancel(&mut self, report: &mut Reporter, context: u64) -> bool {
        let receive = self.posted.iter_mut().find_map(|posted| posted.cancel(context));
        receive.inspect(|receive| self.report_cancelled(report, receive)).is_some()
    }

    pub fn cancel_all(&mut self, report: &mut Reporter) {
        for class in 0..self.posted.len() {
            self.posted[class].take_all().iter().for_each(|receive| self.report_cancelled(report, receive));
        }
    }

    fn report_cancelled(&mut self, report: &mut Reporter, receive: &PostedReceive) {
        let flags = receive.flags | Flags::RECV;
        match self.multis.cancel(receive) {
            true => report.conclude(flags, &Ended::bare(receive.context, flags, Err(Error::FI_ECANCELED))),
            false => report.count(Counted::Receive, true),
        }
    }
}
