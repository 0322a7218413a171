//! Our own format, as docs/format.md specifies it: one folder a save, and from each writer a safetensors file of
//! pieces and then a manifest.

pub mod contents;
pub mod manifest;
mod read;
mod saves;
mod values;
pub mod write;

pub use saves::{SaveId, saves};
pub use write::layout;

use super::Reading;
use crate::checkpoint::Checkpoint;
use crate::storage::Place;
use crate::{Error, ErrorKind, Result};

/// Whether this is one save, or a run folder of them.
pub fn find(_: &Place, names: &[String]) -> bool {
    names.iter().any(|name| manifest::writer_of(name).is_some() || SaveId::parse(name).is_some())
}

pub fn is_member(file: &Place) -> bool {
    manifest::writer_of(&file.name()).is_some()
}

/// Reads a save, given its folder or one of its files, or else the newest complete save of a run folder.
pub fn read(place: &Place, reading: &Reading) -> Result<Checkpoint> {
    let folder = if place.is_folder() { place.clone() } else { place.parent() };
    if folder.list()?.iter().any(|name| manifest::writer_of(name).is_some()) {
        return read::read(&folder, reading);
    }
    let (mut skipped, mut newest_error) = (Vec::new(), None);
    for save in saves(&folder)?.iter().rev() {
        match read::read(&save.place, reading) {
            Ok(mut checkpoint) => {
                checkpoint.warnings.extend(skipped);
                return Ok(checkpoint);
            }
            Err(error) if error.kind() == ErrorKind::Incomplete && !save.is_finished => {
                skipped.push(format!("`{}` is newer, but was not finished", save.place.name()));
                newest_error.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    Err(newest_error.unwrap_or_else(|| Error::not_found("there is no save in this folder").at(folder)))
}

#[cfg(test)]
mod tests;
