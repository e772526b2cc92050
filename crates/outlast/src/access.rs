//! `outlast access`: who may call a secured server.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use jiff::{Span, Timestamp, tz::TimeZone};
use outlast_core::access::{KEY_PREFIX, has_expired};
use outlast_core::{Time, wire_span};
use outlast_frontend::security::{new_key, read_text, sha256};
use outlast_proto::access::{Credential, CredentialsRequest, CredentialsResponse, Rotation};
use outlast_proto::api;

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
        #[arg(long, conflicts_with = "key_file")]
        certificate: bool,
        #[command(flatten)]
        key: KeyFlags,
        #[command(flatten)]
        remote: Remote,
    },
    /// Print a new API key for a name that has one. The old key works a little longer.
    Rotate {
        name: String,
        /// How long the old key goes on working. With 0s, it is revoked
        #[arg(long, default_value = "1h", value_name = "DURATION")]
        overlap: Span,
        #[command(flatten)]
        key: KeyFlags,
        #[command(flatten)]
        remote: Remote,
    },
    /// Print who has access.
    List(Remote),
    /// Revoke a name's keys or certificates at once, on every node and every cluster that has the same ones.
    Revoke {
        name: String,
        #[command(flatten)]
        remote: Remote,
    },
    /// Give back access that is suspended because the store is a copy.
    Resume {
        /// Only names that have not been revoked or rotated since the copy was made
        #[arg(required_unless_present = "all", value_name = "NAME")]
        names: Vec<String>,
        /// Every name
        #[arg(long, conflicts_with = "names")]
        all: bool,
        #[command(flatten)]
        remote: Remote,
    },
}

#[derive(Args)]
pub struct KeyFlags {
    /// End the access after this long, as in 12h or 90d [default: never; in a rotation, as for the old key]
    #[arg(long, value_name = "DURATION")]
    expires_in: Option<Span>,
    /// Make no key, and admit the one in this file, which was made for another cluster
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

impl KeyFlags {
    /// Gives the key's SHA-256, and the key itself if it is new.
    fn key(&self) -> Result<(String, Option<String>)> {
        let Some(path) = &self.key_file else {
            let key = new_key();
            return Ok((sha256(&key), Some(key)));
        };
        let text = read_text(path).map_err(anyhow::Error::msg)?;
        // A fast hash would not guard a key that a person chose.
        let digits = text.trim().strip_prefix(KEY_PREFIX).unwrap_or_default();
        ensure!(outlast_core::access::is_sha256(digits), "{path:?} holds no key that Outlast made");
        Ok((sha256(text.trim()), None))
    }

    fn expires_at(&self, now: Timestamp) -> Result<Option<api::Timestamp>> {
        Ok(self.expires_in.map(|span| after(now, span)).transpose()?.and_then(Time::wire))
    }
}

fn after(now: Timestamp, span: Span) -> Result<Time> {
    Ok(now.to_zoned(TimeZone::UTC).checked_add(span)?.timestamp().into())
}

impl Command {
    /// Gives what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let mut request = CredentialsRequest::default();
        let now = Timestamp::now();
        let (remote, new_key) = match self {
            Self::Add { name, permissions, certificate, key, remote } => {
                let (key_sha256, new_key) = if certificate { (String::new(), None) } else { key.key()? };
                let expires_at = key.expires_at(now)?;
                request.add =
                    Some(Credential { name, permissions, key_sha256, expires_at, ..Default::default() });
                (remote, new_key)
            }
            Self::Rotate { name, overlap, key, remote } => {
                let (key_sha256, new_key) = key.key()?;
                let overlap = wire_span(after(now, overlap)? - Time::from(now));
                request.rotate =
                    Some(Rotation { name, key_sha256, expires_at: key.expires_at(now)?, overlap });
                (remote, new_key)
            }
            Self::List(remote) => (remote, None),
            Self::Revoke { name, remote } => {
                request.revoke = Some(name);
                (remote, None)
            }
            Self::Resume { names, all, remote } => {
                request.resume = names;
                request.resumes_all = all;
                (remote, None)
            }
        };
        let CredentialsResponse { credentials, peer_failures, peers_with_namesake } =
            remote.connect().await?.call(request).await?;
        let mut text = new_key.map_or_else(|| show(credentials, now.into()), |key| key + "\n");
        for peer in peers_with_namesake {
            text += &format!(
                "The cluster {peer:?} has another key of that name, which works until you revoke it there.\n"
            );
        }
        if !peer_failures.is_empty() {
            // The command is about to fail, but the change is made, and a new key cannot be shown again.
            crate::say(&text);
        }
        ensure!(
            peer_failures.is_empty(),
            "this cluster has made the change, but a revoked key works on the following until they can be told:\n  {}",
            outlast_ui::visible(&peer_failures.join("; "))
        );
        Ok(text)
    }
}

fn show(credentials: Vec<Credential>, now: Time) -> String {
    let row = |credential: Credential| {
        let proof = if credential.key_sha256.is_empty() { "certificate" } else { "key" };
        let state = match credential.expires_at {
            _ if has_expired(&credential, now) => "expired".to_owned(),
            _ if credential.is_suspended => "suspended".to_owned(),
            Some(at) => format!("until {:.0}", Timestamp::from(Time::from(at))),
            None => "active".to_owned(),
        };
        [
            credential.name,
            proof.to_owned(),
            credential.permissions.join(" ").escape_debug().to_string(),
            state,
        ]
    };
    table(["Name", "Proof", "Permissions", "State"], credentials.into_iter().map(row))
}
