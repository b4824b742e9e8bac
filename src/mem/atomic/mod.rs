//! Atomic operations on the application's memory.
//!
//! An aligned element of up to eight bytes changes by compare-and-swap, so it is atomic even against other
//! processes. Any other changes under a lock that all endpoints of the process share.

mod number;

use std::{
    cmp::Ordering::{Equal, Greater, Less},
    sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst},
};

use number::{BrainFloat16, Complex, Float8E4M3, Float8E5M2, Float16, LongDouble, Number};

use super::{Buffer, SourceBuffer, TargetBuffer, View, ViewMut};

/// `enum fi_op`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Op {
    Min,
    Max,
    Sum,
    Product,
    LogicalOr,
    LogicalAnd,
    BitOr,
    BitAnd,
    LogicalXor,
    BitXor,
    Read,
    Write,
    SwapEqual,
    SwapUnequal,
    SwapLessEqual,
    SwapLess,
    SwapGreaterEqual,
    SwapGreater,
    SwapMasked,
    Difference,
}

/// The three families of atomic calls.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Family {
    Base,
    Fetch,
    Compare,
}

impl Family {
    pub const ALL: [Self; 3] = [Self::Base, Self::Fetch, Self::Compare];
}

impl Op {
    #[rustfmt::skip]
    const ALL: [Self; 20] = [
        Self::Min, Self::Max, Self::Sum, Self::Product, Self::LogicalOr, Self::LogicalAnd, Self::BitOr, Self::BitAnd,
        Self::LogicalXor, Self::BitXor, Self::Read, Self::Write, Self::SwapEqual, Self::SwapUnequal,
        Self::SwapLessEqual, Self::SwapLess, Self::SwapGreaterEqual, Self::SwapGreater, Self::SwapMasked,
        Self::Difference,
    ];

    fn compares(self) -> bool {
        (Self::SwapEqual as u8..=Self::SwapMasked as u8).contains(&(self as u8))
    }

    fn fits(self, kind: NumberKind) -> bool {
        match self {
            Self::BitOr | Self::BitAnd | Self::BitXor | Self::SwapMasked => kind == NumberKind::Integer,
            Self::Min
            | Self::Max
            | Self::SwapLessEqual
            | Self::SwapLess
            | Self::SwapGreaterEqual
            | Self::SwapGreater => kind != NumberKind::Complex,
            _ => true,
        }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum NumberKind {
    Integer,
    Real,
    Complex,
}

struct Datatype {
    size: usize,
    kind: NumberKind,
    combine: fn(Op, &mut [u8], &[u8], &[u8]),
    fold: fn(Op, &mut [u8], &[u8]),
}

const fn datatype<T: Number>(kind: NumberKind) -> Datatype {
    Datatype { size: T::SIZE, kind, combine: combine::<T>, fold: fold::<T> }
}

/// In the order of `enum fi_datatype`.
static DATATYPES: [Datatype; 20] = [
    datatype::<i8>(NumberKind::Integer),
    datatype::<u8>(NumberKind::Integer),
    datatype::<i16>(NumberKind::Integer),
    datatype::<u16>(NumberKind::Integer),
    datatype::<i32>(NumberKind::Integer),
    datatype::<u32>(NumberKind::Integer),
    datatype::<i64>(NumberKind::Integer),
    datatype::<u64>(NumberKind::Integer),
    datatype::<f32>(NumberKind::Real),
    datatype::<f64>(NumberKind::Real),
    datatype::<Complex<f32>>(NumberKind::Complex),
    datatype::<Complex<f64>>(NumberKind::Complex),
    datatype::<LongDouble>(NumberKind::Real),
    datatype::<Complex<LongDouble>>(NumberKind::Complex),
    datatype::<i128>(NumberKind::Integer),
    datatype::<u128>(NumberKind::Integer),
    datatype::<Float16>(NumberKind::Real),
    datatype::<BrainFloat16>(NumberKind::Real),
    datatype::<Float8E4M3>(NumberKind::Real),
    datatype::<Float8E5M2>(NumberKind::Real),
];
const LARGEST: usize = 32;

/// [`combine`] for whole arrays. The common operations get loops of their own, which the compiler vectorises.
fn fold<T: Number>(op: Op, targets: &mut [u8], operands: &[u8]) {
    let pairs = targets.chunks_exact_mut(T::SIZE).zip(operands.chunks_exact(T::SIZE));
    match op {
        Op::Sum => pairs.for_each(|(target, operand)| combine::<T>(Op::Sum, target, operand, operand)),
        Op::Min => pairs.for_each(|(target, operand)| combine::<T>(Op::Min, target, operand, operand)),
        Op::Max => pairs.for_each(|(target, operand)| combine::<T>(Op::Max, target, operand, operand)),
        _ => pairs.for_each(|(target, operand)| combine::<T>(op, target, operand, operand)),
    }
}

/// Replaces one element, `target`, with the operation's result.
#[inline(always)]
fn combine<T: Number>(op: Op, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    let (old, new) = (T::from_bytes(target), T::from_bytes(operand));
    let order = || T::from_bytes(compare).compare(old);
    let mut bits = |bit: fn(u8, u8, u8) -> u8| {
        target.iter_mut().zip(operand).zip(compare).for_each(|((old, &new), &mask)| *old = bit(*old, new, mask));
    };
    let replace = match op {
        Op::Sum => return old.add(new).to_bytes(target),
        Op::Difference => return old.subtract(new).to_bytes(target),
        Op::Product => return old.multiply(new).to_bytes(target),
        Op::LogicalOr => return T::from_truth(old.is_true() || new.is_true()).to_bytes(target),
        Op::LogicalAnd => return T::from_truth(old.is_true() && new.is_true()).to_bytes(target),
        Op::LogicalXor => return T::from_truth(old.is_true() != new.is_true()).to_bytes(target),
        Op::BitOr => return bits(|old, new, _| old | new),
        Op::BitAnd => return bits(|old, new, _| old & new),
        Op::BitXor => return bits(|old, new, _| old ^ new),
        Op::SwapMasked => return bits(|old, new, mask| new & mask | old & !mask),
        Op::Read => false,
        Op::Write => true,
        Op::Min => new.compare(old) == Some(Less),
        Op::Max => new.compare(old) == Some(Greater),
        Op::SwapEqual => order() == Some(Equal),
        Op::SwapUnequal => order() != Some(Equal),
        Op::SwapLessEqual => matches!(order(), Some(Less | Equal)),
        Op::SwapLess => order() == Some(Less),
        Op::SwapGreaterEqual => matches!(order(), Some(Greater | Equal)),
        Op::SwapGreater => order() == Some(Greater),
    };
    if replace {
        target.copy_from_slice(operand);
    }
}

/// An operation and a datatype that go together.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    pub op: Op,
    datatype: u8,
}

impl Atomic {
    /// Whether it works on 64-bit integers.
    #[inline]
    pub fn is_word(self) -> bool {
        self.size() == 8 && DATATYPES[usize::from(self.datatype)].kind == NumberKind::Integer
    }

    /// Takes libfabric's numbers, and gives `None` for a pair that the family does not have.
    #[inline]
    pub fn new(family: Family, datatype: u32, op: u32) -> Option<Self> {
        let (op, kind) = (*Op::ALL.get(op as usize)?, DATATYPES.get(datatype as usize)?.kind);
        let in_family = op.compares() == (family == Family::Compare) && (op != Op::Read || family == Family::Fetch);
        (in_family && op.fits(kind)).then_some(Self { op, datatype: datatype as u8 })
    }

    pub fn datatype(self) -> u32 {
        self.datatype.into()
    }

    /// The bytes in one element.
    #[inline]
    pub fn size(self) -> usize {
        DATATYPES[self.datatype as usize].size
    }

    /// The bytes of operands, compare values included, that go with `len` bytes at the target.
    pub fn operand_len(self, len: usize) -> usize {
        if self.op == Op::Read { 0 } else { len << usize::from(self.op.compares()) }
    }

    /// Combines `from` into `to`, which is as long and which nothing else changes.
    pub fn reduce(self, from: &SourceBuffer, to: &TargetBuffer) {
        const CHUNK: usize = 32 * LARGEST;
        let (mut operands, mut targets) = ([0; CHUNK], [0; CHUNK]);
        for offset in (0..to.len()).step_by(CHUNK) {
            let part = to.part(offset, CHUNK);
            let (operands, targets) = (&mut operands[..part.len()], &mut targets[..part.len()]);
            from.part(offset, CHUNK).copy_to((&mut *operands).into());
            part.copy_to((&mut *targets).into());
            (DATATYPES[self.datatype as usize].fold)(self.op, targets, operands);
            to.write(offset, (&*targets).into());
        }
    }

    /// As [`Self::apply`], on another process's memory. It does nothing and gives `false` unless the elements change by
    /// compare-and-swap, since that process does not share our locks.
    #[inline(always)]
    pub fn apply_mapped(self, target: ViewMut, (values, compares): (View, View), old: Option<&TargetBuffer>) -> bool {
        let size = self.size();
        if size > 8 || (target.start().addr() | target.len()) & (size - 1) != 0 {
            return false;
        }
        if let (Op::Sum, true, 8, Some([operand])) = (self.op, self.is_word(), target.len(), values.words_at(0)) {
            // SAFETY: the view is one aligned word.
            let before = unsafe { AtomicU64::from_ptr(target.start().cast()) }.fetch_add(operand, SeqCst);
            if let Some(old) = old {
                old.write(0, before.to_ne_bytes().as_slice().into());
            }
        } else {
            self.apply_aligned(target, values, compares, old);
        }
        true
    }

    #[inline(never)]
    fn apply_aligned(self, target: ViewMut, values: View, compares: View, old: Option<&TargetBuffer>) {
        let Datatype { size, combine, .. } = DATATYPES[self.datatype as usize];
        for offset in (0..target.len() / size).map(|index| index * size) {
            let (mut operand, mut compare, mut before) = ([0; 8], [0; 8], [0; 8]);
            values.slice(offset, size).copy_to(operand.as_mut_slice().into());
            compares.slice(offset, size).copy_to(compare.as_mut_slice().into());
            let change = |value: &mut [u8]| combine(self.op, value, &operand[..size], &compare[..size]);
            // SAFETY: the element lies within the view.
            unsafe { update(target.start().add(offset), &mut before[..size], change) };
            old.inspect(|old| old.write(offset, before[..size].into()));
        }
    }

    /// Applies the operation to each whole element of `target`, and appends the old values to `old`.
    /// `operands` holds all the operands and then all the compare values.
    pub fn apply(self, target: &Buffer, operands: View, mut old: Option<&mut Vec<u8>>) {
        let Datatype { size, combine, .. } = DATATYPES[self.datatype as usize];
        assert!(self.op == Op::Read || target.target().is_some(), "an atomic changes memory that is only readable");
        let elements =
            target.live().iter().flat_map(|span| (0..span.len / size).map(move |index| span.address + index * size));
        for (index, address) in elements.enumerate() {
            let (mut operand, mut compare, mut before) = ([0; LARGEST], [0; LARGEST], [0; LARGEST]);
            operands.slice(index * size, size).copy_to(operand.as_mut_slice().into());
            operands.slice(target.len() + index * size, size).copy_to(compare.as_mut_slice().into());
            // SAFETY: the element lies within a live vector, which is writable unless this is a read.
            unsafe {
                update(address as *mut u8, &mut before[..size], |value| {
                    combine(self.op, value, &operand[..size], &compare[..size]);
                });
            }
            if let Some(old) = &mut old {
                old.extend_from_slice(&before[..size]);
            }
        }
    }
}

/// Changes one element atomically, and leaves its earlier value in `before`. An unchanged element is not
/// written, so reads work on read-only memory.
///
/// # Safety
/// `before.len()` bytes at `element` may be read, and written if `change` changes them.
unsafe fn update(element: *mut u8, before: &mut [u8], change: impl Fn(&mut [u8])) {
    macro_rules! swap {
        ($atomic:ty, $integer:ty) => {{
            // SAFETY: the element is aligned and has this size.
            let cell = unsafe { <$atomic>::from_ptr(element.cast()) };
            let (Ok(old) | Err(old)) = cell.fetch_update(SeqCst, SeqCst, |old| {
                let mut bytes = old.to_ne_bytes();
                change(&mut bytes);
                Some(<$integer>::from_ne_bytes(bytes)).filter(|&new| new != old)
            });
            before.copy_from_slice(&old.to_ne_bytes());
        }};
    }
    let size = before.len();
    match (size, element.addr() % size) {
        (1, 0) => swap!(AtomicU8, u8),
        (2, 0) => swap!(AtomicU16, u16),
        (4, 0) => swap!(AtomicU32, u32),
        (8, 0) => swap!(AtomicU64, u64),
        _ => {
            static LOCKS: [parking_lot::Mutex<()>; 61] = [const { parking_lot::Mutex::new(()) }; 61];
            let _held = LOCKS[element.addr() % LOCKS.len()].lock();
            // SAFETY: the caller vouches for the element.
            unsafe { View::new(element, size) }.copy_to((&mut *before).into());
            let after = &mut [0; LARGEST][..size];
            after.copy_from_slice(before);
            change(after);
            if after != before {
                // SAFETY: as above.
                View::from(&*after).copy_to(unsafe { ViewMut::new(element, size) });
            }
        }
    }
}
