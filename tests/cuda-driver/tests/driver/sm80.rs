//! The instructions of sm_80, and what sets the cards apart.

use super::faults::input;
use super::*;
use cuda_stand_in::Kind::*;
use std::sync::LazyLock;

static PTX: LazyLock<CString> = LazyLock::new(|| compile("sm80.cu", "compute_80"));

super::faults::twins! {
    UnfinishedCopy: read_before_the_wait write_before_the_wait two_copies_to_one_place
        read_of_a_pending_group wait_without_a_group exit_before_the_wait;
    Race: barrier_before_the_wait copy_over_a_read matrix_load_without_a_barrier;
    OutOfBounds: copy_past_the_end;
    Misaligned: misaligned_copy;
    InactiveLane: matrix_load_with_an_absent_lane;
}

#[test]
fn matrices_are_loaded_and_multiplied() {
    // Whole numbers from 1 to 127 are exact in both formats.
    let elements: Vec<f32> = (0..384).map(|i| (i * i % 127 + 1) as f32).collect();
    let (a, b) = elements.split_at(256);
    let dot = |at: usize| (0..16).map(|k| a[at / 8 * 16 + k] * b[k * 8 + at % 8]).sum::<f32>();
    let expected: Vec<f32> = (0..128).map(|at| dot(at) + 0.5).collect();
    let bf16: fn(&f32) -> u16 = |x| (x.to_bits() >> 16) as u16;
    let f16: fn(&f32) -> u16 = |x| ((x.to_bits() >> 13) - ((127 - 15) << 10)) as u16;
    for (name, encode) in [("product_bf16", bf16), ("product_f16", f16)] {
        let (from, to) = (upload(&Vec::from_iter(elements.iter().map(encode))), allocate(512));
        let one_warp = Shape { grid: [1; 3], block: [32, 1, 1], shared: 0 };
        launch(&PTX, name, one_warp, (from, to, 0)).unwrap();
        assert_eq!(download::<f32>(to, 128), expected);
    }
}

#[test]
fn each_card_has_its_own_limits() {
    const MAX_DYNAMIC_SHARED: u32 = 8;
    for (ordinal, kib) in [(0, 163), (1, 64), (2, 99), (3, 99), (4, 227)] {
        let (mut context, mut module, mut function) = (null(), null_mut(), null());
        let (from, to, flag) = (upload(&input()), allocate(512), 0);
        let arguments =
            [(&raw const from).cast(), (&raw const to).cast(), (&raw const flag).cast()];
        // SAFETY: the handles are used while they live, and the arguments are those of the kernel.
        unsafe {
            assert_eq!(cuDevicePrimaryCtxRetain(&mut context, ordinal), SUCCESS);
            assert_eq!(cuCtxSetCurrent(context.as_ref()), SUCCESS);
            // The second card is a T4.
            assert_eq!(cuModuleLoadData(&mut module, PTX.as_ptr()) == SUCCESS, ordinal != 1);
            assert_eq!(cuModuleLoadData(&mut module, super::faults::PTX.as_ptr()), SUCCESS);
            assert_eq!(cuModuleGetFunction(&mut function, module, c"bounded".as_ptr()), SUCCESS);
            let with_shared = |bytes: i32| {
                let (stream, arguments) = (null_mut(), arguments.as_ptr());
                outcome(cuLaunchKernel(
                    function,
                    2,
                    1,
                    1,
                    64,
                    1,
                    1,
                    bytes as u32,
                    stream,
                    arguments,
                    null(),
                ))
            };
            assert_eq!(with_shared(kib << 10).unwrap_err().kind, LaunchLimit);
            assert_eq!(
                cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, (kib << 10) + 1),
                INVALID_VALUE
            );
            assert_eq!(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, kib << 10), SUCCESS);
            with_shared(kib << 10).unwrap();
            assert_eq!(with_shared((kib << 10) + 1).unwrap_err().kind, LaunchLimit);
        }
    }
}
