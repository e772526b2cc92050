//! Cron strings: the one syntax of workflows and schedules, and when a cron workflow runs.
//!
//! A string that other crons read in another way is refused, with the spelling of each meaning.

use std::time::Duration;

use jiff::Timestamp;
use outlast_proto::api::{CalendarSpec, StructuredCalendarSpec};

use super::timetable::{DAY_SECONDS, Found, HORIZON, Interval, Timetable};
use super::{fields, parse_duration, trimmed, zone_named};

/// The rarest date, 29 February, can be eight years away.
const LOOKAHEAD_SECONDS: i64 = 9 * 366 * DAY_SECONDS;

/// What a cron string says, apart from its time zone.
pub enum Rule {
    Every {
        period: Duration,
        phase: Option<Duration>,
    },
    Calendar(StructuredCalendarSpec),
    /// Five fields that restrict both the day and the weekday. In a crontab, either may match.
    EitherDay(StructuredCalendarSpec),
    /// Weekdays such as `1/2`, which include Sunday only in Temporal's schedules. The calendar leaves it out.
    UnclearSunday(StructuredCalendarSpec),
}

/// Gives the time zone too, which is empty if the string names none.
pub fn parse(text: &str) -> Result<(&str, Rule), String> {
    let text = trimmed(text)?;
    let (zone, text) = match text.strip_prefix("CRON_TZ=").or_else(|| text.strip_prefix("TZ=")) {
        Some(rest) => rest.split_once(char::is_whitespace).ok_or("no fields follow the time zone")?,
        None => ("", text),
    };
    let (text, comment) = split_comment(text)?;
    let text = match text.trim() {
        "@yearly" | "@annually" => "0 0 1 1 *",
        "@monthly" => "0 0 1 * *",
        "@weekly" => "0 0 * * 0",
        "@daily" | "@midnight" => "0 0 * * *",
        "@hourly" => "0 * * * *",
        text => text,
    };
    let rule = match text.strip_prefix("@every") {
        Some(interval) => parse_interval(interval)?,
        None if text.starts_with('@') => return Err(format!("unknown shorthand {text:?}")),
        None => parse_fields(&Vec::from_iter(text.split_whitespace()), comment.trim())?,
    };
    Ok((zone, rule))
}

fn split_comment(text: &str) -> Result<(&str, &str), String> {
    let (rule, comment) = text.split_once('#').unwrap_or((text, ""));
    // Only a year can follow the weekday.
    let words = Vec::from_iter(comment.split([' ', '\t']));
    let is_ordinal = matches!(words[..], ["1" | "2" | "3" | "4" | "5"] | ["1" | "2" | "3" | "4" | "5", _]);
    if is_ordinal && !rule.ends_with(char::is_whitespace) {
        return Err("`#` starts a comment, and does not pick a weekday of the month as in Quartz; \
                    for the third Friday at 9:00, write \"0 0 9 15-21 * fri *\""
            .into());
    }
    Ok((rule, comment))
}

fn parse_interval(text: &str) -> Result<Rule, String> {
    let (period, phase) = text.split_once('/').unwrap_or((text, ""));
    let phase = if phase.is_empty() { None } else { Some(parse_duration(phase)?) };
    Ok(Rule::Every { period: parse_duration(period)?, phase })
}

fn parse_fields(texts: &[&str], comment: &str) -> Result<Rule, String> {
    if let Some(text) = texts.iter().find(|text| is_last_or_nearest_day(text)) {
        return Err(format!(
            "{text:?}: Quartz's L and W, for the last day and the nearest weekday, are not supported"
        ));
    }
    let seven = match *texts {
        [minute, hour, day, month, weekday] => {
            let calendar = calendar(["0", minute, hour, day, month, weekday, "*"], comment)?;
            // As in Temporal, `*/2` is a restriction.
            let is_any = |text: &str| text.split(',').any(|part| matches!(part, "*" | "?" | "*/1" | "?/1"));
            let restricts_both = !is_any(day) && !is_any(weekday);
            return Ok(if restricts_both { Rule::EitherDay(calendar) } else { rule_of(calendar, weekday) });
        }
        [a, b, c, d, e, f] if calendar([a, b, c, d, e, f, "*"], "").is_ok() => {
            return Err(advice_on_six_fields(texts));
        }
        [minute, hour, day, month, weekday, year] => ["0", minute, hour, day, month, weekday, year],
        _ => texts.try_into().map_err(|_| format!("expected 5 to 7 fields, found {}", texts.len()))?,
    };
    // Quartz and Amazon EventBridge need a `?` in one of the day fields.
    let [_, _, _, day, _, weekday, _] = seven;
    if day == "?" && weekday.split(',').any(|part| part.starts_with(|c: char| c.is_ascii_digit())) {
        return Err(format!(
            "day_of_week: Quartz counts Sunday as 1, and Outlast as 0; write {weekday:?} in names: \
             2 is mon in Quartz, and tue here"
        ));
    }
    Ok(rule_of(calendar(seven, comment)?, weekday))
}

/// Offers only the spellings that would be accepted.
fn advice_on_six_fields(six: &[&str]) -> String {
    let text = six.join(" ");
    let mut advice =
        "six fields start with seconds in Quartz and Spring, but end with the year in Temporal; ".to_owned();
    match parse_fields(&[six, &["*"]].concat(), "") {
        Ok(_) => advice += &format!("write seven: \"{text} *\" for seconds first"),
        Err(error) => advice += &format!("for seconds first, add a year of * and mend this: {error}"),
    }
    if parse_fields(&[&["0"], six].concat(), "").is_ok() {
        advice += &format!(", or \"0 {text}\" for the year last");
    }
    advice
}

/// Whether a field is Quartz's last day (`L`, `L-2`, `6L`) or nearest weekday (`15W`, `LW`).
fn is_last_or_nearest_day(text: &str) -> bool {
    matches!(text.trim_matches(|c: char| c.is_ascii_digit() || c == '-'), "L" | "W" | "LW")
}

fn rule_of(calendar: StructuredCalendarSpec, weekday: &str) -> Rule {
    if fields::is_sunday_unclear(weekday) { Rule::UnclearSunday(calendar) } else { Rule::Calendar(calendar) }
}

fn calendar(texts: [&str; 7], comment: &str) -> Result<StructuredCalendarSpec, String> {
    let [second, minute, hour, day_of_month, month, day_of_week, year] = texts.map(String::from);
    let comment = comment.into();
    let text = CalendarSpec { second, minute, hour, day_of_month, month, year, day_of_week, comment };
    let mut calendar = fields::structure(&text)?;
    calendar.day_of_week = fields::cron_weekdays(&text.day_of_week)?;
    Ok(calendar)
}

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
        let (zone, rule) = parse(text)?;
        let zone = zone_named(zone)?;
        let mut timetable = Timetable { zone, calendars: vec![], intervals: vec![], exclusions: vec![] };
        let seconds = |period: Duration| period.as_secs().max(1) as i64;
        match rule {
            Rule::Every { period, phase: None } => {
                return Ok(Cron(Recurrence::Every { seconds: seconds(period) }));
            }
            Rule::Every { period, phase: Some(phase) } if phase >= period => {
                return Err("phase: it is not shorter than the interval".into());
            }
            Rule::Every { period, phase: Some(phase) } => {
                timetable.intervals.push(Interval { period: seconds(period), phase: phase.as_secs() as i64 })
            }
            Rule::Calendar(mut calendar) | Rule::UnclearSunday(mut calendar) => {
                timetable.calendars.push(fields::compile(&mut calendar)?)
            }
            Rule::EitherDay(mut calendar) => {
                timetable.calendars.extend(fields::compile(&mut calendar)?.on_either_day_field())
            }
        }
        let cron = Cron(Recurrence::On(timetable));
        match cron.next_after(Timestamp::UNIX_EPOCH) {
            Some(_) => Ok(cron),
            None => Err(format!("day_of_month: the date in {text:?} never occurs")),
        }
    }

    /// The first whole second that matches and is later than `after`. `@every` counts from `after`.
    pub fn next_after(&self, after: Timestamp) -> Option<Timestamp> {
        self.next_in_series(after, after)
    }

    /// As [`Self::next_after`], but `@every` counts from `previous`, and so keeps its beat when times are missed.
    pub fn next_in_series(&self, previous: Timestamp, after: Timestamp) -> Option<Timestamp> {
        let [previous, after] =
            [previous, after].map(|time| time.as_nanosecond().div_euclid(1_000_000_000) as i64);
        let next = match &self.0 {
            Recurrence::Every { seconds } => after + seconds - (after - previous).rem_euclid(*seconds),
            Recurrence::On(timetable) => {
                match timetable.first(after + 1..HORIZON.max(after + LOOKAHEAD_SECONDS), &mut 0) {
                    Found::At(next) => next,
                    // Only exclusions can exhaust a search this short, and cron has none.
                    Found::NotBefore(_) | Found::Nothing => return None,
                }
            }
        };
        Timestamp::from_second(next).ok()
    }
}
