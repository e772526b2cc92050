//! A cron string or a schedule's spec is refused, or gives times that rise. Its canonical form gives the same.

use jiff::Timestamp;
use outlast_core::calendar::{Cron, Next, Spec};
use outlast_proto::api::{self, *};
use prost::Message;

const TEXT: u8 = 0;
const SPEC: u8 = 1;

/// The first byte says whether a text or an encoded spec follows.
pub fn seeds() -> Vec<Vec<u8>> {
    let texts = [
        "*/15 9-17 * JAN-mar MON,fri",
        "CRON_TZ=Africa/Cairo 59 0 29 2 ?",
        "TZ=Australia/Lord_Howe 0 30 2 1-31/2 * 7 2026-2040/3 # note",
        "@every 1d2h3.5m/45s",
        "@weekly",
    ];
    let span = |seconds| Some(api::Duration { seconds, nanos: 5 });
    let range = |start, end| vec![Range { start, end, step: 2 }];
    let spec = ScheduleSpec {
        calendar: vec![CalendarSpec { hour: "1-5/2".into(), month: "oct".into(), ..Default::default() }],
        interval: vec![IntervalSpec { interval: span(86_400), phase: span(60) }],
        exclude_structured_calendar: vec![StructuredCalendarSpec {
            second: range(0, 59),
            minute: range(0, 30),
            hour: range(0, 23),
            day_of_month: range(1, 31),
            month: range(1, 12),
            year: range(2026, 2030),
            day_of_week: range(0, 6),
            comment: "closed".into(),
        }],
        start_time: Some(api::Timestamp { seconds: 1_700_000_000, nanos: 1 }),
        end_time: Some(api::Timestamp { seconds: 1_900_000_000, nanos: 0 }),
        jitter: span(90),
        timezone_name: "America/New_York".into(),
        ..Default::default()
    };
    // The smallest zone file: one kind of local time, and then a rule for the future.
    let block = [b"TZif2", &[0; 31][..], &[0, 0, 0, 1, 0, 0, 0, 4, 0, 0, 14, 16, 0, 0], b"CET\0"].concat();
    let timezone_data = [&block[..], &block, b"\nCET-1CEST,M3.5.0,M10.5.0/3\n"].concat();
    let specs = [ScheduleSpec { timezone_data, ..spec.clone() }, spec];
    let texts = texts.map(|text| [&[TEXT], text.as_bytes()].concat());
    texts.into_iter().chain(specs.map(|spec| [vec![SPEC], spec.encode_to_vec()].concat())).collect()
}

pub fn run(input: &[u8]) -> bool {
    let dawn = Timestamp::from_second(1_767_225_600).unwrap();
    match input {
        [TEXT, text @ ..] => {
            let text = String::from_utf8_lossy(text).into_owned();
            let next = Cron::parse(&text).ok().and_then(|cron| cron.next_after(dawn));
            assert!(next.is_none_or(|next| next > dawn), "{text:?} goes back to {next:?}");
            follow(ScheduleSpec { cron_string: vec![text], ..Default::default() }, dawn) || next.is_some()
        }
        [_, spec @ ..] => ScheduleSpec::decode(spec).is_ok_and(|spec| follow(spec, dawn)),
        [] => false,
    }
}

fn follow(mut spec: ScheduleSpec, mut after: Timestamp) -> bool {
    let Ok(compiled) = Spec::compile(&mut spec) else { return false };
    let canonical = Spec::compile(&mut spec).expect("the canonical form is valid");
    for _ in 0..3 {
        let next = compiled.next_after(after, "seed");
        assert_eq!(next, canonical.next_after(after, "seed"), "{spec:?}");
        let (nominal, actual) = match next {
            Next::At { nominal, actual } => (nominal, actual),
            Next::NotBefore(reached) => (reached, reached),
            Next::Never => break,
        };
        assert!(after < nominal && nominal <= actual, "{spec:?} gives {next:?} after {after}");
        after = nominal;
    }
    true
}
