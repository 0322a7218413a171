//! The commands that judge checkpoints.

mod report;

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use unshard::{DiffOptions, LatestOptions, VerifyOptions, Weights};

use crate::args::Read;
use crate::printer::{Printer, tell};
use crate::progress::watched;
use crate::{FAILED, FINDING, FINE};

#[derive(Subcommand)]
pub enum Command {
    /// Check that a checkpoint is whole, and that its values make sense
    Verify {
        /// The checkpoint: its run folder, its own folder, or any one of its files
        src: PathBuf,
        /// Read only the index
        #[arg(long)]
        quick: bool,
        /// Only warn of a model folder whose weights do not fit its config
        #[arg(long)]
        allow_misfit: bool,
        #[command(flatten)]
        read: Read,
    },
    /// Compare two checkpoints by tensor, across formats and layouts
    Diff(Diff),
    /// List a run's checkpoints by step, and say which are complete
    List {
        /// The folder that the run saves into
        #[arg(value_hint = ValueHint::DirPath)]
        run_dir: PathBuf,
        #[command(flatten)]
        read: Read,
    },
    /// Print the path of a run's newest complete checkpoint
    Latest {
        /// The folder that the run saves into
        #[arg(value_hint = ValueHint::DirPath)]
        run_dir: PathBuf,
        /// Take the newest that passes `verify`, such as the last before NaNs began
        #[arg(long)]
        verify: bool,
        /// Take the newest that has optimizer state
        #[arg(long)]
        resumable: bool,
        #[command(flatten)]
        read: Read,
    },
}

#[derive(Args)]
pub struct Diff {
    /// The first checkpoint
    a: PathBuf,
    /// The second checkpoint
    b: PathBuf,
    /// Values are close if |a - b| <= atol + rtol * |b|
    #[arg(long, value_name = "X", default_value = "0", allow_negative_numbers = true)]
    atol: f64,
    /// See --atol; with either, floats of two dtypes are judged by their values alone
    #[arg(long, value_name = "X", default_value = "0", allow_negative_numbers = true)]
    rtol: f64,
    /// Compare the optimizer's fp32 masters, or the copies that the model computed with [default: master]
    #[arg(long, value_parser = ["master", "stored"], ignore_case = true)]
    weights: Option<String>,
    /// Fail unless both have optimizer state to compare [default: compare it if they do]
    #[arg(long, overrides_with = "no_optimizer")]
    optimizer: bool,
    /// Compare the weights alone
    #[arg(long, overrides_with = "optimizer")]
    no_optimizer: bool,
    #[command(flatten)]
    read: Read,
}

impl Diff {
    fn options(&self) -> DiffOptions {
        let mut options = DiffOptions::default();
        options.read = self.read.options();
        options.atol = self.atol;
        options.rtol = self.rtol;
        options.weights = self
            .weights
            .as_ref()
            .map(|w| if w.eq_ignore_ascii_case("stored") { Weights::Stored } else { Weights::Master });
        options.optimizer = (self.optimizer || self.no_optimizer).then_some(self.optimizer);
        options
    }
}

/// Returns the exit status.
pub fn run(command: Command, printer: &Printer) -> unshard::Result<u8> {
    match command {
        Command::Verify { src, quick, allow_misfit, read } => {
            let mut options = VerifyOptions::default();
            options.read = read.options();
            options.quick = quick;
            options.allow_misfit = allow_misfit;
            let verification = watched(printer, |report| unshard::verify(&src, &options, report))?;
            // A reader warns of the state that it cannot use, and here that is a finding too.
            let is_finding = |text: &str| verification.findings.iter().any(|finding| text.ends_with(&finding.message));
            printer.warnings(&Vec::from_iter(verification.warnings.iter().filter(|text| !is_finding(text)).cloned()));
            printer.result(&verification, || report::verification(&verification)).map(|()| status(verification.ok))
        }
        Command::Diff(args) => {
            let diff = watched(printer, |report| unshard::diff(&args.a, &args.b, &args.options(), report))?;
            printer.warnings(&diff.warnings);
            printer.result(&diff, || report::diff(&diff)).map(|()| status(diff.same))
        }
        Command::List { run_dir, read } => {
            let listing = unshard::list(&run_dir, &read.options())?;
            printer.result(&listing, || report::listing(&listing))?;
            Ok(if listing.checkpoints.iter().any(|save| save.unreadable) { FAILED } else { FINE })
        }
        Command::Latest { run_dir, verify, resumable, read } => {
            let mut options = LatestOptions::default();
            options.read = read.options();
            options.verify = verify;
            options.resumable = resumable;
            let latest = watched(printer, |report| unshard::latest(&run_dir, &options, report))?;
            for newer in latest.passed_over.iter().filter(|_| !printer.quiet) {
                tell(&format!("passed over {}: {}", newer.path, newer.problem.as_deref().unwrap_or_default()));
            }
            if latest.path.is_none() && !printer.quiet {
                let wanted = if verify { "sound" } else { "complete" };
                let kind = if resumable { " with optimizer state" } else { "" };
                tell(&format!("there is no {wanted} checkpoint{kind} in {}", run_dir.display()));
            }
            printer.result(&latest, || latest.path.iter().cloned().collect()).map(|()| status(latest.path.is_some()))
        }
    }
}

fn status(is_fine: bool) -> u8 {
    if is_fine { FINE } else { FINDING }
}
