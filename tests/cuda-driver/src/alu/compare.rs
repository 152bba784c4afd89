//! `setp` and `set`.

use super::round::{Rounding, flush, narrow, widen};
use super::{Alu, float, integer, map};
use crate::ptx::{Opcode, Type};

/// Each comparison, and whether it holds for: less, equal, greater, unordered.
const COMPARISONS: [(&str, [u64; 4]); 18] = [
    ("eq", [0, 1, 0, 0]),
    ("ne", [1, 0, 1, 0]),
    ("lt", [1, 0, 0, 0]),
    ("le", [1, 1, 0, 0]),
    ("gt", [0, 0, 1, 0]),
    ("ge", [0, 1, 1, 0]),
    ("lo", [1, 0, 0, 0]),
    ("ls", [1, 1, 0, 0]),
    ("hi", [0, 0, 1, 0]),
    ("hs", [0, 1, 1, 0]),
    ("equ", [0, 1, 0, 1]),
    ("neu", [1, 0, 1, 1]),
    ("ltu", [1, 0, 0, 1]),
    ("leu", [1, 1, 0, 1]),
    ("gtu", [0, 0, 1, 1]),
    ("geu", [0, 1, 1, 1]),
    ("num", [1, 1, 1, 0]),
    ("nan", [0, 0, 0, 1]),
];

#[inline(always)]
fn pick<T: PartialOrd>([less, equal, greater, unordered]: [u64; 4], a: T, b: T) -> u64 {
    if a < b {
        less
    } else if a == b {
        equal
    } else if a > b {
        greater
    } else {
        unordered
    }
}

pub fn decode(opcode: &mut Opcode, ty: Type) -> Option<Alu> {
    let mut results = COMPARISONS.iter().find(|(name, _)| opcode.take(name))?.1;
    if opcode.name == "set" {
        let to = *opcode.types.first()?;
        let yes = match to.half().unwrap_or(to) {
            to if to.is_float() => narrow(to, Rounding::Nearest, 1.0),
            _ if ty.half().is_some() => 0xffff,
            _ => u64::MAX,
        };
        results = results.map(|holds| holds * yes);
    }
    let read = |x| f32::from_bits(x as u32);
    Some(match ty {
        Type::F32 if opcode.take("ftz") => {
            map(move |[a, b, ..]| pick(results, flush(read(a)), flush(read(b))))
        }
        Type::F32 => map(move |[a, b, ..]| pick(results, read(a), read(b))),
        _ if ty.is_float() => {
            float::halves(ty, move |ty, [a, b, _]| pick(results, widen(ty, a), widen(ty, b)))
        }
        _ => {
            let key = integer::key(ty);
            map(move |[a, b, ..]| pick(results, key(a), key(b)))
        }
    })
}
