//! Random groups of writes, against a store that gets the same writes one at a time.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use outlast_core::queue::Line;
use outlast_core::{Alias, Change, Key, Seat, Slots, State, Time};
use outlast_store::{Edit, Fate, Heads, Sqlite, Store, Write};

use crate::contract::{at, batch, load, queue, task, unsent, write};
use crate::search::{coloured, search};

const NAMES: [&str; 4] = ["a", "A", "a\0", "é"];

fn aliases(key: i64) -> Vec<Alias> {
    vec![Alias::Id(key.to_string()), Alias::Signal((key % 3).to_string())]
}

/// Mostly sound, but now and then with a stale version, or a rival to the current machine.
async fn random_write(rng: &mut Rng, model: &dyn Store, keys: &mut BTreeMap<i64, usize>) -> Write {
    let (lane, mut edits) = (rng.usize(..NAMES.len()), Vec::new());
    let (name, mut is_vacant) = (NAMES[lane], rng.u8(..20) == 0);
    let past = keys.iter().filter(|(_, it)| **it == lane).rev().nth(rng.usize(..20));
    let current = load(model, name, Alias::Current).await;
    is_vacant |= current.is_none();
    let past = load(model, name, Alias::Key(Key(past.map_or(0, |(key, _)| *key)))).await;
    if let Some(record) = past.or(current) {
        edits.push(random_edit(rng, name, record.key.0, record.version));
        edits[0].version += i64::from(rng.u8(..20) == 0);
        is_vacant |= edits[0].fate != Fate::Stays && rng.bool();
    }
    if is_vacant {
        keys.insert(keys.len() as i64 + 1, lane);
        edits.push(random_edit(rng, name, keys.len() as i64, 0));
    }
    write(lane as u64, name, edits)
}

fn random_edit(rng: &mut Rng, name: &str, key: i64, version: i64) -> Edit {
    let bytes = vec![rng.u8(..); if rng.u8(..4) == 0 { 4000 } else { rng.usize(1..9) }];
    let state = if version == 0 || rng.bool() { State::Whole(bytes) } else { State::Patch(bytes) };
    let change = Change {
        events: vec![batch(2 * version + 1..2 * version + 3)],
        dequeued: Vec::from_iter(rng.bool().then(|| task(version - 1, name))),
        enqueued: Vec::from_iter(rng.bool().then(|| task(version, name))),
        seated: Vec::from_iter(rng.bool().then(|| Seat { queue: queue(), key: name.into() })),
        listing: rng.bool().then(|| coloured(name, ["red", "blue"][rng.usize(..2)], rng.usize(..9))),
        ..state.into()
    };
    let fate = match rng.u8(..10) {
        0 => Fate::Goes(aliases(key)),
        1 | 2 => Fate::Retires(aliases(key)),
        _ => Fate::Stays,
    };
    let wake_at = rng.bool().then(|| rng.bool().then(|| at(1000 * rng.i64(0..9) + key)));
    Edit {
        key: Key(key),
        version,
        was_small: false,
        change: (version == 0 || rng.u8(..5) > 0).then_some(change),
        wake_at,
        fate,
        unsent: rng.bool().then(|| unsent(key, version).into()),
    }
}

/// All that can be read of a store that `churn` has filled.
pub async fn contents(store: &dyn Store) -> Vec<String> {
    let mut lines = Vec::new();
    for (address, Key(key)) in store.scan(Key(0), 9999).await.unwrap() {
        lines.push(format!("{address:?} {:?}", store.events(Key(key), 1..9999, 9999).await));
        for alias in [vec![Alias::Key(Key(key)), Alias::Current], aliases(key)].concat() {
            lines.push(format!("{alias:?} {:?}", store.load(&address, &alias).await));
        }
    }
    for query in ["", "Colour = 'red'", "Colour = 'blue'", "WorkflowId = 'a'"] {
        lines.push(format!("{:?}", store.count(search(query, 999)).await));
        lines.push(format!("{:?}", store.list(search(query, 999), None).await));
    }
    let heads = Heads { rank: 3, from: Line::default(), after: None, lines: 9, depth: 9999 };
    lines.push(format!("{:?}", store.backlog(&queue(), heads).await));
    lines.push(format!("{:?}", store.seats(&queue(), NAMES.map(String::from).to_vec()).await));
    lines.push(format!("{:?}", store.alarms(Slots::all().into(), Time::MAX, 9999).await));
    lines
}

/// Gives a store that ought to be the same.
pub async fn churn(store: &dyn Store, groups: usize) -> Sqlite {
    let rng = &mut Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()));
    let (model, mut keys) = (Sqlite::in_memory().unwrap(), BTreeMap::new());
    for _ in 0..groups {
        let (mut group, mut expected, mut failed) = (Vec::new(), Vec::new(), BTreeSet::new());
        for _ in 0..rng.usize(1..20) {
            let write = random_write(rng, &model, &mut keys).await;
            if !failed.contains(&write.lane) && model.commit(vec![write.clone()]).await[0].is_err() {
                failed.insert(write.lane);
            }
            expected.push(!failed.contains(&write.lane));
            group.push(write);
        }
        let results = store.commit(group).await;
        assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), expected, "{results:?}");
    }
    model
}

pub async fn assert_same(a: &dyn Store, b: &dyn Store) {
    let (a, b) = (contents(a).await, contents(b).await);
    a.iter().zip(&b).for_each(|(a, b)| assert_eq!(a, b));
    assert!(a.len() == b.len() && a.len() > 40, "{} and {} lines", a.len(), b.len());
}

pub async fn a_group_does_what_its_writes_do_one_by_one(store: &dyn Store) {
    assert_same(store, &churn(store, 60).await).await;
}
