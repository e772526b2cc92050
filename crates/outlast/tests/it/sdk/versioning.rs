use outlast_sdk::versioning::{Behavior, Override, Status, Version};
use outlast_sdk::worker::RunningWorker;
use outlast_sdk::{Activity, Context, Query, Result, Signal, Workflow, WorkflowHandle};

use super::support::{Scene, eventually, scenarios};

scenarios!(each_workflow_moves_as_its_behavior_says);

const PINNED: Workflow<(), String> = Workflow::named("pinned");
const ROAMING: Workflow<(), String> = Workflow::named("roaming");
const LOOPING: Workflow<(), String> = Workflow::named("looping");
const BUILD: Activity<(), String> = Activity::named("build");
const WHERE: Query<(), String> = Query::named("where");
const GO: Signal<()> = Signal::named("go");

/// Each workflow gives the build that ended it, and the one that ran its activity.
async fn deploy(scene: &Scene, build: &'static str) -> (Version, RunningWorker) {
    let wait = move |ctx: Context, (): ()| async move {
        ctx.on_query(WHERE, move |()| build.to_owned());
        ctx.signal(GO).await?;
        Ok(format!("{build} {}", ctx.activity(BUILD, ()).await?))
    };
    let looping = move |ctx: Context, (): ()| async move {
        if build == "1" {
            wait(ctx, ()).await?;
        }
        if ctx.upgrade_available() { ctx.continue_upgraded(LOOPING, ()).await } else { Ok(build.to_owned()) }
    };
    let version = Version::new(scene.id(), build);
    let worker = scene.queue.worker().settings(scene.settings.clone());
    let worker = worker.workflow_as(PINNED, wait).workflow_as(ROAMING, wait).workflow_as(LOOPING, looping);
    let worker = worker.activity_as(BUILD, move |_, ()| async move { Ok(build.to_owned()) });
    let worker =
        worker.version(version.clone(), Behavior::Pinned).behavior(ROAMING, Behavior::AutoUpgrade).spawn();
    eventually(async || scene.client.version_status(&version).await.ok()).await;
    (version, worker)
}

async fn finish(handle: WorkflowHandle<String>) -> Result<String> {
    handle.signal(GO, ()).await?;
    handle.result().await
}

async fn each_workflow_moves_as_its_behavior_says(scene: &Scene) -> Result<()> {
    let start = |workflow: Workflow<(), String>, id: &str| {
        scene.queue.start(workflow, format!("{}-{id}", scene.id()), ())
    };
    let has = async |version: &Version, status: Status| {
        eventually(async || (scene.client.version_status(version).await.ok()? == status).then_some(())).await;
    };
    let (old, _old_worker) = deploy(scene, "1").await;
    let (new, _new_worker) = deploy(scene, "2").await;
    scene.client.make_current(&old).await?;
    let pinned = start(PINNED, "pinned").await?;
    let roaming = start(ROAMING, "roaming").await?;
    let looping = start(LOOPING, "looping").await?;
    let moved = start(PINNED, "moved").await?;
    for handle in [&pinned, &roaming, &looping, &moved] {
        assert_eq!(handle.query(WHERE, ()).await?, "1");
    }

    scene.client.ramp(&new, 100.0).await?;
    has(&new, Status::Ramping).await;
    scene.client.make_current(&new).await?;
    has(&old, Status::Draining).await;
    eventually(async || (roaming.query(WHERE, ()).await.ok()? == "2").then_some(())).await;
    let held = start(ROAMING, "held").versioning(Override::Pinned(old.clone())).await?;
    moved.set_versioning(Some(Override::AutoUpgrade)).await?;
    for (handle, builds) in [(pinned, "1 1"), (roaming, "2 2"), (looping, "2"), (moved, "2 2"), (held, "1 1")]
    {
        assert_eq!(finish(handle).await?, builds);
    }
    has(&old, Status::Drained).await;
    Ok(())
}
