//! Finds the model and its optimizer in a tree of values, as `torch.save` and DCP store whatever dict they are given.

use super::numbered::Numbered;
use super::resume::{ranks, roles};
use super::scalar;
use crate::checkpoint::{Checkpoint, Optimizer, Role, Tensor, Value};
use crate::error::listing;
use crate::{Error, Result};

/// Keys that say "this is the model".
const MODEL_KEYS: &[&str] =
    &["model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights", "params"];
/// Words in keys whose tensors are not a model's.
const OTHER_STATE: &[&str] = &[
    "rng",
    "random",
    "scheduler",
    "schedulers",
    "scaler",
    "callbacks",
    "loops",
    "hyper",
    "loader",
    "dataloader",
    "sampler",
];
pub const STEP_KEYS: &[&str] = &["global_step", "global_steps", "step", "iteration", "iter_num"];
/// What `--key` takes for the top of the tree.
pub const TOP: &str = ".";

type Path = Vec<String>;

#[derive(Default)]
struct Survey<'a> {
    models: Vec<(Path, &'a Value)>,
    optimizers: Vec<(Path, &'a Value)>,
}

fn is_module(value: &Value) -> bool {
    value.as_object().is_some() && value.get("_modules").as_entries().is_some()
}

fn is_optimizer(value: &Value) -> bool {
    // DCP drops an empty `state`.
    value.get("param_groups").as_items().is_some() && value.get("state").as_tensor().is_none()
}

fn children(value: &Value) -> impl Iterator<Item = (String, &Value)> {
    let key = |key: &Value| key.as_str().map_or_else(|| key.to_string(), str::to_owned);
    let entries = value.as_entries().unwrap_or_default().iter().map(move |(name, child)| (key(name), child));
    entries.chain(value.items().iter().enumerate().map(|(index, item)| (index.to_string(), item)))
}

fn has_model_key(path: &Path) -> bool {
    path.last().is_some_and(|key| MODEL_KEYS.contains(&&**key))
}

fn show(path: &Path) -> String {
    if path.is_empty() { TOP.to_owned() } else { path.join(".") }
}

impl<'a> Survey<'a> {
    fn visit(&mut self, value: &'a Value, path: &mut Path) {
        if is_optimizer(value) {
            return self.optimizers.push((path.clone(), value));
        }
        if is_module(value) {
            return self.models.push((path.clone(), value));
        }
        let before = self.models.len();
        let (mut has_tensors, mut has_dotted) = (false, false);
        for (key, child) in children(value).filter(|(key, _)| !key.ends_with("_extra_state") && key != ranks::KEY) {
            let is_other = || key.to_lowercase().split(['_', '.', '-']).any(|word| OTHER_STATE.contains(&word));
            if let Value::Tensor(tensor) = child {
                has_dotted |= key.contains('.') && tensor.dtype().is_float();
                has_tensors |= !is_other();
            } else if !is_other() {
                path.push(key);
                self.visit(child, path);
                path.pop();
            }
        }
        let inner = &self.models[before..];
        let is_model = match inner {
            [] => (has_tensors || has_dotted) && (value.as_entries().is_some() || path.is_empty()),
            // A model saved in parts, as `{"model": {"encoder": ..., "decoder": ...}}`.
            _ => (has_dotted || has_model_key(path)) && !inner.iter().any(|(path, _)| has_model_key(path)),
        };
        if is_model {
            self.models.truncate(before);
            self.models.push((path.clone(), value));
        }
    }
}

/// Follows `key`, whose parts are joined by dots or slashes, though a dict's keys can hold dots themselves.
fn follow<'a>(value: &'a Value, key: &str, path: &mut Path) -> Option<&'a Value> {
    if key.is_empty() || key == TOP {
        return Some(value);
    }
    children(value).find_map(|(name, child)| {
        let rest = key.strip_prefix(&name)?;
        let rest = if rest.is_empty() { rest } else { rest.strip_prefix(['.', '/'])? };
        path.push(name);
        follow(child, rest, path).or_else(|| path.pop().and(None))
    })
}

/// Adds the weights under `value`, with nested keys joined by dots.
fn flatten(checkpoint: &mut Checkpoint, prefix: &str, value: &Value) {
    if is_module(value) {
        let transient = value.get("_non_persistent_buffers_set").as_object().and_then(|set| set.args.first());
        let transient: Vec<&str> = transient.map_or(&[][..], Value::items).iter().filter_map(Value::as_str).collect();
        checkpoint.add_state_dict(prefix, value.get("_parameters"));
        let first_buffer = checkpoint.weights.len();
        checkpoint.add_state_dict(prefix, &value.get("_buffers").without(&transient));
        checkpoint.weights[first_buffer..].values_mut().for_each(|weight| weight.role = Role::Buffer);
        return value
            .get("_modules")
            .named()
            .for_each(|(name, child)| flatten(checkpoint, &format!("{prefix}{name}."), child));
    }
    for (key, child) in children(value).filter(|(_, child)| !is_optimizer(child)) {
        let is_nested =
            is_module(child) || child.as_entries().is_some() && child.holds_array() && !key.ends_with("_extra_state");
        if is_nested {
            flatten(checkpoint, &format!("{prefix}{key}."), child);
        } else {
            checkpoint.add_state_dict(prefix, &Value::dict([(&*key, child.clone())]));
        }
    }
}

/// Everything outside the model and the optimizers, under the shortest paths that hold neither.
fn collect_state(checkpoint: &mut Checkpoint, value: &Value, path: &mut Path, taken: &[&Path]) {
    if taken.contains(&&*path) {
        return;
    }
    if !taken.iter().any(|inner| inner.starts_with(path)) {
        return checkpoint.state.extend((!value.is_none()).then(|| (show(path), value.clone())));
    }
    for (key, child) in children(value) {
        path.push(key);
        collect_state(checkpoint, child, path, taken);
        path.pop();
    }
}

pub fn read(root: &Value, key: Option<&str>) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::default();
    let wrapped = Value::dict([("tensor", root.clone())]);
    let root = if root.as_tensor().is_some() { &wrapped } else { root };
    let mut survey = Survey::default();
    survey.visit(root, &mut Path::new());
    let choices = |models: &[(Path, &Value)]| listing(models.iter().map(|(path, _)| show(path)));
    let marked: Vec<_> = survey.models.iter().filter(|(path, _)| has_model_key(path)).collect();

    let mut path = Path::new();
    let model = match (key, &survey.models[..], &marked[..]) {
        (Some(key), models, _) => {
            follow(root, key, &mut path).filter(|model| model.holds_array()).ok_or_else(|| {
                Error::not_found(format_args!("there are no tensors under the key `{key}`"))
                    .hint(format_args!("pass one of these to --key: {}", choices(models)))
            })?
        }
        (None, [], _) => {
            let found = match children(root).next() {
                _ if !survey.optimizers.is_empty() => "only optimizer state".to_owned(),
                Some(_) => format!("the keys {}", listing(children(root).map(|(key, _)| key))),
                None => root.to_string(),
            };
            let error =
                Error::not_found("there is no model in this checkpoint").compare("a state dict or a module", found);
            return Err(error.hint("pass the file or folder that holds the weights"));
        }
        (None, [(only, model)], _) | (None, _, [(only, model)]) => {
            let others = survey.models.iter().filter(|(other, _)| other != only);
            if others.clone().next().is_some() {
                let others = listing(others.map(|(path, _)| show(path)));
                checkpoint
                    .warnings
                    .push(format!("reading the model under `{}`; --key can pick another: {others}", show(only)));
            }
            path.clone_from(only);
            *model
        }
        (None, models, _) => {
            let error = Error::ambiguous("there are several state dicts, and nothing says which is the model");
            let hint = format!("pass one of these to --key: {} (or `--key {TOP}` for all of them)", choices(models));
            checkpoint.undecided = Some(error.hint(hint));
            root
        }
    };
    if let Value::Tensor(_) = model {
        checkpoint.add_state_dict("", &Value::dict([(&*show(&path), model.clone())]));
    }
    flatten(&mut checkpoint, "", model);
    checkpoint.tie_same_views();
    checkpoint.origin.key = Some(show(&path));

    let taken: Vec<&Path> = survey.optimizers.iter().map(|(path, _)| path).chain([&path]).collect();
    collect_state(&mut checkpoint, root, &mut Path::new(), &taken);
    checkpoint.origin.optimizer_keys = survey.optimizers.iter().map(|(path, _)| show(path)).collect();
    roles::restore(&mut checkpoint);
    let counters = STEP_KEYS.iter().filter_map(|key| checkpoint.state.get(*key));
    checkpoint.step = counters.filter_map(|counter| scalar(counter).ok()?).next().map(|step| step as u64);
    add_optimizers(&mut checkpoint, &survey.optimizers.iter().map(|(_, value)| *value).collect::<Vec<_>>(), true);
    Ok(checkpoint)
}

/// Attaches torch optimizer state dicts to the weights, whose order may or may not be the model's.
pub fn add_optimizers(checkpoint: &mut Checkpoint, state_dicts: &[&Value], are_in_order: bool) {
    if state_dicts.is_empty() {
        return;
    }
    let named = |state_dicts: &[&Value]| -> Result<Result<Optimizer, Optimizer>> {
        let mut numbered = Numbered { has_names: true, ..Numbered::default() };
        for state_dict in state_dicts {
            numbered.chain(Numbered::read(state_dict)?);
        }
        if numbered.has_names {
            return Ok(Ok(numbered.unnamed()));
        }
        let is_statistic = |name: &str| name.ends_with("running_mean") || name.ends_with("running_var");
        let weights = checkpoint.weights.iter().filter(|(name, weight)| {
            let dtype = weight.stored.dtype();
            weight.tied_to.is_none()
                && weight.role != Role::Buffer
                && (dtype.is_float() || dtype.is_complex())
                && !is_statistic(name)
        });
        let weights: Vec<(&str, &Tensor)> = weights.map(|(name, weight)| (&**name, &weight.stored)).collect();
        Ok(numbered.name(&weights, are_in_order).map(|(optimizer, _)| optimizer).map_err(|_| numbered.unnamed()))
    };
    match named(state_dicts) {
        Ok(Ok(optimizer)) => checkpoint.optimizer = Some(optimizer),
        Ok(Err(numbered)) => {
            // Of the optimizers of several models, only one may fit the model that was picked.
            let mut fitting: Vec<_> = state_dicts.chunks(1).filter_map(|one| named(one).ok()?.ok()).collect();
            let is_one_of_several = fitting.len() == 1 && checkpoint.state.values().any(Value::holds_array);
            checkpoint.optimizer = Some(if is_one_of_several { fitting.swap_remove(0) } else { numbered });
        }
        Err(error) => checkpoint.optimizer_withheld = Some(error),
    }
}

/// Marks what only looks like weights: a state dict that was saved from inside ZeRO-3 or FSDP without gathering.
pub fn mark_ungathered(checkpoint: &mut Checkpoint) {
    let is_empty = |tensor: &Tensor| tensor.shape() == [0] && tensor.dtype().is_wide_float();
    let empty_layers =
        checkpoint.weights.iter().filter(|(name, weight)| name.ends_with("weight") && is_empty(&weight.stored)).count();
    let has_placeholders = empty_layers >= 2 || empty_layers == 1 && checkpoint.weights.len() <= 2;
    let is_ungathered =
        |name: &str, tensor: &Tensor| has_placeholders && is_empty(tensor) || name.ends_with("flat_param");
    let names: Vec<_> = checkpoint
        .weights
        .iter()
        .filter(|(name, weight)| is_ungathered(name, &weight.stored))
        .map(|(name, _)| name)
        .collect();
    if !names.is_empty() {
        let (what, hint) = if has_placeholders {
            (
                "ZeRO-3's empty placeholders",
                "the values are in the run's DeepSpeed folder (global_step*): convert that instead",
            )
        } else {
            ("one rank's flat FSDP buffers, without names or shapes", "save with a full or sharded state dict instead")
        };
        let error = Error::incomplete(format_args!("these are {what}, not weights: {}", listing(names)));
        checkpoint.undecided = Some(error.compare("values for the whole range of each", "none").hint(hint));
    }
}
