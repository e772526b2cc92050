//! Temporal's failures as the JSON of the Nexus protocol, and back.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use outlast_core::nexus::{failure_with, handler_failure};
use outlast_core::search::json_payload;
use outlast_proto::api::{NexusHandlerErrorRetryBehavior as Retry, *};
use prost::Name;
use prost_reflect::{DeserializeOptions, DynamicMessage};
use serde_json::{Value, json};

use crate::descriptors::API;

const TEMPORAL_FAILURE: &str = "temporal.api.failure.v1.Failure";
pub const HANDLER_ERROR: &str = "nexus.HandlerError";
const OPERATION_ERROR: &str = "nexus.OperationError";

fn write<M: Name>(message: &M) -> Option<Value> {
    let described =
        DynamicMessage::decode(API.get_message_by_name(&M::full_name())?, &*message.encode_to_vec());
    serde_json::to_value(described.ok()?).ok()
}

fn read<M: Name + Default>(json: &Value) -> Option<M> {
    let (kind, options) = (API.get_message_by_name(&M::full_name())?, DeserializeOptions::new());
    let described = DynamicMessage::deserialize_with_options(kind, json, &options.deny_unknown_fields(false));
    described.ok()?.transcode_to().ok()
}

pub fn retry_behavior(may_retry: Option<bool>) -> Retry {
    match may_retry {
        None => Retry::Unspecified,
        Some(true) => Retry::Retryable,
        Some(false) => Retry::NonRetryable,
    }
}

pub fn to_json(mut failure: Failure) -> Value {
    let message = std::mem::take(&mut failure.message);
    let stack = std::mem::take(&mut failure.stack_trace);
    let cause = failure.cause.take().map(|cause| to_json(*cause));
    let (kind, details) = match &failure.failure_info {
        Some(FailureInfo::NexusHandlerFailureInfo(info)) => {
            let said = Some(info.retry_behavior()).filter(|said| *said != Retry::Unspecified);
            let encoded = failure.encoded_attributes.as_ref().and_then(write);
            let details = json!({
                "type": info.r#type,
                "retryableOverride": said.map(|said| said == Retry::Retryable),
                "encodedAttributes": encoded.map(|json| BASE64_URL_SAFE_NO_PAD.encode(json.to_string())),
            });
            (HANDLER_ERROR, Some(details))
        }
        _ => (TEMPORAL_FAILURE, write(&failure)),
    };
    json!({"message": message, "stackTrace": stack, "metadata": {"type": kind}, "details": details, "cause": cause})
}

pub fn from_json(json: &Value) -> Failure {
    let (metadata, details, cause) = (&json["metadata"], &json["details"], &json["cause"]);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let application = |info| failure_with("", FailureInfo::ApplicationFailureInfo(info));
    let mut failure = match metadata["type"].as_str() {
        Some(TEMPORAL_FAILURE) if let Some(failure) = read::<Failure>(details) => failure,
        Some(OPERATION_ERROR) if metadata["unwrap-error"] == "true" && cause.is_object() => {
            return from_json(cause);
        }
        Some(OPERATION_ERROR) if details["state"] == "canceled" => {
            failure_with("", FailureInfo::CanceledFailureInfo(Default::default()))
        }
        Some(OPERATION_ERROR) => application(ApplicationFailureInfo {
            r#type: "OperationError".into(),
            non_retryable: true,
            ..Default::default()
        }),
        Some(HANDLER_ERROR) => {
            let encoded = BASE64_URL_SAFE_NO_PAD.decode(text(&details["encodedAttributes"])).ok();
            let encoded_attributes =
                encoded.and_then(|json| read(&serde_json::from_slice::<Value>(&json).ok()?));
            let retry = retry_behavior(details["retryableOverride"].as_bool());
            Failure { encoded_attributes, ..handler_failure(&text(&details["type"]), retry, "") }
        }
        _ if metadata.is_null() && details.is_null() => Failure::default(),
        _ => {
            let payloads = vec![json_payload(&json!({"metadata": metadata, "details": details}))];
            application(ApplicationFailureInfo {
                r#type: "NexusFailure".into(),
                details: Some(Payloads { payloads }),
                ..Default::default()
            })
        }
    };
    failure.message = text(&json["message"]);
    failure.stack_trace = text(&json["stackTrace"]);
    if cause.is_object() {
        failure.cause = Some(from_json(cause).into());
    }
    failure
}

/// Older SDKs send the protocol's failure as a message.
pub fn from_message(failure: nexus::Failure) -> Failure {
    fn as_json(failure: nexus::Failure) -> Value {
        json!({
            "message": failure.message,
            "stackTrace": failure.stack_trace,
            "metadata": Some(BTreeMap::from_iter(failure.metadata)).filter(|all| !all.is_empty()),
            "details": serde_json::from_slice::<Value>(&failure.details).ok(),
            "cause": failure.cause.map(|cause| as_json(*cause)),
        })
    }
    from_json(&as_json(failure))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_of_failures_survives_its_json() {
        let payload = json_payload(&json!({"card": 7}));
        let details = Some(Payloads { payloads: vec![payload.clone()] });
        let info = ApplicationFailureInfo { r#type: "Declined".into(), details, ..Default::default() };
        let cause = failure_with("no funds", FailureInfo::ApplicationFailureInfo(info));
        let failure = Failure {
            cause: Some(Failure { stack_trace: "at line 3".into(), ..cause }.into()),
            encoded_attributes: Some(payload),
            ..handler_failure("INTERNAL", Retry::NonRetryable, "gave up")
        };
        assert_eq!(from_json(&to_json(failure.clone())), failure);
    }
}
