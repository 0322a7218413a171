//! What the Python extension needs of the internals. Nothing here is covered by the compatibility promise.
//!
//! Both directions speak the manifest of our own format, so Python sees JSON, keys and bytes.

mod files;
mod run;
mod source;

pub use run::{add_probe, prune, remove_probe, saves, sees_probe, write_part};
pub use source::{Reader, Request, Source};

pub use crate::engine::snapshot::copy_all;
pub use crate::storage::Bytes;
