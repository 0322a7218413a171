//! What each format's files can and cannot prove about a checkpoint that reads without an error.

use super::dcp;
use crate::checkpoint::{Checkpoint, Format};

/// What the format gives no evidence of.
pub fn blind_spots(checkpoint: &Checkpoint) -> Vec<String> {
    let origin = &checkpoint.origin;
    let names: Vec<String> = origin.files.iter().map(|file| file.name()).collect();
    let mut spots = Vec::new();
    if names.iter().any(|name| dcp::is_metadata(name)) {
        spots.push("changed names or positions in `.metadata`, which has no checksum");
    }
    if names.iter().filter(|name| dcp::is_data_file(name)).count() > 1 {
        spots.push("a data file of another save or rank with the same layout, unless step counters show it");
    }
    if origin.format == Format::Ranks {
        spots.push("a rank's model file from another save: the files record no step");
    }
    let weight_files = names.iter().filter(|name| name.ends_with(".safetensors") || name.ends_with(".bin"));
    if origin.format != Format::Unshard && weight_files.count() > 1 {
        spots.push("a file from another save of the same model: the files record no step");
    }
    if checkpoint.weights.values().any(|weight| weight.stored_is_derived) {
        spots.push("whether all shards are of one run, as there is no second copy of the weights to compare");
    }
    spots.into_iter().map(str::to_owned).collect()
}
