//! What a worker does: it takes workflow and activity tasks, and answers them.
//!
//! Every version has a worker that polls, so a poll prints which version got the task.

use std::collections::BTreeMap;

use outlast_core::deployment::Version;
use outlast_core::run::{ActivityRef, ActivityReport, Run};
use outlast_core::{Error, EventId, Result, Selector, Task};
use outlast_proto::api::*;
use outlast_proto::token::TaskToken;

use super::host::Host;
use super::phrase::Phrase;
use super::{requests, updates, versions};

const STICKY_QUEUE: &str = "sticky";
const IDENTITY: &str = "worker";

#[derive(Default)]
pub struct Worker {
    /// The latest workflow task, and the version that took it.
    task: TaskToken,
    version: Option<Version>,
    /// By activity id and attempt, as in `charge#2`.
    activities: BTreeMap<String, TaskToken>,
}

/// `poll [sticky]`
pub fn poll(host: &mut Host, phrase: &Phrase) {
    let is_sticky = phrase.has("sticky");
    host.step(Selector::Current, |step| {
        let run = step.execution.run()?;
        let task = first_queued(run, TaskQueueType::Workflow)?;
        if is_sticky != (task.queue.name == STICKY_QUEUE) {
            return Err(no_task());
        }
        let version_id = run.reroute_task(step.cx, task.scheduled_event_id());
        if !run.has_queued(&task) {
            step.output.push("the task has moved to another queue".into());
            return Ok(());
        }
        let worker = &mut step.clients.worker;
        if !is_sticky {
            worker.version = versions::serving(step.cx, &task, version_id);
        }
        let is_partial = run.start_task(step.cx, IDENTITY);
        let started = run.started_task(is_partial).unwrap();
        worker.task = started.token;

        let mut line =
            format!("attempt {}, from event {}", started.response.attempt, started.history.stored.start);
        if let Some(version) = &worker.version {
            line += &format!(", on version {}", version.build_id);
        }
        for message in &started.response.messages {
            line += &format!(", with update {}", message.protocol_instance_id);
        }
        step.output.push(line);
        Ok(())
    });
}

/// `complete [sticky] [heartbeat] [behavior=pinned|auto_upgrade]: COMMAND, COMMAND`
pub fn complete(host: &mut Host, phrase: &Phrase, commands: &str) {
    let sticky = StickyExecutionAttributes {
        worker_task_queue: Some(STICKY_QUEUE.to_owned().into()),
        schedule_to_start_timeout: None,
    };
    let mut request = RespondWorkflowTaskCompletedRequest {
        sticky_attributes: phrase.has("sticky").then_some(sticky),
        force_create_new_workflow_task: phrase.has("heartbeat"),
        versioning_behavior: phrase.enum_value(
            "behavior",
            "VERSIONING_BEHAVIOR",
            VersioningBehavior::from_str_name,
        ),
        deployment_options: host.clients().worker.version.clone().map(versions::worker_options),
        ..Default::default()
    };
    for command in commands.split_terminator(',').map(Phrase::new) {
        match command.word(0) {
            "accept" | "reject" | "answer" => updates::add_message(&mut request, &command),
            _ => request.commands.push(requests::command(&command)),
        }
    }
    host.step(Selector::Current, |step| {
        match step.execution.run()?.complete_task(step.cx, &step.clients.worker.task, request)? {
            // The task has failed, and that must be saved.
            Err(error) => step.output.push(format!("error: {error}")),
            Ok(completion) if completion.reset_history_event_id != EventId::NONE => {
                step.output.push(format!("discarded, back to event {}", completion.reset_history_event_id));
            }
            Ok(_) => {}
        }
        Ok(())
    });
}

pub fn fail(host: &mut Host) {
    host.step(Selector::Current, |step| {
        step.execution.run()?.fail_task(step.cx, &step.clients.worker.task, Default::default())
    });
}

pub fn poll_activity(host: &mut Host) {
    host.step(Selector::Current, |step| {
        let run = step.execution.run()?;
        let task = first_queued(run, TaskQueueType::Activity)?;
        let version = versions::serving(step.cx, &task, run.reroute_task(step.cx, task.scheduled_event_id()));
        let started = run.start_activity(step.cx, task.scheduled_event_id(), IDENTITY);
        let PollActivityTaskQueueResponse { activity_id, attempt, heartbeat_details, .. } = started.response;
        step.clients.worker.activities.insert(format!("{activity_id}#{attempt}"), started.token);

        let mut line = format!("{activity_id}, attempt {attempt}");
        if let Some(version) = version {
            line += &format!(", on version {}", version.build_id);
        }
        if let Some(details) = heartbeat_details {
            line += &format!(", resumes at {}", details.payloads[0].data.escape_ascii());
        }
        step.output.push(line);
        Ok(())
    });
}

/// `activity ID completes|fails|gives-up|heartbeats DETAILS`
///
/// The id `charge#2` reports by the token of that attempt, and `charge` by the activity's id.
pub fn report_activity(host: &mut Host, phrase: &Phrase) {
    let reference = match host.clients().worker.activities.get(phrase.word(1)) {
        Some(token) => ActivityRef::Token(token.clone()),
        None => ActivityRef::Id(phrase.word(1).into()),
    };
    let report = match phrase.word(2) {
        "completes" => ActivityReport::Completed(None),
        "fails" => ActivityReport::Failed { failure: Some(requests::failure().into()), last_heartbeat: None },
        "gives-up" => ActivityReport::Canceled(None),
        "heartbeats" => {
            let payloads = vec![Payload { data: phrase.word(3).into(), ..Default::default() }];
            ActivityReport::Heartbeat(Some(Payloads { payloads }))
        }
        other => panic!("an activity cannot report {other:?}"),
    };
    host.step(Selector::Current, |step| {
        let response = step.execution.run()?.report_activity(step.cx, &reference, report, IDENTITY)?;
        if response.cancel_requested {
            step.output.push("cancel requested".into());
        }
        Ok(())
    });
}

fn first_queued(run: &Run, kind: TaskQueueType) -> Result<Task> {
    run.backlog().into_iter().find(|task| task.queue.kind == kind).ok_or_else(no_task)
}

fn no_task() -> Error {
    Error::not_found("no task")
}
