//! `unshard._native`. It sees JSON, keys and bytes; all that knows about torch is in Python.

mod buffers;
mod reading;
mod writing;

use std::ffi::OsString;
use std::ops::ControlFlow;

use pyo3::prelude::*;
use unshard::Progress;

type Report<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

fn to_python(py: Python, error: &unshard::Error) -> PyErr {
    let kind = serde_json::json!(error.kind());
    let class = py.import("unshard._errors").and_then(|module| module.getattr("Error"));
    let made = class.and_then(|class| class.call1((error.summary(), kind.as_str(), error.advice())));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs `work` without the GIL. An exception from a signal handler, as for Ctrl-C, stops it and is raised.
fn released<T: Send>(py: Python, work: impl FnOnce(Report) -> unshard::Result<T> + Send) -> PyResult<T> {
    let mut raised = None;
    let outcome = py.detach(|| {
        work(&mut |_| {
            raised = raised.take().or_else(|| Python::try_attach(|py| py.check_signals().err())?);
            if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    });
    raised.map_or_else(|| outcome.map_err(|error| to_python(py, &error)), Err)
}

/// Runs a command line as the command does, and returns its exit status.
#[pyfunction]
fn run(py: Python, args: Vec<OsString>) -> u8 {
    py.detach(|| unshard_cli::run(args))
}

/// Runs a command line quietly, and returns what `--json` would print.
#[pyfunction]
fn call(py: Python, args: Vec<OsString>) -> PyResult<String> {
    released(py, |report| Ok(unshard_cli::call(args, report)?.to_string()))
}

/// Each long flag of a subcommand, and whether it takes a value.
#[pyfunction]
fn flags(command: &str) -> Vec<(String, bool)> {
    let mut all = unshard_cli::command();
    all.build();
    let args = all.find_subcommand(command).into_iter().flat_map(|command| command.get_arguments());
    let flags = args.filter_map(|arg| Some((arg.get_long()?.to_owned(), arg.get_action().takes_values())));
    flags.filter(|(name, _)| name != "help").collect()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::reading::{Reader, Source};
    #[pymodule_export]
    use super::writing::{add_probe, copy_all, prune, relay_part, remove_probe, saves, sees_probe, write_part};
    #[pymodule_export]
    use super::{call, flags, run};

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
