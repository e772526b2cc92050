//! What a seed leaves behind: its trace, the paths that it reached, and its first violation.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Arguments, Write};
use std::sync::Once;
use std::{io, panic};

use outlast_core::shard::mix;

use crate::world::clock;
use crate::world::executor::Process;

#[derive(Default)]
pub struct Outcome {
    pub violation: Option<String>,
    /// Each path that the seed could have taken, by kind and name, and whether it did.
    pub paths: BTreeMap<(&'static str, &'static str), bool>,
    /// Kept only if asked for.
    pub trace: Option<String>,
}

thread_local! {
    static JOURNAL: RefCell<Option<Outcome>> = const { RefCell::new(None) };
}

/// Adds a line to the trace. Its arguments are evaluated only if there is one.
macro_rules! note {
    ($($line:tt)+) => {
        if $crate::journal::is_tracing() {
            $crate::journal::write(format_args!($($line)+));
        }
    };
}

/// Ends the seed with a violation unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($violation:tt)+) => {
        match $condition {
            true => {}
            false => $crate::journal::violate(format!($($violation)+)),
        }
    };
}

pub(crate) use {ensure, note};

pub fn open(is_tracing: bool) {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(listen);
    JOURNAL.set(Some(Outcome { trace: is_tracing.then(String::new), ..Outcome::default() }));
}

pub fn close() -> Outcome {
    JOURNAL.take().expect("the journal is open")
}

/// The server's log goes into the trace. Its panics are violations, even those that it catches.
fn listen() {
    tracing_subscriber::fmt().without_time().with_ansi(false).with_target(false).with_writer(|| Log).init();
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let is_in_a_seed = JOURNAL.with_borrow(Option::is_some);
        if is_in_a_seed { violate(panic.to_string()) } else { usual_hook(panic) }
    }));
}

struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        note!("logs {}", String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Nothing is recorded after a violation.
fn edit<T>(edit: impl FnOnce(&mut Outcome) -> T) -> Option<T> {
    JOURNAL.with_borrow_mut(|journal| journal.as_mut().filter(|it| it.violation.is_none()).map(edit))
}

pub fn is_tracing() -> bool {
    edit(|journal| journal.trace.is_some()) == Some(true)
}

/// Whether the seed has had a violation, or has ended.
pub fn is_over() -> bool {
    edit(|_| ()).is_none()
}

pub fn write(line: Arguments) {
    let line = format!("{:8.3} {:9} {line}", clock::elapsed().as_secs_f64(), Process::current().name());
    edit(|journal| journal.trace.as_mut().map(|trace| writeln!(trace, "{line}")));
}

pub fn violate(violation: String) {
    note!("VIOLATION: {violation}");
    edit(|journal| journal.violation = Some(violation));
}

/// Notes for the report that the seed could take this path, and whether it did. Returns `is_taken`.
pub fn record_path(kind: &'static str, name: &'static str, is_taken: bool) -> bool {
    edit(|journal| *journal.paths.entry((kind, name)).or_default() |= is_taken);
    is_taken
}

/// Stands for bytes in the trace. It ignores their order, since protobuf writes a map's entries in any.
pub fn checksum(bytes: &[u8]) -> String {
    let sum = bytes.iter().fold(0, |sum: u64, byte| sum.wrapping_add(mix(u64::from(*byte) + 1)));
    format!("[{} bytes {:04x}]", bytes.len(), sum as u16)
}

/// The ids, tags and methods in a request, which are all that the trace needs of it.
pub fn words(body: &[u8]) -> String {
    let words = body.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'-').flat_map(str::from_utf8);
    // The tag of the next field may follow a number.
    let words =
        words.map(|word| if word.contains('-') { word.trim_end_matches(char::is_alphabetic) } else { word });
    let is_tag = |word: &str| word.split_once('-').is_some_and(|(kind, _)| kind.len() > 3) && word.len() < 30;
    let is_method = |word: &str| {
        word.len() > 3 && word.starts_with(char::is_uppercase) && word.chars().all(char::is_alphabetic)
    };
    let words = BTreeSet::from_iter(words.filter(|word| is_tag(word) || is_method(word)));
    words.into_iter().flat_map(|word| [" ", word]).collect()
}
