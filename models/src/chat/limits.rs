//! Bounds the memory that a template takes, since it is a program that comes with a download.
//!
//! MiniJinja's fuel counts instructions, and forty of them can double a string to a terabyte. So each
//! instruction that makes a value is followed by one that weighs the value against a budget.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, Value};

use super::python::invalid;

/// The filter that weighs a value. A template cannot spell its name.
const WEIGH: &str = "<weigh>";
/// What an item of a list or a mapping weighs, beside its text.
const ITEM_BYTES: usize = 16;
/// Weighing is recursive, and a namespace can hold itself.
const MAX_DEPTH: usize = 200;

/// The limits of one rendering. They grow with its input, so that no honest template meets them.
pub struct Budget {
    instructions: u64,
    /// The most that one value may weigh.
    value_bytes: usize,
    /// The most that all further values may weigh together.
    bytes_left: AtomicUsize,
}

impl Budget {
    /// Honest templates may go through all messages, or copy all text so far, once for each message.
    pub fn new(messages: usize, input_bytes: usize) -> Arc<Self> {
        let value_bytes = (1 << 20) + 16 * input_bytes;
        let count = messages as u64;
        Arc::new(Self {
            instructions: 2_000_000 + 2000 * count + 20 * count * count,
            value_bytes,
            bytes_left: (32 * value_bytes)
                .saturating_add(input_bytes.saturating_mul(8 * messages))
                .into(),
        })
    }

    pub fn install(self: &Arc<Self>, jinja: &mut Environment<'_>) {
        static STOCK: LazyLock<Environment<'static>> = LazyLock::new(Environment::new);
        jinja.set_fuel(Some(self.instructions));
        let budget = self.clone();
        jinja.add_filter(WEIGH, move |value: Value| budget.spend(&value).map(|()| value));
        for name in ["replace", "join", "indent"] {
            let budget = self.clone();
            jinja.add_filter(name, move |arguments: Rest<Value>| {
                budget.check_growth(name, &arguments)?;
                STOCK.empty_state().apply_filter(name, &arguments)
            });
        }
        let budget = self.clone();
        jinja.set_unknown_method_callback(move |state, value, method, arguments| {
            match (method, arguments) {
                ("replace", _) => budget
                    .check_growth(method, &[std::slice::from_ref(value), arguments].concat())?,
                ("join", [items]) => {
                    budget.check_growth(method, &[items.clone(), value.clone()])?
                }
                _ => {}
            }
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        });
    }

    pub fn spend(&self, value: &Value) -> Result<(), Error> {
        let room = self.value_bytes.min(self.bytes_left.load(Ordering::Relaxed));
        let left = subtract_weight(room, value, 0).ok_or_else(too_much_text)?;
        self.bytes_left.fetch_sub(room - left, Ordering::Relaxed);
        Ok(())
    }

    /// These filters multiply two sizes, so weighing their result would come too late.
    fn check_growth(&self, filter: &str, arguments: &[Value]) -> Result<(), Error> {
        let text = |at: usize| arguments.get(at).map(Value::to_string).unwrap_or_default();
        let (times, bytes) = match filter {
            "replace" => (text(0).matches(&text(1)).count(), text(2).len()),
            "join" => (arguments.first().and_then(Value::len).unwrap_or(0), text(1).len()),
            _ => (text(0).lines().count(), arguments.get(1).and_then(Value::as_usize).unwrap_or(0)),
        };
        if times.saturating_mul(bytes) > self.value_bytes { Err(too_much_text()) } else { Ok(()) }
    }
}

fn too_much_text() -> Error {
    invalid("the template makes far more text or items than its messages hold".into())
}

/// What is left of `room` after `value`, if that fits. The work is bounded by `room`, whatever the value.
fn subtract_weight(room: usize, value: &Value, depth: usize) -> Option<usize> {
    let mut room = room.checked_sub(ITEM_BYTES + value.as_bytes().map_or(0, <[u8]>::len))?;
    let kind = value.kind();
    if matches!(kind, ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        let depth = Some(depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        for item in value.try_iter().into_iter().flatten() {
            if kind == ValueKind::Map {
                room = subtract_weight(room, &value.get_item(&item).unwrap_or_default(), depth)?;
            }
            room = subtract_weight(room, &item, depth)?;
        }
    }
    Some(room)
}

/// Makes `program` weigh each value that it makes, and each literal text that it prints.
///
/// Inserting instructions would move the targets of jumps. So each such instruction gives way to a jump behind
/// the program's end, where it stands with its check and a jump back.
pub fn add_checks(program: &mut Instructions<'_>) {
    use Instruction::*;
    let weigh = || ApplyFilter(WEIGH, Some(1), !0);
    let end = program.add(Jump(0));
    for at in 0..end {
        let checked = match program.get(at) {
            Some(EmitRaw(text)) => [LoadConst((*text).into()), Emit],
            Some(
                maker @ (Add | Mul | StringConcat | BuildList(_) | BuildMap(_) | ApplyFilter(..)
                | CallMethod(..) | CallFunction(..)),
            ) => [maker.clone(), weigh()],
            // The compiler folds `[0] * 10 ** 10` into a constant.
            Some(maker @ LoadConst(value)) if value.as_object().is_some() => {
                [maker.clone(), weigh()]
            }
            _ => continue,
        };
        let line = program.get_line(at).unwrap_or(0) as u16;
        let detour = program.len() as u32;
        for instruction in checked.into_iter().chain([Jump(at + 1)]) {
            program.add_with_line(instruction, line);
        }
        replace(program, at, Jump(detour));
    }
    replace(program, end, Jump(program.len() as u32));
}

fn replace<'s>(program: &mut Instructions<'s>, at: u32, instruction: Instruction<'s>) {
    if let Some(place) = program.get_mut(at) {
        *place = instruction;
    }
}
