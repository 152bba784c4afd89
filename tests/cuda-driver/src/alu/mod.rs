//! Instructions that compute each lane's result from that lane's operands alone.

mod compare;
mod convert;
mod float;
mod integer;
pub mod round;

use crate::ptx::{Inputs, Opcode, Reg, Type};
use crate::{Lanes, lanes_of};

/// Takes a warp's registers, the output, the inputs and the active lanes.
pub type Alu = Box<dyn Fn(&mut [Lanes], Reg, &Inputs, u32) + Send + Sync>;

/// An atomic's new value, from the old one and its operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

pub fn decode(opcode: &mut Opcode) -> Option<Alu> {
    let ty = *opcode.types.last()?;
    match opcode.name {
        "selp" => Some(map(|[a, b, c, _]| if c & 1 == 1 { a } else { b })),
        "set" | "setp" => compare::decode(opcode, ty),
        "cvt" => convert::decode(opcode, *opcode.types.first()?, ty),
        _ if ty.is_float() => float::decode(opcode, ty),
        _ => integer::decode(opcode, ty),
    }
}

/// Compiles a lane's function into a loop over the warp, so dispatch is paid once for 32 threads.
pub fn map(f: impl Fn([u64; 4]) -> u64 + Copy + Send + Sync + 'static) -> Alu {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn wide(f: impl Fn([u64; 4]) -> u64, file: &mut [Lanes], to: Reg, from: &Inputs, on: u32) {
            apply(f, file, to, from, on)
        }
        // SAFETY: the processor has both features.
        return Box::new(move |file, to, from, on| unsafe { wide(f, file, to, from, on) });
    }
    Box::new(move |file, to, from, on| apply(f, file, to, from, on))
}

#[inline(always)]
fn apply(f: impl Fn([u64; 4]) -> u64, file: &mut [Lanes], to: Reg, from: &Inputs, on: u32) {
    let (a, b, c, d) = (&file[from[0]], &file[from[1]], &file[from[2]], &file[from[3]]);
    let mut result = [0; 32];
    if on == u32::MAX {
        for lane in 0..32 {
            result[lane] = f([a[lane], b[lane], c[lane], d[lane]]);
        }
    } else {
        result = file[to];
        for lane in lanes_of(on) {
            result[lane] = f([a[lane], b[lane], c[lane], d[lane]]);
        }
    }
    file[to] = result;
}

/// The operation of `atom`, `red` or `redux`.
pub fn update(opcode: &mut Opcode) -> Option<Update> {
    let ty = *opcode.types.first()?;
    let (int, key) = (ty.extender(), integer::key(ty));
    let name = opcode.take_any(&["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc"])?;
    Some(match name {
        "add" if ty == Type::F32 => Box::new(|old, b, _| {
            let read = |x| round::flush(f32::from_bits(x as u32));
            round::f32_bits(round::flush(read(old) + read(b)))
        }),
        _ if ty.is_float() => return None,
        "add" => Box::new(|old, b, _| old.wrapping_add(b)),
        "min" => Box::new(move |old, b, _| if key(b) < key(old) { b } else { old }),
        "max" => Box::new(move |old, b, _| if key(b) > key(old) { b } else { old }),
        "and" => Box::new(|old, b, _| old & b),
        "or" => Box::new(|old, b, _| old | b),
        "xor" => Box::new(|old, b, _| old ^ b),
        "exch" => Box::new(|_, b, _| b),
        "cas" => Box::new(move |old, b, c| if int(old) == int(b) { c } else { old }),
        _ => Box::new(move |old, b, _| if int(old) >= int(b) { 0 } else { old + 1 }),
    })
}
