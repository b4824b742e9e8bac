//! The arithmetic of each atomic datatype, on its bytes.

use std::{cmp::Ordering, ffi::c_char};

pub trait Number: Copy {
    const SIZE: usize;
    fn from_bytes(bytes: &[u8]) -> Self;
    fn to_bytes(self, bytes: &mut [u8]);
    /// One or zero.
    fn from_truth(truth: bool) -> Self;
    fn add(self, other: Self) -> Self;
    fn subtract(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn compare(self, other: Self) -> Option<Ordering>;

    fn is_true(self) -> bool {
        self.compare(Self::from_truth(false)) != Some(Ordering::Equal)
    }
}

macro_rules! primitive {
    ($($type:ty),*; $add:expr, $subtract:expr, $multiply:expr) => {$(
        impl Number for $type {
            const SIZE: usize = size_of::<Self>();

            fn from_bytes(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(std::array::from_fn(|index| bytes[index]))
            }
            fn to_bytes(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn from_truth(truth: bool) -> Self {
                truth.into()
            }
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }
            fn subtract(self, other: Self) -> Self {
                $subtract(self, other)
            }
            fn multiply(self, other: Self) -> Self {
                $multiply(self, other)
            }
            fn compare(self, other: Self) -> Option<Ordering> {
                self.partial_cmp(&other)
            }
        }
    )*};
}

primitive!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128; Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
primitive!(f32, f64; std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

/// A float of at most 16 bits with `EXPONENT` and `FRACTION` bits, computed in `f64` and rounded to even.
/// Without `INFINITE`, the top exponent holds numbers and only all ones is NaN, as in the E4M3 format.
#[derive(Clone, Copy)]
pub struct Small<const EXPONENT: u32, const FRACTION: u32, const INFINITE: bool>(u16);

pub type Float16 = Small<5, 10, true>;
pub type BrainFloat16 = Small<8, 7, true>;
pub type Float8E4M3 = Small<4, 3, false>;
pub type Float8E5M2 = Small<5, 2, true>;

impl<const EXPONENT: u32, const FRACTION: u32, const INFINITE: bool> Small<EXPONENT, FRACTION, INFINITE> {
    const SIGN: u16 = 1 << (EXPONENT + FRACTION);
    const NAN: u16 = Self::SIGN - 1;
    /// The first magnitude that is not a finite number.
    const OVERFLOW: u16 = if INFINITE { Self::SIGN - (1 << FRACTION) } else { Self::NAN };
    const LOWEST_EXPONENT: i32 = 2 - (1 << (EXPONENT - 1));

    fn widen(self) -> f64 {
        let magnitude = self.0 & !Self::SIGN;
        let steps = (magnitude >> FRACTION).saturating_sub(1);
        let value = match magnitude.cmp(&Self::OVERFLOW) {
            Ordering::Less => {
                let unit = 2_f64.powi(Self::LOWEST_EXPONENT + i32::from(steps) - FRACTION as i32);
                f64::from(magnitude - (steps << FRACTION)) * unit
            }
            Ordering::Equal if INFINITE => f64::INFINITY,
            _ => f64::NAN,
        };
        if self.0 & Self::SIGN == 0 { value } else { -value }
    }

    fn narrow(value: f64) -> Self {
        if value.is_nan() {
            return Self(Self::NAN);
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(Self::LOWEST_EXPONENT, 1 << EXPONENT);
        let units = (value.abs() * 2_f64.powi(FRACTION as i32 - exponent)).round_ties_even();
        // A fraction that rounds up to two carries into the exponent by itself.
        let magnitude = f64::from((exponent - Self::LOWEST_EXPONENT) << FRACTION) + units;
        Self(magnitude.min(Self::OVERFLOW.into()) as u16 | if value.is_sign_negative() { Self::SIGN } else { 0 })
    }
}

impl<const EXPONENT: u32, const FRACTION: u32, const INFINITE: bool> Number for Small<EXPONENT, FRACTION, INFINITE> {
    const SIZE: usize = (1 + EXPONENT + FRACTION) as usize / 8;

    fn from_bytes(bytes: &[u8]) -> Self {
        Self(if Self::SIZE == 1 { bytes[0].into() } else { u16::from_bytes(bytes) })
    }
    fn to_bytes(self, bytes: &mut [u8]) {
        if Self::SIZE == 1 { bytes[0] = self.0 as u8 } else { self.0.to_bytes(bytes) }
    }
    fn from_truth(truth: bool) -> Self {
        Self::narrow(truth.into())
    }
    fn add(self, other: Self) -> Self {
        Self::narrow(self.widen() + other.widen())
    }
    fn subtract(self, other: Self) -> Self {
        Self::narrow(self.widen() - other.widen())
    }
    fn multiply(self, other: Self) -> Self {
        Self::narrow(self.widen() * other.widen())
    }
    fn compare(self, other: Self) -> Option<Ordering> {
        self.widen().partial_cmp(&other.widen())
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct LongDouble([u8; 16]);

// SAFETY: these match long_double.c, which touches only the 16 bytes behind each reference.
unsafe extern "C" {
    safe fn weft_long_double_apply(sign: c_char, a: &mut LongDouble, b: &LongDouble);
    safe fn weft_long_double_compare(a: &LongDouble, b: &LongDouble) -> i32;
}

impl LongDouble {
    fn apply(mut self, sign: u8, other: Self) -> Self {
        weft_long_double_apply(sign as c_char, &mut self, &other);
        self
    }
}

impl Number for LongDouble {
    const SIZE: usize = 16;

    fn from_bytes(bytes: &[u8]) -> Self {
        Self(std::array::from_fn(|index| bytes[index]))
    }
    fn to_bytes(self, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.0);
    }
    fn from_truth(truth: bool) -> Self {
        let zero = Self([0; 16]);
        if truth { zero.apply(b'1', zero) } else { zero }
    }
    fn add(self, other: Self) -> Self {
        self.apply(b'+', other)
    }
    fn subtract(self, other: Self) -> Self {
        self.apply(b'-', other)
    }
    fn multiply(self, other: Self) -> Self {
        self.apply(b'*', other)
    }
    fn compare(self, other: Self) -> Option<Ordering> {
        Some(weft_long_double_compare(&self, &other)).filter(|&order| order != 2).map(|order| order.cmp(&0))
    }
}

#[derive(Clone, Copy)]
pub struct Complex<T>(T, T);

impl<T: Number> Number for Complex<T> {
    const SIZE: usize = 2 * T::SIZE;

    fn from_bytes(bytes: &[u8]) -> Self {
        Self(T::from_bytes(bytes), T::from_bytes(&bytes[T::SIZE..]))
    }
    fn to_bytes(self, bytes: &mut [u8]) {
        let (real, imaginary) = bytes.split_at_mut(T::SIZE);
        self.0.to_bytes(real);
        self.1.to_bytes(imaginary);
    }
    fn from_truth(truth: bool) -> Self {
        Self(T::from_truth(truth), T::from_truth(false))
    }
    fn add(self, other: Self) -> Self {
        Self(self.0.add(other.0), self.1.add(other.1))
    }
    fn subtract(self, other: Self) -> Self {
        Self(self.0.subtract(other.0), self.1.subtract(other.1))
    }
    fn multiply(self, other: Self) -> Self {
        let real = self.0.multiply(other.0).subtract(self.1.multiply(other.1));
        Self(real, self.0.multiply(other.1).add(self.1.multiply(other.0)))
    }
    /// Complex numbers are equal or have no order.
    fn compare(self, other: Self) -> Option<Ordering> {
        self.0.compare(other.0).filter(|order| order.is_eq()).and(self.1.compare(other.1).filter(|order| order.is_eq()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_value_survives<const E: u32, const F: u32, const I: bool>(largest: f64) {
        let finite = (0..Small::<E, F, I>::OVERFLOW).map(Small::<E, F, I>);
        assert!(finite.clone().all(|small| Small::<E, F, I>::narrow(small.widen()).0 == small.0));
        assert_eq!(finite.map(Small::widen).fold(0.0, f64::max), largest);
    }

    #[test]
    fn small_floats_have_their_published_ranges() {
        every_value_survives::<5, 10, true>(65504.0);
        every_value_survives::<8, 7, true>(f32::from_bits(0x7f7f_0000).into());
        every_value_survives::<4, 3, false>(448.0);
        every_value_survives::<5, 2, true>(57344.0);
    }

    #[test]
    fn small_floats_round_to_even_and_overflow() {
        assert_eq!([2049.0, 2051.0, -1.0].map(|value| Float16::narrow(value).widen()), [2048.0, 2052.0, -1.0]);
        assert_eq!(Float16::narrow(65520.0).widen(), f64::INFINITY);
        assert!(Float8E4M3::narrow(480.0).widen().is_nan());
    }
}
