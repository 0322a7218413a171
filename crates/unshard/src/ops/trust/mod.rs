//! Operations that judge checkpoints.
