//! Several threads that call operators on one GPU at once.

use std::sync::{Barrier, mpsc};
use std::time::Duration;

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::scatter;
use candle_decode::{add_rms_norm, rms_norm, rms_norm_into};

use super::server::{Model, Server};
use crate::support::data::normal;
use crate::support::on_every_gpu;
use crate::support::rows::bits;

const THREADS: usize = 4;

/// Runs `test` on every GPU, and on CUDA also with one stream for all threads. It fails if `test`
/// hangs.
fn on_every_kind_of_stream(test: fn(&Device) -> Result<()>) {
    let (done, outcome) = mpsc::channel();
    std::thread::spawn(move || {
        on_every_gpu(|device| {
            test(device)?;
            if device.is_cuda() { test(&Device::new_cuda_with_stream(0)?) } else { Ok(()) }
        });
        done.send(())
    });
    outcome.recv_timeout(Duration::from_secs(600)).expect("no thread hangs or panics");
}

/// Returns what `work` gives on each of [`THREADS`] threads, which start together.
fn at_once<R: Send>(device: &Device, work: impl Fn(usize) -> Result<R> + Sync) -> Result<Vec<R>> {
    // Each thread may have a stream of its own, which waits for no other.
    device.synchronize()?;
    let start = Barrier::new(THREADS);
    let run = &|thread| {
        start.wait();
        let result = work(thread)?;
        device.synchronize().map(|()| result)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || run(thread))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn servers_that_share_a_model_get_the_results_of_each_alone() {
    on_every_kind_of_stream(|device| {
        let model = Model::new(device)?;
        let serve = |thread: usize| Server::new(&model, thread as u64)?.run();
        // The threads go first, so that they also race to load each kernel on this device.
        let together = at_once(device, serve)?;
        let alone = (0..THREADS).map(serve).collect::<Result<Vec<_>>>()?;
        assert!(together == alone);
        assert!(alone[0] != alone[1], "a mix-up of the threads would not show");
        Ok(())
    });
}

#[test]
fn threads_that_write_the_same_storages_in_opposite_roles_never_deadlock() {
    on_every_kind_of_stream(|device| {
        let make = |seed| normal((THREADS, 1, 1, 8), DType::F32, seed, device);
        let storages = [make(1)?, make(2)?];
        let new = make(3)?;
        let weight = normal(8, DType::F32, 4, device)?;
        let past = Tensor::new(&[0u32], &Device::Cpu)?;
        // Each thread has its own row of both storages, so the results do not depend on the order.
        let row = |tensor: &Tensor, thread: usize| tensor.narrow(0, thread, 1);
        let source = |thread: usize| row(&storages[thread % 2], thread);
        let destination = |thread: usize| row(&storages[1 - thread % 2], thread);
        at_once(device, |thread| {
            let (a, b, new) = (source(thread)?, destination(thread)?, row(&new, thread)?);
            (0..200).try_for_each(|_| {
                scatter(&a, &b, &new, &new, &past)?;
                rms_norm_into(&b, &a, &weight, 1e-5)?;
                add_rms_norm(&a, &b, &weight, 1e-5).map(drop)
            })
        })?;
        for thread in 0..THREADS {
            let new = row(&new, thread)?;
            assert_eq!(bits(&source(thread)?)?, bits(&new)?);
            assert_eq!(bits(&destination(thread)?)?, bits(&rms_norm(&new, &weight, 1e-5)?)?);
        }
        Ok(())
    });
}
