//! Why a task is still in its queue.

use std::time::Duration;

use outlast_proto::api::*;
use outlast_proto::own::{QueueCapsRequest, SurveyResponse, SurveyedQueue, Usage};

use super::{Cause, Finding, Run, Severity};
use crate::words::{Moment, counted, duration_text, from_wire, literal, number, quoted};
use crate::{Client, Result, default};

/// The longest gap between two polls of a worker that has room.
const POLL_GAP: Duration = Duration::from_secs(2);
/// A worker with no room does not poll, so a longer silence is allowed.
const SILENCE_MAX: Duration = Duration::from_secs(20);
/// Longer names are compared only for equality, since likeness costs the product of two lengths.
const COMPARED_BYTES_MAX: usize = 100;
/// Names that are this alike, on a scale from 0 to 1, are taken for a typo.
const LIKENESS_MIN: f64 = 0.7;

pub(super) struct Queue<'a> {
    pub client: &'a Client,
    pub name: &'a str,
    pub kind: TaskQueueType,
    pub described: DescribeTaskQueueResponse,
    /// The time since the queue's last poll, if it has had one. Zero while a poll is open.
    idle: Option<Duration>,
}

/// Explains a task that has been ready since `since`, under the fairness key `key`. With no `run`, it is any
/// task of the queue.
pub(crate) async fn why_queued(
    client: &Client,
    survey: &SurveyResponse,
    (name, kind): (&str, TaskQueueType),
    run: Option<&Run>,
    key: &str,
    since: Moment,
) -> Result<Finding> {
    let surveyed = survey.queues.iter().find(|it| it.name == name && it.kind() == kind);
    let idle = surveyed.and_then(idle_of);
    let queue = Queue { client, name, kind, described: client.describe_queue(name, kind).await?, idle };
    let request = QueueCapsRequest { task_queue: name.to_owned(), fairness_key: key.to_owned(), ..default() };
    let caps = client.call(request).await?;
    let caps = if kind == TaskQueueType::Activity { caps.activities } else { caps.workflows };
    let running = if kind == TaskQueueType::Activity { caps.whole_queue.running } else { 0 };

    // Unless a limit is in the way, any poll since the task became ready took an older one.
    let waited = Moment::of(survey.now) - since;
    let patience = waited.clamp(POLL_GAP, SILENCE_MAX);
    let is_polled = idle.is_some_and(|idle| idle <= patience);
    let is_busy = !is_polled && running > 0 && (idle.is_some() || queue.has_heartbeats("").await?);
    let stats = queue.described.stats.unwrap_or_default();
    let finding = if let Some(surveyed) = surveyed
        && let Some(absent) = queue.absent_version(surveyed, run, patience, running).await?
    {
        absent
    } else if !is_polled && !is_busy {
        queue.no_worker(survey, running)
    } else if stats.approximate_backlog_count == 0 {
        Finding::new(Cause::Queued, Severity::Normal, "A task is on its way to a worker")
    } else if let Some(limited) = queue.capped(&caps.whole_queue, caps.keys.get_key_value(key)) {
        limited
    } else if let Some(limited) = queue.throttled(stats.rate_limiting_active) {
        limited
    } else if idle == Some(Duration::ZERO)
        && waited > POLL_GAP
        && (caps.each_key.is_some() || !caps.keys.is_empty())
    {
        let show = client.command("outlast queue show", &[("", name)]);
        queue
            .limited("Workers have room, but fairness keys are at their caps.".into())
            .advise("See the caps:", show)
    } else if waited < POLL_GAP {
        Finding::new(Cause::Queued, Severity::Normal, "A task is on its way to a worker")
    } else {
        queue.saturated(running)
    };
    let backlog = (stats.approximate_backlog_count > 0).then(|| {
        let count = stats.approximate_backlog_count;
        let age = from_wire(stats.approximate_backlog_age);
        format!(
            "The queue holds {}, and the oldest has waited {}.",
            counted(count, queue.noun()),
            duration_text(age)
        )
    });
    let finding = finding.since(since).detail(backlog).fact("backlog", stats.approximate_backlog_count);
    Ok(finding.fact("task_queue", name).fact("task_queue_type", format!("{kind:?}").to_lowercase()))
}

fn idle_of(queue: &SurveyedQueue) -> Option<Duration> {
    queue.idle_ms.map(Duration::from_millis)
}

impl Queue<'_> {
    fn noun(&self) -> &'static str {
        if self.kind == TaskQueueType::Activity { "activity" } else { "workflow task" }
    }

    pub fn work(&self) -> &'static str {
        if self.kind == TaskQueueType::Activity { "activities" } else { "workflows" }
    }

    /// Whether a running worker of the queue sends heartbeats. `more` goes on the end of the query.
    pub async fn has_heartbeats(&self, more: &str) -> Result<bool> {
        let query = format!("TaskQueue = {} AND Status = 'Running'{more}", literal(self.name));
        Ok(self.client.call(CountWorkersRequest { query, ..default() }).await?.count > 0)
    }

    fn no_worker(&self, survey: &SurveyResponse, running: u64) -> Finding {
        let work = self.work();
        let name = quoted(self.name);
        let last = self.described.pollers.iter().max_by_key(|poller| Moment::of(poller.last_access_time));
        let last = last.zip(self.idle).map(|(poller, idle)| {
            format!(
                "The last was {}, which has been silent for {}.",
                quoted(&poller.identity),
                duration_text(idle)
            )
        });
        let polled = || survey.queues.iter().filter(|it| idle_of(it).is_some_and(|idle| idle <= SILENCE_MAX));
        let other_kind = polled().any(|it| it.name == self.name && it.kind() != self.kind);
        let names = polled().filter(|it| it.kind() == self.kind).map(|it| it.name.as_str());
        let similar = most_like(self.name, names);
        Finding::new(
            Cause::NoWorker,
            Severity::Problem,
            format!("No worker takes {work} from the queue {name}"),
        )
        .detail(last)
        .detail(similar.map(|similar| format!("The queue {} has one. Was that name meant?", quoted(similar))))
        .detail(other_kind.then(|| format!("A worker polls this queue for other work, but not for {work}.")))
        .detail((running > 0).then(|| {
            format!(
                "With {} started and not ended, its workers may be full rather than gone.",
                counted(running, "activity")
            )
        }))
        .advise(
            format!(
                "Start a worker for {name} with {work} registered. The work waits for it, until any timeout."
            ),
            None,
        )
        .fact("similar_task_queue", similar)
    }

    fn limited(&self, reason: String) -> Finding {
        let title = format!("A limit on the queue {} holds work back", quoted(self.name));
        Finding::new(Cause::QueueLimited, Severity::Delay, title).detail(reason)
    }

    fn capped(&self, whole: &Usage, of_key: Option<(&String, &Usage)>) -> Option<Finding> {
        let is_full = |usage: &Usage| usage.running_max.is_some_and(|cap| usage.running >= u64::from(cap));
        let (usage, flag, key) = match (of_key, self.kind) {
            _ if is_full(whole) => (whole, "total-activities", None),
            (Some((key, usage)), TaskQueueType::Activity) if is_full(usage) => {
                (usage, "activities", Some(key))
            }
            (Some((key, usage)), _) if is_full(usage) => (usage, "workflows", Some(key)),
            _ => return None,
        };
        let holder = key.map_or("The queue".to_owned(), |key| format!("The fairness key {}", quoted(key)));
        let noun = if self.kind == TaskQueueType::Activity { "activity" } else { "workflow" };
        let cap = counted(usage.running_max?, noun);
        let running = number(usage.running);
        let higher = (usage.running * 2).max(1).to_string();
        let mut flags = vec![(flag, higher.as_str()), ("", self.name)];
        flags.extend(key.map(|key| ("key", key.as_str())));
        let finding = self.limited(format!("{holder} may run {cap} at once, and is running {running}."));
        Some(finding.advise("Wait, or raise the cap:", self.client.command("outlast queue set", &flags)))
    }

    fn throttled(&self, is_active: bool) -> Option<Finding> {
        let of_keys =
            self.described.config.as_ref().and_then(|it| it.fairness_keys_rate_limit_default.as_ref());
        let (holder, rate, flag) =
            match (self.described.effective_rate_limit, of_keys.and_then(|it| it.rate_limit)) {
                (Some(limit), _) if limit.rate_limit_source() == RateLimitSource::Worker => {
                    ("A worker's option limits the queue", limit.requests_per_second, "queue-rps-limit")
                }
                (Some(limit), _) => ("The queue is limited", limit.requests_per_second, "queue-rps-limit"),
                (None, Some(limit)) => (
                    "Each fairness key is limited",
                    limit.requests_per_second,
                    "fairness-key-rps-limit-default",
                ),
                (None, None) => return None,
            };
        let higher = (rate * 2.0).max(1.0).to_string();
        let flags = [("task-queue", self.name), ("task-queue-type", "activity"), (flag, &higher)];
        let finding = self.limited(format!("{holder} to {rate} activities a second."));
        let command = self.client.command("temporal task-queue config set", &flags);
        (is_active || rate == 0.0).then(|| finding.advise("Wait, or raise the limit:", command))
    }

    fn saturated(&self, running: u64) -> Finding {
        let title = format!("The workers on the queue {} cannot keep up", quoted(self.name));
        let TaskQueueStats { tasks_add_rate, tasks_dispatch_rate, .. } =
            self.described.stats.unwrap_or_default();
        let silence = self.idle.filter(|idle| *idle > SILENCE_MAX).map(|idle| {
            format!(
                "None has asked for work in {}. If they have died, what they run will time out.",
                duration_text(idle)
            )
        });
        Finding::new(Cause::QueueSaturated, Severity::Delay, title)
            .detail((running > 0).then(|| format!("They are running {}.", counted(running, "activity"))))
            .detail(format!(
                "Each second, {tasks_add_rate:.1} tasks arrive and {tasks_dispatch_rate:.1} are taken."
            ))
            .detail(silence)
            .advise("Add workers, or let each run more at once.", None)
    }
}

/// The other name that `name` may be a typo of. Letter case and punctuation do not count.
fn most_like<'a>(name: &str, others: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let fold = |name: &str| name.to_lowercase().replace(|character: char| !character.is_alphanumeric(), "");
    let wanted = fold(name);
    let likeness = |other: String| {
        let shorter = wanted.len().min(other.len());
        let longer = wanted.len().max(other.len());
        if other == wanted {
            1.0
        } else if longer >= COMPARED_BYTES_MAX {
            0.0
        } else if shorter >= 4 && (other.contains(&wanted) || wanted.contains(&other)) {
            LIKENESS_MIN
        } else {
            strsim::normalized_damerau_levenshtein(&wanted, &other)
        }
    };
    let scored = others.filter(|other| *other != name).map(|other| (likeness(fold(other)), other));
    scored
        .filter(|(score, _)| *score >= LIKENESS_MIN)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, other)| other)
}

#[cfg(test)]
mod tests {
    use super::most_like;

    #[test]
    fn typos_are_recognised_and_other_names_are_not() {
        let like = |name| most_like(name, ["orders", "billing-eu", "email_queue"].into_iter());
        let found = ["order", "odrers", "Orders ", "billing", "email-queue", "refunds", "orders"].map(like);
        let orders = Some("orders");
        assert_eq!(found, [orders, orders, orders, Some("billing-eu"), Some("email_queue"), None, None]);
    }
}
