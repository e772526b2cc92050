//! What one node has counted, for Prometheus.
//!
//! A label is a number until it is printed, so counting neither allocates nor hashes text.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use outlast_core::metric_event::{AttemptOutcome, MetricEvent, StickyOutcome};
use outlast_proto::api::{TaskQueueType, WorkflowExecutionStatus, WorkflowTaskFailedCause};
use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeLabelSet, LabelSetEncoder};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

const NAMESPACES_MAX: usize = 100;

pub type Histograms<Labels> = Family<Labels, Histogram, fn() -> Histogram>;

/// The values of one label. Once there are too many, every further value counts as the empty one.
pub struct Names {
    label: &'static str,
    count_max: usize,
    known: Mutex<BTreeMap<Arc<str>, Name>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    number: usize,
    label: &'static str,
    text: Arc<str>,
}

impl Names {
    pub fn new(label: &'static str, count_max: usize) -> Self {
        let rest = Name { number: 0, label, text: "".into() };
        Self { label, count_max, known: Mutex::new([(rest.text.clone(), rest)].into()) }
    }

    pub fn get(&self, text: &str) -> Name {
        let mut known = self.known.lock();
        match known.get(text) {
            Some(name) => name.clone(),
            None if known.len() > self.count_max => known[""].clone(),
            None => {
                let name = Name { number: known.len(), label: self.label, text: text.into() };
                known.entry(name.text.clone()).or_insert(name).clone()
            }
        }
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.number.hash(hasher);
    }
}

impl EncodeLabelSet for Name {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        [(self.label, &*self.text)].encode(encoder)
    }
}

/// A second label, by its name, with a variant of an enum as its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct By<T>(pub Name, pub &'static str, pub T);

impl<T: Hash> Hash for By<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.0, &self.2).hash(hasher);
    }
}

impl<T: Debug> EncodeLabelSet for By<T> {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        let Self(name, label, value) = self;
        [(name.label, &*name.text), (*label, &format!("{value:?}"))].encode(encoder)
    }
}

/// From a quarter of a millisecond to 17 minutes.
pub fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.00025, 4.0, 12))
}

pub fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(format!("outlast_{name}"), help, metric.clone());
    metric
}

pub struct Metrics {
    registry: Registry,
    namespaces: Names,
    runs_started: Family<Name, Counter>,
    runs_closed: Family<By<WorkflowExecutionStatus>, Counter>,
    history_events: Histograms<Name>,
    history_bytes: Histograms<Name>,
    attempts: Family<By<AttemptOutcome>, Counter>,
    task_waits: Histograms<By<TaskQueueType>>,
    task_failures: Family<By<WorkflowTaskFailedCause>, Counter>,
    task_timeouts: Family<Name, Counter>,
    sticky: Family<By<StickyOutcome>, Counter>,
    commit_seconds: Histogram,
    commit_writes: Histogram,
    commit_failures: Counter,
    timer_lag: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::default();
        let all = &mut registry;
        let events = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(10.0, 4.0, 7)));
        let bytes = Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(1024.0, 4.0, 9)));
        let waits = Histograms::new_with_constructor(seconds);
        let writes = exponential_buckets(1.0, 2.0, 11);
        Self {
            namespaces: Names::new("namespace", NAMESPACES_MAX),
            runs_started: register(all, "workflows_started", "Runs started", Family::default()),
            runs_closed: register(all, "workflows_closed", "Runs closed", Family::default()),
            history_events: register(all, "history_events", "Events of a run as it closed", events),
            history_bytes: register(all, "history_bytes", "Size of a run's history as it closed", bytes),
            attempts: register(all, "activity_attempts", "Attempts that ended", Family::default()),
            task_waits: register(all, "schedule_to_start_seconds", "A task's wait for a worker", waits),
            task_failures: register(all, "workflow_task_failures", "Failed tasks", Family::default()),
            task_timeouts: register(all, "workflow_task_timeouts", "Unanswered tasks", Family::default()),
            sticky: register(all, "sticky_tasks", "Tasks meant for one worker", Family::default()),
            commit_seconds: register(all, "commit_seconds", "Time of a transaction", seconds()),
            commit_writes: register(all, "commit_writes", "Steps in a transaction", Histogram::new(writes)),
            commit_failures: register(all, "commit_failures", "Steps not written", Counter::default()),
            timer_lag: register(all, "timer_lag_seconds", "How late a deadline was acted on", seconds()),
            registry,
        }
    }
}

impl Metrics {
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn namespace_label(&self, namespace: &str) -> Name {
        self.namespaces.get(namespace)
    }

    pub(crate) fn count_wake(&self, late_by: Duration) {
        self.timer_lag.observe(late_by.as_secs_f64());
    }

    pub(crate) fn count(&self, namespace: &str, metric_events: &[MetricEvent]) {
        let name = self.namespaces.get(namespace);
        for metric_event in metric_events {
            let name = name.clone();
            match *metric_event {
                MetricEvent::RunStarted => {
                    self.runs_started.get_or_create(&name).inc();
                }
                MetricEvent::RunClosed { status, events, bytes } => {
                    self.history_events.get_or_create(&name).observe(events as f64);
                    self.history_bytes.get_or_create(&name).observe(bytes as f64);
                    self.runs_closed.get_or_create(&By(name, "status", status)).inc();
                }
                MetricEvent::TaskStarted(kind, wait) => {
                    self.task_waits.get_or_create(&By(name, "kind", kind)).observe(wait.as_secs_f64())
                }
                MetricEvent::TaskFailed(cause) => {
                    self.task_failures.get_or_create(&By(name, "cause", cause)).inc();
                }
                MetricEvent::TaskTimedOut => {
                    self.task_timeouts.get_or_create(&name).inc();
                }
                MetricEvent::Sticky(outcome) => {
                    self.sticky.get_or_create(&By(name, "outcome", outcome)).inc();
                }
                MetricEvent::Attempt(outcome) => {
                    self.attempts.get_or_create(&By(name, "outcome", outcome)).inc();
                }
            }
        }
    }

    pub(crate) fn count_commit(&self, time: Duration, results: &[outlast_store::Result<()>]) {
        self.commit_seconds.observe(time.as_secs_f64());
        self.commit_writes.observe(results.len() as f64);
        self.commit_failures.inc_by(results.iter().filter(|result| result.is_err()).count() as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespaces_past_the_limit_share_one_series() {
        let (metrics, mut text) = (Metrics::default(), String::new());
        for number in 0..250 {
            metrics.count(&format!("\"{}\n", number % 125), &[MetricEvent::RunStarted]);
        }
        prometheus_client::encoding::text::encode(&mut text, &metrics.registry).unwrap();
        let series =
            Vec::from_iter(text.lines().filter_map(|it| it.strip_prefix("outlast_workflows_started_total")));
        assert_eq!(series.len(), NAMESPACES_MAX + 1);
        assert!(series.contains(&r#"{namespace="\"99\n"} 2"#) && series.contains(&r#"{namespace=""} 50"#));
    }
}
