//! The values in a query, as people type them.

use std::ops::Range;

use jiff::civil;
use jiff::fmt::temporal::Pieces;
use jiff::tz::{TimeZone, TimeZoneDatabase};
use outlast_proto::api::IndexedValueType as Type;

use super::listing::{encode, encode_integer};
use super::{Field, Value, every, only};
use crate::calendar::parse_duration;

/// The encoded values that equal `text`. If none can, as with 1.5 for an Int, an empty range at its place.
pub fn equals(field: &Field, text: &str, is_quoted: bool) -> Result<Range<Vec<u8>>, &'static str> {
    let number = || text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
    let value = match field.kind {
        Type::Int if field.name == "ExecutionDuration" => {
            Value::Int(nanoseconds(text.trim()).ok_or("a duration, such as '1h30m' or '01:30:00'")?)
        }
        Type::Int => match text.trim().parse() {
            Ok(integer) => Value::Int(integer),
            Err(_) => return number().map(among_integers).ok_or("a number"),
        },
        Type::Double => Value::Double(number().ok_or("a number")?),
        Type::Bool => Value::Bool(text.to_ascii_lowercase().parse().map_err(|_| "true or false")?),
        Type::Datetime => {
            let time = match is_quoted {
                true => time(text),
                false => text.parse().ok().and_then(|nanos| jiff::Timestamp::from_nanosecond(nanos).ok()),
            };
            Value::Datetime(
                time.ok_or("a time in quotes, such as '2026-01-31' or '2026-01-31T09:30:00Z'")?.into(),
            )
        }
        _ if is_quoted || number().is_some() => return Ok(only(encode(field.kind, text.as_bytes()))),
        _ => return Err("a value in quotes"),
    };
    Ok(only(value.encode().remove(0)))
}

fn among_integers(number: f64) -> Range<Vec<u8>> {
    let Range { start: before_all, end: after_all } = every(Type::Int);
    let place = match i64::try_from(number.ceil() as i128) {
        Ok(integer) if number.fract() == 0.0 => return only(encode_integer(Type::Int, integer)),
        Ok(next) => encode_integer(Type::Int, next),
        Err(_) if number < 0.0 => before_all,
        Err(_) => after_all,
    };
    place.clone()..place
}

fn nanoseconds(text: &str) -> Option<i64> {
    let text = match text.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => format!("{hours}h{minutes}m{seconds}s"),
        _ => text.replace(' ', ""),
    };
    text.parse().ok().or_else(|| parse_duration(&text).ok()?.as_nanos().try_into().ok())
}

/// A date alone is its midnight, and a time with no offset or zone is in UTC.
fn time(text: &str) -> Option<jiff::Timestamp> {
    let mut parts = text.split_whitespace().filter(|part| !part.eq_ignore_ascii_case("UTC"));
    let (date, rest) = (parts.next()?, parts.collect::<String>());
    let text = if rest.is_empty() { date.to_owned() } else { format!("{date}T{rest}") };
    let pieces = Pieces::parse(&text).ok()?;
    let zone = match pieces.to_numeric_offset() {
        Some(offset) => offset.to_time_zone(),
        None => pieces.to_time_zone_with(&TimeZoneDatabase::bundled()).ok()?.unwrap_or(TimeZone::UTC),
    };
    let wall = pieces.date().to_datetime(pieces.time().unwrap_or(civil::Time::midnight()));
    // The last hours of the year 9999, which people write for "never", are past what Jiff can hold.
    Some(zone.to_timestamp(wall).unwrap_or(if wall.year() < 0 {
        jiff::Timestamp::MIN
    } else {
        jiff::Timestamp::MAX
    }))
}
