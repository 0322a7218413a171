//! The pickle machine, with every effect on the outside world left out. It knows the text opcodes of protocols 0
//! and 1 as well, because a file that wants to hide an import from a scan would use them.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexSet;

use super::opcode::*;
use super::{Call, Imports, Item, Node, Pickle, Slice};
use crate::storage::Extent;
use crate::{Error, Result, limits};

const LONGEST_NAME: usize = 1000;
const DEEPEST_STACK: usize = 20_000_000;

/// Pickles back to back, perhaps with other data after them. It reads no further into the file than it must.
pub struct Stream {
    file: Extent,
    bytes: Arc<Vec<u8>>,
    position: usize,
    /// Of all pickles so far, including one that failed half way: Python would have imported those too.
    pub imports: Imports,
}

enum Stop {
    /// The pickle is at least this long.
    Needs(u64),
    Corrupt(&'static str),
    Limit(&'static str),
}

impl Stream {
    pub fn new(file: Extent) -> Self {
        Self { file, bytes: Arc::default(), position: 0, imports: Imports::default() }
    }

    /// For a file that is nothing but a pickle, and has been read.
    pub fn of_bytes(file: Extent, bytes: Vec<u8>) -> Self {
        Self { bytes: Arc::new(bytes), ..Self::new(file) }
    }

    pub fn position(&self) -> u64 {
        self.position as u64
    }

    pub fn next_pickle(&mut self) -> Result<Pickle> {
        loop {
            let mut machine = Machine::new(self.bytes.clone(), self.position);
            let outcome = machine.run();
            self.imports.add(&machine.pickle);
            let at = machine.position;
            let error = match outcome {
                Ok(()) => {
                    self.position = at;
                    return Ok(machine.pickle);
                }
                Err(Stop::Needs(len)) if len > self.file.len => Error::damaged("the pickle is cut short (truncated)")
                    .compare(format_args!("at least {len} bytes"), self.file.len),
                Err(Stop::Needs(len)) if len > limits::PICKLE_BYTES => {
                    Error::limit("the pickle is over the limit of 1 GiB")
                }
                Err(Stop::Needs(len)) => {
                    drop(machine);
                    let len = len.max(8 * self.bytes.len() as u64).clamp(64 << 10, limits::PICKLE_BYTES);
                    self.bytes = Arc::new(self.file.head(len)?);
                    continue;
                }
                Err(Stop::Corrupt(why)) => Error::damaged(format_args!("the pickle is corrupt at byte {at}: {why}")),
                Err(Stop::Limit(what)) => Error::limit(format_args!("the pickle is over the limit of {what}")),
            };
            return Err(error.at(&self.file));
        }
    }
}

struct Machine {
    pickle: Pickle,
    position: usize,
    stack: Vec<Item>,
    marks: Vec<usize>,
    /// Python numbers from 0 up; the map is for any other numbering.
    dense_memo: Vec<Item>,
    sparse_memo: HashMap<u64, Item>,
}

impl Machine {
    fn new(bytes: Arc<Vec<u8>>, position: usize) -> Self {
        let pickle =
            Pickle { bytes, nodes: Vec::new(), members: Vec::new(), imports: IndexSet::new(), root: Item::None };
        Self {
            pickle,
            position,
            stack: Vec::new(),
            marks: Vec::new(),
            dense_memo: Vec::new(),
            sparse_memo: HashMap::new(),
        }
    }

    fn run(&mut self) -> Result<(), Stop> {
        loop {
            let opcode = self.number::<1>()? as u8;
            if opcode == STOP {
                self.pickle.root = self.pop()?;
                return Ok(());
            }
            if let Some(item) = self.step(opcode)? {
                self.stack.push(item);
            }
            if self.stack.len() > DEEPEST_STACK
                || self.pickle.nodes.len() + self.dense_memo.len() > limits::PICKLE_VALUES
            {
                return Err(Stop::Limit("100 million values, or 20 million at once"));
            }
        }
    }

    /// Runs one opcode, and returns what it pushes.
    #[inline]
    fn step(&mut self, opcode: u8) -> Result<Option<Item>, Stop> {
        Ok(Some(match opcode {
            NONE => Item::None,
            NEWTRUE | NEWFALSE => Item::Bool(opcode == NEWTRUE),
            BININT1 => Item::Int(self.number::<1>()? as i64),
            BININT2 => Item::Int(self.number::<2>()? as i64),
            BININT => Item::Int(i64::from(self.number::<4>()? as i32)),
            LONG1 => self.counted::<1>().map(|bytes| self.integer(bytes))?,
            LONG4 => self.counted::<4>().map(|bytes| self.integer(bytes))?,
            BINFLOAT => Item::Float(f64::from_bits(self.number::<8>()?.swap_bytes())),
            SHORT_BINUNICODE | SHORT_BINSTRING => Item::Text(self.counted::<1>()?),
            BINUNICODE | BINSTRING => Item::Text(self.counted::<4>()?),
            BINUNICODE8 => Item::Text(self.counted::<8>()?),
            SHORT_BINBYTES => Item::Bytes(self.counted::<1>()?),
            BINBYTES => Item::Bytes(self.counted::<4>()?),
            BINBYTES8 | BYTEARRAY8 => Item::Bytes(self.counted::<8>()?),
            INT | LONG | FLOAT | STRING | UNICODE => self.line().map(|line| self.literal(opcode, line))?,

            EMPTY_TUPLE => self.tuple_from(self.stack.len()),
            TUPLE1..=TUPLE3 => self.top(usize::from(opcode - TUPLE1) + 1).map(|start| self.tuple_from(start))?,
            TUPLE => self.pop_mark().map(|start| self.tuple_from(start))?,
            EMPTY_LIST => self.node(Node::List(Vec::new())),
            EMPTY_DICT => self.node(Node::Dict(Vec::new())),
            EMPTY_SET => self.node(Node::Set(Vec::new())),
            LIST => self.group().map(|items| self.node(Node::List(items)))?,
            DICT => self.group().map(|items| self.node(Node::Dict(items)))?,
            FROZENSET => self.group().map(|items| self.node(Node::FrozenSet(items)))?,

            BINGET => self.number::<1>().and_then(|key| self.recall(key))?,
            LONG_BINGET => self.number::<4>().and_then(|key| self.recall(key))?,
            GET => self.text_key().and_then(|key| self.recall(key))?,
            DUP => self.stack[self.top(1)?],

            GLOBAL => self.global_in_lines()?,
            STACK_GLOBAL => match (self.pop()?, self.pop()?) {
                (Item::Text(name), Item::Text(module)) => self.global(module, name),
                // Computed at load time, so it could be anything.
                _ => self.import("<computed>".into(), "<computed>".into()),
            },
            EXT1..=EXT4 => {
                self.take(1 << (opcode - EXT1)).map(|_| self.import("copyreg".into(), "<extension>".into()))?
            }
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                if opcode == NEWOBJ_EX {
                    self.pop()?;
                }
                let (args, class) = (self.pop()?, self.pop()?);
                self.call(class, args, opcode)
            }
            INST => {
                let (class, start) = (self.global_in_lines()?, self.pop_mark()?);
                let args = self.tuple_from(start);
                self.call(class, args, opcode)
            }
            OBJ => {
                let start = self.pop_mark()?;
                let args = self.tuple_from((start + 1).min(self.stack.len()));
                self.pop().map(|class| self.call(class, args, opcode))?
            }
            BINPERSID => self.pop().map(|id| self.node(Node::Persistent(id)))?,
            PERSID => self.line().map(|id| self.node(Node::Persistent(Item::Text(id))))?,
            _ => return self.step_without_push(opcode).map(|()| None),
        }))
    }

    #[inline]
    fn step_without_push(&mut self, opcode: u8) -> Result<(), Stop> {
        match opcode {
            PROTO => self.take(1).map(drop),
            FRAME => self.take(8).map(drop),
            READONLY_BUFFER => Ok(()),
            // Each level of nesting opens a mark or two; the exact depth is checked when values are made.
            MARK if self.marks.len() > 4 * limits::NESTING => Err(Stop::Limit("1,000 levels of nesting")),
            MARK => {
                self.marks.push(self.stack.len());
                Ok(())
            }
            POP if self.top(1).is_ok() => self.pop().map(drop),
            POP | POP_MARK => self.group().map(drop),
            BINPUT => self.number::<1>().and_then(|key| self.remember(key)),
            LONG_BINPUT => self.number::<4>().and_then(|key| self.remember(key)),
            PUT => self.text_key().and_then(|key| self.remember(key)),
            MEMOIZE => self.remember((self.dense_memo.len() + self.sparse_memo.len()) as u64),
            APPEND => self.top(1).and_then(|start| self.fill(start, false)),
            APPENDS | ADDITEMS => self.pop_mark().and_then(|start| self.fill(start, false)),
            SETITEM => self.top(2).and_then(|start| self.fill(start, true)),
            SETITEMS => self.pop_mark().and_then(|start| self.fill(start, true)),
            BUILD => {
                let state = self.pop()?;
                if let Some(Node::Call(call)) = node_mut(&mut self.pickle.nodes, self.stack.last()) {
                    call.state = state;
                }
                Ok(())
            }
            _ => Err(Stop::Corrupt("there is no such opcode")),
        }
    }

    #[inline]
    fn take(&mut self, len: u64) -> Result<Slice, Stop> {
        let end = (self.position as u64).saturating_add(len);
        if end > self.pickle.bytes.len() as u64 {
            return Err(Stop::Needs(end));
        }
        let slice = Slice { start: self.position as u32, len: len as u32 };
        self.position = end as usize;
        Ok(slice)
    }

    #[inline]
    fn number<const BYTES: usize>(&mut self) -> Result<u64, Stop> {
        let mut wide = [0; 8];
        wide[..BYTES].copy_from_slice(self.take(BYTES as u64)?.of(&self.pickle.bytes));
        Ok(u64::from_le_bytes(wide))
    }

    fn counted<const BYTES: usize>(&mut self) -> Result<Slice, Stop> {
        let len = self.number::<BYTES>()?;
        self.take(len)
    }

    fn line(&mut self) -> Result<Slice, Stop> {
        let rest = &self.pickle.bytes[self.position..];
        let len = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
        self.take(len as u64 + 1).map(|line| Slice { len: line.len - 1, ..line })
    }

    fn text_key(&mut self) -> Result<u64, Stop> {
        match self.line().map(|line| self.literal(LONG, line))? {
            Item::Int(key) => Ok(key as u64),
            _ => Err(Stop::Corrupt("a memo key is not a number")),
        }
    }

    fn integer(&self, slice: Slice) -> Item {
        match slice.of(&self.pickle.bytes) {
            [] => Item::Int(0),
            bytes @ [.., last] if bytes.len() <= 8 => {
                let mut wide = [if *last < 0x80 { 0 } else { 0xff }; 8];
                wide[..bytes.len()].copy_from_slice(bytes);
                Item::Int(i64::from_le_bytes(wide))
            }
            _ => Item::BigInt(slice),
        }
    }

    /// A value spelled as text. Escapes stay as they are, so a name that uses them is never taken for a known one.
    fn literal(&self, opcode: u8, line: Slice) -> Item {
        let text = std::str::from_utf8(line.of(&self.pickle.bytes)).unwrap_or_default();
        match (opcode, text) {
            (INT, "00" | "01") => Item::Bool(text == "01"),
            (INT | LONG, _) => text.trim_end_matches('L').parse().map_or(Item::Text(line), Item::Int),
            (FLOAT, _) => text.parse().map_or(Item::Text(line), Item::Float),
            (STRING, _) if line.len >= 2 => Item::Text(Slice { start: line.start + 1, len: line.len - 2 }),
            _ => Item::Text(line),
        }
    }

    /// Where the top `count` items start, if they are all above the last mark.
    #[inline]
    fn top(&self, count: usize) -> Result<usize, Stop> {
        let start = self.stack.len().checked_sub(count).filter(|start| start >= self.marks.last().unwrap_or(&0));
        start.ok_or(Stop::Corrupt("an opcode lacks its operands"))
    }

    #[inline]
    fn pop(&mut self) -> Result<Item, Stop> {
        self.top(1).map(|last| self.stack.swap_remove(last))
    }

    fn pop_mark(&mut self) -> Result<usize, Stop> {
        self.marks.pop().ok_or(Stop::Corrupt("a group ends that never began"))
    }

    fn group(&mut self) -> Result<Vec<Item>, Stop> {
        self.pop_mark().map(|start| self.stack.split_off(start))
    }

    fn node(&mut self, node: Node) -> Item {
        self.pickle.nodes.push(node);
        Item::Node(self.pickle.nodes.len() as u32 - 1)
    }

    fn tuple_from(&mut self, start: usize) -> Item {
        let members = Slice { start: self.pickle.members.len() as u32, len: (self.stack.len() - start) as u32 };
        self.pickle.members.extend(self.stack.drain(start..));
        self.node(Node::Tuple(members))
    }

    fn call(&mut self, class: Item, args: Item, opcode: u8) -> Item {
        let is_new = matches!(opcode, NEWOBJ | NEWOBJ_EX);
        self.node(Node::Call(Box::new(Call {
            class,
            is_new,
            args,
            state: Item::None,
            items: Vec::new(),
            entries: Vec::new(),
        })))
    }

    /// Moves the items from `start` on into the container beneath them.
    fn fill(&mut self, start: usize, as_pairs: bool) -> Result<(), Stop> {
        if as_pairs && !(self.stack.len() - start).is_multiple_of(2) {
            return Err(Stop::Corrupt("a key has no value"));
        }
        let target = match (node_mut(&mut self.pickle.nodes, self.stack[..start].last()), as_pairs) {
            (Some(Node::List(items) | Node::Set(items)), false) | (Some(Node::Dict(items)), true) => items,
            (Some(Node::Call(call)), false) => &mut call.items,
            (Some(Node::Call(call)), true) => &mut call.entries,
            _ => return Err(Stop::Corrupt("items are added to something that cannot hold them")),
        };
        target.extend(self.stack.drain(start..));
        Ok(())
    }

    #[inline]
    fn remember(&mut self, key: u64) -> Result<(), Stop> {
        let item = self.stack[self.top(1)?];
        if let Some(slot) = self.dense_memo.get_mut(key as usize) {
            *slot = item;
        } else if key as usize == self.dense_memo.len() && self.sparse_memo.is_empty() {
            self.dense_memo.push(item);
        } else {
            self.sparse_memo.insert(key, item);
        }
        Ok(())
    }

    #[inline]
    fn recall(&self, key: u64) -> Result<Item, Stop> {
        let item = self.dense_memo.get(key as usize).or_else(|| self.sparse_memo.get(&key));
        item.copied().ok_or(Stop::Corrupt("it refers to a value that it never stored"))
    }

    fn global_in_lines(&mut self) -> Result<Item, Stop> {
        let (module, name) = (self.line()?, self.line()?);
        Ok(self.global(module, name))
    }

    fn global(&mut self, module: Slice, name: Slice) -> Item {
        let [module, name] = [module, name].map(|slice| {
            let bytes = slice.of(&self.pickle.bytes);
            String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_NAME)]).into_owned()
        });
        self.import(module, name)
    }

    fn import(&mut self, module: String, name: String) -> Item {
        Item::Global(self.pickle.imports.insert_full((module, name)).0 as u32)
    }
}

fn node_mut<'a>(nodes: &'a mut [Node], item: Option<&Item>) -> Option<&'a mut Node> {
    if let Item::Node(index) = item? { nodes.get_mut(*index as usize) } else { None }
}
