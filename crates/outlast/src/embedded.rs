//! The engine inside a program. Calls take the same path as a server's, but for the socket.

use std::path::Path;
use std::sync::{Arc, Weak};

use outlast_cluster::Cluster;
use outlast_frontend::Frontend;
use outlast_history::World;
use outlast_sdk::client::ClientBuilder;
use outlast_sdk::{Client, Error, Result};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};

use crate::Settings;
use crate::server::{RealWorld, open_store, start_engine, stop_engine};

/// An engine in this process, on the current Tokio runtime. It opens no port.
///
/// It runs until it is [closed](Self::close), or until it and all its clients are dropped. A program
/// may also just exit or crash: whatever a call acknowledged is already on disk.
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
    door: Arc<Door>,
    /// Owns the engine, and stops it when told.
    keeper: JoinHandle<()>,
    stop: CancellationToken,
}

/// What clients hold. It keeps the engine running, but does not keep a closed one's store open.
struct Door {
    frontend: Weak<Frontend>,
    runtime: Handle,
    calls: TaskTracker,
    _stop: DropGuard,
}

impl Embedded {
    /// Opens a store file, or creates it. No other process can open it meanwhile, and `outlast serve`
    /// can afterwards. The name `:memory:` keeps nothing.
    pub async fn open(store: impl AsRef<Path>) -> Result<Self> {
        let (store, mut settings) = (store.as_ref(), Settings::default());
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
            start_engine(settings, store, Cluster::alone(), world, async |_| Ok(())).await
        };
        let frontend = started.await.map_err(|error| Error::new(format!("{error:#}")))?;
        let (stop, calls) = (CancellationToken::new(), TaskTracker::new());
        let door = Arc::new(Door {
            frontend: Arc::downgrade(&frontend),
            runtime: Handle::current(),
            calls: calls.clone(),
            _stop: stop.clone().drop_guard(),
        });
        let (stopped, kept) = (stop.clone().cancelled_owned(), frontend.clone());
        let keeper = tokio::spawn(async move {
            stopped.await;
            calls.close();
            stop_engine(kept, calls.wait()).await;
        });
        Ok((Self { door, keeper, stop }, frontend))
    }

    /// A client of the namespace `default`.
    pub fn client(&self) -> Client {
        self.client_with(Client::builder()).expect("the default settings are valid")
    }

    /// A client with, say, a codec.
    pub fn client_with(&self, settings: ClientBuilder) -> Result<Client> {
        let door = self.door.clone();
        settings.over(tower::service_fn(move |request| door.clone().call(request)))
    }

    /// Ends the calls in flight and lets go of the store. Shut workers down first: later calls fail.
    pub async fn close(self) {
        self.stop.cancel();
        _ = self.keeper.await;
    }
}

impl Door {
    async fn call(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Status> {
        let frontend = self.frontend.upgrade().filter(|_| !self.calls.is_closed());
        let frontend =
            frontend.ok_or_else(|| Status::failed_precondition("the embedded engine is closed"))?;
        // In the caller's own task, a call that was left unpolled would keep its workflow's turn.
        let answer = AbortOnDropHandle::new(self.calls.spawn_on(frontend.answer(request), &self.runtime));
        answer.await.map_err(|error| Status::unavailable(error.to_string()))
    }
}
