//! The labelled lines that reports for people are made of.

use std::collections::BTreeMap;

use unshard::{OptimizerInfo, SourceInfo};

use crate::printer::inert;
use crate::sizes;

/// The keys of what DeepSpeed keeps for itself, which mean nothing to most of its users.
const DEEPSPEEDS_KEYS: [&str; 9] = [
    "loss_scaler",
    "dynamic_loss_scale",
    "overflow",
    "clip_grad",
    "ds_config",
    "ds_version",
    "skipped_steps",
    "global_steps",
    "global_samples",
];

/// A report, in which each line is a label and its text.
#[derive(Default)]
pub struct Lines(pub Vec<String>);

impl Lines {
    pub fn field(&mut self, label: &str, text: impl AsRef<str>) {
        self.0.push(format!("{label:<12} {}", text.as_ref()));
    }

    /// One line with the first few items, or no line if there are none.
    pub fn list(&mut self, label: &str, items: impl IntoIterator<Item = impl ToString>) {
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

    /// As [`Self::list`], for the keys of training state. DeepSpeed's own count as one item.
    pub fn state(&mut self, label: &str, keys: &[String]) {
        let is_deepspeeds = keys.iter().any(|key| key == "ds_version");
        let others = keys.iter().map(String::as_str).filter(|key| !is_deepspeeds || !DEEPSPEEDS_KEYS.contains(key));
        self.list(label, others.chain(is_deepspeeds.then_some("DeepSpeed's own settings and counters")));
    }

    pub fn source(&mut self, source: &SourceInfo) {
        self.field("Source", &source.path);
        let mut facts = vec![source.description.clone()];
        if let Some(world) = source.world {
            facts.push(plural(world as usize, "rank"));
        }
        if let Some(step) = source.step {
            facts.push(format!("step {step}"));
        }
        self.field("Format", facts.join(", "));
    }

    pub fn weights(&mut self, tensors: usize, parameters: u64, dtypes: &BTreeMap<String, u64>) {
        let mut shares = Vec::new();
        for (dtype, count) in dtypes {
            shares.push(if dtypes.len() == 1 { dtype.clone() } else { format!("{} {dtype}", sizes::count(*count)) });
        }
        let dtypes = shares.join(", ");
        self.field("Weights", format!("{}, {} values ({dtypes})", plural(tensors, "tensor"), sizes::count(parameters)));
    }

    pub fn optimizer(&mut self, optimizer: &OptimizerInfo) {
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

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// One row a line and never wrapped, so that `grep` works on it.
pub fn table(rows: impl Iterator<Item = [String; 4]>) -> Vec<String> {
    let rows: Vec<[String; 4]> = rows.map(|row| row.map(|cell| inert(&cell))).collect();
    let [first, second, third] =
        [0, 1, 2].map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(100));
    rows.iter().map(|[a, b, c, d]| format!("{a:first$}  {b:second$}  {c:third$}  {d}").trim_end().to_owned()).collect()
}
