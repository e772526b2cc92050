//! Durations as Go writes them, plus days. Jiff's parser refuses days and `1.5h30m`.

use std::time::Duration;

/// Parses `1h30m`, `500ms`, `1.5h`, `2d` or `0`. A day is 24 hours. Negative durations are refused.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = super::trimmed(text)?;
    let nanos = total_nanos(text.strip_prefix('+').unwrap_or(text));
    nanos.map(Duration::from_nanos).map_err(|cause| format!("invalid duration {text:?}: {cause}"))
}

fn total_nanos(mut rest: &str) -> Result<u64, &'static str> {
    if rest == "0" {
        return Ok(0);
    }
    if rest.starts_with('-') {
        return Err("it is negative");
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0u128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return Err("expected numbers with units, such as 1h30m");
        }
        let unit: u128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            "d" => 86_400_000_000_000,
            _ => return Err("each number needs a unit: ns, us, ms, s, m, h or d"),
        };
        let whole = whole
            .bytes()
            .fold(0u64, |number, digit| number.saturating_mul(10).saturating_add((digit - b'0').into()));
        // From the last digit to the first, so that a fraction of any length fits.
        let fraction =
            fraction.bytes().rfold(0, |nanos, digit| (nanos + u128::from(digit - b'0') * unit) / 10);
        total += u128::from(whole) * unit + fraction;
        if total > i64::MAX as u128 {
            return Err("it is longer than 292 years");
        }
        if tail.is_empty() {
            return Ok(total as u64);
        }
        rest = tail;
    }
}
