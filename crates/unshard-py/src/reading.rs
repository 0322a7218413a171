//! Open checkpoints, and reads into Python's buffers.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use unshard::binding::{self, Request};
use unshard::{Error, ErrorKind, ReadOptions};

use crate::released;

#[pyclass(frozen, module = "unshard._native")]
pub struct Source(Arc<binding::Source>);

#[pymethods]
impl Source {
    #[new]
    fn new(
        py: Python,
        path: PathBuf,
        tag: Option<String>,
        key: Option<String>,
        also: Vec<PathBuf>,
        keep_prefixes: bool,
        stored: bool,
    ) -> PyResult<Self> {
        let mut options = ReadOptions::default();
        (options.tag, options.key, options.also, options.keep_prefixes) = (tag, key, also, keep_prefixes);
        released(py, |_| Ok(Self(binding::Source::open(&path, &options, stored)?.into())))
    }

    fn describe(&self) -> &str {
        self.0.description()
    }

    fn reader(&self) -> Reader {
        Reader { source: self.0.clone(), reader: binding::Reader::default() }
    }
}

#[pyclass(frozen, module = "unshard._native")]
pub struct Reader {
    source: Arc<binding::Source>,
    reader: binding::Reader,
}

type Fields = (String, Vec<u64>, Vec<u64>, String, u64);

#[pymethods]
impl Reader {
    fn read(&self, py: Python, requests: Vec<(Fields, PyBuffer<u8>)>) -> PyResult<()> {
        let request = |(key, start, shape, dtype, first)| Request { key, start, shape, dtype, first };
        let (requests, buffers): (Vec<_>, Vec<_>) =
            requests.into_iter().map(|(fields, buffer)| (request(fields), buffer)).unzip();
        released(py, |report| {
            check_exclusive(&buffers)?;
            let slices = buffers.iter().map(|buffer| match buffer.len_bytes() {
                0 => &mut [][..],
                // SAFETY: the buffers stay exported until after this call, and were just found to be writable,
                // contiguous and disjoint. As with `readinto`, other threads must leave them alone meanwhile.
                len => unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast::<u8>(), len) },
            });
            self.reader.read(&self.source, &requests, slices.collect(), report)
        })
    }

    fn finish(&self, py: Python, thorough: bool) -> PyResult<()> {
        released(py, |report| self.reader.finish(thorough, report))
    }
}

fn check_exclusive(buffers: &[PyBuffer<u8>]) -> unshard::Result<()> {
    let mut places: Vec<_> = buffers.iter().map(|buffer| (buffer.buf_ptr().addr(), buffer.len_bytes())).collect();
    places.retain(|(_, len)| *len > 0);
    places.sort_unstable();
    let is_usable = buffers.iter().all(|buffer| !buffer.readonly() && buffer.is_c_contiguous());
    if is_usable && places.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Invalid, "the tensors to be filled overlap, or are not writable and contiguous"))
}
