//! Prints each row as soon as it is measured, beside the peers' times.

use anyhow::{Context, Result, ensure};
use candle_core::Device;

use candle_decode_models::console::one_line;

/// A line of `peers.py`: `peer | case | time unit`.
struct PeerTime {
    peer: String,
    case: String,
    seconds: f64,
}

impl PeerTime {
    /// Headings and failures give `None`.
    fn parse(line: &str) -> Option<Self> {
        let [peer, case, result] = line.split(" | ").collect::<Vec<_>>()[..] else { return None };
        let mut words = result.split(' ');
        let time: f64 = words.next()?.parse().ok()?;
        let seconds = match words.next()? {
            "µs" => time * 1e-6,
            "ms" => time * 1e-3,
            _ => return None,
        };
        Some(Self { peer: peer.into(), case: case.into(), seconds })
    }
}

pub struct Table {
    pub device: Device,
    pub is_smoke_test: bool,
    filters: Vec<String>,
    peers: Vec<PeerTime>,
    failures: usize,
}

impl Table {
    pub fn start(device: Device) -> Result<Self> {
        let (flags, filters): (Vec<_>, _) =
            std::env::args().skip(1).partition(|word| word.starts_with('-'));
        let peers = match std::env::var("BENCH_PEERS") {
            Ok(path) => std::fs::read_to_string(&path).context(path)?,
            Err(_) => String::new(),
        };
        let peers = peers.lines().filter_map(PeerTime::parse).collect();
        println!("| Case | Ours, µs | Peers, µs | Ours / fastest peer |\n|---|--:|---|--:|");
        let is_smoke_test = flags.iter().any(|flag| flag == "--smoke");
        Ok(Self { device, is_smoke_test, filters, peers, failures: 0 })
    }

    /// A count of rows, tokens or sequences, which a smoke test cuts down.
    pub fn size(&self, full: usize) -> usize {
        if self.is_smoke_test { full.div_ceil(512) } else { full }
    }

    /// `measure` checks its answer, and gives seconds. A case that fails, as one that is too large for the
    /// card does, spoils only its own row.
    pub fn row(&mut self, case: &str, measure: impl FnOnce(&Self) -> Result<f64>) {
        if !self.filters.is_empty() && !self.filters.iter().any(|filter| case.contains(filter)) {
            return;
        }
        let ours = match measure(self) {
            Ok(seconds) => seconds,
            Err(error) => {
                self.failures += 1;
                return println!("| {case} | failed: {} | | |", one_line(&error));
            }
        };
        let peers = self.peers.iter().filter(|time| time.case == case);
        let fastest = peers.clone().map(|time| time.seconds).reduce(f64::min);
        let ratio = fastest.map_or(String::new(), |fastest| format!("{:.2}", ours / fastest));
        let listed =
            Vec::from_iter(peers.map(|time| format!("{} {:.1}", time.peer, time.seconds * 1e6)));
        println!("| {case} | {:.1} | {} | {ratio} |", ours * 1e6, listed.join("; "));
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} cases failed", self.failures);
        Ok(())
    }
}
