//! Other ways to look at a tensor's elements. Each only rewrites the description.

use std::sync::Arc;

use super::{Piece, Tensor};
use crate::checkpoint::{Dims, Dtype, Encoding, Entry, Provenance, Source, Value, digest};
use crate::storage::Extent;
use crate::{Error, Result};

/// How a tensor was saved whose values are small floats times one factor.
#[derive(Clone)]
pub struct Scaled {
    /// The format of the small floats.
    pub codes: Dtype,
    pub factor: Tensor,
    /// The object in the file, for writing it back as it was.
    pub saved: Value,
}

impl Tensor {
    pub fn zeros(dtype: Dtype, shape: &[u64]) -> Result<Self> {
        let zero = Entry::unchecked("zeros", Extent::in_memory("zeros", vec![0; dtype.size()]));
        Self::view(zero, dtype.into(), 0, shape, &vec![0; shape.len()])
    }

    /// The fp32 values of this stored tensor, read as `dtype` and multiplied by the value of `factor`.
    pub fn dequantised(
        &self,
        dtype: Dtype,
        factor: &Tensor,
        saved: Value,
        read_factor: fn(&Tensor) -> Result<f32>,
    ) -> Result<Self> {
        let how = Scaled { codes: dtype, factor: factor.clone(), saved };
        let (codes, factor) = (self.clone(), factor.clone());
        let is_stored = |piece: &Piece| matches!(piece.source, Source::Stored(_, Encoding { scale: None, .. }));
        if dtype.size() != self.dtype().size()
            || self.cast_from() != self.dtype()
            || !self.pieces().iter().all(is_stored)
        {
            return Err(Error::damaged("a scaled tensor is not of its own type").compare(dtype, self.dtype()));
        }
        self.check_readable()?;
        let label = digest((dtype, [self, &factor].map(|tensor| Provenance::default().of(tensor))));
        let mut values = Self::deferred(label, Dtype::F32, self.shape(), move || {
            let (scale, mut pieces) = (Some(read_factor(&factor)?), codes.pieces().to_vec());
            for piece in &mut pieces {
                if let Source::Stored(_, encoding) = &mut piece.source {
                    *encoding = Encoding { dtype, scale, ..*encoding };
                }
            }
            Ok(Self::trusted(Dtype::F32, codes.shape(), pieces))
        })?;
        Arc::make_mut(&mut values.0).scaled = Some(Box::new(how));
        Ok(values)
    }

    /// How this was saved, if it is the whole of one scaled tensor.
    pub fn scaled(&self) -> Option<&Scaled> {
        self.0.scaled.as_deref()
    }

    /// The part at `index` of the first dimension, without that dimension.
    pub fn select(&self, index: u64) -> Result<Self> {
        let slab = self.narrow(0, index..index.saturating_add(1))?;
        Ok(slab.with_dims(|dims| _ = dims.remove(0)))
    }

    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.check_readable()?;
        if a.max(b) >= self.shape().len() {
            return Err(Error::damaged(format_args!("shape {:?} has no dimension {}", self.shape(), a.max(b))));
        }
        Ok(self.with_dims(|dims| dims.swap(a, b)))
    }

    /// Part `index` of `count` equal parts along `dim`.
    pub fn share(&self, dim: usize, index: u64, count: u64) -> Result<Self> {
        match self.shape().get(dim) {
            Some(size) if count > 0 && size.is_multiple_of(count) => {
                self.narrow(dim, size / count * index..size / count * (index + 1))
            }
            _ => Err(Error::damaged(format_args!(
                "shape {:?} cannot be cut into {count} equal parts along dimension {dim}",
                self.shape()
            ))),
        }
    }

    /// Applies one rearrangement to the shape and to each piece.
    fn with_dims(&self, change: impl Fn(&mut Dims)) -> Self {
        let (mut shape, mut pieces) = (Dims::from(self.shape()), self.pieces().to_vec());
        change(&mut shape);
        for piece in &mut pieces {
            [&mut piece.region.start, &mut piece.region.size, &mut piece.strides].into_iter().for_each(&change);
        }
        self.with_pieces(&shape, pieces)
    }
}
