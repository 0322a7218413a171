//! Bounds on what a file may claim, so that a hostile one costs little time and memory.

pub const PICKLE_BYTES: u64 = 1 << 30;
/// One byte of pickle can make a value, which costs far more than a byte.
pub const PICKLE_VALUES: usize = 100_000_000;
/// Values in a tree once shared ones are counted at each mention, beyond one for each byte of the pickle.
pub const REPEATED_VALUES: u64 = 10_000_000;
/// A compressed pickle may unpack to this much, and to this many times its size beyond that.
pub const UNPACKED_PICKLE: (u64, u64) = (2 << 20, 32);
pub const SAFETENSORS_HEADER_BYTES: u64 = 100_000_000;
pub const TEXT_FILE_BYTES: u64 = 256 << 20;
pub const NESTING: usize = 1000;
pub const TENSORS: usize = 10_000_000;
pub const DIMENSIONS: usize = 64;
/// Keeps every byte count and offset far from overflowing.
pub const TENSOR_ELEMENTS: u64 = 1 << 48;
/// The most that a file's views (expanded masks, say) may exceed their storages by.
pub const VIEW_EXPANSION_BYTES: u64 = 16 << 30;
