//! The web pages: `/ui/NAMESPACE/PAGE?…`. Ids go in the query, where no browser or proxy rewrites them.
//!
//! Checks no roles and no origins. The server does that for each call, and the listener for each request.

mod actions;
mod fields;
mod findings;
mod history;
mod layout;
mod overview;
mod parts;
mod queues;
mod replication;
mod schedules;
mod search;
mod server;
mod session;
mod timeline;
mod visit;
mod workflow;

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use http::HeaderValue;
use http::header::*;
use tonic::Status;
use url::Url;
use visit::{Params, Visit};

use crate::{Api, Client, Result};

/// A payload may be a few mebibytes, and a form's encoding can triple that.
const FORM_BYTES_MAX: usize = 16 << 20;
const ASSETS: [(&str, &str, &str); 3] = [
    ("/ui/app.css", "text/css; charset=utf-8", include_str!("../../assets/app.css")),
    ("/ui/app.js", "text/javascript; charset=utf-8", include_str!("../../assets/app.js")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("../../assets/icon.svg")),
];

/// Browsers call it to decode and encode payloads. This server never does.
pub struct CodecServer {
    url: Url,
    sends_cookies: bool,
}

impl CodecServer {
    pub fn new(url: &str, sends_cookies: bool) -> Result<Self, &'static str> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or("must be an http:// or https:// URL")?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err("must hold no user, password or query, since every page shows it");
        }
        Ok(Self { url, sends_cookies })
    }
}

struct Site {
    client: Client,
    codec: Option<CodecServer>,
}

/// Serves `/` and what is under `/ui/`. `address` is where the commands on the pages should find the server.
pub fn router(api: Arc<dyn Api>, address: Option<String>, codec: Option<CodecServer>) -> axum::Router {
    let codec_origin = codec.as_ref().map(|codec| codec.url.origin().ascii_serialization());
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; base-uri 'none'; \
         form-action 'self'; frame-ancestors 'none'; connect-src 'self' {}",
        codec_origin.unwrap_or_default()
    );
    let headers = [
        (CONTENT_SECURITY_POLICY, HeaderValue::try_from(policy.trim_end()).expect("an origin is ASCII")),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (REFERRER_POLICY, HeaderValue::from_static("same-origin")),
        (CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ];
    let home = get(async || Redirect::to("/ui/"));
    let routes = axum::Router::new()
        .route("/", home.clone())
        .route("/ui", home)
        .route("/ui/", get(redirect_home))
        .route("/ui/{namespace}/{page}", get(serve).post(serve));
    let routes = ASSETS.into_iter().fold(routes, |routes, (path, kind, text)| {
        routes.route(path, get(move || async move { ([(CONTENT_TYPE, kind)], text) }))
    });
    let protect = move |response: Response| std::future::ready((headers.clone(), response));
    let site = Site { client: Client::new(api, String::new(), address), codec };
    routes.route_layer(axum::middleware::map_response(protect)).with_state(Arc::new(site))
}

async fn redirect_home(State(site): State<Arc<Site>>, request: Request) -> Response {
    let visit = Visit::new(site, "default", String::new(), request.into_parts().0);
    server::redirect_home(&visit).await.unwrap_or_else(|refusal| layout::refusal(&visit, &refusal))
}

async fn serve(
    State(site): State<Arc<Site>>,
    Path((namespace, page)): Path<(String, String)>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let is_post = head.method == http::Method::POST;
    let visit = Visit::new(site, &namespace, page, head);
    let answer = if is_post {
        match axum::body::to_bytes(body, FORM_BYTES_MAX).await {
            Ok(form) => actions::perform(&visit, &Params::parse(&form)).await,
            Err(_) => {
                Err(Status::invalid_argument(format!("the form is cut off, or over {FORM_BYTES_MAX} bytes")))
            }
        }
    } else {
        show(&visit).await
    };
    answer.unwrap_or_else(|refusal| layout::refusal(&visit, &refusal))
}

async fn show(visit: &Visit) -> Result<Response> {
    let page = match visit.page.as_str() {
        "overview" => overview::page(visit).await,
        "workflows" => search::page(visit).await,
        "workflow" | "history" | "stack" => workflow::page(visit).await,
        "queues" => queues::list(visit).await,
        "queue" => queues::one(visit).await,
        "workers" => queues::workers(visit).await,
        "schedules" => schedules::list(visit).await,
        "schedule" => schedules::one(visit).await,
        "namespaces" => server::namespaces(visit).await,
        "nodes" => server::nodes(visit).await,
        "events" => history::events(visit).await,
        "handlers" => actions::handlers(visit).await,
        "history.json" => return history::download(visit).await,
        _ => Err(Status::not_found("there is no such page")),
    };
    Ok(page?.render(visit).into_response())
}
