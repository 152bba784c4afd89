//! From PTX text to a form that executes without any look-up by name.

mod decode;
mod module;
mod opcode;
mod parse;
mod registers;

pub use module::Module;
pub use opcode::{Opcode, Type};

use crate::alu::{Alu, Update};
use crate::memory::OFFSET_BITS;

/// An index into a warp's registers. Constants and special registers have one too.
pub type Reg = usize;

/// Holds 0, and stands in for operands that an instruction lacks.
pub const ZERO: Reg = 0;
/// Takes results that are thrown away.
pub const SINK: Reg = 1;

/// `mma` has the most: its mask and ten registers.
const MAX_INPUTS: usize = 11;
pub type Inputs = [Reg; MAX_INPUTS];

/// A shared address is a variable's number above an offset, so that overrunning one array does not
/// reach the next.
pub const SHARED_OFFSET_BITS: u32 = 20;

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    pub registers: usize,
    pub constants: Vec<(Reg, u64)>,
    pub specials: Vec<(Reg, Special)>,
    /// Each parameter's bytes within parameter space.
    pub parameters: Vec<std::ops::Range<usize>>,
    /// Static shared variables, numbered from 2: 0 is null, and 1 is dynamic shared memory.
    pub shared: Vec<Layout>,
    pub local_bytes: usize,
    pub max_threads: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub size: usize,
    pub align: usize,
}

#[derive(Clone, Copy)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    /// A function of the lane's number.
    Lane(fn(u32) -> u32),
}

pub struct Instruction {
    pub op: Op,
    /// A predicate, and the value that it must have.
    pub guard: Option<(Reg, bool)>,
    pub outputs: [Reg; 4],
    pub inputs: Inputs,
    pub text: Box<str>,
}

pub enum Op {
    Alu(Alu),
    /// These three take their address from the first input.
    Load(Access),
    Store(Access),
    Atomic(Access, Update),
    StartCopy(AsyncCopy),
    CommitCopies,
    /// Leaves this many of the latest groups unfinished.
    WaitForCopies(u32),
    Branch(usize),
    Exit,
    Trap,
    ActiveMask,
    /// With a reduction: from the counts of true predicates and of threads to the result.
    Barrier(Option<fn(u32, u32) -> u32>),
    /// Takes its member mask from the first input.
    Collective(Collective),
}

pub enum Collective {
    Exchange(Exchange),
    /// `mma` for `m16n8k16`, with factors of this type and sums in f32.
    MultiplyMatrices(Type),
    LoadMatrices {
        offset: u64,
        count: usize,
        transposed: bool,
    },
}

/// A collective that gives each lane at most one value.
pub enum Exchange {
    Sync,
    Shuffle(Shuffle),
    /// From the members whose predicate is true, and all members, to the result.
    Vote(fn(u32, u32) -> u32),
    MatchAny(Type),
    Reduce(Update),
}

pub struct AsyncCopy {
    pub to_offset: u64,
    pub from_offset: u64,
    pub len: usize,
}

#[derive(Clone, Copy)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub space: Space,
    pub offset: u64,
    pub ty: Type,
    pub count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Global,
    Shared,
    Local,
    Param,
    Generic,
}

impl Space {
    /// Where the space starts among generic addresses.
    pub fn window(self) -> u64 {
        (self as u64) << OFFSET_BITS
    }
}
