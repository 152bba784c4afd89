//! Instructions give the results that the PTX manual defines.

use super::*;
use std::sync::LazyLock;

static PTX: LazyLock<CString> = LazyLock::new(|| compile("values.cu", "compute_75"));

fn map(name: &str, input: &[u64]) -> Vec<u64> {
    let block = input.len().min(256) as u32;
    let shape = Shape { grid: [input.len() as u32 / block, 1, 1], block: [block, 1, 1], shared: 0 };
    let output = allocate(size_of_val(input));
    launch(&PTX, name, shape, (upload(input), output, 0)).unwrap();
    download(output, input.len())
}

fn bits(x: f32) -> u64 {
    x.to_bits().into()
}

#[test]
fn every_half_converts_and_rounds() {
    let halves: Vec<u64> = (0..0x7c00).collect();
    let value = |h: u64| match (h >> 10, (h & 1023) as f32) {
        (0, fraction) => fraction * 2f32.powi(-24),
        (exponent, fraction) => (1024.0 + fraction) * 2f32.powi(exponent as i32 - 25),
    };
    let each = |f: &dyn Fn(u64) -> u64| halves.iter().map(|&h| f(h)).collect::<Vec<_>>();
    let tie = |h| bits((value(h) + value(h + 1)) / 2.0);
    assert!(map("from_half", &halves) == each(&|h| bits(value(h))));
    assert!(map("to_half", &each(&tie)) == each(&|h| h + h % 2));
    assert!(map("to_half", &each(&|h| tie(h) - 1)) == halves);
    assert!(map("to_half", &each(&|h| tie(h) + 1)) == each(&|h| h + 1));
    assert!(map("to_half_down", &each(&|h| tie(h) + 1)) == halves);
    assert!(map("to_half_down", &each(&|h| (tie(h) - 1) | 1 << 31)) == each(&|h| h + 0x8001));
}

#[test]
fn conversions_round_once() {
    // Through f64, the first would become a tie and go down.
    let wide = [(1 << 60) + (1 << 36) + 1, u64::MAX];
    assert_eq!(map("u64_to_float", &wide), wide.map(|x| bits(x as f32)));
    assert_eq!(map("u64_to_float_down", &wide), wide.map(|x| bits(x as f32) - 1));
    let floats = [2.5, -3.5, 1e10, -1e10, f32::NAN].map(bits);
    assert_eq!(
        map("float_to_int", &floats),
        [2, -4, i32::MAX, i32::MIN, 0].map(|x| x as u32 as u64)
    );
    let sums = [1e-30, -1e-30].map(|tiny| bits(1.0) | bits(tiny) << 32);
    assert_eq!(map("fma_down", &sums), [bits(1.0), bits(1.0) - 1]);
}

#[test]
fn library_functions() {
    // Past 105,615, `cosf` reduces its argument with a table and local memory.
    for (name, f, step) in
        [("exponential", f64::exp as fn(f64) -> f64, 0.3), ("cosine", f64::cos, 977.3)]
    {
        let input: Vec<f32> = (-256..256).map(|i| i as f32 * step).collect();
        let output = map(name, &input.iter().map(|&x| bits(x)).collect::<Vec<_>>());
        for (x, got) in input.into_iter().zip(output) {
            assert!(got.abs_diff(bits(f(x.into()) as f32)) <= 2, "{name}({x})");
        }
    }
}

#[test]
fn integer_instructions() {
    assert_eq!(map("high_product", &[(-3i64 << 30) as u64]), [-192i64 as u64]);
    assert_eq!(map("permute", &[0x8877_6655_4433_2211]), [0x2288_5511]);
}

#[test]
fn lanes_exchange_values() {
    let input: Vec<u64> = (0..64).collect();
    let each = |f: fn(u64) -> u64| (0..64).map(f).collect::<Vec<_>>();
    assert_eq!(map("shuffle_up", &input), each(|i| if i % 8 < 3 { i } else { i - 3 }));
    assert_eq!(map("shuffle_down", &input), each(|i| if i % 8 < 5 { i + 3 } else { i }));
    assert_eq!(map("shuffle_index", &input), each(|i| i / 8 * 8 + 3));
    assert_eq!(map("count_odd", &input), [32; 64]);
    fn steps(x: u64) -> u64 {
        if x <= 1 { 0 } else { 1 + steps(if x % 2 == 1 { 3 * x + 1 } else { x / 2 }) }
    }
    assert_eq!(map("diverge", &input), each(|i| steps(i ^ 1)));
}
