//! The archived list of runs: an encoded `WorkflowExecutionInfo` for each, filed by when it closed.
//!
//! Paths sort as the times do, so a page is a walk down a range of paths, and its token is a path.

use std::ops::Range;

use futures_util::future::try_join_all;
use object_store::ObjectStoreExt;
use outlast_core::namespace::Namespace;
use outlast_core::run::Run;
use outlast_core::search::{Filter, Query, Test, VisibilityRecord, decode_integer, only};
use outlast_core::{Error, Result, Time, WorkflowId, require};
use outlast_proto::api::*;
use prost::Message;

use super::{Archive, PAGE_BYTES, Place, hash, unreadable, unwritable};

const READS_AT_ONCE: usize = 16;
/// A page ends after so many round trips, however few rows it has.
const TRIPS_MAX: usize = 100;

impl Archive {
    pub(super) async fn put_visibility(
        &self,
        uri: &str,
        namespace: &Namespace,
        info: &WorkflowExecutionInfo,
    ) -> Result<()> {
        let WorkflowExecution { workflow_id, run_id } = info.execution.clone().unwrap_or_default();
        let closed_at = path_of(Time::from(info.close_time.unwrap_or_default()).micros);
        let name = format!("{closed_at}_{run_id}_{}.pb", hash(WorkflowId(&workflow_id)));
        let Place { store, path } = self.place(uri, namespace, "visibility")?.descend(&name);
        store.put(&path, info.encode_to_vec().into()).await.map(drop).map_err(unwritable)
    }

    /// The latest to close come first.
    pub async fn list(
        &self,
        namespace: &Namespace,
        request: ListArchivedWorkflowExecutionsRequest,
    ) -> Result<ListArchivedWorkflowExecutionsResponse> {
        let (uri, limits) = (&namespace.config.visibility_archival_uri, &self.node.limits);
        require!(!uri.is_empty(), "namespace {} has no visibility archival", namespace.name());
        let Query { filter, order, group } =
            Query::parse(&request.query, Run::ATTRIBUTE_SCHEMA, namespace, limits)?;
        require!(order.is_empty() && group.is_none(), "a query of the archive has no ORDER BY or GROUP BY");
        let size_max = limits.list_page_rows.max(1);
        let size = match usize::try_from(request.page_size) {
            Ok(size) if (1..size_max).contains(&size) => size,
            _ => size_max,
        };

        let mut walk = Walk::new(self.place(uri, namespace, "visibility")?, &filter);
        if !request.next_page_token.is_empty() {
            let token = String::from_utf8(request.next_page_token).ok().filter(|path| path.contains('/'));
            walk.paths.end =
                token.ok_or_else(|| Error::invalid("next_page_token is not from the archive"))?;
        }
        let mut executions = Vec::new();
        let mut bytes = 0;
        'page: for _ in 0..TRIPS_MAX {
            let Some(runs) = walk.step().await? else {
                return Ok(ListArchivedWorkflowExecutionsResponse {
                    executions,
                    next_page_token: Vec::new(),
                });
            };
            for (path, run) in runs {
                if filter.matches(VisibilityRecord::of_run(&run).attributes()) {
                    if executions.len() == size || bytes > PAGE_BYTES {
                        break 'page;
                    }
                    bytes += run.encoded_len();
                    executions.push(run);
                }
                walk.paths.end = path;
            }
        }
        Ok(ListArchivedWorkflowExecutionsResponse { executions, next_page_token: walk.paths.end.into() })
    }
}

fn path_of(micros: i64) -> String {
    let time = Time { micros: micros.clamp(0, Time::MAX.micros) };
    jiff::Timestamp::from(time).strftime("%F/%H%M/%S%.6f").to_string()
}

/// Goes backwards through the objects whose paths do not rule them out.
struct Walk {
    root: Place,
    paths: Range<String>,
    /// The paths have one of these endings, if the filter names its workflow ids.
    endings: Option<Vec<String>>,
    /// In order. A folder ends in a slash.
    unvisited: Vec<String>,
}

impl Walk {
    fn new(root: Place, filter: &Filter) -> Self {
        let paths = path_of(0)..path_of(i64::MAX);
        let mut walk = Self { root, paths, endings: None, unvisited: vec![String::new()] };
        walk.narrow(filter);
        walk
    }

    /// Leaves out the paths that cannot match the filter.
    fn narrow(&mut self, filter: &Filter) {
        let (name, ranges) = match filter {
            Filter::All(parts) => {
                for part in parts {
                    self.narrow(part);
                }
                return;
            }
            Filter::Is(condition)
                if !condition.is_negated
                    && let Test::Within(ranges) = &condition.test =>
            {
                (&*condition.field.name, ranges)
            }
            _ => return,
        };
        // Nothing closes before it starts.
        if matches!(name, "CloseTime" | "StartTime")
            && let Some(start) = ranges.first().and_then(|range| decode_integer(&range.start))
        {
            self.paths.start = path_of(start).max(self.paths.start.clone());
        }
        if name == "CloseTime"
            && let Some(end) = ranges.last().and_then(|range| decode_integer(&range.end))
        {
            self.paths.end = path_of(end.saturating_add(1)).min(self.paths.end.clone());
        }
        if name == "WorkflowId" && ranges.iter().all(|range| *range == only(range.start.clone())) {
            let ending = |id: &Range<Vec<u8>>| {
                format!("_{}.pb", hash(WorkflowId(&String::from_utf8_lossy(&id.start[1..]))))
            };
            self.endings = Some(ranges.iter().map(ending).collect());
        }
    }

    /// One round trip, which reads some runs or else a folder. Gives nothing at the end.
    async fn step(&mut self) -> Result<Option<Vec<(String, WorkflowExecutionInfo)>>> {
        let is_object = |path: &mut String| path.ends_with(".pb");
        let paths: Vec<_> =
            std::iter::from_fn(|| self.unvisited.pop_if(is_object)).take(READS_AT_ONCE).collect();
        if !paths.is_empty() {
            let runs = try_join_all(paths.iter().map(|path| self.read(path))).await?;
            return Ok(Some(
                paths.into_iter().zip(runs).filter_map(|(path, run)| Some((path, run?))).collect(),
            ));
        }
        let Some(folder) = self.unvisited.pop() else { return Ok(None) };
        let Place { store, path } = self.root.clone().descend(&folder);
        let found = store.list_with_delimiter(Some(&path)).await.map_err(unreadable)?;
        let folders = found
            .common_prefixes
            .iter()
            .filter_map(|prefix| Some(format!("{folder}{}/", prefix.filename()?)));
        let objects = found
            .objects
            .iter()
            .filter_map(|object| Some(format!("{folder}{}", object.location.filename()?)));
        let is_wanted = |path: &String| {
            path.ends_with(".pb")
                && self.endings.as_ref().is_none_or(|all| all.iter().any(|ending| path.ends_with(ending)))
        };
        let is_in_range = |path: &String| {
            *path < self.paths.end && (*path >= self.paths.start || self.paths.start.starts_with(path))
        };
        let mut children: Vec<_> = folders.chain(objects.filter(is_wanted)).filter(is_in_range).collect();
        children.sort();
        if children.is_empty() {
            self.paths.end = folder;
        }
        self.unvisited.extend(children);
        Ok(Some(Vec::new()))
    }

    /// A bucket's own rules may delete an object at any time.
    async fn read(&self, path: &str) -> Result<Option<WorkflowExecutionInfo>> {
        let Place { store, path } = self.root.clone().descend(path);
        match async { store.get(&path).await?.bytes().await }.await {
            Ok(bytes) => WorkflowExecutionInfo::decode(bytes).map(Some).map_err(Error::damaged),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(unreadable(error)),
        }
    }
}
