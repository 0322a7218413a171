//! Open checkpoints, and reads into Python's buffers.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use unshard::ReadOptions;
use unshard::binding::{self, Request};

use crate::buffers::writable;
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
            // SAFETY: as with `readinto`, other threads must leave the buffers alone meanwhile.
            self.reader.read(&self.source, &requests, unsafe { writable(&buffers) }?, report)
        })
    }

    fn finish(&self, py: Python, thorough: bool) -> PyResult<()> {
        released(py, |report| self.reader.finish(thorough, report))
    }
}
