//! Writes a DCP checkpoint that `dcp.load` takes at any world size, from torch 2.2 on.

mod flatten;
mod folder;

pub use folder::{Chunking, add_folder};

use crate::checkpoint::{Checkpoint, Value};
use crate::formats::resume::{self, Draft, adam, groups, ranks, roles};
use crate::formats::{nested, torch};
use crate::{Error, Result};

/// Where the model and the optimizer go in the saved dict: keys joined by dots, or `.` for the top.
#[derive(Default)]
pub struct Keys<'a> {
    pub model: Option<&'a str>,
    pub optimizer: Option<&'a str>,
}

fn path_of(key: &str) -> Result<Vec<&str>> {
    let path: Vec<&str> = if key == nested::TOP { Vec::new() } else { key.split('.').collect() };
    if path.contains(&"") {
        return Err(Error::invalid(format_args!("`{key}` is not a key")).hint("join keys with dots, as in app.model"));
    }
    Ok(path)
}

/// The dict `tree` with `value` at `path`, or `None` if something is in the way.
fn placed(tree: &Value, path: &[&str], value: &Value) -> Option<Value> {
    match path {
        [] if tree.is_none() => Some(value.clone()),
        // A model at the top has its neighbours among its own keys.
        [] => value.named().try_fold(tree.clone(), |tree, (key, value)| placed(&tree, &[key], value)),
        _ if !tree.is_none() && tree.as_entries().is_none() => None,
        [key] if !tree.get(key).is_none() => None,
        [key, rest @ ..] => Some(tree.with(key, placed(tree.get(key), rest, value)?)),
    }
}

pub fn add(checkpoint: &mut Checkpoint, keys: &Keys, chunking: Chunking, draft: &mut Draft) -> Result<()> {
    let (origin, is_lightning) = (checkpoint.origin.clone(), resume::is_lightning(checkpoint));
    // A bare state dict has no key of its own to keep.
    let own_model_key = origin.key.as_deref().filter(|key| *key != nested::TOP || origin.format == "dcp");
    let model_key = keys.model.or(own_model_key).unwrap_or(if is_lightning { "state_dict" } else { "model" });
    let own_optimizer_key = origin.optimizer_keys.first().map(|key| &**key);
    let optimizer_key = keys.optimizer.or(is_lightning.then_some("optimizer_0")).or(own_optimizer_key);
    let (model_path, optimizer_path) = (path_of(model_key)?, path_of(optimizer_key.unwrap_or("optimizer"))?);

    let mut parts = vec![(model_path.clone(), resume::state_dict(checkpoint))];
    if checkpoint.optimizer.is_some() {
        if groups::require_hyperparameters(groups::named(checkpoint, "DCP files with an optimizer")?).is_err() {
            draft.warn("the groups were saved without hyperparameters; load with `allow_partial_load=True`");
        }
        adam::for_torch(checkpoint, draft)?;
        let state =
            checkpoint.optimizer.iter().map(|state| torch::optimizer_state_dict(state, &mut draft.output.dropped));
        parts.extend(state.map(|state| (optimizer_path.clone(), state)));
    }
    if ranks::pack(checkpoint) {
        draft.note(format_args!("each rank's own state is under `{}.<rank>`", ranks::KEY));
    }
    roles::record(checkpoint);
    if !nested::STEP_KEYS.iter().any(|key| checkpoint.state.contains_key(*key)) {
        checkpoint.state.extend(checkpoint.step.map(|step| ("step".to_owned(), step.into())));
    }
    let state = checkpoint.state.iter().filter(|(key, _)| !resume::is_module_state(key));
    if is_lightning {
        draft.save("meta.pt", &Value::dict(state.map(|(key, value)| (&**key, value.clone()))))?;
    } else {
        // The reader joins the keys on the way to the model or the optimizer with those of their neighbours.
        let homes = [origin.key.as_deref(), own_optimizer_key].map(Option::unwrap_or_default);
        let path_to = |key: &'_ str| {
            let shared = |home: &str| home.split('.').zip(key.split('.')).take_while(|(a, b)| a == b).count();
            homes.iter().map(|home| shared(home)).max().unwrap_or(0) + 1
        };
        parts.extend(state.map(|(key, value)| (key.splitn(path_to(key), '.').collect(), value.clone())));
    }
    let mut tree = Value::None;
    for (path, value) in &parts {
        tree = placed(&tree, path, value).ok_or_else(|| {
            Error::invalid(format_args!("two things would be saved under the key `{}`", path.join(".")))
                .hint("choose another --model-key or --optimizer-key")
        })?;
    }
    let optimizer =
        checkpoint.optimizer.as_ref().map(|_| format!(" and the optimizer under `{}`", optimizer_path.join(".")));
    draft.note(format_args!("the model is under `{model_key}`{}", optimizer.unwrap_or_default()));
    add_folder("", &tree, chunking, draft)
}
