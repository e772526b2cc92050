//! Many seeds, on all cores, and what they reached between them.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;

use parking_lot::Mutex;

use crate::simulate;

#[derive(Default)]
pub struct Summary {
    pub seeds: u64,
    pub violations: BTreeMap<u64, String>,
    /// By kind and name, how many seeds took each path.
    pub paths: BTreeMap<(&'static str, &'static str), u64>,
}

impl Summary {
    /// Stops early after `violations_max`, having run every seed before the last of those. `on_seed` follows each seed.
    pub fn of(seeds: Range<u64>, threads: usize, violations_max: usize, on_seed: impl Fn() + Sync) -> Self {
        let seeds = Mutex::new(seeds);
        let summary = Mutex::new(Self::default());
        let next = || {
            let may_go_on = summary.lock().violations.len() < violations_max;
            if may_go_on { seeds.lock().next() } else { None }
        };
        let work = || {
            while let Some(seed) = next() {
                let outcome = simulate(seed, false);
                let mut summary = summary.lock();
                summary.seeds += 1;
                if let Some(violation) = outcome.violation {
                    summary.violations.insert(seed, violation);
                }
                for (path, is_taken) in outcome.paths {
                    *summary.paths.entry(path).or_default() += u64::from(is_taken);
                }
                on_seed();
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(work);
            }
        });
        summary.into_inner()
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let paths = Vec::from_iter(&self.paths);
        for paths in paths.chunk_by(|((a, _), _), ((b, _), _)| a == b) {
            let ((kind, _), _) = paths[0];
            writeln!(out, "{kind}, and the seeds that reached each:")?;
            for ((_, name), seeds) in paths {
                writeln!(out, "{seeds:>9}  {}", name.trim_start_matches("EVENT_TYPE_"))?;
            }
        }
        for (seed, violation) in &self.violations {
            writeln!(out, "Seed {seed}: {violation}")?;
        }
        write!(out, "Seeds: {}. Violations: {}.", self.seeds, self.violations.len())
    }
}
