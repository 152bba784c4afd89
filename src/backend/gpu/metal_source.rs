//! Metal compiles one string at run time, so a module's includes are resolved here.

use std::borrow::Cow;

/// The name and text of each file in `metal/` and `kernels/`.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/metal_sources.rs"));

/// `metal/{module}.metal`, with every quoted include in its place.
pub(in crate::backend) fn metal_source(module: &str) -> String {
    let mut source = String::new();
    append(&mut source, &format!("{module}.metal"));
    source
}

fn append(source: &mut String, name: &str) {
    let text = match FILES.iter().find(|file| file.0 == name) {
        Some(file) => Cow::Borrowed(file.1),
        None if name == "interface.h" => Cow::Owned(super::interface::header()),
        None => Cow::Owned(format!("#error {name} is not embedded")),
    };
    for line in text.lines() {
        match line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"')) {
            Some(path) => append(source, path.trim_start_matches("../kernels/")),
            None => source.extend([line, "\n"]),
        }
    }
}
