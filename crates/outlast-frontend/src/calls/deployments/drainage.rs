//! Whether a version is still needed.

use std::time::Duration;

use outlast_core::deployment::{self, Crew, Lane, Release, Version, label};
use outlast_core::namespace::Namespace;
use outlast_core::run::Run;
use outlast_core::search::{Field, Query, Value};
use outlast_core::{Kind, Result, Time};
use outlast_proto::api::{VersionDrainageInfo, VersionDrainageStatus};

use super::queues;
use crate::call::Call;

/// A step that began just before a version was retired may yet give it a task.
const STRAGGLERS: Duration = Duration::from_secs(2);
/// A version that has polled this lately is in use.
const POLLED_LATELY: Duration = Duration::from_secs(300);

pub(super) async fn require_unused(
    call: &Call,
    namespace: &Namespace,
    release: &Release,
    skips_drainage: bool,
) -> Result<()> {
    release.require_retired()?;
    if !skips_drainage && is_needed(call, namespace, release).await? {
        return Err(release.undeletable("is draining"));
    }
    let lane = Lane::pinned(Crew::of(Some(&release.id)));
    for queue in queues(namespace, release) {
        if call.workflows().was_polled_within(&queue.in_lane(lane), POLLED_LATELY).await? {
            return Err(release.undeletable("has active pollers"));
        }
    }
    Ok(())
}

/// Finds the run that a list of those pinned to the version would begin with, and gives its close time.
async fn first_pinned(
    call: &Call,
    namespace: &Namespace,
    version: &Version,
    filter: &str,
) -> Result<Option<Time>> {
    let quoted = label(version).replace('\\', "\\\\").replace('\'', "''");
    let text = format!("{} = '{quoted}' AND {filter}", deployment::PINNED_ATTRIBUTE);
    let query = Query::parse(&text, Run::VOCABULARY, namespace, call.limits())?;
    let listed = call.shared().list(namespace.key(), Kind::RUN, query, 1, &[]).await?;
    Ok(listed.listings.first().map(|listing| match listing.attributes().get(Field::system("CloseTime")) {
        Some(Value::Datetime(at)) => at,
        _ => Time::MAX,
    }))
}

async fn is_needed(call: &Call, namespace: &Namespace, release: &Release) -> Result<bool> {
    let is_fresh = release.retired_at().is_some_and(|at| call.shared().world.now() < at + STRAGGLERS);
    Ok(is_fresh || first_pinned(call, namespace, &release.id, "CloseTime IS NULL").await?.is_some())
}

/// Worked out when it is asked for, so it is never stale.
pub(super) async fn drainage(
    call: &Call,
    namespace: &Namespace,
    release: &Release,
) -> Result<Option<VersionDrainageInfo>> {
    let Some(retired_at) = release.retired_at() else { return Ok(None) };
    let (status, since) = if is_needed(call, namespace, release).await? {
        (VersionDrainageStatus::Draining, retired_at)
    } else {
        let last_close = first_pinned(call, namespace, &release.id, "CloseTime IS NOT NULL").await?;
        (VersionDrainageStatus::Drained, last_close.unwrap_or(retired_at).max(retired_at + STRAGGLERS))
    };
    let (last_changed_time, last_checked_time) = (since.wire(), call.shared().world.now().wire());
    Ok(Some(VersionDrainageInfo { status: status.into(), last_changed_time, last_checked_time }))
}
