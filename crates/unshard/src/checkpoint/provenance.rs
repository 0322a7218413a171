//! A digest of where a tensor's bytes come from, which is the same in every process and costs no read.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::tensor::Piece;
use super::{Encoding, Source, Span, Tensor};

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Remembers by address what many tensors share, so those tensors must outlive it.
#[derive(Default)]
pub struct Provenance(HashMap<usize, u64>);

impl Provenance {
    pub fn of(&mut self, tensor: &Tensor) -> u64 {
        let piece = |Piece { region, source, offset, strides }: &Piece| {
            digest((&region.start, &region.size, offset, strides, self.of_source(source)))
        };
        let pieces: Vec<u64> = tensor.pieces().iter().map(piece).collect();
        digest((tensor.dtype(), tensor.cast_from(), tensor.shape(), pieces))
    }

    fn of_source(&mut self, source: &Source) -> u64 {
        match source {
            Source::Stored(entry, Encoding { dtype, big_endian, negated, conjugated, scale }) => {
                let encoding = (dtype, big_endian, negated, conjugated, scale.map(f32::to_bits));
                digest((&entry.name, entry.len, entry.crc, encoding))
            }
            Source::Flat(tensor) => self.once(tensor.address(), |known| known.of(tensor)),
            Source::Striped(stripes) => {
                let ranks = self.once(Arc::as_ptr(&stripes.ranks).addr(), |known| {
                    let span = |span: &Span| (known.of_source(&span.source), span.offset, span.len);
                    digest(Vec::from_iter(stripes.ranks.iter().map(span)))
                });
                digest((ranks, stripes.offset, stripes.share))
            }
            Source::Deferred(_, label) => *label,
        }
    }

    fn once(&mut self, address: usize, find: impl FnOnce(&mut Self) -> u64) -> u64 {
        let found = self.0.get(&address).copied().unwrap_or_else(|| find(self));
        self.0.insert(address, found);
        found
    }
}
