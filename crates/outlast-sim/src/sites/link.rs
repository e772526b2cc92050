//! What the link between the clusters does to replication's calls, and which paths those calls show.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use outlast_core::Result;
use outlast_proto::path;
use outlast_system::replication::{
    BatchSizes, FetchEventsRequest, FetchExecutionsRequest, FetchExecutionsResponse, FetchMachinesRequest,
    GreetPeerRequest, GreetPeerResponse, SyncRequest,
};
use prost::Message;

use super::checks;
use crate::dice::{self, uses};
use crate::journal::{self, note};
use crate::world::clock;

const VALID: &str = "clusters send valid messages";
/// In some seeds the active cluster seems to be of the first release, from the end of the first copy until then.
const UPGRADE_AT: Duration = Duration::from_secs(12);

thread_local! {
    /// How many batches have been asked for.
    static BATCHES: Cell<u64> = const { Cell::new(0) };
}

/// Small sizes bring a small workload to the edges that a large one would meet.
pub fn batch_sizes() -> BatchSizes {
    let mut sizes = BatchSizes::default();
    for (feature, size, values) in [
        ("tiny pages of replication", &mut sizes.page_entries, 1..12),
        ("tiny batches of replication", &mut sizes.batch_entries, 1..5),
        ("tiny answers of replication", &mut sizes.answer_bytes, 300..4000),
    ] {
        if uses(feature, 0.6) {
            *size = fastrand::usize(values);
            note!("sets {feature} at {size}");
        }
    }
    sizes
}

/// Carries one call, which `serve` has the other cluster answer.
pub async fn carry(
    method: &str,
    request: &[u8],
    serve: impl Future<Output = Result<Bytes>>,
) -> Result<Bytes> {
    let is_batch = method == path::<FetchExecutionsRequest>();
    BATCHES.set(BATCHES.get() + u64::from(is_batch));
    let batches_before = BATCHES.get();
    cross().await;
    let answer = serve.await?;
    cross().await;

    let record = |name, is_taken| journal::record_path("Replication", name, is_taken);
    record("history comes in pages", method == path::<FetchEventsRequest>());
    record("execution is fetched singly", method == path::<FetchMachinesRequest>());
    if is_batch {
        let asked = FetchExecutionsRequest::decode(request).expect(VALID).executions.len();
        let answered = FetchExecutionsResponse::decode(answer.clone()).expect(VALID).outcomes.len();
        record("batch brings several executions", answered > 1);
        record("batch is answered in part", answered < asked);
        record("batches overlap", BATCHES.get() > batches_before);
    } else if method == path::<GreetPeerRequest>() {
        let mut page = GreetPeerResponse::decode(answer.clone()).expect(VALID);
        if let Some(SyncRequest::ScanNamespace(scan)) =
            GreetPeerRequest::decode(request).expect(VALID).sync_request
        {
            record("full copy has several pages", scan.after.is_some() && !page.entries.is_empty());
        }
        if clock::elapsed() < UPGRADE_AT && dice::is_on("peer is of the first release") && checks::has_copy()
        {
            page.serves_batches = false;
            return Ok(page.encode_to_vec().into());
        }
    }
    Ok(answer)
}

async fn cross() {
    if uses("clusters are far apart", 1.0) {
        dice::wait(40..90).await;
    }
}
