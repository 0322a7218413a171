//! Results as lines for people. Scripts should use `--json`, as this wording can change.

use std::collections::BTreeMap;
use std::time::Duration;

use unshard::{Inspection, OptimizerInfo, Rating, Scan, ScannedFile, SourceInfo, Summary, TensorInfo};

use crate::printer::{inert, is_active};
use crate::sizes;

#[derive(Default)]
struct Lines(Vec<String>);

impl Lines {
    fn field(&mut self, label: &str, text: impl AsRef<str>) {
        self.0.push(format!("{label:<12} {}", text.as_ref()));
    }

    fn list(&mut self, label: &str, items: impl IntoIterator<Item = impl ToString>) {
        const SHOWN: usize = 20;
        let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
        match items.len() {
            0 => {}
            1..=SHOWN => self.field(label, items.join(", ")),
            all => {
                self.field(label, format!("{} and {} more (--json lists all)", items[..SHOWN].join(", "), all - SHOWN))
            }
        }
    }

    fn source(&mut self, source: &SourceInfo) {
        self.field("Source", &source.path);
        let facts =
            [source.world.map(|world| plural(world as usize, "rank")), source.step.map(|step| format!("step {step}"))];
        self.field(
            "Format",
            facts.into_iter().flatten().fold(source.description.clone(), |text, fact| format!("{text}, {fact}")),
        );
    }

    fn weights(&mut self, tensors: usize, parameters: u64, dtypes: &BTreeMap<String, u64>) {
        let share = |(dtype, count): (&String, &u64)| {
            if dtypes.len() == 1 { dtype.clone() } else { format!("{} {dtype}", sizes::count(*count)) }
        };
        let dtypes = dtypes.iter().map(share).collect::<Vec<_>>().join(", ");
        self.field("Weights", format!("{}, {} values ({dtypes})", plural(tensors, "tensor"), sizes::count(parameters)));
    }

    fn optimizer(&mut self, optimizer: &OptimizerInfo) {
        let names = if optimizer.names == "numbered" { "numbered, without names" } else { "by name" };
        let slots = if optimizer.slots.is_empty() { "no state".to_owned() } else { optimizer.slots.join(", ") };
        self.field("Optimizer", format!("{slots}; {names}"));
        for (index, group) in optimizer.groups.iter().enumerate() {
            let known = ["name", "lr", "weight_decay", "betas", "eps", "momentum"].into_iter();
            let options = known.filter_map(|key| Some(format!(", {key} {}", group.options.get(key)?)));
            self.field(
                &format!("  group {index}"),
                plural(group.params.len(), "tensor") + &options.collect::<String>(),
            );
        }
    }
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn summary(summary: &Summary, elapsed: Duration) -> Vec<String> {
    let mut lines = Lines::default();
    lines.source(&summary.source);
    let files: Vec<_> = summary.files.iter().filter(|file| file.name != ".unshard.json").collect();
    let written = format!("{}: {}, {}", summary.destination, plural(files.len(), "file"), sizes::bytes(summary.bytes));
    if summary.dry_run {
        lines.field("Would write", written);
        files.iter().for_each(|file| lines.field("", format!("{:>8}  {}", sizes::bytes(file.bytes), file.name)));
    } else {
        lines.field("Wrote", format!("{written} in {:.2} s", elapsed.as_secs_f64()));
    }
    lines.weights(summary.tensors, summary.parameters, &summary.dtypes);
    lines.list("Optimizer", summary.optimizer.then_some("written"));
    lines.list("Tied", summary.tied.iter().map(|(alias, stored)| format!("{alias} is stored as {stored}")));
    lines.list("Missing", &summary.missing);
    lines.list("Not written", &summary.not_written);
    summary.notes.iter().for_each(|note| lines.field("Note", note));
    lines.0
}

pub fn inspection(inspection: &Inspection, with_tensors: bool) -> Vec<String> {
    let (mut lines, tensors) = (Lines::default(), &inspection.tensors);
    lines.source(&inspection.source);
    lines.field("Files", format!("{}, {}", inspection.files, sizes::bytes(inspection.bytes)));
    lines.weights(
        tensors.iter().filter(|tensor| tensor.tied_to.is_none()).count(),
        inspection.parameters,
        &inspection.dtypes,
    );
    let widened = tensors.iter().find(|tensor| tensor.dtype != tensor.model_dtype);
    lines.list("Masters", widened.map(|tensor| format!("{}; the model ran in {}", tensor.dtype, tensor.model_dtype)));
    lines.list(
        "Tied",
        tensors.iter().filter_map(|tensor| Some(format!("{} = {}", tensor.name, tensor.tied_to.as_ref()?))),
    );
    lines.list(
        "Unsupported",
        tensors.iter().filter_map(|tensor| Some(format!("{} is {}", tensor.name, tensor.unsupported.as_ref()?))),
    );
    match &inspection.optimizer {
        Some(optimizer) => lines.optimizer(optimizer),
        None => lines.field("Optimizer", "none"),
    }
    lines.list("Other state", &inspection.state);
    lines.list("Missing", &inspection.missing);
    if with_tensors {
        lines.0.push(String::new());
        lines.0.extend(tensor_table(tensors));
    }
    lines.0
}

/// One tensor a line and never wrapped, so that `grep` works on it.
fn tensor_table(tensors: &[TensorInfo]) -> Vec<String> {
    let row = |tensor: &TensorInfo| {
        let tie = tensor.tied_to.as_ref().map(|owner| format!("tied to {owner}"));
        let remark = tie.or(tensor.unsupported.clone()).or(tensor.role.clone()).unwrap_or_default();
        [inert(&tensor.name), format!("{:?}", tensor.shape), tensor.dtype.clone(), remark]
    };
    let rows: Vec<[String; 4]> = tensors.iter().map(row).collect();
    let [name, shape, dtype] =
        [0, 1, 2].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(100));
    rows.iter().map(|[a, b, c, d]| format!("{a:name$}  {b:shape$}  {c:dtype$}  {d}").trim_end().to_owned()).collect()
}

fn rating(rating: Rating) -> &'static str {
    match rating {
        Rating::Safe => "safe",
        Rating::Unknown => "unknown",
        _ => "dangerous",
    }
}

pub fn scan(scan: &Scan) -> Vec<String> {
    let mut lines = Vec::new();
    let names = |file: &ScannedFile| file.imports.iter().map(|import| import.name.clone()).collect::<Vec<_>>();
    // A run's shards all import the same, so neighbours that agree share one list.
    for alike in scan.files.chunk_by(|a, b| names(a) == names(b)) {
        lines.extend(
            alike.iter().map(|file| {
                format!("{}{}", file.path, if file.error.is_some() { " (not read to its end)" } else { "" })
            }),
        );
        lines.extend(alike[0].imports.iter().map(|import| format!("  {:<9}  {}", rating(import.rating), import.name)));
        lines.push(String::new());
    }
    let flagged = scan.files.iter().filter(|file| file.rating != Rating::Safe).count();
    lines.push(match (scan.files.len(), flagged) {
        (0, _) => "No pickles.".to_owned(),
        (_, 0) if scan.files.iter().any(|file| file.error.is_some()) => "Some files could not be scanned.".to_owned(),
        (all, 0) => format!("Pickles in {}; every import is safe.", plural(all, "file")),
        (all, _) => format!("Pickles in {}; {flagged} with imports that are not safe.", plural(all, "file")),
    });
    if !scan.fixes.is_empty() {
        lines.push("To get the model without a pickle, and without running one:".to_owned());
        lines.extend(
            scan.fixes
                .iter()
                .map(|words| words.iter().fold(" ".to_owned(), |line, word| format!("{line} {}", quoted(word)))),
        );
    } else if flagged > 0 {
        lines.push("They hold no checkpoint that `unshard convert` can take; `unshard inspect` says why.".to_owned());
    }
    lines
}

/// A word that a shell takes as it is.
fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:@+,".contains(c)) {
        return word.to_owned();
    }
    let spell = |c: char| match c {
        '\'' => r"'\''".to_owned(),
        _ if is_active(c) => c.to_string().bytes().map(|byte| format!(r"'$'\x{byte:02x}''")).collect(),
        _ => c.to_string(),
    };
    format!("'{}'", word.chars().map(spell).collect::<String>())
}
