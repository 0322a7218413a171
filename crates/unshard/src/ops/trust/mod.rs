//! Whether a checkpoint can be trusted: `verify`, `diff`, `list`, `latest` and the HTML report.

mod checks;
mod diff;
mod examination;
mod files;
mod finding;
mod folder;
mod gap;
mod misplaced;
mod numbers;
mod page;
mod pairing;
mod run;
mod statistics;
mod ties;
mod values;
mod verify;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use diff::{Change, Diff, DiffOptions, TensorDiff, diff};
pub use finding::{Finding, FindingKind};
pub(super) use misplaced::files_of_other_steps;
pub use page::inspect_html;
pub use run::{Latest, LatestOptions, ListedCheckpoint, Listing, latest, list};
pub use verify::{Verification, VerifyOptions, verify};
pub(super) use watch::NanWatch;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
