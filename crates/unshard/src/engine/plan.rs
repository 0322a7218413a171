//! From "these elements of this tensor, to that place" to strided transfers out of stored entries.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::Result;
use crate::checkpoint::{Encoding, Entry, Region, Source, Tensor, position_of, row_major_strides};

/// `count` steps, each `from` elements further in the source and `to` elements further in the output.
#[derive(Clone, Copy)]
pub struct Axis {
    pub count: u64,
    pub from: u64,
    pub to: u64,
}

/// A strided set of elements, with where they start in the source and in the output.
#[derive(Clone)]
pub struct Pattern {
    pub from: u64,
    pub to: u64,
    /// The largest source stride first.
    pub axes: SmallVec<[Axis; 2]>,
}

pub struct Transfer<'a> {
    pub entry: &'a Arc<Entry>,
    pub encoding: Encoding,
    pub pattern: Pattern,
}

impl Pattern {
    /// Orders the axes, and joins those that are contiguous on both sides.
    fn new(from: u64, to: u64, mut sorted: SmallVec<[Axis; 4]>) -> Self {
        sorted.sort_by_key(|axis| std::cmp::Reverse((axis.from, axis.to)));
        let mut axes = SmallVec::<[Axis; 2]>::new();
        for inner in sorted {
            match axes.last_mut() {
                Some(outer) if (outer.from, outer.to) == (inner.from * inner.count, inner.to * inner.count) => {
                    *outer = Axis { count: outer.count * inner.count, ..inner };
                }
                _ => axes.push(inner),
            }
        }
        Self { from, to, axes }
    }

    /// The source elements from the first to the last, gaps included.
    pub fn reach(&self) -> u64 {
        reach(&self.axes)
    }

    /// The reach of one step of the outermost axis.
    pub fn step_reach(&self) -> u64 {
        reach(self.axes.get(1..).unwrap_or_default())
    }

    /// `count` steps of the outermost axis, from step `first`.
    pub fn steps(&self, first: u64, count: u64) -> Self {
        let outer = self.axes[0];
        let mut part =
            Self { from: self.from + first * outer.from, to: self.to + first * outer.to, axes: self.axes.clone() };
        part.axes[0].count = count;
        if count == 1 {
            part.axes.remove(0);
        }
        part
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(self.axes[..], [] | [Axis { from: 1, to: 1, .. }])
    }
}

fn reach(axes: &[Axis]) -> u64 {
    1 + axes.iter().map(|axis| (axis.count - 1) * axis.from).sum::<u64>()
}

/// Calls `emit` with transfers that put row-major `elements` of `tensor` at output element `to` and onwards.
pub fn transfers<'a>(
    tensor: &'a Tensor,
    elements: Range<u64>,
    to: u64,
    emit: &mut dyn FnMut(Transfer<'a>) -> Result<()>,
) -> Result<()> {
    let strides = row_major_strides(tensor.shape());
    for wanted in Region::of_flat_range(tensor.shape(), elements.clone()) {
        for piece in tensor.pieces() {
            let Some(common) = piece.region.intersect(&wanted) else { continue };
            let first: u64 = common.start.iter().zip(&strides).map(|(index, stride)| index * stride).sum();
            let axis = |dim: usize| Axis { count: common.size[dim], from: piece.strides[dim], to: strides[dim] };
            let mut axes: SmallVec<[Axis; 4]> = (0..strides.len()).map(axis).filter(|axis| axis.count > 1).collect();
            let (mut source, mut from) = (&piece.source, piece.offset_of(&common.start));
            if let Source::Deferred(lazy, _) = source {
                source = lazy.get()?;
            }
            if let Source::Flat(inner) = source
                && let Some(direct) = see_through(inner, from, &axes)
            {
                (source, from, axes) = direct;
            }
            descend(source, Pattern::new(from, to + first - elements.start, axes), emit)?;
        }
    }
    Ok(())
}

/// The same elements in terms of `inner`'s own source, if they are a box of it. Taken run by run instead, a
/// transposed tensor would be read one element at a time.
fn see_through<'a>(inner: &'a Tensor, from: u64, axes: &[Axis]) -> Option<(&'a Source, u64, SmallVec<[Axis; 4]>)> {
    let ([only], shape) = (inner.pieces(), inner.shape()) else { return None };
    let (strides, mut corner) = (row_major_strides(shape), position_of(from, shape));
    let offset = only.offset_of(&corner);
    let translate = |axis: &Axis| {
        let dim = (0..shape.len()).find(|&dim| strides[dim] == axis.from && shape[dim] > 1)?;
        corner[dim] += axis.count - 1;
        (corner[dim] < shape[dim]).then_some(Axis { from: only.strides[dim], ..*axis })
    };
    Some((&only.source, offset, axes.iter().map(translate).collect::<Option<_>>()?))
}

/// Cuts `pattern` wherever it crosses from one run of `source` to the next, and follows each part down.
fn descend<'a>(source: &'a Source, pattern: Pattern, emit: &mut dyn FnMut(Transfer<'a>) -> Result<()>) -> Result<()> {
    if let Source::Stored(entry, encoding) = source {
        return emit(Transfer { entry, encoding: *encoding, pattern });
    }
    let outer = pattern.axes.first().copied().unwrap_or(Axis { count: 1, from: 0, to: 0 });
    let mut done = 0;
    while done < outer.count {
        let start = pattern.from + done * outer.from;
        let run = source.run_at(start)?;
        let Some(room) = (run.start + run.len).checked_sub(start + pattern.step_reach()) else {
            descend(source, pattern.steps(done, 1), emit)?;
            done += 1;
            continue;
        };
        let count = room.checked_div(outer.from).map_or(u64::MAX, |more| more + 1).min(outer.count - done);
        let mut part = if count == outer.count { pattern.clone() } else { pattern.steps(done, count) };
        part.from = run.offset + (start - run.start) * run.stride;
        part.axes.iter_mut().for_each(|axis| axis.from *= run.stride);
        descend(run.source, part, emit)?;
        done += count;
    }
    Ok(())
}
