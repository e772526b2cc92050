//! The bound on the heartbeat details that one run keeps.
//!
//! Details are part of the run's state, so every load and description of the run pays for all of them.

use prost::Message;

use super::Run;
use crate::activity::{ActivityRef, ActivityReport};
use crate::{Context, Error, Limits};

/// Details of up to this size are always kept, so that one activity cannot use up the room of all others.
const SMALL_DETAILS_BYTES: usize = 4 << 10;

impl Run {
    /// Takes details for which the run has no room out of `report`, and gives the error for their sender.
    /// The report itself still counts, so the activity does not time out, and its earlier details stay.
    pub fn refuse_excess_details(
        &self,
        cx: &Context,
        reference: &ActivityRef,
        report: &mut ActivityReport,
    ) -> Option<Error> {
        let (ActivityReport::Heartbeat(details) | ActivityReport::Failed { last_heartbeat: details, .. }) =
            report
        else {
            return None;
        };
        let Limits { pending_activities_bytes, payload_bytes, .. } = *cx.limits;
        let new_bytes = details.as_ref().map_or(0, Message::encoded_len);
        // Details over the limit for one payload fail their activity, as on Temporal.
        if new_bytes <= SMALL_DETAILS_BYTES || new_bytes > payload_bytes {
            return None;
        }
        let activity = self.find_activity(reference).ok()?;
        let kept_bytes = activity.heartbeat_details.as_ref().map_or(0, Message::encoded_len);
        if new_bytes <= kept_bytes
            || self.activities.bytes() - kept_bytes + new_bytes <= pending_activities_bytes
        {
            return None;
        }
        details.clone_from(&activity.heartbeat_details);
        let message = format!(
            "heartbeat details of {new_bytes} bytes were not kept, because the run's pending activities would \
             pass limits.pending_activities_bytes, which is {pending_activities_bytes}; the heartbeat itself counts"
        );
        cx.warn(message.clone());
        Some(Error::Invalid(message))
    }
}
