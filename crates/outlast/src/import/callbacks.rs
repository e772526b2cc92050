//! Finds callbacks whose secrets a secured Outlast has hidden from a reader.

use outlast_core::access::MASK;
use outlast_proto::api::*;

/// For a closed run, which is imported all the same.
pub const MASKED_NOTE: &str = "its callback was hidden from a reader, so a reset of it could not call back";

/// Such a callback would be sent with the mask in place of its credentials.
pub fn has_masked(event: &HistoryEvent) -> bool {
    let callbacks = match &event.attributes {
        Some(EventKind::WorkflowExecutionStartedEventAttributes(it)) => &it.completion_callbacks,
        Some(EventKind::WorkflowExecutionOptionsUpdatedEventAttributes(it)) => {
            &it.attached_completion_callbacks
        }
        _ => return false,
    };
    callbacks.iter().any(|it| match &it.variant {
        Some(callback::Variant::Nexus(to)) => {
            to.url.contains(MASK) || to.header.values().any(|it| it == MASK)
        }
        _ => false,
    })
}
