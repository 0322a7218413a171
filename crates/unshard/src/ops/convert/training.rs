//! For the targets that training goes on from: gives the weights the names that the job's live model has.

use super::names;
use crate::Result;
use crate::checkpoint::{Checkpoint, Dialect};
use crate::models::{ties, wrappers};
use crate::ops::open::Opened;
use crate::ops::options::{ConvertOptions, Names, Target, TrainerLayout};
use crate::storage::Place;
use crate::training::trained::Trained;
use crate::training::{groups, roles, trainer_groups};
use crate::transforms::{live, publish};

/// Chooses the spelling, restores the tied names that saving left out, and applies `--trained`.
pub fn name_as_in_the_job(opened: &mut Opened, target: Target, options: &ConvertOptions) -> Result<()> {
    let checkpoint = &mut opened.checkpoint;
    if let Some([old, new]) = &opened.unwrapped {
        let warning = format!("`{old}` is now `{new}`; if the new job's own names have it so, pass --keep-prefixes");
        checkpoint.warnings.push(warning);
    }
    let file = options.trained.as_deref().map(Place::new).transpose()?;
    let trained = file.as_ref().map(|file| read_trained(checkpoint, file, options.read.keep_prefixes)).transpose()?;
    let was_megatrons = checkpoint.dialect == Dialect::Megatron;
    match options.names {
        Some(names) => publish::insist_on(checkpoint, names)?,
        None if names::leaves_torchtitan(checkpoint, target, options) => {
            publish::translate(checkpoint, Names::Live)?;
            publish::warn_of_unmapped_names(checkpoint);
        }
        None => names::for_training(checkpoint, target, trained.as_ref())?,
    }
    if target == Target::Trainer && checkpoint.dialect == Dialect::Megatron && options.names.is_none() {
        let warning =
            "the weights keep Megatron's names; if the job's model is one of transformers', pass --names live";
        checkpoint.warnings.push(warning.to_owned());
    }
    if (was_megatrons || checkpoint.origin.torchtitan.is_some()) && Names::of(checkpoint) == Some(Names::Live) {
        groups::join_those_of_experts(checkpoint);
        if !matches!(target, Target::Dcp | Target::Unshard | Target::Torchtitan | Target::MegatronDist) {
            live::drop_predicting_layers(checkpoint)?;
        }
        live::order_as_the_model(checkpoint, trained.is_some())?;
    }
    // These two leave a tied head out, as the source did.
    let is_plain_trainer = target == Target::Trainer && matches!(options.layout, None | Some(TrainerLayout::Plain));
    if !is_plain_trainer && target != Target::Unshard {
        ties::restore_saved_head(checkpoint)?;
    }
    let is_live = Names::of(checkpoint) == Some(Names::Live);
    if is_live {
        live::mark_buffers(checkpoint)?;
    }
    if let Some((trained, file)) = trained.zip(file) {
        let decays = checkpoint.trainer.is_some().then_some(trainer_groups::decays as _);
        trained.apply(checkpoint, decays).map_err(|error| error.at(file))?;
    } else if is_live && !is_plain_trainer && options.optimizer != Some(false) {
        live::name_optimizer(checkpoint)?;
    }
    // The optimizer may have got the weights' names only now.
    trainer_groups::mark_trained(checkpoint);
    roles::infer_from_sharding(checkpoint);
    Ok(())
}

fn read_trained(checkpoint: &Checkpoint, file: &Place, keeps_prefixes: bool) -> Result<Trained> {
    let has_ddp_prefix = wrappers::has_ddp_prefix(checkpoint);
    Ok(Trained::parse(&file.read_text()?, |name| wrappers::as_read(name, keeps_prefixes, has_ddp_prefix)))
}
