//! The database that a URL names: how to reach it, what SQL it speaks, and whether it can be trusted.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use url::{Url, form_urlencoded};

use super::pool::{Link, failed};
use super::{mysql, postgres};
use crate::row::Row;
use crate::{FORMAT, Result};

const READERS: usize = 6;

/// The SQL in which databases differ.
pub struct Dialect {
    pub name: &'static str,
    /// The step to each format. Each can be repeated, by many nodes at once, and spares older binaries.
    pub formats: [&'static str; FORMAT as usize],
    /// Gives a row if the tables are there.
    pub find_tables: &'static str,
    /// Gives whether it is a replica, and whether it leaves commits unsynced.
    pub inspect: &'static str,
    /// The settings that make it sync them.
    pub syncing: &'static str,
    pub before_read: &'static str,
    pub begin: &'static str,
    pub begin_snapshot: fn(idle_max: Duration) -> String,
    pub commit: &'static str,
    pub now_us: &'static str,
    /// The machines whose slots are in a bitmap, by the index of alarms. It ends with a condition.
    pub machines_in: fn(bitmap: &str) -> String,
}

pub type Connector = Box<dyn Fn() -> BoxFuture<'static, Result<Box<dyn Link>>> + Send + Sync>;

pub struct Server {
    pub dialect: &'static Dialect,
    pub readers: usize,
    allows_unsynced: bool,
    connector: Connector,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TlsMode {
    Off,
    /// If the server offers it. Neither this nor the next checks who the server is.
    Preferred,
    Required,
    VerifyCa,
    VerifyAll,
}

#[derive(Default)]
pub struct Tls {
    mode: Option<TlsMode>,
    pub ca_file: Option<PathBuf>,
}

impl Tls {
    /// Unless the URL says otherwise, nothing leaves this machine but to a server that has proved its name.
    pub fn mode(&self, is_local: bool) -> Result<TlsMode> {
        match (self.mode, self.ca_file.is_some()) {
            (None, false) if is_local => Ok(TlsMode::Off),
            (None, _) => Ok(TlsMode::VerifyAll),
            (Some(TlsMode::Preferred | TlsMode::Required), true) => Ok(TlsMode::VerifyCa),
            (Some(TlsMode::VerifyCa), false) => Err(failed("sslmode=verify-ca needs sslrootcert=FILE")),
            (Some(mode), _) => Ok(mode),
        }
    }
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl Server {
    /// Takes its own options out of the URL, and leaves the rest to the driver.
    pub fn new(url: &Url) -> Result<Self> {
        let (mut tls, mut readers, mut allows_unsynced, mut rest) =
            (Tls::default(), READERS, false, Vec::new());
        for option in url.query().unwrap_or_default().split('&') {
            let Some((name, value)) = form_urlencoded::parse(option.as_bytes()).next() else { continue };
            let wrong = |expected: &str| failed(format!("{name} must be {expected}, not {value:?}"));
            match &*name {
                "sslmode" | "ssl-mode" => {
                    tls.mode = Some(match &*value.to_lowercase().replace('_', "-") {
                        "disable" | "disabled" => TlsMode::Off,
                        "allow" | "prefer" | "preferred" => TlsMode::Preferred,
                        "require" | "required" => TlsMode::Required,
                        "verify-ca" => TlsMode::VerifyCa,
                        "verify-full" | "verify-identity" => TlsMode::VerifyAll,
                        _ => return Err(wrong("disable, prefer, require, verify-ca or verify-full")),
                    });
                }
                "sslrootcert" if value == "system" => tls.mode = Some(TlsMode::VerifyAll),
                "sslrootcert" | "ssl-ca" => tls.ca_file = Some(PathBuf::from(&*value)),
                "readers" => {
                    let number = value.parse().ok().filter(|number| (1..=1000).contains(number));
                    readers = number.ok_or_else(|| wrong("from 1 to 1000"))?;
                }
                "allow_unsynced" => allows_unsynced = value.parse().map_err(|_| wrong("true or false"))?,
                _ => rest.push(option),
            }
        }
        let mut url = url.clone();
        url.set_query((!rest.is_empty()).then(|| rest.join("&")).as_deref());
        let (dialect, connector) = match url.scheme() {
            "mysql" => (&mysql::DIALECT, mysql::connector(&url, &tls)?),
            _ => (&postgres::DIALECT, postgres::connector(&url, &tls)?),
        };
        Ok(Self { dialect, readers, allows_unsynced, connector })
    }

    pub async fn connect(&self) -> Result<Box<dyn Link>> {
        (self.connector)().await
    }

    /// Asks on each new connection, since a restart or a failover may have changed the answer.
    pub async fn connect_to_primary(&self) -> Result<Box<dyn Link>> {
        let mut link = self.connect().await?;
        let facts: Vec<Row> = link.rows(self.dialect.inspect.to_owned()).try_collect().await?;
        if facts[0].int(0) != 0 {
            Err(failed("the database is read-only, as a replica is"))
        } else if facts[0].int(1) != 0 && !self.allows_unsynced {
            Err(failed(format!(
                "the database does not sync its commits, so a power cut would lose acknowledged work. \
                 Set {}, or add allow_unsynced=true to the URL if that is meant",
                self.dialect.syncing
            )))
        } else {
            Ok(link)
        }
    }
}
