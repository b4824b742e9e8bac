//! Tag matching: which receive a message meets, and which message a receive meets. The oldest always wins.
//!
//! Short queues, and traffic that matches in order, are plain lists. Others get a hash index for each shape of
//! receive in use, since MPI libraries put an ignore mask on every receive.

mod index;
mod posted;
mod unexpected;

pub use posted::PostedQueue;
pub use unexpected::UnexpectedQueue;

use crate::{base::PeerId, engine::request::Receive};

/// Entries that are compared one by one before an index is worth making.
const SCAN: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Label {
    pub tag: u64,
    pub source: PeerId,
}

/// What a receive asks for. Its source may be `PeerId::ANY`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pattern {
    pub label: Label,
    pub ignore: u64,
}

impl Pattern {
    #[inline(always)]
    pub fn new(request: &Receive, source: PeerId) -> Self {
        Self { label: Label { tag: request.tag, source }, ignore: request.ignore }
    }

    #[inline(always)]
    pub fn matches(&self, label: Label) -> bool {
        (self.label.tag ^ label.tag) & !self.ignore == 0
            && (self.label.source == PeerId::ANY || self.label.source == label.source)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    impl crate::engine::handles::Keyed for usize {
        type Key = u64;

        fn key(&self) -> u64 {
            *self as u64
        }
    }

    #[derive(Clone, Debug)]
    enum Step {
        Post(Pattern),
        Arrive(Label),
        Cancel(usize),
    }

    /// Runs of one kind of step, so that queues grow long enough to be indexed.
    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let label = || (0..16_u64, 0..3_u32).prop_map(|(tag, source)| Label { tag, source: PeerId(source) });
        let ignore = prop_oneof![6 => Just(0), 1 => Just(u64::MAX), 3 => 0..16_u64];
        let post = (label(), any::<bool>(), ignore).prop_map(|(label, directed, ignore)| {
            Step::Post(Pattern {
                label: Label { source: if directed { label.source } else { PeerId::ANY }, ..label },
                ignore,
            })
        });
        let run = prop_oneof![
            vec(post, 0..40),
            vec(label().prop_map(Step::Arrive), 0..40),
            vec((0..300_usize).prop_map(Step::Cancel), 0..8)
        ];
        vec(run, 0..16).prop_map(|runs| runs.concat())
    }

    fn take<T>(list: &mut Vec<(T, usize)>, wanted: impl Fn(&(T, usize)) -> bool) -> Option<usize> {
        list.iter().position(wanted).map(|index| list.remove(index).1)
    }

    proptest! {
        #[test]
        fn matches_as_two_plain_lists_do(steps in steps()) {
            let (mut posted, mut unexpected) = (PostedQueue::default(), UnexpectedQueue::default());
            let (mut receives, mut messages) = (Vec::<(Pattern, usize)>::new(), Vec::<(Label, usize)>::new());
            for (number, step) in steps.into_iter().enumerate() {
                match step {
                    Step::Post(pattern) => {
                        let ruled_out = unexpected.rules_out(pattern);
                        let found = unexpected.find(&pattern).map(|slot| unexpected.remove(slot));
                        prop_assert!(!ruled_out || found.is_none());
                        prop_assert_eq!(found, take(&mut messages, |(label, _)| pattern.matches(*label)));
                        if found.is_none() {
                            posted.push(pattern, number);
                            receives.push((pattern, number));
                        }
                    }
                    Step::Arrive(label) => {
                        let first = posted.first_if(label, || label.source).copied();
                        let found = posted.find(label).map(|place| posted.remove(place));
                        prop_assert_eq!(found, take(&mut receives, |(pattern, _)| pattern.matches(label)));
                        prop_assert!(first.is_none() || first == found);
                        if found.is_none() {
                            unexpected.push(label, number);
                            messages.push((label, number));
                        }
                    }
                    Step::Cancel(wanted) => {
                        let found = posted.cancel(wanted as u64);
                        prop_assert_eq!(found, take(&mut receives, |&(_, number)| number == wanted));
                    }
                }
                prop_assert_eq!(posted.len(), receives.len());
                prop_assert_eq!(unexpected.is_empty(), messages.is_empty());
            }
        }
    }
}
