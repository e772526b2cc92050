//! Any message of the API, field by field, with its payloads and failures.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{Markup, html};
use outlast_proto::api::{self, Failure, Payload, Payloads, WorkflowExecution};
use prost::Name;
use prost_reflect::{
    DescriptorPool, DeserializeOptions, DynamicMessage, FieldDescriptor, Kind, ReflectMessage, Value,
};

use super::Visit;
use super::parts::text;
use super::visit::link;
use crate::words::{Moment, as_words, causes, duration_text, from_wire, size, type_and_message, visible};

static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(outlast_proto::DESCRIPTORS).expect("the API's descriptors are valid")
});

/// These fields repeat what the page shows anyway, or mean nothing to people.
const HIDDEN_FIELDS: [&str; 8] = [
    "event_id",
    "event_time",
    "event_type",
    "task_id",
    "namespace_id",
    "parent_workflow_namespace_id",
    "timezone_data",
    "metering_metadata",
];

pub fn reflect<M: Name>(message: &M) -> DynamicMessage {
    let mut reflected =
        DynamicMessage::new(POOL.get_message_by_name(&M::full_name()).expect("it is of the API"));
    reflected.transcode_from(message).expect("it was decoded once already");
    reflected
}

/// Reads what a codec server gives.
pub fn payloads_in(json: &str) -> Result<Payloads, serde_json::Error> {
    let kind = reflect(&Payloads::default()).descriptor();
    let mut json = serde_json::Deserializer::from_str(json);
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    DynamicMessage::deserialize_with_options(kind, &mut json, &options)?
        .transcode_to()
        .map_err(serde::de::Error::custom)
}

pub fn of(visit: &Visit, message: &impl Name) -> Markup {
    html! { dl.fields { (rows(visit, &visit.client.namespace, &reflect(message))) } }
}

fn rows(visit: &Visit, namespace: &str, message: &DynamicMessage) -> Markup {
    let mut named = message.fields().filter(|(field, _)| field.name().ends_with("namespace"));
    let namespace = named.find_map(|(_, value)| value.as_str()).unwrap_or(namespace);
    html! {
        @for (field, value) in message.fields().filter(|(field, _)| !HIDDEN_FIELDS.contains(&field.name())) {
            @match value.as_message() {
                Some(inner) if inner.fields().next().is_none() => {}
                Some(inner) if field.name().ends_with("_event_attributes") => (rows(visit, namespace, inner)),
                _ => { dt { (as_words(field.name())) } dd { (field_value(visit, namespace, &field, value)) } }
            }
        }
    }
}

fn field_value(visit: &Visit, namespace: &str, field: &FieldDescriptor, value: &Value) -> Markup {
    match (value, field.kind()) {
        (Value::Message(message), _) => nested(visit, namespace, message).unwrap_or_else(|| {
            html! { dl.fields { (rows(visit, namespace, message)) } }
        }),
        (Value::List(items), _) => {
            html! { @for item in items { div { (field_value(visit, namespace, field, item)) } } }
        }
        (Value::Map(entries), _) => {
            let mut entries = Vec::from_iter(entries);
            entries.sort_by_key(|(key, _)| *key);
            html! { dl.fields { @for (key, value) in entries {
                dt { (text(key.as_str().unwrap_or_default())) } dd { (field_value(visit, namespace, field, value)) }
            } } }
        }
        (Value::EnumNumber(number), Kind::Enum(kind)) => {
            let name = kind.get_value(*number).map_or(number.to_string(), |it| it.name().to_lowercase());
            let prefix = as_words(kind.name()).to_lowercase().replace(' ', "_") + "_";
            html! { (as_words(name.trim_start_matches(&prefix))) }
        }
        (Value::String(string), _) => text(string),
        (Value::Bytes(bytes), _) => html! { (BASE64_STANDARD.encode(bytes)) },
        _ => html! { (value.to_string()) },
    }
}

/// The messages that have a form of their own.
fn nested(visit: &Visit, namespace: &str, message: &DynamicMessage) -> Option<Markup> {
    let field = |name| message.get_field_by_name(name);
    Some(match message.descriptor().name() {
        "Payload" => payload(visit, namespace, &message.transcode_to().ok()?),
        "Payloads" => payloads(visit, namespace, message.transcode_to().ok().as_ref()),
        "Failure" => failure(visit, namespace, &message.transcode_to().ok()?),
        "Duration" => html! { (duration_text(from_wire(message.transcode_to::<api::Duration>().ok()))) },
        "Timestamp" => html! { (Moment::of(message.transcode_to().ok())) },
        "ActivityType" | "WorkflowType" | "TaskQueue" => text(field("name")?.as_str()?),
        "Memo" | "Header" | "SearchAttributes" => {
            let (map, entries) = message.fields().next()?;
            field_value(visit, namespace, &map, entries)
        }
        "WorkflowExecution" => {
            let WorkflowExecution { workflow_id, run_id } = message.transcode_to().ok()?;
            html! {
                a href=(link(namespace, "workflow", &[("id", &workflow_id), ("run", &run_id)])) {
                    (text(&workflow_id))
                }
            }
        }
        _ => return None,
    })
}

pub fn payloads(visit: &Visit, namespace: &str, all: Option<&Payloads>) -> Markup {
    let all = all.map_or(&[][..], |all| &all.payloads);
    html! {
        @for each in all { (payload(visit, namespace, each)) }
        @if all.is_empty() { p.faint { "None" } }
    }
}

/// The script lays JSON out, and sends what is encoded to the codec server.
pub fn payload(visit: &Visit, namespace: &str, payload: &Payload) -> Markup {
    let encoding = String::from_utf8_lossy(payload.metadata.get("encoding").map_or(&[][..], Vec::as_slice));
    let is_plain = matches!(&*encoding, "json/plain" | "binary/null");
    let encoded = visit
        .site
        .codec
        .as_ref()
        .filter(|_| !is_plain)
        .and_then(|_| serde_json::to_string(&reflect(payload)).ok());
    let json = str::from_utf8(&payload.data).ok().filter(|_| encoding.starts_with("json/"));
    html! {
        pre.payload tabindex="0" data-namespace=[encoded.as_ref().map(|_| namespace)] data-encoded=[encoded] {
            @match json {
                Some(json) => code { (json) },
                None if encoding == "binary/null" => code { "null" },
                None => {
                    small { (visible(&encoding)) ", " (size(payload.data.len() as i64)) ", in Base64" }
                    samp { (BASE64_STANDARD.encode(&payload.data)) }
                }
            }
        }
    }
}

pub fn failure(visit: &Visit, namespace: &str, failure: &Failure) -> Markup {
    let lines =
        |text: &str| Vec::from_iter(text.lines().map(|line| visible(&line.replace('\t', "    ")))).join("\n");
    html! {
        .failure { @for (depth, cause) in causes(failure).enumerate() {
            p { @if depth > 0 { span.faint { "Caused by " } } (lines(&type_and_message(cause))) }
            @if let Some(encoded) = &cause.encoded_attributes { (payload(visit, namespace, encoded)) }
            @if let Some(api::FailureInfo::ApplicationFailureInfo(info)) = &cause.failure_info {
                @for detail in info.details.iter().flat_map(|all| &all.payloads) {
                    (payload(visit, namespace, detail))
                }
            }
            @if !cause.stack_trace.is_empty() {
                details { summary { "Stack trace" } pre tabindex="0" { (lines(&cause.stack_trace)) } }
            }
        } }
    }
}
