//! Puts the parts together, and takes them down in order.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use outlast_core::{Error, Time, wire_span};
use outlast_frontend::Frontend;
use outlast_history::{Engine, World};
use outlast_proto::api::RegisterNamespaceRequest;
use outlast_store::{Sqlite, Store};
use outlast_system::{Roots, System};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::Settings;
use crate::settings::IN_MEMORY;

const DEFAULT_RETENTION: Duration = Duration::from_secs(3 * 86_400);
/// How long calls in flight get to finish when the server stops.
const GRACE: Duration = Duration::from_secs(3);

pub(crate) struct RealWorld;

impl World for RealWorld {
    fn now(&self) -> Time {
        jiff::Timestamp::now().into()
    }

    fn entropy(&self) -> u128 {
        uuid::Uuid::new_v4().as_u128()
    }
}

pub struct Server {
    frontend: Arc<Frontend>,
    pub grpc_address: SocketAddr,
    pub http_address: Option<SocketAddr>,
    listeners: JoinSet<()>,
    stop: CancellationToken,
}

impl Server {
    pub async fn start(settings: &Settings) -> Result<Self> {
        Self::start_with(settings, async |_| Ok(())).await
    }

    /// Runs `prepare` before the first call is served.
    pub async fn start_with(
        settings: &Settings,
        prepare: impl AsyncFnOnce(&Engine) -> Result<()>,
    ) -> Result<Self> {
        let grpc = resolve("listen", &settings.listen, settings.allow_anonymous).await?;
        let http = match settings.http_listen.as_str() {
            "" => None,
            address => Some(resolve("http_listen", address, settings.allow_anonymous).await?),
        };
        let store = open_store(settings)?;
        let grpc = bind(grpc).await?;
        let http = if let Some(address) = http { Some(bind(address).await?) } else { None };

        let mut server = Self {
            frontend: start_engine(settings, store, Arc::new(RealWorld), prepare).await?,
            grpc_address: grpc.local_addr()?,
            http_address: http.as_ref().map(TcpListener::local_addr).transpose()?,
            listeners: JoinSet::new(),
            stop: CancellationToken::new(),
        };
        server.listeners.spawn(outlast_frontend::serve_grpc(
            server.frontend.clone(),
            grpc,
            server.stop.clone(),
        ));
        if let Some(http) = http {
            server.listeners.spawn(outlast_frontend::serve_http(http, server.stop.clone()));
        }
        Ok(server)
    }

    /// Ends the polls, lets the other calls finish, and waits for the last commit.
    pub async fn stop(self) {
        self.stop.cancel();
        stop_engine(self.frontend, self.listeners.join_all()).await;
    }
}

pub(crate) fn open_store(settings: &Settings) -> Result<Arc<dyn Store>> {
    let store = match settings.store.as_str() {
        IN_MEMORY => Sqlite::in_memory(),
        path => Sqlite::open(store_file(path)?),
    };
    Ok(Arc::new(store.with_context(|| format!("cannot open the store {:?}", settings.store))?))
}

/// All of a server but its listeners, and so all of an embedded one.
pub(crate) async fn start_engine(
    settings: &Settings,
    store: Arc<dyn Store>,
    world: Arc<dyn World>,
    prepare: impl AsyncFnOnce(&Engine) -> Result<()>,
) -> Result<Arc<Frontend>> {
    let archive_roots = Roots::open(&settings.archive_roots)?;
    let engine = Engine::open(store, world, settings.engine.clone()).await?;
    if engine.shared.directory().iter().next().is_none() {
        register(&engine, "default").await?;
    }
    let system = System::start(&engine, archive_roots);
    prepare(&engine).await?;
    engine.shared.start_timers();
    Ok(Frontend::new(engine, system))
}

/// Ends by closing the store. `calls` is ready once no call is in flight.
pub(crate) async fn stop_engine(frontend: Arc<Frontend>, calls: impl Future) {
    let shared = &frontend.engine().shared;
    shared.drain();
    _ = tokio::time::timeout(GRACE, calls).await;
    shared.stop().await;
    let store = shared.store.clone();
    drop(frontend);
    // A read that nobody waits for any more may still hold the store, and so its lock.
    let released = async {
        while Arc::strong_count(&store) > 1 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    _ = tokio::time::timeout(GRACE, released).await;
}

/// Registers a namespace with the default retention, unless it exists.
pub async fn register(engine: &Engine, name: &str) -> Result<()> {
    let least = Duration::from_secs(engine.shared.limits.retention_seconds_min as u64);
    let request = RegisterNamespaceRequest {
        namespace: name.to_owned(),
        workflow_execution_retention_period: wire_span(DEFAULT_RETENTION.max(least)),
        ..Default::default()
    };
    match engine.namespaces.register(request).await {
        Ok(()) | Err(Error::NamespaceExists(_)) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot register the namespace {name:?}")),
    }
}

pub fn store_file(store: &str) -> Result<&Path> {
    // Only the scheme is shown, since a URL may hold a password.
    let scheme = store.split_once("://").map(|(scheme, _)| scheme);
    ensure!(
        scheme.is_none(),
        "store must be a file or {IN_MEMORY}; {}:// is not supported",
        scheme.unwrap_or_default()
    );
    ensure!(!store.is_empty(), "store is empty");
    Ok(Path::new(store))
}

async fn resolve(setting: &str, address: &str, allow_anonymous: bool) -> Result<SocketAddr> {
    let found = tokio::net::lookup_host(address).await.ok().and_then(|found| found.min());
    let found = found.with_context(|| {
        format!("{setting} must be a host and port, as in 127.0.0.1:7233, not {address:?}")
    })?;
    ensure!(
        allow_anonymous || found.ip().to_canonical().is_loopback(),
        "{setting} is {address}, where anyone on the network could read and change every workflow. \
         Use a loopback address, or pass --allow-anonymous if the network is trusted"
    );
    Ok(found)
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
