//! Rebuilds a tokenizer from a GGUF file's vocabulary, and finds its template and end tokens.

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Value, from_value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::super::chat::Chat;
use super::super::config::Config;
use super::super::template::Template;
use super::Gguf;

/// The values of `tokenizer.ggml.token_type`.
mod kind {
    pub const NORMAL: usize = 1;
    pub const UNKNOWN: usize = 2;
    pub const CONTROL: usize = 3;
    pub const USER_DEFINED: usize = 4;
    pub const UNUSED: usize = 5;
}

/// A file names one end token, though its model may have several. These end an answer if they are added
/// tokens.
const END_TOKENS: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
];

/// How Mistral's newer tokenizers cut text. A word ends where lower case turns to upper case.
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const SUPPLY_ONE: &str = "give its tokenizer.json with --tokenizer FILE";

/// What sets one family of tokenizers apart. The steps are as `tokenizer.json` writes them.
struct Family {
    model: BPE,
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
    /// Whether a text begins with the BOS token, if the file does not say.
    adds_bos: bool,
}

impl Gguf {
    /// Without a `tokenizer`, the file's own is rebuilt.
    pub fn chat(&self, config: &Config, tokenizer: Option<Tokenizer>) -> Result<Chat> {
        let tokenizer = tokenizer.map_or_else(|| self.tokenizer(config.vocab_size), Ok)?;
        let special = |name: &str| self.special_token(name, config.vocab_size);
        let mut named = serde_json::Map::new();
        for (key, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")]
        {
            // Some converters write -1 as an unsigned number for an absent padding token.
            let id = self.metadata.find::<usize>(&format!("tokenizer.ggml.{key}_token_id"))?;
            let text = id.and_then(|id| tokenizer.id_to_token(id.try_into().ok()?));
            named.extend(text.map(|text| (format!("{name}_token"), text.into())));
        }

        let mut end_tokens = Vec::new();
        for name in ["eos", "eot", "eom"] {
            end_tokens.extend(special(name)?);
        }
        let added = tokenizer.get_added_vocabulary().get_vocab();
        end_tokens.extend(END_TOKENS.into_iter().filter_map(|token| added.get(token)));
        let template = self.metadata.find::<&str>("tokenizer.chat_template")?;
        let template = template.map(|source| Template::new(source, &named)).transpose()?;
        Ok(Chat::new(tokenizer, config, end_tokens, template))
    }

    fn special_token(&self, name: &str, vocabulary: usize) -> Result<Option<u32>> {
        let key = format!("tokenizer.ggml.{name}_token_id");
        let Some(id) = self.metadata.find::<usize>(&key)? else { return Ok(None) };
        ensure!(id < vocabulary, "{key} is {id}, expected one of the {vocabulary} tokens");
        Ok(Some(id as u32))
    }

    /// A list with one element for each token.
    fn per_token<'a, T: super::FromValue<'a>>(
        &'a self,
        key: &str,
        tokens: usize,
    ) -> Result<Vec<T>> {
        let list: Vec<T> = self.metadata.get(key)?;
        ensure!(list.len() == tokens, "{key} has {} entries for {tokens} tokens", list.len());
        Ok(list)
    }

    pub fn tokenizer(&self, vocabulary: usize) -> Result<Tokenizer> {
        let name = self.metadata.find("tokenizer.ggml.model")?.unwrap_or("none");
        let describe = match name {
            "llama" => Self::sentence_piece,
            "gpt2" => Self::byte_level,
            _ => bail!("tokenizer {name:?} is not implemented: {SUPPLY_ONE}"),
        };
        let tokens: Vec<&str> = self.per_token("tokenizer.ggml.tokens", vocabulary)?;
        let mut kinds: Vec<usize> = self.per_token("tokenizer.ggml.token_type", vocabulary)?;
        // Some exports mark the tokens around a turn as ordinary ones, which would be cut into pieces.
        for (token, kind) in tokens.iter().zip(&mut kinds) {
            if *kind == kind::NORMAL && (END_TOKENS.contains(token) || *token == "<start_of_turn>")
            {
                *kind = kind::CONTROL;
            }
        }
        // Of equal tokens, the first stays.
        let used = (0..vocabulary).rev().filter(|&id| kinds[id] != kind::UNUSED);
        let ids = used.map(|id| (tokens[id].to_owned(), id as u32)).collect();
        let family = describe(self, ids, &kinds)?;

        let mut tokenizer = Tokenizer::new(family.model);
        tokenizer
            .with_normalizer(from_value::<Option<NormalizerWrapper>>(family.normalizer)?)
            .map_err(Error::msg)?
            .with_pre_tokenizer(from_value::<Option<PreTokenizerWrapper>>(family.pre_tokenizer)?)
            .with_decoder(from_value::<Option<DecoderWrapper>>(family.decoder)?)
            .with_post_processor(Some(self.framing(&tokens, family.adds_bos)?));
        let added = tokens.iter().zip(kinds).filter_map(|(&token, kind)| match kind {
            kind::UNKNOWN | kind::CONTROL => Some(AddedToken::from(token, true)),
            kind::USER_DEFINED => Some(AddedToken::from(token, false).normalized(false)),
            _ => None,
        });
        tokenizer.add_tokens(added).map_err(Error::msg)?;
        Ok(tokenizer)
    }

    /// The special tokens that stand before and after a text without a chat template.
    fn framing(&self, tokens: &[&str], adds_bos: bool) -> Result<TemplateProcessing> {
        let mut pieces = vec!["$A"];
        let mut specials = Vec::new();
        for (name, default) in [("bos", adds_bos), ("eos", false)] {
            let key = format!("tokenizer.ggml.add_{name}_token");
            if !self.metadata.find(&key)?.unwrap_or(default) {
                continue;
            }
            let id = self.special_token(name, tokens.len())?;
            let id = id.with_context(|| format!("tokenizer.ggml.{name}_token_id is missing"))?;
            let text = tokens[id as usize].to_owned();
            specials
                .push(SpecialToken::new(name.into(), vec![id], vec![text]).map_err(Error::msg)?);
            pieces.insert(if name == "bos" { 0 } else { pieces.len() }, name);
        }
        let mut builder = TemplateProcessing::builder();
        Ok(builder.try_single(pieces).map_err(Error::msg)?.special_tokens(specials).build()?)
    }

    /// A folder without `tokenizer.model` has no scores, so the converter gives all its tokens the same one.
    /// SentencePiece numbers tokens by falling score, which restores their order.
    fn scores(&self, kinds: &[usize]) -> Result<Vec<f32>> {
        let scores: Vec<f32> = self.per_token("tokenizer.ggml.scores", kinds.len())?;
        let mut normal = (0..kinds.len()).filter(|&id| kinds[id] == kind::NORMAL);
        let first_score = normal.next().map(|id| scores[id]);
        match normal.all(|id| Some(scores[id]) == first_score) {
            true => Ok((0..kinds.len()).map(|id| -(id as f32)).collect()),
            false => Ok(scores),
        }
    }

    /// SentencePiece joins the neighbours whose union has the highest score. That is BPE, with a merge for
    /// each way to cut a token into two others, in the order of the scores.
    fn sentence_piece(&self, ids: Vocab, kinds: &[usize]) -> Result<Family> {
        let scores = self.scores(kinds)?;
        let mut cuts = Vec::new();
        for (token, &id) in ids.iter().filter(|&(_, &id)| kinds[id as usize] == kind::NORMAL) {
            let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            let known =
                |(left, right): &(&str, &str)| ids.contains_key(*left) && ids.contains_key(*right);
            cuts.extend(halves.filter(known).map(|(left, right)| (id as usize, left, right)));
        }
        // Among equal scores, the longer left half comes first, as it does when joining from the left.
        cuts.sort_by(|a, b| {
            let by_score = scores[b.0].total_cmp(&scores[a.0]);
            by_score
                .then(b.1.len().cmp(&a.1.len()))
                .then(b.2.len().cmp(&a.2.len()))
                .then(a.0.cmp(&b.0))
        });
        let merges: Merges = cuts.iter().map(|cut| (cut.1.to_owned(), cut.2.to_owned())).collect();
        let unknown = ids.iter().filter(|&(_, &id)| kinds[id as usize] == kind::UNKNOWN);
        let unknown = unknown.min_by_key(|&(_, id)| id).map(|(token, _)| token.clone());
        let mut model = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true);
        if let Some(unknown) = unknown {
            model = model.unk_token(unknown).fuse_unk(true);
        }

        let mut normalizers =
            vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        let mut decoders = vec![
            json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
            json!({"type": "ByteFallback"}),
            json!({"type": "Fuse"}),
        ];
        // Newer tokenizers say whether the text after a special token starts with a space too.
        let key = "tokenizer.ggml.metaspace.prepend_scheme";
        let scheme = self.metadata.find::<&str>(key)?;
        let adds_space = match scheme {
            None => self.metadata.find("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            Some("first" | "always") => true,
            Some("never") => false,
            Some(other) => bail!("{key} {other:?} is not implemented: {SUPPLY_ONE}"),
        };
        if adds_space {
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        if adds_space && scheme.is_none() {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        }
        let pre_tokenizer = scheme.map_or(Value::Null, |scheme| {
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false})
        });
        Ok(Family {
            model: model.build().map_err(Error::msg)?,
            normalizer: json!({"type": "Sequence", "normalizers": normalizers}),
            pre_tokenizer,
            decoder: json!({"type": "Sequence", "decoders": decoders}),
            adds_bos: true,
        })
    }

    /// A file only names the way in which text is cut into words, so each name needs its rule here.
    fn byte_level(&self, ids: Vocab, _: &[usize]) -> Result<Family> {
        let bytes = |cuts_as_gpt2: bool| {
            json!({
                "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                "use_regex": cuts_as_gpt2,
            })
        };
        let cut_by = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let words = |max_digits: usize| {
            cut_by(&format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{max_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
            ))
        };
        let name = self.metadata.find("tokenizer.ggml.pre")?.unwrap_or("default");
        let is_llama_3 = matches!(name, "llama-bpe" | "llama3" | "llama-v3");
        let is_tiktoken = is_llama_3 || name == "tekken";
        let (normalizer, steps) = match name {
            _ if is_llama_3 => (Value::Null, [words(3), bytes(false)]),
            "tekken" => (Value::Null, [cut_by(TEKKEN_WORDS), bytes(false)]),
            "qwen2" | "deepseek-r1-qwen" => (json!({"type": "NFC"}), [words(1), bytes(false)]),
            "smollm" => {
                (Value::Null, [json!({"type": "Digits", "individual_digits": true}), bytes(true)])
            }
            _ => bail!("tokenizer.ggml.pre {name:?} is not implemented: {SUPPLY_ONE}"),
        };

        let mut merges = Merges::new();
        for merge in self.metadata.get::<Vec<&str>>("tokenizer.ggml.merges")? {
            // The builder would panic on a union that is longer than every token.
            let halves = merge.split_once(' ');
            let halves = halves.filter(|&(left, right)| ids.contains_key(&[left, right].concat()));
            let (left, right) = halves.with_context(|| {
                format!("tokenizer.ggml.merges: merge {merge:?} is not two halves of a token")
            })?;
            merges.push((left.to_owned(), right.to_owned()));
        }
        let model = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(is_tiktoken).build();
        Ok(Family {
            model: model.map_err(Error::msg).context("tokenizer.ggml.merges")?,
            normalizer,
            pre_tokenizer: json!({"type": "Sequence", "pretokenizers": steps}),
            decoder: bytes(true),
            adds_bos: is_tiktoken,
        })
    }
}
