//! An instruction's name, types and modifiers.

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    /// Also untyped bits, and predicates, which are one bit wide.
    Unsigned(u32),
    Signed(u32),
    F16,
    Bf16,
    F16x2,
    Bf16x2,
    F32,
    F64,
}

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Unsigned(1),
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f16x2" => Self::F16x2,
            "bf16x2" => Self::Bf16x2,
            "f32" => Self::F32,
            "f64" => Self::F64,
            _ => match name.split_at_checked(1)? {
                ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => {
                    Self::Unsigned(bits.parse().ok()?)
                }
                ("s", bits @ ("8" | "16" | "32" | "64")) => Self::Signed(bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 => 16,
            Self::F16x2 | Self::Bf16x2 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub fn is_float(self) -> bool {
        !matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// The type of each half of a pair.
    pub fn half(self) -> Option<Self> {
        match self {
            Self::F16x2 => Some(Self::F16),
            Self::Bf16x2 => Some(Self::Bf16),
            _ => None,
        }
    }

    /// Extends a value of this type to 64 bits, without a branch, so that loops over it vectorise.
    pub fn extender(self) -> impl Fn(u64) -> u64 + Copy + use<> {
        let mask = u64::MAX >> (64 - self.bits());
        let sign = u64::from(self.is_signed()) << (self.bits() - 1);
        move |x| ((x & mask) ^ sign).wrapping_sub(sign)
    }
}

/// Decoding takes the modifiers that it understands. Any left over make the instruction unknown.
pub struct Opcode<'a> {
    pub name: &'a str,
    pub types: Vec<Type>,
    modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut parts = text.split('.');
        let name = parts.next().unwrap_or_default();
        let types = parts.clone().filter_map(Type::parse).collect();
        Self { name, types, modifiers: parts.filter(|part| Type::parse(part).is_none()).collect() }
    }

    pub fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        let at = self.modifiers.iter().position(|modifier| choices.contains(modifier))?;
        Some(self.modifiers.remove(at))
    }

    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    /// Takes all that are left, if they are exactly these.
    pub fn take_in_order(&mut self, modifiers: &[&str]) -> bool {
        std::mem::take(&mut self.modifiers) == modifiers
    }

    pub fn ignore(&mut self, modifiers: &[&str]) {
        self.modifiers.retain(|modifier| !modifiers.contains(modifier));
    }

    pub fn is_spent(&self) -> bool {
        self.modifiers.is_empty()
    }
}
