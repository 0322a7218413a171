//! What the frameworks' own targets share. Each writes the files that an unchanged job loads, so the training state
//! is first put into the form that the job will look for.

pub mod adam;
pub mod groups;
pub mod ranks;
pub mod roles;
pub mod trained;

use std::fmt::Display;

use indexmap::IndexMap;

use super::hf::Output;
use super::scalar;
use crate::Result;
use crate::checkpoint::{Checkpoint, Value};
use crate::containers::pickle::restrict::restrict;
use crate::containers::torch;

/// Beyond any real job. Each rank has files of its own, so a wrong number must not plan billions.
pub const MOST_RANKS: u64 = 65_536;

/// An output in the making, with what the user must be told of it.
#[derive(Default)]
pub struct Draft {
    pub output: Output,
    pub notes: Vec<String>,
}

impl Draft {
    pub fn add(&mut self, other: Output) {
        self.output.layout.extend(other.layout);
        self.output.tied.extend(other.tied);
        self.output.dropped.extend(other.dropped);
        self.output.warnings.extend(other.warnings);
    }

    /// Adds a `torch.save` file.
    pub fn save(&mut self, name: &str, value: &Value) -> Result<()> {
        self.output.layout.push(torch::layout(name, value)?);
        Ok(())
    }

    pub fn warn(&mut self, warning: impl Display) {
        self.output.warnings.push(warning.to_string());
    }

    pub fn note(&mut self, note: impl Display) {
        self.notes.push(note.to_string());
    }

    pub fn leave_out(&mut self, what: impl Display) {
        self.output.dropped.push(what.to_string());
    }

    /// Drops and lists everything in `checkpoint` that names a global which `allows` does not accept.
    pub fn restrict(&mut self, checkpoint: &mut Checkpoint, allows: &dyn Fn(&str) -> bool) {
        let dropped = &mut self.output.dropped;
        let mut filter = |prefix: &str, values: &mut IndexMap<String, Value>| {
            values.retain(|key, value| {
                restrict(&format!("{prefix}{key}"), value, allows, dropped).map(|kept| *value = kept).is_some()
            });
        };
        filter("", &mut checkpoint.state);
        checkpoint.rank_state.iter_mut().for_each(|(rank, state)| filter(&format!("rank {rank}'s "), state));
        let Some(optimizer) = &mut checkpoint.optimizer else { return };
        optimizer.state.iter_mut().for_each(|(name, slots)| filter(&format!("{name}."), slots));
        for (index, group) in optimizer.groups.iter_mut().enumerate() {
            let kept = restrict(&format!("param_groups.{index}"), &group.options, allows, dropped);
            group.options = kept.unwrap_or_default();
        }
    }
}

/// A source that saved no step count of its own has taken as many steps as its optimizer.
pub fn ensure_step(checkpoint: &mut Checkpoint, draft: &mut Draft) -> Result<()> {
    if checkpoint.step.is_none() {
        let states = checkpoint.optimizer.iter().flat_map(|optimizer| optimizer.state.values());
        let counts = states.filter_map(|slots| slots.get("step")).map(scalar).collect::<Result<Vec<_>>>()?;
        checkpoint.step = counts.into_iter().flatten().map(|count| count as u64).max();
        match checkpoint.step {
            Some(step) => draft.note(format_args!("the source has no step count, so it is the optimizer's: {step}")),
            None => draft.note("neither the source nor its optimizer has a step count"),
        }
    }
    Ok(())
}

/// Whether this key of the other state is a part of the model's `state_dict()`.
pub fn is_module_state(key: &str) -> bool {
    key.ends_with("_extra_state")
}

pub fn is_lightning(checkpoint: &Checkpoint) -> bool {
    checkpoint.state.contains_key("pytorch-lightning_version")
}

/// The model's `state_dict()` with the most precise value of each weight. The names of a tie share a tensor.
pub fn state_dict(checkpoint: &Checkpoint) -> Value {
    let weights = &checkpoint.weights;
    let best = |name: &String| weights[weights[name].tied_to.as_ref().unwrap_or(name)].best().clone().into();
    let extra = checkpoint.state.iter().filter(|(key, _)| is_module_state(key));
    let extra = extra.map(|(key, value)| (&**key, value.clone()));
    Value::dict(weights.keys().map(|name| (&**name, best(name))).chain(extra))
}
