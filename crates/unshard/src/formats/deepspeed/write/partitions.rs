//! The shards of stages 1 and 2: each group's flat buffer, padded and cut into equal partitions.

use super::super::round_robin;
use super::buffers::{self, FlatGroup, Param, padded};
use super::experts::{self, Layers};
use super::settings::Settings;
use super::{Engine, list};
use crate::Result;
use crate::checkpoint::{Tensor, Value};

/// One group's buffer on the ranks that share it.
struct Flat {
    /// In flattening order, under the names that those ranks use.
    shapes: Value,
    /// After each parameter.
    gaps: Vec<u64>,
    /// Each parameter's name, offset and count as DeepSpeed records them: for the order before any round robin.
    mapped: Vec<(String, u64, u64)>,
    len: u64,
    partition_len: u64,
    columns: Vec<Tensor>,
}

impl Flat {
    fn new(params: &[&Param], name: impl Fn(&Param) -> String, ranks: u64, settings: &Settings) -> Result<Self> {
        let turns = if settings.is_round_robin { ranks as usize } else { 1 };
        let ordered: Vec<&Param> = round_robin(params.len(), turns).map(|index| params[index]).collect();
        let alignment = if settings.is_aligned { 16 / settings.dtype.size() as u64 } else { 1 };
        let mut gaps: Vec<u64> = ordered.iter().map(|p| p.count().next_multiple_of(alignment) - p.count()).collect();
        gaps[ordered.len() - 1] = 0;
        let len = ordered.iter().map(|param| param.count()).chain(gaps.iter().copied()).sum::<u64>();
        let partition_len = 2 * len.div_ceil(2 * ranks);

        let mut paddings = gaps.clone();
        paddings[ordered.len() - 1] = partition_len * ranks - len;
        let column = |index: usize| padded(ordered.iter().map(|p| p.columns[index].clone()).zip(paddings.clone()));
        let mut end = 0;
        let place = |(param, gap): (&&Param, &u64)| {
            end += param.count() + gap;
            (name(param), end - param.count() - gap, param.count())
        };
        Ok(Self {
            shapes: Value::dict(ordered.iter().map(|p| (Value::from(&*name(p)), Value::size(p.weight.stored.shape())))),
            mapped: if settings.is_aligned { &ordered } else { params }.iter().zip(&gaps).map(place).collect(),
            columns: (0..params[0].columns.len()).map(column).collect::<Result<_>>()?,
            gaps,
            len,
            partition_len,
        })
    }

    /// How much of a partition is not padding.
    fn real_len(&self, partition: u64) -> u64 {
        self.len.saturating_sub(partition * self.partition_len).min(self.partition_len)
    }

    /// The master comes without its padding, as DeepSpeed saves it.
    fn columns_of(&self, partition: u64) -> Result<Vec<Tensor>> {
        let len = |index| if index == 0 { self.real_len(partition) } else { self.partition_len };
        let cut = |(index, column): (usize, &Tensor)| column.window(partition * self.partition_len, &[len(index)]);
        self.columns.iter().enumerate().map(cut).collect()
    }

    fn mapping(&self, partition: u64) -> Value {
        let (first, end) = (partition * self.partition_len, (partition + 1) * self.partition_len);
        Value::dict(self.mapped.iter().filter_map(|(name, offset, count)| {
            let (start, stop) = (first.max(*offset), end.min(offset + count));
            let numel = stop.checked_sub(start).filter(|&numel| numel > 0)?;
            let fields = Value::dict([("numel", numel.into()), ("start", (start - first).into())]);
            Some((&**name, Value::instance("deepspeed.utils.tensor_fragment", "fragment_address", fields)))
        }))
    }
}

/// By group, the buffer of each expert-parallel rank. A dense group has one.
pub struct Partitions(Vec<Vec<Flat>>);

impl Partitions {
    pub fn new(groups: &[FlatGroup], layers: &Layers, settings: &Settings) -> Result<Self> {
        let flats = |group: &FlatGroup| {
            let ranks = experts::ranks_of(&group.options).unwrap_or(1);
            let local = |param: &Param| layers.locate(param.name, ranks).1;
            (0..ranks)
                .map(|rank| Flat::new(&layers.share(group, rank), local, settings.world / ranks, settings))
                .collect()
        };
        groups.iter().map(flats).collect::<Result<_>>().map(Self)
    }

    pub fn param_shapes(&self) -> Value {
        list(self.0.iter().map(|flats| flats[0].shapes.clone()))
    }

    /// The `optimizer_state_dict` of one rank.
    pub fn shard(&self, engine: &Engine, rank: u64) -> Result<Value> {
        let settings = engine.settings;
        let sharing = |flats: &Vec<Flat>| settings.world / flats.len() as u64;
        let own: Vec<(&Flat, u64)> = (self.0.iter())
            .map(|flats| match (settings.puts_data_before_experts(), flats.len() as u64) {
                (true, _) => (&flats[(rank / sharing(flats)) as usize], rank % sharing(flats)),
                (false, ranks) => (&flats[(rank % ranks) as usize], rank / ranks),
            })
            .collect();
        let columns =
            own.iter().enumerate().map(|(group, (flat, partition))| Ok((group, flat.columns_of(*partition)?)));
        let columns: Vec<_> = columns.collect::<Result<_>>()?;
        let each = |value: &dyn Fn(&Flat, u64) -> Value| list(own.iter().map(|(flat, index)| value(flat, *index)));
        Ok(Value::dict(engine.shard_fields().into_iter().chain([
            ("base_optimizer_state", buffers::state_dict(&engine.groups, &columns)),
            ("single_partition_of_fp32_groups", list(columns.iter().map(|(_, columns)| columns[0].clone()))),
            ("group_paddings", each(&|flat, index| (flat.partition_len - flat.real_len(index)).into())),
            ("param_alignment_paddings", each(&|flat, _| list(flat.gaps.iter().copied()))),
            ("partition_count", list(self.0.iter().map(sharing))),
            ("ds_version", engine.version()),
            ("param_slice_mappings", each(&Flat::mapping)),
        ])))
    }
}
