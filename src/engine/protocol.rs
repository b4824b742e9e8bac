//! The one place that says which way an operation goes. It is pure: the caller gathers the facts.
//!
//! The quick tier comes before this choice. It only does, at once, what would be [`Protocol::Mapped`], or
//! [`Protocol::Eager`] or [`Protocol::Reply`] in one record.

use crate::{
    base::{Flags, limits::INJECT_SIZE},
    transport::{Capabilities, Verdict},
};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum OpKind {
    Send,
    Write,
    Read,
    Atomic,
    /// The engine's own, for a flush or a fence. It does nothing but get an answer.
    #[default]
    Ping,
}

impl OpKind {
    #[inline]
    pub fn of(flags: Flags) -> Self {
        match () {
            _ if flags.contains(Flags::SEND) => Self::Send,
            _ if flags.contains(Flags::ATOMIC) => Self::Atomic,
            _ if flags.contains(Flags::WRITE) => Self::Write,
            _ if flags.contains(Flags::READ) => Self::Read,
            _ => Self::Ping,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Protocol {
    /// The target's published regions do not allow the access, so it fails here.
    Denied,
    /// We load and store in the target's region, which we have mapped. Its engine does not hear of it.
    Mapped,
    /// The data goes in records, at once.
    Eager,
    /// The data follows its record straight from our buffer: the receiver copies it from there, or the kernel does.
    Lent,
    /// A read whose data the target sends in records.
    Reply,
    /// We grant the buffer and offer it. The target's engine moves the data, or asks for it in records.
    Rendezvous,
    /// We move the data to or from the target's regions. Its engine does not hear of it.
    Direct,
}

/// What the choice depends on, beside the route.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    pub kind: OpKind,
    pub len: usize,
    /// What the target's published regions say. A send has `Allowed`, and only an access to one region has `Mapped`.
    pub verdict: Verdict,
    /// The target's engine has to take part: there is remote data for it, or a direct copy has been refused.
    pub needs_target: bool,
    /// The receiver is short of memory for unexpected messages, and has asked for envelopes only.
    pub is_held: bool,
    /// The link has measured that one copy beats two at this length.
    pub prefers_one_copy: bool,
}

/// Whether the data is too long to go in records unasked. Such a send is always a rendezvous.
#[inline]
pub fn is_large(len: usize, route: Capabilities) -> bool {
    len > INJECT_SIZE.max(route.eager_limit)
}

/// `may_pass` says whether the ordering lets a direct copy overtake the records that the target has not read.
#[inline]
pub fn choose(facts: Facts, route: Capabilities, mut may_pass: impl FnMut() -> bool) -> Protocol {
    let is_large = is_large(facts.len, route);
    let can_be_direct =
        route.one_sided && matches!(facts.verdict, Verdict::Direct | Verdict::Device) && !facts.needs_target;
    // A read has no eager form: its alternative to a direct copy is a round trip.
    let wants_direct = is_large
        || facts.verdict == Verdict::Device
        || facts.prefers_one_copy
        || facts.kind == OpKind::Read && facts.len > INJECT_SIZE;
    match facts.kind {
        _ if facts.verdict == Verdict::Denied => Protocol::Denied,
        _ if facts.verdict == Verdict::Mapped && !facts.needs_target => Protocol::Mapped,
        OpKind::Write | OpKind::Read if wants_direct && can_be_direct && may_pass() => Protocol::Direct,
        OpKind::Send | OpKind::Write | OpKind::Read if is_large => Protocol::Rendezvous,
        OpKind::Send if facts.is_held => Protocol::Rendezvous,
        OpKind::Read if facts.len > route.copy_limit => Protocol::Rendezvous,
        OpKind::Send | OpKind::Write if facts.len > route.copy_limit => Protocol::Lent,
        OpKind::Send if facts.prefers_one_copy && facts.len > INJECT_SIZE => Protocol::Lent,
        OpKind::Read => Protocol::Reply,
        OpKind::Send | OpKind::Write | OpKind::Atomic | OpKind::Ping => Protocol::Eager,
    }
}

#[cfg(test)]
mod tests {
    use super::{OpKind::*, Protocol::*, *};

    const LIMIT: usize = 64 << 10;
    const ROUTE: Capabilities = Capabilities {
        eager_limit: LIMIT,
        copy_limit: usize::MAX,
        one_sided: true,
        keeps_injects: true,
        is_stream: false,
    };

    /// The protocols at the lengths on both sides of each boundary.
    fn by_length(facts: Facts, route: Capabilities, may_pass: bool) -> [Protocol; 5] {
        [0, INJECT_SIZE, INJECT_SIZE + 1, LIMIT, LIMIT + 1]
            .map(|len| choose(Facts { len, ..facts }, route, || may_pass))
    }

    #[test]
    fn each_operation_takes_the_protocol_of_the_table() {
        let send = Facts {
            kind: Send,
            len: 0,
            verdict: Verdict::Allowed,
            needs_target: true,
            is_held: false,
            prefers_one_copy: false,
        };
        let write = Facts { kind: Write, verdict: Verdict::Direct, needs_target: false, ..send };
        let read = Facts { kind: Read, ..write };
        let (two_sided, no_eager) =
            (Capabilities { one_sided: false, ..ROUTE }, Capabilities { eager_limit: 0, ..ROUTE });
        let lending = Capabilities { copy_limit: INJECT_SIZE + 1, ..two_sided };
        let through_target = [Eager, Eager, Eager, Eager, Rendezvous];
        let read_through_target = [Reply, Reply, Reply, Reply, Rendezvous];
        let table = [
            (send, ROUTE, true, through_target),
            (send, no_eager, true, [Eager, Eager, Rendezvous, Rendezvous, Rendezvous]),
            (Facts { is_held: true, ..send }, ROUTE, true, [Rendezvous; 5]),
            (write, ROUTE, true, [Eager, Eager, Eager, Eager, Direct]),
            (Facts { prefers_one_copy: true, ..send }, ROUTE, true, [Eager, Eager, Lent, Lent, Rendezvous]),
            (Facts { prefers_one_copy: true, is_held: true, ..send }, ROUTE, true, [Rendezvous; 5]),
            (Facts { prefers_one_copy: true, ..write }, ROUTE, true, [Direct; 5]),
            (Facts { prefers_one_copy: true, ..write }, ROUTE, false, through_target),
            (Facts { prefers_one_copy: true, ..read }, ROUTE, true, [Direct; 5]),
            (Facts { verdict: Verdict::Device, ..write }, ROUTE, true, [Direct; 5]),
            (Facts { verdict: Verdict::Device, ..read }, ROUTE, true, [Direct; 5]),
            (Facts { verdict: Verdict::Device, ..write }, ROUTE, false, through_target),
            (Facts { verdict: Verdict::Device, needs_target: true, ..write }, ROUTE, true, through_target),
            (Facts { verdict: Verdict::Device, kind: Atomic, ..write }, ROUTE, true, [Eager; 5]),
            (write, ROUTE, false, through_target),
            (write, two_sided, true, through_target),
            (send, lending, true, [Eager, Eager, Eager, Lent, Rendezvous]),
            (Facts { is_held: true, ..send }, lending, true, [Rendezvous; 5]),
            (write, lending, true, [Eager, Eager, Eager, Lent, Rendezvous]),
            (read, lending, true, [Reply, Reply, Reply, Rendezvous, Rendezvous]),
            (Facts { is_held: true, needs_target: true, ..write }, ROUTE, true, through_target),
            (Facts { verdict: Verdict::Allowed, ..write }, ROUTE, true, through_target),
            (Facts { verdict: Verdict::Unknown, ..write }, ROUTE, true, through_target),
            (Facts { verdict: Verdict::Denied, ..write }, ROUTE, true, [Denied; 5]),
            (Facts { verdict: Verdict::Mapped, ..write }, ROUTE, true, [Mapped; 5]),
            (Facts { verdict: Verdict::Mapped, ..read }, two_sided, true, [Mapped; 5]),
            (Facts { verdict: Verdict::Mapped, kind: Atomic, ..write }, ROUTE, true, [Mapped; 5]),
            (Facts { verdict: Verdict::Mapped, needs_target: true, ..write }, ROUTE, true, through_target),
            (read, ROUTE, true, [Reply, Reply, Direct, Direct, Direct]),
            (read, ROUTE, false, read_through_target),
            (read, two_sided, true, read_through_target),
            (Facts { needs_target: true, ..read }, ROUTE, true, read_through_target),
            (Facts { kind: Atomic, ..write }, ROUTE, true, [Eager; 5]),
            (Facts { kind: Ping, ..send }, ROUTE, true, [Eager; 5]),
        ];
        for (facts, route, may_pass, expected) in table {
            assert_eq!(by_length(facts, route, may_pass), expected, "{facts:?}, {route:?}, may pass: {may_pass}");
        }
    }
}
