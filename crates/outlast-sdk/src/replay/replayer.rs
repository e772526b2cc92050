//! Checks new workflow code against recorded histories, before it is deployed.

use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;

use super::{BLOCKING_LIMIT, Run, Threads, Workflows};
use crate::api::{self, History};
use crate::codec::Codec;
use crate::data::Converter;
use crate::{Client, Context, Data, Definition, Error, Result};

/// Replays histories without running any activity or changing anything on a server.
///
/// ```no_run
/// # use outlast_sdk::*;
/// # async fn order(_: Context, (): ()) -> Result<()> { Ok(()) }
/// # async fn check(client: Client) -> Result<()> {
/// let replayer = Replayer::new().workflow(order);
/// replayer.replay_file("histories/order.json").await?;
/// let report = replayer.replay_matching(&client, "WorkflowType='order' AND ExecutionStatus='Running'").await?;
/// assert!(report.failures.is_empty(), "{report:?}");
/// # Ok(()) }
/// ```
#[must_use]
pub struct Replayer {
    workflows: Arc<Workflows>,
    converter: Converter,
    threads: Threads,
}

/// The outcome of [`Replayer::replay_matching`].
#[derive(Debug, Default)]
#[must_use]
pub struct ReplayReport {
    /// How many runs the code replayed cleanly.
    pub passed: usize,
    /// The workflow id of each other run, with what went wrong.
    pub failures: Vec<(String, Error)>,
}

impl Default for Replayer {
    fn default() -> Self {
        Self::with(Workflows::default(), Converter::default())
    }
}

impl Replayer {
    pub(crate) fn with(workflows: Workflows, converter: Converter) -> Self {
        Self { workflows: Arc::new(workflows), converter, threads: Threads::new(1, BLOCKING_LIMIT) }
    }

    /// A replayer that knows no workflows yet. See also [`Worker::replayer`](crate::Worker::replayer).
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a workflow under its function's name.
    #[track_caller]
    pub fn workflow<I: Data, O: Data, Fut: Future<Output = Result<O>> + 'static>(
        self,
        function: impl Fn(Context, I) -> Fut + Copy + Send + Sync + 'static,
    ) -> Self {
        self.workflow_as(function, function)
    }

    /// Adds a workflow under the name of `definition`.
    #[track_caller]
    pub fn workflow_as<I: Data, O: Data, Fut: Future<Output = Result<O>> + 'static>(
        mut self,
        definition: impl Definition<Context, I, O>,
        function: impl Fn(Context, I) -> Fut + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.workflows).add(definition.name(), function);
        self
    }

    /// Reads payloads with this codec.
    pub fn codec(mut self, codec: impl Codec) -> Self {
        self.converter.codec = Some(Arc::new(codec));
        self
    }

    /// Fails, saying where and why, if the code does not do what the history records.
    pub async fn replay(&self, history: History) -> Result<()> {
        self.replay_with(self.converter.clone(), history).await
    }

    /// Replays a file written by `temporal workflow show --output json`, or by the HTTP API with
    /// `?noPayloadShorthand`.
    pub async fn replay_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let cannot_read = |error: Error| error.context(format!("cannot read {}", path.display()));
        let history = read_history(path).await.map_err(cannot_read)?;
        self.replay(history).await
    }

    /// Replays every run that a list query finds. Without a codec of its own, it uses the client's.
    pub async fn replay_matching(&self, client: &Client, query: &str) -> Result<ReplayReport> {
        let converter = if self.converter.codec.is_some() { &self.converter } else { client.converter() };
        let mut report = ReplayReport::default();
        let mut runs = client.list(query);
        while let Some(run) = runs.try_next().await? {
            let history = client.history(&run.workflow_id, &run.run_id).await?;
            match self.replay_with(converter.clone(), history).await {
                Ok(()) => report.passed += 1,
                Err(error) => report.failures.push((run.workflow_id, error)),
            }
        }
        Ok(report)
    }

    async fn replay_with(&self, converter: Converter, history: History) -> Result<()> {
        if history.events.is_empty() {
            return Err(Error::new("the history has no events"));
        }
        let workflows = self.workflows.clone();
        let replayed = async {
            let run = self.threads.host(|| Run::new(workflows, converter, String::new()))?;
            run.call(move |run| run.replay(&history.events)).await
        };
        replayed.await.map_err(|fault| Error::application(&format!("{:?}", fault.cause), fault.message))
    }
}

async fn read_history(path: &Path) -> Result<History> {
    let bytes = tokio::fs::read(path).await?;
    let (json, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(Error::new("it is neither UTF-8 nor UTF-16 with a byte order mark"));
    }
    let answer: api::GetWorkflowExecutionHistoryResponse = api::from_json(json.as_bytes())?;
    if !answer.next_page_token.is_empty() {
        return Err(Error::new("it has a nextPageToken, so it is only one page of a history"));
    }
    // The HTTP API wraps the history in its answer, and the CLI writes it bare.
    let mut history = match answer.history {
        Some(history) => history,
        None => api::from_json(json.as_bytes())?,
    };
    // Older tools spell the types another way, and those read as unspecified.
    for event in &mut history.events {
        if let Some(attributes) = &event.attributes {
            event.event_type = attributes.event_type().into();
        }
    }
    Ok(history)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HISTORY: &str = r#"{"events": [{"eventId": "1", "timerFiredEventAttributes": {"timerId": "é"}}]}"#;

    async fn read(bytes: impl AsRef<[u8]>) -> Result<History> {
        let path = std::env::temp_dir().join(uuid::Uuid::new_v4().to_string());
        std::fs::write(&path, bytes)?;
        let history = read_history(&path).await;
        std::fs::remove_file(&path)?;
        history
    }

    #[tokio::test]
    async fn a_file_may_be_utf_16_or_a_whole_answer_of_the_http_api() -> Result<()> {
        let plain = read(HISTORY).await?;
        assert_eq!(plain.events.len(), 1);
        let marked = format!("\u{feff}{HISTORY}");
        assert_eq!(read(&marked).await?, plain);
        assert_eq!(read(Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes))).await?, plain);
        assert_eq!(read(format!(r#"{{"history": {HISTORY}, "nextPageToken": null}}"#)).await?, plain);
        let page = read(format!(r#"{{"history": {HISTORY}, "nextPageToken": "AQ=="}}"#)).await;
        assert!(page.unwrap_err().to_string().contains("one page"));
        Ok(())
    }
}
