//! This cluster's name, and its connections to other clusters.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use outlast_core::{Error, Result};
use outlast_frontend::security::read_text;
use outlast_system::replication::{BatchSizes, Link, Site};
use outlast_ui::Api;
use parking_lot::Mutex;
use tonic::Code;

use crate::remote::{Access, Connection, is_connection_error};
use crate::settings::Value;

const CONNECT_WAIT: Duration = Duration::from_secs(3);
/// A poll that was passed on to a cluster that has vanished would otherwise wait out its minute.
const PING_AFTER: Duration = Duration::from_secs(10);
const CONNECTIONS_MAX: usize = 100;
/// The most that a peer can send in one round trip. It has room for all of a standby's batches.
const WINDOW_BYTES: u32 = 16 << 20;

#[derive(Clone, Debug)]
pub struct ReplicationSettings {
    pub cluster_name: String,
    pub api_key_file: String,
    pub tls_ca: String,
    pub tls_certificate: String,
    pub tls_key: String,
}

impl Default for ReplicationSettings {
    fn default() -> Self {
        Self {
            cluster_name: "active".to_owned(),
            api_key_file: String::new(),
            tls_ca: String::new(),
            tls_certificate: String::new(),
            tls_key: String::new(),
        }
    }
}

impl ReplicationSettings {
    pub(crate) fn each(&mut self) -> [(&'static str, &'static str, &mut dyn Value); 5] {
        [
            (
                "cluster_name",
                "What other clusters call this one. The same on every node.",
                &mut self.cluster_name,
            ),
            (
                "replication.api_key_file",
                "A file with this cluster's API key for the others.",
                &mut self.api_key_file,
            ),
            (
                "replication.tls_ca",
                "A PEM file: the CAs of other clusters, if not the system's.",
                &mut self.tls_ca,
            ),
            (
                "replication.tls_certificate",
                "A PEM file: this cluster's client certificate.",
                &mut self.tls_certificate,
            ),
            ("replication.tls_key", "A PEM file: that certificate's private key.", &mut self.tls_key),
        ]
    }

    /// A server that has TLS itself never calls another without.
    pub(crate) fn site(&self, has_tls: bool) -> anyhow::Result<Site> {
        let name = self.cluster_name.clone();
        ensure!((1..=200).contains(&name.len()), "cluster_name must have 1 to 200 bytes");
        ensure!(
            self.tls_certificate.is_empty() == self.tls_key.is_empty(),
            "replication.tls_certificate and replication.tls_key must be set together"
        );
        let path = |path: &String| if path.is_empty() { None } else { Some(PathBuf::from(path)) };
        let access = Access {
            api_key: None,
            tls: has_tls.then_some(true),
            ca: path(&self.tls_ca),
            certificate: path(&self.tls_certificate),
            private_key: path(&self.tls_key),
            server_name: None,
        };
        let link = Connections { access, key_file: path(&self.api_key_file), by_address: Mutex::default() };
        // A file that cannot be read should stop the server now, and not the link later.
        link.access()?;
        Ok(Site { name, link: Arc::new(link), batch_sizes: BatchSizes::default() })
    }
}

struct Connections {
    /// Without the key, which is read for each connection.
    access: Access,
    key_file: Option<PathBuf>,
    by_address: Mutex<BTreeMap<String, Connection>>,
}

impl Connections {
    fn access(&self) -> anyhow::Result<Access> {
        let api_key = self.key_file.as_ref().map(read_text).transpose();
        let api_key = api_key.map_err(|error| anyhow!("replication.api_key_file: {error}"))?;
        Ok(Access { api_key, ..self.access.clone() })
    }

    fn get(&self, address: &str) -> anyhow::Result<Connection> {
        let mut known = self.by_address.lock();
        if let Some(connection) = known.get(address) {
            return Ok(connection.clone());
        }
        if known.len() == CONNECTIONS_MAX {
            known.clear();
        }
        let access = self.access()?;
        let endpoint = access.endpoint(address)?.connect_timeout(CONNECT_WAIT);
        let endpoint = endpoint.http2_keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_AFTER);
        let endpoint = endpoint.initial_connection_window_size(WINDOW_BYTES);
        let connection = access.over(endpoint.connect_lazy())?;
        Ok(known.entry(address.to_owned()).or_insert(connection).clone())
    }
}

#[async_trait]
impl Link for Connections {
    async fn call(
        &self,
        address: &str,
        path: &str,
        headers: Vec<(&'static str, String)>,
        body: Bytes,
    ) -> Result<Bytes> {
        let unreachable =
            |error: anyhow::Error| Error::Unavailable(format!("{address}: {}", error.root_cause()));
        let mut request = http::Request::post(path);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.body(body).map_err(|error| unreachable(error.into()))?;
        Api::call(&self.get(address).map_err(unreachable)?, request).await.map_err(|status| {
            match status.code() {
                _ if is_connection_error(&status) => {
                    // The next connection reads the files again, which may have been renewed.
                    self.by_address.lock().remove(address);
                    unreachable(status.into())
                }
                // It is the link that is refused, and not a client whose call it carries.
                Code::Unauthenticated | Code::PermissionDenied => {
                    // Its key may have been rotated.
                    self.by_address.lock().remove(address);
                    let cause = status.message();
                    Error::Precondition(format!("{address} refuses this cluster's credentials: {cause}"))
                }
                _ => outlast_frontend::to_error(&status),
            }
        })
    }
}
