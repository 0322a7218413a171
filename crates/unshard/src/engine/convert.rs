//! Turns stored elements into output elements: byte order, lazy negation, casts, and strides on either side.

use super::kernels::{self, Level};
use super::plan::{Axis, Pattern};
use crate::checkpoint::{Dtype, Encoding};

/// Elements that are taken through the slow, general path at a time.
const BATCH: usize = 512;
const WIDEST: usize = 16;
/// A tile to transpose: its columns become whole cache lines of fp32, and it stays in the first-level cache.
const TILE_ROWS: usize = 16;
const TILE_COLUMNS: usize = 240;

/// A finite value became infinite.
#[derive(Debug)]
pub struct Overflow;

#[derive(Clone, Copy)]
pub struct Conversion {
    from: Encoding,
    /// A dtype that values are rounded to on their way.
    through: Option<Dtype>,
    to: Dtype,
}

impl Conversion {
    pub fn new(from: Encoding, through: Dtype, to: Dtype) -> Self {
        let decoded = if from.scale.is_some() { Dtype::F32 } else { from.dtype };
        Self { from, through: Some(through).filter(|&dtype| dtype != decoded && dtype != to), to }
    }

    pub fn source_size(&self) -> usize {
        self.from.dtype.size()
    }

    pub fn is_copy(&self) -> bool {
        self.from == self.to.into() && self.through.is_none()
    }

    /// The dtype with the least range on the way.
    pub fn narrowest(&self) -> Dtype {
        self.through.filter(|&dtype| dtype == Dtype::F16).unwrap_or(self.to)
    }

    /// Converts the elements of `pattern` from `source`, which starts at the first of them, into `block`.
    pub fn scatter(&self, source: &[u8], pattern: &Pattern, block: &mut [u8]) -> Result<(), Overflow> {
        self.scatter_axes(source, &pattern.axes, &mut block[pattern.to as usize * self.to.size()..])
    }

    fn scatter_axes(&self, source: &[u8], axes: &[Axis], out: &mut [u8]) -> Result<(), Overflow> {
        let (from_size, to_size) = (self.source_size(), self.to.size());
        let Axis { count, from, to } = axes.first().copied().unwrap_or(Axis { count: 1, from: 1, to: 1 });
        let (count, from_step, to_step) = (count as usize, from as usize * from_size, to as usize * to_size);
        match (axes, to_size) {
            (&[rows @ Axis { to: 1, .. }, columns @ Axis { from: 1, .. }], 2) => {
                return self.transpose::<2>(source, rows, columns, out);
            }
            (&[rows @ Axis { to: 1, .. }, columns @ Axis { from: 1, .. }], 4) => {
                return self.transpose::<4>(source, rows, columns, out);
            }
            _ => {}
        }
        if axes.len() > 1 {
            return (0..count)
                .try_for_each(|i| self.scatter_axes(&source[i * from_step..], &axes[1..], &mut out[i * to_step..]));
        }
        if (from, to) == (1, 1) {
            return self.run(&source[..count * from_size], &mut out[..count * to_size]);
        }
        if self.is_copy() {
            copy_strided(from_size, count, (source, from_step), (out, to_step));
            return Ok(());
        }
        let (mut packed, mut converted) = ([0; BATCH * WIDEST], [0; BATCH * WIDEST]);
        for first in (0..count).step_by(BATCH) {
            let count = BATCH.min(count - first);
            copy_strided(from_size, count, (&source[first * from_step..], from_step), (&mut packed, from_size));
            self.run(&packed[..count * from_size], &mut converted[..count * to_size])?;
            copy_strided(to_size, count, (&converted, to_size), (&mut out[first * to_step..], to_step));
        }
        Ok(())
    }

    /// Makes the source's rows the output's columns. `SIZE` is that of an output element.
    fn transpose<const SIZE: usize>(
        &self,
        source: &[u8],
        rows: Axis,
        columns: Axis,
        out: &mut [u8],
    ) -> Result<(), Overflow> {
        let (size, out) = (self.source_size(), out.as_chunks_mut::<SIZE>().0);
        let mut tile = [[[0; SIZE]; TILE_COLUMNS]; TILE_ROWS];
        for left in (0..columns.count as usize).step_by(TILE_COLUMNS) {
            let width = TILE_COLUMNS.min(columns.count as usize - left);
            for top in (0..rows.count as usize).step_by(TILE_ROWS) {
                let height = TILE_ROWS.min(rows.count as usize - top);
                for (row, held) in (top..top + height).zip(&mut tile) {
                    let first = row * rows.from as usize + left;
                    self.run(&source[first * size..][..width * size], held[..width].as_flattened_mut())?;
                }
                for column in 0..width {
                    let turned: [_; TILE_ROWS] = std::array::from_fn(|row| tile[row][column]);
                    let place = &mut out[(left + column) * columns.to as usize + top..];
                    // With a constant length the copy is a few moves rather than a call.
                    match height {
                        TILE_ROWS => place[..TILE_ROWS].copy_from_slice(&turned),
                        _ => place[..height].copy_from_slice(&turned[..height]),
                    }
                }
            }
        }
        Ok(())
    }

    /// Converts consecutive elements.
    fn run(&self, source: &[u8], out: &mut [u8]) -> Result<(), Overflow> {
        let plain = self.from.dtype;
        if self.from == plain.into() && self.through.is_none() {
            return cast(plain, source, self.to, out);
        }
        if let Some(scale) = self.from.scale {
            return self.dequantise(source, scale, out);
        }
        let (mut fixed, mut rounded) = ([0; BATCH * WIDEST], [0; BATCH * WIDEST]);
        for (source, out) in source.chunks(BATCH * plain.size()).zip(out.chunks_mut(BATCH * self.to.size())) {
            let fixed = &mut fixed[..source.len()];
            fixed.copy_from_slice(source);
            normalise(self.from, fixed);
            let through = self.through.unwrap_or(plain);
            let rounded = &mut rounded[..source.len() / plain.size() * through.size()];
            cast(plain, fixed, through, rounded)?;
            cast(through, rounded, self.to, out)?;
        }
        Ok(())
    }

    fn dequantise(&self, source: &[u8], scale: f32, out: &mut [u8]) -> Result<(), Overflow> {
        let (codes, mut wide, mut scaled) = (Encoding { scale: None, ..self.from }, [0; BATCH * 4], [0; BATCH * 4]);
        let widen = Self::new(codes, codes.dtype, Dtype::F32);
        let round = Self { from: Dtype::F32.into(), ..*self };
        for (source, out) in source.chunks(BATCH * codes.dtype.size()).zip(out.chunks_mut(BATCH * self.to.size())) {
            let len = source.len() / codes.dtype.size() * 4;
            widen.run(source, &mut wide[..len])?;
            if kernels::multiply(Level::best(), &wide[..len], scale, &mut scaled[..len]) {
                return Err(Overflow);
            }
            round.run(&scaled[..len], out)?;
        }
        Ok(())
    }
}

/// Casts between floats, by way of fp32.
fn cast(from: Dtype, source: &[u8], to: Dtype, out: &mut [u8]) -> Result<(), Overflow> {
    let overflowed = if from == to {
        out.copy_from_slice(source);
        false
    } else if from == Dtype::F32 {
        kernels::from_f32(Level::best(), source, to, out)
    } else if to == Dtype::F32 {
        kernels::to_f32(Level::best(), from, source, out)
    } else {
        let mut wide = [0; BATCH * 4];
        return source.chunks(BATCH * from.size()).zip(out.chunks_mut(BATCH * to.size())).try_for_each(
            |(source, out)| {
                let wide = &mut wide[..source.len() / from.size() * 4];
                match from {
                    Dtype::F64 => kernels::f64_to_odd_f32(Level::best(), source, wide),
                    _ => cast(from, source, Dtype::F32, wide)?,
                }
                cast(Dtype::F32, wide, to, out)
            },
        );
    };
    if overflowed { Err(Overflow) } else { Ok(()) }
}

/// Applies what the encoding says is still to be done to the stored bytes.
fn normalise(encoding: Encoding, bytes: &mut [u8]) {
    let Encoding { dtype, big_endian, negated, conjugated, .. } = encoding;
    let width = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
    for (index, number) in bytes.chunks_exact_mut(width).enumerate() {
        if big_endian {
            number.reverse();
        }
        let is_imaginary = index % 2 == 1;
        if negated == (conjugated && is_imaginary) {
            continue;
        }
        if dtype.is_float() || dtype.is_complex() {
            number[width - 1] ^= 0x80;
        } else {
            let mut carry = true;
            for byte in number {
                (*byte, carry) = (!*byte).overflowing_add(carry.into());
            }
        }
    }
}

fn copy_strided(size: usize, count: usize, (source, from_step): (&[u8], usize), (out, to_step): (&mut [u8], usize)) {
    // With a constant size, each copy is one move rather than a call.
    macro_rules! with_size {
        ($size:expr) => {
            for i in 0..count {
                out[i * to_step..][..$size].copy_from_slice(&source[i * from_step..][..$size]);
            }
        };
    }
    match size {
        2 => with_size!(2),
        4 => with_size!(4),
        _ => with_size!(size),
    }
}
