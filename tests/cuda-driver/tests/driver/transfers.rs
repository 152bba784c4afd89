//! Allocation, copies, counts and gemm.

use super::faults::{PTX, SHAPE, input};
use super::*;
use cuda_stand_in::Kind;

fn counts() -> [u64; 8] {
    let mut counts = [0; 8];
    // SAFETY: there is room for the result.
    unsafe { stand_in_counts(&mut counts) };
    counts
}

#[test]
fn counts_are_per_thread() {
    let (from, to) = (upload(&input()), upload(&input()));
    launch(&PTX, "bounded", SHAPE, (from, to, 0)).unwrap();
    outcome(cuMemcpyDtoDAsync_v2(to, from, 8, null_mut())).unwrap();
    download::<i32>(to, 5);
    assert_eq!([cuStreamSynchronize(), cuCtxSynchronize(), cuEventSynchronize()], [SUCCESS; 3]);
    assert_eq!(counts(), [1, 2, 1, 20, 1, 3, 512, 1]);
    assert_eq!(std::thread::spawn(counts).join().unwrap(), [0; 8]);
}

#[test]
fn copies_carry_what_is_uninitialised() {
    let (to, written, unwritten) = (allocate(512), upload(&input()), allocate(512));
    let copy = |to, from, len| outcome(cuMemcpyDtoDAsync_v2(to, from, len, null_mut()));
    let read = |from| launch(&PTX, "bounded", SHAPE, (from, allocate(512), 0)).map_err(|f| f.kind);
    copy(to, written, 511).unwrap();
    assert_eq!(read(to), Err(Kind::Uninitialised));
    copy(to + 511, written + 511, 1).unwrap();
    assert_eq!(read(to), Ok(()));
    copy(written + 9, unwritten, 1).unwrap();
    assert_eq!(read(written), Err(Kind::Uninitialised));
    assert_eq!(copy(to + 1, written, 512).unwrap_err().kind, Kind::OutOfBounds);
}

#[test]
fn huge_allocations() {
    let len = 5 << 30;
    let address = allocate(len);
    assert_eq!(address % 256, 0);
    outcome(cuMemsetD8Async(address, 0, len, null_mut())).unwrap();
    let (end, to) = (address + len as u64 - 512, upload(&input()));
    launch(&PTX, "bounded", SHAPE, (end, to, 0)).unwrap();
    assert_eq!(download::<i32>(to, 128), [0; 128]);
    // SAFETY: there is room for the result.
    assert_eq!(unsafe { cuMemAllocAsync(&mut 0, 17 << 30, null_mut()) }, OUT_OF_MEMORY);
}

#[test]
fn gemm() {
    // By columns, A is 3 × 2 and is transposed; the two batches share it.
    let a = upload(&[1f32, 2., 3., 4., 5., 6.]);
    let (b, c) = (upload(&[1f32, 0., 1., 0., 2., 0.]), allocate(16));
    // SAFETY: alpha and beta are f32s, as compute type 68 asks.
    let status = unsafe {
        cublasGemmStridedBatchedEx(
            null_mut(),
            1,
            0,
            2,
            1,
            3,
            &2.0,
            a,
            0,
            3,
            0,
            b,
            0,
            3,
            3,
            &0.0,
            c,
            0,
            2,
            2,
            2,
            68,
            0,
        )
    };
    outcome(status).unwrap();
    assert_eq!(download::<f32>(c, 4), [8., 20., 8., 20.]);
}
