//! The outbox relay. It acts only when told to, so that a transcript chooses what happens between messages.

use std::collections::BTreeSet;

use outlast_core::run::{Answer, OutboxMessage, Refusal};
use outlast_core::{RunId, Selector};

use super::host::Host;
use super::phrase::Phrase;

/// `deliver [unanswered]`
///
/// Sends what the outboxes of the subject's runs hold now. With `unanswered`, the answers are lost on their
/// way back, so the messages stay to be sent again.
pub fn deliver(host: &mut Host, phrase: &Phrase) {
    let mut has_sent = false;
    for run_id in host.run_ids() {
        let messages = read_outbox(host, run_id.borrowed());
        has_sent |= !messages.is_empty();
        let answers = send_in_order(host, messages);
        if phrase.has("unanswered") {
            continue;
        }
        host.step(Selector::run(run_id.borrowed()), |step| {
            for (message, answer) in answers {
                step.execution.run()?.acknowledge(step.cx, message, answer);
            }
            Ok(())
        });
    }
    if !has_sent {
        host.output.push("no messages".into());
    }
}

fn read_outbox(host: &mut Host, run_id: RunId) -> Vec<OutboxMessage> {
    let history = host.history(run_id).to_vec();
    let messages = host.step(Selector::run(run_id), |step| {
        let mut messages = Vec::new();
        for (mut message, source) in step.execution.run()?.messages(step.cx) {
            if let Some(source) = source {
                message.source_event = history[source.stored.start.0 as usize - 1].clone();
            }
            messages.push(message);
        }
        Ok(messages)
    });
    messages.unwrap()
}

/// A message that must come again holds up the later ones to its receiver.
fn send_in_order(host: &mut Host, messages: Vec<OutboxMessage>) -> Vec<(OutboxMessage, Answer)> {
    let mut answers = Vec::new();
    let mut held_up = BTreeSet::new();
    for message in messages {
        let receiver = message.receiver().1.to_owned();
        if held_up.contains(&receiver) {
            continue;
        }
        if let Some(answer) = send(host, &receiver, message.clone()) {
            answers.push((message, answer));
        } else {
            held_up.insert(receiver);
        }
    }
    answers
}

fn send(host: &mut Host, receiver: &str, mut message: OutboxMessage) -> Option<Answer> {
    if message.namespace(&host.context().registry).is_none() {
        return Some(Answer::Refused(Refusal::NoNamespace));
    }
    loop {
        let answer = host.step_on(receiver, message.selector(), |step| {
            let answer = step.execution.deliver(step.cx, &message)?;
            step.output.push(match &answer {
                Answer::Done => "takes a message".into(),
                Answer::Refused(refusal) => format!("refuses a message: {refusal:?}"),
                Answer::Forward(_) => "forwards a message to a later run".into(),
            });
            Ok(answer)
        })?;
        match answer {
            Answer::Forward(run_id) => message.forward(run_id),
            answer => return Some(answer),
        }
    }
}
