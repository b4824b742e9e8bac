//! Atomic operations: every pair that the manual allows, every call, and atomicity itself.

use super::atomic_model::{Kind, Value, datatypes};
use crate::fabric::*;
use crate::harness::*;

pub fn all() -> Vec<Scenario> {
    crate::scenarios![
        exactly_the_pairs_of_the_manual_are_valid,
        every_pair_does_what_the_manual_says,
        every_call_takes_vectors_up_to_the_largest_count,
        a_pair_that_is_not_valid_is_refused,
        a_read_needs_only_the_right_to_read,
        remote_data_is_reported,
        short_atomics_and_reads_each_get_their_own_answer,
        initiators_never_see_the_same_value,
        endpoints_that_share_a_region_are_atomic_together,
    ]
}

const FAMILIES: [u64; 3] = [0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC];

#[derive(Clone, Copy)]
struct Case {
    datatype: sys::fi_datatype,
    kind: Kind,
    op: sys::fi_op,
    family: u64,
}

fn cases() -> impl Iterator<Item = Case> {
    let operations = || (sys::fi_op_FI_MIN..=sys::fi_op_FI_DIFF).flat_map(|op| FAMILIES.map(|family| (op, family)));
    datatypes()
        .into_iter()
        .flat_map(move |(datatype, kind)| operations().map(move |(op, family)| Case { datatype, kind, op, family }))
}

impl Case {
    fn is_allowed(&self) -> bool {
        self.kind.allows(self.op, self.family)
    }

    fn limit(&self, node: &Node) -> Result<usize> {
        println!("datatype {}, operation {}, family {:#x}", self.datatype, self.op, self.family);
        node.endpoint.atomic_limit(self.datatype, self.op, self.family)
    }

    /// `count` elements in each list, in as many pieces as `pieces` says for it.
    fn offer(
        &self,
        node: &Node,
        request: Request,
        values: [&[Value]; 2],
        target: &[Window],
        pieces: usize,
    ) -> Result<Op> {
        let (kind, count) = (self.kind, values[0].len());
        let split = |whole: Buffer, used: bool| {
            let lengths: Vec<usize> = cut(count, pieces).into_iter().map(|count| count * kind.size()).collect();
            if used { whole.scatter(&lengths) } else { Vec::new() }
        };
        let atomic = Atomic {
            datatype: self.datatype,
            size: kind.size(),
            op: self.op,
            operand: &split(Buffer::of(&kind.encode(values[0], 1)), true),
            compare: &split(Buffer::of(&kind.encode(values[1], 2)), self.family == FI_COMPARE_ATOMIC),
            result: &split(Buffer::blank(count * kind.size()), self.family != 0),
            target,
        };
        node.offer(request, Transfer::Atomic(atomic))
    }

    /// Runs the operation at `offset` bytes into a region, and compares both sides with the model.
    fn check(&self, node: &Node, at: Address, whole: Window, call: Call, count: usize, offset: usize) {
        let kind = self.kind;
        let [before, operand, compare] = [0; 3].map(|_| (0..count).map(|_| kind.sample()).collect::<Vec<_>>());
        let window = whole.part(offset, count * kind.size() + 16);
        let image = [Buffer::of(&[kind.encode(&before, 3), vec![0x77; 16]].concat())];
        node.finish(node.post(with(at).flags(FI_DELIVERY_COMPLETE), Transfer::Write(&image, &[window])));

        let pieces = if matches!(call, Call::Vector | Call::Message) { node.info().tx().iov_limit } else { 1 };
        let mut target = Vec::new();
        for count in cut(count, if call == Call::Message { node.info().tx().rma_iov_limit } else { 1 }) {
            target.push(window.part(target.iter().map(|piece: &Window| piece.len).sum(), count * kind.size()));
        }
        let op = self.offer(node, with(at).call(call), [&operand, &compare], &target, pieces).unwrap();
        if call != Call::Inject {
            let done = node.finish(op);
            assert_eq!(done.flags, FI_ATOMIC | if self.family == 0 { FI_WRITE } else { FI_READ });
            let fetched = Buffer::gather(&done.buffers[..pieces]).to_vec();
            assert!(
                self.family == 0 || kind.mismatch(&fetched, &before).is_none(),
                "fetched {fetched:x?} of {before:?}"
            );
        }
        node.finish(node.flush(at, Flush::Remote));

        let after = node.finish(node.read(with(at), window)).memory().to_vec();
        let model: Vec<Value> = (0..count).map(|i| kind.apply(self.op, before[i], operand[i], compare[i])).collect();
        if let Some(i) = kind.mismatch(&after, &model) {
            let found = &after[i * kind.size()..][..kind.size()];
            panic!("{:?} with {:?} and {:?} gave {found:x?}, not {:?}", before[i], operand[i], compare[i], model[i]);
        }
        assert_eq!(after[count * kind.size()..], [0x77; 16]);
    }
}

fn exactly_the_pairs_of_the_manual_are_valid() {
    let node = Node::open(Config::default());
    for case in cases() {
        let (limit, attributes) = (case.limit(&node), node.domain.query_atomic(case.datatype, case.op, case.family));
        if case.is_allowed() {
            let attributes = attributes.unwrap();
            assert_eq!((limit, attributes.size), (Ok(attributes.count), case.kind.size()));
            assert!(attributes.count > 0);
        } else {
            assert_eq!((limit.err(), attributes.err()), (Some(FI_EOPNOTSUPP), Some(FI_EOPNOTSUPP)));
        }
    }
    let (datatype, op) = (sys::fi_datatype_FI_INT8, sys::fi_op_FI_SUM);
    assert!(node.endpoint.atomic_limit(99, op, 0).is_err() && node.endpoint.atomic_limit(datatype, 99, 0).is_err());
    assert!(node.domain.query_atomic(datatype, op, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC).is_err());
}

fn every_pair_does_what_the_manual_says() {
    let (node, peer) = pair(Config::default());
    let whole = peer.run(|peer| peer.expose(Buffer::blank(MIB)));
    for case in cases().filter(Case::is_allowed) {
        let count = case.limit(&node).unwrap().min(60);
        // An element that is not aligned cannot use the processor's atomic instructions.
        [0, 3].into_iter().for_each(|offset| case.check(&node, peer.at, whole, Call::Plain, count, offset));
    }
}

fn every_call_takes_vectors_up_to_the_largest_count() {
    let (node, peer) = pair(Config::default());
    let whole = peer.run(|peer| peer.expose(Buffer::blank(MIB)));
    let chosen = [sys::fi_op_FI_SUM, sys::fi_op_FI_ATOMIC_READ, sys::fi_op_FI_CSWAP];
    for case in cases().filter(|case| case.is_allowed() && chosen.contains(&case.op)) {
        let limit = case.limit(&node).unwrap();
        for (call, count) in Call::BASIC.into_iter().flat_map(|call| [(call, 1), (call, limit)]) {
            case.check(&node, peer.at, whole, call, count, 0);
        }
        if case.family == 0 {
            case.check(
                &node,
                peer.at,
                whole,
                Call::Inject,
                limit.min(node.info().tx().inject_size / case.kind.size()),
                0,
            );
        }
        let (values, window) = (vec![Value::default(); limit + 1], whole.part(0, (limit + 1) * case.kind.size()));
        let excess = case.offer(&node, with(peer.at), [&values, &values], &[window], 1);
        assert!(matches!(excess, Err(FI_EMSGSIZE | FI_EINVAL)), "{excess:?}");
    }
}

fn a_pair_that_is_not_valid_is_refused() {
    let (node, peer) = connected_pair(Config::default());
    let whole = peer.run(|peer| peer.expose(Buffer::blank(64)));
    for case in cases().filter(|case| !case.is_allowed()) {
        let result =
            case.offer(&node, with(peer.at), [&[case.kind.sample()]; 2], &[whole.part(0, case.kind.size())], 1);
        assert!(matches!(result, Err(FI_EOPNOTSUPP | FI_EINVAL)), "{result:?} where {:?}", case.limit(&node));
    }
    converse(&node, &peer, 1);
    assert!(peer.run(move |peer| peer.exposed(whole).is_blank()));
}

fn a_read_needs_only_the_right_to_read() {
    let (node, peer) = pair(Config::default());
    let window = peer.run(|peer| peer.expose_for(Buffer::payload(8, 1), FI_REMOTE_READ));
    let kind = Kind::Integer { size: 8, signed: false };
    let case =
        Case { datatype: sys::fi_datatype_FI_UINT64, kind, op: sys::fi_op_FI_ATOMIC_READ, family: FI_FETCH_ATOMIC };
    node.finish(case.offer(&node, with(peer.at), [&[kind.sample()]; 2], &[window], 1).unwrap()).buffers[0]
        .assert_holds(1);
}

fn remote_data_is_reported() {
    let (node, peer) = pair(Config::default());
    let window = node.expose(Buffer::of(&[0; 8]));
    peer.run(move |node| node.offer_add(with(peer.home).data(9), window, 5, false).unwrap());
    let entry = node.finish(Op::REMOTE);
    assert_eq!((entry.flags, entry.data), (FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 9));
    assert_eq!(node.exposed(window).word(), 5);
}

fn short_atomics_and_reads_each_get_their_own_answer() {
    let (node, peer) = connected_pair(Config::default());
    let [sum, constant] = [0, u64::MAX].map(|word| peer.run(move |peer| peer.expose(Buffer::of(&word.to_ne_bytes()))));
    let mut total = 0;
    for adds in (0..200).map(|round| round % 5) {
        let posted = Vec::from_iter((0..adds).map(|_| node.offer_add(with(peer.at), sum, 1, true).unwrap()));
        let read = node.read(with(peer.at), constant);
        for add in posted {
            assert_eq!(node.finish(add).buffers[0].word(), total);
            total += 1;
        }
        assert_eq!(node.finish(read).memory().word(), u64::MAX);
    }
    assert_eq!(peer.run(move |peer| peer.exposed(sum).word()), total);
}

const ROUNDS: u64 = 3000;

/// Adds one, many times. Returns the sum of the squares of what it saw, which a repeated value would change.
fn count_up(node: &Node, at: Address, window: Window) -> u64 {
    (0..ROUNDS).for_each(|_| _ = node.offer_add(with(at), window, 1, true).unwrap());
    node.settle().into_iter().map(|done| done.ok().buffers[0].word().pow(2)).sum()
}

fn contend(targets: &[&std::sync::Arc<Node>], window: Window) {
    let peers: Vec<Peer> = targets.iter().map(|target| Peer::of(target, Config::default())).collect();
    let runs: Vec<_> =
        peers.iter().map(|peer @ &Peer { home, .. }| peer.start(move |node| count_up(node, home, window))).collect();
    let total = ROUNDS * peers.len() as u64;
    assert_eq!(runs.into_iter().map(|run| run.join()).sum::<u64>(), (0..total).map(|value| value * value).sum());
    assert_eq!(targets[0].exposed(window).word(), total);
}

fn initiators_never_see_the_same_value() {
    let node = Node::open(Config::default());
    contend(&[&node; 4], node.expose(Buffer::of(&[0; 8])));
}

fn endpoints_that_share_a_region_are_atomic_together() {
    // Each endpoint has a thread of its own, so the two really execute at the same time.
    let config = Config::automatic();
    let domain = config.domain().unwrap();
    let [first, second] = [0, 1].map(|_| Node::open_in(&domain, config));
    second.hold();
    for offset in [0, 3] {
        contend(&[&first, &second, &first, &second], first.expose(Buffer::of(&[0; 16])).part(offset, 8));
    }
}
