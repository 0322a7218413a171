//! Passes tensor values to a consumer.
