//! What a call's headers say, and what else goes with the call from node to node.

use std::time::Duration;

use http::HeaderMap;
use outlast_history::HistoryReader;

pub use crate::schema::Caller;

const TIMEOUT: &str = "grpc-timeout";
const FEATURES: &str = "supported-features";
const CLIENT_NAME: &str = "client-name";
const FAILOVER_VERSION: &str = "outlast-failover-version";

const FOLLOWS_NEXT_RUN: &str = "follows-next-run-id";
/// The timeout's header has room for eight digits.
const TIMEOUT_MS_MAX: u64 = 99_999_999;

/// The names under which Temporal's tools call.
const CLI: &str = "temporal-cli";
const WEB_UI: &str = "temporal-ui";
const JAVA_SDK: &str = "temporal-java";

impl Caller {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut caller = Self::default();
        // There are few headers, and a look-up would parse and hash its name.
        for (name, value) in headers {
            let text = || value.to_str().unwrap_or_default();
            match name.as_str() {
                TIMEOUT => caller.timeout_us = parse_timeout(text()).map(micros),
                FEATURES => caller.follows_next_run |= text().contains(FOLLOWS_NEXT_RUN),
                CLIENT_NAME => {
                    caller.is_web_ui = text() == WEB_UI;
                    caller.is_java_sdk = text() == JAVA_SDK;
                    caller.is_viewer = caller.is_web_ui || text() == CLI;
                }
                FAILOVER_VERSION => caller.failover_version = text().parse().ok(),
                _ => {}
            }
        }
        caller
    }

    /// For passing the call on to another cluster. Gives nothing if that would not know it for the same call.
    pub fn headers(&self, failover_version: i64) -> Option<Vec<(&'static str, String)>> {
        if self.generated_id.is_some() {
            return None;
        }
        let mut headers = vec![(FAILOVER_VERSION, failover_version.to_string())];
        if let Some(timeout_us) = self.timeout_us {
            let left_ms = (timeout_us.saturating_sub(self.waited_us) / 1000).min(TIMEOUT_MS_MAX);
            headers.push((TIMEOUT, format!("{left_ms}m")));
        }
        if self.follows_next_run {
            headers.push((FEATURES, FOLLOWS_NEXT_RUN.to_owned()));
        }
        if self.is_viewer {
            let client_name = if self.is_web_ui { WEB_UI } else { CLI };
            headers.push((CLIENT_NAME, client_name.to_owned()));
        }
        Some(headers)
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout_us.map(Duration::from_micros)
    }

    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.waited_us)
    }

    pub fn add_wait(&mut self, wait: Duration) {
        self.waited_us += micros(wait);
    }

    pub fn reader(&self) -> HistoryReader {
        let &Self { follows_next_run, is_viewer, is_web_ui, .. } = self;
        HistoryReader { follows_next_run, is_viewer, is_web_ui }
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * digits.parse().ok()?)
}
