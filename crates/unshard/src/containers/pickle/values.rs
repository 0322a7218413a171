//! From the graph to value trees. What is shared stays shared, but is counted at each mention, so that later
//! walks over a tree are bounded in depth and in time without checks of their own.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Call, Item, Node, Pickle, Slice};
use crate::checkpoint::{Global, Object, Value};
use crate::{Error, Result, limits};

/// Strings and bytes up to this long are copied at each mention and count as one value.
const SHORT: u32 = 256;

/// The meaning of what a container adds to plain pickles.
pub trait Rules {
    fn persistent(&mut self, id: Value) -> Result<Value> {
        Ok(Value::call(Value::global("pickle", "persistent_load"), vec![id]))
    }

    fn call(&mut self, object: Object) -> Result<Value> {
        Ok(Value::Object(Arc::new(object)))
    }
}

/// No rules: every call stays a record.
impl Rules for () {}

#[derive(Clone, Default)]
struct Made {
    value: Value,
    size: u64,
    height: usize,
}

pub struct Interpreter<'a, R> {
    pickle: &'a Pickle,
    rules: R,
    /// `None` while a node is being made, which is how a cycle shows.
    nodes: HashMap<u32, Option<Made>>,
    long_strings: HashMap<u32, Value>,
    globals: HashMap<u32, Value>,
    size: u64,
    depth: usize,
    deepest: usize,
}

impl<'a, R: Rules> Interpreter<'a, R> {
    pub fn new(pickle: &'a Pickle, rules: R) -> Self {
        let (nodes, long_strings, globals) = Default::default();
        Self { pickle, rules, nodes, long_strings, globals, size: 0, depth: 0, deepest: 0 }
    }

    pub fn value(&mut self, item: Item) -> Result<Value> {
        self.spend(1, 0)?;
        let pickle = self.pickle;
        Ok(match item {
            Item::None => Value::None,
            Item::Bool(flag) => Value::Bool(flag),
            Item::Int(number) => Value::Int(number),
            Item::Float(number) => Value::Float(number),
            Item::BigInt(slice) => self.string(slice, |bytes| Value::BigInt(bytes.into()))?,
            Item::Bytes(slice) => self.string(slice, |bytes| Value::Bytes(bytes.into()))?,
            Item::Text(slice) => self.string(slice, |bytes| Value::Str(String::from_utf8_lossy(bytes).into()))?,
            Item::Global(index) => {
                let (module, name) = &pickle.imports[index as usize];
                let make = || Value::Global(Arc::new(Global { module: module.clone(), name: name.clone() }));
                self.globals.entry(index).or_insert_with(make).clone()
            }
            Item::Node(index) => self.shared(index)?,
        })
    }

    /// Converts a dict's pair and keeps nothing of it, so that a huge index is walked in little memory.
    pub fn pair_once(&mut self, [key, value]: [Item; 2]) -> Result<(Value, Value)> {
        let pair = (self.value(key)?, self.value(value)?);
        self.nodes = HashMap::new();
        Ok(pair)
    }

    fn spend(&mut self, size: u64, height: usize) -> Result<()> {
        self.size += size;
        self.deepest = self.deepest.max(self.depth + height);
        if self.deepest > limits::NESTING {
            return Err(Error::limit("the pickle is over the limit of 1,000 levels of nesting"));
        }
        if self.size > limits::REPEATED_VALUES + self.pickle.bytes.len() as u64 {
            return Err(Error::limit("the pickle repeats its own values beyond the limit of 10 million"));
        }
        Ok(())
    }

    fn string(&mut self, slice: Slice, make: impl Fn(&[u8]) -> Value) -> Result<Value> {
        let bytes = slice.of(&self.pickle.bytes);
        if slice.len <= SHORT {
            return Ok(make(bytes));
        }
        self.spend(u64::from(slice.len / 16), 0)?;
        Ok(self.long_strings.entry(slice.start).or_insert_with(|| make(bytes)).clone())
    }

    fn shared(&mut self, index: u32) -> Result<Value> {
        match self.nodes.get(&index).cloned() {
            Some(None) => Ok(Value::Cycle),
            Some(Some(made)) => self.spend(made.size, made.height).map(|()| made.value),
            None => {
                self.nodes.insert(index, None);
                let (size_before, deepest_before) = (self.size, std::mem::replace(&mut self.deepest, self.depth));
                self.depth += 1;
                let value = self.node(&self.pickle.nodes[index as usize])?;
                self.depth -= 1;
                let made =
                    Made { value: value.clone(), size: self.size - size_before, height: self.deepest - self.depth };
                self.nodes.insert(index, Some(made));
                self.deepest = self.deepest.max(deepest_before);
                Ok(value)
            }
        }
    }

    fn node(&mut self, node: &Node) -> Result<Value> {
        let set =
            |class, items: Vec<Value>| Value::call(Value::global("builtins", class), vec![Value::List(items.into())]);
        Ok(match node {
            Node::Tuple(members) => Value::Tuple(self.values(members.of(&self.pickle.members))?.into()),
            Node::List(items) => Value::List(self.values(items)?.into()),
            Node::Dict(entries) => Value::Dict(self.pairs(entries)?.into()),
            Node::Set(items) => set("set", self.values(items)?),
            Node::FrozenSet(items) => set("frozenset", self.values(items)?),
            Node::Persistent(id) => self.value(*id).and_then(|id| self.rules.persistent(id))?,
            Node::Call(call) => self.call(call)?,
        })
    }

    fn values(&mut self, items: &[Item]) -> Result<Vec<Value>> {
        let mut values = Vec::with_capacity(items.len());
        for &item in items {
            values.push(self.value(item)?);
        }
        Ok(values)
    }

    fn pairs(&mut self, entries: &[Item]) -> Result<Vec<(Value, Value)>> {
        let mut pairs = Vec::with_capacity(entries.len() / 2);
        for &[key, value] in entries.as_chunks().0 {
            pairs.push((self.value(key)?, self.value(value)?));
        }
        Ok(pairs)
    }

    fn call(&mut self, call: &Call) -> Result<Value> {
        let mut object = Object {
            class: self.value(call.class)?,
            is_new: call.is_new,
            args: self.value(call.args)?.items().to_vec(),
            state: self.value(call.state)?,
            items: self.values(&call.items)?,
            entries: self.pairs(&call.entries)?,
        };
        match (object.class.as_global(), &object.args[..]) {
            // A state dict's `_metadata` is an attribute, not an entry. Python 2 passes the entries as an argument.
            (Some(("collections", "OrderedDict")), args) => {
                let passed = args.first().map_or(&[][..], Value::items).iter();
                object.entries.splice(0..0, passed.map(|pair| (pair.at(0).clone(), pair.at(1).clone())));
                Ok(Value::Dict(object.entries.into()))
            }
            // How protocol 2 spells bytes.
            (Some(("_codecs", "encode")), [Value::Str(text), Value::Str(codec)]) if &**codec == "latin1" => {
                Ok(Value::Bytes(text.chars().map(|point| point as u8).collect()))
            }
            _ => self.rules.call(object),
        }
    }
}
