//! A history in JSON, as the `temporal` CLI, the web UIs and the SDKs save it.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use outlast_core::{Error, Result};
use outlast_proto::api::HistoryEvent;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::json::{Draft, longhand};
use crate::descriptors::history_event;

#[derive(Deserialize)]
struct File<'a> {
    #[serde(borrow)]
    events: Vec<&'a RawValue>,
}

/// An error names the line.
pub fn read_history(text: &str) -> Result<Vec<HistoryEvent>> {
    let text = text.trim_start_matches('\u{feff}');
    let events = match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text),
        false => serde_json::from_str(text).map(|file: File| file.events),
    };
    let events: Vec<&RawValue> = events.map_err(|error| Error::Invalid(error.to_string()))?;
    // Otherwise a payload that has no metadata could not be told from a user's object.
    let is_encoded = text.contains("\"payloads\"") && text.contains(&BASE64.encode("json/plain"));
    let read = |json: &RawValue| {
        let mut draft = Draft::new(history_event()).with_payloads(if is_encoded { encoded } else { payload });
        draft.read(json.get().as_bytes())?;
        draft.finish()?.transcode_to().map_err(|error| Error::Invalid(error.to_string()))
    };
    let events = events.into_iter().zip(1..).map(|(json, number): (_, usize)| {
        read(json).map_err(|error: Error| {
            let line = 1 + text[..json.get().as_ptr().addr() - text.as_ptr().addr()].matches('\n').count();
            // The parser's own place counts from the start of the event.
            let cause = error.to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            Error::Invalid(format!("event {number}, which begins on line {line}: {cause}"))
        })
    });
    events.collect()
}

fn encoded(json: &RawValue) -> serde_json::Result<Value> {
    match serde_json::from_str(json.get())? {
        Value::Object(members) if members.keys().all(|name| name == "data") => Ok(members.into()),
        _ => payload(json),
    }
}

/// Temporal's web UI can save payloads as they are, decoded, or as nothing but their values.
fn payload(json: &RawValue) -> serde_json::Result<Value> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct Saved<'a> {
        metadata: BTreeMap<String, String>,
        #[serde(borrow)]
        data: Option<&'a RawValue>,
        external_payloads: Option<Value>,
    }
    let Ok(Saved { metadata, data, external_payloads }) = serde_json::from_str(json.get()) else {
        return longhand(json);
    };
    let is_json = match metadata.get("encoding").map(String::as_str) {
        Some("json/plain" | "json/protobuf") => true,
        Some(encoding) if encoding.starts_with("binary/") => false,
        _ => return Ok(json!({"metadata": metadata, "data": data, "externalPayloads": external_payloads})),
    };
    let metadata = BTreeMap::from_iter(metadata.iter().map(|(name, value)| (name, BASE64.encode(value))));
    let data = if is_json { json!(BASE64.encode(data.map_or("null", RawValue::get))) } else { json!(data) };
    Ok(json!({"metadata": metadata, "data": data}))
}
