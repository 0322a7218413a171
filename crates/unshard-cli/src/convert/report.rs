//! A conversion's summary, for people.

use std::time::Duration;

use unshard::{Summary, Target};

use crate::lines::{Lines, plural};
use crate::sizes;

pub fn summary(summary: &Summary, elapsed: Duration) -> Vec<String> {
    let mut lines = Lines::default();
    let files: Vec<_> = summary.files.iter().filter(|file| file.name != ".unshard.json").collect();
    let written = format!("{}: {}, {}", summary.destination, plural(files.len(), "file"), sizes::bytes(summary.bytes));
    if summary.dry_run {
        lines.field("Would write", written);
        for file in files {
            lines.field("", format!("{:>8}  {}", sizes::bytes(file.bytes), file.name));
        }
    } else if !summary.committed {
        let share = sizes::bytes(summary.bytes_written);
        lines.field("Share", format!("{share} of {written} in {:.2} s", elapsed.as_secs_f64()));
    } else {
        lines.field("Wrote", format!("{written} in {:.2} s", elapsed.as_secs_f64()));
    }
    if summary.averaged.is_empty() {
        lines.source(&summary.source);
    }
    for (index, one) in summary.averaged.iter().enumerate() {
        let label = if index == 0 { "Average of" } else { "" };
        lines.field(label, format!("{:.4} x {} ({})", one.ratio, one.source.path, one.source.description));
    }
    lines.weights(summary.tensors, summary.parameters, &summary.dtypes);
    if let Some(merge) = &summary.merge {
        let lost = 100.0 * merge.rounding_loss;
        lines.field(
            "Merged",
            format!("{}; rounding loses {lost:.1}% of the adapter's change", plural(merge.weights, "weight")),
        );
    }
    if summary.optimizer {
        lines.field("Optimizer", "written");
    }
    lines.list("Tied", summary.tied.iter().map(|(alias, stored)| format!("{alias} is stored as {stored}")));
    lines.list("Missing", &summary.missing);
    lines.state("Not written", &summary.not_written);
    for note in &summary.notes {
        lines.field("Note", note);
    }
    if let Some(step) = next_step(summary).filter(|_| summary.committed) {
        lines.field("Next", step);
    }
    lines.0
}

/// How the output is loaded. Where a loader needs settings, the notes have given them.
fn next_step(summary: &Summary) -> Option<&'static str> {
    let has = |name: &str| summary.files.iter().any(|file| file.name == name);
    Some(match summary.target {
        Target::Hf if has("adapter_config.json") => "pass the folder to PeftModel.from_pretrained, with its base model",
        Target::Hf if has("config.json") => "pass the folder to from_pretrained",
        Target::Safetensors => "read it with safetensors.torch.load_file",
        Target::Torch => "read it with torch.load",
        Target::Lightning => "pass the file to load_from_checkpoint",
        Target::Zero | Target::Universal | Target::Trainer if has("trainer_state.json") => {
            "pass the folder to the Trainer's resume_from_checkpoint"
        }
        Target::Zero | Target::Universal => {
            "pass the folder to DeepSpeed's load_checkpoint, or to Lightning's ckpt_path"
        }
        Target::Dcp => "pass the folder to torch.distributed.checkpoint.load",
        Target::MegatronDist => "start Megatron with the flags above, and with this folder for DST",
        Target::Torchtitan | Target::Verl => "start the job with the settings above",
        Target::Unshard => "pass the folder to any unshard command, or to unshard.torch.load_into",
        _ => return None,
    })
}
