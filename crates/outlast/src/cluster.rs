//! `outlast cluster`: the nodes, and where the work is.

use anyhow::Result;
use clap::Subcommand;
use outlast_core::Role;
use outlast_proto::own::{ClusterStatusRequest, ClusterStatusResponse, NodeStatus};

use crate::remote::Remote;
use crate::table::table;

#[derive(Subcommand)]
pub enum Command {
    /// Print the nodes, their roles and slots, and the busiest slots and workflow ids.
    Status(Remote),
}

impl Command {
    /// Gives what to print.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run(self) -> Result<String> {
        let Self::Status(remote) = self;
        Ok(show(&remote.connect().await?.call(ClusterStatusRequest {}).await?))
    }
}

fn show(ClusterStatusResponse { nodes, slots, workflows }: &ClusterStatusResponse) -> String {
    let name = |address: &str| {
        if address.is_empty() { "this one".into() } else { address.escape_debug().to_string() }
    };
    let node = |node: &NodeStatus| {
        let state = match node.error.as_str() {
            "" if node.is_leaving => "leaving".to_owned(),
            "" => "up".to_owned(),
            error => format!("silent: {error}"),
        };
        let [frontend, history, matching, worker] =
            Role::ALL.map(|role| node.slots.get(role.name()).map_or("-".to_owned(), u32::to_string));
        let steps = format!("{:.0}", node.steps_per_second);
        [name(&node.address), node.release.clone(), frontend, history, matching, worker, steps, state]
    };
    let heads = ["Node", "Release", "Frontend", "History", "Matching", "Worker", "Steps/s", "State"];
    let mut text = table(heads, nodes.iter().map(node));
    for role in Role::ALL.map(Role::name) {
        if !nodes.iter().any(|node| node.slots.contains_key(role)) {
            text += &format!("No node has the {role} role, so calls that need it fail.\n");
        }
    }
    let slots = slots.iter().map(|slot| {
        [format!("{} {}", slot.role, slot.number), name(&slot.node), format!("{:.1}", slot.steps_per_second)]
    });
    let workflows = workflows.iter().map(|it| {
        let [id, namespace] = [&it.workflow_id, &it.namespace].map(|text| format!("{text:?}"));
        [id, namespace, it.slot.to_string(), format!("{:.1}", it.steps_per_second)]
    });
    let slots = table(["Busiest slots", "Node", "Steps/s"], slots);
    let workflows = table(["Busiest workflow ids", "Namespace", "Slot", "Steps/s"], workflows);
    format!("{text}\n{slots}\n{workflows}")
}
