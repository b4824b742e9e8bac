//! What `fi_atomic(3)` says that each operation does to each datatype, in plain arithmetic.

use std::cmp::Ordering;

use crate::fabric::sys::*;
use crate::fabric::{FI_COMPARE_ATOMIC, FI_FETCH_ATOMIC};

/// A binary floating-point format.
#[derive(Clone, Copy)]
pub struct Format {
    size: usize,
    exponent_bits: u32,
    fraction_bits: u32,
}

const fn format(size: usize, exponent_bits: u32, fraction_bits: u32) -> Format {
    Format { size, exponent_bits, fraction_bits }
}

const FLOAT: Format = format(4, 8, 23);
const DOUBLE: Format = format(8, 11, 52);
/// The x87 format stores its leading one, and leaves six bytes unused.
const X87: Format = format(16, 15, 63);
const LONG_DOUBLE: Format = if cfg!(target_arch = "x86_64") { X87 } else { format(16, 15, 112) };

impl Format {
    fn is_x87(self) -> bool {
        self.fraction_bits == X87.fraction_bits
    }

    /// For numbers that the format holds exactly. Unused bytes are set to `padding`.
    fn encode(self, number: f64, padding: u8) -> Vec<u8> {
        let (double, width) = (u128::from(number.to_bits()), self.fraction_bits + u32::from(self.is_x87()));
        let mut bits = (double >> 63) << (self.exponent_bits + width);
        if number != 0.0 {
            let exponent = (double >> 52 & 0x7FF) + (1 << (self.exponent_bits - 1)) - 1 - 1023;
            let significand = ((double & ((1 << 52) - 1) | 1 << 52) << 60) >> (112 - self.fraction_bits);
            bits |= exponent << width | significand & ((1 << width) - 1);
        }
        let mut bytes = bits.to_le_bytes()[..self.size].to_vec();
        if self.is_x87() {
            bytes[10..].fill(padding);
        }
        bytes
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Integer { size: usize, signed: bool },
    Real(Format),
    Complex(Format),
}

pub fn datatypes() -> Vec<(fi_datatype, Kind)> {
    let integers = [
        (fi_datatype_FI_INT8, fi_datatype_FI_UINT8, 1),
        (fi_datatype_FI_INT16, fi_datatype_FI_UINT16, 2),
        (fi_datatype_FI_INT32, fi_datatype_FI_UINT32, 4),
        (fi_datatype_FI_INT64, fi_datatype_FI_UINT64, 8),
        (fi_datatype_FI_INT128, fi_datatype_FI_UINT128, 16),
    ];
    let integers = integers.into_iter().flat_map(|(signed, unsigned, size)| {
        [(signed, Kind::Integer { size, signed: true }), (unsigned, Kind::Integer { size, signed: false })]
    });
    let others = [
        (fi_datatype_FI_FLOAT, Kind::Real(FLOAT)),
        (fi_datatype_FI_DOUBLE, Kind::Real(DOUBLE)),
        (fi_datatype_FI_LONG_DOUBLE, Kind::Real(LONG_DOUBLE)),
        (fi_datatype_FI_FLOAT16, Kind::Real(format(2, 5, 10))),
        (fi_datatype_FI_BFLOAT16, Kind::Real(format(2, 8, 7))),
        (fi_datatype_FI_FLOAT8_E4M3, Kind::Real(format(1, 4, 3))),
        (fi_datatype_FI_FLOAT8_E5M2, Kind::Real(format(1, 5, 2))),
        (fi_datatype_FI_FLOAT_COMPLEX, Kind::Complex(FLOAT)),
        (fi_datatype_FI_DOUBLE_COMPLEX, Kind::Complex(DOUBLE)),
        (fi_datatype_FI_LONG_DOUBLE_COMPLEX, Kind::Complex(LONG_DOUBLE)),
    ];
    integers.chain(others).collect()
}

/// An integer is extended to 128 bits by its sign, and a real number has no imaginary part.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Value {
    integer: u128,
    real: f64,
    imaginary: f64,
}

impl Kind {
    pub fn size(self) -> usize {
        match self {
            Self::Integer { size, .. } | Self::Real(Format { size, .. }) => size,
            Self::Complex(format) => 2 * format.size,
        }
    }

    /// `family` is as for `fi_query_atomic`.
    pub fn allows(self, op: fi_op, family: u64) -> bool {
        let compares = (fi_op_FI_CSWAP..=fi_op_FI_MSWAP).contains(&op);
        let bitwise = [fi_op_FI_BOR, fi_op_FI_BAND, fi_op_FI_BXOR, fi_op_FI_MSWAP].contains(&op);
        let ordered = op <= fi_op_FI_MAX || (fi_op_FI_CSWAP_LE..=fi_op_FI_CSWAP_GT).contains(&op);
        compares == (family == FI_COMPARE_ATOMIC)
            && (op != fi_op_FI_ATOMIC_READ || family == FI_FETCH_ATOMIC)
            && match self {
                Self::Integer { .. } => true,
                Self::Real(_) => !bitwise,
                Self::Complex(_) => !bitwise && !ordered,
            }
    }

    /// Values repeat often, so that comparisons go both ways. Their sums and products are exact in every format.
    pub fn sample(self) -> Value {
        let number = || fastrand::choice([0.0, 1.0, 2.0, -1.0, -2.0, 0.5]).unwrap();
        match self {
            Self::Integer { size, signed } => {
                let (top, spare) = (1 << (8 * size - 1), 128 - 8 * size);
                let bits = fastrand::choice([0, 1, 2, u128::MAX, top, top - 1, fastrand::u128(..)]).unwrap() << spare;
                Value {
                    integer: if signed { (bits as i128 >> spare) as u128 } else { bits >> spare },
                    ..Value::default()
                }
            }
            Self::Real(_) => Value { real: number(), ..Value::default() },
            Self::Complex(_) => Value { real: number(), imaginary: f64::from(fastrand::u8(..2)), integer: 0 },
        }
    }

    pub fn encode(self, values: &[Value], padding: u8) -> Vec<u8> {
        let encode = |value: &Value| match self {
            Self::Integer { size, .. } => value.integer.to_le_bytes()[..size].to_vec(),
            Self::Real(format) => format.encode(value.real, padding),
            Self::Complex(format) => [value.real, value.imaginary].map(|part| format.encode(part, padding)).concat(),
        };
        values.iter().flat_map(encode).collect()
    }

    /// The first element in which `bytes` is not `values`, padding aside.
    pub fn mismatch(self, bytes: &[u8], values: &[Value]) -> Option<usize> {
        let (zeroed, filled) = (self.encode(values, 0), self.encode(values, 0xFF));
        (0..zeroed.len()).find(|&i| zeroed[i] == filled[i] && zeroed[i] != bytes[i]).map(|i| i / self.size())
    }

    fn order(self, left: Value, right: Value) -> Ordering {
        match self {
            Self::Integer { signed: true, .. } => (left.integer as i128).cmp(&(right.integer as i128)),
            Self::Integer { .. } => left.integer.cmp(&right.integer),
            _ => left.real.partial_cmp(&right.real).unwrap(),
        }
    }

    /// The target's new value.
    #[expect(non_upper_case_globals, reason = "the bindings' names")]
    pub fn apply(self, op: fi_op, target: Value, operand: Value, compare: Value) -> Value {
        let (a, b, zero) = (target, operand, Value::default());
        let truth = |holds: bool| Value { integer: holds.into(), real: holds.into(), imaginary: 0.0 };
        let swap = |holds: bool| if holds { operand } else { target };
        let integer = |integer| Value { integer, ..zero };
        let value = |integer, real, imaginary| Value { integer, real, imaginary };
        match op {
            fi_op_FI_MIN => swap(self.order(b, a).is_lt()),
            fi_op_FI_MAX => swap(self.order(b, a).is_gt()),
            fi_op_FI_SUM => value(a.integer.wrapping_add(b.integer), a.real + b.real, a.imaginary + b.imaginary),
            fi_op_FI_DIFF => value(a.integer.wrapping_sub(b.integer), a.real - b.real, a.imaginary - b.imaginary),
            fi_op_FI_PROD => value(
                a.integer.wrapping_mul(b.integer),
                a.real * b.real - a.imaginary * b.imaginary,
                a.real * b.imaginary + a.imaginary * b.real,
            ),
            fi_op_FI_LOR => truth(a != zero || b != zero),
            fi_op_FI_LAND => truth(a != zero && b != zero),
            fi_op_FI_LXOR => truth((a != zero) != (b != zero)),
            fi_op_FI_BOR => integer(a.integer | b.integer),
            fi_op_FI_BAND => integer(a.integer & b.integer),
            fi_op_FI_BXOR => integer(a.integer ^ b.integer),
            fi_op_FI_ATOMIC_READ => target,
            fi_op_FI_ATOMIC_WRITE => operand,
            fi_op_FI_CSWAP => swap(compare == a),
            fi_op_FI_CSWAP_NE => swap(compare != a),
            fi_op_FI_CSWAP_LE => swap(self.order(compare, a).is_le()),
            fi_op_FI_CSWAP_LT => swap(self.order(compare, a).is_lt()),
            fi_op_FI_CSWAP_GE => swap(self.order(compare, a).is_ge()),
            fi_op_FI_CSWAP_GT => swap(self.order(compare, a).is_gt()),
            fi_op_FI_MSWAP => integer(b.integer & compare.integer | a.integer & !compare.integer),
            _ => panic!("no operation has the number {op}"),
        }
    }
}
