//! When things recur: workflow cron strings and schedule specs.
//!
//! Both compile to one [`timetable::Timetable`], which matches instants by their wall-clock reading.

mod cron;
mod duration;
mod fields;
mod spec;
#[cfg(test)]
mod tests;
mod timetable;

pub use cron::Cron;
pub use duration::parse_duration;
pub use spec::{Next, Spec};
pub(crate) use timetable::WORK_MAX;

use jiff::tz::{TimeZone, TimeZoneDatabase};

/// Longest cron string, calendar field or zone name. Errors quote these texts.
const TEXT_BYTES_MAX: usize = 1000;

fn trimmed(text: &str) -> Result<&str, String> {
    if text.len() > TEXT_BYTES_MAX {
        return Err(format!("{} bytes is over the limit of {TEXT_BYTES_MAX}", text.len()));
    }
    Ok(text.trim())
}

/// Reads the bundled database, never the machine's, so that every server computes the same times.
fn zone_named(name: &str) -> Result<TimeZone, String> {
    match trimmed(name)? {
        // Go calls the machine's zone "Local". Here that is UTC, on every machine.
        "" | "Local" => Ok(TimeZone::UTC),
        name => (TimeZoneDatabase::bundled().get(name).ok())
            .filter(|zone| !zone.is_unknown())
            .ok_or_else(|| format!("unknown time zone {name:?}")),
    }
}
