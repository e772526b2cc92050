//! From settings to what guards a server.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use outlast_core::access::is_sha256;
use outlast_frontend::security::{Authorities, FirstKey, Issuer, Tls, TlsFiles, read_text};

use crate::settings::Value;

/// The files in a folder that `outlast secure` made.
pub const CA: &str = "ca.pem";
pub const CERTIFICATE: &str = "server.pem";
pub const PRIVATE_KEY: &str = "server.key";
pub const FIRST_KEY_SHA256: &str = "admin.sha256";

#[derive(Clone, Debug, Default)]
pub struct SecuritySettings {
    pub folder: String,
    pub certificate: String,
    pub private_key: String,
    pub client_ca: String,
    pub requires_client_certificate: bool,
    pub first_key_sha256: String,
    pub jwks: String,
    pub issuer: String,
    pub audience: String,
}

impl SecuritySettings {
    pub(crate) fn each(&mut self) -> [(&'static str, &'static str, &mut dyn Value); 9] {
        [
            ("secure", "A folder from `outlast secure`. It turns on TLS and credentials.", &mut self.folder),
            ("tls.certificate", "A PEM file: the server's certificate and chain.", &mut self.certificate),
            ("tls.key", "A PEM file: that certificate's private key.", &mut self.private_key),
            ("tls.client_ca", "A PEM file: the CAs that sign clients' certificates.", &mut self.client_ca),
            (
                "tls.require_client_certificate",
                "Refuses a connection that has none.",
                &mut self.requires_client_certificate,
            ),
            (
                "auth.admin_sha256",
                "The first API key's HASH@TIME, as in admin.sha256.",
                &mut self.first_key_sha256,
            ),
            ("auth.jwks", "A URL or a file: the keys that sign JWTs.", &mut self.jwks),
            ("auth.issuer", "What a JWT's iss must be.", &mut self.issuer),
            ("auth.audience", "What a JWT's aud must hold.", &mut self.audience),
        ]
    }

    pub fn checks_credentials(&self) -> bool {
        [&self.folder, &self.first_key_sha256, &self.jwks].iter().any(|setting| !setting.is_empty())
    }

    pub fn has_tls(&self) -> bool {
        !self.folder.is_empty() || !self.certificate.is_empty()
    }

    /// A setting of its own goes before the folder's file.
    fn file(&self, setting: &str, name: &str) -> String {
        if setting.is_empty() && !self.folder.is_empty() {
            Path::new(&self.folder).join(name).to_string_lossy().into_owned()
        } else {
            setting.to_owned()
        }
    }

    pub(crate) fn tls(&self) -> Result<Option<Arc<Tls>>> {
        let files = TlsFiles {
            certificate: self.file(&self.certificate, CERTIFICATE),
            key: self.file(&self.private_key, PRIVATE_KEY),
            client_ca: self.file(&self.client_ca, CA),
            requires_client_certificate: self.requires_client_certificate,
        };
        let has_certificate = !files.certificate.is_empty();
        let has_ca = !files.client_ca.is_empty();
        let has_key = !files.key.is_empty();
        ensure!(has_certificate == has_key, "tls.certificate and tls.key must be set together");
        ensure!(has_certificate || !has_ca, "tls.client_ca needs tls.certificate and tls.key");
        ensure!(
            has_ca || !self.requires_client_certificate,
            "tls.require_client_certificate needs tls.client_ca"
        );
        has_certificate.then(|| Tls::open(files).map_err(anyhow::Error::from_boxed)).transpose()
    }

    pub(crate) async fn authorities(&self) -> Result<Option<Authorities>> {
        let is_set = [&self.jwks, &self.issuer, &self.audience].map(|setting| !setting.is_empty());
        ensure!(
            is_set == [true; 3] || is_set == [false; 3],
            "auth.jwks, auth.issuer and auth.audience must be set together"
        );
        let first_key = self.first_key()?;
        let issuer = match self.jwks.as_str() {
            "" => None,
            jwks => {
                let issuer = Issuer::open(&self.issuer, &self.audience, jwks).await;
                Some(issuer.map_err(|error| anyhow!("cannot use auth.jwks: {error}"))?)
            }
        };
        Ok(self.checks_credentials().then_some(Authorities { first_key, issuer }))
    }

    /// The setting is written as `SHA256`, or as `SHA256@TIME` with the time at which the key was made.
    fn first_key(&self) -> Result<Option<FirstKey>> {
        let mut text = self.first_key_sha256.clone();
        if text.is_empty() && !self.folder.is_empty() {
            text = read_text(self.file("", FIRST_KEY_SHA256)).map_err(anyhow::Error::msg)?;
        }
        let (sha256, created_at) = match text.trim().split_once('@') {
            None if text.trim().is_empty() => return Ok(None),
            None => (text.trim().to_lowercase(), None),
            Some((sha256, time)) => (sha256.to_lowercase(), Some(time.parse::<jiff::Timestamp>())),
        };
        // The value is not shown, since it may be the key itself.
        ensure!(is_sha256(&sha256), "the admin key's SHA-256 is not 64 hex digits");
        let created_at =
            created_at.transpose().context("no time follows the @ after the admin key's SHA-256")?;
        Ok(Some(FirstKey { sha256, created_at: created_at.map(Into::into) }))
    }
}
