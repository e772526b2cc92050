//! Splits one command of a transcript into its parts.

use std::time::Duration;

use outlast_core::wire_span;
use outlast_proto::api;

/// A verb, then words and `key=value` options. `@ID` may stand anywhere, and does not count as a word.
pub struct Phrase<'a> {
    words: Vec<&'a str>,
    workflow_id: &'a str,
}

impl<'a> Phrase<'a> {
    pub fn new(text: &'a str) -> Self {
        let words = text.split_whitespace().filter(|word| !word.starts_with('@')).collect();
        let workflow_id = text.split_whitespace().find_map(|word| word.strip_prefix('@')).unwrap_or("order");
        Self { words, workflow_id }
    }

    pub fn workflow_id(&self) -> &'a str {
        self.workflow_id
    }

    /// The verb is word 0.
    pub fn word(&self, index: usize) -> &'a str {
        self.words.get(index).copied().unwrap_or_default()
    }

    pub fn has(&self, flag: &str) -> bool {
        self.words.contains(&flag)
    }

    pub fn option(&self, key: &str) -> Option<&'a str> {
        self.words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn text(&self, key: &str) -> String {
        self.option(key).unwrap_or_default().to_owned()
    }

    pub fn span(&self, key: &str) -> Option<api::Duration> {
        wire_span(duration(self.option(key)?))
    }

    /// The number of the enum value that an option names in lower case and without `prefix`, or else 0.
    pub fn enum_value<E: Into<i32>>(&self, key: &str, prefix: &str, parse: fn(&str) -> Option<E>) -> i32 {
        let Some(value) = self.option(key) else { return 0 };
        let name = format!("{prefix}_{}", value.to_uppercase());
        parse(&name).unwrap_or_else(|| panic!("there is no {name}")).into()
    }
}

pub fn duration(text: &str) -> Duration {
    text.parse::<jiff::SignedDuration>().unwrap().try_into().unwrap()
}
