//! Metal compiles one string at run time, so a module's includes are resolved here.

use std::borrow::Cow;

macro_rules! files {
    ($($folder:literal: $($name:literal)*;)*) => {
        &[$($(($name, include_str!(concat!("../../../", $folder, "/", $name))),)*)*]
    };
}

const FILES: &[(&str, &str)] = files! {
    "metal": "common.metal" "causal_softmax.metal" "keep_accepted.metal" "random_sample.metal"
        "rms_norm.metal" "scatter.metal";
    "kernels": "elements.h" "rows.h" "weights.h" "ranking.h" "causal_softmax.h" "keep_accepted.h"
        "random_sample.h" "rms_norm.h" "scatter.h";
};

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
