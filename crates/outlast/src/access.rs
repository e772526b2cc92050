//! `outlast access`: who may call a secured server.

use anyhow::Result;
use clap::Subcommand;
use outlast_frontend::security::{new_key, sha256};
use outlast_proto::access::{Credential, CredentialsRequest, CredentialsResponse};

use crate::remote::Remote;
use crate::table::table;

#[derive(Subcommand)]
pub enum Command {
    /// Print a new API key, which cannot be shown again.
    Add {
        /// Names the caller in the log
        name: String,
        /// A role is read, worker, write, admin or metrics. The namespace temporal-system means all
        #[arg(required = true, value_name = "NAMESPACE:ROLE")]
        permissions: Vec<String>,
        /// Make no key, and admit client certificates that have NAME as their common name
        #[arg(long)]
        certificate: bool,
        #[command(flatten)]
        remote: Remote,
    },
    /// Print who has access.
    List(Remote),
    /// End a key's or a certificate's access at once, on every node.
    Revoke {
        name: String,
        #[command(flatten)]
        remote: Remote,
    },
}

impl Command {
    /// Gives what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let (remote, add, revoke, key) = match self {
            Self::Add { name, permissions, certificate, remote } => {
                let key = (!certificate).then(new_key);
                let key_sha256 = key.as_deref().map(sha256).unwrap_or_default();
                (remote, Some(Credential { name, permissions, key_sha256 }), None, key)
            }
            Self::List(remote) => (remote, None, None, None),
            Self::Revoke { name, remote } => (remote, None, Some(name), None),
        };
        let server = remote.connect().await?;
        let CredentialsResponse { credentials } = server.call(CredentialsRequest { add, revoke }).await?;
        let rows = credentials.into_iter().map(|Credential { name, permissions, key_sha256 }| {
            let proof = if key_sha256.is_empty() { "certificate" } else { "key" };
            [name, proof.to_owned(), permissions.join(" ").escape_debug().to_string()]
        });
        Ok(key.map_or_else(|| table(["Name", "Proof", "Permissions"], rows), |key| key + "\n"))
    }
}
