//! Tests of the stand-in through its C interface. They need nvcc: see `.ci/cuda-env`.

mod faults;
mod graphs;
mod sm80;
mod transfers;
mod values;

use cuda_stand_in::{Fault, api::*};
use std::ffi::CString;
use std::process::Command;
use std::ptr::{null, null_mut};

fn compile(file: &str, architecture: &str) -> CString {
    let source = format!("{}/tests/driver/{file}", env!("CARGO_MANIFEST_DIR"));
    let ptx = format!("{}/{file}.ptx", env!("CARGO_TARGET_TMPDIR"));
    let mut nvcc = Command::new(std::env::var_os("NVCC").unwrap_or("nvcc".into()));
    nvcc.args([
        "--ptx",
        &format!("-arch={architecture}"),
        "-O3",
        "-Wno-deprecated-gpu-targets",
        &source,
        "-o",
        &ptx,
    ]);
    assert!(nvcc.status().expect("nvcc should be installed").success());
    CString::new(std::fs::read(ptx).unwrap()).unwrap()
}

fn outcome(status: Status) -> Result<(), Fault> {
    let fault = take_fault();
    assert_eq!(status == SUCCESS, fault.is_none(), "status {status}");
    fault.map_or(Ok(()), Err)
}

fn allocate(len: usize) -> u64 {
    let mut address = 0;
    // SAFETY: there is room for the result.
    assert_eq!(unsafe { cuMemAllocAsync(&mut address, len, null_mut()) }, SUCCESS);
    address
}

fn upload<T: Copy>(values: &[T]) -> u64 {
    let len = size_of_val(values);
    let address = allocate(len);
    // SAFETY: the slice has `len` bytes.
    outcome(unsafe { cuMemcpyHtoDAsync_v2(address, values.as_ptr().cast(), len, null_mut()) })
        .unwrap();
    address
}

fn download<T: Copy + Default>(address: u64, count: usize) -> Vec<T> {
    let mut values = vec![T::default(); count];
    let len = size_of_val(&values[..]);
    // SAFETY: the vector has `len` bytes, and the tests use only numbers.
    outcome(unsafe { cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), address, len, null_mut()) })
        .unwrap();
    values
}

#[derive(Clone, Copy)]
struct Shape {
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
}

/// Every test kernel takes two pointers and an `int`.
fn launch(
    ptx: &CString,
    name: &str,
    shape: Shape,
    (from, to, flag): (u64, u64, i32),
) -> Result<(), Fault> {
    let Shape { grid: [gx, gy, gz], block: [bx, by, bz], shared } = shape;
    let arguments = [(&raw const from).cast(), (&raw const to).cast(), (&raw const flag).cast()];
    let (mut module, mut function, name) = (null_mut(), null(), CString::new(name).unwrap());
    // SAFETY: the handles are used while they live, and the arguments are those of the kernel.
    outcome(unsafe {
        assert_eq!(cuModuleLoadData(&mut module, ptx.as_ptr()), SUCCESS);
        assert_eq!(cuModuleGetFunction(&mut function, module, name.as_ptr()), SUCCESS);
        let status = cuLaunchKernel(
            function,
            gx,
            gy,
            gz,
            bx,
            by,
            bz,
            shared,
            null_mut(),
            arguments.as_ptr(),
            null(),
        );
        cuModuleUnload(module);
        status
    })
}
