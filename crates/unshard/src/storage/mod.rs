//! Paths and byte ranges. Nothing here knows about tensors.

pub mod commit;
mod disk;
mod input;
mod journal;
mod local;
mod output;
mod place;
pub mod remote;
pub mod scratch;
pub mod shared;
mod staging;

pub use input::{Bytes, Extent};
pub use output::{ALIGNMENT, Destination, Sink};
pub use place::{Kind, Place};
pub use {disk::sync_folder, output::LocalSink};
