//! Connections, each used by one blocking thread at a time.

use std::io;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, oneshot};

use crate::Result;
use crate::error::failed;

type Job = Box<dyn FnOnce() + Send>;

pub struct Pool {
    /// The last is taken first, as its caches are warm.
    idle: Mutex<Vec<Member>>,
    pub permits: Arc<Semaphore>,
}

struct Member {
    connection: Connection,
    /// Without a thread of its own, it uses the runtime's.
    thread: Option<mpsc::Sender<Job>>,
}

impl Pool {
    pub fn new(connections: Vec<Connection>) -> Arc<Self> {
        Self::of(connections.into_iter().map(|connection| Member { connection, thread: None }).collect())
    }

    /// For many short jobs. The runtime's threads take turns, and each wakes up to a lock that its waker holds.
    pub fn with_threads(name: &str, connections: Vec<Connection>) -> io::Result<Arc<Self>> {
        let member = |connection| {
            let (thread, jobs) = mpsc::channel::<Job>();
            std::thread::Builder::new()
                .name(name.to_owned())
                .spawn(|| jobs.into_iter().for_each(|job| job()))?;
            Ok(Member { connection, thread: Some(thread) })
        };
        connections.into_iter().map(member).collect::<io::Result<_>>().map(Self::of)
    }

    fn of(members: Vec<Member>) -> Arc<Self> {
        Arc::new(Self { permits: Semaphore::new(members.len()).into(), idle: Mutex::new(members) })
    }

    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_mut(|db| work(db)).await
    }

    pub async fn run_mut<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (pool, mut member) = (self.clone(), self.take());
        let (thread, (reply, done)) = (member.thread.clone(), oneshot::channel());
        let job = move || {
            let result = work(&mut member.connection);
            pool.idle.lock().push(member);
            drop((permit, pool));
            _ = reply.send(result);
        };
        match thread {
            Some(thread) => _ = thread.send(Box::new(job)),
            None => _ = tokio::task::spawn_blocking(job),
        }
        Ok(done.await.map_err(|_| failed("the store's thread has stopped"))??)
    }

    /// For a thread of the runtime's that may block.
    pub fn run_blocking<T>(&self, work: impl FnOnce(&Connection) -> T) -> T {
        let _permit = Handle::current().block_on(self.permits.acquire());
        let member = self.take();
        let result = work(&member.connection);
        self.idle.lock().push(member);
        result
    }

    /// Does nothing if every connection is in use.
    pub fn run_if_idle(&self, work: impl FnOnce(&Connection)) {
        if let Some(member) = self.idle.lock().last() {
            work(&member.connection);
        }
    }

    fn take(&self) -> Member {
        self.idle.lock().pop().expect("there is a connection for each permit")
    }
}
