//! The folders and buckets in which the operator allows archives. A URI leads only into one of these.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, RetryConfig};
use outlast_core::access::mask_secrets;
use outlast_core::{Error, Result, require};
use uuid::Uuid;

const SUFFIX_BYTES_MAX: usize = 200;

pub struct Roots(Vec<(String, Place)>);

/// A folder of a store.
#[derive(Clone)]
pub(super) struct Place {
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
}

impl Place {
    pub fn join(self, name: &str) -> Self {
        Self { path: self.path.join(name), ..self }
    }

    pub fn descend(self, path: &str) -> Self {
        path.split_terminator('/').fold(self, Self::join)
    }
}

impl Roots {
    /// `setting` has URIs between commas. Folders are created; no bucket is contacted yet.
    pub fn open(setting: &str) -> Result<Self> {
        let uris =
            setting.split(',').map(|uri| uri.trim().trim_end_matches('/')).filter(|uri| !uri.is_empty());
        let roots = uris.map(|uri| match open(uri) {
            Ok(place) => Ok((uri.to_owned(), place)),
            // A secret may hold a comma, so only the whole setting can be masked.
            Err(cause) => {
                Err(Error::Invalid(format!("cannot use archive_roots {:?}: {cause}", mask_secrets(setting))))
            }
        });
        roots.collect::<Result<_>>().map(Self)
    }

    pub(super) fn first(&self) -> Option<&str> {
        self.0.first().map(|(uri, _)| uri.as_str())
    }

    pub(super) fn resolve(&self, uri: &str) -> Result<Place> {
        require!(!self.0.is_empty(), "this server keeps no archives: its archive_roots setting is empty");
        let within = self.0.iter().filter_map(|(root, place)| {
            let suffix = uri.trim_end_matches('/').strip_prefix(root)?;
            (suffix.is_empty() || suffix.starts_with('/')).then_some((suffix, place))
        });
        let (suffix, root) = within
            .min_by_key(|(suffix, _)| suffix.len())
            .ok_or_else(|| Error::invalid("the archival URI is under none of the server's archive_roots"))?;
        require!(
            suffix.len() <= SUFFIX_BYTES_MAX,
            "the archival URI adds more than {SUFFIX_BYTES_MAX} bytes to its root"
        );
        suffix.split('/').skip(1).try_fold(root.clone(), |place, name| {
            let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each));
            require!(is_plain, "{name:?} in the archival URI must be a letter or digit, then those or - _ .");
            // A namespace's own folder is named by its id, and no other may put things in it.
            require!(Uuid::try_parse(name).is_err(), "the archival URI may not have a UUID as a folder");
            Ok(place.join(name))
        })
    }
}

fn open(uri: &str) -> Result<Place, Box<dyn std::error::Error>> {
    if let Some(folder) = uri.strip_prefix("file://").filter(|folder| folder.starts_with('/')) {
        let mut builder = DirBuilder::new();
        // It will hold payloads, so it is as private as the store.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(folder)?;
        let store = LocalFileSystem::new_with_prefix(folder)?.with_fsync(true);
        return Ok(Place { store: Arc::new(store), path: Path::default() });
    }
    let rest = uri.strip_prefix("s3://").ok_or("it must be file:///FOLDER or s3://BUCKET[/PREFIX]")?;
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    if bucket.is_empty() || !bucket.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each)) {
        return Err("a bucket's name is letters, digits and - _ .".into());
    }
    // Namespaces show their archive's URI to every reader.
    if prefix.contains('?') {
        return Err("a bucket's URI takes no query; credentials come from AWS_* variables".into());
    }
    let builder = s3_from_environment()?;
    // A program that embeds the server may have chosen already.
    #[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Runs and callers try again themselves.
    let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..Default::default() };
    let store = builder.with_bucket_name(bucket).with_retry(retry).build()?;
    Ok(Place { store: Arc::new(store), path: Path::parse(prefix)? })
}

/// The client takes fixed keys, or else renews those of a role: by web identity, the container's, or the instance's.
fn s3_from_environment() -> Result<AmazonS3Builder, &'static str> {
    // The client would take an empty variable for a value.
    let variables = BTreeMap::from_iter(std::env::vars_os().filter_map(|(name, value)| {
        let (name, value) = (name.into_string().ok()?, value.into_string().ok()?);
        (name.starts_with("AWS_") && !value.is_empty()).then_some((name, value))
    }));
    let mut builder = AmazonS3Builder::new();
    for (name, value) in &variables {
        if let Ok(key) = name.to_ascii_lowercase().parse::<AmazonS3ConfigKey>() {
            builder = builder.with_config(key, value);
        }
    }
    // Amazon's own name for this variable is not the client's.
    if let Some(endpoint) = variables.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        builder = builder.with_metadata_endpoint(endpoint.trim_end_matches('/'));
    }
    let setting = |key| builder.get_config_value(&key);
    let endpoint = setting(AmazonS3ConfigKey::S3Endpoint).or(setting(AmazonS3ConfigKey::Endpoint));
    require_usable_credentials(&variables, endpoint.is_some())?;
    Ok(builder.with_allow_http(endpoint.is_some_and(|url| url.starts_with("http://"))))
}

/// The client passes over a source that it cannot use, and would act as the instance where another was meant.
fn require_usable_credentials(
    variables: &BTreeMap<String, String>,
    has_endpoint: bool,
) -> Result<(), &'static str> {
    let is_set = |name: &str| variables.contains_key(name);
    let metadata_disabled = variables.get("AWS_EC2_METADATA_DISABLED").map(|it| it.to_ascii_lowercase());
    let pairs = [
        (
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY go together",
        ),
        (
            "AWS_ROLE_ARN",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "AWS_ROLE_ARN and AWS_WEB_IDENTITY_TOKEN_FILE go together",
        ),
    ];
    for (first, second, complaint) in pairs {
        match (is_set(first), is_set(second)) {
            (true, true) => return Ok(()),
            (false, false) => {}
            _ => return Err(complaint),
        }
    }
    if is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") {
        Ok(())
    } else if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
        let complaint = "AWS_CONTAINER_CREDENTIALS_FULL_URI needs AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";
        is_set("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").then_some(()).ok_or(complaint)
    } else if is_set("AWS_PROFILE") {
        Err("AWS_PROFILE is not read; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or use a role")
    } else if metadata_disabled.as_deref() == Some("true") {
        Err("AWS_EC2_METADATA_DISABLED is set, so a bucket needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    } else if has_endpoint && metadata_disabled.as_deref() != Some("false") {
        // The keys were most likely forgotten, and the role's token must not go to a server that is not Amazon's.
        Err("a bucket at AWS_ENDPOINT_URL needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; \
             to use the EC2 instance's role there, set AWS_EC2_METADATA_DISABLED=false")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    #[track_caller]
    fn check(uri: &str, path: Option<&str>) {
        let root = Place { store: Arc::new(InMemory::new()), path: "top".into() };
        let found = Roots(vec![("file:///srv/old".to_owned(), root)]).resolve(uri);
        assert_eq!(found.ok().as_ref().map(|place| place.path.as_ref()), path);
    }

    #[test]
    fn a_refused_root_does_not_show_its_secret() {
        let error = Roots::open("s3://key:hunter2@bucket/old").err().unwrap().to_string();
        assert!(error.contains("@bucket/old") && !error.contains("hunter2"), "{error}");
    }

    #[test]
    fn a_uri_leads_only_into_a_root() {
        check("file:///srv/old", Some("top"));
        check("file:///srv/old/", Some("top"));
        check("file:///srv/old/team-1/v2.x", Some("top/team-1/v2.x"));
        for suffix in ["er", "/..", "/a/../..", "/.", "//a", "/%2e%2e", "/a\\..", "/a?b", "/a\0", "/é"] {
            check(&format!("file:///srv/old{suffix}"), None);
        }
        check("file:///srv", None);
        check("s3://srv/old", None);
        check(&format!("file:///srv/old/{}", "a".repeat(200)), None);
        check(&format!("file:///srv/old/{}/history", Uuid::nil()), None);
    }
}
