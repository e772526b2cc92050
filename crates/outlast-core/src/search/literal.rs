//! The values in a query, as people type them.

use std::ops::Range;

use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZoneDatabase};
use jiff::{SignedDuration, civil};
use outlast_proto::api::IndexedValueType as Type;

use super::visibility::{encode, encode_integer};
use super::{Field, Value, every, only};
use crate::Time;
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
            let time = if is_quoted {
                time(text)
            } else if number().is_some_and(|number| (1e6..1e16).contains(&number)) {
                // As nanoseconds these are early in 1970, so a filter would match all or nothing.
                return Err("a time in quotes, or nanoseconds since 1970 rather than a coarser unit");
            } else {
                let nanos = text.parse().ok();
                nanos.and_then(|nanos| jiff::Timestamp::from_nanosecond(nanos).ok()).map(Time::from)
            };
            Value::Datetime(time.ok_or("a time in quotes, such as '2026-01-31' or '2026-01-31T09:30:00Z'")?)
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
fn time(text: &str) -> Option<Time> {
    let is_utc = |part: &str| ["UTC", "GMT"].iter().any(|name| part.eq_ignore_ascii_case(name));
    let text = text.trim();
    let (date, rest) = text.split_at(text.find([' ', 'T', 't', 'Z', 'z', '[']).unwrap_or(text.len()));
    let rest = rest.trim_start_matches(['T', 't']).split_whitespace();
    let rest: String = rest.filter(|part| !is_utc(part)).collect();
    let padding = match rest.as_bytes() {
        [_, b':', ..] => "0",
        [b'0'..=b'9', ..] => "",
        _ => "00:00",
    };
    let text = format!("{date}T{padding}{rest}");
    let pieces = Pieces::parse(&text).ok()?;
    let wall = pieces.date().to_datetime(pieces.time()?);
    match (pieces.to_numeric_offset(), pieces.to_time_zone_with(&TimeZoneDatabase::bundled())) {
        (None, Ok(Some(zone))) => zone.to_timestamp(wall).ok().map(Time::from),
        (None, Err(_)) => None,
        (offset, _) => Some(instant(wall, offset.unwrap_or(Offset::UTC))),
    }
}

/// Times go by way of the calendar, because Jiff's timestamps end before the last day of the year 9999,
/// which people write for "never".
const EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

fn instant(wall: civil::DateTime, offset: Offset) -> Time {
    let since_epoch = wall.duration_since(EPOCH) - SignedDuration::from_secs(offset.seconds().into());
    Time { micros: since_epoch.as_micros() as i64 }
}

pub fn from_rfc3339(text: &str) -> Option<Time> {
    let pieces = Pieces::parse(text).ok()?;
    Some(instant(pieces.date().to_datetime(pieces.time()?), pieces.to_numeric_offset()?))
}

pub fn to_rfc3339(time: Time) -> String {
    format!("{}Z", EPOCH.saturating_add(SignedDuration::from_micros(time.micros)))
}
