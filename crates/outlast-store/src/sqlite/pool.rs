//! Connections, each used by one blocking thread at a time.

use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::{Result, StoreError};

pub struct Pool {
    pub idle: Mutex<Vec<Connection>>,
    pub permits: Arc<Semaphore>,
}

impl Pool {
    pub fn new(connections: Vec<Connection>) -> Arc<Self> {
        Arc::new(Self { permits: Semaphore::new(connections.len()).into(), idle: Mutex::new(connections) })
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
        let pool = self.clone();
        let done = tokio::task::spawn_blocking(move || {
            let mut connection = pool.idle.lock().pop().expect("there is a connection for each permit");
            let result = work(&mut connection);
            pool.idle.lock().push(connection);
            drop(permit);
            result
        });
        Ok(done.await.map_err(|error| StoreError::Failed(error.to_string()))??)
    }

    /// For a thread that may block.
    pub fn run_blocking<T>(&self, work: impl FnOnce(&Connection) -> T) -> T {
        let _permit = Handle::current().block_on(self.permits.acquire());
        let connection = self.idle.lock().pop().expect("there is a connection for each permit");
        let result = work(&connection);
        self.idle.lock().push(connection);
        result
    }
}
