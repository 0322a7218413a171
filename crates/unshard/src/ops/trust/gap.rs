//! How far two runs of values are apart.

use super::numbers::{self, BATCH};
use crate::checkpoint::Dtype;

const LANES: usize = 8;

/// As `torch.allclose`: `a` and `b` are close if `|a - b| <= absolute + relative * |b|`.
#[derive(Clone, Copy, Default)]
pub struct Tolerance {
    pub absolute: f64,
    pub relative: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Gap {
    pub has_other_bits: bool,
    pub changed: u64,
    pub beyond_tolerance: u64,
    /// Places where one side is NaN or infinite and the other is not the same. They are left out of the sums.
    pub not_finite: u64,
    pub largest: f64,
    pub squared_distance: f64,
    pub squared_length: f64,
}

impl Gap {
    /// Both dtypes are complex, or neither is.
    pub fn between((a_dtype, a): (Dtype, &[u8]), (b_dtype, b): (Dtype, &[u8]), tolerance: Tolerance) -> Self {
        let mut gap = Self { has_other_bits: a_dtype != b_dtype || a != b, ..Self::default() };
        let (a_dtype, b_dtype) = (numbers::component(a_dtype), numbers::component(b_dtype));
        if a_dtype == b_dtype && matches!(a_dtype, Dtype::I64 | Dtype::U64) {
            gap.add_integers(a_dtype == Dtype::I64, a, b, tolerance);
            return gap;
        }
        let (mut wide_a, mut wide_b) = ([0.0; BATCH], [0.0; BATCH]);
        for (a, b) in numbers::batches(a_dtype, a).zip(numbers::batches(b_dtype, b)) {
            let a = numbers::widen(a_dtype, a, &mut wide_a);
            let b = if gap.has_other_bits { numbers::widen(b_dtype, b, &mut wide_b) } else { a };
            let whole = a.len() / LANES * LANES;
            let fast = Self::of_finite(&a[..whole], &b[..whole], tolerance);
            let done = fast.map_or(0, |fast| {
                gap.merge(&fast);
                whole
            });
            a[done..].iter().zip(&b[done..]).for_each(|(&a, &b)| gap.add(a, b, (a - b).abs(), tolerance));
        }
        gap
    }

    /// Independent sums, which the compiler keeps in vector registers. `None` if a value is not finite.
    fn of_finite(a: &[f64], b: &[f64], Tolerance { absolute, relative }: Tolerance) -> Option<Self> {
        let [mut largest, mut distance, mut length] = [[0.0f64; LANES]; 3];
        let (mut changed, mut beyond_tolerance) = (0, 0);
        numbers::vectorised(
            #[inline(always)]
            || {
                for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
                    for lane in 0..LANES {
                        let apart = (a[lane] - b[lane]).abs();
                        largest[lane] = if apart > largest[lane] { apart } else { largest[lane] };
                        distance[lane] += apart * apart;
                        length[lane] += a[lane] * a[lane];
                    }
                }
                if largest != [0.0; LANES] {
                    for (a, b) in a.iter().zip(b) {
                        changed += u64::from(a != b);
                        beyond_tolerance += u64::from((a - b).abs() > absolute + relative * b.abs());
                    }
                }
            },
        );
        let (squared_distance, squared_length) = (distance.iter().sum::<f64>(), length.iter().sum());
        let largest = largest.into_iter().fold(0.0, f64::max);
        let gap = Self { changed, beyond_tolerance, largest, squared_distance, squared_length, ..Self::default() };
        squared_distance.is_finite().then_some(gap)
    }

    /// Beyond 2^53 a float cannot tell neighbouring integers apart.
    fn add_integers(&mut self, are_signed: bool, a: &[u8], b: &[u8], tolerance: Tolerance) {
        let number = |bytes: &[u8; 8]| match are_signed {
            true => i128::from(i64::from_le_bytes(*bytes)),
            false => i128::from(u64::from_le_bytes(*bytes)),
        };
        for (a, b) in a.as_chunks().0.iter().map(number).zip(b.as_chunks().0.iter().map(number)) {
            self.add(a as f64, b as f64, a.abs_diff(b) as f64, tolerance);
        }
    }

    fn add(&mut self, a: f64, b: f64, apart: f64, tolerance: Tolerance) {
        if a.is_finite() && b.is_finite() {
            self.changed += u64::from(apart > 0.0);
            self.beyond_tolerance += u64::from(apart > tolerance.absolute + tolerance.relative * b.abs());
            self.largest = self.largest.max(apart);
            self.squared_distance += apart * apart;
            self.squared_length += a * a;
        } else if a != b && !(a.is_nan() && b.is_nan()) {
            self.changed += 1;
            self.beyond_tolerance += 1;
            self.not_finite += 1;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.has_other_bits |= other.has_other_bits;
        self.changed += other.changed;
        self.beyond_tolerance += other.beyond_tolerance;
        self.not_finite += other.not_finite;
        self.largest = self.largest.max(other.largest);
        self.squared_distance += other.squared_distance;
        self.squared_length += other.squared_length;
    }
}
