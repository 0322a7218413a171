//! Folders of the transformers Trainer: what lies beside the weights, and the layouts of a run without DeepSpeed.
//!
//! The Trainer skips what it does not find. Without `scheduler.pt` it does not even load the optimizer, and goes on
//! from empty moments.

mod batch;
mod files;
mod groups;
mod model;
mod write;

pub use batch::warn_of_data_position;
pub use files::{add_files, is_needed_global, list_the_rest, precision, read_files};
pub use groups::{decays, mark_trained, regroup_for_deepspeed};
pub use model::{own_weights, restore_tied_head};
pub use write::{Arrangement, add_layout, add_model, add_scheduler};

use crate::checkpoint::{Checkpoint, Value};
use crate::containers::json;
use crate::storage::Place;

const STATE_FILE: &str = "trainer_state.json";

fn state_file(checkpoint: &Checkpoint) -> Option<Place> {
    Some(checkpoint.origin.side_folder.as_ref()?.join(STATE_FILE)).filter(Place::is_file)
}

/// The content of `trainer_state.json`, or `None`.
fn saved_state(checkpoint: &Checkpoint) -> Value {
    state_file(checkpoint).and_then(|place| json::read(&place).ok()).unwrap_or_default()
}

pub fn is_run(checkpoint: &Checkpoint) -> bool {
    state_file(checkpoint).is_some()
}

/// Whether the source is from accelerate's `save_state`, once its files are read.
pub fn is_accelerate_run(checkpoint: &Checkpoint) -> bool {
    checkpoint.rank_state.values().any(|state| state.contains_key(files::ACCELERATE_RANDOM))
}
