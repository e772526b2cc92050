//! What becomes of a closed run: it is archived if its namespace asks, and deleted when it expires.

use std::time::Duration;

use super::Run;
use crate::namespace::Namespace;
use crate::schema::run::Retention;
use crate::{Context, Time, expiry};

const ARCHIVE_RETRY_FIRST: Duration = Duration::from_secs(2);
const ARCHIVE_RETRY_MAX: Duration = Duration::from_secs(600);

/// The URIs under which a run has yet to be archived.
#[derive(Clone, Default, PartialEq)]
pub struct Unarchived {
    pub history: Option<String>,
    pub visibility: Option<String>,
}

impl Retention {
    pub fn begin(cx: &Context, closed_at: Time) -> Self {
        let kept = Self { expires_at: expiry::after(cx, closed_at), ..Self::default() };
        Self { archive_at: kept.unarchived(&cx.namespace).map(|_| cx.now), ..kept }
    }

    pub fn deadline(self) -> Time {
        self.archive_at.unwrap_or(self.expires_at)
    }

    fn unarchived(self, namespace: &Namespace) -> Option<Unarchived> {
        let unarchived = Unarchived {
            history: namespace.history_archive().filter(|_| !self.is_history_archived).map(str::to_owned),
            visibility: namespace
                .visibility_archive()
                .filter(|_| !self.is_visibility_archived)
                .map(str::to_owned),
        };
        (unarchived != Unarchived::default()).then_some(unarchived)
    }
}

impl Run {
    /// Deletes a run whose time is up. Returns whether it is time for an attempt to archive it.
    pub fn expire(&mut self, cx: &Context) -> bool {
        let (Some(mut retention), Some(closed_at)) = (self.working.retention, self.recorded.closed_at) else {
            return false;
        };
        if retention.deadline() > cx.now || self.working.is_pending_deletion {
            return false;
        }
        retention.expires_at =
            expiry::review(cx, closed_at, retention.expires_at, &mut retention.was_kept_again);
        retention.archive_at = None;
        if retention.unarchived(&cx.namespace).is_some() {
            // The attempt is about to be made. This is the time of the next one, should it fail.
            let pause = ARCHIVE_RETRY_FIRST * (1 << retention.archive_attempts.min(16));
            retention.archive_at = Some(cx.now + pause.min(ARCHIVE_RETRY_MAX));
            retention.archive_attempts += 1;
        }
        self.working.retention = Some(retention);
        if retention.deadline() <= cx.now {
            self.delete(cx);
        }
        retention.archive_at.is_some()
    }

    pub fn unarchived(&self, cx: &Context) -> Option<Unarchived> {
        self.working.retention.filter(|_| !self.working.is_pending_deletion)?.unarchived(&cx.namespace)
    }

    pub fn note_archived(&mut self, done: &Unarchived) {
        if let Some(retention) = &mut self.working.retention {
            retention.is_history_archived |= done.history.is_some();
            retention.is_visibility_archived |= done.visibility.is_some();
            retention.archive_at = None;
        }
    }
}
