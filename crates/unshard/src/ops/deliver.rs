//! Writes a layout to its destination and commits it.

use std::ops::ControlFlow;
use std::path::Path;

use super::options::ConvertOptions;
use crate::Result;
use crate::checkpoint::FileLayout;
use crate::engine::{self, Budget, Progress};
use crate::storage::{Kind, Place, commit};

const DEFAULT_MEMORY: u64 = 64 << 20;

pub struct Order<'a> {
    pub layout: &'a [FileLayout],
    pub destination: &'a Path,
    pub kind: Kind,
    pub options: &'a ConvertOptions,
    /// The files that the output is made from, which it must not replace.
    pub sources: &'a [Place],
}

#[derive(Default)]
pub struct Delivery {
    pub committed: bool,
    pub bytes_written: u64,
    pub warnings: Vec<String>,
}

impl Order<'_> {
    pub fn fulfil(&self, report: &mut dyn FnMut(Progress) -> ControlFlow<()>) -> Result<Delivery> {
        let budget = Budget::new(self.options.memory.unwrap_or(DEFAULT_MEMORY), self.options.threads)?;
        let target = commit::Target::new(self.destination, self.kind, self.options.force, self.sources)?;
        if self.options.dry_run {
            return target.check().map(|()| Delivery::default());
        }
        let commit = target.begin()?;
        engine::write(self.layout, &commit, budget, report)?;
        commit.finish(&self.layout.iter().map(|file| file.name.clone()).collect::<Vec<_>>())?;
        Ok(Delivery {
            committed: true,
            bytes_written: self.layout.iter().map(FileLayout::len).sum(),
            warnings: Vec::new(),
        })
    }
}
