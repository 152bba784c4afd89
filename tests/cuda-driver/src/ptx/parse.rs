//! A kernel's declarations, scopes, labels and operands.

use super::module::Variable;
use super::*;
use crate::fault::{Result, fail};
use std::collections::HashMap;

/// A literal's bits. Floats are always written in hexadecimal.
pub fn integer(text: &str) -> Option<u64> {
    if let Some(rest) = text.strip_prefix('-') {
        return Some(integer(rest)?.wrapping_neg());
    }
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", hex)) => u64::from_str_radix(hex, 16).ok(),
        _ => text.parse().ok(),
    }
}

/// Such as `.shared .align 4 .b8 name[128]`.
pub struct Declaration<'a> {
    pub name: &'a str,
    pub layout: Layout,
    pub ty: Type,
}

impl<'a> Declaration<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let words: Vec<_> = text.split_whitespace().collect();
        let ty = words.iter().find_map(|word| Type::parse(word.strip_prefix('.')?))?;
        let (name, count) = match words.last()?.split_once('[') {
            None => (*words.last()?, 1),
            Some((name, "]")) => (name, 0),
            Some((name, count)) => (name, count.strip_suffix(']')?.parse().ok()?),
        };
        // After `.ptr`, an alignment is that of what is pointed to.
        let align = match words.windows(2).find(|pair| pair[0] == ".align") {
            Some(pair) if !text.contains(".ptr") => pair[1].parse().ok()?,
            _ => ty.bytes(),
        };
        Some(Self { name, layout: Layout { size: count * ty.bytes(), align }, ty })
    }
}

pub struct Parser<'a> {
    module: &'a Module,
    kernel: Kernel,
    scopes: Vec<HashMap<&'a str, Reg>>,
    /// The `%r` of `.reg .b32 %r<9>`. Members get a register when they are first named.
    families: Vec<&'a str>,
    constants: HashMap<u64, Reg>,
    labels: HashMap<&'a str, usize>,
    branches: Vec<(usize, &'a str)>,
    statement: &'a str,
    guard: Option<(Reg, bool)>,
}

/// Decodes the kernel with which `text` starts.
pub fn parse(module: &Module, name: &str, text: &str) -> Result<Kernel> {
    let text = without_comments(text);
    let mut parser = Parser {
        module,
        kernel: Kernel { name: name.to_owned(), registers: SINK + 1, ..Kernel::default() },
        scopes: vec![HashMap::new()],
        families: Vec::new(),
        constants: HashMap::from([(0, ZERO)]),
        labels: HashMap::new(),
        branches: Vec::new(),
        statement: "",
        guard: None,
    };
    if parser.function(&text).is_none() {
        fail!(UnknownInstruction, "`{}`", squeeze(parser.statement));
    }
    registers::compact(&mut parser.kernel);
    Ok(parser.kernel)
}

/// Also cuts the text off at the end of its first function.
fn without_comments(text: &str) -> String {
    let (mut kept, mut depth) = (String::new(), 0);
    for line in text.lines().filter(|line| !line.starts_with("\t.loc\t")) {
        let line = line.split("//").next().unwrap_or_default();
        kept.extend([line, "\n"]);
        depth += line.matches('{').count() as isize - line.matches('}').count() as isize;
        if depth == 0 && line.contains('}') {
            break;
        }
    }
    kept
}

fn squeeze(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn special(name: &str) -> Option<Special> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
    Some(match name {
        "%tid" => Special::Thread(axis?),
        "%ntid" => Special::BlockSize(axis?),
        "%ctaid" => Special::Block(axis?),
        "%nctaid" => Special::GridSize(axis?),
        "%laneid" => Special::Lane(|lane| lane),
        "%lanemask_lt" => Special::Lane(|lane| (1 << lane) - 1),
        "WARP_SZ" => Special::Lane(|_| 32),
        _ => return None,
    })
}

impl<'a> Parser<'a> {
    fn function(&mut self, text: &'a str) -> Option<()> {
        let (header, mut rest) = text.split_at(text.find('{')?);
        self.header(header)?;
        while let Some(first) = rest.chars().next() {
            let word = rest.find(|c: char| !c.is_alphanumeric() && !"_$".contains(c))?;
            let length = if first == '{' {
                self.scopes.push(HashMap::new());
                0
            } else if first == '}' {
                self.scopes.pop();
                0
            } else if rest[word..].starts_with(':') {
                self.statement = &rest[..word];
                self.labels
                    .insert(self.statement, self.kernel.code.len())
                    .is_none()
                    .then_some(word)?
            } else {
                self.statement = &rest[..rest.find(';')?];
                self.parse_statement()?;
                self.statement.len()
            };
            rest = rest[length + 1..].trim_start();
        }
        (self.statement, self.guard) = ("}", None);
        self.emit(Op::Exit, &[], &[])?;
        for &(at, label) in &self.branches {
            self.statement = label;
            self.kernel.code[at].op = Op::Branch(*self.labels.get(label)?);
        }
        Some(())
    }

    fn header(&mut self, text: &'a str) -> Option<()> {
        self.statement = text;
        let (parameters, directives) = text.split_once('(')?.1.split_once(')')?;
        for parameter in parameters.split(',').filter(|text| !text.trim().is_empty()) {
            let Declaration { name, layout, .. } = Declaration::parse(parameter)?;
            let end = self.kernel.parameters.last().map_or(0, |last| last.end);
            let start = end.next_multiple_of(layout.align);
            self.kernel.parameters.push(start..start + layout.size);
            self.define(name, start as u64)?;
        }
        for directive in directives.split('.').skip(1) {
            match directive.split_once(' ')? {
                ("maxntid", sizes) => {
                    let sizes = sizes.split(',').map(|size| integer(size.trim()));
                    self.kernel.max_threads = Some(sizes.product::<Option<u64>>()?);
                }
                ("minnctapersm" | "maxnreg", _) => {}
                _ => return None,
            }
        }
        Some(())
    }

    fn parse_statement(&mut self) -> Option<()> {
        let mut text = self.statement;
        self.guard = None;
        if let Some(rest) = text.strip_prefix(".reg") {
            for name in rest.trim_start().split_once(char::is_whitespace)?.1.split(',') {
                if let Some((family, _)) = name.trim().split_once('<') {
                    self.families.push(family);
                } else {
                    let register = self.fresh();
                    self.scopes.last_mut()?.insert(name.trim(), register);
                }
            }
        } else if text.starts_with(".shared") {
            let Declaration { name, layout, .. } = Declaration::parse(text)?;
            let address = self.add_shared(layout);
            self.define(name, address)?;
        } else if text.starts_with(".local") {
            let Declaration { name, layout, .. } = Declaration::parse(text)?;
            let start = self.kernel.local_bytes.next_multiple_of(layout.align);
            self.kernel.local_bytes = start + layout.size;
            self.define(name, start as u64)?;
        } else if [".pragma", ".param", "st.param"].iter().any(|start| text.starts_with(start)) {
            // These two pass a call's arguments. The one call that is known, a failed assertion,
            // needs none.
        } else {
            if let Some(rest) = text.strip_prefix('@') {
                let (guard, rest) = rest.split_once(char::is_whitespace)?;
                let predicate = self.operand(guard.trim_start_matches('!'))?;
                self.guard = Some((predicate, !guard.starts_with('!')));
                text = rest.trim_start();
            }
            let (opcode, operands) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
            let mut opcode = Opcode::parse(opcode);
            self.decode(&mut opcode, &split_operands(operands))?;
            opcode.is_spent().then_some(())?;
        }
        Some(())
    }

    /// The address has the declared alignment and no more, so that relying on more is a fault.
    fn add_shared(&mut self, layout: Layout) -> u64 {
        self.kernel.shared.push(layout);
        (((self.kernel.shared.len() + 1) << SHARED_OFFSET_BITS) + layout.align) as u64
    }

    fn define(&mut self, name: &'a str, address: u64) -> Option<()> {
        let register = self.constant(address);
        self.scopes.last_mut()?.insert(name, register);
        Some(())
    }

    pub fn fresh(&mut self) -> Reg {
        self.kernel.registers += 1;
        self.kernel.registers - 1
    }

    pub fn constant(&mut self, value: u64) -> Reg {
        if let Some(&register) = self.constants.get(&value) {
            return register;
        }
        let register = self.fresh();
        self.constants.insert(value, register);
        self.kernel.constants.push((register, value));
        register
    }

    pub fn operand(&mut self, text: &'a str) -> Option<Reg> {
        let text = text.trim();
        if text == "_" {
            return Some(SINK);
        }
        if let Some(&register) = self.scopes.iter().rev().find_map(|scope| scope.get(text)) {
            return Some(register);
        }
        if let Some(value) = integer(text) {
            return Some(self.constant(value));
        }
        if let Some(predicate) = text.strip_prefix('!') {
            let (input, output) = (self.operand(predicate)?, self.fresh());
            self.emit(Op::Alu(crate::alu::map(|[a, ..]| !a)), &[output], &[input])?;
            return Some(output);
        }
        let register = if self.families.contains(&text.trim_end_matches(char::is_numeric)) {
            self.fresh()
        } else if let Some(special) = special(text) {
            let register = self.fresh();
            self.kernel.specials.push((register, special));
            register
        } else {
            let address = match *self.module.variables.get(text)? {
                Variable::Global(address) => address,
                Variable::Shared(layout) => self.add_shared(layout),
                Variable::DynamicShared => 1 << SHARED_OFFSET_BITS,
            };
            self.constant(address)
        };
        self.scopes.first_mut()?.insert(text, register);
        Some(register)
    }

    /// The registers of `{a, b}`, of `a|b` or of a lone operand.
    pub fn vector(&mut self, text: &'a str) -> Option<Vec<Reg>> {
        text.trim_matches(['{', '}']).split([',', '|']).map(|part| self.operand(part)).collect()
    }

    pub fn operands(&mut self, texts: &[&'a str]) -> Option<Vec<Reg>> {
        texts.iter().map(|text| self.operand(text)).collect()
    }

    /// The base and offset of `[base+offset]`.
    pub fn address(&mut self, text: &'a str) -> Option<(Reg, u64)> {
        let text = text.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = text.split_once('+').unwrap_or((text, "0"));
        Some((self.operand(base)?, integer(offset.trim())?))
    }

    pub fn emit(&mut self, op: Op, written: &[Reg], read: &[Reg]) -> Option<()> {
        let (mut outputs, mut inputs) = ([SINK; 4], [ZERO; MAX_INPUTS]);
        outputs.get_mut(..written.len())?.copy_from_slice(written);
        inputs.get_mut(..read.len())?.copy_from_slice(read);
        let text = squeeze(self.statement).into();
        self.kernel.code.push(Instruction { op, guard: self.guard, outputs, inputs, text });
        Some(())
    }

    pub fn emit_branch(&mut self, label: &'a str) -> Option<()> {
        self.branches.push((self.kernel.code.len(), label));
        self.emit(Op::Branch(0), &[], &[])
    }
}

/// Splits at the commas that are outside braces.
fn split_operands(text: &str) -> Vec<&str> {
    let mut inside = false;
    let parts = text.split(|c| {
        inside = c == '{' || (inside && c != '}');
        c == ',' && !inside
    });
    parts.map(str::trim).filter(|part| !part.is_empty()).collect()
}
