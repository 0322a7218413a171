//! The staging folder of a job that several processes share, or that outlives an interruption. Its name follows
//! from the destination and the job, so that every process finds it and no other job's work is mixed in.
//!
//! ```text
//! .unshard-job-<destination>-<job>/
//!     lock         held, shared, by every process at work
//!     turn         held by one process while it sets the folder up or commits
//!     new          the output
//!     <id>.batches one process's record of what is on disk, a line of JSON for each batch
//! ```

use std::fs::{self, File};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Destination, Kind, LocalSink, Sink, sync_folder};
use crate::{Error, Result};

pub const PREFIX: &str = ".unshard-job-";
/// An extended attribute on the output, which tells a process that starts late that its job is done.
const RECEIPT: &str = "user.unshard.job";

pub fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn prefix_for(destination: &Path) -> String {
    format!("{PREFIX}{}-", digest(destination.file_name()))
}

fn open_lock(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// Clears the work that dead runs left for `destination`, but for that of the job `kept`.
pub fn sweep(destination: &Path, kept: Option<&str>) {
    let prefix = prefix_for(destination);
    for entry in destination.parent().and_then(|parent| parent.read_dir().ok()).into_iter().flatten().flatten() {
        let is_stale =
            entry.file_name().to_str().and_then(|name| name.strip_prefix(&prefix)).is_some_and(|job| Some(job) != kept);
        if is_stale
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && let Ok(lock) = open_lock(&entry.path().join("lock"))
            && lock.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

pub struct SharedStaging<'a> {
    folder: PathBuf,
    destination: &'a Path,
    kind: Kind,
    job: &'a str,
    names: &'a [String],
}

impl<'a> SharedStaging<'a> {
    /// `job` is a digest of all that the output depends on, and `names` are its files.
    pub fn new(destination: &'a Path, kind: Kind, job: &'a str, names: &'a [String]) -> Self {
        Self { folder: destination.with_file_name(prefix_for(destination) + job), destination, kind, job, names }
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::io("write", self.destination.display(), cause)
    }

    pub fn output(&self) -> PathBuf {
        self.folder.join("new")
    }

    /// Makes the folder if need be, and keeps sweeps away from it until the result is dropped.
    pub fn join(&self) -> Result<File> {
        let join = || {
            fs::create_dir_all(&self.folder)?;
            let lock = open_lock(&self.folder.join("lock"))?;
            // Where there are no locks, sweeps cannot take one either.
            let _ = lock.lock_shared();
            Ok(lock)
        };
        join().map_err(|cause| self.failed(cause))
    }

    /// Waits until no other process sets up or commits, and keeps them waiting until the result is dropped.
    pub fn take_turn(&self) -> Result<File> {
        let turn = open_lock(&self.folder.join("turn")).map_err(|cause| self.failed(cause))?;
        let _ = turn.lock();
        Ok(turn)
    }

    /// Starts the output if there is none. Records without one are those of a run that died while committing.
    pub fn set_up(&self) -> Result<()> {
        let set_up = || {
            if !self.output().exists() {
                self.journals()?.iter().try_for_each(fs::remove_file)?;
                if self.kind == Kind::Folder {
                    fs::create_dir_all(self.output())?
                } else {
                    open_lock(&self.output()).map(drop)?
                }
            }
            sync_folder(&self.folder)
        };
        set_up().map_err(|cause| self.failed(cause))
    }

    fn journals(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = self.folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "batches"));
        paths.sort();
        Ok(paths)
    }

    /// Every record of every process. One that a crash cut short does not parse, and counts as not made.
    pub fn records<T: DeserializeOwned>(&self) -> Result<impl Iterator<Item = T> + use<T>> {
        let journals = self.journals().map_err(|cause| self.failed(cause))?;
        let lines = journals
            .into_iter()
            .filter_map(|path| File::open(path).ok())
            .flat_map(|file| io::BufReader::new(file).lines().map_while(io::Result::ok));
        Ok(lines.filter_map(|line| serde_json::from_str(&line).ok()))
    }

    /// A function that records a batch in a journal of this process's own.
    pub fn recorder<T: Serialize>(&self) -> impl FnMut(&T) -> Result<()> {
        let path = self.folder.join(format!("{:016x}.batches", RandomState::new().hash_one(std::process::id())));
        move |record| {
            let append = || {
                let mut line = serde_json::to_vec(record)?;
                line.push(b'\n');
                // Closing after each record is what shows it to other machines on NFS.
                let mut journal = File::options().append(true).create(true).open(&path)?;
                journal.write_all(&line).and_then(|()| journal.sync_all())
            };
            append().map_err(|cause| self.failed(cause))
        }
    }

    /// Changes with the job, and with any change to the files of the output at `root`.
    fn receipt(&self, root: &Path) -> String {
        let path = |name| if self.kind == Kind::Folder { root.join(name) } else { root.to_owned() };
        let state = |name| path(name).metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        digest((self.job, self.names.iter().map(state).collect::<Vec<_>>()))
    }

    /// Marks the finished output as this job's, where the file system has extended attributes.
    pub fn sign(&self) {
        let _ = rustix::fs::setxattr(
            self.output(),
            RECEIPT,
            self.receipt(&self.output()).as_bytes(),
            rustix::fs::XattrFlags::empty(),
        );
    }

    pub fn is_committed(&self) -> bool {
        let mut found = [0; 16];
        rustix::fs::getxattr(self.destination, RECEIPT, &mut found).is_ok()
            && found == self.receipt(self.destination).as_bytes()
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

impl Destination for SharedStaging<'_> {
    fn create(&self, name: &str, len: u64) -> Result<Box<dyn Sink>> {
        let (mut path, mut shown) = (self.output(), self.destination.to_owned());
        if self.kind == Kind::Folder {
            // Never the output's own folder: if that is gone, so is what the records say is in it.
            for part in Path::new(name).parent().into_iter().flatten() {
                path.push(part);
                let _ = fs::create_dir(&path);
            }
            path = self.output().join(name);
            shown.push(name);
        }
        let sink = LocalSink::shared(&path, shown.display().to_string(), len)?;
        // A record must not outlive the name of the file that it is about.
        let folders = path.ancestors().skip(1).take_while(|folder| *folder != self.folder);
        folders.into_iter().try_for_each(sync_folder).map_err(|cause| self.failed(cause))?;
        Ok(Box::new(sink))
    }
}
