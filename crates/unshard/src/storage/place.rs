//! Where a source file or folder is. Readers go through this type alone, so that a new back end is added here.

use std::fmt::{self, Display};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use super::Extent;
use super::local::LocalFile;
use crate::{Error, Result, limits};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place(PathBuf);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
}

impl Place {
    pub fn new(path: &Path) -> Result<Self> {
        let text = path.to_string_lossy();
        match ["s3://", "hf://", "gs://", "http://", "https://"].into_iter().find(|scheme| text.starts_with(scheme)) {
            Some(scheme) => Err(Error::unsupported(format_args!("{scheme} locations are not supported"))
                .at(text)
                .hint("use a local or mounted path")),
            None => Ok(Self(path.to_owned())),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn name(&self) -> String {
        let resolved = || Some(self.0.canonicalize().ok()?.file_name()?.to_owned());
        self.0.file_name().map(ToOwned::to_owned).or_else(resolved).unwrap_or_default().to_string_lossy().into_owned()
    }

    /// A child whose name came from a listing or from our own code.
    pub fn join(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    /// A descendant whose path came out of a file, and so must not lead elsewhere.
    pub fn join_untrusted(&self, relative: &str) -> Result<Self> {
        let inside =
            Path::new(relative).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !inside || relative.is_empty() || relative.contains('\0') {
            return Err(Error::damaged("the checkpoint names a path outside its own folder")
                .compare(format_args!("a path inside {self}"), format_args!("`{relative}`")));
        }
        Ok(self.join(relative))
    }

    /// The parent as the user spelled it: in the Hub's cache, a link's siblings are not its target's.
    pub fn parent(&self) -> Self {
        match (self.0.file_name(), self.0.parent()) {
            (Some(_), Some(parent)) if parent.as_os_str().is_empty() => Self(".".into()),
            (Some(_), Some(parent)) => Self(parent.to_owned()),
            _ => self.join(".."),
        }
    }

    /// Where this place leads, if it is a symbolic link.
    pub fn link_target(&self) -> Option<Self> {
        self.0.is_symlink().then(|| self.0.canonicalize().ok().map(Self))?
    }

    pub fn kind(&self) -> Result<Kind> {
        let metadata = self.0.metadata().map_err(|cause| Error::io("open", self, cause))?;
        Ok(if metadata.is_dir() { Kind::Folder } else { Kind::File })
    }

    pub fn is_folder(&self) -> bool {
        self.0.is_dir()
    }

    /// True for a dangling link too: that is a file which fails to open, not one that was never saved.
    pub fn is_file(&self) -> bool {
        self.0.symlink_metadata().is_ok() && !self.0.is_dir()
    }

    /// The size of a file, or 0 if it cannot be told.
    pub fn size(&self) -> u64 {
        self.0.metadata().map_or(0, |metadata| metadata.len())
    }

    pub fn modified(&self) -> Option<SystemTime> {
        self.0.metadata().and_then(|metadata| metadata.modified()).ok()
    }

    /// The names in this folder, sorted, without macOS's `._*` companions and our own staging folders.
    pub fn list(&self) -> Result<Vec<String>> {
        let mut names = self.list_all()?;
        names.retain(|name| !name.starts_with("._") && !super::staging::is_staging_name(name));
        Ok(names)
    }

    /// Every name in this folder, sorted. One that is not UTF-8 is altered, and so fails to open.
    pub fn list_all(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in self.0.read_dir().map_err(|cause| Error::io("list", self, cause))? {
            let name = entry.map_err(|cause| Error::io("list", self, cause))?.file_name();
            names.push(name.to_string_lossy().into_owned());
        }
        names.sort_unstable();
        Ok(names)
    }

    pub fn open(&self) -> Result<Extent> {
        let file = LocalFile::open(&self.0).map_err(|cause| Error::io("open", self, cause))?;
        let len = file.len();
        Ok(Extent::whole(self, file, len))
    }

    /// A small text file as editors save it: UTF-8 or UTF-16, with or without a byte order mark.
    pub fn read_text(&self) -> Result<String> {
        let file = self.open()?;
        if file.len > limits::TEXT_FILE_BYTES {
            let limit = format_args!("at most {} bytes", limits::TEXT_FILE_BYTES);
            return Err(Error::limit("the file is too large for a text file").at(self).compare(limit, file.len));
        }
        let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
            String::from_utf16(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>()).ok()
        };
        let text = match &file.to_vec()?[..] {
            [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
            [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
            [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
        };
        text.ok_or_else(|| Error::damaged("the file is not UTF-8 text").at(self).hint("save it again as UTF-8"))
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
