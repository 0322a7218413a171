//! `HuggingFaceStorageWriter(save_distributed=True)`: safetensors files whose tensors are pieces, with no index.
//! Whole shapes are not stored, so a missing last rank cannot be told from a smaller model.

use indexmap::IndexMap;

use super::Saved;
use crate::checkpoint::{Dims, Tensor, Value};
use crate::containers::{json, safetensors};
use crate::error::missing_ranks;
use crate::formats::{GATHER_HINT, Listing, numbers_in};
use crate::{Error, Result, parallel};

pub fn rank_of(name: &str) -> Option<u64> {
    numbers_in(name, "shard-#-model-#-of-#.safetensors").and_then(|[number, _, _]| number.checked_sub(1))
}

pub fn read(listing: &Listing) -> Result<Saved> {
    let ranks = listing.keys().filter_map(|name| rank_of(name));
    let world = ranks.clone().max().map(|last| last + 1);
    let files: Vec<_> =
        listing.iter().filter(|(name, _)| rank_of(name).is_some()).map(|(_, place)| place.clone()).collect();
    let mut tiles: IndexMap<String, Vec<(Dims, Tensor)>> = IndexMap::new();
    for (place, file) in files.iter().zip(parallel::try_map(&files, |place| safetensors::read(&place.open()?))?) {
        let offsets = json::parse(file.metadata.get("DCP_SHARDING_INFO").map_or("{}", |text| text))
            .map_err(|error| error.at(place))?;
        let offsets: IndexMap<&str, &Value> = offsets.named().collect();
        for (name, tensor) in file.tensors {
            let start = offsets.get(&*name).map_or(&Value::None, |info| info.get("saved_offsets"));
            let start = start
                .require("saved_offsets", "a position", Value::as_dims)
                .map_err(|error| error.about(&name).at(place))?;
            tiles.entry(name).or_default().push((start, tensor));
        }
    }
    if let Some(missing) = missing_ranks(ranks, world.unwrap_or(0)) {
        return Err(Error::incomplete(format_args!("the shard file of {missing} is missing")).hint(GATHER_HINT));
    }
    let join = |(name, tiles): (String, Vec<(Dims, Tensor)>)| {
        let end = |dim: usize| {
            let ends = tiles.iter().filter_map(|(start, tile)| start.get(dim)?.checked_add(*tile.shape().get(dim)?));
            ends.max().unwrap_or(0)
        };
        let shape: Dims = (0..tiles[0].1.shape().len()).map(end).collect();
        let whole = Tensor::tiled(tiles[0].1.dtype(), &shape, tiles).map_err(|error| error.about(&name))?;
        Ok((Value::from(&*name), whole.into()))
    };
    Ok(Saved { value: Value::Dict(tiles.into_iter().map(join).collect::<Result<_>>()?), files, world })
}
