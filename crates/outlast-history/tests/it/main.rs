//! What the host does when a step or its commit goes wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use outlast_core::run::{Run, signal_selector};
use outlast_core::{
    Context, EntityId, Error, Kind, NamespaceKey, QueueId, Result, RunId, Selector, Time, WorkflowId,
};
use outlast_history::{Engine, Options, World};
use outlast_matching::{Poll, Until};
use outlast_proto::api::*;
use outlast_store::{Location, Store};
use tempfile::TempDir;

fn namespace(engine: &Engine) -> NamespaceKey {
    engine.node.registry.snapshot().by_name("default").unwrap().key()
}

#[derive(Default)]
struct StoppedClock(AtomicU64);

impl World for StoppedClock {
    fn now(&self) -> Time {
        Time { micros: 1 }
    }

    fn entropy(&self) -> u128 {
        self.0.fetch_add(1, Relaxed).into()
    }
}

struct Fixture {
    engine: Engine,
    store: Arc<Store>,
    /// A way to the file behind the server's back.
    back_door: rusqlite::Connection,
    _folder: TempDir,
}

impl Fixture {
    /// With the workflows `a` and `b`, which have two events each.
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("store.db");
        let store = Location::File(path.clone()).open().await.unwrap();
        let engine = Engine::open(
            store.clone(),
            outlast_cluster::Cluster::alone(),
            Arc::new(StoppedClock::default()),
            None,
            Options::default(),
        )
        .await
        .unwrap();
        let request = RegisterNamespaceRequest {
            namespace: "default".into(),
            workflow_execution_retention_period: Some(Duration { seconds: 3600, nanos: 0 }),
            ..Default::default()
        };
        engine.namespaces.register(request).await.unwrap();
        let fixture =
            Self { engine, store, back_door: rusqlite::Connection::open(path).unwrap(), _folder: folder };
        fixture.start("a").await;
        fixture.start("b").await;
        fixture.store.apply_log().await.unwrap();
        fixture
    }

    async fn start(&self, id: &str) {
        let request = StartWorkflowExecutionRequest {
            workflow_id: id.into(),
            workflow_type: Some("Order".into()),
            task_queue: Some("orders".to_owned().into()),
            ..Default::default()
        };
        let start = self.engine.workflows.on_execution(
            namespace(&self.engine),
            WorkflowId(id),
            Selector::Current,
            |tx| tx.execution.start(&tx.cx, request),
        );
        start.await.unwrap();
    }

    async fn signal(&self, id: &str, request_number: i64) {
        let request_id = format!("00000000-0000-4000-8000-{request_number:012}");
        let selector = signal_selector(RunId::NONE, &request_id);
        let request =
            SignalWorkflowExecutionRequest { signal_name: "nudge".into(), request_id, ..Default::default() };
        let signal =
            self.engine.workflows.on_execution(namespace(&self.engine), WorkflowId(id), selector, |tx| {
                tx.execution.signal(&tx.cx, request)
            });
        signal.await.unwrap();
    }

    async fn on<T: Send>(
        &self,
        id: &str,
        input: impl FnOnce(&mut Run, &Context) -> Result<T> + Send,
    ) -> Result<T> {
        let execution = WorkflowExecution { workflow_id: id.into(), run_id: String::new() };
        self.engine.workflows.on_run(namespace(&self.engine), &execution, input).await
    }

    async fn events(&self, id: &str) -> Result<i64> {
        self.on(id, |run, _| Ok(run.last_event_id().0)).await
    }
}

fn terminate(run: &mut Run, cx: &Context) -> Result<()> {
    run.terminate(cx, Default::default())
}

#[tokio::test]
async fn a_poll_comes_back_empty_if_the_history_of_its_task_has_just_been_deleted() {
    let fixture = Fixture::new().await;
    // The panic puts the run's events out of memory.
    fixture.on::<()>("a", |_, _| panic!("halfway")).await.unwrap_err();
    fixture.back_door.execute("DELETE FROM history", []).unwrap();
    let queue = QueueId::new(namespace(&fixture.engine), TaskQueueType::Workflow, "orders".into());
    let at = tokio::time::Instant::now() + std::time::Duration::from_secs(60);

    let poll = Poll {
        queue,
        identity: String::new(),
        worker_key: String::new(),
        version: None,
        is_sticky: false,
        rate: None,
        now: Time::default(),
        until: Until { at, hurry: Default::default() },
    };
    assert_eq!(fixture.engine.dispatcher.poll(poll).await, Ok(Default::default()));
}

#[tokio::test]
async fn a_resent_signal_takes_effect_once_whatever_the_host_remembers_of_past_runs() {
    let fixture = Fixture::new().await;
    let mut sent = 0;
    // Some runs fit in the filter of past requests, and some overfill it. The last has several pages of aliases.
    for (signals, is_unloaded) in
        [(3, false), (40, false), (300, false), (40, true), (1100, true), (40, false)]
    {
        let events = fixture.events("a").await.unwrap();
        for number in sent..sent + signals {
            fixture.signal("a", number).await;
        }
        sent += signals;
        assert_eq!(fixture.events("a").await, Ok(events + signals));

        fixture.on("a", terminate).await.unwrap();
        fixture.start("a").await;
        if is_unloaded {
            fixture.on::<()>("a", |_, _| panic!("so that `a` is loaded again")).await.unwrap_err();
        }
        // Enough new signals that a filter is made, if there is none.
        for number in sent..sent + 40 {
            fixture.signal("a", number).await;
        }
        sent += 40;
        for number in 0..sent {
            fixture.signal("a", number).await;
        }
        assert_eq!(fixture.events("a").await, Ok(2 + 40));
    }
}

#[tokio::test]
async fn a_panic_fails_its_own_call_and_changes_nothing() {
    let fixture = Fixture::new().await;
    let result = fixture.on::<()>("a", |run, cx| terminate(run, cx).map(|()| panic!("halfway"))).await;
    assert!(matches!(result, Err(Error::Internal(_))), "{result:?}");
    assert_eq!(fixture.events("a").await, Ok(2));
    fixture.on("a", terminate).await.unwrap();
    assert_eq!(fixture.events("a").await, Ok(3));
}

#[tokio::test]
async fn a_broken_invariant_fails_one_transaction_and_spares_the_others() {
    let fixture = Fixture::new().await;
    // A step may create an entity only as `next`. One that is put in place of `current` has no row.
    let mut run = None;
    let (workflows, namespace) = (&fixture.engine.workflows, namespace(&fixture.engine));
    let take = workflows.on_execution(namespace, WorkflowId("a"), Selector::Current, |tx| -> Result<()> {
        run = tx.execution.current.take();
        panic!("so that `a` is loaded again")
    });
    take.await.unwrap_err();
    let put = workflows.on_execution(namespace, WorkflowId("c"), Selector::Current, |tx| {
        tx.execution.current = run;
        Ok(())
    });
    let (broken, neighbour) = tokio::join!(put, fixture.on("b", terminate));
    assert!(matches!(broken, Err(Error::Internal(_))), "{broken:?}");
    assert_eq!(neighbour, Ok(()));
    assert!(matches!(fixture.events("c").await, Err(Error::NotFound(_))));
    assert_eq!(fixture.events("a").await, Ok(2));
}

#[tokio::test]
async fn nothing_is_answered_from_a_write_that_the_store_refuses() {
    let fixture = Fixture::new().await;
    fixture.back_door.execute("UPDATE machines SET version = version + 1 WHERE name = 'a'", []).unwrap();
    // A group that the log does not take goes to the tables, which check it.
    let refuse = "CREATE TRIGGER refuse BEFORE INSERT ON log BEGIN SELECT raise(ABORT, 'too large'); END";
    fixture.back_door.execute(refuse, []).unwrap();
    let (write, read, neighbour) =
        tokio::join!(biased; fixture.on("a", terminate), fixture.events("a"), fixture.on("b", terminate));
    assert!(
        matches!((&write, &read), (Err(Error::Unavailable(_)), Err(Error::Unavailable(_)))),
        "{write:?} {read:?}"
    );
    assert_eq!(neighbour, Ok(()));

    assert_eq!(fixture.events("a").await, Ok(2));
    fixture.on("a", terminate).await.unwrap();
}

#[tokio::test]
async fn a_logged_write_that_the_tables_refuse_stops_only_its_own_workflow() {
    let fixture = Fixture::new().await;
    fixture.back_door.execute("UPDATE machines SET version = version + 7 WHERE name = 'a'", []).unwrap();
    fixture.signal("a", 1).await;
    fixture.signal("b", 1).await;
    fixture.store.apply_log().await.unwrap();

    assert!(matches!(fixture.on("a", terminate).await, Err(Error::Damaged(_))));
    assert!(matches!(fixture.events("a").await, Err(Error::Damaged(_))));
    fixture.on("b", terminate).await.unwrap();
    assert_eq!(fixture.events("b").await, Ok(4));
    let mut faults = Vec::new();
    outlast_history::check(&fixture.store, |fault| faults.push(fault)).await.unwrap();
    assert_eq!(faults[0], "workflow \"a\": the tables refuse its last writes, which wait in the log");

    let namespace = namespace(&fixture.engine);
    let entity_id = EntityId { namespace, kind: Kind::RUN, name: "a".into() };
    let lock = fixture.engine.entities.lock_raw_to_write(entity_id).await.unwrap();
    assert_eq!(lock.delete_damaged(&Selector::Current).await, Ok(true));
    drop(lock);
    fixture.start("a").await;
    assert_eq!(fixture.events("a").await, Ok(2));
    outlast_history::check(&fixture.store, |fault| panic!("{fault}")).await.unwrap();
}
