//! GGUF files beside llama.cpp: those that are named, or one in each format with random weights of Llama 3.2
//! 1B's shape. Both programs read the same file.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::quantized::{GgmlDType, QStorage, QTensor};
use candle_core::{DType, Device, Tensor};
use candle_decode::kv_cache::{Capacity, KvCache};
use candle_decode::nn::QuantizedLinear;
use candle_decode_fixtures::cpu_cache;
use candle_decode_fixtures::gguf::Contents;
use candle_decode_models::{Checkpoint, Config, Decoder};
use serde_json::{Value, json};

use crate::llama_cpp::LlamaCpp;
use crate::{Case, ROUNDS, median, peak_bytes, reading, with_case};

/// Names the file whose peak memory a child process reports.
pub const MEASURED_FILE: &str = "BENCH_PEAK_MEMORY_OF";

const FORMATS: [GgmlDType; 5] =
    [GgmlDType::BF16, GgmlDType::Q8_0, GgmlDType::Q4_0, GgmlDType::Q4K, GgmlDType::Q6K];
const CASES: [Case; 3] = [
    Case { name: "Decode", sequences: 1, context: 0, tokens: 24, prefill: false },
    Case { name: "16 sequences", sequences: 16, context: 4, tokens: 8, prefill: false },
    Case { name: "Prefill of 512", sequences: 1, context: 0, tokens: 512, prefill: true },
];
/// A case that has run for this long has averaged its noise out, and gets no further turn.
const ENOUGH_TIME: Duration = Duration::from_secs(45);
const CACHE_TOKENS: usize = 512;
/// A matrix repeats this many quantized rows, since quantizing a billion weights would take minutes.
const DISTINCT_ROWS: usize = 64;

fn config_json() -> Value {
    json!({
        "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5, "rope_theta": 500_000.0, "tie_word_embeddings": true,
    })
}

/// The bytes of some random rows, with which our layer gives the right answer.
fn checked_rows(format: GgmlDType, inputs: usize) -> Result<Vec<u8>> {
    let rows = Tensor::randn(0f32, 0.02, (DISTINCT_ROWS, inputs), &Device::Cpu)?;
    let rows = QTensor::quantize(&rows, format)?;
    let bytes = rows.data()?.into_owned();
    let x = Tensor::randn(0f32, 1.0, (16, inputs), &Device::Cpu)?;
    let expected = x.matmul(&rows.dequantize(&Device::Cpu)?.t()?)?;
    let error = (x.apply(&QuantizedLinear::new(rows, None)?)? - &expected)?;
    let norm = |tensor: &Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    ensure!(norm(&error)? <= 0.01 * norm(&expected)?, "{format:?} gives a wrong product");
    Ok(bytes)
}

fn write_model(path: &Path, format: GgmlDType) -> Result<()> {
    let config = Config::parse(&config_json())?;
    let mut rows = HashMap::new();
    for inputs in [config.hidden_size, config.intermediate_size] {
        rows.insert(inputs, checked_rows(format, inputs)?);
    }
    let contents = Contents::new(&config_json(), |_, dims| {
        let &[outputs, inputs] = dims else {
            let ones = Tensor::ones(dims, DType::F32, &Device::Cpu)?;
            return Ok(QTensor::quantize(&ones, GgmlDType::F32)?);
        };
        let bytes = rows[&inputs].repeat(outputs / DISTINCT_ROWS);
        Ok(QTensor::new(QStorage::from_data(bytes.into(), &Device::Cpu, format)?, dims)?)
    });
    contents?.write(path)
}

/// bf16 weights round their inputs, as llama.cpp's do.
fn load(path: &Path) -> Result<(Decoder, KvCache)> {
    let file = Checkpoint::open(&path.to_string_lossy())?;
    let mut model = file.load(DType::F16, &Device::Cpu, file.config().context)?;
    model.round_activations();
    Ok((model, cpu_cache(file.config(), DType::F16, Capacity::tokens(CACHE_TOKENS))?))
}

/// In a process of its own, runs every case once. Prints its peak memory over the file and the cache.
pub fn print_peak_memory(path: &Path) -> Result<()> {
    let (model, mut cache) = load(path)?;
    CASES
        .into_iter()
        .try_for_each(|case| with_case(&model, &mut cache, case, |ours| ours().map(drop)))?;
    let file = Checkpoint::open(&path.to_string_lossy())?;
    let config = file.config();
    let token_bytes = config.layers() * 2 * config.kv_heads * config.head_dim * 2;
    let needed = path.metadata()?.len() as f64 + (CACHE_TOKENS * token_bytes) as f64;
    println!("{}", peak_bytes().map_or("?".into(), |peak| format!("{:.2}×", peak / needed)));
    Ok(())
}

fn peak_memory(path: &Path) -> Result<String> {
    let mut child = Command::new(std::env::current_exe()?);
    let output = child.env(MEASURED_FILE, path).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "measuring the peak memory: {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// The faster of two patterns counts, since processors differ in which they prefer.
fn reads_per_second(words: &[u64], reads: usize) -> f64 {
    let rate = |read: fn(&[u64])| {
        let start = Instant::now();
        (0..reads).for_each(|_| read(words));
        reads as f64 / start.elapsed().as_secs_f64()
    };
    rate(reading::read_once).max(rate(reading::read_in_streams::<4, 16>))
}

fn print_heading() {
    let names = CASES.map(|case| case.name).join(" | ");
    println!(
        "\n| Tokens per second, ours / llama.cpp's | {names} | Decode over the limit | Peak memory |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
}

fn print_row(name: &str, path: &Path, peer: Option<&LlamaCpp>) -> Result<()> {
    let (model, mut cache) = load(path)?;
    // A decode step reads the whole file, as long as the embedding is the head.
    let words = vec![1; path.metadata()?.len() as usize / 8];
    let mut shares_of_the_limit = Vec::new();
    print!("| {name} |");
    for case in CASES {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        let mut flash_attention = None;
        with_case(&model, &mut cache, case, |time_ours| {
            let start = Instant::now();
            for _ in (0..ROUNDS).take_while(|_| start.elapsed() < ENOUGH_TIME) {
                let rate = time_ours()?;
                ours.push(rate);
                if case.name == CASES[0].name {
                    shares_of_the_limit.push(rate / reads_per_second(&words, case.tokens));
                }
                if let Some(peer) = peer {
                    theirs.push(peer.best_rate(path, &mut flash_attention, case)?);
                }
            }
            Ok(())
        })?;
        match [ours, theirs].map(median) {
            [ours, theirs] if theirs.is_nan() => print!(" {ours:.1} |"),
            [ours, theirs] => print!(" {ours:.1} / {theirs:.1}, **{:.2}×** |", ours / theirs),
        }
    }
    println!(" {:.0}% | {} |", 100.0 * median(shares_of_the_limit), peak_memory(path)?);
    Ok(())
}

pub fn run_files(peer: Option<&LlamaCpp>, paths: &[String]) -> Result<()> {
    print_heading();
    let mut paths = paths.iter().map(Path::new);
    paths.try_for_each(|path| {
        print_row(&path.file_stem().unwrap_or_default().to_string_lossy(), path, peer)
    })
}

/// `filters` pick formats by name.
pub fn run(peer: Option<&LlamaCpp>, filters: &[String]) -> Result<()> {
    print_heading();
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.gguf");
    for format in FORMATS {
        let name = format!("{format:?}").replace('K', "_K");
        if filters.is_empty() || filters.iter().any(|filter| name.eq_ignore_ascii_case(filter)) {
            write_model(&path, format)?;
            print_row(&name, &path, peer)?;
        }
    }
    Ok(())
}
