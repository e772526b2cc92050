//! Keeps pages from other sites away from a server that their visitor's browser can reach.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::uri::Authority;
use http::{HeaderValue, Method};
use outlast_core::{Error, Result};

/// The host names that the server answers to, beside addresses and `localhost`. Missing, it answers to any.
pub type Hosts = Option<Arc<[String]>>;

const HEADERS: [(&str, &str); 4] = [
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

pub async fn guard(State(hosts): State<Hosts>, request: Request, next: Next) -> Response {
    let mut response = match check(hosts.as_deref(), &request) {
        Ok(()) => next.run(request).await,
        Err(error) => super::api::refusal(error),
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

fn check(hosts: Option<&[String]>, request: &Request) -> Result<()> {
    let text = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let authority = text("host").unwrap_or_default();
    if hosts.is_some_and(|hosts| !is_own(hosts, authority)) {
        return Err(Error::Denied(format!(
            "this server does not answer to {:?}; if it should, add that name to the setting http_hosts",
            format!("{authority:.300}")
        )));
    }
    // A link may be followed from anywhere: the page that it was on learns nothing.
    let is_link = request.method() == Method::GET && text("sec-fetch-dest") == Some("document");
    let is_same_origin = match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => matches!(site, "same-origin" | "none") || is_link,
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, from)| from == authority),
        (None, None) => true,
    };
    if is_same_origin { Ok(()) } else { Err(Error::Denied("pages from other origins may not call".into())) }
}

/// Anyone can have a name of their own lead to this machine, and so make their pages its origin.
fn is_own(hosts: &[String], authority: &str) -> bool {
    authority.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host();
        let mut names = hosts.iter().map(String::as_str).chain(["localhost"]);
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || names.any(|it| it.eq_ignore_ascii_case(host))
    })
}
