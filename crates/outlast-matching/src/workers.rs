//! What workers have lately said of themselves. It is kept in memory only: their next heartbeats restore it.

use std::collections::BTreeMap;
use std::sync::Arc;

use outlast_core::search::{AttributeSchema, Filter, Value, VisibilityRecord};
use outlast_core::{Error, Limits, NamespaceKey, Result, Time, require, validate};
use outlast_proto::api::IndexedValueType::{Datetime, Keyword};
use outlast_proto::api::{ResourceExhaustedCause, WorkerHeartbeat, WorkerStatus};
use parking_lot::Mutex;
use prost::Message;

use crate::{DEPARTED_WORKER_MEMORY, POLLER_MEMORY, SWEEP_EVERY};

const HEARTBEAT_BYTES_MAX: usize = 64 << 10;
/// Allows for the memory around an entry, which tiny heartbeats would otherwise hide.
const ENTRY_BYTES: usize = 400;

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
    namespaces: BTreeMap<NamespaceKey, NamespaceWorkers>,
    swept_at: Time,
}

#[derive(Default)]
struct NamespaceWorkers {
    workers: BTreeMap<String, Arc<Worker>>,
    bytes: usize,
}

pub struct Worker {
    /// The record's summary is the encoded heartbeat.
    visibility: VisibilityRecord,
    heard_at: Time,
    /// The worker is remembered all the same, so that a heartbeat that was under way cannot bring it back.
    has_shut_down: bool,
}

impl Worker {
    fn new(heartbeat: &WorkerHeartbeat, heard_at: Time) -> Self {
        let time = |stated: Option<_>| stated.map_or(heard_at, Time::from);
        let mut visibility = VisibilityRecord::new(
            &heartbeat.worker_instance_key,
            time(heartbeat.start_time),
            None,
            heartbeat.encode_to_vec(),
        );
        visibility.add("HeartbeatTime", Value::Datetime(time(heartbeat.heartbeat_time)));
        let version = heartbeat.deployment_version.clone().unwrap_or_default();
        let keywords = [
            ("BuildId", version.build_id),
            ("DeploymentName", version.deployment_name),
            ("ExecutionStatus", format!("{:?}", heartbeat.status())),
            ("HostName", heartbeat.host_info.clone().unwrap_or_default().host_name),
            ("SdkName", heartbeat.sdk_name.clone()),
            ("SdkVersion", heartbeat.sdk_version.clone()),
            ("TaskQueue", heartbeat.task_queue.clone()),
            ("WorkerIdentity", heartbeat.worker_identity.clone()),
        ];
        for (name, text) in keywords.into_iter().filter(|(_, text)| !text.is_empty()) {
            visibility.add(name, Value::Keyword(text));
        }
        Self { visibility, heard_at, has_shut_down: heartbeat.status() == WorkerStatus::Shutdown }
    }

    pub fn heartbeat(&self) -> WorkerHeartbeat {
        WorkerHeartbeat::decode(self.visibility.summary.as_slice()).expect("the heartbeat was encoded here")
    }

    pub fn matches(&self, filter: &Filter) -> bool {
        filter.matches(self.visibility.attributes())
    }

    pub fn bytes(&self) -> usize {
        ENTRY_BYTES + self.visibility.encoded_len()
    }

    fn is_remembered(&self, now: Time) -> bool {
        let memory = if self.has_shut_down { DEPARTED_WORKER_MEMORY } else { POLLER_MEMORY };
        now - self.heard_at < memory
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
        heartbeat: &WorkerHeartbeat,
        now: Time,
    ) -> Result<()> {
        validate::name(limits, "worker_heartbeat.worker_instance_key", &heartbeat.worker_instance_key)?;
        let size = heartbeat.encoded_len();
        require!(
            size <= HEARTBEAT_BYTES_MAX,
            "worker_heartbeat has {size} bytes, where {HEARTBEAT_BYTES_MAX} are allowed"
        );
        let worker = Worker::new(heartbeat, now);
        let mut state = self.0.lock();
        state.sweep(now);
        let known = state.namespaces.entry(namespace).or_default();
        let earlier = known.workers.get(&heartbeat.worker_instance_key);
        if earlier.is_some_and(|earlier| earlier.has_shut_down) {
            return Ok(());
        }
        let bytes = known.bytes + worker.bytes() - earlier.map_or(0, |earlier| earlier.bytes());
        if bytes > limits.worker_heartbeats_bytes {
            let message = format!(
                "the namespace's worker heartbeats have reached the limit of {} bytes",
                limits.worker_heartbeats_bytes
            );
            return Err(Error::Exhausted(ResourceExhaustedCause::ConcurrentLimit, message));
        }
        known.workers.insert(heartbeat.worker_instance_key.clone(), worker.into());
        known.bytes = bytes;
        Ok(())
    }

    pub fn get(&self, namespace: NamespaceKey, key: &str, now: Time) -> Option<Arc<Worker>> {
        self.0
            .lock()
            .namespaces
            .get(&namespace)?
            .workers
            .get(key)
            .filter(|worker| worker.is_live(now))
            .cloned()
    }

    /// The live workers in order of key, from `from` on.
    pub fn list(&self, namespace: NamespaceKey, from: String, now: Time) -> Vec<Arc<Worker>> {
        let state = self.0.lock();
        let Some(known) = state.namespaces.get(&namespace) else { return Vec::new() };
        let workers = known.workers.range(from..).map(|(_, worker)| worker);
        workers.filter(|worker| worker.is_live(now)).cloned().collect()
    }
}

impl State {
    fn sweep(&mut self, now: Time) {
        if now - self.swept_at >= SWEEP_EVERY {
            self.swept_at = now;
            self.namespaces.retain(|_, known| {
                known.workers.retain(|_, worker| worker.is_remembered(now));
                known.bytes = known.workers.values().map(|worker| worker.bytes()).sum();
                !known.workers.is_empty()
            });
        }
    }
}
