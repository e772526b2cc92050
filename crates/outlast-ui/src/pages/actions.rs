//! What users do to workflows: the dialogs that ask them to confirm, and the calls that follow.

use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use outlast_proto::api::*;
use tonic::Status;
use uuid::Uuid;

use super::layout::Page;
use super::parts::text;
use super::{Params, Visit, fields, schedules, session};
use crate::explain::Run;
use crate::words::{clipped, json_value, visible};
use crate::{Client, Result, default};

pub const IDENTITY: &str = "outlast-ui";
const RESET_POINTS_MAX: usize = 200;

pub struct Dialog<'a> {
    pub label: &'a str,
    /// What it does, in a sentence.
    pub effect: &'a str,
    /// What the page says afterwards.
    pub done: &'a str,
    pub is_drastic: bool,
}

impl Dialog<'_> {
    /// A button, and the form that it opens.
    pub fn render(&self, action: String, subject: &str, inputs: Markup) -> Markup {
        let id = self.label.to_lowercase().replace(' ', "-");
        html! {
            button.danger[self.is_drastic] data-opens=(id) id=(format!("{id}-button")) { (self.label) }
            dialog id=(id) aria-labelledby=(format!("{id}-title")) {
                form method="post" action=(action) data-done=(self.done) {
                    h2 id=(format!("{id}-title")) { (self.label) " " (text(subject)) }
                    p.faint { (self.effect) }
                    input type="hidden" name="nonce" value=(Uuid::new_v4().to_string());
                    (inputs)
                    .outcome aria-live="polite" {}
                    footer {
                        button type="button" data-closes { "Close" }
                        button.primary.danger[self.is_drastic] { (self.label) }
                    }
                }
            }
        }
    }
}

pub fn field(label: &str, name: &str, is_required: bool) -> Markup {
    html! { label { (label) input name=(name) required[is_required] autocomplete="off"; } }
}

fn arguments() -> Markup {
    html! {
        label { "Input, as JSON" textarea name="input" rows="4" spellcheck="false" {} }
        button.quiet type="button" data-repeats { "Add an argument" }
    }
}

pub fn start_dialog(visit: &Visit) -> Markup {
    let inputs = html! {
        (field("Workflow type", "type", true))
        (field("Task queue", "queue", true))
        (field("Workflow id (random if empty)", "workflow", false))
        (arguments())
    };
    let effect = "A worker on the task queue will run it.";
    let dialog = Dialog { label: "Start a workflow", effect, done: "Started.", is_drastic: false };
    dialog.render(visit.link("start", &[]), "", inputs)
}

/// No action reaches a later workflow of the same id. A cancel or terminate follows a run that continues as new.
pub fn dialogs(visit: &Visit, run: &Run, reset_point: Option<i64>) -> Markup {
    let dialog = |label: &str, effect, done, inputs| {
        let which = match label {
            "Cancel" | "Terminate" => ("chain", &*run.info.first_run_id),
            _ => ("run", &*run.execution.run_id),
        };
        let action = visit.link(&label.to_lowercase(), &[("id", &run.execution.workflow_id), which]);
        let is_drastic = matches!(label, "Reset" | "Terminate");
        Dialog { label, effect, done, is_drastic }.render(action, &run.execution.workflow_id, inputs)
    };
    let message = |kind: &str| {
        let params = [("id", &*run.execution.workflow_id), ("run", &*run.execution.run_id), ("kind", kind)];
        html! {
            label { "Name" input name="handler" required autocomplete="off" list=(format!("{kind}-names")); }
            datalist id=(format!("{kind}-names")) data-load=(visit.link("handlers", &params)) {}
            (arguments())
        }
    };
    let reason = || field("Reason", "reason", false);
    html! {
        @if run.is_open() {
            (dialog("Signal", "Sends the workflow a message.", "Signal sent.", message("signal")))
        }
        (dialog("Query", "Asks a worker about the workflow, and changes nothing.", "", message("query")))
        @if run.info.status() == WorkflowExecutionStatus::Paused {
            (dialog("Unpause", "Lets the workflow go on.", "Unpaused.", reason()))
        } @else if run.is_open() {
            (dialog("Pause", "No task of the workflow starts until it is unpaused.", "Paused.", reason()))
        }
        @if run.is_open() {
            @let effect = "Asks the workflow to stop. Its code may clean up first.";
            (dialog("Cancel", effect, "Cancel requested.", reason()))
        }
        @if run.run_summary.reset_points().next().is_some() {
            @let effect = "Ends the open run, and starts a new one from this point. Later activities \
                run again, and later signals and updates are sent again.";
            (dialog("Reset", effect, "Reset.", html! { (reset_points(run, reset_point)) (reason()) }))
        }
        @if run.is_open() {
            @let effect = "Ends the workflow at once. Its code gets no chance to clean up.";
            (dialog("Terminate", effect, "Terminated.", reason()))
        }
    }
}

fn reset_points(run: &Run, suggested: Option<i64>) -> Markup {
    let run_summary = &run.run_summary;
    let mut ids = Vec::from_iter(run_summary.reset_points().rev().take(RESET_POINTS_MAX).map(|row| row.id));
    ids.extend(run_summary.reset_points().next().map(|row| row.id).into_iter().chain(suggested));
    ids.sort_by_key(|id| -id);
    ids.dedup();
    html! {
        label { "Go back to" select name="event" { @for id in ids {
            option value=(id) selected[Some(id) == suggested] {
                "Event " (id)
                @if let Some(next) = run_summary.row(id + 1).and_then(|row| run_summary.span_of(row)) {
                    ", before " (visible(&clipped(&next.name, 60)))
                }
                @if Some(id) == suggested { " (suggested)" }
            }
        } } }
    }
}

pub async fn perform(visit: &Visit, form: &Params) -> Result<Response> {
    let client = &visit.client;
    let execution = visit.execution();
    let mut workflow_id = execution.workflow_id.clone();
    let run_id = execution.run_id.clone();
    let workflow_execution = Some(execution.clone());
    let identity = IDENTITY.to_owned();
    let reason = form.get("reason").to_owned();
    let request_id = request_id(form);
    let first_execution_run_id = visit.param("chain").to_owned();
    match visit.page.as_str() {
        "sign-in" => return session::sign_in(visit, form).await,
        "sign-out" => return Ok(session::sign_out()),
        "patch-schedule" => return schedules::patch(visit, form).await,
        "query" => {
            let result =
                query_workflow(visit, &execution, form.get("handler").trim(), input(visit, form)?).await?;
            let body = html! { .outcome { (fields::payloads(visit, &client.namespace, result.as_ref())) } };
            return Ok(Page::new("Query", 0, body).render(visit).into_response());
        }
        "start" => {
            workflow_id = match form.get("workflow").trim() {
                "" => request_id.clone(),
                id => id.to_owned(),
            };
            let request = StartWorkflowExecutionRequest {
                workflow_id: workflow_id.clone(),
                workflow_type: Some(form.get("type").trim().into()),
                task_queue: Some(form.get("queue").trim().to_owned().into()),
                input: input(visit, form)?,
                identity,
                request_id,
                ..default()
            };
            client.call(request).await
        }
        "signal" => {
            let signal_name = form.get("handler").trim().to_owned();
            let input = input(visit, form)?;
            let request = SignalWorkflowExecutionRequest {
                workflow_execution,
                signal_name,
                input,
                identity,
                request_id,
                ..default()
            };
            client.call(request).await
        }
        "cancel" => {
            let request = RequestCancelWorkflowExecutionRequest {
                workflow_execution,
                first_execution_run_id,
                reason,
                identity,
                request_id,
                ..default()
            };
            client.call(request).await
        }
        "terminate" => {
            let request = TerminateWorkflowExecutionRequest {
                workflow_execution,
                first_execution_run_id,
                reason,
                identity,
                ..default()
            };
            client.call(request).await
        }
        "reset" => {
            let event =
                form.get("event").parse().map_err(|_| Status::invalid_argument("event is not a number"))?;
            require_no_later_workflow(client, &execution).await?;
            let request = ResetWorkflowExecutionRequest {
                workflow_execution,
                workflow_task_finish_event_id: event,
                reason,
                identity,
                request_id,
                ..default()
            };
            client.call(request).await
        }
        "pause" => {
            let workflow_id = workflow_id.clone();
            client
                .call(PauseWorkflowExecutionRequest {
                    workflow_id,
                    run_id,
                    reason,
                    identity,
                    request_id,
                    ..default()
                })
                .await
        }
        "unpause" => {
            let workflow_id = workflow_id.clone();
            client
                .call(UnpauseWorkflowExecutionRequest {
                    workflow_id,
                    run_id,
                    reason,
                    identity,
                    request_id,
                    ..default()
                })
                .await
        }
        _ => Err(Status::not_found("there is no such action")),
    }?;
    Ok(Redirect::to(&visit.link("workflow", &[("id", &workflow_id)])).into_response())
}

/// A reset ends whichever run of the workflow id is open, even one of another chain than `base`.
async fn require_no_later_workflow(client: &Client, base: &WorkflowExecution) -> Result<()> {
    let latest = WorkflowExecution { workflow_id: base.workflow_id.clone(), run_id: String::new() };
    let latest = client.describe(&latest).await?.workflow_execution_info.unwrap_or_default();
    let base = client.describe(base).await?.workflow_execution_info.unwrap_or_default();
    if latest.close_time.is_none() && latest.first_run_id != base.first_run_id {
        return Err(Status::failed_precondition(
            "a later workflow with this id is running, and a reset would end it",
        ));
    }
    Ok(())
}

/// A form that is sent twice takes effect once, unless it was changed in between.
pub fn request_id(form: &Params) -> String {
    match form.get("nonce") {
        "" => Uuid::new_v4().to_string(),
        _ => Uuid::new_v5(&Uuid::NAMESPACE_OID, format!("{:?}", form.0).as_bytes()).to_string(),
    }
}

/// The JSON is kept as it was typed, so that no number is rounded.
fn input(visit: &Visit, form: &Params) -> Result<Option<Payloads>> {
    if let Some(encoded) = form.all("encoded").next() {
        let fault =
            |error| Status::invalid_argument(format!("the codec server's answer is not valid: {error}"));
        return fields::payloads_in(encoded).map(Some).map_err(fault);
    }
    let mut payloads = Vec::new();
    for (place, json) in (1..).zip(form.all("input").map(str::trim).filter(|json| !json.is_empty())) {
        if visit.site.codec.is_some() {
            return Err(Status::invalid_argument(
                "an input must pass through the codec server, which needs JavaScript",
            ));
        } else if let Err(error) = serde_json::from_str::<serde::de::IgnoredAny>(json) {
            let message = format!("argument {place} is not JSON: {error}. Text needs double quotes");
            return Err(Status::invalid_argument(message));
        }
        let metadata = [("encoding".to_owned(), b"json/plain".to_vec())].into();
        payloads.push(Payload { metadata, data: json.into(), ..default() });
    }
    Ok((!payloads.is_empty()).then_some(Payloads { payloads }))
}

pub async fn query_workflow(
    visit: &Visit,
    run: &WorkflowExecution,
    name: &str,
    query_args: Option<Payloads>,
) -> Result<Option<Payloads>> {
    let query = Some(WorkflowQuery { query_type: name.to_owned(), query_args, header: None });
    // With no worker a query waits out its deadline, and a person is waiting too.
    let mut client = visit.client.clone();
    client.headers.insert("grpc-timeout", http::HeaderValue::from_static("10S"));
    let answer =
        client.call(QueryWorkflowRequest { execution: Some(run.clone()), query, ..default() }).await?;
    match answer.query_rejected {
        Some(rejected) => {
            Err(Status::failed_precondition(format!("the workflow's status is {:?}", rejected.status())))
        }
        None => Ok(answer.query_result),
    }
}

/// The names of the workflow's signals or queries, as its worker gives them.
pub async fn handlers(visit: &Visit) -> Result<Page> {
    let answer = query_workflow(visit, &visit.execution(), "__temporal_workflow_metadata", None)
        .await?
        .unwrap_or_default();
    let metadata = json_value::<serde_json::Value>(answer.payloads.first()).unwrap_or_default();
    let handlers = metadata["definition"][format!("{}Definitions", visit.param("kind"))].as_array();
    let names = handlers.into_iter().flatten().filter_map(|handler| handler["name"].as_str());
    let body = html! {
        .outcome { @for name in names.filter(|name| !name.starts_with("__")) { option value=(name) {} } }
    };
    Ok(Page::new("Handlers", 0, body))
}
