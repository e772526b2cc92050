//! What surrounds every page, and the pages that report a refusal.

use axum::response::{Html, IntoResponse, Response};
use http::StatusCode;
use maud::{DOCTYPE, Markup, html};
use tonic::{Code, Status};

use super::parts::text;
use super::{Visit, session};
use crate::words::visible;

/// Each section's label, its pages, and its icon's SVG path.
const SECTIONS: [(&str, &[&str], &str); 7] = [
    ("Overview", &["overview"], "M2 8h3l2-5 2.5 10 1.5-5h3"),
    ("Workflows", &["workflows", "workflow", "history", "stack"], "M2 4h6M5 8h7M9 12h5"),
    ("Task queues", &["queues", "queue"], "M2 5v6M5.5 5v6M9 8h5M12 5.5 14.5 8 12 10.5"),
    ("Workers", &["workers"], "M4 4h8v8H4zM6.5 1.5V4M9.5 1.5V4M6.5 12v2.5M9.5 12v2.5M1.5 8H4M12 8h2.5"),
    ("Schedules", &["schedules", "schedule"], "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2M8 5v3l2 1.5"),
    ("Namespaces", &["namespaces"], "M2 4h4.5L8 5.5h6V13H2z"),
    ("Nodes", &["nodes"], "M2.5 2.5h11v4h-11zM2.5 9.5h11v4h-11zM5 4.5h0M5 11.5h0"),
];

pub struct Page {
    pub title: String,
    /// How often the browser asks for it again, or zero.
    pub refresh_seconds: u32,
    pub body: Markup,
}

impl Page {
    pub fn new(title: &str, refresh_seconds: u32, body: Markup) -> Self {
        Self { title: visible(title), refresh_seconds, body }
    }

    pub fn render(self, visit: &Visit) -> Html<String> {
        let is_signed_in = session::key(&visit.head.headers).is_some();
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            header.sidebar {
                a.brand href=(visit.link("overview", &[])) {
                    img src="/ui/icon.svg" alt=""; span { "Outlast" }
                }
                a.namespace href=(visit.link("namespaces", &[])) {
                    small { "Namespace" } (text(&visit.client.namespace))
                }
                nav aria-label="Sections" {
                    @for (label, pages, icon_path) in SECTIONS {
                        @let current = pages.contains(&visit.page.as_str()).then_some("page");
                        a href=(visit.link(pages[0], &[])) aria-current=[current] {
                            svg viewBox="0 0 16 16" aria-hidden="true" { path d=(icon_path) {} } (label)
                        }
                    }
                }
                .tools {
                    @if self.refresh_seconds > 0 {
                        button #live aria-pressed="true" title="Pause or resume updates" { "Live" }
                    }
                    button #theme title="Switch between light and dark" { "Theme" }
                    @if is_signed_in {
                        form method="post" action=(visit.link("sign-out", &[])) { button { "Sign out" } }
                    }
                }
            }
            main #main tabindex="-1" data-refresh=(self.refresh_seconds) { (self.body) }
            p #toast role="status" {}
        };
        document(visit, &self.title, body)
    }
}

fn document(visit: &Visit, title: &str, body: Markup) -> Html<String> {
    let codec = visit.site.codec.as_ref();
    let page = html! {
        (DOCTYPE)
        html lang="en" data-codec=[codec.map(|codec| codec.url.as_str().trim_end_matches('/'))]
            data-codec-cookies[codec.is_some_and(|codec| codec.sends_cookies)]
            data-namespace=(visit.client.namespace) {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Outlast" }
                link rel="icon" href="/ui/icon.svg";
                link rel="stylesheet" href="/ui/app.css";
                script src="/ui/app.js" {}
            }
            body { (body) }
        }
    };
    Html(page.into_string())
}

/// A refusal's message, with a capital letter.
pub fn sentence(refusal: &Status) -> String {
    let mut message = visible(refusal.message());
    if let Some(first) = message.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    message
}

pub fn refusal(visit: &Visit, refusal: &Status) -> Response {
    let (code, title) = match refusal.code() {
        Code::Unauthenticated => {
            let form = session::form(visit, &sentence(refusal));
            let body = html! { main.gate { img src="/ui/icon.svg" alt="Outlast"; (form) } };
            return (StatusCode::UNAUTHORIZED, document(visit, "Sign in", body)).into_response();
        }
        Code::PermissionDenied => (StatusCode::FORBIDDEN, "Not allowed"),
        Code::NotFound => (StatusCode::NOT_FOUND, "Not found"),
        Code::InvalidArgument => (StatusCode::BAD_REQUEST, "Not accepted"),
        Code::AlreadyExists | Code::FailedPrecondition => (StatusCode::CONFLICT, "Not possible now"),
        Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "Too busy"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "No answer"),
    };
    let body = html! { header.title.refusal { h1 { (title) } } .outcome { p.error { (sentence(refusal)) } } };
    let may_pass = matches!(code, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS);
    (code, Page::new(title, if may_pass { 2 } else { 0 }, body).render(visit)).into_response()
}
