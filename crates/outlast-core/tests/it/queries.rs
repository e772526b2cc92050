//! How queries may be written, and what is said of bad ones.

use outlast_core::namespace::Namespace;
use outlast_core::run::Run;
use outlast_core::search::{Query, Value, VisibilityRecord};
use outlast_core::{Error, Limits, Time};
use outlast_proto::api::IndexedValueType as Type;

fn parse(query: &str) -> Result<Query, Error> {
    let mut namespace = Namespace::default();
    let custom =
        [("Colour", Type::Keyword), ("Note", Type::Text), ("Order", Type::Int), ("Tags", Type::KeywordList)];
    namespace.search_attributes.extend(custom.map(|(name, kind)| (name.to_owned(), kind.into())));
    Query::parse(query, Run::ATTRIBUTE_SCHEMA, &namespace, &Limits::default())
}

/// Of a run that started at 09:30 UTC on 31 January 2026.
#[track_caller]
fn check(matches: bool, queries: &str) {
    let mut visibility =
        VisibilityRecord::new("a_b", Time { micros: 1_769_851_800_000_000 }, None, Vec::new());
    visibility.add("ExecutionStatus", Value::Keyword("TimedOut".into()));
    visibility.add("ExecutionDuration", Value::Int(5_400_000_000_000));
    visibility.add("TemporalSchedulePaused", Value::Bool(true));
    visibility.add("Order", Value::Int(i64::MAX));
    visibility.add("Note", Value::Text("Crème brûlée, ΟΔΟΣ 7-b".into()));
    // From when the attribute had another type.
    visibility.add("Colour", Value::Int(1));
    for query in queries.lines() {
        let filter = parse(query).unwrap_or_else(|error| panic!("{query}: {error}")).filter;
        assert_eq!(filter.matches(visibility.attributes()), matches, "{query}");
    }
}

#[test]
fn times_are_read_as_people_type_them() {
    let spellings = "2026-01-31T09:30:00Z|2026-01-31t09:30:00.000000999z|2026-01-31 09:30|2026-01-31T03:30:00-06:00|\
                     2026-01-31 15:00 +05:30|2026-01-31 09:30:00 +0000 UTC| 2026-01-31 09:30 utc|\
                     2026-01-31 10:30 [Europe/Paris]|20260131T093000Z";
    spellings.split('|').for_each(|time| check(true, &format!("StartTime = '{time}'")));
    check(
        true,
        "StartTime = 1769851800000000000
         StartTime BETWEEN '2026-01-31' AND '2026-02-01'
         StartTime BETWEEN '0001-01-01T00:00:00Z' AND '9999-12-31T23:59:59Z'",
    );
    check(false, "StartTime <= '2026-01-31' \n StartTime > '2026-01-31T09:30:00Z'");
}

#[test]
fn other_values_are_too() {
    check(
        true,
        "ExecutionStatus = 'timedout' AND ExecutionStatus = TIMED_OUT AND ExecutionStatus = 7
         ExecutionStatus IN ('WORKFLOW_EXECUTION_STATUS_TIMED_OUT', 'Cancelled') AND ExecutionStatus > 'Running'
         ExecutionDuration = '1h30m' AND ExecutionDuration = '01:30:00' AND ExecutionDuration = 5400000000000
         ExecutionDuration < '1d' AND ExecutionDuration > 90s
         SchedulePaused = TRUE AND TemporalSchedulePaused != 'false'
         Order = 9223372036854775807 AND Order > '9223372036854775806' AND Order < 1e30 AND Order > -1.5
         Note = 'CREME' AND Note = 'οδος' AND Note = 'nothing 7-B' AND Note LIKE '%me BRU%'
         WorkflowId LIKE 'a\\_b' AND WorkflowId == \"a_b\"
         Colour IS NULL AND Tags != 'x'
         \u{feff}Order\u{a0}>0\tORDER BY Order DESC
         Order < 0 AND Order < 0 OR Order > 0",
    );
    check(
        false,
        "Note = 'crem' OR Note = 'b-7'
         WorkflowId LIKE 'A%'
         Colour != 'red' OR NOT Colour = 'red'
         NOT Order > 0 AND Order < 0",
    );
}

#[test]
fn a_bad_query_is_told_where_and_why() {
    let cases = r#"
        Colour = 'é' AND Color = 'red' | at character 18 ("Color = 'red'"): there is no search attribute Color; the nearest is Colour
        workflow_id = 'a'              | the nearest is WorkflowId
        Status = 'Running'             | the nearest is ExecutionStatus
        ORDER BY StarTime              | at character 10 ("StarTime"): there is no search attribute StarTime; the nearest is StartTime
        StartTime = true               | at character 13 ("true"): StartTime takes a time in quotes
        StartTime > 1767259800         | nanoseconds since 1970 rather than a coarser unit
        StartTime > 1767259800000      | nanoseconds since 1970 rather than a coarser unit
        StartTime > 2026-01-31         | StartTime takes a time in quotes
        StartTime > '2026-02-30'       | StartTime takes a time in quotes
        StartTime > '01/02/2026'       | StartTime takes a time in quotes
        ExecutionStatus = 'Runing'     | ExecutionStatus takes one of Running, Completed,
        ExecutionStatus LIKE 'R%'      | LIKE does not apply to ExecutionStatus
        Order = nan                    | Order takes a number
        Colour = red                   | Colour takes a value in quotes
        Colour = ‘red’                 | this quote is curly
        Colour = 'red\'                | at character 10 ("'red\\'"): this quote is never closed
        Colour = NULL                  | write IS NULL
        Colour IN ()                   | expected a value
        Colour = 'a' AND               | at its end: expected the name of a search attribute
        (Colour = 'a'                  | at its end: expected )
        Colour = 'a' Colour = 'b'      | expected AND, OR,
        Colour = 'a'; DROP TABLE terms | at character 13 ("; DROP TABLE terms"): this character has no meaning
        Colour = 'a' LIMIT 5           | there is no LIMIT
        Tags > 'a'                     | > does not apply to Tags, which is of type KeywordList
        Note = ' - '                   | there is no word to look for
        GROUP BY StartTime             | GROUP BY does not apply to StartTime
        GROUP BY Colour, Tags          | expected the end of the query"#;
    let deep = format!("{}Order = 1{} | nest at most 64 deep", "(".repeat(30_000), ")".repeat(30_000));
    let long = format!("Colour = '{}' | and the limit is 65536", "a".repeat(65_536));
    for case in cases.trim().lines().chain([deep.as_str(), long.as_str()]) {
        let (query, expected) = case.split_once(" | ").unwrap();
        let refusal = parse(query.trim()).unwrap_err();
        assert!(matches!(&refusal, Error::Invalid(text) if text.contains(expected)), "{query}: {refusal}");
    }
}

#[test]
fn long_chains_within_the_limits_are_taken() {
    check(true, &format!("{}Order > 0", "NOT ".repeat(16_000)));
    check(true, &format!("{}Order > 0", "Order = 1 OR ".repeat(5000)));
    check(true, &format!("{}Order > 0{}", "(Order = 1 OR Order > 1 AND ".repeat(64), ")".repeat(64)));
}

#[test]
fn no_jumble_of_tokens_upsets_the_parser() {
    let parts: Vec<_> =
        "( ) , = < ' \" ` \\ é - 1 '' NOT IN IS NULL AND BETWEEN LIKE ORDER GROUP BY Note Order StartTime"
            .split(' ')
            .collect();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let jumble: Vec<_> = (0..rng.usize(..6)).map(|_| parts[rng.usize(..parts.len())]).collect();
        let query =
            format!("{} {}", ["", "Order", "StartTime <", "Note ="][rng.usize(..4)], jumble.join(" "));
        assert!(matches!(parse(&query), Ok(_) | Err(Error::Invalid(_))), "{query}");
    }
}
