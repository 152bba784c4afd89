//! One instruction, from its opcode and operands. `None` means that it is unknown.

use super::parse::{Parser, integer};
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
            ("cp", _) => self.async_copy(opcode, operands),
            ("mma" | "ldmatrix", _) => self.matrix(opcode, operands),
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

    /// A copy with a `src-size` is unknown.
    fn async_copy(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        opcode.take("async").then_some(())?;
        let kind = opcode.take_any(&["commit_group", "wait_group", "wait_all", "ca", "cg"])?;
        match (kind, operands) {
            ("commit_group", []) => self.emit(Op::CommitCopies, &[], &[]),
            ("wait_group", [pending]) => {
                self.emit(Op::WaitForCopies(integer(pending)? as u32), &[], &[])
            }
            ("wait_all", []) => {
                self.emit(Op::CommitCopies, &[], &[])?;
                self.emit(Op::WaitForCopies(0), &[], &[])
            }
            ("ca" | "cg", [to, from, len, zero_fill @ ..]) => {
                opcode.ignore(&["L2::64B", "L2::128B", "L2::256B"]);
                (opcode.take("shared") && opcode.take("global")).then_some(())?;
                let len = integer(len)? as usize;
                matches!((kind, len), ("ca", 4 | 8) | (_, 16)).then_some(())?;
                let zero_fill = match zero_fill {
                    [] => ZERO,
                    [predicate] if predicate.trim_start_matches('%').starts_with('p') => {
                        self.operand(predicate)?
                    }
                    _ => return None,
                };
                let (to, to_offset) = self.address(to)?;
                let (from, from_offset) = self.address(from)?;
                let copy = AsyncCopy { to_offset, from_offset, len };
                self.emit(Op::StartCopy(copy), &[], &[to, from, zero_fill])
            }
            _ => None,
        }
    }

    /// These have no mask of their own: every lane of the warp must take part.
    fn matrix(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        use Type::{Bf16, F16, F32, Unsigned};
        (opcode.take("sync") && opcode.take("aligned")).then_some(())?;
        let outputs = self.vector(operands.first()?)?;
        let mut inputs = vec![self.constant(u32::MAX.into())];
        let collective = match (opcode.name, &opcode.types[..], &operands[1..]) {
            ("mma", &[F32, ty @ (F16 | Bf16), other, F32], [a, b, c]) if other == ty => {
                opcode.take_in_order(&["m16n8k16", "row", "col"]).then_some(())?;
                let [a, b, c] = [self.vector(a)?, self.vector(b)?, self.vector(c)?];
                ([outputs.len(), a.len(), b.len(), c.len()] == [4, 4, 2, 4]).then_some(())?;
                inputs.extend([a, b, c].concat());
                Collective::MultiplyMatrices(ty)
            }
            ("ldmatrix", [Unsigned(16)], [address]) => {
                let count = opcode.take_any(&["x1", "x2", "x4"])?[1..].parse().ok()?;
                let transposed = opcode.take("trans");
                (opcode.take_in_order(&["m8n8", "shared"]) && outputs.len() == count)
                    .then_some(())?;
                let (base, offset) = self.address(address)?;
                inputs.push(base);
                Collective::LoadMatrices { offset, count, transposed }
            }
            _ => return None,
        };
        self.emit(Op::Collective(collective), &outputs, &inputs)
    }

    /// Named barriers, and those for part of a block, are unknown.
    fn barrier(&mut self, opcode: &mut Opcode, operands: &[&'a str]) -> Option<()> {
        opcode.ignore(&["cta", "aligned"]);
        let warp = opcode.take("warp");
        match (opcode.take_any(&["sync", "red"])?, operands) {
            ("sync", [mask]) if warp => {
                let mask = self.operand(mask)?;
                self.emit(Op::Collective(Collective::Exchange(Exchange::Sync)), &[], &[mask])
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
        let exchange = match opcode.name {
            "shfl" => Exchange::Shuffle(match opcode.take_any(&["up", "down", "bfly", "idx"])? {
                "up" => Shuffle::Up,
                "down" => Shuffle::Down,
                "bfly" => Shuffle::Butterfly,
                _ => Shuffle::Index,
            }),
            "vote" => Exchange::Vote(match opcode.take_any(&["ballot", "any", "all"])? {
                "ballot" => |yes, _| yes,
                "any" => |yes, _| (yes != 0).into(),
                _ => |yes, all| (yes == all).into(),
            }),
            "match" => {
                Exchange::MatchAny(opcode.take_any(&["any"]).and(opcode.types.first().copied())?)
            }
            "redux" => Exchange::Reduce(alu::update(opcode)?),
            _ => return None,
        };
        let [output, inputs @ .., mask] = operands else { return None };
        let outputs = self.vector(output)?;
        let inputs = self.operands(&[&[*mask], inputs].concat())?;
        self.emit(Op::Collective(Collective::Exchange(exchange)), &outputs, &inputs)
    }
}
