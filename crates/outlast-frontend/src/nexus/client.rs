//! Calls to outside servers: only under the URLs that the operator has allowed, and never redirected.

use std::collections::BTreeMap;
use std::error::Error as _;

use async_trait::async_trait;
use http::{HeaderMap, HeaderName, HeaderValue};
use outlast_core::nexus::{OPERATION_TOKEN, Outcome, Verdict, handler_failure};
use outlast_core::{Error, Limits, Result, Time, require};
use outlast_history::{Outside, UrlPurpose};
use outlast_proto::api::nexus::request::Variant;
use outlast_proto::api::{callback, nexus};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use super::content::{self, JSON, header};
use super::{STATE, failures};

/// A workflow's own headers must not change where a request goes, or where it ends.
const RESERVED: [&str; 8] =
    ["host", "connection", "content-length", "content-type", "expect", "te", "transfer-encoding", "upgrade"];
const ERROR_KINDS: [(u16, &str); 11] = [
    (400, "BAD_REQUEST"),
    (401, "UNAUTHENTICATED"),
    (403, "UNAUTHORIZED"),
    (404, "NOT_FOUND"),
    (408, "REQUEST_TIMEOUT"),
    (409, "CONFLICT"),
    (429, "RESOURCE_EXHAUSTED"),
    (500, "INTERNAL"),
    (501, "NOT_IMPLEMENTED"),
    (503, "UNAVAILABLE"),
    (520, "UPSTREAM_TIMEOUT"),
];

pub struct NexusClient {
    roots: Vec<Url>,
    callback_url: Option<Url>,
    client: reqwest::Client,
    body_bytes_max: usize,
}

struct Response {
    status: u16,
    headers: HeaderMap,
    body: Vec<u8>,
}

/// No error shows the URL, which may hold a secret.
fn parse(what: &str, text: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(|error| Error::Invalid(format!("{what} is not a URL: {error}")))?;
    require!(matches!(url.scheme(), "http" | "https"), "{what} must begin with http:// or https://");
    require!(url.username().is_empty() && url.password().is_none(), "{what} may not hold a name or password");
    Ok(url)
}

fn is_under(url: &Url, root: &Url) -> bool {
    let rest = url.path().strip_prefix(root.path().trim_end_matches('/'));
    // Some servers decode a path before they resolve it.
    let climbs = |rest: &str| {
        percent_decode_str(rest).decode_utf8_lossy().split(['/', '\\']).any(|it| it.starts_with(".."))
    };
    url.origin() == root.origin()
        && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/') && !climbs(rest))
}

impl NexusClient {
    /// Takes the settings `nexus_allowed_urls` and `nexus_callback_url`. Gives nothing if they allow nothing.
    pub fn new(roots: &str, callback_url: &str, limits: &Limits) -> Result<Option<Self>> {
        let roots = roots.split(',').map(str::trim).filter(|root| !root.is_empty());
        let roots =
            roots.map(|root| parse("an entry of nexus_allowed_urls", root)).collect::<Result<Vec<_>>>()?;
        require!(
            roots.iter().all(|root| root.query().is_none() && !root.as_str().contains(['*', '#'])),
            "an entry of nexus_allowed_urls is a scheme, host, port and path, with no query or wildcard"
        );
        let callback_url = Some(callback_url).filter(|url| !url.is_empty());
        let callback_url = callback_url.map(|url| parse("nexus_callback_url", url)).transpose()?;
        if roots.is_empty() {
            return Ok(None);
        }
        #[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let client = builder.user_agent("outlast").build().map_err(describe)?;
        Ok(Some(Self { roots, callback_url, client, body_bytes_max: limits.request_bytes }))
    }

    fn allow(&self, url: Url) -> Result<Url> {
        let is_allowed = self.roots.iter().any(|root| is_under(&url, root));
        require!(is_allowed, "the URL is under none of those in the setting nexus_allowed_urls");
        Ok(url)
    }

    fn callback_url(&self) -> Result<&Url> {
        self.callback_url
            .as_ref()
            .ok_or_else(|| Error::invalid("an outside endpoint needs the setting nexus_callback_url"))
    }

    /// The error is the outcome of a call that got no usable answer.
    async fn post(
        &self,
        url: Url,
        given: impl IntoIterator<Item = (String, String)>,
        (content_type, body): (String, Vec<u8>),
    ) -> Result<Response, Box<Outcome>> {
        let url = self.allow(url).map_err(unavailable)?;
        let mut headers = HeaderMap::new();
        let given = given.into_iter().filter(|(name, _)| !RESERVED.contains(&name.as_str()));
        let own = (!content_type.is_empty()).then(|| ("content-type".to_owned(), content_type));
        for (name, value) in given.chain(own) {
            let (Ok(name), Ok(value)) = (HeaderName::try_from(&name), HeaderValue::try_from(value)) else {
                return Err(
                    Outcome::error("BAD_REQUEST", format!("HTTP cannot carry the header {name:?}")).into()
                );
            };
            headers.insert(name, value);
        }
        let sending = self.client.post(url).headers(headers).body(body).send();
        let mut response = sending.await.map_err(describe).map_err(unavailable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(describe).map_err(unavailable)? {
            if body.len() + chunk.len() > self.body_bytes_max {
                let message = format!("the response exceeds size limit of {} bytes", self.body_bytes_max);
                return Err(malformed(message).into());
            }
            body.extend_from_slice(&chunk);
        }
        Ok(Response { status: response.status().as_u16(), headers: response.headers().clone(), body })
    }

    async fn send(&self, base: &str, request: nexus::Request) -> Result<Outcome, Box<Outcome>> {
        let mut url = parse("the endpoint's URL", base).map_err(unavailable)?;
        let mut headers = BTreeMap::from_iter(request.header);
        match request.variant {
            Some(Variant::StartOperation(start)) => {
                append_to_path(&mut url, &[&start.service, &start.operation])?;
                url.query_pairs_mut()
                    .append_pair("callback", self.callback_url().map_err(unavailable)?.as_str());
                headers.extend(
                    start
                        .callback_header
                        .into_iter()
                        .map(|(name, value)| (format!("nexus-callback-{name}"), value)),
                );
                headers.extend(start.links.iter().map(content::write_link));
                headers.insert("nexus-request-id".to_owned(), start.request_id);
                headers.insert("temporal-nexus-failure-support".to_owned(), "true".to_owned());
                Ok(self.post(url, headers, content::write(start.payload)).await?.into_start())
            }
            Some(Variant::CancelOperation(cancel)) => {
                append_to_path(&mut url, &[&cancel.service, &cancel.operation, "cancel"])?;
                headers.insert(OPERATION_TOKEN.to_owned(), cancel.operation_token);
                let no_content = (String::new(), Vec::new());
                Ok(self.post(url, headers, no_content).await?.into_notice())
            }
            None => unreachable!("a run asks for a start or a cancellation"),
        }
    }
}

#[async_trait]
impl Outside for NexusClient {
    fn approve(&self, url: &str, purpose: UrlPurpose) -> Result<()> {
        match purpose {
            UrlPurpose::Endpoint => {
                self.allow(parse("the endpoint's URL", url)?)?;
                self.callback_url()?;
            }
            UrlPurpose::Callback => {
                self.allow(parse("a callback's URL", url)?)?;
            }
        }
        Ok(())
    }

    fn origin(&self, url: &str) -> String {
        Url::parse(url).map(|url| url.origin().ascii_serialization()).unwrap_or_default()
    }

    async fn request(&self, url: &str, request: nexus::Request) -> Outcome {
        self.send(url, request).await.unwrap_or_else(|outcome| *outcome)
    }

    async fn call_back(
        &self,
        to: callback::Nexus,
        outcome: Outcome,
        started_at: Time,
        closed_at: Time,
    ) -> Outcome {
        let [started, closed] = [started_at, closed_at].map(jiff::Timestamp::from);
        let state = match outcome.verdict() {
            Verdict::Succeeded => "succeeded",
            Verdict::Canceled => "canceled",
            _ => "failed",
        };
        let own = [
            (STATE, state.to_owned()),
            (OPERATION_TOKEN, outcome.token),
            ("nexus-operation-start-time", started.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string()),
            ("nexus-operation-close-time", format!("{closed:.3}")),
        ];
        let mut headers = BTreeMap::from_iter(to.header);
        for (name, value) in own {
            if !value.is_empty() {
                headers.insert(name.to_owned(), value);
            }
        }
        headers.extend(outcome.links.iter().map(content::write_link));
        let body = match outcome.failure {
            Some(failure) => (JSON.to_owned(), failures::to_json(failure).to_string().into()),
            None => content::write(outcome.result),
        };
        let sending = async {
            self.post(parse("a callback's URL", &to.url).map_err(unavailable)?, headers, body).await
        };
        sending.await.map_or_else(|outcome| *outcome, Response::into_notice)
    }
}

/// Adds each name to the URL's path, as one segment.
fn append_to_path(url: &mut Url, names: &[&str]) -> Result<(), Box<Outcome>> {
    // The parser drops the controls, and reads the rest as steps through the path.
    if let Some(name) =
        names.iter().find(|it| matches!(**it, "" | ".") || it.contains("..") || it.contains(char::is_control))
    {
        return Err(Outcome::error("BAD_REQUEST", format!("a URL cannot carry the name {name:?}")).into());
    }
    url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(names);
    Ok(())
}

fn describe(error: reqwest::Error) -> Error {
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    Error::Unavailable(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
}

fn unavailable(error: Error) -> Box<Outcome> {
    Outcome::error("UNAVAILABLE", error).into()
}

fn malformed(message: impl ToString) -> Outcome {
    Outcome::mishap(handler_failure("INTERNAL", failures::retry_behavior(Some(false)), message.to_string()))
}

impl Response {
    fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    fn into_start(self) -> Outcome {
        let links = content::read_links(&self.headers);
        match self.status {
            200 => content::read(&self.headers, self.body)
                .map_or_else(malformed, |result| Outcome { links, ..Outcome::success(Some(result)) }),
            201 => Outcome {
                links,
                ..Outcome::running(self.json()["token"].as_str().unwrap_or_default().into())
            },
            424 => {
                let json = self.json();
                let is_canceled =
                    json["details"]["state"] == "canceled" || header(&self.headers, STATE) == "canceled";
                Outcome::unsuccessful(is_canceled, failures::from_json(&json))
            }
            _ => self.handler_error(),
        }
    }

    /// For a cancellation or a callback, which is only to be heard.
    fn into_notice(self) -> Outcome {
        if (200..300).contains(&self.status) { Outcome::success(None) } else { self.handler_error() }
    }

    fn handler_error(&self) -> Outcome {
        let (status, json) = (self.status, self.json());
        if (300..400).contains(&status) {
            return Outcome::error(
                "UNAVAILABLE",
                format!("status {status} is a redirect, which is not followed"),
            );
        }
        if json["metadata"]["type"] == failures::HANDLER_ERROR {
            return Outcome::mishap(failures::from_json(&json));
        }
        let kind =
            ERROR_KINDS.iter().find(|(known, _)| *known == status).map_or("UNAVAILABLE", |(_, kind)| kind);
        let retry = failures::retry_behavior(
            header(&self.headers, "nexus-request-retryable").to_lowercase().parse().ok(),
        );
        let mut failure = handler_failure(kind, retry, format!("the handler answered with status {status}"));
        failure.cause = json["message"].is_string().then(|| failures::from_json(&json).into());
        Outcome::mishap(failure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(root: &str, allowed: &[&str], refused: &[&str]) {
        let root = parse("root", root).unwrap();
        let passes = |url: &&&str| parse("url", url).is_ok_and(|url| is_under(&url, &root));
        assert_eq!(Vec::from_iter(allowed.iter().chain(refused).filter(passes).copied()), allowed);
    }

    #[test]
    fn a_url_must_share_the_origin_and_whole_segments_of_a_root() {
        check(
            "https://pay.test/nexus/",
            &["https://pay.test/nexus", "HTTPS://PAY.test:443/nexus/a?b", "https://pay.test/nexus/a/../b"],
            &[
                "http://pay.test/nexus",
                "https://pay.test:444/nexus",
                "https://pay.test.other.test/nexus",
                "https://pay.test@other.test/nexus",
                "https://me:secret@pay.test/nexus",
                "https://pay.test/nexus-admin",
                "https://pay.test/nexus/../admin",
                "https://pay.test/nexus/%2e%2E/admin",
                "https://pay.test/nexus/..%2Fadmin",
                "https://pay.test/nexus/a%2f..%5c..%2fadmin",
                "https://pay.test/nexus/..;/admin",
                "file:///nexus",
            ],
        );
        check("http://pay.test", &["http://pay.test", "http://pay.test/any"], &["http://api.pay.test/"]);
    }
}
