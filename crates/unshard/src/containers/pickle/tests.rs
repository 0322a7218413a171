use proptest::prelude::*;

use super::{Interpreter, Stream};
use crate::checkpoint::Value;
use crate::containers::json;
use crate::storage::Extent;
use crate::{ErrorKind, Result, testing};

fn stream(bytes: &[u8]) -> Stream {
    Stream::new(Extent::in_memory("test", bytes.to_vec()))
}

fn load(bytes: &[u8]) -> Result<Value> {
    let pickle = stream(bytes).next_pickle()?;
    Interpreter::new(&pickle, ()).value(pickle.root())
}

fn as_json(bytes: &[u8]) -> String {
    json::to_strict(&load(bytes).unwrap()).to_string()
}

fn refusal(bytes: &[u8]) -> (ErrorKind, String) {
    load(bytes).err().map(|error| (error.kind(), error.summary())).expect("the pickle should be refused")
}

#[test]
fn a_list_that_is_filled_after_it_was_remembered_is_whole_at_each_mention() {
    assert_eq!(as_json(b"\x80\x02]q\x00h\x00K\x07a\x86."), "[[7],[7]]");
}

#[test]
fn integers_keep_their_sign_and_width() {
    assert_eq!(
        as_json(b"\x80\x02(J\xff\xff\xff\xff\x8a\x00\x8a\x02\x00\x80\x8a\x06\x01\0\0\0\0\x01M\xff\xfft."),
        "[-1,0,-32768,1099511627777,65535]"
    );
}

#[test]
fn a_list_that_holds_itself_ends_in_a_marker() {
    assert!(matches!(load(b"\x80\x02]q\x00h\x00a.").unwrap().at(0), Value::Cycle));
}

#[test]
fn deep_nesting_is_refused_however_it_is_built() {
    let direct = [&b"\x80\x02N"[..], &b"\x85".repeat(100_000), b"."].concat();
    // Each level is first met near the top, so only the remembered heights show the depth.
    let through_the_memo = [&b"\x80\x02(Nq\x00"[..], &b"h\x00\x85q\x00".repeat(2000), b"l."].concat();
    for bytes in [direct, through_the_memo, b"(".repeat(100_000)] {
        assert!(matches!(refusal(&bytes), (ErrorKind::Limit, text) if text.contains("nesting")));
    }
}

#[test]
fn a_billion_repeats_are_refused() {
    let bytes = [&b"\x80\x02N"[..], &b"2\x86".repeat(60), b"."].concat();
    assert!(matches!(refusal(&bytes), (ErrorKind::Limit, text) if text.contains("repeats")));
}

#[test]
fn a_length_is_checked_against_the_file() {
    assert!(refusal(b"\x80\x04\x8e\xff\xff\xff\xff\xff\xff\xff\x7f.").1.contains("cut short"));
}

#[test]
fn imports_are_seen_in_every_spelling_and_before_a_break() {
    let mut stream = stream(b"(S'x'\nios\nsystem\nVbuiltins\np7\n0g7\n\x8c\x04eval\x93\xff");
    assert!(stream.next_pickle().is_err());
    let imports: Vec<_> = stream.imports.names.iter().map(|(module, name)| format!("{module}.{name}")).collect();
    assert_eq!(imports, ["os.system", "builtins.eval"]);
}

proptest! {
    #![proptest_config(testing::seeded(3000))]

    #[test]
    fn any_run_of_opcodes_ends_without_a_panic(
        opcodes in prop::collection::vec(prop::sample::select(&b"()].012}NKMabehqstuRQolcid\n\x00\x01\x81\x85\x86\x8f\x90\x92\x93\x94"[..]), 0..40)
    ) {
        if let Err(error) = load(&opcodes) {
            prop_assert_eq!(error.kind(), ErrorKind::Damaged);
        }
    }
}
