//! Keeps a fault that lasts, such as a full disk, from flooding the log.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

const PERIOD: Duration = Duration::from_secs(60);
/// The most errors that are logged from one place in the code, in one period.
const ERRORS_MAX: usize = 10;

/// For each place, when its period began and how many errors it has had since.
#[derive(Default)]
pub struct Throttle(Mutex<HashMap<Identifier, (Instant, usize)>>);

impl<S: Subscriber> Layer<S> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if *event.metadata().level() != Level::ERROR {
            return true;
        }
        let mut places = self.0.lock().expect("nothing here panics");
        let now = Instant::now();
        let (began_at, count) = places.entry(event.metadata().callsite()).or_insert((now, 0));
        if now - *began_at > PERIOD {
            *began_at = now;
            *count = 0;
        }
        *count += 1;
        *count <= ERRORS_MAX
    }
}
