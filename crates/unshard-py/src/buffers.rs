//! Python's buffers as slices.

use pyo3::buffer::PyBuffer;
use unshard::{Error, ErrorKind, Result};

/// Nothing may write to the buffer while the slice lives.
pub unsafe fn readable(buffer: &PyBuffer<u8>) -> Result<&[u8]> {
    match buffer.len_bytes() {
        0 => Ok(&[]),
        // SAFETY: the buffer is contiguous, and stays exported while it is borrowed.
        len if buffer.is_c_contiguous() => Ok(unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), len) }),
        _ => Err(Error::new(ErrorKind::Invalid, "a tensor to be copied is not contiguous")),
    }
}

/// Nothing else may use the buffers while the slices live.
#[expect(clippy::mut_from_ref, reason = "Python owns the memory")]
pub unsafe fn writable(buffers: &[PyBuffer<u8>]) -> Result<Vec<&mut [u8]>> {
    let mut places: Vec<_> = buffers.iter().map(|buffer| (buffer.buf_ptr().addr(), buffer.len_bytes())).collect();
    places.retain(|(_, len)| *len > 0);
    places.sort_unstable();
    let is_usable = buffers.iter().all(|buffer| !buffer.readonly() && buffer.is_c_contiguous());
    if !is_usable || places.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0) {
        let message = "the tensors to be filled overlap, or are not writable and contiguous";
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let slices = buffers.iter().map(|buffer| match buffer.len_bytes() {
        0 => &mut [][..],
        // SAFETY: the buffers are writable, contiguous and disjoint, and stay exported while they are borrowed.
        len => unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), len) },
    });
    Ok(slices.collect())
}
