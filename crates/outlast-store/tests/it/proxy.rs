//! A network between a store and its database that fails at a chosen message.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use crate::databases::Fresh;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The database acts on the message, and the connection breaks before its answer.
    LoseAnswer,
    /// The store's end breaks. The message arrives on `resume`.
    Delay,
    /// So many of the message's bytes arrive, given its length, and the rest on `resume`.
    Pause(fn(usize) -> usize),
}

#[derive(Default)]
pub struct Proxy {
    trap: Mutex<Option<(&'static str, Fault)>>,
    pub sprung: Notify,
    resumed: Notify,
    answered: Notify,
    cut: Notify,
}

impl Proxy {
    /// Starts a proxy, and gives the way to the database through it.
    pub async fn to(database: &Fresh) -> (Arc<Self>, Fresh) {
        let (proxy, listener) = (Arc::<Self>::default(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (port, mut url, shared) = (database.0.port().unwrap(), database.0.clone(), proxy.clone());
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(
                    shared.clone().carry(client, TcpStream::connect(("127.0.0.1", port)).await.unwrap()),
                );
            }
        });
        (proxy, Fresh(url))
    }

    /// Sets a fault for the next message that holds `text`.
    pub fn set(&self, text: &'static str, fault: Fault) {
        *self.trap.lock() = Some((text, fault));
    }

    /// Returns once the database has answered the message, or hung up.
    pub async fn resume(&self) {
        self.resumed.notify_one();
        self.answered.notified().await;
    }

    pub fn cut_all(&self) {
        self.cut.notify_waiters();
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream, mut server: TcpStream) -> std::io::Result<()> {
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        let (message, fault) = loop {
            let message = tokio::select! {
                () = self.cut.notified() => return Ok(()),
                read = client.read(&mut up) => match read? {
                    0 => return Ok(()),
                    length => &up[..length],
                },
                read = server.read(&mut down) => match read? {
                    0 => return Ok(()),
                    length => {
                        client.write_all(&down[..length]).await?;
                        continue;
                    }
                },
            };
            let trap = self.trap.lock().take_if(|(text, _)| String::from_utf8_lossy(message).contains(*text));
            match trap {
                Some((_, fault)) => break (message, fault),
                None => server.write_all(message).await?,
            }
        };
        let (sent, _kept_open) = match fault {
            Fault::LoseAnswer => (message.len(), Some(client)),
            Fault::Pause(sent) => (sent(message.len()), Some(client)),
            Fault::Delay => {
                drop(client);
                (0, None)
            }
        };
        server.write_all(&message[..sent]).await?;
        self.sprung.notify_one();
        if sent < message.len() {
            self.resumed.notified().await;
            _ = server.write_all(&message[sent..]).await;
        }
        _ = server.read(&mut down).await;
        self.answered.notify_one();
        Ok(())
    }
}
