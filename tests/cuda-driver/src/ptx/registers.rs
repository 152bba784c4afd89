//! Reuses registers. PTX gives every value its own, which for a whole block would overflow the
//! host's caches.

use super::{Kernel, Op, Reg, SINK};

/// Shares storage among the registers that are written and then read within one straight run of
/// code, as most are.
pub fn compact(kernel: &mut Kernel) {
    let mut starts_run = vec![false; kernel.code.len()];
    for instruction in &kernel.code {
        if let Op::Branch(target) = instruction.op {
            starts_run[target] = true;
        }
    }

    // A run can be left in the middle but only entered at the top, so a write that opens a
    // register's life in it comes before every other mention.
    let mut home = vec![None; kernel.registers];
    let mut last_use = vec![0; kernel.registers];
    let mut lasting = vec![false; kernel.registers];
    lasting[SINK] = true;
    let mut run = 0;
    for (at, instruction) in kernel.code.iter().enumerate() {
        run += usize::from(starts_run[at]);
        let guard = instruction.guard.map(|(predicate, _)| predicate);
        let reads = instruction.inputs.into_iter().chain(guard).map(|register| (register, false));
        let writes = instruction.outputs.map(|register| (register, guard.is_none()));
        for (register, defines) in reads.chain(writes) {
            if defines {
                home[register].get_or_insert(run);
            }
            lasting[register] |= home[register] != Some(run);
            last_use[register] = at;
        }
    }

    let mut renamed: Vec<Option<Reg>> = vec![None; kernel.registers];
    let (mut count, mut free) = (0, Vec::new());
    let mut next = || {
        count += 1;
        count - 1
    };
    for register in 0..kernel.registers {
        if register <= SINK || lasting[register] {
            renamed[register] = Some(next());
        }
    }
    kernel.constants.retain_mut(|(old, _)| renamed[*old].map(|new| *old = new).is_some());
    kernel.specials.retain_mut(|(old, _)| renamed[*old].map(|new| *old = new).is_some());
    for (at, instruction) in kernel.code.iter_mut().enumerate() {
        let guard = instruction.guard.as_mut().map(|(predicate, _)| predicate);
        let mut dying = Vec::new();
        for register in instruction.inputs.iter_mut().chain(guard).chain(&mut instruction.outputs) {
            let old = *register;
            *register = *renamed[old].get_or_insert_with(|| free.pop().unwrap_or_else(&mut next));
            if !lasting[old] && last_use[old] == at && !dying.contains(register) {
                dying.push(*register);
            }
        }
        free.extend(dying);
    }
    kernel.registers = count;
}
