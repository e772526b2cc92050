//! One request for a page: who asks, for what, and the links that lead on from there.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use outlast_proto::api::WorkflowExecution;
use tonic::Status;
use url::form_urlencoded;

use super::{Site, session};
use crate::{Client, Result};

/// No page sends so many, and millions of empty ones would take far more memory than their text.
const PARAMS_MAX: usize = 4096;

/// A query string, or a form.
pub struct Params(pub Vec<(String, String)>);

impl Params {
    pub fn parse(text: &[u8]) -> Self {
        Self(form_urlencoded::parse(text).into_owned().take(PARAMS_MAX).collect())
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Empty if it is not there.
    pub fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }
}

pub struct Visit {
    pub site: Arc<Site>,
    pub client: Client,
    pub page: String,
    pub params: Params,
    pub head: http::request::Parts,
}

impl Visit {
    pub fn new(site: Arc<Site>, segment: &str, page: String, mut head: http::request::Parts) -> Self {
        let namespace = if is_dots(segment) { segment.get(2..).unwrap_or_default() } else { segment };
        let mut client = site.client.in_namespace(namespace);
        if let Some(authorization) = session::authorization(&head.headers) {
            client.headers.insert(http::header::AUTHORIZATION, authorization);
        }
        client.extensions = std::mem::take(&mut head.extensions);
        let params = Params::parse(head.uri.query().unwrap_or_default().as_bytes());
        Self { site, client, page, params, head }
    }

    pub fn param(&self, name: &str) -> &str {
        self.params.get(name)
    }

    /// With no run named, pages follow the workflow's current run.
    pub fn execution(&self) -> WorkflowExecution {
        WorkflowExecution { workflow_id: self.param("id").to_owned(), run_id: self.param("run").to_owned() }
    }

    pub fn page_token(&self) -> Result<Vec<u8>> {
        let token = BASE64_URL_SAFE_NO_PAD.decode(self.param("page"));
        token.map_err(|_| Status::invalid_argument("the link's page is damaged; start from the first page"))
    }

    pub fn link(&self, page: &str, params: &[(&str, &str)]) -> String {
        link(&self.client.namespace, page, params)
    }

    pub fn run_link(&self, page: &str, run: &WorkflowExecution) -> String {
        self.link(page, &[("id", &run.workflow_id), ("run", &run.run_id)])
    }

    /// This page, with some parameters changed. It starts from its first rows unless they say otherwise.
    pub fn link_with(&self, changes: &[(&str, &str)]) -> String {
        let is_kept =
            |name| !matches!(name, "page" | "from") && changes.iter().all(|(changed, _)| *changed != name);
        let kept = self.params.0.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        self.link(
            &self.page,
            &Vec::from_iter(kept.filter(|(name, _)| is_kept(name)).chain(changes.iter().copied())),
        )
    }

    pub fn next_link(&self, token: &[u8]) -> Option<String> {
        (!token.is_empty()).then(|| self.link_with(&[("page", &BASE64_URL_SAFE_NO_PAD.encode(token))]))
    }
}

/// Browsers resolve `.` and `..` however they are written, so a name of dots gets two more.
fn is_dots(name: &str) -> bool {
    name.bytes().all(|byte| byte == b'.')
}

/// Empty parameters are left out.
pub fn link(namespace: &str, page: &str, params: &[(&str, &str)]) -> String {
    let dots = if is_dots(namespace) { ".." } else { "" };
    let segment =
        String::from_iter(form_urlencoded::byte_serialize(namespace.as_bytes())).replace('+', "%20");
    let mut query = form_urlencoded::Serializer::new(String::new());
    match query.extend_pairs(params.iter().filter(|(_, value)| !value.is_empty())).finish() {
        query if query.is_empty() => format!("/ui/{dots}{segment}/{page}"),
        query => format!("/ui/{dots}{segment}/{page}?{query}"),
    }
}
