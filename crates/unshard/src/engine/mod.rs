//! The only code that moves tensor bytes: read, checksum, cast, write.
//!
//! An output is cut into aligned blocks (`copy`). For each block, `plan` follows the tensors' pieces down to
//! stored bytes, `gather` merges neighbouring reads and converts them into place (`convert`, `kernels`), and
//! `checksums` adds up the CRCs of what was read.

mod checksums;
mod convert;
mod copy;
mod gather;
mod kernels;
mod plan;
mod workers;

use std::ops::Range;

pub use copy::{Budget, write};
pub use workers::Progress;

use self::checksums::Ledger;
use self::gather::Gatherer;
use crate::Result;
use crate::checkpoint::Tensor;

/// A row-major range of a tensor's elements. It checks the checksums of entries that it reads whole.
pub fn read(name: &str, tensor: &Tensor, elements: Range<u64>) -> Result<Vec<u8>> {
    read_with(&Ledger::default(), name, tensor, elements)
}

fn read_with(ledger: &Ledger, name: &str, tensor: &Tensor, elements: Range<u64>) -> Result<Vec<u8>> {
    tensor.check_readable().map_err(|error| error.about(name))?;
    let mut bytes = vec![0; (elements.end - elements.start) as usize * tensor.dtype().size()];
    let mut window = Vec::new();
    let mut gatherer = Gatherer::new(&mut bytes, &mut window, gather::LARGEST_WINDOW, ledger);
    gatherer.add(name, tensor, elements, 0)?;
    gatherer.flush()?;
    Ok(bytes)
}

/// Checks every entry that these tensors use. When values contradict each other, damage is the first suspect.
pub fn check_checksums<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let ledger = Ledger::default();
    for tensor in tensors {
        plan::transfers(tensor, 0..tensor.count(), 0, &mut |transfer| {
            ledger.record(transfer.entry, 0, &[])?;
            Ok(())
        })?;
    }
    let mut window = Vec::new();
    let gaps = ledger.gaps(gather::LARGEST_WINDOW as u64);
    gaps.iter().try_for_each(|(entry, gap)| ledger.read_gap(entry, gap.clone(), gather::LARGEST_WINDOW, &mut window))
}

#[cfg(test)]
mod tests;
