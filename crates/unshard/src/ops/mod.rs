//! The operations that the command and other programs call.

mod base;
pub mod convert;
mod deliver;
pub mod inspect;
mod names;
pub mod options;
mod ratings;
pub mod scan;
mod shared_job;
pub mod summary;
pub mod trust;
pub mod zero_to_fp32;

use std::path::Path;

use self::options::ReadOptions;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::formats::{self, Reading};
use crate::storage::Place;

/// Opens a checkpoint under the names that users see. `wants` holds what the operation needs of it.
pub fn open(source: &Path, options: &ReadOptions, wants: Reading) -> Result<Checkpoint> {
    let also = options.also.iter().map(|folder| Place::new(folder)).collect::<Result<_>>()?;
    let reading = Reading { tag: options.tag.clone(), key: options.key.clone(), also, ..wants };
    let mut checkpoint = formats::open(&Place::new(source)?, &reading)?;
    if !options.keep_prefixes {
        names::drop_wrappers(&mut checkpoint)?;
    }
    names::align_optimizer(&mut checkpoint);
    Ok(checkpoint)
}
