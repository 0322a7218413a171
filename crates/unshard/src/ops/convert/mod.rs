//! `convert`: open, transform, plan, and deliver.

mod account;
mod arithmetic;
mod average;
mod deliver;
mod ds_to_universal;
mod flags;
mod job;
mod members;
mod names;
mod packing;
mod planned;
mod shared_job;
mod training;
mod zero_to_fp32;

use std::ops::ControlFlow;
use std::path::Path;

pub use average::{AverageOptions, average};
pub use ds_to_universal::ds_to_universal;
pub use zero_to_fp32::zero_to_fp32;

use self::arithmetic::Arithmetic;
use self::job::Job;
pub(super) use self::planned::Planned;
use super::open::{self, Purpose, Wants};
use super::options::{ConvertOptions, Names, ReadOptions, Target, TrainerLayout};
use super::summary::Summary;
use crate::checkpoint::{Checkpoint, Plan};
use crate::engine::Progress;
use crate::error::Cause;
use crate::formats::dcp::write::Keys;
use crate::formats::deepspeed::config_file;
use crate::formats::deepspeed::write::{self as deepspeed, Form};
use crate::formats::megatron::write_dist;
use crate::formats::trainer::{self, Arrangement};
use crate::formats::{Output, Save, hf};
use crate::models::{adapter, fit, side_files, ties};
use crate::storage::{Kind, Place};
use crate::training::nested::Further;
use crate::transforms::{publish, select};
use crate::{Result, shell};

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
    let target = options.to.map_or_else(|| Target::default_for(destination), Ok)?;
    let (mut planned, save) = plan(source.as_ref(), destination, target, options)?;
    members::add(&mut planned, &save, source.as_ref(), target, options)?;
    drop(save);
    planned.write(destination, options, &mut report)
}

/// Lays out the one model that the options choose, for a caller that delivers the files into the save's own folder.
pub(super) fn plan_alone(source: &Path, target: Target, options: &ConvertOptions) -> Result<Planned> {
    plan(source, &source.join("model"), target, options).map(|(planned, _)| planned)
}

/// Lays out the one model that the options choose.
fn plan(source: &Path, destination: &Path, target: Target, options: &ConvertOptions) -> Result<(Planned, Save)> {
    let is_one_file =
        matches!(target, Target::Torch | Target::Lightning) || Target::of_file(destination) == Some(target);
    let kind = if is_one_file { Kind::File } else { Kind::Folder };
    let mut job = Job::new(destination, target, kind, options)?;

    // For our own format `--delta-from` is the output's base, and a source that is a delta finds its own.
    let delta_from = options.read.delta_from.clone().filter(|_| target != Target::Unshard);
    let read = ReadOptions { delta_from, ..options.read.clone() };
    let mut opened = open::open(source, &read, wants(target, options)).map_err(|error| match error.typed_cause() {
        Some(Cause::NoBase) if target == Target::Unshard => {
            error.hint("put its base back where it was; with --to unshard, --delta-from names the base of the output")
        }
        _ => error,
    })?;
    if let Some(chosen) = &options.config {
        side_files::choose_config(&mut opened.checkpoint, &Place::source(chosen)?)?;
    }
    if target == Target::Trainer {
        trainer::adopt_checkpointers_save(&mut opened.checkpoint)?;
    }
    let makes_new_weights = flags::making_new_weights(options).is_some();
    if target.is_for_training() && !makes_new_weights {
        training::name_as_in_the_job(&mut opened, target, options)?;
    } else if let Some([old, new]) = &opened.unwrapped {
        job.plan.note(format_args!(
            "wrappers are removed from the names, so `{old}` is now `{new}`; --keep-prefixes keeps them"
        ));
    }
    if target == Target::Lightning {
        ties::restore_saved_head(&mut opened.checkpoint)?;
    }
    if matches!(target, Target::Hf | Target::Safetensors) && options.optimizer == Some(true) {
        names::name_optimizer_in_place(&mut opened.checkpoint)?;
    }
    let checkpoint = &mut opened.checkpoint;
    use_saved_adapters(checkpoint, target, options, &mut job.plan)?;
    let mut side_folders: Vec<Place> = checkpoint.origin.side_folders().cloned().collect();
    let arithmetic = Arithmetic::apply(checkpoint, target, options, &mut job.plan)?;
    side_folders.extend(arithmetic.side_folders());
    if target.is_for_training() && makes_new_weights {
        training::name_as_in_the_job(&mut opened, target, options)?;
    }
    let checkpoint = &mut opened.checkpoint;
    select::select(checkpoint, &options.include, &options.exclude, &options.rename)?;
    arithmetic.check_selection(checkpoint)?;
    job.choose_values(checkpoint)?;
    if !matches!(target, Target::Safetensors | Target::Torch | Target::Lightning | Target::Megatron) {
        let chosen = options.config.as_deref().map(Place::source).transpose()?;
        side_files::gather(checkpoint, chosen.as_ref(), &side_folders)?;
        trainer::gather_run_files(checkpoint);
        arithmetic.amend_config(checkpoint)?;
    }
    if matches!(target, Target::Hf | Target::MegatronDist | Target::Torchtitan) {
        prepare_to_fit(checkpoint, options, &mut job.plan)?;
    }
    if let Some(names) = options.names.filter(|_| !target.is_for_training()) {
        publish::insist_on(checkpoint, names)?;
        if names == Names::Live {
            ties::restore_saved_head(checkpoint)?;
        }
    }
    arithmetic.quantise(checkpoint, &mut job.plan)?;
    let mut output = output(destination, target, kind, options)?;
    if let Output::Unshard(packing) = &mut output {
        *packing = packing::prepare(checkpoint, destination, options, &mut job.plan)?;
    }
    job.lay_out(checkpoint, output)?;
    if options.read.key.is_none() && checkpoint.origin.model_keys.len() < 2 {
        warn_of_models_in_state(checkpoint, &mut job.plan);
    }
    let mut planned = job.finish(&opened.save, &opened.checkpoint);
    arithmetic.add_to(&mut planned.summary);
    Ok((planned, opened.save))
}

/// The changes towards the config that must come before names are mapped, unless the user has chosen otherwise.
fn prepare_to_fit(checkpoint: &mut Checkpoint, options: &ConvertOptions, plan: &mut Plan) -> Result<()> {
    if options.rename.is_empty() && !options.read.keep_prefixes && !publish::is_frameworks(checkpoint)? {
        fit::drop_lone_prefix(checkpoint, plan)?;
    }
    if !flags::selects(options) && options.quantize.is_none() {
        fit::drop_stale_quantisation(checkpoint, plan);
    }
    Ok(())
}

/// Lets PEFT's own files give the adapters' configs, and the tensors that the live model's files lack.
fn use_saved_adapters(
    checkpoint: &mut Checkpoint,
    target: Target,
    options: &ConvertOptions,
    plan: &mut Plan,
) -> Result<()> {
    if let Some(chosen) = &options.config {
        hf::choose_saved_adapters(checkpoint, &Place::source(chosen)?)?;
    }
    match target {
        _ if options.merge => adapter::take_in_saved(checkpoint, plan),
        Target::Hf | Target::Trainer | Target::Unshard => adapter::take_in_saved(checkpoint, plan),
        // These write PEFT's files again, beside shards that must have only what the source's had.
        Target::Zero | Target::Universal if checkpoint.trainer.is_some() => {}
        _ => adapter::warn_of_saved(checkpoint, plan),
    }
    Ok(())
}

/// Tells of the models, such as a moving average, among the state that the writer has left.
fn warn_of_models_in_state(checkpoint: &Checkpoint, plan: &mut Plan) {
    let models = Further::of(checkpoint).models;
    if !models.is_empty() {
        plan.warn(members::left_out(shell::choices(models.iter().map(|(key, _)| key))));
    }
}

fn wants(target: Target, options: &ConvertOptions) -> Wants {
    let goes_on = target.is_for_training() && flags::making_new_weights(options).is_none();
    let purpose = match target {
        Target::Megatron => Purpose::TrainingInOwnLayout,
        _ if goes_on => Purpose::Training,
        _ => Purpose::Model,
    };
    Wants { purpose, weights: options.weights, needs_optimizer: options.optimizer.unwrap_or(goes_on) }
}

/// The writer for `target`, with the options that are its own.
fn output<'a>(destination: &Path, target: Target, kind: Kind, options: &'a ConvertOptions) -> Result<Output<'a>> {
    let name = Place::new(destination)?.name();
    Ok(match target {
        Target::Hf => Output::ModelFolder,
        Target::Safetensors if kind == Kind::File => Output::SafetensorsFile { name },
        Target::Safetensors => Output::SafetensorsFolder,
        Target::Torch => Output::TorchFile { name },
        Target::Lightning => Output::LightningFile { name },
        Target::Zero => Output::DeepSpeed { job: deepspeed_job(options)?, form: Form::Zero },
        Target::Universal => Output::DeepSpeed { job: deepspeed_job(options)?, form: Form::Universal },
        Target::Dcp => {
            Output::Dcp(Keys { model: options.model_key.as_deref(), optimizer: options.optimizer_key.as_deref() })
        }
        Target::Trainer => Output::Trainer(match options.layout {
            None | Some(TrainerLayout::Plain) => Arrangement::Plain,
            Some(TrainerLayout::FsdpFull) => Arrangement::FsdpFull,
            Some(TrainerLayout::FsdpSharded) => Arrangement::FsdpSharded,
        }),
        Target::Megatron => Output::Megatron,
        Target::MegatronDist => {
            Output::MegatronDist(write_dist::Job { expert_ranks: options.ep, numbers_layers: options.number_layers })
        }
        Target::Verl => Output::Verl,
        Target::Torchtitan => Output::Torchtitan(options.torchtitan_layout),
        Target::Unshard => Output::Unshard(Default::default()),
    })
}

fn deepspeed_job(options: &ConvertOptions) -> Result<deepspeed::Request> {
    Ok(deepspeed::Request {
        world: options.world,
        stage: options.stage,
        expert_ranks: options.ep,
        dtype: options.dtype.dtype(),
        config: options.ds_config.as_deref().map(|path| config_file::read(&Place::new(path)?)).transpose()?,
    })
}
