//! A run folder: one rank's part of a save, and the removal of old saves.

use std::collections::HashSet;
use std::path::Path;

use super::files;
use crate::Result;
use crate::checkpoint::{Tensor, checked_count};
use crate::formats::Reading;
use crate::formats::unshard::contents::parse_dtype;
use crate::formats::unshard::manifest::{self, Manifest};
use crate::formats::unshard::{self, SaveId, write};
use crate::storage::{Bytes, Extent, Place, commit};

/// Writes a manifest, which lacks its checksums, and its pieces, which lie end to end in the bytes that `data` makes
/// of their total length.
pub fn write_part<B: Bytes + 'static>(path: &Path, manifest: &[u8], data: impl FnOnce(u64) -> B) -> Result<()> {
    let mut manifest = Manifest::parse(manifest)?;
    let mut places = Vec::new();
    let mut total = 0;
    for piece in std::mem::take(&mut manifest.pieces) {
        let dtype = parse_dtype(manifest.tensors.get(&piece.tensor).map_or("", |declared| &declared.dtype))?;
        let len = checked_count(&piece.shape)? * dtype.size() as u64;
        places.push((piece, dtype, total, len));
        total += len;
    }
    let snapshot = Extent::whole("the snapshot", data(total), total);
    let mut pieces = Vec::new();
    for (piece, dtype, offset, len) in places {
        let tensor = Tensor::stored(&piece.tensor, snapshot.part(offset, len)?, dtype, &piece.shape)?;
        pieces.push((piece, tensor));
    }
    let last = manifest::manifest_name(manifest.rank, manifest.world);
    files::write(&Place::new(path)?, &write::part(manifest, pieces, Vec::new())?, &last)
}

/// Leaves a mark in the run folder, by which the other ranks can tell that they share it.
pub fn add_probe(run: &Path, name: &str) -> Result<()> {
    files::touch(&Place::new(run)?.join(name))
}

/// Whether this process sees that mark.
pub fn sees_probe(run: &Path, name: &str) -> Result<bool> {
    Ok(Place::new(run)?.join(name).is_file())
}

/// Removes that mark.
pub fn remove_probe(run: &Path, name: &str) -> Result<()> {
    files::remove(&Place::new(run)?, &[name.to_owned()])
}

/// The path, attempt and step of each save, and whether it has all its manifests; oldest first.
pub fn saves(run: &Path) -> Result<Vec<(String, u64, u64, bool)>> {
    let saves = unshard::saves(&Place::new(run)?)?.into_iter();
    Ok(saves.map(|save| (save.place.to_string(), save.id.attempt, save.id.step, save.is_finished)).collect())
}

/// Removes the saves that are behind `keep` complete ones, but for those named in `spared`. Returns what went wrong,
/// none of which spoils a save.
pub fn prune(run: &Path, keep: usize, spared: &[String]) -> Vec<String> {
    let saves = match Place::new(run).and_then(|run| unshard::saves(&run)) {
        Ok(saves) => saves,
        Err(error) => return vec![error.summary()],
    };
    // A copy, a link or a conversion is the user's, and neither counts nor goes.
    let is_ours = |place: &Place| {
        SaveId::parse(&place.name()).is_some() && !place.path().is_symlink() && !place.join(commit::MANIFEST).is_file()
    };
    let (mut kept, mut problems) = (HashSet::new(), Vec::new());
    for save in saves.iter().rev().filter(|save| is_ours(&save.place)) {
        let outcome = if kept.len() >= keep.max(1) {
            if spared.iter().any(|name| *name == save.place.name()) { Ok(()) } else { remove(&save.place) }
        } else if save.is_finished {
            // Several ranks' emergency saves of one step are one checkpoint's worth of safety.
            unshard::read(&save.place, &Reading::default()).map(|_| kept.extend([(save.id.attempt, save.id.step)]))
        } else {
            Ok(())
        };
        problems.extend(outcome.err().map(|error| error.summary()));
    }
    problems
}

fn remove(folder: &Place) -> Result<()> {
    let names = folder.list()?.into_iter().filter(|name| manifest::writer_of(name).is_some());
    let (manifests, data): (Vec<_>, Vec<_>) = names.partition(|name| manifest::manifest_of(name).is_some());
    // In this order, a crash leaves nothing that looks complete.
    files::remove(folder, &manifests)?;
    files::remove(folder, &data)?;
    files::remove_if_empty(folder);
    Ok(())
}
