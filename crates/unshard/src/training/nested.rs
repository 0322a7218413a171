//! Finds the model and its optimizer in a tree of values, as `torch.save` and DCP store whatever dict they are given.

mod further;

pub use further::{Further, make_the_model};

use super::numbered::is_flattened;
use super::pairing::{self, Seat};
use super::steps::{STEP_KEYS, scalar};
use super::{ranks, roles, unusual};
use crate::checkpoint::{Checkpoint, Dtype, Role, Value, is_module_state};
use crate::error::listing;
use crate::{Error, Result, shell};

/// Keys that say "this is the model".
pub(super) const MODEL_KEYS: &[&str] =
    &["model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights", "params"];
/// Words in keys that hold no model, unless the names under them are those of weights.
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
/// What `--key` takes for the top of the tree.
pub const TOP: &str = ".";

type Path = Vec<String>;

/// What in a tree looks like a model or an optimizer, each with the keys that lead to it.
#[derive(Default)]
struct Survey<'a> {
    models: Vec<(Path, &'a Value)>,
    optimizers: Vec<(Path, &'a Value)>,
}

pub(super) fn is_module(value: &Value) -> bool {
    value.as_object().is_some() && value.get("_modules").as_entries().is_some() || compiled(value).is_some()
}

/// `torch.compile`'s wrapper is pickled as a call that takes the module.
fn compiled(value: &Value) -> Option<&Value> {
    value.as_object()?.args.first().filter(|inner| is_module(inner))
}

fn has_word(key: &str, words: &[&str]) -> bool {
    key.to_lowercase().split(['_', '.', '-']).any(|word| words.contains(&word))
}

pub(super) fn is_other_state(key: &str) -> bool {
    has_word(key, OTHER_STATE)
}

/// Whether this is a random generator's state, which is a row of bytes.
fn is_generator(key: &str, value: &Value) -> bool {
    let is_bytes = value.as_tensor().is_some_and(|tensor| tensor.dtype() == Dtype::U8 && tensor.shape().len() == 1);
    is_bytes && has_word(key, &["rng", "random"]) && !key.contains('.')
}

/// Whether there is a module or a layer's weight anywhere in `value`.
pub(super) fn holds_weights(value: &Value) -> bool {
    is_module(value)
        || children(value).any(|(key, child)| match child {
            Value::Tensor(tensor) => is_weight_name(&key) && tensor.dtype().is_float(),
            _ => holds_weights(child),
        })
}

/// A name as `state_dict()` makes them, as against a key that a script chose.
pub(super) fn is_weight_name(key: &str) -> bool {
    key.contains('.') || matches!(key, "weight" | "bias")
}

pub(super) fn is_optimizer(value: &Value) -> bool {
    // DCP drops an empty `state`.
    value.get("param_groups").as_items().is_some() && value.get("state").as_tensor().is_none() || is_flattened(value)
}

fn children(value: &Value) -> impl Iterator<Item = (String, &Value)> {
    let entries = value.as_entries().unwrap_or_default().iter().map(|(key, child)| (key.key_text(), child));
    entries.chain(value.items().iter().enumerate().map(|(index, item)| (index.to_string(), item)))
}

fn has_model_key(path: &Path) -> bool {
    path.last().is_some_and(|key| MODEL_KEYS.contains(&&**key))
}

fn show(path: &Path) -> String {
    if path.is_empty() { TOP.to_owned() } else { path.join(".") }
}

impl<'a> Survey<'a> {
    fn of(root: &'a Value) -> Self {
        let mut survey = Self::default();
        survey.visit(root, &mut Path::new());
        survey
    }

    /// The place of what is at `path`, which is shown as `key`, among the models that it does not contain.
    fn seat<'k>(&self, path: &Path, key: &'k str) -> Seat<'k> {
        let position = self.models.iter().position(|(other, _)| other.starts_with(path)).unwrap_or(0);
        let is_rival = |(other, model): &&(Path, &Value)| !other.starts_with(path) && holds_weights(model);
        Seat {
            key,
            position: self.models[..position].iter().filter(is_rival).count(),
            count: 1 + self.models.iter().filter(is_rival).count(),
        }
    }

    fn visit(&mut self, value: &'a Value, path: &mut Path) {
        if is_optimizer(value) {
            return self.optimizers.push((path.clone(), value));
        }
        if is_module(value) {
            return self.models.push((path.clone(), value));
        }
        let before = self.models.len();
        let mut has_tensors = false;
        let mut has_weights = false;
        for (key, child) in children(value).filter(|(key, _)| !is_module_state(key) && key != ranks::KEY) {
            if let Value::Tensor(tensor) = child {
                has_weights |= is_weight_name(&key) && tensor.dtype().is_float();
                has_tensors |= !is_generator(&key, child);
            } else if !is_other_state(&key) || holds_weights(child) {
                path.push(key);
                self.visit(child, path);
                path.pop();
            }
        }
        let inner = &self.models[before..];
        let is_model = match inner {
            [] => (has_tensors || has_weights) && (value.as_entries().is_some() || path.is_empty()),
            // A model saved in parts, as `{"model": {"encoder": ..., "decoder": ...}}`.
            _ => (has_weights || has_model_key(path)) && !inner.iter().any(|(path, _)| has_model_key(path)),
        };
        if is_model {
            self.models.truncate(before);
            self.models.push((path.clone(), value));
        }
    }

    /// The values that `--key` could take.
    fn choices(&self) -> String {
        shell::choices(self.models.iter().map(|(path, _)| show(path)))
    }

    /// What is under the user's `key`.
    fn model_under(&self, root: &'a Value, key: &str) -> Result<(Path, &'a Value)> {
        let mut path = Path::new();
        match follow(root, key, &mut path).filter(|model| model.holds_array()) {
            Some(model) => Ok((path, model)),
            None => {
                let hint = match self.choices() {
                    only if only == TOP => "there is only one model, so leave --key out".to_owned(),
                    choices => format!("pass one of these to --key: {choices}"),
                };
                Err(Error::not_found(format_args!("there are no tensors under the key `{key}`")).hint(hint))
            }
        }
    }

    /// The only model, or the only one whose key says that it is. Failing that it is all of `root`, which can be listed
    /// but not converted. Nor can an optimizer that is alone.
    fn likely_model(&self, root: &'a Value, checkpoint: &mut Checkpoint) -> Result<(Path, &'a Value)> {
        let mut marked: Vec<_> = self.models.iter().filter(|(path, _)| has_model_key(path)).collect();
        // A callback or the hyperparameters can hold a copy of the model, under the same key.
        let least_depth = marked.iter().map(|(path, _)| path.len()).min();
        marked.retain(|(path, _)| Some(path.len()) == least_depth);
        match (&self.models[..], &marked[..]) {
            ([], _) if self.optimizers.is_empty() => Err(self.no_model(root)),
            ([], _) => {
                checkpoint.undecided = Some(self.no_model(root));
                Ok((vec![String::new()], &Value::None))
            }
            ([only], _) => Ok(only.clone()),
            (_, [(chosen, model)]) => {
                let others = self.models.iter().filter(|(other, _)| other != chosen);
                let others = shell::choices(others.map(|(path, _)| show(path)));
                let warning = format!("reading the model under `{}`; --key can pick another: {others}", show(chosen));
                checkpoint.warnings.push(warning);
                Ok((chosen.clone(), model))
            }
            _ => {
                let error = Error::ambiguous("there are several state dicts, and nothing says which is the model");
                let hint = format!("pass one of these to --key: {} (or `--key {TOP}` for all of them)", self.choices());
                checkpoint.undecided = Some(error.hint(hint));
                Ok((Path::new(), root))
            }
        }
    }

    fn no_model(&self, root: &Value) -> Error {
        let found = match children(root).next() {
            _ if !self.optimizers.is_empty() => "only optimizer state".to_owned(),
            Some(_) => format!("the keys {}", listing(children(root).map(|(key, _)| key))),
            None => root.to_string(),
        };
        Error::not_found("there is no model in this checkpoint")
            .compare("a state dict or a module", found)
            .hint("pass the file or folder that holds the weights")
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
    if let Some(inner) = compiled(value) {
        return flatten(checkpoint, &format!("{prefix}_orig_mod."), inner);
    }
    if is_module(value) {
        let transient = value.get("_non_persistent_buffers_set").as_object().and_then(|set| set.args.first());
        let transient: Vec<&str> = transient.map_or(&[][..], Value::items).iter().filter_map(Value::as_str).collect();
        checkpoint.add_state_dict(prefix, value.get("_parameters"));
        let first_buffer = checkpoint.weights.len();
        checkpoint.add_state_dict(prefix, &value.get("_buffers").without(&transient));
        checkpoint.weights[first_buffer..].values_mut().for_each(|weight| weight.role = Role::Buffer);
        return flatten(checkpoint, prefix, value.get("_modules"));
    }
    // A script can put its own state right beside the weights, as torchtitan does.
    let is_state_dict = value.named().any(|(key, child)| is_weight_name(key) && child.as_tensor().is_some());
    for (key, child) in children(value).filter(|(_, child)| !is_optimizer(child)) {
        let is_nested =
            is_module(child) || child.as_entries().is_some() && child.holds_array() && !is_module_state(&key);
        let is_scripts = is_generator(&key, child) || is_other_state(&key) && child.as_tensor().is_none();
        if is_state_dict && !key.contains('.') && (is_nested || is_scripts) {
            checkpoint.state.insert(format!("{prefix}{key}"), child.clone());
        } else if is_nested {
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
        if !value.is_none() {
            checkpoint.state.insert(show(path), value.clone());
        }
        return;
    }
    for (key, child) in children(value) {
        path.push(key);
        collect_state(checkpoint, child, path, taken);
        path.pop();
    }
}

/// Sorts all that is in `root` into weights, optimizer state and other state. `key` says where the model is.
pub fn read(root: &Value, key: Option<&str>) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::default();
    let root = &unusual::made_usual(root, key)?;
    let wrapped = Value::dict([("tensor", root.clone())]);
    let root = match root {
        Value::Tensor(_) => &wrapped,
        // A `UserDict`, a namespace or a dataclass, whose attributes serve as keys.
        Value::Object(object) if !is_module(root) && root.as_entries().is_none() && object.state.holds_array() => {
            &object.state
        }
        _ => root,
    };
    let survey = Survey::of(root);
    let (path, model) = match key {
        Some(key) => survey.model_under(root, key)?,
        None => survey.likely_model(root, &mut checkpoint)?,
    };
    if let Value::Tensor(_) = model {
        checkpoint.add_state_dict("", &Value::dict([(&*show(&path), model.clone())]));
    }
    flatten(&mut checkpoint, "", model);
    checkpoint.tie_same_views();
    checkpoint.origin.key = Some(show(&path));

    checkpoint.origin.model_keys = survey.models.iter().map(|(path, _)| show(path)).collect();

    let optimizers: Vec<_> = survey.optimizers.iter().map(|(path, value)| (show(path), *value)).collect();
    let chosen = pairing::choose(&mut checkpoint, &optimizers, survey.seat(&path, &show(&path)));
    let taken: Vec<&Path> = chosen.iter().map(|&index| &survey.optimizers[index].0).chain([&path]).collect();
    collect_state(&mut checkpoint, root, &mut Path::new(), &taken);
    checkpoint.origin.optimizer_keys = chosen.iter().map(|&index| optimizers[index].0.clone()).collect();
    roles::restore(&mut checkpoint);
    checkpoint.step = saved_step(&checkpoint);
    pairing::attach(&mut checkpoint, &chosen.iter().map(|&index| optimizers[index].1).collect::<Vec<_>>(), true);
    Ok(checkpoint)
}

/// The state dicts of the optimizers in `root`.
pub fn optimizers_in(root: &Value) -> Vec<&Value> {
    Survey::of(root).optimizers.into_iter().map(|(_, value)| value).collect()
}

/// All else that is in `root`, the content of the file `name`, by keys that begin with that name.
pub fn beside_optimizers(root: &Value, name: &str) -> Vec<(String, Value)> {
    let survey = Survey::of(root);
    let mut holder = Checkpoint::default();
    collect_state(
        &mut holder,
        root,
        &mut Path::new(),
        &survey.optimizers.iter().map(|(path, _)| path).collect::<Vec<_>>(),
    );
    holder.state.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
}

/// The first step counter among the other state.
fn saved_step(checkpoint: &Checkpoint) -> Option<u64> {
    let counters = STEP_KEYS.iter().filter_map(|key| checkpoint.state.get(*key));
    let mut counters = counters.chain(checkpoint.state.get("train_state").map(|state| state.get("step")));
    counters.find_map(|counter| scalar(counter).ok()?).map(|step| step as u64)
}
