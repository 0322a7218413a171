//! The copy that a training loop waits for.

use std::sync::Mutex;
use std::thread;

use super::checksums::lock;

const JOB_BYTES: usize = 4 << 20;
/// With less to copy, a thread is not worth starting.
const BYTES_PER_HELPER: usize = 16 << 20;

/// Copies the second of each pair to the first, which is as long, on at most `threads` threads.
pub fn copy_all(pairs: Vec<(&mut [u8], &[u8])>, threads: usize) {
    let bytes: usize = pairs.iter().map(|(_, from)| from.len()).sum();
    let jobs =
        Mutex::new(pairs.into_iter().flat_map(|(to, from)| to.chunks_mut(JOB_BYTES).zip(from.chunks(JOB_BYTES))));
    let next = || lock(&jobs).next();
    let drain = || std::iter::from_fn(next).for_each(|(to, from)| copy(to, from));
    thread::scope(|scope| {
        for _ in 0..threads.saturating_sub(1).min(bytes / BYTES_PER_HELPER) {
            // A helper that cannot start only makes this slower.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
}

fn copy(to: &mut [u8], from: &[u8]) {
    // Only AMD has SSE4a. Streaming is a third quicker there, and is reported to be slower on some Xeons.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4a") {
        return stream(to, from);
    }
    to.copy_from_slice(from);
}

/// Writes past the cache. The C library does so only for one huge copy, and cannot know that these add up to one.
#[cfg(target_arch = "x86_64")]
fn stream(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    #[repr(C, align(64))]
    struct Line([__m128i; 4]);

    // SAFETY: any bytes are a valid `Line`, and it has no padding.
    let (head, lines, tail) = unsafe { to.align_to_mut::<Line>() };
    let (before, rest) = from.split_at(head.len());
    let (middle, after) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(before);
    tail.copy_from_slice(after);
    for (line, bytes) in lines.iter_mut().zip(middle.chunks_exact(64)) {
        for (word, bytes) in line.0.iter_mut().zip(bytes.chunks_exact(16)) {
            // SAFETY: x86-64 has SSE2, `bytes` holds 16, and `word` is aligned and left alone until the fence.
            unsafe { _mm_stream_si128(word, _mm_loadu_si128(bytes.as_ptr().cast())) };
        }
    }
    // SAFETY: x86-64 has SSE.
    unsafe { _mm_sfence() };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(len: usize) -> Vec<u8> {
        (1..=251).cycle().take(len).collect()
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn streaming_copies_just_its_bytes_at_any_alignment() {
        let from = numbered(300);
        for (start, len) in (0..64).flat_map(|start| (0..260).map(move |len| (start, len))) {
            let (mut to, mut expected, part) = ([0; 400], [0; 400], &from[start % 17..][..len]);
            stream(&mut to[start..][..len], part);
            expected[start..][..len].copy_from_slice(part);
            assert_eq!(to, expected, "{len} bytes at {start}");
        }
    }

    #[test]
    fn threads_share_long_and_short_copies() {
        let from = numbered(BYTES_PER_HELPER + 77);
        let mut to = vec![0; from.len()];
        let (short, long) = to.split_at_mut(5);
        copy_all(vec![(short, &from[..5]), (&mut [], &[]), (long, &from[5..])], 3);
        assert!(to == from);
    }
}
