//! Updates: the callers that send them and wait, and the messages with which a worker answers.

use std::collections::BTreeMap;

use outlast_core::run::{Run, UpdateProgress, update_selector};
use outlast_core::{Execution, OwnedRunId, Result, RunId, Selector};
use outlast_proto::api::update::{Acceptance, Input, Meta, Outcome, Rejection, Request, Response, outcome};
use outlast_proto::api::{
    Command, Failure, FailureInfo, ProtocolMessage, ProtocolMessageCommandAttributes,
    RespondWorkflowTaskCompletedRequest,
};
use outlast_proto::pack;

use super::host::{Host, Step};
use super::phrase::Phrase;
use super::{lines, requests};

/// The callers that wait for an outcome, by update id.
#[derive(Default)]
pub struct UpdateCallers(BTreeMap<String, Caller>);

struct Caller {
    run_id: OwnedRunId,
    last_heard: String,
}

impl UpdateCallers {
    /// Gives a line for each update that a step has moved on. A caller that has its outcome stops waiting.
    pub fn review(&mut self, execution: &Execution<Run>) -> Vec<String> {
        let mut output = Vec::new();
        self.0.retain(|update_id, caller| {
            let mut runs = [&execution.past, &execution.current, &execution.next].into_iter().flatten();
            let Some(run) = runs.find(|run| run.run_id() == caller.run_id.borrowed()) else { return true };
            let progress = run.update_progress(update_id);
            let line = describe(&progress);
            if line != caller.last_heard {
                output.push(format!("update {update_id}: {line}"));
                caller.last_heard = line;
            }
            matches!(progress, Ok(UpdateProgress::Admitted | UpdateProgress::Accepted))
        });
        output
    }
}

fn describe(progress: &Result<UpdateProgress>) -> String {
    match progress {
        Ok(UpdateProgress::Admitted) => "admitted".into(),
        Ok(UpdateProgress::Accepted) => "accepted".into(),
        Ok(UpdateProgress::Completed(event)) => format!("completed by event {}", event.stored.start),
        Ok(UpdateProgress::Failed(failure)) => format!("failed: {}", type_or_message(failure)),
        Err(error) => lines::of_error(error),
    }
}

fn type_or_message(failure: &Failure) -> &str {
    match &failure.failure_info {
        Some(FailureInfo::ApplicationFailureInfo(info)) if !info.r#type.is_empty() => &info.r#type,
        _ => &failure.message,
    }
}

/// `update ID`
pub fn update(host: &mut Host, phrase: &Phrase) {
    let update_id = phrase.word(1);
    host.step(update_selector(RunId::NONE, update_id), |step| {
        let run_id = step.execution.update_target(RunId::NONE)?.run_id().to_owned();
        admit(step, run_id, update_id)
    });
}

/// `update-with-start ID`, with the options of `start`
pub fn update_with_start(host: &mut Host, phrase: &Phrase) {
    let update_id = phrase.word(1);
    host.step(Selector::Start(phrase.text("request")), |step| {
        let started = step.execution.start_for_update(step.cx, requests::start(phrase), update_id)?;
        admit(step, started.run_id, update_id)
    });
}

fn admit(step: &mut Step, run_id: OwnedRunId, update_id: &str) -> Result<()> {
    let input = Input { name: "change".into(), ..Default::default() };
    let request = Request { meta: meta(update_id), input: Some(input), ..Default::default() };
    let run = step.execution.members().find(|run| run.run_id() == run_id.borrowed()).unwrap();
    run.admit_update(step.cx, request)?;
    step.clients.update_callers.0.insert(update_id.into(), Caller { run_id, last_heard: String::new() });
    Ok(())
}

/// Adds `accept ID`, `reject ID` or `answer ID` to a completion. As in the SDKs, a rejection has no command.
pub fn add_message(request: &mut RespondWorkflowTaskCompletedRequest, phrase: &Phrase) {
    let (verb, update_id) = (phrase.word(0), phrase.word(1));
    let body = match verb {
        "accept" => pack(&Acceptance::default()),
        "reject" => pack(&Rejection { failure: Some(requests::failure()), ..Default::default() }),
        _ => {
            let outcome = Outcome { value: Some(outcome::Value::Success(Default::default())) };
            pack(&Response { meta: meta(update_id), outcome: Some(outcome) })
        }
    };
    let id = format!("{update_id}/{verb}");
    if verb != "reject" {
        let attributes = ProtocolMessageCommandAttributes { message_id: id.clone() };
        request.commands.push(Command { attributes: Some(attributes.into()), ..Default::default() });
    }
    request.messages.push(ProtocolMessage {
        id,
        protocol_instance_id: update_id.into(),
        body: Some(body),
        sequencing_id: None,
    });
}

fn meta(update_id: &str) -> Option<Meta> {
    Some(Meta { update_id: update_id.into(), ..Default::default() })
}
