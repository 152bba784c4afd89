//! Tells the suite whether the library is built with the stand-in for Metal, as its own build script does.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(metal_stand_in)");
    println!("cargo::rerun-if-env-changed=CANDLE_DECODE_METAL_STAND_IN");
    if std::env::var_os("CANDLE_DECODE_METAL_STAND_IN").is_some() {
        println!("cargo::rustc-cfg=metal_stand_in");
    }
}
