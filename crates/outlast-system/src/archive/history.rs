//! An archived history is one object: an encoded `History`, written and read as a stream.

use bytes::{Buf, Bytes, BytesMut};
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use object_store::buffered::BufWriter;
use object_store::{GetOptions, GetRange};
use outlast_core::namespace::Namespace;
use outlast_core::run::as_continued;
use outlast_core::{Error, EventId, HistorySlice, OwnedRunId, Result, WorkflowId};
use outlast_history::HistoryReader;
use outlast_proto::Spliced;
use outlast_proto::api::*;
use outlast_proto::token::{ArchiveBookmarks, PageToken};
use prost::Message;
use prost::encoding::decode_varint;
use tokio::io::AsyncWriteExt;
use uuid::Uuid;

use super::{Archive, PAGE_BYTES, Place, hash, unreadable, unwritable};

/// The least that S3 takes as a part of an upload.
const PART_BYTES: usize = 5 << 20;

impl Archive {
    fn history_place(
        &self,
        uri: &str,
        namespace: &Namespace,
        execution: &WorkflowExecution,
    ) -> Result<Place> {
        let uuid = Uuid::try_parse(&execution.run_id).map_err(|_| Error::invalid("run_id is not a UUID"))?;
        let run_id = uuid.to_string();
        let folder = self.place(uri, namespace, "history")?.join(&run_id[run_id.len() - 2..]);
        Ok(folder.join(&format!("{run_id}_{}.pb", hash(WorkflowId(&execution.workflow_id)))))
    }

    pub(super) async fn put_history(
        &self,
        uri: &str,
        namespace: &Namespace,
        execution: &WorkflowExecution,
        mut events: HistorySlice,
    ) -> Result<()> {
        let Place { store, path } = self.history_place(uri, namespace, execution)?;
        let mut object = BufWriter::with_capacity(store, path, PART_BYTES).with_max_concurrency(1);
        let mut is_whole = false;
        while !is_whole {
            let copied = async {
                let page = self.node.histories.read(&events, PAGE_BYTES).await?;
                is_whole = page.ids.end >= events.stored.end;
                events.stored.start = page.ids.end;
                object.put(page.bytes).await.map_err(unwritable)
            };
            if let Err(error) = copied.await {
                // The first error is the one to report.
                _ = object.abort().await;
                return Err(error);
            }
        }
        object.shutdown().await.map_err(unwritable)
    }

    /// Gives nothing unless `execution` names a run, and that run is in the archive.
    pub(super) async fn open_history(
        &self,
        namespace: &Namespace,
        execution: &WorkflowExecution,
        offset: u64,
    ) -> Result<Option<Source>> {
        let uri = &namespace.config.history_archival_uri;
        if uri.is_empty() || execution.run_id.is_empty() {
            return Ok(None);
        }
        Source::open(self.history_place(uri, namespace, execution)?, offset).await
    }

    pub async fn history(
        &self,
        namespace: &Namespace,
        request: GetWorkflowExecutionHistoryRequest,
        reader: HistoryReader,
    ) -> Result<Option<Spliced<GetWorkflowExecutionHistoryResponse>>> {
        let only_close = request.history_event_filter_type() == HistoryEventFilterType::CloseEvent;
        let WorkflowExecution { workflow_id, run_id } = request.execution.unwrap_or_default();
        let mut token =
            outlast_history::read_page_token(&request.next_page_token, OwnedRunId(run_id), EventId::FIRST)?;
        // A workflow task's history ends in events that were never stored.
        if token.end_event_id.is_some() {
            return Ok(None);
        }
        let execution = WorkflowExecution { workflow_id, run_id: token.run_id.clone() };
        let Some(mut source) = self.open_history(namespace, &execution, token.archive_offset).await? else {
            return Ok(None);
        };

        let count = self.workflows.page_events(request.maximum_page_size) as usize;
        let mut events = Vec::new();
        let mut bytes = 0;
        while (only_close || (events.len() < count && bytes < PAGE_BYTES))
            && let Some(event) = source.next().await?
        {
            if only_close {
                events = vec![event];
            } else if event.event_id >= token.next_event_id {
                bytes += event.encoded_len();
                token.next_event_id = event.event_id + 1;
                events.push(event);
            }
        }
        if only_close && !reader.follows_next_run {
            events = events.into_iter().map(as_continued).collect();
        }
        token.archive_offset = source.offset;
        let message = GetWorkflowExecutionHistoryResponse {
            history: Some(History { events }),
            next_page_token: if source.offset < source.size { token.encode_to_vec() } else { Vec::new() },
            archived: true,
            ..Default::default()
        };
        Ok(Some(Spliced { message, history: None }))
    }

    /// An object can only be read forwards, so each page is read from the last bookmark before it.
    pub async fn history_in_reverse(
        &self,
        namespace: &Namespace,
        request: GetWorkflowExecutionHistoryReverseRequest,
        reader: HistoryReader,
    ) -> Result<Option<Spliced<GetWorkflowExecutionHistoryReverseResponse>>> {
        let WorkflowExecution { workflow_id, run_id } = request.execution.unwrap_or_default();
        let PageToken { run_id, next_event_id: newest, .. } =
            outlast_history::read_page_token(&request.next_page_token, OwnedRunId(run_id), EventId::MAX)?;
        let mut bookmarks = ArchiveBookmarks::decode(request.next_page_token.as_slice())
            .map_err(|_| Error::invalid("next_page_token is not valid"))?;
        let mut marked_offset =
            bookmarks.offset_by_event_id.range(..=newest).next_back().map_or(0, |(_, offset)| *offset);
        let execution = WorkflowExecution { workflow_id, run_id };
        let Some(mut source) = self.open_history(namespace, &execution, marked_offset).await? else {
            return Ok(None);
        };

        let page_size = request.maximum_page_size;
        let mut page =
            self.workflows.archived_reverse_page(namespace.key(), page_size, reader, source.size).await;
        while let Some(event) = source.next().await?.filter(|event| event.event_id <= newest) {
            if source.offset - marked_offset >= PAGE_BYTES as u64 {
                marked_offset = source.offset;
                bookmarks.offset_by_event_id.insert(event.event_id + 1, marked_offset);
            }
            page.push(event);
        }
        Ok(Some(page.finish(|EventId(next_event_id)| {
            let token = PageToken { run_id: execution.run_id, next_event_id, ..Default::default() };
            [token.encode_to_vec(), bookmarks.encode_to_vec()].concat()
        })))
    }
}

/// The events of an object, from some place on.
pub(super) struct Source {
    chunks: BoxStream<'static, object_store::Result<Bytes>>,
    buffer: BytesMut,
    offset: u64,
    size: u64,
}

impl Source {
    async fn open(Place { store, path }: Place, offset: u64) -> Result<Option<Self>> {
        let options =
            GetOptions { range: (offset > 0).then_some(GetRange::Offset(offset)), ..Default::default() };
        match store.get_opts(&path, options).await {
            Ok(object) => Ok(Some(Self {
                size: object.meta.size,
                offset,
                chunks: object.into_stream(),
                buffer: BytesMut::new(),
            })),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(unreadable(error)),
        }
    }

    pub(super) async fn next(&mut self) -> Result<Option<HistoryEvent>> {
        while self.offset < self.size {
            // An event is one byte of field number, its length, and itself.
            if let Some(mut rest) = self.buffer.get(1..)
                && let Ok(length) = decode_varint(&mut rest)
                && let Some(event) = rest.get(..length as usize)
            {
                let taken = self.buffer.len() - rest.len() + event.len();
                let event = HistoryEvent::decode(event).map_err(Error::damaged)?;
                self.buffer.advance(taken);
                self.offset += taken as u64;
                return Ok(Some(event));
            }
            let chunk = self.chunks.try_next().await.map_err(unreadable)?;
            let chunk = chunk.ok_or_else(|| Error::damaged("an archived history is cut short"))?;
            self.buffer.extend_from_slice(&chunk);
        }
        Ok(None)
    }
}
