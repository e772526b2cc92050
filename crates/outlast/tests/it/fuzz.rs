//! The fuzz targets, on their seeds and on seeded mutations of them.

#[path = "../../../../fuzz/src/calendar.rs"]
mod calendar;
#[path = "../../../../fuzz/src/commands.rs"]
mod commands;
#[path = "../../../../fuzz/src/query.rs"]
mod query;
#[path = "../../../../fuzz/src/tokens.rs"]
mod tokens;

use fastrand::Rng;

fn mutate(rng: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let [mut input, other] = [(); 2].map(|()| rng.choice(seeds).unwrap().clone());
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..input.len());
        let from = rng.usize(..other.len());
        let length = rng.usize(1..=(other.len() - from).min(16));
        match rng.u8(..8) {
            0 => drop(input.splice(at..at, other[from..from + length].to_vec())),
            1 => drop(input.drain(at + 1..input.len().min(at + 1 + length))),
            2 => input[at] = other[from],
            3 => input[at] = rng.u8(..),
            _ => input[at] ^= 1 << rng.u8(..7),
        }
    }
    input
}

/// Some inputs must be accepted and some refused, or the target is not being reached.
fn check(run: fn(&[u8]) -> bool, seeds: Vec<Vec<u8>>, count: usize) {
    let mut rng = Rng::with_seed(7);
    let inputs = seeds.iter().cloned().chain((0..count).map(|_| mutate(&mut rng, &seeds)));
    let outcome =
        |input: &Vec<u8>| std::panic::catch_unwind(|| run(input)).unwrap_or_else(|_| panic!("on {input:?}"));
    let accepted = inputs.filter(outcome).count();
    assert!((count / 50..count * 9 / 10).contains(&accepted), "{accepted} of {count} were accepted");
}

#[test]
fn queries() {
    assert!(query::seeds().iter().all(|seed| query::run(seed)));
    check(query::run, query::seeds(), 5000);
}

#[test]
fn cron_strings_and_calendars() {
    assert!(calendar::seeds().iter().all(|seed| calendar::run(seed)));
    check(calendar::run, calendar::seeds(), 2000);
}

#[test]
fn task_and_page_tokens() {
    assert!(!tokens::run(b"\x03\x10\x02\x18\x04\x22\x02\xf6\xff"), "its unwritten events are not events");
    check(tokens::run, tokens::seeds(), 1000);
}

#[test]
fn command_batches() {
    assert_eq!(Vec::from_iter(commands::seeds().iter().map(|seed| commands::run(seed))), [true; 4]);
    check(commands::run, commands::seeds(), 1000);
}
