//! Any series of calls on a prefix cache, against a plain set of the prefixes that it has learnt.
//!
//! A hit is never longer than the set allows, and exactly that long until the first eviction. Its keys
//! are those that a prefill would write.

use std::collections::HashSet;

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::kv_cache::{
    CacheConfig, CacheError, Capacity, KvCache, LayerShape, PrefixCache, SequenceId,
};

use crate::choices::Choices;
use crate::support::data::values;

const MOST_CALLS: usize = 60;
const MOST_SEQUENCES: usize = 4;

#[derive(Clone)]
struct Plain {
    id: SequenceId,
    key: u8,
    /// The tokens that the sequence holds, and then any of its prompt that are still to be fed.
    tokens: Vec<u32>,
    computed: usize,
}

impl Plain {
    /// One number for each token, which follows from the key and all tokens up to it.
    fn keys(&self) -> Vec<f32> {
        let states = self.tokens.iter().scan(u32::from(self.key), |state, token| {
            *state = (*state * 31 + token + 1) % 1_000_003;
            Some(*state as f32)
        });
        states.collect()
    }
}

struct Model {
    cache: KvCache,
    prefixes: PrefixCache,
    /// The window of each layer.
    windows: Vec<Option<usize>>,
    sequences: Vec<Plain>,
    /// Each learnt prefix of whole pages, with its key.
    learnt: HashSet<(u8, Vec<u32>)>,
    /// The tokens of the sequences so far, from which prompts are made.
    history: Vec<Vec<u32>>,
}

impl Model {
    fn add(&mut self, c: &mut Choices) -> Result<()> {
        let mut tokens = c.pick(&self.history);
        tokens.truncate(tokens.len().saturating_sub(c.pick(&[0, 0, 1, 5])));
        tokens.extend(c.list(0..=6, |c| c.within(0..=1) as u32));
        let key = u8::from(c.one_in(4));
        let page_size = self.cache.page_size();
        let ends = (page_size..tokens.len()).step_by(page_size);
        let is_learnt = |&end: &usize| self.learnt.contains(&(key, tokens[..end].to_vec()));
        let longest = ends.rev().find(is_learnt).unwrap_or(0);

        let id = self.prefixes.add_sequence(&mut self.cache, [key], &tokens)?;
        let computed = self.cache.length(id)?;
        assert!(computed <= longest && computed.is_multiple_of(page_size));
        assert!(computed == longest || self.cache.evictions() > 0);
        self.sequences.push(Plain { id, key, tokens, computed });
        Ok(())
    }

    fn feed(&mut self, c: &mut Choices, at: usize) -> Result<()> {
        let plain = &mut self.sequences[at];
        let new = c.within(1..=9);
        let length = plain.computed + new;
        while plain.tokens.len() < length {
            plain.tokens.push(c.within(0..=1) as u32);
        }
        let mut step = match self.cache.begin_step(&[(plain.id, new)]) {
            Err(CacheError::Full { .. }) => return Ok(()),
            outcome => outcome?,
        };
        let keys = &plain.keys()[plain.computed..length];
        let keys = Tensor::from_slice(keys, (new, 1, 1), &Device::Cpu)?;
        (0..self.windows.len()).try_for_each(|layer| step.append(layer, &keys, &keys))?;
        if c.one_in(8) {
            return Ok(());
        }
        step.commit()?;
        plain.computed = length;

        self.prefixes.learn(&mut self.cache, plain.id, &plain.tokens)?;
        let page_size = self.cache.page_size();
        let ends = (page_size..=length).step_by(page_size);
        self.learnt.extend(ends.map(|end| (plain.key, plain.tokens[..end].to_vec())));
        self.history.push(plain.tokens.clone());
        Ok(())
    }

    fn truncate(&mut self, c: &mut Choices, at: usize) {
        let plain = &mut self.sequences[at];
        let length = c.within(0..=plain.computed);
        match self.cache.truncate(plain.id, length) {
            Ok(()) => {
                plain.computed = length;
                plain.tokens.truncate(length);
            }
            Err(_) => assert!(self.windows.iter().any(Option::is_some)),
        }
    }

    fn call(&mut self, c: &mut Choices) -> Result<()> {
        let count = self.sequences.len();
        let at = c.within(0..=count.saturating_sub(1));
        match c.within(0..=11) {
            _ if count == 0 => self.add(c)?,
            0..5 => self.feed(c, at)?,
            5..7 if count < MOST_SEQUENCES => self.add(c)?,
            7 if count < MOST_SEQUENCES => {
                let id = self.prefixes.fork(&mut self.cache, self.sequences[at].id)?;
                self.sequences.push(Plain { id, ..self.sequences[at].clone() });
            }
            8 => self.truncate(c, at),
            9 => self.cache.remove(self.sequences.remove(at).id)?,
            _ => self.prefixes.remove(&mut self.cache, self.sequences.remove(at).id)?,
        }
        self.sequences.iter().try_for_each(|plain| self.check_keys(plain))
    }

    /// Every layer holds the keys that the sequence's next token would see.
    fn check_keys(&self, plain: &Plain) -> Result<()> {
        let expected = Vec::from_iter(plain.keys().into_iter().map(f64::from));
        for (layer, window) in self.windows.iter().enumerate() {
            let start = (plain.computed + 1).saturating_sub(window.unwrap_or(usize::MAX));
            let (keys, _) = self.cache.read_from(layer, plain.id, start)?;
            assert_eq!(values(&keys)?, expected[start..plain.computed]);
        }
        Ok(())
    }
}

pub fn calls(c: &mut Choices) -> Result<()> {
    let windows = c.list(1..=2, |c| c.one_in(3).then(|| c.within(1..=9)));
    let shape = LayerShape::new(1, 1);
    let layers = windows.iter().map(|window| window.map_or(shape, |window| shape.window(window)));
    let capacity = Capacity::tokens(c.pick(&[600, 24, 60])).page_size(c.within(1..=5));
    let mut model = Model {
        cache: KvCache::new(&CacheConfig::new(layers, DType::F32, capacity), &Device::Cpu)?,
        prefixes: PrefixCache::new(),
        windows,
        sequences: Vec::new(),
        learnt: HashSet::new(),
        history: vec![Vec::new()],
    };
    for _ in 0..MOST_CALLS {
        if c.are_left() {
            model.call(c)?;
        }
    }
    for plain in &model.sequences {
        model.prefixes.remove(&mut model.cache, plain.id)?;
    }
    assert_eq!(model.cache.used_tokens(), 0);
    Ok(())
}
