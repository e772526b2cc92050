//! The limits on what callers and workflows may do. Each is a setting.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

macro_rules! limits {
    ($(#[doc = $meaning:literal] $name:ident = $default:expr,)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Limits {
            $(#[doc = $meaning] pub $name: usize,)*
        }

        impl Default for Limits {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Limits {
            /// Each limit's name, meaning and value.
            pub fn each(&mut self) -> Vec<(&'static str, &'static str, &mut usize)> {
                vec![$((stringify!($name), $meaning.trim(), &mut self.$name),)*]
            }
        }
    };
}

limits! {
    /// Largest gRPC request, after decompression.
    request_bytes = 4 * MIB,
    /// Longest id or name.
    id_bytes = 1000,
    /// Largest input, result, failure, heartbeat or header.
    payload_bytes = 2 * MIB,
    /// A payload larger than this is logged.
    payload_bytes_warn = 512 * KIB,
    /// Largest memo of a run.
    memo_bytes = 2 * MIB,
    /// Most search attributes on a run.
    search_attributes = 100,
    /// Largest value of one search attribute.
    search_attribute_bytes = 2 * KIB,
    /// Largest total of a run's search attributes.
    search_attributes_bytes = 40 * KIB,
    /// A run with more events is terminated.
    history_events = 51_200,
    /// A run that passes this many events is logged.
    history_events_warn = 10_240,
    /// Continue-as-new is suggested from this many events.
    history_events_suggest = 4096,
    /// A run with a larger history is terminated.
    history_bytes = 50 * MIB,
    /// A run whose history passes this size is logged.
    history_bytes_warn = 10 * MIB,
    /// Continue-as-new is suggested from this history size.
    history_bytes_suggest = 4 * MIB,
    /// A running workflow task fails when more events than this wait behind it.
    buffered_events = 100,
    /// A running workflow task fails when more bytes than this wait behind it.
    buffered_bytes = 2 * MIB,
    /// Most pending activities of a run.
    pending_activities = 2000,
    /// Heartbeat details over 4 KiB are refused once a run's pending activities would hold more than this.
    pending_activities_bytes = 8 * MIB,
    /// Most pending children of a run.
    pending_children = 2000,
    /// Most signals that a run may be sending at once.
    pending_signals = 2000,
    /// Most cancel requests that a run may be sending at once.
    pending_cancels = 2000,
    /// Most pending Nexus operations of a run.
    pending_operations = 2000,
    /// Most completion callbacks of a workflow.
    callbacks = 2000,
    /// One attempt at a Nexus call or a callback is given this many milliseconds.
    nexus_attempt_ms = 10_000,
    /// Most memory that a node's calls to one Nexus endpoint or callback server may hold.
    nexus_calls_bytes = 32 * MIB,
    /// Most signals that a run may receive.
    signals = 10_000,
    /// Most updates that a run may accept.
    updates = 2000,
    /// Continue-as-new is suggested from this many updates.
    updates_suggest = 1800,
    /// Most unfinished updates of a run.
    updates_in_flight = 10,
    /// Largest total of the updates that wait for a worker.
    updates_in_flight_bytes = 20 * MIB,
    /// Most queries that may wait for a run's next workflow task.
    held_queries = 100,
    /// Most calls that may wait for one workflow id to change.
    waiters = 2000,
    /// Most task polls that may be open on the server.
    polls = 50_000,
    /// In a cluster, a client is asked to connect afresh after this many seconds, or never if 0.
    connection_seconds = 300,
    /// Most gRPC connections that may be open on the server.
    connections = 10_000,
    /// Most memory for requests that are arriving, and answers that have yet to be read.
    transfers_bytes = 128 * MIB,
    /// A connection is closed when a request or an answer has taken from once to twice this long to cross it.
    transfer_seconds = 30,
    /// Most memory for calls that are being served, or are queued for that.
    working_calls_bytes = 128 * MIB,
    /// Most memory for polls, and for calls that wait for a workflow.
    waiting_calls_bytes = 256 * MIB,
    /// Most calls of new work that a namespace has served at once; by default 32 a thread. Finishing work gets 8 times as many.
    namespace_calls_at_once = 32,
    /// Most lists, counts and resets of a namespace that are served at once.
    namespace_searches_at_once = 8,
    /// Most calls of each of these kinds that may be queued in a flood. A brief burst may queue 8 times as many.
    namespace_calls_in_line = 1000,
    /// Steps wait while more than this waits to be committed.
    uncommitted_bytes = 32 * MIB,
    /// Resets wait while those under way are copying more history than this.
    resets_bytes = 16 * MIB,
    /// Largest total of the latest heartbeats of a namespace's workers.
    worker_heartbeats_bytes = 64 * MIB,
    /// The failure kept between an activity's attempts is cut to this size.
    retry_failure_bytes = 4 * KIB,
    /// Most events in a page of history.
    history_page_events = 256,
    /// Most rows in a page of a list.
    list_page_rows = 1000,
    /// Longest query of a list or count.
    query_bytes = 64 * KIB,
    /// A list or count is stopped after this many milliseconds.
    query_ms = 8000,
    /// Most groups in a count.
    count_groups = 10_000,
    /// A workflow task or activity that fails this often in a row is reported as a problem; 0 reports none.
    problem_failures = 5,
    /// Shortest retention that a namespace may have.
    retention_seconds_min = 3600,
    /// Shortest further retention of what had expired in a backup by the time that it was served.
    restored_retention_seconds = 86_400,
    /// Most calls a second to a namespace that sets no limit of its own, or 0 for any number.
    namespace_calls_per_second = 0,
    /// Most task polls that a frontend keeps open for a namespace that sets no limit of its own, or 0 for any number.
    namespace_polls = 40_000,
    /// Most workflows a second that a namespace's backfills start under AllowAll.
    backfill_starts_per_second = 100,
    /// Most worker deployments in a namespace.
    deployments = 100,
    /// Most versions of a deployment. The oldest that is out of use makes way for a new one.
    deployment_versions = 100,
    /// Most task queues of a version, counting each type.
    version_queues = 100,
    /// Most batches that may run at once in a namespace.
    batches = 10,
    /// The rate of a batch that asks for none.
    batch_operations_per_second = 50,
    /// Highest rate of a batch.
    batch_operations_per_second_max = 2000,
}
