//! Findings as text and as JSON. No control character but the newline leaves here.

use std::fmt::{self, Display, Formatter};

use super::{Explanation, Finding, Severity, Summary};
use crate::words::{Moment, as_words, counted, duration_text, is_hidden, quoted, visible};

pub fn json(report: &impl serde::Serialize) -> String {
    let text = serde_json::to_string_pretty(report).expect("a report is plain data");
    // JSON's own escapes stop at U+001F.
    let escape = |character: char| {
        if character != '\n' && is_hidden(character) {
            format!("\\u{:04x}", u32::from(character))
        } else {
            character.to_string()
        }
    };
    text.chars().chain(['\n']).map(escape).collect()
}

impl Display for Explanation {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        writeln!(out, "Workflow {}, of the type {}", quoted(&self.workflow_id), quoted(&self.workflow_type))?;
        let status = as_words(&self.status);
        let age = duration_text(self.now - self.start_time);
        writeln!(out, "{status}. The run {} started {age} ago.", visible(&self.run_id))?;
        self.findings.iter().try_for_each(|finding| write_finding(out, finding, self.now, 0))
    }
}

impl Display for Summary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let found = if self.findings.is_empty() {
            "no problems".into()
        } else {
            counted(self.findings.len(), "finding")
        };
        writeln!(out, "Namespace {}: {found}.", quoted(&self.namespace))?;
        self.findings.iter().try_for_each(|finding| write_finding(out, finding, self.now, 0))?;
        match self.groups_left_out {
            0 => Ok(()),
            count => writeln!(out, "\nNot shown: {}.", counted(count, "smaller group")),
        }
    }
}

fn write_finding(out: &mut Formatter, finding: &Finding, now: Moment, indent: usize) -> fmt::Result {
    writeln!(out)?;
    let mut line = |depth: usize, text: &str| writeln!(out, "{:1$}{2}", "", indent + depth, visible(text));
    let label = match finding.severity {
        Severity::Problem => "PROBLEM: ",
        Severity::Delay => "DELAY: ",
        Severity::Normal => "",
    };
    line(0, &format!("{label}{}.", finding.title))?;
    let since =
        finding.since.map(|since| format!("Since {}, {} ago.", since.in_utc(), duration_text(now - since)));
    let error = finding.text("error").map(|error| format!("Error: {error}"));
    let examples = Vec::from_iter(finding.examples().into_iter().map(quoted));
    let examples = (!examples.is_empty()).then(|| format!("For example: {}", examples.join(", ")));
    for text in since.iter().chain(&finding.details).chain(&error).chain(&examples) {
        line(2, text)?;
    }
    for advice in &finding.advice {
        line(2, &format!("- {}", advice.text))?;
        if let Some(command) = &advice.command {
            line(6, command)?;
        }
    }
    let mut nested = finding.child.iter().flat_map(|child| &child.findings);
    nested.try_for_each(|finding| write_finding(out, finding, now, indent + 4))
}
