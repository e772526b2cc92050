//! How polls begin and end.

use outlast_core::{Error, QueueId, Shards};
use outlast_matching::Poll;

use crate::rig::*;

#[tokio::test]
async fn the_longest_waiting_live_poll_is_served_first() {
    let rig = Rig::new();
    rig.waiting(poll(PATIENCE)).await.abort();
    let (first, second) = (rig.waiting(poll(PATIENCE)).await, rig.waiting(poll(PATIENCE)).await);
    let tasks = rig.add([key(""), key("")]).await;
    assert_eq!([first.await.unwrap().unwrap(), second.await.unwrap().unwrap()].as_slice(), tasks);
}

#[tokio::test]
async fn a_poll_outlives_a_task_ref_whose_task_is_gone() {
    let rig = Rig::new();
    let poll = rig.waiting(poll(PATIENCE)).await;
    rig.matching.offer(task_ref(&rig.task(key(""))));
    let tasks = rig.add([key("")]).await;
    assert_eq!(poll.await.unwrap().as_slice(), tasks);
}

#[tokio::test]
async fn a_worker_that_shuts_down_gets_no_more_tasks() {
    let rig = Rig::new();
    let of_worker = || Poll { worker_key: "w1".into(), ..poll(PATIENCE) };
    let open = rig.waiting(of_worker()).await;
    rig.matching.release_worker("w1", &QueueId { name: "sticky".into(), ..queue() });
    let tasks = rig.add([key("")]).await;
    assert_eq!((open.await.unwrap(), rig.matching.poll(of_worker()).await.unwrap()), (None, None));
    assert_eq!(rig.take(1).await, tasks);
}

#[tokio::test]
async fn polls_are_sent_on_when_their_queue_moves() {
    let rig = Rig::new();
    let (open, ()) =
        tokio::join!(biased; rig.matching.poll(poll(PATIENCE)), async { rig.matching.own(Shards::none()) });
    let not_owner = Err(Error::NotOwner(queue().shard()));
    assert_eq!((&open, &rig.matching.poll(poll(PATIENCE)).await), (&not_owner, &not_owner));
}

#[tokio::test]
async fn a_hurried_poll_ends_with_no_task() {
    let (rig, poll) = (Rig::new(), poll(10 * PATIENCE));
    let (hurry, open) = (poll.until.hurry.clone(), rig.waiting(poll).await);
    hurry.cancel();
    assert_eq!(tokio::time::timeout(PATIENCE, open).await.unwrap().unwrap(), None);
}
