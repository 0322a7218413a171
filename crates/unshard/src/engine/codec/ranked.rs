//! The difference from a base where few values have changed, as after a step of reinforcement learning.
//!
//! Halving a weight doubles its chance of changing, and the reader knows the old exponents. So the elements are taken
//! class by class, and a change's place is its rank in its class. Most changes are of one unit, and cost only a sign.

use super::Malformed;
use super::bits::{BitReader, BitWriter, bit_length};
#[cfg(target_arch = "x86_64")]
use super::classes::Avx2;
use super::classes::{CLASSES, Group, Portable, Sorter, members};
use super::words::Float;

/// Working memory.
#[derive(Default)]
pub struct Ranked {
    /// Tests compare the two ways.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "there is only one way"))]
    pub is_portable: bool,
    groups: Vec<Group>,
    changes: Vec<u64>,
    /// The ranks and the steps of the changes, for each class.
    found: [(Vec<u32>, Vec<i32>); CLASSES as usize],
    /// Of the changes in one class.
    ranks: Vec<u32>,
    steps: Vec<i32>,
    /// Which of them are of more than one unit.
    large: Vec<u32>,
}

/// Calls `$work` with the fastest [`Sorter`] that the processor has, compiled for that processor.
#[cfg(target_arch = "x86_64")]
macro_rules! with_best_sorter {
    ($is_portable:expr, |$sorter:ident| $work:expr) => {
        if let Some($sorter) = Avx2::detect().filter(|_| !$is_portable) {
            // SAFETY: an `Avx2` exists only where all the features that the function needs were detected.
            unsafe {
                with_avx2(
                    #[inline(always)]
                    || $work,
                )
            }
        } else {
            let $sorter = Portable;
            $work
        }
    };
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! with_best_sorter {
    ($is_portable:expr, |$sorter:ident| $work:expr) => {{
        let $sorter = Portable;
        $work
    }};
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt,lzcnt")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    work()
}

impl Ranked {
    /// Finds the elements that have changed, and returns their number.
    pub fn compare<F: Float>(&mut self, values: &[u8], base: &[u8]) -> usize {
        with_best_sorter!(self.is_portable, |sorter| sorter.all_changes::<F>(values, base, &mut self.changes))
    }

    /// Follows [`Self::compare`] of the same values.
    pub fn encode<F: Float>(&mut self, values: &[u8], base: &[u8], out: &mut Vec<u8>) {
        with_best_sorter!(self.is_portable, |sorter| self.encode_with::<F>(sorter, values, base, out))
    }

    pub fn decode<F: Float>(&mut self, body: &[u8], values: &mut [u8]) -> Result<(), Malformed> {
        with_best_sorter!(self.is_portable, |sorter| self.decode_with::<F>(sorter, body, values))
    }

    #[inline(always)]
    fn encode_with<F: Float>(&mut self, sorter: impl Sorter, values: &[u8], base: &[u8], out: &mut Vec<u8>) {
        sorter.classify_all::<F>(base, &mut self.groups);
        self.find_changes::<F>(values, base);
        let mut bits = BitWriter::new(out);
        for class in 0..CLASSES as usize {
            let (ranks, steps) = &mut self.found[class];
            bits.put_rising(ranks);
            std::mem::swap(&mut self.steps, steps);
            if !self.steps.is_empty() {
                self.put_steps(&mut bits);
            }
        }
        bits.finish();
    }

    /// Fills `found`. One pass serves all classes, as a pass for each would mispredict a branch at every change.
    #[inline(always)]
    fn find_changes<F: Float>(&mut self, values: &[u8], base: &[u8]) {
        for (ranks, steps) in &mut self.found {
            ranks.clear();
            steps.clear();
        }
        let mut before = [0; CLASSES as usize];
        for (index, (group, &changes)) in self.groups.iter().zip(&self.changes).enumerate() {
            let mut changed = changes;
            while changed != 0 {
                let place = changed.trailing_zeros();
                let at = (64 * index + place as usize) * F::BYTES;
                let old = F::load(&base[at..at + F::BYTES]);
                let class = F::exponent(old) % CLASSES;
                let (ranks, steps) = &mut self.found[class as usize];
                ranks.push(before[class as usize] + (members(group, class) & ((1 << place) - 1)).count_ones());
                steps.push(F::step(old, F::load(&values[at..at + F::BYTES])));
                changed &= changed - 1;
            }
            for (class, count) in (0..).zip(&mut before) {
                *count += members(group, class).count_ones();
            }
        }
    }

    #[inline(always)]
    fn put_steps(&mut self, bits: &mut BitWriter) {
        self.large.clear();
        for (index, step) in (0..).zip(&self.steps) {
            bits.put(u32::from(*step < 0), 1);
            if step.unsigned_abs() > 1 {
                self.large.push(index);
            }
        }
        bits.put_rising(&self.large);
        let excesses = self.large.iter().map(|&index| self.steps[index as usize].unsigned_abs() - 2);
        let lengths: u32 = excesses.clone().map(|excess| bit_length(excess.div_ceil(2))).sum();
        let Some(order) = lengths.checked_div(self.large.len() as u32) else { return };
        bits.put_order(order);
        excesses.for_each(|excess| bits.put_golomb(excess, order));
    }

    #[inline(always)]
    fn decode_with<F: Float>(&mut self, sorter: impl Sorter, body: &[u8], values: &mut [u8]) -> Result<(), Malformed> {
        sorter.classify_all::<F>(values, &mut self.groups);
        let mut bits = BitReader::new(body);
        for class in 0..CLASSES {
            bits.take_rising(values.len() / F::BYTES, &mut self.ranks)?;
            if !self.ranks.is_empty() {
                self.take_steps(&mut bits)?;
                self.apply_steps::<F>(sorter, class, values).ok_or(Malformed)?;
            }
        }
        bits.finish()
    }

    #[inline(always)]
    fn take_steps(&mut self, bits: &mut BitReader) -> Result<(), Malformed> {
        self.steps.clear();
        self.steps.extend(self.ranks.iter().map(|_| 1 - 2 * bits.take(1) as i32));
        bits.take_rising(self.steps.len(), &mut self.large)?;
        let order = if self.large.is_empty() { 0 } else { bits.take_order() };
        for &index in &self.large {
            let step = &mut self.steps[index as usize];
            *step = step.wrapping_mul(bits.take_golomb(order)?.wrapping_add(2) as i32);
        }
        Ok(())
    }

    /// Fails if a rank is beyond the class.
    #[inline(always)]
    fn apply_steps<F: Float>(&self, sorter: impl Sorter, class: u32, values: &mut [u8]) -> Option<()> {
        let mut index = 0;
        let mut before = 0;
        let mut set = members(self.groups.first()?, class);
        for (&rank, &step) in self.ranks.iter().zip(&self.steps) {
            while before + set.count_ones() <= rank {
                before += set.count_ones();
                index += 1;
                set = members(self.groups.get(index)?, class);
            }
            let at = (64 * index + sorter.select(set, rank - before) as usize) * F::BYTES;
            let value = values.get_mut(at..at + F::BYTES)?;
            F::store(F::load(value).wrapping_add_signed(step), value);
        }
        Some(())
    }
}
