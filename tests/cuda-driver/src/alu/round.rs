//! Floating-point formats and rounding.

use crate::ptx::Type;

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    /// From `rn`, `rz`, `rm` or `rp`, with or without an `i`.
    pub fn new(modifier: Option<&str>) -> Self {
        match modifier.map(|modifier| &modifier[..2]) {
            Some("rz") => Self::Zero,
            Some("rm") => Self::Down,
            Some("rp") => Self::Up,
            _ => Self::Nearest,
        }
    }

    #[inline(always)]
    pub fn to_integer(self, x: f64) -> f64 {
        match self {
            Self::Nearest => x.round_ties_even(),
            Self::Zero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }
}

/// A card makes one NaN, and it is positive, where x86's is negative.
#[inline(always)]
pub fn f32_bits(x: f32) -> u64 {
    if x.is_nan() { 0x7fff_ffff } else { x.to_bits().into() }
}

#[inline(always)]
pub fn flush(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x }
}

/// Clamps to [0, 1], with NaN going to 0.
#[inline(always)]
pub fn saturate(x: f32) -> f32 {
    if x > 0.0 { x.min(1.0) } else { 0.0 }
}

/// The difference between the exponent biases of f32 and f16, in place.
const REBIAS: u32 = (127 - 15) << 23;
const F16_MIN_NORMAL: f32 = 1.0 / (1 << 14) as f32;

#[inline(always)]
pub fn from_f16(bits: u64) -> f32 {
    let (sign, magnitude) = ((bits as u32 & 0x8000) << 16, bits as u32 & 0x7fff);
    let magnitude = match magnitude {
        0..0x400 => (magnitude as i32 as f32 * (F16_MIN_NORMAL / 1024.0)).to_bits(),
        0x400..0x7c00 => (magnitude << 13) + REBIAS,
        _ => (magnitude << 13) | 0x7f80_0000,
    };
    f32::from_bits(sign | magnitude)
}

#[inline(always)]
pub fn from_bf16(bits: u64) -> f32 {
    f32::from_bits((bits as u32) << 16)
}

/// Drops `count` low bits, to the nearest and ties to even.
#[inline(always)]
fn drop_bits(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + ((bits >> count) & 1)) >> count
}

#[inline(always)]
pub fn to_f16(x: f32) -> u64 {
    let magnitude = if x.abs() < F16_MIN_NORMAL {
        // From 0.5 up, f32s are spaced as subnormal f16s are, so the addition does the rounding.
        (x.abs() + 0.5).to_bits() - 0.5f32.to_bits()
    } else {
        drop_bits(x.abs().to_bits() - REBIAS, 13).min(0x7c00)
    };
    if x.is_nan() { 0x7fff } else { (((x.to_bits() >> 16) & 0x8000) | magnitude).into() }
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u64 {
    if x.is_nan() { 0x7fff } else { drop_bits(x.to_bits(), 16).into() }
}

#[inline(always)]
pub fn widen(ty: Type, bits: u64) -> f64 {
    match ty {
        Type::F16 => from_f16(bits).into(),
        Type::Bf16 => from_bf16(bits).into(),
        Type::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// Rounds `nearest + error` to odd: the result then rounds to any narrower format as the exact
/// value would, where rounding twice to the nearest might not.
#[inline(always)]
pub fn to_odd(nearest: f64, error: f64) -> f64 {
    if error == 0.0 || !nearest.is_finite() {
        return nearest;
    }
    let overshot = (error < 0.0) != (nearest < 0.0);
    f64::from_bits((nearest.to_bits() - u64::from(overshot)) | 1)
}

#[inline(always)]
pub fn narrow(ty: Type, rounding: Rounding, x: f64) -> u64 {
    let single = x as f32;
    let odd = || {
        let overshot = f64::from(single).abs() > x.abs();
        f32::from_bits((single.to_bits() - u32::from(overshot)) | u32::from(f64::from(single) != x))
    };
    let nearest = match ty {
        Type::F16 => to_f16(odd()),
        Type::Bf16 => to_bf16(odd()),
        Type::F32 => f32_bits(single),
        _ => return x.to_bits(),
    };
    let outwards = match rounding {
        Rounding::Nearest => return nearest,
        Rounding::Zero => false,
        Rounding::Down => x < 0.0,
        Rounding::Up => x > 0.0,
    };
    let got = widen(ty, nearest).abs();
    nearest + u64::from(outwards && got < x.abs()) - u64::from(!outwards && got > x.abs())
}
