//! The launches of one call, and the buffers that they take.

use candle_core::{Error, Result};

use super::interface::{Access, Buffer, Buffers, Params, Shared};
use super::kernel::{Build, Entry};
use super::{Kernel, Target};

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub(crate) blocks: usize,
    /// The number of threads in each block.
    pub(crate) threads: usize,
}

impl Grid {
    /// The maximum number of blocks in a CUDA grid.
    pub(crate) const MAX_BLOCKS: usize = i32::MAX as usize;

    /// Enough blocks of `threads` to give each of `items` a thread.
    pub(crate) fn covering(items: usize, threads: usize) -> Self {
        Self { blocks: items.div_ceil(threads), threads }
    }
}

/// The number of 64-bit values that hold any kernel's parameter struct. This is far below what CUDA
/// and Metal accept as inline arguments.
const MAX_PARAM_U64S: usize = 46;

/// One launch of a kernel, with its arguments.
#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) kernel: &'static Entry,
    #[allow(dead_code, reason = "Metal has only one")]
    pub(crate) build: Build,
    pub(crate) grid: Grid,
    /// The parameter struct, padded with zeros.
    pub(crate) params: [u64; MAX_PARAM_U64S],
    /// The pointer arguments, which follow the parameter struct in this order.
    pub(crate) buffers: Vec<Buffer>,
}

/// Launches that run in order, and the temporary buffers that they share.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) target: Target,
    /// The upload table. It is copied to the device before the first launch, unless it is empty.
    pub(in crate::backend) table: Vec<u64>,
    pub(in crate::backend) scratch_bytes: usize,
    pub(in crate::backend) launches: Vec<Launch>,
}

impl Plan {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, table: Vec::new(), scratch_bytes: 0, launches: Vec::new() }
    }

    /// Appends `items` to the upload table, and returns the index of the word at which they start.
    pub(crate) fn upload<T: Shared>(&mut self, items: impl IntoIterator<Item = T>) -> u64 {
        let start = self.table.len();
        items.into_iter().for_each(|item| self.table.extend(item.words()));
        start as u64
    }

    /// Like [`Plan::upload`], for u32 values, which are packed two to a word. If their number is
    /// odd, the last is repeated.
    ///
    /// ```text
    ///         bits 0..32      bits 32..64
    /// word i: [ values[2 * i] | values[2 * i + 1] ]
    /// ```
    pub(crate) fn upload_pairs(&mut self, values: &[u32]) -> u64 {
        let word = |pair: &[u32]| u64::from(pair[0]) | u64::from(pair[pair.len() - 1]) << 32;
        self.upload(values.chunks(2).map(word))
    }

    /// Reserves `bytes` more of scratch memory, and returns the byte offset of the new part, which
    /// is a multiple of 16. A part is never empty, so a kernel can be given one that this call
    /// leaves unused.
    pub(crate) fn reserve_scratch(&mut self, bytes: usize) -> u64 {
        let start = self.scratch_bytes;
        self.scratch_bytes += bytes.max(1).next_multiple_of(16);
        start as u64
    }

    /// Adds a launch. It is an error if the grid is too large, the target cannot run the kernel, or
    /// a buffer does not allow the [`Access`] that the kernel declares for it.
    pub(crate) fn launch<P: Params>(
        &mut self,
        kernel: &'static Kernel<P>,
        grid: Grid,
        params: P,
        buffers: P::Buffers,
    ) -> Result<()> {
        const { assert!(size_of::<P>() <= 8 * MAX_PARAM_U64S) };
        let module = P::MODULE;
        let name = kernel.entry.name;
        check_blocks(module, grid.blocks)?;
        let build = kernel.entry.build_for(&self.target).ok_or_else(|| {
            Error::Msg(format!("{module}: {:?} cannot run the kernel {name}", self.target))
        })?;
        let buffers = buffers.in_order();
        for (argument, &buffer) in P::Buffers::ARGUMENTS.iter().zip(&buffers) {
            let is_unique = || buffers.iter().filter(|&&other| other == buffer).count() == 1;
            let fits = match (argument.access, buffer) {
                (Access::Read, _) => true,
                (Access::Aliased | Access::New, Buffer::Input(_)) => false,
                (Access::Aliased, _) => true,
                (Access::New, Buffer::AliasedOutput(_)) => false,
                (Access::New, Buffer::NewOutput(_) | Buffer::Table | Buffer::Scratch) => {
                    is_unique()
                }
            };
            if !fits {
                return Err(Error::Msg(format!(
                    "{module}: `{}` of {name} is {buffer:?}, expected a buffer that allows {:?}",
                    argument.name, argument.access
                )));
            }
        }
        let mut padded = [0; MAX_PARAM_U64S];
        padded.iter_mut().zip(params.words()).for_each(|(to, value)| *to = value);
        let kernel = &kernel.entry;
        self.launches.push(Launch { kernel, build, grid, params: padded, buffers });
        Ok(())
    }

    #[cfg(test)]
    pub(crate) fn launches(&self) -> &[Launch] {
        &self.launches
    }
}

/// Refuses more blocks than a grid holds.
pub(crate) fn check_blocks(operator: &str, blocks: usize) -> Result<()> {
    if blocks <= Grid::MAX_BLOCKS {
        return Ok(());
    }
    let max = Grid::MAX_BLOCKS;
    Err(Error::Msg(format!("{operator}: the call takes {blocks} blocks, expected at most {max}")))
}

/// The value that a back end passes to kernels for each [`Buffer`] of a call: a device address on
/// CUDA, and a buffer object on Metal.
pub(in crate::backend) struct Bindings<T> {
    pub(in crate::backend) outputs: Vec<T>,
    pub(in crate::backend) inputs: Vec<T>,
    pub(in crate::backend) table: Option<T>,
    pub(in crate::backend) scratch: Option<T>,
}

impl<T: Copy> Bindings<T> {
    /// Returns the launch's pointer arguments, in order.
    pub(in crate::backend) fn of(&self, launch: &Launch) -> Result<Vec<T>> {
        let find = |&buffer: &Buffer| {
            let found = match buffer {
                Buffer::Input(index) => self.inputs.get(index),
                Buffer::NewOutput(index) | Buffer::AliasedOutput(index) => self.outputs.get(index),
                Buffer::Table => self.table.as_ref(),
                Buffer::Scratch => self.scratch.as_ref(),
            };
            let name = launch.kernel.name;
            found.copied().ok_or_else(|| Error::Msg(format!("{name}: the call has no {buffer:?}")))
        };
        launch.buffers.iter().map(find).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Buffer::{AliasedOutput, Input, NewOutput, Scratch, Table};
    use super::*;
    use crate::backend::gpu::interface::{
        CausalSoftmaxBuffers, CausalSoftmaxParams, GatedBuffers, GatedParams,
        TensorAttentionBuffers, TensorAttentionParams,
    };
    use crate::backend::gpu::kernel;

    const ONE_WARP: Grid = Grid { blocks: 1, threads: 32 };

    #[test]
    fn a_grid_that_no_card_takes_is_refused() {
        let params = CausalSoftmaxParams::default();
        let buffers = CausalSoftmaxBuffers { out: Table, x: Table };
        let launch = |blocks| {
            let grid = Grid { blocks, threads: 32 };
            Plan::new(Target::SM_80).launch(kernel!("causal_softmax_F32"), grid, params, buffers)
        };
        assert!(launch(i32::MAX as usize).is_ok());
        assert!(
            launch(1 << 31).is_err_and(|error| error.to_string().contains("2147483648 blocks"))
        );
    }

    #[test]
    fn only_a_new_buffer_that_is_bound_once_may_be_restricted() {
        let launch = |[out, gate, up]: [Buffer; 3]| {
            let buffers = GatedBuffers { out, gate, up };
            let params = GatedParams::default();
            Plan::new(Target::SM_80).launch(kernel!("gated_F32"), ONE_WARP, params, buffers).is_ok()
        };
        assert!(launch([NewOutput(0), Input(0), Input(0)]));
        assert!(!launch([AliasedOutput(0), Input(0), Input(1)]));
        assert!(!launch([NewOutput(0), NewOutput(0), Input(1)]));
        assert!(!launch([Input(2), Input(0), Input(1)]));
    }

    #[test]
    fn a_kernel_for_compute_80_is_refused_elsewhere() {
        for (target, runs_sm80) in Target::ALL {
            let buffers = TensorAttentionBuffers {
                out: NewOutput(0),
                queries: Input(0),
                cache: Input(1),
                sinks: Input(2),
                table: Input(3),
                partials: Scratch,
                arrivals: AliasedOutput(1),
            };
            let kernel = kernel!("tensor_attention_narrow_F16_64");
            let params = TensorAttentionParams::default();
            assert_eq!(
                Plan::new(target).launch(kernel, ONE_WARP, params, buffers).is_ok(),
                runs_sm80
            );
        }
    }

    #[test]
    fn a_missing_buffer_is_an_error() -> Result<()> {
        let mut plan = Plan::new(Target::METAL);
        let params = CausalSoftmaxParams::default();
        let buffers = CausalSoftmaxBuffers { out: Scratch, x: Input(0) };
        plan.launch(kernel!("causal_softmax_F32"), ONE_WARP, params, buffers)?;
        let mut bindings =
            Bindings { outputs: vec![], inputs: vec![7], table: None, scratch: None };
        assert!(bindings.of(&plan.launches[0]).is_err());
        bindings.scratch = Some(8);
        assert_eq!(bindings.of(&plan.launches[0])?, [8, 7]);
        Ok(())
    }
}
