//! Which memory is watched, and which is not worth asking about.
//!
//! Mappings are watched whole. Watching a part would split one in two, and the program's `mremap` of it would fail.

use std::{ops::Range, time::Duration};

use nix::errno::Errno;

use crate::mem::page_size;
use crate::os::process::coarse_time;
use crate::os::userfault::{ChangeKind, Userfault, mapped_ranges};

/// How long a refusal stands, and how many are told apart.
const REFUSAL: Duration = Duration::from_secs(1);
const MOST_REFUSALS: usize = 1024;

pub fn overlap(first: &Range<usize>, second: &Range<usize>) -> bool {
    first.start < second.end && second.start < first.end
}

#[derive(Default)]
pub struct Areas {
    /// Anonymous memory that is certainly watched, but for changes that have not been applied. None overlap.
    watched: Vec<Range<usize>>,
    /// Memory that may be watched for nothing.
    loose: Vec<Range<usize>>,
    /// Memory that is not to be cached until then.
    refused: Vec<(Range<usize>, Duration)>,
    /// Memory that may have been replaced with no event, and whose registrations have to go.
    pub lost: Vec<Range<usize>>,
}

impl Areas {
    pub fn refuses(&self, bytes: &Range<usize>) -> bool {
        let now = coarse_time();
        self.refused.iter().any(|(range, until)| now < *until && overlap(range, bytes))
    }

    /// Finds the areas around these bytes whose watch has ended with no event, as `shmat` with `SHM_REMAP` ends it.
    /// Gives `None` if another thread's change keeps the kernel from telling.
    pub fn recheck(&mut self, userfault: &Userfault, bytes: &Range<usize>) -> Option<()> {
        let pages = bytes.start / page_size() * page_size()..bytes.end.next_multiple_of(page_size());
        for index in (0..self.watched.len()).rev() {
            let shared = self.watched[index].start.max(pages.start)..self.watched[index].end.min(pages.end);
            if !shared.is_empty() && !userfault.is_watching(&shared)? {
                self.loose.push(self.watched[index].clone());
                self.lost.push(self.watched.swap_remove(index));
            }
        }
        Some(())
    }

    /// Says whether each later change of these bytes will give an event, or show in [`Self::recheck`].
    pub fn watch(&mut self, userfault: &Userfault, bytes: &Range<usize>) -> bool {
        if self.covers(bytes) {
            return true;
        }
        match self.add(userfault, bytes) {
            Ok(()) => self.covers(bytes),
            Err(refused) => {
                refused.into_iter().for_each(|range| self.refuse(range));
                false
            }
        }
    }

    fn covers(&self, bytes: &Range<usize>) -> bool {
        let shared = |area: &Range<usize>| (area.start.max(bytes.start)..area.end.min(bytes.end)).len();
        self.watched.iter().map(shared).sum::<usize>() == bytes.len()
    }

    /// A failure gives the memory to blame, unless it is a passing one.
    fn add(&mut self, userfault: &Userfault, bytes: &Range<usize>) -> Result<(), Option<Range<usize>>> {
        for pages in anonymous_mappings(bytes)? {
            // The new watch would hide that an earlier one has ended.
            self.recheck(userfault, &pages).ok_or(None)?;
            userfault.watch(&pages).map_err(|_| pages.clone())?;
            self.loose.push(pages);
        }
        // The mappings may have changed before they were watched, so only a second look counts.
        for pages in anonymous_mappings(bytes)? {
            let page = pages.start.max(bytes.start) / page_size() * page_size();
            let confirmed = userfault.confirm(&(page..page + page_size()));
            confirmed.map_err(|errno| (errno != Errno::EAGAIN).then(|| bytes.clone()))?;
            self.subtract(&pages);
            self.watched.push(pages);
        }
        Ok(())
    }

    fn subtract(&mut self, pages: &Range<usize>) {
        let cut: Vec<_> = self.watched.extract_if(.., |area| overlap(area, pages)).collect();
        let rests = cut.into_iter().flat_map(|area| [area.start..pages.start, pages.end..area.end]);
        self.watched.extend(rests.filter(|rest| !rest.is_empty()));
    }

    fn refuse(&mut self, mut range: Range<usize>) {
        let now = coarse_time();
        self.refused.retain(|(other, until)| now < *until && *other != range);
        if self.refused.len() == MOST_REFUSALS {
            range = self.refused.drain(..).fold(range, |all, (one, _)| all.start.min(one.start)..all.end.max(one.end));
        }
        self.refused.push((range, now + REFUSAL));
    }

    pub fn apply(&mut self, kind: ChangeKind, pages: Range<usize>, has_other_threads: bool) {
        match kind {
            // Nothing tells when the other thread has done it, and pages that were pinned before that would be stale.
            ChangeKind::Discarded if has_other_threads => self.refuse(pages),
            ChangeKind::Discarded => {}
            ChangeKind::Unmapped | ChangeKind::Arrived => {
                self.subtract(&pages);
                // The source of a move may stay mapped.
                self.loose.push(pages);
            }
        }
    }

    /// Stops watching the mappings that hold none of these bytes.
    pub fn sweep(&mut self, userfault: &Userfault, used: &[Range<usize>]) {
        let touches = |ranges: &[Range<usize>], pages: &Range<usize>| ranges.iter().any(|range| overlap(range, pages));
        self.loose.extend(self.watched.extract_if(.., |area| !touches(used, area)));
        let loose = std::mem::take(&mut self.loose);
        if loose.is_empty() {
            return;
        }
        for mapping in mapped_ranges().into_iter().flatten().filter(|mapping| touches(&loose, &mapping.pages)) {
            if mapping.is_anonymous && !touches(used, &mapping.pages) {
                self.subtract(&mapping.pages);
                userfault.unwatch(&mapping.pages);
            }
        }
    }
}

/// The mappings that hold these bytes, or the memory that is in the way.
fn anonymous_mappings(bytes: &Range<usize>) -> Result<Vec<Range<usize>>, Range<usize>> {
    let (mut found, mut next) = (Vec::new(), bytes.start);
    for mapping in mapped_ranges().ok_or(bytes.clone())?.into_iter().filter(|it| overlap(&it.pages, bytes)) {
        if !mapping.is_anonymous {
            return Err(mapping.pages);
        }
        if mapping.pages.start > next {
            return Err(next..mapping.pages.start);
        }
        next = mapping.pages.end;
        found.push(mapping.pages);
    }
    if next < bytes.end { Err(next..bytes.end) } else { Ok(found) }
}
