//! `outlast secure`: a CA, certificates and a first key. It makes only what is missing.

use std::fmt::Write as _;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use outlast::security::{CA, CERTIFICATE, FIRST_KEY_SHA256, PRIVATE_KEY};
use outlast_frontend::security::{new_key, read_pem, sha256};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

const CA_KEY: &str = "ca.key";
const FIRST_KEY: &str = "admin.api-key";
const DAY: Duration = Duration::from_hours(24);
const CA_DAYS: u32 = 3650;
/// Apple's systems refuse a server's certificate that lasts longer than 825 days.
const CERTIFICATE_DAYS: u32 = 820;

#[derive(clap::Args)]
pub struct Command {
    /// Where to keep them
    folder: PathBuf,
    /// A name or address by which clients reach the server, beside localhost. Replaces its certificate
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Also make a client certificate with this common name
    #[arg(long, value_name = "NAME")]
    client: Vec<String>,
}

impl Command {
    /// Gives what to print.
    pub fn run(self) -> Result<String> {
        let is_plain = |name: &str| name.chars().all(|it| it.is_alphanumeric() || "-_.@".contains(it));
        for name in &self.client {
            ensure!(!name.is_empty() && is_plain(name), "--client {name:?} must be letters, digits and -_.@");
        }
        for host in &self.host {
            let is_name = !host.is_empty() && host.is_ascii() && is_plain(host.trim_start_matches("*."));
            ensure!(
                is_name || host.parse::<std::net::IpAddr>().is_ok(),
                "--host {host:?} must be a bare name or address"
            );
        }
        let folder = &self.folder;
        let mut made = String::new();
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {folder:?}"))?;
        let mut write = |name: &str, text: &str| {
            _ = writeln!(made, "Made {}", folder.join(name).display());
            replace(&folder.join(name), text).with_context(|| format!("cannot write {:?}", folder.join(name)))
        };
        let lacks = |name: &str| !folder.join(name).exists();

        let mut ca = params("Outlast CA", CA_DAYS, Vec::new())?;
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let is_new = lacks(CA);
        if is_new {
            ensure!(
                lacks(CA_KEY),
                "{folder:?} has {CA_KEY} but no {CA}; restore the one, or remove the other"
            );
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            write(CA_KEY, &key.serialize_pem())?;
            write(CA, &ca.self_signed(&key)?.pem())?;
        }
        let mut issue = |[certificate_file, key_file]: [&str; 2], mut params: CertificateParams, purpose| {
            let signer = KeyPair::from_pem(&read_pem(folder.join(CA_KEY)).map_err(anyhow::Error::msg)?)?;
            params.extended_key_usages = vec![purpose];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            let certificate = params.signed_by(&key, &Issuer::from_params(&ca, signer))?;
            write(key_file, &key.serialize_pem())?;
            write(certificate_file, &certificate.pem())
        };
        if is_new || lacks(CERTIFICATE) || !self.host.is_empty() {
            let hosts = ["localhost", "127.0.0.1", "::1"].map(str::to_owned).into_iter().chain(self.host);
            let params = params("Outlast", CERTIFICATE_DAYS, hosts.collect())?;
            issue([CERTIFICATE, PRIVATE_KEY], params, ExtendedKeyUsagePurpose::ServerAuth)?;
        }
        for name in &self.client {
            let files = [&*format!("client-{name}.pem"), &format!("client-{name}.key")];
            issue(files, params(name, CERTIFICATE_DAYS, Vec::new())?, ExtendedKeyUsagePurpose::ClientAuth)?;
        }
        if lacks(FIRST_KEY_SHA256) {
            let key = new_key();
            write(FIRST_KEY, &key)?;
            write(FIRST_KEY_SHA256, &format!("{}@{}", sha256(&key), jiff::Timestamp::now()))?;
        }
        let folder = std::path::absolute(folder)?;
        let [ca, key, folder] = [folder.join(CA), folder.join(FIRST_KEY), folder].map(|path| quoted(&path));
        Ok(format!(
            "{made}\nRun the server:\n  outlast serve --secure {folder}\n\n\
             Call it as its admin, with `temporal` or `outlast`:\n  \
             export TEMPORAL_TLS_SERVER_CA_CERT_PATH={ca} TEMPORAL_API_KEY=$(cat {key})\n"
        ))
    }
}

fn params(common_name: &str, days: u32, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    let now = SystemTime::now();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = (now - DAY).into();
    params.not_after = (now + DAY * days).into();
    Ok(params)
}

/// Only its owner can read the file, and a running server never sees half of it.
fn replace(path: &Path, text: &str) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().expect("it is in the folder"))?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// The path, quoted for a shell.
fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    let is_plain = path.chars().all(|it| it.is_alphanumeric() || "/-_.".contains(it));
    if is_plain { path.into() } else { format!("'{}'", path.replace('\'', r"'\''")) }
}
