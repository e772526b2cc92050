//! The commands of a transcript.
//!
//! A command is for the workflow `order`, unless a word such as `@gift` names another. Output from any
//! workflow but the command's own starts with that workflow's id.
//!
//! | Who | Commands | Where |
//! |---|---|---|
//! | The clock | `advance 1h` | `host.rs` |
//! | A client | `start`, `signal NAME`, `cancel`, `terminate`, `attribute NAME` | here |
//! | A client | `update ID`, `update-with-start ID` | `updates.rs` |
//! | A worker | `poll`, `complete: COMMAND, COMMAND`, `fail`, `poll-activity`, `activity ID REPORT` | `worker.rs` |
//! | The outbox relay | `deliver` | `outbox.rs` |
//! | A Nexus handler | `handler REQUEST OUTCOME`, `callback REQUEST OUTCOME` | `nexus.rs` |
//! | An operator | `reset EVENT` | `reset.rs` |
//! | An operator | `deploy BUILD`, `current BUILD`, `ramp BUILD PERCENT`, `override BUILD` | `versions.rs` |
//!
//! `requests.rs` has the options of `start`, and the workflow commands that `complete` takes.

use outlast_core::run::signal_selector;
use outlast_core::{RunId, Selector};
use outlast_proto::api::*;

use super::host::Host;
use super::phrase::{Phrase, duration};
use super::{nexus, outbox, requests, reset, updates, versions, worker};

pub fn run(host: &mut Host, line: &str) {
    let (line, commands) = line.split_once(':').unwrap_or((line, ""));
    let phrase = &Phrase::new(line);
    host.subject = phrase.workflow_id().to_owned();
    match phrase.word(0) {
        "advance" => host.advance(duration(phrase.word(1))),
        "start" => start(host, phrase),
        "signal" => signal(host, phrase),
        "cancel" => cancel(host),
        "terminate" => terminate(host),
        "attribute" => show_attribute(host, phrase.word(1)),
        "update" => updates::update(host, phrase),
        "update-with-start" => updates::update_with_start(host, phrase),
        "poll" => worker::poll(host, phrase),
        "complete" => worker::complete(host, phrase, commands),
        "fail" => worker::fail(host),
        "poll-activity" => worker::poll_activity(host),
        "activity" => worker::report_activity(host, phrase),
        "deliver" => outbox::deliver(host, phrase),
        "handler" => nexus::answer(host, phrase),
        "callback" => nexus::call_back(host, phrase),
        "reset" => reset::reset(host, phrase),
        "deploy" => versions::deploy(host, phrase),
        "current" => versions::promote(host, phrase.word(1), None),
        "ramp" => versions::promote(host, phrase.word(1), Some(phrase.word(2).parse().unwrap())),
        "override" => versions::set_override(host, phrase.word(1)),
        other => panic!("there is no command {other:?}"),
    }
}

fn start(host: &mut Host, phrase: &Phrase) {
    host.step(Selector::Start(phrase.text("request")), |step| {
        step.execution.start(step.cx, requests::start(phrase))?;
        if step.execution.next.is_none() {
            step.output.push("the same run".into());
        }
        Ok(())
    });
}

fn signal(host: &mut Host, phrase: &Phrase) {
    let request = SignalWorkflowExecutionRequest {
        signal_name: phrase.word(1).into(),
        request_id: phrase.text("request"),
        ..Default::default()
    };
    host.step(signal_selector(RunId::NONE, &request.request_id), |step| {
        step.execution.signal(step.cx, request)
    });
}

fn cancel(host: &mut Host) {
    host.step(Selector::Current, |step| step.execution.run()?.request_cancel(step.cx, Default::default()));
}

fn terminate(host: &mut Host) {
    host.step(Selector::Current, |step| step.execution.run()?.terminate(step.cx, Default::default()));
}

/// Prints a search attribute as lists show it.
fn show_attribute(host: &mut Host, name: &str) {
    host.step(Selector::Current, |step| {
        let attributes = step.execution.run()?.info().search_attributes.unwrap_or_default();
        step.output.push(match attributes.indexed_fields.get(name) {
            Some(value) => format!("{name} = {}", String::from_utf8_lossy(&value.data)),
            None => format!("{name} is not set"),
        });
        Ok(())
    });
}
