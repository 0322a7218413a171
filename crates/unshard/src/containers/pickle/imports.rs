//! What pickles would import.

use indexmap::IndexSet;

use super::{Call, Item, Node, Pickle};

#[derive(Default)]
pub struct Imports {
    /// `(module, name)` of each global, in the order of first mention.
    pub names: IndexSet<(String, String)>,
    /// Whether `getattr` does more than Python's own pickler has it do: fetch an enum member or a nested class.
    pub has_free_getattr: bool,
}

impl Imports {
    pub fn merge(&mut self, other: Self) {
        self.names.extend(other.names);
        self.has_free_getattr |= other.has_free_getattr;
    }

    pub(super) fn add(&mut self, pickle: &Pickle) {
        self.names.extend(pickle.imports.iter().cloned());
        for module in ["builtins", "__builtin__"] {
            let index = pickle.imports.get_index_of(&(module.to_owned(), "getattr".to_owned()));
            self.has_free_getattr |= index.is_some_and(|index| !only_fetches_members(pickle, index as u32));
        }
    }
}

fn only_fetches_members(pickle: &Pickle, getattr: u32) -> bool {
    let is_getattr = |item: &Item| matches!(item, Item::Global(index) if *index == getattr);
    let fetches_member = |call: &Call| match pickle.node(call.args) {
        Some(Node::Tuple(args)) => match args.of(&pickle.members) {
            [Item::Global(_), name] => pickle.text(*name).is_some_and(|name| name.starts_with(char::is_uppercase)),
            _ => false,
        },
        _ => false,
    };
    let mut calls = pickle.nodes.iter().filter_map(|node| if let Node::Call(call) = node { Some(call) } else { None });
    let is_passed_on = |node: &Node| match node {
        Node::Tuple(members) => members.of(&pickle.members).iter().any(is_getattr),
        Node::List(items) | Node::Dict(items) | Node::Set(items) | Node::FrozenSet(items) => {
            items.iter().any(is_getattr)
        }
        Node::Persistent(id) => is_getattr(id),
        Node::Call(call) => call.items.iter().chain(&call.entries).chain([&call.state]).any(is_getattr),
    };
    calls.clone().any(|call| is_getattr(&call.class))
        && calls.all(|call| !is_getattr(&call.class) || fetches_member(call))
        && !pickle.nodes.iter().any(is_passed_on)
}
