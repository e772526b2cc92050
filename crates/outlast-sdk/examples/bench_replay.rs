//! Times the replay of a history of 10,000 events. Build it with `--release`.
//!
//! The time runs from decoded events in memory to the verdict, and includes freeing them.

use std::time::Instant;

use outlast_sdk::codec::Payload;
use outlast_sdk::protos::common::v1::Payloads;
use outlast_sdk::protos::history::v1::{history_event::Attributes, *};
use outlast_sdk::{Activity, Context, Replayer, Result};

const INCREMENT: Activity<u32, u32> = Activity::named("increment");
/// Each leaves six events.
const STEPS: u32 = 1666;
const ROUNDS: usize = 51;

async fn count(ctx: Context, (): ()) -> Result<u32> {
    let mut number = 0;
    while number < STEPS {
        number = ctx.activity(INCREMENT, number).await?;
    }
    Ok(number)
}

fn json(number: u32) -> Option<Payloads> {
    let metadata = [("encoding".into(), "json/plain".into())].into();
    Some(Payloads {
        payloads: vec![Payload { metadata, data: number.to_string().into(), ..Default::default() }],
    })
}

fn history() -> History {
    let task = || -> [Attributes; 3] {
        [
            WorkflowTaskScheduledEventAttributes::default().into(),
            WorkflowTaskStartedEventAttributes::default().into(),
            WorkflowTaskCompletedEventAttributes::default().into(),
        ]
    };
    let start =
        WorkflowExecutionStartedEventAttributes { workflow_type: Some("count".into()), ..Default::default() };
    let mut events: Vec<Attributes> = vec![start.into()];
    for step in 0..STEPS {
        events.extend(task());
        let scheduled_event_id = events.len() as i64 + 1;
        let activity_type = Some("increment".into());
        let input = json(step);
        let result = json(step + 1);
        events.extend([
            ActivityTaskScheduledEventAttributes { activity_type, input, ..Default::default() }.into(),
            ActivityTaskStartedEventAttributes { scheduled_event_id, ..Default::default() }.into(),
            ActivityTaskCompletedEventAttributes { scheduled_event_id, result, ..Default::default() }.into(),
        ]);
    }
    events.extend(task());
    events
        .push(WorkflowExecutionCompletedEventAttributes { result: json(STEPS), ..Default::default() }.into());
    let number = |(attributes, event_id): (Attributes, i64)| {
        let event_type = attributes.event_type().into();
        HistoryEvent { event_id, event_type, attributes: Some(attributes), ..Default::default() }
    };
    History { events: events.into_iter().zip(1..).map(number).collect() }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let replayer = Replayer::new().workflow(count);
    let history = history();
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let history = history.clone();
        let start = Instant::now();
        replayer.replay(history).await?;
        times.push(start.elapsed());
    }
    times.sort();
    let events = history.events.len();
    let fastest = times[0];
    let median = times[ROUNDS / 2];
    let slowest = times[ROUNDS - 1];
    println!("replayed {events} events in {median:.2?} (median of {ROUNDS}; {fastest:.2?} to {slowest:.2?})");
    Ok(())
}
