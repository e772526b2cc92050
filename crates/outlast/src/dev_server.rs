//! `outlast server start-dev`: the Temporal CLI's flags, so that the SDKs' test helpers can launch Outlast.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use outlast::Settings;
use outlast::settings::IN_MEMORY;
use outlast_history::Engine;
use outlast_proto::api::IndexedValueType;

/// Temporal's dynamic-config keys that have a meaning here, and the limits that they set.
const DYNAMIC_CONFIG: &[(&str, &str)] = &[
    ("component.nexusoperations.limit.operation.concurrency", "pending_operations"),
    ("frontend.historyMaxPageSize", "history_page_events"),
    ("frontend.searchAttributesNumberOfKeysLimit", "search_attributes"),
    ("frontend.searchAttributesSizeOfValueLimit", "search_attribute_bytes"),
    ("frontend.searchAttributesTotalSizeLimit", "search_attributes_bytes"),
    ("frontend.visibilityMaxPageSize", "list_page_rows"),
    ("history.maxBufferedQueryCount", "held_queries"),
    ("history.maximumBufferedEventsBatch", "buffered_events"),
    ("history.maximumBufferedEventsSizeInBytes", "buffered_bytes"),
    ("history.maximumSignalsPerExecution", "signals"),
    ("history.maxInFlightUpdatePayloads", "updates_in_flight_bytes"),
    ("history.maxInFlightUpdates", "updates_in_flight"),
    ("history.maxTotalUpdates", "updates"),
    ("limit.blobSize.error", "payload_bytes"),
    ("limit.blobSize.warn", "payload_bytes_warn"),
    ("limit.historyCount.error", "history_events"),
    ("limit.historyCount.suggestContinueAsNew", "history_events_suggest"),
    ("limit.historyCount.warn", "history_events_warn"),
    ("limit.historySize.error", "history_bytes"),
    ("limit.historySize.suggestContinueAsNew", "history_bytes_suggest"),
    ("limit.historySize.warn", "history_bytes_warn"),
    ("limit.maxIDLength", "id_bytes"),
    ("limit.memoSize.error", "memo_bytes"),
    ("limit.mutableStateActivityFailureSize.error", "retry_failure_bytes"),
    ("limit.numPendingActivities.error", "pending_activities"),
    ("limit.numPendingCancelRequests.error", "pending_cancels"),
    ("limit.numPendingChildExecutions.error", "pending_children"),
    ("limit.numPendingSignals.error", "pending_signals"),
    ("system.numConsecutiveWorkflowTaskProblemsToTriggerSearchAttribute", "problem_failures"),
];

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Flags {
    /// The file that holds everything. Without it, nothing is kept
    #[arg(long, short = 'f', value_name = "FILE")]
    db_filename: Option<String>,
    /// The host to listen on
    #[arg(long, default_value = "127.0.0.1")]
    ip: String,
    /// The port for SDKs and the Temporal CLI
    #[arg(long, short, default_value_t = 7233)]
    port: u16,
    /// The port for the HTTP API and metrics, which the web UI shares
    #[arg(long)]
    http_port: Option<u16>,
    /// The port for the web UI [default: --http-port, or else --port plus 1000]
    #[arg(long)]
    ui_port: Option<u16>,
    /// Serve no web UI
    #[arg(long)]
    headless: bool,
    /// The codec server that the web UI uses
    #[arg(long, value_name = "URL")]
    ui_codec_endpoint: Option<String>,
    /// Listen beyond loopback, with no authentication
    #[arg(long)]
    allow_anonymous: bool,
    /// A namespace to create, beside "default"
    #[arg(long, short)]
    namespace: Vec<String>,
    /// A search attribute to create in each of them
    #[arg(long, value_name = "NAME=TYPE")]
    search_attribute: Vec<String>,
    /// A Temporal setting. Those with no meaning here are logged and ignored
    #[arg(long, value_name = "KEY=JSON")]
    dynamic_config_value: Vec<String>,
    /// debug, info, warn, error or never
    #[arg(long, default_value = "warn")]
    log_level: String,
    #[command(flatten)]
    _unused: Unused,
}

/// Accepted, because the helpers pass them.
#[derive(clap::Args)]
struct Unused {
    #[arg(long, hide = true)]
    log_config: bool,
    #[arg(long, hide = true, aliases = ["metrics-port", "sqlite-pragma", "ui-asset-path"])]
    #[arg(aliases = ["ui-ip", "ui-public-path", "color"])]
    log_format: Vec<String>,
}

impl Flags {
    pub fn run(self) -> Result<()> {
        let address = |port| match self.ip.parse::<IpAddr>() {
            Ok(ip) => std::net::SocketAddr::new(ip, port).to_string(),
            Err(_) => format!("{}:{port}", self.ip),
        };
        let mut settings = Settings::default();
        settings.store = self.db_filename.clone().unwrap_or_else(|| IN_MEMORY.to_owned());
        settings.listen = address(self.port);
        settings.http_listen = self.http_port()?.map(address).unwrap_or_default();
        settings.ui = !self.headless;
        settings.codec_server = self.ui_codec_endpoint.clone().unwrap_or_default();
        settings.allow_anonymous = self.allow_anonymous;
        let level = if self.log_level == "never" { "off" } else { &self.log_level };
        settings.set("log_level", level, "flag --log-level")?;

        let mut ignored = Vec::new();
        for assignment in &self.dynamic_config_value {
            let (key, value) = split("--dynamic-config-value", assignment)?;
            match DYNAMIC_CONFIG.iter().find(|(known, _)| known.eq_ignore_ascii_case(key)) {
                Some((_, limit)) => {
                    settings.set(&format!("limits.{limit}"), value, &format!("dynamic config {key}"))?
                }
                None => ignored.push(key),
            }
        }
        // Temporal has no key for the size of a request, so that follows the size of a payload.
        let limits = &mut settings.engine.limits;
        limits.request_bytes = limits.request_bytes.max(limits.payload_bytes.saturating_mul(2));
        settings.fit_admission_to_threads();
        crate::serve(&settings, async |engine| {
            if !ignored.is_empty() {
                tracing::warn!(keys = ?ignored, "ignored dynamic config that has no meaning in Outlast");
            }
            self.create_namespaces(engine).await
        })
    }

    fn http_port(&self) -> Result<Option<u16>> {
        match (self.http_port, self.ui_port) {
            (port, _) if self.headless => Ok(port),
            (Some(http), Some(ui)) if http != ui => {
                bail!("--http-port and --ui-port differ, but one port serves both")
            }
            // Zero asks for any free port.
            (None, None) if self.port == 0 => Ok(Some(0)),
            (None, None) => Ok(Some(self.port.checked_add(1000).unwrap_or(0))),
            (http, ui) => Ok(http.or(ui)),
        }
    }

    async fn create_namespaces(&self, engine: &Engine) -> Result<()> {
        for namespace in self.namespace.iter().map(String::as_str).chain(["default"]) {
            outlast::register(engine, namespace).await?;
            for assignment in &self.search_attribute {
                let (name, kind) = split("--search-attribute", assignment)?;
                let mut kinds = (1..).map_while(|number| IndexedValueType::try_from(number).ok());
                let kind = kinds.find(|known| format!("{known:?}").eq_ignore_ascii_case(kind)).with_context(
                    || format!("{kind:?} is not Text, Keyword, Int, Double, Bool, Datetime or KeywordList"),
                )?;
                engine
                    .namespaces
                    .edit(namespace, |cx, it| it.add_search_attribute(cx, name, kind.into()))
                    .await?;
            }
        }
        Ok(())
    }
}

fn split<'a>(flag: &str, assignment: &'a str) -> Result<(&'a str, &'a str)> {
    assignment.split_once('=').with_context(|| format!("{flag} {assignment:?} has no ="))
}
