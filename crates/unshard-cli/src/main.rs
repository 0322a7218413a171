//! The `unshard` command.

mod args;
mod printer;
mod progress;
mod reports;
mod sizes;

use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, Parser};
use unshard::{Error, ErrorKind, Rating, Summary};

use crate::args::{Cli, Command};
use crate::printer::Printer;
use crate::progress::Watcher;

const FINE: u8 = 0;
const FINDING: u8 = 1;
const FAILED: u8 = 2;

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => return ExitCode::from(report_usage(&usage)),
    };
    let printer = Printer { json: cli.json, quiet: cli.quiet };
    let status = run(cli.command, &printer).unwrap_or_else(|error| {
        printer.error(&error);
        FAILED
    });
    ExitCode::from(status)
}

fn report_usage(usage: &clap::Error) -> u8 {
    let _ = usage.print();
    if !usage.use_stderr() {
        return FINE;
    }
    if std::env::args_os().any(|arg| arg == "--json") {
        let text = usage.to_string();
        let message = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        let _ = printer::print_json(&serde_json::json!({ "error": Error::new(ErrorKind::Invalid, message) }));
    }
    FAILED
}

fn run(command: Command, printer: &Printer) -> unshard::Result<u8> {
    match command {
        Command::Convert(args) => convert(printer, |watcher| {
            unshard::convert_with_progress(&args.src, &args.dst, &args.options(), |p| watcher.report(p))
        }),
        Command::ZeroToFp32(args) => convert(printer, |watcher| {
            unshard::zero_to_fp32(&args.checkpoint_dir, &args.output_dir, &args.options(), |p| watcher.report(p))
        }),
        Command::Inspect(args) => {
            let inspection = unshard::inspect(&args.src, &args.read.options())?;
            printer.warnings(&inspection.warnings);
            printer.result(&inspection, || reports::inspection(&inspection, args.tensors)).map(|()| FINE)
        }
        Command::Scan { paths } => {
            let scan = unshard::scan(&paths)?;
            printer.result(&scan, || reports::scan(&scan))?;
            let unreadable: Vec<&Error> = scan.files.iter().filter_map(|file| file.error.as_ref()).collect();
            unreadable.iter().for_each(|error| printer.error_text(error));
            Ok(match scan.rating {
                Rating::Safe if unreadable.is_empty() => FINE,
                Rating::Safe => FAILED,
                _ => FINDING,
            })
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "unshard", &mut script);
            let script = String::from_utf8_lossy(&script);
            if printer.json {
                printer::print_json(&serde_json::json!({ "script": script }))
            } else {
                printer::print(&script)
            }
            .map(|()| FINE)
        }
    }
}

fn convert(printer: &Printer, work: impl FnOnce(&mut Watcher) -> unshard::Result<Summary>) -> unshard::Result<u8> {
    let (start, mut watcher) = (Instant::now(), Watcher::new(printer.quiet));
    let outcome = work(&mut watcher);
    watcher.finish(outcome.as_ref().err(), printer);
    let summary = outcome?;
    printer.warnings(&summary.warnings);
    if printer.json || !printer.quiet {
        printer.result(&summary, || reports::summary(&summary, start.elapsed()))?;
    }
    Ok(FINE)
}
