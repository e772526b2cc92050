use std::io::{self, Write};
use std::num::NonZero;
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use outlast_sim::{Summary, simulate};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs Outlast under faults, and checks its guarantees. Exits with 1 on a violation, after its trace.
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value = "1")]
    seeds: NonZero<u64>,
    /// Print the trace of each seed, even if it passes
    #[arg(long)]
    trace: bool,
    /// Stop after this many violations
    #[arg(long, default_value = "1")]
    violations: NonZero<usize>,
    /// How many seeds to run at once [default: one for each core]
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

fn main() -> io::Result<ExitCode> {
    let Arguments { seed, seeds: count, trace, violations, threads } = Arguments::parse();
    let seeds = seed..seed.saturating_add(count.get());
    let threads = threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let style =
        ProgressStyle::with_template("{wide_bar} {pos}/{len} seeds, {eta} left").expect("it is valid");
    let progress = ProgressBar::new(count.get()).with_style(style);
    let summary = Summary::of(seeds.clone(), threads, violations.get(), || progress.inc(1));
    progress.finish_and_clear();

    let mut out = io::stdout().lock();
    let first_bad = summary.violations.keys().next();
    for seed in seeds.take(summary.seeds as usize).filter(|seed| trace || first_bad == Some(seed)) {
        writeln!(out, "Trace of seed {seed}:\n{}", simulate(seed, true).trace.unwrap_or_default())?;
    }
    writeln!(out, "{summary}")?;
    Ok(if first_bad.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
