//! One folder per framework. A reader turns files into a [`Checkpoint`](crate::checkpoint::Checkpoint), a writer
//! turns one into a [`Layout`](crate::checkpoint::Layout), and neither moves tensor bytes. The modules beside the
//! folders are shared by several formats.

pub mod dcp;
pub mod deepspeed;
mod detect;
pub mod hf;
pub mod megatron;
mod nested;
mod numbered;
pub mod resume;
mod rounding;
pub mod torch;
pub mod trainer;
mod ungathered;
pub mod unshard;

use std::collections::BTreeMap;
use std::fmt::Display;

pub use detect::open;

use crate::checkpoint::{Dtype, Tensor, Value};
use crate::storage::Place;
use crate::{Error, Result, engine};

pub const GATHER_HINT: &str =
    "if the nodes saved to their own disks, pass the other nodes' folders with --also; otherwise use an earlier step";

/// What training scripts call their step counter.
pub const STEP_KEYS: &[&str] = &["global_step", "global_steps", "step", "iteration", "iter_num"];

/// What the caller wants of a checkpoint.
#[derive(Default)]
pub struct Reading {
    pub tag: Option<String>,
    pub key: Option<String>,
    /// Folders with other nodes' files.
    pub also: Vec<Place>,
    /// The stored weights are all that is wanted, so the optimizer's files may be unusable.
    pub stored_weights_only: bool,
    /// Whether to make the checks that sample tensor values.
    pub checks_values: bool,
    /// The user chose the masters, even if they contradict the stored weights.
    pub insists_on_masters: bool,
}

/// A folder's files by name.
pub type Listing = BTreeMap<String, Place>;

impl Reading {
    /// The files of `folder`, and those that it lacks from its counterparts on other nodes. Each `also` folder may
    /// stand for `folder` itself or for one of its parents.
    fn list(&self, folder: &Place) -> Result<Listing> {
        let mut files = Listing::new();
        let tail = [folder.parent().parent().name(), folder.parent().name(), folder.name()];
        let counterpart = |also: &Place| {
            let candidates =
                (0..tail.len()).map(|skip| tail[skip..].iter().fold(also.clone(), |place, name| place.join(name)));
            candidates.into_iter().find(Place::is_folder).unwrap_or_else(|| also.clone())
        };
        for place in [folder.clone()].into_iter().chain(self.also.iter().map(counterpart)) {
            for name in place.list()? {
                files.entry(name).or_insert_with_key(|name| place.join(name));
            }
        }
        Ok(files)
    }
}

/// The numbers in `text` where `pattern` has `#`, if the rest is equal.
pub fn numbers_in<const N: usize>(text: &str, pattern: &str) -> Option<[u64; N]> {
    let mut literals = pattern.split('#');
    let mut rest = text.strip_prefix(literals.next()?)?;
    let mut numbers = [0; N];
    for (number, literal) in numbers.iter_mut().zip(literals) {
        let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
        (*number, rest) = (digits.parse().ok()?, after.strip_prefix(literal)?);
    }
    rest.is_empty().then_some(numbers)
}

/// A counter such as Adam's `step`, which is a number or a tensor of one element.
pub fn scalar(value: &Value) -> Result<Option<f64>> {
    Ok(match value {
        Value::Int(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        Value::Tensor(tensor) if tensor.count() == 1 => {
            let tensor = tensor.cast(Dtype::F64);
            let bytes = engine::read("step", &tensor, 0..1)?;
            match (tensor.dtype(), bytes.first_chunk(), bytes.first_chunk()) {
                (Dtype::F64, Some(&wide), _) => Some(f64::from_le_bytes(wide)),
                (Dtype::I64, Some(&wide), _) => Some(i64::from_le_bytes(wide) as f64),
                (Dtype::I32, _, Some(&word)) => Some(i32::from_le_bytes(word).into()),
                _ => None,
            }
        }
        _ => None,
    })
}

/// Fails with a file whose step counter differs from that of most.
fn check_same_step<'a>(counters: impl Iterator<Item = (&'a Place, &'a Value)>) -> Result<()> {
    let mut steps = Vec::new();
    for (place, counter) in counters {
        steps.extend(scalar(counter)?.map(|step| (step, place)));
    }
    steps.sort_by(|a, b| a.0.total_cmp(&b.0));
    let Some(&(usual, example)) = steps.get(steps.len() / 2) else { return Ok(()) };
    steps
        .iter()
        .find(|(step, _)| *step != usual)
        .map_or(Ok(()), |(step, odd)| Err(other_step(odd, step, example, usual)))
}

fn other_step(odd: &Place, odd_step: impl Display, usual: &Place, usual_step: impl Display) -> Error {
    Error::damaged("the file is from another step")
        .at(odd)
        .compare(format_args!("step {usual_step}, as in {}", usual.name()), format_args!("step {odd_step}"))
        .hint(
            "files of two saves are mixed, as a job that dies while saving over a folder leaves them; use another step",
        )
}

/// A digest of a tensor's first and last values, to tell which weight a master rounds to.
fn fingerprint(name: &str, tensor: &Tensor) -> Result<u32> {
    const SAMPLE: u64 = 1024;
    let (count, mut digest) = (tensor.count(), crc32fast::Hasher::new());
    for range in [0..count.min(SAMPLE), count.saturating_sub(SAMPLE).max(count.min(SAMPLE))..count] {
        digest.update(&engine::read(name, tensor, range)?);
    }
    Ok(digest.finalize())
}

fn no_names() -> Error {
    Error::ambiguous("the optimizer state is only numbered, and the files do not show which parameter is which")
        .hint("convert the weights alone, or keep the numbers with --to torch --optimizer")
}
