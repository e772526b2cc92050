//! Priority first, then fairness, then age.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use outlast_core::Task;
use outlast_proto::api::Priority;

use crate::rig::*;

fn shares(tasks: &[Task]) -> BTreeMap<&str, usize> {
    let mut shares = BTreeMap::new();
    keys(tasks).into_iter().for_each(|key| *shares.entry(key).or_default() += 1);
    shares
}

fn weighing(name: &str, fairness_weight: f32) -> Priority {
    Priority { fairness_weight, ..key(name) }
}

#[tokio::test]
async fn priority_comes_before_fairness_and_age() {
    let rig = Rig::new();
    let prioritized = |(priority_key, name)| Priority { priority_key, ..key(name) };
    rig.add([(9, "e"), (0, "c"), (1, "a"), (4, "d"), (1, "a"), (2, "b")].map(prioritized)).await;
    assert_eq!(keys(&rig.take(3).await), ["a", "a", "b"]);
    rig.add([prioritized((1, "late"))]).await;
    assert_eq!(keys(&rig.take(4).await), ["late", "c", "d", "e"]);
}

#[tokio::test]
async fn a_fairness_queue_longer_than_its_window_keeps_its_order() {
    let rig = Rig::new();
    let mut added = rig.add(repeat_n(key(""), 600)).await;
    let mut taken = rig.take(300).await;
    added.extend(rig.add(repeat_n(key(""), 10)).await);
    taken.extend(rig.take(310).await);
    assert_eq!(taken, added);
    rig.assert_none_comes().await;
}

#[tokio::test]
async fn a_new_key_does_not_wait_for_a_long_fairness_queue() {
    let rig = Rig::new();
    rig.add(repeat_n(key("big"), 5000)).await;
    rig.take(10).await;
    rig.add([key("small")]).await;
    assert!(keys(&rig.take(2).await).contains(&"small"));
    rig.add([key("tiny")]).await;
    assert!(keys(&rig.restart().take(2).await).contains(&"tiny"));
}

#[tokio::test]
async fn a_new_key_waits_for_no_other_key_twice() {
    let rig = Rig::new();
    rig.add(["a", "b", "c"].into_iter().flat_map(|name| repeat_n(key(name), 9))).await;
    rig.take(4).await;
    rig.add([key("new")]).await;
    assert_eq!(keys(&rig.take(4).await), ["b", "c", "new", "a"]);
}

#[tokio::test]
async fn a_key_that_keeps_coming_back_does_not_starve_a_long_fairness_queue() {
    let rig = Rig::new();
    rig.add(repeat_n(key("long"), 100).chain([key("brief")])).await;
    let mut taken = Vec::new();
    for _ in 0..40 {
        taken.extend(rig.take(1).await);
        if keys(&taken).last() == Some(&"brief") {
            rig.add([key("brief")]).await;
        }
    }
    assert_eq!(shares(&taken), [("brief", 20), ("long", 20)].into());
}

#[tokio::test]
async fn keys_share_by_weight_and_an_override_applies_to_what_is_queued() {
    let rig = Rig::new();
    rig.add(
        [weighing("a", 4.0), key("b"), weighing("c", 0.5)]
            .into_iter()
            .flat_map(|priority| repeat_n(priority, 900)),
    )
    .await;
    assert_eq!(shares(&rig.take(550).await), [("a", 400), ("b", 100), ("c", 50)].into());
    rig.set_policy(|policy| {
        policy.config.fairness_weight_overrides.extend([("a".into(), 1.0), ("c".into(), 2.0)])
    });
    assert_eq!(shares(&rig.take(40).await), [("a", 10), ("b", 10), ("c", 20)].into());
}

#[tokio::test]
async fn more_keys_than_fit_in_memory_are_each_served_in_every_lap() {
    let rig = Rig::new();
    let priority = |index: usize| weighing(&index.to_string(), if index == 7 { 6.0 } else { 1.0 });
    rig.add((0..700).flat_map(|index| repeat_n(priority(index), if index == 7 { 50 } else { 2 }))).await;
    for _ in 0..2 {
        let lap = rig.take(705).await;
        assert_eq!((shares(&lap).len(), shares(&lap)["7"]), (700, 6));
    }
    assert_eq!(keys(&rig.take(38).await), ["7"; 38]);
    rig.assert_none_comes().await;
}

#[tokio::test]
async fn rows_that_were_never_offered_are_found_after_invalidation() {
    let rig = Rig::new();
    rig.assert_none_comes().await;
    let task = rig.task(key("a"));
    rig.commit(|change| change.enqueued.push(task.clone())).await;
    rig.matching.invalidate();
    assert_eq!(rig.take(1).await, [task]);
}

#[tokio::test]
async fn a_late_event_about_a_task_before_its_weight_changed_does_not_lose_it() {
    let rig = Rig::new();
    rig.add([key("a"), key("a")]).await;
    rig.take(1).await;
    let task = rig.add([weighing("a", 2.0)]).await.remove(0);
    rig.matching.retire(&task_ref(&Task { priority: key("a"), ..task.clone() }));
    assert_eq!(rig.take(2).await[1], task);
}
