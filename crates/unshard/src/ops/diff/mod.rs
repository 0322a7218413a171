//! `diff`: two checkpoints by logical tensor, whatever their formats and layouts.

mod pairing;
mod scales;

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;

use serde::Serialize;

use super::options::{ReadOptions, Weights};
use super::summary::SourceInfo;
use crate::checkpoint::Tensor;
use crate::engine::gap::{Gap, Tolerance};
use crate::engine::visit::{Bundle, Pass, Portion, Report};
use crate::parallel::lock;
use crate::{Error, Progress, Result};

/// The options of [`diff`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiffOptions {
    /// How to read both. A tag or a key is passed over for a side that has none to choose from.
    pub read: ReadOptions,
    /// Values are close if `|a - b| <= atol + rtol * |b|`, as in `torch.allclose`.
    pub atol: f64,
    /// See `atol`. With either above zero, floats of two dtypes are judged by their values alone.
    pub rtol: f64,
    /// Which copy of the weights to compare; by default the masters.
    pub weights: Option<Weights>,
    /// Whether to compare optimizer state; by default, if both have it by name.
    pub optimizer: Option<bool>,
}

/// How a tensor of one checkpoint relates to its namesake in the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// Bit for bit the same.
    Identical,
    /// Within the tolerance.
    Close,
    /// Some values are beyond the tolerance.
    Values,
    /// The dtypes differ. The values were compared too.
    Dtype,
    /// The shapes differ, so the values were not compared.
    Shape,
    /// Only the first checkpoint has it.
    OnlyA,
    /// Only the second checkpoint has it.
    OnlyB,
}

/// One name. Optimizer state is named `<parameter>.<slot>`. Pairs are for the first and the second checkpoint.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// The name that `inspect` prints.
    pub name: String,
    /// The outcome.
    pub change: Change,
    /// Its shapes.
    pub shapes: [Option<Vec<u64>>; 2],
    /// Its dtypes.
    pub dtypes: [Option<String>; 2],
    /// How many values are not equal. NaN equals NaN, and a complex number counts as two values.
    pub changed: u64,
    /// How many of those are NaN or infinite on one side. They are left out of the next two.
    pub not_finite: u64,
    /// The largest `|a - b|`, if the values were compared.
    pub max_abs: Option<f64>,
    /// `‖a - b‖ / ‖a‖` in the Euclidean norm; none also if values changed and `a` is all zeros.
    pub relative: Option<f64>,
}

/// The result of [`diff`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// The first checkpoint.
    pub a: SourceInfo,
    /// The second checkpoint.
    pub b: SourceInfo,
    /// Whether every tensor is identical or close.
    pub same: bool,
    /// Every name of either, in the first one's order.
    pub tensors: Vec<TensorDiff>,
    /// What was not compared.
    pub notes: Vec<String>,
    /// What the readers had to choose or infer.
    pub warnings: Vec<String>,
}

/// Compares two checkpoints, and checks the checksums of what it reads. `report` is as for
/// [`convert_with_progress`](crate::convert_with_progress).
pub fn diff(
    a: impl AsRef<Path>,
    b: impl AsRef<Path>,
    options: &DiffOptions,
    mut report: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Diff> {
    if let Some(bad) = [options.atol, options.rtol].into_iter().find(|bound| !bound.is_finite() || *bound < 0.0) {
        let error = Error::invalid("--atol and --rtol are bounds on a distance").compare("0 or more", bad);
        return Err(error.hint("pass a number such as 1e-6"));
    }
    let [mut a, mut b] = pairing::open_both([a.as_ref(), b.as_ref()], options)?;
    let mut notes = Vec::new();
    let scaled = [scales::apply(&mut a)?, scales::apply(&mut b)?];
    if pairing::publish(&mut a, &b, options) || pairing::publish(&mut b, &a, options) {
        notes.push("the names are those that `convert --to hf` gives".to_owned());
    }
    let mut sides = [a, b];
    if pairing::make_live(&mut sides, options) {
        notes = vec!["the names are those of the model in memory".to_owned()];
    }
    let [a, b] = &mut sides;
    pairing::restore_ties(a, b)?;
    pairing::restore_ties(b, a)?;
    pairing::leave_out_obsolete(&mut sides, &mut notes)?;
    let with_optimizer = pairing::compares_optimizers(&sides, options, &mut notes)?;
    let mut a = pairing::tensors(&sides[0], &sides[1], options, with_optimizer);
    let mut b = pairing::tensors(&sides[1], &sides[0], options, with_optimizer);
    scales::align([&mut a, &mut b], &scaled, &mut notes);
    let names = a.keys().chain(b.keys().filter(|name| !a.contains_key(*name)));
    let pairs: Vec<Pair> = names.map(|name| (&**name, [a.get(name), b.get(name)])).collect();

    let tolerance = Tolerance { absolute: options.atol, relative: options.rtol };
    let gaps = measure(&comparable(&pairs)?, tolerance, &mut report)?;
    let mut tensors = Vec::new();
    for (name, pair) in pairs {
        let gap = pair[0].zip(pair[1]).and_then(|(a, b)| gaps.get(&[a.address(), b.address()]));
        tensors.push(describe(name, pair, gap.copied(), options));
    }
    let has_masters = sides.each_ref().map(|side| side.weights.values().any(|weight| weight.master.is_some()));
    let differs_in_dtype = tensors.iter().any(|tensor| tensor.change == Change::Dtype);
    if options.weights.is_none() && has_masters[0] != has_masters[1] && differs_in_dtype {
        notes.push("one side's fp32 masters were compared; --weights stored takes its 16-bit copies".to_owned());
    }
    Ok(Diff {
        a: SourceInfo::of(&sides[0]),
        b: SourceInfo::of(&sides[1]),
        same: tensors.iter().all(|tensor| matches!(tensor.change, Change::Identical | Change::Close)),
        tensors,
        notes,
        warnings: sides.iter().flat_map(|side| side.warnings.clone()).collect(),
    })
}

/// A name, with its tensor in each checkpoint.
type Pair<'a> = (&'a str, [Option<&'a Tensor>; 2]);

/// The pairs whose values can be compared. Tied names are one tensor, which is read once.
fn comparable<'a>(pairs: &[Pair<'a>]) -> Result<Vec<Bundle<'a>>> {
    let mut bundles = Vec::new();
    let mut seen = HashSet::new();
    for &(name, pair) in pairs {
        let [Some(a), Some(b)] = pair else { continue };
        if a.shape() != b.shape() || a.dtype().is_complex() != b.dtype().is_complex() {
            continue;
        }
        if let Err(error) = a.check_readable().and(b.check_readable()) {
            return Err(error.about(name).hint("convert both without it (--exclude), and compare the outputs"));
        }
        if seen.insert([a.address(), b.address()]) {
            bundles.push(Bundle { name, tensors: vec![a.clone(), b.clone()] });
        }
    }
    Ok(bundles)
}

/// Reads the bundles, and returns the gap between each one's two tensors, by their addresses.
fn measure(bundles: &[Bundle], tolerance: Tolerance, report: Report) -> Result<HashMap<[usize; 2], Gap>> {
    let gaps: Vec<Mutex<Gap>> = bundles.iter().map(|_| Mutex::default()).collect();
    let pass = Pass::default();
    pass.visit(
        bundles,
        report,
        |portion| {
            let gap = gap_in(&bundles[portion.bundle], &portion, tolerance);
            lock(&gaps[portion.bundle]).merge(&gap);
        },
        |_, error| Err(error),
    )?;
    pass.finish(report, Err)?;
    let addresses = bundles.iter().map(|bundle| [bundle.tensors[0].address(), bundle.tensors[1].address()]);
    Ok(addresses.zip(gaps.iter().map(|gap| *lock(gap))).collect())
}

fn gap_in(bundle: &Bundle, portion: &Portion, tolerance: Tolerance) -> Gap {
    let [a, b] = [0, 1].map(|side| (bundle.tensors[side].dtype(), portion.values[side]));
    Gap::between(a, b, tolerance)
}

fn describe(name: &str, pair: [Option<&Tensor>; 2], gap: Option<Gap>, options: &DiffOptions) -> TensorDiff {
    let is_tolerant = options.atol > 0.0 || options.rtol > 0.0;
    let dtypes_may_differ = is_tolerant && pair.iter().flatten().all(|tensor| tensor.dtype().is_float());
    let sums = gap.unwrap_or_default();
    let change = match pair {
        [_, None] => Change::OnlyA,
        [None, _] => Change::OnlyB,
        [Some(a), Some(b)] if a.shape() != b.shape() => Change::Shape,
        [Some(a), Some(b)] if a.dtype() != b.dtype() && !dtypes_may_differ => Change::Dtype,
        _ if sums.beyond_tolerance > 0 => Change::Values,
        _ if sums.has_other_bits => Change::Close,
        _ => Change::Identical,
    };
    TensorDiff {
        name: name.to_owned(),
        change,
        shapes: pair.map(|tensor| Some(tensor?.shape().to_vec())),
        dtypes: pair.map(|tensor| Some(tensor?.dtype().to_string())),
        changed: sums.changed,
        not_finite: sums.not_finite,
        max_abs: gap.map(|gap| gap.largest),
        relative: gap.map(relative_distance).filter(|ratio| ratio.is_finite()),
    }
}

fn relative_distance(gap: Gap) -> f64 {
    if gap.largest == 0.0 { 0.0 } else { (gap.squared_distance / gap.squared_length).sqrt() }
}
