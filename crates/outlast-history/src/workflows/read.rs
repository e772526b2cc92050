//! Reading a run's history: in pages, as it grows, or only its end.

use std::sync::Arc;

use bytes::Bytes;
use outlast_core::run::{Run, as_continued};
use outlast_core::{Error, HistorySlice, NamespaceKey, Result, Selector, require};
use outlast_matching::Until;
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::PageToken;
use prost::Message;

use super::dispatch::{PAGE_BYTES, join};
use super::{Workflows, member, run_not_found};

/// Far more than a task's two events, and too little to decode to much.
const UNWRITTEN_BYTES_MAX: usize = 64 << 10;

/// What the caller's headers say of it.
#[derive(Clone, Copy, Default)]
pub struct HistoryReader {
    /// It follows `new_execution_run_id` from any close event.
    pub follows_next_run: bool,
    /// It shows history to people, who should not see events that may never be stored.
    pub is_viewer: bool,
    /// It is Temporal's web UI.
    pub is_web_ui: bool,
}

/// What a run had to offer a reader.
struct Sight {
    history_slice: HistorySlice,
    next_event_id: i64,
    is_open: bool,
    has_successor: bool,
    unwritten: Bytes,
}

impl Sight {
    fn of(run: &Run, ids: std::ops::Range<i64>) -> Self {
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
    pub fn page_events(&self, asked: i32) -> i64 {
        let most = self.shared().limits.history_page_events.clamp(1, i32::MAX as usize) as i32;
        if asked > 0 { asked.min(most) } else { most }.into()
    }

    pub async fn history(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: GetWorkflowExecutionHistoryRequest,
        reader: HistoryReader,
        until: Until,
    ) -> Result<Spliced<GetWorkflowExecutionHistoryResponse>> {
        let only_close = request.history_event_filter_type() == HistoryEventFilterType::CloseEvent;
        let (workflow_execution, waits) = (request.execution.unwrap_or_default(), request.wait_new_event);
        let mut token = place(&request.next_page_token, workflow_execution.run_id, 1)?;
        let from = token.next_event_id;
        let to = from
            .saturating_add(self.page_events(request.maximum_page_size))
            .min(token.end_event_id.unwrap_or(i64::MAX));
        // The CLI cannot describe a paused run unless it is given some event as the closing one.
        let shows_end =
            move |run: &Run| !run.is_open() || (!waits && run.status() == WorkflowExecutionStatus::Paused);
        let look = move |run: &Run| match only_close {
            true => shows_end(run).then(|| Sight::of(run, run.next_event_id() - 1..i64::MAX)),
            false => {
                (!waits || !run.is_open() || run.next_event_id() > from).then(|| Sight::of(run, from..to))
            }
        };
        let first_look = self.on_execution(
            namespace,
            &workflow_execution.workflow_id,
            Selector::run(&token.run_id),
            |tx| {
                let run = tx.execution.found();
                let run = run.ok_or_else(|| run_not_found(&workflow_execution.workflow_id, &token.run_id))?;
                let (sight, run_id) = (look(run), run.run_id().to_owned());
                token.run_id.clone_from(&run_id);
                // A read of the close event waits once even if it does not ask to, as on Temporal.
                let watch =
                    sight.is_none().then(|| tx.watch(move |execution| look(member(execution, &run_id)?)));
                Ok((sight, watch.transpose()?))
            },
        );
        let sight = match first_look.await? {
            (_, Some(watch)) => watch.wait(self.shared(), &until).await?,
            (sight, None) => sight,
        };
        let (events, goes_on) = match sight {
            None => (Bytes::new(), waits),
            Some(sight) if only_close && sight.has_successor && !reader.follows_next_run => {
                let events = vec![as_continued(self.shared().read_event(&sight.history_slice).await?)];
                (History { events }.encode_to_vec().into(), false)
            }
            Some(sight) => {
                let page = self.shared().read(&sight.history_slice, PAGE_BYTES).await?;
                token.next_event_id = page.ids.end;
                let is_last = page.ids.end >= token.end_event_id.unwrap_or(sight.next_event_id);
                match token.end_event_id {
                    _ if !is_last => (page.bytes, true),
                    Some(_) => (join(page.bytes, &token.unwritten), false),
                    None if waits || reader.is_viewer => (page.bytes, waits && sight.is_open),
                    None => (join(page.bytes, &sight.unwritten), false),
                }
            }
        };
        let next_page_token = if goes_on { token.encode_to_vec() } else { Vec::new() };
        let message = GetWorkflowExecutionHistoryResponse { next_page_token, ..Default::default() };
        Ok(Spliced { message, history: Some(events) })
    }
}

/// Where a read goes on, or where it begins if it has no token.
pub fn place(token: &[u8], run_id: String, first_event_id: i64) -> Result<PageToken> {
    if token.is_empty() {
        return Ok(PageToken { run_id, next_event_id: first_event_id, ..Default::default() });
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
