//! The matching engine: finds the first second that some calendar or interval names and no
//! exclusion does.
//!
//! It walks day by day, in stretches of one month and one UTC offset, where wall-clock time is plain
//! arithmetic. Days that look alike are searched once, so a spec that never matches is cheap too.
//!
//! Daylight saving neither drops nor doubles a time of day. One that the clocks skip occurs as they go
//! forward, and one that they repeat occurs the first time. A calendar that names every hour is not about
//! times of day, and so follows the clocks.

use std::collections::BTreeSet;
use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

pub const DAY_SECONDS: i64 = 86_400;
/// The start of 2101 in Unix seconds. Schedules end here, as they do in Temporal.
pub const HORIZON: i64 = 4_133_980_800;

/// How many times one search may consult a rule before it gives up at the end of a day.
pub const WORK_MAX: usize = 2_000_000;

/// A set of numbers below 128.
#[derive(Clone, Copy, Debug)]
pub struct Set(pub u128);

impl Set {
    fn has(self, value: impl Into<i64>) -> bool {
        let value = value.into();
        (0..128).contains(&value) && (self.0 >> value) & 1 == 1
    }

    fn first_from(self, value: i64) -> Option<i64> {
        let rest = self.0 >> value;
        (rest != 0).then(|| value + i64::from(rest.trailing_zeros()))
    }
}

/// Matches a wall-clock time when every field does.
#[derive(Clone, Copy, Debug)]
pub struct Calendar {
    pub seconds: Set,
    pub minutes: Set,
    pub hours: Set,
    pub days: Set,
    pub months: Set,
    pub weekdays: Set,
    /// Counted from `FIRST_YEAR`. `None` is every year.
    pub years: Option<Set>,
}

impl Calendar {
    pub const FIRST_YEAR: i32 = 2000;

    pub fn on_either_day_field(self) -> [Calendar; 2] {
        [Calendar { days: Set(!0), ..self }, Calendar { weekdays: Set(!0), ..self }]
    }

    fn has_month_of(&self, date: Date) -> bool {
        let year = i32::from(date.year()) - Self::FIRST_YEAR;
        self.months.has(date.month()) && self.years.is_none_or(|years| years.has(year))
    }

    fn names_every_hour(&self) -> bool {
        self.hours.0.count_ones() == 24
    }

    fn lasts_all_day(&self) -> bool {
        [self.hours, self.minutes, self.seconds].map(|set| set.0.count_ones()) == [24, 60, 60]
    }

    /// The first match at or after `time`, both in seconds since midnight.
    fn first_time_from(&self, time: i64) -> Option<i64> {
        let hour = time / 3600;
        let minute = time / 60 % 60;
        let second = time % 60;
        let from = |hour, minute, second| {
            let hour = self.hours.first_from(hour)?;
            let minute = self.minutes.first_from(minute)?;
            Some(hour * 3600 + minute * 60 + self.seconds.first_from(second)?)
        };
        let has_hour = self.hours.has(hour);
        let in_this_minute = from(hour, minute, second).filter(|_| has_hour && self.minutes.has(minute));
        let in_this_hour = || from(hour, minute + 1, 0).filter(|_| has_hour);
        in_this_minute.or_else(in_this_hour).or_else(|| from(hour + 1, 0, 0))
    }
}

/// Matches `phase` plus every multiple of `period`, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval {
    pub period: i64,
    pub phase: i64,
}

impl Interval {
    fn wait_from(self, time: i64) -> i64 {
        (self.phase - time).rem_euclid(self.period)
    }
}

#[derive(Clone, Debug)]
pub struct Timetable {
    pub zone: TimeZone,
    pub calendars: Vec<Calendar>,
    pub intervals: Vec<Interval>,
    pub exclusions: Vec<Calendar>,
}

pub enum Found {
    At(i64),
    /// The search ran out of work here, past its start, with no match so far.
    NotBefore(i64),
    Nothing,
}

/// The rules that apply on one day. Equal days have the same matching times.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Day {
    calendars: Vec<usize>,
    /// With phases counted from midnight.
    intervals: Vec<Interval>,
    exclusions: Vec<usize>,
}

impl Timetable {
    /// The first match in a span of Unix seconds. Adds to `work`, which has no bearing on the result.
    pub fn first(&self, span: Range<i64>, work: &mut usize) -> Found {
        // The kinds of day that have been searched whole, and have no match.
        let mut barren_days = BTreeSet::new();
        let work_max = *work + WORK_MAX;
        let mut at = span.start;
        while at < span.end {
            let Ok(instant) = Timestamp::from_second(at) else { break };
            let offset = self.zone.to_offset(instant);
            let date = offset.to_datetime(instant).date();
            let (shifted_at, forward) = self.last_shift(at).unwrap_or_default();
            let wall = at + i64::from(offset.seconds());
            if at == shifted_at && forward > 0 && self.makes_up_for(wall - forward..wall, work) {
                return Found::At(at);
            }
            // Set while the clocks repeat readings, having gone back.
            let repeat_end = Some(shifted_at - forward).filter(|end| at < *end);
            let shift = self.zone.following(instant).next().map(|shift| shift.timestamp().as_second());
            // Past the end of a zone file that has no rule for the future, jiff repeats the last shift.
            let stretch_end = shift.filter(|shift| (at + 1..span.end).contains(shift)).unwrap_or(span.end);
            let stretch_end = repeat_end.map_or(stretch_end, |end| end.min(stretch_end));
            let in_month = |rules: &[Calendar]| -> Vec<usize> {
                (0..rules.len()).filter(|&i| rules[i].has_month_of(date)).collect()
            };
            let mut calendars = in_month(&self.calendars);
            let exclusions = in_month(&self.exclusions);
            calendars.retain(|&i| repeat_end.is_none() || self.calendars[i].names_every_hour());
            *work += self.calendars.len() + self.exclusions.len();

            // What is left of a month that no rule names is passed in one step.
            let is_idle = calendars.is_empty() && self.intervals.is_empty();
            let days_at_once = if is_idle { i64::from(date.days_in_month() - date.day()) + 1 } else { 1 };
            let weekdays = (i64::from(date.weekday().to_sunday_zero_offset())..).map(|weekday| weekday % 7);
            for (day, weekday) in (date.day()..=date.days_in_month()).zip(weekdays) {
                let midnight = at - (at + i64::from(offset.seconds())).rem_euclid(DAY_SECONDS);
                let times = at - midnight..DAY_SECONDS.min(stretch_end - midnight);
                let today = |rules: &[Calendar], indexes: &[usize]| {
                    let applies = |&i: &usize| rules[i].days.has(day) && rules[i].weekdays.has(weekday);
                    indexes.iter().copied().filter(applies).collect()
                };
                let day = Day {
                    calendars: today(&self.calendars, &calendars),
                    intervals: (self.intervals.iter())
                        .map(|&interval| Interval { phase: interval.wait_from(midnight), ..interval })
                        .filter(|interval| interval.phase < DAY_SECONDS)
                        .collect(),
                    exclusions: today(&self.exclusions, &exclusions),
                };
                *work += calendars.len() + self.intervals.len() + exclusions.len();
                let is_excluded = day.exclusions.iter().any(|&i| self.exclusions[i].lasts_all_day());
                if !is_excluded && !barren_days.contains(&day) {
                    if let Some(time) = self.first_in_day(&day, times.clone(), work) {
                        return Found::At(midnight + time);
                    } else if times == (0..DAY_SECONDS) {
                        barren_days.insert(day);
                    }
                }
                at = stretch_end.min(midnight + days_at_once * DAY_SECONDS);
                if *work > work_max && at < span.end {
                    return Found::NotBefore(at);
                } else if at == stretch_end || is_idle {
                    break;
                }
            }
        }
        Found::Nothing
    }

    /// The latest change of offset up to `at`: when it was, and how many seconds the clocks went forward.
    fn last_shift(&self, at: i64) -> Option<(i64, i64)> {
        let instant = |second| Timestamp::from_second(second).ok();
        let offset = |second| Some(i64::from(self.zone.to_offset(instant(second)?).seconds()));
        let shifted_at = self.zone.preceding(instant(at + 1)?).next()?.timestamp().as_second();
        Some((shifted_at, offset(shifted_at)? - offset(shifted_at - 1)?))
    }

    /// Whether a time of day among these skipped wall-clock readings is to occur at their end.
    fn makes_up_for(&self, skipped: Range<i64>, work: &mut usize) -> bool {
        let mut has_match = |calendars, intervals, readings| {
            let wall =
                Timetable { zone: TimeZone::UTC, calendars, intervals, exclusions: self.exclusions.clone() };
            matches!(wall.first(readings, work), Found::At(_))
        };
        let times_of_day =
            self.calendars.iter().filter(|calendar| !calendar.names_every_hour()).copied().collect();
        let every_second = Interval { period: 1, phase: 0 };
        let end = skipped.end..skipped.end + 1;
        // An exclusion counts at both the time that is named and the time that stands in for it.
        has_match(times_of_day, vec![], skipped) && has_match(vec![], vec![every_second], end)
    }

    /// Goes a minute at a time, leaping over the minutes in which nothing is due.
    fn first_in_day(&self, day: &Day, times: Range<i64>, work: &mut usize) -> Option<i64> {
        let calendars = || day.calendars.iter().map(|&i| &self.calendars[i]);
        let mut from = times.start;
        loop {
            *work += day.calendars.len() + day.intervals.len() + day.exclusions.len();
            let due = (calendars().filter_map(|calendar| calendar.first_time_from(from)))
                .chain(day.intervals.iter().map(|interval| from + interval.wait_from(from)))
                .min()
                .filter(|&due| due < times.end)?;
            let minute = due - due % 60;
            let seconds_of = |calendar: &Calendar| {
                let applies = calendar.hours.has(due / 3600) && calendar.minutes.has(due / 60 % 60);
                if applies { calendar.seconds.0 } else { 0 }
            };
            let mut seconds = calendars().fold(0, |seconds, calendar| seconds | seconds_of(calendar));
            for interval in &day.intervals {
                let ticks = (interval.wait_from(minute)..60).step_by(interval.period.min(60) as usize);
                for second in ticks {
                    seconds |= 1 << second;
                }
            }
            for &index in &day.exclusions {
                seconds &= !seconds_of(&self.exclusions[index]);
            }
            if let Some(second) = Set(seconds).first_from(due % 60) {
                return Some(minute + second).filter(|&time| time < times.end);
            }
            from = minute + 60;
        }
    }
}
