//! Signing in. The key stays in a cookie that scripts cannot read, and the server keeps no session.

use axum::response::{IntoResponse, Redirect, Response};
use http::header::{AUTHORIZATION, COOKIE, ORIGIN, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use maud::{Markup, html};
use outlast_proto::api::ListNamespacesRequest;
use tonic::{Code, Status};

use super::{Params, Visit};
use crate::{Result, default};

const COOKIE_START: &str = "outlast_key=";
const COOKIE_RULES: &str = "; Path=/ui/; HttpOnly; SameSite=Strict";
/// Browsers drop a cookie of more than 4,096 bytes without a word.
const KEY_BYTES_MAX: usize = 4000;

pub fn key(headers: &HeaderMap) -> Option<&str> {
    let cookies = headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    cookies
        .filter_map(|cookie| str::from_utf8(cookie).ok())
        .find_map(|it| it.trim().strip_prefix(COOKIE_START))
}

/// A proxy in front may have signed the user in instead.
pub fn authorization(headers: &HeaderMap) -> Option<HeaderValue> {
    key(headers).and_then(bearer).or_else(|| headers.get(AUTHORIZATION).cloned())
}

fn bearer(key: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("Bearer {key}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// `refusal` is why the key that was offered, if any, is no good.
pub fn form(visit: &Visit, refusal: &str) -> Markup {
    let is_retry = visit.page == "sign-in";
    let here = visit.head.uri.path_and_query().filter(|_| visit.head.method != http::Method::POST);
    let next = if is_retry { visit.param("next") } else { here.map_or("", |here| here.as_str()) };
    html! {
        h1 { "Sign in" }
        form method="post" action=(visit.link("sign-in", &[("next", next)])) {
            label { "API key or JWT" input type="password" name="key" required autofocus autocomplete="off"; }
            .outcome aria-live="polite" {
                @if visit.head.method == http::Method::POST || key(&visit.head.headers).is_some() {
                    p.error { (refusal) }
                }
            }
            button.primary { "Sign in" }
        }
    }
}

pub async fn sign_in(visit: &Visit, form: &Params) -> Result<Response> {
    let key = form.get("key").trim().trim_start_matches("Bearer ");
    if key.len() > KEY_BYTES_MAX {
        return Err(Status::unauthenticated(format!(
            "a key may have {KEY_BYTES_MAX} bytes, to fit in a cookie"
        )));
    } else if key.is_empty()
        || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte))
    {
        return Err(Status::unauthenticated("that is no API key or JWT; look for a space or a quote in it"));
    }
    let mut client = visit.client.clone();
    client.headers = HeaderMap::from_iter(bearer(key).map(|value| (AUTHORIZATION, value)));
    match client.call(ListNamespacesRequest { page_size: 1, ..default() }).await {
        Err(refusal) if refusal.code() != Code::PermissionDenied => return Err(refusal),
        _ => {}
    }
    // The origin tells of TLS even where a proxy ends it.
    let is_tls =
        visit.head.headers.get(ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    let cookie = format!("{COOKIE_START}{key}{COOKIE_RULES}{}", if is_tls { "; Secure" } else { "" });
    let is_ours = |next: &&str| next.starts_with("/ui/") && next.bytes().all(|byte| byte.is_ascii_graphic());
    let next = Some(visit.param("next")).filter(is_ours).unwrap_or("/ui/");
    Ok(([(SET_COOKIE, cookie)], Redirect::to(next)).into_response())
}

pub fn sign_out() -> Response {
    ([(SET_COOKIE, format!("{COOKIE_START}{COOKIE_RULES}; Max-Age=0"))], Redirect::to("/ui/")).into_response()
}
