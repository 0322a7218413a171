//! Writes a run folder in `torch_dist` form. Its tensors are whole, and Megatron's loader takes each rank's part of
//! them, so one folder serves any TP, PP, EP and DP.

mod flags;
mod keys;
mod optimizer;

use serde_json::json;

use self::keys::Keys;
use super::dist::{COMMON_FILE, MARKER_FILE, NumberedLayers, SECOND_KEYS};
use super::folders::TRACKER;
use super::is_set;
use crate::checkpoint::{Checkpoint, Dtype, FileLayout, Plan, SideKind, Value};
use crate::containers::pickle::restrict::restrict;
use crate::containers::{json, torch};
use crate::formats::dcp::write::{Chunking, add_flat_folder};
use crate::models::config::CONFIG;
use crate::models::tables::megatron::Architecture;
use crate::models::tables::megatron_names::{MegatronName, PREDICTION};
use crate::models::tables::{megatron_fsdp, to_args};
use crate::transforms::publish;
use crate::{Error, Result};

const OPERATIONS: &str = "num_floating_point_operations_so_far";

/// What the user has said of the job that will load the folder.
pub struct Job {
    pub expert_ranks: Option<u64>,
    /// Whether it asks for each layer under a key of its own, though all layers are alike.
    pub numbers_layers: bool,
}

/// Adds the files, and takes the state that they hold out of `checkpoint`.
pub fn add(checkpoint: &mut Checkpoint, job: &Job, file_limit: u64, plan: &mut Plan) -> Result<()> {
    give_megatrons_names(checkpoint, plan)?;
    let saved_args = take_saved_args(checkpoint, plan);
    let args = saved_args.clone().map_or_else(|| described_args(checkpoint, plan), Ok)?;
    let keys = Keys::of(checkpoint, job.numbers_layers || numbers_layers(checkpoint, &args), plan)?;
    let expert_ranks = expert_ranks(checkpoint, job, &args, keys.experts())?;
    plan.notes.extend(flags::of_model(&args, keys.has_numbered_layers));

    replace_scaled_copies(checkpoint, plan);
    let mut entries = keys.of_model(checkpoint)?;
    let mut common = vec![("checkpoint_version", Value::Float(3.0))];
    let mut metadata = vec![("singleton_local_shards", Value::Bool(false))];
    if keys.has_numbered_layers {
        // A loader that passes this on to the model asks for these keys whatever its arguments are.
        metadata.push(("non_homogeneous_layers", Value::Bool(true)));
    }
    let resumption = optimizer::take(checkpoint, &args, expert_ranks > 1, plan)?;
    let iteration = resumption.as_ref().map(|resumption| resumption.iteration);
    if let Some(resumption) = resumption {
        entries.extend(keys.of_optimizer(checkpoint)?);
        metadata.extend(optimizer::content_metadata());
        plan.note(flags::of_resuming(&resumption, expert_ranks));
        common.extend(for_resuming(&args, resumption.samples, expert_ranks).map(|args| ("args", args)));
        common.extend([("optimizer", resumption.state), (optimizer::SCHEDULER, resumption.scheduler)]);
        common.extend(checkpoint.state.shift_remove(OPERATIONS).map(|count| (OPERATIONS, count)));
    } else {
        plan.note(flags::MODEL_ONLY);
        // Megatron holds these against the job's own, so none are made up where it needs none.
        common.extend(saved_args.map(|args| ("args", namespace(args))));
    }
    common.push(("iteration", iteration.or(checkpoint.step).unwrap_or(0).into()));
    common.push(("content_metadata", Value::dict(metadata)));
    common.push((SECOND_KEYS, keys.second_keys()));
    for written in ["checkpoint_version", "iteration", "content_metadata"] {
        checkpoint.state.shift_remove(written);
    }

    add_side_files(checkpoint, plan)?;
    let folder = iteration.map_or_else(|| "release/".to_owned(), |iteration| format!("iter_{iteration:07}/"));
    add_flat_folder(&folder, entries, Chunking { world: 1, file_limit }, plan)?;
    let common = restrict("", &Value::dict(common), &|global| global == "argparse.Namespace", &mut plan.left_out);
    torch::save(plan, &format!("{folder}{COMMON_FILE}"), &common.unwrap_or_default())?;
    let marker = json!({
        "sharded_backend": "torch_dist", "sharded_backend_version": 1,
        "common_backend": "torch", "common_backend_version": 1,
    });
    plan.files.push(FileLayout::of_bytes(format!("{folder}{MARKER_FILE}"), marker.to_string().as_bytes()));
    let tracked = iteration.map_or_else(|| "release".to_owned(), |iteration| iteration.to_string());
    plan.files.push(FileLayout::of_bytes(TRACKER, tracked.as_bytes()));
    Ok(())
}

/// A source that has them keeps them, so a model needs no counterpart in transformers.
fn give_megatrons_names(checkpoint: &mut Checkpoint, plan: &mut Plan) -> Result<()> {
    let place = checkpoint.origin.place.as_ref().map(ToString::to_string).unwrap_or_default();
    let outcome = if publish::is_megatrons(checkpoint)? && !publish::has_ungrouped_qkv(checkpoint) {
        megatron_fsdp::make_usual(checkpoint)
    } else {
        publish::to_megatron(checkpoint, plan)
    };
    outcome.map_err(|error| error.at(place))
}

/// MS-AMP's 8-bit copies are read as fp32. Megatron-Core would compute with them until its first step, and not with the
/// rounded masters as it expects to, so each is replaced by its master. Any other fp32 copy is its master already.
fn replace_scaled_copies(checkpoint: &mut Checkpoint, plan: &mut Plan) {
    let mut has_scaled = false;
    for weight in checkpoint.weights.values_mut().filter(|weight| weight.stored.dtype() == Dtype::F32) {
        if let Some(master) = &weight.master {
            has_scaled |= weight.stored.scaled().is_some();
            weight.stored = master.cast(Dtype::F32);
        }
    }
    if has_scaled {
        plan.leave_out("the 8-bit copies of the weights (their masters take their place)");
    }
}

/// The arguments of a run of Megatron's, as a dict. Its enumerations differ among releases, and none describes a model.
fn take_saved_args(checkpoint: &mut Checkpoint, plan: &mut Plan) -> Option<Value> {
    let args = checkpoint.state.get("args")?;
    if args.get("num_attention_heads").is_none() || !checkpoint.state.contains_key("checkpoint_version") {
        return None;
    }
    let args = checkpoint.state.shift_remove("args")?;
    restrict("args", args.as_object().map_or(&args, |object| &object.state), &|_| false, &mut plan.left_out)
}

/// The arguments that the config implies, or none if there is no config that has a table.
fn described_args(checkpoint: &Checkpoint, plan: &mut Plan) -> Result<Value> {
    let Some(config) = &checkpoint.config else { return Ok(Value::None) };
    let Some(architecture) = Architecture::of(config, checkpoint)? else { return Ok(Value::None) };
    let projections = checkpoint.weights.keys().filter(|name| name.ends_with(".eh_proj.weight"));
    let further_layers = projections.filter(|name| MegatronName::of(name).stack == PREDICTION).count();
    let described = to_args::describe(config, &architecture, further_layers as u64);
    plan.warnings.extend(described.caveats);
    Ok(described.args)
}

/// Whether the source or its arguments show a job that asks for each layer under a key of its own.
fn numbers_layers(checkpoint: &Checkpoint, args: &Value) -> bool {
    let frequency = args.get("moe_layer_freq");
    let is_deepseeks = checkpoint.config.as_ref().is_some_and(|config| !config.get("first_k_dense_replace").is_none());
    let was_numbered = checkpoint.own_layout.as_deref().and_then(|layout| layout.downcast_ref::<NumberedLayers>());
    match was_numbered {
        Some(NumberedLayers(was_numbered)) => *was_numbered,
        None => frequency.as_items().is_some() || frequency.as_u64() > Some(1) || is_deepseeks,
    }
}

/// The user's, or else the source's. Without arguments, only a group for experts shows that there were several.
fn expert_ranks(checkpoint: &Checkpoint, job: &Job, args: &Value, experts: u64) -> Result<u64> {
    let mut groups = checkpoint.optimizer.iter().flat_map(|optimizer| &optimizer.groups);
    let has_group = experts > 0 && groups.any(|group| is_set(&group.options, "is_expert_parallel"));
    match job.expert_ranks {
        None => Ok(args.get("expert_model_parallel_size").as_u64().unwrap_or(if has_group { 2 } else { 1 })),
        Some(ranks) if ranks == 1 || experts > 0 && experts.is_multiple_of(ranks) => Ok(ranks),
        Some(_) if experts == 0 => Err(Error::invalid("this model has no experts").hint("leave --ep out")),
        Some(ranks) => Err(Error::invalid(format_args!("{experts} experts cannot be shared over --ep {ranks}"))
            .hint("pass a size that divides the number of experts, or leave --ep out")),
    }
}

/// The `args` of a folder that training goes on from. `None` if there are too few for Megatron to check.
fn for_resuming(args: &Value, samples: u64, expert_ranks: u64) -> Option<Value> {
    if args.is_none() {
        return None;
    }
    let settings = [
        ("consumed_train_samples", samples.into()),
        ("expert_model_parallel_size", expert_ranks.into()),
        ("ckpt_format", "torch_dist".into()),
        ("use_distributed_optimizer", Value::Bool(true)),
        ("no_save_optim", Value::Bool(false)),
        // The generators are those of the old job's ranks.
        ("no_save_rng", Value::Bool(true)),
    ];
    Some(namespace(settings.into_iter().fold(args.clone(), |args, (key, value)| args.with(key, value))))
}

fn namespace(attributes: Value) -> Value {
    Value::instance("argparse", "Namespace", attributes)
}

/// With its config and tokenizer, the folder converts back with no further flag.
fn add_side_files(checkpoint: &Checkpoint, plan: &mut Plan) -> Result<()> {
    plan.add(checkpoint.copy_side_files(&[SideKind::Model])?);
    if let Some(config) = &checkpoint.config {
        plan.files.push(FileLayout::of_bytes(CONFIG, json::to_text(config)?.as_bytes()));
    }
    Ok(())
}
