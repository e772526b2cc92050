//! Reading a run's history backwards, from the store or from an archive.
//!
//! `temporal workflow reset --type LastWorkflowTask` reads every page, and resets to the newest completed
//! task of the *last* one. So any page break after that task sends the reset too far back, and finished
//! activities run again. A read such as the CLI's therefore gets the whole history as one page.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use outlast_core::{EventId, NamespaceKey, OwnedRunId, Result};
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::PageToken;
use prost::Message;
use tokio::sync::SemaphorePermit;

use super::Workflows;
use super::budget::Budget;
use super::read::{HistoryReader, read_page_token};
use crate::host::Service;
use crate::node::PAGE_BYTES;

/// What the CLI asks for when it looks for a reset point. Programs that copy it ask for this or more.
const RESET_PAGE_SIZE: i32 = 250;
/// Of the pages over [`PAGE_BYTES`] that a node builds at once. Each may be as large as a history.
pub(super) const LARGE_PAGES_BYTES: usize = 16 << 20;

/// Takes events oldest first, and keeps as many of the newest as fit.
pub struct ReversePage<'a> {
    /// Newest first, each encoded as a `History` of its own.
    events: VecDeque<Vec<u8>>,
    newest_event_id: EventId,
    bytes: usize,
    events_max: i64,
    bytes_max: usize,
    _permit: Option<SemaphorePermit<'a>>,
}

impl<'a> ReversePage<'a> {
    async fn reserve(&mut self, budget: &'a Budget, namespace: NamespaceKey, history_bytes: u64) {
        let bytes = self.bytes_max.min(history_bytes as usize);
        if bytes > PAGE_BYTES {
            self._permit = Some(budget.reserve(namespace, bytes).await);
        }
    }

    /// The oldest event that can be in a page whose newest is `newest_event_id`.
    pub fn reach(&self, newest_event_id: EventId) -> EventId {
        (newest_event_id - self.events_max + 1).max(EventId::FIRST)
    }

    pub fn push(&mut self, event: HistoryEvent) {
        self.newest_event_id = EventId::of(&event);
        let encoded = History { events: vec![event] }.encode_to_vec();
        self.bytes += encoded.len();
        self.events.push_front(encoded);
        while self.events.len() as i64 > self.events_max
            || (self.bytes > self.bytes_max && self.events.len() > 1)
        {
            self.bytes -= self.events.pop_back().map_or(0, |oldest| oldest.len());
        }
    }

    /// `token_from` makes the token of a page whose newest event has the given id.
    pub fn finish(
        self,
        token_from: impl FnOnce(EventId) -> Vec<u8>,
    ) -> Spliced<GetWorkflowExecutionHistoryReverseResponse> {
        let next_event_id = self.newest_event_id - self.events.len() as i64;
        let next_page_token =
            if next_event_id >= EventId::FIRST { token_from(next_event_id) } else { Vec::new() };
        let message = GetWorkflowExecutionHistoryReverseResponse { history: None, next_page_token };
        Spliced { message, history: Some(self.events.into_iter().map(Bytes::from).collect()) }
    }
}

impl Workflows {
    /// An empty page for an archived history of `history_bytes`. A large page waits for room.
    pub async fn archived_reverse_page(
        &self,
        namespace: NamespaceKey,
        page_size: i32,
        reader: HistoryReader,
        history_bytes: u64,
    ) -> ReversePage<'_> {
        let mut page = self.reverse_page(page_size, reader);
        page.reserve(&self.large_archived_pages, namespace, history_bytes).await;
        page
    }

    fn reverse_page(&self, page_size: i32, reader: HistoryReader) -> ReversePage<'_> {
        // Temporal's web UI asks for large pages too, but shows each one as it comes.
        let is_whole = page_size >= RESET_PAGE_SIZE && !reader.is_web_ui;
        ReversePage {
            events: VecDeque::new(),
            newest_event_id: EventId::NONE,
            bytes: 0,
            events_max: if is_whole { i64::MAX } else { self.page_events(page_size) },
            bytes_max: if is_whole { usize::MAX } else { PAGE_BYTES },
            _permit: None,
        }
    }

    pub async fn history_in_reverse(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: GetWorkflowExecutionHistoryReverseRequest,
        reader: HistoryReader,
    ) -> Result<Spliced<GetWorkflowExecutionHistoryReverseResponse>> {
        let WorkflowExecution { workflow_id, run_id } = request.execution.unwrap_or_default();
        let token = read_page_token(&request.next_page_token, OwnedRunId(run_id), EventId::MAX)?;
        let execution = WorkflowExecution { workflow_id, run_id: token.run_id };
        let look = self.on_run(namespace, &execution, |run, _| Ok((run.execution(), run.history_bytes())));
        let (execution, history_bytes) = look.await?;

        let mut page = self.reverse_page(request.maximum_page_size, reader);
        page.reserve(&self.large_pages, namespace, history_bytes).await;
        let history_slice = self.on_run(namespace, &execution, |run, _| {
            let newest = EventId(token.next_event_id).min(run.last_event_id());
            Ok(run.history_slice(page.reach(newest)..=newest))
        });
        let history_slice = history_slice.await?;
        self.node().histories.read_each(history_slice, |event| page.push(event)).await?;
        let run_id = execution.run_id;
        Ok(page.finish(|EventId(next_event_id)| {
            PageToken { run_id, next_event_id, ..Default::default() }.encode_to_vec()
        }))
    }
}
