//! `convert`: open, select, cast, plan, copy, commit.

use std::ops::ControlFlow;
use std::path::Path;

use super::options::{ConvertOptions, Precision, ReadOptions, Target, Weights};
use super::summary::{self, SourceInfo, Summary, WrittenFile};
use super::{base, names};
use crate::checkpoint::{Checkpoint, Dtype, FileLayout};
use crate::engine::{self, Budget, Progress};
use crate::error::listing;
use crate::formats::hf::{self, Output};
use crate::formats::{Reading, megatron, numbers_in, torch, unshard};
use crate::storage::{Kind, Place, commit};
use crate::{Error, Result};

const DEFAULT_MEMORY: u64 = 64 << 20;
const DEFAULT_SHARD_SIZE: u64 = 5_000_000_000;

/// Converts the checkpoint at `source`. The output appears at `destination` whole and flushed, or not at all.
pub fn convert(source: impl AsRef<Path>, destination: impl AsRef<Path>, options: &ConvertOptions) -> Result<Summary> {
    convert_with_progress(source, destination, options, |_| ControlFlow::Continue(()))
}

/// Like [`convert`]. `report` is called on this thread many times a second while bytes move, and can stop the run.
pub fn convert_with_progress(
    source: impl AsRef<Path>,
    destination: impl AsRef<Path>,
    options: &ConvertOptions,
    mut report: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<Summary> {
    let destination = destination.as_ref();
    let target = options.to.or(Target::of_file(destination)).unwrap_or(Target::Hf);
    let is_one_file = target == Target::Torch || Target::of_file(destination) == Some(target);
    let job = Job::new(destination, target, if is_one_file { Kind::File } else { Kind::Folder }, options)?;

    let mut checkpoint = open(source.as_ref(), &options.read, options)?;
    let mut side_folders: Vec<Place> = checkpoint.origin.side_folder.iter().cloned().collect();
    let mut notes = Vec::new();
    if let Some(path) = &options.base {
        let read = ReadOptions { keep_prefixes: options.read.keep_prefixes, ..ReadOptions::default() };
        let base = open(path, &read, &ConvertOptions { optimizer: None, ..options.clone() })?;
        side_folders.extend(base.origin.side_folder.clone());
        notes.push(format!("{} tensors come from the base", base::fill(&mut checkpoint, base)?));
    }
    names::select(&mut checkpoint, options)?;
    let plan = match target {
        Target::Megatron | Target::Unshard => Plan { notes, not_written: Vec::new() },
        _ => job.prepare(&mut checkpoint, notes)?,
    };

    let name = Place::new(destination)?.name();
    let output = match target {
        Target::Hf => {
            let config = options.config.as_deref().map(Place::new).transpose()?;
            hf::model_folder(&mut checkpoint, config.as_ref(), &side_folders, job.shard_size)?
        }
        Target::Safetensors if is_one_file => hf::one_file(&checkpoint, &name)?,
        Target::Safetensors => hf::weights_folder(&checkpoint, job.shard_size)?,
        Target::Megatron => megatron::layout(&checkpoint, options.world, &options.allow_global)?,
        Target::Unshard => unshard::layout(&checkpoint)?,
        Target::Torch => {
            let mut dropped = Vec::new();
            Output { layout: vec![torch::layout(&checkpoint, &name, &mut dropped)?], dropped, ..Output::default() }
        }
    };
    job.write(&checkpoint, plan, output, &mut report)
}

pub(super) fn open(source: &Path, read: &ReadOptions, options: &ConvertOptions) -> Result<Checkpoint> {
    let wants_stored = options.weights == Some(Weights::Stored);
    let wants = Reading {
        stored_weights_only: wants_stored && options.optimizer != Some(true),
        checks_values: !wants_stored,
        insists_on_masters: options.weights == Some(Weights::Master),
        ..Reading::default()
    };
    let mut checkpoint = super::open(source, read, wants)?;
    let problem = checkpoint.undecided.take().or(checkpoint.masters_withheld.take().filter(|_| !wants_stored));
    problem.map_or(Ok(checkpoint), |error| Err(error.at(source.display())))
}

/// A conversion whose options have been checked against each other.
pub(super) struct Job<'a> {
    destination: &'a Path,
    target: Target,
    kind: Kind,
    options: &'a ConvertOptions,
    budget: Budget,
    pub shard_size: u64,
}

/// What is known of the summary before the output is laid out.
pub(super) struct Plan {
    notes: Vec<String>,
    not_written: Vec<String>,
}

impl<'a> Job<'a> {
    pub fn new(destination: &'a Path, target: Target, kind: Kind, options: &'a ConvertOptions) -> Result<Self> {
        let conflict = |what: &str, hint: &str| Err(Error::invalid(what).hint(hint));
        if destination.as_os_str().is_empty() {
            return conflict("the destination is empty", "name a folder or a file to write");
        }
        if options.config.is_some() && target != Target::Hf {
            return conflict("--config applies only to --to hf", "leave it out, or write a Hugging Face folder");
        }
        if options.optimizer == Some(true) && kind == Kind::File && target == Target::Safetensors {
            return conflict("one .safetensors file holds no optimizer state", "name a folder as the destination");
        }
        if options.to.is_some() && Target::of_file(destination).is_some_and(|implied| implied != target) {
            return conflict("the destination's ending does not fit --to", "change the ending, or leave --to out");
        }
        let shard_size = options.max_shard_size.unwrap_or(DEFAULT_SHARD_SIZE);
        if shard_size == 0 {
            return conflict("--max-shard-size must be more than 0", "pass a size such as 5GB");
        }
        let budget = Budget::new(options.memory.unwrap_or(DEFAULT_MEMORY), options.threads)?;
        Ok(Self { destination, target, kind, options, budget, shard_size })
    }

    /// Leaves in `checkpoint` just what is to be written, with each weight's final value in `stored`.
    pub fn prepare(&self, checkpoint: &mut Checkpoint, mut notes: Vec<String>) -> Result<Plan> {
        let options = self.options;
        let opaque = checkpoint
            .weights
            .iter()
            .filter_map(|(name, weight)| Some(format!("`{name}` is {}", weight.stored.opaque_kind()?)));
        if opaque.clone().next().is_some() {
            return Err(Error::unsupported(format_args!("some tensors cannot be converted: {}", listing(opaque)))
                .hint("leave them out with --exclude, or make them plain dense tensors in torch and save again"));
        }
        let wants_stored = options.weights == Some(Weights::Stored);
        let uses_masters = checkpoint
            .weights
            .values()
            .any(|weight| weight.master.is_some() && (!wants_stored || weight.stored_is_derived));
        notes.extend(summary::naming_note(checkpoint).filter(|_| uses_masters || options.optimizer == Some(true)));
        let widened = checkpoint.weights.values().find(|weight| weight.best().dtype() != weight.stored.dtype());
        match (widened.map(|weight| weight.stored.dtype()), wants_stored) {
            (Some(ran_in), false) if options.dtype == Precision::Keep => {
                notes.push(format!("these are the fp32 masters; the model ran in {ran_in}, so --dtype model halves the size for publishing"));
            }
            (Some(ran_in), true) if uses_masters => {
                notes.push(format!("the files hold no {ran_in} copies; these are the masters, rounded as in training"))
            }
            _ => {}
        }
        for weight in checkpoint.weights.values_mut() {
            let value = weight.master.take().filter(|_| !wants_stored).unwrap_or_else(|| weight.stored.clone());
            weight.stored = value.cast(match options.dtype {
                Precision::Keep => value.dtype(),
                Precision::Model => weight.stored.dtype(),
                Precision::Fp32 => Dtype::F32,
                Precision::Bf16 => Dtype::Bf16,
                Precision::Fp16 => Dtype::F16,
            });
        }

        let mut not_written = Vec::new();
        if options.optimizer == Some(true) {
            let none =
                || Error::not_found("there is no optimizer state in this checkpoint").hint("leave out --optimizer");
            if let Some(error) =
                checkpoint.optimizer_withheld.take().or_else(|| checkpoint.optimizer.is_none().then(none))
            {
                return Err(error.at(SourceInfo::of(checkpoint).path));
            }
        } else if checkpoint.optimizer.take().is_some() {
            not_written.push("optimizer state".to_owned());
        }
        not_written.extend(checkpoint.state.keys().cloned());
        Ok(Plan { notes, not_written })
    }

    pub fn write(
        &self,
        checkpoint: &Checkpoint,
        plan: Plan,
        output: Output,
        report: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Summary> {
        let Output { mut layout, tied, dropped, warnings } = output;
        if self.kind == Kind::Folder {
            let manifest = commit::manifest(layout.iter().map(|file| file.name.clone()).collect());
            layout.insert(0, FileLayout::of_bytes(commit::MANIFEST, &manifest));
        }
        let target =
            commit::Target::new(self.destination, self.kind, self.options.force, &protected_files(checkpoint))?;
        if self.options.dry_run {
            target.check()?;
        } else {
            let commit = target.begin()?;
            engine::write(&layout, &commit, self.budget, report)?;
            commit.finish(&layout.iter().map(|file| file.name.clone()).collect::<Vec<_>>())?;
        }
        let dtypes = summary::count_by_dtype(checkpoint);
        Ok(Summary {
            source: SourceInfo::of(checkpoint),
            destination: self.destination.display().to_string(),
            target: self.target,
            dry_run: self.options.dry_run,
            bytes: layout.iter().map(FileLayout::len).fold(0, u64::saturating_add),
            files: layout.into_iter().map(|file| WrittenFile { bytes: file.len(), name: file.name }).collect(),
            tensors: checkpoint.weights.values().filter(|weight| weight.tied_to.is_none()).count(),
            parameters: dtypes.values().copied().fold(0, u64::saturating_add),
            dtypes,
            optimizer: checkpoint.optimizer.is_some(),
            tied: tied.into_iter().collect(),
            missing: summary::missing(checkpoint),
            not_written: [plan.not_written, dropped].concat(),
            notes: plan.notes,
            warnings: checkpoint.warnings.iter().cloned().chain(warnings).chain(self.rotation_warning()).collect(),
        })
    }

    fn rotation_warning(&self) -> Option<String> {
        let place = Place::new(self.destination).ok()?;
        let (name, siblings) = (place.name(), place.parent().list().ok()?);
        let is_in_run = siblings.iter().any(|other| *other != name && numbers_in::<1>(other, "checkpoint-#").is_some());
        (is_in_run && name.starts_with("checkpoint-")).then(|| {
            format!("`{name}` matches checkpoint-* inside a run, so the Trainer may count it and delete it, or a real checkpoint; rename it")
        })
    }
}

/// The files that were read, and those that a Trainer folder has beside them.
fn protected_files(checkpoint: &Checkpoint) -> Vec<Place> {
    let mut files = checkpoint.origin.files.clone();
    if let Some(folder) =
        checkpoint.origin.side_folder.as_ref().filter(|folder| folder.join("trainer_state.json").is_file())
    {
        let starts = [
            "model.safetensors",
            "model-0",
            "pytorch_model",
            "adapter_model",
            "scheduler.",
            "rng_state",
            "training_args.",
        ];
        let names = folder
            .list()
            .unwrap_or_default()
            .into_iter()
            .filter(|name| starts.iter().any(|start| name.starts_with(start)));
        files.extend(names.map(|name| folder.join(&name)));
    }
    files
}
