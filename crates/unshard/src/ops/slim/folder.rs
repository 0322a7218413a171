//! Plans the change of a save that is a folder: its models in the form that `from_pretrained` reads, and of its old
//! files only those that a reader has used.

use indexmap::IndexSet;

use super::change::{Change, Form, open_whole};
use super::second_copy;
use super::survey::real_path;
use crate::checkpoint::{Checkpoint, FileLayout, Layout, Plan};
use crate::containers::json;
use crate::error::listing;
use crate::formats::{hf, run, slim};
use crate::models::{adapter, config};
use crate::ops::convert::{self, Planned};
use crate::ops::open::Opened;
use crate::ops::options::{ConvertOptions, Precision, Target};
use crate::ops::summary::count_by_dtype;
use crate::storage::slimming::{Pending, Record};
use crate::storage::{Place, commit};
use crate::training::nested::Further;
use crate::transforms::cast;
use crate::{Error, ErrorKind, Result};

/// The sizes of shard that are tried, until the new shards' names are not those of the old ones.
const SHARD_SIZES: [u64; 3] = [5_000_000_000, 2_000_000_000, u64::MAX];

/// One change for each folder in `step` that has training state of its own, as verl's actor and critic do.
pub fn changes(step: &Place, dtype: Precision) -> Result<Vec<Change>> {
    let main = open_whole(step, None)?;
    let mut units = Vec::new();
    let mut fellows = Vec::new();
    for member in &main.save.others {
        let opened = open_whole(step, Some(&member.key))?;
        if !member.is_part && has_own_folder(&opened) {
            units.push(Unit::at(&member.place, dtype)?);
        } else {
            fellows.push((member.key.clone(), opened));
        }
    }
    match main.save.member.as_ref().filter(|member| !member.is_part && has_own_folder(&main)) {
        Some(member) => units.push(Unit::at(&member.place, dtype)?),
        None => units.push(Unit { folder: step.clone(), main, fellows, dtype }),
    }
    units.iter().filter_map(|unit| unit.change().transpose()).collect()
}

fn has_own_folder(Opened { save, .. }: &Opened) -> bool {
    save.top.is_some() && save.top != save.home
}

/// The models that share one folder's training state.
struct Unit {
    folder: Place,
    main: Opened,
    /// The others that have files of their own, by key.
    fellows: Vec<(String, Opened)>,
    dtype: Precision,
}

impl Unit {
    fn at(folder: &Place, dtype: Precision) -> Result<Self> {
        let main = open_whole(folder, None)?;
        let mut fellows = Vec::new();
        for member in &main.save.others {
            fellows.push((member.key.clone(), open_whole(folder, Some(&member.key))?));
        }
        Ok(Self { folder: folder.clone(), main, fellows, dtype })
    }

    fn models(&self) -> impl Iterator<Item = &Opened> {
        [&self.main].into_iter().chain(self.fellows.iter().map(|(_, opened)| opened))
    }

    fn change(&self) -> Result<Option<Change>> {
        if self.main.checkpoint.weights.is_empty() {
            return Err(Error::invalid("it has no weights"));
        }
        if let Some(error) = self.models().find_map(|model| model.checkpoint.state_withheld.clone()) {
            return Err(error);
        }
        let mut files: IndexSet<Place> = self.models().flat_map(|m| slim::files_of(&m.save, &m.checkpoint)).collect();
        let is_ready = self.models().all(|model| slim::has_model_files(&model.save));
        // A model in a folder of its own cannot be exchanged from here.
        let stays = is_ready && (self.main.save.member.is_some() || !self.models().any(|model| self.casts(model)));
        let change = if stays {
            files.retain(slim::is_training_state);
            Change::new(self.folder.clone(), Layout::new(), self.paths_of(&files)?, Form::Folder(Record::default()))
        } else {
            self.models().try_for_each(second_copy::check_is_redundant)?;
            self.rewrite(self.paths_of(&files)?)?
        };
        let has_optimizer = self.models().any(|model| model.checkpoint.had_optimizer());
        if change.bytes_freed() == 0 && (!has_optimizer || change.removed.is_empty()) {
            return Ok(None);
        }
        self.check_holds_no_other_save()?;
        Ok(Some(change))
    }

    /// Once the shards are gone, the folder would stand for that save and not for its model.
    fn check_holds_no_other_save(&self) -> Result<()> {
        for inner in self.folder.list()?.iter().map(|name| self.folder.join(name)).filter(Place::is_folder) {
            let mut read = self.models().flat_map(|model| &model.checkpoint.origin.files);
            if !read.any(|file| file.path().starts_with(inner.path())) && run::is_frameworks_save(&inner) {
                return Err(Error::invalid(format_args!("it holds another checkpoint, `{}`", inner.name())));
            }
        }
        Ok(())
    }

    /// Whether `--dtype` changes any of the model's weights.
    fn casts(&self, model: &Opened) -> bool {
        let mut cast = model.checkpoint.clone();
        cast::for_export(&mut cast, self.dtype, None, &mut Plan::default());
        count_by_dtype(&cast) != count_by_dtype(&model.checkpoint)
    }

    /// The paths of `files` in the folder. It fails for one that lies elsewhere, even through a link.
    fn paths_of(&self, files: &IndexSet<Place>) -> Result<Vec<String>> {
        let real_folder = real_path(&self.folder);
        let mut paths = Vec::new();
        for file in files {
            let is_inside = file.archive_depth() == 0 && real_path(&file.parent()).starts_with(&real_folder);
            let path = file.path().strip_prefix(self.folder.path()).ok().and_then(|path| path.to_str());
            let path = path.filter(|_| is_inside && self.folder.link_target().is_none());
            paths.push(path.ok_or_else(|| Error::invalid(format_args!("{file} lies outside its folder")))?.to_owned());
        }
        Ok(paths)
    }

    /// Writes the models anew, in place of the files at the paths `old`.
    fn rewrite(&self, old: Vec<String>) -> Result<Change> {
        let pending = Pending::in_folder(&self.folder)?;
        let is_taken =
            |name: &str| self.folder.join(name).is_file() && !pending.as_ref().is_some_and(|p| p.hides(name));
        let mut notes = Vec::new();
        let mut layout = Layout::new();
        for shard_size in SHARD_SIZES {
            notes.clear();
            layout = self.lay_out(shard_size, &mut notes)?;
            if !layout.iter().any(|file| hf::is_shard(&file.name) && is_taken(&file.name)) {
                break;
            }
        }
        let entry = layout.last().map(|file| file.name.clone()).unwrap_or_default();
        // The user's own weights could be replaced, or be read in place of the model.
        let mut strangers = self.folder.list()?;
        strangers.extend(layout.iter().map(|file| file.name.clone()).filter(|name| name.contains('/')));
        strangers.retain(|name| hf::is_loaded_as_model(name) && is_taken(name) && !old.contains(name));
        let written = layout.iter().map(|file| &file.name).filter(|name| slim::is_other_state(name));
        strangers.extend(written.filter(|name| is_taken(name)).cloned());
        if !strangers.is_empty() {
            return Err(Error::invalid(format_args!("a model would clash with its {}", listing(strangers))));
        }
        // A tokenizer and its kin are there already. A config is replaced, as it names the dtype.
        let mut kept = Vec::new();
        for file in layout.iter().filter(|file| is_taken(&file.name) && !old.contains(&file.name)) {
            if !config::is_config(&file.name)
                || config::is_deepspeed_config(&json::read(&self.folder.join(&file.name))?)
            {
                kept.push(file.name.clone());
            }
        }
        layout.retain(|file| !kept.contains(&file.name));
        let names: Vec<String> = layout.iter().map(|file| file.name.clone()).collect();
        layout.insert(0, FileLayout::of_bytes(commit::MANIFEST, &commit::manifest(names.clone(), false)));

        let others = names.iter().filter(|name| **name != entry).cloned();
        let (mut replacing, added): (Vec<_>, Vec<_>) = others.partition(|name| is_taken(name));
        replacing.push(commit::MANIFEST.to_owned());
        let record = Record { added, entry: Some(entry), replacing, ..Record::default() };
        let removed = old.into_iter().filter(|name| !names.contains(name)).collect();
        let mut change = Change::new(self.folder.clone(), layout, removed, Form::Folder(record));
        let has_masters = self.main.checkpoint.weights.values().any(|weight| weight.master.is_some());
        if has_masters && !matches!(self.dtype, Precision::Keep | Precision::Fp32) {
            notes.push("the fp32 masters are rounded, and then gone; --dtype keep keeps them".to_owned());
        } else if !matches!(self.dtype, Precision::Fp32) && self.casts(&self.main) {
            notes.push("the weights are cast, and their old values are gone; --dtype keep keeps them".to_owned());
        }
        change.notes = notes;
        Ok(change)
    }

    /// The files of every model, with that which stands for the main one last.
    fn lay_out(&self, shard_size: u64, notes: &mut Vec<String>) -> Result<Layout> {
        let source = &self.main.checkpoint;
        let mut layout = Layout::new();
        let in_files = self.fellows.iter().map(|(key, opened)| (key.clone(), opened.checkpoint.clone()));
        for (key, model) in in_files.chain(Further::of(source).models) {
            self.folder.join_untrusted(&key)?;
            let mut planned = self.plan(Some(&key), &model, shard_size, notes)?;
            planned.rename_files(|name| Some(format!("{key}/{name}")));
            notes.push(format!("the model `{key}` has a folder of that name"));
            layout.extend(planned.layout);
        }
        let main = self.plan(None, source, shard_size, notes)?;
        if let Some(file) = slim::other_state(source, main.summary.target != Target::Hf)? {
            notes.push(format!("{} has what is neither a model nor known to be training state", file.name));
            layout.push(file);
        }
        layout.extend(main.layout);
        if !layout.last().is_some_and(|file| hf::is_member(&file.name)) {
            return Err(Error::unsupported("its model has no one file that stands for it"));
        }
        Ok(layout)
    }

    /// For `from_pretrained` if that loses no weights and can be done, and else under the model's own names.
    fn plan(&self, key: Option<&str>, model: &Checkpoint, shard_size: u64, notes: &mut Vec<String>) -> Result<Planned> {
        let mut options =
            ConvertOptions { dtype: self.dtype, max_shard_size: Some(shard_size), ..ConvertOptions::default() };
        options.read.key = key.map(str::to_owned);
        let path = self.folder.path();
        let why = match convert::plan_alone(path, Target::Hf, &options) {
            _ if adapter::is_with_its_base(model) => "the base model would be lost from an adapter's file".to_owned(),
            Err(error) if error.kind() != ErrorKind::Io => error.detail(),
            planned => return planned,
        };
        notes.push(format!("the weights keep their own names, as {why}"));
        convert::plan_alone(path, Target::Safetensors, &options)
    }
}
