use jiff::{SignedDuration, Timestamp};
use outlast_proto::api::{self, CalendarSpec, IntervalSpec, Range, ScheduleSpec, StructuredCalendarSpec};

use super::*;

const NEW_YEAR: &str = "2027-01-01T00:00";

fn utc(text: &str) -> Timestamp {
    format!("{text}Z").parse().unwrap()
}

fn seconds(seconds: i64) -> Option<api::Duration> {
    Some(api::Duration { seconds, nanos: 0 })
}

/// A spec from cron strings. Those that start with `!` are exclusions.
fn spec(rules: &[&str]) -> ScheduleSpec {
    let mut spec = ScheduleSpec::default();
    for rule in rules {
        let Some(exclusion) = rule.strip_prefix('!') else {
            spec.cron_string.push(rule.to_string());
            continue;
        };
        let mut parsed = self::spec(&[exclusion]);
        Spec::compile(&mut parsed).unwrap();
        spec.exclude_structured_calendar.extend(parsed.structured_calendar);
    }
    spec
}

#[track_caller]
fn check_cron(text: &str, after: &str, expected: &[&str]) {
    let cron = Cron::parse(text).unwrap();
    let times = std::iter::successors(cron.next_after(utc(after)), |&time| cron.next_after(time));
    let expected: Vec<_> = expected.iter().map(|time| utc(time)).collect();
    assert_eq!(times.take(expected.len()).collect::<Vec<_>>(), expected);
}

#[track_caller]
fn check_spec(mut spec: ScheduleSpec, after: &str, expected: &[&str]) {
    let spec = Spec::compile(&mut spec).unwrap();
    let mut after = utc(after);
    for &expected in expected {
        let next = spec.next_after(after, "");
        if expected == "never" {
            return assert_eq!(next, Next::Never);
        }
        after = utc(expected);
        assert_eq!(next, Next::At { nominal: after, actual: after });
    }
}

#[track_caller]
fn check_refused<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(expected), "{error:?} lacks {expected:?}");
}

#[test]
fn durations() {
    for (text, ms) in
        [("1h30m", 5_400_000), ("500ms", 500), ("2d", 172_800_000), (".5m1.25s", 31_250), ("0", 0)]
    {
        assert_eq!(parse_duration(text).unwrap().as_millis(), ms, "{text}");
    }
    for (text, cause) in
        [("", "expected"), ("1.2.3s", "expected"), ("5", "unit"), ("1w", "unit"), ("-1s", "negative")]
    {
        check_refused(parse_duration(text), cause);
    }
    check_refused(parse_duration("99999999999999999999999d"), "292 years");
}

#[test]
fn workflow_cron() {
    check_cron("*/20 9 ? JAN mon-fri", "2027-01-01T09:20", &["2027-01-01T09:40", "2027-01-04T09:00"]);
    check_cron("@weekly", NEW_YEAR, &["2027-01-03T00:00", "2027-01-10T00:00"]);
    check_cron("@every 5s", "2027-01-01T00:00:01.5", &["2027-01-01T00:00:06", "2027-01-01T00:00:11"]);
    check_cron("TZ=Asia/Kolkata @daily", NEW_YEAR, &["2027-01-01T18:30"]);
    check_cron("0 0 29 2 *", "2096-03-01T00:00", &["2104-02-29T00:00"]);
    assert_eq!(Cron::parse("@daily").unwrap().next_after(Timestamp::MAX), None);
}

#[test]
fn day_fields_are_alternatives_in_five_fields_only() {
    check_cron("0 0 13 * fri", NEW_YEAR, &["2027-01-08T00:00", "2027-01-13T00:00", "2027-01-15T00:00"]);
    check_refused(Spec::compile(&mut spec(&["0 0 13 * fri"])), "two cron strings");
    check_cron("0 0 0 13 * fri *", NEW_YEAR, &["2027-08-13T00:00"]);
    check_spec(spec(&["0 0 0 13 * fri *"]), NEW_YEAR, &["2027-08-13T00:00"]);
}

#[test]
fn bad_workflow_cron() {
    for (text, cause) in [
        ("0 0 31 2 *", "never occurs"),
        ("0 0 * * 8", "day_of_week: \"8\" is not in the range 0-7"),
        ("0 0 * * * *", "write seven"),
        ("0 , * * *", "hour: \",\" has no value"),
        ("*/0 * * * *", "minute: step"),
        ("0 5-1 * * *", "hour: \"5-1\" ends before"),
        ("@often", "unknown shorthand"),
        ("CRON_TZ=UTC", "no fields"),
        ("CRON_TZ=Mars/Olympus @daily", "unknown time zone"),
        (&"1,".repeat(600), "over the limit"),
    ] {
        check_refused(Cron::parse(text), cause);
    }
}

#[test]
fn daylight_saving() {
    let cairo = ["2027-04-28T07:59", "2027-04-29T07:59", "2027-04-30T06:59", "2027-05-01T06:59"];
    check_spec(spec(&["TZ=Africa/Cairo 59 9 * * *"]), "2027-04-28T00:00", &cairo);
    check_cron(
        "TZ=America/New_York 30 2 * * *",
        "2027-03-13T00:00",
        &["2027-03-13T07:30", "2027-03-14T07:00", "2027-03-15T06:30"],
    );
    check_cron(
        "TZ=America/New_York 30 1 * * *",
        "2027-11-07T00:00",
        &["2027-11-07T05:30", "2027-11-08T06:30"],
    );
    check_cron(
        "TZ=America/New_York 30 * * * *",
        "2027-11-07T05:00",
        &["2027-11-07T05:30", "2027-11-07T06:30"],
    );
    for exclusion in ["!* * 2 14 3 * *", "!* * 3 14 3 * *"] {
        check_spec(
            spec(&["TZ=America/New_York 30 2 * * *", exclusion]),
            "2027-03-14T00:00",
            &["2027-03-15T06:30"],
        );
    }
}

#[test]
fn zone_data_overrides_the_name() {
    // A version 1 zone file with no transitions and one offset, an hour east.
    let counts = [0u32, 0, 0, 0, 1, 4].map(u32::to_be_bytes).concat();
    let data = [&b"TZif"[..], &[0; 16], &counts, &3600u32.to_be_bytes(), b"\0\0CET\0"].concat();
    let zoned = |rule| ScheduleSpec {
        timezone_name: "Asia/Tokyo".into(),
        timezone_data: data.clone(),
        ..spec(&[rule])
    };
    check_spec(zoned("@daily"), NEW_YEAR, &["2027-01-01T23:00"]);
    check_spec(zoned("@yearly"), NEW_YEAR, &["2027-12-31T23:00"]);
    check_spec(zoned("0 0 31 2 *"), NEW_YEAR, &["never"]);
}

#[test]
fn bounds_are_inclusive() {
    let at = |text, nanos| Some(api::Timestamp { seconds: utc(text).as_second(), nanos });
    let bounded = |nanos| ScheduleSpec {
        start_time: at("2027-02-01T00:05", nanos),
        end_time: at("2027-02-01T01:05", 0),
        ..spec(&["@every 1h/5m"])
    };
    check_spec(bounded(0), NEW_YEAR, &["2027-02-01T00:05", "2027-02-01T01:05", "never"]);
    check_spec(bounded(1), NEW_YEAR, &["2027-02-01T01:05", "never"]);
}

#[test]
fn specs_that_never_match_are_settled_within_one_call() {
    for rules in [
        &[][..],
        &["0 0 31 2 *"],
        &["* * * * * * *", "!* * * * * * *"],
        &["@every 1s", "@every 7s", "@every 3601s", "!* * * * * * *"],
        &["@every 7d", "!* * * * * thu *"],
        &["@every 2s", "!*/2 * * * * * *"],
        &["TZ=Europe/Paris * * * * * * *", "!* * 0-11 * * * *", "!* * 12-23 * * * *"],
        &["0 0 1 1 * 2020"; 1000],
    ] {
        check_spec(spec(rules), NEW_YEAR, &["never"]);
    }
    check_spec(spec(&["@every 1s", "!* * * * * * 2000-2098"]), NEW_YEAR, &["2099-01-01T00:00"]);
}

#[test]
fn a_search_that_runs_out_of_work_can_be_resumed() {
    let rules = ["@every 59s", "@every 61s", "@every 67s", "!0-29 * * * * * 2027", "!30-59 * * * * * 2027"];
    let spec = Spec::compile(&mut spec(&rules)).unwrap();
    let Next::NotBefore(reached) = spec.next_after(utc(NEW_YEAR), "") else { panic!("the search finished") };
    assert!(reached > utc(NEW_YEAR));
    let first = spec.next_after(utc("2027-12-31T23:59:59"), "");
    assert!(matches!(first, Next::At { .. }));
    assert_eq!(spec.next_after(reached, ""), first);
}

#[test]
fn canonical_form() {
    let mut spec = spec(&["CRON_TZ=Asia/Tokyo 5/15 12 * feb 5-7 # lunch", "@every 1h/5m"]);
    spec.calendar.push(CalendarSpec { day_of_week: "1-7".into(), year: "2030".into(), ..Default::default() });
    Spec::compile(&mut spec).unwrap();
    let range = |start, end, step| Range { start, end, step };
    let midnight = StructuredCalendarSpec {
        second: vec![range(0, 0, 1)],
        minute: vec![range(0, 0, 1)],
        hour: vec![range(0, 0, 1)],
        day_of_month: vec![range(1, 31, 1)],
        month: vec![range(1, 12, 1)],
        year: vec![range(2030, 2030, 1)],
        day_of_week: vec![range(0, 6, 1)],
        comment: String::new(),
    };
    let lunch = StructuredCalendarSpec {
        minute: vec![range(5, 59, 15)],
        hour: vec![range(12, 12, 1)],
        month: vec![range(2, 2, 1)],
        year: vec![],
        day_of_week: vec![range(0, 0, 1), range(5, 6, 1)],
        comment: "lunch".into(),
        ..midnight.clone()
    };
    let expected = ScheduleSpec {
        structured_calendar: vec![midnight, lunch],
        interval: vec![IntervalSpec { interval: seconds(3600), phase: seconds(300) }],
        timezone_name: "Asia/Tokyo".into(),
        ..Default::default()
    };
    assert_eq!(spec, expected);
    Spec::compile(&mut spec).unwrap();
    assert_eq!(spec, expected);
}

#[test]
fn bad_specs_are_refused_and_left_unchanged() {
    let hour = vec![Range { start: 24, end: 0, step: 0 }];
    let exclude_structured_calendar = vec![StructuredCalendarSpec { hour, ..Default::default() }];
    for (mut spec, cause) in [
        (spec(&["@daily", "61 * * * *"]), "cron_string[1]: minute: \"61\" is not in the range 0-59"),
        (spec(&["* * * *"]), "found 4"),
        (spec(&["@every 500ms"]), "shorter than 1s"),
        (spec(&["@every 1h/1h"]), "phase"),
        (spec(&["TZ=UTC @daily", "@hourly"]), "same time zone"),
        (spec(&["@daily"; 1001]), "over the limit"),
        (ScheduleSpec { timezone_name: "UTC".into(), ..spec(&["TZ=Asia/Tokyo @daily"]) }, "conflicts"),
        (ScheduleSpec { timezone_name: "Mars".into(), ..spec(&["@daily"]) }, "timezone_name: unknown"),
        (ScheduleSpec { timezone_data: vec![1; 99], ..spec(&[]) }, "timezone_data"),
        (ScheduleSpec { jitter: seconds(-1), ..spec(&[]) }, "jitter"),
        (
            ScheduleSpec { exclude_structured_calendar, ..spec(&[]) },
            "exclude_structured_calendar[0]: hour: 24",
        ),
    ] {
        let original = spec.clone();
        check_refused(Spec::compile(&mut spec), cause);
        assert_eq!(spec, original);
    }
}

#[test]
fn jitter_is_repeatable_and_fills_the_room_it_has() {
    for (jitter, room_ms) in [(10, 10_000), (60, 60_000), (3600, 60_000)] {
        let spec =
            Spec::compile(&mut ScheduleSpec { jitter: seconds(jitter), ..spec(&["@every 1m"]) }).unwrap();
        let delay_ms = |seed: u32| {
            let next = spec.next_after(utc(NEW_YEAR), &seed.to_string());
            assert_eq!(next, spec.next_after(utc("2027-01-01T00:00:59.9"), &seed.to_string()));
            let Next::At { nominal, actual } = next else { panic!("{next:?}") };
            actual.duration_since(nominal).as_millis()
        };
        assert!((0..room_ms / 10).contains(&(0..200).map(delay_ms).min().unwrap()));
        assert!((room_ms * 9 / 10..room_ms).contains(&(0..200).map(delay_ms).max().unwrap()));
    }
}

fn random_calendar(rng: &mut fastrand::Rng, any_percent: u8) -> StructuredCalendarSpec {
    let mut field = |min, max, any_percent| {
        if rng.u8(..100) < any_percent {
            return vec![Range { start: min, end: max, step: 1 }];
        }
        let starts = [rng.i32(min..=max), rng.i32(min..=max)];
        starts.map(|start| Range { start, end: rng.i32(start..=max), step: rng.i32(1..4) }).to_vec()
    };
    StructuredCalendarSpec {
        second: field(0, 59, any_percent),
        minute: field(0, 59, any_percent),
        hour: field(0, 23, any_percent),
        day_of_month: field(1, 31, 80),
        month: field(1, 12, 90),
        year: field(2010, 2030, 90),
        day_of_week: field(0, 6, 70),
        comment: String::new(),
    }
}

fn matches_plainly(spec: &ScheduleSpec, zone: &TimeZone, time: Timestamp) -> bool {
    let wall = zone.to_datetime(time);
    let is_repeat = zone.to_ambiguous_timestamp(wall).earlier().unwrap() != time;
    let second = SignedDuration::from_secs(1);
    let mut skipped = zone
        .to_datetime(time - second)
        .series(jiff::Span::new().seconds(1))
        .skip(1)
        .take_while(|reading| *reading < wall);
    let has = |ranges: &[Range], value: i32| {
        ranges.iter().any(|r| r.start <= value && value <= r.end && (value - r.start) % r.step == 0)
    };
    let on = |c: &StructuredCalendarSpec, wall: jiff::civil::DateTime| {
        has(&c.second, wall.second().into())
            && has(&c.minute, wall.minute().into())
            && has(&c.hour, wall.hour().into())
            && has(&c.day_of_month, wall.day().into())
            && has(&c.month, wall.month().into())
            && has(&c.year, wall.year().into())
            && has(&c.day_of_week, wall.weekday().to_sunday_zero_offset().into())
    };
    let ticks = |i: &IntervalSpec| time.as_second() % i.interval.unwrap().seconds == i.phase.unwrap().seconds;
    let is_hourly = |c: &StructuredCalendarSpec| (0..24).all(|hour| has(&c.hour, hour));
    let is_excluded = |wall| spec.exclude_structured_calendar.iter().any(|c| on(c, wall));
    let calendars = || spec.structured_calendar.iter();
    let is_named = calendars().any(|c| on(c, wall) && (!is_repeat || is_hourly(c)))
        || skipped.any(|wall| calendars().any(|c| on(c, wall) && !is_hourly(c)) && !is_excluded(wall))
        || spec.interval.iter().any(ticks);
    is_named && !is_excluded(wall)
}

#[test]
fn random_specs_agree_with_a_second_by_second_evaluator() {
    // Each is a day before a turn of the year, a gap, a fold, a half-hour fold or a skipped date.
    let scenes = [
        ("UTC", "2027-12-31T00:00"),
        ("America/New_York", "2027-03-13T07:00"),
        ("America/Santiago", "2027-04-03T03:00"),
        ("Australia/Lord_Howe", "2027-04-02T15:00"),
        ("Pacific/Apia", "2011-12-29T10:00"),
    ];
    let mut matches = 0;
    for seed in 0..30 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let (zone, start) = scenes[seed as usize % scenes.len()];
        let mut spec = ScheduleSpec { timezone_name: zone.into(), ..Default::default() };
        spec.structured_calendar.extend((0..rng.u8(..3)).map(|_| random_calendar(rng, 20)));
        spec.exclude_structured_calendar.extend((0..rng.u8(..3)).map(|_| random_calendar(rng, 60)));
        for _ in 0..rng.u8(..3) {
            let magnitude = rng.u32(3..17);
            let period = rng.i64(1..1 << magnitude);
            spec.interval
                .push(IntervalSpec { interval: seconds(period), phase: seconds(rng.i64(0..period)) });
        }
        let start = utc(start);
        let zone = zone_named(zone).unwrap();
        let end = start + SignedDuration::from_hours(50);
        spec.end_time = Some(api::Timestamp { seconds: end.as_second(), nanos: 0 });
        let compiled = Spec::compile(&mut spec.clone()).unwrap();
        let mut after = start;
        for second in start.as_second() + 1..=end.as_second() {
            let time = Timestamp::from_second(second).unwrap();
            if matches_plainly(&spec, &zone, time) {
                let expected = Next::At { nominal: time, actual: time };
                assert_eq!(compiled.next_after(after, ""), expected, "seed {seed}");
                after = time;
                matches += 1;
            }
        }
        assert_eq!(compiled.next_after(after, ""), Next::Never, "seed {seed}");
    }
    assert!(matches > 10_000, "the specs are too sparse to show much");
}

#[test]
fn a_weekday_with_a_step_never_loses_sunday_silently() {
    // The year begins on a Friday.
    let friday = "2027-01-01T09:00";
    let sunday = "2027-01-03T09:00";
    let monday = "2027-01-04T09:00";
    check_cron("0 9 * * 1/2", NEW_YEAR, &[friday, monday]);
    let calendar = CalendarSpec { hour: "9".into(), day_of_week: "1/3".into(), ..Default::default() };
    check_spec(ScheduleSpec { calendar: vec![calendar], ..Default::default() }, NEW_YEAR, &[sunday, monday]);
    for unclear in ["0 9 * * 1/2", "0 9 * * fri/1 2027", "0 0 9 * * tue,1/3 *"] {
        check_refused(Spec::compile(&mut spec(&[unclear])).map(drop), "name the days");
    }
    check_spec(spec(&["0 9 * * 1/2,sun"]), NEW_YEAR, &[friday, sunday, monday]);
    check_spec(spec(&["0 9 * * 1/4"]), NEW_YEAR, &[friday, monday]);
}
