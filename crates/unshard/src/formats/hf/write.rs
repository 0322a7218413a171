//! The targets `hf` and `safetensors`, and the output of `zero-to-fp32`. Each writes `Weight::stored`.

use super::side_files::SideFolders;
use super::{adapter, config, optimizer, publish, shards};
use crate::Result;
use crate::checkpoint::{Checkpoint, FileLayout, Layout};
use crate::containers::json;
use crate::storage::Place;

#[derive(Default)]
pub struct Output {
    pub layout: Layout,
    /// The aliases that were not stored, each with the name that was.
    pub tied: Vec<(String, String)>,
    pub dropped: Vec<String>,
    pub warnings: Vec<String>,
}

impl Output {
    fn add_weights(
        &mut self,
        checkpoint: &Checkpoint,
        name: &str,
        limit: u64,
        unties: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let stored = shards::collect(checkpoint, unties);
        self.tied = stored
            .iter()
            .flat_map(|one| one.names[1..].iter().map(|alias| (alias.clone(), one.names[0].clone())))
            .collect();
        self.layout.extend(shards::layout(&stored, name, limit)?);
        Ok(())
    }

    fn add_optimizer(&mut self, checkpoint: &Checkpoint, name: &str) -> Result<()> {
        let file = checkpoint.optimizer.as_ref().map(|state| optimizer::layout(state, name, &mut self.dropped));
        self.layout.extend(file.transpose()?);
        Ok(())
    }
}

/// A folder for `from_pretrained`. Side files come from `chosen`, then from `fallbacks`.
pub fn model_folder(
    checkpoint: &mut Checkpoint,
    chosen: Option<&Place>,
    fallbacks: &[Place],
    limit: u64,
) -> Result<Output> {
    let mut output = Output::default();
    let side = SideFolders::new(chosen, fallbacks)?;
    let is_adapter = adapter::is_adapter(checkpoint);
    let config_name = if is_adapter { "adapter_config.json" } else { "config.json" };
    let mut config = side.config(config_name)?;
    if !is_adapter {
        config = publish::apply(checkpoint, config)?;
    }
    if config.is_none() {
        let how = "pass a folder that has it to --config";
        output
            .warnings
            .push(format!("there is no {config_name}, so from_pretrained cannot load the output yet; {how}"));
    }
    if !side.has_tokenizer() {
        output.warnings.push("there is no tokenizer; pass a folder that has one to --config".into());
    }
    if is_adapter {
        let left_out = adapter::extract(checkpoint, config.as_ref())?;
        output.dropped.extend((left_out > 0).then(|| format!("{left_out} tensors of the adapter's base model")));
        (checkpoint.lacks_frozen, checkpoint.missing) = (false, Vec::new());
    } else if let Some(dtype) = config::widest_dtype(checkpoint) {
        config = config.map(|config| config::with_dtype(&config, dtype));
    }

    output.layout = side.layout(config.as_ref(), &mut output.dropped)?;
    output
        .layout
        .extend(config.iter().map(|config| FileLayout::of_bytes(config_name, json::to_text(config).as_bytes())));
    output.add_optimizer(checkpoint, optimizer::FILE_BESIDE_CONFIG)?;
    if is_adapter {
        // PEFT reads one file, and restores no ties.
        output.add_weights(checkpoint, "adapter_model.safetensors", u64::MAX, |_| true)?;
    } else {
        // With this setting transformers would fill a head that is left out with random values.
        let unties = config.as_ref().is_some_and(config::unties_embeddings);
        output.add_weights(checkpoint, "model.safetensors", limit, |alias| unties && shards::is_head(alias))?;
    }
    Ok(output)
}

pub fn weights_folder(checkpoint: &Checkpoint, limit: u64) -> Result<Output> {
    let mut output = Output::default();
    output.add_optimizer(checkpoint, optimizer::FILE)?;
    output.add_weights(checkpoint, "model.safetensors", limit, |_| false)?;
    Ok(output)
}

pub fn one_file(checkpoint: &Checkpoint, name: &str) -> Result<Output> {
    let mut output = Output::default();
    output.add_weights(checkpoint, "model.safetensors", u64::MAX, |_| false)?;
    output.layout.iter_mut().for_each(|file| file.name = name.to_owned());
    Ok(output)
}

/// As DeepSpeed's script: every name of a tie is there, sharing a storage in a pickle and copied in safetensors.
pub fn zero_to_fp32_folder(checkpoint: &Checkpoint, safe_serialization: bool, limit: u64) -> Result<Output> {
    let mut output = Output::default();
    let name = if safe_serialization { "model.safetensors" } else { "pytorch_model.bin" };
    output.add_weights(checkpoint, name, limit, |_| safe_serialization)?;
    output.tied.clear();
    Ok(output)
}
