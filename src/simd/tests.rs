//! One suite for every implementation of the vector trait that this machine has.

use half::{bf16, f16};

use super::dispatch::{InstructionSet, Kernel};
use super::math::exp2;
use super::row::{Row, RowMut, for_each_span};
use super::scalar::Scalar;
use super::{Float, Simd};

/// Applies `exp2` to every element of a slice.
struct Exp2<'a>(&'a [f32]);

impl Kernel for Exp2<'_> {
    type Output = Vec<f32>;

    fn run<S: Simd>(self, simd: S) -> Vec<f32> {
        let mut result = vec![0.0; self.0.len()];
        let from = Row::new(self.0);
        let to = RowMut::new(&mut result);
        for_each_span::<S>(from.len(), |span| {
            to.store(simd, span, exp2(simd, from.load(simd, span)))
        });
        result
    }
}

/// Converts the first slice into the start of the second.
struct Convert<'a, F, T>(&'a [F], &'a mut [T]);

impl<F: Float, T: Float> Kernel for Convert<'_, F, T> {
    type Output = ();

    fn run<S: Simd>(self, simd: S) {
        RowMut::new(self.1).convert_from(simd, Row::new(self.0));
    }
}

/// Whether `a` and `b` have the same bits, or are both NaN.
fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

#[test]
fn the_processors_widest_set_is_active() {
    #[cfg(target_arch = "aarch64")]
    assert_eq!(InstructionSet::active(), InstructionSet::Neon);
    #[cfg(target_arch = "x86_64")]
    assert_eq!(
        InstructionSet::active() == InstructionSet::Avx512,
        is_x86_feature_detected!("avx512vl")
    );
    let outer = InstructionSet::active();
    assert_eq!(InstructionSet::Scalar.scope(InstructionSet::active), Some(InstructionSet::Scalar));
    assert_eq!(InstructionSet::active(), outer);
    let foreign =
        if cfg!(target_arch = "x86_64") { InstructionSet::Neon } else { InstructionSet::Avx2 };
    assert_eq!(foreign.scope(|| ()), None);
}

#[test]
fn exp2_is_within_three_ulp_and_the_same_on_every_set() {
    let inputs: Vec<f32> =
        (0..=126f32.to_bits()).step_by(2003).map(|bits| -f32::from_bits(bits)).collect();
    for set in InstructionSet::available() {
        for (&x, found) in inputs.iter().zip(set.run(Exp2(&inputs))) {
            let exact = f64::from(x).exp2();
            let ulp = f64::from((exact as f32).next_up() - exact as f32);
            assert!((f64::from(found) - exact).abs() <= 3.0 * ulp, "{set:?}: 2^{x} gave {found}");
            assert!(same(found, exp2(Scalar, x)), "{set:?}: 2^{x}");
        }
    }
}

#[test]
fn exp2_is_exact_at_its_edges() {
    let inputs = [0.0, -0.0, -1.0, -126.0, -127.0, -1e30, f32::NEG_INFINITY, f32::NAN];
    let expected = [1.0, 1.0, 0.5, f32::MIN_POSITIVE, 0.0, 0.0, 0.0, f32::NAN];
    for set in InstructionSet::available() {
        let found = set.run(Exp2(&inputs));
        assert!(found.iter().zip(expected).all(|(&a, b)| same(a, b)), "{set:?}: {found:?}");
    }
}

fn assert_converts_like_half<F: Float, T: Float>(values: &[F]) {
    for set in InstructionSet::available() {
        let mut found = vec![T::ZERO; values.len()];
        set.run(Convert(values, &mut found));
        for (value, found) in values.iter().map(|value| value.widen()).zip(found) {
            let expected = T::round_from(value).widen();
            assert!(same(found.widen(), expected), "{set:?}: {:#x}", value.to_bits());
        }
    }
}

#[test]
fn every_half_value_widens_exactly() {
    assert_converts_like_half::<_, f32>(&(0..=u16::MAX).map(f16::from_bits).collect::<Vec<_>>());
    assert_converts_like_half::<_, f32>(&(0..=u16::MAX).map(bf16::from_bits).collect::<Vec<_>>());
}

#[test]
fn stores_round_to_nearest_even_and_keep_nan() {
    let low_bits = [0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let bits = (0..=0xffff).flat_map(|high: u32| low_bits.map(|low| high << 16 | low));
    let values: Vec<f32> = bits.map(f32::from_bits).collect();
    assert_converts_like_half::<_, f16>(&values);
    assert_converts_like_half::<_, bf16>(&values);
}

#[test]
fn tails_write_nothing_past_the_row() {
    fn check<T: Float>() {
        let values: Vec<T> = (1..=80).map(|i| T::round_from(i as f32)).collect();
        for (set, len) in
            InstructionSet::available().flat_map(|set| (0..80).map(move |len| (set, len)))
        {
            let mut found = vec![T::ZERO; 96];
            set.run(Convert(&values[..len], &mut found));
            let expected = (0..96).map(|i| if i < len { i as f32 + 1.0 } else { 0.0 });
            assert!(found.iter().map(|value| value.widen()).eq(expected), "{set:?}: {len}");
        }
    }
    check::<f32>();
    check::<f16>();
    check::<bf16>();
}

/// This guards against the miscompiled masked store that `tail_mask` in `avx512.rs` describes.
#[test]
fn a_tail_whose_length_is_a_constant_writes_nothing_past_it() {
    struct FirstOnly<'a, T>(&'a [f32], &'a mut [T]);
    impl<T: Float> Kernel for FirstOnly<'_, T> {
        type Output = ();
        fn run<S: Simd>(self, simd: S) {
            simd.vectorize(
                #[inline(always)]
                || RowMut::new(self.1).convert_from(simd, Row::new(&self.0[..1])),
            );
        }
    }
    fn check<T: Float>() {
        for set in InstructionSet::available() {
            let mut found = [T::round_from(7.0); 2];
            set.run(std::hint::black_box(FirstOnly(&[3.0], &mut found)));
            assert_eq!(found.map(T::widen), [3.0, 7.0], "{set:?}");
        }
    }
    check::<f32>();
    check::<f16>();
    check::<bf16>();
}
