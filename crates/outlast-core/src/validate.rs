//! Checks on single fields. Every error names its field.

use std::time::Duration;

use outlast_proto::api::{self, Failure, Link, Priority, TaskQueue, TaskQueueKind, UserMetadata};
use prost::Message;

use crate::{Context, Limits, Result, require, span};

/// Ten thousand years, the range of a protobuf duration.
pub const DURATION_MAX: Duration = Duration::from_secs(315_576_000_000);

pub(crate) const RESERVED_QUEUES: &str = "/_sys/";

/// Protobuf parsers stop at 100 levels, and an event and the messages around it add some.
const CAUSES_MAX: usize = 80;

/// An id or name that must be there.
pub fn name(limits: &Limits, field: &str, value: &str) -> Result<()> {
    require!(!value.is_empty(), "{field} is not set");
    length(limits, field, value)
}

pub fn length(limits: &Limits, field: &str, value: &str) -> Result<()> {
    let bytes = value.len();
    let limit = limits.id_bytes;
    require!(bytes <= limit, "{field} length exceeds limit: {bytes} bytes, where {limit} are allowed");
    Ok(())
}

/// A run id, which may be left out. Tools wait for the first two words to learn that a namespace is ready.
pub fn run_id(field: &str, value: &str) -> Result<()> {
    uuid(field, value).map_err(|cause| crate::Error::Invalid(format!("Invalid RunId. {cause}")))
}

/// A UUID, which may be left out.
pub fn uuid(field: &str, value: &str) -> Result<()> {
    require!(value.is_empty() || uuid::Uuid::try_parse(value).is_ok(), "{field} is not a UUID");
    Ok(())
}

pub fn duration(field: &str, value: Option<api::Duration>) -> Result<Duration> {
    let api::Duration { seconds, nanos } = value.unwrap_or_default();
    require!(seconds >= 0 && nanos >= 0, "{field} is negative");
    require!(nanos < 1_000_000_000, "{field} has more than a second in its nanos");
    require!(span(value) <= DURATION_MAX, "{field} is longer than 10,000 years");
    Ok(span(value))
}

pub fn known<E: TryFrom<i32>>(field: &str, value: i32) -> Result<E> {
    E::try_from(value).map_err(|_| crate::Error::Invalid(format!("{field} has the unknown value {value}")))
}

pub fn queue_name(limits: &Limits, field: &str, value: &str) -> Result<()> {
    require!(
        !value.starts_with(RESERVED_QUEUES),
        "{field} starts with the reserved prefix {RESERVED_QUEUES}"
    );
    name(limits, field, value)
}

/// A normal queue, for work to be sent to.
pub fn task_queue(limits: &Limits, queue: &mut Option<TaskQueue>) -> Result<()> {
    let queue = queue.get_or_insert_default();
    queue_name(limits, "task_queue.name", &queue.name)?;
    queue.set_kind(TaskQueueKind::Normal);
    Ok(())
}

pub fn payload(cx: &Context, field: &str, value: Option<&impl Message>) -> Result<()> {
    let bytes = value.map_or(0, Message::encoded_len);
    let limit = cx.limits.payload_bytes;
    payload_size(&cx.limits, field, bytes)?;
    if bytes > cx.limits.payload_bytes_warn {
        cx.warn(format!("{field} is large: {bytes} bytes, where {limit} are allowed"));
    }
    Ok(())
}

pub fn payload_size(limits: &Limits, field: &str, bytes: usize) -> Result<()> {
    let limit = limits.payload_bytes;
    require!(bytes <= limit, "{field} exceeds size limit: {bytes} bytes, where {limit} are allowed");
    Ok(())
}

pub fn memo_size(limits: &Limits, bytes: usize) -> Result<()> {
    let limit = limits.memo_bytes;
    require!(bytes <= limit, "memo exceeds size limit: {bytes} bytes, where {limit} are allowed");
    Ok(())
}

/// Drops the causes that are too deep to be read back. To refuse the failure would lose the outcome itself.
pub fn trim_causes(mut failure: Option<&mut Failure>) {
    for _ in 1..CAUSES_MAX {
        let Some(outer) = failure else { return };
        failure = outer.cause.as_deref_mut();
    }
    if let Some(deepest) = failure {
        deepest.cause = None;
    }
}

pub fn priority(priority: Option<&Priority>) -> Result<()> {
    let Some(priority) = priority else { return Ok(()) };
    require!(priority.priority_key >= 0, "priority.priority_key is negative");
    fairness_key("priority.fairness_key", &priority.fairness_key)?;
    let weight = priority.fairness_weight;
    require!(weight >= 0.0 && weight.is_finite(), "priority.fairness_weight is negative or not a number");
    Ok(())
}

pub fn fairness_key(field: &str, key: &str) -> Result<()> {
    require!(key.len() <= 64, "{field} is longer than 64 bytes");
    Ok(())
}

pub fn links(links: &[Link]) -> Result<()> {
    require!(links.len() <= 10, "links has {} entries, where 10 are allowed", links.len());
    require!(links.iter().all(|link| link.variant.is_some()), "links has an empty entry");
    require!(links.iter().all(|link| link.encoded_len() <= 4000), "links has an entry over 4,000 bytes");
    Ok(())
}

pub fn user_metadata(metadata: Option<&UserMetadata>) -> Result<()> {
    let Some(UserMetadata { summary, details }) = metadata else { return Ok(()) };
    let bytes = |payload: &Option<api::Payload>| payload.as_ref().map_or(0, Message::encoded_len);
    require!(bytes(summary) <= 4000, "user_metadata.summary exceeds size limit of 4,000 bytes");
    require!(bytes(details) <= 20_000, "user_metadata.details exceeds size limit of 20,000 bytes");
    Ok(())
}
