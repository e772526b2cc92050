//! `outlast failover`: a failover that may be forced, which the `temporal` CLI cannot ask for.

use anyhow::Result;
use clap::Args;
use outlast_system::replication::FailoverNamespaceRequest;

use crate::remote::Remote;

#[derive(Args)]
pub struct Command {
    /// The cluster that is to be active
    #[arg(long, value_name = "NAME")]
    active_cluster: String,
    /// Let the standby at --address take over even if it cannot reach the active cluster. What it lacks is lost,
    /// and an active cluster that is only cut off goes on running
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Command {
    /// Gives what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let Self { active_cluster, force, remote } = self;
        let request = FailoverNamespaceRequest {
            namespace: remote.namespace.clone(),
            active_cluster_name: active_cluster.clone(),
            may_force: force,
        };
        remote.connect().await?.call::<_, ()>(request).await?;
        Ok(format!("{} is active on {active_cluster}.\n", remote.namespace))
    }
}
