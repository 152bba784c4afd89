//! One instruction, from its opcode and operands. `None` means that it is unknown.

use super::parse::Parser;
use super::*;
use crate::alu;

/// Instructions take effect at once and in order, so ordering and caching change nothing.
const HINTS: &[&str] = &[
    "volatile",
    "relaxed",
    "acquire",
    "release",
    "acq_rel",
    "sc",
    "weak",
    "cta",
    "gpu",
    "gl",
    "sys",
    "nc",
    "ca",
    "cg",
    "cs",
    "cv",
    "lu",
    "wb",
    "wt",
    "L1::no_allocate",
    "L1::evict_first",
    "L1::evict_last",
    "L2::64B",
    "L2::128B",
    "L2::256B",
];

fn space(opcode: &mut Opcode) -> Space {
    match opcode.take_any(&["global", "const", "shared", "local", "param"]) {
        Some("global" | "const") => Space::Global,
        Some("shared") => Space::Shared,
        Some("local") => Space::Local,
        Some(_) => Space::Param,
        None => Space::Generic,
    }
}

impl<'a> Parser<'a> {
    pub fn decode(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        opcode.ignore(&["uni"]);
        match (opcode.name, operands) {
            ("bra", [label]) => self.emit_branch(label),
            ("ret" | "exit", []) => self.emit(Op::Exit, &[], &[]),
            ("trap", []) | ("call", ["__assertfail", ..]) => self.emit(Op::Trap, &[], &[]),
            ("membar" | "fence", []) => {
                opcode.ignore(HINTS);
                Some(())
            }
            ("ld" | "ldu" | "st" | "atom" | "red", _) => self.memory(opcode, operands),
            ("bar" | "barrier", _) => self.barrier(opcode, operands),
            ("shfl" | "vote" | "match" | "redux", _) => self.collective(opcode, operands),
            ("activemask", [output]) => {
                let output = self.operand(output)?;
                self.emit(Op::ActiveMask, &[output], &[])
            }
            ("mov", [output, input]) => self.mov(*opcode.types.first()?, output, input),
            ("cvta", [output, input]) => {
                let window = space(opcode).window();
                let shift = if opcode.take("to") { window.wrapping_neg() } else { window };
                let (output, input) = (self.operand(output)?, self.operand(input)?);
                self.emit(
                    Op::Alu(alu::map(move |[a, ..]| a.wrapping_add(shift))),
                    &[output],
                    &[input],
                )
            }
            (_, [output, inputs @ ..]) => {
                let alu = alu::decode(opcode)?;
                let (output, inputs) = (self.operand(output)?, self.operands(inputs)?);
                self.emit(Op::Alu(alu), &[output], &inputs)
            }
            _ => None,
        }
    }

    /// Also packs and unpacks.
    fn mov(&mut self, ty: Type, output: &'a str, input: &'a str) -> Option<()> {
        let (outputs, inputs) = (self.vector(output)?, self.vector(input)?);
        let bits = ty.bits() / outputs.len().max(inputs.len()) as u32;
        if inputs.len() > 1 {
            let part = Type::Unsigned(bits).extender();
            let pack = move |low, high, bits| part(low) | (part(high) << bits);
            let alu = match inputs.len() {
                2 => alu::map(move |[a, b, ..]| pack(a, b, bits)),
                _ => alu::map(move |[a, b, c, d]| {
                    pack(a, b, bits) | (pack(c, d, bits) << (2 * bits))
                }),
            };
            return self.emit(Op::Alu(alu), &outputs, &inputs);
        }
        for (index, output) in (0..).zip(outputs) {
            self.emit(Op::Alu(alu::map(move |[a, ..]| a >> (index * bits))), &[output], &inputs)?;
        }
        Some(())
    }

    fn memory(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        opcode.ignore(HINTS);
        let ty = *opcode.types.first()?;
        let count = opcode.take_any(&["v2", "v4"]).map_or(Some(1), |v| v[1..].parse().ok())?;
        (1..=16).contains(&(count * ty.bytes())).then_some(())?;
        let (outputs, operands) = match opcode.name {
            "st" | "red" => (Vec::new(), operands),
            _ => (self.vector(operands.first()?)?, &operands[1..]),
        };
        let (base, offset) = self.address(operands.first()?)?;
        let mut inputs = vec![base];
        for operand in &operands[1..] {
            inputs.extend(self.vector(operand)?);
        }
        let access = Access { space: space(opcode), offset, ty, count };
        let op = match opcode.name {
            "ld" | "ldu" => Op::Load(access),
            "st" => Op::Store(access),
            _ if count == 1 => Op::Atomic(access, alu::update(opcode)?),
            _ => return None,
        };
        self.emit(op, &outputs, &inputs)
    }

    /// Named barriers, and those for part of a block, are unknown.
    fn barrier(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        opcode.ignore(&["cta", "aligned"]);
        let warp = opcode.take("warp");
        match (opcode.take_any(&["sync", "red"])?, operands) {
            ("sync", [mask]) if warp => {
                let mask = self.operand(mask)?;
                self.emit(Op::Collective(Collective::Sync), &[], &[mask])
            }
            ("sync", ["0"]) => self.emit(Op::Barrier(None), &[], &[]),
            ("red", [output, "0", predicate]) => {
                let reduce: fn(u32, u32) -> u32 = match opcode.take_any(&["popc", "and", "or"])? {
                    "popc" => |yes, _| yes,
                    "and" => |yes, all| (yes == all).into(),
                    _ => |yes, _| (yes > 0).into(),
                };
                let (output, predicate) = (self.operand(output)?, self.operand(predicate)?);
                self.emit(Op::Barrier(Some(reduce)), &[output], &[predicate])
            }
            _ => None,
        }
    }

    fn collective(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        opcode.take("sync").then_some(())?;
        let collective = match opcode.name {
            "shfl" => {
                Collective::Shuffle(match opcode.take_any(&["up", "down", "bfly", "idx"])? {
                    "up" => Shuffle::Up,
                    "down" => Shuffle::Down,
                    "bfly" => Shuffle::Butterfly,
                    _ => Shuffle::Index,
                })
            }
            "vote" => Collective::Vote(match opcode.take_any(&["ballot", "any", "all"])? {
                "ballot" => |yes, _| yes,
                "any" => |yes, _| (yes != 0).into(),
                _ => |yes, all| (yes == all).into(),
            }),
            "match" => {
                Collective::MatchAny(opcode.take_any(&["any"]).and(opcode.types.first().copied())?)
            }
            "redux" => Collective::Reduce(alu::update(opcode)?),
            _ => return None,
        };
        let [output, inputs @ .., mask] = operands else { return None };
        let outputs = self.vector(output)?;
        let inputs = self.operands(&[&[*mask], inputs].concat())?;
        self.emit(Op::Collective(collective), &outputs, &inputs)
    }
}
