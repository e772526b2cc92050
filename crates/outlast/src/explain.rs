//! `outlast explain`: what a workflow waits for, or what is wrong in a namespace.

use std::sync::Arc;

use anyhow::Result;
use outlast_ui::Client;
use outlast_ui::explain::{Explanation, Summary, json};

use crate::remote::{Remote, refusal};

#[derive(clap::Args)]
pub struct Command {
    /// Without it, the namespace's problems are summarised
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    workflow_id: Option<String>,
    /// One of its runs [default: the latest]
    #[arg(long, short, requires = "workflow_id")]
    run_id: Option<String>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Command {
    /// Gives what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let connection = Arc::new(self.remote.connect().await?);
        let client = Client::new(connection, self.remote.namespace, Some(self.remote.address));
        let text = match self.workflow_id {
            Some(id) => {
                let explanation = Explanation::of(&client, id, self.run_id.unwrap_or_default()).await;
                explanation.map(|it| if self.json { json(&it) } else { it.to_string() })
            }
            None => Summary::of(&client).await.map(|it| if self.json { json(&it) } else { it.to_string() }),
        };
        text.map_err(refusal)
    }
}
