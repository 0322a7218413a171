//! The commands that write an output.

mod args;
mod report;

pub use args::{Dtype, with_tip_for_fp8};

use std::ops::ControlFlow;
use std::time::Instant;

use clap::Subcommand;
use unshard::{Progress, Summary};

use self::args::{Average, Convert, DsToUniversal, ZeroToFp32};
use crate::printer::Printer;
use crate::progress::Watcher;

#[derive(Subcommand)]
pub enum Command {
    /// Turn a checkpoint into a Hugging Face model, or into the files that another job resumes from
    Convert(Box<Convert>),
    /// Write the mean of several checkpoints of one model
    #[command(mut_args = Average::hide_if_for_training)]
    Average(Box<Average>),
    /// Stand in for DeepSpeed's zero_to_fp32.py, with its flags and output names
    #[command(name = "zero-to-fp32", alias = "zero_to_fp32")]
    ZeroToFp32(ZeroToFp32),
    /// Stand in for DeepSpeed's ds_to_universal.py, with its flags and output names
    #[command(name = "ds-to-universal", alias = "ds_to_universal")]
    DsToUniversal(DsToUniversal),
}

fn convert(command: Command, watch: impl FnMut(Progress) -> ControlFlow<()>) -> unshard::Result<Summary> {
    match command {
        Command::Convert(args) => unshard::convert_with_progress(&args.src, &args.dst, &args.flags.options(), watch),
        Command::Average(args) => unshard::average(&args.src, &args.dst, &args.options(), watch),
        Command::DsToUniversal(args) => {
            unshard::ds_to_universal(&args.input_folder, &args.output_folder, &args.options(), watch)
        }
        Command::ZeroToFp32(args) => {
            unshard::zero_to_fp32(&args.checkpoint_dir, &args.output_dir, &args.options(), watch)
        }
    }
}

/// Runs a conversion while showing its progress, and prints its summary.
pub fn run(command: Command, printer: &Printer) -> unshard::Result<()> {
    let start = Instant::now();
    let mut watcher = Watcher::new(printer);
    let outcome = convert(command, |progress| watcher.report(progress));
    watcher.finish(outcome.as_ref().err());
    let summary = outcome?;
    if printer.json || !printer.quiet {
        printer.result(&summary, || report::summary(&summary, start.elapsed()))?;
    }
    printer.warnings(&summary.warnings);
    Ok(())
}
