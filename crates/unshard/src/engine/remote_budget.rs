//! The memory budget when a source or the destination is remote.

use super::Budget;
use super::copy::MOST_THREADS;

/// Large enough that a request's round trip is small beside its transfer.
const REMOTE_BLOCK: usize = 4 << 20;
/// Blocks shrink only to keep this many in flight: a server's work is mostly per request.
const LEAST_DOWNLOADERS: usize = 7;
/// With fewer, sending and filling would not overlap.
const LEAST_UPLOADERS: usize = 2;

impl Budget {
    /// For reading from a remote source, where a thread holds what it fetched beside its block.
    pub fn for_download(self, memory: u64, threads: Option<usize>) -> Self {
        let share = |block: usize| 2 * block + self.window;
        let block = (0..10)
            .map(|halvings| REMOTE_BLOCK >> halvings)
            .find(|&block| threads.unwrap_or(LEAST_DOWNLOADERS) * share(block) <= memory as usize);
        let block = block.unwrap_or(self.block).min(REMOTE_BLOCK);
        Self {
            threads: (memory as usize / share(block)).clamp(1, threads.unwrap_or(MOST_THREADS).min(MOST_THREADS)),
            block,
            ..self
        }
    }

    /// For writing blocks of `part_size`, each of which is copied to be sent. Also gives the memory that this takes,
    /// which can be more than was asked for.
    pub fn for_upload(self, memory: u64, threads: Option<usize>, part_size: usize) -> (Self, u64) {
        let share = 2 * part_size + self.window;
        let most = threads.unwrap_or(MOST_THREADS).min(MOST_THREADS);
        let threads = (memory as usize / share).max(LEAST_UPLOADERS).min(most);
        (Self { threads, block: part_size, ..self }, (threads * share) as u64)
    }
}
