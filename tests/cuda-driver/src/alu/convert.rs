//! `cvt`.

use super::round::*;
use super::{Alu, map};
use crate::ptx::{Opcode, Type};

pub fn decode(opcode: &mut Opcode, to: Type, from: Type) -> Option<Alu> {
    let modifier = opcode.take_any(&["rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"]);
    let (rounding, whole) = (Rounding::new(modifier), modifier.is_some_and(|m| m.ends_with('i')));
    let (int, result) = (from.extender(), to.extender());
    let single = |x| f32::from_bits(x as u32);
    let flushes = from == Type::F32 && opcode.take("ftz");
    let read = move |x| if flushes { flush(single(x)).into() } else { widen(from, x) };
    let plain = rounding == Rounding::Nearest && !whole && !flushes;

    Some(match (to, from) {
        _ if !to.is_float() && !from.is_float() => map(move |[a, ..]| result(int(a))),
        _ if !to.is_float() => {
            let max = u64::MAX >> (64 - to.bits() + u32::from(to.is_signed()));
            map(move |[a, ..]| match rounding.to_integer(read(a)) {
                x if x.is_nan() && (from == Type::F64 || to.bits() == 64) => {
                    result(1 << (to.bits() - 1))
                }
                x if to.is_signed() => (x as i64).clamp(!max as i64, max as i64) as u64,
                x => (x as u64).min(max),
            })
        }
        (Type::F64, _) if !from.is_float() && !plain => return None,
        _ if !from.is_float() => map(move |[a, ..]| {
            let a = int(a);
            let nearest = if from.is_signed() { a as i64 as f64 } else { a as f64 };
            if to == Type::F64 || nearest.abs() < (1u64 << f64::MANTISSA_DIGITS) as f64 {
                return narrow(to, rounding, nearest);
            }
            let exact = if from.is_signed() { a as i64 as i128 } else { a as i128 };
            narrow(to, rounding, to_odd(nearest, (exact - nearest as i128) as f64))
        }),
        (Type::F32, Type::F32) if plain && opcode.take("sat") => {
            map(move |[a, ..]| f32_bits(saturate(single(a))))
        }
        (Type::F32, Type::F16) => map(|[a, ..]| f32_bits(from_f16(a))),
        (Type::F16, Type::F32) if plain => map(move |[a, ..]| to_f16(single(a))),
        (Type::Bf16, Type::F32) if plain => map(move |[a, ..]| to_bf16(single(a))),
        (Type::F16x2 | Type::Bf16x2, Type::F32) => {
            let to = to.half()?;
            map(move |[a, b, ..]| {
                (narrow(to, rounding, read(a)) << 16) | narrow(to, rounding, read(b))
            })
        }
        _ if whole => {
            map(move |[a, ..]| narrow(to, Rounding::Nearest, rounding.to_integer(read(a))))
        }
        _ => map(move |[a, ..]| narrow(to, rounding, read(a))),
    })
}
