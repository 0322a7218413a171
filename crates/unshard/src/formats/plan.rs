//! Hands a checkpoint to the writer of an output. A writer sees the checkpoint, and never the source's files.

use super::dcp::write::{self as dcp, Chunking, Keys};
use super::deepspeed::write::{self as deepspeed, Form};
use super::trainer::{self, Arrangement};
use super::{hf, megatron, torch, torchtitan, unshard, verl};
use crate::Result;
use crate::checkpoint::{Checkpoint, Dialect, Format, Plan, TorchtitanLayout};
use crate::training::{self, adam, groups, ranks};

/// What to write.
pub enum Output<'a> {
    ModelFolder,
    SafetensorsFolder,
    SafetensorsFile { name: String },
    TorchFile { name: String },
    LightningFile { name: String },
    ZeroToFp32 { safe_serialization: bool },
    DeepSpeed { job: deepspeed::Request, form: Form },
    Dcp(Keys<'a>),
    Trainer(Arrangement),
    Megatron,
    MegatronDist(megatron::write_dist::Job),
    Verl,
    Torchtitan(Option<TorchtitanLayout>),
    Unshard(unshard::Packing),
}

pub struct Request<'a> {
    pub output: Output<'a>,
    /// The ranks of the job that will load it, if the user said.
    pub world: Option<u64>,
    /// The most tensor bytes in one file, where the format lets us choose.
    pub file_limit: u64,
    /// What a pickle may name beyond the classes that its framework needs.
    pub allowed_globals: &'a [String],
    /// Whether the user has listed the trained parameters, and so settled their order.
    pub is_order_given: bool,
}

/// Plans the files. The state that they hold is taken out of `checkpoint`, so what is left of it is not written.
pub fn plan(checkpoint: &mut Checkpoint, request: &Request) -> Result<Plan> {
    let &Request { world, file_limit, .. } = request;
    let mut plan = Plan::default();
    match &request.output {
        Output::ModelFolder => plan = hf::model_folder(checkpoint, file_limit)?,
        Output::SafetensorsFolder => plan = hf::weights_folder(checkpoint, file_limit)?,
        Output::SafetensorsFile { name } => plan = hf::one_file(checkpoint, name)?,
        Output::TorchFile { name } => plan = torch::plan(checkpoint, name)?,
        Output::LightningFile { name } => {
            generalise(checkpoint, request, &mut plan);
            torch::lightning::add(checkpoint, name, &mut plan)?;
            checkpoint.module_state.clear();
            checkpoint.state.clear();
        }
        Output::ZeroToFp32 { safe_serialization } => {
            plan = hf::zero_to_fp32_folder(checkpoint, *safe_serialization, file_limit)?;
        }
        Output::DeepSpeed { job, form } => {
            generalise(checkpoint, request, &mut plan);
            trainer::wrap_deepspeed(checkpoint, job, *form, file_limit, &mut plan)?;
            if *form == Form::Zero {
                check_order(checkpoint, request, &mut plan);
            }
            take_all_state(checkpoint);
        }
        Output::Dcp(keys) => {
            generalise(checkpoint, request, &mut plan);
            if let Some(world) = world {
                ranks::keep_for(checkpoint, world, &mut plan);
            }
            trainer::add_state_files(checkpoint, world, &mut plan)?;
            dcp::add(checkpoint, keys, Chunking { world: world.unwrap_or(1), file_limit }, &mut plan)?;
            take_all_state(checkpoint);
        }
        Output::Trainer(arrangement) => {
            generalise(checkpoint, request, &mut plan);
            trainer::add_own_layout(checkpoint, *arrangement, world, file_limit, &mut plan)?;
            if *arrangement == Arrangement::Plain {
                check_order(checkpoint, request, &mut plan);
            }
        }
        Output::Megatron => {
            plan = megatron::plan(checkpoint, world, request.allowed_globals)?;
            take_all_state(checkpoint);
        }
        Output::MegatronDist(job) => megatron::write_dist::add(checkpoint, job, file_limit, &mut plan)?,
        Output::Verl => {
            generalise(checkpoint, request, &mut plan);
            verl::write::add(checkpoint, world, request.is_order_given, &mut plan)?;
        }
        Output::Torchtitan(layout) => {
            // Megatron's arguments are never written here, whatever classes they name, but they say what the model is.
            let is_megatrons = checkpoint.dialect == Dialect::Megatron;
            let arguments = is_megatrons.then(|| checkpoint.state.shift_remove_entry("args")).flatten();
            generalise(checkpoint, request, &mut plan);
            checkpoint.state.extend(arguments);
            let chunking = Chunking { world: world.unwrap_or(1), file_limit };
            torchtitan::write::add(checkpoint, *layout, chunking, &mut plan)?;
        }
        Output::Unshard(packing) => {
            plan = unshard::layout(checkpoint, packing)?;
            take_all_state(checkpoint);
        }
    }
    if request.output.holds_metadata() {
        checkpoint.metadata.clear();
    }
    Ok(plan)
}

impl Output<'_> {
    /// Whether the weights go into safetensors files, or into our own format.
    fn holds_metadata(&self) -> bool {
        matches!(
            self,
            Self::ModelFolder
                | Self::SafetensorsFolder
                | Self::SafetensorsFile { .. }
                | Self::ZeroToFp32 { safe_serialization: true }
                | Self::Trainer(Arrangement::Plain)
                | Self::Unshard(_)
        )
    }
}

fn take_all_state(checkpoint: &mut Checkpoint) {
    checkpoint.module_state.clear();
    checkpoint.state.clear();
    checkpoint.rank_state.clear();
}

/// Puts the state in the form that every framework's own files need.
fn generalise(checkpoint: &mut Checkpoint, request: &Request, plan: &mut Plan) {
    if checkpoint.origin.optimizer_keys.len() > 1 && checkpoint.optimizer.is_some() {
        plan.warn(format_args!(
            "the source has several optimizers ({}), and the output has one with their groups in turn",
            checkpoint.origin.optimizer_keys.join(", ")
        ));
    }
    deepspeed::make_scaler_plain(checkpoint);
    adam::give_each_parameter_a_step(checkpoint, plan);
    training::restrict_globals(checkpoint, &|global| request.allows(global), plan);
}

impl Request<'_> {
    fn allows(&self, global: &str) -> bool {
        trainer::is_needed_global(global) || self.allowed_globals.iter().any(|allowed| allowed == global)
    }
}

/// Only the files of torch's own keep the order of the model, and DeepSpeed's groups are in the order that it wants.
fn check_order(checkpoint: &Checkpoint, request: &Request, plan: &mut Plan) {
    let is_torchs = matches!(checkpoint.origin.format, Format::Dcp | Format::Torch | Format::Ranks);
    if is_torchs && !request.is_order_given && !checkpoint.state.contains_key("ds_config") {
        groups::warn_of_odd_order(checkpoint, plan);
    }
}
