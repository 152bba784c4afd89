//! Many threads, long runs, and tensors that lie about their storage or their size.

use std::sync::{Barrier, mpsc};
use std::time::Duration;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, DType, Device, IndexOp, InplaceOp1, Layout, Module, Result, Storage, Tensor,
};
use candle_decode::kv_cache::{
    CacheConfig, Capacity, Draft, KvCache, LayerShape, SequenceId, keep_accepted, scatter,
};
use candle_decode::nn::{Attention, Linear};
use candle_decode::sampler::{Draw, Proposal, Sampler, random_sample};
use candle_decode::{
    DraftTree, Rope, add_rms_norm, causal_softmax, causal_softmax_into, gelu_mul, rms_norm,
    rms_norm_into, silu_mul,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::support::allocator::live_bytes;
use crate::support::data::{Expected, normal, storage_bytes, values};
use crate::support::sampling::{all, plain, tokens_of};
use crate::support::{assert_refused, on_every_device, on_the_host, on_the_widest_set};

const CPU: &Device = &Device::Cpu;
const THREADS: usize = 8;
/// The dimensions of one sequence's layer, whose halves are as large as an [`Inputs::x`].
const LAYER: [usize; 5] = [1, 2, 4, 64, 128];

struct Inputs {
    /// Large enough for the operators to meet in the thread pool.
    x: Tensor,
    weight: Tensor,
    linear: Linear,
    rope: Rope,
}

impl Inputs {
    fn new(seed: u64) -> Result<Self> {
        let make = |dims: &[usize], part| normal(dims, DType::F32, 4 * seed + part, CPU);
        let angles = make(&[64, 64], 0)?;
        Ok(Self {
            x: make(&LAYER[2..], 1)?,
            weight: make(&[128], 2)?,
            linear: Linear::new(make(&[16, 128], 3)?.to_dtype(DType::BF16)?, None),
            rope: Rope::halves(&angles.cos()?, &angles.sin()?)?,
        })
    }

    /// The bytes of every operator's result. Those that work in place write `layer`.
    fn results(&self, layer: &Tensor) -> Result<Vec<Vec<u8>>> {
        let Self { x, weight, linear, rope } = self;
        let (tokens, logits) = (x.transpose(0, 1)?, x.reshape((4, ()))?);
        let draw = Draw { uniform: 0.5, top_p: 0.9, top_k: 50, temperature: 1.0 };
        let mut results = vec![
            rms_norm(x, weight, 1e-5)?,
            add_rms_norm(x, x, weight, 1e-5)?.1,
            causal_softmax(x)?,
            silu_mul(x, x)?,
            gelu_mul(x, x)?,
            linear.forward(x)?,
            random_sample(&logits, &[draw; 4])?,
        ];

        let (keys, values) = (layer.i((.., 0))?, layer.i((.., 1))?);
        let new = x.unsqueeze(0)?;
        scatter(&keys, &values, &new, &new, &Tensor::new(&[0u32], CPU)?)?;
        rms_norm_into(&keys, &keys, weight, 1e-5)?;
        causal_softmax_into(&values, &keys)?;
        let accepted: Vec<_> = (0..64).rev().collect();
        let draft = Draft { length: 64, drafted: 64, accepted: &accepted };
        keep_accepted(std::slice::from_ref(layer), &[draft])?;
        results.push(layer.force_contiguous()?);

        let config = CacheConfig::new([LayerShape::new(4, 128)], DType::F16, Capacity::tokens(64));
        let mut cache = KvCache::new(&config, CPU)?;
        let (id, attention) = (cache.add_sequence()?, Attention::new(0).rope(rope.clone()));
        let mut step = cache.begin_step(&[(id, 64)])?;
        results.push(attention.forward(&tokens, &tokens, &tokens, &mut step)?);

        let params = plain().top_p(0.9).repetition_penalty(1.3).logprobs(2);
        let mut samplers = vec![Sampler::new(params, 7)?; 4];
        let samples = all(Sampler::sample_batch(&mut samplers, &logits))?;
        let (tree, drafts) = (DraftTree::chain(3), [1, 2, 3].map(|row| samples[row].token()));
        let verdict = samplers[0].verify(Proposal::new(&tree, &drafts), &logits)?;
        results.push(Tensor::new([&drafts[..], &tokens_of(&verdict)].concat(), CPU)?);
        results.iter().map(storage_bytes).collect()
    }
}

/// Threads take the locks of `a` and `b` in opposite roles. The results depend on who comes first.
fn cross_locks(a: &Tensor, b: &Tensor, inputs: &Inputs) -> Result<()> {
    let (a_row, b_row, new) = (a.i((0, 0, 0))?, b.i((0, 0, 0))?, inputs.x.unsqueeze(0)?);
    for _ in 0..500 {
        rms_norm_into(&a_row, &b_row, &inputs.weight, 1e-5)?;
        add_rms_norm(&a_row, &b_row, &b_row, 1e-5)?;
    }
    rms_norm_into(a, b, &inputs.weight, 1e-5)?;
    scatter(a, b, &new, &new, &Tensor::new(&[0u32], CPU)?)?;
    a.add(&new).map(drop)
}

fn call_everything_from_all_threads() -> Result<()> {
    let layer = || Tensor::zeros(&LAYER, DType::F32, CPU);
    let shared = Inputs::new(0)?;
    let shared_layers = Tensor::cat(&vec![layer()?; THREADS], 0)?;
    let crossed = [Inputs::new(1)?.x.unsqueeze(0)?, Inputs::new(2)?.x.unsqueeze(0)?];
    let alone = |inputs: Inputs| Ok((inputs.results(&layer()?)?, inputs));
    let separate = (0..THREADS as u64).map(|thread| alone(Inputs::new(3 + thread)?));
    let separate = separate.collect::<Result<Vec<_>>>()?;
    let (from_shared, start) = (shared.results(&layer()?)?, Barrier::new(THREADS));

    let work = |thread: usize| -> Result<()> {
        start.wait();
        let (from_own, own) = &separate[thread];
        for _ in 0..2 {
            assert!(shared.results(&shared_layers.narrow(0, thread, 1)?)? == from_shared);
            cross_locks(&crossed[thread % 2], &crossed[1 - thread % 2], &shared)?;
            assert!(own.results(&layer()?)? == *from_own);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|at| scope.spawn(move || work(at))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels; `gpu::threads` tests a GPU's")]
fn eight_threads_get_the_results_of_one_and_never_deadlock() -> Result<()> {
    let (done, outcome) = mpsc::channel();
    std::thread::spawn(move || done.send(call_everything_from_all_threads()));
    outcome.recv_timeout(Duration::from_secs(600)).expect("no thread hangs or panics")
}

struct Request {
    id: SequenceId,
    sampler: Sampler,
}

/// Returns the most bytes that were live after a step, in each stretch of `steps` steps.
fn serve(stretches: usize, steps: usize) -> Result<Vec<isize>> {
    const MOST_REQUESTS: usize = 3;
    const LONGEST: usize = 24;
    let capacity = Capacity::tokens(MOST_REQUESTS * LONGEST).page_size(4);
    let mut cache =
        KvCache::new(&CacheConfig::new([LayerShape::new(1, 8)], DType::F32, capacity), CPU)?;
    let (attention, rows) = (Attention::new(0), normal((64, 1, 8), DType::F32, 1, CPU)?);
    let params = plain().top_k(4).frequency_penalty(0.5);
    let (mut requests, mut rng) = (Vec::<Request>::new(), SmallRng::seed_from_u64(1));
    let mut peaks = vec![isize::MIN; stretches];
    for step in 0..stretches * steps {
        let seed = step as u64;
        let has_room = requests.len() < MOST_REQUESTS;
        match (rng.random_range(0..64), requests.first()) {
            (0, Some(Request { id, sampler })) if has_room => {
                requests.push(Request { id: cache.fork(*id)?, sampler: sampler.fork(seed) });
            }
            (choice, first) if first.is_none() || choice == 1 && has_room => {
                let sampler = Sampler::new(params.clone(), seed)?;
                requests.push(Request { id: cache.add_sequence()?, sampler });
            }
            _ => {}
        }

        let shares: Vec<_> = requests.iter().map(|request| (request.id, 1)).collect();
        let x = rows.narrow(0, step % 61, shares.len())?;
        let mut pass = cache.begin_step(&shares)?;
        let logits = attention.forward(&x, &x, &x, &mut pass)?.squeeze(1)?;
        pass.commit()?;
        all(Sampler::sample_batch(
            requests.iter_mut().map(|request| &mut request.sampler),
            &logits,
        ))?;

        let ends = |request: &mut Request| {
            request.sampler.output().len() == LONGEST || rng.random_ratio(1, 32)
        };
        requests.extract_if(.., ends).try_for_each(|request| cache.remove(request.id))?;
        peaks[step / steps] = peaks[step / steps].max(live_bytes());
    }
    requests.into_iter().try_for_each(|request| cache.remove(request.id))?;
    assert_eq!(cache.used_tokens(), 0);
    Ok(peaks)
}

#[test]
#[ignore = "takes most of a minute"]
fn a_million_decode_steps_hold_memory_flat() {
    on_the_widest_set(|_| {
        // Steps this small stay on the thread whose bytes are counted. Some 80,000 requests pass,
        // so one byte lost for each would show.
        let peaks = serve(10, 100_000)?;
        assert!(peaks.iter().all(|&peak| peak <= peaks[0] + 1024), "{peaks:?}");
        Ok(())
    });
}

/// A tensor whose storage lacks its last element.
fn short(dims: &[usize], storage: impl FnOnce(usize) -> CpuStorage) -> Tensor {
    let storage = Storage::Cpu(storage(dims.iter().product::<usize>() - 1));
    Tensor::from_storage(storage, dims, BackpropOp::none(), false)
}

fn short_floats(dims: &[usize]) -> Tensor {
    short(dims, |len| CpuStorage::F32(vec![0.0; len]))
}

#[test]
fn a_short_storage_is_refused_before_any_output_is_written() -> Result<()> {
    let make = |dims: &[usize], seed| normal(dims, DType::F32, seed, CPU);
    let (dims, past) = ([1, 1, 2, 4], Tensor::new(&[0u32], CPU)?);
    let (keys, values, new) = (make(&dims, 1)?, make(&dims, 2)?, make(&dims, 3)?);
    let before = Expected::unchanged(&keys)?;
    assert_refused(scatter(&keys, &short_floats(&dims), &new, &new, &past), &["7 elements"]);
    assert_refused(scatter(&keys, &values, &new, &short_floats(&dims), &past), &["7 elements"]);
    let no_lengths = short(&[1], |len| CpuStorage::U32(vec![0; len]));
    assert_refused(scatter(&keys, &values, &new, &new, &no_lengths), &["0 elements"]);

    let layers = [keys.reshape((1, 2, 1, 2, 2))?, short_floats(&[1, 2, 1, 2, 2])];
    let draft = Draft { length: 2, drafted: 2, accepted: &[1, 0] };
    assert_refused(keep_accepted(&layers, &[draft]), &["7 elements"]);
    before.assert()
}

#[test]
fn an_input_is_not_copied_for_an_output_that_only_claims_to_be_vast() -> Result<()> {
    let out = short(&[1, 1 << 55], |_| CpuStorage::F32(vec![0.0; 7]));
    let x = out.narrow(1, 0, 1)?.broadcast_as(out.dims())?;
    assert_refused(causal_softmax_into(&out, &x), &["7 elements"]);
    Ok(())
}

#[test]
fn rope_refuses_tables_that_cannot_be_copied() -> Result<()> {
    let strided = short_floats(&[2, 4]).t()?;
    assert_refused(Rope::halves(&strided, &strided), &["7 elements"]);
    let vast = Tensor::new(&[1f32], CPU)?.broadcast_as((3, 1 << 55))?;
    assert_refused(Rope::interleaved(&vast, &vast), &["Rope::interleaved", "fit in memory"]);
    Ok(())
}

#[test]
fn what_candle_would_copy_must_exist_and_fit_in_memory() -> Result<()> {
    let doubles = Tensor::new(&[[1f64, 2.]], CPU)?;
    let layer = Linear::new(doubles.clone(), None);
    assert_eq!(layer.forward(&doubles)?.to_vec2::<f64>()?, [[5.]]);
    assert_refused(layer.forward(&doubles.broadcast_as((1 << 55, 2))?), &["`x`", "fit in memory"]);
    assert_refused(layer.forward(&short_floats(&[4, 2])), &["7 elements"]);

    let (tree, logits) = (DraftTree::chain(1), normal((4, 4), DType::F32, 1, CPU)?);
    let even = Tensor::new(&[[0.25f32; 4]], CPU)?;
    for (other, words) in [
        (even.broadcast_as((1 << 55, 4))?, "fits in memory"),
        (short_floats(&[2, 4]), "7 elements"),
    ] {
        let mut samplers = vec![Sampler::new(plain(), 1)?; 2];
        let proposals =
            [&even, &other].map(|own| Proposal::new(&tree, &[2]).probabilities_in(own, &[0]));
        assert_refused(
            Sampler::verify_batch(samplers.iter_mut().zip(proposals), &logits),
            &[words],
        );
        assert!(samplers.iter().all(|sampler| sampler.output().is_empty()));
    }
    Ok(())
}

#[test]
fn a_dimension_of_one_may_have_any_stride() {
    let results = |step: usize, device: &Device| -> Result<Vec<Vec<f64>>> {
        let row = || normal(9, DType::F32, 1, device)?.narrow(0, 1, 8);
        // `[1, .., 1, 8]`, where each 1 has a stride of `step`.
        let make = |rank: usize| (1..rank).try_fold(row()?, |x, dim| x.unfold(dim - 1, 8, step));
        assert_eq!(make(3)?.stride(), [step, step, 1]);
        let (weight, matrix, heads, cached) = (make(1)?, make(2)?, make(3)?, make(4)?);
        let (keys, copies) = (make(4)?, make(4)?);
        rms_norm_into(&keys, &cached, &weight, 1e-5)?;
        scatter(&make(4)?, &copies, &cached, &keys, &Tensor::new(&[0u32], device)?)?;
        // Two slots of one element in each half, and one page of one head.
        let layer =
            make(2)?.narrow(1, 0, 4)?.unfold(1, 2, 2)?.unfold(2, 2, step)?.unfold(3, 1, 1)?;
        keep_accepted(
            std::slice::from_ref(&layer),
            &[Draft { length: 2, drafted: 2, accepted: &[1, 0] }],
        )?;
        let config = CacheConfig::new([LayerShape::new(1, 8)], DType::F32, Capacity::tokens(32));
        let mut cache = KvCache::new(&config, device)?;
        let (id, table) = (cache.add_sequence()?, matrix.narrow(1, 0, 4)?);
        let attention = Attention::new(0).rope(Rope::halves(&table, &table)?);
        let draw = Draw { uniform: 0.5, top_p: 0.9, top_k: 5, temperature: 1.0 };
        let mut results = vec![
            copies,
            layer,
            add_rms_norm(&heads, &heads, &weight, 1e-5)?.1,
            causal_softmax(&heads)?,
            silu_mul(&heads, &heads)?,
            attention.forward(&heads, &heads, &heads, &mut cache.begin_step(&[(id, 1)])?)?,
            random_sample(&matrix, &[draw])?.to_device(CPU)?.to_dtype(DType::F32)?,
        ];
        if on_the_host(device) {
            let rows = heads.broadcast_as((1, 5, 8))?;
            results.push(Linear::new(matrix.clone(), None).forward(&heads)?);
            results.push(Linear::new(matrix, None).forward(&rows)?);
        }
        results.iter().map(values).collect()
    };
    on_every_device(|device| {
        assert_eq!(results(usize::MAX, device)?, results(8, device)?);
        Ok(())
    });
}

#[test]
fn a_result_whose_bytes_overflow_is_refused() {
    on_every_device(|device| {
        let vast = Tensor::new(&[1f32], device)?.broadcast_as((1, 1 << 62))?;
        assert_refused(causal_softmax(&vast), &["causal_softmax", "cannot allocate"]);
        Ok(())
    });
}

#[test]
fn a_storage_of_another_dtype_than_its_tensor_is_refused() -> Result<()> {
    struct SwapForBytes;
    impl InplaceOp1 for SwapForBytes {
        fn name(&self) -> &'static str {
            "swap_for_bytes"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            *storage = CpuStorage::U8(vec![0; 4]);
            Ok(())
        }
    }
    let (x, swapped) = (normal(4, DType::F32, 1, CPU)?, normal(4, DType::F32, 2, CPU)?);
    let table = swapped.reshape((2, 2))?;
    let rope = Rope::halves(&table, &table)?;
    swapped.inplace_op1(&SwapForBytes)?;
    assert_refused(silu_mul(&x, &swapped), &["holds U8"]);
    assert_refused(add_rms_norm(&x, &swapped, &x, 1e-5), &["holds U8"]);
    assert_refused(rope.apply(&x.reshape((1, 1, 4))?, &[0]), &["holds U8"]);
    Ok(())
}
