//! Temporal's HTTP API: each route stands for one method, and each error for its status.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use http::{HeaderMap, HeaderName, Method, StatusCode, header};
use outlast_core::{Error, require};
use prost::Message;
use prost_reflect::DynamicMessage;
use tonic::{Code, Status};

use super::json::{self, OnConflict, Style};
use crate::{Frontend, descriptors, status};

/// The `google.api.http` options of Temporal's protos, which their compiled descriptors have lost.
/// A test compares the two.
const ROUTES: &str = include_str!("routes.txt");
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const TERSE: Style = Style { is_pretty: false, has_shorthand: true };

#[derive(Clone, Copy)]
struct Route {
    template: &'static str,
    method: &'static str,
}

pub fn routes() -> Router<Arc<Frontend>> {
    let router = ROUTES.lines().fold(Router::new(), |router, line| {
        let [verb, template, method] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line} is no route")
        };
        let verb = verb.parse::<Method>().ok().and_then(|verb| MethodFilter::try_from(verb).ok());
        // The router wants one name for a place, and the templates have several.
        let places = template.split('/').enumerate();
        let places =
            places.map(|(at, part)| if part.starts_with('{') { format!("{{{at}}}") } else { part.into() });
        let serve = move |State(frontend), request| Route { template, method }.serve(frontend, request);
        router.route(&Vec::from_iter(places).join("/"), on(verb.expect("the verb is known"), serve))
    });
    router.method_not_allowed_fallback(async || refusal(Error::Unimplemented("Method Not Allowed".into())))
}

impl Style {
    /// Temporal spells a style as suffixes of a media type, as in `application/json+pretty`.
    fn named_in(headers: &HeaderMap, name: HeaderName) -> Option<Self> {
        let lists = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        lists.flat_map(|list| list.split([',', ';'])).find_map(|media_type| {
            let media_type = media_type.trim().to_ascii_lowercase();
            let suffixes = media_type.strip_prefix("application/json")?;
            let has = |suffix| suffixes.split('+').any(|it| it == suffix);
            Some(Self { is_pretty: has("pretty"), has_shorthand: !has("no-payload-shorthand") })
        })
    }
}

impl Route {
    async fn serve(self, frontend: Arc<Frontend>, request: Request) -> Response {
        let query = request.uri().query().unwrap_or_default();
        let mut query = Vec::from_iter(url::form_urlencoded::parse(query.as_bytes()).into_owned());
        let mut take_flag = |flag: &str| query.extract_if(.., |(name, _)| name == flag).count() > 0;
        let headers = request.headers();
        let asked =
            Style::named_in(headers, header::ACCEPT).or(Style::named_in(headers, header::CONTENT_TYPE));
        let asked = asked.unwrap_or(TERSE);
        let style = Style {
            is_pretty: take_flag("pretty") || asked.is_pretty,
            has_shorthand: !take_flag("noPayloadShorthand") && asked.has_shorthand,
        };
        match self.call(frontend, request, query, style).await {
            Ok(body) => answer(StatusCode::OK, body),
            Err(status) => failure(&status, style),
        }
    }

    async fn call(
        self,
        frontend: Arc<Frontend>,
        request: Request,
        query: Vec<(String, String)>,
        style: Style,
    ) -> Result<Vec<u8>, Status> {
        let (mut head, body) = request.into_parts();
        let method = descriptors::method_named(self.method).expect("a route has a method");
        let read = async {
            // A stranger's body is not worth reading.
            frontend.identify(&head.headers, &head.extensions).await?;
            let Path(values) = Path::<Vec<String>>::from_request_parts(&mut head, &())
                .await
                .map_err(|_| Error::invalid("the path is not UTF-8"))?;
            let names = self.template.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
            let limit = frontend.node().limits.request_bytes;
            let too_large = || format!("the request is cut short, or larger than the limit of {limit} bytes");
            let body = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, limit)).await;
            let mut draft = json::Draft::new(method.input());
            if Style::named_in(&head.headers, header::CONTENT_TYPE).is_some_and(|it| !it.has_shorthand) {
                draft = draft.with_payloads(json::long_only);
            }
            let Ok(Ok(body)) = body else { return Err(Error::Invalid(too_large())) };
            draft.read(&body)?;
            names.zip(&values).try_for_each(|(name, text)| draft.set(name, text, OnConflict::Replace))?;
            for (name, text) in &query {
                // Scripts add parameters of their own to get past caches. In a POST, one may be a misspelt run id.
                if head.method == axum::http::Method::POST || draft.has_parameter(name) {
                    draft.set(name, text, OnConflict::Refuse)?;
                }
            }
            let bytes = draft.finish()?.encode_to_vec();
            require!(bytes.len() <= limit, "{}", too_large());
            Ok(bytes)
        };
        let bytes = read.await.map_err(status::from_error)?;
        let path = descriptors::path(method);
        let reply = frontend.call_with(&path, &head.headers, &head.extensions, bytes.into());
        let reply = DynamicMessage::decode(method.output(), reply.await?).map_err(Error::damaged);
        reply.and_then(|reply| json::write(&reply, style)).map_err(status::from_error)
    }
}

pub async fn no_route() -> Response {
    failure(&Status::not_found("Not Found"), TERSE)
}

pub fn refusal(error: Error) -> Response {
    failure(&status::from_error(error), TERSE)
}

fn failure(status: &Status, style: Style) -> Response {
    let code = match status.code() {
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let kind =
        descriptors::API.get_message_by_name("google.rpc.Status").filter(|_| !status.details().is_empty());
    let detailed =
        kind.and_then(|kind| json::write(&DynamicMessage::decode(kind, status.details()).ok()?, style).ok());
    let plain =
        || serde_json::json!({"code": status.code() as i32, "message": status.message()}).to_string().into();
    let mut response = answer(code, detailed.unwrap_or_else(plain));
    if code == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"));
    }
    response
}

fn answer(code: StatusCode, body: Vec<u8>) -> Response {
    (code, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}
