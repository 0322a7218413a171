//! `diff`: two checkpoints by logical tensor, whatever their formats and layouts.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;

use indexmap::IndexMap;
use serde::Serialize;

use super::gap::{Gap, Tolerance};
use super::{lock, ties};
use crate::checkpoint::{Checkpoint, Dtype, Naming, Tensor, Value};
use crate::engine::visit::{Block, Bundle, Pass};
use crate::ops::options::{ConvertOptions, ReadOptions, Weights};
use crate::ops::summary::SourceInfo;
use crate::storage::Extent;
use crate::{Error, ErrorKind, Progress, Result};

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
    let [mut a, mut b] = open_both([a.as_ref(), b.as_ref()], options)?;
    ties::restore_head(&mut a, &b);
    ties::restore_head(&mut b, &a);
    let sides = [a, b];
    let mut notes = Vec::new();
    let with_optimizer = compares_optimizers(&sides, options, &mut notes)?;
    let [a, b] = [(0, 1), (1, 0)].map(|(own, other)| tensors(&sides[own], &sides[other], options, with_optimizer));
    let names = a.keys().chain(b.keys().filter(|name| !a.contains_key(*name)));
    let pairs: Vec<_> = names.map(|name| (name, [a.get(name), b.get(name)])).collect();

    let (mut bundles, mut bundle_of) = (Vec::new(), IndexMap::new());
    for (name, pair) in &pairs {
        let [Some(a), Some(b)] = pair else { continue };
        if a.shape() == b.shape() && a.dtype().is_complex() == b.dtype().is_complex() {
            [a, b].into_iter().try_for_each(|tensor| tensor.check_readable()).map_err(|error| {
                error.about(name).hint("convert both without it (--exclude), and compare the outputs")
            })?;
            // Tied names are one tensor, which is read once.
            bundle_of.entry([a.address(), b.address()]).or_insert_with(|| {
                bundles.push(Bundle { name, tensors: vec![(*a).clone(), (*b).clone()] });
            });
        }
    }
    let tolerance = Tolerance { absolute: options.atol, relative: options.rtol };
    let gaps: Vec<Mutex<Gap>> = bundles.iter().map(|_| Mutex::default()).collect();
    let compare = |block: Block| {
        let [a, b] = [0, 1].map(|side| (bundles[block.bundle].tensors[side].dtype(), block.values[side]));
        let gap = Gap::between(a, b, tolerance);
        lock(&gaps[block.bundle]).merge(&gap);
    };
    let pass = Pass::default();
    pass.visit(&bundles, &mut report, compare, |_, error| Err(error))?;
    pass.finish(&mut report, Err)?;

    let describe = |&(name, pair): &(&String, [Option<&Tensor>; 2])| {
        let bundle = pair[0].zip(pair[1]).and_then(|(a, b)| bundle_of.get_index_of(&[a.address(), b.address()]));
        describe(name, pair, bundle.map(|index| *lock(&gaps[index])), options)
    };
    let tensors: Vec<TensorDiff> = pairs.iter().map(describe).collect();
    Ok(Diff {
        a: SourceInfo::of(&sides[0]),
        b: SourceInfo::of(&sides[1]),
        same: tensors.iter().all(|tensor| matches!(tensor.change, Change::Identical | Change::Close)),
        tensors,
        notes,
        warnings: sides.iter().flat_map(|side| side.warnings.clone()).collect(),
    })
}

fn open_both(paths: [&Path; 2], options: &DiffOptions) -> Result<[Checkpoint; 2]> {
    let wants = ConvertOptions { weights: options.weights, optimizer: options.optimizer, ..Default::default() };
    let open = |path, read: &ReadOptions| crate::ops::convert::open(path, read, &wants);
    let without_choices = |path, error: Error| {
        let read = &options.read;
        let choices = [(None, read.key.clone()), (read.tag.clone(), None), (None, None)];
        let is_about_choice = matches!(error.kind(), ErrorKind::Invalid | ErrorKind::NotFound);
        let opened = choices.into_iter().filter(|_| is_about_choice).find_map(|(tag, key)| {
            let lost_tag = tag != read.tag;
            let checkpoint = open(path, &ReadOptions { tag, key, ..read.clone() }).ok()?;
            // A run that lacks the tag must not stand in with another step.
            let is_run = checkpoint.origin.format == crate::formats::deepspeed::FORMAT
                && checkpoint.origin.place.as_ref().is_some_and(|place| place.path() != path);
            (!(lost_tag && is_run)).then_some(checkpoint)
        });
        opened.ok_or(error)
    };
    match paths.map(|path| open(path, &options.read)) {
        [Ok(a), Ok(b)] => Ok([a, b]),
        [Ok(a), Err(error)] => Ok([a, without_choices(paths[1], error)?]),
        [Err(error), Ok(b)] => Ok([without_choices(paths[0], error)?, b]),
        [Err(error), Err(_)] => Err(error),
    }
}

fn compares_optimizers(sides: &[Checkpoint; 2], options: &DiffOptions, notes: &mut Vec<String>) -> Result<bool> {
    let is_numbered = |side: &Checkpoint| side.optimizer.as_ref().is_some_and(|o| o.naming == Naming::Numbered);
    let has_some = |side: &Checkpoint| side.optimizer.is_some() || side.optimizer_withheld.is_some();
    let obstacle = |side: &Checkpoint| {
        let error = match &side.optimizer_withheld {
            Some(error) => error.clone(),
            None if !has_some(side) => Error::not_found("it has no optimizer state").hint("leave out --optimizer"),
            None if is_numbered(side) && !sides.iter().all(is_numbered) => {
                Error::ambiguous("its optimizer state is only numbered").hint("leave out --optimizer")
            }
            None => return None,
        };
        Some(error.at(SourceInfo::of(side).path))
    };
    match (sides.iter().find_map(obstacle), options.optimizer) {
        (_, Some(false)) => Ok(false),
        (None, _) => Ok(true),
        (Some(error), Some(true)) => Err(error),
        (Some(error), None) if sides.iter().all(has_some) && super::finding::is_damage(&error) => {
            Err(error.hint("compare the weights alone, with --no-optimizer"))
        }
        (Some(error), None) => {
            let note = format!("optimizer state was not compared: {}", error.summary());
            notes.extend(sides.iter().any(has_some).then_some(note));
            Ok(false)
        }
    }
}

/// What `own` brings to the comparison with `other`.
fn tensors(own: &Checkpoint, other: &Checkpoint, options: &DiffOptions, with_slots: bool) -> IndexMap<String, Tensor> {
    // Formats differ in which names of a tie they keep, so a tie needs only one of them on the other side.
    let owners = own.weights.iter().map(|(name, weight)| (name, weight.tied_to.as_ref().unwrap_or(name)));
    let shared: HashSet<&String> =
        owners.clone().filter(|(name, _)| other.weights.contains_key(*name)).map(|(_, owner)| owner).collect();
    let mut tensors = IndexMap::new();
    for (name, owner) in owners.filter(|(name, owner)| other.weights.contains_key(*name) || !shared.contains(owner)) {
        let weight = own.weights.get(owner).unwrap_or(&own.weights[name]);
        let tensor = if options.weights == Some(Weights::Stored) { &weight.stored } else { weight.best() };
        tensors.insert(name.clone(), tensor.clone());
    }
    for (name, slots) in own.optimizer.iter().filter(|_| with_slots).flat_map(|optimizer| &optimizer.state) {
        tensors.extend(slots.iter().filter_map(|(slot, value)| Some((format!("{name}.{slot}"), as_tensor(value)?))));
    }
    // Frameworks keep a step counter in different places, and some keep none for each parameter.
    for (name, slots) in own.optimizer.iter().filter(|_| with_slots).flat_map(|optimizer| &optimizer.state) {
        let theirs = other.optimizer.as_ref().and_then(|optimizer| optimizer.state.get(name));
        if slots.contains_key("step") && theirs.is_some_and(|slots| !slots.contains_key("step")) {
            tensors.swap_remove(&format!("{name}.step"));
        }
    }
    tensors
}

/// A slot as a tensor. A counter is a number in one framework and a tensor in the next, so all become fp64.
fn as_tensor(slot: &Value) -> Option<Tensor> {
    if let Some(tensor) = slot.as_tensor().filter(|tensor| !tensor.shape().is_empty()) {
        return Some(tensor.clone());
    }
    match crate::formats::scalar(slot) {
        Ok(Some(number)) => {
            Tensor::stored("", Extent::in_memory("", number.to_le_bytes().into()), Dtype::F64, &[]).ok()
        }
        // If it cannot be read, the comparison says why.
        _ => slot.as_tensor().cloned(),
    }
}

fn describe(name: &str, pair: [Option<&Tensor>; 2], gap: Option<Gap>, options: &DiffOptions) -> TensorDiff {
    let is_tolerant = options.atol > 0.0 || options.rtol > 0.0;
    let may_differ = |a: &Tensor, b: &Tensor| is_tolerant && a.dtype().is_float() && b.dtype().is_float();
    let sums = gap.unwrap_or_default();
    let change = match pair {
        [_, None] => Change::OnlyA,
        [None, _] => Change::OnlyB,
        [Some(a), Some(b)] if a.shape() != b.shape() => Change::Shape,
        [Some(a), Some(b)] if a.dtype() != b.dtype() && !may_differ(a, b) => Change::Dtype,
        _ if sums.beyond_tolerance > 0 => Change::Values,
        _ if sums.has_other_bits => Change::Close,
        _ => Change::Identical,
    };
    let relative = |gap: Gap| if gap.largest == 0.0 { 0.0 } else { (gap.squared_distance / gap.squared_length).sqrt() };
    TensorDiff {
        name: name.to_owned(),
        change,
        shapes: pair.map(|tensor| Some(tensor?.shape().to_vec())),
        dtypes: pair.map(|tensor| Some(tensor?.dtype().to_string())),
        changed: sums.changed,
        not_finite: sums.not_finite,
        max_abs: gap.map(|gap| gap.largest),
        relative: gap.map(relative).filter(|ratio| ratio.is_finite()),
    }
}
