//! A training script's module often holds the model under an attribute, such as `policy` or `net`.

use std::collections::HashSet;

use indexmap::IndexMap;

use crate::Result;
use crate::checkpoint::{Checkpoint, Plan};
use crate::models::adapter;
use crate::models::tables::{Model, kind_of};

/// The most parts that a prefix has, and the most kinds of name that are looked at.
const MOST_PARTS: usize = 4;
const MOST_KINDS: usize = 2000;

/// Drops the prefix under which the config's model is, if there is just one such.
pub fn drop_lone_prefix(checkpoint: &mut Checkpoint, plan: &mut Plan) -> Result<()> {
    if adapter::is_adapter(checkpoint) {
        return Ok(());
    }
    let Some(model) = Model::all_of(checkpoint)?.into_iter().next() else { return Ok(()) };
    let Some(prefix) = lone_prefix(checkpoint, &model) else { return Ok(()) };
    let bare: HashSet<&str> = checkpoint.weights.keys().filter_map(|name| name.strip_prefix(&prefix)).collect();
    if checkpoint.weights.keys().any(|name| !name.starts_with(&prefix) && bare.contains(&**name)) {
        return Ok(());
    }
    plan.note(format_args!("the model is under `{prefix}`, so that prefix is removed from the names"));
    checkpoint.rename(|name| Some(name.strip_prefix(&prefix).unwrap_or(name).to_owned()))
}

/// The prefix after which `model` knows the most kinds of name, if that is far more than it knows as they are.
fn lone_prefix(checkpoint: &Checkpoint, model: &Model) -> Option<String> {
    let knows = |name: &str| model.knows(name) || model.knows(&model.live_name(name));
    let mut kinds = HashSet::new();
    let samples = checkpoint.weights.keys().filter(|name| kinds.insert(kind_of(name))).take(MOST_KINDS);
    let (known, strangers): (Vec<&String>, Vec<&String>) =
        samples.partition(|name| knows(name) && (model.knows(name) || !is_doubled(name)));
    if strangers.len() <= 2 * known.len() {
        return None;
    }
    let mut counts: IndexMap<&str, usize> = IndexMap::new();
    for name in strangers {
        for (dot, _) in name.match_indices('.').take(MOST_PARTS).filter(|(dot, _)| knows(&name[dot + 1..])) {
            *counts.entry(&name[..=dot]).or_default() += 1;
        }
    }
    let most = counts.values().copied().max().filter(|most| *most > 2 * known.len())?;
    counts.retain(|_, count| *count == most);
    // A longer one that is as good only takes the base model's own prefix too.
    let shortest = counts.keys().min_by_key(|prefix| prefix.len())?;
    counts.keys().all(|prefix| prefix.starts_with(shortest)).then(|| shortest.to_string())
}

/// As in `model.model.norm.weight`, which transformers loads and other loaders do not.
fn is_doubled(name: &str) -> bool {
    let mut parts = name.split('.');
    parts.next() == parts.next()
}
