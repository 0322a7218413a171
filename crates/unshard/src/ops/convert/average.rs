//! `average`: a conversion of the last of several checkpoints, with the mean of all for its weights.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use super::convert_with_progress;
use crate::engine::Progress;
use crate::error::listing;
use crate::formats::Reading;
use crate::ops::options::{Averaging, ConvertOptions, ReadOptions, Target};
use crate::ops::summary::Summary;
use crate::ops::{open, runs};
use crate::storage::Place;
use crate::{Error, Result};

/// The options of [`average`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AverageOptions {
    /// Take the newest so many complete checkpoints of the one source, which is a run folder.
    pub last: Option<usize>,
    /// How much each checkpoint counts, in their order. They need not add up to one. By default all count alike.
    pub ratios: Vec<f64>,
    /// The decay of a moving average over the checkpoints in their order, which starts from the first.
    pub ema: Option<f64>,
    /// How to read each, and what to write: [`Target::Hf`], [`Target::Safetensors`] or [`Target::Torch`].
    pub convert: ConvertOptions,
}

/// Writes the weighted mean of the checkpoints at `sources`. Integer tensors and side files are the last one's. `report`
/// is as for [`convert_with_progress`].
pub fn average(
    sources: &[impl AsRef<Path>],
    destination: impl AsRef<Path>,
    options: &AverageOptions,
    report: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Summary> {
    let target = options.convert.to.map_or_else(|| Target::default_for(destination.as_ref()), Ok)?;
    if !matches!(target, Target::Hf | Target::Safetensors | Target::Torch) {
        return Err(Error::invalid("average writes only --to hf, safetensors or torch")
            .hint("choose one of those, and convert its output further if need be"));
    }
    let given = Vec::from_iter(sources.iter().map(|source| source.as_ref().to_owned()));
    let count = options.last.unwrap_or(given.len());
    if count < 2 {
        return Err(Error::invalid("average needs several checkpoints")
            .compare("at least 2", count)
            .hint("name them all before the destination, or name a run folder and add --last N"));
    }
    if options.last.is_none() {
        refuse_a_source_as_destination(&given, destination.as_ref())?;
    }
    let (mut earlier, passed_over) = checkpoints(given, options)?;
    let ratios = ratios(options, count)?;
    let last = earlier.pop().unwrap_or_default();
    let convert = ConvertOptions { averaging: Some(Averaging { earlier, ratios }), ..options.convert.clone() };
    let mut summary = convert_with_progress(last, destination, &convert, report)?;
    summary.warnings.splice(0..0, passed_over);
    let steps = Vec::from_iter(summary.averaged.iter().filter_map(|averaged| averaged.source.step));
    if options.ema.is_some() && !steps.is_sorted() {
        let steps = listing(steps);
        summary.warnings.push(format!("--ema takes the checkpoints as oldest first, and their steps are {steps}"));
    }
    Ok(summary)
}

/// `average run/*.pt` makes the newest checkpoint the destination, which `--force` must not replace.
fn refuse_a_source_as_destination(sources: &[PathBuf], destination: &Path) -> Result<()> {
    let place = Place::new(destination)?;
    let without_digits = |path: &Path| {
        path.components().collect::<PathBuf>().to_string_lossy().replace(|c: char| c.is_ascii_digit(), "")
    };
    let is_of_the_series = sources.iter().any(|source| without_digits(source) == without_digits(destination));
    // No output of `average` has an optimizer.
    let has_optimizer = || {
        let opened = open::survey(destination, &ReadOptions::default(), Reading::default());
        opened.is_ok_and(|opened| opened.checkpoint.had_optimizer())
    };
    if is_of_the_series && (place.is_file() || place.is_folder()) || place.is_file() && has_optimizer() {
        return Err(Error::exists(
            "the last argument is the destination, but this seems to be a checkpoint to average",
        )
        .at(place)
        .hint("add a destination after it; to replace it with the average, remove it first"));
    }
    Ok(())
}

/// The checkpoints to average, the oldest first, and warnings of those of a run that are passed over.
fn checkpoints(given: Vec<PathBuf>, options: &AverageOptions) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let Some(count) = options.last else { return Ok((given, Vec::new())) };
    let [run] = &given[..] else {
        return Err(Error::invalid("--last takes one run folder")
            .compare("1 source", given.len())
            .hint("name the run alone"));
    };
    let (complete, passed_over) = runs::newest_complete(run, &options.convert.read, count)?;
    let mut warnings = Vec::new();
    for save in passed_over {
        warnings.push(format!(
            "{} is passed over: {}",
            save.path,
            save.problem.as_deref().unwrap_or("it is not complete")
        ));
    }
    if complete.len() < count {
        let error = Error::not_found("the run has too few complete checkpoints").at(run.display());
        let error = error.compare(count, complete.len()).hint("pass a smaller --last, or name the checkpoints");
        return Err(warnings.into_iter().take(1).fold(error, Error::also_hint));
    }
    Ok((complete.into_iter().rev().map(|save| save.path.into()).collect(), warnings))
}

/// One for each of `count` checkpoints. They are not divided by their sum, so that whole numbers stay exact.
fn ratios(options: &AverageOptions, count: usize) -> Result<Vec<f64>> {
    match (options.ema, &options.ratios[..]) {
        (None, []) => Ok(vec![1.0; count]),
        (Some(decay), []) if (0.0..=1.0).contains(&decay) => {
            let mut ratios = vec![1.0];
            for _ in 1..count {
                ratios.iter_mut().for_each(|ratio| *ratio *= decay);
                ratios.push(1.0 - decay);
            }
            Ok(ratios)
        }
        (Some(decay), []) => {
            Err(Error::invalid("--ema is out of range").compare("0 to 1", decay).hint("pass a decay such as 0.9"))
        }
        (Some(_), _) => {
            Err(Error::invalid("--ratios and --ema both say how much each checkpoint counts").hint("give one of them"))
        }
        (None, ratios) if ratios.len() != count => Err(Error::invalid("--ratios needs one number for each checkpoint")
            .compare(count, ratios.len())
            .hint("give them in the checkpoints' order, as in --ratios 0.7,0.3")),
        (None, ratios) => {
            let total: f64 = ratios.iter().sum();
            let size: f64 = ratios.iter().map(|ratio| ratio.abs()).sum();
            // 0.1, 0.2 and -0.3 do not quite add up to zero as floats.
            if !size.is_finite() || total.abs() <= size * 1e-12 {
                return Err(Error::invalid("the ratios cannot be normalised")
                    .compare("finite numbers whose sum is not zero", format_args!("{ratios:?}"))
                    .hint("pass other --ratios"));
            }
            // A negative sum would turn the sign of every zero.
            Ok(ratios.iter().map(|ratio| ratio * total.signum()).collect())
        }
    }
}
