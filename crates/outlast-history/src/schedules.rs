//! The service that hosts schedules, and runs their commands among the workflows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use outlast_cluster::{Request, Routed};
use outlast_core::namespace::Namespace;
use outlast_core::run::Ending;
use outlast_core::schedule::{Answer, Schedule, ScheduleCommand, Times};
use outlast_core::search::Query;
use outlast_core::{
    Context, Kind, NamespaceKey, OwnedRunId, Result, Role, RowId, Selector, Shard, require, validate,
};
use outlast_matching::Until;
use outlast_proto::api::*;
use outlast_proto::import::{ImportScheduleRequest, ImportScheduleResponse};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::host::{Host, OutboxRelay, Service, Transaction, Watch};
use crate::node::Node;
use crate::schema::{BulkRound, RunScheduleCommand, WireAnswer};
use crate::workflows::{EndingListener, Workflows};

const COMMANDS_AT_ONCE: usize = 32;
/// A schedule's other commands wait for its round of bulk starts, so that is short.
const BULK_ROUNDS_PER_SECOND: usize = 10;
/// A trigger is durable before this wait, which only lets its caller see the result.
const TRIGGER_WAIT: Duration = Duration::from_secs(2);

pub struct Schedules {
    host: Host<Self>,
    workflows: Arc<Workflows>,
    /// When each namespace may have its next round of bulk starts.
    bulk_rounds: Mutex<BTreeMap<NamespaceKey, Instant>>,
}

impl Service for Schedules {
    type Entity = Schedule;
    type Live = ();

    fn host(&self) -> &Host<Self> {
        &self.host
    }

    fn register_requests(self: &Arc<Self>) {
        self.node().cluster.register::<RunScheduleCommand>(&self.workflows);
        self.node().cluster.register::<BulkRound>(self);
    }

    fn conclude(self: &Arc<Self>, tx: &mut Transaction<Self>) {
        self.send_pending_messages(tx);
    }
}

impl OutboxRelay for Schedules {
    type Message = ScheduleCommand;
    type Answer = Answer;

    fn sender(schedule: &Schedule) -> Option<RowId> {
        schedule.has_commands().then(|| schedule.row_id())
    }

    fn exchange(
        schedule: &mut Schedule,
        cx: &Context,
        answers: Vec<(ScheduleCommand, Answer)>,
    ) -> Vec<ScheduleCommand> {
        for (command, answer) in answers {
            schedule.acknowledge(cx, command, answer);
        }
        schedule.commands(cx)
    }

    async fn deliver_all(
        self: &Arc<Self>,
        from: NamespaceKey,
        commands: Vec<ScheduleCommand>,
    ) -> Vec<(ScheduleCommand, Answer)> {
        let (mut bulk, urgent): (Vec<_>, _) = commands.into_iter().partition(ScheduleCommand::is_bulk);
        let mut answers = self.run_all(from, urgent).await;
        if !bulk.is_empty() {
            bulk.truncate(self.wait_for_round(from, bulk.len()).await);
            answers.extend(self.run_all(from, bulk).await);
        }
        answers
    }
}

impl From<Answer> for WireAnswer {
    fn from(answer: Answer) -> Self {
        let done = Self::default();
        match answer {
            Answer::Done => done,
            Answer::Started { run_id, at, is_gone } => {
                Self { run_id: run_id.into(), started_at: Some(at), is_gone, ..done }
            }
            Answer::IdIsTaken => Self { is_id_taken: true, ..done },
            Answer::Gone => Self { is_gone: true, ..done },
            Answer::Refused(cause) => Self { refusal: Some(cause), ..done },
        }
    }
}

impl From<WireAnswer> for Answer {
    fn from(answer: WireAnswer) -> Self {
        match answer {
            WireAnswer { run_id, started_at: Some(at), is_gone, .. } => {
                Self::Started { run_id: OwnedRunId(run_id), at, is_gone }
            }
            WireAnswer { is_id_taken: true, .. } => Self::IdIsTaken,
            WireAnswer { is_gone: true, .. } => Self::Gone,
            WireAnswer { refusal, .. } => refusal.map_or(Self::Done, Self::Refused),
        }
    }
}

impl Routed for RunScheduleCommand {
    fn shard(&self) -> Shard {
        Role::History.shard_of(self.command.target().map_or("", |(workflow_id, _)| workflow_id))
    }
}

impl Request for RunScheduleCommand {
    const METHOD: &str = "RunScheduleCommand";
    type Service = Workflows;
    type Reply = WireAnswer;

    async fn serve(&self, workflows: &Arc<Workflows>) -> Result<WireAnswer> {
        let Self { namespace, command } = self;
        let Some((workflow_id, selector)) = command.target() else { return Ok(Answer::Done.into()) };
        let step = workflows
            .step(NamespaceKey(*namespace), workflow_id, selector, |tx| command.run(&tx.cx, tx.execution));
        Ok(step.await?.into())
    }
}

impl Routed for BulkRound {
    fn shard(&self) -> Shard {
        NamespaceKey(self.namespace).shard(Role::Worker)
    }
}

impl Request for BulkRound {
    const METHOD: &str = "BulkRound";
    type Service = Schedules;
    type Reply = u64;

    async fn serve(&self, schedules: &Arc<Schedules>) -> Result<u64> {
        let (node, key) = (schedules.node(), NamespaceKey(self.namespace));
        let rate_max = node.limits.backfill_starts_per_second.max(1);
        let own_rate = node.registry.snapshot().by_key(key).map(|it| it.calls_per_second(&node.limits));
        let rate = own_rate.filter(|rate| (1..rate_max).contains(rate)).unwrap_or(rate_max);
        let count = self.wanted.min((rate / BULK_ROUNDS_PER_SECOND).max(1) as u64);
        let begins_at = schedules.reserve_round(key, Duration::from_secs_f64(count as f64 / rate as f64));
        tokio::time::sleep_until(begins_at).await;
        Ok(count)
    }
}

#[async_trait]
impl EndingListener for Schedules {
    /// An ending for a schedule that is gone is dropped.
    async fn take_ending(self: Arc<Self>, namespace: NamespaceKey, id: &str, ending: Ending) -> Result<()> {
        let step = self.step(namespace, id, Selector::Current, |tx| {
            tx.execution.found().map_or(Ok(()), |schedule| schedule.take_ending(ending))
        });
        step.await
    }
}

impl Schedules {
    pub(crate) fn new(node: &Arc<Node>, workflows: Arc<Workflows>) -> Self {
        Self { host: Host::new(node), workflows, bulk_rounds: Mutex::default() }
    }

    pub(crate) fn workflows(&self) -> &Arc<Workflows> {
        &self.workflows
    }

    /// Gives when the round may begin.
    fn reserve_round(&self, namespace: NamespaceKey, length: Duration) -> Instant {
        let now = Instant::now();
        let mut rounds = self.bulk_rounds.lock();
        rounds.retain(|_, next_at| *next_at > now);
        let next_at = rounds.entry(namespace).or_insert(now);
        let begins_at = *next_at;
        *next_at += length;
        begins_at
    }

    /// Gives how many of the `wanted` starts may go now.
    async fn wait_for_round(self: &Arc<Self>, namespace: NamespaceKey, wanted: usize) -> usize {
        let request = BulkRound { namespace: namespace.0, wanted: wanted as u64 };
        self.node().cluster.ask(self, &request).await.unwrap_or(0) as usize
    }

    /// Leaves out the commands that must be run again.
    async fn run_all(
        &self,
        namespace: NamespaceKey,
        commands: Vec<ScheduleCommand>,
    ) -> Vec<(ScheduleCommand, Answer)> {
        let runs =
            stream::iter(commands).map(|command| self.run(namespace, command)).buffered(COMMANDS_AT_ONCE);
        runs.collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    async fn run(
        &self,
        namespace: NamespaceKey,
        command: ScheduleCommand,
    ) -> Option<(ScheduleCommand, Answer)> {
        let request = RunScheduleCommand { namespace: namespace.0, command };
        match self.node().cluster.ask(&self.workflows, &request).await {
            Ok(answer) => Some((request.command, answer.into())),
            Err(error) => {
                tracing::debug!(%error, "a schedule's command will be run again");
                None
            }
        }
    }

    /// A step on a schedule id that comes from a caller, and so must be validated.
    async fn on<T: Send>(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
        input: impl FnOnce(&mut Transaction<Self>) -> Result<T> + Send,
    ) -> Result<T> {
        validate::name(&self.node().limits, "schedule_id", id)?;
        self.step(namespace, id, Selector::Current, input).await
    }

    /// Gives the conflict token.
    pub async fn create(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: CreateScheduleRequest,
    ) -> Result<Vec<u8>> {
        let id = request.schedule_id.clone();
        let step = self.on(namespace, &id, |tx| {
            let trigger = tx.execution.create(&tx.cx, request)?;
            Ok((tx.execution.schedule()?.conflict_token(), watch_trigger(tx, trigger)))
        });
        let (token, trigger) = step.await?;
        self.wait_for(trigger).await;
        Ok(token)
    }

    pub async fn import(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: ImportScheduleRequest,
    ) -> Result<ImportScheduleResponse> {
        let id = request.schedule_id.clone();
        let step = self.on(namespace, &id, |tx| {
            tx.begin_import();
            tx.execution.import(&tx.cx, request)
        });
        step.await
    }

    pub async fn update(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: UpdateScheduleRequest,
    ) -> Result<()> {
        let id = request.schedule_id.clone();
        self.on(namespace, &id, |tx| tx.execution.schedule()?.update(&tx.cx, request)).await
    }

    pub async fn patch(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: PatchScheduleRequest,
    ) -> Result<()> {
        let id = request.schedule_id.clone();
        let step = self.on(namespace, &id, |tx| {
            let trigger = tx.execution.schedule()?.patch(&tx.cx, request)?;
            Ok(watch_trigger(tx, trigger))
        });
        self.wait_for(step.await?).await;
        Ok(())
    }

    async fn wait_for(&self, trigger: Option<Watch<()>>) {
        if let Some(trigger) = trigger {
            let until =
                Until { at: Instant::now() + TRIGGER_WAIT, hurry: self.node().supervisor.draining().clone() };
            // The trigger is durable, so the call succeeds however the wait ends.
            _ = trigger.wait(self.node(), &until).await;
        }
    }

    /// The workflows that it started go on.
    pub async fn delete(self: &Arc<Self>, namespace: NamespaceKey, id: &str) -> Result<()> {
        let deleted = self.on(namespace, id, |tx| tx.execution.schedule().map(Schedule::delete)).await;
        self.or_delete_damaged(deleted, namespace, id, Selector::Current).await
    }

    pub async fn describe(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        id: &str,
    ) -> Result<DescribeScheduleResponse> {
        let step = self.on(namespace, id, |tx| {
            let schedule = tx.execution.schedule()?;
            Ok((schedule.describe(), schedule.future_times(tx.cx.now)))
        });
        let (mut response, mut times) = step.await?;
        response.info.get_or_insert_default().future_action_times = gather(&mut times).await;
        Ok(response)
    }

    pub async fn list(
        &self,
        namespace: &Namespace,
        request: ListSchedulesRequest,
    ) -> Result<ListSchedulesResponse> {
        let (node, size) = (self.node(), request.maximum_page_size);
        let query = Query::parse(&request.query, Schedule::ATTRIBUTE_SCHEMA, namespace, &node.limits)?;
        let listed =
            node.search.list(namespace.key(), Kind::SCHEDULE, query, size, &request.next_page_token).await?;
        let mut schedules = Vec::new();
        for visibility in listed.visibility_records {
            let (mut entry, mut times) = visibility.schedule_entry(namespace, node.world.now())?;
            entry.info.get_or_insert_default().future_action_times = gather(&mut times).await;
            schedules.push(entry);
        }
        Ok(ListSchedulesResponse { schedules, next_page_token: listed.next_page_token })
    }

    pub async fn matching_times(
        self: &Arc<Self>,
        namespace: NamespaceKey,
        request: ListScheduleMatchingTimesRequest,
    ) -> Result<Vec<Timestamp>> {
        let step =
            self.on(namespace, &request.schedule_id, |tx| tx.execution.schedule()?.matching_times(&request));
        let mut times = step.await?;
        let found = gather(&mut times).await;
        require!(!times.have_given_up(), "the spec is too intricate to search so long a period");
        Ok(found)
    }
}

fn watch_trigger(tx: &mut Transaction<Schedules>, trigger: Option<u64>) -> Option<Watch<()>> {
    let trigger = trigger?;
    tx.watch(move |execution| execution.newest().is_none_or(|it| it.has_settled(trigger)).then_some(())).ok()
}

/// An intricate spec is slow to search, so others get to run in between.
async fn gather(times: &mut Times) -> Vec<Timestamp> {
    let mut found = Vec::new();
    loop {
        // Before the first time too: finding that there is none can be the slowest search of all.
        tokio::task::yield_now().await;
        let Some(time) = times.next() else { return found };
        found.extend(time);
    }
}
