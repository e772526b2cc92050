//! Payloads and links, as the bodies and headers of the Nexus protocol.

use http::HeaderMap;
use outlast_core::{Error, Result};
use outlast_proto::api::{Payload, nexus};
use prost::Message;

pub const JSON: &str = "application/json";
pub const LINK: &str = "nexus-link";
/// Any payload that has no plainer form goes whole.
const WHOLE: &str = "application/x-temporal-payload";
const UNKNOWN: &str = "unknown/nexus-content";

/// A payload's encoding, and its content type. The last two go on with the name of a message.
const TYPES: [(&str, &str); 5] = [
    ("binary/null", ""),
    ("json/plain", JSON),
    ("binary/plain", "application/octet-stream"),
    ("json/protobuf", "application/json; format=protobuf"),
    ("binary/protobuf", "application/x-protobuf"),
];

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Gives the content type, which is empty for no value, and the body.
pub fn write(payload: Option<Payload>) -> (String, Vec<u8>) {
    let Some(payload) = payload else { return (String::new(), Vec::new()) };
    let text = |name: &str| payload.metadata.get(name).and_then(|value| str::from_utf8(value).ok());
    let encoding = text("encoding").unwrap_or_default();
    let plain = TYPES.iter().find(|(known, _)| *known == encoding).map(|(_, kind)| *kind);
    let kind = match (plain, payload.metadata.len()) {
        (Some(kind), 1) if !encoding.ends_with("protobuf") => Some(kind.to_owned()),
        (Some(kind), 2) if encoding.ends_with("protobuf") => {
            text("messageType").map(|name| format!("{kind}; message-type={name:?}"))
        }
        (None, 2) if encoding == UNKNOWN => text("type").map(str::to_owned),
        _ => None,
    };
    match kind.filter(|_| payload.external_payloads.is_empty()) {
        Some(kind) => (kind, payload.data),
        None => (WHOLE.to_owned(), payload.encode_to_vec()),
    }
}

pub fn read(headers: &HeaderMap, data: Vec<u8>) -> Result<Payload> {
    let given = header(headers, "content-type");
    let mut parts = Vec::new();
    let mut message_type = None;
    for part in given.split(';').map(str::trim) {
        match part.strip_prefix("message-type=") {
            Some(name) => message_type = Some(name.trim_matches('"')),
            // This charset says nothing that JSON does not imply, and many servers add it.
            None if part.replace('"', "").eq_ignore_ascii_case("charset=utf-8") => {}
            None => parts.push(part),
        }
    }
    let kind = parts.join("; ").to_lowercase();
    if kind == WHOLE {
        return Payload::decode(&*data)
            .map_err(|error| Error::Invalid(format!("the body is no payload: {error}")));
    }
    let known = TYPES.iter().find(|(_, known)| *known == kind && (!kind.is_empty() || data.is_empty()));
    let metadata = match (known.map(|(encoding, _)| *encoding), message_type) {
        (Some(it), None) if !it.ends_with("protobuf") => vec![("encoding", it)],
        (Some(it), Some(name)) if it.ends_with("protobuf") => vec![("encoding", it), ("messageType", name)],
        _ => vec![("encoding", UNKNOWN), ("type", given)],
    };
    let metadata = metadata.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
    Ok(Payload { metadata, data, ..Default::default() })
}

pub fn write_link(link: &nexus::Link) -> (String, String) {
    (LINK.to_owned(), format!("<{}>; type=\"{}\"", link.url, link.r#type))
}

/// Leaves out what is malformed.
pub fn read_links(headers: &HeaderMap) -> Vec<nexus::Link> {
    let values = headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let links = values.flat_map(|value| value.split('<')).filter_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        let kind = parameters.split([';', ',']).find_map(|it| it.trim().strip_prefix("type="))?;
        Some(nexus::Link { url: url.trim().to_owned(), r#type: kind.trim_matches('"').to_owned() })
    });
    links.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(metadata: &[(&str, &str)], data: &str, content_type: &str) {
        let metadata = metadata.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        let payload = Payload { metadata, data: data.into(), ..Default::default() };
        let (kind, body) = write(Some(payload.clone()));
        assert_eq!(kind, content_type);
        let headers = HeaderMap::from_iter([(http::header::CONTENT_TYPE, kind.parse().unwrap())]);
        assert_eq!(read(&headers, body), Ok(payload));
    }

    #[test]
    fn every_payload_comes_back_as_it_went() {
        check(&[("encoding", "binary/null")], "", "");
        check(&[("encoding", "json/plain")], "7", JSON);
        check(&[("encoding", "binary/plain")], "7", "application/octet-stream");
        let name = ("messageType", "shop.Order");
        check(
            &[("encoding", "binary/protobuf"), name],
            "",
            "application/x-protobuf; message-type=\"shop.Order\"",
        );
        let as_json = "application/json; format=protobuf; message-type=\"shop.Order\"";
        check(&[("encoding", "json/protobuf"), name], "{}", as_json);
        check(&[("encoding", UNKNOWN), ("type", "text/csv")], "a,b", "text/csv");
        check(&[("encoding", "binary/encrypted"), ("key", "k1")], "x", WHOLE);
        check(&[("encoding", "json/plain"), ("key", "k1")], "7", WHOLE);
    }
}
