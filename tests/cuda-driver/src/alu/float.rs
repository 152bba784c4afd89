//! Floating-point arithmetic. The `.approx` instructions give the host's result, which is within
//! their error bounds but need not be a card's to the last bit.

use super::round::*;
use super::{Alu, map};
use crate::ptx::{Opcode, Type};

#[derive(Clone, Copy)]
struct Format {
    ty: Type,
    flush: bool,
    saturate: bool,
}

/// Applies `f` to 16-bit values, or to both halves of pairs of them.
pub fn halves(ty: Type, f: impl Fn(Type, [u64; 3]) -> u64 + Copy + Send + Sync + 'static) -> Alu {
    match ty.half() {
        Some(ty) => {
            map(move |[a, b, c, _]| f(ty, [a, b, c]) | (f(ty, [a >> 16, b >> 16, c >> 16]) << 16))
        }
        None => map(move |[a, b, c, _]| f(ty, [a, b, c])),
    }
}

impl Format {
    /// 16-bit types compute in f32, which has enough spare bits for the second rounding to be
    /// harmless in all but `fma`.
    fn lift(self, f: impl Fn(f32, f32, f32) -> f32 + Copy + Send + Sync + 'static) -> Option<Alu> {
        let read = |x| f32::from_bits(x as u32);
        Some(match self {
            Self { ty: Type::F32, flush: false, saturate: false } => {
                map(move |[a, b, c, _]| f32_bits(f(read(a), read(b), read(c))))
            }
            Self { ty: Type::F32, .. } => map(move |[a, b, c, _]| {
                let tidy = |x| if self.flush { flush(x) } else { x };
                let result = tidy(f(tidy(read(a)), tidy(read(b)), tidy(read(c))));
                f32_bits(if self.saturate { saturate(result) } else { result })
            }),
            Self { ty, flush: false, saturate: false } => {
                halves(ty, move |ty, [a, b, c]| match ty {
                    Type::F16 => to_f16(f(from_f16(a), from_f16(b), from_f16(c))),
                    _ => to_bf16(f(from_bf16(a), from_bf16(b), from_bf16(c))),
                })
            }
            _ => return None,
        })
    }
}

/// `a * b + c` with one rounding, for types narrower than f64, in which their products are exact.
#[inline(always)]
fn fused(ty: Type, rounding: Rounding, a: f64, b: f64, c: f64) -> u64 {
    let product = a * b;
    // An exact zero is negative when rounding down, unless both terms are positive.
    let sum = if rounding == Rounding::Down { -(-product - c) } else { product + c };
    let from_c = sum - product;
    let error = (product - (sum - from_c)) + (c - from_c);
    narrow(ty, rounding, to_odd(sum, error))
}

pub fn decode(opcode: &mut Opcode, ty: Type) -> Option<Alu> {
    let rounding = Rounding::new(opcode.take_any(&["rn", "rz", "rm", "rp"]));
    let format = Format { ty, flush: opcode.take("ftz"), saturate: opcode.take("sat") };
    opcode.ignore(&["approx", "full"]);

    if rounding != Rounding::Nearest || (opcode.name == "fma" && ty != Type::F32 && ty != Type::F64)
    {
        if ty == Type::F64 || format.flush || format.saturate {
            return None;
        }
        return Some(match opcode.name {
            // `expf` has one, so it is worth a loop without branches on the type.
            "fma" if ty == Type::F32 && rounding == Rounding::Down => map(|[a, b, c, _]| {
                let read = |x| widen(Type::F32, x);
                fused(Type::F32, Rounding::Down, read(a), read(b), read(c))
            }),
            "fma" => halves(ty, move |ty, [a, b, c]| {
                fused(ty, rounding, widen(ty, a), widen(ty, b), widen(ty, c))
            }),
            "add" => halves(ty, move |ty, [a, b, _]| {
                fused(ty, rounding, widen(ty, a), 1.0, widen(ty, b))
            }),
            "sub" => halves(ty, move |ty, [a, b, _]| {
                fused(ty, rounding, widen(ty, a), 1.0, -widen(ty, b))
            }),
            "mul" => {
                halves(ty, move |ty, [a, b, _]| narrow(ty, rounding, widen(ty, a) * widen(ty, b)))
            }
            _ => return None,
        });
    }

    macro_rules! lift {
        (|$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
            if ty == Type::F64 {
                Some(map(move |[a, b, c, _]| {
                    let ($a, $b, $c) = (f64::from_bits(a), f64::from_bits(b), f64::from_bits(c));
                    f64::to_bits($result)
                }))
            } else {
                format.lift(move |$a, $b, $c| $result)
            }
        };
    }
    match opcode.name {
        "add" => lift!(|a, b, _| a + b),
        "sub" => lift!(|a, b, _| a - b),
        "mul" => lift!(|a, b, _| a * b),
        "div" => lift!(|a, b, _| a / b),
        "fma" => lift!(|a, b, c| a.mul_add(b, c)),
        "neg" => lift!(|a, _, _| -a),
        "abs" => lift!(|a, _, _| a.abs()),
        "copysign" => lift!(|a, b, _| b.copysign(a)),
        "rcp" => lift!(|a, _, _| a.recip()),
        "sqrt" => lift!(|a, _, _| a.sqrt()),
        "rsqrt" => lift!(|a, _, _| a.sqrt().recip()),
        "ex2" => lift!(|a, _, _| a.exp2()),
        "lg2" => lift!(|a, _, _| a.log2()),
        "sin" => lift!(|a, _, _| a.sin()),
        "cos" => lift!(|a, _, _| a.cos()),
        "tanh" => lift!(|a, _, _| a.tanh()),
        "min" | "max" => {
            let (keep_nan, max) = (opcode.take("NaN"), opcode.name == "max");
            lift!(|a, b, _| if a.is_nan() || b.is_nan() {
                if a.is_nan() == keep_nan { a } else { b }
            } else if a.total_cmp(&b).is_gt() == max {
                a
            } else {
                b
            })
        }
        _ => None,
    }
}
