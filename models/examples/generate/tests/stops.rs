//! Stop strings, of which no part is ever printed.

use anyhow::Result;
use candle_core::{Device, Tensor};
use clap::Parser;

use super::program::run;
use crate::{Args, generate};
use candle_decode_fixtures::tiny;

#[test]
fn the_program_prints_up_to_a_stop_string_and_releases_what_it_held_back() -> Result<()> {
    let model = tiny::folder()?;
    // Tokens 64 to 66 are the letters a to c.
    let letters = r#"--max-tokens 40 --temperature 5 --logit-bias {"64":100,"65":100,"66":100}"#;
    let printed =
        |flags: &str| anyhow::Ok(run(model.path(), "hello", &format!("{letters} {flags}"))?.1);
    let free = printed("")?;
    let stop = &free[20..25];
    let before = format!("{}\n", &free[..free.find(stop).unwrap()]);
    assert_eq!(printed(&format!("--stop z --stop {stop}"))?, before);
    assert_eq!(printed(&format!("--stop {stop} --draft lookup"))?, before);
    assert_eq!(printed(&format!("--stop {}z", &free[37..40]))?, free);
    Ok(())
}

#[test]
fn held_back_text_comes_out_before_an_error() -> Result<()> {
    let model = tiny::folder()?;
    // The answer begins with the letter a, after which the model gives NaN.
    let mut weights = tiny::weights()?;
    let embedding = weights.get_mut("model.embed_tokens.weight").unwrap();
    let spoiled = Tensor::new(&[[f32::NAN; 48]], &Device::Cpu)?;
    *embedding = embedding.slice_scatter0(&spoiled, 64)?;
    candle_core::safetensors::save(&weights, model.path().join("model.safetensors"))?;

    let flags =
        r#"generate --seed 0 --prompt hello --stop ab --logit-bias {"64":100} --model"#.split(' ');
    let args = Args::try_parse_from(flags.chain(model.path().to_str()))?;
    let mut out = Vec::new();
    assert!(generate(&args, &mut out).is_err_and(|error| error.to_string().contains("NaN")));
    assert_eq!(out, b"a");
    Ok(())
}

#[test]
fn a_special_token_keeps_its_text_and_can_be_a_stop_string() -> Result<()> {
    let model = tiny::folder()?;
    let mut tokenizer = tiny::tokenizer();
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.remove("b");
    vocabulary.insert("<end>".into(), 65.into());
    tiny::write_json(model.path(), "tokenizer.json", &tokenizer)?;
    let settings = serde_json::json!({"additional_special_tokens": ["<end>"]});
    tiny::write_json(model.path(), "tokenizer_config.json", &settings)?;
    // The penalty makes the model write a, the special token and c, in that order.
    let flags = r#"--max-tokens 3 --temperature 0 --repetition-penalty 9 --logit-bias {"64":100,"65":80,"66":60}"#;
    assert_eq!(run(model.path(), "x", flags)?.1, "a<end>c\n");
    let (report, printed) = run(model.path(), "x", &format!("{flags} --stop <end>"))?;
    assert_eq!((&printed[..], report.finish_reason), ("a\n", "stop"));
    Ok(())
}
