//! What the host relies on, from any store.

use std::ops::Range;

use outlast_core::queue::Line;
use outlast_core::search::{Listing, Value};
use outlast_core::{
    Address, Alias, Change, Events, Key, Kind, NamespaceKey, QueueId, Seat, Slots, State, Task, Ticket, Time,
};
use outlast_proto::api::TaskQueueType;
use outlast_store::{
    Edit, Fate, Heads, ID_BYTES_MAX, Record, Sqlite, Store, StoreError, Unsent, Watched, Write,
};

use crate::databases::on_databases;
use crate::random_groups::a_group_does_what_its_writes_do_one_by_one;
use crate::random_queries::random_queries_agree_with_a_plain_evaluator;
use crate::search::{
    a_listing_is_found_only_where_it_belongs, a_long_list_in_order_of_id_is_read_in_stretches,
    a_page_of_large_listings_ends_early, long_values_are_told_apart,
};

/// Runs each case on each kind of store.
macro_rules! contract {
    ($($case:ident,)*) => {
        mod in_a_file {$(
            #[tokio::test]
            async fn $case() {
                let folder = tempfile::tempdir().unwrap();
                super::$case(&super::Sqlite::open(&folder.path().join("store.db")).unwrap()).await;
            }
        )*}

        mod in_memory {$(
            #[tokio::test]
            async fn $case() {
                super::$case(&super::Sqlite::in_memory().unwrap()).await;
            }
        )*}

        on_databases! {
            |database| &*database.open().await;
            $($case,)*
        }
    };
}

contract! {
    state_is_the_last_whole_and_the_patches_since,
    a_stale_version_is_refused,
    a_refusal_takes_the_rest_of_its_lane_and_nothing_else,
    a_name_has_one_current_machine,
    names_are_exact,
    a_machine_goes_with_all_that_is_its_own,
    large_histories_go_in_small_steps,
    a_namespace_has_each_resident_once,
    events_come_in_whole_batches,
    alarms_come_earliest_first,
    a_listing_is_found_only_where_it_belongs,
    a_page_of_large_listings_ends_early,
    a_long_list_in_order_of_id_is_read_in_stretches,
    random_queries_agree_with_a_plain_evaluator,
    a_task_is_queued_until_it_is_taken_out,
    seats_are_counted_for_each_key_and_in_all,
    long_values_are_told_apart,
    the_longest_names_fit,
    long_lines_are_read_only_at_their_heads,
    alarms_keep_to_their_slots,
    alarms_leave_out_resting_namespaces,
    a_machine_can_be_created_as_a_past_one,
    a_feed_keeps_each_entry_until_that_one_is_forgotten,
    a_group_does_what_its_writes_do_one_by_one,
}

pub fn address(name: &str) -> Address {
    Address { namespace: NamespaceKey(1), kind: Kind::RUN, name: name.to_owned() }
}

pub fn changing(key: i64, version: i64, change: Change) -> Edit {
    Edit { key: Key(key), version, change: Some(change), ..Edit::default() }
}

pub fn whole(key: i64, version: i64, state: &str) -> Edit {
    changing(key, version, State::Whole(state.into()).into())
}

pub fn with(key: i64, version: i64, amend: impl FnOnce(&mut Change)) -> Edit {
    let mut edit = whole(key, version, "state");
    amend(edit.change.as_mut().unwrap());
    edit
}

pub fn write(lane: u64, name: &str, edits: impl IntoIterator<Item = Edit>) -> Write {
    Write { lane, address: address(name), edits: edits.into_iter().collect() }
}

pub async fn commit(
    store: &dyn Store,
    name: &str,
    edits: impl IntoIterator<Item = Edit>,
) -> Result<(), StoreError> {
    store.commit(vec![write(0, name, edits)]).await.remove(0)
}

pub async fn load(store: &dyn Store, name: &str, alias: Alias) -> Option<Record> {
    store.load(&address(name), &alias).await.unwrap()
}

pub async fn state(store: &dyn Store, name: &str) -> Option<String> {
    Some(String::from_utf8(load(store, name, Alias::Current).await?.state).unwrap())
}

pub fn batch(ids: Range<i64>) -> Events {
    Events { bytes: vec![ids.start as u8; 10].into(), ids }
}

pub fn at(micros: i64) -> Time {
    Time { micros }
}

async fn state_is_the_last_whole_and_the_patches_since(store: &dyn Store) {
    let mut versions = 0..;
    for size in [10, 100_000, 10] {
        let base = "x".repeat(size);
        commit(store, "a", [whole(1, versions.next().unwrap(), &base)]).await.unwrap();
        for patch in ["1", "22"] {
            let edit = changing(1, versions.next().unwrap(), State::Patch(patch.into()).into());
            commit(store, "a", [edit]).await.unwrap();
        }
        let record = load(store, "a", Alias::Current).await.unwrap();
        assert!(record.state == format!("{base}122").as_bytes());
        assert_eq!((record.patch_bytes, record.version), (3, versions.start));
    }
}

async fn a_stale_version_is_refused(store: &dyn Store) {
    commit(store, "a", [whole(1, 0, "first"), whole(1, 1, "second")]).await.unwrap();
    for version in [0, 1, 3] {
        let result = commit(store, "a", [whole(1, version, "stale")]).await;
        assert!(matches!(result, Err(StoreError::Refused(_))), "{version}: {result:?}");
    }
    assert_eq!(state(store, "a").await.unwrap(), "second");
}

async fn a_refusal_takes_the_rest_of_its_lane_and_nothing_else(store: &dyn Store) {
    let group = vec![
        write(1, "a", [whole(1, 0, "before")]),
        write(2, "b", [whole(2, 0, "before")]),
        write(1, "a", [whole(1, 1, "half"), whole(1, 9, "stale")]),
        write(1, "a", [whole(1, 1, "after")]),
        write(2, "b", [whole(2, 1, "after")]),
    ];
    let landed: Vec<_> = store.commit(group).await.iter().map(Result::is_ok).collect();
    assert_eq!(landed, [true, true, false, false, true]);
    assert_eq!(state(store, "a").await.unwrap(), "before");
    assert_eq!(state(store, "b").await.unwrap(), "after");
}

async fn a_name_has_one_current_machine(store: &dyn Store) {
    commit(store, "a", [whole(1, 0, "old")]).await.unwrap();
    commit(store, "a", [whole(2, 0, "rival")]).await.unwrap_err();

    let aliases = vec![Alias::Id("x".into()), Alias::Start("y".into()), Alias::Signal("z".into())];
    let retiring = Edit { key: Key(1), version: 1, fate: Fate::Retires(aliases.clone()), ..Edit::default() };
    commit(store, "a", [retiring, whole(2, 0, "new")]).await.unwrap();
    assert_eq!(state(store, "a").await.unwrap(), "new");
    for alias in aliases.into_iter().chain([Alias::Key(Key(1))]) {
        assert_eq!(load(store, "a", alias.clone()).await.unwrap().state, b"old");
        assert_eq!(load(store, "b", alias).await, None);
    }
    assert_eq!(load(store, "a", Alias::Start("x".into())).await, None);
}

async fn names_are_exact(store: &dyn Store) {
    let long = "é".repeat(500);
    let names = ["%", "'); --", "A", "a", "a\0", "a\0b", "a ", &long, "😀"];
    for (key, name) in (1..).zip(names) {
        commit(store, name, [whole(key, 0, name)]).await.unwrap();
    }
    for name in names {
        assert_eq!(state(store, name).await.unwrap(), name);
    }
    assert_eq!(store.scan(Key(4), 1).await.unwrap(), [(address("a\0"), Key(5))]);
    assert!(store.reserve_keys().await.unwrap().start > 9);
    for other in [
        Address { namespace: NamespaceKey(2), ..address("a") },
        Address { kind: Kind::NAMESPACE, ..address("a") },
    ] {
        for alias in [Alias::Current, Alias::Key(Key(4))] {
            assert_eq!(store.load(&other, &alias).await.unwrap(), None);
        }
    }
}

async fn a_machine_goes_with_all_that_is_its_own(store: &dyn Store) {
    let aliases = vec![Alias::Id("old".into())];
    let machine =
        |key| Edit { wake_at: Some(Some(at(1))), ..with(key, 0, |change| change.events = vec![batch(1..3)]) };
    commit(store, "a", [Edit { fate: Fate::Retires(aliases.clone()), ..machine(1) }, machine(2)])
        .await
        .unwrap();
    let going = Edit { key: Key(1), version: 1, fate: Fate::Goes(aliases.clone()), ..Edit::default() };
    commit(store, "a", [going]).await.unwrap();

    assert_eq!(load(store, "a", aliases[0].clone()).await, None);
    assert_eq!(store.events(Key(1), 1..3, 100).await.unwrap(), []);
    assert_eq!(store.alarms(Slots::all().into(), at(2), 10).await.unwrap().len(), 1);
    assert_eq!(load(store, "a", Alias::Current).await.unwrap().key, Key(2));
    assert_eq!(store.events(Key(2), 1..3, 100).await.unwrap(), [batch(1..3)]);
}

async fn large_histories_go_in_small_steps(store: &dyn Store) {
    let mebibyte = |id| Events { ids: id..id + 1, bytes: vec![0; 1 << 20].into() };
    let machine = |key| with(key, 0, |change| change.events = (1..8).map(mebibyte).collect());
    let going = |key| Edit { key: Key(key), version: 1, fate: Fate::Goes(vec![]), ..Edit::default() };
    let stored = async |key| store.events(Key(key), 1..8, usize::MAX).await.unwrap().len();
    for (key, name) in [(1, "a"), (2, "b"), (3, "c")] {
        commit(store, name, [machine(key)]).await.unwrap();
    }
    let results = store.commit(vec![write(0, "b", [going(2)]), write(1, "c", [going(3)])]).await;
    assert_eq!(results, [Ok(()), Ok(())]);
    assert_eq!(load(store, "c", Alias::Current).await, None);
    assert!(store.reserve_keys().await.unwrap().start > 3, "a new machine would inherit the history");

    let mut left = vec![stored(2).await + stored(3).await];
    while store.reclaim().await.unwrap() {
        left.push(stored(2).await + stored(3).await);
    }
    left.dedup();
    assert_eq!((left, stored(1).await), (vec![10, 6, 2, 0], 7));
}

async fn a_namespace_has_each_resident_once(store: &dyn Store) {
    let aliases = vec![Alias::Id("x".into()), Alias::Start("y".into())];
    commit(store, "a", [Edit { fate: Fate::Retires(aliases), ..whole(1, 0, "") }, whole(2, 0, "")])
        .await
        .unwrap();
    let abroad = Address { namespace: NamespaceKey(2), ..address("a") };
    store.commit(vec![Write { address: abroad, ..write(0, "", [whole(3, 0, "")]) }]).await.remove(0).unwrap();

    let mut residents = store.residents(NamespaceKey(1), 9).await.unwrap();
    residents.sort();
    let residents = Vec::from_iter(residents.into_iter().map(|it| (it.address, it.key)));
    assert_eq!(residents, [(address("a"), Key(1)), (address("a"), Key(2))]);
    assert_eq!(store.residents(NamespaceKey(1), 1).await.unwrap().len(), 1);
}

async fn events_come_in_whole_batches(store: &dyn Store) {
    let batches = [1..3, 3..4, 4..9].map(batch);
    for (key, name) in [(1, "a"), (2, "b")] {
        commit(store, name, [with(key, 0, |change| change.events = batches.to_vec())]).await.unwrap();
    }
    let cases = [
        (1..i64::MAX, 100, 0..3),
        (2..4, 100, 0..2),
        (5..6, 100, 2..3),
        (1..9, 15, 0..2),
        (1..9, 0, 0..1),
        (9..20, 100, 0..0),
    ];
    for (ids, bytes_max, expected) in cases {
        assert_eq!(store.events(Key(1), ids.clone(), bytes_max).await.unwrap(), batches[expected], "{ids:?}");
    }
    // History is append-only.
    commit(store, "a", [with(1, 1, |change| change.events = vec![batch(4..9)])]).await.unwrap_err();
}

async fn alarms_come_earliest_first(store: &dyn Store) {
    for (key, wake_at) in [(1, at(30)), (2, at(10)), (3, at(20)), (4, Time::MAX)] {
        commit(store, &key.to_string(), [Edit { wake_at: Some(Some(wake_at)), ..whole(key, 0, "") }])
            .await
            .unwrap();
    }
    let due = async |before, limit| {
        store
            .alarms(Slots::all().into(), at(before), limit)
            .await
            .unwrap()
            .iter()
            .map(|alarm| alarm.key.0)
            .collect::<Vec<_>>()
    };
    assert_eq!((due(30, 9).await, due(99, 1).await), (vec![2, 3], vec![2]));

    commit(store, "2", [Edit { wake_at: Some(None), ..whole(2, 1, "") }]).await.unwrap();
    commit(store, "3", [whole(3, 1, "the alarm stays")]).await.unwrap();
    assert_eq!(due(i64::MAX, 9).await, [3, 1, 4]);
}

pub fn queue() -> QueueId {
    QueueId { namespace: NamespaceKey(1), kind: TaskQueueType::Activity, name: "q".into() }
}

async fn a_task_is_queued_until_it_is_taken_out(store: &dyn Store) {
    let task = |(id, priority_key, key, takes_seat, ready_at): (_, _, &str, _, _)| Task {
        queue: queue(),
        priority: outlast_proto::api::Priority {
            priority_key,
            fairness_key: key.into(),
            fairness_weight: 2.0,
        },
        ready_at: at(ready_at),
        id,
        takes_seat,
    };
    // In the order of lines, which is that of bytes.
    let tasks = [
        (0, 0, "", true, 50),
        (1, 0, "B", true, 50),
        (2, 0, "a", false, 40),
        (4, 3, "a", true, 10),
        (3, 0, "a", true, 20),
        (5, 0, "a\0", false, 30),
        (6, 9, "", true, 5),
    ];
    let tasks = tasks.map(task).to_vec();
    commit(store, "a", [with(1, 0, |change| change.enqueued = tasks.clone())]).await.unwrap();
    let heads = async |queue, rank, (key, takes_seat): (&str, _), lines, depth| {
        let heads = Heads { rank, from: Line { key: key.into(), takes_seat }, after: None, lines, depth };
        store.backlog(&queue, heads).await.unwrap().into_iter().map(|ticket| ticket.task).collect::<Vec<_>>()
    };
    assert_eq!(heads(queue(), 3, ("", false), 9, 9).await, tasks[..6]);
    assert_eq!(heads(queue(), 3, ("C", true), 2, 1).await, tasks[2..4]);
    assert_eq!(heads(queue(), 3, ("a", true), 1, 9).await, tasks[3..5]);
    assert_eq!(heads(queue(), 5, ("", false), 9, 9).await, tasks[6..]);
    assert_eq!(heads(QueueId { kind: TaskQueueType::Workflow, ..queue() }, 3, ("", false), 9, 9).await, []);
    let heads = Heads { rank: 3, from: Line::default(), after: None, lines: 99, depth: 99 };
    let tickets = store.backlog(&queue(), heads.clone()).await.unwrap();
    for (Ticket { task, owner, .. }, passed) in tickets.iter().zip(1..) {
        let (from, after) = (task.line(), Some((task.ready_at, *owner, task.id)));
        let rest = store.backlog(&queue(), Heads { from, after, ..heads.clone() }).await.unwrap();
        assert_eq!(rest, tickets[passed..]);
    }
    let sizes = store.backlog_size(&queue(), at(40)).await.unwrap();
    let sizes: Vec<_> = sizes.iter().map(|it| (it.rank, it.count, it.oldest, it.recent_count)).collect();
    assert_eq!(sizes, [(3, 6, at(10), 3), (5, 1, at(5), 0)]);

    commit(store, "a", [with(1, 1, |change| change.dequeued = tasks)]).await.unwrap();
    assert_eq!(store.queues().await.unwrap(), []);
}

async fn seats_are_counted_for_each_key_and_in_all(store: &dyn Store) {
    let seats =
        |keys: &[&str]| keys.iter().map(|key| Seat { queue: queue(), key: key.to_string() }).collect();
    let taken = async || store.seats(&queue(), ["", "a", "b"].map(String::from).to_vec()).await.unwrap();
    let group = vec![
        write(1, "a", [with(1, 0, |change| change.seated = seats(&["a", "a", "b", ""]))]),
        write(2, "b", [with(2, 0, |change| change.seated = seats(&["a"])), whole(2, 9, "stale")]),
        write(1, "a", [with(1, 1, |change| change.vacated = seats(&["b"]))]),
    ];
    store.commit(group).await;
    assert_eq!((taken().await, store.queues().await.unwrap()), (vec![3, 2, 0], vec![queue()]));
    for (version, keys, left) in [(2, &["a"][..], [2, 1, 0]), (3, &["a", ""], [0, 0, 0])] {
        commit(store, "a", [with(1, version, |change| change.vacated = seats(keys))]).await.unwrap();
        assert_eq!(taken().await, left);
    }
    assert_eq!(store.queues().await.unwrap(), []);
}

pub fn task(id: i64, fairness_key: &str) -> Task {
    let priority = outlast_proto::api::Priority { fairness_key: fairness_key.into(), ..Default::default() };
    Task { queue: queue(), priority, ready_at: at(id), id, takes_seat: true }
}

/// Databases compress what they index, so one of the names is noise.
async fn the_longest_names_fit(store: &dyn Store) {
    let rng = &mut fastrand::Rng::with_seed(1);
    let noise = (0..ID_BYTES_MAX).map(|_| rng.char('\0'..='\x7f')).collect();
    for (key, name) in (1..).zip(["\0".repeat(ID_BYTES_MAX), noise]) {
        let queue = QueueId { name: name.clone(), ..queue() };
        let task = Task { queue: queue.clone(), ready_at: Time::MAX, ..task(i64::MAX, &name[..64]) };
        let mut listing = Listing::new(&name, at(0), None, vec![]);
        listing.add(&name, Value::Keyword(name.repeat(2)));
        let seat = Seat { queue: queue.clone(), key: name[..64].into() };
        let edit = with(key, 0, |it| {
            (it.enqueued, it.seated, it.listing) = (vec![task.clone()], vec![seat], Some(listing))
        });
        let alias = Alias::Signal(name.clone());
        commit(store, &name, [Edit { fate: Fate::Retires(vec![alias.clone()]), ..edit }]).await.unwrap();

        assert_eq!(load(store, &name, alias).await.unwrap().key, Key(key));
        let heads = Heads { rank: 3, from: Line::default(), after: None, lines: 1, depth: 1 };
        let ticket = store.backlog(&queue, heads).await.unwrap().remove(0);
        assert_eq!((ticket.task, &ticket.owner_name), (task, &name));
        assert_eq!(store.seats(&queue, vec![name[..64].into()]).await.unwrap(), [1]);
        assert!(store.queues().await.unwrap().contains(&queue));
    }
}

async fn long_lines_are_read_only_at_their_heads(store: &dyn Store) {
    let lengths = [1, 300, 2, 63, 64, 65, 1, 1, 200].into_iter().chain([1; 80]);
    let mut ids = 0..;
    let line = |(line, length)| ids.by_ref().take(length).map(|id| task(id, &format!("{line:02}"))).collect();
    let all: Vec<Vec<_>> = lengths.enumerate().map(line).collect();
    commit(store, "a", [with(1, 0, |change| change.enqueued = all.concat())]).await.unwrap();
    for (lines, depth) in [(1, 1), (2, 100), (4, 63), (6, 64), (9, 4), (70, 1), (999, 3), (999, 999)] {
        let tickets = store
            .backlog(&queue(), Heads { rank: 3, from: Line::default(), after: None, lines, depth })
            .await;
        let expected = all.iter().take(lines).flat_map(|line| line.iter().take(depth));
        assert!(tickets.unwrap().iter().map(|ticket| &ticket.task).eq(expected), "{lines} lines of {depth}");
    }
}

async fn alarms_keep_to_their_slots(store: &dyn Store) {
    let waking =
        |key: i64| write(0, &key.to_string(), [Edit { wake_at: Some(Some(at(key))), ..whole(key, 0, "") }]);
    assert!(store.commit((1..=60).map(waking).collect()).await.iter().all(Result::is_ok));
    let slots = (1..=20).map(|third| address(&(3 * third).to_string()).slot()).collect();
    let alarms = store.alarms(Slots::clone(&slots).into(), at(99), 15).await.unwrap();
    assert_eq!(Vec::from_iter(alarms.iter().map(|it| it.key.0)), Vec::from_iter((3..=45).step_by(3)));
    assert_eq!(store.alarms(Slots::none().into(), at(99), 15).await.unwrap(), []);
}

async fn alarms_leave_out_resting_namespaces(store: &dyn Store) {
    for key in 1..=3 {
        let address = Address { namespace: NamespaceKey(key << 44), ..address("a") };
        let edit = Edit { wake_at: Some(Some(at(key))), ..whole(key, 0, "") };
        store.commit(vec![Write { address, ..write(0, "", [edit]) }]).await.remove(0).unwrap();
    }
    let watched =
        Watched { slots: Slots::all(), resting: vec![NamespaceKey(1 << 44), NamespaceKey(3 << 44)] };
    let alarms = store.alarms(watched, at(9), 1).await.unwrap();
    assert_eq!(Vec::from_iter(alarms.iter().map(|alarm| alarm.key)), [Key(2)]);
}

async fn a_machine_can_be_created_as_a_past_one(store: &dyn Store) {
    let alias = Alias::Id("old".into());
    commit(store, "a", [whole(1, 0, "new")]).await.unwrap();
    commit(store, "a", [Edit { fate: Fate::Retires(vec![alias.clone()]), ..whole(2, 0, "old") }])
        .await
        .unwrap();
    assert_eq!(load(store, "a", Alias::Current).await.unwrap().key, Key(1));
    assert_eq!(load(store, "a", alias).await.unwrap().key, Key(2));
}

pub fn unsent(key: i64, version: i64) -> Unsent {
    Unsent { at: at(100 - key), key, version, kind: 2, name: "a".into(), id: key.to_string() }
}

async fn a_feed_keeps_each_entry_until_that_one_is_forgotten(store: &dyn Store) {
    let fed = |key, version| Edit { unsent: Some(unsent(key, version).into()), ..whole(key, version, "") };
    let (home, abroad) = (NamespaceKey(1), NamespaceKey(2));
    commit(store, "a", [fed(1, 0), Edit { fate: Fate::Goes(vec![]), ..fed(1, 1) }, fed(2, 0)]).await.unwrap();
    commit(store, "a", [fed(2, 9)]).await.unwrap_err();
    assert_eq!(store.unsent(home, 9).await.unwrap(), [unsent(2, 0), unsent(1, 0), unsent(1, 1)]);
    assert_eq!(store.unsent(abroad, 9).await.unwrap(), []);
    store.forget_unsent(abroad, vec![unsent(2, 0)]).await.unwrap();
    store.forget_unsent(home, vec![unsent(1, 0), unsent(7, 7)]).await.unwrap();
    assert_eq!(store.unsent(home, 9).await.unwrap(), [unsent(2, 0), unsent(1, 1)]);
    assert_eq!(store.unsent(home, 1).await.unwrap(), [unsent(2, 0)]);
}
