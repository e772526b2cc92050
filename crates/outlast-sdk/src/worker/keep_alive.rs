//! Timeouts for an activity whose caller set no limit on an attempt.
//!
//! The server learns of a dead worker only through a timeout, but a fixed limit would cut slow attempts short.
//! So the activity gets a heartbeat timeout, and a header that asks its worker to send the heartbeats for it.

use std::time::Duration;

use crate::api::{self, PollActivityTaskQueueResponse, ScheduleActivityTaskCommandAttributes};
use crate::data::with_encoding;

const HEADER: &str = "outlast-keep-alive";
const TIMEOUT: Duration = Duration::from_secs(15);
/// Workers of other SDKs ignore the header, so there an attempt has this long between its own heartbeats.
const FOREIGN_TIMEOUT: Duration = Duration::from_mins(1);

/// `is_registered` says that this worker has the activity, and so that it is written in Rust.
pub fn set_default_timeouts(call: &mut ScheduleActivityTaskCommandAttributes, is_registered: bool) {
    if api::duration_if_set(call.start_to_close_timeout).is_some() {
        return;
    }
    let has_overall_limit = api::duration_if_set(call.schedule_to_close_timeout).is_some();
    if !has_overall_limit {
        // Servers require one of the two.
        call.start_to_close_timeout = api::duration(Duration::MAX);
    }
    if call.heartbeat_timeout.is_none() && (is_registered || !has_overall_limit) {
        call.heartbeat_timeout = api::duration(if is_registered { TIMEOUT } else { FOREIGN_TIMEOUT });
        let fields = &mut call.header.get_or_insert_default().fields;
        fields.insert(HEADER.into(), with_encoding("binary/null", Vec::new()));
    }
}

pub fn is_requested(task: &PollActivityTaskQueueResponse) -> bool {
    task.header.as_ref().is_some_and(|header| header.fields.contains_key(HEADER))
}
