//! The PTX that the build script made: a module for each kernel and architecture.

use crate::backend::gpu::interface::Builds;
use crate::backend::gpu::kernel::{Build, Entry, starts_with};

/// One kernel's PTX for compute_75 and for compute_80, where it was built for them.
struct Ptx {
    portable: Option<&'static str>,
    sm80: Option<&'static str>,
}

/// The name of each kernel, and the architectures for which it was built.
const NAMES: &[(&str, Builds)] = include!(concat!(env!("OUT_DIR"), "/kernel_names.rs"));
/// The PTX of each kernel, in the order of [`NAMES`].
static PTX: &[Ptx] = include!(concat!(env!("OUT_DIR"), "/kernel_ptx.rs"));

pub(super) const KERNELS: usize = NAMES.len();

/// Returns the kernel's index in [`NAMES`]. It panics if the kernel is missing or was built for
/// other architectures than `builds`, which in a constant is a compile error.
pub(in crate::backend) const fn index_of(name: &str, builds: Builds) -> usize {
    let mut index = 0;
    while index < NAMES.len() {
        let (built_name, built) = NAMES[index];
        if built_name.len() == name.len() && starts_with(built_name, name) {
            assert!(built as u8 == builds as u8, "the kernel was built for other architectures");
            return index;
        }
        index += 1;
    }
    panic!("no kernel has this name");
}

/// The PTX of this build of `kernel`, if there is such a build.
pub(super) fn text(kernel: &Entry, build: Build) -> Option<&'static str> {
    match build {
        Build::Portable => PTX[kernel.index].portable,
        Build::Sm80 => PTX[kernel.index].sm80,
    }
}
