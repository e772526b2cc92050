//! A history in JSON, as the `temporal` CLI, the web UIs and the SDKs save it.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use outlast_core::{Error, Result, require};
use outlast_proto::api::{EventType, HistoryEvent};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::json::{Draft, Unknown, longhand};
use crate::descriptors::history_event;

/// A history, or an answer of the HTTP API that holds one.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File<'a> {
    #[serde(borrow)]
    events: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    history: Option<Box<File<'a>>>,
    #[serde(alias = "next_page_token")]
    next_page_token: Option<String>,
}

fn event_texts(text: &str) -> Result<Vec<&RawValue>> {
    let invalid = |error: serde_json::Error| Error::Invalid(error.to_string());
    if text.trim_start().starts_with('[') {
        return serde_json::from_str(text).map_err(invalid);
    }
    let File { events, history, next_page_token } = serde_json::from_str(text).map_err(invalid)?;
    require!(
        next_page_token.is_none_or(|token| token.is_empty()),
        "it has a nextPageToken, so it is only one page of a history; save the whole with `temporal workflow show`"
    );
    events.or_else(|| history?.events).ok_or_else(|| Error::invalid("it has no `events` or `history.events`"))
}

/// Gives the events, and the names of the retired or newer fields and enum values that they leave out.
/// An error names the line.
pub fn read_history(text: &str) -> Result<(Vec<HistoryEvent>, BTreeSet<String>)> {
    let events = event_texts(text)?;
    let unknown = Unknown::default();
    // Otherwise a payload that has no metadata could not be told from a user's object.
    let is_encoded = text.contains("\"payloads\"") && text.contains(&BASE64.encode("json/plain"));
    let read = |json: &RawValue| {
        let draft = Draft::new(history_event()).with_payloads(if is_encoded { encoded } else { payload });
        let mut draft = draft.skipping(&unknown);
        draft.read(json.get().as_bytes())?;
        let mut event: HistoryEvent =
            draft.finish()?.transcode_to().map_err(|error| Error::Invalid(error.to_string()))?;
        if event.event_type() == EventType::Unspecified {
            require!(
                event.worker_may_ignore,
                "eventType is missing or unknown, and workers may not ignore the event"
            );
            event.attributes = None;
        }
        Ok(event)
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
    Ok((events.collect::<Result<_>>()?, unknown.take()))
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
