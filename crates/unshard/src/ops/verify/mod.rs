//! `verify`: is it whole, and does it make sense?
//!
//! The reader checks ranks, ranges and steps, and stops at the first fault. Then every value is read once, for its
//! checksum and its sense. Last, each file is taken on its own, which needs no reader and so goes on past any fault.

pub(super) mod checks;
pub(super) mod examination;
mod files;
mod finding;
mod reading;
mod values;
mod zero_tail;

pub use finding::{Finding, FindingKind};

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::Path;

use indexmap::IndexSet;
use serde::Serialize;

use self::checks::Checks;
use self::examination::{Depth, Examination};
use self::files::{Covered, Files};
use self::reading::{Observer, finish_checksums};
use super::options::ReadOptions;
use super::summary::{self, SourceInfo};
use crate::checkpoint::{Checkpoint, Format};
use crate::engine::visit::{Pass, Report};
use crate::error::Cause;
use crate::error::listing;
use crate::formats::{dcp, evidence, names};
use crate::models::fit;
use crate::models::quantised;
use crate::storage::Place;
use crate::training::mixed_steps;
use crate::transforms::dequantise;
use crate::transforms::publish;
use crate::{Error, ErrorKind, Progress, Result};

const ONLY_THE_INDEX: &str = "checksums and values, as only the index was read";

/// The options of [`verify`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// How to read the source.
    pub read: ReadOptions,
    /// Read only the index: every rank and range is there, but no value is looked at.
    pub quick: bool,
    /// Only warn of a model folder whose weights do not fit its config.
    pub allow_misfit: bool,
}

/// The result of [`verify`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether nothing was found.
    pub ok: bool,
    /// What was read, unless it is too damaged to tell.
    pub source: Option<SourceInfo>,
    /// Whether it is sound and has optimizer state. A sound one that is not resumable holds weights only, or is a delta
    /// whose base is missing.
    pub resumable: bool,
    /// Whether only the index was read.
    pub quick: bool,
    /// How many files were looked at.
    pub files: usize,
    /// Their total size.
    pub bytes: u64,
    /// What is wrong.
    pub findings: Vec<Finding>,
    /// What there was no way to check.
    pub unchecked: Vec<String>,
    /// What the model had and the run left out when saving.
    pub missing: Vec<String>,
    /// Things that are not damage, but may need action.
    pub warnings: Vec<String>,
}

/// Checks the checkpoint at `source`. Damage is a finding; an error means that it could not be checked, or
/// that it is a sound model which does not fit its config. `report` is
/// as for [`convert_with_progress`](crate::convert_with_progress).
pub fn verify(
    source: impl AsRef<Path>,
    options: &VerifyOptions,
    mut report: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Verification> {
    let depth = if options.quick { Depth::Index } else { Depth::Everything };
    let exam = Examination::open(source.as_ref(), &options.read, depth)?;
    let misfits = exam.checkpoint.as_ref().map(misfits).transpose()?.unwrap_or_default();
    // Training goes on from a save whatever its config says, but a model is loaded by it.
    let is_model =
        exam.checkpoint.as_ref().is_some_and(|read| read.origin.format == Format::Hf && !read.had_optimizer());
    let mut verification = exam.run(&mut report, &|_, _| {})?;
    if let Some(misfit) = misfits.first().filter(|_| verification.ok && is_model && !options.allow_misfit) {
        return Err(Error::invalid(format_args!("no damage was found, but {misfit}"))
            .at(source.as_ref().display())
            .hint("give the folder its own config, or have `unshard convert` write one; --allow-misfit only warns"));
    }
    verification.warnings.extend(misfits);
    Ok(verification)
}

/// Why transformers would not load the weights whole with the config beside them. That is never damage.
fn misfits(checkpoint: &Checkpoint) -> Result<Vec<String>> {
    if checkpoint.undecided.is_some() || publish::is_frameworks(checkpoint)? {
        return Ok(Vec::new());
    }
    fit::problems(checkpoint)
}

impl Examination {
    /// Makes every check that the depth asks for.
    pub(super) fn run(mut self, report: Report, observe: Observer) -> Result<Verification> {
        let pass = Pass::default();
        let checkpoint = self.checkpoint.take();
        let covered = match &checkpoint {
            Some(checkpoint) if self.reads_on() => self.check_tensors(checkpoint, &pass, report, observe)?,
            _ => Covered::new(),
        };
        let parsed = checkpoint.iter().chain(&self.beside).flat_map(|checkpoint| &checkpoint.origin.files).collect();
        let files = Files { pass: self.reads_on().then_some(&pass), covered: &covered, parsed };
        let mut errors = files.check(&self.files.iter().cloned().collect::<Vec<_>>())?;
        if self.reads_on() {
            errors.extend(finish_checksums(&pass, report)?);
        }
        self.result.findings.extend(errors.iter().map(Finding::of));
        for (key, other) in std::mem::take(&mut self.others) {
            self.check_other(&key, other, report)?;
        }
        self.conclude(checkpoint.as_ref())
    }

    /// Adds what is found in the model `key` of the same save.
    fn check_other(&mut self, key: &str, other: Result<Self>, report: Report) -> Result<()> {
        let outcome = other.and_then(|other| {
            self.files.extend(other.files.iter().cloned());
            other.run(report, &|_, _| {})
        });
        let result = &mut self.result;
        match outcome {
            Ok(found) => {
                result.findings.extend(found.findings);
                let own = found.unchecked.iter().filter(|spot| *spot != ONLY_THE_INDEX);
                result.unchecked.extend(own.map(|spot| format!("in `{key}`, {spot}")));
                result.warnings.extend(found.warnings.iter().map(|warning| format!("{key}: {warning}")));
            }
            Err(error) => result.unchecked.push(format!("the model `{key}`: {}", keep(error)?.summary())),
        }
        Ok(())
    }

    /// Whether values are still to be read.
    fn reads_on(&self) -> bool {
        self.depth == Depth::Everything || self.depth == Depth::UntilAFinding && self.result.findings.is_empty()
    }

    /// A quantised `checkpoint` with its weights' true values, which show what codes and scales alone cannot.
    fn dequantised(&mut self, checkpoint: &Checkpoint) -> Option<Checkpoint> {
        if quantised::settings(checkpoint).is_none() && quantised::find(checkpoint).is_empty() {
            return None;
        }
        let mut dequantised = checkpoint.clone();
        let outcome =
            dequantise::see_through(&mut dequantised).and_then(|_| dequantise::check_scales_exist(&dequantised));
        let Err(error) = outcome else { return Some(dequantised) };
        if error.is_damage() {
            self.note(&error);
        } else {
            self.result.unchecked.push(format!("the weights times their scales: {}", error.summary()));
        }
        None
    }

    /// Checks steps, values and checksums, and returns the entries whose checksums need no second look.
    fn check_tensors(
        &mut self,
        checkpoint: &Checkpoint,
        pass: &Pass,
        report: Report,
        observe: Observer,
    ) -> Result<Covered> {
        for error in mixed_steps::files_of_other_steps(checkpoint)? {
            self.note(&error);
        }
        let dequantised = self.dequantised(checkpoint);
        let checks = Checks::of(dequantised.as_ref().unwrap_or(checkpoint), self.beside.as_ref());
        if checks.has_unknown_dtype
            && let Some(error) = dcp::misspelt_dtype(&checkpoint.origin.files)
        {
            self.note(&error);
        }
        self.read_values(&checks, pass, report, observe)?;
        let covered = if self.reads_on() { self.trace_checksums(&checks, pass, report)? } else { Covered::new() };
        for file in checkpoint.origin.files.iter().filter(|file| names::is_safetensors(&file.name())) {
            if checkpoint.origin.format != Format::Unshard && self.result.findings.is_empty() {
                // Whatever else is wrong with the file shows when it is checked by itself.
                self.result.warnings.extend(zero_tail::warning(file).or_else(|error| keep(error).map(|_| None))?);
            }
        }
        if !checks.unreadable.is_empty() {
            self.result.unchecked.push(format!("the values of {}", listing(&checks.unreadable)));
        }
        if checks.has_scaled_copies {
            self.result.unchecked.push("masters against weights that are stored with a scale".into());
        }
        Ok(covered)
    }

    fn conclude(self, checkpoint: Option<&Checkpoint>) -> Result<Verification> {
        let mut result = self.result;
        result.findings = merged(result.findings);
        result.ok = result.findings.is_empty();
        result.files = self.files.len();
        result.bytes = self.files.iter().map(Place::size).sum();
        let Some(checkpoint) = checkpoint else {
            result.unchecked.push("the values of the tensors, as the files do not add up to a checkpoint".into());
            return self.obstacle.filter(|_| result.ok).map_or(Ok(result), Err);
        };
        result.source = Some(SourceInfo::of(checkpoint));
        // Only a quick check gets here without the base, as where deltas are sent on to a model that holds it.
        let lost_base = checkpoint.origin.delta.as_ref().and_then(|delta| delta.base().err());
        result.warnings.extend(lost_base.iter().map(Error::summary));
        let has_both = checkpoint.had_optimizer() && !checkpoint.is_optimizer_alone();
        result.resumable = result.ok && has_both && lost_base.is_none();
        if result.quick {
            result.unchecked.push(ONLY_THE_INDEX.into());
        }
        result.unchecked.extend(evidence::blind_spots(checkpoint));
        result.missing = summary::missing(checkpoint);
        result.warnings.splice(0..0, checkpoint.warnings.iter().cloned());
        Ok(result)
    }
}

/// Passes on damage, and stops at anything else.
fn keep(error: Error) -> Result<Error> {
    let is_unread = matches!(error.kind(), ErrorKind::Io | ErrorKind::Interrupted);
    if is_unread || error.typed_cause() == Some(Cause::NoBase) { Err(error) } else { Ok(error) }
}

/// One finding for each fault, however many ways led to it, with the gravest kinds first.
fn merged(findings: Vec<Finding>) -> Vec<Finding> {
    let mut all: Vec<(Finding, IndexSet<String>)> = Vec::new();
    let mut index = HashMap::new();
    for mut finding in findings {
        let tensors = std::mem::take(&mut finding.tensors);
        let subject = tensors.first().filter(|_| finding.kind > FindingKind::Checksum).cloned();
        let at = *index.entry((finding.file.clone(), finding.fault.clone(), subject)).or_insert_with(|| {
            all.push((finding, IndexSet::new()));
            all.len() - 1
        });
        all[at].1.extend(tensors);
    }
    all.sort_by_key(|(finding, _)| finding.kind);
    all.into_iter().map(|(finding, tensors)| Finding { tensors: tensors.into_iter().collect(), ..finding }).collect()
}
