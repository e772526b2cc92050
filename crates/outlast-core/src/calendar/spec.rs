//! A schedule's spec: its canonical form, its bounds and its jitter.

use std::mem::take;
use std::ops::Range;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use outlast_proto::api::{self, IntervalSpec, ScheduleSpec};
use uuid::Uuid;

use super::cron::{self, Rule};
use super::timetable::{Found, HORIZON, Interval, Timetable, WORK_MAX};
use super::{fields, trimmed, zone_named};
use crate::wire_span;

/// Calendars, cron strings, intervals and exclusions, taken together.
const RULES_MAX: usize = 1000;
/// Real zone files are under 5 KiB.
const ZONE_BYTES_MAX: usize = 64 << 10;

/// The times at which a schedule acts.
#[derive(Clone, Debug)]
pub struct Spec {
    timetable: Timetable,
    /// In Unix seconds.
    lifetime: Range<i64>,
    jitter_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// `actual` is `nominal` plus jitter, and comes before the next nominal time.
    At {
        nominal: Timestamp,
        actual: Timestamp,
    },
    /// An intricate spec used up the call's work. Nothing matches up to and including this time,
    /// which is later than the one asked about: pass it to [`Spec::next_after`] to go on.
    NotBefore(Timestamp),
    Never,
}

impl Spec {
    /// Checks `spec` and, if it is valid, rewrites it as structured calendars and intervals only.
    pub fn compile(spec: &mut ScheduleSpec) -> Result<Spec, String> {
        let mut canonical = structured(spec)?;
        let ScheduleSpec { structured_calendar, exclude_structured_calendar, interval, .. } = &mut canonical;
        let timetable = Timetable {
            calendars: each("structured_calendar", structured_calendar, fields::compile)?,
            exclusions: each("exclude_structured_calendar", exclude_structured_calendar, fields::compile)?,
            intervals: each("interval", &*interval, compile_interval)?,
            zone: zone(&canonical)?,
        };
        let start =
            spec.start_time.as_ref().map_or(0, |time| time.seconds.saturating_add((time.nanos > 0).into()));
        let end = spec.end_time.as_ref().map_or(HORIZON, |time| time.seconds.saturating_add(1));
        let jitter_ms = duration("jitter", &spec.jitter)?.as_millis().min(i128::from(HORIZON) * 1000) as i64;
        *spec = canonical;
        Ok(Spec { timetable, lifetime: start.max(0)..end.min(HORIZON), jitter_ms })
    }

    /// The first nominal time later than `after`. Its jitter depends only on it, the spec and the seed.
    pub fn next_after(&self, after: Timestamp, jitter_seed: &str) -> Next {
        self.search(after, jitter_seed, &mut 0)
    }

    /// As [`Self::next_after`], for a caller that must stop in time. A thousand plain searches add as
    /// much to `work` as one that runs out.
    pub fn search(&self, after: Timestamp, jitter_seed: &str, work: &mut usize) -> Next {
        *work += WORK_MAX / 1000;
        let from = (after.as_nanosecond().div_euclid(1_000_000_000) as i64 + 1).max(self.lifetime.start);
        let time = |ms| Timestamp::from_millisecond(ms).expect("the horizon is far below the last timestamp");
        match self.timetable.first(from..self.lifetime.end, work) {
            Found::At(at) => Next::At {
                nominal: time(at * 1000),
                actual: time(at * 1000 + self.delay_ms(at, jitter_seed, work)),
            },
            Found::NotBefore(at) => Next::NotBefore(time((at - 1) * 1000)),
            Found::Nothing => Next::Never,
        }
    }

    /// The jitter of one time. It never reaches the next nominal time.
    fn delay_ms(&self, nominal: i64, seed: &str, work: &mut usize) -> i64 {
        if self.jitter_ms == 0 {
            return 0;
        }
        let reach = (nominal + self.jitter_ms / 1000 + 1).min(HORIZON);
        let room_ms = match self.timetable.first(nominal + 1..reach, work) {
            Found::At(following) | Found::NotBefore(following) => (following - nominal) * 1000,
            Found::Nothing => self.jitter_ms,
        };
        // Unlike the standard library's hashers, a name-based UUID is the same in every release.
        let hash = Uuid::new_v5(&Uuid::from_u128(nominal as u128), seed.as_bytes());
        (hash.as_u128() % room_ms as u128) as i64
    }
}

/// Maps a repeated field, and says which element an error is about.
fn each<T, U>(
    field: &str,
    items: impl IntoIterator<Item = T>,
    mut convert: impl FnMut(T) -> Result<U, String>,
) -> Result<Vec<U>, String> {
    let convert = |(i, item)| convert(item).map_err(|cause| format!("{field}[{i}]: {cause}"));
    items.into_iter().enumerate().map(convert).collect()
}

/// A copy of `spec` with its textual rules parsed.
#[expect(deprecated, reason = "clients may still send exclude_calendar")]
fn structured(spec: &ScheduleSpec) -> Result<ScheduleSpec, String> {
    let calendars = spec.structured_calendar.len() + spec.calendar.len() + spec.cron_string.len();
    let exclusions = spec.exclude_structured_calendar.len() + spec.exclude_calendar.len();
    let rules = calendars + exclusions + spec.interval.len();
    if rules > RULES_MAX {
        return Err(format!("{rules} calendars, intervals and exclusions is over the limit of {RULES_MAX}"));
    }
    let mut spec = spec.clone();
    spec.structured_calendar.extend(each("calendar", &take(&mut spec.calendar), fields::structure)?);
    let exclusions = each("exclude_calendar", &take(&mut spec.exclude_calendar), fields::structure)?;
    spec.exclude_structured_calendar.extend(exclusions);

    let mut zones = each("cron_string", take(&mut spec.cron_string), |text| add_cron(&mut spec, &text))?;
    zones.retain(Option::is_some);
    zones.dedup();
    match &zones[..] {
        [_, _, ..] => return Err("cron_string: all must name the same time zone, or none".into()),
        [Some(zone)] if !zone.is_empty() => {
            if !spec.timezone_data.is_empty() || !["", zone].contains(&&*spec.timezone_name) {
                return Err(format!("cron_string: time zone {zone:?} conflicts with the spec's own"));
            }
            spec.timezone_name.clone_from(zone);
        }
        _ => {}
    }
    Ok(spec)
}

/// Appends the rule in a cron string. Returns the zone it names, unless it is an interval, which has none.
fn add_cron(spec: &mut ScheduleSpec, text: &str) -> Result<Option<String>, String> {
    let (zone, rule) = cron::parse(text)?;
    match rule {
        Rule::Every { period, phase } => {
            spec.interval
                .push(IntervalSpec { interval: wire_span(period), phase: phase.and_then(wire_span) });
            Ok(None)
        }
        Rule::Calendar(calendar) => {
            spec.structured_calendar.push(calendar);
            Ok(Some(zone.into()))
        }
        Rule::UnclearSunday(_) => {
            Err("day_of_week: a step with no end, such as 1/2, stops at Saturday in a workflow, but reaches \
             Sunday in Temporal's schedules; name the days, such as mon,wed,fri or mon,wed,fri,sun"
                .into())
        }
        Rule::EitherDay(_) => {
            Err("five fields that restrict both the day and the weekday mean either in a crontab \
             or a workflow, but both in Temporal's schedules; for both write seven fields, such as \
             \"0 0 9 1-7 * mon *\", and for either write two cron strings"
                .into())
        }
    }
}

/// Fractions of a second are dropped, as in Temporal.
fn compile_interval(spec: &IntervalSpec) -> Result<Interval, String> {
    let period = duration("interval", &spec.interval)?;
    let phase = duration("phase", &spec.phase)?;
    if period.as_secs() < 1 {
        return Err(format!("interval: {period:#} is shorter than 1s"));
    } else if phase >= period {
        return Err(format!("phase: {phase:#} is not shorter than the interval, {period:#}"));
    }
    Ok(Interval { period: period.as_secs(), phase: phase.as_secs() })
}

fn duration(field: &str, wire: &Option<api::Duration>) -> Result<SignedDuration, String> {
    /// Protobuf's own limit, 10,000 years.
    const SECONDS_MAX: i64 = 315_576_000_000;
    match wire.as_ref().map_or((0, 0), |wire| (wire.seconds, wire.nanos)) {
        (seconds @ 0..=SECONDS_MAX, nanos @ 0..) => Ok(SignedDuration::new(seconds, nanos)),
        _ => Err(format!("{field}: must be between zero and 10,000 years")),
    }
}

fn zone(spec: &ScheduleSpec) -> Result<TimeZone, String> {
    let about_name = |cause| format!("timezone_name: {cause}");
    let name = trimmed(&spec.timezone_name).map_err(about_name)?;
    match spec.timezone_data.len() {
        0 => zone_named(name).map_err(about_name),
        1..=ZONE_BYTES_MAX => {
            TimeZone::tzif(name, &spec.timezone_data).map_err(|cause| format!("timezone_data: {cause}"))
        }
        bytes => Err(format!("timezone_data: {bytes} bytes is over the limit of {ZONE_BYTES_MAX}")),
    }
}
