//! Times, numbers and users' text, as people read them.

use std::fmt::{self, Display};
use std::ops::{Add, Sub};
use std::time::Duration;

use outlast_proto::api::{self, Failure, FailureInfo, Payload};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub jiff::Timestamp);

impl Moment {
    pub fn of(time: Option<api::Timestamp>) -> Self {
        let api::Timestamp { seconds, nanos } = time.unwrap_or_default();
        Self(jiff::Timestamp::new(seconds, nanos).unwrap_or(jiff::Timestamp::MAX))
    }

    pub fn maybe(time: Option<api::Timestamp>) -> Option<Self> {
        time.is_some().then(|| Self::of(time))
    }

    pub fn in_utc(self) -> impl Display {
        self.0.strftime("%F %T UTC")
    }
}

/// RFC 3339.
impl Display for Moment {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.3}", self.0)
    }
}

impl serde::Serialize for Moment {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.checked_add(duration).unwrap_or(jiff::Timestamp::MAX))
    }
}

/// Zero if `earlier` is in fact later.
impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).try_into().unwrap_or_default()
    }
}

pub fn from_wire(duration: Option<api::Duration>) -> Duration {
    duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
}

/// A duration in its two largest units.
pub fn duration_text(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (large, large_unit, small, small_unit) = match seconds {
        0 => return format!("{}ms", duration.as_millis()),
        1..10 if duration.subsec_millis() >= 100 => {
            return format!("{seconds}.{}s", duration.subsec_millis() / 100);
        }
        1..60 => (seconds, "s", 0, ""),
        60..3600 => (seconds / 60, "m", seconds % 60, "s"),
        3600..86_400 => (seconds / 3600, "h", seconds / 60 % 60, "m"),
        _ => (seconds / 86_400, "d", seconds / 3600 % 24, "h"),
    };
    if small == 0 {
        format!("{large}{large_unit}")
    } else {
        format!("{large}{large_unit} {small}{small_unit}")
    }
}

/// With a comma between each three digits.
pub fn number(value: impl Display) -> String {
    let mut digits = value.to_string();
    let mut group_start = digits.len();
    while group_start > 3 {
        group_start -= 3;
        digits.insert(group_start, ',');
    }
    digits
}

/// A number and its noun, such as "2 activities".
pub fn counted(count: impl Display, noun: &str) -> String {
    match (number(count), noun.strip_suffix("ity")) {
        (one, _) if one == "1" => format!("1 {noun}"),
        (many, Some(stem)) => format!("{many} {stem}ities"),
        (many, None) => format!("{many} {noun}s"),
    }
}

pub fn size(bytes: i64) -> String {
    match bytes {
        ..1024 => counted(bytes, "byte"),
        1024..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1024.0 / 1024.0),
    }
}

/// `TimedOut` and `timed_out` both give "Timed out".
pub fn as_words(name: &str) -> String {
    let mut words = String::new();
    for character in name.chars() {
        match character {
            _ if words.is_empty() => words.push(character.to_ascii_uppercase()),
            '_' => words.push(' '),
            'A'..='Z' => words.extend([' ', character.to_ascii_lowercase()]),
            _ => words.push(character),
        }
    }
    words
}

/// Whether a character controls a terminal, reorders the text around it, or cannot be seen.
pub fn is_hidden(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes control characters as escapes.
pub fn visible(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if is_hidden(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

pub fn clipped(text: &str, characters_max: usize) -> String {
    match text.char_indices().nth(characters_max) {
        Some((at, _)) => format!("{}…", &text[..at]),
        None => text.to_owned(),
    }
}

/// A name within a sentence.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", visible(&clipped(name, 200)))
}

/// A version, as search attributes show it.
pub fn version_label(version: &api::WorkerDeploymentVersion) -> String {
    format!("{}:{}", version.deployment_name, version.build_id)
}

/// A value within a search query.
pub fn literal(value: &str) -> String {
    let escapes = [("\\", r"\\"), ("\"", "\\\""), ("\n", r"\n"), ("\r", r"\r"), ("\t", r"\t"), ("\0", r"\0")];
    format!("\"{}\"", escapes.iter().fold(value.to_owned(), |text, (from, to)| text.replace(from, to)))
}

/// The value of a JSON payload. Gives nothing if a codec has encoded it.
pub fn json_value<T: serde::de::DeserializeOwned>(payload: Option<&Payload>) -> Option<T> {
    serde_json::from_slice(&payload?.data).ok()
}

pub fn causes(failure: &Failure) -> impl Iterator<Item = &Failure> {
    std::iter::successors(Some(failure), |failure| failure.cause.as_deref())
}

/// The failure's type, if it has one, and its message.
pub fn type_and_message(failure: &Failure) -> String {
    // An SDK can be set to move the message into the encoded attributes.
    let attributes = json_value::<serde_json::Value>(failure.encoded_attributes.as_ref());
    let message =
        attributes.as_ref().and_then(|attributes| attributes["message"].as_str()).unwrap_or(&failure.message);
    match &failure.failure_info {
        Some(FailureInfo::ApplicationFailureInfo(info)) if !info.r#type.is_empty() => {
            format!("{}: {message}", info.r#type)
        }
        _ => message.to_owned(),
    }
}

/// A failure and its causes, on one line.
pub fn headline(failure: &Failure) -> String {
    let chain = Vec::from_iter(causes(failure).take(4).map(|cause| clipped(&type_and_message(cause), 400)));
    Vec::from_iter(chain.join("; caused by ").split_whitespace()).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_well() {
        let texts = [0, 999, 1050, 1250, 59_999, 60_000, 3_661_000, 90_000_000];
        let texts = texts.map(|millis| duration_text(Duration::from_millis(millis)));
        assert_eq!(texts, ["0ms", "999ms", "1s", "1.2s", "59s", "1m", "1h 1m", "1d 1h"]);
        assert_eq!(
            [0, 999, 1000, 51_200, 1_234_567].map(number),
            ["0", "999", "1,000", "51,200", "1,234,567"]
        );
        assert_eq!([counted(1, "activity"), counted(2, "activity")], ["1 activity", "2 activities"]);
    }

    #[test]
    fn only_what_cannot_be_seen_is_escaped() {
        assert_eq!(visible("a\x1b[2J\0\n\u{9b}\u{202e}"), r"a\u{1b}[2J\u{0}\n\u{9b}\u{202e}");
        assert_eq!(visible("हिन्दी 👩‍💻 é\\\"'"), "हिन्दी 👩‍💻 é\\\"'");
    }
}
