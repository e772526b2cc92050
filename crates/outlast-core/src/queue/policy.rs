//! What operators have set for a task queue: rate limits, concurrency caps and fairness weights.

use std::collections::BTreeMap;

use outlast_proto::api::update_task_queue_config_request::RateLimitUpdate;
use outlast_proto::api::*;
use prost::Message;

use super::{Policy, QueueId, WHOLE_QUEUE};
use crate::namespace::Namespace;
use crate::{Context, Result, require, validate};

/// A namespace's policies are stored and cached as one value.
const POLICIES_BYTES_MAX: usize = 1 << 20;

impl Policy {
    /// The most permits that a key, or the whole queue, may hold.
    pub fn cap(&self, scope: &str) -> Option<u32> {
        if scope == WHOLE_QUEUE {
            let limit = self.config.queue_concurrency_limit.as_ref()?.concurrency_limit?;
            return limit.concurrent_tasks.try_into().ok();
        }
        self.caps.get(scope).copied().or(self.default_cap)
    }

    pub fn has_caps(&self) -> bool {
        self.cap(WHOLE_QUEUE).or(self.default_cap).is_some() || !self.caps.is_empty()
    }

    /// Whether it has any cap or rate limit.
    pub fn has_limits(&self) -> bool {
        self.has_caps() || self.rate().is_some() || self.key_rate(&Priority::default()).is_some()
    }

    pub fn weight(&self, priority: &Priority) -> f64 {
        let set = self.config.fairness_weight_overrides.get(&priority.fairness_key);
        let weight = *set.unwrap_or(&priority.fairness_weight);
        if weight == 0.0 { 1.0 } else { f64::from(weight).clamp(0.001, 1000.0) }
    }

    /// Tasks a second.
    pub fn rate(&self) -> Option<f64> {
        Some(self.config.queue_rate_limit.as_ref()?.rate_limit?.requests_per_second.into())
    }

    pub fn key_rate(&self, priority: &Priority) -> Option<f64> {
        let limit = self.config.fairness_keys_rate_limit_default.as_ref()?.rate_limit?;
        Some(f64::from(limit.requests_per_second) * self.weight(priority))
    }

    /// An empty key sets the default.
    pub fn set_cap(&mut self, key: &str, cap: Option<u32>) {
        if key.is_empty() {
            self.default_cap = cap;
        } else if let Some(cap) = cap {
            self.caps.insert(key.to_owned(), cap);
        } else {
            self.caps.remove(key);
        }
    }

    pub fn configure(&mut self, cx: &Context, request: UpdateTaskQueueConfigRequest) -> Result<()> {
        validate::length(&cx.limits, "identity", &request.identity)?;
        let is_for_workflows = self.kind() == TaskQueueType::Workflow;
        let metadata_for = |field: &str, is_set: bool, reason: String| -> Result<_> {
            // Most workflow tasks go by sticky queues, which such a limit would miss.
            require!(!(is_set && is_for_workflows), "{field} is not allowed on a workflow task queue");
            validate::length(&cx.limits, &format!("{field}.reason"), &reason)?;
            let update_identity = request.identity.clone();
            let update_time = cx.now.wire();
            Ok(Some(ConfigMetadata { reason, update_identity, update_time }))
        };
        let TaskQueueConfig { queue_rate_limit, fairness_keys_rate_limit_default: key_rate_limit, .. } =
            &mut self.config;
        for (field, update, config) in [
            ("update_queue_rate_limit", request.update_queue_rate_limit, queue_rate_limit),
            (
                "update_fairness_key_rate_limit_default",
                request.update_fairness_key_rate_limit_default,
                key_rate_limit,
            ),
        ] {
            let Some(RateLimitUpdate { rate_limit, reason }) = update else { continue };
            let rate = rate_limit.unwrap_or_default().requests_per_second;
            require!(rate >= 0.0 && rate.is_finite(), "{field} is negative or not a number");
            *config = Some(RateLimitConfig {
                rate_limit,
                metadata: metadata_for(field, rate_limit.is_some(), reason)?,
            });
        }
        if let Some(update) = request.update_queue_concurrency_limit {
            let field = "update_queue_concurrency_limit";
            let concurrency_limit = update.concurrency_limit;
            require!(concurrency_limit.unwrap_or_default().concurrent_tasks >= 0, "{field} is negative");
            let metadata = metadata_for(field, concurrency_limit.is_some(), update.reason)?;
            self.config.queue_concurrency_limit =
                Some(ConcurrencyLimitConfig { concurrency_limit, metadata });
        }
        self.override_weights(
            BTreeMap::from_iter(request.set_fairness_weight_overrides),
            &request.unset_fairness_weight_overrides,
        )
    }

    fn override_weights(&mut self, set: BTreeMap<String, f32>, unset: &[String]) -> Result<()> {
        for key in set.keys().chain(unset) {
            require!(!key.is_empty(), "a fairness weight override has an empty key");
            validate::fairness_key("the key of a fairness weight override", key)?;
        }
        for key in unset {
            require!(!set.contains_key(key), "the fairness weight of {key:?} is both set and unset");
            self.config.fairness_weight_overrides.remove(key);
        }
        for (key, weight) in set {
            require!(weight > 0.0 && weight.is_finite(), "the fairness weight of {key:?} must be above zero");
            self.config.fairness_weight_overrides.insert(key, weight);
        }
        Ok(())
    }

    /// The records of who removed a limit are not worth keeping on their own.
    fn is_blank(&self) -> bool {
        !self.has_limits() && self.config.fairness_weight_overrides.is_empty()
    }
}

impl Namespace {
    pub fn policy(&self, queue: &QueueId) -> Policy {
        let found =
            self.policies.iter().find(|policy| policy.kind() == queue.kind && policy.name == queue.name);
        let blank = || Policy { kind: queue.kind.into(), name: queue.name.clone(), ..Policy::default() };
        found.cloned().unwrap_or_else(blank)
    }

    pub fn set_policy(&mut self, policy: Policy) -> Result<()> {
        self.policies.retain(|other| other.kind != policy.kind || other.name != policy.name);
        if !policy.is_blank() {
            self.policies.push(policy);
        }
        let bytes: usize = self.policies.iter().map(Message::encoded_len).sum();
        require!(
            bytes <= POLICIES_BYTES_MAX,
            "the namespace's task queue settings would take {bytes} bytes, where {POLICIES_BYTES_MAX} are allowed"
        );
        Ok(())
    }
}
