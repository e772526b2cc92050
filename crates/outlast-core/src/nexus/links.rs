//! Links to workflow events, as the URLs that handlers see.

use outlast_proto::api::link::workflow_event::{EventReference, Reference, RequestIdReference};
use outlast_proto::api::link::{Variant, WorkflowEvent};
use outlast_proto::api::{EventType, Link, nexus};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

const TYPE: &str = "temporal.api.common.v1.Link.WorkflowEvent";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub fn to_url(event: &WorkflowEvent) -> nexus::Link {
    let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    let query = match &event.reference {
        Some(Reference::EventRef(reference)) => {
            let id = reference.event_id;
            let kind = reference.event_type();
            format!("?eventID={id}&eventType={kind:?}&referenceType=EventReference")
        }
        Some(Reference::RequestIdRef(reference)) => {
            let id = escape(&reference.request_id);
            let kind = reference.event_type();
            format!("?eventType={kind:?}&referenceType=RequestIdReference&requestID={id}")
        }
        None => String::new(),
    };
    let [namespace, id, run_id] =
        [&event.namespace, &event.workflow_id, &event.run_id].map(|part| escape(part));
    let url = format!("temporal:///namespaces/{namespace}/workflows/{id}/{run_id}/history{query}");
    nexus::Link { url, r#type: TYPE.to_owned() }
}

/// Gives nothing for a link to anything else, which an event has no form for.
pub fn from_url(link: &nexus::Link) -> Option<Link> {
    let unescape = |text: &str| percent_decode_str(text).decode_utf8().ok().map(String::from);
    let rest = link.url.strip_prefix("temporal:").filter(|_| link.r#type == TYPE)?;
    let (path, query) = rest.trim_start_matches('/').split_once('?')?;
    let ["namespaces", namespace, "workflows", id, run_id, "history"] = Vec::from_iter(path.split('/'))[..]
    else {
        return None;
    };
    let value = |name: &str| {
        let mut pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        let (_, value) = pairs.find(|(key, _)| *key == name)?;
        unescape(&value.replace('+', " "))
    };
    let name = value("eventType")?;
    // SDKs spell the type in two ways, and prost can look up only one of them.
    let mut kinds = (0..200).filter_map(|number| EventType::try_from(number).ok());
    let event_type = kinds.find(|kind| kind.as_str_name() == name || format!("{kind:?}") == name)?.into();
    let reference = match value("referenceType")?.as_str() {
        "EventReference" => {
            let event_id = value("eventID").map_or(Some(0), |id| id.parse().ok())?;
            Reference::EventRef(EventReference { event_id, event_type })
        }
        "RequestIdReference" => {
            Reference::RequestIdRef(RequestIdReference { request_id: value("requestID")?, event_type })
        }
        _ => return None,
    };
    let namespace = unescape(namespace)?;
    let workflow_id = unescape(id)?;
    let run_id = unescape(run_id)?;
    let event = WorkflowEvent { namespace, workflow_id, run_id, reference: Some(reference) };
    Some(Link { variant: Some(Variant::WorkflowEvent(event)) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_and_any_kind_of_event_survive_the_url() {
        let text = || "a/b c+d?e&f=g%2F#é>,".to_owned();
        for event_type in (0..200).filter(|number| EventType::try_from(*number).is_ok()) {
            let by_id = Reference::EventRef(EventReference { event_id: 5, event_type });
            let by_request = Reference::RequestIdRef(RequestIdReference { request_id: text(), event_type });
            for reference in [Some(by_id), Some(by_request)] {
                let event =
                    WorkflowEvent { namespace: text(), workflow_id: text(), run_id: text(), reference };
                let read = from_url(&to_url(&event)).and_then(|link| link.variant);
                assert_eq!(read, Some(Variant::WorkflowEvent(event)));
            }
        }
    }
}
