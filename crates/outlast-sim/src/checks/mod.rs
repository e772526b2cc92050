//! What must hold: of each commit, of each answer, and at the end.

pub mod answers;
pub mod commits;
pub mod dispatch;
pub mod ending;
pub mod ledger;
pub mod model;
