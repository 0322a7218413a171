//! Writes values with protocol 2 and only the opcodes that `torch.load(weights_only=True)` accepts.

use super::opcode::*;
use crate::checkpoint::{Tensor, Value};
use crate::{Error, Result};

/// Pickles `value`. `describe` gives the call that rebuilds each tensor.
pub fn dump(value: &Value, describe: &mut dyn FnMut(&Tensor) -> Result<Value>) -> Result<Vec<u8>> {
    let mut writer = Writer { out: vec![PROTO, 2], describe };
    writer.value(value)?;
    writer.out.push(STOP);
    Ok(writer.out)
}

struct Writer<'a> {
    out: Vec<u8>,
    describe: &'a mut dyn FnMut(&Tensor) -> Result<Value>,
}

impl Writer<'_> {
    fn emit(&mut self, opcode: u8, operand: &[u8]) {
        self.out.push(opcode);
        self.out.extend_from_slice(operand);
    }

    fn group<'v>(&mut self, members: impl IntoIterator<Item = &'v Value>, end: u8) -> Result<()> {
        self.out.push(MARK);
        members.into_iter().try_for_each(|member| self.value(member))?;
        self.out.push(end);
        Ok(())
    }

    fn fill(&mut self, items: &[Value], entries: &[(Value, Value)]) -> Result<()> {
        if !items.is_empty() {
            self.group(items, APPENDS)?;
        }
        if !entries.is_empty() {
            self.group(entries.iter().flat_map(|(key, value)| [key, value]), SETITEMS)?;
        }
        Ok(())
    }

    fn value(&mut self, value: &Value) -> Result<()> {
        match value {
            Value::None => self.out.push(NONE),
            Value::Bool(flag) => self.out.push(if *flag { NEWTRUE } else { NEWFALSE }),
            Value::Int(number) => match (u8::try_from(*number), i32::try_from(*number)) {
                (Ok(byte), _) => self.emit(BININT1, &[byte]),
                (_, Ok(word)) => self.emit(BININT, &word.to_le_bytes()),
                _ => self.value(&Value::BigInt(number.to_le_bytes().into()))?,
            },
            Value::BigInt(bytes) if bytes.len() < 256 => {
                self.emit(LONG1, &[bytes.len() as u8]);
                self.out.extend_from_slice(bytes);
            }
            Value::BigInt(bytes) => {
                self.emit(LONG4, &(bytes.len() as u32).to_le_bytes());
                self.out.extend_from_slice(bytes);
            }
            Value::Float(number) => self.emit(BINFLOAT, &number.to_be_bytes()),
            Value::Str(text) => {
                self.emit(BINUNICODE, &(text.len() as u32).to_le_bytes());
                self.out.extend_from_slice(text.as_bytes());
            }
            Value::Bytes(bytes) => {
                let text: String = bytes.iter().copied().map(char::from).collect();
                self.value(&Value::call(
                    Value::global("_codecs", "encode"),
                    vec![text.as_str().into(), "latin1".into()],
                ))?;
            }
            Value::Tuple(members) => self.group(&**members, TUPLE)?,
            Value::List(items) => {
                self.out.push(EMPTY_LIST);
                self.fill(items, &[])?;
            }
            Value::Dict(entries) => {
                self.out.push(EMPTY_DICT);
                self.fill(&[], entries)?;
            }
            Value::Tensor(tensor) => (self.describe)(tensor).and_then(|call| self.value(&call))?,
            // A line break in a name would end it, and what follows would be run as opcodes.
            Value::Global(global) if !global.module.contains('\n') && !global.name.contains('\n') => {
                self.emit(GLOBAL, format!("{}\n{}\n", global.module, global.name).as_bytes());
            }
            Value::Object(object) if object.class.as_global() == Some(("pickle", "persistent_load")) => {
                self.value(object.args.first().unwrap_or(&Value::None))?;
                self.out.push(BINPERSID);
            }
            Value::Object(object) => {
                self.value(&object.class)?;
                self.group(&object.args, TUPLE)?;
                self.out.push(if object.is_new { NEWOBJ } else { REDUCE });
                self.fill(&object.items, &object.entries)?;
                if !object.state.is_none() {
                    self.value(&object.state)?;
                    self.out.push(BUILD);
                }
            }
            Value::Global(_) | Value::Cycle => {
                return Err(Error::unsupported(format_args!("{value} cannot be written to a pickle")));
            }
        }
        Ok(())
    }
}
