//! A query is refused as invalid, or can judge and sort a visibility record, and never agrees with its own opposite.

use outlast_core::namespace::Namespace;
use outlast_core::run::Run;
use outlast_core::search::{Query, Value, VisibilityRecord};
use outlast_core::{Error, Limits, Time};

pub fn seeds() -> Vec<Vec<u8>> {
    let queries = r#"WorkflowId = 'abc''' AND ExecutionStatus IN ('Running', "Completed", 3)
        StartTime BETWEEN '2026-01-31' AND '2026-02-01 15:00 +05:30' ORDER BY CloseTime DESC, Count
        NOT (Count >= -12 OR Price < 1.5e3) and `Colour` starts_with 'r\'e'
        Note = 'Crème brûlée' or Note LIKE '%b_l%' or Colour NOT LIKE 'r\%'
        Tags NOT IN ('a', 'b') AND CloseTime IS NOT NULL GROUP BY ExecutionStatus
        ExecutionDuration > '1h30m' AND ExecutionDuration != '01:30:00' AND IsPaid = true
        Due <= '2026-01-31 10:30 [Europe/Paris]' AND StartTime <> 1769851800000000000
        Count NOT BETWEEN 1.5 AND 9223372036854775807 AND Price IN (0, '2')"#;
    queries.lines().map(|query| query.trim().into()).collect()
}

pub fn run(input: &[u8]) -> bool {
    let at = Time { micros: 1_769_851_800_000_000 };
    let (mut namespace, mut visibility) =
        (Namespace::default(), VisibilityRecord::new("abc'", at, None, Vec::new()));
    visibility.add("ExecutionStatus", Value::Keyword("Running".into()));
    for (name, value) in [
        ("Colour", Value::Keyword("red".into())),
        ("Note", Value::Text("Crème brûlée, ΟΔΟΣ 7-b".into())),
        ("Count", Value::Int(i64::MAX)),
        ("Price", Value::Double(-0.0)),
        ("IsPaid", Value::Bool(true)),
        ("Due", Value::Datetime(at)),
        ("Tags", Value::KeywordList(vec!["a".into(), String::new()])),
    ] {
        namespace.search_attributes.insert(name.into(), value.kind().into());
        visibility.add(name, value);
    }
    let judge = |text: &str| match Query::parse(text, Run::ATTRIBUTE_SCHEMA, &namespace, &Limits::default()) {
        Ok(query) => {
            query.sort_key(visibility.attributes());
            Some(query.filter.matches(visibility.attributes()))
        }
        Err(Error::Invalid(_)) => None,
        Err(error) => panic!("{text:?} gives {error:?}"),
    };
    let text = String::from_utf8_lossy(input);
    let Some(matches) = judge(&text) else { return false };
    assert!(!matches || judge(&format!("NOT ({text})")) != Some(true), "{text:?} and its opposite match");
    true
}
