//! Below stage 3, each master rounds to the weight in the model file. A sample of that costs a few small reads per
//! rank, and shows a shard of another run or step even where the counters cannot.

use std::collections::BTreeMap;

use super::model_file::ModelFile;
use super::partitions::Flat;
use super::shards::Shard;
use crate::checkpoint::{Checkpoint, Tensor};
use crate::formats::Reading;
use crate::{Error, Result, engine, parallel};

const SAMPLE: u64 = 256;

#[derive(Clone, Copy, Default)]
struct Tally {
    compared: usize,
    differing: usize,
}

impl Tally {
    fn mostly_differs(&self) -> bool {
        2 * self.differing > self.compared
    }
}

/// Compares the start of one partition.
fn sample(checkpoint: &Checkpoint, flat: &Flat, partition: usize) -> Result<Tally> {
    let owned = flat.owned_by(partition);
    let (start, end) = (owned.start, owned.end.min(owned.start + SAMPLE));
    let first = flat.params.partition_point(|(param, offset)| offset + param.count <= start);
    let mut tally = Tally::default();
    for (param, offset) in flat.params[first..].iter().take_while(|(_, offset)| *offset < end) {
        let weight = &checkpoint.weights[&param.name];
        let Some(master) =
            weight.master.as_ref().filter(|_| !weight.stored_is_derived && weight.stored.dtype().is_wide_float())
        else {
            continue;
        };
        let range = start.saturating_sub(*offset)..param.count.min(end - offset);
        // What cannot be read or cast is no evidence here. If it is needed, the copy will report it.
        let read = |tensor: &Tensor| engine::read(&param.name, tensor, range.clone()).unwrap_or_default();
        let (rounded, stored, size) =
            (read(&master.cast(weight.stored.dtype())), read(&weight.stored), weight.stored.dtype().size());
        for (a, b) in rounded.chunks(size).zip(stored.chunks(size)) {
            tally.compared += 1;
            tally.differing += usize::from(a != b);
        }
    }
    Ok(tally)
}

pub fn check(checkpoint: &mut Checkpoint, model: &ModelFile, flats: &[Flat], reading: &Reading) -> Result<()> {
    let partitions: Vec<_> =
        flats.iter().flat_map(|flat| (0..flat.ranks.len()).map(move |index| (flat, index))).collect();
    let tallies = parallel::try_map(&partitions, |&(flat, index)| sample(checkpoint, flat, index))?;
    let mut ranks: BTreeMap<usize, (&Shard, Vec<Tally>)> = BTreeMap::new();
    for ((flat, index), tally) in partitions.iter().zip(&tallies).filter(|(_, tally)| tally.compared > 0) {
        let (rank, shard) = flat.ranks[*index];
        ranks.entry(rank).or_insert((shard, Vec::new())).1.push(*tally);
    }
    let (differing, compared) = tallies.iter().fold((0, 0), |(d, c), tally| (d + tally.differing, c + tally.compared));
    if differing == 0 {
        return Ok(());
    }
    let found = format!("{differing} of {compared} sampled values differ");
    let foreign: Vec<&Shard> = ranks
        .values()
        .filter(|(_, tallies)| tallies.iter().all(Tally::mostly_differs))
        .map(|(shard, _)| *shard)
        .collect();
    let applied = model
        .get("global_steps")
        .as_u64()
        .map(|steps| steps.saturating_sub(model.get("skipped_steps").as_u64().unwrap_or(0)));
    let counters = applied.zip(flats[0].ranks[0].1.step).filter(|(applied, step)| *applied as f64 != *step);
    let error = match (foreign.first(), counters) {
        (Some(shard), _) if foreign.len() < ranks.len() => {
            Error::damaged("its masters do not match the model file, so it is from another run, step or rank")
                .at(&shard.place)
        }
        // Training code may change weights between the step and the save, so values alone do not condemn a file.
        (_, Some((applied, step))) if 50 * differing > compared && !reading.insists_on_masters => Error::damaged(
            format_args!("the model file is from another step ({applied}) than the optimizer shards ({step})"),
        )
        .at(&model.place)
        .hint("use another step, or choose a side with --weights master or --weights stored"),
        _ => {
            let name = model.place.name();
            checkpoint
                .warnings
                .push(format!("the masters do not round to the weights in {name} ({found}); the masters are used"));
            return Ok(());
        }
    };
    engine::check_checksums(
        checkpoint.weights.values().flat_map(|weight| weight.master.iter().chain([&weight.stored])),
    )?;
    Err(error.compare("masters that round to the stored weights", format_args!("that {found}")))
}
