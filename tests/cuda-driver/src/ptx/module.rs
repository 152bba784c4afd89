//! A module: an index of its text. Kernels are decoded on first use, since candle's modules hold
//! megabytes of which a test runs little.

use super::parse::{Declaration, integer, parse};
use super::{Kernel, Layout};
use crate::fault::Result;
use crate::memory::{self, Span};
use std::collections::HashMap;
use std::sync::OnceLock;

pub struct Module {
    text: String,
    /// Where each kernel starts in the text.
    kernels: HashMap<String, (usize, OnceLock<Result<Kernel>>)>,
    pub(super) variables: HashMap<String, Variable>,
}

#[derive(Clone, Copy)]
pub(super) enum Variable {
    Global(u64),
    Shared(Layout),
    DynamicShared,
}

impl Module {
    pub fn new(text: String) -> Self {
        let (mut kernels, mut variables) = (HashMap::new(), HashMap::new());
        let mut start = 0;
        for line in text.split_inclusive('\n') {
            // nvcc indents everything that is within a function.
            let rest = line.trim_start_matches(".visible ").trim_start_matches(".weak ");
            if let Some(rest) = rest.strip_prefix(".entry ") {
                let name = rest.split('(').next().unwrap_or_default().trim();
                kernels.insert(name.to_owned(), (start, OnceLock::new()));
            } else if rest.starts_with('.') {
                variables.extend(variable(rest));
            }
            start += line.len();
        }
        Self { text, kernels, variables }
    }

    /// The compute capability that the module was built for.
    pub(crate) fn target(&self) -> Option<u32> {
        self.text.lines().find_map(|line| line.strip_prefix(".target sm_"))?.trim().parse().ok()
    }

    pub(crate) fn kernel(&self, name: &str) -> Option<&Result<Kernel>> {
        let (start, kernel) = self.kernels.get(name)?;
        Some(kernel.get_or_init(|| {
            parse(self, name, &self.text[*start..])
                .map_err(|fault| fault.within(format_args!("kernel {name}")))
        }))
    }

    /// Decodes every kernel, and returns the faults of those that cannot be.
    pub fn undecodable(&self) -> Vec<crate::Fault> {
        self.kernels.keys().filter_map(|name| self.kernel(name)?.as_ref().err().cloned()).collect()
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        for variable in self.variables.values() {
            if let Variable::Global(address) = *variable {
                memory::free(address).ok();
            }
        }
    }
}

/// A variable that is not understood is left out, which fails only the kernels that use it.
fn variable(line: &str) -> Option<(String, Variable)> {
    let line = line.split_once(';')?.0;
    let (line, values) = line.split_once('=').unwrap_or((line, ""));
    let Declaration { name, layout, ty } = Declaration::parse(line)?;
    let variable = match line.split_whitespace().next()? {
        ".extern" if line.contains(".shared") => Variable::DynamicShared,
        ".shared" => Variable::Shared(layout),
        ".global" | ".const" => {
            let mut bytes = Vec::new();
            for value in values.split(['{', '}', ',', ' ']).filter(|value| !value.is_empty()) {
                bytes.extend(&integer(value)?.to_le_bytes()[..ty.bytes()]);
            }
            bytes.resize(layout.size, 0);
            let address = memory::allocate(layout.size)?;
            Span::new(address, layout.size).ok()?.upload(&bytes);
            Variable::Global(address)
        }
        _ => return None,
    };
    Some((name.to_owned(), variable))
}
