//! What worker deployments need that the core cannot do alone, because it takes searches or other nodes.

mod drainage;
mod enrolment;
mod load;

pub use drainage::{drainage, require_drained, require_no_pollers};
pub use enrolment::{Enrolments, find_spare, make_room};
pub use load::measure;
use outlast_core::QueueId;
use outlast_core::deployment::Release;
use outlast_core::namespace::Namespace;

/// The queues that the version has polled.
pub fn queues(namespace: &Namespace, release: &Release) -> Vec<QueueId> {
    let queue_id = |(kind, name): (_, &str)| QueueId::new(namespace.key(), kind, name.into());
    release.queues().map(queue_id).collect()
}
