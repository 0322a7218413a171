//! The target `megatron`, which is refused.

use crate::checkpoint::Checkpoint;
use crate::formats::hf::Output;
use crate::{Error, Result};

pub fn layout(_: &Checkpoint, _: Option<u64>, _: &[String]) -> Result<Output> {
    Err(Error::unsupported("Megatron checkpoints cannot be written"))
}
