//! Hides the secrets of completion callbacks from callers that may only read.
//!
//! A callback's headers, path and query are its credentials: with them, anyone could end the operation behind it.
//! Callbacks are found by their type, so a new place for one in the API needs no change here.

use std::collections::BTreeSet;

use bytes::Bytes;
use outlast_core::access::{MASK, mask_callback_url};
use outlast_core::nexus::OPERATION_TOKEN;
use outlast_core::{Error, Result};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, ReflectMessage, Value};

const CALLBACK: &str = "temporal.api.common.v1.Callback.Nexus";

/// Whether a message of this type can hold a callback, at any depth.
pub fn can_be_in(kind: &MessageDescriptor) -> bool {
    let mut seen = BTreeSet::new();
    let mut unvisited = vec![kind.clone()];
    while let Some(kind) = unvisited.pop() {
        if seen.insert(kind.full_name().to_owned()) {
            unvisited.extend(kind.fields().filter_map(|field| field.kind().as_message().cloned()));
        }
    }
    seen.contains(CALLBACK)
}

pub fn mask(kind: &MessageDescriptor, response: Bytes) -> Result<Bytes> {
    let message = DynamicMessage::decode(kind.clone(), response.clone()).map_err(Error::damaged)?;
    let mut message = Value::Message(message);
    let mut count = 0;
    mask_within(&mut message, &mut count);
    match message {
        Value::Message(message) if count > 0 => Ok(message.encode_to_vec().into()),
        _ => Ok(response),
    }
}

/// Adds the callbacks that it finds to `count`.
fn mask_within(value: &mut Value, count: &mut usize) {
    match value {
        Value::Message(callback) if callback.descriptor().full_name() == CALLBACK => {
            mask_callback(callback);
            *count += 1;
        }
        Value::Message(message) => message.fields_mut().for_each(|(_, field)| mask_within(field, count)),
        Value::List(items) => items.iter_mut().for_each(|item| mask_within(item, count)),
        Value::Map(entries) => entries.values_mut().for_each(|entry| mask_within(entry, count)),
        _ => {}
    }
}

fn mask_callback(callback: &mut DynamicMessage) {
    if let Some(Value::String(url)) = callback.get_field_by_name_mut("url") {
        *url = mask_callback_url(url);
    }
    if let Some(Value::Map(headers)) = callback.get_field_by_name_mut("header") {
        for (name, value) in headers {
            // The operation token only names the operation, and its caller's history shows it too.
            if name.as_str() != Some(OPERATION_TOKEN) {
                *value = Value::String(MASK.to_owned());
            }
        }
    }
}
