//! Compressed data has no random access, so it is decoded once, in order: into memory if it is small, else into
//! one nameless temporary file that all open checkpoints share.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{Bytes, Extent};
use crate::{Error, Result};

const KEPT_IN_MEMORY: u64 = 4096;

struct Scratch {
    file: File,
    reserved: AtomicU64,
}

impl Scratch {
    fn shared() -> io::Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Scratch>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(scratch) = shared.upgrade() {
            return Ok(scratch);
        }
        let scratch = Arc::new(Self { file: tempfile::tempfile()?, reserved: AtomicU64::new(0) });
        *shared = Arc::downgrade(&scratch);
        Ok(scratch)
    }
}

struct Decoded {
    scratch: Arc<Scratch>,
    start: u64,
}

impl Bytes for Decoded {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.scratch.file.read_exact_at(buffer, self.start + offset)
    }
}

/// Drains `decoder`, which reads `source` and may give at most `limit` bytes.
pub fn decode(source: &Extent, mut decoder: impl Read, limit: u64) -> Result<Extent> {
    let no_room = |cause| {
        Error::io("write", format_args!("a temporary file in {}", std::env::temp_dir().display()), cause)
            .hint("compressed tensors are unpacked there; set TMPDIR to a folder with enough room")
    };
    let mut next_block = |so_far: u64, block: &mut Vec<u8>| {
        block.clear();
        let read = decoder.by_ref().take(256 << 10).read_to_end(block);
        read.map_err(|cause| Error::damaged(format_args!("compressed data is corrupt: {cause}")).at(source))?;
        if so_far + block.len() as u64 > limit {
            return Err(Error::damaged(format_args!("compressed data unpacks to more than {limit} bytes")).at(source));
        }
        Ok(())
    };
    let mut block = Vec::new();
    next_block(0, &mut block)?;
    if block.len() as u64 <= KEPT_IN_MEMORY {
        return Ok(Extent::in_memory(source, block));
    }
    let scratch = Scratch::shared().map_err(no_room)?;
    // The part of a reservation that stays unused is a hole, and takes no space.
    let start = scratch.reserved.fetch_add(limit, Ordering::Relaxed);
    let mut len = 0;
    while !block.is_empty() {
        scratch.file.write_all_at(&block, start + len).map_err(no_room)?;
        len += block.len() as u64;
        next_block(len, &mut block)?;
    }
    Ok(Extent::whole(source, Decoded { scratch, start }, len))
}
