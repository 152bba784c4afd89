//! A file's tokens, and the roles that llama.cpp gives them: by the file's keys, and by their text.

use std::borrow::Cow;

use anyhow::{Result, ensure};

use candle_decode::weights::{Metadata, MetadataValue};

/// The values of `tokenizer.ggml.token_type`.
pub mod kind {
    pub const NORMAL: usize = 1;
    pub const UNKNOWN: usize = 2;
    pub const CONTROL: usize = 3;
    pub const USER_DEFINED: usize = 4;
    pub const UNUSED: usize = 5;
}

/// A file names one end token, though its model may have several. These end an answer wherever they occur.
const END_TOKENS: [&str; 23] = [
    "</s>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
];

/// The tokens of fill-in-the-middle that end an answer: each key's name, and the texts that stand in for it.
const INFILL_END_TOKENS: [(&str, &[&str]); 3] = [
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>"]),
];

/// Some exports mark these as ordinary tokens, which would be cut into pieces.
const OTHER_CONTROL_TOKENS: [&str; 19] = [
    "<start_of_turn>",
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<fim-prefix>",
    "<fim-suffix>",
    "<fim-middle>",
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
    "<｜fim▁begin｜>",
    "<｜fim▁hole｜>",
    "<｜fim▁end｜>",
    "<PRE>",
    "<SUF>",
    "<MID>",
    "▁<PRE>",
    "▁<SUF>",
    "▁<MID>",
];

/// The BOS and EOS of a BPE vocabulary that names none. It is Falcon's `<|endoftext|>`.
const BPE_DEFAULT_TOKEN: usize = 11;

pub struct Vocabulary<'a> {
    pub tokens: Vec<Cow<'a, str>>,
    pub kinds: Vec<usize>,
    pub bos: Option<usize>,
    pub eos: Option<usize>,
    pub unknown: Option<usize>,
    pub padding: Option<usize>,
    pub end_tokens: Vec<usize>,
}

impl<'a> Vocabulary<'a> {
    /// `size` is the number of the model's embeddings. `tokens` are those of a tokenizer that stands in for
    /// the file's.
    pub fn read(
        metadata: &'a Metadata,
        size: usize,
        tokens: Option<Vec<Cow<'a, str>>>,
    ) -> Result<Self> {
        let tokens = match tokens {
            Some(tokens) => tokens,
            None => {
                let key = "tokenizer.ggml.tokens";
                let listed = metadata.list_len(key).unwrap_or(0);
                ensure!(listed == size, "{key} has {listed} entries for {size} tokens");
                metadata.list(key, size)?.unwrap_or_default()
            }
        };
        let listed_kinds = per_token::<usize>(metadata, "tokenizer.ggml.token_type", size)?;
        // Some converters write -1 as an unsigned number for an absent token, and llama.cpp passes over any
        // ID that is out of range.
        let id = |name: &str, default: Option<usize>| -> Result<Option<usize>> {
            let given = metadata.find::<i128>(&format!("tokenizer.ggml.{name}_token_id"))?;
            let given = given.and_then(|id| usize::try_from(id).ok());
            Ok(given.into_iter().chain(default).find(|&id| id < size))
        };
        let (bos, eos, unknown) = match metadata.text("tokenizer.ggml.model")?.as_deref() {
            Some("llama") => (Some(1), Some(2), Some(0)),
            // In most vocabularies that token is the comma, at which no answer should end.
            Some("gpt2") => {
                let kind = listed_kinds.as_ref().and_then(|kinds| kinds.get(BPE_DEFAULT_TOKEN));
                (
                    Some(BPE_DEFAULT_TOKEN),
                    Some(BPE_DEFAULT_TOKEN).filter(|_| kind == Some(&kind::CONTROL)),
                    None,
                )
            }
            _ => (None, None, None),
        };
        let has_kinds = listed_kinds.is_some();
        let mut vocabulary = Self {
            tokens,
            kinds: listed_kinds.unwrap_or_else(|| vec![kind::NORMAL; size]),
            bos: id("bos", bos)?,
            eos: id("eos", eos)?,
            unknown: id("unknown", unknown)?,
            padding: id("padding", None)?,
            end_tokens: Vec::new(),
        };

        let mut by_text = vocabulary.ends_by_text();
        let mut by_key = Vec::from_iter(
            [vocabulary.eos, id("eot", None)?, id("eom", None)?].into_iter().flatten(),
        );
        for (name, texts) in INFILL_END_TOKENS {
            match id(name, None)? {
                Some(token) => by_key.push(token),
                None => by_text.extend(vocabulary.ids_of(texts).next()),
            }
        }
        vocabulary.mark_control_tokens(&by_text, has_kinds);
        vocabulary.end_tokens = [by_text, by_key].concat();
        vocabulary.end_tokens.sort_unstable();
        vocabulary.end_tokens.dedup();
        Ok(vocabulary)
    }

    fn ids_of(&self, texts: &[&str]) -> impl Iterator<Item = usize> {
        let ids = self.tokens.iter().enumerate().filter(|(_, token)| texts.contains(&&token[..]));
        ids.map(|(id, _)| id)
    }

    fn ends_by_text(&self) -> Vec<usize> {
        let has_any = |texts: &[&str]| self.ids_of(texts).next().is_some();
        let mut texts = END_TOKENS.to_vec();
        // In the Harmony format, this token ends only one of an answer's messages.
        if has_any(&["<|call|>", "<|calls|>"]) && has_any(&["<|return|>", "<|flush|>"]) {
            texts.retain(|&text| text != "<|end|>");
        }
        // Gemma 4 has this token as an HTML tag.
        if has_any(&["<|tool_response>"]) {
            texts.retain(|&text| text != "</s>");
        }
        self.ids_of(&texts).collect()
    }

    /// Without kinds, the tokens that a template knows by name could not be written at all.
    fn mark_control_tokens(&mut self, ends_by_text: &[usize], has_kinds: bool) {
        let named = [self.bos, self.eos].into_iter().flatten().filter(|_| !has_kinds);
        let named = named.filter(|&id| self.tokens[id].chars().count() > 1);
        let control = Vec::from_iter(self.ids_of(&OTHER_CONTROL_TOKENS).chain(named));
        for id in control.into_iter().chain(ends_by_text.iter().copied()) {
            self.kinds[id] = kind::CONTROL;
        }
    }
}

/// A list with one entry for each token, which a file may lack. Further entries are passed over.
pub fn per_token<'a, T: MetadataValue<'a>>(
    metadata: &'a Metadata,
    key: &str,
    tokens: usize,
) -> Result<Option<Vec<T>>> {
    let list = metadata.list::<T>(key, tokens)?;
    let listed = list.as_ref().map_or(tokens, Vec::len);
    ensure!(listed == tokens, "{key} has {listed} entries for {tokens} tokens");
    Ok(list)
}
