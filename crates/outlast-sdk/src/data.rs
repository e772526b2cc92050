//! Turns values and errors into the payloads that every SDK reads, and back.

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::de::value::SeqDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{Failure, FailureInfo, Payload, Payloads};
use crate::codec::Codec;
use crate::{Error, Result};

/// Anything that can be an input, a result or a message. It travels as JSON.
pub trait Data: Serialize + DeserializeOwned + 'static {}

impl<T: Serialize + DeserializeOwned + 'static> Data for T {}

/// Bytes that travel as they are, like Python's `bytes` or Go's `[]byte`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Binary(pub Vec<u8>);

/// Makes a payload in two stages, serializing and then the codec, and reads one by undoing them.
#[derive(Clone, Default)]
pub(crate) struct Converter {
    pub codec: Option<Arc<dyn Codec>>,
}

impl Converter {
    pub fn encode<T: Data>(&self, value: &T) -> Result<Option<Payloads>> {
        Ok(Some(Payloads { payloads: vec![self.payload(value)?] }))
    }

    /// `()` is no argument at all, so that it suits another language's function of no parameters.
    pub fn arguments<T: Data>(&self, value: &T) -> Result<Option<Payloads>> {
        if TypeId::of::<T>() == TypeId::of::<()>() { Ok(None) } else { self.encode(value) }
    }

    pub fn payload<T: Data>(&self, value: &T) -> Result<Payload> {
        self.apply_codec(plain(value)?)
    }

    pub fn decode<T: Data>(&self, payloads: Option<Payloads>) -> Result<T> {
        parse(&self.undo_codec_on_all(payloads)?)
    }

    pub fn decode_first<T: Data>(&self, payloads: Option<Payloads>) -> Result<Option<T>> {
        self.decode_one(payloads.and_then(|all| all.payloads.into_iter().next()))
    }

    pub fn decode_one<T: Data>(&self, payload: Option<Payload>) -> Result<Option<T>> {
        payload.map(|payload| parse(&[self.undo_codec(payload)?])).transpose()
    }

    /// The first half of `decode`, for callers that must tell a missing key from a malformed value.
    pub fn undo_codec_on_all(&self, payloads: Option<Payloads>) -> Result<Vec<Payload>> {
        payloads.unwrap_or_default().payloads.into_iter().map(|payload| self.undo_codec(payload)).collect()
    }

    /// With a codec, messages are encoded too, since they often quote data.
    pub fn encode_error(&self, error: Error) -> Failure {
        let mut failure = *error.failure;
        if self.codec.is_none() {
            return failure;
        }
        match each_cause(&mut failure, |cause| self.encode_cause(cause)) {
            Ok(()) => failure,
            Err(problem) => *Error::new(format!("the codec could not encode an error: {problem}")).failure,
        }
    }

    fn encode_cause(&self, failure: &mut Failure) -> Result<()> {
        let text = json!({ "message": failure.message, "stack_trace": failure.stack_trace });
        failure.encoded_attributes = Some(self.payload(&text)?);
        failure.message = "Encoded failure".into();
        failure.stack_trace.clear();
        map_details(failure, |payload| self.apply_codec(payload))
    }

    pub fn decode_error(&self, failure: Option<Failure>) -> Result<Error> {
        let mut failure = failure.unwrap_or_default();
        each_cause(&mut failure, |failure| {
            if let Some(attributes) = failure.encoded_attributes.take() {
                let text: Value = parse(&[self.undo_codec(attributes)?])?;
                failure.message = text["message"].as_str().unwrap_or(&failure.message).into();
                failure.stack_trace = text["stack_trace"].as_str().unwrap_or_default().into();
            }
            map_details(failure, |payload| self.undo_codec(payload))
        })?;
        Ok(Error::from_failure(failure))
    }

    /// For callers to whom an unreadable error is just another error.
    pub fn error(&self, failure: Option<Failure>) -> Error {
        self.decode_error(failure).unwrap_or_else(|problem| problem)
    }

    pub fn apply_codec(&self, payload: Payload) -> Result<Payload> {
        match &self.codec {
            Some(codec) => codec.encode(payload),
            None => Ok(payload),
        }
    }

    fn undo_codec(&self, payload: Payload) -> Result<Payload> {
        let payload = match &self.codec {
            Some(codec) => codec.decode(payload)?,
            None => payload,
        };
        match encoding(&payload) {
            b"json/plain" | b"json/protobuf" | b"binary/plain" | b"binary/protobuf" | b"binary/null" => {
                Ok(payload)
            }
            other => Err(Error::new(format!(
                "cannot read a payload with the encoding `{}`; is a codec missing?",
                other.escape_ascii()
            ))),
        }
    }
}

pub(crate) fn encoding(payload: &Payload) -> &[u8] {
    payload.metadata.get("encoding").map_or(&[], Vec::as_slice)
}

pub(crate) fn with_encoding(encoding: &str, data: Vec<u8>) -> Payload {
    Payload { metadata: HashMap::from([("encoding".into(), encoding.into())]), data, ..Default::default() }
}

/// A payload that no codec has touched.
pub(crate) fn plain<T: Data>(value: &T) -> Result<Payload> {
    if let Some(Binary(bytes)) = (value as &dyn Any).downcast_ref() {
        return Ok(with_encoding("binary/plain", bytes.clone()));
    }
    match serde_json::to_vec(value) {
        Ok(json) if json == b"null" => Ok(with_encoding("binary/null", Vec::new())),
        Ok(json) => Ok(with_encoding("json/plain", json)),
        Err(error) => Err(Error::new(format!("cannot write `{}` as JSON: {error}", type_name::<T>()))),
    }
}

/// A memo or search attribute, which may be borrowed because it is never read back as the same type.
pub(crate) fn attribute(value: impl Serialize) -> Result<Payload> {
    plain(&serde_json::to_value(value)?)
}

/// No payload reads as null, and several arguments from another SDK read as a tuple.
pub(crate) fn parse<T: Data>(payloads: &[Payload]) -> Result<T> {
    fn one<T: Data>(payload: &Payload) -> serde_json::Result<T> {
        match encoding(payload) {
            b"binary/null" => T::deserialize(Value::Null),
            b"binary/plain" | b"binary/protobuf" => {
                T::deserialize(SeqDeserializer::new(payload.data.iter().copied()))
            }
            _ => serde_json::from_slice(&payload.data),
        }
    }
    let value = match payloads {
        [] => T::deserialize(Value::Null),
        [payload] => one(payload),
        several => several.iter().map(one::<Value>).collect::<Result<Value, _>>().and_then(T::deserialize),
    };
    value.map_err(|error| Error::new(format!("cannot read a payload as `{}`: {error}", type_name::<T>())))
}

fn each_cause(failure: &mut Failure, visit: impl Fn(&mut Failure) -> Result<()>) -> Result<()> {
    visit(failure)?;
    failure.cause.as_deref_mut().map_or(Ok(()), |cause| each_cause(cause, visit))
}

fn map_details(failure: &mut Failure, change: impl Fn(Payload) -> Result<Payload>) -> Result<()> {
    let details = match &mut failure.failure_info {
        Some(FailureInfo::ApplicationFailureInfo(info)) => &mut info.details,
        Some(FailureInfo::CanceledFailureInfo(info)) => &mut info.details,
        Some(FailureInfo::TimeoutFailureInfo(info)) => &mut info.last_heartbeat_details,
        Some(FailureInfo::ResetWorkflowFailureInfo(info)) => &mut info.last_heartbeat_details,
        _ => return Ok(()),
    };
    for payload in details.iter_mut().flat_map(|details| &mut details.payloads) {
        *payload = change(std::mem::take(payload))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check<T: Data + PartialEq + std::fmt::Debug>(value: T, expected: &str, data: &[u8]) {
        let payload = plain(&value).unwrap();
        assert_eq!((encoding(&payload), &payload.data[..]), (expected.as_bytes(), data));
        assert_eq!(parse::<T>(&[payload]).unwrap(), value);
    }

    #[test]
    fn values_use_the_encodings_of_other_sdks() {
        check((1, "a".to_owned()), "json/plain", br#"[1,"a"]"#);
        check(None::<u8>, "binary/null", b"");
        check(Binary(vec![0, 255]), "binary/plain", &[0, 255]);
    }

    #[test]
    fn a_float_arrives_as_it_was_sent() {
        let mut rng = fastrand::Rng::with_seed(0);
        for amount in (0..1000).map(|_| rng.f64() * 1000.0) {
            assert_eq!(parse::<f64>(&[plain(&amount).unwrap()]).unwrap(), amount);
        }
    }

    #[test]
    fn an_unknown_encoding_is_named() {
        let payloads = Payloads { payloads: vec![with_encoding("binary/zlib", vec![])] };
        let error = Converter::default().decode::<()>(Some(payloads)).unwrap_err();
        assert!(error.message().contains("`binary/zlib`; is a codec missing?"), "{error}");
    }
}
