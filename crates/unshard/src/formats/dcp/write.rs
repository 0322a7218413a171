//! Writes a DCP checkpoint.
