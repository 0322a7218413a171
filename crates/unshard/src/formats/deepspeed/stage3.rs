//! Stage 3. Every parameter is padded and split evenly on its own, and a rank's flat buffer holds its shares of a
//! sub-group's parameters back to back.

use std::sync::Arc;

use indexmap::IndexMap;

use super::files::{Member, TagFolder};
use super::model_file::{ModelFile, Parameter, open_member, parameters, unsupported};
use super::set_master;
use super::shards::{Shard, Shards, unsplittable_slot};
use crate::checkpoint::{Checkpoint, Dtype, Optimizer, Role, Slots, Span, Tensor, Value, Weight};
use crate::error::missing_ranks;
use crate::formats::GATHER_HINT;
use crate::{Error, Result, parallel};

/// Checks every rank's model file, and joins the frozen parameters, whose shares are in those files.
pub fn add_frozen(checkpoint: &mut Checkpoint, tag: &TagFolder, model: &ModelFile) -> Result<()> {
    let frozen = match model.get("frozen_param_shapes") {
        Value::None => Vec::new(),
        shapes => parameters(shapes).map_err(|error| error.at(&model.place))?,
    };
    let member = |rank| Member::RankModel { slice: model.slice, rank };
    let present = tag.members.range(member(0)..=member(u64::MAX));
    let present =
        present.filter_map(|(member, _)| if let Member::RankModel { rank, .. } = member { Some(*rank) } else { None });
    let world = model.data_parallel_size().unwrap_or(1).max(1);
    if let Some(missing) = missing_ranks(present.clone(), world) {
        return Err(Error::incomplete(format_args!("the model file of {missing} is missing"))
            .at(&tag.place)
            .compare(
                format_args!("{world} files zero_pp_rank_*_mp_rank_{:02}_model_states.pt", model.slice),
                present.count(),
            )
            .hint(GATHER_HINT));
    }
    let ranks = parallel::try_map(&(0..world).collect::<Vec<_>>(), |&rank| {
        let place = &tag.members[&member(rank)];
        let fields =
            open_member(place, member(rank))?.fields(|key| matches!(key, "global_steps" | "frozen_param_fragments"))?;
        model.check_same_step(&fields, place)?;
        let fragments: IndexMap<&str, &Value> = fields.get("frozen_param_fragments").named().collect();
        let share = |param: &Parameter| {
            let (fragment, share) = (fragments.get(&*param.name).unwrap_or(&&Value::None), param.count.div_ceil(world));
            match fragment.as_tensor() {
                Some(tensor) if tensor.count() == share => Ok((tensor.dtype(), tensor.span())),
                _ => Err(Error::damaged("this rank's share of a frozen parameter does not fit its shape")
                    .about(&param.name)
                    .at(place)
                    .compare(format_args!("{share} elements"), fragment)),
            }
        };
        frozen.iter().map(share).collect::<Result<Vec<_>>>()
    })?;
    for (index, Parameter { name, shape, .. }) in frozen.iter().enumerate() {
        let dtype = ranks[0][index].0;
        let ran_in = checkpoint.weights.get(name).map_or(dtype, |placeholder| placeholder.stored.dtype());
        if dtype == Dtype::I8 && ran_in.is_float() {
            return Err(
                unsupported("ZeRO++ weights that were quantized and saved without their scales").at(&model.place)
            );
        }
        if ranks.iter().any(|shares| shares[index].0 != dtype) {
            return Err(Error::damaged("the ranks' shares differ in dtype").about(name).at(&tag.place));
        }
        let shares: Arc<[Span]> = ranks.iter().map(|shares| shares[index].1.clone()).collect();
        checkpoint.weights.insert(name.clone(), Weight::new(Tensor::striped(dtype, shape, &shares, 0)?, Role::Frozen));
    }
    Ok(())
}

/// One flat buffer of every rank.
struct Buffer {
    dtype: Dtype,
    ranks: Arc<[Span]>,
}

impl Buffer {
    /// Fails with the shard whose tensor is not `len` elements of the first one's dtype.
    fn gather<'a>(
        shards: &'a Shards,
        len: u64,
        find: impl Fn(&'a Shard) -> Option<&'a Tensor>,
    ) -> Result<Self, &'a Shard> {
        let dtype = find(&shards.ranks[0]).ok_or(&shards.ranks[0])?.dtype();
        let fits =
            |tensor: &&Tensor| tensor.count() == len && tensor.dtype() == dtype && tensor.opaque_kind().is_none();
        let spans = shards.ranks.iter().map(|shard| find(shard).filter(fits).map(Tensor::span).ok_or(shard));
        Ok(Self { dtype, ranks: spans.collect::<Result<_, _>>()? })
    }
}

pub fn add_trained(checkpoint: &mut Checkpoint, model: &ModelFile, shards: &Shards) -> Result<()> {
    let (first, world) = (&shards.ranks[0], shards.ranks.len() as u64);
    let sub_groups = model.trained()?.ok_or_else(|| unsupported("stage 3 and no `param_shapes`").at(&model.place))?;
    if sub_groups.len() != first.flat_count() {
        let error = Error::damaged("the shard and the model file are from different runs").at(&first.place);
        return Err(error.compare(format_args!("{} sub-groups", sub_groups.len()), first.flat_count()));
    }
    let mut optimizer = Optimizer { groups: shards.empty_groups(first.groups().len().max(1)), ..Optimizer::default() };
    for (flat, params) in sub_groups.iter().enumerate() {
        let len = params.iter().fold(0u64, |len, param| len.saturating_add(param.count.div_ceil(world)));
        let masters = Buffer::gather(shards, len, |shard| shard.master(flat).ok()).or_else(|shard| {
            Err(Error::damaged(format_args!("the partition of sub-group {flat} does not fit the model file's shapes"))
                .at(&shard.place)
                .compare(format_args!("{len} elements"), shard.master(flat)?.count())
                .hint("the files are from different runs"))
        })?;
        let mut buffers = IndexMap::new();
        for (slot, value) in
            first.state(flat).named().filter(|(_, value)| value.as_tensor().is_some_and(|t| !t.shape().is_empty()))
        {
            match Buffer::gather(shards, len, |shard| shard.state(flat).get(slot).as_tensor()) {
                Ok(buffer) => drop(buffers.insert(slot, buffer)),
                Err(shard) => drop(checkpoint.optimizer_withheld.get_or_insert(unsplittable_slot(shard, slot, value))),
            }
        }
        let lists_it =
            |group: &Value| group.get("params").items().iter().any(|number| number.as_u64() == Some(flat as u64));
        let group = first.groups().iter().position(lists_it).unwrap_or(0);
        let mut offset = 0;
        for Parameter { name, shape, count } in params {
            let cut = |buffer: &Buffer| Tensor::striped(buffer.dtype, shape, &buffer.ranks, offset);
            set_master(&mut checkpoint.weights, name, cut(&masters)?).map_err(|error| error.at(&model.place))?;
            let slot = |(slot, value): (&str, &Value)| {
                Ok((
                    slot.to_owned(),
                    buffers.get(slot).map(cut).transpose()?.map_or_else(|| value.clone(), Value::Tensor),
                ))
            };
            optimizer.add(group, name, &first.state(flat).named().map(slot).collect::<Result<Slots>>()?, |cut| {
                Ok(cut.clone())
            })?;
            offset += count.div_ceil(world);
        }
    }
    // The model files hold no weights to compare with, and an optimizer can have been reset on purpose.
    let steps = model.get("global_steps").as_u64().zip(first.step);
    let skipped = model.get("skipped_steps").as_u64().unwrap_or(0);
    if let Some((steps, taken)) = steps
        .filter(|(steps, taken)| !(steps.saturating_sub(skipped)..=steps.saturating_add(1)).contains(&(*taken as u64)))
    {
        checkpoint.warnings.push(format!(
            "the model files say step {steps}, but the shards' optimizer has taken {taken}; unless it was reset, the weights are from another step"
        ));
    }
    checkpoint.optimizer = Some(optimizer);
    undo_sorting_by_dtype(checkpoint);
    Ok(())
}

/// Stage 3 sorts a group whose parameters differ in dtype, and every other loader has them in the optimizer's order.
/// That is the model's, if the parameters of each dtype follow it.
pub fn undo_sorting_by_dtype(checkpoint: &mut Checkpoint) {
    let Checkpoint { weights, optimizer: Some(optimizer), warnings, .. } = checkpoint else { return };
    let dtype = |name: &String| weights.get(name).map(|weight| weight.stored.dtype());
    for (index, group) in optimizer.groups.iter_mut().enumerate() {
        let runs: Vec<&[String]> = group.params.chunk_by(|a, b| dtype(a) == dtype(b)).collect();
        if runs.len() < 2 || runs.iter().skip(1).any(|run| dtype(&run[0]) == dtype(&runs[0][0])) {
            continue;
        }
        if runs.iter().all(|run| run.is_sorted_by_key(|name| weights.get_index_of(name))) {
            group.params.sort_by_key(|name| weights.get_index_of(name));
        } else {
            warnings.push(format!(
                "stage 3 sorted group {index} by dtype and lost its order; to resume in another way, pass --trained"
            ));
        }
    }
}
