//! A stored value is found by a query that spells it, and by no other.

use outlast_core::Limits;
use outlast_core::namespace::Namespace;
use outlast_core::run::Run;
use outlast_core::search::{Field, Query, Value, VisibilityRecord, json_payload};
use outlast_proto::api::{IndexedValueType as Type, Payload};

/// Stores the JSON as a start would, and gives the JSON that a list shows if it passes the test.
fn find(kind: Type, json: &str, test: &str) -> Option<String> {
    let (mut namespace, mut visibility) = (Namespace::default(), VisibilityRecord::default());
    namespace.search_attributes.insert("It".to_owned(), kind.into());
    let payload = Payload { data: json.into(), ..json_payload(&Default::default()) };
    visibility.add("It", Value::parse("It", kind, &payload).unwrap().unwrap());
    let query =
        Query::parse(&format!("It {test}"), Run::ATTRIBUTE_SCHEMA, &namespace, &Limits::default()).unwrap();
    let shown = visibility.attributes().get(&Field::new("It", kind)).unwrap().into_payload().data;
    query.filter.matches(visibility.attributes()).then(|| String::from_utf8(shown).unwrap())
}

#[test]
fn a_double_keeps_its_last_digit() {
    for number in ["0.9999999999999999", "123456789.12345679", "985.6906946328695", "-1.0715660391465826e-75"]
    {
        for json in [number.to_owned(), format!(" [ {number} ]\n")] {
            assert_eq!(find(Type::Double, &json, &format!("= {number}")).as_deref(), Some(number));
        }
    }
}

#[test]
fn times_reach_the_ends_of_the_calendar_and_may_be_typed_loosely() {
    for time in [r#""9999-12-31T23:59:59.999999Z""#, r#""0001-01-01T00:00:00Z""#] {
        assert_eq!(find(Type::Datetime, time, &format!("= {time}")).as_deref(), Some(time));
    }
    assert_eq!(find(Type::Datetime, r#""9999-12-31T00:00:00Z""#, "= '9999-12-31 12:00'"), None);
    let spellings =
        "2026-01-31 5:00 GMT|2026-01-31T06:00:00 +01:00|2026-01-31 -05:00|2026-01-31 [America/Toronto]";
    for time in spellings.split('|') {
        assert!(
            find(Type::Datetime, r#""2026-01-31T05:00:00Z""#, &format!("= '{time}'")).is_some(),
            "{time}"
        );
    }
}

#[test]
fn other_scripts_and_backslashes_match_as_they_read() {
    let cases = [
        (Type::Text, "한국", "LIKE '한_'", true),
        (Type::Text, "한국", "LIKE '%하%'", false),
        (Type::Text, "ガス", "= 'カ'", false),
        (Type::Text, "ガス", "= 'カ\u{3099}ス'", true),
        (Type::Text, "नमस्ते", "= 'नमस्ते'", true),
        (Type::Text, "नमस्ते", "= 'ते'", false),
        (Type::Text, "ไม้", "= 'ไม่'", false),
        (Type::Text, "Straße", "= 'STRASSE'", true),
        (Type::Keyword, r"SALES\kim", r"= 'SALES\kim'", true),
        (Type::Keyword, r"C:\dir\a", r"LIKE 'C:\\dir%'", true),
        (Type::Keyword, r"C:\dir\a", r"LIKE 'C:\\\\%'", true),
        (Type::Keyword, "C:dir", r"LIKE 'C:\\dir%'", false),
    ];
    for (kind, text, test, matches) in cases {
        let json = serde_json::Value::from(text).to_string();
        assert_eq!(find(kind, &json, test).is_some(), matches, "{text} {test}");
    }
}
