//! Universal checkpoints: the source's model files, and a folder under `zero/` for each trained parameter.

use indexmap::IndexMap;

use super::files::TagFolder;
use super::model_file::ModelFile;
use super::{experts, set_master};
use crate::checkpoint::{Checkpoint, Dims, Group, Optimizer, Slots, Tensor, Value};
use crate::containers::torch::TorchFile;
use crate::storage::Place;
use crate::{Error, Result, parallel};

const MASTER: &str = "fp32";

pub fn add(checkpoint: &mut Checkpoint, tag: &TagFolder, models: &[ModelFile]) -> Result<()> {
    let zero = tag.place.join("zero");
    let state_place = zero.join("optimizer_state.pt");
    let state = TorchFile::open(state_place.open()?)?.value()?;
    let stage3 = state.get("optimizer_state_dict").get("optimizer_state_dict");
    let stage3 = if stage3.is_none() { state.get("optimizer_state_dict") } else { stage3 };
    let groups =
        if state.get("param_groups").is_none() { stage3.get("param_groups") } else { state.get("param_groups") };
    let groups = groups.require("param_groups", "a list", Value::as_items).map_err(|error| error.at(&state_place))?;

    // Frozen weights, buffers and second names can have a folder too, with a lossy copy of the model file's value.
    let mut trained: IndexMap<String, (usize, Dims)> = IndexMap::new();
    for model in models {
        let unnamed = || super::model_file::unsupported("the universal layout and no `param_shapes`").at(&model.place);
        for (flat, params) in model.trained()?.ok_or_else(unnamed)?.into_iter().enumerate() {
            let lists_it =
                |group: &Value| group.get("params").items().iter().any(|number| number.as_u64() == Some(flat as u64));
            let group = if model.is_stage3() {
                stage3.get("param_groups").items().iter().position(lists_it).unwrap_or(0)
            } else {
                flat
            };
            trained.extend(params.into_iter().map(|param| (param.name, (group, param.shape))));
        }
    }
    if let Some(name) =
        checkpoint.weights.keys().find(|name| experts::split_name(name).is_some() && !trained.contains_key(*name))
    {
        return Err(super::model_file::unsupported("the universal layout and expert parallelism")
            .about(name)
            .at(&zero));
    }
    let names: Vec<&String> = trained.keys().collect();
    let folders = parallel::try_map(&names, |name| read_folder(&zero, name))?;

    let options = |index: usize| groups.get(index).unwrap_or(&Value::None).without(&["params"]);
    let count = trained.values().map(|(group, _)| group + 1).max().unwrap_or(0);
    let groups = (0..count).map(|index| Group { options: options(index), params: Vec::new() }).collect();
    let mut optimizer = Optimizer { groups, ..Optimizer::default() };
    let shared_step = stage3.get("state").as_entries().and_then(<[_]>::first).map(|(_, state)| state.get("step"));
    for ((name, (group, shape)), (mut slots, files)) in trained.iter().zip(folders) {
        // From stage 3 the tensors are flat; from the others they have their shape, joined over tensor-parallel ranks.
        let shaped = |tensor: &Tensor| match tensor.shape() {
            [count] if *count == shape.iter().product::<u64>() => tensor.window(0, shape),
            _ => Ok(tensor.clone()),
        };
        let master = slots.shift_remove(MASTER).unwrap_or_default();
        let master =
            master.require(MASTER, "a tensor", Value::as_tensor).map_err(|error| error.about(name).at(&zero))?;
        set_master(&mut checkpoint.weights, name, shaped(master)?).map_err(|error| error.at(&zero))?;
        if let Some(step) = shared_step.filter(|step| !step.is_none() && !slots.contains_key("step")) {
            slots.insert("step".into(), step.clone());
        }
        optimizer.add(*group, name, &slots, shaped)?;
        checkpoint.origin.files.extend(files);
    }
    // The folders of one optimizer have the same files, so an odd one has lost some.
    let most = optimizer.state.values().max_by_key(|slots| slots.len());
    for (name, slots) in &optimizer.state {
        if let Some(lost) = most.into_iter().flat_map(Slots::keys).find(|slot| !slots.contains_key(*slot)) {
            let error = Error::incomplete("the file is missing").at(zero.join(name).join(&format!("{lost}.pt")));
            checkpoint.optimizer_withheld =
                Some(error.hint("run the conversion to universal again, or pass --no-optimizer"));
        }
    }
    checkpoint.optimizer = Some(optimizer);
    checkpoint.origin.files.push(state_place);
    checkpoint.origin.zero_stage = models[0].configured_stage();
    Ok(())
}

fn read_folder(zero: &Place, name: &str) -> Result<(Slots, Vec<Place>)> {
    let folder = zero.join_untrusted(name)?;
    let master = folder.join("fp32.pt");
    if !master.is_file() {
        return Err(Error::incomplete("the master of a trained parameter is missing")
            .at(master)
            .hint("run the conversion to universal again"));
    }
    let (mut slots, mut files) = (Slots::new(), Vec::new());
    for file_name in folder.list()? {
        let Some(slot) = file_name.strip_suffix(".pt") else { continue };
        let place = folder.join(&file_name);
        let value = TorchFile::open(place.open()?)?.value()?;
        slots.insert(slot.to_owned(), if value.as_entries().is_some() { value.get("param").clone() } else { value });
        files.push(place);
    }
    Ok((slots, files))
}
