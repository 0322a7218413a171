//! What a run may change of the model that it started from, and is then written into that model's config.

use std::collections::{BTreeSet, HashSet};

use super::comparison::{Comparison, Misshapen};
use crate::Result;
use crate::checkpoint::{Checkpoint, Plan, Tensor, Value};
use crate::models::tables::Model;
use crate::models::{adapter, config, quantised};

/// The weights whose rows are a classifier's labels.
const LABEL_WEIGHTS: [&str; 4] =
    ["score.weight", "classifier.weight", "classifier.out_proj.weight", "classification_head.out_proj.weight"];
const LOGITS_BIAS: &str = "final_logits_bias";
/// A config that says nothing of its labels has this many.
const USUAL_LABELS: u64 = 2;
/// A head with more rows than this is not given names for them.
const MOST_LABELS: u64 = 1 << 20;
/// The values of `quant_method` whose weights are always codes. Some others quantise a plain model as it is loaded.
const METHODS_WITH_CODES: [&str; 12] = [
    "aqlm",
    "auto-round",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "eetq",
    "fbgemm_fp8",
    "fp8",
    "gptq",
    "hqq",
    "modelopt",
    "mxfp4",
];

fn edit_config(checkpoint: &mut Checkpoint, edit: impl FnOnce(&Value) -> Value) {
    checkpoint.config = checkpoint.config.as_ref().map(edit);
}

/// Takes the `quantization_config` out if no weight is quantised, as after fine-tuning a dequantised release.
pub fn drop_stale_quantisation(checkpoint: &mut Checkpoint, plan: &mut Plan) {
    let Some(settings) = quantised::settings(checkpoint).filter(|_| !adapter::is_adapter(checkpoint)) else { return };
    let method = settings.get("quant_method").as_str().unwrap_or("bitsandbytes");
    let promises_codes = METHODS_WITH_CODES.contains(&method) && settings.get("format").as_str() != Some("dense");
    let has_codes = checkpoint.weights.iter().any(|(name, weight)| {
        weight.stored.shape().len() > 1 && !weight.stored.dtype().is_wide_float() && !name.ends_with("_ids")
            || name.contains("weight_scale")
    });
    if promises_codes && !has_codes && quantised::foreign(checkpoint).is_empty() {
        plan.warn(format_args!("no weight is quantised, so the config's {} is left out", quantised::CONFIG_KEY));
        edit_config(checkpoint, quantised::without_settings);
        checkpoint.side_files.retain(|name, _| !quantised::SETTINGS_FILES.contains(&name.as_str()));
    }
}

/// Takes the one of the `others` whose head the weights have, if they lack that of the config's class. Returns whether
/// it did.
pub fn other_class(
    named: &mut Comparison,
    others: impl Iterator<Item = Model>,
    checkpoint: &mut Checkpoint,
    plan: &mut Plan,
) -> bool {
    let strangeness = |comparison: &Comparison| (comparison.spare.len(), needs_prefix(&comparison.model, checkpoint));
    if named.missing.is_empty() && named.spare.is_empty() {
        return false;
    }
    let whole = others.map(|model| Comparison::new(model, checkpoint));
    let whole = whole.filter(|other| other.missing.is_empty() && other.untranslatable.is_none());
    // A tied head is never missing, so only a stranger in its place shows that it is gone.
    if named.missing.is_empty() && has_head(named, checkpoint) {
        warn_of_second_head(named, whole, plan);
        return false;
    }
    // A model that has only lost its head must not pass for a base model.
    let Some(best) = whole.min_by_key(strangeness).filter(|best| strangeness(best) < strangeness(named)) else {
        return false;
    };
    let class = best.model.class();
    plan.note(format_args!(
        "the weights are a {class}'s and not a {}'s, and the config now says so",
        named.model.class()
    ));
    edit_config(checkpoint, |config| config.with("architectures", Value::List([class.into()].into())));
    *named = best;
    true
}

/// Tells how to get the one of the `others` whose head the weights have beside that of the config's class.
fn warn_of_second_head(named: &Comparison, mut others: impl Iterator<Item = Comparison>, plan: &mut Plan) {
    let Some(other) = others.find(|other| named.spare.iter().all(|name| other.required.contains(name))) else { return };
    let heads: BTreeSet<&str> = other.spare.iter().filter_map(|name| name.split('.').next()).collect();
    let flags: Vec<String> = heads.iter().map(|head| format!("--exclude '*{head}.*'")).collect();
    if !flags.is_empty() {
        let class = other.model.class();
        plan.warn(format_args!("the weights have the head of a {class} too; {} makes them one", flags.join(" ")));
    }
}

/// Whether the weights load into `model` only because transformers adds or drops the base model's prefix.
fn needs_prefix(model: &Model, checkpoint: &Checkpoint) -> bool {
    checkpoint.weights.keys().filter(|name| !model.knows(name)).any(|name| {
        let live = model.live_name(name);
        let is_published = model.published_name(&live) == *name;
        live != *name && !is_published && (live.ends_with(name) || name.ends_with(&live))
    })
}

/// Whether the class knows tensors outside its base model, which has one name at the top of a checkpoint.
fn has_head(comparison: &Comparison, checkpoint: &Checkpoint) -> bool {
    let model = &comparison.model;
    let known = checkpoint.weights.keys().filter(|name| model.knows(name) || model.knows(&model.live_name(name)));
    known.filter_map(|name| name.split('.').next()).collect::<HashSet<_>>().len() > 1
}

/// Gives the config as many labels as a classifier has, unless it names others for this very class.
pub fn labels(comparison: &mut Comparison, is_other_class: bool, checkpoint: &mut Checkpoint, plan: &mut Plan) {
    let class = comparison.model.class();
    if !class.ends_with("ForSequenceClassification") && !class.ends_with("ForTokenClassification") {
        return;
    }
    let head = LABEL_WEIGHTS.iter().find_map(|name| comparison.shapes.get_key_value(*name));
    let (Some((name, shape)), Some(config)) = (head, &checkpoint.config) else { return };
    let &[rows @ ..=MOST_LABELS, _] = &shape[..] else { return };
    let named = config.get("id2label").as_entries().map(|labels| labels.len() as u64);
    let labels = config.get("num_labels").as_u64().or(named).unwrap_or(USUAL_LABELS);
    if labels == rows {
        return;
    }
    if named.is_some() && !is_other_class {
        comparison.misshapen.push(Misshapen {
            name: name.clone(),
            expected: vec![Some(labels), None],
            found: shape.clone(),
        });
        return;
    }
    plan.note(format_args!("the head has {rows} labels and not {labels}, and the config now says so"));
    let pairs: Vec<(String, String)> = (0..rows).map(|id| (id.to_string(), format!("LABEL_{id}"))).collect();
    let by_id = Value::dict(pairs.iter().map(|(id, label)| (&**id, Value::from(&**label))));
    let by_label = Value::dict(pairs.iter().zip(0u64..).map(|((_, label), id)| (&**label, id.into())));
    edit_config(checkpoint, |config| {
        config.without(&["num_labels"]).with("id2label", by_id).with("label2id", by_label)
    });
}

/// Gives the config the vocabulary of the weights, if that is larger and is all that sets their shapes apart.
pub fn vocabulary(comparison: &mut Comparison, checkpoint: &mut Checkpoint, plan: &mut Plan) -> Result<()> {
    let Some(old) = checkpoint.config.as_ref().and_then(config::vocabulary) else { return Ok(()) };
    let mut sizes = comparison.misshapen.iter().flat_map(|tensor| tensor.expected.iter().zip(&tensor.found));
    let Some((_, &new)) = sizes.find(|(expected, found)| **expected == Some(old) && **found > old) else {
        return Ok(());
    };
    let given = (checkpoint.config.clone(), checkpoint.weights.clone());
    let has_padded = pad_logits_bias(checkpoint, old, new)?;
    edit_config(checkpoint, |config| with_vocabulary(config, old, new));
    let same_class = Model::all_of(checkpoint)?.into_iter().find(|model| model.class() == comparison.model.class());
    match same_class.map(|model| Comparison::new(model, checkpoint)).filter(|grown| grown.misshapen.is_empty()) {
        Some(grown) => {
            plan.note(format_args!("the config has {old} tokens and the weights {new}, so the config is corrected"));
            if has_padded {
                plan.note(format_args!("{LOGITS_BIAS} has zeros for the new tokens"));
            }
            comparison.without_padding = grown.without_padding;
            comparison.misshapen.retain(|tensor| LABEL_WEIGHTS.contains(&&*tensor.name));
            comparison.model = grown.model;
        }
        None => (checkpoint.config, checkpoint.weights) = given,
    }
    Ok(())
}

/// BART and its kin have a buffer with a number for each token, which an adapter with added tokens does not save.
/// `resize_token_embeddings` gave it zeros for those. Returns whether there is one that lacked them.
fn pad_logits_bias(checkpoint: &mut Checkpoint, old: u64, new: u64) -> Result<bool> {
    let bias = checkpoint.weights.get_mut(LOGITS_BIAS).filter(|bias| bias.stored.shape() == [1, old]);
    let Some(bias) = bias else { return Ok(false) };
    for values in [&mut bias.stored].into_iter().chain(&mut bias.master) {
        *values = Tensor::concat(1, &[values.clone(), Tensor::zeros(values.dtype(), &[1, new - old])?])?;
    }
    Ok(true)
}

fn with_vocabulary(config: &Value, old: u64, new: u64) -> Value {
    Value::dict(config.named().map(|(key, value)| match key {
        "vocab_size" if value.as_u64() == Some(old) => (key, new.into()),
        "text_config" if value.as_entries().is_some() => (key, with_vocabulary(value, old, new)),
        _ => (key, value.clone()),
    }))
}
