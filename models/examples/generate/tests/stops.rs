//! Stop strings, of which no part is ever printed.

use anyhow::Result;
use candle_core::{Device, Tensor};
use clap::Parser;

use super::program::run;
use crate::common::stops::StoppedText;
use crate::common::tiny;
use crate::{Args, generate};

#[test]
fn text_is_held_back_while_it_could_begin_a_stop_string() {
    // Each case has its pieces, what is shown after each, and what is shown at the end.
    let cases: [(&[&str], &[&str], &str); 6] = [
        (&["go E", "N", "D!"], &["go ", "go ", "go "], "go "),
        (&["ok?END", "more"], &["ok?", "ok?"], "ok?"),
        (&["go E", "N"], &["go ", "go "], "go EN"),
        (&["EN", "EN", "D"], &["", "EN", "EN"], "EN"),
        (&["a日", "曜"], &["a", "a日曜"], "a日曜"),
        (&["x日本END"], &["x"], "x"),
    ];
    for (pieces, shown, whole) in cases {
        let mut text = StoppedText::new(vec!["END".into(), "日本".into()]);
        for (piece, shown) in pieces.iter().zip(shown) {
            text.push(piece);
            assert_eq!(text.safe(), *shown);
        }
        text.close();
        assert_eq!((text.safe(), text.has_stopped()), (whole, whole != pieces.concat()));
    }
}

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

    let flags = r#"generate --prompt hello --stop ab --logit-bias {"64":100} --model"#.split(' ');
    let args = Args::try_parse_from(flags.chain(model.path().to_str()))?;
    let mut out = Vec::new();
    assert!(generate(&args, &mut out).is_err_and(|error| error.to_string().contains("NaN")));
    assert_eq!(out, b"a");
    Ok(())
}
