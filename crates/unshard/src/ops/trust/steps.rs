//! A file of another save, told by the optimizer's step counters. DCP records no step, but it spreads each
//! parameter's counter over the ranks' files.

use std::collections::{BTreeMap, HashSet};

use super::values::files_of;
use crate::checkpoint::Checkpoint;
use crate::formats::scalar;
use crate::{Error, Result, parallel};

/// The files whose counters all agree with each other and not with those of the other files. A parameter that got
/// no gradient for a while has a lower count by right, so one layer's counters are no evidence.
pub fn files_of_other_steps(checkpoint: &Checkpoint) -> Result<Vec<Error>> {
    let state = checkpoint.optimizer.iter().flat_map(|optimizer| &optimizer.state);
    let mut seen = HashSet::new();
    let counters = state.filter_map(|(name, slots)| Some((name, slots.get("step")?)));
    let counters: Vec<_> = counters
        .filter(|(_, step)| step.as_tensor().is_some_and(|step| step.count() == 1 && seen.insert(step.address())))
        .filter(|_| checkpoint.origin.files.len() > 1)
        .collect();
    let read = parallel::try_map(&counters, |(_, step)| {
        // A counter that cannot be read is reported by whatever needs it.
        let number = scalar(step).ok().flatten();
        Ok(number.and_then(|number| Some((files_of(step.as_tensor()?, 0, 0).pop()?, number as u64))))
    })?;
    let mut files: BTreeMap<String, (u64, HashSet<&str>)> = BTreeMap::new();
    for ((name, _), (file, step)) in counters.iter().zip(read).filter_map(|(counter, read)| Some((counter, read?))) {
        let (first, layers) = files.entry(file).or_insert((step, HashSet::new()));
        if *first != step {
            return Ok(Vec::new());
        }
        layers.insert(name.rsplit_once('.').map_or(name, |(layer, _)| layer));
    }
    let mut votes: BTreeMap<u64, (usize, &String)> = BTreeMap::new();
    files.iter().for_each(|(file, (step, layers))| votes.entry(*step).or_insert((0, file)).0 += layers.len());
    let most = votes.iter().max_by_key(|(step, (count, _))| (Some(**step) == checkpoint.step, *count));
    let Some((usual, (2.., example))) = most else { return Ok(Vec::new()) };
    let odd = files.iter().filter(|(_, (step, layers))| step != usual && layers.len() > 1);
    let error = |(file, (step, _)): (&String, &(u64, _))| {
        Error::damaged("the file is from another step")
            .at(file)
            .compare(format_args!("optimizer step {usual}, as in {example}"), format_args!("step {step}"))
            .hint("files of two saves are mixed, as a job that dies while saving over a folder leaves them")
    };
    Ok(odd.map(error).collect())
}
