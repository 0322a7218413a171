//! The Trainer finds its place in the data by counting steps, so that place holds only under the same global batch.

use crate::checkpoint::{Checkpoint, Plan, TrainerRun, Value};

/// Beyond any real batch; it bounds the search for divisors.
const LARGEST_BATCH: u64 = 1 << 32;

/// The samples in one step of the run, over all ranks, and whether that counts the accumulation.
fn global_batch(checkpoint: &Checkpoint) -> Option<(u64, bool)> {
    let TrainerRun { arguments, state, .. } = checkpoint.trainer.as_ref()?;
    let config = checkpoint.state.get("ds_config").unwrap_or(&Value::None);
    // The state's figure also covers DataParallel and `auto_find_batch_size`.
    let micro = state.get("train_batch_size").as_u64().or(arguments.get("per_device_train_batch_size").as_u64());
    let slices = config.get("tensor_parallel").get("autotp_size").as_u64().unwrap_or(1).max(1);
    let ranks = arguments.get("distributed_state").get("num_processes").as_u64().or(checkpoint.origin.world);
    let exact = product([micro, accumulation(arguments), ranks.map(|ranks| ranks / slices)])
        .or(config.get("train_batch_size").as_u64())
        .or(samples_per_step(checkpoint))
        .or(product([micro, accumulation(config), ranks]));
    // FSDP's sharded checkpoints have no arguments.
    let batch = exact.or(product([micro, Some(1), ranks]))?;
    (1..=LARGEST_BATCH).contains(&batch).then_some((batch, exact.is_some()))
}

/// `None` if a factor is not known, or the product is too large.
fn product(factors: [Option<u64>; 3]) -> Option<u64> {
    factors.into_iter().try_fold(1u64, |all, one| all.checked_mul(one?))
}

/// From the Trainer's arguments or DeepSpeed's config, which spell it alike.
fn accumulation(settings: &Value) -> Option<u64> {
    settings.get("gradient_accumulation_steps").as_u64()
}

/// From DeepSpeed's counters.
fn samples_per_step(checkpoint: &Checkpoint) -> Option<u64> {
    let samples = checkpoint.state.get("global_samples")?.as_u64()?;
    samples.checked_div(checkpoint.state.get("global_steps")?.as_u64()?)
}

/// Each micro-batch size and accumulation count that make `batch` on `world` ranks.
fn pairs(batch: u64, world: u64) -> Vec<(u64, u64)> {
    let each = if batch.is_multiple_of(world) { batch / world } else { 0 };
    let small = (1..=each.isqrt()).filter(|&micro| each.is_multiple_of(micro));
    let mut pairs: Vec<_> = small.flat_map(|micro| [(micro, each / micro), (each / micro, micro)]).collect();
    pairs.sort_unstable();
    pairs.dedup();
    pairs
}

fn how_to_keep(batch: u64, world: Option<u64>) -> String {
    let Some(world) = world else { return "so pass --world N to see the settings that keep it".to_owned() };
    let pairs: Vec<_> = pairs(batch, world).iter().map(|(micro, steps)| format!("{micro} x {steps}")).collect();
    if pairs.is_empty() {
        return format!("which cannot be split over {world} ranks");
    }
    format!(
        "so with a world size of {world} set the micro-batch and the accumulation (per_device_train_batch_size x \
         gradient_accumulation_steps) to {}; older releases of transformers take the micro-batch from \
         `train_batch_size` in trainer_state.json instead",
        pairs.join(" or ")
    )
}

/// `world` is the new job's, if that is known.
pub fn warn_of_data_position(checkpoint: &Checkpoint, world: Option<u64>, plan: &mut Plan) {
    if checkpoint.trainer.is_none() || world.is_some() && world == checkpoint.origin.world {
        return;
    }
    let advice = global_batch(checkpoint).map_or("the files do not say what it was".to_owned(), |(batch, is_whole)| {
        let doubt =
            if is_whole { "" } else { " if the run did not accumulate (else multiply the accumulation by the run's)" };
        format!("it was {batch}{doubt}, {}", how_to_keep(batch, world))
    });
    plan.warn(format_args!(
        "on a new world size the Trainer skips or repeats data unless the global batch stays the same; {advice}"
    ));
}

#[cfg(test)]
mod tests {
    use super::pairs;

    #[test]
    fn every_way_to_keep_the_batch_is_found() {
        assert_eq!(pairs(12, 3), [(1, 4), (2, 2), (4, 1)]);
        assert_eq!(pairs(4, 4), [(1, 1)]);
        assert_eq!(pairs(4, 3), []);
        assert_eq!(pairs(4, 8), []);
    }
}
