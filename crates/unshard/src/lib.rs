//! Reads, converts and reshards training checkpoints, at the speed of the disk, in fixed memory, without running a
//! pickle.
//!
//! ```no_run
//! let mut options = unshard::ConvertOptions::default();
//! options.dtype = unshard::Precision::Bf16;
//! let summary = unshard::convert("run/checkpoint-900", "model", &options)?;
//! println!("{} tensors written", summary.tensors);
//! # Ok::<(), unshard::Error>(())
//! ```
//!
//! Options and results are `non_exhaustive`: start from `default()` and set fields. The library never prints.

#[cfg(feature = "binding")]
#[doc(hidden)]
pub mod binding;
mod checkpoint;
mod containers;
mod engine;
mod error;
mod formats;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod limits;
mod ops;
mod parallel;
mod storage;
#[cfg(test)]
mod testing;

pub use engine::Progress;
pub use error::{Error, ErrorKind, Result};
pub use ops::convert::*;
pub use ops::inspect::*;
pub use ops::options::*;
pub use ops::scan::*;
pub use ops::summary::*;
pub use ops::trust::*;
pub use ops::zero_to_fp32::*;
