//! Templates give transformers' text, within limits.

use anyhow::Result;
use chrono::Datelike;
use serde_json::{Map, Value};

use super::{Conversation, Message, Template};

fn render(source: &str, messages: Vec<Message>) -> Result<String> {
    Template::new(source, Map::new())?.render(&Conversation { messages, variables: Map::new() })
}

#[test]
fn templates_give_the_text_of_transformers() -> Result<()> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/families/templates.json");
    let expected: Value = crate::folder::files::read_json(path.as_ref())?;
    let messages: Vec<Message> = serde_json::from_value(expected["messages"].clone())?;
    let conversation = Conversation { messages, variables: Map::new() };
    let texts = expected["texts"].as_object().unwrap();
    assert!(!texts.is_empty());
    for (source, text) in texts {
        let template =
            Template::new(source, expected["special_tokens"].as_object().unwrap().clone())?;
        assert_eq!(template.render(&conversation)?, *text, "{source}");
    }
    Ok(())
}

#[test]
fn a_template_knows_the_year() -> Result<()> {
    let before = chrono::Local::now().year();
    let year = render("{{ strftime_now('%Y') if strftime_now is defined else 1999 }}", Vec::new())?
        .parse()?;
    assert!((before..=chrono::Local::now().year()).contains(&year));
    assert!(render("{{ strftime_now('%Q') }}", Vec::new()).is_err());
    Ok(())
}

#[test]
fn macros_and_recursive_loops_run_with_the_checks_in_place() -> Result<()> {
    let source = "{% macro twice(x) %}<{{ x ~ x }}>{% endmacro %}{% set all %}\
        {% for item in [1, [2, [3]], 4] recursive %}{{ loop(item) if item is sequence else twice(item) }}{% endfor %}\
        {% endset %}{{ all | replace('<', '(') | indent(2, true) }}{{ '-'.join(['a', 'b']) }}{{ [1, 2] | join('+') }}";
    assert_eq!(render(source, Vec::new())?, "  (11>(22>(33>(44>a-b1+2");
    Ok(())
}

#[test]
fn a_template_that_would_never_end_or_fill_memory_is_refused() {
    let repeat = |step: &str| {
        format!(
            "{{% set n = namespace(s='ab', l=[1]) %}}{{% for _ in range(99) %}}{step}{{% endfor %}}{{{{ n.l }}}}"
        )
    };
    for (source, cause) in [
        ("{% for _ in 'abcdefghij' %}".repeat(12) + &"{% endfor %}".repeat(12), "fuel"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(),
            "more text",
        ),
        (repeat("{% set n.s = n.s + n.s %}"), "more text"),
        (repeat("{% set n.s = n.s ~ n.s %}"), "more text"),
        (repeat("{% set n.s = n.s * 2 %}"), "more text"),
        (repeat("{% set s %}{{ n.s }}{{ n.s }}{% endset %}{% set n.s = s %}"), "more text"),
        (repeat("{% set n.s = n.s | replace('', n.s) %}"), "more text"),
        (repeat("{% set n.s = n.s.replace('', n.s) %}"), "more text"),
        (repeat("{% set n.s = n.s | join(n.s) %}"), "more text"),
        (repeat("{% set n.l = [n.l, n.l] %}"), "more text"),
        (repeat("{% set n.l = dict(a=n.l, b=n.l) %}"), "more text"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('ab') }}".into(), "more text"),
        ("{{ ([0] * 10000000000) | list }}".into(), "more text"),
        ("{{ 'a' | indent(10000000000, true) }}".into(), "more text"),
        (format!("{{% for a in range(9999) %}}{}{{% endfor %}}", "x".repeat(99_999)), "more text"),
    ] {
        let error = format!("{:#}", render(&source, Vec::new()).unwrap_err());
        assert!(error.contains(cause), "{source:.200}: {error}");
    }
}

#[test]
fn an_honest_template_that_copies_its_text_for_each_message_stays_within_the_limits() -> Result<()>
{
    let source = "{% set n = namespace(s='') %}{% for m in messages %}{% for other in messages %}{% endfor %}\
        {% set n.s = n.s + '<' + m.role + '>' + m.content %}{% endfor %}{{ n.s }}";
    let text = render(source, vec![Message::new("user", "a".repeat(994)); 400])?;
    assert_eq!(text.len(), 400_000);
    Ok(())
}
