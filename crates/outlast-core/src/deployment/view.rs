//! Deployments and their versions, as callers see them.

use outlast_proto::api::worker_deployment_info::WorkerDeploymentVersionSummary as Summary;
use outlast_proto::api::*;

use super::{Deployment, Release, dotted};
use crate::Time;

impl Deployment {
    pub fn describe(&self, version_summaries: Vec<Summary>) -> WorkerDeploymentInfo {
        WorkerDeploymentInfo {
            version_summaries,
            routing_config: Some(self.routing.clone()),
            routing_config_update_state: RoutingConfigUpdateState::Completed.into(),
            ..self.info.clone()
        }
    }
}

impl Release {
    /// When the version stopped being current or ramping, unless it is again.
    pub fn retired_at(&self) -> Option<Time> {
        self.info.last_deactivation_time.map(Time::from)
    }

    #[expect(deprecated, reason = "older clients read versions as strings")]
    pub fn describe(&self, drainage_info: Option<VersionDrainageInfo>) -> WorkerDeploymentVersionInfo {
        let is_drained = drainage_info.is_some_and(|info| info.status() == VersionDrainageStatus::Drained);
        WorkerDeploymentVersionInfo {
            version: dotted(Some(&self.id)),
            deployment_version: Some(self.id.clone()),
            deployment_name: self.id.deployment_name.clone(),
            status: if is_drained { WorkerDeploymentVersionStatus::Drained.into() } else { self.info.status },
            drainage_info,
            ..self.info.clone()
        }
    }

    #[expect(deprecated, reason = "older clients read versions as strings")]
    pub fn summary(&self, drainage_info: Option<VersionDrainageInfo>) -> Summary {
        let info = self.describe(drainage_info);
        Summary {
            version: info.version,
            deployment_version: info.deployment_version,
            status: info.status,
            drainage_status: drainage_info.unwrap_or_default().status,
            drainage_info,
            create_time: info.create_time,
            current_since_time: info.current_since_time,
            ramping_since_time: info.ramping_since_time,
            routing_update_time: info.routing_changed_time,
            first_activation_time: info.first_activation_time,
            last_current_time: info.last_current_time,
            last_deactivation_time: info.last_deactivation_time,
            ..Default::default()
        }
    }
}
