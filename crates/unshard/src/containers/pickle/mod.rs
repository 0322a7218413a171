//! Pickles as data. Nothing is imported and nothing is called: a global is a name, and a call is a record.
//!
//! Parsing gives a [`Pickle`], a graph in one arena, which keeps shared references and cycles and costs little.
//! The parts that a reader needs are then turned into [`Value`](crate::checkpoint::Value) trees.

mod imports;
mod opcode;
mod parse;
pub mod restrict;
mod values;
mod write;

use std::sync::Arc;

use indexmap::IndexSet;

pub use imports::Imports;
pub use parse::Stream;
pub use values::{Interpreter, Rules};
pub use write::*;

/// A range of the pickle's bytes, or of its arena of tuple members.
#[derive(Clone, Copy)]
pub struct Slice {
    start: u32,
    len: u32,
}

impl Slice {
    fn of<T>(self, all: &[T]) -> &[T] {
        &all[self.start as usize..][..self.len as usize]
    }
}

#[derive(Clone, Copy)]
pub enum Item {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    BigInt(Slice),
    Text(Slice),
    Bytes(Slice),
    /// An index into the imports.
    Global(u32),
    Node(u32),
}

/// What can be shared, or filled after it was made. Dicts hold keys and values in turn.
enum Node {
    Tuple(Slice),
    List(Vec<Item>),
    Dict(Vec<Item>),
    Set(Vec<Item>),
    FrozenSet(Vec<Item>),
    Persistent(Item),
    Call(Box<Call>),
}

struct Call {
    class: Item,
    is_new: bool,
    args: Item,
    state: Item,
    items: Vec<Item>,
    entries: Vec<Item>,
}

pub struct Pickle {
    bytes: Arc<Vec<u8>>,
    nodes: Vec<Node>,
    members: Vec<Item>,
    imports: IndexSet<(String, String)>,
    root: Item,
}

impl Pickle {
    pub fn root(&self) -> Item {
        self.root
    }

    pub fn text(&self, item: Item) -> Option<&str> {
        let Item::Text(slice) = item else { return None };
        std::str::from_utf8(slice.of(&self.bytes)).ok()
    }

    fn node(&self, item: Item) -> Option<&Node> {
        if let Item::Node(index) = item { self.nodes.get(index as usize) } else { None }
    }

    /// The pairs of a dict, or of an object that was filled like one.
    pub fn entries(&self, item: Item) -> &[[Item; 2]] {
        match self.node(item) {
            Some(Node::Dict(entries)) => entries.as_chunks().0,
            Some(Node::Call(call)) => call.entries.as_chunks().0,
            _ => &[],
        }
    }

    /// A field of an object whose state is a dict.
    pub fn attribute(&self, object: Item, name: &str) -> Item {
        let Some(Node::Call(call)) = self.node(object) else { return Item::None };
        self.entries(call.state)
            .iter()
            .find(|[key, _]| self.text(*key) == Some(name))
            .map_or(Item::None, |[_, value]| *value)
    }

    /// Every reference to data outside the pickle.
    pub fn persistent_ids(&self) -> impl Iterator<Item = Item> {
        self.nodes.iter().filter_map(|node| if let Node::Persistent(id) = node { Some(*id) } else { None })
    }
}

#[cfg(test)]
mod tests;
