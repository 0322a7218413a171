//! The `unshard` command, as a function that the Python package can call too. Programs should use the `unshard`
//! crate instead: this one's interface is the command line.

mod args;
mod convert;
mod lines;
mod printer;
mod progress;
mod reports;
mod sizes;
mod slim;
mod trust;

use std::ffi::OsString;
use std::ops::ControlFlow;

use clap::{CommandFactory, Parser};
use unshard::{Error, ErrorKind, Progress};

use crate::args::{Cli, Command, Inspect, Scan};
pub use crate::printer::inert;
use crate::printer::{Host, Printer};
use crate::progress::{terminal_watch, watched};

const FINE: u8 = 0;
const FINDING: u8 = 1;
const FAILED: u8 = 2;

/// Runs the command line `args`, whose first word is the program, and returns the exit status.
pub fn run(args: Vec<OsString>) -> u8 {
    let cli = match Cli::try_parse_from(&args).map_err(convert::with_tip_for_fp8) {
        Ok(cli) => cli,
        Err(usage) => return report_usage(&usage, args.iter().any(|arg| arg == "--json")),
    };
    let printer = Printer { json: cli.json, quiet: cli.quiet, host: None };
    terminal_watch(cli.quiet).over(|| dispatch(cli.command, &printer)).unwrap_or_else(|error| {
        printer.error(&error);
        FAILED
    })
}

/// The definition of the command line.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs a command line without printing or touching signals, and returns what `--json` would print.
pub fn call(
    args: Vec<OsString>,
    report: &mut dyn FnMut(Progress) -> ControlFlow<()>,
) -> unshard::Result<serde_json::Value> {
    let cli = Cli::try_parse_from(args).map_err(|usage| usage_error(&usage))?;
    let printer =
        Printer { json: true, quiet: true, host: Some(Host { report, result: serde_json::Value::Null }.into()) };
    dispatch(cli.command, &printer)?;
    Ok(printer.host.map(|host| host.into_inner().result).unwrap_or_default())
}

/// The first paragraph of clap's complaint, without the usage that follows it.
fn usage_error(usage: &clap::Error) -> Error {
    let text = usage.to_string();
    Error::new(ErrorKind::Invalid, text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: "))
}

/// Prints what clap has to say, which can also be the help or the version.
fn report_usage(usage: &clap::Error, json: bool) -> u8 {
    let _ = usage.print();
    if !usage.use_stderr() {
        return FINE;
    }
    if json {
        let _ = printer::print_json(&serde_json::json!({ "error": usage_error(usage) }));
    }
    FAILED
}

fn dispatch(command: Command, printer: &Printer) -> unshard::Result<u8> {
    match command {
        Command::Converting(command) => convert::run(command, printer).map(|()| FINE),
        Command::Checking(command) => trust::run(command, printer),
        Command::Slim(args) => slim::run(&args, printer),
        Command::Inspect(args) => inspect(&args, printer).map(|()| FINE),
        Command::Scan(args) => scan(&args, printer),
        Command::Completions { shell } => completions(shell, printer).map(|()| FINE),
    }
}

fn inspect(args: &Inspect, printer: &Printer) -> unshard::Result<()> {
    let options = args.read.options();
    let inspection = match &args.html {
        Some(page) => watched(printer, |report| unshard::inspect_html(&args.src, page, &options, report))?,
        None => unshard::inspect(&args.src, &options)?,
    };
    printer.warnings(&inspection.warnings);
    printer.result(&inspection, || reports::inspection(&inspection, args.tensors))
}

/// Returns the exit status. A finding outweighs a file that could not be read.
fn scan(args: &Scan, printer: &Printer) -> unshard::Result<u8> {
    let scan = unshard::scan_with(&args.paths, &args.options())?;
    printer.result(&scan, || reports::scan(&scan))?;
    let unreadable: Vec<&Error> = scan.files.iter().filter_map(|file| file.error.as_ref()).collect();
    for error in &unreadable {
        printer.error_text(error);
    }
    Ok(match scan.findings[..] {
        [] if scan.ok => FINE,
        [] => FAILED,
        _ => FINDING,
    })
}

fn completions(shell: clap_complete::Shell, printer: &Printer) -> unshard::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "unshard", &mut script);
    let script = String::from_utf8_lossy(&script);
    if printer.json { printer::print_json(&serde_json::json!({ "script": script })) } else { printer::print(&script) }
}
