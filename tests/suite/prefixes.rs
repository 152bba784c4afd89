//! What a prefix cache finds, learns and gives up.

use candle_core::{DType, Device, Result, Tensor};
use candle_decode::DraftTree;
use candle_decode::kv_cache::{
    CacheConfig, Capacity, Draft, KvCache, LayerShape, PrefixCache, SavedPage, SequenceId,
};

use crate::graph::model::{Model, VOCABULARY};
use crate::support::allocator::live_bytes;
use crate::support::data::values;
use crate::support::rows::bits;
use crate::support::{assert_refused, on_every_device, on_every_instruction_set};

const PAGE: usize = 32;
const SHAPE: LayerShape = LayerShape::new(1, 1);

/// A cache of two layers, in which a token's keys and values are its ID.
struct Server {
    cache: KvCache,
    prefixes: PrefixCache,
    device: Device,
}

impl Server {
    fn new(pages: usize, device: &Device) -> Result<Self> {
        Self::with_layers([SHAPE; 2], pages, device)
    }

    fn with_layers(layers: [LayerShape; 2], pages: usize, device: &Device) -> Result<Self> {
        let config = CacheConfig::new(layers, DType::F32, Capacity::tokens(pages * PAGE));
        let cache = KvCache::new(&config, device)?;
        Ok(Self { cache, prefixes: PrefixCache::new(), device: device.clone() })
    }

    fn rows(&self, tokens: &[u32]) -> Result<Tensor> {
        Tensor::from_iter(tokens.iter().map(|&token| token as f32), &self.device)?.reshape((
            (),
            1,
            1,
        ))
    }

    /// Feeds what the sequence lacks of `tokens`, the last of which are the drafts of `tree`.
    fn draft(&mut self, id: SequenceId, tokens: &[u32], tree: &DraftTree) -> Result<()> {
        let rows = self.rows(&tokens[self.cache.length(id)?..])?;
        let mut step = self.cache.begin_draft_step(&[(id, rows.dim(0)?, tree)])?;
        (0..2).try_for_each(|layer| step.append(layer, &rows, &rows))?;
        step.commit()?;
        self.prefixes.learn(&mut self.cache, id, tokens)
    }

    fn feed(&mut self, id: SequenceId, tokens: &[u32]) -> Result<()> {
        self.draft(id, tokens, &DraftTree::default())
    }

    /// Adds a sequence, and returns it with its number of cached pages. They must hold the prompt's tokens.
    fn add(&mut self, key: &str, prompt: &[u32]) -> Result<(SequenceId, usize)> {
        let id = self.prefixes.add_sequence(&mut self.cache, key, prompt)?;
        let cached = self.cache.length(id)?;
        let start = cached.saturating_sub(PAGE);
        let expected = Vec::from_iter(prompt[start..cached].iter().map(|&token| f64::from(token)));
        assert_eq!(values(&self.cache.read_from(1, id, start)?.0)?, expected);
        Ok((id, cached / PAGE))
    }

    fn remove(&mut self, id: SequenceId) -> Result<()> {
        self.prefixes.remove(&mut self.cache, id)
    }

    /// Serves a prompt to its end, and returns its number of cached pages.
    fn serve(&mut self, key: &str, prompt: &[u32]) -> Result<usize> {
        let (id, cached) = self.add(key, prompt)?;
        self.feed(id, prompt)?;
        self.remove(id).map(|()| cached)
    }

    /// The number of cached pages that a prompt would get.
    fn look_up(&mut self, prompt: &[u32]) -> Result<usize> {
        let (id, cached) = self.add("", prompt)?;
        self.remove(id).map(|()| cached)
    }
}

fn text(first: u32, length: usize) -> Vec<u32> {
    (first..).take(length).collect()
}

#[test]
fn tokens_and_keys_are_compared() {
    on_every_device(|device| {
        let (mut server, prompt) = (Server::new(16, device)?, text(0, 70));
        assert_eq!(server.serve("", &prompt)?, 0);
        for (changed, pages) in [(5, 0), (63, 1), (64, 2)] {
            let mut other = prompt.clone();
            other[changed] += 1;
            assert_eq!(server.look_up(&other)?, pages);
        }
        // The second page's tokens are no first page.
        assert_eq!(server.look_up(&prompt[PAGE..])?, 0);
        assert_eq!([server.serve("adapter", &prompt)?, server.serve("adapter", &prompt)?], [0, 2]);

        let ids = [server.add("", &prompt)?.0, server.add("adapter", &prompt)?.0];
        assert_eq!(server.cache.used_tokens(), 4 * PAGE);
        ids.into_iter().try_for_each(|id| server.remove(id))?;
        let stats = server.prefixes.stats(&server.cache);
        assert_eq!((stats.lookups, stats.hits, stats.evictions), (9, 5, 0));
        assert_eq!((stats.prompt_tokens, stats.cached_tokens), (8 * 70 + 38, 9 * 32));
        Ok(())
    });
}

#[test]
fn an_evicted_prompt_misses_and_no_step_fails_for_it() {
    on_every_device(|device| {
        let mut server = Server::new(2, device)?;
        for first in [0, 100, 0] {
            assert_eq!(server.serve("", &text(first, 2 * PAGE))?, 0);
            assert_eq!(server.cache.free_tokens(), 2 * PAGE);
        }
        assert_eq!(server.prefixes.stats(&server.cache).evictions, 4);
        Ok(())
    });
}

#[test]
fn eviction_takes_the_least_recently_used_leaves_first() -> Result<()> {
    let mut server = Server::new(6, &Device::Cpu)?;
    let [older, newer] = [0, 1000].map(|first| text(first, 3 * PAGE + 1));
    server.serve("", &newer[..3 * PAGE])?;
    server.serve("", &older[..3 * PAGE])?;
    assert_eq!(server.look_up(&newer)?, 3);
    server.serve("", &text(2000, PAGE))?;
    assert_eq!([server.look_up(&older)?, server.look_up(&newer)?], [2, 3]);
    // A page that holds nothing of use goes before any of them.
    (0..3).try_for_each(|_| server.serve("", &text(3000, 5)).map(drop))?;
    assert_eq!([server.look_up(&older)?, server.look_up(&newer)?], [2, 3]);
    Ok(())
}

#[test]
fn a_dropped_step_teaches_nothing() {
    on_every_device(|device| {
        let (mut server, prompt) = (Server::new(4, device)?, text(0, 65));
        let ((id, _), rows) = (server.add("", &prompt)?, server.rows(&prompt[..64])?);
        server.cache.begin_step(&[(id, 64)])?.append(0, &rows, &rows)?;
        server.prefixes.learn(&mut server.cache, id, &prompt)?;
        server.remove(id)?;
        assert_eq!(server.serve("", &prompt)?, 0);

        // What it overwrites is forgotten.
        let ((id, _), rows) = (server.add("", &[])?, server.rows(&text(500, 3 * PAGE))?);
        server.cache.begin_step(&[(id, 3 * PAGE)])?.append(1, &rows, &rows)?;
        assert_eq!(server.look_up(&prompt)?, 1);
        Ok(())
    });
}

#[test]
fn a_token_is_left_to_feed_and_answers_are_learnt() {
    on_every_device(|device| {
        let (mut server, chat) = (Server::new(8, device)?, text(0, 2 * PAGE + 40));
        let (first, _) = server.add("", &chat[..2 * PAGE])?;
        server.feed(first, &chat[..2 * PAGE])?;
        let (second, cached) = server.add("", &chat[..2 * PAGE])?;
        assert_eq!(cached, 1);
        let mut step = server.cache.begin_step(&[(second, PAGE)])?;
        let other_rows = Tensor::full(-1f32, (PAGE, 1, 1), device)?;
        (0..2).try_for_each(|layer| step.append(layer, &other_rows, &other_rows))?;
        step.commit()?;

        (2 * PAGE + 1..=chat.len()).try_for_each(|end| server.feed(first, &chat[..end]))?;
        assert_eq!(values(&server.cache.read(0, first)?.0)?, values(&server.rows(&chat)?)?);
        assert_eq!(server.look_up(&chat)?, 3);
        Ok(())
    });
}

#[test]
fn drafts_are_learnt_once_accepted_and_only_from_chains() -> Result<()> {
    for (tree, pages) in [(DraftTree::chain(3), 3), (DraftTree::new([None, Some(0), None])?, 1)] {
        let (mut server, chat) = (Server::new(8, &Device::Cpu)?, text(0, 100));
        let (id, _) = server.add("", &chat[..62])?;
        server.draft(id, &chat[..65], &tree)?;
        assert_eq!(server.look_up(&chat)?, 1);
        server.cache.keep_accepted(&[(id, Draft { length: 65, drafted: 3, accepted: &[0, 1] })])?;
        server.feed(id, &chat)?;
        assert_eq!(server.look_up(&chat)?, pages);
    }
    Ok(())
}

#[test]
fn a_sequence_that_goes_back_is_learnt_anew() -> Result<()> {
    let (mut server, first) = (Server::new(8, &Device::Cpu)?, text(0, 100));
    let edited = [&first[..40], &text(500, 60)].concat();
    let (id, _) = server.add("", &first)?;
    server.feed(id, &first)?;
    server.cache.truncate(id, 40)?;
    server.feed(id, &edited)?;
    assert_eq!([server.look_up(&first)?, server.look_up(&edited)?], [1, 3]);
    Ok(())
}

#[test]
fn the_later_of_two_copies_is_kept() -> Result<()> {
    let (mut server, chat) = (Server::new(5, &Device::Cpu)?, text(0, 3 * PAGE + 1));
    let ids = [server.add("", &chat)?.0, server.add("", &chat)?.0];
    server.feed(ids[0], &chat[..2 * PAGE])?;
    server.feed(ids[1], &chat[..3 * PAGE])?;
    server.remove(ids[0])?;
    server.serve("", &text(500, 2 * PAGE))?;
    server.remove(ids[1])?;
    assert_eq!(server.look_up(&chat)?, 3);
    Ok(())
}

#[test]
fn a_hit_needs_the_windows_pages_before_its_end() {
    on_every_device(|device| {
        let mut server = Server::with_layers([SHAPE, SHAPE.window(40)], 8, device)?;
        let chat = text(0, 6 * PAGE + 1);
        server.serve("", &chat[..6 * PAGE])?;
        assert_eq!([server.look_up(&chat[..2 * PAGE + 1])?, server.look_up(&chat)?], [2, 6]);
        // This takes the blank pages, and then the two that the window passed and no hit has used since.
        server.serve("", &text(500, 3 * PAGE))?;
        let hits = [5, 4, 6].map(|pages| server.look_up(&chat[..pages * PAGE + 1]));
        assert_eq!(hits.into_iter().collect::<Result<Vec<_>>>()?, [2, 2, 6]);
        Ok(())
    });
}

#[test]
#[cfg_attr(gpu, ignore = "it tests the CPU's kernels")]
fn a_hit_changes_no_bit_of_the_logits_on_the_cpu() {
    on_every_instruction_set(|device| {
        let model = Model::new(DType::F32, 16, 300, device)?;
        let chat = Vec::from_iter((0..200).map(|at| (at * at % VOCABULARY) as u32));
        for dtype in [DType::F32, DType::F8E4M3] {
            let mut cache = model.windowed_cache(dtype, Capacity::tokens(512))?;
            let mut prefixes = PrefixCache::new();
            let mut logits = |key, prompt: &[u32], expected: usize| {
                let id = prefixes.add_sequence(&mut cache, key, prompt)?;
                assert_eq!(cache.length(id)?, expected);
                let mut step = cache.begin_step(&[(id, prompt.len() - expected)])?;
                let logits =
                    model.forward(&Tensor::new(&prompt[expected..], device)?, &mut step)?;
                step.commit()?;
                prefixes.learn(&mut cache, id, prompt)?;
                prefixes.remove(&mut cache, id)?;
                bits(&logits)
            };
            logits("chat", &chat[..140], 0)?;
            let found = logits("chat", &chat, 128)?;
            assert!(!found.contains(&u64::MAX) && found == logits("alone", &chat, 0)?);
        }
        Ok(())
    });
}

#[test]
fn memory_stays_flat_under_ever_new_prompts_and_keys() -> Result<()> {
    let mut server = Server::new(16, &Device::Cpu)?;
    let mut live_after = |requests: std::ops::Range<u32>| {
        for request in requests {
            let prompt = text(request, 2 * PAGE + 1);
            let (id, _) = server.add(&format!("{request:08}"), &prompt)?;
            server.feed(id, &prompt)?;
            // The prefix cache is not told.
            server.cache.remove(id)?;
        }
        Result::Ok(live_bytes())
    };
    let growth = -live_after(0..500)? + live_after(500..2500)?;
    assert!(growth < 8000, "{growth} bytes");
    Ok(())
}

#[test]
fn refusals_name_the_argument() -> Result<()> {
    let [mut server, mut other] = [Server::new(4, &Device::Cpu)?, Server::new(4, &Device::Cpu)?];
    let (prompt, stranger) = (text(0, 70), server.cache.add_sequence()?);
    let Server { cache, prefixes, .. } = &mut server;
    assert_refused(prefixes.learn(cache, stranger, &[]), &["PrefixCache::learn", "`sequence`"]);
    assert_refused(prefixes.fork(cache, stranger), &["PrefixCache::fork", "`sequence`"]);
    assert_refused(prefixes.remove(cache, stranger), &["PrefixCache::remove", "`sequence`"]);

    let (id, _) = server.add("", &prompt)?;
    server.feed(id, &prompt)?;
    let Server { cache, prefixes, .. } = &mut server;
    assert_refused(prefixes.learn(cache, id, &prompt[..63]), &["`tokens`", "63", "64"]);
    assert_refused(prefixes.add_sequence(&mut other.cache, "", &prompt), &["another cache"]);
    let mut saved = SavedPage::default();
    assert_refused(cache.save_page(id, 2, &mut saved), &["`index` is 2", "2 reusable"]);
    cache.save_page(id, 1, &mut saved)?;
    assert_refused(cache.save_page(id, 0, &mut saved), &["`saved`", "page 1", "page 0"]);
    assert_refused(cache.add_sequence_on([&saved]), &["`pages[0]`", "page 1"]);
    assert!(cache.holds(&saved) && !other.cache.holds(&saved));
    Ok(())
}
