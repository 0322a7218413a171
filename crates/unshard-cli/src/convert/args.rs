//! The flags of the commands that convert.

use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::{Args, ValueEnum, ValueHint};
use unshard::{
    AverageOptions, ConvertOptions, DsToUniversalOptions, Names, Precision, Quantization, Target, TorchtitanLayout,
    TrainerLayout, Weights, ZeroToFp32Options,
};

use crate::args::Read;
use crate::sizes;

/// Declares a flag's values beside the library's, which must not depend on clap.
macro_rules! choices {
    ($name:ident for $library:ident { $($(#[$doc:meta])* $variant:ident,)* }) => {
        #[derive(Clone, Copy, ValueEnum)]
        pub enum $name { $($(#[$doc])* $variant),* }

        impl From<$name> for $library {
            fn from(choice: $name) -> Self {
                match choice { $($name::$variant => Self::$variant),* }
            }
        }
    };
}

choices!(To for Target {
    #[value(aliases = ["huggingface", "transformers"])] Hf,
    Safetensors,
    #[value(aliases = ["pytorch", "pt"])] Torch,
    Lightning,
    #[value(alias = "deepspeed")] Zero,
    Universal,
    #[value(alias = "fsdp")] Dcp,
    Trainer,
    Megatron,
    #[value(alias = "megatron_dist")] MegatronDist,
    Verl,
    Torchtitan,
    Unshard,
});
choices!(Dtype for Precision {
    Keep,
    Model,
    #[value(aliases = ["float32", "torch.float32", "f32"])] Fp32,
    #[value(aliases = ["bfloat16", "torch.bfloat16"])] Bf16,
    #[value(aliases = ["float16", "torch.float16", "f16", "half"])] Fp16,
});
choices!(Spelling for Names { Published, Live, });
choices!(Copies for Weights { Master, Stored, });
choices!(Scheme for Quantization { Fp8Block, Fp8Channel, });

/// For `--dtype fp8`, clap would suggest `fp16`, which is near in spelling alone.
pub fn with_tip_for_fp8(mut usage: clap::Error) -> clap::Error {
    let text = |kind| usage.get(kind).map(ToString::to_string).unwrap_or_default();
    if text(ContextKind::InvalidArg).starts_with("--dtype") && text(ContextKind::InvalidValue).contains('8') {
        let tip = "8 bits need scales; convert writes them with '--quantize fp8-block' or '--quantize fp8-channel'";
        usage.remove(ContextKind::SuggestedValue);
        usage.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    usage
}

/// The layouts of two targets, which share one flag.
#[derive(Clone, Copy, ValueEnum)]
pub enum Layout {
    Plain,
    FsdpFull,
    FsdpSharded,
    #[value(name = "0.2")]
    Torchtitan02,
    #[value(name = "0.3")]
    Torchtitan03,
    #[value(name = "0.4")]
    Torchtitan04,
}

impl Layout {
    fn set_in(self, options: &mut ConvertOptions) {
        match self {
            Self::Plain => options.layout = Some(TrainerLayout::Plain),
            Self::FsdpFull => options.layout = Some(TrainerLayout::FsdpFull),
            Self::FsdpSharded => options.layout = Some(TrainerLayout::FsdpSharded),
            Self::Torchtitan02 => options.torchtitan_layout = Some(TorchtitanLayout::V0_2),
            Self::Torchtitan03 => options.torchtitan_layout = Some(TorchtitanLayout::V0_3),
            Self::Torchtitan04 => options.torchtitan_layout = Some(TorchtitanLayout::V0_4),
        }
    }
}

#[derive(Args)]
pub struct Convert {
    /// The checkpoint: its run folder, its own folder, or any one of its files
    pub src: PathBuf,
    /// The folder or file to write
    pub dst: PathBuf,
    #[command(flatten)]
    pub flags: Flags,
}

/// The flags that only the targets for training take, and so `average` does not show.
const FOR_TRAINING: [&str; 14] = [
    "pack",
    "number_layers",
    "optimizer",
    "no_optimizer",
    "world",
    "stage",
    "ep",
    "ds_config",
    "buffers",
    "trained",
    "layout",
    "model_key",
    "optimizer_key",
    "allow_global",
];

#[derive(Args)]
pub struct Average {
    /// The checkpoints, of any formats and the oldest first; or with --last one run folder
    #[arg(required = true)]
    pub src: Vec<PathBuf>,
    /// The folder or file to write
    pub dst: PathBuf,
    /// Take the newest N complete checkpoints of the run
    #[arg(long, value_name = "N")]
    last: Option<usize>,
    /// How much each checkpoint counts, as in 0.7,0.3; they are divided by their sum [default: all alike]
    #[arg(long, value_name = "R,R", value_delimiter = ',', allow_hyphen_values = true)]
    #[arg(value_parser = |ratio: &str| ratio.trim().parse::<f64>())]
    ratios: Vec<f64>,
    /// Take the moving average with this decay, starting from the first checkpoint
    #[arg(long, value_name = "DECAY", allow_negative_numbers = true)]
    ema: Option<f64>,
    #[command(flatten)]
    flags: Flags,
}

impl Average {
    pub fn hide_if_for_training(arg: clap::Arg) -> clap::Arg {
        let is_for_training = FOR_TRAINING.contains(&arg.get_id().as_str());
        arg.hide(is_for_training)
    }

    pub fn options(&self) -> AverageOptions {
        let mut options = AverageOptions::default();
        options.last = self.last;
        options.ratios = self.ratios.clone();
        options.ema = self.ema;
        options.convert = self.flags.options();
        options
    }
}

#[derive(Args)]
pub struct Flags {
    /// What to write [default: safetensors for *.safetensors, torch for *.pt, *.pth and *.bin, lightning for *.ckpt,
    /// else hf]
    #[arg(long, value_name = "TARGET", ignore_case = true)]
    to: Option<To>,
    /// The names that save_pretrained writes, or those of the model in memory [default: published for hf, live for
    /// resuming, else SRC's]
    #[arg(long, ignore_case = true)]
    names: Option<Spelling>,
    /// The dtype of floating-point weights; `model` is the one that the model ran in
    #[arg(long, default_value = "keep", ignore_case = true)]
    dtype: Dtype,
    /// Take the optimizer's fp32 masters, or the copies that the model computed with [default: master]
    #[arg(long, ignore_case = true)]
    weights: Option<Copies>,
    /// Write the optimizer's state too [default: only for the targets that training goes on from]
    #[arg(long, overrides_with = "no_optimizer")]
    optimizer: bool,
    /// Leave the optimizer's state out
    #[arg(long, overrides_with = "optimizer")]
    no_optimizer: bool,
    /// The data-parallel ranks of the job that will resume [default: the source's]
    #[arg(long, value_name = "N")]
    world: Option<u64>,
    /// Its ZeRO stage: 1, 2 or 3 [default: the source's]
    #[arg(long, value_name = "S")]
    stage: Option<u64>,
    /// Its expert-parallel size [default: the source's]
    #[arg(long, value_name = "E")]
    ep: Option<u64>,
    /// For megatron-dist: give each layer keys of its own, as a job whose --moe-layer-freq is a list asks
    #[arg(long)]
    number_layers: bool,
    /// Its DeepSpeed config, for the settings that change the layout [default: the source's]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    ds_config: Option<PathBuf>,
    /// The untrained tensors that are buffers, not frozen parameters, where SRC does not say; repeatable
    #[arg(long, value_name = "GLOB")]
    buffers: Vec<String>,
    /// The names of the parameters that the job trains, one on a line and in its order, where SRC lacks them
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    trained: Option<PathBuf>,
    /// How the Trainer that will resume keeps its state [default: plain], or torchtitan's release [default: SRC's, else 0.4]
    #[arg(long, value_name = "L", ignore_case = true)]
    layout: Option<Layout>,
    /// Where --to dcp puts the model [default: as in SRC, else model]
    #[arg(long, value_name = "K")]
    model_key: Option<String>,
    /// Where --to dcp puts the optimizer [default: as in SRC, else optimizer]
    #[arg(long, value_name = "K")]
    optimizer_key: Option<String>,
    /// Let a framework's own files name this global, as in `my_package.MyClass`; repeatable
    #[arg(long, value_name = "NAME")]
    allow_global: Vec<String>,
    /// Keep only the tensors that match; repeatable
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave out the tensors that match; repeatable
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Replace the first OLD that is whole parts of a name, as in `blocks.=layers.`; repeatable
    #[arg(long, value_name = "OLD=NEW", value_parser = rename)]
    rename: Vec<(String, String)>,
    /// Take the config and the tokenizer from this folder
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    config: Option<PathBuf>,
    /// Write a model that does not fit its config, with a warning
    #[arg(long)]
    allow_misfit: bool,
    /// Take the frozen weights that SRC left out from this checkpoint
    #[arg(long, value_name = "CHECKPOINT")]
    base: Option<PathBuf>,
    /// With --to unshard, compress the tensors without loss
    #[arg(long)]
    pack: bool,
    /// Fold the LoRA adapter of SRC into its weights, or into those of --base
    #[arg(long)]
    merge: bool,
    /// The adapter's alpha [default: the one in its config]
    #[arg(long, value_name = "A", allow_negative_numbers = true)]
    lora_alpha: Option<f64>,
    /// Store the linear layers in FP8, with a scale for each block of 128 x 128 or for each row
    #[arg(long, value_name = "SCHEME", ignore_case = true, alias = "quantise")]
    quantize: Option<Scheme>,
    /// Leave the weights that match as they are; repeatable
    #[arg(long, value_name = "GLOB", alias = "no-quantise")]
    no_quantize: Vec<String>,
    /// The most tensor bytes in one weights file [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = sizes::parse)]
    max_shard_size: Option<u64>,
    /// The budget for buffers [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = sizes::parse)]
    memory: Option<u64>,
    /// The threads that move bytes [default: by cores and budget]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Replace an earlier output, once the new one is complete
    #[arg(long)]
    force: bool,
    /// Check and show the plan, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep an interrupted run's work, and go on from that of an earlier such run
    #[arg(long)]
    resume: bool,
    /// Write only this process's share, as torchrun or Slurm number it; the last to finish commits
    #[arg(long)]
    distributed: bool,
    #[command(flatten)]
    read: Read,
}

fn rename(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(old, new)| (old.into(), new.into())).ok_or("expected OLD=NEW, as in blocks.=layers.")
}

impl Flags {
    pub fn options(&self) -> ConvertOptions {
        let mut options = ConvertOptions::default();
        options.read = self.read.options();
        options.to = self.to.map(Into::into);
        options.names = self.names.map(Into::into);
        options.dtype = self.dtype.into();
        options.weights = self.weights.map(Into::into);
        options.optimizer = (self.optimizer || self.no_optimizer).then_some(self.optimizer);
        options.include = self.include.clone();
        options.exclude = self.exclude.clone();
        options.rename = self.rename.clone();
        options.config = self.config.clone();
        options.allow_misfit = self.allow_misfit;
        options.base = self.base.clone();
        options.merge = self.merge;
        options.lora_alpha = self.lora_alpha;
        options.quantize = self.quantize.map(Into::into);
        options.no_quantize = self.no_quantize.clone();
        options.max_shard_size = self.max_shard_size;
        options.pack = self.pack;
        options.memory = self.memory;
        options.threads = self.threads;
        options.world = self.world;
        options.allow_global = self.allow_global.clone();
        options.stage = self.stage;
        options.ep = self.ep;
        options.number_layers = self.number_layers;
        options.ds_config = self.ds_config.clone();
        options.buffers = self.buffers.clone();
        if let Some(layout) = self.layout {
            layout.set_in(&mut options);
        }
        options.trained = self.trained.clone();
        options.model_key = self.model_key.clone();
        options.optimizer_key = self.optimizer_key.clone();
        options.resume = self.resume;
        options.distributed = self.distributed;
        options.force = self.force;
        options.dry_run = self.dry_run;
        options
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct ZeroToFp32 {
    /// The folder that holds `latest` and the tag folders
    pub checkpoint_dir: PathBuf,
    /// The folder to write
    pub output_dir: PathBuf,
    /// The most tensor bytes in one file [default: 5GB]
    #[arg(long, alias = "max-shard-size", value_name = "SIZE", value_parser = sizes::parse)]
    max_shard_size: Option<u64>,
    /// Write model.safetensors instead of pytorch_model.bin
    #[arg(long, alias = "safe-serialization")]
    safe_serialization: bool,
    /// Leave out frozen parameters
    #[arg(long, alias = "exclude-frozen-parameters")]
    exclude_frozen_parameters: bool,
    /// Accepted as the script accepts it; `unshard inspect` shows the details
    #[arg(long, short)]
    debug: bool,
    /// Replace an earlier output, once the new one is complete
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    read: Read,
}

impl ZeroToFp32 {
    pub fn options(&self) -> ZeroToFp32Options {
        let mut options = ZeroToFp32Options::default();
        options.read = self.read.options();
        options.max_shard_size = self.max_shard_size;
        options.force = self.force;
        options.safe_serialization = self.safe_serialization;
        options.exclude_frozen_parameters = self.exclude_frozen_parameters;
        options
    }
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct DsToUniversal {
    /// The tag folder to read
    #[arg(long, alias = "input-folder", value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub input_folder: PathBuf,
    /// The tag folder to write; `latest_universal` goes beside it
    #[arg(long, alias = "output-folder", value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub output_folder: PathBuf,
    /// Accepted as the script accepts it; nothing is extracted
    #[arg(long, alias = "num-extract-workers", value_name = "N")]
    num_extract_workers: Option<u64>,
    /// Accepted as the script accepts it; nothing is merged in memory
    #[arg(long, alias = "num-merge-workers", value_name = "N")]
    num_merge_workers: Option<u64>,
    /// Accepted as the script accepts it; there is no such folder
    #[arg(long, alias = "keep-temp-folder")]
    keep_temp_folder: bool,
    /// Accepted as the script accepts it; the checks still run
    #[arg(long, alias = "no-strict")]
    no_strict: bool,
    /// Accepted as the script accepts it; that state is always written
    #[arg(long, alias = "inject-missing-state")]
    inject_missing_state: bool,
    /// Let the output name this global, as in `my_package.MyClass`; repeatable
    #[arg(long = "allow-global", value_name = "NAME")]
    allow_global: Vec<String>,
    /// Replace an earlier output, once the new one is complete
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    read: Read,
}

impl DsToUniversal {
    pub fn options(&self) -> DsToUniversalOptions {
        let mut options = DsToUniversalOptions::default();
        options.read = self.read.options();
        options.allow_global = self.allow_global.clone();
        options.force = self.force;
        options
    }
}
