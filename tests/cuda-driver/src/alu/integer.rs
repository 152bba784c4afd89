//! Integer and bitwise instructions.

use super::{Alu, map};
use crate::ptx::{Opcode, Type};

/// Maps values of the type to `i64`s in the same order.
pub fn key(ty: Type) -> impl Fn(u64) -> i64 + Copy {
    let (int, bias) = (ty.extender(), u64::from(!ty.is_signed()) << 63);
    move |x| (int(x) ^ bias) as i64
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

pub fn decode(opcode: &mut Opcode, ty: Type) -> Option<Alu> {
    let (int, key, bits, signed) = (ty.extender(), key(ty), ty.bits(), ty.is_signed());
    Some(match opcode.name {
        "add" => map(|[a, b, ..]| a.wrapping_add(b)),
        "sub" => map(|[a, b, ..]| a.wrapping_sub(b)),
        // A `mul` is a `mad` whose missing operand reads as zero.
        "mul" | "mad" => match opcode.take_any(&["lo", "wide", "hi"])? {
            "lo" if bits <= 32 => {
                map(|[a, b, c, _]| (a as u32 as u64 * (b as u32 as u64)).wrapping_add(c))
            }
            "lo" | "wide" => map(move |[a, b, c, _]| int(a).wrapping_mul(int(b)).wrapping_add(c)),
            _ => map(move |[a, b, c, _]| {
                let wide = |x| if signed { int(x) as i64 as i128 } else { int(x) as i128 };
                ((wide(a).wrapping_mul(wide(b)) >> bits) as u64).wrapping_add(c)
            }),
        },
        // Division by zero does not trap on a card: its result is unspecified.
        "div" if signed => {
            map(move |[a, b, ..]| (int(a) as i64).checked_div(int(b) as i64).unwrap_or(-1) as u64)
        }
        "rem" if signed => {
            map(move |[a, b, ..]| (int(a) as i64).checked_rem(int(b) as i64).unwrap_or(-1) as u64)
        }
        "div" => map(move |[a, b, ..]| int(a).checked_div(int(b)).unwrap_or(u64::MAX)),
        "rem" => map(move |[a, b, ..]| int(a).checked_rem(int(b)).unwrap_or(u64::MAX)),
        "neg" => map(|[a, ..]| a.wrapping_neg()),
        "abs" => map(move |[a, ..]| (int(a) as i64).unsigned_abs()),
        "min" => map(move |[a, b, ..]| if key(a) < key(b) { a } else { b }),
        "max" => map(move |[a, b, ..]| if key(a) > key(b) { a } else { b }),
        "and" => map(|[a, b, ..]| a & b),
        "or" => map(|[a, b, ..]| a | b),
        "xor" => map(|[a, b, ..]| a ^ b),
        "not" => map(|[a, ..]| !a),
        "shl" => map(|[a, b, ..]| a.unbounded_shl(b as u32)),
        "shr" if signed => map(move |[a, b, ..]| (int(a) as i64).unbounded_shr(b as u32) as u64),
        "shr" => map(move |[a, b, ..]| int(a).unbounded_shr(b as u32)),
        "shf" => {
            let left = opcode.take_any(&["l", "r"])? == "l";
            let clamp = opcode.take_any(&["clamp", "wrap"])? == "clamp";
            map(move |[a, b, c, _]| {
                let (both, by) = ((b << 32) | int(a), if clamp { int(c).min(32) } else { c & 31 });
                if left { (both << by) >> 32 } else { both >> by }
            })
        }
        "popc" => map(move |[a, ..]| int(a).count_ones().into()),
        "clz" => map(move |[a, ..]| (int(a).leading_zeros() - (64 - bits)).into()),
        "brev" => map(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        "bfind" if !signed => {
            let as_shift = opcode.take("shiftamt");
            map(move |[a, ..]| {
                let top = int(a).checked_ilog2();
                top.map_or(u32::MAX, |top| if as_shift { bits - 1 - top } else { top }).into()
            })
        }
        "bfe" => map(move |[a, b, c, _]| {
            let (start, len) = (b as u8 as u32, c as u8 as u32);
            if signed && len > 0 {
                let spare = 64u32.saturating_sub(len);
                (((int(a) as i64).unbounded_shr(start) << spare) >> spare) as u64
            } else {
                int(a).unbounded_shr(start) & low_bits(len)
            }
        }),
        "bfi" => map(|[a, b, c, d]| {
            let start = c as u8 as u32;
            let field = low_bits(d as u8 as u32).unbounded_shl(start);
            (b & !field) | (a.unbounded_shl(start) & field)
        }),
        "prmt" => map(move |[a, b, c, _]| {
            let both = (b << 32) | int(a);
            (0..4).fold(0, |result, index| {
                let selector = c >> (4 * index);
                let byte = (both >> (8 * (selector & 7))) & 0xff;
                let byte = if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff };
                result | (byte << (8 * index))
            })
        }),
        _ => return None,
    })
}
