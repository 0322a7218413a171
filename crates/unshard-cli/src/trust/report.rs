//! Verdicts as lines for people.

use unshard::{Change, Diff, ListedCheckpoint, Listing, TensorDiff, Verification};

use crate::lines::{Lines, plural, table};
use crate::sizes;

/// A run that has diverged has a finding in every tensor.
const FINDINGS_OF_A_KIND: usize = 50;

pub fn verification(verification: &Verification) -> Vec<String> {
    let (mut lines, findings) = (Lines::default(), &verification.findings);
    verification.source.iter().for_each(|source| lines.source(source));
    lines.field("Files", format!("{}, {}", verification.files, sizes::bytes(verification.bytes)));
    for alike in findings.chunk_by(|a, b| a.kind == b.kind) {
        let (shown, rest) = alike.split_at(alike.len().min(FINDINGS_OF_A_KIND));
        shown.iter().for_each(|finding| lines.field("Finding", finding.to_string()));
        lines.list("", (!rest.is_empty()).then(|| format!("and {} more of this kind (--json lists all)", rest.len())));
    }
    lines.list("Missing", &verification.missing);
    verification.unchecked.iter().for_each(|what| lines.field("Not checked", what));
    let sound = if verification.quick { "complete" } else { "no damage found" };
    let verdict = match (verification.ok, verification.resumable) {
        (false, _) => format!("DAMAGED, {}; do not resume from it", plural(findings.len(), "finding")),
        (true, true) => format!("{sound}; it can resume training"),
        (true, false) => format!("{sound}; it holds weights only"),
    };
    lines.field("Verdict", verdict);
    lines.list("Hint", findings.iter().find_map(|finding| finding.hint.as_ref()));
    lines.0
}

pub fn diff(diff: &Diff) -> Vec<String> {
    let mut lines = Lines::default();
    for (label, side) in [("A", &diff.a), ("B", &diff.b)] {
        let step = side.step.map_or_else(String::new, |step| format!(", step {step}"));
        lines.field(label, format!("{} ({}{step})", side.path, side.description));
    }
    let count = |wanted: &[Change]| diff.tensors.iter().filter(|tensor| wanted.contains(&tensor.change)).count();
    let (identical, close, all) = (count(&[Change::Identical]), count(&[Change::Close]), diff.tensors.len());
    // Where everything is identical, there is nothing to tell apart.
    if identical < all {
        let heading = ["tensor", "max |a-b|", "relative", ""].map(str::to_owned);
        lines.0.push(String::new());
        lines.0.extend(table([heading].into_iter().chain(diff.tensors.iter().map(tensor_row))));
        lines.0.push(String::new());
    }
    diff.notes.iter().for_each(|note| lines.field("Note", note));
    let verdict = match (all - identical - close, close) {
        (0, 0) => format!("identical: {}", plural(all, "tensor")),
        (0, _) => format!("the same within the tolerance: {identical} identical, {close} close"),
        (other, _) => {
            format!("DIFFERENT in {other} of {}: {identical} identical, {close} close", plural(all, "tensor"))
        }
    };
    lines.field("Verdict", verdict);
    lines.0
}

fn tensor_row(tensor: &TensorDiff) -> [String; 4] {
    let number = |number: Option<f64>| match number {
        None => "-".to_owned(),
        Some(0.0) => "0".to_owned(),
        Some(number) => format!("{number:.3e}"),
    };
    let [a, b] = tensor.dtypes.clone().map(Option::unwrap_or_default);
    let [a_shape, b_shape] = tensor.shapes.clone().map(Option::unwrap_or_default);
    let outcome = match tensor.change {
        Change::Identical => Some("unchanged".to_owned()),
        Change::Close => Some("close".to_owned()),
        Change::Shape => Some(format!("shape {a_shape:?} and {b_shape:?}")),
        Change::OnlyA => Some("only in A".to_owned()),
        Change::OnlyB => Some("only in B".to_owned()),
        _ => None,
    };
    let remarks = [
        outcome,
        (a != b && !a.is_empty() && !b.is_empty()).then(|| format!("dtype {a} and {b}")),
        (tensor.changed > 0).then(|| format!("{} changed", plural(tensor.changed as usize, "value"))),
        (tensor.not_finite > 0).then(|| format!("{} NaN or infinite", tensor.not_finite)),
    ];
    let remarks: Vec<String> = remarks.into_iter().flatten().collect();
    [tensor.name.clone(), number(tensor.max_abs), number(tensor.relative), remarks.join(", ")]
}

pub fn listing(listing: &Listing) -> Vec<String> {
    if listing.checkpoints.is_empty() {
        return vec!["No checkpoints.".to_owned()];
    }
    let row = |listed: &ListedCheckpoint| {
        let state = match &listed.problem {
            Some(problem) => format!("not complete: {problem}"),
            None if listed.resumable => "complete".to_owned(),
            None => "complete, weights only".to_owned(),
        };
        let step = listed.step.map_or_else(|| "-".to_owned(), |step| step.to_string());
        [step, sizes::bytes(listed.bytes), listed.path.clone(), state]
    };
    table([["step", "size", "path", "state"].map(str::to_owned)].into_iter().chain(listing.checkpoints.iter().map(row)))
}
