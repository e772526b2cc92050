//! Reading a run's history: in pages, as it grows, or only its end.

use std::ops::RangeBounds;
use std::sync::Arc;

use bytes::Bytes;
use outlast_core::run::{Run, as_continued};
use outlast_core::{
    Error, EventId, Execution, HistorySlice, NamespaceKey, OwnedRunId, Result, RunId, Selector, WorkflowId,
    require,
};
use outlast_matching::Until;
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::PageToken;
use prost::Message;

use super::{Workflows, member, run_not_found};
use crate::host::Service;
use crate::node::PAGE_BYTES;

/// Far more than a task's two events, and too little to decode to much.
const UNWRITTEN_BYTES_MAX: usize = 64 << 10;

/// Who reads a history, as far as the call's headers say.
#[derive(Clone, Copy, Default)]
pub struct HistoryReader {
    /// It follows `new_execution_run_id` from any close event.
    pub follows_next_run: bool,
    /// It shows history to people, who should not see events that may never be stored.
    pub is_viewer: bool,
    /// It is Temporal's web UI.
    pub is_web_ui: bool,
}

/// What a reader needs of a run, as one step saw it.
struct RunView {
    history_slice: HistorySlice,
    next_event_id: EventId,
    is_open: bool,
    has_successor: bool,
    unwritten: Bytes,
}

impl RunView {
    fn of(run: &Run, ids: impl RangeBounds<EventId>) -> Self {
        Self {
            history_slice: run.history_slice(ids),
            next_event_id: run.next_event_id(),
            is_open: run.is_open(),
            has_successor: run.successor_run_id().is_some(),
            unwritten: run.unwritten_events(),
        }
    }
}

impl Workflows {
    /// How many events a page of history has.
    pub fn page_events(&self, asked: i32) -> i64 {
        let events_max = self.node().limits.history_page_events.clamp(1, i32::MAX as usize) as i64;
        if asked > 0 { events_max.min(asked.into()) } else { events_max }
    }

    pub async fn history(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: GetWorkflowExecutionHistoryRequest,
        reader: HistoryReader,
        until: Until,
    ) -> Result<Spliced<GetWorkflowExecutionHistoryResponse>> {
        let only_close = request.history_event_filter_type() == HistoryEventFilterType::CloseEvent;
        let WorkflowExecution { workflow_id, run_id } = request.execution.unwrap_or_default();
        let workflow_id = WorkflowId(&workflow_id);
        let waits = request.wait_new_event;
        let mut token = read_page_token(&request.next_page_token, OwnedRunId(run_id), EventId::FIRST)?;
        let from = EventId(token.next_event_id);
        let end = token.end_event_id.map(EventId);
        let to = (from + self.page_events(request.maximum_page_size)).min(end.unwrap_or(EventId::MAX));
        // The CLI cannot describe a paused run unless it is given some event as the closing one.
        let shows_end =
            move |run: &Run| !run.is_open() || (!waits && run.status() == WorkflowExecutionStatus::Paused);
        let look = move |run: &Run| {
            if only_close {
                return shows_end(run).then(|| RunView::of(run, run.last_event_id()..));
            }
            let must_wait = waits && run.is_open() && run.next_event_id() <= from;
            (!must_wait).then(|| RunView::of(run, from..to))
        };
        let selector = Selector::run(RunId(&token.run_id));
        let first_look = self.on_execution(namespace, workflow_id, selector, |tx| {
            let run = tx.execution.found();
            let run = run.ok_or_else(|| run_not_found(workflow_id, RunId(&token.run_id)))?;
            token.run_id = run.run_id().into();
            let view = look(run);
            let run_id = run.run_id().to_owned();
            let look_again =
                move |execution: &mut Execution<Run>| look(member(execution, run_id.borrowed())?);
            // A read of the close event waits once even if it does not ask to, as on Temporal.
            let watch = view.is_none().then(|| tx.watch(look_again));
            Ok((view, watch.transpose()?))
        });
        let view = match first_look.await? {
            (_, Some(watch)) => watch.wait(self.node(), &until).await?,
            (view, None) => view,
        };
        let (events, has_next_page) = match view {
            None => (Vec::new(), waits),
            Some(view) if only_close && view.has_successor && !reader.follows_next_run => {
                let events = vec![as_continued(self.node().histories.read_event(&view.history_slice).await?)];
                (vec![History { events }.encode_to_vec().into()], false)
            }
            Some(view) => {
                let mut page = self.node().histories.read_page(&view.history_slice, PAGE_BYTES).await?;
                token.next_event_id = page.ids.end.0;
                let is_last = page.ids.end >= end.unwrap_or(view.next_event_id);
                let (unwritten, has_next_page) = match end {
                    _ if !is_last => (None, true),
                    Some(_) => (Some(token.unwritten.clone()), false),
                    None if waits || reader.is_viewer => (None, waits && view.is_open),
                    None => (Some(view.unwritten), false),
                };
                page.pieces.extend(unwritten);
                (page.pieces, has_next_page)
            }
        };
        let next_page_token = if has_next_page { token.encode_to_vec() } else { Vec::new() };
        let message = GetWorkflowExecutionHistoryResponse { next_page_token, ..Default::default() };
        Ok(Spliced { message, history: Some(events) })
    }
}

/// Where a read goes on, or where it begins if it has no token.
pub fn read_page_token(
    token: &[u8],
    OwnedRunId(run_id): OwnedRunId,
    first_event_id: EventId,
) -> Result<PageToken> {
    if token.is_empty() {
        return Ok(PageToken { run_id, next_event_id: first_event_id.0, ..Default::default() });
    }
    let token = PageToken::decode(token).ok().filter(|token| {
        !token.run_id.is_empty()
            && (1..=token.end_event_id.unwrap_or(i64::MAX)).contains(&token.next_event_id)
            // These go into the response as they are.
            && token.unwritten.len() <= UNWRITTEN_BYTES_MAX
            && History::decode(token.unwritten.clone()).is_ok()
    });
    let token = token.ok_or_else(|| Error::invalid("next_page_token is not valid"))?;
    require!(run_id.is_empty() || run_id == token.run_id, "next_page_token belongs to another run");
    Ok(token)
}
