//! Cron strings: the syntax that workflows and schedules share, and the workflow dialect.

use jiff::Timestamp;
use outlast_proto::api::{Range, StructuredCalendarSpec};

use super::fields::{self, DAY, HOUR, MINUTE, MONTH, WEEKDAY};
use super::timetable::{Calendar, DAY_SECONDS, Found, Timetable};
use super::{parse_duration, trimmed, zone_named};

/// The rarest date, 29 February, can be eight years away.
const LOOKAHEAD_SECONDS: i64 = 9 * 366 * DAY_SECONDS;

/// A workflow's cron schedule.
#[derive(Clone, Debug)]
pub struct Cron(Recurrence);

#[derive(Clone, Debug)]
enum Recurrence {
    Every { seconds: i64 },
    On(Timetable),
}

impl Cron {
    pub fn parse(text: &str) -> Result<Cron, String> {
        let (zone, body) = split_zone(text)?;
        let zone = zone_named(zone)?;
        let calendars = match Body::parse(body)? {
            Body::Every(period) => {
                let seconds = parse_duration(period)?.as_secs().max(1) as i64;
                return Ok(Cron(Recurrence::Every { seconds }));
            }
            Body::Fields(fields) => calendars(&fields)?,
        };
        let cron = Cron(Recurrence::On(Timetable { zone, calendars, intervals: vec![], exclusions: vec![] }));
        match cron.next_after(Timestamp::UNIX_EPOCH) {
            Some(_) => Ok(cron),
            None => Err(format!("day_of_month: the date in {body:?} never occurs")),
        }
    }

    /// The first whole second that matches and is later than `after`. `@every` counts from `after`.
    pub fn next_after(&self, after: Timestamp) -> Option<Timestamp> {
        let after = after.as_nanosecond().div_euclid(1_000_000_000) as i64;
        let next = match &self.0 {
            Recurrence::Every { seconds } => after + seconds,
            Recurrence::On(timetable) => {
                match timetable.first(after + 1..after + LOOKAHEAD_SECONDS, &mut 0) {
                    Found::At(next) => next,
                    // Only exclusions can exhaust a search this short, and cron has none.
                    Found::NotBefore(_) | Found::Nothing => return None,
                }
            }
        };
        Timestamp::from_second(next).ok()
    }
}

fn calendars(texts: &[&str]) -> Result<Vec<Calendar>, String> {
    let &[minute, hour, day, month, weekday] = texts else {
        return Err(format!("expected 5 fields (minute, hour, day, month, weekday), found {}", texts.len()));
    };
    let both = fields::compile(&mut StructuredCalendarSpec {
        second: vec![Range::default()],
        minute: MINUTE.parse(minute)?,
        hour: HOUR.parse(hour)?,
        day_of_month: DAY.parse(day)?,
        month: MONTH.parse(month)?,
        day_of_week: WEEKDAY.parse(weekday)?,
        ..Default::default()
    })?;
    // When both day fields are restricted, either may match. As in Temporal, `*/2` is a restriction.
    let is_any = |text: &str| text.split(',').any(|part| matches!(part, "*" | "?" | "*/1" | "?/1"));
    Ok(if is_any(day) || is_any(weekday) { vec![both] } else { both.on_either_day_field().into() })
}

/// Splits off a `CRON_TZ=` or `TZ=` prefix. The zone is empty if there is none.
pub fn split_zone(text: &str) -> Result<(&str, &str), String> {
    let text = trimmed(text)?;
    match text.strip_prefix("CRON_TZ=").or_else(|| text.strip_prefix("TZ=")) {
        Some(rest) => rest.split_once(char::is_whitespace).ok_or("no fields follow the time zone".into()),
        None => Ok(("", text)),
    }
}

pub enum Body<'a> {
    Every(&'a str),
    Fields(Vec<&'a str>),
}

impl Body<'_> {
    pub fn parse(text: &str) -> Result<Body<'_>, String> {
        let fields = match text.trim() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            text if text.starts_with('@') => {
                let period = text.strip_prefix("@every").ok_or_else(|| format!("unknown shorthand {text:?}"));
                return period.map(Body::Every);
            }
            text => text,
        };
        Ok(Body::Fields(fields.split_whitespace().collect()))
    }
}
