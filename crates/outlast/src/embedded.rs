//! The engine inside a program. Calls take the same path as a server's, but for the socket.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use outlast_cluster::Cluster;
use outlast_core::wire_span;
use outlast_frontend::Frontend;
use outlast_history::{Engine, World};
use outlast_proto::api::{NamespaceConfig, UpdateNamespaceInfo, UpdateNamespaceRequest};
use outlast_sdk::client::ClientBuilder;
use outlast_sdk::{Client, Error, Result};
use outlast_store::Store;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};

use crate::Settings;
use crate::server::{RealWorld, open_store, register, start_engine, stop_engine};

const NAMESPACE: &str = "default";
/// What a server gives the namespace. Any other retention was somebody's choice.
const SERVER_RETENTION: Duration = Duration::from_hours(3 * 24);
const RETENTION: Duration = Duration::from_hours(200 * 365 * 24);
/// A key in the namespace's data, so that its retention is raised only once.
const RAISED_BY: &str = "retention_raised_by";

/// An engine in this process, on the current Tokio runtime. It opens no port.
///
/// It runs until it is [closed](Self::close), or until it and all its clients are dropped. A program
/// may also just exit or crash: whatever a call acknowledged is already on disk.
///
/// The namespace `default` keeps closed workflows for 200 years, so that a start with `.once()` finds them.
///
/// ```
/// use outlast::sdk::{Context, Result};
///
/// async fn greet(_: Context, name: String) -> Result<String> {
///     Ok(format!("Hello, {name}"))
/// }
///
/// #[tokio::main]
/// async fn main() -> Result<()> {
///     let queue = outlast::Embedded::open(":memory:").await?.client().task_queue("greetings");
///     let worker = queue.worker().workflow(greet).spawn();
///     assert_eq!(queue.start(greet, "greet-ada", "Ada".to_owned()).await?.result().await?, "Hello, Ada");
///     worker.shutdown().await
/// }
/// ```
pub struct Embedded {
    transport: Arc<Transport>,
    /// Owns the engine, and stops it when told.
    engine_task: JoinHandle<()>,
    stop: CancellationToken,
    /// Weak, so that closing lets go of the store.
    store: Weak<Store>,
}

/// What clients hold. It keeps the engine running, but does not keep a closed one's store open.
struct Transport {
    frontend: Weak<Frontend>,
    runtime: Handle,
    calls: TaskTracker,
    _stop: DropGuard,
}

impl Embedded {
    /// Opens a store file, or creates it. No other process can open it meanwhile, and `outlast serve`
    /// can afterwards. The name `:memory:` keeps nothing.
    pub async fn open(store: impl AsRef<Path>) -> Result<Self> {
        let store = store.as_ref();
        let mut settings = Settings::default();
        let not_text = || Error::new(format!("the store's path {store:?} is not UTF-8"));
        settings.store = store.to_str().ok_or_else(not_text)?.to_owned();
        Self::open_with(&settings).await
    }

    /// Takes the store, the cache's size and the limits from `settings`.
    pub async fn open_with(settings: &Settings) -> Result<Self> {
        Ok(Self::open_in(Arc::new(RealWorld), settings).await?.0)
    }

    pub(crate) async fn open_in(world: Arc<dyn World>, settings: &Settings) -> Result<(Self, Arc<Frontend>)> {
        let started = async {
            let store = open_store(settings).await?;
            anyhow::ensure!(
                store.leases().is_none(),
                "an embedded engine needs a file; a database needs a server"
            );
            keep_closed_workflows(settings, store.clone(), world.clone()).await?;
            let (cluster, authorities) = (Cluster::alone(), None);
            let frontend =
                start_engine(settings, store.clone(), cluster, world, authorities, async |_| Ok(())).await?;
            Ok((frontend, store))
        };
        let (frontend, store) = started.await.map_err(|error| Error::new(format!("{error:#}")))?;
        let stop = CancellationToken::new();
        let calls = TaskTracker::new();
        let transport = Arc::new(Transport {
            frontend: Arc::downgrade(&frontend),
            runtime: Handle::current(),
            calls: calls.clone(),
            _stop: stop.clone().drop_guard(),
        });
        let stopped = stop.clone().cancelled_owned();
        let owned_frontend = frontend.clone();
        let weak_store = Arc::downgrade(&store);
        let engine_task = tokio::spawn(async move {
            stopped.await;
            calls.close();
            stop_engine(owned_frontend, store, calls.wait()).await;
        });
        Ok((Self { transport, engine_task, stop, store: weak_store }, frontend))
    }

    pub(crate) fn store(&self) -> Option<Arc<Store>> {
        self.store.upgrade()
    }

    /// A client of the namespace `default`.
    pub fn client(&self) -> Client {
        self.client_with(Client::builder()).expect("the default settings are valid")
    }

    /// A client with, say, a codec.
    pub fn client_with(&self, settings: ClientBuilder) -> Result<Client> {
        let transport = self.transport.clone();
        settings.over(tower::service_fn(move |request| transport.clone().call(request)))
    }

    /// Ends the calls in flight and lets go of the store. Shut workers down first: later calls fail.
    pub async fn close(self) {
        self.stop.cancel();
        _ = self.engine_task.await;
    }
}

/// Uses an engine whose timers never start, or runs that are overdue could expire first.
async fn keep_closed_workflows(
    settings: &Settings,
    store: Arc<Store>,
    world: Arc<dyn World>,
) -> anyhow::Result<()> {
    let engine = Engine::open(store, Cluster::alone(), world, None, settings.engine.clone()).await?;
    let raised = raise_retention(&engine).await;
    engine.node.supervisor.stop().await;
    raised
}

async fn raise_retention(engine: &Engine) -> anyhow::Result<()> {
    if engine.node.registry.snapshot().iter().next().is_none() {
        register(engine, NAMESPACE).await?;
    }
    let is_due = engine.node.registry.snapshot().find(NAMESPACE).is_some_and(|namespace| {
        namespace.retention() == SERVER_RETENTION
            && namespace.replication.is_none()
            && !namespace.info.data.contains_key(RAISED_BY)
    });
    if is_due {
        let data = [(RAISED_BY.to_owned(), "the embedded engine".to_owned())].into_iter().collect();
        let request = UpdateNamespaceRequest {
            update_info: Some(UpdateNamespaceInfo { data, ..Default::default() }),
            config: Some(NamespaceConfig {
                workflow_execution_retention_ttl: wire_span(RETENTION),
                ..Default::default()
            }),
            ..Default::default()
        };
        engine.namespaces.edit(NAMESPACE, |cx, namespace| namespace.update(cx, request)).await?;
    }
    Ok(())
}

impl Transport {
    async fn call(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Status> {
        let frontend = self.frontend.upgrade().filter(|_| !self.calls.is_closed());
        let frontend =
            frontend.ok_or_else(|| Status::failed_precondition("the embedded engine is closed"))?;
        let node = frontend.engine().node.clone();
        // In the caller's own task, a call that was left unpolled would keep its entity lock.
        let answer = AbortOnDropHandle::new(self.calls.spawn_on(frontend.answer(request), &self.runtime));
        tokio::select! {
            biased;
            cause = node.supervisor.failed() => Err(Status::failed_precondition(cause)),
            answer = answer => answer.map_err(|error| Status::unavailable(error.to_string())),
        }
    }
}

#[cfg(test)]
mod tests {
    use outlast_core::Time;
    use outlast_sdk::Context;
    use outlast_sdk::protos::namespace::v1::NamespaceConfig;
    use outlast_sdk::protos::workflowservice::v1::UpdateNamespaceRequest;

    use super::*;

    struct DaysAhead(u64);

    impl World for DaysAhead {
        fn now(&self) -> Time {
            RealWorld.now() + Duration::from_hours(24 * self.0)
        }

        fn entropy(&self) -> u128 {
            RealWorld.entropy()
        }
    }

    /// Gives its own run id. Its timer fires only after older deadlines, such as an expiry, have been met.
    async fn order(ctx: Context, (): ()) -> Result<String> {
        ctx.sleep(Duration::from_millis(100)).await?;
        Ok(ctx.info().run_id)
    }

    async fn order_once(client: Client) -> Result<String> {
        let queue = client.task_queue("orders");
        let worker = queue.worker().workflow(order).spawn();
        queue.start(order, "other", ()).await?.result().await?;
        let run_id = queue.start(order, "order-7", ()).once().await?.result().await?;
        worker.shutdown().await.map(|()| run_id)
    }

    async fn order_on(day: u64, settings: &Settings) -> Result<String> {
        let (engine, _) = Embedded::open_in(Arc::new(DaysAhead(day)), settings).await?;
        let run_id = order_once(engine.client()).await;
        engine.close().await;
        run_id
    }

    fn settings_in(folder: &tempfile::TempDir) -> Settings {
        let mut settings = Settings::default();
        settings.store = folder.path().join("orders.db").display().to_string();
        settings.listen = "127.0.0.1:0".to_owned();
        settings.http_listen = String::new();
        settings
    }

    #[tokio::test]
    async fn once_holds_on_the_fourth_day_and_after_ten_years() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let first = order_on(0, &settings_in(&folder)).await?;
        for day in [4, 3650] {
            assert_eq!(order_on(day, &settings_in(&folder)).await?, first);
        }
        Ok(())
    }

    #[tokio::test]
    async fn once_holds_for_a_run_that_was_stored_to_expire() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let settings = settings_in(&folder);
        let server = crate::Server::start(&settings).await.map_err(Error::new)?;
        let first = order_once(Client::connect(&server.grpc_address.unwrap().to_string()).await?).await?;
        server.stop().await;
        assert_eq!(order_on(4, &settings).await?, first);
        Ok(())
    }

    #[tokio::test]
    async fn a_retention_that_the_program_sets_is_kept() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let settings = settings_in(&folder);
        let engine = Embedded::open_with(&settings).await?;
        let workflow_execution_retention_ttl = SERVER_RETENTION.try_into().ok();
        let config = Some(NamespaceConfig { workflow_execution_retention_ttl, ..Default::default() });
        let request = UpdateNamespaceRequest { namespace: NAMESPACE.into(), config, ..Default::default() };
        engine.client().service().update_namespace(request).await?;
        engine.close().await;
        let first = order_on(0, &settings).await?;
        // What fell due while no engine ran is kept for one more day, and only once.
        assert_eq!(order_on(4, &settings).await?, first);
        assert_ne!(order_on(6, &settings).await?, first);
        Ok(())
    }
}
