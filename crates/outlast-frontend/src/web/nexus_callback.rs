//! The callback with which an outside handler ends a Nexus operation.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use outlast_core::nexus::{CALLBACK_TOKEN, OPERATION_TOKEN, Outcome};
use outlast_core::{Error, Result};

use crate::Frontend;
use crate::nexus::content::{self, header};
use crate::nexus::{STATE, failures};

const BODY_WAIT: Duration = Duration::from_secs(30);

pub async fn take_callback(State(frontend): State<Arc<Frontend>>, request: Request) -> Response {
    let Err(error) = complete(&frontend, request).await else { return StatusCode::OK.into_response() };
    let status = match error {
        Error::Invalid(_) => StatusCode::BAD_REQUEST,
        Error::NotFound(_) => StatusCode::NOT_FOUND,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, Json(serde_json::json!({"message": error.to_string()}))).into_response()
}

async fn complete(frontend: &Frontend, request: Request) -> Result<()> {
    let engine = frontend.engine();
    let (head, body) = request.into_parts();
    // Nothing is read from a stranger.
    let callback_token = header(&head.headers, CALLBACK_TOKEN);
    engine.workflows.unseal(callback_token).await?;
    let limit = engine.node.limits.request_bytes;
    let body = tokio::time::timeout(BODY_WAIT, axum::body::to_bytes(body, limit)).await;
    let body = body.map_err(|_| Error::Unavailable("the body came too slowly".into()))?;
    let body =
        body.map_err(|_| Error::Invalid(format!("the body is cut short, or exceeds {limit} bytes")))?;
    let outcome = match header(&head.headers, STATE) {
        "succeeded" => Outcome::success(Some(content::read(&head.headers, body.into())?)),
        state @ ("failed" | "canceled") => {
            let json = serde_json::from_slice(&body);
            let json = json.map_err(|error| Error::Invalid(format!("the failure is not JSON: {error}")))?;
            Outcome::unsuccessful(state == "canceled", failures::from_json(&json))
        }
        _ => return Err(Error::Invalid(format!("{STATE} must be succeeded, failed or canceled"))),
    };
    let token = header(&head.headers, OPERATION_TOKEN).to_owned();
    let links = content::read_links(&head.headers);
    engine.workflows.complete_operation(callback_token, Outcome { token, links, ..outcome }).await
}
