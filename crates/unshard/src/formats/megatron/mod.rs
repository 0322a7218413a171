//! Megatron checkpoints, which are recognised and refused.

use super::Reading;
use super::hf::Output;
use crate::checkpoint::Checkpoint;
use crate::storage::Place;
use crate::{Error, Result};

pub fn find(_: &Place, _: &[String]) -> bool {
    false
}

pub fn is_member(_: &Place) -> bool {
    false
}

pub fn read(place: &Place, _: &Reading) -> Result<Checkpoint> {
    Err(Error::unsupported("Megatron checkpoints are not supported").at(place))
}

pub fn layout(_: &Checkpoint, _: Option<u64>, _: &[String]) -> Result<Output> {
    Err(Error::unsupported("Megatron checkpoints cannot be written"))
}
