//! Where to connect and how. A URL that names a host says it all, but for the password, so that variables which
//! were meant for `psql` cannot move or weaken it. Any other is completed as `psql` would complete it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use tokio_postgres::Config;

use super::explain;
use crate::Result;
use crate::database::tls::is_loopback;
use crate::database::url::{DatabaseUrl, Options, option};
use crate::error::failed;

/// Each option's environment variable. The options that the driver does not know are here to be refused: to
/// pass over one would weaken a check.
const VARIABLES: [(&str, &str); 19] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("require_auth", "PGREQUIREAUTH"),
];
const HOME_FILES: [(&str, &str); 3] = [
    ("sslrootcert", ".postgresql/root.crt"),
    ("sslcert", ".postgresql/postgresql.crt"),
    ("sslkey", ".postgresql/postgresql.key"),
];

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home_file(name: &str) -> Option<PathBuf> {
    env::home_dir().map(|home| home.join(name)).filter(|path| path.exists())
}

pub fn gather(url: &DatabaseUrl) -> Options {
    let mut options = [url.parts(), join_lists(url.options())].concat();
    if option(&options, "host").or(option(&options, "hostaddr")).is_none() {
        complete(&mut options);
    }
    options
}

/// `host=a&host=b` means `host=a,b`.
fn join_lists(options: Options) -> Options {
    let mut joined = Options::new();
    for (name, value) in options {
        let is_list = ["host", "hostaddr", "port"].contains(&name.as_str());
        match joined.iter_mut().find(|(earlier, _)| is_list && *earlier == name) {
            Some((_, list)) => *list += &format!(",{value}"),
            None => joined.push((name, value)),
        }
    }
    joined
}

/// Adds missing options from the environment, and then from the home folder.
fn complete(options: &mut Options) {
    let asks_for_tls = options.iter().any(|(name, _)| name.starts_with("ssl"));
    for (name, source) in VARIABLES {
        if option(options, name).is_none()
            && let Some(value) = variable(source)
            && !(name == "sslmode" && asks_for_tls && value != "verify-full")
        {
            options.push((name.to_owned(), value));
        }
    }
    if option(options, "sslmode").is_some_and(requires_tls) {
        for (name, file) in HOME_FILES {
            if option(options, name).is_none() {
                options.extend(home_file(file).map(|path| (name.to_owned(), path.display().to_string())));
            }
        }
    }
}

fn requires_tls(sslmode: &str) -> bool {
    !["disable", "allow", "prefer"].contains(&sslmode)
}

pub struct Host {
    /// A name, an address, or the folder of a socket.
    pub name: String,
    /// Spares the lookup of the name.
    address: Option<String>,
    port: String,
}

pub fn hosts(options: &Options) -> Result<Vec<Host>> {
    let list = |name| Vec::from_iter(option(options, name).into_iter().flat_map(|list| list.split(',')));
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len());
    if ports.len() > 1 && ports.len() != count {
        return Err(failed(format!("there are {} ports for {count} hosts", ports.len())));
    }
    let host = |index: usize| {
        let given = |list: &[&str], index: usize| {
            list.get(index).filter(|item| !item.is_empty()).map(|item| item.to_string())
        };
        let port = given(&ports, if ports.len() == 1 { 0 } else { index }).unwrap_or("5432".into());
        let address = given(&addresses, index);
        Some(Host { name: given(&names, index).or(address.clone())?, address, port })
    };
    let hosts = (0..count.max(1)).map(host).collect::<Option<_>>();
    hosts.ok_or_else(|| failed("the URL names no host; for a socket, add ?host=FOLDER"))
}

impl Host {
    pub fn is_socket(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }

    /// The name or address that is dialled.
    pub fn dialled(&self) -> &str {
        if self.is_socket() { "localhost" } else { self.address.as_ref().unwrap_or(&self.name) }
    }

    pub fn is_local(&self) -> bool {
        is_loopback(self.dialled())
    }

    pub fn label(&self) -> String {
        format!("{}:{}", self.name, self.port)
    }

    pub fn config(&self, url: &DatabaseUrl, options: &Options) -> Result<Config> {
        let mut pairs = vec![("application_name", "outlast"), ("keepalives_idle", "60")];
        pairs.extend([("host", self.name.as_str()), ("port", self.port.as_str())]);
        pairs.extend(self.address.as_deref().map(|address| ("hostaddr", address)));
        for (name, value) in options {
            match (name.as_str(), value.as_str()) {
                ("host" | "hostaddr" | "port" | "passfile", _) => {}
                ("target_session_attrs", "primary") => pairs.push(("target_session_attrs", "read-write")),
                ("target_session_attrs", "standby") => pairs.push(("target_session_attrs", "read-only")),
                ("target_session_attrs", "prefer-standby") => pairs.push(("target_session_attrs", "any")),
                pair => pairs.push(pair),
            }
        }
        let quote = |(name, value): &(&str, &str)| {
            format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"))
        };
        let mut config: Config = String::from_iter(pairs.iter().map(quote)).parse().map_err(explain)?;
        let password = || variable("PGPASSWORD").or_else(|| self.password_in_file(options));
        if let Some(password) = url.password().or_else(|| password().map(String::into_bytes)) {
            config.password(password);
        }
        Ok(config)
    }

    /// The file's lines are `host:port:database:user:password`, where `*` matches anything.
    fn password_in_file(&self, options: &Options) -> Option<String> {
        let named = option(options, "passfile").map(str::to_owned).or_else(|| variable("PGPASSFILE"));
        let path = named.map(PathBuf::from).or_else(|| home_file(".pgpass"))?;
        let text =
            read_private(&path).inspect_err(|error| tracing::warn!(%error, "cannot use {path:?}")).ok()?;
        let user =
            option(options, "user").map(str::to_owned).or_else(|| variable("USER")).unwrap_or_default();
        let database = option(options, "dbname").unwrap_or(&user);
        text.lines().filter(|line| !line.starts_with('#')).map(fields).find_map(|fields| {
            let [host, port, line_database, line_user, password, ..] = &fields[..] else { return None };
            let is = |field: &str, wanted: &str| field == "*" || field == wanted;
            let is_host = is(host, &self.name) || self.is_socket() && host == "localhost";
            (is_host && is(port, &self.port) && is(line_database, database) && is(line_user, &user))
                .then(|| password.clone())
        })
    }
}

fn read_private(path: &Path) -> std::io::Result<String> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&fs::metadata(path)?) & 0o077 != 0 {
        return Err(std::io::Error::other("others can read it; its permissions must be 0600"));
    }
    fs::read_to_string(path)
}

/// Splits at each `:` that no `\` comes before.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut letters) = (Vec::new(), String::new(), line.chars());
    while let Some(letter) = letters.next() {
        match letter {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(letters.next().unwrap_or(letter)),
            _ => field.push(letter),
        }
    }
    fields.push(field);
    fields
}
