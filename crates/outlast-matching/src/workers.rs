//! What workers have lately said of themselves. It is kept in memory only: their next heartbeats restore it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use outlast_core::search::{AttributeSchema, Filter, Value, VisibilityRecord};
use outlast_core::{Error, Limits, NamespaceKey, Result, Time, require, validate};
use outlast_proto::api::IndexedValueType::{Datetime, Keyword};
use outlast_proto::api::{ResourceExhaustedCause, WorkerHeartbeat, WorkerStatus};
use parking_lot::Mutex;
use prost::Message;

use crate::MEMORY;

const HEARTBEAT_BYTES_MAX: usize = 64 << 10;
/// Allows for the memory around an entry, which tiny heartbeats would otherwise hide.
const ENTRY_BYTES: usize = 400;
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// What queries about workers may say.
pub const WORKER_ATTRIBUTE_SCHEMA: AttributeSchema = AttributeSchema {
    has_search_attributes: false,
    synonyms: &[
        ("WorkerInstanceKey", "WorkflowId"),
        ("WorkerStatus", "ExecutionStatus"),
        ("Status", "ExecutionStatus"),
    ],
    attributes: &[
        ("BuildId", Keyword),
        ("DeploymentName", Keyword),
        ("HeartbeatTime", Datetime),
        ("HostName", Keyword),
        ("SdkName", Keyword),
        ("SdkVersion", Keyword),
        ("StartTime", Datetime),
        ("TaskQueue", Keyword),
        ("WorkerIdentity", Keyword),
    ],
    statuses: &["Running", "ShuttingDown", "Shutdown"],
};

#[derive(Default)]
pub struct Workers(Mutex<State>);

#[derive(Default)]
struct State {
    rosters: BTreeMap<NamespaceKey, Roster>,
    swept_at: Time,
}

#[derive(Default)]
struct Roster {
    workers: BTreeMap<String, Arc<Worker>>,
    bytes: usize,
}

pub struct Worker {
    /// Its summary is the heartbeat.
    visibility: VisibilityRecord,
    heard_at: Time,
    /// It is remembered all the same, so that a heartbeat that was under way cannot bring it back.
    has_shut_down: bool,
}

impl Worker {
    fn new(beat: &WorkerHeartbeat, heard_at: Time) -> Self {
        let time = |stated: Option<_>| stated.map_or(heard_at, Time::from);
        let mut visibility = VisibilityRecord::new(
            &beat.worker_instance_key,
            time(beat.start_time),
            None,
            beat.encode_to_vec(),
        );
        visibility.add("HeartbeatTime", Value::Datetime(time(beat.heartbeat_time)));
        let version = beat.deployment_version.clone().unwrap_or_default();
        let keywords = [
            ("BuildId", version.build_id),
            ("DeploymentName", version.deployment_name),
            ("ExecutionStatus", format!("{:?}", beat.status())),
            ("HostName", beat.host_info.clone().unwrap_or_default().host_name),
            ("SdkName", beat.sdk_name.clone()),
            ("SdkVersion", beat.sdk_version.clone()),
            ("TaskQueue", beat.task_queue.clone()),
            ("WorkerIdentity", beat.worker_identity.clone()),
        ];
        for (name, text) in keywords.into_iter().filter(|(_, text)| !text.is_empty()) {
            visibility.add(name, Value::Keyword(text));
        }
        Self { visibility, heard_at, has_shut_down: beat.status() == WorkerStatus::Shutdown }
    }

    pub fn heartbeat(&self) -> WorkerHeartbeat {
        WorkerHeartbeat::decode(self.visibility.summary.as_slice()).expect("it was encoded here")
    }

    pub fn matches(&self, filter: &Filter) -> bool {
        filter.matches(self.visibility.attributes())
    }

    pub fn bytes(&self) -> usize {
        ENTRY_BYTES + self.visibility.encoded_len()
    }

    fn is_remembered(&self, now: Time) -> bool {
        now - self.heard_at < if self.has_shut_down { SWEEP_EVERY } else { MEMORY }
    }

    fn is_live(&self, now: Time) -> bool {
        !self.has_shut_down && self.is_remembered(now)
    }
}

impl Workers {
    pub fn record(
        &self,
        limits: &Limits,
        namespace: NamespaceKey,
        beat: &WorkerHeartbeat,
        now: Time,
    ) -> Result<()> {
        validate::name(limits, "worker_heartbeat.worker_instance_key", &beat.worker_instance_key)?;
        let size = beat.encoded_len();
        require!(
            size <= HEARTBEAT_BYTES_MAX,
            "worker_heartbeat has {size} bytes, where {HEARTBEAT_BYTES_MAX} are allowed"
        );
        let (worker, mut state) = (Worker::new(beat, now), self.0.lock());
        state.sweep(now);
        let roster = state.rosters.entry(namespace).or_default();
        let earlier = roster.workers.get(&beat.worker_instance_key);
        if earlier.is_some_and(|earlier| earlier.has_shut_down) {
            return Ok(());
        }
        let bytes = roster.bytes + worker.bytes() - earlier.map_or(0, |earlier| earlier.bytes());
        if bytes > limits.worker_heartbeats_bytes {
            let message = format!(
                "the namespace's worker heartbeats have reached the limit of {} bytes",
                limits.worker_heartbeats_bytes
            );
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        roster.workers.insert(beat.worker_instance_key.clone(), worker.into());
        roster.bytes = bytes;
        Ok(())
    }

    pub fn get(&self, namespace: NamespaceKey, key: &str, now: Time) -> Option<Arc<Worker>> {
        self.0.lock().rosters.get(&namespace)?.workers.get(key).filter(|worker| worker.is_live(now)).cloned()
    }

    /// In order of key, from `from` on.
    pub fn list(&self, namespace: NamespaceKey, from: String, now: Time) -> Vec<Arc<Worker>> {
        let state = self.0.lock();
        let workers = state.rosters.get(&namespace).map(|roster| roster.workers.range(from..));
        workers
            .into_iter()
            .flatten()
            .map(|(_, worker)| worker)
            .filter(|it| it.is_live(now))
            .cloned()
            .collect()
    }
}

impl State {
    fn sweep(&mut self, now: Time) {
        if now - self.swept_at >= SWEEP_EVERY {
            self.swept_at = now;
            self.rosters.retain(|_, roster| {
                roster.workers.retain(|_, worker| worker.is_remembered(now));
                roster.bytes = roster.workers.values().map(|worker| worker.bytes()).sum();
                !roster.workers.is_empty()
            });
        }
    }
}
