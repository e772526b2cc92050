//! The search attributes that the server keeps up: what is stuck, what is paused, and which builds ran.

use std::collections::{BTreeSet, HashMap};

use outlast_proto::api::*;

use super::{Recorded, Run};
use crate::Context;
use crate::activity::Activity;
use crate::deployment::label;
use crate::schema::run::Reported;
use crate::search::Value;

const ENTRIES_MAX: usize = 50;
const ENTRY_BYTES_MAX: usize = 1100;
const BUILDS_MAX: usize = 20;

/// What one activity adds to the run's lists of problems and pauses.
#[derive(Default, PartialEq)]
struct ActivityEntries {
    problems: Vec<String>,
    pause: Option<String>,
}

impl ActivityEntries {
    fn of(cx: &Context, activity: &Activity) -> Self {
        let pause = activity.pause.is_some().then(|| entry("property:activityType=", &activity.type_name));
        // A limit of zero reports no problems.
        let has_failed_enough = (1..activity.attempt as usize).contains(&cx.limits.problem_failures);
        if !has_failed_enough {
            return Self { problems: Vec::new(), pause };
        }
        // A failure that was shortened is the cause of the one that is kept.
        let failures =
            std::iter::successors(activity.last_failure.as_deref(), |failure| failure.cause.as_deref());
        let described = failures.take(2).find_map(|failure| match failure.failure_info.as_ref()? {
            FailureInfo::TimeoutFailureInfo(info) => {
                Some(("ActivityTimedOut", format!("ActivityTimedOutCause{:?}", info.timeout_type())))
            }
            FailureInfo::ApplicationFailureInfo(info) => Some(("ActivityFailed", info.r#type.clone())),
            _ => None,
        });
        let (category, cause) = described.unwrap_or(("ActivityFailed", String::new()));
        let mut problems = vec![entry("category=", category), entry("activityType=", &activity.type_name)];
        if !cause.is_empty() {
            problems.push(entry("cause=", &cause));
        }
        Self { problems, pause }
    }
}

impl Run {
    /// `ending` is the failure or timeout of a task that had no stale state to blame.
    pub(super) fn note_trouble(&mut self, ending: &HistoryEvent) {
        let trouble = self.working.trouble.get_or_insert_default();
        trouble.count = trouble.count.saturating_add(1);
        if let Some(EventKind::WorkflowTaskFailedEventAttributes(failed)) = &ending.attributes {
            trouble.cause = Some(failed.cause);
            trouble.is_lasting |= failed.cause() == WorkflowTaskFailedCause::NonDeterministicError;
        }
    }

    #[expect(deprecated, reason = "workers still send their version in this field")]
    pub(super) fn note_build(&mut self, completed: &WorkflowTaskCompletedEventAttributes) {
        if self.reported.deployment != completed.worker_deployment_name {
            self.reported.deployment.clone_from(&completed.worker_deployment_name);
        }
        if let Some(version) = completed.deployment_version.as_ref().map(label) {
            if !self.reported.versions.contains(&version) {
                let versions = &mut self.reported.versions;
                versions.push(version);
                versions.drain(..versions.len().saturating_sub(BUILDS_MAX));
            }
            return;
        }
        if self.reported.builds.is_empty() {
            self.reported.builds.push("unversioned".to_owned());
        }
        let Some(version) = completed.worker_version.as_ref().filter(|stamp| !stamp.build_id.is_empty())
        else {
            return;
        };
        let entry = entry("unversioned:", &version.build_id);
        if !self.reported.builds.contains(&entry) {
            let builds = &mut self.reported.builds;
            builds.push(entry);
            // The first entry, "unversioned", always stays.
            builds.drain(1..builds.len().saturating_sub(BUILDS_MAX).max(1));
        }
    }

    /// Looks at every activity only after a step that may have added an entry, or taken the last of its kind.
    pub(super) fn report(&mut self, cx: &Context) {
        self.relabel_search_attributes(cx);
        let is_stale = self.working.before().trouble != self.working.trouble
            || self.recorded.before().status != self.recorded.status
            || is_long(cx, self.recorded.before()) != is_long(cx, &self.recorded)
            || self.activities.changes().any(|(before, after)| self.may_change_report(cx, before, after));
        if is_stale {
            let entries: Vec<_> =
                self.activities.iter().map(|activity| ActivityEntries::of(cx, activity)).collect();
            self.reported.problems = self.problems(cx, &entries);
            self.reported.pauses = self.pauses(&entries);
        }
    }

    /// Whether the change to one activity may add an entry to the lists, or take one away.
    fn may_change_report(&self, cx: &Context, before: Option<&Activity>, after: Option<&Activity>) -> bool {
        let entries_of = |activity: &Activity| ActivityEntries::of(cx, activity);
        let before = before.map(entries_of).unwrap_or_default();
        let after = after.map(entries_of).unwrap_or_default();
        if before == after {
            return false;
        }
        let is_shown = after.problems.iter().all(|entry| self.reported.problems.contains(entry))
            && after.pause.iter().all(|entry| self.reported.pauses.contains(entry));
        if !is_shown {
            return true;
        }
        // The old entries stay if another activity has the same.
        before != ActivityEntries::default()
            && !self.activities.iter().any(|other| entries_of(other) == before)
    }

    fn problems(&self, cx: &Context, entries: &[ActivityEntries]) -> Vec<String> {
        let mut problems = Vec::new();
        let enough = cx.limits.problem_failures;
        if !self.is_open() || enough == 0 {
            return problems;
        }
        if let Some(trouble) =
            self.working.trouble.filter(|trouble| trouble.count as usize >= enough || trouble.is_lasting)
        {
            let (category, cause) = match trouble.cause {
                Some(_) => ("WorkflowTaskFailed", format!("{:?}", trouble.cause())),
                None => ("WorkflowTaskTimedOut", "StartToClose".to_owned()),
            };
            problems.extend([entry("category=", category), format!("cause={category}Cause{cause}")]);
        }
        if is_long(cx, &self.recorded) {
            problems.push(entry("category=", "LongHistory"));
        }
        // Categories come first, then types, so that the limit cuts off causes.
        let ordered: BTreeSet<_> =
            entries.iter().flat_map(|activity| activity.problems.iter().enumerate()).collect();
        problems.extend(ordered.into_iter().map(|(_, entry)| entry.clone()));
        problems.truncate(ENTRIES_MAX);
        problems
    }

    fn pauses(&self, entries: &[ActivityEntries]) -> Vec<String> {
        let mut pauses = Vec::new();
        if let Some(pause) = &self.recorded.pause {
            pauses.push(entry("Workflow:", self.workflow_id().0));
            if !pause.info.reason.is_empty() {
                pauses.push(entry("Reason:", &pause.info.reason));
            }
        }
        let types: BTreeSet<_> = entries.iter().flat_map(|activity| &activity.pause).collect();
        pauses.extend(types.into_iter().take(ENTRIES_MAX).cloned());
        pauses
    }

    /// The workflow's own `fields`, and the server's.
    pub(super) fn all_search_attributes(&self, mut fields: HashMap<String, Payload>) -> SearchAttributes {
        for (name, value) in self.server_attributes() {
            match value {
                Some(value) => fields.insert(name.to_owned(), value.into_payload()),
                None => fields.remove(name),
            };
        }
        SearchAttributes { indexed_fields: fields }
    }

    /// Each takes the place of the workflow's own attribute of that name, even if it has no value.
    pub(super) fn server_attributes(&self) -> impl Iterator<Item = (&'static str, Option<Value>)> {
        let Reported { problems, pauses, builds, versions, .. } = &*self.reported;
        let lists = [
            ("TemporalReportedProblems", problems.clone()),
            ("TemporalPauseInfo", pauses.iter().cloned().chain(self.import_tags()).collect()),
            ("BuildIds", self.pinned_build().into_iter().chain(builds.iter().cloned()).collect()),
            ("TemporalUsedWorkerDeploymentVersions", versions.clone()),
        ];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        let keywords = self.versioning_attributes().map(|(name, text)| (name, text.map(Value::Keyword)));
        lists.map(|(name, list)| (name, Some(Value::KeywordList(list)))).chain(keywords)
    }
}

/// Whether the history is past half of its limit.
fn is_long(cx: &Context, recorded: &Recorded) -> bool {
    recorded.last_event_id as usize > cx.limits.history_events / 2
        || recorded.history_bytes as usize > cx.limits.history_bytes / 2
}

fn entry(label: &str, text: &str) -> String {
    [label, &text[..text.floor_char_boundary(ENTRY_BYTES_MAX)]].concat()
}
