//! The shards of stage 3: every parameter is padded and split on its own, and a rank's shares lie back to back.

use super::buffers::{self, FlatGroup, Param, padded};
use super::settings::Settings;
use super::{Engine, list};
use crate::Result;
use crate::checkpoint::{Tensor, Value};

/// Each sub-group's group and parameters.
pub struct SubGroups<'a>(Vec<(usize, Vec<&'a Param<'a>>)>);

/// One rank's part of a tensor, and the padding that follows it.
pub fn share(tensor: &Tensor, rank: u64, world: u64) -> Result<(Tensor, u64)> {
    let (count, each) = (tensor.count(), tensor.count().div_ceil(world));
    let (start, end) = (count.min(rank * each), count.min((rank + 1) * each));
    Ok((tensor.window(start, &[end - start])?, each - (end - start)))
}

impl<'a> SubGroups<'a> {
    pub fn new(groups: &'a [FlatGroup<'a>], settings: &Settings) -> Self {
        let dtype = |param: &Param| (!settings.is_recast).then(|| param.weight.stored.dtype().torch_name());
        let mut sub_groups = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let mut params: Vec<&Param> = group.params.iter().collect();
            params.sort_by_key(|param| dtype(param));
            for alike in params.chunk_by(|a, b| dtype(a) == dtype(b)) {
                let mut size = 0;
                let closes = |param: &&Param| {
                    size += param.count().div_ceil(settings.world);
                    (size >= settings.sub_group_size).then(|| size = 0).is_some()
                };
                sub_groups.extend(alike.split_inclusive(closes).map(|params| (index, params.to_vec())));
            }
        }
        Self(sub_groups)
    }

    pub fn param_shapes(&self) -> Value {
        let shape = |param: &&Param<'a>| (param.name, Value::size(param.weight.stored.shape()));
        list(self.0.iter().map(|(_, params)| Value::dict(params.iter().map(shape))))
    }

    /// The `optimizer_state_dict` of one rank.
    pub fn shard(&self, engine: &Engine, rank: u64) -> Result<Value> {
        let world = engine.settings.world;
        let flat = |(group, params): &(usize, Vec<&Param>)| {
            let column = |index: usize| {
                padded(params.iter().map(|p| share(&p.columns[index], rank, world)).collect::<Result<Vec<_>>>()?)
            };
            Ok((*group, (0..params[0].columns.len()).map(column).collect::<Result<Vec<_>>>()?))
        };
        let flats: Vec<_> = self.0.iter().map(flat).collect::<Result<_>>()?;
        Ok(Value::dict(engine.shard_fields().into_iter().chain([
            ("partition_count", world.into()),
            ("optimizer_state_dict", buffers::state_dict(&engine.groups, &flats)),
            ("fp32_flat_groups", list(flats.iter().map(|(_, columns)| columns[0].clone()))),
        ])))
    }
}
