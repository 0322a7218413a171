//! Mixture of experts. Expert files use global numbers, but the optimizer's files count from 0 on every
//! expert-parallel rank, so the same name there means another expert on another rank.

use super::files::{Member, TagFolder};
use super::model_file::{ModelFile, open_member, unsupported};
use super::partitions::Flat;
use super::shards::{Shard, Shards};
use crate::checkpoint::{Checkpoint, Value};
use crate::formats::GATHER_HINT;
use crate::{Error, Result, parallel};

const MARKER: &str = "deepspeed_moe.experts.deepspeed_experts.";

/// An expert's parameter name: what precedes the number, the number, and what follows it.
pub fn split_name(name: &str) -> Option<(&str, u64, &str)> {
    let (layer, rest) = name.split_at(name.find(MARKER)? + MARKER.len());
    let (number, rest) = rest.split_once('.')?;
    Some((layer, number.parse().ok()?, rest))
}

/// How many experts the layer with this name prefix has, on all ranks together.
pub fn count_in(checkpoint: &Checkpoint, layer: &str) -> u64 {
    let experts = checkpoint.weights.keys().filter(|name| name.starts_with(layer)).filter_map(|name| split_name(name));
    experts.map(|(_, number, _)| number.saturating_add(1)).max().unwrap_or(0)
}

pub fn add_stored(checkpoint: &mut Checkpoint, tag: &TagFolder, model: &ModelFile) -> Result<()> {
    let Some(counts) = model.get("num_experts").as_dims() else {
        return Err(unsupported("the first layout of expert files").at(&model.place));
    };
    let mut files = Vec::new();
    for (layer, expert) in (0..).zip(counts).flat_map(|(layer, count)| (0..count).map(move |expert| (layer, expert))) {
        let member = Member::Expert { slice: model.slice, layer, expert };
        let Some(place) = tag.members.get(&member) else {
            let name = format!("layer_{layer}_expert_{expert}_mp_rank_{:02}_model_states.pt", model.slice);
            let error = Error::incomplete(format_args!("the file of expert {expert} of MoE layer {layer} is missing"));
            return Err(error.at(tag.place.join(&name)).hint(GATHER_HINT));
        };
        files.push((place, member));
    }
    for state_dict in parallel::try_map(&files, |&(place, member)| open_member(place, member)?.value())? {
        checkpoint.add_state_dict("", &state_dict);
    }
    Ok(())
}

/// For each expert-parallel rank, the ranks that partition its part of `group`. A dense group has one such list.
pub fn holders(shards: &Shards, group: usize) -> Result<Vec<Vec<(usize, &Shard)>>> {
    let (first, world) = (&shards.ranks[0], shards.ranks.len());
    let sharing = first.partition_count(group).map_or(world, |count| count as usize);
    if sharing == 0 || !world.is_multiple_of(sharing) {
        let error =
            Error::damaged(format_args!("the `partition_count` of group {group} is impossible")).at(&first.place);
        return Err(error.compare(format_args!("a divisor of {world}"), sharing));
    }
    let expert_ranks = world / sharing;
    let data_first = matches!(shards.config.get("use_data_before_expert_parallelism"), Value::Bool(true));
    let rank =
        |expert_rank, part| if data_first { expert_rank * sharing + part } else { part * expert_ranks + expert_rank };
    let holders = |expert_rank| {
        (0..sharing).map(|part| rank(expert_rank, part)).map(|rank| (rank, &shards.ranks[rank])).collect()
    };
    Ok((0..expert_ranks).map(holders).collect())
}

/// Turns the local expert numbers in `flat`'s names into global ones.
pub fn number_globally(
    checkpoint: &Checkpoint,
    flat: &mut Flat,
    expert_rank: usize,
    expert_ranks: usize,
) -> Result<()> {
    let mut last_layer = (String::new(), 0);
    for (param, _) in flat.params.iter_mut().filter(|_| expert_ranks > 1) {
        let Some((layer, local, rest)) = split_name(&param.name) else {
            return Err(unsupported("experts other than those of `deepspeed.moe`")
                .about(&param.name)
                .at(&flat.ranks[0].1.place));
        };
        if last_layer.0 != layer {
            last_layer = (layer.to_owned(), count_in(checkpoint, layer) / expert_ranks as u64);
        }
        if local >= last_layer.1 {
            let error = Error::damaged("the shard has an expert that the expert files lack").about(&param.name);
            return Err(error.at(&flat.ranks[0].1.place));
        }
        param.name = format!("{layer}{}.{rest}", expert_rank as u64 * last_layer.1 + local);
    }
    Ok(())
}
