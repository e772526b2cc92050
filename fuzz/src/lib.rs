//! The bodies of the fuzz targets, which `cargo test` runs too.
//!
//! Each `run` panics on a fault, and otherwise tells whether its input was accepted.

pub mod calendar;
pub mod commands;
pub mod query;
pub mod tokens;

/// Puts a target's seeds into the corpus that `cargo fuzz` reads.
pub fn sow(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}
