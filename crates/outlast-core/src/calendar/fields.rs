//! The seven fields of a calendar: from text to ranges, and from ranges to sets of values.

use outlast_proto::api::{CalendarSpec, Range, StructuredCalendarSpec};

use super::timetable::{Calendar, Set};

/// More than any field has values.
const RANGES_MAX: usize = 128;
const COMMENT_BYTES_MAX: usize = 200;

struct Field {
    name: &'static str,
    min: i32,
    max: i32,
    /// Names of the values from `min` up.
    names: &'static str,
    shortest_name: usize,
    /// Text may also write `min` as the number after `max`, as it does Sunday.
    wraps: bool,
    /// Where a step with no end, such as `1/2`, stops.
    open_end: i32,
}

const SECOND: Field = Field::numeric("second", 0, 59);
const MINUTE: Field = Field::numeric("minute", 0, 59);
const HOUR: Field = Field::numeric("hour", 0, 23);
const DAY: Field = Field::numeric("day_of_month", 1, 31);
const YEAR: Field = Field::numeric("year", Calendar::FIRST_YEAR, 2100);
const MONTH: Field = Field {
    names: "january february march april may june july august september october november december",
    shortest_name: 3,
    ..Field::numeric("month", 1, 12)
};
const WEEKDAY: Field = Field {
    names: "sunday monday tuesday wednesday thursday friday saturday",
    shortest_name: 2,
    wraps: true,
    open_end: 7,
    ..Field::numeric("day_of_week", 0, 6)
};
const CRON_WEEKDAY: Field = Field { open_end: 6, ..WEEKDAY };

impl Field {
    const fn numeric(name: &'static str, min: i32, max: i32) -> Field {
        Field { name, min, max, names: "", shortest_name: 0, wraps: false, open_end: max }
    }

    /// Parses a list such as `1-5/2,8,*/15` or `mon-fri`. A stray comma is passed over, as in a workflow on Temporal.
    fn parse(&self, text: &str) -> Result<Vec<Range>, String> {
        let about_field = |cause| format!("{}: {cause}", self.name);
        let parts = super::trimmed(text).map_err(about_field)?.split(',').map(str::trim);
        let ranges = parts.filter(|part| !part.is_empty()).map(|part| self.range(part));
        let ranges: Vec<_> = ranges.collect::<Result<_, _>>().map_err(about_field)?;
        if ranges.is_empty() { Err(about_field(format!("{text:?} has no value"))) } else { Ok(ranges) }
    }

    fn range(&self, text: &str) -> Result<Range, String> {
        let (span, step) = text.split_once('/').map_or((text, None), |(span, step)| (span, Some(step)));
        let (start, end) = match span.split_once('-') {
            Some((start, end)) => (self.value(start)?, self.value(end)?),
            None if matches!(span, "*" | "?") => (self.min, self.max),
            None if step.is_some() => (self.value(span)?, self.open_end.max(self.value(span)?)),
            None => (self.value(span)?, self.value(span)?),
        };
        let end = if self.wraps && end == self.min && start > end { self.max + 1 } else { end };
        if end < start {
            return Err(format!("{span:?} ends before it starts"));
        }
        let step = step.unwrap_or("1");
        match step.parse() {
            Ok(step @ 1..) => Ok(Range { start, end, step }),
            _ => Err(format!("step {step:?} is not a positive number")),
        }
    }

    fn value(&self, text: &str) -> Result<i32, String> {
        let prefix = text.to_ascii_lowercase();
        let mut names = self.names.split_whitespace().zip(self.min..);
        let named = names.find(|(name, _)| prefix.len() >= self.shortest_name && name.starts_with(&prefix));
        let value = named.map(|(_, value)| value).or_else(|| text.parse().ok());
        let max = self.max + i32::from(self.wraps);
        value
            .filter(|value| (self.min..=max).contains(value))
            .ok_or_else(|| format!("{text:?} is not in the range {}-{max}", self.min))
    }

    /// Checks the ranges, fills in their default ends and steps, and collects their values less `origin`.
    fn compile(&self, ranges: &mut [Range], origin: i32) -> Result<Set, String> {
        let Field { name, min, max, .. } = *self;
        if ranges.len() > RANGES_MAX {
            return Err(format!("{name}: {} ranges is over the limit of {RANGES_MAX}", ranges.len()));
        }
        let mut set = Set(0);
        for range in ranges {
            let Range { start, end, step } = *range;
            let end = if end == 0 { start } else { end };
            if let Some(value) = [start, end].into_iter().find(|value| !(min..=max).contains(value)) {
                return Err(format!("{name}: {value} is not in the range {min}-{max}"));
            } else if end < start {
                return Err(format!("{name}: {start}-{end} ends before it starts"));
            } else if step < 0 {
                return Err(format!("{name}: step {step} is negative"));
            }
            *range = Range { start, end, step: step.max(1) };
            for value in (start..=end).step_by(range.step as usize) {
                set.0 |= 1 << (value - origin);
            }
        }
        Ok(set)
    }
}

/// Parses a schedule's textual calendar. Blank times mean 0, and blank dates mean any.
pub fn structure(text: &CalendarSpec) -> Result<StructuredCalendarSpec, String> {
    let parse =
        |field: &Field, text: &str, blank| field.parse(if text.trim().is_empty() { blank } else { text });
    Ok(StructuredCalendarSpec {
        second: parse(&SECOND, &text.second, "0")?,
        minute: parse(&MINUTE, &text.minute, "0")?,
        hour: parse(&HOUR, &text.hour, "0")?,
        day_of_month: parse(&DAY, &text.day_of_month, "*")?,
        month: parse(&MONTH, &text.month, "*")?,
        year: if matches!(text.year.trim(), "" | "*" | "?") { Vec::new() } else { YEAR.parse(&text.year)? },
        day_of_week: sunday_as_zero(parse(&WEEKDAY, &text.day_of_week, "*")?),
        comment: text.comment.clone(),
    })
}

/// Parses the weekdays of a cron string, where `1/2` stops at Saturday. In a textual calendar it reaches Sunday.
pub fn cron_weekdays(text: &str) -> Result<Vec<Range>, String> {
    CRON_WEEKDAY.parse(text).map(sunday_as_zero)
}

/// Whether the weekdays include Sunday in a textual calendar, but not in a cron string.
pub fn is_sunday_unclear(text: &str) -> bool {
    let has_sunday = |field: &Field| {
        field.parse(text).is_ok_and(|ranges| sunday_as_zero(ranges).iter().any(|range| range.start == 0))
    };
    has_sunday(&WEEKDAY) && !has_sunday(&CRON_WEEKDAY)
}

/// Text may call Sunday 7, but a structured calendar may not.
fn sunday_as_zero(ranges: Vec<Range>) -> Vec<Range> {
    let mut rewritten = Vec::new();
    for Range { start, end, step } in ranges {
        let reaches_seven = end == 7 && (7 - start) % step == 0;
        if reaches_seven && start <= 1 && step == 1 {
            rewritten.push(Range { start: 0, end: 6, step });
            continue;
        }
        if reaches_seven {
            rewritten.push(Range { start: 0, end: 0, step: 1 });
        }
        if start < 7 {
            rewritten.push(Range { start, end: end.min(6), step });
        }
    }
    rewritten
}

/// Checks a structured calendar and makes its ranges canonical. An empty field matches nothing,
/// except that no years means every year.
pub fn compile(spec: &mut StructuredCalendarSpec) -> Result<Calendar, String> {
    if spec.comment.len() > COMMENT_BYTES_MAX {
        return Err(format!(
            "comment: {} bytes is over the limit of {COMMENT_BYTES_MAX}",
            spec.comment.len()
        ));
    }
    Ok(Calendar {
        seconds: SECOND.compile(&mut spec.second, 0)?,
        minutes: MINUTE.compile(&mut spec.minute, 0)?,
        hours: HOUR.compile(&mut spec.hour, 0)?,
        days: DAY.compile(&mut spec.day_of_month, 0)?,
        months: MONTH.compile(&mut spec.month, 0)?,
        weekdays: WEEKDAY.compile(&mut spec.day_of_week, 0)?,
        years: Some(YEAR.compile(&mut spec.year, Calendar::FIRST_YEAR)?).filter(|years| years.0 != 0),
    })
}
