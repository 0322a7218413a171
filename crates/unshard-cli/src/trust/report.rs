//! Verdicts as lines for people.

use unshard::{Change, Diff, ListedCheckpoint, Listing, TensorDiff, Verification};

use crate::lines::{Lines, plural, table};
use crate::sizes;

/// A run that has diverged has a finding in every tensor.
const FINDINGS_OF_A_KIND: usize = 50;

pub fn verification(verification: &Verification) -> Vec<String> {
    let mut lines = Lines::default();
    let findings = &verification.findings;
    if let Some(source) = &verification.source {
        lines.source(source);
    }
    lines.field("Files", format!("{}, {}", verification.files, sizes::bytes(verification.bytes)));
    for alike in findings.chunk_by(|a, b| a.kind == b.kind) {
        let (shown, rest) = alike.split_at(alike.len().min(FINDINGS_OF_A_KIND));
        for finding in shown {
            lines.field("Finding", finding.to_string());
        }
        if !rest.is_empty() {
            lines.field("", format!("and {} more of this kind (--json lists all)", rest.len()));
        }
    }
    lines.list("Missing", &verification.missing);
    for what in &verification.unchecked {
        lines.field("Not checked", what);
    }
    let sound = if verification.quick { "complete" } else { "no damage found" };
    let verdict = match (verification.ok, verification.resumable) {
        (false, _) => format!("DAMAGED, {}; do not resume from it", plural(findings.len(), "finding")),
        (true, true) => format!("{sound}; it can resume training"),
        // The warning may be of a delta's missing base, and such a delta can hold more than weights.
        (true, false) if verification.quick && !verification.warnings.is_empty() => {
            format!("{sound}; training cannot resume from it")
        }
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
    let identical = diff.tensors.iter().filter(|tensor| tensor.change == Change::Identical).count();
    let close = diff.tensors.iter().filter(|tensor| tensor.change == Change::Close).count();
    let all = diff.tensors.len();
    // Where everything is identical, there is nothing to tell apart.
    if identical < all {
        let heading = ["tensor", "max |a-b|", "relative", ""].map(str::to_owned);
        lines.0.push(String::new());
        lines.0.extend(table([heading].into_iter().chain(diff.tensors.iter().map(tensor_row))));
        lines.0.push(String::new());
    }
    for note in &diff.notes {
        lines.field("Note", note);
    }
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

/// A difference, or a dash where there is none to measure.
fn number(number: Option<f64>) -> String {
    match number {
        None => "-".to_owned(),
        Some(0.0) => "0".to_owned(),
        Some(number) => format!("{number:.3e}"),
    }
}

fn tensor_row(tensor: &TensorDiff) -> [String; 4] {
    let [a, b] = tensor.dtypes.clone().map(Option::unwrap_or_default);
    let [a_shape, b_shape] = tensor.shapes.clone().map(Option::unwrap_or_default);
    let mut remarks = Vec::new();
    match tensor.change {
        Change::Identical => remarks.push("unchanged".to_owned()),
        Change::Close => remarks.push("close".to_owned()),
        Change::Shape => remarks.push(format!("shape {a_shape:?} and {b_shape:?}")),
        Change::OnlyA => remarks.push("only in A".to_owned()),
        Change::OnlyB => remarks.push("only in B".to_owned()),
        _ => {}
    }
    if a != b && !a.is_empty() && !b.is_empty() {
        remarks.push(format!("dtype {a} and {b}"));
    }
    if tensor.changed > 0 {
        remarks.push(format!("{} changed", plural(tensor.changed as usize, "value")));
    }
    if tensor.not_finite > 0 {
        remarks.push(format!("{} NaN or infinite", tensor.not_finite));
    }
    [tensor.name.clone(), number(tensor.max_abs), number(tensor.relative), remarks.join(", ")]
}

pub fn listing(listing: &Listing) -> Vec<String> {
    if listing.checkpoints.is_empty() {
        return vec!["No checkpoints.".to_owned()];
    }
    let heading = ["step", "size", "path", "state"].map(str::to_owned);
    table([heading].into_iter().chain(listing.checkpoints.iter().map(checkpoint_row)))
}

fn checkpoint_row(listed: &ListedCheckpoint) -> [String; 4] {
    let state = match &listed.problem {
        Some(problem) if listed.unreadable => format!("could not be read: {problem}"),
        Some(problem) => format!("not complete: {problem}"),
        None if listed.resumable => "complete".to_owned(),
        None => "complete, weights only".to_owned(),
    };
    let step = listed.step.map_or_else(|| "-".to_owned(), |step| step.to_string());
    [step, sizes::bytes(listed.bytes), listed.path.clone(), state]
}
