//! `outlast queue`: the caps on a task queue, which the `temporal` CLI cannot set.

use std::str::FromStr;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use outlast_proto::api::update_task_queue_config_request::ConcurrencyLimitUpdate;
use outlast_proto::api::{
    ConcurrencyLimit, TaskQueueType, UpdateTaskQueueConfigRequest, UpdateTaskQueueConfigResponse,
};
use outlast_proto::own::{Cap, QueueCapsRequest, QueueCapsResponse, Usage};

use crate::remote::Remote;
use crate::table::table;

/// The highest cap. It is shown as no cap.
const UNLIMITED: u32 = i32::MAX as u32;

#[derive(Subcommand)]
pub enum Command {
    /// Print a queue's caps, and how much is running under them.
    Show(Target),
    /// Cap what may run at once. What is running already goes on, and counts.
    #[command(allow_negative_numbers = true)]
    Set {
        #[command(flatten)]
        changes: Changes,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Args)]
pub struct Target {
    task_queue: String,
    /// One fairness key [default: each key that has no cap of its own]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    key: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Args, Default)]
#[command(group(ArgGroup::new("caps").required(true).multiple(true)))]
#[command(after_help = "A CAP is a number, `unlimited`, or `unset` to remove the cap.")]
pub struct Changes {
    /// Most running activities of a fairness key
    #[arg(long, value_name = "CAP", group = "caps")]
    activities: Option<Setting>,
    /// Most running workflows of a fairness key. Further starts wait their turn
    #[arg(long, value_name = "CAP", group = "caps")]
    workflows: Option<Setting>,
    /// Most running activities of the whole queue
    #[arg(long, value_name = "CAP", group = "caps", conflicts_with = "key")]
    total_activities: Option<Setting>,
}

/// A cap as a flag gives it. With no number, the cap is removed.
#[derive(Clone, Copy)]
struct Setting(Option<u32>);

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.parse()) {
            ("unset", _) => Ok(Self(None)),
            ("unlimited", _) => Ok(Self(Some(UNLIMITED))),
            (_, Ok(cap @ ..=UNLIMITED)) => Ok(Self(Some(cap))),
            _ => Err(format!("a cap is a whole number from 0 to {UNLIMITED}, `unlimited` or `unset`")),
        }
    }
}

impl Command {
    /// Gives what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let (Target { task_queue, key, remote }, changes) = match self {
            Self::Show(target) => (target, Changes::default()),
            Self::Set { target, changes } => (target, changes),
        };
        let server = remote.connect().await?;
        let namespace = remote.namespace;
        if let Some(Setting(cap)) = changes.total_activities {
            let concurrency_limit = cap.map(|cap| ConcurrencyLimit { concurrent_tasks: cap as i32 });
            let update = ConcurrencyLimitUpdate { concurrency_limit, ..Default::default() };
            let request = UpdateTaskQueueConfigRequest {
                namespace: namespace.clone(),
                identity: "outlast queue".to_owned(),
                task_queue: task_queue.clone(),
                task_queue_type: TaskQueueType::Activity.into(),
                update_queue_concurrency_limit: Some(update),
                ..Default::default()
            };
            server.call::<_, UpdateTaskQueueConfigResponse>(request).await?;
        }
        let [activities, workflows] = [changes.activities, changes.workflows]
            .map(|it| it.map(|Setting(running_max)| Cap { running_max }));
        let fairness_key = key.unwrap_or_default();
        let request = QueueCapsRequest { namespace, task_queue, fairness_key, activities, workflows };
        Ok(show(&server.call(request).await?))
    }
}

fn show(QueueCapsResponse { activities, workflows }: &QueueCapsResponse) -> String {
    let cap = |cap: Option<u32>| match cap {
        Some(cap @ ..UNLIMITED) => format!("at most {cap}"),
        _ => "no cap".to_owned(),
    };
    let usage = |usage: &Usage| format!("{} running, {}", usage.running, cap(usage.running_max));
    let mut rows = vec![
        ["Whole queue".to_owned(), usage(&activities.whole_queue), String::new()],
        ["Each key".to_owned(), cap(activities.each_key), cap(workflows.each_key)],
    ];
    for ((key, activities), workflows) in activities.keys.iter().zip(workflows.keys.values()) {
        rows.push([format!("{key:?}"), usage(activities), usage(workflows)]);
    }
    table(["", "Activities", "Workflows"], rows)
}
