//! An output as a plan: files of known size, with every offset fixed before any tensor byte moves. It depends
//! only on the input and the options, so the same job always gives the same bytes.

use std::ops::Range;
use std::sync::Arc;

use super::Tensor;

/// Files in the order that they are written. The one that makes the output recognisable comes last.
pub type Layout = Vec<FileLayout>;

pub enum Part {
    Bytes(Vec<u8>),
    Zeros,
    /// The elements in row-major order. The name is for messages.
    Tensor(Arc<str>, Tensor),
    /// Four little-endian bytes: the CRC-32 of an earlier range of this file, by its index in `crc_ranges`.
    Crc(usize),
    /// Eight hexadecimal digits for each of the `crc_ranges` of the file of this name: an earlier one, or this one.
    CrcDigits(String),
}

impl Part {
    /// How a checksum part holds one CRC.
    pub fn render_crc(&self, crc: u32) -> Vec<u8> {
        if matches!(self, Self::CrcDigits(_)) { format!("{crc:08x}").into_bytes() } else { crc.to_le_bytes().into() }
    }
}

pub struct FileLayout {
    pub name: String,
    len: u64,
    parts: Vec<(Range<u64>, Part)>,
    crc_ranges: Vec<Range<u64>>,
}

impl FileLayout {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), len: 0, parts: Vec::new(), crc_ranges: Vec::new() }
    }

    pub fn of_bytes(name: impl Into<String>, bytes: &[u8]) -> Self {
        let mut file = Self::new(name);
        file.push_bytes(bytes);
        file
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    fn push(&mut self, len: u64, part: Part) {
        let start = self.len;
        self.len = self.len.saturating_add(len);
        if len > 0 {
            self.parts.push((start..self.len, part));
        }
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        if let Some((range, Part::Bytes(last))) = self.parts.last_mut() {
            last.extend_from_slice(bytes);
            self.len = self.len.saturating_add(bytes.len() as u64);
            range.end = self.len;
        } else {
            self.push(bytes.len() as u64, Part::Bytes(bytes.to_vec()));
        }
    }

    pub fn push_zeros(&mut self, len: u64) {
        self.push(len, Part::Zeros);
    }

    /// The engine cuts files at page boundaries, so a writer must start a tensor at a multiple of its element size.
    pub fn push_tensor(&mut self, name: &str, tensor: &Tensor) {
        debug_assert!(self.len.is_multiple_of(tensor.dtype().size() as u64), "{name} is not aligned");
        self.push(tensor.byte_len(), Part::Tensor(name.into(), tensor.clone()));
    }

    /// Asks for the CRC of everything from `start` to the present end, which must hold no CRC itself.
    pub fn crc_since(&mut self, start: u64) -> usize {
        self.crc_ranges.push(start..self.len);
        self.crc_ranges.len() - 1
    }

    /// Asks for a CRC of each `block` bytes from `start` to the present end.
    pub fn crc_blocks_since(&mut self, start: u64, block: u64) {
        let end = self.len;
        self.crc_ranges.extend((start..end).step_by(block as usize).map(|start| start..end.min(start + block)));
    }

    /// Every CRC that was asked of `earlier`, as text.
    pub fn push_crc_digits_of(&mut self, earlier: &Self) {
        self.push(8 * earlier.crc_ranges.len() as u64, Part::CrcDigits(earlier.name.clone()));
    }

    /// The CRC of all that comes before, other files' digits included, as text. It must be this file's only one.
    pub fn push_own_crc_digits(&mut self) {
        self.crc_since(0);
        self.push(8, Part::CrcDigits(self.name.clone()));
    }

    pub fn push_crc(&mut self, index: usize) {
        self.push(4, Part::Crc(index));
    }

    pub fn crc_ranges(&self) -> &[Range<u64>] {
        &self.crc_ranges
    }

    /// The parts that have bytes in `range`, each with its whole place in the file.
    pub fn parts_in(&self, range: &Range<u64>) -> &[(Range<u64>, Part)] {
        let first = self.parts.partition_point(|(place, _)| place.end <= range.start);
        let end = self.parts.partition_point(|(place, _)| place.start < range.end);
        &self.parts[first..end.max(first)]
    }
}
